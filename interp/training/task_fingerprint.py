"""A record of a task's behaviour, which detects changes to its code after a run was saved.

Semantics (vocabulary, classes, targets for stored inputs, loss and metrics) must always match.
A seeded sample must match only in the environment that drew it: another release of torch or of
this package may sample the same distribution differently, so there the distributions are compared.
"""

import functools
import hashlib
import itertools
import platform
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field

from interp.core.config import Config
from interp.tasks import BUILT_IN, Batch, Task
from interp.tasks.check import output_width
from interp.tasks.task import Outputs
from interp.training import task_samples as samples
from interp.training.task_samples import call_or_none

BATCH_COUNT, ROW_COUNT = 16, 4
SCORED_BATCH_COUNT = 4  # how many of the batches also go through `annotate`, `loss` and `metrics`
COMPARISON_BATCH_COUNT = 128  # newly drawn for a comparison of distributions
SAMPLE_BYTES, BUILT_IN_SAMPLE_BYTES = 2**18, 2**14
MAX_OUTPUT_SIZE = 2**22


class TaskChangedError(ValueError):
    """The task does not behave as it did when the run was trained."""

    @classmethod
    def from_change(cls, task_name: str, change: str) -> Self:
        return cls(
            f"The task {task_name} has changed since this run was trained: {change}. Restore the "
            f"task, train a new run, or open the weights without their scores: "
            "ip.load(directory, allow_changed_task=True), with or without a task."
        )


