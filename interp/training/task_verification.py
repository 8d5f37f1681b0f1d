"""Checking that a run's task is still the one that produced its weights and scores."""

from typing import TYPE_CHECKING

import torch
from jaxtyping import Float
from torch import Tensor

from interp.tasks import Batch, Task
from interp.tasks.renumbered import Renumbered, name_of, plain
from interp.training.evaluation import scores_of
from interp.training.task_fingerprint import (
    BATCH_COUNT,
    ROW_COUNT,
    TaskChangedError,
    TaskFingerprint,
)
from interp.training.task_samples import call_or_none, draw_batches

if TYPE_CHECKING:
    from interp.training.run import Run


def require_unchanged_task(run: "Run", fingerprint: TaskFingerprint) -> None:
    """Raise `TaskChangedError` unless `run.task` behaves as `fingerprint` records."""
    if change := fingerprint.find_change(plain(run.task), lambda b: compute_model_loss(run, b)):
        raise TaskChangedError.from_change(name_of(run.task), change)


def compute_model_loss(run: "Run", batch: Batch) -> float:
    """The default loss, which needs no latents, on a batch in the task's own ids."""
    batch = run.task.renumber(batch) if isinstance(run.task, Renumbered) else batch
    return float(Task.loss(run.task, run.outputs(batch), batch).mean())


def find_score_change(run: "Run") -> str | None:
    """Describe how far the stored loss is from reproducing, for a run without a task fingerprint.

    The test is one-sided, because a small sample underestimates a heavy-tailed loss.
    """

    def compute_losses() -> Float[Tensor, " batch"]:
        batches = draw_batches(run.task, BATCH_COUNT, ROW_COUNT)
        return torch.stack([scores_of(run.task, run.outputs, b)["loss"].mean() for b in batches])

    if "loss" not in run.scores or (losses := call_or_none(compute_losses)) is None:
        return None
    stored_loss = run.scores["loss"]
    if (losses > stored_loss + 0.25 * abs(stored_loss) + 0.05).all():
        return f"the model's loss on its samples is {losses.mean():.3g} and was {stored_loss:.3g}"
    return None
