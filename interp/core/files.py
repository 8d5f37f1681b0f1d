"""Where the package's own data lies, and reading files of a bounded size."""

import contextlib
import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

MAX_JSON_BYTES = 2**26


def shipped(name: str) -> Path:
    """The folder "models" or "notebooks": in the package in a wheel, beside it in a checkout."""
    package = Path(__file__).resolve().parents[1]
    return package / name if (package / name).is_dir() else package.parent / name


@contextlib.contextmanager
def naming(path: str | Path) -> Iterator[None]:
    """Put the file's name before any ValueError, so that its reader need not know it."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"Cannot read {path}. {error}") from None


def read_bytes(path: Path, limit: int) -> bytes:
    """The content of a file, unless it has more than `limit` bytes."""
    content = bytearray()
    if (size := path.stat().st_size) <= limit:
        with path.open("rb") as file:  # in pieces, since a pipe does not tell its size
            while len(content) <= limit and (piece := file.read(2**20)):
                content += piece
    if max(size, len(content)) > limit:
        raise ValueError(f"{path} is too large: the limit is {limit:,} bytes.")
    return bytes(content)


def read_text(path: Path, limit: int) -> str:
    """The text of a UTF-8 file of at most `limit` bytes, with "\\n" for every line end."""
    try:
        return io.TextIOWrapper(io.BytesIO(read_bytes(path, limit)), "utf-8-sig").read()
    except UnicodeDecodeError:
        raise ValueError(f"{path.name} is not UTF-8 text. Save it as UTF-8.") from None


def read_json(path: Path) -> Any:
    """The content of a JSON file, or an error that names the file."""
    content = read_bytes(path, MAX_JSON_BYTES)
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
