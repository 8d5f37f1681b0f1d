"""Positions in padded batches.

A position counts the tokens of one sequence: 0 is its first token and -1 its last, on whichever
side the padding is. A column is an index into the position axis of a padded tensor.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Int, Shaped
from torch import Tensor

PADDING_ID = -1  # marks padding in the inputs of a task that has no padding token
AttentionMask = Bool[Tensor, "batch pos"]
Positions = int | slice | Sequence[int]


def infer_attention_mask(
    token_ids: Int[Tensor, "batch pos"],
    pad_id: int | None = None,
    *,
    is_causal: bool = True,
    bos_id: int | None = None,
) -> AttentionMask:
    """Return a mask that is false on padding, where `token_ids` is `pad_id` or `PADDING_ID`.

    As in TransformerLens, a causal model has padding only at either end of a row, and if `bos_id`
    equals `pad_id`, the last leading one is the start token.
    """
    is_token = token_ids.long() != PADDING_ID
    mask = is_token if pad_id is None else is_token & (token_ids != pad_id)
    if pad_id is not None and bos_id == pad_id:
        is_leading = is_token & (mask.cumsum(1) == 0)
        mask = mask | (is_leading & ~F.pad(is_leading[:, 1:], (0, 1)))
    if not is_causal:
        return mask
    token_counts = mask.cumsum(1)
    return mask | ((token_counts > 0) & (token_counts < token_counts[:, -1:]))


def has_padding_before_tokens(attention_mask: AttentionMask) -> bool:
    """Return whether positions and columns differ, as they do with left padding."""
    return bool((attention_mask[:, 1:] > attention_mask[:, :-1]).any())


def get_column_order(attention_mask: AttentionMask) -> Int[Tensor, "batch pos"]:
    """Return each row's token columns in order, followed by its padding columns."""
    return attention_mask.byte().argsort(dim=1, descending=True, stable=True)


def gather_columns(
    values: Shaped[Tensor, "batch pos ..."], columns: Int[Tensor, "batch selected"]
) -> Shaped[Tensor, "batch selected ..."]:
    """Return `values[row, columns[row]]` for every row."""
    row_indices = torch.arange(len(columns), device=values.device)
    return values[row_indices[:, None], columns.to(values.device)]


def get_columns(
    positions: Positions, attention_mask: AttentionMask | None, column_count: int, subject: str
) -> slice | list[int] | Int[Tensor, "batch selected"]:
    """Convert positions to columns. The result is a tensor only if rows need different columns.

    A non-negative position beyond the end of a sequence maps to one of its padding columns.

    Raises:
        ValueError: A position is out of range, or a slice has a negative bound and the sequence
            lengths differ. The message starts with `subject`.
    """
    if isinstance(positions, slice):
        return _get_slice_columns(positions, attention_mask, subject)
    positions = [positions] if isinstance(positions, int) else list(positions)
    _validate_range(positions, -column_count, column_count, subject)
    if attention_mask is None or not positions:
        return [position % column_count for position in positions]
    lengths = attention_mask.sum(1, keepdim=True)
    _validate_range([min(positions)], -int(lengths.min()), column_count, subject)
    indices = lengths.new_tensor(positions)
    return get_column_order(attention_mask).gather(1, indices + (indices < 0) * lengths)


def select_positions(
    values: Shaped[Tensor, "batch ..."],
    axis: int,
    positions: Positions,
    attention_mask: AttentionMask | None,
    subject: str,
) -> Shaped[Tensor, "batch ..."]:
    """Return `values` at `positions` along `axis`, which is kept. See `get_columns` for errors."""
    columns = get_columns(positions, attention_mask, values.shape[axis], subject)
    values = values.transpose(1, axis)
    values = gather_columns(values, columns) if isinstance(columns, Tensor) else values[:, columns]
    return values.transpose(1, axis)


def _get_slice_columns(
    positions: slice, attention_mask: AttentionMask | None, subject: str
) -> slice | Int[Tensor, "batch selected"]:
    if attention_mask is None:
        return positions
    column_order = get_column_order(attention_mask)
    if min(positions.start or 0, positions.stop or 0) >= 0:
        return column_order[:, positions]
    shortest, longest = map(int, attention_mask.sum(1).aminmax())
    if shortest != longest:
        raise ValueError(
            f"{subject}: the slice counts from the end, but the sequences differ in length "
            f"({shortest} to {longest}). List the positions instead, as in [-2, -1]."
        )
    return column_order[:, :longest][:, positions]


def _validate_range(positions: list[int], minimum: int, stop: int, subject: str) -> None:
    for position in positions:
        if not minimum <= position < stop:
            length = -minimum if position < 0 else stop
            raise ValueError(
                f"{subject}: position {position} is out of range for sequence length {length}."
            )
