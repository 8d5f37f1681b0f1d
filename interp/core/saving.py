"""Writing files so that a crash or a full disk leaves the old ones or the new ones, never a mix.

Files that belong together are written into the hidden folder `.saving`. Renaming that to `.saved`
is the one step that makes them count. They then move to their places, and until the last has
moved, `latest` finds each. The next writer completes a move that was cut short.
"""

import contextlib
import errno
import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock

DRAFT, COMPLETE, LOCK = ".saving", ".saved", ".lock"
_TRIES = 20


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold the only right to write in a folder. It ends with the process, however that ends."""
    lock = filelock.FileLock(folder / LOCK)
    with contextlib.ExitStack() as stack:
        with _explained(folder):
            folder.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(filelock.Timeout):
                stack.enter_context(lock.acquire(blocking=False))
        if not lock.is_locked:
            raise BlockingIOError(f"Another process is writing in {folder}.")
        with _explained(folder):
            _settle(folder)
        yield


@contextlib.contextmanager
def together(folder: Path) -> Iterator[Path]:
    """An empty folder whose files replace their namesakes in the `locked` one: all, or none."""
    draft = folder / DRAFT
    try:
        with _explained(folder):
            _settle(folder)
            draft.mkdir()
            yield draft
            for path in [*draft.iterdir(), draft]:
                _sync(path)
            draft.rename(folder / COMPLETE)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    _settle(folder)


def latest(path: Path) -> Path:
    """Where the newest complete version is of a file that was written `together` with others."""
    waiting = path.parent / COMPLETE / path.name
    return waiting if waiting.exists() else path


def steadily[T](card: Path, read: Callable[[], T]) -> T:
    """What `read` finds in a folder, with no save in the meantime. Every save replaces `card`."""

    def version() -> tuple[int, int] | None:
        for path in (card.parent / COMPLETE / card.name, card):
            with contextlib.suppress(OSError):
                return (facts := path.stat()).st_ino, facts.st_mtime_ns
        return None

    for _ in range(_TRIES):
        before, moving = version(), (card.parent / COMPLETE).exists()
        try:
            found = read()
        except (OSError, ValueError):
            if version() == before and not moving:
                raise
        else:
            if version() == before:
                return found
    if version() == before:
        return read()
    raise BlockingIOError(f"Another process keeps replacing the files in {card.parent}.")


def write_file(path: Path, content: bytes | str) -> None:
    """Replace one file in a single step. Text is written as UTF-8."""
    content = content.encode() if isinstance(content, str) else content
    with _explained(path):
        if path.exists() and not path.is_file():  # a pipe or a device must stay one
            path.write_bytes(content)
            return
        if path.exists() and not os.access(path, os.W_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        target = path.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = target.with_name(f".{secrets.token_hex(4)}.part")
        try:
            draft.write_bytes(content)
            _sync(draft)
            if target.exists():
                shutil.copymode(target, draft)
            draft.replace(target)
        finally:
            with contextlib.suppress(OSError):
                draft.unlink()


def _settle(folder: Path) -> None:
    """Finish a save that had come to count, and drop one that had not."""
    if (complete := folder / COMPLETE).exists():
        _sync(folder)
        for path in sorted(complete.iterdir(), key=lambda path: path.suffix == ".json"):
            path.replace(folder / path.name)
        complete.rmdir()
    if (folder / DRAFT).exists():
        shutil.rmtree(folder / DRAFT)


def _sync(path: Path) -> None:
    """Wait until the disk has it. Only then is it certain that there was room."""
    is_folder = path.is_dir()  # which Windows and some network drives cannot sync
    with contextlib.suppress(OSError) if is_folder else contextlib.nullcontext():
        handle = os.open(path, os.O_RDONLY if is_folder else os.O_WRONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)


@contextlib.contextmanager
def _explained(path: Path) -> Iterator[None]:
    """Name the user's path in the system's errors, and not a hidden file."""
    try:
        yield
    except OSError as error:
        if error.errno is None:
            raise
        reason = "a file has that name" if error.errno == errno.EEXIST else error.strerror
        message = f"Cannot write {path}: {reason}. What it held is unchanged."
        raise OSError(error.errno, message) from None
