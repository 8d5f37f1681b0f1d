"""Scores of a model on a batch, beside the oracle's."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

import pandas as pd
import torch
from jaxtyping import Int
from torch import Tensor

from interp.core.limits import unknown
from interp.core.numbers import Estimate
from interp.core.result import Result
from interp.core.stats import (
    DIVERGENCE,
    LOG_LOSS,
    NONNEGATIVE,
    PROPORTION,
    UNBOUNDED,
    Support,
    ratio_interval,
)
from interp.core.words import counted
from interp.tasks import Batch, Score, Task
from interp.tasks.task import Outputs
from interp.tasks.unlabelled import (
    get_labelled_mask,
    is_class_variable,
    mask_unlabelled,
    restore_variables,
)

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_GROUPS = 24
POSITIONS_AT_ONCE = 2**20
ROUNDING_ERROR = 1e-4  # how far below zero a float32 KL divergence can be


def scores_of(
    task: Task, predict: Callable[[Batch], Outputs], batch: Batch, *, kl: bool = False
) -> dict[str, Score]:
    """The loss and the task's metrics at every position, and if asked the KL from the oracle."""
    if not len(batch):
        raise ValueError("The batch has no sequences.")
    task.require_own(batch)
    batch = restore_variables(task, mask_unlabelled(task, batch))
    found = []
    for part in batch.split(max(1, POSITIONS_AT_ONCE // batch.mask.shape[1])):
        outputs = predict(part).to(part.inputs.device)
        found.append({"loss": task.loss(outputs, part), **task.metrics(outputs, part)})
        if (is_nan := outputs.isnan().any(2)).any():  # an argmax of NaN would count as a prediction
            found[-1] = {
                name: Score(score.values.float().masked_fill(is_nan, torch.nan), score.where)
                for name, score in found[-1].items()
            }
        if kl and "kl" not in found[-1]:
            found[-1]["kl"] = task.divergence(outputs, part)
    return {
        name: Score(
            *(torch.cat(pieces).cpu() for pieces in zip(*(p[name] for p in found), strict=True))
        )
        for name in found[0]
    }


class Evaluation(Result):
    """`metrics` maps each name to its value; `table` adds 95% intervals and the oracle's values.

    >>> import interp as ip
    >>> run = ip.load("dyck")
    >>> evaluation = run.evaluate(run.task.sample(32))
    >>> evaluation.metrics["close_accuracy"] > 0.99, len(evaluation.by("depth").table)
    (True, 10)
    """

    def __init__(self, task: Task, batch: Batch, scores: dict[str, Score]) -> None:
        self.task, self.batch, self.scores = task, batch.mark_padding(task.pad_id), scores
        self.main = [*scores][min(1, len(scores) - 1)]
        self.metrics = {name: _pooled(score) for name, score in scores.items()}
        self.settings = {"task": task, "sequences": len(batch)}  # type: ignore[misc]

    @classmethod
    def of(
        cls, task: Task, predict: Callable[[Batch], Outputs], batch: Batch, *, kl: bool = False
    ) -> Self:
        """The scores of anything that maps a batch to outputs [batch, pos, d_output]."""
        return cls(task, batch, scores_of(task, predict, batch, kl=kl))

    @functools.cached_property
    def oracle_scores(self) -> dict[str, Score]:
        """The oracle's scores on the same batch. Empty if the task has no oracle."""
        if not self.task.defines("oracle"):
            return {}
        return scores_of(self.task, self.task.oracle, self.batch)

    def infer_support(self, metric: str) -> Support:
        """The support of `metric`, from its name, its dtype and its values at scored positions."""
        values = self.scores[metric].values[self.scores[metric].where]
        has_classes = not self.batch.targets.is_floating_point()
        if values.dtype == torch.bool:
            return PROPORTION
        if (values < -ROUNDING_ERROR).any():
            return UNBOUNDED
        # With deterministic targets the KL divergence is the whole loss, and has its outliers.
        if has_classes and metric == "kl" and self.metrics["kl"] < self.metrics["loss"] / 2:
            return DIVERGENCE
        if has_classes and (metric == "kl" or metric.endswith("loss")):
            return LOG_LOSS
        if has_classes and ((values == 0) | (values == 1)).all():
            return PROPORTION
        return NONNEGATIVE if (values >= 0).all() else UNBOUNDED

    def estimate_metric(self, metric: str) -> Estimate:
        """The value of `metric` with its 95% interval over sequences.

        If sequences share examples, the interval also contains the one over examples.
        """
        score, support = self.scores[metric], self.infer_support(metric)
        value, low, high = ratio_interval(*score.per_sequence(), support=support).tolist()
        if (example_ids := self.task.get_example_ids(self.batch)) is not None and score.where.any():
            ids = example_ids[score.where].unique(return_inverse=True)[1]
            totals = ids.bincount(score.values[score.where].double())
            bounds = ratio_interval(totals, ids.bincount(), support=support).tolist()
            low, high = min(low, bounds[1]), max(high, bounds[2])
        return Estimate(value, low, high)

    @functools.cached_property
    def table(self) -> pd.DataFrame:
        rows = {}
        for name, score in self.scores.items():
            rows[name] = self.estimate_metric(name)._asdict()
            if self.oracle_scores:
                rows[name]["oracle"] = _pooled(self.oracle_scores[name])
            rows[name]["positions"] = int(score.where.sum())
        return pd.DataFrame.from_dict(rows, orient="index").rename_axis("metric")

    @property
    def summary(self) -> str:
        values = ", ".join(f"{name} {value:.4g}" for name, value in self.metrics.items())
        return f"On {counted(len(self.batch), 'sequence')}: {values}."

    def by(self, what: str = "position", metric: str | None = None) -> "Breakdown":
        """A metric, by default the main one, by "position", "length" or a hidden variable."""
        return self.breakdown(what, metric or self.main, oracle=True)

    def breakdown(self, what: str, metric: str, *, oracle: bool) -> "Breakdown":
        """`by`, with or without the oracle's column."""
        batch = self.batch
        if metric not in self.scores:
            raise unknown("metric", metric, self.scores)
        keys = {
            "position": torch.arange(batch.real.shape[1]),
            "length": batch.real.sum(1, keepdim=True),
            **{name: value for name, value in batch.latents.items() if value.ndim == 2},
        }
        if what not in keys:
            raise unknown("one-number variable", what, keys)
        score = self.scores[metric]
        if not score.where.any():
            raise ValueError(f"No position of this batch counts towards {metric}.")
        if keys[what] is batch.latents.get(what):
            is_class = is_class_variable(self.task, batch, what)
            score = score._replace(where=get_labelled_mask(keys[what], score.where, what, is_class))
            if not score.where.any():
                raise ValueError(f"{what} is unlabelled wherever {metric} is scored.")
        variable = self.task.variables.get(what)
        return Breakdown(
            what,
            metric,
            keys[what].cpu().expand(batch.real.shape),
            score,
            self.oracle_scores.get(metric) if oracle else None,
            variable.classes if variable else None,
            self.infer_support(metric),
        )

    def plot(self, ax: Any = None) -> "Figure":
        spread = self.scores[self.main].where.any(0).sum() > 1
        if not spread and len(self.batch.real.sum(1).unique()) > 1:  # one answer for each string
            return self.by("length").plot(ax)
        return self.by("position", self.main if spread else "loss").plot(ax)


class Breakdown(Result):
    """A metric in groups of positions. Many values are put in bins, each named by its mean."""

    def __init__(
        self,
        what: str,
        metric: str,
        keys: Int[Tensor, "batch pos"],
        score: Score,
        oracle: Score | None,
        names: Any,
        support: Support,
    ) -> None:
        self.settings = {"by": what, "metric": metric}  # type: ignore[misc]
        keys, rows = keys[score.where].double(), score.where.nonzero()[:, 0]
        labels, groups = keys.unique(return_inverse=True)
        if len(labels) > MAX_GROUPS and not names:
            edges = torch.linspace(labels[0], labels[-1], MAX_GROUPS + 1, dtype=keys.dtype)
            groups = torch.bucketize(keys, edges[1:-1]).unique(return_inverse=True)[1]
            labels = groups.bincount(keys) / groups.bincount()

        def sums(values: Tensor) -> Tensor:
            empty = torch.zeros(len(score.where), len(labels), dtype=torch.float64)
            return empty.index_put_((rows, groups), values[score.where].double(), accumulate=True)

        counts = sums(score.where)
        value, low, high = ratio_interval(sums(score.values), counts, support=support).numpy()
        columns = {metric: value, "low": low, "high": high}
        if oracle is not None:
            columns["oracle"] = (sums(oracle.values).sum(0) / counts.sum(0)).numpy()
        labels = labels if labels.frac().any() or labels.abs().max() > 2**53 else labels.long()
        index = [names[int(label)] for label in labels] if names else labels.numpy().round(2)
        self.table = pd.DataFrame(  # type: ignore[misc]
            {**columns, "positions": counts.sum(0).long().numpy()}, pd.Index(index, name=what)
        )

    def plot(self, ax: Any = None) -> "Figure":
        from interp.views.training import breakdown

        return breakdown(self.table, ax)


def _pooled(score: Score) -> float:
    return score.values[score.where].double().mean().item()
