"""Numbers and Booleans in configs, which other programs often write as strings."""

from typing import Annotated, Any

import numpy as np
from pydantic import Field, FiniteFloat, TypeAdapter, ValidationError
from torch import Tensor

_SCALAR: TypeAdapter[Any] = TypeAdapter(
    Annotated[int | FiniteFloat | bool, Field(union_mode="left_to_right")]
)
NULL_STRINGS = ("none", "null")


def parse_scalar(name: str, value: Any) -> Any:
    """Convert a quoted, NumPy or tensor scalar to a Python one. Other values are unchanged.

    >>> [parse_scalar("x", text) for text in ("12", "1e-5", "false", "None")]
    [12, 1e-05, False, None]
    """
    if isinstance(value, np.generic | np.ndarray | Tensor) and value.ndim == 0:
        value = value.item()
    if not isinstance(value, str):
        return value
    if value.lower() in NULL_STRINGS:
        return None
    try:
        return _SCALAR.validate_python(value)
    except ValidationError:
        raise ValueError(f"{name} must be a number or a Boolean, not {value!r:.60}.") from None
