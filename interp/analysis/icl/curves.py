"""Scores against the number of examples or any variable."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Protocol, Self, runtime_checkable

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from interp.analysis.entry import validate_arguments
from interp.analysis.icl.predictors import ORACLE, Predictors, named, predictors_of, task_of
from interp.analysis.icl.subject import ModelLearner, several, subject_and_task
from interp.analysis.icl.trials import tame
from interp.core.limits import unknown
from interp.core.numbers import wide
from interp.core.result import Result
from interp.core.stats import ratio_interval
from interp.core.words import counted
from interp.learners import Learner, LinearLearner, NGram, as_learner
from interp.tasks import Batch, Prompts, Task
from interp.tasks.check import output_width
from interp.tasks.renumbered import Renumbered, plain
from interp.training import Run
from interp.training.evaluation import Evaluation

if TYPE_CHECKING:
    from matplotlib.figure import Figure

BAND = 0.9  # from 5% to 95%, as in Garg et al.
MOST_SIZES = 13
MOST_COLUMNS = 8  # of a displayed table
SAMPLES = 512


@runtime_checkable
class FewShot(Protocol):
    """A task of tokens with prompts, whose latent "examples" counts the examples shown so far."""

    def prompts(self, n: int, seed: int, shift: str) -> Batch: ...


@dataclass(frozen=True, repr=False)
class Curves(Result):
    """Lines with bands. The `table`'s index is (panel, line, x); its columns are y, low, high."""

    table: pd.DataFrame
    settings: Mapping[str, Any]
    caption: str
    log_x: bool = False
    log_y: bool = False
    every_point: bool = False  # whether the display lists more than the end of each line
    shared: bool = False  # whether the panels have one scale, which fits every line

    @classmethod
    def of(
        cls,
        values: Mapping[tuple[str, str, float], Float[Tensor, " prompt"]],
        names: list[str],
        settings: Mapping[str, Any],
        caption: str,
        **display: bool,
    ) -> Self:
        """From a value per prompt at each point. `names` are those of the panel, line, x and y."""
        intervals = ratio_interval(torch.stack(list(values.values()), 1), level=BAND).T.numpy()
        index = pd.MultiIndex.from_tuples(values, names=names[:3])
        return cls(
            pd.DataFrame(intervals, index, [names[3], "low", "high"]), settings, caption, **display
        )

    @property
    def summary(self) -> str:
        return self.caption

    def _brief(self) -> pd.DataFrame:
        if self.every_point:
            places = self.table.index.unique(2)
            if pd.api.types.is_numeric_dtype(places):
                shown = torch.linspace(0, len(places) - 1, MOST_COLUMNS).round().long().unique()
                places = places.sort_values()[shown.numpy()]
            lines = self.table.droplevel(2).index.unique()
            return self.table.iloc[:, 0].unstack(2).reindex(index=lines, columns=places)
        ends = self.table.groupby(level=[0, 1], sort=False).tail(1)
        return wide(ends.iloc[:, 0], 1)

    def plot(self, ax: Any = None) -> "Figure":
        from interp.views.icl import lines

        return lines(self.table, self.log_x, self.log_y, ax, shared=self.shared)


@validate_arguments()
@torch.no_grad()
def side_by_side(
    predictors: Predictors,
    data: Batch | Mapping[str, Batch] | None = None,
    *,
    by: str = "position",
    metric: str | None = None,
    task: Task | None = None,
    log_y: bool = False,
    seed: int = 0,
) -> Curves:
    """A line for each predictor and for the oracle: a metric against a variable, on the same data.

    `predictors` is a list, or a dict by name, of runs, n-grams, regression learners, tasks (for
    their oracles) and functions from a batch to outputs. An `NGram` is first fitted to samples.
    `data` is a batch, or a dict with one for each panel; by default, fresh samples. `task`, by
    default the first run's, does the scoring. `by` and `metric` are as in `Evaluation.by`, and
    "kl", the divergence from the oracle, is always on offer. Bands are 95% intervals.

    >>> import interp as ip
    >>> task = ip.tasks.Automaton("parity", length=4)
    >>> found = side_by_side([ip.learners.NGram(4)], task=task).table
    >>> found.loc[("samples", "4-gram", 1), "accuracy"]
    np.float64(1.0)
    """
    given = named(predictors)
    task = task_of(given, task)
    data = task.sample(min(SAMPLES, task.population or SAMPLES), seed) if data is None else data
    panels = data if isinstance(data, Mapping) else {"samples": data}
    if not panels or not all(isinstance(batch, Batch) for batch in panels.values()):
        raise TypeError("data is a Batch, such as task.sample(n), or a dict of them by name.")
    metric = metric or _main_metric(task, next(iter(panels.values())))
    if task.defines("oracle") and metric != "kl":  # its divergence from itself is zero
        given.setdefault(ORACLE, task)
    tables = {}
    for name, predict in predictors_of(given, task, seed).items():
        for title, batch in panels.items():
            found = Evaluation.of(task, predict, batch, kl=metric == "kl")
            tables[str(title), name] = found.breakdown(by, metric, oracle=False).table
    order = sorted(tables, key=lambda key: [*map(str, panels)].index(key[0]))
    table = pd.concat({key: tables[key] for key in order}, names=["data", "predictor"])
    sizes = " and ".join(dict.fromkeys(f"{len(batch):,}" for batch in panels.values()))
    noun = "sequence" if sizes == "1" else "sequences"
    what = "KL divergence from the oracle in nats" if metric == "kl" else metric
    caption = f"The {what}, by {by}, on {sizes} {noun}, with 95% intervals."
    settings = {"task": task, "by": by, "metric": metric, "seed": seed}
    return Curves(table, settings, caption, log_y=log_y, every_point=True, shared=True)


