"""Unlabelled positions: `NO_TARGET` in class targets, class variables or the answers of pairs."""

from dataclasses import replace

import torch
from jaxtyping import Bool, Shaped
from torch import Tensor

from interp.tasks.batch import NO_TARGET, Batch
from interp.tasks.pairs import Pairs, subset
from interp.tasks.task import Task

Mask = Bool[Tensor, "batch pos"]


def get_labelled_mask(
    values: Shaped[Tensor, "batch pos ..."], where: Mask, name: str, is_class: bool | None = None
) -> Mask:
    """The positions of `where` at which `values` has a label. Integers are classes by default.

    >>> get_labelled_mask(torch.tensor([[0, -100]]), torch.ones(1, 2).bool(), "depth")
    tensor([[ True, False]])

    Raises:
        ValueError: `values` is NaN or infinite at one of those positions.
    """
    if values.is_floating_point():
        is_invalid = _reduce_to_positions(~values.isfinite(), where) & where
        for sequence, position in is_invalid.nonzero()[:1].tolist():
            raise ValueError(
                f"{name} has NaN or infinity in sequence {sequence} at position {position}. "
                "Replace the value, or leave that position out."
            )
    if is_class is None:
        is_class = not values.is_floating_point()
    if not is_class or not values.dtype.is_signed:
        return where
    return where & ~_reduce_to_positions(values == NO_TARGET, where)


def is_class_variable(task: Task, batch: Batch, name: str) -> bool:
    """Whether `batch.latents[name]` holds classes: as `task` declares, or else by its dtype."""
    if variable := task.variables.get(name):
        return variable.kind == "class"
    return not batch.latents[name].is_floating_point()


def mask_unlabelled(task: Task, batch: Batch) -> Batch:
    """Return `batch` with its unlabelled targets removed from `mask`.

    A batch whose targets are exactly those of `task.encode` keeps its mask. Such a target is
    missing by construction, as after the last token of a text, and the oracle can still score it.

    Raises:
        ValueError: A real-valued target is NaN or infinite at a scored position.
    """
    mask = get_labelled_mask(batch.targets, batch.mask, "batch.targets")
    if mask is batch.mask or mask.equal(batch.mask):
        return batch
    encoded = _annotate_inputs(task, batch)
    if encoded and encoded.targets[encoded.real].long().equal(batch.targets[batch.real].long()):
        return batch
    return replace(batch, mask=mask)


def restore_variables(task: Task, batch: Batch) -> Batch:
    """Return `batch` with the task's own values where its class variables are unlabelled.

    A task's metrics and oracle read its variables, and would take `NO_TARGET` for an index.
    """
    incomplete = {
        name: values
        for name, values in batch.latents.items()
        if name in task.variables
        and is_class_variable(task, batch, name)
        and not get_labelled_mask(values, batch.real, name, True).equal(batch.real)
    }
    if not incomplete or not (encoded := _annotate_inputs(task, batch)):
        return batch
    latents = dict(batch.latents)
    for name in incomplete.keys() & encoded.latents.keys():
        values = incomplete[name]
        task_values = encoded.latents[name][encoded.real].to(values)
        filled = torch.zeros_like(values).index_put_((batch.real,), task_values)
        latents[name] = values.where(values != NO_TARGET, filled)
    return replace(batch, latents=latents)


def drop_unlabelled_pairs(pairs: Pairs) -> Pairs:
    """Return the pairs whose answer and counterfactual are both labelled.

    Raises:
        ValueError: No pair is labelled, or a real-valued answer is NaN or infinite.
    """
    if pairs.answers is None or pairs.counterfactuals is None:
        return pairs
    mask = torch.ones(len(pairs), 1, dtype=torch.bool)
    for name in ("answers", "counterfactuals"):
        mask = get_labelled_mask(getattr(pairs, name)[:, None], mask, f"pairs.{name}")
    if not mask.any():
        raise ValueError(
            f"Every pair has {NO_TARGET} (unlabelled) in pairs.answers or pairs.counterfactuals. "
            "Omit both to use the model's own predictions."
        )
    return pairs if mask.all() else subset(pairs, mask[:, 0])


def _reduce_to_positions(flags: Bool[Tensor, "batch pos ..."], where: Mask) -> Mask:
    return (flags.flatten(2).any(2) if flags.ndim > 2 else flags).to(where.device)


def _annotate_inputs(task: Task, batch: Batch) -> Batch | None:
    """The task's own labels for the inputs, with padding last, or None if it has none."""
    if batch.inputs.is_floating_point() or not task.defines("annotate"):
        return None
    positions = torch.arange(batch.real.shape[1], device=batch.real.device)
    attention_mask = positions < batch.real.sum(1, keepdim=True)
    inputs = torch.full_like(batch.inputs, task.pad_id or 0)
    inputs[attention_mask] = batch.inputs[batch.real]
    try:
        return task.annotate(inputs, attention_mask)
    except ValueError:  # a model also reads strings that its task forbids
        return None
