"""Wording that messages and signatures share."""

import functools
from collections.abc import Callable
from typing import Any, cast


def counted(count: int, noun: str) -> str:
    """A number with its noun.

    >>> counted(1, "step"), counted(3000, "step")
    ('1 step', '3,000 steps')
    """
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def synonyms[F: Callable[..., Any]](**meant: str) -> Callable[[F], F]:
    """Let a function take a keyword under the name that other tools give it.

    >>> synonyms(batch="data")(lambda data: len(data))(batch="ab")
    2
    """

    def decorate(function: F) -> F:
        @functools.wraps(function)
        def call(*args: Any, **keywords: Any) -> Any:
            for other in meant.keys() & keywords.keys():
                if meant[other] in keywords:
                    raise TypeError(f"{other} is another name for {meant[other]}. Give it once.")
                keywords[meant[other]] = keywords.pop(other)
            return function(*args, **keywords)

        return cast(F, call)

    return decorate
