"""Fitting affine read-outs, in passes over the examples. Tensors in, a frozen object out."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor

from interp.analysis.probes.examples import Examples, Features, Targets
from interp.analysis.probes.minimise import Vector, lbfgs
from interp.core.limits import require_memory

# Penalties on the squared weights, times the mean variance of the features.
PENALTIES = 10.0 ** torch.arange(-9, 3.5, 0.5, dtype=torch.float64)  # against the mean error
LOGISTIC_PENALTIES = (100.0, 3.0, 0.1, 0.003, 0.0)  # against the summed cross-entropy
LEAST_PENALTY = 0.01  # on whitened features; it keeps the weights finite when classes separate
SEARCH_ROWS = 4096  # the penalty is chosen on this many rows, or on a sixteenth if that is more
BLOCK = 2048  # rows that are widened to float64 at once
HESSIAN_ROWS, DAMPING = 1024, 0.2
SEARCH_ITERATIONS, ITERATIONS, STREAMED_ITERATIONS = 5, 100, 6


@dataclass(frozen=True)
class Readout:
    """x ↦ x @ weight + bias: real values, or logits."""

    weight: Float[Tensor, "width target"]
    bias: Float[Tensor, " target"]

    def __call__(self, features: Float[Tensor, "... width"]) -> Float[Tensor, "... target"]:
        return features.to(self.weight) @ self.weight + self.bias


@dataclass(frozen=True)
class Moments:
    """The means and covariances of some examples, in float64."""

    centre: Float[Tensor, " width"]
    level: Float[Tensor, " target"]
    xx: Float[Tensor, "width width"]
    xy: Float[Tensor, "width target"]

    @classmethod
    def of(cls, examples: Examples) -> "Moments":
        way_out = "Narrow the site to a head or a subspace."
        require_memory(40 * examples.width**2, examples.device, "A fit this wide", way_out)
        sums: list[Tensor] = []
        blocks = (zip(x.split(BLOCK), y.split(BLOCK), strict=True) for x, y in examples)
        for features, targets in itertools.chain.from_iterable(blocks):
            if not sums:  # sums about a point near the mean lose no precision
                x0, y0 = features.double().mean(0), targets.double().mean(0)
            x, y = features - x0, targets - y0
            found = [x.sum(0), y.sum(0), x.T @ x, (y.T @ x).T]
            sums = [a + b for a, b in zip(sums, found, strict=True)] if sums else found
        x, y, xx, xy = (total / len(examples) for total in sums)
        return cls(x0 + x, y0 + y, xx - x.outer(x), xy - x.outer(y))

    def axes(self) -> tuple[Float[Tensor, " rank"], Float[Tensor, "width rank"]]:
        """The principal variances, smallest first, and their axes, without rounding error."""
        variances, axes = torch.linalg.eigh(self.xx)
        noise = 1e-11 * variances[-1] + 1e-14 * self.centre.square().max()
        keep = variances > noise.clamp(min=1e-30)
        return variances[keep], axes[:, keep]

    def whitening(self, floor: float) -> tuple[Float[Tensor, " rank"], Float[Tensor, "width rank"]]:
        """Relative variances, and the map that makes them 1. Those under `floor` stay smaller."""
        variances, axes = self.axes()
        variances = variances + floor * variances.mean()
        return variances / variances.mean(), axes / variances.sqrt()

    def readout(self, weight: Float[Tensor, "width target"], level: Tensor) -> Readout:
        """The read-out with this weight that gives `level` at the centre."""
        return Readout(weight.float(), (level - self.centre @ weight).float())


def ridge(train: Examples, held: Examples) -> Readout:
    """Ridge regression, with the penalty that is best on `held`.

    One pass over each set and one eigendecomposition serve every penalty and target.
    """
    fitted, spare = Moments.of(train), Moments.of(held)
    variances, axes = fitted.axes()
    penalties = PENALTIES.to(axes.device)[:, None] * variances.mean()
    weights = axes @ (axes.T @ fitted.xy / (variances + penalties)[..., None])
    offsets = (spare.centre - fitted.centre) @ weights - (spare.level - fitted.level)
    errors = (weights * (spare.xx @ weights - 2 * spare.xy)).sum((1, 2)) + offsets.square().sum(1)
    return fitted.readout(weights[errors.argmin()], fitted.level)


def cross_entropy(readout: Readout, examples: Examples) -> tuple[float, Readout]:
    """The summed loss of some logits, and its gradient in their weight and bias."""
    loss, weight, bias = 0.0, torch.zeros_like(readout.weight.T), torch.zeros_like(readout.bias)
    for features, targets in examples:
        logs = torch.addmm(readout.bias[:, None], readout.weight.T, features.T).log_softmax(0)
        loss -= float((logs * targets.T).sum())
        errors = logs.clamp_(min=-40).exp_().sub_(targets.T)  # the clamp avoids slow denormals
        weight, bias = weight + errors @ features, bias + errors.sum(1)
    return loss, Readout(weight.T, bias)


def logistic(train: Examples, held: Examples) -> Readout:
    """Multinomial logistic regression on probabilities, with the penalty that is best on `held`.

    L-BFGS needs few iterations, given a guess at the Hessian. It follows the penalties down
    on a sample of the rows, and finishes the best one on them all.
    """
    moments = Moments.of(train)
    variances, whiten = moments.whitening(1e-7)
    classes = train.outputs

    def readout(point: Vector) -> Readout:
        weights = point.view(-1, classes)
        return moments.readout(whiten @ weights[:-1], weights[-1])

    def objective(examples: Examples, shrink: Vector, point: Vector) -> tuple[float, Vector]:
        loss, raw = cross_entropy(readout(point), examples)
        level = raw.bias.double()
        gradient = torch.cat([whiten.T @ (raw.weight - moments.centre.outer(level)), level[None]])
        pull, count = shrink * point, len(examples)
        return (loss + float(pull @ point) / 2) / count, (gradient.flatten() + pull) / count

    def solve(examples: Examples, penalty: float, point: Vector, iterations: int) -> Vector:
        shrink = torch.cat([penalty / variances, variances.new_zeros(1)]) + LEAST_PENALTY
        inverse = _inverse_hessian(inputs, point.view(-1, classes), shrink / len(examples))
        loss = partial(objective, examples, shrink.repeat_interleave(classes))
        return lbfgs(loss, point, inverse, iterations)

    most = max(SEARCH_ROWS, len(train) // 16, 32 * train.width, 128 * classes)
    sample, check, tried = train.thinned(most), held.thinned(most), []
    few = sample.thinned(max(HESSIAN_ROWS, 16 * train.width)).whole()[0]
    inputs = F.pad(((few - moments.centre) @ whiten).float(), (0, 1), value=1)
    prior = (moments.level + 0.5 / len(train)).log()
    point = torch.cat([prior.new_zeros(len(variances) * classes), prior - prior.mean()])
    for penalty in LOGISTIC_PENALTIES:
        point = solve(sample, penalty, point, SEARCH_ITERATIONS)
        tried.append((cross_entropy(readout(point), check)[0], penalty, point))
    _, penalty, point = min(tried, key=lambda entry: entry[0])
    if len(train) > train.room:  # passes are dear, so do what the sample can first
        point = solve(sample, penalty, point, ITERATIONS)
        return readout(solve(train, penalty, point, STREAMED_ITERATIONS))
    return readout(solve(train, penalty, point, ITERATIONS))


def _inverse_hessian(
    inputs: Features, weights: Float[Tensor, "width target"], shrink: Float[Tensor, " width"]
) -> Callable[[Vector], Vector]:
    """Take the Hessian as a factor for classes times one for features, plus the penalty."""
    chances = (weights.T.float() @ inputs.T).log_softmax(0).clamp_(min=-20).exp_()
    doubt = (1 - chances.square().sum(0)).clamp(min=1e-6)
    spread, classes = torch.linalg.eigh((chances.sum(1).diag() - chances @ chances.T).double())
    spread = spread.clamp(min=0) / doubt.sum() + DAMPING / len(spread)
    gram = (inputs.T * (doubt + DAMPING / 2 * doubt.mean()) @ inputs).double() / len(inputs)
    root = shrink.rsqrt()
    sizes, axes = torch.linalg.eigh(gram * root.outer(root))
    axes, scale = root[:, None] * axes, sizes.clamp(min=0).outer(spread) + 1
    return lambda g: (axes @ (axes.T @ g.view_as(weights) @ classes / scale) @ classes.T).flatten()


def split_examples(
    features: Features, targets: Targets, held: Bool[Tensor, " row"]
) -> list[Examples]:
    x, y = features.__getitem__, targets.to(features).__getitem__
    return [Examples(x, y, side.cpu().nonzero()[:, 0]) for side in (~held, held)]


def fit_ridge(features: Features, targets: Targets, held: Bool[Tensor, " row"]) -> Readout:
    """`ridge` on the rows that are not `held`, with the penalty that is best on those."""
    return ridge(*split_examples(features, targets, held))
