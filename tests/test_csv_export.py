"""CSV exports open in a spreadsheet without evaluating any text."""

import csv

import pandas as pd
import pytest

from interp.core.result import Result


class TableResult(Result):
    def __init__(self, table):
        self.table = table

    def plot(self, ax=None):
        raise AssertionError("a CSV export draws nothing")


def export_rows(table, directory):
    with TableResult(table).save(directory / "a.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


@pytest.mark.parametrize("text", ["=1+1", "+1", "-A1", "@SUM(A1)", "\t=1", "\r=1"])
def test_cells_headers_and_index_stay_text(text, tmp_path):
    columns = {text: [text], "category": pd.Categorical([text])}
    table = pd.DataFrame(columns, pd.Index([text], name=f"{text}!"))
    escaped = f"'{text}"
    assert export_rows(table, tmp_path) == [[f"{escaped}!", escaped, "category"], [escaped] * 3]
    assert table.iloc[0].tolist() == [text, text]


def test_numbers_and_other_text_are_unchanged(tmp_path):
    table = pd.DataFrame({-1: [-1.5, None], "mixed": [-2, "a=b"], "text": ["x", None]})
    expected = [["-1", "mixed", "text"], ["-1.5", "-2", "x"], ["", "a=b", ""]]
    assert export_rows(table, tmp_path) == expected


def test_every_header_level_stays_text(tmp_path):
    table = pd.DataFrame([[-1]], columns=pd.MultiIndex.from_tuples([("=a", "@b")]))
    assert export_rows(table, tmp_path) == [["'=a"], ["'@b"], ["-1"]]
