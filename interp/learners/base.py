"""The interface that every learner shares."""

from abc import ABC, abstractmethod

import torch
from jaxtyping import Float
from torch import Tensor

from interp.core.limits import require_count
from interp.learners.checks import check_beside, check_pairs
from interp.learners.tensors import Answers, Inputs, Labels, Queries, WeightPath

MAX_POINTS = 50_000  # in a prompt that is predicted at every prefix


class Learner(ABC):
    """A regression algorithm, run on a batch of prompts at once.

    A subclass implements `_predict`. It may also override `name`, `_prior` (the prediction from
    no pairs; zero by default) and `_prefixes` (a faster way than one `_predict` per prefix).
    The hooks receive checked, non-empty tensors of one dtype on one device, and their results
    are cast back to both.

    >>> class MeanLabel(Learner):
    ...     def _predict(self, xs, ys, queries):
    ...         return ys.mean(1, keepdim=True).expand(-1, queries.shape[1])
    >>> MeanLabel()(torch.zeros(1, 3, 2), torch.tensor([[2.0, 4.0, 9.0]]))
    tensor([[0., 2., 3.]])
    """

    @property
    def name(self) -> str:
        """A short label for tables and legends."""
        return type(self).__name__

    def __call__(self, xs: Inputs, ys: Labels, queries: Inputs | None = None) -> Labels:
        """[b, n, d], [b, n] -> [b, n]: entry i is predicted from the pairs before i.

        The prediction is made at `xs[:, i]`, or at `queries[:, i]` if queries [b, n, d] are given.
        """
        check_pairs(xs, ys)
        if queries is not None:
            check_beside(xs, "queries", queries, points=xs.shape[1], d=xs.shape[2])
        require_count("The number of points", xs.shape[1], least=0, most=MAX_POINTS)
        if ys.numel() == 0:
            return xs.new_zeros(ys.shape)
        queries = xs if queries is None else queries.to(xs)
        if xs.shape[1] == 1:
            return self._prior(queries).to(xs)
        return self._prefixes(xs, ys.to(xs), queries).to(xs)

    def predict(self, xs: Inputs, ys: Labels, queries: Queries) -> Answers:
        """[b, n, d], [b, n], [b, q, d] -> [b, q]: predictions from all n pairs; n may be 0."""
        check_pairs(xs, ys)
        check_beside(xs, "queries", queries, queries=None, d=xs.shape[2])
        if queries.numel() == 0:
            return xs.new_zeros(queries.shape[:2])
        if xs.shape[1] == 0:
            return self._prior(queries.to(xs)).to(xs)
        return self._predict(xs, ys.to(xs), queries.to(xs)).to(xs)

    @abstractmethod
    def _predict(self, xs: Inputs, ys: Labels, queries: Queries) -> Answers:
        """Predict every query from all the pairs, of which there is at least one."""

    def _prior(self, queries: Queries) -> Answers:
        """Predict every query from no pairs."""
        return queries.new_zeros(queries.shape[:2])

    def _prefixes(self, xs: Inputs, ys: Labels, queries: Inputs) -> Labels:
        """Predict query i from the pairs before i, for two or more points.

        `queries is xs` when the caller gave none.
        """
        columns = [self._prior(queries[:, :1])]
        for i in range(1, xs.shape[1]):
            columns.append(self._predict(xs[:, :i], ys[:, :i], queries[:, i : i + 1]))
        return torch.cat([column.to(xs) for column in columns], 1)


class LinearLearner(Learner):
    """A learner that predicts w·x, and so also has `weights`. A subclass implements `_fit`.

    >>> from interp.learners import OLS
    >>> OLS().weights(torch.eye(2)[None], torch.tensor([[3.0, 4.0]]))
    tensor([[3., 4.]])
    """

    def weights(self, xs: Inputs, ys: Labels) -> Float[Tensor, "batch d"]:
        """[b, n, d], [b, n] -> [b, d]: the weights fitted to all n pairs; n may be 0."""
        check_pairs(xs, ys)
        if ys.numel() == 0:
            return self._start(xs).to(xs).repeat(len(xs), 1)
        return self._fit(xs, ys.to(xs), xs.shape[1])[:, 0].to(xs)

    @abstractmethod
    def _fit(self, xs: Inputs, ys: Labels, first: int) -> WeightPath:
        """The weights after first, first + 1, ..., n pairs, where first is at least 1."""

    def _start(self, xs: Inputs) -> Float[Tensor, " d"]:
        """The weights before any pair."""
        return xs.new_zeros(xs.shape[2])

    def _prior(self, queries: Queries) -> Answers:
        return queries @ self._start(queries).to(queries)

    def _predict(self, xs: Inputs, ys: Labels, queries: Queries) -> Answers:
        weights = self._fit(xs, ys, xs.shape[1])
        return torch.linalg.vecdot(queries.to(weights), weights)

    def _prefixes(self, xs: Inputs, ys: Labels, queries: Inputs) -> Labels:
        path = self._fit(xs[:, :-1], ys[:, :-1], 1)
        later = torch.linalg.vecdot(queries[:, 1:].to(path), path)
        return torch.cat([self._prior(queries[:, :1]).to(later), later], 1)
