"""The point in a forward pass at which an activation can be read or edited."""

from collections.abc import Callable

import torch
from torch import Tensor
from transformer_lens.hook_points import HookPoint

PATTERN_HOOKS = ("hook_attn_scores", "hook_pattern")  # [batch, head, query, key]


def get_position_axis(hook_name: str) -> int:
    """Return the position axis of a hook's activation. For a pattern, it is the query axis."""
    return 2 if hook_name.endswith(PATTERN_HOOKS) else 1


class Hook(HookPoint):
    """A hook point that is free while nothing is attached.

    Attached hooks get a copy, so an edit in place cannot reach what an earlier site has cached.
    `readers` promise not to edit: they run after the hooks, on the activation itself.
    """

    def __init__(self) -> None:
        super().__init__()
        self.readers: list[Callable[[Tensor], None]] = []

    @property
    def _hooked(self) -> bool:
        return bool(self._forward_hooks or self._forward_pre_hooks or self._backward_hooks)

    @property
    def live(self) -> bool:
        return bool(self.readers) or self._hooked

    def forward(self, x: Tensor) -> Tensor:
        # The copy comes after torch's backward-hook node, whose output must not be edited in place.
        return x.clone(memory_format=torch.contiguous_format)

    def __call__(self, activation: Tensor) -> Tensor:
        if self._hooked:
            if self._backward_hooks and not activation.requires_grad:
                activation = activation.detach().requires_grad_()  # the weights may be frozen
            activation = super().__call__(
                activation.clone() if self._forward_pre_hooks else activation
            )
        for read in self.readers:
            read(activation)
        return activation
