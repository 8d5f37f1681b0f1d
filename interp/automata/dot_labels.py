"""The text inside DOT labels: escaping it, and splitting it where it is not escaped."""

import functools
import re

_TOKEN = re.compile(r"\\.|.", re.DOTALL)
_CONTROLS = {"\n": r"\n", "\r": r"\r", "\0": r"\0"}
_MEANINGS = {token: character for character, token in _CONTROLS.items()}


def quote(text: str, reserved: str = "") -> str:
    """Escape text for use between double quotes, so that `plain` gives it back."""
    pieces = []
    for i, character in enumerate(text):
        outer_space = character.isspace() and i in (0, len(text) - 1)
        special = outer_space or character in '\\"' + reserved
        pieces.append(_CONTROLS.get(character, "\\" * special + character))
    return "".join(pieces)


def split(label: str, separator: str) -> list[str]:
    """Split a label at a character, except where a backslash protects it."""
    parts = [""]
    for token in _TOKEN.findall(label):
        if token == separator or _MEANINGS.get(token) == separator:
            parts.append("")
        else:
            parts[-1] += token
    return parts


def halves(label: str) -> list[str]:
    """Split `input/output`. LearnLib's spaced slash, if there is just one, outranks the others."""
    return label.split(" / ") if label.count(" / ") == 1 else split(label, "/")


@functools.lru_cache(maxsize=1024)  # a few labels recur on every state
def plain(label: str) -> str:
    """Strip the spaces around a label and undo its escapes."""
    tokens = _TOKEN.findall(label.lstrip())
    while tokens and tokens[-1].isspace():
        tokens.pop()
    return "".join(_MEANINGS.get(t, t if t[-1].isalnum() else t[-1]) for t in tokens)


def looks_like_a_list(symbol: str) -> bool:
    """Whether a comma, bar or line break lies between other text and outside brackets."""
    outside = re.sub(r"\(.{0,200}?\)|\[.{0,200}?\]", "_", symbol)
    return bool(re.search(r"[^,|\s](?:\s*[,|]|[^\S\n]*\n)\s*[^,|\s]", outside))
