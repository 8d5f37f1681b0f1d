"""The sequences that a tool looks at."""

import contextlib

from interp.tasks import Batch, Task
from interp.training.run import Data, Run

TOKENS = 2**13  # in the batch that is sampled when none is given


def answered(run: Run, data: Data | None, seed: int) -> Batch:
    """A batch on the model's device. Text gets the task's answers, and None means fresh samples."""
    if data is None:
        data = run.sample(TOKENS, seed)
    elif isinstance(data, str | list | tuple) and run.task.defines("annotate"):
        data = run.task.encode(data)
    return run.as_batch(data).to(run.model.device)


def annotated(task: Task, batch: Batch) -> Batch:
    """The batch with the task's answers, or as it is if the task has none for these inputs."""
    if task.defines("annotate"):
        with contextlib.suppress(ValueError):  # a model also reads strings that its task forbids
            return task.annotate(batch.inputs, batch.real)
    return batch
