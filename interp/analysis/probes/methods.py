"""The kinds of probe: linear, sparse, a small MLP, or any scikit-learn estimator."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from interp.analysis.probes.examples import Examples, Features, Targets
from interp.analysis.probes.fit import Moments, Readout, logistic, ridge
from interp.analysis.probes.minimise import adam
from interp.analysis.probes.targets import Kind, Predict
from interp.core.limits import require_count, require_memory, unknown
from interp.core.seeds import stream

Fit = Callable[[Examples, Examples], Predict]  # from training and validation examples

SIZES = {"sparse": 8, "mlp": 64}  # coordinates, and hidden units
MLP_STEPS, MLP_BATCH, MLP_RATES = 600, 512, (2e-2, 2e-3)


@dataclass(frozen=True)
class Network:
    """x ↦ x @ weight + bias + relu(x @ W_in + b_in) @ W_out: real values, or logits."""

    weight: Float[Tensor, "width target"]
    bias: Float[Tensor, " target"]
    W_in: Float[Tensor, "width hidden"]
    b_in: Float[Tensor, " hidden"]
    W_out: Float[Tensor, "hidden target"]

    def __call__(self, features: Float[Tensor, "... width"]) -> Float[Tensor, "... target"]:
        x = features.to(self.weight)
        return x @ self.weight + self.bias + (x @ self.W_in + self.b_in).relu() @ self.W_out


@dataclass(frozen=True)
class Estimated:
    """A fitted scikit-learn `estimator`, as a map to real values or logits."""

    estimator: Any
    kind: Kind
    outputs: int

    def __call__(self, features: Float[Tensor, "... width"]) -> Float[Tensor, "... target"]:
        flat = features.flatten(0, -2).float().cpu().numpy()
        found = torch.as_tensor(self.estimator.predict(flat))
        if self.kind == "class":
            found = F.one_hot(found.long(), self.outputs).float().log()
        elif self.kind == "simplex":
            found = found.clamp(min=1e-4).log()
        return found.reshape(*features.shape[:-1], -1).to(features.device, torch.float32)


def choose(method: Any, size: int | None, kind: Kind, seed: int) -> Fit:
    """The fitting function that `ip.probe`'s `method` and `size` stand for."""
    if isinstance(method, str) and method not in ("linear", *SIZES):
        raise unknown("method", method, ("linear", *SIZES))
    linear = ridge if kind == "real" else logistic
    if isinstance(method, str) and method in SIZES:
        size = SIZES[method] if size is None else size
        require_count("size", size)
        if method == "sparse":
            return partial(_sparse, linear, size)
        return partial(_mlp, linear, size, kind, seed)
    if size is not None:
        raise ValueError('size is for method="sparse" and method="mlp".')
    return linear if isinstance(method, str) else _estimator(method, kind, seed)


def _sparse(
    linear: Callable[[Examples, Examples], Readout], size: int, train: Examples, held: Examples
) -> Readout:
    """Add the coordinate that most lowers the squared error, `size` times; then fit on those."""
    moments = Moments.of(train)
    xx, xy = moments.xx, moments.xy
    chosen: list[int] = []
    for _ in range(min(size, train.width)):
        fresh = xx.diag() > 1e-9 * moments.xx.diag() + 1e-30
        gains = (xy.square().sum(1) / xx.diag()).where(fresh, -1)
        if chosen and not fresh.any():
            break
        chosen.append(best := int(gains.argmax()))
        share = xx[:, best] / xx[best, best].clamp(min=1e-30)
        xx, xy = xx - share.outer(xx[best]), xy - share.outer(xy[best])

    def narrowed(examples: Examples) -> Examples:
        return Examples(
            lambda at: examples.features(at)[:, chosen], examples.targets, examples.rows
        )

    small = linear(narrowed(train), narrowed(held))
    weight = small.weight.new_zeros(train.width, train.outputs)
    weight[chosen] = small.weight
    return Readout(weight, small.bias)


def _mlp(
    linear: Callable[[Examples, Examples], Readout],
    size: int,
    kind: Kind,
    seed: int,
    train: Examples,
    held: Examples,
) -> Network:
    """One hidden layer beside the linear probe, which is where it starts from."""
    require_memory(16 * size * (len(held) + train.width), train.device, "This MLP", "Lower size.")
    first, moments, rng = linear(train, held), Moments.of(train), stream(seed, "mlp probe")
    centre, whiten = moments.centre.float(), moments.whitening(1e-2)[1].float()
    check = held.thinned(2**14).whole()
    unit = float(check[1].var(0, correction=0).mean().sqrt()) or 1.0 if kind == "real" else 1.0

    def prepared(features: Features, targets: Targets) -> list[Tensor]:
        return [(features - centre) @ whiten, first(features) / unit, targets.contiguous() / unit]

    def loss(weights: list[Tensor], x: Tensor, base: Tensor, y: Tensor) -> Tensor:
        error = F.mse_loss if kind == "real" else F.cross_entropy
        return error(base + Network(*weights)(x), y)

    def losses(weights: list[Tensor]) -> Iterator[Tensor]:
        while True:
            for chunk in train:
                columns = prepared(*chunk)
                for rows in torch.randperm(len(columns[0]), generator=rng).split(MLP_BATCH):
                    yield loss(weights, *(column[rows] for column in columns))

    rank, outputs = whiten.shape[1], train.outputs
    start = [
        *(torch.zeros(rank, outputs), torch.zeros(outputs)),
        torch.randn(rank, size, generator=rng) * max(rank, 1) ** -0.5,
        *(torch.zeros(size), torch.zeros(size, outputs)),
    ]
    spare = prepared(*check)
    start, steps = [t.to(train.device) for t in start], max(MLP_STEPS, len(train) // MLP_BATCH)
    for rate in MLP_RATES:  # on noisy labels, the first can overfit before it is ever checked
        found = adam(start, losses, lambda weights: float(loss(weights, *spare)), steps, rate)
        if found is not start:
            break
    weight, bias, W_in, b_in, W_out = found
    weight, W_in = whiten @ weight * unit, whiten @ W_in
    bias = first.bias + bias * unit - centre @ weight
    return Network(first.weight + weight, bias, W_in, b_in - centre @ W_in, W_out * unit)


def _estimator(estimator: Any, kind: Kind, seed: int) -> Fit:
    from sklearn.base import clone, is_classifier

    if isinstance(estimator, type) or not all(hasattr(estimator, f) for f in ("fit", "predict")):
        raise TypeError(
            'method is "linear", "sparse", "mlp" or a scikit-learn estimator such as '
            f"LogisticRegression(), not {estimator!r}."
        )
    if is_classifier(estimator) != (kind == "class"):
        needed = "classifier" if kind == "class" else "regressor"
        raise ValueError(f"A {kind} target needs a {needed}, which {estimator!r} is not.")
    unseeded = {
        name: seed % 2**32
        for name, value in estimator.get_params().items()
        if name.endswith("random_state") and value is None
    }

    def fit(train: Examples, held: Examples) -> Estimated:
        size = 16 * len(train) * (train.width + train.outputs)
        require_memory(size, torch.device("cpu"), "Fitting this estimator", "Lower max_rows.")
        x, y = (tensor.cpu() for tensor in train.whole())
        y = y.argmax(1) if kind == "class" else y.squeeze(1)
        fitted = clone(estimator).set_params(**unseeded).fit(x.numpy(), y.numpy())
        return Estimated(fitted, kind, train.outputs)

    return fit
