"""Finding out, with certainty, that a metric reads the outputs at one position only."""

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from interp.analysis.metric import Contrast, PairMetric
from interp.tasks.task import Outputs


class ReadsMore(Exception):
    """The metric needs more than the outputs at one position."""


class _Window:
    """Stands in for the outputs. Their values come out only through `[pairs, position, ...]`.

    It is not a tensor, so any other use of it fails and cannot go unnoticed.
    """

    def __init__(self, outputs: Outputs) -> None:
        self._outputs, self.positions = outputs, set[int]()
        self.shape, self.ndim = outputs.shape, outputs.ndim
        self.dtype, self.device = outputs.dtype, outputs.device

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> Tensor:
        pairs, position, *rest = index if isinstance(index, tuple) else (None, None)
        rows = isinstance(pairs, Tensor) and pairs.dtype == torch.long
        every = pairs is ... and len(rest) == 1 and type(rest[0]) in (int, slice)
        if type(position) is not int or not (rows or every or isinstance(pairs, slice | range)):
            raise ReadsMore
        self.positions.add(position % self.shape[1])
        return self._outputs[index]


def _watched(metric: PairMetric, outputs: Outputs) -> tuple[Float[Tensor, " pair"], set[int]]:
    window: Any = _Window(outputs)
    try:
        return metric.function(window).to(outputs).reshape(len(outputs)), window.positions
    except Exception as error:  # a fault of the metric's own recurs on the whole outputs
        raise ReadsMore from error


def position(metric: PairMetric, outputs: Outputs) -> int:
    """The one position that the metric reads in these outputs. Otherwise, `ReadsMore`."""
    if isinstance(metric.function, Contrast):
        if not isinstance(metric.function.at, int):
            raise ReadsMore
        return metric.function.at
    read = _watched(metric, outputs.clone())[1]
    if len(read) != 1:
        raise ReadsMore
    return read.pop()


def values(
    metric: PairMetric, there: Float[Tensor, "run pair 1 d_output"], at: int, length: int
) -> Float[Tensor, "run pair"]:
    """The metric from the outputs at `at`, or `ReadsMore` if their values lead it elsewhere."""
    if isinstance(metric.function, Contrast):
        return metric.function.read(there[:, :, 0])
    found = [_watched(metric, each.expand(-1, length, -1)) for each in there]
    if any(read != {at} for _, read in found):
        raise ReadsMore
    return torch.stack([each for each, _ in found])
