"""The learning coefficient over a grid of the sampler's settings."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import TYPE_CHECKING, Any

import pandas as pd

from interp.analysis.entry import validate_arguments
from interp.analysis.llc.estimate import TOLERANCE, LearningCoefficient, reading
from interp.analysis.llc.landscape import Data, Subject, Weights, landscape
from interp.analysis.llc.sampler import Cell, sample, schedule, tune_step_size
from interp.core.config import as_python
from interp.core.result import Result
from interp.core.words import synonyms

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Values = float | Iterable[float] | None
MAX_VALUES = 12  # of one setting
CONVERGED_STATUSES = ("ok", "scale-dependent", "imprecise")
AROUND_STEP, AROUND_PULL = (1 / 9, 1 / 3, 1, 3, 9), (1 / 3, 1, 3)


@dataclass(frozen=True, repr=False, eq=False)
class LLCSweep(Result):
    """An estimate for each setting. `cells[n_beta, localization, step_size]` has its traces.

    A cell is `stable` if its status is "ok", and a neighbouring step size has converged to within
    10% of its estimate. The step size is an artefact, so nothing should depend on it; nβ and γ set
    the scale that is measured, and a network's estimate does change with them.
    """

    cells: dict[tuple[float, float, float], LearningCoefficient]

    @property
    def settings(self) -> dict[str, Any]:
        values = {name: sorted(set(self.table.index.unique(name))) for name in Cell.model_fields}
        return next(iter(self.cells.values())).settings | values

    @cached_property
    def table(self) -> pd.DataFrame:
        table = pd.concat([cell.table for cell in self.cells.values()])
        table.index = pd.MultiIndex.from_tuples(list(self.cells), names=list(Cell.model_fields))
        good = table["llc"].where(table["status"].isin(CONVERGED_STATUSES))
        lines = good.groupby(level=["n_beta", "localization"])
        smaller, larger = (
            (good - other).abs() <= TOLERANCE * (good + other) / 2
            for other in (lines.shift(1), lines.shift(-1))
        )
        return table.assign(stable=(smaller | larger) & (table["status"] == "ok"))

    @property
    def summary(self) -> str:
        table = self.table
        stable, counts = table.loc[table["stable"], "llc"], table["status"].value_counts()
        faults = ", ".join(f"{n} {status}" for status, n in counts.items() if status != "ok")
        found = (
            f"{len(stable)} of {len(table)} settings are stable, with estimates from "
            f"{stable.min():.3g} to {stable.max():.3g}."
            if len(stable)
            else f"None of the {len(table)} settings is ok and agrees with a neighbour."
        )
        return f"{found} Faults: {faults}." if faults else found

    def _brief(self) -> None:
        return None  # the figure prints every number

    def plot(self, ax: Any = None) -> "Figure":
        """A panel for each nβ, with the stable cells outlined and the refused ones named."""
        from interp.views.llc import sweep_grid

        return sweep_grid(self.table, ax)


@synonyms(batch="data")
@validate_arguments()
def llc_sweep(
    subject: Subject,
    at: Weights | None = None,
    *,
    data: Data | None = None,
    n_beta: Values = None,
    localization: Values = None,
    step_size: Values = None,
    chains: int | None = None,
    steps: int | None = None,
    burn_in: int | None = None,
    batch_size: int | None = None,
    only: str | Sequence[str] | None = None,
    settle: bool = False,
    multiplicity: int = 1,
    together: bool = True,
    seed: int = 0,
) -> LLCSweep:
    """`llc` for every combination of `n_beta`, `localization` and `step_size`, all run together.

    By default there are three localizations around `llc`'s, and five step sizes around the tuned
    one. A cell that `llc` would refuse is NaN, and its status says why.

    >>> import torch
    >>> bowl = lambda w: w.square().sum()
    >>> found = llc_sweep(bowl, torch.zeros(8), localization=1, step_size=[5e-7, 1e-5], steps=100)
    >>> found.table["status"].tolist()
    ['ok', 'diverged']
    """
    land = landscape(subject, at, data, batch_size, only, together, seed)
    chains, steps, burn_in = schedule(land, chains, steps, burn_in)
    betas = _values("n_beta", n_beta) or [land.n_beta]
    pulls = _values("localization", localization)
    pulls = pulls or _around(land.defaults["localization"], AROUND_PULL)
    untuned = [Cell(n_beta=beta, localization=pull) for beta in betas for pull in pulls]
    given = reading(untuned, len(land.start), settle, multiplicity, seed) | land.facts
    if not (sizes := _values("step_size", step_size)):
        middle = Cell(n_beta=betas[len(betas) // 2], localization=pulls[len(pulls) // 2])
        sizes = _around(tune_step_size(land, middle, chains, burn_in, seed), AROUND_STEP)
    grid = list(itertools.product(betas, pulls, sizes))
    cells = [Cell(n_beta=beta, localization=pull, step_size=size) for beta, pull, size in grid]
    traces = sample(land, cells, chains, steps, burn_in, seed)
    results = (LearningCoefficient(each, given) for each in traces)
    return LLCSweep(dict(zip(grid, results, strict=True)))


def _around(value: float, factors: Iterable[float]) -> list[float]:
    """Multiples of a round number near the value."""
    return [float(f"{float(f'{value:.0e}') * factor:.1e}") for factor in factors]


def _values(name: str, given: Any) -> list[float]:
    """A setting's values in order; none if it was left out."""
    if given is None:
        return []
    given = as_python(given)
    values = (
        list(itertools.islice(given, MAX_VALUES + 1)) if isinstance(given, Iterable) else [given]
    )
    if not 0 < len(values) <= MAX_VALUES or not all(isinstance(x, Real) for x in values):
        raise ValueError(
            f"{name} must be a number or 1 to {MAX_VALUES} of them, not {given!r:.60}."
        )
    return sorted(set(map(float, values)))
