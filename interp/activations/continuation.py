"""Positional edits in passes that continue a sequence from a key-value cache.

Such a pass holds only the newest tokens, and its cache holds the edits of earlier passes. While a
positional edit is attached, each of these passes therefore recomputes the whole sequence, which
gives the same outputs as a forward pass without a cache.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from interp.activations.sites import Site
from interp.core.padding import AttentionMask
from interp.nn.hook_point import get_position_axis
from interp.nn.hooked import HookedModel

Activation = Float[Tensor, "batch ..."]


class Continuation:
    """The state of the current pass. `is_active` is true if it was called with a `memory`."""

    def __init__(self) -> None:
        self.is_active = False
        self.max_length = 0  # the longest sequence of any continued pass
        self.required_lengths: dict[Site, int] = {}  # what each site's last position needs
        self._new_token_count = 0

    def apply_edit(
        self,
        site: Site,
        edit: Callable[[Activation, AttentionMask | None], Activation],
        activation: Activation,
    ) -> Activation:
        """Apply `edit`, leaving out the positions that the sequence has not reached yet."""
        axis = get_position_axis(site.name)
        length = activation.shape[axis]
        self.max_length = max(self.max_length, length)
        if site.positions is None or isinstance(site.positions, slice):
            return edit(activation, None)
        positions = [site.positions] if isinstance(site.positions, int) else site.positions
        required_length = self.required_lengths[site] = max(positions, default=0) + 1
        if required_length <= length:
            return edit(activation, None)
        padding = [0, 0] * (activation.ndim - 1 - axis) + [0, required_length - length]
        is_token = torch.arange(required_length, device=activation.device) < length
        edited = edit(F.pad(activation, padding), is_token.expand(len(activation), -1))
        return edited.narrow(axis, 0, length)

    def expand_inputs(self, _model: object, args: tuple, kwargs: dict[str, Any]) -> Any:
        """Replace the new tokens by the whole sequence, and empty the cache."""
        if kwargs.get("layout") is not None:
            raise ValueError(
                "An intervention with `positions` cannot be applied, because this pass packs "
                "several sequences into one row. Remove `positions` from the site."
            )
        memory = kwargs.get("memory")
        self.is_active = memory is not None
        if memory is None:
            return None
        new_inputs = args[0] if args else kwargs.pop("inputs")
        self._new_token_count = new_inputs.shape[1]
        inputs = torch.cat([*(x.to(new_inputs) for x in memory.get("inputs", ())), new_inputs], 1)
        memory.clear()
        return (inputs, *args[1:]), kwargs

    def trim_outputs(self, _model: object, _args: object, outputs: Tensor) -> Tensor:
        """Return the outputs for the new tokens only."""
        return outputs[:, -self._new_token_count :] if self.is_active else outputs


@contextlib.contextmanager
def recompute_continuations(model: HookedModel) -> Iterator[Continuation]:
    """Make each call of `model` with a `memory` recompute its whole sequence.

    Raises:
        ValueError: On exit, if no continued sequence reached a position that was to be edited.
    """
    continuation = Continuation()
    with (
        model.register_forward_pre_hook(continuation.expand_inputs, with_kwargs=True),
        model.register_forward_hook(continuation.trim_outputs, prepend=True),
    ):
        yield continuation
    for site, required_length in continuation.required_lengths.items():
        if required_length > continuation.max_length:
            raise ValueError(
                f"Site {site.name!r}: position {required_length - 1} is out of range, since the "
                f"model read at most {continuation.max_length} tokens of a generated sequence."
            )
