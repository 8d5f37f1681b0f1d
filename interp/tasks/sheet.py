"""CSV files as people and spreadsheets save them."""

import csv
import functools
import io
import itertools
import math
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from interp.core import files

MAX_BYTES = 200_000_000
_DELIMITERS = ",;\t|"
_TITLE_ROWS = 50  # the most rows that may come before the header
Column = str | int  # a name in the header, or a place from 0 in a file that has no header
Row = tuple[int, list[str]]  # the line on which it starts, and its cells


def read_text(path: Path) -> str:
    return files.read_text(path, MAX_BYTES)


@dataclass(frozen=True)
class Sheet:
    """The rows of a CSV file below its header. Names match whatever their case."""

    header: list[str]
    rows: list[Row]

    @classmethod
    def read(cls, path: Path, known: Sequence[Column]) -> "Sheet":
        """The header is the first row with a `known` name. Numbers say that there is none."""
        text, names = read_text(path), {_key(name) for name in known if isinstance(name, str)}
        if names and any(isinstance(column, int) for column in known):
            raise ValueError("Give every column by its name, or every column by its number.")
        options, firsts = [], []
        for delimiter in _DELIMITERS:
            top = list(itertools.islice(_rows(text, delimiter, strict=False), _TITLE_ROWS))
            firsts += [cells for _, cells in top[:1]]
            found = [row for row in top if not names or names & set(map(_key, row[1]))][:1]
            options += [(delimiter, line, cells) for line, cells in found]
        if not firsts:
            raise ValueError("It has no rows.")
        if not options:
            widest = max(firsts, key=len)
            raise ValueError(
                f"No column is named {' or '.join(map(repr, known))}. The first row has: "
                f"{', '.join(widest)[:200]}. Give the columns' names or, if there is "
                "no header, their numbers from 0."
            )
        delimiter, start, first = max(options, key=lambda option: len(option[2]))
        rows = [row for row in _rows(text, delimiter) if row[0] >= start]
        if names:  # files that were joined repeat their header
            rows = [(line, cells) for line, cells in rows if cells != first]
        for line, cells in rows:
            if any(cells[len(first) :]):
                raise ValueError(
                    f"Line {line} has {len(cells)} cells, but line {start} has {len(first)}. "
                    f"Put quotes round a value that holds {delimiter!r}."
                )
        return cls(first if names else [str(place) for place in range(len(first))], rows)

    @functools.cached_property
    def _places(self) -> dict[str, list[int]]:
        places: dict[str, list[int]] = {}
        for place, name in enumerate(self.header):
            places.setdefault(_key(name), []).append(place)
        return places

    def has(self, column: Column) -> bool:
        return _key(column) in self._places

    def place(self, column: Column) -> int:
        if len(places := self._places.get(_key(column), [])) != 1:
            fault = "Several columns are" if places else "No column is"
            raise ValueError(f"{fault} named {column!r}. They are: {', '.join(self.header):.500}.")
        return places[0]

    def cells(self, column: Column, blanks: bool = False) -> list[str]:
        """One column, in which an empty cell is an error unless it may have `blanks`."""
        place = self.place(column)
        found = [cells[place] if place < len(cells) else "" for _, cells in self.rows]
        if not blanks and "" in found:
            raise ValueError(f"Line {self.rows[found.index('')][0]} has no value for {column!r}.")
        return found

    def numbers(self, column: Column, decimal: str) -> list[float]:
        mark = re.escape(decimal)
        pattern = re.compile(rf"[-+−]?(\d+({mark}\d*)?|{mark}\d+)([eE][-+]?\d+)?")
        cells = self.cells(column)
        valid = list(itertools.takewhile(pattern.fullmatch, cells))
        found = list(map(float, " ".join(valid).replace(decimal, ".").replace("−", "-").split()))
        if (good := [*map(math.isfinite, found), False].index(False)) == len(cells):
            return found
        (line, _), cell, other = self.rows[good], cells[good], ",."[decimal == ","]
        fix = "Correct it, or choose other columns with features=[...]."
        if re.fullmatch(r"[-+−\d.,eE]+", cell) and other in cell:
            fix = f"Pass decimal={other!r}, or remove any thousands separators."
        raise ValueError(f"Line {line} has {cell!r:.40} for {column!r}, not a number. {fix}")


def _key(name: Column) -> str:
    return " ".join(unicodedata.normalize("NFC", str(name)).split()).casefold()


def _rows(text: str, delimiter: str, strict: bool = True) -> Iterator[Row]:
    """The rows that are not empty, with their cells stripped."""
    reader = csv.reader(
        io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=strict
    )
    line = 1
    try:
        for cells in reader:
            if any(cells := [cell.strip() for cell in cells]):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        if strict:
            raise ValueError(f"Line {line} is not valid CSV: {error}. Check its quotes.") from None
