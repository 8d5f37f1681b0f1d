"""A run or a plain function as one thing: a loss that is evaluated at many weights at once."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

import torch
from jaxtyping import Float, Shaped
from torch import Tensor
from torch.func import functional_call, vmap

from interp.core.limits import require_count, unknown
from interp.core.seeds import stream
from interp.nn import Transformer
from interp.tasks import Batch
from interp.training.run import Run
from interp.training.step import padding_mask

Weights = Float[Tensor, "..."] | Mapping[str, Float[Tensor, "..."]]
Subject = Run | Callable[..., Float[Tensor, ""]]
Data = Batch | Shaped[Tensor, "example ..."] | Sequence[Shaped[Tensor, "example ..."]]
Points = Float[Tensor, "row weight"]

BATCH_TOKENS, BATCHES = 512, 64  # a run's default minibatch, and how many of them are sampled
ROUNDING = 0.1  # the most that rounding the loss may move an estimate
FUNCTION_DEFAULTS = {"n_beta": 1e6, "localization": 1.0, "chains": 32, "steps": 4000}
# With few weights the energy is noisy relative to its mean, and vectorised chains are cheap.
SMALL_WEIGHT_COUNT, SMALL_CHAINS = 8, 128
RUN_DEFAULTS = {"n_beta": 30.0, "localization": 300.0, "chains": 4, "steps": 400}


@dataclass
class Landscape:
    """`loss(weights, batch)` around `centre`, with the weights that move laid out in one vector."""

    loss: Callable[[dict[str, Tensor], Any], Tensor]
    centre: dict[str, Tensor]
    batches: Sequence[Any]
    together: int  # how many rows one vectorised call takes; 1 is a plain call
    defaults: Mapping[str, Any]
    facts: dict[str, Any]  # for the result's settings
    exact: bool = False  # a loss function that is evaluated without minibatch noise
    _at_centre: dict[int, Tensor] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.start = torch.cat([value.flatten() for value in self.centre.values()])
        self._sizes = [value.numel() for value in self.centre.values()]

    def at_centre(self, batch: int) -> Float[Tensor, ""]:
        """The loss of the centre on one minibatch."""
        if batch not in self._at_centre:
            with torch.no_grad():
                self._at_centre[batch] = self.loss(self.centre, self.batches[batch])
        return self._at_centre[batch]

    @property
    def resolution(self) -> float:
        """Changes in the loss that are smaller than this may be rounding error."""
        return 4 * abs(float(self.at_centre(0))) * torch.finfo(self.start.dtype).eps

    @property
    def n_beta(self) -> float:
        """The default nβ, lowered to where the loss's rounding does not show in an estimate."""
        most = 10.0 ** math.floor(math.log10(ROUNDING / 5 / max(self.resolution, 1e-30)))
        return min(self.defaults["n_beta"], max(most, 100.0))

    def __call__(self, points: Points, batch: int) -> tuple[Float[Tensor, " row"], Points]:
        """The loss and its gradient at each point, on one minibatch."""
        if len(points) > self.together:
            pieces = points.tensor_split(math.ceil(len(points) / self.together))
            losses, slopes = zip(*(self(piece, batch) for piece in pieces), strict=True)
            return torch.cat(losses), torch.cat(slopes)
        named = {name: value.requires_grad_() for name, value in self._named(points).items()}
        with torch.enable_grad():
            values = self._losses(named, batch)
        if not values.requires_grad:
            if (values.isfinite() & ~values.isclose(self.at_centre(batch), atol=0)).any():
                raise ValueError(
                    "The loss changes with the weights but has no gradient. Compute it with torch "
                    "operations, without .detach(), .item() or NumPy."
                )
            return values, torch.zeros_like(points)
        parts = torch.autograd.grad(
            values, list(named.values()), torch.ones_like(values), materialize_grads=True
        )
        return values.detach(), torch.cat([part.reshape(len(points), -1) for part in parts], 1)

    def _named(self, points: Points) -> dict[str, Tensor]:
        pieces = zip(self.centre.items(), points.split(self._sizes, 1), strict=True)
        return {name: piece.view(len(points), *like.shape) for (name, like), piece in pieces}

    def _losses(self, named: dict[str, Tensor], batch: int) -> Float[Tensor, " row"]:
        data = self.batches[batch]
        if self.together == 1:
            return self.loss({name: value[0] for name, value in named.items()}, data)[None]
        try:
            return vmap(lambda weights: self.loss(weights, data))(named)
        except RuntimeError as error:
            error.add_note("If the loss cannot run under torch.func.vmap, pass together=False.")
            raise


