"""Detecting the totals and averages that spreadsheets have among their data rows."""

import re
from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np
from jaxtyping import Float

from interp.tasks.sheet import Row, Sheet

_TOTAL = re.compile(
    r"(?i)((\S+ ){0,2}(sub-?)?totals?|total (général|general|\(.*\))"
    r"|totale|totaal|gesamt(summe|ergebnis)?|summe|итого|合計|合计) ?:?"
)
_STATISTIC = re.compile(r"(?i)(sum|count|average|avg\.?|mean|median|std|stdev|overall):?")
_FOOTER_ROW_COUNT = 8  # the last rows, in which numeric columns are searched for captions too


def reject_captioned_summaries(sheet: Sheet, numeric_columns: Collection[int]) -> None:
    """Raise ValueError for a row of a numeric table that has a caption such as "Total"."""
    footer_start = len(sheet.rows) - _FOOTER_ROW_COUNT
    for column in range(len(sheet.header)):
        rows = sheet.rows[max(0, footer_start) :] if column in numeric_columns else sheet.rows
        cells = [(line, row[column]) for line, row in rows if column < len(row)]
        counts = Counter(cell for _, cell in cells)
        for cell, count in counts.items():
            # A value that recurs is a category, such as the grade "average", except for subtotals.
            if (count == 1 and _is_caption(cell)) or re.fullmatch(r"(?i)sub-?total:?", cell):
                raise _make_error(next(line for line, value in cells if value == cell), cell)


def reject_column_sums(values: Float[np.ndarray, "row column"], last_line: int) -> None:
    """Raise ValueError if the last row is, in every column, the sum of the rows above it."""
    with np.errstate(all="ignore"):
        is_sum = np.isclose(values[-1], values[:-1].sum(0), rtol=1e-3, atol=1e-9).all()
    if is_sum and len(values) > 3 and np.count_nonzero(values[-1]) > 1:
        raise ValueError(
            f"Line {last_line} is the sum of the rows above it, not an example. Remove the row."
        )


def reject_label_summaries(rows: Sequence[Row], labels: Sequence[str]) -> None:
    """Raise ValueError for a captioned last row whose label counts or sums the other labels.

    The caption alone is not enough, since any word can be one of the strings.
    """
    if len(rows) < 3:
        return
    (line, cells), label = rows[-1], labels[-1]
    is_sum = label == "1" and labels[:-1].count("1") == 1
    if is_sum or (re.fullmatch(r"[-+]?\d[\d.,]*%?|", label) and label not in labels[:-1]):
        for cell in filter(_is_caption, cells):
            raise _make_error(line, cell)


def _is_caption(cell: str) -> bool:
    return bool(_TOTAL.fullmatch(cell) or _STATISTIC.fullmatch(cell))


def _make_error(line: int, caption: str) -> ValueError:
    return ValueError(
        f"Line {line} is a {caption!r} row, not an example. Remove it or, if it is an example, "
        "pass the data to the task's constructor."
    )
