"""The task of a run that is opened with `allow_changed_task=True`."""

from typing import Any, NoReturn

import torch

from interp.tasks import Task
from interp.tasks.renumbered import plain
from interp.training.card import Card, TaskEntry


class MissingTask(Task):
    """The stored vocabulary and classes of a task whose code was not passed. It cannot sample."""

    token_names: tuple[str, ...] | None = None
    class_names: tuple[str, ...] | None = None
    padding_id: int | None = None

    @property
    def vocabulary(self) -> tuple[str, ...] | None:  # type: ignore[override]
        return self.token_names

    @property
    def classes(self) -> tuple[str, ...] | None:  # type: ignore[override]
        return self.class_names

    @property
    def pad_id(self) -> int | None:  # type: ignore[override]
        return self.padding_id

    def draw(self, n: int, rng: torch.Generator) -> NoReturn:
        raise ValueError(
            "This run was opened without its task, so it cannot sample. Pass task= to ip.load, or "
            "pair the model with a task: ip.Run(run.model, task)."
        )


def substitute_task(card: Card, task: Any) -> tuple[Card, Any]:
    """The metadata without scores and fingerprint, and with `task` in place of the stored one."""
    task, fingerprint, entry = plain(task), card.task_fingerprint, card.task
    if task is None and fingerprint and not entry.built_in:
        task = MissingTask(
            token_names=fingerprint.vocabulary,
            class_names=fingerprint.classes,
            padding_id=fingerprint.pad_id,
        )
    elif isinstance(task, type) and issubclass(task, Task):
        task = entry.build_with_known_settings(task)
    if isinstance(task, Task):
        entry = TaskEntry.of(task).replace(numbering=entry.numbering)
    return card.model_copy(update={"task": entry, "scores": {}, "task_fingerprint": None}), task
