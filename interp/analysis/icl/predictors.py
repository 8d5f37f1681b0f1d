"""Runs, learners, n-grams and oracles as functions from a batch to outputs."""

import functools
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from interp.core.seeds import stream
from interp.learners import FittedNGram, NGram, as_learner
from interp.learners.ngram import InContextNGram
from interp.tasks import Batch, Regression, Task
from interp.tasks.check import output_width, real_valued
from interp.tasks.renumbered import name_of
from interp.tasks.task import Outputs
from interp.training import Run
from interp.training.validation import require_finite_weights

ORACLE = "oracle"
FITTING_TOKENS = 2**18  # what an n-gram is fitted to

Predictors = Iterable[Any] | Mapping[str, Any]
Predict = Callable[[Batch], Outputs]


def named(predictors: Predictors) -> dict[str, Any]:
    """The predictors under different names. A run goes by its folder, or by its architecture."""
    if isinstance(predictors, Task | str) or not isinstance(predictors, Iterable):
        predictors = [predictors]
    if isinstance(predictors, Mapping):
        found = {str(name): each for name, each in predictors.items()}
    else:
        found, uses = {}, Counter[str]()
        for each in predictors:
            uses[name := _name(each)] += 1
            found[name if uses[name] == 1 else f"{name} ({uses[name]})"] = each
    if not found:
        raise ValueError("There are no predictors to score.")
    return found


def _name(predictor: Any) -> str:
    if isinstance(predictor, Run):
        return predictor.folder.name if predictor.folder else predictor.model.config.outline
    if isinstance(predictor, Task):
        return f"oracle of {name_of(predictor)}"
    own = getattr(predictor, "name", None) or getattr(predictor, "__name__", None)
    return str(own or type(predictor).__name__)


def task_of(predictors: Mapping[str, Any], task: Task | None) -> Task:
    """The given task, or else the first run's."""
    if task is None:
        task = next((each.task for each in predictors.values() if isinstance(each, Run)), None)
    if not isinstance(task, Task):
        raise TypeError(f"Give a run among the predictors, or a task as task=, not {task!r}.")
    return task


def predictors_of(predictors: Mapping[str, Any], task: Task, seed: int) -> dict[str, Predict]:
    """Each predictor as a function of the task's batches. N-grams are fitted to one sample."""

    @functools.cache
    def sample() -> Batch:
        n = max(16, FITTING_TOKENS // task.sample(16).mask.shape[1])
        return task.draw(n, stream(seed, "n-gram"))

    return {name: _predictor(name, each, task, sample) for name, each in predictors.items()}


def _predictor(name: str, given: Any, task: Task, sample: Callable[[], Batch]) -> Predict:
    if isinstance(given, Run):
        require_finite_weights(given.model)
    if isinstance(given, Run | Task):
        return functools.partial(_of_its_own_task, given)
    if isinstance(given, NGram | FittedNGram | InContextNGram):
        return _checked(name, _ngram(given, task, sample), task)
    if isinstance(task, Regression):
        return functools.partial(task.outputs_of, as_learner(given))
    if not callable(given) or isinstance(given, type | torch.nn.Module):
        raise TypeError(
            f"A predictor for {name_of(task)} is a run, an n-gram, a task or a function of a "
            f"batch, not {given!r:.60}. ip.load opens a run, and ip.Run(model, task) makes one."
        )
    return _checked(name, given, task)


def _of_its_own_task(source: Run | Task, batch: Batch) -> Outputs:
    if isinstance(source, Run):
        source.task.require_own(batch)
        return source.outputs(batch)
    source.require_own(batch)
    return source.oracle(batch)


def _ngram(
    given: NGram | FittedNGram | InContextNGram, task: Task, sample: Callable[[], Batch]
) -> Predict:
    if task.vocabulary is None or real_valued(task):
        raise TypeError(f"An n-gram needs tokens and classes, which {name_of(task)} lacks.")
    width = len(task.classes or task.vocabulary)
    if isinstance(given, InContextNGram):
        if task.classes is not None:
            raise TypeError(
                f"An in-context n-gram predicts the next token, and {name_of(task)} does not."
            )
        return lambda batch: given(batch.inputs.where(batch.real, 0), width)
    if isinstance(given, FittedNGram):
        return lambda batch: given(batch.inputs)
    fitted = given.fit(sample().inputs, sample().targets, sample().mask, width)
    return lambda batch: fitted(batch.inputs)


def _checked(name: str, predict: Predict, task: Task) -> Predict:
    def checked(batch: Batch) -> Outputs:
        outputs, shape = predict(batch), [*batch.mask.shape, output_width(task, batch)]
        got = list(outputs.shape) if isinstance(outputs, Tensor) else f"a {type(outputs).__name__}"
        if got != shape:
            raise ValueError(f"{name} must return [batch, pos, outputs] = {shape}, not {got}.")
        return outputs

    return checked
