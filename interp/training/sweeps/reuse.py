"""Choosing each cell's directory: a stored run is reused only if it is intact and current."""

import collections
import functools
import itertools
from pathlib import Path

from interp.tasks import Task
from interp.tasks.renumbered import plain
from interp.training import storage
from interp.training.run import Run
from interp.training.task_fingerprint import TaskFingerprint
from interp.training.task_verification import compute_model_loss, find_score_change

CellKey = tuple[str, int]  # the hash of a cell's settings, and its seed


class DirectoryIndex:
    """The stored runs of a sweep. `rejected` has the reason for each that a cell could not reuse.

    A rejected directory is never modified, so it is reused again once its task or its weights are
    restored.
    """

    def __init__(self, output_directory: Path) -> None:
        self.output_directory = output_directory
        self.rejected: dict[Path, str] = {}
        self._candidates: dict[CellKey, list[Path]] = collections.defaultdict(list)
        self._selected: dict[CellKey, Path] = {}
        self._changes: dict[tuple[str, str], str | None] = {}  # the seeds share a fingerprint

    def add(self, key: CellKey, directory: Path) -> None:
        """Register a directory whose run.json has the settings and seed of `key`."""
        self._candidates[key].append(directory)

    def select(self, key: CellKey, task: Task, default_name: str) -> Path:
        """The directory of the cell's stored run, or else a new one."""
        if key not in self._selected:
            self._selected[key] = self._select(key, task, default_name)
        return self._selected[key]

    def _select(self, key: CellKey, task: Task, default_name: str) -> Path:
        reasons = {}
        for directory in reversed(self._candidates[key]):
            if (reason := self._find_defect(key[0], task, directory)) is None:
                return directory
            reasons[directory] = reason
        self.rejected |= reasons
        names = itertools.chain([default_name], (f"{default_name}_{n}" for n in itertools.count(2)))
        return next(path for name in names if (path := self.output_directory / name) not in reasons)

    def _find_defect(self, kind: str, task: Task, directory: Path) -> str | None:
        try:
            card, tensors = storage.read(directory)
            if not card.checksums or card.task_fingerprint is None:
                run = Run.from_stored(card, tensors, task)
                change = find_score_change(run) if card.needs_rescoring else None
            else:
                change = self._find_task_change(kind, task, directory, card.task_fingerprint)
        except (ValueError, FileNotFoundError) as error:
            return str(error)
        return change and f"The task has changed: {change}."

    def _find_task_change(
        self, kind: str, task: Task, directory: Path, fingerprint: TaskFingerprint
    ) -> str | None:
        key = kind, storage.compute_checksum(fingerprint.model_dump_json().encode())
        if key not in self._changes:
            load_run = functools.cache(lambda: Run.read(directory, task, allow_changed_task=True))
            self._changes[key] = fingerprint.find_change(
                plain(task), lambda batch: compute_model_loss(load_run(), batch)
            )
        return self._changes[key]
