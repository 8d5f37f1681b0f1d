"""Interchange interventions: swap one subspace between two runs, and see if the answer follows."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import pandas as pd
import torch
from jaxtyping import Bool, Float, Shaped
from torch import Tensor
from transformer_lens.tools.analysis.interchange import (
    NormMatchedPlacebo,
    SubspaceInterchange,
    random_basis,
)
from transformer_lens.tools.analysis.projection_kernel import orthonormal_subspace

from interp.activations.intervene import editing
from interp.activations.record import record
from interp.activations.sites import Site
from interp.analysis.entry import validate_arguments
from interp.analysis.interventions.data import one_site
from interp.analysis.metric import both_outputs, require_pairs
from interp.analysis.pair_positions import get_answer_columns, select_answer_outputs
from interp.analysis.patching.twins import Twins
from interp.analysis.probes.fitted import FittedProbe
from interp.core.result import Result
from interp.core.stats import PROPORTION, ratio_interval
from interp.tasks import Pairs
from interp.tasks.check import real_valued
from interp.tasks.task import Outputs
from interp.training import Run
from interp.training.run import require_run

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Basis = Float[Tensor, "width rank"]
MARGIN = 0.05  # in accuracy: the least lead over a control that counts
BOUNDS = ("whole site",)  # rows that the subspace need not beat


@dataclass(frozen=True, repr=False, eq=False)
class Interchange(Result):
    """A row for the "subspace" and for each control, with 95% intervals over pairs.

    `accuracy` is the share of corrupt runs that give the clean answer after the swap, and
    `recovered` the share of the default metric's gap. `site` has an orthonormal `subspace`.
    """

    table: pd.DataFrame
    site: Site
    beats_controls: bool
    settings: Mapping[str, Any]

    @property
    def summary(self) -> str:
        about, accuracy, row = self.settings, self.table["accuracy"], self.table.loc["subspace"]
        control = str(accuracy.drop(["subspace", *BOUNDS]).idxmax())
        return (
            f"Swapping {self.site} gives the other input's answer in {row['accuracy']:.0%} "
            f"({row['low']:.0%} to {row['high']:.0%}) of {about['pairs']:,} "
            f"{'held-out ' * ('steps' in about)}pairs (corruption: {about['corruption']}); "
            f"swapping the whole site does in {accuracy['whole site']:.0%}. That "
            f"{'beats every control' if self.beats_controls else 'does not beat the controls'}; "
            f"the strongest is {control}, at {accuracy[control]:.0%}."
        )

    def plot(self, ax: Any = None) -> "Figure":
        from interp.views.interventions import side_by_side

        panes = {
            "interchange accuracy": self.table[["accuracy", "low", "high"]],
            "share recovered": self.table[["recovered", "recovered_low", "recovered_high"]],
        }
        return side_by_side(panes, ax)


@validate_arguments()
@torch.no_grad()
def interchange(run: Run, pairs: Pairs, site: Site | FittedProbe, *, seed: int = 0) -> Interchange:
    """Give each corrupt run its clean twin's coordinates in a subspace, and score the answers.

    `site` is a fitted probe, whose directions are the subspace, or a site with a `subspace`.
    The controls swap nothing, the whole site, and a random subspace by the same distance.

    >>> import interp as ip
    >>> run = ip.load("dyck")
    >>> site = ip.Site("blocks.1.hook_resid_post", subspace=run.model.W_U[:, 8:16])
    >>> interchange(run, run.task.pairs("top", length=12), site).beats_controls
    True
    """
    require_run(run, "interchange")
    if isinstance(site, FittedProbe):
        site.require_from(run)
        directions, inner = site.directions, site.site.subspace
        if site.kind != "real":  # what raises every class's logit favours none
            directions = (directions - directions.mean(1, keepdim=True))[:, 1:]
        directions = directions if inner is None else inner.to(directions) @ directions
        site = dataclasses.replace(site.site, subspace=directions)
    if not isinstance(site, Site) or site.subspace is None:
        raise ValueError(
            "interchange needs a fitted probe, or ip.Site(name, subspace=[width, rank]). "
            "ip.das learns a subspace, and ip.patch swaps a whole site."
        )
    require_pairs(pairs)
    swaps = Swaps(run, pairs, site)
    swaps.twins.select(site, swaps.twins.source.activations[swaps.site.name])  # checks the shape
    if not 0 < site.subspace.norm() < torch.inf:
        raise ValueError("The subspace must be finite and not zero.")
    return swaps.result(orthonormal_subspace(site.subspace.detach()).basis, {}, {"seed": seed})


class Swaps:
    """Interchanges at one site for some pairs."""

    def __init__(self, run: Run, pairs: Pairs, site: str | Site) -> None:
        self.site = dataclasses.replace(one_site(run.model, site), subspace=None)
        self.twins = Twins.of(run, pairs, None, "denoise", source=[self.site.name])
        self.at = get_answer_columns(run.model, pairs)
        self.source = self.twins.select(self.site, self.twins.source.activations[self.site.name])
        self.answers, self.others = answers_of(run, pairs)

    def outputs(self, swap: SubspaceInterchange | NormMatchedPlacebo) -> Outputs:
        return self.twins.outputs([(self.site, partial(swap, source=self.source))])

    def in_other(self, run: Run, basis: Basis) -> Outputs:
        """The outputs of the same interchange in another model, which may show no gap."""
        source = record(run, self.twins.source.inputs, self.site)[str(self.site)]
        with editing(run.model, [(self.site, partial(SubspaceInterchange(basis), source=source))]):
            return run.model(self.twins.base.inputs)

    def hits(self, outputs: Outputs) -> Bool[Tensor, " pair"]:
        """Whether the clean answer is the likeliest class, or the nearer of two real answers."""
        there = select_answer_outputs(outputs, self.at)
        if not self.answers.is_floating_point():
            return there.argmax(1) == self.answers
        return (there - self.answers).norm(dim=1) < (there - self.others).norm(dim=1)

    def result(
        self, basis: Basis, controls: dict[str, Outputs], settings: dict[str, Any]
    ) -> Interchange:
        """Score a basis beside the usual controls and some further ones."""
        twins, swap = self.twins, SubspaceInterchange(basis)
        placebo = NormMatchedPlacebo(
            swap, random_basis(len(basis), basis.shape[1], settings["seed"])
        )
        outputs = {
            "subspace": self.outputs(swap),
            "whole site": twins.outputs([twins.swap(self.site)]),
            "nothing": twins.base.outputs,
            "random": self.outputs(placebo),
            **controls,
        }
        hits = torch.stack([self.hits(each) for each in outputs.values()], 1).double()
        shares = twins.metric.interval(torch.stack([*map(twins.metric, outputs.values())]))
        table = pd.DataFrame(
            torch.cat([ratio_interval(hits, support=PROPORTION), shares]).T.numpy(),
            pd.Index(list(outputs), name="swapped"),
            ["accuracy", "low", "high", "recovered", "recovered_low", "recovered_high"],
        )
        leads = hits[:, :1] - hits[:, 1 + len(BOUNDS) :]
        beats = bool(ratio_interval(leads, support=PROPORTION.difference)[1].min() > MARGIN)
        site = dataclasses.replace(self.site, subspace=basis)
        return Interchange(table, site, beats, twins.settings | settings)


def answers_of(run: Run, pairs: Pairs) -> list[Shaped[Tensor, "pair ..."]]:
    """The answers and the counterfactuals: ids [pair], or real values [pair, d_output].

    Where the pairs have none, they are the model's own predictions.
    """
    if pairs.answers is not None and pairs.counterfactuals is not None:
        given = [each.to(run.model.device) for each in (pairs.answers, pairs.counterfactuals)]
        return [each[:, None] if each.is_floating_point() else each for each in given]
    columns = get_answer_columns(run.model, pairs)
    own = [select_answer_outputs(side, columns) for side in both_outputs(run, pairs)]
    return own if real_valued(run.task) else [x.argmax(1) for x in own]