def _main_metric(task: Task, batch: Batch) -> str:
    def blank(part: Batch) -> Tensor:
        return torch.zeros(*part.mask.shape, output_width(task, part))

    return Evaluation.of(task, blank, batch[:1]).main


@validate_arguments()
@torch.no_grad()
def curves(
    subject: Any,
    task: Task | None = None,
    *,
    shifts: str | Sequence[str] = "standard",
    baselines: Iterable[Any] | None = None,
    examples: Sequence[int] | None = None,
    metric: str | None = None,
    n: int = 1280,
    seed: int = 0,
) -> Curves:
    """The error of a run or a learner after each number of `examples`, beside the task's baselines.

    `shifts` names one or more kinds of prompt from `ip.tasks.SHIFTS`. Errors are divided by the
    task's `error_scale`; bands run from 5% to 95%.

    A task of tokens needs `prompts(n, seed, shift)`, and names its own shifts. This is then
    `side_by_side` on those prompts, with n-grams as baselines and accuracy as the `metric`.

    >>> import interp as ip
    >>> curves(ip.load("regression"), n=64).table.loc[("standard", "model", 10), "error"] < 0.1
    np.True_
    """
    shifts = [shifts] if isinstance(shifts, str) else shifts
    baselines = None if baselines is None else several(baselines)
    asked = subject.task if task is None and isinstance(subject, Run) else task
    if isinstance(asked, Task) and asked.vocabulary is not None:
        data = {shift: _few_shot(asked, n, seed, shift, examples) for shift in shifts}
        others = [NGram(4), NGram(3).in_context()] if baselines is None else baselines
        metric = metric or "accuracy"
        return side_by_side(
            [subject, *others], data, by="examples", metric=metric, task=asked, seed=seed
        )
    if metric not in (None, "error"):
        raise unknown("regression metric", metric, ["error"])
    learner, task = subject_and_task(subject, task)
    learners: dict[str, Learner] = {}
    for each in [learner, *map(as_learner, task.baselines() if baselines is None else baselines)]:
        learners[each.name if each.name not in learners else f"{each.name} {len(learners)}"] = each
    if examples is None:
        examples = range(task.points)
        if task.points > 2 * MOST_SIZES:
            examples = torch.linspace(0, task.points - 1, MOST_SIZES).round().long().tolist()
    if not examples or not all(0 <= k < task.points for k in examples):
        raise ValueError(f"examples must be counts from 0 to {task.points - 1}, not {examples}.")
    errors = {}
    for shift in shifts:
        prompts = task.prompts(n, seed, shift)
        sizes = [k for k in examples if k < prompts.xs.shape[1]]
        for name, each in learners.items():
            for k, guess in zip(sizes, _predict(each, prompts, sizes), strict=True):
                errors[shift, name, k] = (guess - prompts.answers[:, k]).square() / task.error_scale
    caption = f"Squared error over {counted(n, 'prompt')}, divided by {task.error_scale:g}."
    settings = {"task": task, "prompts": n, "seed": seed}
    return Curves.of(errors, ["prompts", "learner", "examples", "error"], settings, caption)


def _few_shot(task: Task, n: int, seed: int, shift: str, examples: Sequence[int] | None) -> Batch:
    """The task's prompts, scored only after these numbers of examples."""
    if not isinstance(own := plain(task), FewShot):
        raise TypeError(
            "This needs an in-context regression task, or one with prompts(n, seed, shift), not "
            f"{task!r}. ip.icl.side_by_side takes any task."
        )
    batch = own.prompts(n, seed, shift)
    if examples is not None:
        shown = batch.latents["examples"]
        if not examples or not set(examples) <= set(shown[batch.mask].tolist()):
            raise ValueError(f"examples must be counts from 0 to {shown.max()}, not {examples}.")
        batch = replace(batch, mask=batch.mask & torch.isin(shown, torch.tensor(examples)))
    return task.renumber(batch) if isinstance(task, Renumbered) else batch


def _predict(learner: Learner, prompts: Prompts, sizes: list[int]) -> list[Tensor]:
    """Learners that refit from scratch are asked only at the sizes wanted."""
    xs, ys = prompts.xs, prompts.ys
    if isinstance(learner, LinearLearner | ModelLearner):
        return list(tame(learner(xs, ys, prompts.queries))[:, sizes].T)
    queries = xs if prompts.queries is None else prompts.queries
    return [tame(learner.predict(xs[:, :k], ys[:, :k], queries[:, k, None]))[:, 0] for k in sizes]
