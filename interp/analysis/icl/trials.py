"""The prompts on which a subject and the candidates are compared, and the distance between them."""

import functools
import math
from dataclasses import dataclass, replace

import torch
from jaxtyping import Float
from torch import Tensor

from interp.core.seeds import stream
from interp.learners import Learner
from interp.learners.checks import check_pairs
from interp.learners.tensors import Answers, Inputs, Labels, Queries
from interp.tasks import Regression

SHIFTED = {
    "ill-conditioned": "ill_conditioned",
    "inputs x0.5": "scale-x=0.5",
    "labels x2": "scale-y=2",
}
MAX_ANSWERS = 64  # that are averaged for a noisy subject
ROUNDING_PERTURBATION = 2.0**-21  # relative: four units in the last place of float32
TAIL_PROMPTS = 8
TAIL_FACTORS = (1.1, 1.7)  # the range of their largest eigenvalues, over the largest one sampled
TAIL_WEIGHT = 0.03  # of each, relative to a sampled prompt
HUGE = 1e15  # stands in for a prediction that overflowed


@dataclass(frozen=True)
class Trial:
    """Prompts of one kind, each with several queries."""

    xs: Inputs
    ys: Labels
    queries: Queries
    answers: Answers

    @classmethod
    def draw(
        cls,
        task: Regression,
        n: int,
        examples: int,
        seed: int,
        purpose: str,
        shift: str | None = None,
    ) -> "Trial":
        queries = max(8, 2 * task.d)  # enough to recover a weight vector from the predictions
        own = int(torch.randint(2**62, (), generator=stream(seed, purpose, examples, shift or "")))
        prompts = task.replace(points=examples + queries).prompts(n, own, shift)
        xs, ys = prompts.xs, prompts.ys
        check_pairs(xs, ys)
        parts = xs[:, :examples], ys[:, :examples], xs[:, examples:], ys[:, examples:]
        return cls(*(part.contiguous() for part in parts))

    @classmethod
    def joined(cls, trials: list["Trial"]) -> "Trial":
        return cls(*map(torch.cat, zip(*(trial.parts for trial in trials), strict=True)))

    @property
    def examples(self) -> int:
        return self.xs.shape[1]

    @functools.cached_property
    def pseudo_inverse(self) -> Float[Tensor, "prompt d queries"]:
        """Maps predictions at the queries to the weights that fit them best."""
        return torch.linalg.pinv(self.queries.double())

    @property
    def parts(self) -> tuple[Tensor, ...]:
        return self.xs, self.ys, self.queries, self.answers

    def shuffled(self) -> "Trial":
        """The same examples in another order."""
        order = torch.randperm(self.examples, generator=stream(0, "order"))
        order = order.roll(1) if (order.diff() > 0).all() else order
        return Trial(self.xs[:, order], self.ys[:, order], self.queries, self.answers)

    def ask(self, learner: Learner) -> Answers:
        return tame(learner.predict(self.xs, self.ys, self.queries))

    def extrapolate_tail(self) -> "Trial":
        """The prompts with the largest eigenvalues of XᵀX, with inputs scaled up beyond them all.

        A schedule fitted without them can diverge just outside the eigenvalues that it has seen.
        """
        norms = torch.linalg.eigvalsh(self.xs.mT @ self.xs)[:, -1].clamp(min=1e-30)
        norms, indices = norms.topk(min(TAIL_PROMPTS, len(norms)))
        factors = torch.linspace(*TAIL_FACTORS, len(norms)) * norms[0] / norms
        xs, ys, queries, answers = (part[indices] for part in self.parts)
        scales = factors.sqrt()[:, None, None]
        return Trial(xs * scales, ys, queries * scales, answers)

    def perturb_inputs(self, index: int) -> "Trial":
        """Perturbation number `index` of `xs`, small enough to change only the rounding errors."""
        noise = torch.randn(self.xs.shape, generator=stream(index, "rounding"))
        return replace(self, xs=self.xs * (1 + ROUNDING_PERTURBATION * noise))


def tame(predictions: Tensor) -> Tensor:
    """In float64, with overflow replaced by a huge number, so that divergence counts as error."""
    return predictions.detach().double().nan_to_num(HUGE).clamp(-HUGE, HUGE)


def battery(task: Regression, n: int, seed: int, purpose: str) -> dict[str, Trial]:
    """Ordinary prompts, and those on which regression algorithms part ways."""
    full = task.points - 1
    trials = {"standard": Trial.draw(task, n, full, seed, purpose)}
    if (few := min(task.d, full) // 2) >= 1:
        trials["underdetermined"] = Trial.draw(task, n, few, seed, purpose)
    return trials | {
        name: Trial.draw(task, n, full, seed, purpose, s) for name, s in SHIFTED.items()
    }


@dataclass(frozen=True)
class Behaviour:
    """Two independent estimates of a subject's predictions, equal unless they are noisy.

    Noise is random output, or rounding error that an unstable algorithm amplifies.
    """

    first: Answers
    second: Answers
    weight: float = 1.0  # of each of these prompts in a fit

    @classmethod
    def of(cls, learner: Learner, trial: Trial, resolution: float | None = None) -> "Behaviour":
        """With a `resolution`, average repeated answers until noise blurs no distance that big."""
        first = trial.ask(learner)
        if resolution is None:
            return cls(first, first)
        seen = cls(first, trial.perturb_inputs(0).ask(learner))
        noise_variances = (first - seen.second).square().mean(1) / 2
        noise = float((noise_variances / sizes(first, seen.second, seen.typical)).mean())
        # A squared distance then has a standard error of noise / (repeats * √answers).
        repeats = min(math.ceil(16 * noise / resolution**2 / first.numel() ** 0.5), MAX_ANSWERS)
        totals = [seen.first, seen.second]
        for index in range(2, 2 * repeats):
            totals[index % 2] = totals[index % 2] + trial.perturb_inputs(index).ask(learner)
        return cls(totals[0] / max(repeats, 1), totals[1] / max(repeats, 1))

    @property
    def mean(self) -> Answers:
        return (self.first + self.second) / 2

    @property
    def typical(self) -> Float[Tensor, ""]:
        """The median prompt's mean squared prediction."""
        return self.mean.square().mean(1).median().clamp(min=1e-30)

    def gaps(self, other: "Answers | Behaviour") -> Float[Tensor, " prompt"]:
        """Each prompt's squared relative gap; the distance is the root of their capped mean.

        Output noise cancels in the product of the two differences.
        """
        other = other if isinstance(other, Behaviour) else Behaviour(other, other)
        product = ((self.first - other.first) * (self.second - other.second)).mean(1)
        return product / sizes(self.mean, other.mean, self.typical)


def sizes(one: Answers, other: Answers, typical: Tensor) -> Float[Tensor, " prompt"]:
    """What a prompt's squared gap is divided by: the size of the predictions, at least typical.

    So no prompt weighs much, whether its predictions explode or happen to be tiny.
    """
    return ((one.square() + other.square()).mean(1) / 2).maximum(typical)
