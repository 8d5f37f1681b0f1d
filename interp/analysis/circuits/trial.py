"""Evaluating circuits on pairs."""

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from interp.activations.edge_patching import EdgePatcher
from interp.activations.edges import Mask, transformer
from interp.analysis.metric import MetricFunction, pair_metric
from interp.analysis.pair_positions import get_answer_columns
from interp.tasks import Pairs
from interp.training import Run

ROUNDING = 1e-5


class Trial:
    """The metric on some pairs when a circuit's edges are live and all others are corrupt."""

    def __init__(self, run: Run, pairs: Pairs, metric: MetricFunction | None) -> None:
        model = transformer(run.model, "A circuit")
        columns = get_answer_columns(model, pairs) if metric is None else None
        at = columns if isinstance(columns, int) else None
        self.patcher = EdgePatcher(model, pairs.clean, pairs.corrupt, at)
        self.run, self.pairs, self.graph = run, pairs, self.patcher.graph
        ends = self.patcher.clean_outputs, self.patcher.corrupt_outputs
        self.metric = pair_metric(run, pairs, metric, outputs=ends)
        self._known = {
            _key(self.graph.exists): self.metric.clean,
            _key(torch.zeros_like(self.graph.exists)): self.metric.corrupt,
        }

    def values(self, kept: Mask) -> Float[Tensor, " pair"]:
        """The metric for each pair."""
        kept = self.graph.connected(kept)
        if (key := _key(kept)) not in self._known:
            self._known[key] = self.metric(self.patcher.outputs(self.graph.exists & ~kept)).clone()
        return self._known[key]

    def reaches(self, kept: Mask, target: float, *, surely: bool = True) -> bool:
        """Whether the faithfulness is at least `target`, and overshoots 1 by no more than that.

        `surely` asks the same of the estimate less two standard errors. That is a margin for the
        search, and no confidence bound: the reported interval comes from other pairs.
        """
        gains = (self.values(kept) - self.metric.corrupt).double()
        gaps = (self.metric.clean - self.metric.corrupt).double()
        value = float(gains.sum() / gaps.sum())
        standard_error = float((gains - value * gaps).norm() / gaps.sum().abs())
        lower_shortfall = 1 - value + 2 * standard_error if surely else 0
        return max(abs(1 - value), lower_shortfall) <= 1 - target + ROUNDING


def _key(mask: Mask) -> bytes:
    return np.packbits(mask.numpy()).tobytes()
