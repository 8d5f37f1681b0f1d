"""TransformerLens's activation cache, corrected for padding and for unfolded norm gains."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from jaxtyping import Float
from torch import Tensor
from transformer_lens import ActivationCache
from transformer_lens.utilities import Slice

from interp.core.padding import AttentionMask, select_positions


class PositionSlice(Slice):
    """A `pos_slice` that counts each sequence's own tokens, on whichever side the padding is."""

    def __init__(
        self, pos_slice: Slice, attention_mask: AttentionMask | None, has_batch_dim: bool = True
    ) -> None:
        self.slice, self.mode = pos_slice.slice, pos_slice.mode
        self.attention_mask, self.has_batch_dim = attention_mask, has_batch_dim

    def apply(self, tensor: Tensor, dim: int = 0) -> Tensor:
        if self.attention_mask is None or self.mode == "identity":
            return super().apply(tensor, dim)
        positions: Any = self.slice
        if self.mode == "array":
            positions = self.indices(tensor.shape[dim]) if positions.dtype == bool else positions
            positions = positions.tolist()
        dim = dim % tensor.ndim - tensor.ndim  # counted from the end, so a batch axis can be added
        batched = tensor if self.has_batch_dim else tensor[None]
        selected = select_positions(batched, dim, positions, self.attention_mask, "pos_slice")
        selected = selected.squeeze(dim) if self.mode == "int" else selected
        return selected if self.has_batch_dim else selected[0]


class Cache(ActivationCache):
    """An `ActivationCache` whose helpers are exact for padded batches and for norms with a gain.

    TransformerLens's helpers treat `pos_slice` as a column index, and assume that gains have been
    folded into the next weight matrix. Here `pos_slice` counts each sequence's own tokens, and
    applying a norm to a stack includes its gain. The norm's bias belongs to no component.
    """

    attention_mask: AttentionMask | None = None

    def apply_slice_to_batch_dim(self, batch_slice: Any) -> "Cache":
        batch_slice = batch_slice if isinstance(batch_slice, Slice) else Slice(batch_slice)
        sliced = super().apply_slice_to_batch_dim(batch_slice)
        cache = Cache(sliced.cache_dict, self.model, sliced.has_batch_dim)
        if (mask := self.attention_mask) is not None:
            cache.attention_mask = batch_slice.apply(mask).reshape(-1, mask.shape[1])
        return cache

    def apply_ln_to_stack(
        self,
        residual_stack: Float[Tensor, "component ... d_model"],
        layer: int | None = None,
        mlp_input: bool = False,
        pos_slice: Any = None,
        batch_slice: Any = None,
        has_batch_dim: bool = True,
        recompute_ln: bool = False,
    ) -> Float[Tensor, "component ... d_model"]:
        normalized = super().apply_ln_to_stack(
            residual_stack, layer, mlp_input, pos_slice, batch_slice, has_batch_dim, recompute_ln
        )
        gain = self._get_gain(layer, mlp_input)
        includes_gain = recompute_ln and self._is_final(layer)  # the norm itself has run
        return normalized if gain is None or includes_gain else normalized * gain.to(normalized)

    def _stack_neuron_results_apply_ln_projected(
        self,
        layer: int,
        pos_slice: Slice,
        neuron_slice: Slice,
        project_2d: Float[Tensor, "d_model output"],
        mlp_input: bool = False,
    ) -> Float[Tensor, "neuron ... output"]:
        """The one path in TransformerLens that applies a norm without `apply_ln_to_stack`."""
        if (gain := self._get_gain(layer, mlp_input)) is not None:
            project_2d = project_2d * gain.to(project_2d)[:, None]
        return super()._stack_neuron_results_apply_ln_projected(
            layer, pos_slice, neuron_slice, project_2d, mlp_input
        )

    def _is_final(self, layer: int | None) -> bool:
        return layer in (None, -1, self.model.cfg.n_layers)

    def _get_gain(self, layer: int | None, mlp_input: bool) -> Float[Tensor, " d_model"] | None:
        name = "ln_final" if self._is_final(layer) else f"blocks.{layer}.ln{1 + mlp_input}"
        model: Any = self.model
        return getattr(dict(model.named_modules()).get(name), "w", None)


def _count_positions_per_sequence(method: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a cache method so that its `pos_slice` argument becomes a `PositionSlice`."""
    signature = inspect.signature(method)

    @functools.wraps(method)
    def call(cache: Cache, *args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(cache, *args, **kwargs)
        pos_slice = bound.arguments.get("pos_slice")
        if cache.attention_mask is not None and pos_slice is not None:
            pos_slice = pos_slice if isinstance(pos_slice, Slice) else Slice(pos_slice)
            bound.arguments["pos_slice"] = PositionSlice(
                pos_slice, cache.attention_mask, cache.has_batch_dim
            )
        return method(*bound.args, **bound.kwargs)

    return call


for _name, _method in inspect.getmembers(Cache, inspect.isfunction):
    if not _name.startswith("_") and "pos_slice" in inspect.signature(_method).parameters:
        setattr(Cache, _name, _count_positions_per_sequence(_method))
