"""The runs of a sweep, and an analysis of each with its mean and spread over seeds."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd
import torch

from interp.core.limits import unknown
from interp.core.numbers import VALUE, named_numbers
from interp.core.progress_bar import tqdm
from interp.core.result import Result
from interp.training.run import Run
from interp.training.sweeps.grid import Cell
from interp.training.zoo import load

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Analysis = Callable[[Run], Any]


class Spread(Result):
    """Numbers from each run of a sweep.

    `values` has a row for each run. `table` has one for each setting and number, with the mean,
    standard deviation, least and greatest over the seeds, and how many seeds gave a value.
    """

    def __init__(self, values: pd.DataFrame, settings: Mapping[str, Any]) -> None:
        self.values, self.settings = values, settings  # type: ignore[misc]
        long = values.rename_axis(columns="number").stack(future_stack=True)
        levels = [level for level in long.index.names if level != "seed"]
        groups = long.groupby(level=levels, sort=False)
        table = groups.agg(["mean", "std", "min", "max", "count"])
        self.table = table.rename(columns={"count": "seeds"})  # type: ignore[misc]

    @property
    def summary(self) -> str:
        return f"Runs: {len(self.values):,}. A point is one seed, and a line is their mean."

    def numbers(self) -> Any:
        return self.table["mean"]

    def plot(self, ax: Any = None) -> "Figure":
        from interp.views.sweeps import spread

        return spread(self.values, ax)


class Sweep(Result):
    """What `ip.sweep` returns. `table` has each cell's status, scores, folder and error.

    A score with the name of another column, such as regression's "error", is "error_score" there.
    Iterating gives the finished runs, which are read from disk one at a time.
    """

    def __init__(
        self,
        cells: Sequence[Cell],
        errors: Mapping[Path | None, str],
        settings: Mapping[str, Any],
        device: torch.device | str | None,
    ) -> None:
        self._cells, self._device, self.settings = list(cells), device, settings  # type: ignore[misc]
        rows, self._scores = [], []
        for cell in cells:
            card, error = cell.card(), cell.error or errors.get(cell.folder, "")
            self._scores.append(card.scores if card and not error else {})
            rows.append(
                {
                    "status": "failed" if error else "done" if self._scores[-1] else "unfinished",
                    "seconds": card and card.seconds,
                    "folder": cell.folder and cell.folder.name,
                    "error": error,
                }
            )
        facts, scores = pd.DataFrame(rows), pd.DataFrame(self._scores)
        scores = scores.rename(columns={name: f"{name}_score" for name in facts})
        table = pd.concat([facts.pop("status"), scores, facts], axis=1)
        self.table = table.set_axis(_index(cells))  # type: ignore[misc]
        self._status = table.iloc[:, 0].tolist()
        self._errors = facts["error"].tolist()

    @property
    def failed(self) -> dict[str, str]:
        """The error of each failed cell. Its traceback is in error.txt in the cell's folder."""
        return {c.name: error for c, error in zip(self._cells, self._errors, strict=True) if error}

    @functools.cached_property
    def scores(self) -> Spread:
        """The runs' stored scores, over the seeds."""
        return self._spread([each for each in self._scores if each])

    def run(self, **labels: Any) -> Run:
        """The run of the one cell with these labels, as in `run(n_layers=2, seed=0)`."""
        axes = self._cells[0].labels
        for axis in labels.keys() - axes.keys():
            raise unknown("axis", axis, axes)
        for axis, label in labels.items():
            if label not in (known := dict.fromkeys(cell.labels[axis] for cell in self._cells)):
                raise unknown(axis, label, map(str, known))
        found = [cell for cell in self._cells if labels.items() <= cell.labels.items()]
        if len(found) > 1:
            missing = [axis for axis in axes if len({cell.labels[axis] for cell in found}) > 1]
            raise ValueError(f"{len(found)} cells match. Give {' and '.join(missing)} too.")
        if found[0].card() is None:
            raise ValueError(f"{found[0].name} has no run. {self.failed.get(found[0].name, '')}")
        return self._open(found[0])

    def map(self, analysis: Analysis | Mapping[str, Analysis], *, progress: bool = True) -> Spread:
        """An analysis of every finished run, or a dict of analyses by name.

        It returns numbers, a tensor, a table or a result. If it returns a text, such as a verdict,
        each text gets a column of 0 and 1, whose mean is its share of the seeds.
        """
        analyses = analysis if isinstance(analysis, Mapping) else {VALUE: analysis}
        if not analyses or not all(map(callable, analyses.values())):
            raise TypeError("map takes a function of a run, or a dict of them.")
        rows = []
        absent: dict[str, float] = {}
        for cell in tqdm(self._done, unit="run", disable=not progress, delay=1):
            try:
                run = self._open(cell)
                found = {name: each(run) for name, each in analyses.items()}
                for name, text in found.items():
                    if isinstance(text, str):
                        found[name] = {text: 1}
                        absent |= named_numbers({name: {text: 0}})
                rows.append(named_numbers(found if analyses is analysis else found[VALUE]))
            except Exception as error:
                error.add_note(f"This was in the cell {cell.name}.")
                raise
        return self._spread([absent | row for row in rows])

    def __iter__(self) -> Iterator[Run]:
        return map(self._open, self._done)

    def __len__(self) -> int:
        return len(self._done)

    @property
    def summary(self) -> str:
        parts = [f"{len(self):,} of {len(self._cells):,} cells are done."]
        if failed := self.failed:
            name, error = next(iter(failed.items()))
            parts.append(f"{len(failed):,} failed, the first at {name} with {error.rstrip('.')}.")
        if len(self) < len(self._cells):
            parts.append("The same call again goes on with the rest.")
        return " ".join(parts)

    def numbers(self) -> Any:
        return self.scores.numbers()

    def plot(self, ax: Any = None) -> "Figure":
        from interp.views.sweeps import spread

        return spread(self.scores.values if len(self) else pd.DataFrame(), ax)

    def _brief(self) -> pd.DataFrame:
        return self.table.drop(columns=["folder", "error"])

    @property
    def _done(self) -> list[Cell]:
        return [c for c, status in zip(self._cells, self._status, strict=True) if status == "done"]

    def _open(self, cell: Cell) -> Run:
        assert cell.folder
        return load(cell.folder, cell.task, device=self._device)

    def _spread(self, rows: Sequence[Mapping[str, float]]) -> Spread:
        if not rows:
            raise ValueError(self.summary)
        settings = {**self.settings, "left out": len(self._cells) - len(rows)}
        return Spread(pd.DataFrame(rows, _index(self._done)), settings)


def _index(cells: Sequence[Cell]) -> pd.Index:
    frame = pd.DataFrame([cell.labels for cell in cells])
    return frame.set_index(list(frame.columns)).index
