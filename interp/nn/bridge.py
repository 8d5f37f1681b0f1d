"""Export to TransformerLens's own native model."""

import copy
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from jaxtyping import Float, Int, Shaped
from torch import Tensor, nn
from transformer_lens.model_bridge import TransformerBridge
from transformer_lens.utilities.tl_checkpoint_conversion import convert_tl_checkpoint

from interp.core.padding import AttentionMask

if TYPE_CHECKING:
    from interp.nn.transformer import Transformer


def to_bridge(model: "Transformer") -> TransformerBridge:
    config = model.config
    lacking = {
        "vector inputs": config.d_input,
        f"{config.attention} attention": config.attention != "softmax",
        "windows": config.window,
        f"{config.positions} positions": config.positions in ("sinusoidal", "scalar", "none"),
        "mask_query": config.mask_query,
    }
    if features := [feature for feature, used in lacking.items() if used]:
        raise ValueError(f"TransformerLens's native model has no {' and no '.join(features)}.")
    cfg = copy.copy(model.cfg)
    tokenizer = copy.deepcopy(model.tokenizer)  # the bridge changes its settings
    if tokenizer is not None:
        # The bridge would reload it from this path, which may be deleted or on the network.
        tokenizer.name_or_path = ""
        tokenizer.init_kwargs.pop("name_or_path", None)
    with torch.random.fork_rng(devices=[]):  # it initializes its weights on the CPU
        bridge = TransformerBridge.boot_native(
            cfg, tokenizer=tokenizer, device=model.device, dtype=model.W_U.dtype
        )
    weights = convert_tl_checkpoint(model.state_dict(), cfg)
    # The native read-out is built without a bias.
    bridge.unembed.original_component.bias = nn.Parameter(weights["unembed.bias"].clone())
    bridge.load_state_dict(weights)
    native_model = bridge.original_model
    native_model.forward = partial(_mask_padding, native_model.forward, model.get_mask_function())
    return bridge.eval()


def _mask_padding(
    forward: Callable[..., Tensor],
    infer_mask: Callable[[Tensor], AttentionMask],
    input_ids: Int[Tensor, "batch pos"] | None = None,
    attention_mask: Shaped[Tensor, "batch pos"] | None = None,
    position_ids: Int[Tensor, "batch pos"] | None = None,
    **kwargs: Any,
) -> Float[Tensor, "batch pos d_output"]:
    """Call the native `forward` with the mask and positions of padded ids: it has no `pad_id`."""
    if (
        input_ids is not None
        and attention_mask is None
        and not (mask := infer_mask(input_ids)).all()
    ):
        input_ids, attention_mask = input_ids.clamp(min=0), mask.long()
        position_ids = (mask.cumsum(1) - 1).clamp(min=0) if position_ids is None else position_ids
    return forward(input_ids, attention_mask, position_ids, **kwargs)
