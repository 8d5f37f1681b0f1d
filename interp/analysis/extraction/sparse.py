"""Quick answers from models whose MLPs are nearly all zeros, as those of compiled machines are."""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from interp.nn.layers import ACTIVATIONS, MLP, Stream
from interp.training import Run

LEAST_WEIGHTS = 2**16  # in an MLP; a smaller one is quick enough
MOST_DENSE = 0.02  # the share of its weights that may be other than zero


class _Product:
    """x @ W + b with the tokens along the last axis, as weighted sums of the rows of x."""

    def __init__(self, W: Float[Tensor, "d_in d_out"], b: Float[Tensor, " d_out"]) -> None:
        outputs, self.inputs = W.T.nonzero(as_tuple=True)
        self.starts = torch.searchsorted(outputs, torch.arange(len(b), device=b.device))
        self.weights, self.bias = W.detach()[self.inputs, outputs], b.detach()[:, None]

    def __call__(self, x: Float[Tensor, "d_in token"]) -> Float[Tensor, "d_out token"]:
        sums = F.embedding_bag(
            self.inputs, x, self.starts, mode="sum", per_sample_weights=self.weights
        )
        return sums.add_(self.bias)


class _SparseMLP(nn.Module):
    def __init__(self, mlp: MLP) -> None:
        super().__init__()
        self.first, self.second = _Product(mlp.W_in, mlp.b_in), _Product(mlp.W_out, mlp.b_out)
        self.activation: Any = ACTIVATIONS[mlp.act_fn]

    def forward(self, x: Stream) -> Stream:
        pre = self.first(x.flatten(0, 1).T.contiguous())
        return self.second(self.activation(pre)).T.reshape(x.shape)


def _is_sparse(mlp: MLP) -> bool:
    size = 2 * mlp.W_in.numel()
    if size < LEAST_WEIGHTS:
        return False
    return int(mlp.W_in.count_nonzero() + mlp.W_out.count_nonzero()) <= MOST_DENSE * size


def skipping_zeros(run: Run) -> Run:
    """A run with the same outputs, to be asked for nothing else. Most come back as they are."""
    mlps = [each for each in run.model.modules() if type(each) is MLP and _is_sparse(each)]
    if not mlps or run.model.hooked:
        return run
    # What the memo holds stands in for its original: the other weights are shared.
    memo: dict[int, Any] = {id(weight): weight for weight in run.model.parameters()}
    quick = copy.copy(run)
    quick.model = copy.deepcopy(run.model, memo | {id(mlp): _SparseMLP(mlp) for mlp in mlps})
    return quick
