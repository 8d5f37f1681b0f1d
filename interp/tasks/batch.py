"""Sequences with their answers and hidden variables."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor

from interp.core.padding import PADDING_ID
from interp.core.words import counted

NO_TARGET = -100  # a class target that is not known, as in torch's cross_entropy


@dataclass(frozen=True)
class Variable:
    """A hidden variable of a task. Its kind picks the probe and the score.

    A "class" is an integer from 0 per position, named by `classes` if given; a "real" is a number
    or a vector; a "simplex" is a vector of probabilities. A `causal` variable at position t is
    fixed by the inputs up to t. One that is not is a hidden cause, such as regression weights.

    >>> Variable("class", "Whether the count so far is odd", classes=("even", "odd")).kind
    'class'
    """

    kind: Literal["class", "real", "simplex"]
    description: str = ""
    classes: Sequence[str] | None = None
    causal: bool = True

    def __post_init__(self) -> None:
        if self.kind not in ("class", "real", "simplex"):
            raise ValueError(f"A variable's kind is class, real or simplex, not {self.kind!r}.")


class Score(NamedTuple):
    """A metric: its value at each position, and the positions at which it counts.

    >>> Score(torch.tensor([[1.0, 3.0, 9.0]]), torch.tensor([[True, True, False]])).mean()
    tensor(2.)
    """

    values: Float[Tensor, "batch pos"] | Bool[Tensor, "batch pos"]
    where: Bool[Tensor, "batch pos"]

    def per_sequence(self) -> tuple[Float[Tensor, " batch"], Int[Tensor, " batch"]]:
        """The total and the number of counted positions in each sequence."""
        return torch.where(self.where, self.values.float(), 0).sum(1), self.where.sum(1)

    def mean(self) -> Float[Tensor, ""]:
        """The mean over all counted positions; zero if there are none."""
        return torch.where(self.where, self.values.float(), 0).sum() / self.where.sum().clamp(min=1)


class Legend(NamedTuple):
    """What the ids of a batch's inputs and targets stand for."""

    tokens: Sequence[str]
    classes: Sequence[str]


@dataclass(frozen=True, init=False, eq=False, repr=False)
class Batch:
    """Sequences of a task. Every tensor starts with the axes [batch, pos].

    `inputs` are token ids or vectors. `targets[:, t]` is what the model should output at t, and
    `mask` marks where that is scored. `real` is False on padding, which comes last.
    `latents[name][:, t]` describes the state after input t. Indexing selects sequences.
    A task gives its batches a `legend`, so that a run with other ids can refuse them.

    >>> ids = torch.tensor([[0, 1, 1], [1, 0, 1]])
    >>> len(Batch(ids, ids.cumsum(1) % 2, latents={"ones": ids.cumsum(1)})[:1])
    1
    """

    inputs: Int[Tensor, "batch pos"] | Float[Tensor, "batch pos d_input"]
    targets: Shaped[Tensor, "batch pos ..."]
    mask: Bool[Tensor, "batch pos"]
    latents: dict[str, Shaped[Tensor, "batch pos ..."]] = field(default_factory=dict)
    real: Bool[Tensor, "batch pos"] = None  # type: ignore[assignment]
    legend: Legend | None = None

    def __init__(
        self,
        inputs: Tensor,
        targets: Tensor,
        mask: Tensor | None = None,
        latents: dict[str, Tensor] | None = None,
        real: Tensor | None = None,
        legend: Legend | None = None,
    ) -> None:
        if not isinstance(inputs, Tensor) or inputs.ndim != 2 + inputs.is_floating_point():
            raise ValueError(
                "inputs must be integer ids [batch, pos] or real vectors [batch, pos, d], "
                f"not {_describe(inputs)}."
            )
        shape = inputs.shape[:2]
        if real is None:
            real = torch.ones(shape, dtype=torch.bool, device=inputs.device)
        mask, latents = real if mask is None else mask, dict(latents or {})
        named = {f"latents[{name!r}]": value for name, value in latents.items()}
        for name, value in {"targets": targets, "mask": mask, "real": real, **named}.items():
            if not isinstance(value, Tensor) or value.shape[:2] != shape:
                single = isinstance(value, Tensor) and value.shape == shape[:1]
                hint = " Repeat a sequence's value at each position, and score one by mask."
                raise ValueError(
                    f"{name} must start with the inputs' [batch, pos] = {list(shape)}, "
                    f"but it is {_describe(value)}.{hint * single}"
                )
        for name, value in {"mask": mask, "real": real}.items():
            if value.dtype != torch.bool or value.ndim != 2:
                raise ValueError(f"{name} must be boolean [batch, pos], not {_describe(value)}.")
        vars(self).update(inputs=inputs, targets=targets, mask=mask, latents=latents, real=real)
        vars(self).update(legend=legend)

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, rows: int | slice | Tensor | list[int]) -> "Batch":
        single = isinstance(rows, int) or getattr(rows, "ndim", None) == 0
        index: Any = [int(rows)] if single else rows  # type: ignore[arg-type]
        return self.map(lambda tensor: tensor[index])

    def map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        """The batch with `change` applied to each of its tensors, which are [batch, pos, ...]."""
        latents = {name: change(value) for name, value in self.latents.items()}
        inputs, targets, mask, real = map(change, (self.inputs, self.targets, self.mask, self.real))
        return Batch(inputs, targets, mask, latents, real, self.legend)

    def tensors(self) -> dict[str, Tensor]:
        """Every tensor [batch, pos, ...] by name."""
        own = {"inputs": self.inputs, "targets": self.targets, "mask": self.mask, "real": self.real}
        return own | {f"latents[{name!r}]": value for name, value in self.latents.items()}

    def mark_padding(self, pad_id: int | None) -> "Batch":
        """Return the batch with `pad_id`, or else -1, under its padding.

        Its `inputs` then show where each sequence ends, even when passed on without `real`.
        """
        if self.inputs.is_floating_point() or self.real.all():
            return self
        padding_id = PADDING_ID if pad_id is None else pad_id
        return replace(self, inputs=self.inputs.long().where(self.real, padding_id))

    def to(self, device: torch.device | str) -> "Batch":
        """The batch on another device."""
        return self.map(lambda tensor: tensor.to(device))

    def split(self, size: int) -> Iterator["Batch"]:
        """Consecutive parts of at most `size` sequences."""
        return (self[start : start + size] for start in range(0, len(self), size))

    def __repr__(self) -> str:
        sequences, positions = self.mask.shape
        return (
            f"Batch({counted(sequences, 'sequence')} of {positions}, latents={list(self.latents)})"
        )


def _describe(value: object) -> str:
    if isinstance(value, Tensor):
        return f"{str(value.dtype).removeprefix('torch.')} {list(value.shape)}"
    return f"a {type(value).__name__}"


def next_tokens(
    inputs: Int[Tensor, "batch pos"], real: Bool[Tensor, "batch pos"]
) -> Int[Tensor, "batch pos"]:
    """The targets of next-token prediction. A sequence's last position has none."""
    return F.pad(inputs.where(real, NO_TARGET)[:, 1:], (0, 1), value=NO_TARGET)
