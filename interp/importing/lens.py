"""TransformerLens's layouts: the classic `HookedTransformer` and version 4's native bridge."""

import re
from collections.abc import Mapping
from typing import Any

import torch

from interp.importing.assemble import ask, assemble, has, head_count, refuse, shape
from interp.importing.checkpoint import Weights
from interp.nn import Transformer
from interp.nn.layers import angles

_BUFFER = r"\.attn\.(mask|IGNORE|rotary_sin|rotary_cos)$"
_NORMS = {"LN": "LN", "LNPRE": "LNPre", "RMS": "RMS", "RMSPRE": "RMSPre"}
# Settings that change what a model computes, when they are on, in a way that we do not follow.
SWITCHES = {
    "gated_mlp": "a gated MLP (gated_mlp)",
    "parallel_attn_mlp": "attention and MLP in parallel (parallel_attn_mlp)",
    "use_local_attn": "local attention",
    "use_qk_norm": "normalised queries and keys",
    "clip_qkv": "clipped queries, keys and values",
    "num_experts": "a mixture of experts",
    "post_embedding_ln": "a norm after the embedding",
    "use_normalization_before_and_after": "a norm after each sublayer",
    "use_attention_sinks": "attention sinks",
    "use_logn_attn": "attention scaled by the length",
    "rmsnorm_uses_offset": "an offset gain in RMSNorm",
    "shortformer_pos": "shortformer positions",
    **dict.fromkeys(
        ["rope_scaling", "use_NTK_by_parts_rope", "use_yarn_rope", "use_dynamic_ntk_rope"],
        "rescaled rotary positions",
    ),
}
_TELLTALES = {
    r"\.mlp\.(W_gate|gate\.weight)$": "a gated MLP (gated_mlp)",
    r"\.mlp\.ln\.": "a norm inside the MLP (solu_ln)",
    r"\.mlp\.experts\.": "a mixture of experts",
    r"\.attn\._W_K$": "grouped-query attention",
    r"\.attn\.[qk]_norm\.": "normalised queries and keys",
    r"\.ln[12]_post\.": "a norm after each sublayer",
    r"^embed\.ln\.": "a norm after the embedding",
}


def from_hooked(weights: Weights, settings: Mapping[str, Any]) -> Transformer:
    """A `HookedTransformer` state dict, which has our names and shapes."""
    settings = _settled(weights, settings)
    if "blocks.0.attn.rotary_sin" in weights:
        settings = _rotary_settings(weights) | settings
    if settings.get("positional_embedding_type") == "rotary":
        settings = _with_rotary(weights, settings)
        ask(settings, {"rotary_adjacent_pairs": True})
        if not settings["rotary_adjacent_pairs"]:
            weights = {name: _paired(name, tensor) for name, tensor in weights.items()}
    return assemble({n: t for n, t in weights.items() if not re.search(_BUFFER, n)}, settings)


def from_bridge(weights: Weights, settings: Mapping[str, Any]) -> Transformer:
    """A native bridge's state dict, whose projections are flat `nn.Linear` weights."""
    settings = _settled(weights, settings, flat=True)
    width = shape(weights, "blocks.0.attn.q.weight", 2)[0]
    refuse({"grouped-query attention": shape(weights, "blocks.0.attn.k.weight", 2)[0] != width})
    heads = head_count(settings, width)
    weights = dict(_classic(name, tensor, heads) for name, tensor in weights.items())
    # The native model keeps √d_head unless it is given a divisor, and ignores the layer's index.
    if not settings.pop("use_attn_scale", True):
        settings["attn_scale"] = -1
    settings["scale_attn_by_inverse_layer_idx"] = False
    if "pos_embed.W_pos" not in weights and settings.get("positional_embedding_type") == "rotary":
        settings = _with_rotary(weights, settings)
    return assemble(weights, settings)


