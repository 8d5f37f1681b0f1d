"""The mean activation at each position, which stands in for what is ablated."""

from functools import partial

import torch
from jaxtyping import Bool
from torch import Tensor

from interp.activations.record import Activations, capture
from interp.activations.sites import Site
from interp.analysis.interventions.data import at_positions
from interp.tasks import Batch
from interp.training import Run


def unpadded(site: Site, batch: Batch, value: Tensor) -> Bool[Tensor, "batch ..."]:
    """Where a site's value is not padding, shaped to broadcast against it."""
    real = at_positions(site, batch.real, batch)
    real = real[:, None] if site.head_axis == 1 and site.head is None else real
    return real.reshape(*real.shape, *[1] * (value.ndim - real.ndim))


@torch.no_grad()
def totals_and_counts(
    run: Run, reference: Batch, sites: list[Site]
) -> dict[str, tuple[Tensor, Tensor]]:
    """Each site's sum over the sequences, without padding, and how many went into each entry."""
    reference = reference.to(run.model.device)
    totals: Activations = {}
    for part in run.parts(reference):
        found = capture(run.model, sites, partial(run.forward, part))
        for site, (name, value) in zip(sites, found.items(), strict=True):
            totals[name] = totals.get(name, 0) + value.where(unpadded(site, part, value), 0).sum(0)
    return {
        name: (total, unpadded(site, reference, total[None]).sum(0))
        for site, (name, total) in zip(sites, totals.items(), strict=True)
    }
