"""What a sweep of probes found."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pandas as pd
import torch

from interp.activations.sites import Site
from interp.analysis.probes.fitted import FittedProbe
from interp.analysis.probes.targets import Sums
from interp.core.limits import unknown
from interp.core.result import Result
from interp.core.stats import Support, ratio_interval

if TYPE_CHECKING:
    from matplotlib.figure import Figure

CONTROLS = ("majority", "shuffled", "untrained", "token_position")
MARGIN = 0.01  # a site beats the controls only by more than this


def against_controls(
    score: Sums, controls: Mapping[str, Sums], possible: Sums, support: Support
) -> dict[str, Any]:
    """A row of a table. The lead over each control gets its own interval, paired by sequence."""
    others = torch.stack(list(controls.values()), 1)
    interval = ratio_interval(score, possible, support=support)
    leads = ratio_interval(score[:, None] - others, possible[:, None], support=support.difference)
    return {
        **dict(zip(("score", "low", "high"), interval.tolist(), strict=True)),
        **dict(zip(controls, (others.sum(0) / possible.sum()).tolist(), strict=True)),
        "beats_controls": bool(leads[1].min() > MARGIN),
    }


def verdict(row: pd.Series, controls: tuple[str, ...]) -> str:
    """How one row of a table stands against its controls."""
    control = max(controls, key=lambda name: row[name])
    outcome = "beats every control" if row["beats_controls"] else "does not beat the controls"
    return f"That {outcome}; the strongest is {control}, at {row[control]:.3f}."


@dataclass(frozen=True, repr=False, eq=False)
class Probe(Result):
    """A row for each site: its test `score` with a 95% interval, and the controls' scores.

    `best` is the site furthest ahead of the majority on validation data. `readouts` holds each
    site's map from [..., width] to [..., target], a `Readout` for linear and sparse probes.
    """

    table: pd.DataFrame
    readouts: dict[str, Any]
    best: str
    settings: Mapping[str, Any]
    sites: dict[str, Site]

    def fitted(self, site: str | Site | None = None) -> FittedProbe:
        """The probe at one site, by default the best, to save, apply or steer with."""
        name, about = self.best if site is None else str(site), self.settings
        if name not in self.readouts:
            raise unknown("probe at", name, self.readouts)
        facts = (about[key] for key in ("variable", "kind", "model", "offsets"))
        return FittedProbe(self.sites[name], self.readouts[name], *facts)

    @property
    def summary(self) -> str:
        row, about = self.table.T[self.best], self.settings
        sentences = [
            f"{about['variable']} is read best at {self.best}: {about['score']} {row['score']:.3f} "
            f"({row['low']:.3f} to {row['high']:.3f}) on {about['test_rows']:,} positions of "
            f"{about['test_sequences']:,} held-out sequences.",
            verdict(row, CONTROLS)
            if about["controls"]
            else f"Majority scores {row['majority']:.3f}; the other controls were not run.",
        ]
        if about["control_task"]:
            sentences.append(f"Its selectivity is {row['selectivity']:.3f}.")
        if about["over"] == "positions" and about["controls"]:
            beating, scored = self.table["beats_controls"].sum(), self.table["score"].count()
            sentences.append(f"{beating} of the {scored} probes beat their controls.")
        return " ".join(sentences)

    def plot(self, ax: Any = None) -> "Figure":
        """Scores by site; for heads or positions, a map of scores and one of their leads."""
        from interp.views.probes import score_maps, scores_by_site

        label = f"{self.settings['variable']}: {self.settings['score']}"
        if self.settings["over"] == "sites":
            return scores_by_site(self.table, label, ax)
        return score_maps(self.table, self.settings["over"].removesuffix("s"), label, ax)

    def _brief(self) -> pd.DataFrame:
        return self.table.drop(columns=["hook", "head", "position"], errors="ignore")