class TaskFingerprint(Config):
    """The behaviour of a task in its own ids. A method that raises an error is not recorded."""

    vocabulary: tuple[str, ...] | None = None
    classes: tuple[str, ...] | None = None
    pad_id: int | None = None
    environment: str = (
        ""  # a hash of what determines a seeded sample; empty if it is not repeatable
    )
    torch_version: str = ""
    scores: dict[str, tuple[float, int]] = Field(default_factory=dict)  # mean, position count
    sample: str = ""  # from `draw`
    test_sample: str = ""  # from `draw_test`, if a task that is not built in defines it
    annotations: str = ""  # from `annotate`, for the first inputs of `sample`

    @classmethod
    def from_task(cls, task: Task) -> Self:
        is_built_in = _is_built_in(task)
        batches = call_or_none(lambda: _draw_sample(task)) or []
        annotated = _annotate_repeatably(task, batches)
        scores = _compute_scores(task, annotated or batches)
        is_repeatable, test_batches = False, []
        if not is_built_in:
            repeated_scores = _compute_scores(task, annotated or batches)
            scores = {name: x for name, x in scores.items() if repeated_scores.get(name) == x}
            redrawn = _redraw(task, batches)
            is_repeatable = bool(redrawn) and _are_equal(redrawn, batches)
            if task.defines("draw_test"):
                test_batches = _redraw(task, batches, "draw_test")
                is_repeatable &= _are_equal(_redraw(task, batches, "draw_test"), test_batches)
        return cls(
            vocabulary=_to_names(task.vocabulary),
            classes=_to_names(task.classes),
            pad_id=task.pad_id,
            environment=_hash_environment() if is_repeatable else "",
            torch_version=str(torch.__version__),
            scores=scores,
            sample=samples.encode_batches(batches, with_latents=not (annotated or is_built_in)),
            test_sample=samples.encode_batches(test_batches, with_latents=False),
            annotations=samples.encode_batches(annotated, with_latents=False),
        )

    def find_name_change(self, task: Task) -> str | None:
        """Describe a change of what the token and class ids stand for."""
        for attribute in ("vocabulary", "classes"):
            new, old = _to_names(getattr(task, attribute)) or (), getattr(self, attribute) or ()
            for index, (new_name, old_name) in enumerate(itertools.zip_longest(new, old)):
                if new_name != old_name:
                    return f"{attribute}[{index}] is {new_name!r} and was {old_name!r}"
        if task.pad_id != self.pad_id:
            return f"pad_id is {task.pad_id} and was {self.pad_id}"
        return None

    def find_change(self, task: Task, compute_loss: samples.LossFunction) -> str | None:
        """Describe the first difference in behaviour, or return None.

        `compute_loss` gives the trained model's loss on a batch. It is called only if the seeded
        sample cannot be compared exactly.
        """
        if change := self.find_name_change(task):
            return change
        batches, annotated = samples.decode_batches(self.sample), []
        if self.annotations and task.defines("annotate"):
            expected = samples.decode_batches(self.annotations)
            try:
                annotated = _annotate(task, expected)
            except Exception as error:  # the task's own code can raise anything
                return f"annotate raises {error!r:.200} for inputs that it accepted"
            if not all(map(samples.have_same_targets, annotated, expected)):
                return "annotate gives other targets or another mask for the same inputs"
        # The sampler of a built-in task may differ between releases, but not its semantics.
        if redrawn := [] if _is_built_in(task) else _redraw(task, batches):
            if _are_equal(redrawn, batches):
                batches = redrawn  # a new metric may need a new latent
            elif change := self._find_sample_change(task, redrawn, batches, compute_loss):
                return change
        if test_batches := samples.decode_batches(self.test_sample):
            redrawn = _redraw(task, batches, "draw_test")
            if not _are_equal(redrawn, test_batches) and (
                change := self._find_sample_change(
                    task, redrawn, test_batches, compute_loss, "draw_test"
                )
            ):
                return change
        if self.annotations and not annotated:
            return None  # the stored scores are those of annotated batches
        if _is_built_in(task) and self.torch_version != str(torch.__version__):
            return None  # its metrics may depend on a seeded split, and so on torch's generator
        return self._find_score_change(_compute_scores(task, annotated or batches))

    def _find_sample_change(
        self,
        task: Task,
        actual: list[Batch],
        expected: list[Batch],
        compute_loss: samples.LossFunction,
        method: str = "draw",
    ) -> str | None:
        is_exact = self.environment == _hash_environment()
        if self.environment and all(map(samples.have_same_inputs, actual, expected)):
            if is_exact or not expected[0].targets.is_floating_point():
                return f"{method} gives other targets or another mask for the same inputs"
        elif is_exact:
            return (
                f"{method} gives other inputs for the same seed, because its code or data changed "
                "or because it depends on something besides `rng`, such as the order of a set"
            )

        def compute_loss_or_nan(batch: Batch) -> float:
            loss = call_or_none(lambda: compute_loss(batch))
            return torch.nan if loss is None else loss

        actual = samples.draw_batches(task, COMPARISON_BATCH_COUNT, len(expected[0]), method)
        return samples.find_distribution_change(actual, expected, compute_loss_or_nan)

    def _find_score_change(self, scores: dict[str, tuple[float, int]]) -> str | None:
        """Adding or removing a metric invalidates no stored score, so only shared names count."""
        for name in filter(scores.__contains__, self.scores):
            (new, new_count), (old, old_count) = scores[name], self.scores[name]
            if new_count != old_count or not np.isclose(new, old, samples.TOLERANCE, 1e-6):
                return (
                    f"for the same outputs, {name} is {new:.4g} over {new_count} positions "
                    f"and was {old:.4g} over {old_count}"
                )
        return None


def _is_built_in(task: Task) -> bool:
    return BUILT_IN.get(type(task).__name__) is type(task)


def _to_names(names: Sequence[str] | None) -> tuple[str, ...] | None:
    return None if names is None else tuple(map(str, names))


