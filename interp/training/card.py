"""The JSON description of a run, which is also the format of a recipe file."""

import builtins
import hashlib
from typing import Any, Literal, Self

from pydantic import Field

from interp.core.config import Config
from interp.core.limits import unknown
from interp.core.stored import Description
from interp.nn import ModelConfig
from interp.tasks import BUILT_IN, Task
from interp.tasks.renumbered import Numbering, Renumbered, plain
from interp.training.recipe import Recipe
from interp.training.task_fingerprint import TaskFingerprint


class TaskEntry(Config):
    """A task as data. Only built-in tasks are ever made from their name."""

    type: str
    settings: dict[str, Any] = Field(default_factory=dict)
    built_in: bool = True
    numbering: Numbering | None = None  # the model's ids, if they are not the task's

    @classmethod
    def of(cls, task: Task) -> "TaskEntry":
        if isinstance(task, Renumbered):
            return cls.of(task.task).replace(numbering=task.numbering)
        name = type(task).__name__
        built_in = BUILT_IN.get(name) is type(task)
        return cls(type=name, settings=task.model_dump(mode="json"), built_in=built_in)

    def build_with_known_settings(self, task_class: builtins.type[Task]) -> Task:
        """An instance of `task_class`, from the stored settings that are among its fields."""
        settings = {k: v for k, v in self.settings.items() if k in task_class.model_fields}
        return self.replace(settings=settings)._made(task_class)

    def build(self, own: Any = None) -> Task:
        """The task. A user's own must be given, as its class or as an equal instance."""
        task = self._plain(plain(own))
        return task if self.numbering is None else Renumbered(task=task, numbering=self.numbering)

    def _plain(self, own: Any) -> Task:
        if isinstance(own, Task):
            own = own.align_with_stored(self.settings)
            if (entry := self.of(own)).type != self.type or entry.settings != self.settings:
                raise ValueError(f"The run's task is {self.type} with {self.settings}, not {own}.")
            return own
        if own is not None:
            if not (isinstance(own, type) and issubclass(own, Task)):
                raise TypeError(f"task is a Task or its class, not {own!r:.60}.")
            return self._plain(self._made(own))
        if not self.built_in:
            raise ValueError(
                f"This run's task, {self.type}, is not built in. "
                f"Define it and pass it, as in ip.load(folder, task={self.type})."
            )
        if self.type not in BUILT_IN:
            raise unknown("task", self.type, BUILT_IN)
        return self._made(BUILT_IN[self.type])

    def _made(self, kind: builtins.type[Task]) -> Task:
        try:
            return kind(**self.settings).align_with_stored(self.settings)
        except TypeError as error:
            raise ValueError(f"The stored settings do not suit {kind.__name__}: {error}") from None


class Card(Description):
    """Everything about a run but its tensors."""

    subject = "a run"
    format: Literal["interp-run"] = "interp-run"
    version: int = Field(2, ge=1)
    description: str = ""
    task: TaskEntry
    model: ModelConfig | None = None
    recipe: Recipe | None = None
    seed: int = Field(0, ge=0)
    scores: dict[str, float] = Field(default_factory=dict)
    trained_on: str = ""
    seconds: float = 0.0
    fingerprint: str = ""  # also in the weights' file, to tell another run's from this one's
    dtype: Literal["float16", "bfloat16", "float32", "float64"] = "float32"  # of the loaded model
    checksums: dict[str, str] = Field(default_factory=dict)  # SHA-256 by file name
    task_fingerprint: TaskFingerprint | None = None

    @property
    def needs_rescoring(self) -> bool:
        """Whether only the stored scores can reveal a change to the task, as in version 1."""
        return self.task_fingerprint is None and not self.task.built_in

    def stamped(self) -> Self:
        """With the fingerprint of its task, model, recipe and seed."""
        text = self.model_dump_json(include={"task", "model", "recipe", "seed"})
        digest = hashlib.blake2b(text.encode(), digest_size=8).hexdigest()
        return self.model_copy(update={"fingerprint": digest})
