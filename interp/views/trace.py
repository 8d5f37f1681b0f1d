"""The path of one input through a machine, beside a model's answers."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from interp.analysis.extraction.words import Spelling
from interp.automata import Machine
from interp.core.result import Result
from interp.core.words import counted
from interp.tasks import Automaton
from interp.tasks.renumbered import plain
from interp.training import Run
from interp.views import machine_diagram
from interp.views.machine_diagram import Walk
from interp.views.style import COLOURS, GREY, INK, PAPER, canvas, literal, visible

_STEPS = 6  # drawn of the path through a machine that is too large to draw whole
_STRIP = 8.0  # the most inches of the steps under the diagram


@dataclass(frozen=True, repr=False, eq=False)
class Trace(Result):
    """A row for each symbol: the `state` and `output` after it, and the `model`'s answer."""

    machine: Machine
    table: pd.DataFrame
    settings: Mapping[str, Any]

    @property
    def leaves_at(self) -> int | None:
        """The first position where the model does not agree with the machine, or None."""
        if "agrees" not in self.table or self.table["agrees"].all():
            return None
        return int(self.table["agrees"].argmin())

    @property
    def _last(self) -> int:
        """The position to which the path is drawn."""
        return len(self.table) - 1 if self.leaves_at is None else self.leaves_at

    @property
    def summary(self) -> str:
        row, count = self.table.iloc[self._last], len(self.table)
        if self.leaves_at is None:
            text = f"The path ends in state {row['state']} after {counted(count, 'symbol')}."
            text += " The model follows it all the way." * ("model" in self.table)
        else:
            text = (
                f"The model leaves the path at position {self._last}: after {row['symbol']} it "
                f"answers {row['model']} instead of {row[self.settings['compared']]}. It is wrong "
                f"at {(~self.table['agrees']).sum():,} of {count:,} positions."
            )
        if not machine_diagram.fits(self.machine):
            text += f" The machine is large, so at most {_STEPS} steps are drawn, up to there."
        return text

    def _brief(self) -> None:
        return None

    def _walk(self) -> Walk:
        machine, rows = self.machine, self.table.iloc[: self._last + 1]
        symbols = machine.encode(rows["symbol"])
        states = [machine.start, *machine.run(symbols).tolist()]
        first = 0 if machine_diagram.fits(machine) else max(0, len(rows) - _STEPS)
        wrong = None if self.leaves_at is None else rows["model"].iloc[-1]
        is_state = self.settings["compared"] == "state" and wrong in machine.state_names
        wrong_state = machine.state_names.index(wrong) if is_state else None
        return Walk(states[first:], symbols[first:].tolist(), wrong, wrong_state)

    def plot(self, ax: Any = None) -> Figure:
        """Two panels: the diagram with the path as far as the model keeps to it, and the steps."""
        diagram, width, height = machine_diagram.make_figure_diagram(self.machine, self._walk())
        steps = self.table.drop(columns="agrees", errors="ignore").map(visible, longest=16)
        pitch = 0.082 * max(steps.map(len).to_numpy().max(), 2) + 0.1
        count = min(len(steps), int(_STRIP / pitch))
        first = min(max(0, self._last - 2 * count // 3), len(steps) - count)
        down = 0.24 * (steps.shape[1] + 1)
        across = max(width, count * pitch + 0.3, 3.5)
        size, ratios = (across + 0.8, height + down + 0.45), [height, down]
        figure, (above, below) = canvas(ax, rows=2, size=size, height_ratios=ratios)
        diagram.add_to_axes(above)
        below.set(xlim=(first - 0.5, first - 0.5 + across / pitch))
        self._strip(below, steps.iloc[first : first + count])
        return figure

    def _strip(self, panel: Axes, steps: pd.DataFrame) -> None:
        panel.set(xticks=[], ylim=(steps.shape[1] - 0.5, -1.5))
        panel.set_yticks(range(-1, steps.shape[1]), ["position", *steps.columns])
        panel.tick_params(length=0)
        panel.spines[:].set_visible(False)
        look: Any = {"ha": "center", "va": "center", "family": "monospace"}
        for at in steps.index:
            panel.text(at, -1, str(at), size=7, color=GREY, **look)
            for line, (column, text) in enumerate(steps.loc[at].items()):
                wrong = column == "model" and not self.table["agrees"][at]
                if wrong:
                    panel.add_artist(Rectangle((at - 0.45, line - 0.45), 0.9, 0.9, fc=COLOURS[1]))
                panel.text(at, line, literal(text), size=9, color=PAPER if wrong else INK, **look)
        corner = (self._last - 0.5, -1.45)
        frame: Any = {"fill": False, "edgecolor": COLOURS[0], "clip_on": False}
        panel.add_artist(Rectangle(corner, 1, steps.shape[1] + 0.95, **frame))
        if len(steps) < len(self.table):
            note = f"Positions {steps.index[0]} to {steps.index[-1]} of {len(self.table):,}."
            panel.set_xlabel(f"{note} The table has them all.", loc="left", fontsize=9)


def trace(machine: Machine, word: str | Iterable[Any], model: Run | Iterable[Any] | None) -> Trace:
    """What `Machine.trace` returns."""
    ids = machine.encode(word)
    if not len(ids):
        raise ValueError("The word is empty, so it has no path.")
    symbols = [machine.alphabet[each] for each in ids.tolist()]
    states = [machine.state_names[each] for each in machine.run(ids).tolist()]
    table = pd.DataFrame({"symbol": symbols, "state": states}).rename_axis("position")
    compared = "state" if machine.kind == "semiautomaton" else "output"
    if compared == "output":
        table["output"] = [machine.output_names[each] for each in machine.emit(ids).tolist()]
    if model is None:
        return Trace(machine, table, {"compared": compared})
    if isinstance(model, Run):
        answers, classes = _answers(model, symbols)
        task = plain(model.task)
        if isinstance(task, Automaton) and task.predict == "state" and task.machine == machine:
            compared = "state"
        elif not set(classes) & set(machine.output_names):
            raise ValueError(
                f"The model answers {', '.join(classes[:5])} and the machine "
                f"{', '.join(machine.output_names[:5])}: they have no output in common."
            )
    else:
        answers = list(map(str, model.tolist() if isinstance(model, torch.Tensor) else model))
        if len(answers) != len(symbols):
            raise ValueError(f"{len(symbols)} symbols need as many answers, not {len(answers)}.")
    table["model"] = answers
    table["agrees"] = table["model"] == table[compared]
    return Trace(machine, table, {"compared": compared})


def _answers(run: Run, symbols: list[str]) -> tuple[list[str], list[str]]:
    """The model's likeliest class after each symbol, and all its classes."""
    task, own = run.task, plain(run.task)
    if isinstance(own, Automaton) and own.scratchpad:
        outputs = run.outputs([symbols])[0, ::2]  # type: ignore[list-item]
    else:
        spelling = Spelling(run, "trace")
        if spelling.generative:
            raise ValueError("This model predicts the next token, which is no output of a machine.")
        if spelling.after:  # it answers only at a closing token
            prefixes = run.as_batch([symbols[: at + 1] for at in range(len(symbols))])  # type: ignore[misc]
            outputs = run.outputs(prefixes)[range(len(symbols)), prefixes.real.sum(1) - 1]
        else:
            outputs = run.outputs([symbols])[0, len(spelling.before) :]  # type: ignore[list-item]
    classes = list(task.classes or task.vocabulary or ())
    if outputs.isnan().any():
        raise ValueError("The model's outputs are not numbers, so it has no answers to read.")
    return [classes[each] for each in outputs.argmax(1).tolist()], classes
