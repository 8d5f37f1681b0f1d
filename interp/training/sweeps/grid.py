"""From a grid of settings to its cells, each with a folder."""

import dataclasses
import hashlib
import itertools
import math
import re
from collections.abc import Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from interp.core.config import as_python
from interp.core.limits import require_count, unknown
from interp.nn import ModelConfig
from interp.tasks import Task
from interp.training import storage
from interp.training.card import Card, TaskEntry
from interp.training.recipe import Recipe
from interp.training.sweeps.reuse import DirectoryIndex
from interp.training.train import planned, require_recipe_settings

MAX_CELLS = 100_000
WHOLE = ("task", "model", "recipe", "seed")  # the axes that are not a single field
Label = str | int | float | bool
Model = ModelConfig | Mapping[str, Any] | None


@dataclass(frozen=True)
class Cell:
    """One run of a sweep. If its settings do not go together it has an `error` and no folder."""

    labels: dict[str, Label]
    seed: int = 0
    task: Task | None = None
    model: ModelConfig | None = None
    recipe: Recipe | None = None
    kind: str = ""  # equal for cells that differ in their seeds alone
    folder: Path | None = None
    error: str = ""

    @property
    def name(self) -> str:
        return ", ".join(f"{axis}={label}" for axis, label in self.labels.items())

    def card(self) -> Card | None:
        """What its folder says, if it holds a run that can be read."""
        return _readable(self.folder / storage.CARD) if self.folder else None


def cells_of(
    tasks: Task | Iterable[Task] | Mapping[str, Task],
    grid: Mapping[str, Any],
    model: Model,
    recipe: Recipe | None,
    settings: Mapping[str, Any],
    directories: DirectoryIndex,
) -> list[Cell]:
    """Every combination, with the seed changing fastest."""
    settings = dict(settings)
    seed = settings.pop("seed", 0)
    for name, value in {"seed": seed, **settings}.items():
        if isinstance(value, list | range) and name not in ("betas", "checkpoints"):
            raise ValueError(f"A keyword has one value. Give the grid {{{name!r}: {value!r:.60}}}.")
    require_recipe_settings(settings)
    axes = _axes(tasks, grid)
    every_task = [tasks] if isinstance(tasks, Task) else list(axes["task"].values())
    places = {axis: _place(axis, every_task) for axis in axes}
    for axis, (owner, field) in places.items():
        if (owner == "recipe" and field in settings) or (owner == "seed" and seed):
            raise ValueError(f"{axis} is both in the grid and a keyword. Give it once.")
    if len(set(places.values())) < len(places):
        raise ValueError(f"Two of the axes {', '.join(axes)} name the same setting.")
    seeds = axes.pop("seed", None)
    for each in seeds.values() if seeds else [seed]:
        require_count("seed", each, least=0)
    for path in sorted(directories.output_directory.glob(f"*/{storage.CARD}")):
        if card := _readable(path):
            directories.add((_kind(card.task, card.model, card.recipe), card.seed), path.parent)
    cells = []
    for choice in itertools.product(*(values.items() for values in axes.values())):
        labels = {axis: label for axis, (label, _) in zip(axes, choice, strict=True)}
        chosen = {places[axis]: value for axis, (_, value) in zip(axes, choice, strict=True)}
        try:
            cell = _cell(labels, chosen, every_task[0], model, recipe, settings)
        except (ValueError, MemoryError) as error:
            cell = Cell(labels, error=f"{type(error).__name__}: {error}")
        for label, value in seeds.items() if seeds else [(None, seed)]:
            named = labels if label is None else {**labels, "seed": label}
            each = dataclasses.replace(cell, labels=named, seed=int(value))
            if cell.task is not None:
                key = cell.kind, each.seed
                directory = directories.select(key, cell.task, _folder_name(each))
                each = dataclasses.replace(each, folder=directory)
            cells.append(each)
    if all(cell.error for cell in cells):
        raise ValueError(f"No cell can be trained. With {cells[0].name}: {cells[0].error}")
    return cells


