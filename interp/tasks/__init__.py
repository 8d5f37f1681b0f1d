"""Problems with exact answers and known hidden variables."""

from interp.tasks.automaton import Automaton
from interp.tasks.balanced import Balanced
from interp.tasks.batch import NO_TARGET, Batch, Score, Variable
from interp.tasks.check import TaskError, check_task
from interp.tasks.dyck import Dyck
from interp.tasks.functions import (
    LinearRegression,
    ReLURegression,
    SparseRegression,
    TreeRegression,
)
from interp.tasks.hmm import HMMMixture
from interp.tasks.induction import Induction
from interp.tasks.modular import ModularAddition
from interp.tasks.pairs import Pairs
from interp.tasks.pcfg import PCFG
from interp.tasks.regression import Prompts, Regression
from interp.tasks.renumbered import Renumbered
from interp.tasks.shifts import SHIFTS
from interp.tasks.strings import LabelledStrings
from interp.tasks.table import Table
from interp.tasks.task import MissingCapability, Task

# The tasks that a saved run or a recipe file may name. Nothing else is ever looked up by name.
BUILT_IN: dict[str, type[Task]] = {
    task.__name__: task
    for task in (
        Automaton,
        Balanced,
        Dyck,
        HMMMixture,
        Induction,
        LabelledStrings,
        LinearRegression,
        ModularAddition,
        PCFG,
        ReLURegression,
        SparseRegression,
        Table,
        TreeRegression,
    )
}

__all__ = [
    "NO_TARGET",
    "PCFG",
    "SHIFTS",
    "Automaton",
    "Balanced",
    "Batch",
    "Dyck",
    "HMMMixture",
    "Induction",
    "LabelledStrings",
    "LinearRegression",
    "MissingCapability",
    "ModularAddition",
    "Pairs",
    "Prompts",
    "ReLURegression",
    "Regression",
    "Renumbered",
    "Score",
    "SparseRegression",
    "Table",
    "Task",
    "TaskError",
    "TreeRegression",
    "Variable",
    "check_task",
]