def _draw_sample(task: Task) -> list[Batch]:
    """As many batches as the byte budget allows, and one sequence if that is within the limit."""
    is_built_in = _is_built_in(task)
    (batch,) = samples.draw_batches(task, 1, ROW_COUNT)
    tensors = [batch.inputs, batch.targets] if is_built_in else batch.tensors().values()
    row_bytes = sum(tensor.nbytes for tensor in tensors) // len(batch)
    if row_bytes > samples.MAX_SAMPLE_BYTES:
        return []
    max_rows = max(1, (BUILT_IN_SAMPLE_BYTES if is_built_in else SAMPLE_BYTES) // row_bytes)
    if is_built_in:
        return [batch[:max_rows]]
    batch_count = min(BATCH_COUNT, max_rows)
    return samples.draw_batches(task, batch_count, min(ROW_COUNT, max_rows // batch_count))


def _redraw(task: Task, batches: list[Batch], method: str = "draw") -> list[Batch]:
    def draw() -> list[Batch]:
        return samples.draw_batches(task, len(batches), len(batches[0]), method)

    return call_or_none(draw) or []


def _are_equal(actual: list[Batch], expected: list[Batch]) -> bool:
    return all(map(samples.have_same_inputs, actual, expected)) and all(
        map(samples.have_same_targets, actual, expected)
    )


def _annotate(task: Task, batches: list[Batch]) -> list[Batch]:
    with samples.seed_global_generators():
        return [task.annotate(batch.inputs, batch.real) for batch in batches[:SCORED_BATCH_COUNT]]


def _annotate_repeatably(task: Task, batches: list[Batch]) -> list[Batch]:
    """The annotated batches, or none if `annotate` is missing, raises or is not deterministic."""
    annotated = call_or_none(lambda: _annotate(task, batches)) or []
    if _is_built_in(task):
        return annotated
    repeated = call_or_none(lambda: _annotate(task, annotated))
    return annotated if repeated and _are_equal(repeated, annotated) else []


def _compute_scores(task: Task, batches: list[Batch]) -> dict[str, tuple[float, int]]:
    """The mean and the position count of the loss and of each metric, for synthetic outputs."""

    def collect_values() -> dict[str, list[torch.Tensor]]:
        values: dict[str, list[torch.Tensor]] = {}
        for batch in batches[:SCORED_BATCH_COUNT]:
            if batch.mask.numel() * (width := output_width(task, batch)) > MAX_OUTPUT_SIZE:
                continue
            outputs = _make_outputs(batch, width)
            scores = {"loss": task.loss(outputs, batch), **task.metrics(outputs, batch)}
            for name, score in scores.items():
                values.setdefault(name, []).append(score.values[score.where].double())
        return values

    joined = {name: torch.cat(x) for name, x in (call_or_none(collect_values) or {}).items()}
    return {name: (float(x.mean()), len(x)) for name, x in joined.items() if x.mean().isfinite()}


def _make_outputs(batch: Batch, width: int) -> Outputs:
    """Outputs from integer arithmetic, equal on every machine. About 3 in 4 are nearly correct."""
    indices = torch.arange(batch.mask.numel() * width).view(*batch.mask.shape, width)
    noise = (indices.square() % 65_521 * 40_503 + indices * 12_345) % 65_521 / 65_521
    level = (noise[..., :1] * 256).floor() % 4  # 0 is wrong, 1 is uncertain, 2 and 3 are confident
    if batch.targets.is_floating_point():
        return noise - 0.5 + (level > 0) * batch.targets.reshape(*batch.mask.shape, -1).nan_to_num()
    return noise + 2 * level**2 * F.one_hot(batch.targets.long().clamp(0, width - 1), width)


def _hash_environment() -> str:
    facts = (
        *(torch.__version__, np.__version__, platform.python_version(), platform.machine()),
        *(torch.backends.cpu.get_cpu_capability(), torch.get_default_dtype(), _hash_samplers()),
    )
    return hashlib.blake2b(" ".join(map(str, facts)).encode(), digest_size=8).hexdigest()


@functools.cache
def _hash_samplers() -> str:
    """A hash of the package's sampling code, which a user's task may inherit or call."""
    package = Path(__file__).parents[1]
    patterns = "core/seeds.py", "automata/*.py", "tasks/*.py"
    paths = sorted(path for pattern in patterns for path in package.glob(pattern))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()
