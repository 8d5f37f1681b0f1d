"""The strings of a corpus, each with its location in the file."""

from typing import NamedTuple


class Entry(NamedTuple):
    """One string of a file, as text or as a list of symbols. `location` is such as "line 7"."""

    location: str
    text: str | list[str]
    label: str | None = None