def landscape(
    subject: Subject,
    at: Weights | None,
    data: Data | None,
    batch_size: int | None,
    only: str | Sequence[str] | None,
    together: bool,
    seed: int,
) -> Landscape:
    """Check what `llc` was given, and say how to evaluate it."""
    if batch_size is not None:
        require_count("batch_size", batch_size)
    if isinstance(subject, Run):
        if at is not None:
            raise ValueError("A run brings its own weights: leave out `at`, or use run.at(step).")
        found = _of_run(subject, data, batch_size, only, seed)
    elif callable(subject) and not isinstance(subject, torch.nn.Module):
        found = _of_function(subject, at, data, batch_size, only, together)
    else:
        raise TypeError(
            f"The learning coefficient is of a Run or a loss function, not a "
            f"{type(subject).__name__}: use ip.load or ip.Run(model, task)."
        )
    value = found.at_centre(0)
    if not isinstance(value, Tensor) or value.ndim or not value.is_floating_point():
        got = f"{value.dtype} {list(value.shape)}" if isinstance(value, Tensor) else repr(value)
        raise ValueError(f"The loss must be a real tensor with no axes, a mean, not {got:.60}.")
    for index in range(len(found.batches)):
        if not (value := found.at_centre(index)).isfinite():
            raise ValueError(
                f"The loss at the given weights must be finite, but it is {value:.3g} on minibatch "
                f"{index}. Check the loss and its data for NaN and infinity."
            )
    found.together = found.together if together else 1
    return found


