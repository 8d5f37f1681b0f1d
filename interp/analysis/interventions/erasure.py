"""Whether a model needs a variable: erase it, and compare with erasing something at random."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor

from interp.activations.fingerprints import visible_inputs
from interp.activations.intervene import editing
from interp.activations.record import reading
from interp.activations.sites import Site, Sites, residual_stream
from interp.analysis.entry import validate_arguments
from interp.analysis.interventions.data import at_positions, grouped, held_out, rows, vector_sites
from interp.analysis.interventions.effects import (
    TOKENS,
    Effects,
    Tallier,
    effects_table,
    main_metric,
    scored_batch,
)
from interp.analysis.interventions.leace import Eraser, Whitening, leace, readable
from interp.core.limits import unknown
from interp.core.seeds import stream
from interp.core.stats import ratio_interval
from interp.core.words import synonyms
from interp.tasks import Batch
from interp.tasks.unlabelled import get_labelled_mask, is_class_variable
from interp.training import Run
from interp.training.run import require_run

DRAWS = 3  # random subspaces, whose effects are averaged
LEAST_READABLE = 0.02  # with a lower R², LEACE removes only directions of chance correlation
MARGIN = 0.01  # of the intact loss, or of 0.1 if that is more: the least lead that counts


@dataclass(frozen=True, repr=False)
class Erasure(Effects):
    """The `Effects` of erasure, with the rows (site, "erased") and (site, "random").

    `readable` is the R² of a fresh linear probe after the edit, and `readable_before` without it.
    `used` tells for each site whether the variable is readable, and erasing it raises the loss
    clearly more than every random subspace does.
    `erasers` holds each site's fitted map.
    """

    used: Mapping[str, bool]
    erasers: Mapping[str, Eraser]

    @property
    def summary(self) -> str:
        losses, about = self.table["loss_change"].unstack(), self.settings
        site = str((losses["erased"] - losses["random"]).fillna(torch.inf).idxmax())
        erased, random = (self.table.loc[site].loc[way] for way in ("erased", "random"))
        where = [name for name, used in self.used.items() if used]
        harm = self.table.xs("erased", level="subspace")["loss_low"].max()
        if where:
            verdict = f"Erasure raises the loss more than its control at {', '.join(where)}."
        elif not self.table["readable_before"].max() > LEAST_READABLE:
            verdict = "The variable is hardly readable, so there is no linear code to erase."
        elif harm > about["margin"]:
            verdict = "Erasure raises the loss, but not clearly more than its control: undecided."
        else:
            verdict = "The loss holds, so there is no sign that the model uses this linear code."
        return (
            f"Erasing {about['variable']} at {site} (rank {erased['rank']:.0f}) takes a probe's R² "
            f"from {erased['readable_before']:.2f} to {erased['readable']:.2f}. On "
            f"{about['sequences']:,} held-out sequences it {self._told(erased)}; a random subspace "
            f"of that rank leaves {random['score']:.3g}. {verdict}"
        )


@synonyms(data="batch")
@validate_arguments()
@torch.no_grad()
def erase(
    run: Run,
    variable: str,
    sites: Sites | None = None,
    batch: Batch | None = None,
    *,
    together: bool = False,
    seed: int = 0,
) -> Erasure:
    """Remove all linear trace of a variable (LEACE) at each site in turn, and score the task.

    The sites are by default the residual stream of each layer. `together` erases at all of them,
    each fitted after those before it. Half of the batch fits the erasers and half scores them.
    Positions where a class variable is -100 are left out of the fit and of the probes.

    >>> import interp as ip
    >>> run, site = ip.load("dyck"), "blocks.1.hook_resid_post"
    >>> erase(run, "top", site, run.task.sample(32)).used[site]
    True
    """
    require_run(run, "erase")
    batch = scored_batch(run, batch, seed, 2 * TOKENS)
    if not isinstance(variable, str):
        raise TypeError("erase takes a variable's name. Add your own values to batch.latents.")
    if variable not in batch.latents:
        raise unknown("variable", variable, batch.latents)
    chosen = vector_sites(run.model, residual_stream(run.model) if sites is None else sites)
    order: list[Site] = []
    with reading(run.model, chosen, lambda site, _: order.append(site)):
        run.forward(batch[:1])
    chosen = order  # as they run, since each eraser is fitted after the earlier ones
    for site in chosen:  # before the split, so that an error names the caller's sequence index
        if not _get_concept_mask(run, batch, variable, site).any():
            raise ValueError(f"{variable} is unlabelled at every position of {site}.")
    groups = grouped(chosen, together)
    test = held_out(visible_inputs(batch), 0.5, seed, "sequences")
    trial = _Trial(run, variable, batch[~test], batch[test], seed)

    tally = Tallier(run, trial.test)
    intact, found, extra, used = tally([]), {}, [], {}
    erasers: dict[str, Eraser] = {}
    losses, counts = intact[:, 0].unbind(1)
    margin = MARGIN * max(0.1, abs(float(losses.sum() / counts.sum())))
    for name, group in groups.items():
        real, controls = trial.fit(group)
        erasers |= {str(site): eraser for site, eraser in real}
        before, best = max((trial.readable(site, []), index) for index, site in enumerate(group))
        tallies = {}
        for way, draws in {"erased": [real], "random": controls}.items():
            tallies[way] = torch.stack([tally(one) for one in draws])
            found[name, way], after = tallies[way].mean(0), trial.readable(group[best], draws[0])
            extra.append({"rank": real[best][1].rank, "readable_before": before, "readable": after})
        leads = (tallies["erased"] - tallies["random"])[..., 0, 0].T
        least = float(ratio_interval(leads, counts[:, None])[1].min())
        used[name] = least > margin and before > LEAST_READABLE
    table = effects_table(intact, found, tally.supports, "site", "subspace")
    table = table.assign(**{key: [row[key] for row in extra] for key in extra[0]})
    settings = {"variable": variable, "metric": main_metric(run, batch), "seed": seed}
    return Erasure(
        table, settings | {"sequences": len(trial.test), "margin": margin}, used, erasers
    )


def _get_concept_mask(
    run: Run, batch: Batch, variable: str, site: Site
) -> Bool[Tensor, "batch pos"]:
    """The positions of `site` at which `variable` is labelled."""
    is_class = is_class_variable(run.task, batch, variable)
    return get_labelled_mask(
        batch.latents[variable], site.position_mask(batch.real), variable, is_class
    )


@dataclass(frozen=True)
class _Trial:
    run: Run
    variable: str
    train: Batch
    test: Batch
    seed: int

    def fit(self, sites: list[Site]) -> tuple[list[tuple[Site, Eraser]], list[list]]:
        """The erasers of some sites in order, and several random ones of the same ranks."""
        real: list[tuple[Site, Eraser]] = []
        controls: list[list[tuple[Site, Eraser]]] = [[] for _ in range(DRAWS)]
        for site in sites:
            features = self._rows(self.train, site, real)
            eraser, white = leace(features, self._concept(self.train, site)), Whitening(features)
            for draw, control in enumerate(controls):
                own = Whitening(self._rows(self.train, site, control)) if control else white
                rng = stream(self.seed, "random subspace", str(site), draw)
                control.append((site, own.random_eraser(eraser.rank, rng)))
            real.append((site, eraser))
        return real, controls

    def readable(self, site: Site, changes: list) -> float:
        return readable(self._rows(self.test, site, changes), self._concept(self.test, site))

    def _rows(self, batch: Batch, site: Site, changes: list) -> Float[Tensor, "row width"]:
        found = []
        for part in self.run.parts(batch):
            with editing(self.run.model, changes):
                found.append(rows(self.run, part, site))
        labelled = at_positions(
            site, _get_concept_mask(self.run, batch, self.variable, site), batch
        )
        return torch.cat(found)[labelled[at_positions(site, batch.real, batch)]]

    def _concept(self, batch: Batch, site: Site) -> Float[Tensor, "row target"]:
        values = at_positions(site, batch.latents[self.variable], batch)
        values = values[
            at_positions(site, _get_concept_mask(self.run, batch, self.variable, site), batch)
        ]
        if (values == values[:1]).all():
            raise ValueError(f"{self.variable} must vary at the labelled positions of {site}.")
        if is_class_variable(self.run.task, batch, self.variable):
            values = F.one_hot(values.unique(return_inverse=True)[1])
        return values.reshape(len(values), -1).double()