def _settled(weights: Weights, given: Mapping[str, Any], flat: bool = False) -> dict[str, Any]:
    """The settings with the kind of norm filled in, once nothing is unsupported or unknown."""
    settings = dict(given)
    norm = r"(\.ln[12]|^ln_final)\."
    if has(weights, norm):
        biased = has(weights, norm + "(b|bias)$")
        settings.setdefault("normalization_type", "LN" if biased else "RMS")
    if isinstance(kind := settings.get("normalization_type"), str):
        kind = settings["normalization_type"] = _NORMS.get(kind.upper(), kind)
    positions = settings.get("positional_embedding_type") or "standard"
    grouped = settings.get("n_key_value_heads") not in (None, settings.get("n_heads"))
    masks = [mask for name, mask in weights.items() if name.endswith(".attn.mask")]
    refuse(
        {
            **{what: True for name, what in SWITCHES.items() if settings.get(name)},
            **{what: True for pattern, what in _TELLTALES.items() if has(weights, pattern)},
            **{
                f"a soft cap ({name})": (settings.get(name) or 0) > 0
                for name in ("attn_scores_soft_cap", "output_logits_soft_cap")
            },
            "fewer key heads than query heads": grouped and "n_heads" in settings,
            "a local attention mask": any(m.ndim == 2 and not m[-1:].all() for m in masks),
            f"{positions} positions": positions not in ("standard", "rotary"),
            "a last norm unlike the others (final_rms)": settings.get("final_rms")
            and kind in ("LN", "LNPre"),
        }
    )
    needed = {"act_fn": has(weights, r"\.mlp\."), "attention_dir": True, "n_heads": flat}
    placed = has(weights, r"^pos_embed\.|\.rotary_sin$")
    if not placed and "positional_embedding_type" not in settings:
        name = "pos_embed.weight" if flat else "pos_embed.W_pos"
        raise ValueError(
            f'{name} is missing. Is it rotary? Pass positional_embedding_type="rotary".'
        )
    ask(settings, needed | {"normalization_type": True})
    return settings


def _rotary_settings(weights: Weights) -> dict[str, Any]:
    """What the stored table of sines tells, if it is the usual one."""
    length, width = shape(weights, "blocks.0.attn.rotary_sin", 2)
    stored = weights["blocks.0.attn.rotary_sin"][:64].float()
    usual = angles(torch.arange(len(stored)), width).sin()
    tables = {True: usual.repeat_interleave(2, 1), False: usual.repeat(1, 2)}
    fits = [
        adjacent
        for adjacent, table in tables.items()
        if table.shape == stored.shape and (table - stored).abs().max() < 5e-3  # bfloat16's error
    ]
    refuse({"rotary positions with a rotary_base other than 10000, or rescaled": not fits})
    return {
        **{"positional_embedding_type": "rotary", "rotary_adjacent_pairs": fits[0]},
        **{"rotary_dim": width, "n_ctx": length},
    }


def _with_rotary(weights: Weights, settings: dict[str, Any]) -> dict[str, Any]:
    d_head, base = shape(weights, "blocks.0.attn.W_Q", 3)[2], settings.get("rotary_base", 10000)
    partial = settings.get("rotary_dim") not in (None, d_head)
    refuse(
        {
            "rotary positions on a part of each head (rotary_dim)": partial,
            f"rotary positions with rotary_base={base}": base != 10000,
        }
    )
    return settings | {"positions": "rotary"}


def _paired(name: str, tensor: torch.Tensor) -> torch.Tensor:
    """Move query and key coordinates that rotate together from i and i + half to 2i and 2i + 1."""
    if not re.search(r"\.attn\.[Wb]_[QK]$", name) or not tensor.ndim or tensor.shape[-1] % 2:
        return tensor
    return torch.stack(tensor.chunk(2, -1), -1).flatten(-2)


def _classic(name: str, tensor: torch.Tensor, heads: int) -> tuple[str, torch.Tensor]:
    """One of a bridge's tensors under our name. Any other keeps its own, and is reported."""
    *owner, part, kind = f".{name}".split(".")
    place, letter = ".".join(owner[1:]), {"weight": "W", "bias": "b"}.get(kind)
    flipped = tensor.T if tensor.ndim == 2 else tensor
    match tensor.ndim and letter and part:
        case "embed" | "pos_embed" if letter == "W":
            return f"{part}.W_{'E' if part == 'embed' else 'pos'}", tensor
        case "unembed":
            return f"unembed.{letter}_U", flipped
        case "ln1" | "ln2" | "ln_final":
            return name.removesuffix(kind) + kind[0], tensor
        case "in" | "out":
            return f"{place}.{letter}_{part}", flipped
        case "q" | "k" | "v" if len(tensor) % heads == 0:
            split = flipped.unflatten(-1, (heads, -1)).movedim(-2, 0)
            return f"{place}.{letter}_{part.upper()}", split
        case "o" if letter == "b" or len(flipped) % heads == 0:
            split = flipped.unflatten(0, (heads, -1)) if letter == "W" else tensor
            return f"{place}.{letter}_O", split
    return name, tensor
