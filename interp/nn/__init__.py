"""Hooked models."""

from interp.nn.config import ModelConfig
from interp.nn.hooked import HookedModel
from interp.nn.recurrent import Recurrent
from interp.nn.transformer import Transformer

__all__ = ["HookedModel", "ModelConfig", "Recurrent", "Transformer", "build"]


def build(config: ModelConfig, seed: int = 0) -> HookedModel:
    """The untrained model that a config describes.

    >>> type(build(ModelConfig(architecture="gru", d_vocab=5))).__name__
    'Recurrent'
    """
    return (Transformer if config.architecture == "transformer" else Recurrent)(config, seed)
