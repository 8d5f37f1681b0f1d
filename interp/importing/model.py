"""The two ways in: a model alone, and a model with its task."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from interp.core.limits import unknown
from interp.importing import checkpoint, garg, gpt2, hub, lens
from interp.importing.settings import KEYWORDS, ConfigSource, resolve_settings
from interp.importing.verification import require_matching_logits
from interp.nn import Transformer
from interp.nn.tokenizer import read_tokenizer
from interp.training import Run, storage

Source = str | Path | Mapping[str, Any] | nn.Module
_LAYOUTS = {
    "hooked": lens.from_hooked,
    "bridge": lens.from_bridge,
    "garg": gpt2.from_garg,
    "gpt2": gpt2.from_gpt2,
}


def import_model(
    source: Source,
    *,
    config: ConfigSource | None = None,
    key: str | None = None,
    **settings: Any,
) -> Transformer:
    """A `Transformer` with the weights of a checkpoint, a state dict or a live model.

    It opens `HookedTransformer` checkpoints, native TransformerLens bridges, runs of
    dtsip/in-context-learning, and GPT-2 with its tokenizer. Only GPT-2's official names and
    "hf://owner/name" are downloaded.

    Shapes are inferred. Give what the source does not record under TransformerLens's names, such
    as `act_fn` and `attention_dir`; `pad_id` names a padding token. `config` is a file or a dict
    to use in place of the source's own. `key` picks one of several models in a checkpoint.
    A live model's logits are compared with the result's, and a difference raises `ValueError`.

    >>> import interp as ip
    >>> weights = ip.Transformer(ip.ModelConfig(d_vocab=5, n_ctx=8, normalization_type="LN"))
    >>> import_model(weights.state_dict(), act_fn="gelu", attention_dir="causal").config.n_heads
    4
    """
    for name in settings.keys() - KEYWORDS:
        raise unknown("setting", name, KEYWORDS)
    if isinstance(source, str | Path):
        file = _file(source)
        return _convert(checkpoint.read(file), file.parent, config, key, settings)
    if isinstance(source, Mapping):
        return _convert(source, None, config, key, settings)
    if not isinstance(source, nn.Module):
        raise TypeError(
            f"import_model takes a path, a name, a state dict or a model, not {source!r:.60}."
        )
    own = _live_config(source) if config is None else config
    model = _convert(source.state_dict(), None, own, key, settings)
    require_matching_logits(model, source)
    model.tokenizer = getattr(source, "tokenizer", None)
    return model


def import_run(source: str | Path) -> Run:
    """A run folder of dtsip/in-context-learning, or one checkpoint in it, with its task.

    >>> import interp as ip
    >>> ip.import_run("in-context-learning/models/linear_regression/pretrained")  # doctest: +SKIP
    """
    path = Path(source).expanduser()
    if not path.exists():
        raise FileNotFoundError(f"There is no file or folder {path}.")
    file = _file(path)
    if not (file.parent / garg.CONFIG).is_file():
        raise ValueError(
            f"{file.parent} has no {garg.CONFIG}, so it does not say what the task is. "
            "Give one yourself: ip.Run(ip.import_model(path), task)."
        )
    config, content = garg.read_config(file.parent / garg.CONFIG), checkpoint.read(file)
    run = Run(_convert(content, file.parent, None, None, {}), garg.task_of(config))
    step = f", at step {content['train_step']}" if "train_step" in content else ""
    run.description = f"Imported from {file.name} of a dtsip/in-context-learning run{step}."
    if note := garg.describe_training_pool(config):
        run.description += f" {note}"
        warnings.warn(note, stacklevel=2)
    return run


def _file(source: str | Path) -> Path:
    file = checkpoint.weights_file(hub.locate(source))
    if file.name == storage.WEIGHTS and file.with_name(storage.CARD).exists():
        raise ValueError(f"{file.parent} is a run of this library. Open it with ip.load.")
    if file.suffix in (".json", ".yaml") and not file.name.endswith(".index.json"):
        raise ValueError(f"{file} holds settings. Give its folder, or the file of weights.")
    return file


def _convert(
    content: Mapping[Any, Any],
    folder: Path | None,
    config: ConfigSource | None,
    key: str | None,
    given: Mapping[str, Any],
) -> Transformer:
    settings = resolve_settings(content, folder, config, given)
    layout, weights = checkpoint.state_dict(content, key)
    model = _LAYOUTS[layout](weights, settings)
    if layout == "gpt2" and folder and any((folder / n).exists() for n in hub.TOKENIZER_FILES):
        model.tokenizer = read_tokenizer(folder)
    return model


def _live_config(model: nn.Module) -> Mapping[str, Any]:
    if isinstance(model, Transformer):
        raise TypeError("This is already an ip.Transformer.")
    config = getattr(model, "cfg", None) or getattr(model, "config", None)
    kind = getattr(config, "architecture", None)
    if hasattr(model, "original_model") and kind != "TransformerLensNative":
        raise ValueError(
            f"This bridge wraps a {kind}, and only native ones open. For GPT-2, give its name."
        )
    if hasattr(config, "model_type"):
        return config.to_dict()  # type: ignore[union-attr]
    return config if isinstance(config, Mapping) else getattr(config, "__dict__", {})
