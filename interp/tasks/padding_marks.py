"""Hiding the padding id -1 from a task's methods, which may use every input as an index."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from interp.core.padding import PADDING_ID
from interp.tasks.batch import Batch

METHODS_THAT_READ_INPUTS = ("annotate", "oracle", "links", "loss", "metrics")


def hide_padding_marks(method: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a task's method, so that it sees token 0 wherever its inputs have `PADDING_ID`."""

    @functools.wraps(method)
    def call(task: Any, *args: Any, **kwargs: Any) -> Any:
        if task.pad_id is None:
            args = tuple(map(_clear_marks, args))
            kwargs = {name: _clear_marks(value) for name, value in kwargs.items()}
        return method(task, *args, **kwargs)

    return call


def _clear_marks(value: Any) -> Any:
    if isinstance(value, Batch) and not value.inputs.is_floating_point():
        return dataclasses.replace(value, inputs=_clear_marks(value.inputs))
    if isinstance(value, Tensor) and value.is_signed() and not value.is_floating_point():
        return value.masked_fill(value == PADDING_ID, 0)
    return value
