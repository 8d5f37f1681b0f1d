"""The rows and splits that interventions are fitted on."""

import torch
from jaxtyping import Bool, Float, Shaped
from torch import Tensor

from interp.activations.record import record
from interp.activations.sites import Site, Sites, resolve
from interp.core.seeds import stream
from interp.nn import HookedModel
from interp.tasks import Batch
from interp.training import Run

LEAST_DISTINCT = 16


def at_positions(
    site: Site, values: Shaped[Tensor, "batch pos ..."], batch: Batch
) -> Shaped[Tensor, "batch kept ..."]:
    """Any values of a batch, at a site's positions."""
    return Site("values", None, site.positions).select(values, batch.real)


def vector_sites(model: HookedModel, sites: Sites) -> list[Site]:
    """The sites, after checking that each holds one vector per position."""
    chosen = resolve(model, sites)
    for site in chosen:
        if site.head_axis == 1:
            raise ValueError(f"{site} is a pattern, which has no directions. Try hook_z.")
        if site.head_axis and site.head is None:
            raise ValueError(f"{site} has a vector for each head. Use ip.Site(name, head=...).")
    return chosen


def one_site(model: HookedModel, site: str | Site) -> Site:
    """The same, for a tool that works on a single site."""
    first, *rest = vector_sites(model, site)
    if rest:
        raise ValueError(f"Give one site, but {site} matches {1 + len(rest)}.")
    return first


def grouped(sites: list[Site], together: bool) -> dict[str, list[Site]]:
    """What each row of a table changes, by its name: one site, or all of them."""
    if together and len(sites) > 1:
        return {f"all {len(sites)} sites": sites}
    return {str(site): [site] for site in sites}


def rows(run: Run, batch: Batch, site: Site) -> Float[Tensor, "row width"]:
    """A site's activations at each of its positions that is not padding."""
    found = record(run, batch, site)[str(site)][at_positions(site, batch.real, batch)]
    if not found.isfinite().all():
        raise ValueError(f"The activations at {site} hold NaN or infinity.")
    return found


def held_out(
    inputs: Shaped[Tensor, "item ..."], share: float, seed: int, what: str
) -> Bool[Tensor, " item"]:
    """A random share of the items. Equal ones fall on the same side."""
    distinct, which = inputs.cpu().flatten(1).unique(dim=0, return_inverse=True)
    if len(distinct) < LEAST_DISTINCT:
        raise ValueError(
            f"Fitting and testing apart needs at least {LEAST_DISTINCT} distinct {what}, "
            f"not {len(distinct)}."
        )
    order = torch.randperm(len(distinct), generator=stream(seed, "held out"))
    return (order < share * len(distinct))[which].to(inputs.device)
