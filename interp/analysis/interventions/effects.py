"""How an intervention changes a task's loss and main metric."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from interp.activations.intervene import Change, editing
from interp.activations.replay import Replay, untouched_blocks
from interp.activations.sites import Site
from interp.core.result import Result
from interp.core.stats import Support, ratio_interval
from interp.tasks import Batch
from interp.tasks.task import Outputs
from interp.tasks.unlabelled import mask_unlabelled
from interp.training import Run
from interp.training.evaluation import Evaluation, scores_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure

TOKENS = 2**14  # in the batch that is sampled when none is given
RELATIVE_TOLERANCE, ABSOLUTE_TOLERANCE = 1e-5, 1e-6  # float32 rounding in a sequence's total
Tally = Float[Tensor, "sequence loss_or_metric=2 total_or_count=2"]


@dataclass(frozen=True, repr=False)
class Effects(Result):
    """A row for each intervention, with 95% intervals over sequences.

    `score` is the task's main metric, and `change`, `low` and `high` are its distance from the
    intact model's. `loss`, `loss_change`, `loss_low` and `loss_high` are the same for the loss.
    """

    table: pd.DataFrame
    settings: Mapping[str, Any]

    def _told(self, row: Any) -> str:
        """One row's effect, as the end of a sentence."""
        return (
            f"takes {self.settings['metric']} from {row['score'] - row['change']:.3g} to "
            f"{row['score']:.3g} (a change of {row['low']:+.3g} to {row['high']:+.3g})"
        )

    def plot(self, ax: Any = None) -> "Figure":
        from interp.views.interventions import side_by_side

        panes = {
            f"change in {self.settings['metric']}": self.table[["change", "low", "high"]],
            "change in loss": self.table[["loss_change", "loss_low", "loss_high"]],
        }
        return side_by_side(panes, ax)


def scored_batch(run: Run, batch: Batch | None, seed: int, tokens: int = TOKENS) -> Batch:
    """The batch to score on, on the model's device: the one given, or fresh samples."""
    batch = run.sample(tokens, seed) if batch is None else batch
    if not isinstance(batch, Batch):
        raise TypeError("batch must be a Batch, from task.sample(n) or task.encode(texts).")
    batch = mask_unlabelled(run.task, batch)
    if not batch.mask.any():
        raise ValueError("The batch has no position that is scored and labelled.")
    return batch.to(run.model.device)


def main_metric(run: Run, batch: Batch) -> str:
    """The name of the task's first metric, or "loss" if it has none."""
    return run.evaluate(batch[:1]).main


class Tallier:
    """Scores a batch under one set of changes after another. Layers before them run only once.

    `supports` describes the loss and the main metric, as inferred on the first call.
    """

    def __init__(self, run: Run, batch: Batch) -> None:
        self.run, self.batch = run, batch
        self.supports: list[Support] = []
        self._replays: dict[int, Replay] = {}  # by the number of the pass

    def __call__(
        self,
        changes: Sequence[tuple[Site, Change]],
        see: Callable[[Batch, Outputs], None] = lambda part, outputs: None,
    ) -> Tally:
        """Each sequence's loss and main metric under the changes. `see` gets each pass."""
        run, model, numbers = self.run, self.run.model, itertools.count()
        skipped = untouched_blocks(model, (site for site, _ in changes))

        def one_pass(part: Batch) -> Outputs:
            number = next(numbers)
            if number not in self._replays or self._replays[number].skipped != skipped:
                self._replays[number] = Replay(model, part.inputs, part.real, skipped)
            with editing(model, changes):
                outputs = self._replays[number]()
            see(part, outputs)
            return outputs

        def predict(some: Batch) -> Outputs:
            return torch.cat([one_pass(part) for part in run.parts(some)])

        found = Evaluation(run.task, self.batch, scores_of(run.task, predict, self.batch))
        names = ("loss", found.main)
        self.supports = self.supports or [found.infer_support(name) for name in names]
        both = [torch.stack(found.scores[name].per_sequence(), 1) for name in names]
        return torch.stack(both, 1).double()


def estimate_changes(
    baseline: Float[Tensor, "sequence #intervention 2 2"],
    changed: Float[Tensor, "sequence intervention 2 2"],
    supports: Sequence[Support],
) -> Float[Tensor, "3 intervention loss_or_metric=2"]:
    """Each change from `baseline` with its interval. A sequence is compared with itself."""
    (totals, counts), (baseline_totals, baseline_counts) = changed.unbind(3), baseline.unbind(3)
    differences = totals - baseline_totals
    intervals = [
        ratio_interval(differences[..., column], counts[..., column], support=support.difference)
        for column, support in enumerate(supports)
    ]
    change = torch.stack(intervals, 2)
    # An intervention that changes no sequence's loss beyond rounding has an exact effect.
    is_exact = totals.isclose(baseline_totals, RELATIVE_TOLERANCE, ABSOLUTE_TOLERANCE).all(2).all(0)
    change[1:, is_exact] = change[0, is_exact]
    # A metric may choose its positions by the outputs, so the two counts need not agree.
    return change + baseline_totals.sum(0) * (1 / counts.sum(0) - 1 / baseline_counts.sum(0))


def effects_table(
    intact: Tally, changed: Mapping[Any, Tally], supports: Sequence[Support], *index: str
) -> pd.DataFrame:
    """The table of `Effects`."""
    tallies = torch.stack(list(changed.values()), 1)
    totals, counts = tallies.sum(0).unbind(2)
    level, change = totals / counts, estimate_changes(intact[:, None], tallies, supports)
    columns = {
        "score": level[:, 1],
        **dict(zip(("change", "low", "high"), change[..., 1], strict=True)),
        "loss": level[:, 0],
        **dict(zip(("loss_change", "loss_low", "loss_high"), change[..., 0], strict=True)),
    }
    values = {name: column.numpy() for name, column in columns.items()}
    return pd.DataFrame(values, pd.Index(list(changed)).set_names(list(index)))
