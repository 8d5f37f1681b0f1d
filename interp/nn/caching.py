"""Attaching hooks by name, and caching activations and gradients with them."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, Literal

import torch
from jaxtyping import Float
from torch import Tensor
from transformer_lens import HookedRootModule
from transformer_lens.config import TransformerBridgeConfig
from transformer_lens.utilities import Slice

from interp.core.autograd import allow_gradients
from interp.core.limits import unknown
from interp.core.padding import AttentionMask
from interp.nn.cache import Cache, PositionSlice
from interp.nn.hook_point import get_position_axis

# These hold a copy of the stream for each head, or repeat another hook. They fire whenever a hook
# is attached, but a cache of everything has them only once their switch in `cfg` is on.
ON_REQUEST = {
    "hook_result": "use_attn_result",
    "hook_q_input": "use_split_qkv_input",
    "hook_k_input": "use_split_qkv_input",
    "hook_v_input": "use_split_qkv_input",
    "hook_attn_in": "use_attn_in",
    "hook_mlp_in": "use_hook_mlp_in",
}


class CachingModule(HookedRootModule):
    """TransformerLens's root module, with checked hook names and per-sequence positions."""

    cfg: TransformerBridgeConfig
    current_attention_mask: AttentionMask | None = None  # of the latest pass; None without padding

    @property
    def hooked(self) -> bool:
        """Whether anything is attached that reads or edits a forward pass."""
        return any(
            module._forward_hooks
            or module._forward_pre_hooks
            or module._backward_hooks
            or vars(module).get("readers")
            for module in self.modules()
        )

    def _require_hooks(self, names: Any) -> None:
        """Refuse a misspelt name, or a filter that matches nothing."""
        if callable(names):
            if not any(map(names, self.hook_dict)):
                raise ValueError("The filter matches no hook. See model.hook_dict for the names.")
            return
        for name in [names] if isinstance(names, str) else names:
            if name not in self.hook_dict:
                raise unknown("hook", name, self.hook_dict)

    def _enable_hook(self, name: Any, hook: Callable, dir: Literal["fwd", "bwd"]) -> None:
        self._require_hooks(name)
        super()._enable_hook(name, hook, dir)

    def add_hook(self, name: Any, *args: Any, **kwargs: Any) -> None:
        """As in TransformerLens, but a name or filter that matches no hook is an error."""
        self._require_hooks(name)
        super().add_hook(name, *args, **kwargs)

    def _cached_names(self, names: Any) -> Any:
        if names is None:
            switches = {name: ON_REQUEST.get(name.rpartition(".")[2]) for name in self.hook_dict}
            return [name for name, on in switches.items() if not on or getattr(self.cfg, on)]
        names = names if callable(names) or isinstance(names, str) else list(names)
        self._require_hooks(names)
        return names

    def get_caching_hooks(
        self,
        names_filter: Any = None,
        incl_bwd: bool = False,
        device: Any = None,
        remove_batch_dim: bool = False,
        cache: dict | None = None,
        pos_slice: Any = None,
    ) -> Any:
        """As in TransformerLens, but `pos_slice` counts each sequence's own tokens."""
        cache, *hook_lists = super().get_caching_hooks(
            self._cached_names(names_filter), incl_bwd, device, remove_batch_dim, cache
        )
        if pos_slice is None or (pos_slice := Slice.unwrap(pos_slice)).mode == "identity":
            return cache, *hook_lists

        def save_positions(save: Callable[..., None], tensor: Tensor, hook: Any) -> None:
            positions = PositionSlice(pos_slice, self.current_attention_mask)
            save(positions.apply(tensor, get_position_axis(hook.name)), hook)

        return cache, *(
            [(name, partial(save_positions, save)) for name, save in hooks] for hooks in hook_lists
        )

    def add_caching_hooks(self, names_filter: Any = None, *args: Any, **kwargs: Any) -> Any:
        return super().add_caching_hooks(self._cached_names(names_filter), *args, **kwargs)

    def run_with_cache(
        self,
        *args: Any,
        names_filter: Any = None,
        device: Any = None,
        remove_batch_dim: bool = False,
        incl_bwd: bool = False,
        metric: Callable[[Float[Tensor, "batch pos d_output"]], Float[Tensor, "..."]] | None = None,
        reset_hooks_end: bool = True,
        clear_contexts: bool = False,
        pos_slice: Any = None,
        return_cache_object: bool = True,
        **kwargs: Any,
    ) -> tuple[Float[Tensor, "batch pos d_output"], Any]:
        """Return the outputs and a TransformerLens `ActivationCache` of the `names_filter` hooks.

        With `incl_bwd`, the cache also has each gradient, under the hook's name plus "_grad". It
        is the gradient of the sum of `metric(outputs)`, or of the output if `return_type="loss"`.

        Raises:
            ValueError: `incl_bwd` is true and there is no scalar to differentiate.
        """
        if incl_bwd and metric is None and kwargs.get("return_type") != "loss":
            raise ValueError(
                "incl_bwd=True needs a scalar to differentiate. Pass a function of the outputs, "
                'as in metric=lambda outputs: outputs[:, -1, 0], or return_type="loss".'
            )
        if remove_batch_dim and args and len(args[0]) != 1:
            raise ValueError(f"remove_batch_dim=True needs one sequence, not {len(args[0])}.")
        activations, forward_hooks, backward_hooks = self.get_caching_hooks(
            names_filter, incl_bwd, device, remove_batch_dim, pos_slice=pos_slice
        )
        hooks = self.hooks(forward_hooks, backward_hooks, reset_hooks_end, clear_contexts)
        if incl_bwd:
            outputs = self._backpropagate(hooks, metric, args, kwargs)
        else:
            with hooks:
                outputs = self(*args, **kwargs)
        if not return_cache_object:
            return outputs, activations
        cache = Cache(activations, self, not remove_batch_dim)
        if pos_slice is None:
            cache.attention_mask = self.current_attention_mask
        return outputs, cache

    @allow_gradients
    @torch.enable_grad()
    def _backpropagate(
        self,
        hooks: AbstractContextManager,
        metric: Callable[[Tensor], Tensor] | None,
        args: tuple,
        kwargs: dict[str, Any],
    ) -> Tensor:
        with hooks:  # the graph keeps the backward hooks after they are removed
            outputs = self(*args, **kwargs)
        attention_mask = self.current_attention_mask
        value = outputs if metric is None else metric(outputs)  # it may run the model again
        self.current_attention_mask = attention_mask
        value.sum().backward()
        return outputs
