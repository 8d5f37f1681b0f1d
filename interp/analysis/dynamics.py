"""Any analysis, repeated on the weights that a run kept while it trained."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import pandas as pd
from jaxtyping import Float
from torch import Tensor

from interp.analysis.entry import validate_arguments
from interp.core.limits import MAX_REPEATS, listed, unknown
from interp.core.numbers import VALUE, Estimate, Name, estimates, flat_names
from interp.core.progress_bar import tqdm
from interp.core.result import Result
from interp.training.run import Run, require_run

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Analysis = Callable[[Run], Any]
LOSS = "training loss"
WINDOW = 0.02  # the loss at a step is the mean over this share of the steps so far, on each side
TOLD = 4  # panels in the summary, and columns in the short table


@dataclass(frozen=True, repr=False, eq=False)
class Dynamics(Result):
    """A row for each step: the "training loss" around it, and a column for each number.

    A number with an interval is followed by "NAME low" and "NAME high". `panels` maps each panel's
    title to its lines' labels and columns. `gaps` has the reason for each analysis that was
    refused, by its name and step, and `losses` the training loss at every step.
    """

    table: pd.DataFrame
    panels: Mapping[str, Mapping[str, str]]
    gaps: Mapping[tuple[str, int], str]
    losses: Float[Tensor, " step"]
    settings: Mapping[str, Any]

    def curve(self, name: str) -> pd.Series:
        """One column, at the steps where it has a finite value."""
        if name not in self.table:
            raise unknown("curve", name, self.table.columns)
        return self.table[name][self.table[name].abs() < math.inf]

    def reaches(self, name: str, level: float) -> int | None:
        """The first step at which a curve has risen or fallen to `level`, or None."""
        curve = self.curve(name)
        if curve.empty:
            return None
        there = curve >= level if curve.iloc[0] <= level else curve <= level
        return int(curve.index[there][0]) if there.any() else None

    def halfway(self, name: str) -> int | None:
        """The first step at which a curve is halfway from its first value to its last.

        None if it ends where it began, or if the intervals of those two values overlap.
        """
        curve = self.curve(name)
        if curve.empty or curve.iloc[0] == curve.iloc[-1]:
            return None
        if f"{name} low" in self.table:
            ends = self.table.loc[curve.index[[0, -1]]]
            if ends[f"{name} low"].max(skipna=False) <= ends[f"{name} high"].min(skipna=False):
                return None
        return self.reaches(name, (curve.iloc[0] + curve.iloc[-1]) / 2)

    def _leaders(self) -> list[str]:
        """The column that changes most in each of the first panels."""
        change = (self.table.ffill().iloc[-1] - self.table.bfill().iloc[0]).abs().fillna(-1)
        leaders = [max(lines.values(), key=change.__getitem__) for lines in self.panels.values()]
        return [name for name in leaders if change[name] >= 0][:TOLD]

    @property
    def summary(self) -> str:
        steps = self.table.index
        sentences = [f"At {len(steps)} steps from {steps[0]:,} to {steps[-1]:,}."]
        for name in self._leaders():
            curve, step = self.curve(name), self.halfway(name)
            when = "no clear change" if step is None else f"halfway by step {step:,}"
            sentences.append(f"{name}: {curve.iloc[0]:.3g} to {curve.iloc[-1]:.3g}, {when}.")
        if self.gaps:
            (name, step), reason = next(iter(self.gaps.items()))
            sentences.append(f"Gaps: {len(self.gaps)}, first {name} at step {step:,}: {reason}")
        return " ".join(sentences)

    def _brief(self) -> pd.DataFrame:
        return self.table[[LOSS, *self._leaders()]].iloc[::-1][:: -(-len(self.table) // 10)][::-1]

    def plot(self, ax: Any = None, log: bool | None = None, log_y: bool = True) -> "Figure":
        """The loss and then each panel. The axis of steps is `log` if the checkpoints are.

        With `log_y`, a panel whose values span two powers of ten is logarithmic too.
        """
        from interp.views.dynamics import curves

        return curves(self.table, self.panels, self.losses, log, log_y, ax)


@validate_arguments()
def over_checkpoints(
    run: Run,
    analysis: Analysis | Mapping[str, Analysis] = Run.evaluate,
    *,
    steps: Iterable[int] | None = None,
    errors: Literal["raise", "gap"] = "raise",
) -> Dynamics:
    """Curves of `analysis(run)` for the untrained model, each checkpoint and the final model.

    The analysis may return a number, a tensor, a dict, a Series, a DataFrame or a `Result`, whose
    intervals are kept. A dict of analyses gives each its own panels. `steps` picks some of the
    steps. With `errors="gap"`, a ValueError or ArithmeticError leaves a gap in the curve, as when
    a tool refuses a model that has learned nothing yet.

    >>> import interp as ip
    >>> run = ip.train(ip.tasks.ModularAddition(p=5), steps=4, checkpoints=[2], progress=False)
    >>> over_checkpoints(run, {"norm": lambda run: run.model.W_U.norm()}).table.index.tolist()
    [0, 2, 4]
    """
    require_run(run, "over_checkpoints")
    if errors not in ("raise", "gap"):
        raise unknown("way to handle errors", errors, ["raise", "gap"])
    analyses, chosen = _named(analysis), _steps(run, steps)
    found: dict[str, dict[Name, dict[int, Estimate]]] = {title: {} for title in analyses}
    gaps: dict[tuple[str, int], str] = {}
    for step in tqdm(chosen, "Checkpoints", leave=False, delay=10):
        then = run if step == run.step else run.at(step) if step else run.untrained()
        for title, function in analyses.items():
            try:
                value = function(then)
            except Exception as error:
                if errors == "gap" and isinstance(error, ValueError | ArithmeticError):
                    gaps[title or "the analysis", step] = str(error)
                    continue
                error.add_note(f"In {title or 'the analysis'}, at step {step}.")
                raise
            for name, estimate in estimates(value).items():
                found[title].setdefault(name, {})[step] = estimate
    for title in (title for title, numbers in found.items() if not numbers):
        reason = gaps[title or "the analysis", chosen[-1]]
        raise ValueError(f"{title or 'The analysis'} was refused at every step. Last: {reason}")
    table, panels = _arranged(found, chosen)
    table.insert(0, LOSS, [_loss_around(run.losses, step) for step in chosen])
    return Dynamics(table, panels, gaps, run.losses, {"task": run.task, "steps": chosen})


def _named(analysis: Analysis | Mapping[str, Analysis]) -> dict[str, Analysis]:
    analyses = dict(analysis) if isinstance(analysis, Mapping) else {"": analysis}
    if not analyses or not all(map(callable, analyses.values())):
        raise TypeError(
            "analysis must be a function of a run, or a dict of them, as in "
            "over_checkpoints(run, lambda run: run.evaluate())."
        )
    return {str(title): function for title, function in analyses.items()}


def _steps(run: Run, wanted: Iterable[int] | None) -> list[int]:
    if not run.checkpoints:
        raise ValueError(
            "This run kept no checkpoints. Train it with checkpoints=20, or a list of steps: "
            "ip.train(task, checkpoints=20) or ip.retrain(name, checkpoints=20)."
        )
    known = sorted({0, *run.checkpoints, run.step})
    if not isinstance(wanted, Iterable | None):
        raise TypeError(f"steps is a list of steps, such as {known[:3]}, not {wanted!r}.")
    asked = known if wanted is None else listed("steps", wanted, MAX_REPEATS)
    if missing := [step for step in asked if step not in known]:
        raise unknown("checkpoint at step", missing[0], map(str, known))
    if not asked:
        raise ValueError("steps is empty. Leave it out to use every checkpoint.")
    return [step for step in known if step in asked]


def _loss_around(losses: Float[Tensor, " step"], step: int) -> float:
    """`losses[s]` was measured on the weights after s steps."""
    centre, reach = min(step, len(losses) - 1), int(WINDOW * step)
    return float(losses[max(0, centre - reach) : centre + reach + 1].mean())


def _arranged(
    found: Mapping[str, Mapping[Name, Mapping[int, Estimate]]], steps: list[int]
) -> tuple[pd.DataFrame, dict[str, dict[str, str]]]:
    """The columns, and their panels. Numbers share a panel if only their innermost names differ.

    The rows of a column called "value" are different quantities, so each gets its own.
    """
    places: dict[Name, tuple[str, Name]] = {}
    for title, numbers in found.items():
        said = not title or all(name[:1] == (title,) for name in numbers)
        places |= {name if said else (title, *name): (title, name) for name in numbers}
    columns: dict[str, list[float]] = {}
    panels: dict[str, dict[str, str]] = {}
    for full, flat in flat_names(places).items():
        title, name = places[full]
        flat = f"{flat} (analysis)" if flat == LOSS else flat
        at = [found[title][name].get(step, Estimate(math.nan)) for step in steps]
        columns[flat], low, high = map(list, zip(*at, strict=True))
        if not all(map(math.isnan, low)):
            columns[f"{flat} low"], columns[f"{flat} high"] = low, high
        alone = name in ((), (VALUE,)) or name[-2:-1] == (VALUE,) or len(found[title]) == 1
        panel = flat if alone else " ".join(part for part in full[:-1] if part != VALUE) or VALUE
        panels.setdefault(panel, {})[flat if alone else name[-1]] = flat
    return pd.DataFrame(columns, pd.Index(steps, name="step")), panels
