"""One number per pair that says how far a model's outputs are from corrupt and how near clean."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from interp.analysis.pair_positions import (
    AnswerColumns,
    MetricFunction,
    get_answer_columns,
    select_answer_outputs,
)
from interp.core.seeds import stream
from interp.core.stats import ratio_interval
from interp.tasks import Pairs
from interp.tasks.check import real_valued
from interp.tasks.task import Outputs
from interp.training import Run

LEAST_GAP = 1e-5  # as a share of the metric's size; below it, rounding decides the result


@dataclass(frozen=True, eq=False)
class Contrast:
    """A metric that is linear in the outputs at one position: weights · (outputs - centre)."""

    at: AnswerColumns
    weights: Float[Tensor, "pair d_output"]
    centre: Float[Tensor, "pair d_output"]

    def read(self, there: Float[Tensor, "... pair d_output"]) -> Float[Tensor, "... pair"]:
        """The metric from the outputs at `at` alone."""
        return ((there - self.centre) * self.weights).sum(-1)

    def __call__(self, outputs: Outputs) -> Float[Tensor, " pair"]:
        return self.read(select_answer_outputs(outputs, self.at))


@dataclass(frozen=True, eq=False)
class PairMetric:
    """Call it on the outputs [pair, pos, d_output] of all the pairs, in order, for [pair].

    `clean` and `corrupt` are its values [pair] on the two unpatched runs.
    """

    name: str
    function: MetricFunction
    clean: Float[Tensor, " pair"]
    corrupt: Float[Tensor, " pair"]

    def __call__(self, outputs: Outputs) -> Float[Tensor, " pair"]:
        return _checked(self.function, outputs)

    @property
    def gap(self) -> float:
        """The mean on clean inputs minus the mean on corrupt ones."""
        return float((self.clean - self.corrupt).mean())

    @property
    def caveat(self) -> str:
        """A warning, if the pairs disagree so much that the gap may be chance."""
        _, low, high = ratio_interval(self.clean - self.corrupt).tolist()
        doubt = " The gap between clean and corrupt may be chance, so shares of it mean little."
        return doubt if low <= 0 <= high else ""

    def recovered(self, values: Float[Tensor, "... pair"]) -> Float[Tensor, "..."]:
        """The mean of some values on a scale from corrupt, 0, to clean, 1."""
        return (values - self.corrupt).mean(-1) / self.gap

    def interval(self, values: Float[Tensor, "... pair"]) -> Float[Tensor, "3 ..."]:
        """`recovered`, then the ends of its 95% interval over pairs."""
        gains, gaps = (
            (values - self.corrupt).reshape(-1, len(self.clean)),
            self.clean - self.corrupt,
        )
        found = [ratio_interval(some.T, gaps[:, None]) for some in gains.split(1024)]
        return torch.cat(found, 1).reshape(3, *values.shape[:-1])


@torch.no_grad()
def pair_metric(
    run: Run,
    pairs: Pairs,
    metric: MetricFunction | None = None,
    *,
    outputs: tuple[Outputs, Outputs] | None = None,
) -> PairMetric:
    """The metric for some pairs, after checking that it tells clean from corrupt.

    By default it is the answer's logit minus the counterfactual's, at `pairs.at`. For real
    outputs it is the same log-likelihood ratio under unit Gaussian noise: half the squared error
    to the counterfactual minus half that to the answer. Where the pairs have no answers, the
    model's own clean and corrupt predictions stand in. Pass the clean and corrupt `outputs` if
    they are at hand.

    >>> import interp as ip
    >>> run = ip.load("regression")
    >>> pair_metric(run, run.task.pairs("moment")).gap > 0
    True
    """
    require_pairs(pairs)
    if metric is not None and not callable(metric):
        raise TypeError(f"metric must be a function of the outputs, not {metric!r}.")
    both = outputs or both_outputs(run, pairs)
    if metric is None:
        columns = get_answer_columns(run.model, pairs)
        answer_outputs = [select_answer_outputs(side, columns) for side in both]
        name, metric = _default(run, pairs, columns, *answer_outputs)
        size = (metric.weights * answer_outputs[0]).abs().sum(1).mean()
        clean, corrupt = map(metric, both)
    else:
        name = getattr(metric, "__name__", type(metric).__name__).replace("<lambda>", "metric")
        metric = _placed(metric, both[0])
        clean, corrupt = (_checked(metric, each.clone()) for each in both)
        _require_padding_ignored(run, pairs, metric, both[0])
        size = clean.abs().mean()
    found = PairMetric(name, metric, clean, corrupt)
    if not (clean - corrupt).isfinite().all():
        raise ValueError(f"The {name} is NaN or infinite on the clean or the corrupt inputs.")
    if abs(found.gap) <= LEAST_GAP * max(float(size), 0.1):
        raise ValueError(
            f"There is almost no gap between clean and corrupt: the {name} is {clean.mean():.6g} "
            f"and {corrupt.mean():.6g}. Use pairs that the model tells apart, or another metric."
        )
    return found


def both_outputs(run: Run, pairs: Pairs) -> tuple[Outputs, Outputs]:
    """The clean and the corrupt outputs, on the model's device."""
    device = run.model.device
    return run.outputs(pairs.clean.to(device)), run.outputs(pairs.corrupt.to(device))


