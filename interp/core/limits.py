"""Refusing what cannot work, before it starts."""

import contextlib
import difflib
import itertools
import re
import shutil
from collections.abc import Iterable, Iterator
from numbers import Integral
from pathlib import Path

import psutil
import torch

MAX_REPEATS = 10**6  # of any step or draw that a caller counts, training and sampling apart
PROC_CGROUP, CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# For each version of cgroups: its folder, and its names for the limit, the use and the file cache.
_CGROUP_NAMES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def require_memory(size: float, device: torch.device, what: str, way_out: str) -> None:
    """Raise MemoryError if `size` bytes do not fit in what is free on `device`."""
    if size < 2**26:
        return
    if device.type == "cuda":
        held = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        free = torch.cuda.mem_get_info(device)[0] + held
    else:
        free = max(0, min(psutil.virtual_memory().available, *_rlimit_room(), *_cgroup_room()))
    if size > free:
        raise MemoryError(
            f"{what} needs about {min(size, 1e30) / 1e9:,.1f} GB, but {free / 1e9:,.1f} GB is free "
            f"on {device}. {way_out}"
        )


def require_disk(size: float, folder: Path | str, what: str, way_out: str) -> None:
    """Raise OSError if `size` bytes do not fit on the disk that holds `folder`."""
    if size > (free := shutil.disk_usage(folder).free):
        raise OSError(
            f"{what} needs about {size / 1e9:,.1f} GB, but {free / 1e9:,.1f} GB is free "
            f"in {folder}. {way_out}"
        )


def _rlimit_room() -> Iterator[float]:
    """What `ulimit -v` and `ulimit -d` leave to this process."""
    yield float("inf")
    if hasattr(process := psutil.Process(), "rlimit"):
        for kind, used in ((psutil.RLIMIT_AS, "vms"), (psutil.RLIMIT_DATA, "data")):
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                yield limit - getattr(process.memory_info(), used)


def _cgroup_room() -> Iterator[int]:
    """What a container or a Slurm job leaves, by each group that this process is in."""
    groups = PROC_CGROUP.read_text() if PROC_CGROUP.exists() else ""
    for version, group in re.findall(r"(?m)^\d+:(|memory):/(.*)$", groups):
        limit, used, prefix = _CGROUP_NAMES[version]
        for level in (Path(group), *Path(group).parents):
            folder = CGROUPS / version / level
            with contextlib.suppress(OSError, ValueError):  # it is not mounted, or its limit is max
                room = int((folder / limit).read_text()) - int((folder / used).read_text())
                stats = (folder / "memory.stat").read_text()
                cache = re.findall(rf"(?m)^{prefix}(?:in)?active_file (\d+)$", stats)
                yield room + sum(map(int, cache))


def require_count(name: str, value: int, least: int = 1, most: int | None = None) -> None:
    """Require an integer of at least `least`, and of at most `most` if that is given."""
    if isinstance(value, bool) or not isinstance(value, Integral) or value < least:
        raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}")
    if most is not None and value > most:
        raise ValueError(f"{name} is {value:,}, and the limit is {most:,}.")


def listed[T](name: str, items: Iterable[T], most: int) -> list[T]:
    """The items as a list. More than `most` are refused before the rest is read."""
    if len(found := list(itertools.islice(items, most + 1))) > most:
        raise ValueError(f"{name} has too many entries: the limit is {most:,}.")
    return found


def unknown(what: str, name: object, known: Iterable[str]) -> ValueError:
    """The error for a name that is not among the `known` ones, with the likeliest meant."""
    known = list(known)
    name = name[:200] + "…" if isinstance(name, str) and len(name) > 200 else name
    if len(known) <= 16:
        return ValueError(
            f"There is no {what} {name!r}. Choose from: {', '.join(known) or 'none'}."
        )
    close = difflib.get_close_matches(str(name), known, n=4, cutoff=0)
    return ValueError(f"There is no {what} {name!r}. The closest are: {', '.join(close)}.")
