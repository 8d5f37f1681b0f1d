"""Fresh batches on a model's device."""

import warnings

import torch

from interp.core.seeds import stream
from interp.tasks import Batch, Task


def source(task: Task, device: torch.device) -> torch.device:
    """Where to draw for a model on `device`: there too, unless the task needs the CPU."""
    if device.type != "cuda":
        return device
    if task.draws_on_host:
        return torch.device("cpu")
    try:
        if not any(t.is_cpu for t in task.draw(2, stream(0, device=device)).tensors().values()):
            return device
        fault = "it gives CPU tensors"
    except (RuntimeError, TypeError) as error:
        fault = str(error).partition("\n")[0].rstrip(".")
    warnings.warn(
        f"{type(task).__name__}.draw does not work on the GPU ({fault}), so the CPU draws the "
        "data. Pass device=rng.device wherever it makes a tensor, or set draws_on_host = True.",
        stacklevel=2,
    )
    return torch.device("cpu")


def sent(batch: Batch, device: torch.device) -> Batch:
    """The batch on `device`. A copy from the CPU is queued, and nothing waits for it."""
    if device.type != "cuda" or batch.inputs.is_cuda:
        return batch
    with torch.cuda.device(device):
        return batch.map(lambda t: t.contiguous().pin_memory().to(device, non_blocking=True))
