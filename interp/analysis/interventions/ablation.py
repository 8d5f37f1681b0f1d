"""What a model loses without a head, an MLP or any other site."""

from functools import partial
from typing import Literal

import torch
from torch import Tensor

from interp.activations.edges import components
from interp.activations.intervene import always
from interp.activations.record import Activations, capture
from interp.activations.sites import Site, Sites, resolve
from interp.analysis.entry import validate_arguments
from interp.analysis.interventions.data import grouped
from interp.analysis.interventions.effects import (
    Effects,
    Tallier,
    Tally,
    effects_table,
    main_metric,
    scored_batch,
)
from interp.analysis.interventions.means import totals_and_counts, unpadded
from interp.core.limits import unknown
from interp.core.seeds import stream
from interp.core.words import counted, synonyms
from interp.nn import HookedModel
from interp.tasks import Batch
from interp.training import Run
from interp.training.run import require_run

WAYS = ("mean", "resample", "zero")
LEAST_REFERENCE = 8


class Ablation(Effects):
    """The `Effects` of ablation, with a row for each site."""

    @property
    def summary(self) -> str:
        about, worst = self.settings, str(self.table["loss_change"].fillna(torch.inf).idxmax())
        lead = f"The loss rises most without {worst}, which" if len(self.table) > 1 else None
        return (
            f"{about['how'].capitalize()} ablation on {counted(about['sequences'], 'sequence')}. "
            f"{lead or f'Losing {worst}'} {self._told(self.table.loc[worst])}."
        )


@synonyms(data="batch")
@validate_arguments()
@torch.no_grad()
def ablate(
    run: Run,
    sites: Sites = "heads",
    how: Literal["mean", "resample", "zero"] = "mean",
    batch: Batch | None = None,
    *,
    together: bool = False,
    reference: Batch | None = None,
    seed: int = 0,
) -> Ablation:
    """Replace each site in turn, or all `together`, and score the task on `batch`.

    `sites` is "heads", "mlp" or any sites. "mean" puts in the site's mean at that position over
    the `reference` sequences, by default the batch; "resample" its value in another of them.

    >>> import interp as ip
    >>> run = ip.load("dyck")
    >>> table = ablate(run, "mlp", "mean", run.task.sample(16)).table
    >>> list(table.index), list(table.columns[:4])
    (['blocks.0.hook_mlp_out', 'blocks.1.hook_mlp_out'], ['score', 'change', 'low', 'high'])
    """
    require_run(run, "ablate")
    if isinstance(how, Batch):
        raise TypeError("The third argument is how to ablate. Pass a batch by keyword: batch=...")
    if how not in WAYS:
        raise unknown("ablation", how, WAYS)
    chosen, batch = _components(run.model, sites), scored_batch(run, batch, seed)
    groups = grouped(chosen, together)
    parts = run.parts(batch)
    if how != "zero":
        source = batch if reference is None else scored_batch(run, reference, seed)
        source = _aligned(source, batch)
        sums = totals_and_counts(run, source, chosen)
        means = {name: total / count.clamp(min=1) for name, (total, count) in sums.items()}
        donors = _donors(len(batch), len(source), seed).split(len(parts[0]))
    found: dict[str, list[Tally]] = {name: [] for name in groups}
    for index, part in enumerate(parts):
        values = dict.fromkeys(map(str, chosen), torch.zeros(())) if how == "zero" else means
        if how == "resample":
            values = _filled(run, source[donors[index]], chosen, means)
        tally = Tallier(run, part)
        for name, group in groups.items():
            changes = [(site, always(values[str(site)])) for site in group]
            found[name].append(tally(changes))
    changed = {name: torch.cat(pieces) for name, pieces in found.items()}
    settings = {"how": how, "metric": main_metric(run, batch), "sequences": len(batch)}
    tally = Tallier(run, batch)
    baseline = tally([])
    table = effects_table(baseline, changed, tally.supports, "site")
    return Ablation(table, settings | {"seed": seed})


def _components(model: HookedModel, sites: Sites) -> list[Site]:
    if sites not in ("heads", "mlp"):
        return resolve(model, sites)
    found = [s for s in components(model).values() if (s.head is None) == (sites == "mlp")]
    if not found:
        raise ValueError(f"This model has no {sites} to ablate. Name sites from model.hook_dict.")
    return found


def _aligned(reference: Batch, batch: Batch) -> Batch:
    """The reference, cut to the batch's length."""
    length = batch.real.shape[1]
    if len(reference) < LEAST_REFERENCE:
        raise ValueError(
            f"Replacement values need at least {LEAST_REFERENCE} sequences to come from, not "
            f"{len(reference)}. Pass reference=task.sample(256)."
        )
    longest = int(reference.real.sum(1).max())
    if longest < batch.real.sum(1).max() or reference.real.shape[1] < length:
        raise ValueError(f"The reference has {longest} positions, fewer than the batch's {length}.")
    return reference.map(lambda tensor: tensor[:, :length])


def _donors(count: int, available: int, seed: int) -> Tensor:
    """For each sequence, the number of another one."""
    steps = torch.randint(1, available, (count,), generator=stream(seed, "resample"))
    return (torch.arange(count) + steps) % available


def _filled(run: Run, donors: Batch, sites: list[Site], means: Activations) -> Activations:
    """The donors' activations, with the mean where a donor is padding."""
    found = capture(run.model, sites, partial(run.forward, donors))
    return {
        name: value.where(unpadded(site, donors, value), means[name])
        for site, (name, value) in zip(sites, found.items(), strict=True)
    }
