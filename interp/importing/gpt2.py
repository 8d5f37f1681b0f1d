"""Hugging Face's GPT-2, alone or as the backbone of Garg et al.'s regression model."""

import re
from collections.abc import Mapping
from typing import Any

import torch

from interp.importing.assemble import ask, assemble, head_count, refuse, shape
from interp.importing.checkpoint import Weights
from interp.importing.scalars import parse_scalar
from interp.nn import Transformer

# A Hugging Face config's names for the settings, and TransformerLens's, which we use.
SETTINGS = {
    "n_head": "n_heads",
    "n_layer": "n_layers",
    "n_embd": "d_model",
    "activation_function": "act_fn",
    "layer_norm_epsilon": "eps",
    "scale_attn_weights": "use_attn_scale",
    "scale_attn_by_inverse_layer_idx": "scale_attn_by_inverse_layer_idx",
    "tie_word_embeddings": "tie_word_embeddings",
}
_FIXED = {"attention_dir": "causal", "normalization_type": "LN"}
_BLOCK = {
    "ln_1.weight": "ln1.w",
    "ln_1.bias": "ln1.b",
    "attn.c_proj.bias": "attn.b_O",
    "ln_2.weight": "ln2.w",
    "ln_2.bias": "ln2.b",
    "mlp.c_fc.weight": "mlp.W_in",
    "mlp.c_fc.bias": "mlp.b_in",
    "mlp.c_proj.weight": "mlp.W_out",
    "mlp.c_proj.bias": "mlp.b_out",
}


def settings_of(config: Mapping[str, Any]) -> dict[str, Any]:
    """A Hugging Face config in our words. What it leaves out has that library's default."""
    kind = config["model_type"]
    refuse(
        {
            f"the architecture {kind!r} (of Hugging Face's, only GPT-2 opens)": kind != "gpt2",
            "cross-attention": parse_scalar(
                "add_cross_attention", config.get("add_cross_attention")
            ),
        }
    )
    given = {ours: config[theirs] for theirs, ours in SETTINGS.items() if theirs in config}
    return {"act_fn": "gelu_new", "n_heads": 12, **_FIXED, **given}


def from_gpt2(weights: Weights, settings: Mapping[str, Any]) -> Transformer:
    ask(settings, {"n_heads": True, "act_fn": True})
    weights, vocab = dict(weights), shape(weights, "wte.weight", 2)[0]
    head = "wte.weight"
    if "lm_head.weight" in weights or not settings.get("tie_word_embeddings", True):
        shape(weights, head := "lm_head.weight", 2)
    ends = {"unembed.W_U": weights[head].T, "unembed.b_U": torch.zeros(vocab)}
    ends["embed.W_E"] = weights.pop("wte.weight")
    weights.pop("lm_head.weight", None)
    return assemble(_backbone(weights, settings) | ends, _FIXED | dict(settings))


def from_garg(weights: Weights, settings: Mapping[str, Any]) -> Transformer:
    """Affine maps stand in for the embedding and the head. The backbone's own table is unused."""
    refuse({"an LSTM backbone": any(name.startswith("_lstm.") for name in weights)})
    ask(settings, {"n_heads": True})
    weights = {name.removeprefix("_backbone."): tensor for name, tensor in weights.items()}
    weights.pop("wte.weight", None)
    ends = {}
    for theirs, ours in {"_read_in": "embed.{}_E", "_read_out": "unembed.{}_U"}.items():
        shape(weights, f"{theirs}.weight", 2)
        shape(weights, f"{theirs}.bias", 1)
        ends[ours.format("W")] = weights.pop(f"{theirs}.weight").T
        ends[ours.format("b")] = weights.pop(f"{theirs}.bias")
    return assemble(
        _backbone(weights, settings) | ends, {"act_fn": "gelu_new", **_FIXED, **settings}
    )


def _backbone(weights: Weights, settings: Mapping[str, Any]) -> Weights:
    """GPT-2's tensors under our names. Any others keep their own, and are reported."""
    width = shape(weights, "wpe.weight", 2)[1]
    heads = head_count(settings, width)
    left = {n: t for n, t in weights.items() if not re.search(r"\.attn\.(masked_)?bias$", n)}

    def take(name: str, *sizes: int) -> torch.Tensor:
        found = shape(left, name, len(sizes) or (2 if re.search(r"c_\w+\.weight", name) else 1))
        if sizes and found != sizes:
            raise ValueError(f"{name} is {list(found)}, not {list(sizes)}.")
        return left.pop(name)

    ours = {"pos_embed.W_pos": left.pop("wpe.weight")}
    ours |= {"ln_final.w": take("ln_f.weight"), "ln_final.b": take("ln_f.bias")}
    layers = [int(found[1]) for name in left if (found := re.match(r"h\.(\d+)\.", name))]
    for layer in range(max(layers, default=0) + 1):
        at = f"h.{layer}."
        block = {name: take(at + theirs) for theirs, name in _BLOCK.items()}
        block["attn.W_O"] = take(at + "attn.c_proj.weight", width, width).unflatten(0, (heads, -1))
        W = take(at + "attn.c_attn.weight", width, 3 * width).unflatten(1, (3, heads, -1))
        b = take(at + "attn.c_attn.bias", 3 * width).unflatten(0, (3, heads, -1))
        for index, part in enumerate("QKV"):
            block |= {f"attn.W_{part}": W[:, index].transpose(0, 1), f"attn.b_{part}": b[index]}
        ours |= {f"blocks.{layer}.{name}": tensor for name, tensor in block.items()}
    return ours | left
