"""In-context regression: every prompt has examples of a fresh function."""

import functools
from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, Literal, Self

import torch
import torch.nn.functional as F
from jaxtyping import Float
from pydantic import Field, field_validator, model_validator
from torch import Tensor

from interp import learners
from interp.core.config import as_python
from interp.core.limits import require_count, require_memory
from interp.core.seeds import stream
from interp.learners.checks import check_pairs
from interp.learners.tensors import Inputs, Labels
from interp.tasks import shifts
from interp.tasks.batch import Batch, Score, Variable
from interp.tasks.pairs import Pairs
from interp.tasks.task import MAX_LENGTH, Outputs, Task

Hidden = dict[str, Float[Tensor, "batch ..."]]


@dataclass(frozen=True)
class Prompts:
    """Examples, and a question for each prefix: `queries[:, i]` follows the pairs before i.

    `queries` is None where the question is simply the next example.

    >>> from interp.tasks import LinearRegression
    >>> prompts = LinearRegression(d=5, points=11).prompts(2)
    >>> prompts.xs.shape, prompts.answers.shape
    (torch.Size([2, 11, 5]), torch.Size([2, 11]))
    """

    xs: Inputs
    ys: Labels
    queries: Inputs | None
    answers: Labels


class Regression(Task):
    """Predict y from x, given earlier pairs from the same function. A subclass defines `function`.

    The last of the `points` is the final query. The "interleaved" layout (Garg et al.) has tokens
    x₁, (y₁, 0, ...), x₂, ... and scores every x. The "paired" layout (von Oswald et al.) has tokens
    (xᵢ, yᵢ), then (x, 0) for the query, and scores that alone.

    >>> class Sine(Regression):
    ...     def function(self, xs, rng):
    ...         phase = torch.rand(len(xs), 1, generator=rng, device=rng.device) * 6.28
    ...         return (xs.sum(2) + phase).sin()
    >>> Sine(d=1, points=10).sample(4).inputs.shape
    torch.Size([4, 20, 1])
    """

    d: int = Field(5, ge=1, le=4096)
    points: int = Field(11, ge=2, le=MAX_LENGTH // 2)
    noise: float = Field(0.0, ge=0)  # the standard deviation of label noise
    layout: Literal["interleaved", "paired"] = "interleaved"
    distribution: Literal["normal", "uniform"] = "normal"  # N(0, 1) or U(-0.5, 0.5) coordinates
    covariance: tuple[float, ...] | tuple[tuple[float, ...], ...] | None = None  # or its diagonal
    active: int | None = Field(None, ge=1)  # inputs are zero beyond this many coordinates

    @field_validator("covariance", mode="before")
    @classmethod
    def _from_array(cls, value: Any) -> Any:
        return as_python(value)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if (self.active or 0) > self.d:
            raise ValueError(f"active={self.active} is more than d={self.d}")
        if self.covariance is not None:
            if self.distribution != "normal":
                raise ValueError('a covariance needs distribution="normal"')
            _root(self.covariance, self.d, torch.device("cpu"))
        return self

    @abstractmethod
    def function(self, xs: Inputs, rng: torch.Generator) -> Labels | tuple[Labels, Hidden]:
        """Draw a fresh function for each prompt and return its noiseless values at `xs`.

        It may also return the functions' parameters by name, which become hidden variables.
        """

    @property
    def error_scale(self) -> float:
        """What squared errors are divided by, so that predicting zero scores about 1."""
        return 1.0

    def baselines(self) -> list[learners.Learner]:
        """The algorithms that a model of this task is usually plotted beside."""
        return [learners.OLS(), learners.NearestNeighbours(3), learners.Averaging()]

    @property
    def variables(self) -> dict[str, Variable]:  # type: ignore[override]
        return {"moment": Variable("real", "The mean of y·x over the pairs read so far")}

    def default_model(self) -> dict[str, Any]:
        if self.layout == "interleaved":
            return {"n_layers": 3, "d_model": 64, "n_heads": 4}
        return {
            **{"n_layers": 1, "d_model": self.d + 1, "n_heads": 1, "attention": "linear"},
            **{"attention_dir": "bidirectional", "mask_query": True, "raw_stream": True},
            **{"attn_only": True, "normalization_type": None, "positions": "none", "bias": False},
            "init_scale": 0.03,
        }

    def default_recipe(self) -> dict[str, Any]:
        if self.layout == "interleaved":
            return {"steps": 6000, "batch_size": 64, "lr": 5e-3}
        return {
            "steps": 4000,
            "batch_size": 2048,
            "lr": 1e-2,
            "optimizer": "adamw",
            "precision": "fp32",
        }

    def easier(self, **settings: int) -> Self:
        return self.replace(
            **{"active" if name == "d" else name: n for name, n in settings.items()}
        )

    def draw_inputs(self, n: int, points: int, rng: torch.Generator) -> Inputs:
        """Inputs [n, points, d] from the task's own distribution."""
        shape = (n, points, self.d)
        self._require_floats(4 * n * points * self.d, rng)
        if self.distribution == "uniform":
            xs = torch.rand(shape, generator=rng, device=rng.device) - 0.5
        else:
            xs = torch.randn(shape, generator=rng, device=rng.device)
        if self.covariance is not None:
            xs = xs @ _root(self.covariance, self.d, rng.device)
        if self.active is not None:
            xs[..., self.active :] = 0
        return xs

    def _require_floats(self, count: int, rng: torch.Generator) -> None:
        if rng.device.type == "cpu":  # a GPU reports its own shortage, and must not be waited for
            require_memory(4 * count, rng.device, "Drawing these prompts", "Use fewer or smaller.")

    def draw_labels(self, xs: Inputs, rng: torch.Generator) -> tuple[Labels, Hidden]:
        """Noisy labels from a fresh function for each prompt, and the functions' parameters."""
        drawn = self.function(xs, rng)
        ys, hidden = drawn if isinstance(drawn, tuple) else (drawn, {})
        if ys.shape != xs.shape[:2]:
            raise ValueError(
                f"`function` must return [batch, points] = {list(xs.shape[:2])}, "
                f"not {list(ys.shape)}."
            )
        if self.noise:
            ys = ys + self.noise * torch.randn(ys.shape, generator=rng, device=rng.device)
        return ys, hidden

    def draw(self, n: int, rng: torch.Generator) -> Batch:
        xs = self.draw_inputs(n, self.points, rng)
        return self._batch(xs, *self.draw_labels(xs, rng))

    def draw_pairs(self, variable: str, n: int, rng: torch.Generator) -> Pairs:
        """The same inputs, labelled by two functions."""
        xs = self.draw_inputs(n, self.points, rng)
        one, other = (self.draw_labels(xs, rng)[0] for _ in range(2))
        clean, corrupt = self.to_inputs(xs, one), self.to_inputs(xs, other)
        if self.layout == "interleaved":  # end on the query, before its label
            clean, corrupt = clean[:, :-1], corrupt[:, :-1]
        return Pairs(clean, corrupt, one[:, -1], other[:, -1], -1, "labels from another function")

    def prompts(self, n: int, seed: int = 0, shift: str | None = None) -> Prompts:
        """n prompts as plain tensors, from the task or from one of `ip.tasks.SHIFTS`."""
        require_count("n", n)
        size = 32 * n * (self.points + self.d) * self.d
        require_memory(size, torch.device("cpu"), f"Sampling {n:,} prompts", "Ask for fewer.")
        return self._prompts(n, stream(seed, "prompts"), shift)

    def _prompts(self, n: int, rng: torch.Generator, shift: str | None) -> Prompts:
        change = shifts.find(shift)
        xs, queries = change.inputs(self.draw_inputs(n, self.points, rng), rng)
        together = xs if queries is None else torch.cat([xs, queries], 1)
        ys = change.labels(self.draw_labels(together, rng)[0], self.error_scale, rng)
        return Prompts(xs, ys[:, : xs.shape[1]], queries, ys[:, -xs.shape[1] :])

    def to_inputs(self, xs: Inputs, ys: Labels) -> Float[Tensor, "batch pos d_input"]:
        """The tokens that a model reads for these pairs."""
        if self.layout == "paired":
            return torch.cat([xs, F.pad(ys[:, :-1], (0, 1))[..., None]], 2)
        return torch.stack([xs, F.pad(ys[..., None], (0, xs.shape[2] - 1))], 2).flatten(1, 2)

    def pack(self, xs: Inputs, ys: Labels) -> Batch:
        """A batch from one's own pairs, [batch, points, d] and [batch, points]."""
        check_pairs(xs, ys)
        if xs.shape[2] != self.d:
            raise ValueError(f"This task has d={self.d}, but the inputs have {xs.shape[2]}.")
        return self._batch(xs, ys.to(xs), {})

    def unpack(self, batch: Batch) -> tuple[Inputs, Labels]:
        """The pairs in a batch, the last label included."""
        if self.layout == "paired":
            return batch.inputs[..., :-1], batch.targets
        return batch.inputs[:, ::2], batch.targets[:, ::2]

    def _batch(self, xs: Inputs, ys: Labels, hidden: Hidden) -> Batch:
        inputs, points = self.to_inputs(xs, ys), xs.shape[1]
        index = torch.arange(inputs.shape[1], device=xs.device)
        if self.layout == "paired":
            read, targets, scored = (index + 1).clamp(max=points - 1), ys, index == points - 1
        else:
            read, targets, scored = (index + 1) // 2, ys[:, index // 2], index % 2 == 0
        sums = F.pad((xs * ys[..., None]).cumsum(1), (0, 0, 1, 0))
        latents = {"moment": sums[:, read] / read.clamp(min=1)[:, None]}
        for name, value in hidden.items():
            latents[name] = value[:, None].expand(-1, len(index), *value.shape[1:])
        return Batch(inputs, targets, scored.repeat(len(xs), 1), latents)

    def outputs_of(self, learner: learners.Learner, batch: Batch) -> Outputs:
        """A learner's predictions for a batch, laid out like a model's outputs."""
        predictions = learner(*self.unpack(batch))
        return predictions.repeat_interleave(1 if self.layout == "paired" else 2, 1)[..., None]

    def metrics(self, outputs: Outputs, batch: Batch) -> dict[str, Score]:
        """The squared error at the last point, divided by `error_scale`."""
        last = batch.mask & (batch.mask.cumsum(1) == batch.mask.sum(1, keepdim=True))
        return {"error": Score((outputs[..., 0] - batch.targets).square() / self.error_scale, last)}

    def labels(self, inputs: Float[Tensor, "pos d_input"]) -> list[str]:
        if self.layout == "paired":
            return [*(f"x{i},y{i}" for i in range(1, len(inputs))), "query"]
        return [f"{'xy'[i % 2]}{i // 2 + 1}" for i in range(len(inputs))]


@functools.lru_cache(maxsize=16)
def _root(covariance: tuple, d: int, device: torch.device) -> Float[Tensor, "d d"]:
    """The symmetric square root of a covariance, which is checked on the way."""
    matrix = torch.tensor(covariance, dtype=torch.float64)
    if matrix.shape not in ((d,), (d, d)):
        raise ValueError(
            f"covariance must have shape [{d}] or [{d}, {d}], not {list(matrix.shape)}"
        )
    matrix = matrix.diag() if matrix.ndim == 1 else matrix
    values, vectors = torch.linalg.eigh(matrix)
    slack = 1e-5 * matrix.abs().max()
    if (matrix - matrix.T).abs().max() > slack or values[0] < -slack:
        raise ValueError("covariance must be symmetric and positive semi-definite")
    return (vectors * values.clamp(min=0).sqrt() @ vectors.T).to(device, torch.float32)
