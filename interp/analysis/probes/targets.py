"""What a probe predicts, and how a prediction of it is scored."""

import dataclasses
from collections.abc import Callable
from typing import Literal

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int, Shaped
from torch import Tensor

from interp.analysis.probes.examples import Examples, Features, Index, Source, Targets
from interp.analysis.probes.rows import Mask, Rows
from interp.core.limits import unknown
from interp.core.seeds import stream
from interp.core.stats import AT_MOST_ONE, PROPORTION
from interp.tasks import Batch, Variable
from interp.tasks.unlabelled import get_labelled_mask
from interp.training import Run

Kind = Literal["class", "real", "simplex"]
Given = str | Shaped[Tensor, "batch ..."]
Predict = Callable[[Features], Targets]  # real values, or logits
Sums = Float[Tensor, " sequence"]

SCORES = {"class": "accuracy", "real": "R²", "simplex": "share of KL explained"}
SUPPORTS = {"class": PROPORTION, "real": AT_MOST_ONE, "simplex": AT_MOST_ONE}
MAX_CLASSES = 1024
UNNAMED = "the target"


@dataclasses.dataclass(frozen=True)
class Target:
    """A variable at every row. Calling it gives some rows as vectors, with classes one-hot."""

    name: str
    kind: Kind
    values: Int[Tensor, " row"] | Float[Tensor, "row target"]
    width: int
    device: torch.device

    def __call__(self, rows: Index) -> Targets:
        values = self.values[rows].to(self.device)
        if self.kind != "class":
            return values
        spread = torch.zeros(self.width, len(rows), device=self.device)
        return spread.scatter_(0, values[None].long(), 1).T

    def mean(self, rows: Index) -> Float[Tensor, " target"]:
        values = self.values[rows]
        if self.kind == "class":
            return (values.bincount(minlength=self.width) / len(rows)).to(self.device)
        return values.mean(0).to(self.device)

    def varies(self, rows: Index) -> bool:
        return bool((self.values[rows] != self.values[rows[:1]]).any())

    def constant(self, rows: Index) -> Predict:
        """What ignores the features: the commonest class of the rows, or their mean."""
        mean = self.mean(rows)
        guess = mean if self.kind == "real" else mean.clamp(min=1e-12).log()
        return lambda features: guess.expand(len(features), -1)

    def shuffled(self, rows: Index, seed: int) -> "Target":
        """The target with its values at these rows in a random order."""
        values = self.values.clone()
        values[rows] = values[rows][torch.randperm(len(rows), generator=stream(seed, "shuffle"))]
        return dataclasses.replace(self, values=values)

    def by_type(self, types: Int[Tensor, " row"], seed: int) -> "Target":
        """Hewitt and Liang's control task: each type gets one of the real values, at random."""
        rng = stream(seed, "control task")
        drawn = torch.randint(len(types), (int(types.max()) + 1,), generator=rng)
        return dataclasses.replace(self, values=self.values[drawn][types])

    def credit(
        self, predict: Predict, features: Source, rows: Index, sequence: Int[Tensor, " all_rows"]
    ) -> tuple[Sums, Sums]:
        """What each sequence among the rows earns, and what it could. Scores are their ratios."""
        mean, size = self.mean(rows), int(sequence.max()) + 1
        sums = torch.zeros(size, 3, dtype=torch.float64)
        for some in Examples(features, self, rows).chunks:
            y, guess = self(some), predict(features(some))
            ones = torch.ones_like(y[:, 0])
            if self.kind == "class":
                possible, missed = ones, guess.argmax(1) != self.values[some].to(self.device)
            elif self.kind == "real":
                possible, missed = (y - mean).square().sum(1), (y - guess).square().sum(1)
            else:
                possible = (y.xlogy(y) - y.xlogy(mean)).sum(1)
                missed = F.kl_div(guess.log_softmax(1), y, reduction="none").sum(1)
            found = torch.stack([possible - missed.to(possible), possible, ones], 1)
            sums.index_add_(0, sequence[some].long(), found.cpu().double())
        earned, possible, _ = sums[sums[:, 2] > 0].T
        return earned, possible


def target_rows(
    run: Run,
    batch: Batch,
    given: Given,
    kind: Kind | None,
    where: Mask,
    limit: int | None = None,
    seed: int = 0,
) -> tuple[Target, Rows]:
    """A variable or a user's tensor, checked, at up to `limit` positions where it is known."""
    if kind is not None and kind not in SCORES:
        raise unknown("kind", kind, SCORES)
    name, values = _lookup(batch, given)
    guess = Variable("real" if values.is_floating_point() else "class")
    kind = kind or run.task.variables.get(name, guess).kind
    labelled = get_labelled_mask(values, where, name, is_class=kind == "class")
    if where.any() and not labelled.any():
        raise ValueError(f"{name} is unlabelled at every selected position.")
    rows = Rows.of(batch, labelled, limit, seed)
    values = rows.take(values)
    if kind == "class":
        whole = not values.is_floating_point() or not values.frac().any()
        if values.ndim != 1 or not whole or values.min() < 0 or int(values.max()) >= MAX_CLASSES:
            raise ValueError(
                f"A class target is one whole number from 0 to {MAX_CLASSES - 1} per position. "
                'For other numbers, pass kind="real".'
            )
        return Target(name, kind, values.short(), int(values.max()) + 1, run.model.device), rows
    values = values.reshape(len(values), -1).float()
    if kind == "simplex" and (values.min() < 0 or (values.sum(1) - 1).abs().max() > 1e-3):
        raise ValueError("A simplex target is probabilities that sum to 1 at each position.")
    return Target(name, kind, values, values.shape[1], run.model.device), rows


def _lookup(batch: Batch, given: Given) -> tuple[str, Shaped[Tensor, "batch pos ..."]]:
    if isinstance(given, str):
        if given not in batch.latents:
            raise unknown("variable", given, batch.latents)
        return given, batch.latents[given]
    if isinstance(given, list | tuple) and any(isinstance(item, str) for item in given):
        raise TypeError("The target is one variable's name, or a tensor of numbers.")
    values = torch.as_tensor(given).detach()
    if values.shape == (len(batch),):
        values = values[:, None].expand(batch.real.shape)
    if values.shape[:2] != batch.real.shape:
        raise ValueError(
            f"The target must be [batch] or start with [batch, pos] = "
            f"{list(batch.real.shape)}, but it is {list(values.shape)}."
        )
    return UNNAMED, values
