"""The smoothed n-gram baselines for token tasks."""

from dataclasses import dataclass, field

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from interp.core.limits import require_count, require_memory
from interp.learners.checks import check_beside, check_number, check_tensor

MAX_ORDER = 10_000


@dataclass(frozen=True)
class NGram:
    """Predicts the target at t from the last `order` − 1 inputs, up to and including t.

    A context seen N times gives (count + smoothing·p) / (N + smoothing), where p comes from the
    context without its oldest token, and is uniform below the empty one. The start of the
    sequence counts as a token of its own.

    >>> inputs, targets = torch.tensor([[0, 1, 0, 1]]), torch.tensor([[1, 0, 1, 0]])
    >>> NGram(2, smoothing=2).fit(inputs, targets, targets >= 0, 2)(inputs[:, :2]).exp()
    tensor([[[0.2500, 0.7500],
             [0.7500, 0.2500]]])
    """

    order: int = 3
    smoothing: float = 1.0

    def __post_init__(self) -> None:
        require_count("order", self.order, most=MAX_ORDER)
        check_number("smoothing", self.smoothing)

    @property
    def name(self) -> str:
        """What figures call it."""
        return f"{self.order}-gram"

    def in_context(self) -> "InContextNGram":
        """The next-token predictor that counts only within the sequence that it is reading.

        >>> NGram(2, smoothing=1).in_context()(torch.tensor([[0, 1, 0]]), 2)[0, -1].exp()
        tensor([0.2500, 0.7500])
        """
        return InContextNGram(self)

    def fit(
        self,
        inputs: Int[Tensor, "batch pos"],
        targets: Int[Tensor, "batch pos"],
        mask: Bool[Tensor, "batch pos"],
        n_classes: int,
    ) -> "FittedNGram":
        """Count the targets [b, t] after inputs [b, t], where `mask` is set and the target ≥ 0."""
        require_count("n_classes", n_classes)
        _check_ids("inputs", inputs)
        _check_ids("targets", targets)
        for name, value in (("targets", targets), ("mask", mask)):
            check_beside(inputs, name, value, pos=inputs.shape[1])
        scored = mask.bool() & (targets >= 0)
        targets = targets[scored].long()
        if len(targets) == 0:
            raise ValueError("there is nothing to count: every target is masked or negative")
        if targets.max() >= n_classes:
            raise ValueError(f"target {int(targets.max())} is not below n_classes={n_classes}")

        tokens = inputs.long().unique()
        symbols = _find(tokens, inputs.long())
        context, levels = torch.zeros_like(targets), []
        for length in range(self.order):
            keys = _extend(context, symbols, length, len(tokens), scored)
            contexts, context, totals = keys.unique(return_inverse=True, return_counts=True)
            pairs, counts = (context * n_classes + targets).unique(return_counts=True)
            levels.append(_Level(contexts, torch.nn.functional.pad(totals, (0, 1)), pairs, counts))
        return FittedNGram(self, n_classes, tokens, tuple(levels))


@dataclass(frozen=True, eq=False)
class _Level:
    """The contexts of one length. One past the last stands for all those never seen."""

    contexts: Int[Tensor, " contexts"]
    totals: Int[Tensor, " contexts+1"]
    pairs: Int[Tensor, " pairs"]
    counts: Int[Tensor, " pairs"]


@dataclass(frozen=True, eq=False)
class FittedNGram:
    """What `NGram.fit` returns. Maps inputs [b, t] to log-probabilities [b, t, n_classes].

    >>> ids = torch.tensor([[0, 1, 2]])
    >>> NGram().fit(ids, ids, ids >= 0, n_classes=4)(ids).shape
    torch.Size([1, 3, 4])
    """

    settings: NGram
    n_classes: int
    _tokens: Int[Tensor, " tokens"] = field(repr=False)
    _levels: tuple[_Level, ...] = field(repr=False)

    @property
    def name(self) -> str:
        """What figures call it."""
        return self.settings.name

    def __call__(self, inputs: Int[Tensor, "batch pos"]) -> Float[Tensor, "batch pos classes"]:
        _check_ids("inputs", inputs)
        device, classes, smoothing = inputs.device, self.n_classes, self.settings.smoothing
        symbols = _find(self._tokens.to(device), inputs.long())
        everywhere = torch.ones_like(inputs, dtype=torch.bool)
        context = torch.zeros_like(symbols).flatten()
        size = 4 * len(context) * classes
        require_memory(size, device, "Predicting every class", "Pass fewer sequences at once.")
        result = torch.full((len(context), classes), 1 / classes, device=device).log_()
        for length, level in enumerate(self._levels):
            keys = _extend(context, symbols, length, len(self._tokens), everywhere)
            context = _find(level.contexts.to(device), keys)
            pairs, total = level.pairs.to(device), level.totals.to(device)[context] + smoothing
            result += (smoothing / total).log()[:, None]
            # The classes seen after one context are a run of `pairs`; visit only those.
            begin, end = (torch.searchsorted(pairs, (context + i) * classes) for i in (0, 1))
            rows = torch.repeat_interleave(end - begin)
            seen = torch.arange(len(rows), device=device) + (end - (end - begin).cumsum(0))[rows]
            cells = rows, pairs[seen] % classes
            shares = level.counts.to(device)[seen] / total[rows]
            result[cells] = result[cells].logaddexp(shares.log())
        return result.view(*inputs.shape, classes)


