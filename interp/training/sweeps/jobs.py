"""What a worker does: train one cell, or several seeds as one batched model."""

import contextlib
import itertools
import time
import traceback
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import torch

from interp.core.devices import pick
from interp.training.graph import EAGER_STEPS
from interp.training.loop import Loop
from interp.training.run import Run
from interp.training.sweeps.grid import Cell
from interp.training.train import fresh_run, housed, start

MOST_TOGETHER = 32
GAIN = 1.1  # how much faster a batched model must measure to be used
Together = bool | Literal["auto"]


@dataclass(frozen=True)
class Job:
    """Cells that differ in their seeds alone."""

    cells: tuple[Cell, ...]
    together: Together = False
    compile: bool = False

    def apart(self) -> list["Job"]:
        return [Job((cell,), compile=self.compile) for cell in self.cells]


@dataclass
class Outcome:
    """What went wrong in each cell's folder, and the jobs that are to be done instead."""

    errors: dict[Path | None, str] = field(default_factory=dict)
    warned: list[str] = field(default_factory=list)
    instead: list[Job] = field(default_factory=list)

    @classmethod
    def failed(cls, job: Job, error: BaseException) -> "Outcome":
        """Several cells are tried again one by one, so that only a guilty one fails."""
        if len(job.cells) > 1:
            return cls(instead=job.apart())
        return cls({job.cells[0].folder: "".join(traceback.format_exception(error))})


def jobs_of(cells: Sequence[Cell], workers: int, together: Together, compile: bool) -> list[Job]:
    """The largest jobs that still give every worker one."""
    jobs, most = [], min(MOST_TOGETHER, -(-len(cells) // max(1, workers)))
    for _, group in itertools.groupby(cells, lambda cell: cell.kind):
        seeds = list(group)
        parts = -(-len(seeds) // most) if together and _batchable(seeds[0]) else len(seeds)
        jobs += [Job(tuple(seeds[part::parts]), together, compile) for part in range(parts)]
    return jobs


def _batchable(cell: Cell) -> bool:
    """vmap cannot run torch's recurrent layers, and a gated curriculum parts the seeds' tasks."""
    assert cell.model and cell.recipe
    gated = cell.recipe.curriculum and cell.recipe.curriculum.gated
    return cell.model.architecture == "transformer" and not gated


def work(job: Job, device: torch.device | str | None, threads: int | None = None) -> Outcome:
    """Do a job. Only an interrupt is raised."""
    if threads:
        torch.set_num_threads(threads)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        try:
            chosen = pick(device)  # as the current one, so that a worker takes no memory on GPU 0
            with torch.cuda.device(chosen) if chosen.type == "cuda" else contextlib.nullcontext():
                outcome = _train(job, chosen)
        except Exception as error:
            return Outcome.failed(job, error)
    outcome.warned = [str(each.message) for each in caught if each.category is UserWarning]
    return outcome


def _train(job: Job, device: torch.device) -> Outcome:
    outcome = Outcome()
    if len(job.cells) > 1 and job.together == "auto" and not _faster_together(job.cells, device):
        return Outcome(instead=job.apart())
    with contextlib.ExitStack() as stack:
        runs = [
            stack.enter_context(housed(_fresh(cell), cell.folder, resume=True)).to(device)
            for cell in job.cells
            if cell.folder
        ]
        for step in sorted({run.step for run in runs}, reverse=True):
            loop = start([run for run in runs if run.step == step], job.compile)
            loop.finish(show=False)
            for ledger in loop.ledgers:
                if ledger.failure:
                    outcome.errors[ledger.run.folder] = f"TrainingDiverged: {ledger.failure}"
                elif not ledger.run.finished:
                    raise KeyboardInterrupt
    return outcome


def _fresh(cell: Cell) -> Run:
    assert cell.task
    run = fresh_run(cell.task, cell.model, cell.recipe, cell.seed)
    run.description = cell.name
    return run


def _faster_together(cells: Sequence[Cell], device: torch.device) -> bool:
    """Time a few steps each way, on throwaway runs of the final task."""
    seconds = []
    for some in (cells[:1], cells):
        runs = [_fresh(cell).to(device) for cell in some]
        for run in runs:
            assert run.recipe
            run.recipe = run.recipe.replace(curriculum=None, checkpoints=0, steps=100)
        seconds.append(_step_seconds(start(runs)) / len(some))
    return seconds[0] > GAIN * seconds[1]


def _step_seconds(loop: Loop) -> float:
    on_cpu, laps = loop.losses.is_cpu, []
    clock = time.process_time if on_cpu else time.perf_counter  # other workers share the cores
    loop.stepper.model.train()
    for _ in range(3 if on_cpu else EAGER_STEPS + 6):
        before = clock()
        with torch.enable_grad():
            loop.advance()
        loop.losses.sum().item()  # waits for the device
        laps.append(clock() - before)
    loop.stepper.drop_graph()
    return min(laps)
