"""The two optimisers that probes use."""

import math
from collections import deque
from collections.abc import Callable, Iterator

import torch
from jaxtyping import Float
from torch import Tensor

Vector = Float[Tensor, " parameter"]
TOLERANCE, FLOOR = 4e-4, 0.1  # L-BFGS stops at a step that promises this share of value + FLOOR
CHECKS = 10  # how often Adam looks at the validation data


def lbfgs(
    objective: Callable[[Vector], tuple[float, Vector]],
    point: Vector,
    precondition: Callable[[Vector], Vector],
    iterations: int,
) -> Vector:
    """Minimise a convex function that returns its value and gradient.

    `precondition` applies a guess at the inverse Hessian, which torch's own L-BFGS cannot use.
    """
    value, gradient = objective(point)
    history: deque[tuple[Vector, Vector, float]] = deque(maxlen=8)
    scale = 1.0
    for _ in range(iterations):
        direction, shares = gradient, []
        for step, change, product in reversed(history):
            shares.append(float(step @ direction) / product)
            direction = direction.sub(change, alpha=shares[-1])
        direction = precondition(direction) * scale
        for (step, change, product), share in zip(history, reversed(shares), strict=True):
            direction = direction.add(step, alpha=share - float(change @ direction) / product)
        if (promise := float(gradient @ direction)) < TOLERANCE * (value + FLOOR):
            break
        for size in (0.3**tries for tries in range(8)):
            step = direction * -size
            lower, new_gradient = objective(point + step)
            if lower <= value - 1e-4 * size * promise:
                break
        else:
            break
        change = new_gradient - gradient
        point, value, gradient = point + step, lower, new_gradient
        if (product := float(step @ change)) > 1e-14:
            history.append((step, change, product))
            scale = product / float(change @ precondition(change))
    return point


def adam(
    start: list[Tensor],
    losses: Callable[[list[Tensor]], Iterator[Tensor]],
    validation: Callable[[list[Tensor]], float],
    steps: int,
    rate: float,
) -> list[Tensor]:
    """Descend on one minibatch loss after another. Returns what validated best, maybe `start`."""
    with torch.inference_mode(False), torch.enable_grad():
        weights = [tensor.clone().requires_grad_() for tensor in start]
        optimizer = torch.optim.Adam(weights, rate, fused=True)
        best, kept = validation(start), start
        for step, loss in zip(range(1, steps + 1), losses(weights), strict=False):
            optimizer.param_groups[0]["lr"] = rate * math.cos(math.pi / 2 * (step - 1) / steps)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if step % (steps // CHECKS) == 0:
                now = [tensor.detach().clone() for tensor in weights]
                if (error := validation(now)) < best:
                    best, kept = error, now
    return kept
