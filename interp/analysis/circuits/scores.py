"""Three ways to score edges. An effect is the share of the gap that is lost without the edge."""

from collections.abc import Iterable, Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from interp.activations.edges import Mask
from interp.analysis.circuits.trial import Trial
from interp.core.progress_bar import tqdm

Effects = Float[Tensor, "estimate_low_high edge"]  # in the order of `Mask.nonzero`


def slowly[Item](items: Sequence[Item], what: str) -> Iterable[Item]:
    """The items, with a progress bar if they turn out to take long."""
    return tqdm(items, what, leave=False, delay=10, unit="trial")


def without(kept: Mask, edge: list[int]) -> Mask:
    """A copy that lacks one [destination, source]."""
    fewer = kept.clone()
    fewer[tuple(edge)] = False
    return fewer


def exact(trial: Trial, edges: Mask) -> Effects:
    """Patch each edge alone in the intact model."""
    whole, each = trial.graph.exists, edges.nonzero().tolist()
    values = [trial.values(without(whole, edge)) for edge in slowly(each, "Patching")]
    return _shares(trial, trial.metric.clean - torch.stack(values))


def integrated_gradients(trial: Trial, steps: int) -> Effects:
    """EAP-IG (Hanna et al. 2024), by the midpoint rule. It has no intervals."""
    shares = [(step + 0.5) / steps for step in range(steps)]
    slopes = trial.patcher.gradients(lambda outputs: trial.metric(outputs).mean(), shares)
    return -slopes[trial.graph.exists][None].double() / trial.metric.gap


def greedy(trial: Trial, threshold: float) -> Effects:
    """From the logits backwards, drop each edge whose effect is below the threshold, as in ACDC.

    An edge's effect is measured in what is left of the model when its turn comes.
    """
    kept, losses = trial.graph.exists, []
    for edge in slowly(kept.nonzero().tolist()[::-1], "Pruning"):
        fewer = without(kept, edge)
        losses.append(trial.values(kept) - trial.values(fewer))
        if abs(losses[-1].mean() / trial.metric.gap) < threshold:
            kept = fewer
    return _shares(trial, torch.stack(losses[::-1]))


def _shares(trial: Trial, losses: Float[Tensor, "edge pair"]) -> Effects:
    return trial.metric.interval(losses + trial.metric.corrupt)
