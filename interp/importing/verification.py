"""Checking an imported model against the live model that it came from."""

import torch
from torch import Tensor, nn

from interp.core.seeds import stream
from interp.nn import Transformer

SEQUENCE_LENGTH = 16
# Relative to the largest logit. Half precision and a GPU's matrix products are less exact.
TOLERANCE, REDUCED_PRECISION_TOLERANCE = 1e-3, 0.1


@torch.no_grad()
def require_matching_logits(model: Transformer, source: nn.Module) -> None:
    """Raise `ValueError` if the models disagree on random tokens.

    Nothing is checked if `source` does not map token ids to logits of the same shape.
    """
    config = model.config
    if not config.d_vocab or (parameter := next(source.parameters(), None)) is None:
        return
    shape = (1, min(SEQUENCE_LENGTH, config.n_ctx or SEQUENCE_LENGTH))
    tokens = torch.randint(config.d_vocab, shape, generator=stream(0, "import"))
    if config.pad_id is not None:  # the source may not mask it
        tokens[tokens == config.pad_id] = (config.pad_id + 1) % config.d_vocab
    training_modes = {module: module.training for module in source.modules()}
    try:
        output = source.eval()(tokens.to(parameter.device))
    except (TypeError, NotImplementedError):  # forward has another signature, or does not exist
        return
    finally:
        for module, is_training in training_modes.items():
            module.training = is_training
    expected, actual = getattr(output, "logits", output), model(tokens)
    if not isinstance(expected, Tensor) or expected.shape != actual.shape:
        return
    expected = expected.cpu().float()
    error = float((actual - expected).abs().max() / expected.abs().max())
    is_exact = parameter.is_cpu and parameter.dtype.itemsize >= 4
    if error > (TOLERANCE if is_exact else REDUCED_PRECISION_TOLERANCE):
        raise ValueError(
            f"The imported model's logits differ from the source's by {error:.2g} of their scale. "
            "The source has hooks, or a setting that its config does not record, such as eps or "
            "attn_scale. Pass that setting, or pass source.state_dict() to skip this check."
        )
