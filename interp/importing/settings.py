"""Collecting a model's settings from every config that describes it."""

import math
from collections.abc import Iterator, Mapping
from numbers import Real
from pathlib import Path
from typing import Any

from interp.importing import checkpoint, garg, gpt2, lens
from interp.importing.assemble import ACTIVATIONS
from interp.importing.scalars import NULL_STRINGS, parse_scalar
from interp.importing.unpickling import PickledFields

ConfigSource = str | Path | Mapping[str, Any]
KEYWORDS = (
    *("act_fn", "attention_dir", "normalization_type", "n_heads", "eps", "pad_id"),
    *("positional_embedding_type", "rotary_adjacent_pairs", "rotary_base", "rotary_dim"),
    *("use_attn_scale", "attn_scale", "scale_attn_by_inverse_layer_idx", "final_rms"),
    *("attn_scores_soft_cap", "output_logits_soft_cap", *lens.SWITCHES),
    *("n_layers", "d_model", "d_head", "d_mlp", "d_vocab", "n_ctx", "attn_only"),
)
_CONFIG_ONLY = ("d_input", "d_output", "n_key_value_heads", "positions", "tie_word_embeddings")
_ALIASES = {"normalization": "normalization_type", "ln_eps": "eps", "layer_norm_eps": "eps"}
_STRINGS = (
    *("act_fn", "attention_dir", "normalization_type"),
    *("positional_embedding_type", "positions"),
)
_INFERRED_SIZES = ("n_heads", "d_vocab", "d_mlp")  # TransformerLens writes -1 for "infer"
_CONFIG_KEYS = ("cfg", "model_cfg", "model_config", "config", "args", "hparams", "hyper_parameters")
_OPTIMIZER_KEYS = {"lr", "learning_rate", "betas", "weight_decay", "optimizer"}
_DEFAULT_EPS = 1e-5
_MAX_NESTING = 2


def resolve_settings(
    content: Mapping[Any, Any],
    directory: Path | None,
    config: ConfigSource | None,
    keywords: Mapping[str, Any],
) -> dict[str, Any]:
    """Merge `keywords` with `config` or, if it is None, with the checkpoint's own configs.

    Raises:
        ValueError: Two sources give different values for one setting.
    """
    if config is None:
        sources = dict(_find_stored_configs(content, "the checkpoint's "))
        for path in _find_config_files(directory, content):
            sources |= _read_configs(path)
    else:
        sources = _read_configs(config)
    settings: dict[str, Any] = {}
    origins: dict[str, str] = {}
    ambiguous_eps = {}
    for origin, source in sources.items():
        values = _normalize_config(source, origin)
        if config is None and "eps" in source and source.keys() & _OPTIMIZER_KEYS:
            values = _normalize_config({**source, "eps": None}, origin)
            if values:  # in a config with no model settings, it is the optimizer's
                ambiguous_eps[origin] = parse_scalar(f"eps in {origin}", source["eps"])
        for name, value in values.items():
            if not _are_equivalent(name, settings.setdefault(name, value), value):
                raise ValueError(
                    f"The configs conflict: {origins[name]} says {name}={settings[name]!r}, but "
                    f"{origin} says {value!r}. Pass the correct file or dict as config=."
                )
            origins.setdefault(name, origin)
    for name, raw_value in keywords.items():
        value = _parse_setting(name, raw_value, name)
        if name != "pad_id" and not _are_equivalent(name, settings.get(name, value), value):
            raise ValueError(
                f"You gave {name}={value!r}, but the model's config says {settings[name]!r} "
                f"({origins[name]}). Leave it out, or pass config={{}} to ignore the config."
            )
        settings[name] = value
    for origin, eps in ambiguous_eps.items():
        if "eps" not in settings and eps not in (None, _DEFAULT_EPS):
            raise ValueError(
                f"eps={eps!r:.60} in {origin} could be the optimizer's or the normalization's. "
                f"Pass the normalization's as eps= (TransformerLens's default is {_DEFAULT_EPS})."
            )
    return settings


def _find_stored_configs(
    content: Mapping[Any, Any], prefix: str, depth: int = 0
) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Yield each config in `content` with its origin. A config's "model" section is one too."""
    for key in (*_CONFIG_KEYS, "model") if depth else _CONFIG_KEYS:
        value = content.get(key)
        value = vars(value) if isinstance(value, PickledFields) else value
        if not isinstance(value, Mapping):
            continue
        # Training scripts also use "model_type", for their own names of models.
        is_hugging_face = "transformers_version" in value or str(value.get("model_type")) == "gpt2"
        config = {name: x for name, x in value.items() if is_hugging_face or name != "model_type"}
        yield f"{prefix}{key!r}", config
        if depth < _MAX_NESTING:
            yield from _find_stored_configs(value, f"{prefix}{key!r}/", depth + 1)


def _find_config_files(directory: Path | None, content: Mapping[Any, Any]) -> list[Path]:
    """Many programs write a config.yaml, so it counts only beside Garg et al.'s weights."""
    is_garg = "garg" in checkpoint.get_layouts(content)
    names = [garg.CONFIG] if is_garg else ["config.json", "cfg.json"]
    return [directory / name for name in names if directory and (directory / name).is_file()]


def _read_configs(source: ConfigSource) -> dict[str, Mapping[str, Any]]:
    """Return a config and the configs nested in it, keyed by their origins."""
    origin = "config="
    if not isinstance(source, Mapping):
        origin = str(path := Path(source).expanduser())
        is_yaml = path.suffix in (".yaml", ".yml")
        source = (
            garg.settings_of(garg.read_config(path)) if is_yaml else checkpoint.read_object(path)
        )
    return {origin: source, **dict(_find_stored_configs(source, f"{origin} under ", depth=1))}


def _normalize_config(config: Mapping[str, Any], origin: str) -> dict[str, Any]:
    """Return the model settings in `config`, parsed and under TransformerLens's names."""
    if "model_type" in config and "d_head" not in config:
        config = gpt2.settings_of(config)
    settings: dict[str, Any] = {}
    for key in (*KEYWORDS, *_CONFIG_ONLY, *_ALIASES):
        if key in config:
            name = _ALIASES.get(key, key)
            value = _parse_setting(name, config[key], f"{key} in {origin}")
            is_unset = value is None and name != "normalization_type"
            if not is_unset and not (name in _INFERRED_SIZES and value == -1):
                settings.setdefault(name, value)
    d_head = settings.get("d_head")
    if settings.get("attn_scale") == -1 and isinstance(d_head, int) and 0 < d_head < 2**32:
        settings["attn_scale"] = math.sqrt(d_head)
    return settings


def _parse_setting(name: str, value: Any, label: str) -> Any:
    if name in _STRINGS:
        if not isinstance(value, str | None):
            raise ValueError(f"{label} must be a string, not {value!r:.60}.")
        return None if str(value).lower() in NULL_STRINGS else value
    value = parse_scalar(label, value)
    if name not in lens.SWITCHES and not isinstance(value, Real | None):
        raise ValueError(f"{label} must be a number or a Boolean, not {value!r:.60}.")
    return value


def _are_equivalent(name: str, first: Any, second: Any) -> bool:
    if isinstance(first, float) and isinstance(second, float):
        return math.isclose(first, second, rel_tol=1e-6)  # one may have been stored as float32
    if name in _STRINGS:
        first, second = (ACTIVATIONS.get(str(x).lower(), str(x).lower()) for x in (first, second))
    return bool(first == second)
