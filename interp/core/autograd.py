"""Using autograd when the caller is in `torch.inference_mode()`."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only


class _CloneInferenceTensors(TorchFunctionMode):
    """Clones inference tensors, which autograd cannot save, as they enter an operation.

    A loss or a metric can close over such tensors, so converting the arguments is not sufficient.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if torch.is_grad_enabled():
            args, kwargs = tree_map_only(Tensor, _clone_if_inference, (args, kwargs))
        return func(*args, **kwargs or {})


def _clone_if_inference(tensor: Tensor) -> Tensor:
    return tensor.clone() if tensor.is_inference() else tensor


def allow_gradients[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Decorate `function` so that it can use autograd when called in inference mode."""

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        if not torch.is_inference_mode_enabled():
            return function(*args, **kwargs)
        with torch.inference_mode(False), _CloneInferenceTensors():
            return function(*args, **kwargs)

    return wrapper
