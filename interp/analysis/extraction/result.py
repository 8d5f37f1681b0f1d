"""An extracted machine with the evidence for it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pandas as pd

from interp.analysis.extraction import naming
from interp.automata import Machine
from interp.core.result import Result
from interp.core.words import counted

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, repr=False)
class Extraction(Result):
    """A minimal `machine`, and its `agreement` with the model over the positions of fresh strings.

    `interval` is the agreement's 95% interval, `baseline` the agreement of the commonest answer and
    `confidence` the model's mean confidence. `doubts` say why the machine is not `reliable`.
    `table` has a row for each machine tried, with its agreement on the strings of the search.
    """

    machine: Machine
    agreement: float
    interval: tuple[float, float]
    baseline: float
    confidence: float
    doubts: tuple[str, ...]
    table: pd.DataFrame
    settings: Mapping[str, Any]

    @property
    def reliable(self) -> bool:
        """Whether the machine describes the model. That need not make the model right."""
        return not self.doubts

    @property
    def moore(self) -> Machine | None:
        """The machine with outputs on its states: a DFA, a Moore machine or a semiautomaton.

        The start gets the output with which it is entered. If it never is, this is None.
        """
        return naming.moore(self.machine)

    @property
    def summary(self) -> str:
        about, (low, high) = self.settings, self.interval
        verdict = "Found a machine"
        if self.doubts:
            verdict = f"Found nothing reliable: {', and '.join(self.doubts)}. The best is a machine"
        share = f"{self.agreement:.2%} ({low:.2%} to {high:.2%}) of"
        states = counted(self.machine.n_states, "state")
        if self.reliable and (drawn := self.moore) and drawn.n_states != self.machine.n_states:
            states += f" ({drawn.n_states:,} with its outputs on states, as drawn)"
        return (
            f"{verdict} of {states} that gives the model's {about['answers']} at "
            f"{share if about['disagreements'] else 'all'} {about['positions']:,} positions of "
            f"{about['strings']:,} fresh strings; the commonest answer gets {self.baseline:.2%}. "
            f"The search ended when {about['ending']}."
        )

    def plot(self, ax: Any = None) -> "Figure":
        """The diagram of a reliable machine, beside the size and agreement of those tried."""
        from interp.views.extraction import machine_and_search

        shown = (self.moore or self.machine) if self.reliable else None
        return machine_and_search(shown, self.table, self.baseline, ax)

    def _brief(self) -> pd.DataFrame:
        """Of the many clusterings, the chosen one and the best at each site."""
        table = self.table
        if "site" not in table:
            return table
        return table[
            table["chosen"] | table.index.isin(table.groupby("site")["agreement"].idxmax())
        ]
