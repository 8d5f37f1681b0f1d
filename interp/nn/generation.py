"""Autoregressive sampling from a causal model."""

from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from jaxtyping import Int
from torch import Tensor

from interp.core.limits import MAX_REPEATS, require_count
from interp.core.padding import PADDING_ID, gather_columns
from interp.core.seeds import stream

if TYPE_CHECKING:
    from interp.nn.hooked import HookedModel


def generate_tokens(
    model: "HookedModel",
    tokens: Int[Tensor, "batch pos"],
    max_new_tokens: int,
    temperature: float,
    seed: int,
    stop_id: int | None,
) -> Int[Tensor, "batch pos+new"]:
    """Implement `HookedModel.generate`, which documents the parameters."""
    config = model.config
    if not model.predicts_next_token:
        raise ValueError("Only a causal model that predicts its own tokens can generate.")
    require_count("max_new_tokens", max_new_tokens, least=0, most=MAX_REPEATS)
    if not temperature >= 0:
        raise ValueError(f"temperature must be zero or more, not {temperature}.")
    tokens = model.checked(tokens)
    attention_mask = model.infer_attention_mask(tokens)
    lengths, offsets = attention_mask.sum(1), attention_mask.byte().argmax(1, keepdim=True)
    if not lengths.all():
        raise ValueError("Every prompt needs at least one token.")
    padding_id = PADDING_ID if config.pad_id is None else config.pad_id
    sequences = F.pad(
        tokens.where(attention_mask, padding_id), (0, max_new_tokens), value=padding_id
    )

    # Rotate the left padding to the end of each row, so that columns equal positions.
    column_count = sequences.shape[1]
    columns = torch.arange(column_count, device=tokens.device)
    sequences = gather_columns(sequences, (columns + offsets) % column_count)
    generator, memory = stream(seed, "generate", device=tokens.device), dict[object, object]()
    is_stopped, end_positions, cached_count = torch.zeros_like(lengths).bool(), lengths.clone(), 0
    for position in range(int(lengths.min()), int(lengths.max()) + max_new_tokens):
        logits = model(sequences[:, cached_count:position], memory=memory)[:, -1].float()
        cached_count = position
        is_active = ~is_stopped & (position >= lengths) & (position < lengths + max_new_tokens)
        if (logits.isnan().any(1) & is_active).any():
            raise ValueError(
                f"The logits for position {position} are NaN. Check the weights and any hooks."
            )
        gumbel_noise = -torch.empty_like(logits).exponential_(generator=generator).log()
        sampled_ids = (logits + temperature * gumbel_noise).argmax(1)
        sequences[:, position] = sampled_ids.where(is_active, sequences[:, position])
        end_positions += is_active
        if stop_id is not None:
            is_stopped |= is_active & (sampled_ids == stop_id)
            if is_stopped.all():
                break
    sequences = gather_columns(sequences, (columns - offsets) % column_count)
    end_columns = end_positions[:, None] + offsets
    if stop_id is not None and config.pad_id is None:
        sequences.masked_fill_(is_stopped[:, None] & (columns >= end_columns), stop_id)
    return sequences[:, : int(end_columns.max())] if is_stopped.all() else sequences
