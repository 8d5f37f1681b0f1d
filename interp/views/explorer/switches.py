"""Switching heads and MLPs off."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from interp.activations.edges import components
from interp.activations.intervene import editing
from interp.activations.sites import Site
from interp.analysis.interventions.means import totals_and_counts
from interp.core.limits import unknown
from interp.nn import HookedModel
from interp.tasks import Batch
from interp.training import Run

WAYS = ("mean", "zero")
# By hook name. The last row is the mean over all positions.
Means = Mapping[str, Float[Tensor, "pos+1 ..."]]


def means_of(run: Run, reference: Batch) -> Means:
    """Each component's mean at every position that the reference reaches, and over all of them."""
    names = list(dict.fromkeys(site.name for site in components(run.model).values()))
    means = {}
    for name, (total, count) in totals_and_counts(run, reference, [*map(Site, names)]).items():
        overall = total.sum(0, keepdim=True) / count.sum()
        means[name] = torch.cat([(total / count)[count.flatten() > 0], overall])
    return means


def replaced(
    model: HookedModel, names: Sequence[str], means: Means | None
) -> contextlib.AbstractContextManager[None]:
    """Within the block, these components give their means, or zero if there are none."""
    known = components(model)
    for name in names:
        if name not in known:
            raise unknown("head or MLP", name, known)

    def mean(site: Site, old: Tensor) -> Tensor:
        if means is None:
            return old.new_zeros(())
        rows = site.select(means[site.name][None])
        return rows[:, torch.arange(old.shape[1]).clamp(max=rows.shape[1] - 1)]

    return editing(model, [(known[name], partial(mean, known[name])) for name in names])


@contextlib.contextmanager
def switched_off(run: Run, names: Sequence[str], reference: Batch | None = None) -> Iterator[None]:
    """Within the block, heads such as "L0H1" and MLPs such as "L1MLP" are switched off.

    Each gives its mean at that position over the `reference` sequences, as in `ip.ablate`, and
    past their end its mean over all positions. With no reference it gives zero.

    >>> import interp as ip
    >>> run = ip.load("dyck")
    >>> with switched_off(run, ["L1H0", "L1H1", "L1H2", "L1H3"], run.task.sample(16)):
    ...     run.evaluate(run.task.sample(16, seed=1)).metrics["close_accuracy"] < 0.9
    True
    """
    with replaced(run.model, names, None if reference is None else means_of(run, reference)):
        yield
