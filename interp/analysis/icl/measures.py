"""The similarity measures of the literature. Each gives one number per prompt."""

import copy
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from interp.analysis.icl.subject import ModelLearner
from interp.analysis.icl.trials import Behaviour, Trial, tame
from interp.learners import Learner
from interp.learners.tensors import Answers

PerPrompt = Float[Tensor, " prompt"]
MIN_EXCESS = 0.01  # over a control, in a cosine or an R²: two untrained models can differ by less


def cosine(one: Tensor, other: Tensor) -> Tensor:
    """Along the last axis; zero if either vector is."""
    return torch.nn.functional.cosine_similarity(one, other, dim=-1, eps=1e-30)


@torch.enable_grad()
def _with_gradient(learner: Learner, trial: Trial) -> tuple[Answers, Tensor | None]:
    """The predictions, and their gradient in the queries. A model keeps one pass's graph alone."""
    rows = len(trial.xs)
    if isinstance(learner, ModelLearner):
        if any(parameter.is_inference() for parameter in learner.model.parameters()):
            learner = copy.deepcopy(learner)  # autograd cannot use weights from inference mode
        rows = learner.model.rows_at_once(2 * trial.examples + trial.queries.shape[1])
    answers, gradients = [], []
    for xs, ys, given in zip(*(part.split(rows) for part in trial.parts[:3]), strict=True):
        queries = given.clone().requires_grad_()
        raw = learner.predict(xs, ys, queries)
        answers.append(raw.detach())
        if raw.requires_grad:
            (gradient,) = torch.autograd.grad(raw.sum(), queries, allow_unused=True)
            gradients += [] if gradient is None else [gradient]
    return torch.cat(answers), torch.cat(gradients) if gradients else None


@dataclass(frozen=True)
class Profile:
    """How one learner behaves on ordinary prompts."""

    predictions: Answers
    weights: Float[Tensor, "prompt d"]  # of the linear function that fits the predictions best
    sensitivities: Float[Tensor, "prompt #queries d"]  # the prediction's gradient in the query
    errors: Float[Tensor, "prompt points"]  # after 1, 2, ... examples
    reordering: PerPrompt  # the squared relative change when the examples are shuffled

    @classmethod
    def of(cls, learner: Learner, trial: Trial, resolution: float | None = None) -> "Profile":
        """A learner that passes no gradient has its implied weights as its sensitivity."""
        raw, gradient = _with_gradient(learner, trial)
        seen = Behaviour(tame(raw), tame(raw))
        if resolution is not None:
            seen = Behaviour.of(learner, trial, resolution)
        weights = (trial.pseudo_inverse @ seen.mean[..., None])[..., 0]
        sensitivities = weights[:, None] if gradient is None else tame(gradient)

        xs = torch.cat([trial.xs, trial.queries[:, :1]], 1)
        ys = torch.cat([trial.ys, trial.answers[:, :1]], 1)
        errors = (tame(learner(xs, ys)) - ys)[:, 1:]

        shuffled = Behaviour.of(learner, trial.shuffled(), resolution)
        return cls(seen.mean, weights, sensitivities, errors, seen.gaps(shuffled))

    def against(self, other: "Profile", scale: float) -> dict[str, PerPrompt]:
        """Akyürek's two distances, von Oswald's cosine and Fu's similarity of errors."""
        return {
            "prediction_distance": (self.predictions - other.predictions).square().mean(1) / scale,
            "weight_distance": (self.weights - other.weights).square().mean(1),
            "sensitivity_cosine": cosine(self.sensitivities, other.sensitivities).mean(1),
            "error_similarity": cosine(self.errors, other.errors),
        }
