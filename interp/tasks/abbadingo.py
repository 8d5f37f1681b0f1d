"""The formats of the Abbadingo and PAutomaC automaton-learning competitions.

The header is "string_count alphabet_size". Each line of Abbadingo is "label length symbols...",
where the label -1 means unknown. PAutomaC has the same lines without the label.
"""

import re
from collections.abc import Sequence

from interp.tasks.entries import Entry

_HEADER = re.compile(r"(\d{1,12})\s+(\d{1,12})")


def parse_abbadingo(lines: Sequence[tuple[str, str]]) -> list[Entry] | None:
    """The entries of non-empty (location, text) lines, or None if they have another format."""
    header = _HEADER.fullmatch(lines[0][1].strip())
    if header is None or max(map(int, header.groups())) < 2:  # "1 0" is a string of bits
        return None
    string_count = int(header[1])
    rows = [(location, text.split()) for location, text in lines[1:]]
    match_counts = {
        length_index: sum(_has_length(fields, length_index) for _, fields in rows)
        for length_index in (1, 0)
    }
    length_index = max(match_counts, key=match_counts.__getitem__)
    if 2 * match_counts[length_index] <= len(rows):
        return None
    if len(rows) != string_count and all(len(fields) <= 2 for _, fields in rows):
        return None  # pairs of numbers, like the first line
    for location, fields in rows:
        if not _has_length(fields, length_index):
            layout = "label length symbols..." if length_index else "length symbols..."
            raise ValueError(
                f"{location.capitalize()} is {' '.join(fields)!r:.60}, but each line of this "
                f'Abbadingo-style file must be "{layout}", with that many symbols.'
            )
    if len(rows) != string_count:
        raise ValueError(
            f"The Abbadingo header on {lines[0][0]} announces {string_count:,} strings, but "
            f"{len(rows):,} follow. Restore the missing lines, or correct the header."
        )
    unlabelled = [location for location, fields in rows if fields[0] in ("-1", "?")]
    if length_index == 0 or len(unlabelled) == len(rows):
        return [Entry(location, fields[length_index + 1 :]) for location, fields in rows]
    if unlabelled:
        raise ValueError(
            f"The label of {unlabelled[0]} means unknown in the Abbadingo format (-1 or ?), but "
            "other lines have labels. Remove the line, or write 0 for a rejected string."
        )
    return [Entry(location, fields[2:], fields[0]) for location, fields in rows]


def _has_length(fields: list[str], length_index: int) -> bool:
    return fields[length_index : length_index + 1] == [str(len(fields) - length_index - 1)]
