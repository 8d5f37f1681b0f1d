"""From weights in our own layout, and what is known about them, to a model."""

import re
from collections.abc import Mapping
from typing import Any

from interp.importing.checkpoint import Weights
from interp.nn import ModelConfig, Transformer

ACTIVATIONS = {
    **{name: name for name in ("relu", "gelu", "gelu_new", "silu")},
    **{"gelu_fast": "gelu_new", "gelu_pytorch_tanh": "gelu_new", "swish": "silu"},
}
QUESTIONS = {
    "act_fn": '"relu", "gelu", "gelu_new" or "silu"',
    "attention_dir": '"causal" or "bidirectional"',
    "normalization_type": '"LNPre", "RMSPre" or None',
    "n_heads": "a number",
    "rotary_adjacent_pairs": "True or False",
}


def refuse(features: Mapping[str, Any]) -> None:
    """Name each feature that is in use."""
    if used := [feature for feature, present in features.items() if present]:
        raise ValueError(f"This model has what interp does not implement: {'; '.join(used)}.")


def ask(settings: Mapping[str, Any], needed: Mapping[str, bool]) -> None:
    """Name every setting that is needed and not known."""
    if names := [name for name, need in needed.items() if need and name not in settings]:
        listed = " and ".join(f"{name}=... ({QUESTIONS[name]})" for name in names)
        raise ValueError(
            f"The weights do not tell {' or '.join(names)}, and a wrong guess would give wrong "
            f"outputs with no error. Pass {listed}."
        )


def shape(weights: Weights, name: str, axes: int) -> tuple[int, ...]:
    if name not in weights:
        raise ValueError(f"The weights do not fit the model: {name} is missing.")
    if weights[name].ndim != axes:
        raise ValueError(f"{name} must have {axes} axes, but it is {list(weights[name].shape)}.")
    return tuple(weights[name].shape)


def head_count(settings: Mapping[str, Any], width: int) -> int:
    """How many heads share a flat projection of this width."""
    heads = settings["n_heads"]
    if type(heads) is not int or heads < 1 or width % heads:
        raise ValueError(f"n_heads={heads!r} does not divide the attention's width, {width}.")
    return heads


def has(weights: Weights, pattern: str) -> bool:
    return any(re.search(pattern, name) for name in weights)


def assemble(weights: Weights, settings: Mapping[str, Any]) -> Transformer:
    """The shapes come from the weights, and must agree with any that the settings give."""
    inputs, d_model = shape(weights, "embed.W_E", 2)
    n_heads, _, d_head = shape(weights, "blocks.0.attn.W_Q", 3)
    layers = {int(found[1]) for name in weights if (found := re.match(r"blocks\.(\d+)\.", name))}
    attn_only, learned = not has(weights, r"\.mlp\."), settings.get("positions") != "rotary"
    sizes: dict[str, Any] = {
        **{"n_layers": max(layers) + 1, "d_model": d_model, "n_heads": n_heads, "d_head": d_head},
        "d_input" if "embed.b_E" in weights else "d_vocab": inputs,
        "d_output": shape(weights, "unembed.W_U", 2)[1],
        "attn_only": attn_only,
    }
    if not attn_only:
        sizes["d_mlp"] = shape(weights, "blocks.0.mlp.W_in", 2)[1]
    if learned:
        sizes["n_ctx"] = shape(weights, "pos_embed.W_pos", 2)[0]
    for name, size in sizes.items():
        if settings.get(name) not in (None, -1, size):
            raise ValueError(f"The settings say {name}={settings[name]}, but the weights {size}.")
    fields = ("attention_dir", "normalization_type", "eps", "positions", "n_ctx", "pad_id")
    chosen = {name: settings[name] for name in fields if name in settings}
    if not attn_only:
        act_fn = settings["act_fn"]
        refuse({f"the activation function {act_fn!r}": str(act_fn).lower() not in ACTIVATIONS})
        chosen["act_fn"] = ACTIVATIONS[act_fn.lower()]
    if (chosen.get("pad_id") or 0) >= inputs:
        raise ValueError(f"pad_id={chosen['pad_id']} is outside the vocabulary of {inputs} tokens.")
    refuse({"quantised weights": not all(t.is_floating_point() for t in weights.values())})
    model = Transformer(ModelConfig(**chosen | sizes), seed=None)
    model.load_weights(weights)
    _rescale_queries(model, settings)
    return model


def _rescale_queries(model: Transformer, settings: Mapping[str, Any]) -> None:
    """We divide scores by √d_head, so any other divisor goes into the query weights."""
    usual, given = model.config.head_width**0.5, settings.get("attn_scale") or -1
    divisor = 1 if not settings.get("use_attn_scale", True) else given if given > 0 else usual
    for layer, block in enumerate(model.blocks, 1):
        extra = layer if settings.get("scale_attn_by_inverse_layer_idx") else 1
        for name in ("attn.W_Q", "attn.b_Q"):
            block.get_parameter(name).data *= usual / (divisor * extra)
