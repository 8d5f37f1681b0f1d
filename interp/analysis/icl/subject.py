"""A model as a learner, so that models and algorithms answer the same questions."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.activations.record import capture
from interp.activations.sites import resolve
from interp.learners import Learner, as_learner
from interp.learners.tensors import Answers, Inputs, Labels, Queries
from interp.nn import HookedModel, Transformer
from interp.nn.attention import Layout
from interp.tasks import Regression, Task
from interp.training import Run
from interp.training.validation import require_finite_weights


def regression_task(task: Task | None) -> Regression:
    if not isinstance(task, Regression):
        raise TypeError(
            "This needs an in-context regression task, such as ip.tasks.LinearRegression(), "
            f"not {task!r}."
        )
    return task


def subject_and_task(subject: Any, task: Task | None) -> tuple[Learner, Regression]:
    """A run or any learner as a `Learner`, and the task to ask it about."""
    if isinstance(subject, HookedModel):
        raise TypeError("The subject is a run or a learner, not a model: use ip.Run(model, task).")
    if isinstance(subject, list | tuple | dict):
        raise TypeError("This takes one subject. ip.icl.side_by_side draws several together.")
    if isinstance(task, Learner):
        raise TypeError(
            "The second argument is a task. Your own learners go in candidates=[...] for compare, "
            "and in baselines=[...] for curves."
        )
    if not isinstance(subject, Run):
        learner, task = as_learner(subject), regression_task(task)
        _require_finite_predictions(learner, task)
        return learner, task
    model, asked = ModelLearner(subject), regression_task(task or subject.task)
    if asked.d != model.task.d:
        raise ValueError(f"The model reads d={model.task.d}, but this task has d={asked.d}.")
    return model, asked


def _require_finite_predictions(learner: Learner, task: Regression) -> None:
    prompts = task.prompts(2)
    predictions = learner.predict(prompts.xs[:, :-1], prompts.ys[:, :-1], prompts.xs[:, -1:])
    if not predictions.isfinite().all():
        raise ValueError(
            f"The subject {learner.name!r} predicts NaN or infinity on the task's own prompts. "
            "Check its weights and its learning rate."
        )


def several(given: Any) -> list[Any]:
    """Learners as a list, whether one was given or many."""
    return list(given) if isinstance(given, Iterable) and not hasattr(given, "fit") else [given]


class ModelLearner(Learner):
    """The model of a regression run behind the `Learner` interface, differentiable in the queries.

    >>> import interp as ip
    >>> prompts = ip.load("regression").task.prompts(4)
    >>> ModelLearner(ip.load("regression"))(prompts.xs, prompts.ys).shape
    torch.Size([4, 11])
    """

    def __init__(self, run: Run) -> None:
        self.model, self.task = run.model, regression_task(run.task)
        require_finite_weights(self.model)

    @property
    def name(self) -> str:
        return "model"

    def _predict(self, xs: Inputs, ys: Labels, queries: Queries) -> Answers:
        return self.read(xs, ys, queries, torch.full(queries.shape[1:2], xs.shape[1]))[..., 0]

    def _prior(self, queries: Queries) -> Answers:
        return self._predict(queries[:, :0], queries[:, :0, 0], queries)

    def _prefixes(self, xs: Inputs, ys: Labels, queries: Inputs) -> Labels:
        return self.read(xs[:, :-1], ys[:, :-1], queries, torch.arange(xs.shape[1]))[..., 0]

    def read(
        self,
        xs: Inputs,
        ys: Labels,
        queries: Queries,
        shown: Int[Tensor, " queries"],
        sites: Sequence[str] = (),
    ) -> Float[Tensor, "batch queries width"]:
        """The output at each query after its first `shown` pairs, or the sites side by side."""
        if xs.shape[2] != self.task.d:
            raise ValueError(f"The model reads d={self.task.d}, but xs has d={xs.shape[2]}.")
        config = self.model.config
        limit = config.n_ctx if config.positions == "learned" else None
        needed = self.task.to_inputs(queries[:1, :1], queries[:1, :1, 0]).shape[1] * xs.shape[1] + 1
        if isinstance(self.model, Transformer) and limit and needed > limit:
            raise ValueError(
                f"{xs.shape[1]} pairs and a query take {needed} positions, but this model has "
                f"learned only {limit}."
            )
        packs = isinstance(self.model, Transformer) and config.causal
        ask = self._packed if packs and self.task.layout == "interleaved" else self._one_by_one
        rows = self.model.rows_at_once(needed + len(shown))
        with torch.set_grad_enabled(torch.is_grad_enabled() and queries.requires_grad):
            parts = zip(xs.split(rows), ys.split(rows), queries.split(rows), strict=True)
            return torch.cat([ask(*part, shown, sites) for part in parts]).to(queries)

    def _packed(
        self, xs: Inputs, ys: Labels, queries: Queries, shown: Tensor, sites: Sequence[str]
    ) -> Tensor:
        """One pass: each query stands where the next x would, and no other token sees it."""
        context = 2 * xs.shape[1]
        positions = torch.cat([torch.arange(context), 2 * shown]).to(self.model.device)
        index = torch.arange(len(positions), device=positions.device)
        visible = (index < positions[:, None]) | (index == index[:, None])
        tokens = torch.cat([self.task.to_inputs(xs, ys), queries], 1)
        layout = Layout(positions[None], visible[None])
        return self._run(tokens, sites, layout=layout)[:, context:]

    def _one_by_one(
        self, xs: Inputs, ys: Labels, queries: Queries, shown: Tensor, sites: Sequence[str]
    ) -> Tensor:
        answers = []
        for query, k in zip(queries.split(1, 1), shown.tolist(), strict=True):
            labels = torch.cat([ys[:, :k], ys.new_zeros(len(ys), 1)], 1)
            tokens = self.task.to_inputs(torch.cat([xs[:, :k], query], 1), labels)
            tokens = tokens[:, :-1] if self.task.layout == "interleaved" else tokens
            answers.append(self._run(tokens, sites)[:, -1])
        # With nothing to attend to, a softmax is undefined; the prediction is then zero.
        blind = (shown == 0)[:, None] & self.model.config.mask_query
        return torch.stack(answers, 1).masked_fill(blind.to(self.model.device), 0)

    def _run(self, tokens: Tensor, sites: Sequence[str], **options: Layout) -> Tensor:
        forward = partial(self.model, tokens, **options)
        if not sites:
            return forward()
        return torch.cat(list(capture(self.model, resolve(self.model, sites), forward).values()), 2)
