"""From a grid to its finished runs."""

import contextlib
import re
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from interp.core.devices import pick
from interp.core.limits import require_count
from interp.core.progress_bar import tqdm
from interp.core.words import counted
from interp.tasks import Task
from interp.training import storage
from interp.training.recipe import Recipe
from interp.training.sweeps import launch
from interp.training.sweeps.grid import Cell, Model, cells_of
from interp.training.sweeps.jobs import Together, jobs_of
from interp.training.sweeps.result import Sweep
from interp.training.sweeps.reuse import DirectoryIndex

TRACEBACK = "error.txt"
MAX_WORKERS = 1024


@torch.inference_mode(False)
def sweep(
    task: Task | Iterable[Task] | Mapping[str, Task],
    grid: Mapping[str, Any] = {},
    *,
    out: str | Path,
    model: Model = None,
    recipe: Recipe | None = None,
    workers: int | None = None,
    slurm: bool | Mapping[str, Any] = False,
    together: Together = "auto",
    device: torch.device | str | None = None,
    compile: bool = False,
    progress: bool = True,
    **settings: Any,
) -> Sweep:
    """Train a run for every combination of the grid's values, each in a folder under `out`.

    An axis is "seed", "model", "recipe" or a setting of the task, model or recipe. Its values are
    a list, or a dict that names them; so are several tasks. Other keywords are as in `ip.train`.
    A second call skips the finished cells, resumes the others and retries those that failed.
    A cell whose weights are damaged or whose task has changed trains again in a new directory.

    `workers` is the number of processes, or 0 for this one. `slurm` is True or submitit's
    parameters. Seeds train `together` as one batched model where that measures faster.

    >>> import tempfile, interp as ip
    >>> task = ip.tasks.ModularAddition(p=5)
    >>> with tempfile.TemporaryDirectory() as out:
    ...     runs = sweep(task, {"n_layers": [1, 2]}, out=out, steps=2, workers=0, progress=False)
    ...     runs.table["status"].tolist()
    ['done', 'done']
    """
    if together not in (True, False, "auto"):
        raise ValueError(f'together is True, False or "auto", not {together!r}.')
    on_cluster = slurm is not False
    if workers is not None:
        require_count("workers", workers, least=0)
        if on_cluster or workers > MAX_WORKERS:
            raise ValueError(
                f"workers counts local processes: at most {MAX_WORKERS}, and no slurm."
            )
    out = Path(out).expanduser().resolve()
    if (out / storage.CARD).exists():
        raise FileExistsError(f"{out} holds a single run. Give the sweep a folder of its own.")
    directories = DirectoryIndex(out)
    cells = cells_of(task, grid, model, recipe, settings, directories)
    if directories.rejected:
        directory, reason = next(iter(directories.rejected.items()))
        warnings.warn(
            f"The sweep cannot reuse {counted(len(directories.rejected), 'stored run')}. It "
            f"trains in new directories and keeps the old ones. {directory.name}: {reason}",
            stacklevel=2,
        )
    pending = [*{cell.folder: cell for cell in cells if not _settled(cell)}.values()]
    out.mkdir(parents=True, exist_ok=True)
    if on_cluster:
        options = {} if slurm is True else dict(slurm)  # type: ignore[arg-type]
        if together == "auto" and not any("gpu" in f"{k}={v}" for k, v in options.items()):
            together = False  # a cluster has cores enough for every seed
        jobs = jobs_of(pending, 1, together, compile)
        outcomes = launch.on_cluster(jobs, device, out / "logs", options)
    elif workers == 0:
        outcomes = launch.here(jobs_of(pending, 1, together, compile), pick(device))
    else:
        devices = launch.devices_for(pick(device), workers)[: max(1, len(pending))]
        outcomes = launch.in_processes(jobs_of(pending, len(devices), together, compile), devices)
    errors = _collect(outcomes, len(pending), progress) if pending else {}
    facts = {"out": str(out), "axes": list(cells[0].labels), **settings}
    result = Sweep(cells, errors, facts, None if on_cluster else device)
    if len(result) < len(cells):
        warnings.warn(result.summary, stacklevel=2)
    return result


def _settled(cell: Cell) -> bool:
    card = cell.card()
    return bool(cell.error or (card and card.scores))


def _collect(outcomes: launch.Done, total: int, progress: bool) -> dict[Path | None, str]:
    """Wait for the jobs, until an interrupt, and give the error of each folder that has one."""
    errors: dict[Path | None, str] = {}
    with (
        contextlib.suppress(KeyboardInterrupt),
        contextlib.closing(outcomes),
        tqdm(total=total, unit="run", disable=not progress) as bar,
    ):
        for job, outcome in outcomes:
            for message in dict.fromkeys(outcome.warned):
                warnings.warn(f"{job.cells[0].name}: {message}", stacklevel=3)
            for cell in () if outcome.instead else job.cells:
                assert cell.folder
                with contextlib.suppress(OSError):  # the failure may be the folder's own
                    if text := outcome.errors.get(cell.folder):
                        errors[cell.folder] = _headline(text)
                        cell.folder.mkdir(exist_ok=True)
                        (cell.folder / TRACEBACK).write_text(text, encoding="utf-8")
                    else:
                        (cell.folder / TRACEBACK).unlink(missing_ok=True)
                bar.update()
    return errors


def _headline(traceback: str) -> str:
    """The last exception of a traceback, on one line."""
    last = re.split(r'^ *File ".*\n(?: .*\n)*', traceback, flags=re.MULTILINE)[-1]
    return " ".join(last.split())[:400]
