"""Softmax, linear and kernel attention, each with a fast path for when its inner hooks are idle."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from interp.core.limits import require_memory
from interp.nn.cheap import CHUNK, Heads, banded_softmax, running_product
from interp.nn.config import ModelConfig
from interp.nn.hook_point import Hook
from interp.nn.hooked import Memory
from interp.nn.layers import Stream, affine, angles, weight


@dataclass(frozen=True)
class Layout:
    """Where the tokens of one forward pass stand, and which keys each query sees.

    `visible` is None when the attention direction alone decides.
    """

    positions: Int[Tensor, "#batch pos"]
    visible: Bool[Tensor, "#batch #query key"] | None = None
    memory: Memory | None = None

    def within(self, window: int, keys: int, causal: bool) -> Bool[Tensor, "#batch query key"]:
        """The visible keys that are fewer than `window` positions from each query."""
        rows, queries = self.positions.shape
        remembered = torch.arange(keys - queries, device=self.positions.device).expand(rows, -1)
        gaps = self.positions[:, :, None] - torch.cat([remembered, self.positions], 1)[:, None]
        near = gaps.abs() < window
        if self.visible is not None:
            return near & self.visible
        return near.tril(keys - queries) if causal else near


class Attention(nn.Module):
    """Softmax attention weights values by softmax(q·k / √d_head).

    Linear attention weights them by q·k / (the number of visible keys), and kernel attention in
    proportion to φ(q)·φ(k), with φ = elu + 1. A `window` hides the distant keys from any of them.
    """

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        heads, d_model, d_head = config.n_heads, config.d_model, config.head_width
        self.W_Q, self.W_K, self.W_V = (weight(heads, d_model, d_head) for _ in "QKV")
        self.W_O = weight(heads, d_head, d_model)
        self.b_Q, self.b_K, self.b_V = (weight(heads, d_head, learned=config.bias) for _ in "QKV")
        self.b_O = weight(d_model, learned=config.bias)
        # [batch, pos, head, d_model]
        self.hook_q_input, self.hook_k_input, self.hook_v_input = Hook(), Hook(), Hook()
        self.hook_q, self.hook_k, self.hook_v = Hook(), Hook(), Hook()  # [batch, pos, head, d_head]
        if config.positions == "rotary":
            self.hook_rot_q, self.hook_rot_k = Hook(), Hook()
        self.hook_attn_scores = Hook()  # [batch, head, query, key]
        self.hook_pattern = Hook()  # [batch, head, query, key]
        self.hook_z = Hook()  # [batch, pos, head, d_head]
        self.hook_result = Hook()  # [batch, pos, head, d_model]

    def forward(
        self,
        x: Stream,
        layout: Layout,
        per_head: Callable[[Hook], Float[Tensor, "batch pos head d_model"] | None],
    ) -> Stream:
        """`per_head(hook)` gives each head its own input, or None if they all read `x`."""
        q, k, v = self._project(x, per_head)
        if self.config.positions == "rotary":
            turns = angles(layout.positions, q.shape[-1])[:, :, None]
            q, k = self.hook_rot_q(_rotate(q, turns)), self.hook_rot_k(_rotate(k, turns))
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        if layout.memory is not None:
            if self in layout.memory:
                k, v = (
                    torch.cat(pair, 2) for pair in zip(layout.memory[self], (k, v), strict=True)
                )
            layout.memory[self] = k, v
        z = self.hook_z(self._attend(q, k, v, layout).transpose(1, 2))
        if self.hook_result.live:
            return self.hook_result(torch.einsum("bphd,hdm->bphm", z, self.W_O)).sum(2) + self.b_O
        return affine(z.flatten(2), self.W_O.flatten(0, 1), self.b_O)

    def _attend(self, q: Heads, k: Heads, v: Heads, layout: Layout) -> Heads:
        config, visible, length = self.config, layout.visible, q.shape[2]
        if window := config.window:
            long = length >= 4 * max(window, CHUNK // 2)
            if config.attention == "softmax" and long and self._chunkable(q, k, visible):
                return banded_softmax(q, k, v, window)
            visible = layout.within(window, k.shape[2], config.causal)
        attend = self._softmax if config.attention == "softmax" else self._linear
        return attend(q, k, v, visible)

    def _chunkable(self, q: Heads, k: Heads, visible: Tensor | None) -> bool:
        return self.config.causal and visible is None and q.shape == k.shape and not self._watched

    def _project(
        self, x: Stream, per_head: Callable[[Hook], Tensor | None]
    ) -> list[Float[Tensor, "batch pos head d_head"]]:
        weights, biases = (self.W_Q, self.W_K, self.W_V), (self.b_Q, self.b_K, self.b_V)
        joined = affine(
            x, torch.cat(weights).transpose(0, 1).flatten(1), torch.cat(biases).flatten()
        )
        shared = joined.unflatten(2, (3, *self.b_Q.shape)).unbind(2)
        own = map(per_head, (self.hook_q_input, self.hook_k_input, self.hook_v_input))
        hooks = (self.hook_q, self.hook_k, self.hook_v)
        return [
            hook(usual if inputs is None else torch.einsum("bphm,hmd->bphd", inputs, W) + b)
            for hook, usual, inputs, W, b in zip(hooks, shared, own, weights, biases, strict=True)
        ]

    @property
    def _watched(self) -> bool:
        return self.hook_attn_scores.live or self.hook_pattern.live

    def _sees(self, q: Heads, k: Heads, visible: Tensor | None) -> Bool[Tensor, "#b 1 #query key"]:
        if visible is not None:
            return visible[:, None]
        queries, keys = q.shape[2], k.shape[2]
        everything = q.new_ones(1, 1, queries, keys, dtype=torch.bool)
        return everything.tril(keys - queries) if self.config.causal else everything

    def _require_room(self, q: Heads, k: Heads) -> None:
        """Before the whole pattern of a long input is made."""
        if (cells := q.shape[2] * k.shape[2]) >= 2**24 and not self.training:
            size = estimate_pattern_memory(len(q) * q.shape[1], cells, q.element_size())
            what = f"Attention over {k.shape[2]:,} positions"
            require_memory(size, q.device, what, "Give shorter inputs, or fewer at once.")

    def _fused(self, q: Heads, k: Heads) -> bool:
        """Whether torch's fused kernel is both safe and the faster choice."""
        if self._watched or (torch.is_grad_enabled() and not self.training):
            return False  # it has no forward-mode or second derivatives, which analyses may want
        if torch._C._functorch.is_batchedtensor(q):
            return False  # under vmap the CPU kernel runs once a member, and CUDA's has no backward
        if not q.is_cpu:
            return len(q) < 2**16  # the most sequences that every CUDA kernel takes
        single = q.dtype == torch.float32
        if torch.is_grad_enabled():
            return q.shape[2] > (48 if single else 512)
        # The CPU kernel turns a row of NaN scores into zeros. Training checks the weights itself.
        return (single or q.shape[2] > 512) and math.isfinite(q.sum() + k.sum())

    def _softmax(self, q: Heads, k: Heads, v: Heads, visible: Tensor | None) -> Heads:
        if self._fused(q, k):
            if visible is None and q.shape == k.shape:
                return F.scaled_dot_product_attention(q, k, v, is_causal=self.config.causal)
            return F.scaled_dot_product_attention(q, k, v, self._sees(q, k, visible))
        self._require_room(q, k)
        barrier = torch.where(self._sees(q, k, visible), 0.0, -torch.inf).to(q.dtype)
        barrier = (
            barrier[0] if len(barrier) == 1 else barrier.repeat_interleave(q.shape[1], 0)[:, 0]
        )
        scores = torch.baddbmm(
            barrier, q.flatten(0, 1), k.flatten(0, 1).mT, alpha=q.shape[-1] ** -0.5
        )
        scores = self.hook_attn_scores(scores.unflatten(0, q.shape[:2]))
        return self.hook_pattern(scores.softmax(-1, dtype=v.dtype)) @ v

    def _linear(self, q: Heads, k: Heads, v: Heads, visible: Tensor | None) -> Heads:
        """Linear and kernel attention, which differ in their features and in what divides."""
        kernel = self.config.attention == "kernel"
        if kernel:
            q, k = _positive(q), _positive(k)
        same_keys = not self.config.causal and (visible is None or visible.shape[1] == 1)
        if same_keys and not self._watched:  # then the cost need not be quadratic in the length
            sees = self._sees(q[:, :, :1], k, visible).mT
            k = k * (sees / sees.sum(2, keepdim=True).clamp(min=1).to(k.dtype))
            weighted = q @ (k.mT @ v)
            return _share(weighted, q @ k.sum(2)[..., None]) if kernel else weighted
        if q.shape[2] > 2 * CHUNK and self._chunkable(q, k, visible):
            if not kernel:
                counts = torch.arange(1, q.shape[2] + 1, device=q.device)
                return running_product(q, k, v) / counts[:, None]
            weighted = running_product(q, k, F.pad(v, (0, 1), value=1))
            return _share(weighted[..., :-1], weighted[..., -1:])
        self._require_room(q, k)
        sees = self._sees(q, k, visible)
        scores = self.hook_attn_scores((q @ k.mT) * sees)
        totals = scores.sum(-1, keepdim=True) if kernel else sees.sum(-1, keepdim=True).to(q.dtype)
        return self.hook_pattern(_share(scores, totals)) @ v


def estimate_pattern_memory(pattern_count: int, cell_count: int, element_size: int) -> int:
    """Return the peak bytes of one layer: scores, patterns and a hook's copy, plus the masks."""
    return (3 * pattern_count + 3) * cell_count * element_size


def _positive(x: Heads) -> Heads:
    """elu(x) + 1, in a form that does not round to zero for very negative x."""
    return x.clamp(max=0).exp() + x.relu()


def _share(x: Tensor, total: Tensor) -> Tensor:
    """x / total, and zero for a query that sees nothing."""
    return x / total.masked_fill(total == 0, 1)


def _rotate(
    x: Float[Tensor, "batch pos head d_head"], turns: Float[Tensor, "#batch pos 1 pairs"]
) -> Float[Tensor, "batch pos head d_head"]:
    """Turn each adjacent pair of coordinates through its angle."""
    cos, sin = turns.cos().to(x.dtype), turns.sin().to(x.dtype)
    swapped = x.unflatten(-1, (-1, 2)).flip(-1).flatten(-2)
    return x * cos.repeat_interleave(2, -1) + swapped * torch.stack([-sin, sin], -1).flatten(-2)
