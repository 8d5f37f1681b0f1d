"""The base of every object that is saved as JSON."""

import difflib
import re
import reprlib
from collections.abc import Iterable
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError


class Config(BaseModel):
    """Frozen, checked settings. Unknown names are refused; fields may be given by position."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    def __init__(self, /, *values: Any, **named: Any) -> None:
        fields = type(self).model_fields
        if len(values) > len(fields):
            raise TypeError(f"{type(self).__name__} takes at most {len(fields)} unnamed arguments.")
        try:
            super().__init__(**dict(zip(fields, values, strict=False)), **named)
        except ValidationError as error:
            raise ValueError(explain(error, fields)) from None

    def replace(self, **changes: Any) -> Self:
        """A checked copy with some fields changed."""
        return type(self)(**{**dict(self), **changes})

    def __repr_args__(self) -> list[tuple[str | None, Any]]:
        fields = type(self).model_fields
        return [(name, value) for name, value in self if value is not None or fields[name].default]

    def __str__(self) -> str:
        return repr(self)


def as_python(value: Any) -> Any:
    """An array or a tensor as lists and numbers. Anything else stays as it is."""
    return value.tolist() if hasattr(value, "tolist") else value


def explain(error: ValidationError, known: Iterable[str] = ()) -> str:
    """The first few faults of some settings, in plain sentences."""
    faults = []
    for fault in error.errors()[:4]:
        # pydantic puts the alternatives of a union into the path, under names such as "tuple[...]".
        name = ".".join(str(part) for part in fault["loc"] if re.fullmatch(r"\w+", str(part)))
        if fault["type"] == "extra_forbidden":
            close = difflib.get_close_matches(name, list(known), n=1)
            text = f"there is no setting {name!r}" + "".join(f" (is it {c}?)" for c in close)
        elif fault["type"] == "missing":
            text = f"{name} must be given"
        elif fault["type"] == "value_error":
            text = f"{name}: " * bool(name) + str(fault["ctx"]["error"])
        else:
            text = f"{name}: {fault['msg']}, not {reprlib.repr(fault['input'])}"
        faults.append(text.rstrip("."))
    return f"{error.title}: {'; '.join(faults).removeprefix(f'{error.title}: ')}."
