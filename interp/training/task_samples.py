"""Seeded samples of a task: drawing, encoding as text, and comparing."""

import base64
import contextlib
import random
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from einops import reduce

from interp.core import stored
from interp.core.seeds import stream
from interp.core.tolerance import are_close
from interp.tasks import Batch, Task

TOLERANCE = 1e-3  # relative; far above the rounding differences between processors
MAX_SAMPLE_BYTES = 2**23
SIGNIFICANCE_LEVEL = 1e-7  # per statistic, so it bounds the rate of false positives
_FIELDS = "inputs", "targets", "mask", "real"

LossFunction = Callable[[Batch], float]


@contextlib.contextmanager
def seed_global_generators() -> Iterator[None]:
    """Seed and then restore the global generators, for tasks that ignore their `rng` argument."""
    with contextlib.ExitStack() as stack:
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(random.setstate, random.getstate())
        torch.default_generator.manual_seed(0)
        np.random.seed(0)
        random.seed(0)
        yield


def call_or_none[T](function: Callable[[], T]) -> T | None:
    """An error in a task's own code must not prevent saving or loading the weights."""
    try:
        with seed_global_generators():
            return function()
    except Exception:
        return None


def draw_batches(task: Task, batch_count: int, row_count: int, method: str = "draw") -> list[Batch]:
    """Independent batches. Rows of one batch need not be independent: they may share a length."""
    with seed_global_generators():
        return [
            getattr(task, method)(row_count, stream(0, "fingerprint", i))
            for i in range(batch_count)
        ]


def encode_batches(batches: Sequence[Batch], *, with_latents: bool) -> str:
    """Base64 of zlib-compressed safetensors."""
    tensors: dict[str, torch.Tensor] = {}
    for index, batch in enumerate(batches):
        tensors |= {f"{index}/{name}": getattr(batch, name) for name in _FIELDS}
        if with_latents:
            tensors |= {f"{index}/latents/{name}": value for name, value in batch.latents.items()}
    content = stored.pack({name: tensor.clone() for name, tensor in tensors.items()})
    return base64.b64encode(zlib.compress(content)).decode() if tensors else ""


def decode_batches(text: str) -> list[Batch]:
    """The inverse of `encode_batches`."""
    if not text:
        return []
    batches: list[Batch] = []
    try:
        content = zlib.decompressobj().decompress(base64.b64decode(text), 4 * MAX_SAMPLE_BYTES)
        tensors, _ = stored.unpack(content, Path("The sample"))
        while f"{len(batches)}/inputs" in tensors:
            prefix = f"{len(batches)}/latents/"
            latents = {
                k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)
            }
            inputs, targets, mask, real = (tensors[f"{len(batches)}/{name}"] for name in _FIELDS)
            batches.append(Batch(inputs, targets, mask, latents, real))
    except (ValueError, KeyError, zlib.error) as error:
        raise ValueError(f"task_fingerprint is damaged: {error}") from None
    return batches


def have_same_inputs(actual: Batch, expected: Batch) -> bool:
    """Whether two batches have the same inputs outside their padding."""
    return actual.real.equal(expected.real) and are_close(
        actual.inputs[actual.real], expected.inputs[expected.real], TOLERANCE
    )


def have_same_targets(actual: Batch, expected: Batch) -> bool:
    """Whether two batches score the same positions against the same targets."""
    return actual.mask.equal(expected.mask) and are_close(
        actual.targets[actual.mask], expected.targets[expected.mask], TOLERANCE
    )


def find_distribution_change(
    actual: Sequence[Batch], expected: Sequence[Batch], compute_loss: LossFunction
) -> str | None:
    """Describe the first statistic that a two-sample Kolmogorov-Smirnov test separates."""
    from scipy.stats import ks_2samp

    new_rows, old_rows = (
        [{**_compute_statistics(batch), "model loss": compute_loss(batch)} for batch in batches]
        for batches in (actual, expected)
    )
    for name in old_rows[0]:
        new, old = (np.nan_to_num([row[name] for row in rows]) for rows in (new_rows, old_rows))
        # A constant statistic can differ by rounding alone.
        if np.isclose(new.mean(), old.mean(), rtol=TOLERANCE, atol=1e-5):
            continue
        if ks_2samp(new, old).pvalue < SIGNIFICANCE_LEVEL:
            return f"the {name} of its samples is {new.mean():.3g} and was {old.mean():.3g}"
    return None


def _compute_statistics(batch: Batch) -> dict[str, float]:
    inputs, targets = batch.inputs.double(), batch.targets.double()
    input_means, target_means = (
        reduce(values, "batch pos ... -> batch pos", "mean") for values in (inputs, targets)
    )
    statistics = {
        "sequence length": batch.real.sum(1).double(),
        "count of scored positions": batch.mask.sum(1).double(),
        "mean input": inputs[batch.real],
        "mean squared input": inputs[batch.real].square(),
        "mean target": targets[batch.mask],
        "mean squared target": targets[batch.mask].square(),
        "mean product of input and target": (input_means * target_means)[batch.mask],
    }
    return {name: float(values.mean()) for name, values in statistics.items()}
