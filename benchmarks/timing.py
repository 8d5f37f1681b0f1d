"""Side-by-side wall time and peak memory, shared by every benchmark."""

import contextlib
import ctypes
import gc
import re
import statistics
import time
from pathlib import Path

import torch

LEAST_SECONDS = 0.4  # `timed` repeats a call until it has taken this long in all


class Time(float):
    """Seconds, with the `peak` bytes that the work added to what was in use, if that is known."""

    def __new__(cls, seconds, peak=None, runs=1):
        self = super().__new__(cls, seconds)
        self.peak, self.runs = peak, runs
        return self

    def __truediv__(self, other):
        """A share of the time, such as one step's, keeps the peak. A ratio has none."""
        share = float(self) / float(other)
        return share if isinstance(other, Time) else Time(share, self.peak, self.runs)


def high_water(process="self"):
    """The most bytes that a process has had resident, on Linux and while it lives."""
    with contextlib.suppress(OSError, TypeError):
        status = Path(f"/proc/{process}/status").read_text()
        return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024
    return None


def _mark():
    host = high_water()
    if host is None or not torch.cuda.is_initialized():
        return host
    return host + torch.cuda.max_memory_allocated()


def _reset_mark():
    """Hand freed memory back and lower the mark to what is in use. None if that cannot be done."""
    if torch.cuda.is_initialized():
        torch.cuda.reset_peak_memory_stats()
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL("libc.so.6").malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
        return _mark()
    return None


def _wait():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def _lap(work, weigh=False):
    """The time of one call, and its answer. A weighed call is slower, as its pages are new."""
    _wait()
    before = _reset_mark() if weigh else None
    gc.freeze()  # or a collection of all that was imported lands in some unlucky call
    start = time.perf_counter()
    answer = work()
    _wait()
    seconds = time.perf_counter() - start
    gc.unfreeze()
    return Time(seconds, None if before is None else max(0, _mark() - before)), answer


def _median(laps, weighed):
    return Time(statistics.median(laps), weighed.peak, len(laps))


def race(*contestants, rounds=7, warmup=1):
    """The median `Time` of each callable. They take turns, so that drift touches all alike.

    The peak is that of the last round, on the host and the GPU together.
    """
    for work in contestants * warmup:
        _lap(work)
    laps = [[_lap(work, left == 1)[0] for work in contestants] for left in range(rounds, 0, -1)]
    return [_median(times, times[-1]) for times in zip(*laps, strict=True)]


def timed(*contestants, seconds=LEAST_SECONDS, most=11):
    """Like `race`, but each runs until it has used `seconds`. Gives the times, then the answers.

    The first two runs are weighed, and count towards the median only if there are no others.
    """
    laps, answers = [[] for _ in contestants], [None] * len(contestants)
    for turn in range(most):
        for index, work in enumerate(contestants):
            if sum(laps[index]) < seconds:
                answers[index] = None
                lap, answers[index] = _lap(work, weigh=turn < 2)
                laps[index].append(lap)
    return [_median(times[2:] or times[-1:], times[:2][-1]) for times in laps], answers


def megabytes(seconds):
    peak = getattr(seconds, "peak", None)
    return None if peak is None else round(peak / 1e6, 1)


def row(work, baseline, theirs, ours, target=None):
    """One line of the benchmark table, from two times in seconds."""
    return {
        "work": work,
        "baseline": baseline,
        "baseline ms": round(theirs * 1e3, 2),
        "interp ms": round(ours * 1e3, 2),
        "ratio": round(theirs / ours, 1),
        "target": target,
        "baseline MB": megabytes(theirs),
        "interp MB": megabytes(ours),
    }
