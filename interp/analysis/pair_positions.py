"""Positions in pairs whose sequences are padded."""

import dataclasses
from collections.abc import Callable

import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.core.padding import gather_columns, get_column_order, has_padding_before_tokens
from interp.nn import HookedModel
from interp.tasks import Pairs
from interp.tasks.task import Outputs
from interp.training.validation import require_finite_inputs

MetricFunction = Callable[[Outputs], Float[Tensor, " pair"]]
AnswerColumns = int | Int[Tensor, " pair"]  # a tensor only if the pairs differ in length


def align_pairs(
    model: HookedModel, pairs: Pairs, metric: MetricFunction | None
) -> tuple[Pairs, MetricFunction | None]:
    """Return `pairs` with their padding last, and a `metric` that still sees the original columns.

    Raises:
        ValueError: An input is not finite, or the two sides of a pair differ in length.
    """
    require_finite_inputs(pairs.clean, "pairs.clean")
    require_finite_inputs(pairs.corrupt, "pairs.corrupt")
    clean_mask, corrupt_mask = map(model.infer_attention_mask, (pairs.clean, pairs.corrupt))
    clean_lengths, corrupt_lengths = clean_mask.sum(1).cpu(), corrupt_mask.sum(1).cpu()
    for index in (clean_lengths != corrupt_lengths).nonzero()[:1, 0].tolist():
        raise ValueError(
            f"Clean and corrupt inputs must have the same length, but in pair {index} they have "
            f"{clean_lengths[index]} and {corrupt_lengths[index]} tokens, without the padding."
        )
    if not any(map(has_padding_before_tokens, (clean_mask, corrupt_mask))):
        return pairs, metric
    column_order = get_column_order(clean_mask)
    aligned = dataclasses.replace(
        pairs,
        clean=gather_columns(pairs.clean, column_order),
        corrupt=gather_columns(pairs.corrupt, get_column_order(corrupt_mask)),
    )
    if not callable(metric):
        return aligned, metric
    original_columns = column_order.argsort(1)

    def compute_metric(outputs: Outputs) -> Float[Tensor, " pair"]:
        return metric(gather_columns(outputs, original_columns))

    compute_metric.__name__ = getattr(metric, "__name__", type(metric).__name__)
    return aligned, compute_metric


def get_answer_columns(model: HookedModel, pairs: Pairs) -> AnswerColumns:
    """Return the column of position `pairs.at` in each of the aligned pairs.

    Raises:
        ValueError: A pair is too short to have that position.
    """
    lengths = model.infer_attention_mask(pairs.clean).sum(1)
    shortest, longest = map(int, lengths.aminmax())
    if not -shortest <= pairs.at < shortest:
        raise ValueError(
            f"pairs.at={pairs.at} is out of range for pair {int(lengths.argmin())}, "
            f"which has {shortest} tokens."
        )
    if pairs.at >= 0 or shortest == longest:
        return pairs.at % shortest
    return (lengths + pairs.at).to(model.device)


def select_answer_outputs(
    outputs: Float[Tensor, "... pair pos d_output"], columns: AnswerColumns
) -> Float[Tensor, "... pair d_output"]:
    """Return each pair's outputs at its answer column."""
    if isinstance(columns, int):
        return outputs[..., columns, :]
    pair_indices = torch.arange(len(columns), device=outputs.device)
    return outputs[..., pair_indices, columns.to(outputs.device), :]