def _axes(tasks: Any, grid: Mapping[str, Any]) -> dict[str, dict[Label, Any]]:
    if not isinstance(grid, Mapping):
        raise TypeError('The grid is a dict of lists, such as {"seed": range(3)}.')
    if isinstance(tasks, str) or not isinstance(tasks, Task | Iterable):
        raise TypeError(
            f"sweep takes a task or several, not a {type(tasks).__name__}. To repeat a run, pass "
            "run.task, with model=run.model.config and recipe=run.recipe."
        )
    if "task" in grid:
        raise ValueError("Give the tasks as the first argument, in a list or a dict.")
    given = dict(grid) if isinstance(tasks, Task) else {"task": tasks, **grid}
    if not given:
        raise ValueError('The grid is empty. Give it an axis, such as {"seed": range(3)}.')
    for axis, values in given.items():
        if isinstance(values, str) or not isinstance(values, Sized) or not len(values):
            raise ValueError(f"The axis {axis} needs a list of values, not {values!r:.60}.")
    if (size := math.prod(map(len, given.values()))) > MAX_CELLS:
        raise ValueError(f"The grid has {size:,} cells; the limit is {MAX_CELLS:,}.")
    axes = {}
    for axis, values in given.items():
        plain = as_python(values)
        pairs = plain.items() if isinstance(plain, Mapping) else zip(plain, plain, strict=True)
        axes[axis] = {_label(name): value for name, value in pairs}
        if len(axes[axis]) < len(values):
            raise ValueError(f"The axis {axis} has a value twice.")
    kinds = {"task": Task, "model": ModelConfig | Mapping, "recipe": Recipe | Mapping}
    for axis in kinds.keys() & axes.keys():
        for value in axes[axis].values():
            if not isinstance(value, kinds[axis]):
                example = "a Task" if axis == "task" else "a dict of settings"
                raise TypeError(f"Each {axis} of a sweep is {example}, not {value!r:.60}.")
    return axes


def _label(value: Any) -> Label:
    return value if isinstance(value, Label) else repr(value)


def _place(axis: str, tasks: Sequence[Task]) -> tuple[str, str]:
    """Whose setting an axis is, and the field; no field if the axis replaces the whole."""
    if axis in WHOLE:
        return axis, ""
    shared = [f for f in type(tasks[0]).model_fields if all(f in dict(task) for task in tasks)]
    fields = {
        "task": shared,
        "model": [*ModelConfig.model_fields],
        "recipe": [*Recipe.model_fields],
    }
    owner, _, field = str(axis).rpartition(".")
    owners = [name for name, known in fields.items() if field in known and owner in ("", name)]
    if len(owners) > 1:
        raise ValueError(
            f"{axis} is ambiguous: write {' or '.join(f'{o}.{axis}' for o in owners)}."
        )
    if not owners:
        raise unknown(
            "setting", axis, ["seed", "model", "recipe", *itertools.chain(*fields.values())]
        )
    return owners[0], field


def _cell(
    labels: dict[str, Label],
    chosen: Mapping[tuple[str, str], Any],
    task: Task,
    model: Model,
    recipe: Recipe | None,
    settings: Mapping[str, Any],
) -> Cell:
    changes: dict[str, dict[str, Any]] = {"task": {}, "model": {}, "recipe": {}}
    for (owner, field), value in chosen.items():
        if field:
            changes[owner][field] = value
    task = chosen.get(("task", ""), task)
    task = task.replace(**changes["task"]) if changes["task"] else task
    model = {**dict(model or {}), **dict(chosen.get(("model", ""), {})), **changes["model"]}
    own = chosen.get(("recipe", ""), {})
    if isinstance(own, Recipe):
        recipe, own = own, {}
    config, recipe = planned(task, model, recipe, {**settings, **own, **changes["recipe"]})
    kind = _kind(TaskEntry.of(task), config, recipe)
    return Cell(labels, task=task, model=config, recipe=recipe, kind=kind)


def _kind(task: TaskEntry, model: ModelConfig | None, recipe: Recipe | None) -> str:
    # Directory names contain this hash, so it covers the keys of format version 1 only.
    card = Card(version=1, task=task, model=model, recipe=recipe)
    text = card.model_dump_json(exclude={"dtype", "checksums", "task_fingerprint"})
    return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()


def _folder_name(cell: Cell) -> str:
    words = "_".join(f"{axis}={label}" for axis, label in cell.labels.items() if axis != "seed")
    words = re.sub(r"[^A-Za-z0-9_.=]+", "-", words)[:80]
    return "_".join(filter(None, [words, f"seed={cell.seed}", cell.kind]))


def _readable(path: Path) -> Card | None:
    try:
        return Card.read(path)
    except (OSError, ValueError):
        return None  # training the cell reports what is wrong
