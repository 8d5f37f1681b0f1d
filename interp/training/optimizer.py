"""Muon and AdamW as one update whose whole state is a dict of tensors on the device.

`torch.optim.Muon` takes only 2-D weights, orthogonalises them one at a time and reads its rate
on the host. Here same-shaped matrices go through together, and a CUDA graph can hold the step.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch
from jaxtyping import Float
from torch import Tensor
from torch.optim.adamw import adamw

from interp.core.devices import has_bf16
from interp.training.recipe import Recipe

CACHED = 2**19  # how many weights a CPU orthogonalises together
QUINTIC = 3.4445, -4.775, 2.0315  # Jordan et al. 2024
Stacked = Float[Tensor, "member ..."]


class Optimizer:
    """Updates `parameters` from their gradients, at the rate in `lr`.

    The first axis of each runs over models that train side by side and never affect each other.
    """

    def __init__(self, parameters: Mapping[str, Stacked], recipe: Recipe) -> None:
        self.recipe, self.parameters = recipe, dict(parameters)
        first = next(iter(parameters.values()))
        self.lr = first.new_zeros((), dtype=torch.float32)  # the fused kernel's scalars are float32
        self.state: dict[str, Tensor] = {}
        self._adam: list[str] = []
        self._muon: dict[str, list[str]] = defaultdict(list)
        for name, parameter in parameters.items():
            if recipe.optimizer == "muon" and name.startswith("blocks.") and ".W_" in name:
                _, rows, columns = _matrix(name, parameter).shape
                self._muon[f"momentum/{rows}x{columns}"].append(name)
            else:
                self._adam.append(name)
                self.state[f"mean/{name}"] = torch.zeros_like(parameter)
                self.state[f"square/{name}"] = torch.zeros_like(parameter)
                self.state[f"count/{name}"] = torch.zeros_like(self.lr)
        for key, names in self._muon.items():
            members, *shape = _matrix(names[0], parameters[names[0]]).shape
            self.state[key] = first.new_zeros(members, len(names), *shape)

    def state_of(self, member: int) -> dict[str, Tensor]:
        """Views of one model's part of the state."""
        return {name: each[member] if each.ndim else each for name, each in self.state.items()}

    @torch.no_grad()
    def step(self, gradients: Sequence[Stacked]) -> None:
        recipe, excess = self.recipe, None
        if recipe.clip is not None and len(gradients[0]) == 1:  # the updates below divide by it
            excess = (torch.nn.utils.get_total_norm(gradients, foreach=True) / recipe.clip).clamp(1)
        elif recipe.clip is not None:
            norms = torch.cat([each.flatten(1) for each in gradients], 1).norm(dim=1)
            over = (norms / recipe.clip).clamp(min=1)
            gradients = [each / over.view(-1, *[1] * (each.ndim - 1)) for each in gradients]
        grads = dict(zip(self.parameters, gradients, strict=True))
        for key, names in self._muon.items():
            momentum = self.state[key]
            together = max(1, CACHED // momentum[:, 0].numel()) if momentum.is_cpu else len(names)
            for start in range(0, len(names), together):
                some = names[start : start + together]
                stacked = torch.stack([_matrix(name, grads[name]) for name in some], 1)
                self._orthogonal_step(some, stacked, momentum[:, start : start + together], excess)
        means, squares, counts = (
            [self.state[f"{kind}/{name}"] for name in self._adam]
            for kind in ("mean", "square", "count")
        )
        adamw(
            [self.parameters[name] for name in self._adam],
            [grads[name].contiguous() for name in self._adam],
            means,
            squares,
            [],
            counts,
            fused=True,
            grad_scale=None if excess is None else excess.float(),
            amsgrad=False,
            beta1=recipe.betas[0],
            beta2=recipe.betas[1],
            lr=self.lr.item() if self.lr.is_cpu else self.lr,
            weight_decay=recipe.weight_decay,
            eps=1e-8,
            maximize=False,
        )

    def _orthogonal_step(
        self,
        names: list[str],
        grads: Float[Tensor, "member matrix input output"],
        momentum: Float[Tensor, "member matrix input output"],
        excess: Float[Tensor, ""] | None,
    ) -> None:
        beta, (inputs, outputs) = self.recipe.momentum, momentum.shape[2:]
        momentum.lerp_(grads if excess is None else grads.div_(excess), 1 - beta)
        directions = orthogonalise(grads.lerp_(momentum, beta).flatten(0, 1)).view_as(grads)
        directions = directions.to(grads.dtype).mul_(self.lr * max(1, outputs / inputs) ** 0.5)
        weights = [_input_first(name, self.parameters[name]) for name in names]
        if self.recipe.weight_decay:
            torch._foreach_mul_(weights, 1 - self.lr * self.recipe.weight_decay)
        torch._foreach_sub_(
            weights, [d.view_as(w) for d, w in zip(directions.unbind(1), weights, strict=True)]
        )


def _input_first(name: str, weight: Stacked) -> Stacked:
    """A view with the input axes before the output axes; W_Q, W_K and W_V start with the head."""
    return weight.transpose(1, 2) if weight.ndim == 4 and not name.endswith("W_O") else weight


def _matrix(name: str, weight: Stacked) -> Float[Tensor, "member input output"]:
    """A weight as one matrix, with all its heads."""
    return weight.flatten(1, 2) if name.endswith("W_O") else _input_first(name, weight).flatten(2)


def orthogonalise(x: Float[Tensor, "matrix m n"]) -> Float[Tensor, "matrix m n"]:
    """Move every singular value towards 1, by five Newton-Schulz steps."""
    x = x / torch.linalg.matrix_norm(x, keepdim=True).clamp(min=1e-12)
    x, tall = x.bfloat16() if has_bf16(x.device) else x, x.shape[1] > x.shape[2]
    if x.dtype != torch.bfloat16 and max(x.shape[1:]) >= 2 * min(x.shape[1:]):
        return x @ _inverse_root(x.mT @ x).mT if tall else _inverse_root(x @ x.mT) @ x
    a, b, c = QUINTIC
    for _ in range(5):
        gram = x.mT @ x if tall else x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.baddbmm(x, *((x, polynomial) if tall else (polynomial, x)), beta=a)
    return x


def _inverse_root(gram: Float[Tensor, "matrix n n"]) -> Float[Tensor, "matrix n n"]:
    """What the five steps multiply an oblong matrix by, from its small Gram matrix alone.

    That nearly halves the work, but it squares the condition number, too much for bfloat16.
    """
    a, b, c = QUINTIC
    for step in range(5):
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        factor.diagonal(dim1=1, dim2=2).add_(a)
        product: Tensor = factor @ product if step else factor
        if step < 4:
            gram = factor @ gram @ factor
    return product
