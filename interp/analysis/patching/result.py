"""The result of a patching sweep."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pandas as pd
from jaxtyping import Float
from torch import Tensor

from interp.analysis.metric import PairMetric
from interp.core.result import Result
from interp.core.words import counted

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SHOWN = 5


@dataclass(frozen=True, repr=False, eq=False)
class Patching(Result):
    """`values` is the metric's mean under each patch, and `per_pair` its value for each pair.

    `recovered` rescales `values` from corrupt, 0, to clean, 1. `axes` names their axes, and
    `table` adds 95% intervals over pairs.
    """

    per_pair: Float[Tensor, "*axes pair"]
    axes: Mapping[str, Sequence[Any]]
    metric: PairMetric
    labels: list[str]  # of the positions
    settings: Mapping[str, Any]

    @property
    def values(self) -> Float[Tensor, "*axes"]:
        """The metric's mean over the pairs under each patch."""
        return self.per_pair.mean(-1).cpu()

    @property
    def recovered(self) -> Float[Tensor, "*axes"]:
        """`values` on a scale from corrupt, 0, to clean, 1."""
        return self.metric.recovered(self.per_pair).cpu()

    @property
    def effect(self) -> Float[Tensor, "*axes"]:
        """The share of the gap that each patch restores or, when noising, destroys."""
        return self.recovered if self.settings["direction"] == "denoise" else 1 - self.recovered

    @functools.cached_property
    def table(self) -> pd.DataFrame:
        index = pd.MultiIndex.from_product(list(self.axes.values()), names=list(self.axes))
        shares = self.metric.interval(self.per_pair).flatten(1).numpy()
        columns = {
            "value": self.values.flatten().double().numpy(),
            **dict(zip(("recovered", "low", "high"), shares, strict=True)),
        }
        return pd.DataFrame(columns, index if len(self.axes) > 1 else index.get_level_values(0))

    def _brief(self) -> pd.DataFrame:
        order = self.effect.abs().flatten().argsort(descending=True, stable=True)
        return self.table.iloc[order[:SHOWN].tolist()]

    @property
    def summary(self) -> str:
        about, top = self.settings, self._brief().reset_index().to_dict("records")[0]
        denoise = about["direction"] == "denoise"
        place = ", ".join(f"{axis} {top[axis]}" for axis in self.axes)
        return (
            f"Patching {about['over']} from the {'clean' if denoise else 'corrupt'} run into the "
            f"{'corrupt' if denoise else 'clean'} one, on {counted(about['pairs'], 'pair')} "
            f"(corruption: {about['corruption']}). The "
            f"{about['metric']} is {self.metric.corrupt.mean():.3g} when corrupt and "
            f"{self.metric.clean.mean():.3g} when clean. The strongest patch, at {place}, "
            f"{'recovers' if denoise else 'leaves'} {top['recovered']:.2f} of that gap "
            f"({top['low']:.2f} to {top['high']:.2f}).{self.metric.caveat}"
        )

    def plot(self, ax: Any = None) -> "Figure":
        from interp.views.patching import by_site, heat_map

        denoise = self.settings["direction"] == "denoise"
        label = f"share {'recovered' if denoise else 'lost'}"
        if len(self.axes) == 1:
            shares = self.table[["recovered", "low", "high"]]
            return by_site(shares if denoise else 1 - shares, label, ax)
        effect = self.effect.double().cpu().numpy()
        return heat_map(effect, list(self.axes), self.labels, self.settings["over"], label, ax)
