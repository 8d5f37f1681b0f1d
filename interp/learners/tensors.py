"""Shapes, precision and batching shared by the learners."""

from collections.abc import Callable

import torch
from jaxtyping import Bool, Float
from torch import Tensor

type Inputs = Float[Tensor, "batch points d"]
type Labels = Float[Tensor, "batch points"]
type Queries = Float[Tensor, "batch queries d"]
type Answers = Float[Tensor, "batch queries"]
type WeightPath = Float[Tensor, "batch prefixes d"]

CPU_CHUNK = 2**18
ACCELERATOR_CHUNK = 2**25
CPU_PREFIXES = 24
MANY_PREFIXES = 64  # beyond this, running sums cost less than a product for each prefix


def at_least_single(values: Tensor) -> Tensor:
    """Half precision as float32; wider types as they are."""
    return values.to(torch.promote_types(values.dtype, torch.float32))


def double(values: Tensor) -> Tensor:
    """As float64, which on Apple's GPUs means moving to the CPU."""
    return (values.cpu() if values.is_mps else values).double()


def in_chunks(work: Callable[..., Tensor], *batched: Tensor, cost: int) -> Tensor:
    """Apply `work` to slices of the first axis, each row of which needs `cost` elements.

    This bounds memory, and on a CPU it keeps the intermediate results in cache.
    """
    budget = CPU_CHUNK if batched[0].is_cpu else ACCELERATOR_CHUNK
    rows = max(1, budget // max(1, cost))
    if rows >= len(batched[0]):
        return work(*batched)
    slices = zip(*(tensor.split(rows) for tensor in batched), strict=True)
    return torch.cat([work(*part) for part in slices])


def in_prefix_blocks(
    fit: Callable[[Inputs, Labels, int], WeightPath], xs: Inputs, ys: Labels, first: int
) -> WeightPath:
    """Apply `fit` to a few prompts and prefixes at a time, without the points none of them sees."""
    n = xs.shape[1]
    size = min(CPU_PREFIXES if xs.is_cpu else n, n - first + 1)

    def blocks(xs: Inputs, ys: Labels) -> WeightPath:
        spans = ((start, start + size - 1) for start in range(first, n + 1, size))
        return torch.cat([fit(xs[:, :end], ys[:, :end], start) for start, end in spans], 1)

    return in_chunks(blocks, xs, ys, cost=n * (size + xs.shape[2]))


def prefix_mask(xs: Inputs, first: int) -> Bool[Tensor, "prefixes points"]:
    """Which points belong to the prefixes of length first, first + 1, ..., points."""
    index = torch.arange(xs.shape[1], device=xs.device)
    return index <= index[first - 1 :, None]


def prefix_means(xs: Inputs, first: int) -> Float[Tensor, "prefixes points"]:
    """The matrix that averages over each prefix of `prefix_mask`."""
    mask = prefix_mask(xs, first).to(xs.dtype)
    return mask / mask.sum(1, keepdim=True)


def prefix_moments(
    xs: Inputs, ys: Labels, first: int
) -> tuple[Float[Tensor, "batch prefixes d d"], Float[Tensor, "batch prefixes d"]]:
    """XᵀX / k and Xᵀy / k for each prefix of `prefix_mask`."""
    if xs.shape[1] - first >= MANY_PREFIXES:
        both = torch.cat([xs, ys[..., None]], 2)
        counts = torch.arange(first, xs.shape[1] + 1, device=xs.device)[:, None, None]
        moments = (both[..., None] * xs[:, :, None]).cumsum(1)[:, first - 1 :]
        return moments[:, :, :-1] / counts, moments[:, :, -1] / counts[:, 0]
    means = prefix_means(xs, first)
    weighted = (means[:, None, :] * xs.mT.contiguous()[:, None]).flatten(1, 2)
    return (weighted @ xs).unflatten(1, (len(means), -1)), (means * ys[:, None]) @ xs
