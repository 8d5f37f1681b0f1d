"""The trained models and the recipes that come with the package."""

from pathlib import Path
from typing import Any

import pandas as pd
import torch

from interp.core.devices import pick
from interp.core.files import shipped
from interp.core.limits import unknown
from interp.core.saving import latest
from interp.tasks import Task
from interp.training import storage
from interp.training.card import Card
from interp.training.run import Run
from interp.training.train import train


def _cards(recipes: bool = False) -> dict[str, Path]:
    models = shipped("models")
    paths = {path.parent.name: path for path in models.glob(f"*/{storage.CARD}")}
    if recipes:
        paths |= {path.stem: path for path in models.glob("recipes/*.json")}
    return dict(sorted(paths.items()))


def zoo(recipes: bool = False) -> pd.DataFrame:
    """The models that `ip.load` knows, by name. With `recipes`, also those that have no weights.

    >>> zoo().loc["dyck", "metric"]
    'close_accuracy'
    """
    rows = {}
    for name, path in _cards(recipes).items():
        card = Card.read(path)
        metric = [*card.scores][:2][-1] if card.scores else None
        rows[name] = {
            "description": card.description,
            "model": card.model and card.model.outline,
            "steps": card.recipe and card.recipe.steps,
            "seed": card.seed,
            "metric": metric,
            "score": card.scores.get(metric or ""),
            "seconds": card.seconds or None,
            "trained_on": card.trained_on or "not yet trained",
            **({"weights": path.name == storage.CARD} if recipes else {}),
        }
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("name")


def find(source: str | Path, recipes: bool = False) -> Path:
    """The JSON file of a folder, of a file or of a zoo name. One's own files come first."""
    path = Path(source).expanduser()
    if latest(path / storage.CARD).is_file() or (path / storage.CARD).is_file():
        return path / storage.CARD
    if path.is_file():
        return path
    cards = _cards(recipes=True)
    if not isinstance(source, str) or source not in cards:
        if path.is_dir() or len(path.parts) > 1 or not isinstance(source, str):
            inner = min(path.glob(f"*/{storage.CARD}"), default=None)
            hint = f" Its folders have, such as {inner.parent.name}." if inner else ""
            raise FileNotFoundError(f"There is no run in {path}: it has no {storage.CARD}.{hint}")
        raise unknown("folder or zoo model", source, _cards(recipes))
    if not recipes and cards[source].name != storage.CARD:
        raise ValueError(f"{source!r} is a recipe without weights. Run: interp train {source}")
    return cards[source]


def load(
    source: str | Path,
    task: Task | type[Task] | None = None,
    *,
    device: torch.device | str | None = None,
    allow_changed_task: bool = False,
) -> Run:
    """Open a run by its zoo name or its folder. A run of one's own task needs that `task`.

    A task that behaves differently than during training raises ValueError. With
    `allow_changed_task` the run opens anyway, without its scores and with `folder` set to None;
    `task` may then be any task that fits the model, or None for the stored vocabulary alone.

    >>> load("gridworld").task.length
    100
    """
    path = find(source)
    if path.name not in (storage.CARD, storage.WEIGHTS):
        raise ValueError(f"{path} is not a run. A run is a folder that holds {storage.CARD}.")
    return Run.read(path.parent, task, allow_changed_task=allow_changed_task).to(pick(device))


def retrain(source: str | Path | Run, **changes: Any) -> Run:
    """Train from scratch with the task, model, recipe and seed of a zoo name, run or recipe file.

    Keywords are those of `ip.train`.

    >>> retrain("grokking", steps=2, seed=3, progress=False).seed
    3
    """
    if isinstance(source, Run):
        card, own = source.card(), source.task
    else:
        card, own = Card.read(find(source, recipes=True)), None
    task = card.task.build(changes.pop("task", own))
    stored = {"model": card.model, "recipe": card.recipe, "seed": card.seed}
    if isinstance(changes.get("model"), dict) and card.model:
        changes["model"] = card.model.replace(**changes["model"])
    return train(task, **{**stored, "description": card.description, **changes})