def require_pairs(pairs: Pairs) -> None:
    """Refuse anything but `Pairs`, with the ways to make them."""
    if not isinstance(pairs, Pairs):
        raise TypeError(
            "pairs must come from task.pairs(variable) or ip.Pairs(clean, corrupt), "
            f"not be a {type(pairs).__name__}."
        )


def _require_padding_ignored(
    run: Run, pairs: Pairs, metric: MetricFunction, outputs: Outputs
) -> None:
    """Raise `ValueError` if changing the outputs under the padding changes the metric."""
    is_padding = ~run.model.infer_attention_mask(pairs.clean).to(outputs.device)
    if not is_padding.any():
        return
    noise = torch.randn(outputs.shape, generator=stream(0, "padding")).to(outputs)
    original = _checked(metric, outputs.clone())
    perturbed = _checked(metric, torch.where(is_padding[..., None], noise, outputs))
    for index in (~perturbed.isclose(original, equal_nan=True)).nonzero()[:1, 0].tolist():
        raise ValueError(
            f"metric reads the outputs under the padding of pair {index}. Index each pair at its "
            "own last token, put the padding on the left, or use the default metric."
        )


def _placed(metric: MetricFunction, outputs: Outputs) -> MetricFunction:
    """A metric that holds CPU tensors, such as `pairs.answers`, gets its outputs on the CPU."""
    if not outputs.is_cpu:
        try:
            metric(outputs.clone())
        except (RuntimeError, TypeError):  # any other fault shows again there
            return lambda outputs: metric(outputs.cpu())
    return metric


def _checked(metric: MetricFunction, outputs: Outputs) -> Float[Tensor, " pair"]:
    values = metric(outputs)
    if not isinstance(values, Tensor) or values.shape != outputs.shape[:1]:
        given = list(values.shape) if isinstance(values, Tensor) else f"a {type(values).__name__}"
        raise ValueError(
            f"The metric must return a tensor with one number per sequence, [{len(outputs)}], "
            f"not {given}."
        )
    return values.to(outputs, copy=True)  # a view would keep all the outputs alive


def _default(
    run: Run,
    pairs: Pairs,
    at: AnswerColumns,
    clean: Float[Tensor, "pair d_output"],
    corrupt: Float[Tensor, "pair d_output"],
) -> tuple[str, Contrast]:
    width = clean.shape[1]
    if pairs.answers is None or pairs.counterfactuals is None:
        real, whose = real_valued(run.task), " of its own predictions"
        one, other = (clean, corrupt) if real else (clean.softmax(1), corrupt.softmax(1))
    else:
        real, whose = pairs.answers.is_floating_point(), ""
        answers = torch.stack([pairs.answers, pairs.counterfactuals])
        if real and width != 1:
            raise ValueError(f"Real answers need one output, not {width}. Give ids, or a metric.")
        if not real and not 0 <= answers.min() <= answers.max() < width:
            raise ValueError(f"Answers and counterfactuals must be output ids, 0 to {width - 1}.")
        one, other = (answers[..., None] if real else F.one_hot(answers.long(), width)).to(clean)
    if real:
        return f"error difference{whose}", Contrast(at, one - other, (one + other) / 2)
    return f"logit difference{whose}", Contrast(at, one - other, torch.zeros_like(one))