@dataclass(frozen=True)
class InContextNGram:
    """What `NGram.in_context` returns. Maps inputs [b, t] to log-probabilities [b, t, n_classes].

    Its prediction at t is that of the n-gram fitted to the sequence's own tokens up to t.

    >>> NGram().in_context()(torch.tensor([[0, 1, 2]]), n_classes=4).shape
    torch.Size([1, 3, 4])
    """

    settings: NGram

    @property
    def name(self) -> str:
        """What figures call it."""
        return f"in-context {self.settings.name}"

    def __call__(
        self, inputs: Int[Tensor, "batch pos"], n_classes: int
    ) -> Float[Tensor, "batch pos classes"]:
        require_count("n_classes", n_classes)
        _check_ids("inputs", inputs)
        if inputs.numel() and not 0 <= inputs.min() <= inputs.max() < n_classes:
            raise ValueError(f"inputs must be ids from 0 to n_classes − 1 = {n_classes - 1}")
        device, smoothing, symbols = inputs.device, self.settings.smoothing, inputs.long()
        size = 32 * inputs.numel() * n_classes
        require_memory(size, device, "Counting in context", "Pass fewer sequences at once.")
        everywhere = torch.ones_like(inputs, dtype=torch.bool)
        # What the roll brings to a sequence's end is counted only for later positions: for none.
        following = symbols.roll(-1, 1).reshape(-1, 1)
        context = torch.arange(len(inputs), device=device).repeat_interleave(inputs.shape[1])
        result = torch.full((len(context), n_classes), 1 / n_classes, device=device).log_()
        for length in range(min(self.settings.order, inputs.shape[1])):
            keys = _extend(context, symbols, length, n_classes, everywhere)
            context = keys.unique(return_inverse=True)[1]
            grouped, order = context.sort(stable=True)
            seen = torch.zeros_like(result, dtype=torch.int32).scatter_(1, following[order], 1)
            before = seen.cumsum(0) - seen
            counts = (before - before[torch.searchsorted(grouped, grouped)]).float()
            total = counts.sum(1, keepdim=True) + smoothing
            result[order] = (result[order] + (smoothing / total).log()).logaddexp(
                (counts / total).log()
            )
        return result.view(*inputs.shape, n_classes)


def _check_ids(name: str, ids: Tensor) -> None:
    check_tensor(name, ids, batch=None, pos=None)
    if ids.is_floating_point():
        raise TypeError(f"{name} must hold integer ids, not {ids.dtype}")


def _find(table: Int[Tensor, " entries"], keys: Int[Tensor, "*shape"]) -> Int[Tensor, "*shape"]:
    """The index of each key in a sorted table, or the table's length if it is absent."""
    index = torch.searchsorted(table, keys.contiguous()).clamp(max=len(table) - 1)
    return index.where(table[index] == keys, len(table))


def _extend(
    context: Int[Tensor, " chosen"],
    symbols: Int[Tensor, "batch pos"],
    length: int,
    n_tokens: int,
    chosen: Bool[Tensor, "batch pos"],
) -> Int[Tensor, " chosen"]:
    """Keys for contexts of `length` tokens, from the indices of those one token shorter."""
    if length == 0:
        return context
    older = torch.nn.functional.pad(symbols, (length - 1, 0), value=n_tokens + 1)
    return context * (n_tokens + 2) + older[:, : symbols.shape[1]][chosen]
