"""Addition modulo p, learned from a fixed part of its table."""

import functools
from typing import Any, Literal, Self

import torch
import torch.nn.functional as F
from einops import rearrange
from jaxtyping import Bool, Int
from pydantic import Field, model_validator
from torch import Tensor

from interp.core.limits import unknown
from interp.core.seeds import rounds, stream
from interp.tasks.batch import Batch, Score, Variable
from interp.tasks.pairs import Pairs
from interp.tasks.task import BadString, Outputs, Task, Text

Ids = Int[Tensor, "batch pos"]
Split = Literal["train", "test", "all"]
LARGEST_BATCH = 4096  # of the default recipe, which otherwise takes all training pairs at once


class ModularAddition(Task):
    """From "a b =" to (a + b) mod p, scored at "=". A `share` of the p² pairs is for training.

    Training sees only those. `sample` takes from the whole table, and each metric is named for the
    split that it counts. `table("test")` has the held-out pairs, which pairs and probes use.
    Ids run numbers, "=".

    >>> task = ModularAddition(p=5, share=0.4)
    >>> len(task.table("train")), len(task.table("test")), int(task.encode("3+4").targets[0, -1])
    (10, 15, 2)
    """

    p: int = Field(47, ge=2, le=1024)
    share: float = Field(0.44, gt=0, lt=1)
    split_seed: int = Field(0, ge=0)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not 0 < self.training_pairs < self.population:
            raise ValueError(
                f"share={self.share} of {self.population} pairs leaves none for training or none "
                "for testing."
            )
        return self

    @property
    def population(self) -> int:  # type: ignore[override]
        return self.p**2

    @property
    def training_pairs(self) -> int:
        """How many of the pairs are for training."""
        return round(self.share * self.population)

    @property
    def training_population(self) -> int:
        return self.training_pairs

    @property
    def classes(self) -> list[str]:  # type: ignore[override]
        return [str(number) for number in range(self.p)]

    @property
    def vocabulary(self) -> list[str]:  # type: ignore[override]
        return [*self.classes, "="]

    @property
    def variables(self) -> dict[str, Variable]:  # type: ignore[override]
        return {
            "sum": Variable("class", "The sum so far, modulo p", self.classes),
            "a": Variable("class", "The first number", self.classes),
            "b": Variable("class", "The second number", self.classes, causal=False),
            "split": Variable("class", "Where the pair belongs", ["train", "test"], causal=False),
        }

    def default_model(self) -> dict[str, Any]:
        return {"n_layers": 1, "d_model": 48, "act_fn": "relu", "normalization_type": None}

    def default_recipe(self) -> dict[str, Any]:
        return {
            "steps": 4000,
            "batch_size": min(self.training_pairs, LARGEST_BATCH),
            "optimizer": "adamw",
            "lr": 5e-3,
            "weight_decay": 3.0,
            "warmup": 0.00375,
            "decay": 0.15,
        }

    def table(self, split: Split = "all") -> Batch:
        """Every pair of "train", "test" or "all", in order of a and then b."""
        ranks = _split(self.p, self.split_seed, torch.device("cpu"))[1]
        held_out = ranks >= self.training_pairs
        chosen = {"train": ~held_out, "test": held_out, "all": ranks >= 0}
        if split not in chosen:
            raise unknown("split", split, chosen)
        return self.with_legend(self._batch(self._spell(chosen[split].nonzero()[:, 0])))

    def draw(self, n: int, rng: torch.Generator) -> Batch:
        """Training pairs. None comes twice before all have come once."""
        order = _split(self.p, self.split_seed, rng.device)[0]
        return self._batch(self._spell(order[rounds(n, self.training_pairs, rng)]))

    def draw_test(self, n: int, rng: torch.Generator) -> Batch:
        """At most n distinct pairs of both splits."""
        return self._batch(self._spell(rounds(min(n, self.population), self.population, rng)))

    def select_probe_data(self, batch: Batch, variable: str | None) -> Batch:
        return batch if variable == "split" else batch[batch.latents["split"][:, 0] > 0]

    def _spell(self, cells: Int[Tensor, " batch"]) -> Ids:
        return torch.stack([cells // self.p, cells % self.p, torch.full_like(cells, self.p)], 1)

    def _batch(self, inputs: Ids, real: Bool[Tensor, "batch pos"] | None = None) -> Batch:
        numbers = inputs % self.p
        a, b = F.pad(numbers, (0, 1))[:, :2, None].expand(-1, -1, inputs.shape[1]).unbind(1)
        ranks = _split(self.p, self.split_seed, inputs.device)[1][a * self.p + b]
        sums = numbers.cumsum(1) % self.p
        latents = {"sum": sums, "a": a, "b": b, "split": (ranks >= self.training_pairs).long()}
        return Batch(inputs, sums, inputs == self.p, latents, real)

    def tokenize(self, text: Text) -> list[int]:
        """A "+" is skipped, and the "=" after two numbers is added if it is missing."""
        if isinstance(text, str):
            text = text.replace("+", " ").replace(",", " ").replace("=", " = ").split()
        ids = super().tokenize(text)
        return [*ids, self.p] if len(ids) == 2 and self.p not in ids else ids

    def annotate(self, inputs: Ids, real: Bool[Tensor, "batch pos"]) -> Batch:
        places = torch.arange(inputs.shape[1], device=inputs.device)
        wrong = (real & (((inputs == self.p) != (places == 2)) | (places > 2))).any(1)
        if wrong.any():
            fault = 'is not two numbers and "=", as in "1 + 1 =".'
            raise BadString(int(wrong.nonzero()[0]), fault, wrong)
        return self._batch(inputs.where(real, 0), real)

    def oracle(self, batch: Batch) -> Outputs:
        return F.one_hot(batch.latents["sum"], self.p).float().log()

    def metrics(self, outputs: Outputs, batch: Batch) -> dict[str, Score]:
        """Accuracy and loss on the test pairs and on the training pairs; NaN if there are none."""
        right, losses = outputs.argmax(2) == batch.targets, self.loss(outputs, batch).values
        test = batch.latents["split"] > 0
        return {
            f"{part}_{name}": Score(values, batch.mask & where)
            for name, values in (("accuracy", right), ("loss", losses))
            for part, where in (("test", test), ("train", ~test))
        }

    def links(self, batch: Batch) -> dict[str, Ids]:
        return {"first number": batch.mask.long() - 1, "second number": 2 * batch.mask.long() - 1}

    def draw_pairs(self, variable: str, n: int, rng: torch.Generator) -> Pairs:
        """Two held-out sums that differ in a or in b. For "sum", b changes."""
        if variable not in ("a", "b", "sum"):
            raise unknown("minimal pair for the variable", variable, ["a", "b", "sum"])
        at = int(variable != "a")
        ranks = _split(self.p, self.split_seed, rng.device)[1]
        is_test = rearrange(ranks >= self.training_pairs, "(a b) -> a b", a=self.p)
        is_test = is_test if at else is_test.T  # [unchanged number, changed number]
        candidates = (is_test & (is_test.sum(1, keepdim=True) > 1)).nonzero()
        if not len(candidates):
            raise ValueError(
                f"With p={self.p} and share={self.share}, no two held-out sums differ only in "
                f"{'ab'[at]}. Lower share or raise p."
            )
        unchanged, changed = candidates[rounds(n, len(candidates), rng)].T
        alternatives = is_test[unchanged].float().scatter(1, changed[:, None], 0)
        clean = self._spell(unchanged * self.p + changed if at else changed * self.p + unchanged)
        corrupt = clean.clone()
        corrupt[:, at] = torch.multinomial(alternatives, 1, generator=rng)[:, 0]
        note = f"the {('first', 'second')[at]} number is another"
        return Pairs(clean, corrupt, clean.sum(1) % self.p, corrupt.sum(1) % self.p, -1, note)


@functools.lru_cache(maxsize=8)
def _split(
    p: int, seed: int, device: torch.device
) -> tuple[Int[Tensor, " cell"], Int[Tensor, " cell"]]:
    """The table's cells a·p + b in a fixed random order, and each cell's place in that order."""
    order = torch.randperm(p * p, generator=stream(seed, "split"))
    return order.to(device), order.argsort().to(device)
