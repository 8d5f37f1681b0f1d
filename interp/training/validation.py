"""The checks that data and weights pass before a run is scored or analysed."""

import dataclasses

import torch
from einops import rearrange

from interp.core.padding import gather_columns, get_column_order, has_padding_before_tokens
from interp.nn import HookedModel
from interp.nn.hooked import Inputs
from interp.tasks import Batch


def require_finite_weights(model: HookedModel) -> None:
    """Raise `ValueError`, naming the parameter, if a weight is NaN or infinite."""
    with torch.no_grad():
        if torch.stack([parameter.sum() for parameter in model.parameters()]).sum().isfinite():
            return
    for name, parameter in model.named_parameters():
        if count := int((~parameter.isfinite()).sum()):
            raise ValueError(
                f"The model's parameter {name!r} has {count:,} NaN or infinite values. "
                "Load a checkpoint from before training diverged, or train with a lower lr."
            )


def require_finite_inputs(inputs: Inputs, name: str = "inputs") -> None:
    """Raise `ValueError`, naming the sequence and position, if an input is NaN or infinite."""
    if not inputs.is_floating_point() or inputs.sum().isfinite():
        return
    for sequence, position, *_ in (~inputs.isfinite()).nonzero()[:1].tolist():
        raise ValueError(
            f"{name} has NaN or infinity in sequence {sequence} at position {position}. "
            "Remove that sequence, or replace the value."
        )


def sanitize_batch(batch: Batch, pad_id: int | None) -> Batch:
    """Return `batch` with `pad_id`, or zero, as the inputs under its padding.

    Raises:
        ValueError: An input outside the padding is NaN or infinite.
    """
    if not batch.real.all():
        inputs = batch.inputs
        if inputs.is_floating_point():
            inputs = inputs.where(rearrange(batch.real, "batch pos -> batch pos 1"), 0)
        else:
            inputs = inputs.where(batch.real, pad_id or 0)
        batch = dataclasses.replace(batch, inputs=inputs, mask=batch.mask & batch.real)
    require_finite_inputs(batch.inputs)
    return batch


def move_padding_to_end(batch: Batch) -> Batch:
    """Return a batch in which column t holds position t of every sequence."""
    if not has_padding_before_tokens(batch.real):
        return batch
    column_order = get_column_order(batch.real)
    return batch.map(lambda tensor: gather_columns(tensor, column_order))