def _of_run(
    run: Run, data: Data | None, size: int | None, only: str | Sequence[str] | None, seed: int
) -> Landscape:
    model, task = run.model, run.task
    if not isinstance(data, Batch | None):
        raise TypeError("A run's data is a Batch, from task.sample(n) or task.encode(texts).")
    length = (task.sample(16) if data is None else data).mask.shape[1]
    size = size or max(8, BATCH_TOKENS // length)
    if data is None:
        count = min(BATCHES * size, task.training_population or BATCHES * size)
        task.require_room(count, f"Sampling {count:,} sequences", "Lower batch_size.")
        data = task.draw(
            count, stream(seed, "sample")
        )  # as in training: `sample` may add test data
    _require_finite_weights(dict(model.named_parameters()))
    task.require_own(data)
    _require_no_nan({"data.inputs": data.inputs})
    if not data.mask.any():
        raise ValueError("The batch has no scored positions, so there is no loss.")
    data = data.to(model.device)
    batches = [data[rows] for rows in _minibatches(len(data), size, seed)]
    learned = {name: p.detach() for name, p in model.named_parameters() if p.requires_grad}
    # Tied weights are found once here; functional_call would search for them at every step.
    first = {p: name for name, p in model.named_parameters()}
    source = {name: first[p] for name, p in model.named_parameters(remove_duplicate=False)}

    def loss(weights: dict[str, Tensor], batch: Batch) -> Tensor:
        every = {name: weights[origin] for name, origin in source.items() if origin in weights}
        inputs = batch.inputs, padding_mask(model, batch)
        return task.loss(functional_call(model, every, inputs, tie_weights=False), batch).mean()

    # torch's recurrent layers have no rule for vmap.
    together = model.rows_at_once(length) // size if isinstance(model, Transformer) else 1
    facts = {"examples": len(data), "batch_size": min(size, len(data)), "only": only}
    return Landscape(loss, _chosen(learned, only), batches, max(1, together), RUN_DEFAULTS, facts)


def _of_function(
    function: Callable[..., Tensor],
    at: Weights | None,
    data: Data | None,
    size: int | None,
    only: str | Sequence[str] | None,
    together: bool,
) -> Landscape:
    given = dict(at) if isinstance(at, Mapping) else {"weights": at}
    if not all(isinstance(value, Tensor) and value.is_floating_point() for value in given.values()):
        raise TypeError(
            "A loss function needs `at`: its weights, as a real tensor or a dict of them."
        )
    whole = {name: value.detach() for name, value in given.items() if value is not None}
    if len({(value.dtype, value.device) for value in whole.values()}) > 1:
        raise ValueError("The weights in `at` must share one dtype and one device.")
    _require_finite_weights(whole)

    def loss(weights: dict[str, Tensor], batch: Sequence[Tensor]) -> Tensor:
        return function(whole | weights if isinstance(at, Mapping) else weights["weights"], *batch)

    if data is None:
        if size is not None:
            raise ValueError("batch_size needs `data` to draw the minibatches from.")
        centre = _chosen(whole, only)
        is_small = sum(value.numel() for value in whole.values()) <= SMALL_WEIGHT_COUNT
        defaults = FUNCTION_DEFAULTS | ({"chains": SMALL_CHAINS} if is_small and together else {})
        return Landscape(loss, centre, [()], 1024, defaults, {"only": only}, exact=True)
    columns = list(data) if isinstance(data, Sequence) else [data]
    tensors = [column for column in columns if isinstance(column, Tensor) and column.ndim]
    if len(tensors) < len(columns) or len({len(tensor) for tensor in tensors}) != 1:
        raise ValueError("data must be a tensor, or several of one length, with a row per example.")
    _require_no_nan({f"data[{index}]": tensor for index, tensor in enumerate(tensors)})
    n = len(tensors[0])
    require_count("The number of examples", n, least=2)
    centre = _chosen(whole, only)
    tensors = [tensor.to(next(iter(centre.values())).device) for tensor in tensors]
    batches = [[tensor[rows] for tensor in tensors] for rows in _minibatches(n, size or n, seed=0)]
    defaults = {**FUNCTION_DEFAULTS, "n_beta": n / math.log(n)}
    facts = {"examples": n, "batch_size": min(size or n, n), "only": only}
    return Landscape(loss, centre, batches, 64, defaults, facts, exact=len(batches) == 1)


def _require_finite_weights(weights: Mapping[str, Tensor]) -> None:
    for name, value in weights.items():
        if not value.isfinite().all():
            raise ValueError(f"The weights must be finite, but {name!r} contains NaN or infinity.")


def _require_no_nan(tensors: Mapping[str, Tensor]) -> None:
    for name, value in tensors.items():
        if value.isnan().any():
            row = int(value.isnan().nonzero()[0, 0])
            raise ValueError(f"{name} contains NaN in row {row}. Remove or replace that example.")


def _chosen(weights: dict[str, Tensor], only: str | Sequence[str] | None) -> dict[str, Tensor]:
    """The weights whose names match any of the patterns."""
    patterns = ["*"] if only is None else [only] if isinstance(only, str) else only
    for pattern in patterns if weights else ():
        if not any(fnmatchcase(name, pattern) for name in weights):
            raise unknown("weight", pattern, weights)
    chosen = {
        name: value
        for name, value in weights.items()
        if value.numel() and any(fnmatchcase(name, pattern) for pattern in patterns)
    }
    if not chosen:
        raise ValueError("There are no weights to sample.")
    return chosen


def _minibatches(n: int, size: int, seed: int) -> Sequence[Tensor]:
    """The rows, shuffled and cut into nearly equal parts of at most `size`."""
    return torch.randperm(n, generator=stream(seed, "minibatches")).tensor_split(-(-n // size))
