"""Files of strings, with or without a label for each."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

from interp.tasks.abbadingo import parse_abbadingo
from interp.tasks.entries import Entry
from interp.tasks.labels import SPREADSHEET_ERROR, expand_exponent, is_boolean_or_integer
from interp.tasks.sheet import Column, Sheet, read_text
from interp.tasks.summary_rows import reject_label_summaries

LABEL = "label"  # the hidden variable that holds a whole string's label
TEXT_NAMES = ("text", "string", "sequence", "input")
LABEL_NAMES = ("label", "class", "target")


def entries(path: Path, text: Column | None = None, label: Column | None = None) -> list[Entry]:
    """The strings in a FLaRe directory, a CSV file, a JSON list or a text file."""
    corpus = _read_any_format(path, text, label)
    labels = {raw: expand_exponent(raw) for raw in {entry.label for entry in corpus} if raw}
    if all(raw == expanded for raw, expanded in labels.items()):
        return corpus
    return [entry._replace(label=entry.label and labels[entry.label]) for entry in corpus]


def _read_any_format(path: Path, text: Column | None, label: Column | None) -> list[Entry]:
    if path.suffix.lower() == ".csv" or (text, label) != (None, None):
        return _csv(path, text, label)
    if path.is_dir() or path.name == "main.tok":
        return _flare(path if path.is_dir() else path.parent)
    if path.suffix.lower() == ".json":
        return _json(path)
    return _read_text_corpus(path)


def _read_text_corpus(path: Path) -> list[Entry]:
    """Plain lines, Abbadingo, "string<tab>label" lines, or a tab-separated table with a header."""
    numbered_lines = enumerate(read_text(path).split("\n"), 1)
    lines = {number: line for number, line in numbered_lines if line.strip()}
    if not lines:
        return []
    first_cells = [cell.casefold() for cell in _split_at_tabs(next(iter(lines.values())))]
    has_header = len(first_cells) > 1 and not set(first_cells).isdisjoint(TEXT_NAMES)
    is_data_row = len(first_cells) == 2 and is_boolean_or_integer(first_cells[1])
    if not is_data_row and (has_header or path.suffix.lower() == ".tsv"):
        return _csv(path, None, None)
    located_lines = [(f"line {number}", line.strip()) for number, line in lines.items()]
    if (abbadingo_entries := parse_abbadingo(located_lines)) is not None:
        return abbadingo_entries
    # A few tabs that no label follows are only whitespace between symbols.
    tabbed_rows = [_split_at_tabs(line) for line in lines.values() if "\t" in line.rstrip()]
    has_two_columns = 2 * sum(len(row) == 2 and bool(row[0]) for row in tabbed_rows) > len(lines)
    if has_two_columns or any(_has_label(row) for row in tabbed_rows):
        return _parse_tab_separated(lines)
    return [Entry(location, line) for location, line in located_lines]


def _split_at_tabs(line: str) -> list[str]:
    """The stripped cells of a line. Quotes are part of a string unless every cell is quoted."""
    cells = [cell.strip() for cell in line.rstrip().split("\t")]
    if all(len(cell) > 1 and cell[0] == cell[-1] == '"' for cell in cells):
        return [cell[1:-1].replace('""', '"') for cell in cells]
    return cells


def _has_label(cells: list[str]) -> bool:
    return bool(cells[0]) and any(map(is_boolean_or_integer, cells))


def _parse_tab_separated(lines: dict[int, str]) -> list[Entry]:
    """A string, a tab and a label on each line, as in MLRegTest. The string may be empty."""
    rows = [(number, _split_at_tabs(line)) for number, line in lines.items()]
    for number, cells in rows:
        if len(cells) != 2:
            raise ValueError(
                f"Line {number} is {lines[number]!r:.60}, but in a file with tabs every line must "
                "be a string, one tab and a label. Separate symbols with spaces or, for other "
                "columns, pass text=... and label=... as names or as numbers from 0."
            )
    texts, labels = ([cells[column] for _, cells in rows] for column in (0, 1))
    reject_label_summaries(rows, labels)
    label_counts = Counter(labels)
    if len(label_counts) > max(2, len(set(texts))):
        raise ValueError(
            f"The second column has {len(label_counts):,} distinct values and the first only "
            f"{len(set(texts)):,}. If the label comes first, pass text=1, label=0."
        )
    if _is_header_label(labels[0], label_counts):
        raise ValueError(
            f"Line {rows[0][0]} looks like a header: only it has the label {labels[0]!r:.40}. "
            f"Pass text={texts[0]!r:.40}, label={labels[0]!r:.40} or, if it is an example, "
            "text=0, label=1."
        )
    return [Entry(f"line {number}", text, label) for number, (text, label) in rows]


def _is_header_label(label: str, label_counts: Counter[str]) -> bool:
    other_counts = {name: count for name, count in label_counts.items() if name != label}
    if label_counts[label] > 1 or is_boolean_or_integer(label) or not other_counts:
        return False
    all_recur = len(other_counts) > 1 and min(other_counts.values()) > 1
    return all_recur or all(map(is_boolean_or_integer, other_counts))


def _csv(path: Path, text: Column | None, label: Column | None) -> list[Entry]:
    """A column that is not given is looked for under its usual names."""
    sheet = Sheet.read(path, TEXT_NAMES if text is None else [text])
    text = next(filter(sheet.has, TEXT_NAMES)) if text is None else text
    label = next(filter(sheet.has, LABEL_NAMES), None) if label is None else label
    if label is None and sum(map(bool, sheet.header)) > 1:
        raise ValueError(f"Say which column has the labels, label=...: {', '.join(sheet.header)}.")
    texts = sheet.cells(text, blanks=True)
    for (line, _), string in zip(sheet.rows, texts, strict=True):
        if SPREADSHEET_ERROR.fullmatch(string) and string.strip("#"):
            raise ValueError(
                f"Line {line} has the spreadsheet error {string!r} for {text!r}. Restore the "
                "string, and format the column as text."
            )
    if label is not None:
        reject_label_summaries(sheet.rows, sheet.cells(label, blanks=True))
    labels = [None] * len(texts) if label is None else sheet.cells(label)
    rows = zip(sheet.rows, texts, labels, strict=True)
    return [Entry(f"line {row[0]}", string, name) for row, string, name in rows]


def _lines(path: Path) -> list[Entry]:
    lines = read_text(path).removesuffix("\n").split("\n")
    return [Entry(f"line {number}", line.strip()) for number, line in enumerate(lines, 1)]


def _flare(folder: Path) -> list[Entry]:
    """In main.tok an empty line is the empty string, so the labels say where the file ends."""
    if not (folder / "main.tok").exists():
        raise ValueError("A folder must hold main.tok, as FLaRe's do.")
    strings = _lines(folder / "main.tok")
    if not (folder / "labels.txt").exists():
        return strings
    labels = read_text(folder / "labels.txt").split()
    if len(strings) < len(labels) or any(entry.text for entry in strings[len(labels) :]):
        raise ValueError(
            f"main.tok has {len(strings):,} lines, but labels.txt has {len(labels):,} labels."
        )
    return [entry._replace(label=label) for entry, label in zip(strings, labels, strict=False)]


def _json(path: Path) -> list[Entry]:
    try:
        items = json.loads(read_text(path))
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"It is not valid JSON: {error}.") from None
    if not isinstance(items, list):
        raise ValueError("It must hold a list of strings, or of [string, label] pairs.")
    found = [_item(f"entry {number}", item) for number, item in enumerate(items, 1)]
    for entry in found:
        if (entry.label is None) != (found[0].label is None):
            raise ValueError(f"Only one of entry 1 and {entry.location} has a label.")
    return found


def _item(place: str, item: Any) -> Entry:
    match item:
        case str():
            return Entry(place, item)
        case [str() | list() as text, str() | int() | float() as label]:
            return Entry(place, text, str(label))
    raise ValueError(f"{place.capitalize()} must be a string or [string, label], not {item!r:.80}.")
