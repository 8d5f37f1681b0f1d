"""Causal attention in time and memory linear in the length, by working on chunks of positions."""

import torch
import torch.nn.functional as F
from einops import rearrange
from jaxtyping import Float
from torch import Tensor

Heads = Float[Tensor, "batch head pos d_head"]
CHUNK = 32


def running_product(q: Heads, k: Heads, v: Heads) -> Heads:
    """Σ (q·k) v over the keys up to each query. Earlier chunks enter through their sum of kᵀv."""
    length = q.shape[2]
    q, k, v = (_chunks(each, CHUNK) for each in (q, k, v))
    sums = k[:, :, :-1].mT @ v[:, :, :-1]
    earlier = sums.cumsum(2, dtype=torch.promote_types(sums.dtype, torch.float32)).to(q.dtype)
    weighted = (q @ k.mT).tril() @ v + q @ F.pad(earlier, (0, 0, 0, 0, 1, 0))
    return weighted.flatten(2, 3)[:, :, :length]


def banded_softmax(q: Heads, k: Heads, v: Heads, window: int) -> Heads:
    """Softmax attention to the last `window` keys. A chunk sees itself and the one before."""
    length, size = q.shape[2], max(window, CHUNK // 4)
    q, k, v = (_chunks(each, size) for each in (q, k, v))
    k, v = (torch.cat([F.pad(each[:, :, :-1], (0, 0, 0, 0, 1, 0)), each], 3) for each in (k, v))
    queries = torch.arange(q.shape[2] * size, device=q.device).view(-1, size, 1)
    keys = queries[:, :1] + torch.arange(-size, size, device=q.device)
    sees = (keys >= 0) & (keys <= queries) & (keys > queries - window)
    scores = (q * q.shape[-1] ** -0.5) @ k.mT + torch.where(sees, 0.0, -torch.inf).to(q.dtype)
    return (scores.softmax(-1, dtype=v.dtype) @ v).flatten(2, 3)[:, :, :length]


def _chunks(x: Heads, size: int) -> Float[Tensor, "batch head chunk size d_head"]:
    padded = F.pad(x, (0, 0, 0, -x.shape[2] % size))
    return rearrange(padded, "batch head (chunk size) d -> batch head chunk size d", size=size)
