"""An operation at a small and a large size, beside a baseline that must give the same answer."""

import functools
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

import interp as ip
from benchmarks.timing import megabytes, timed
from interp.core.devices import pick

DEVICE = pick()
FAILED = "failed"  # the column that holds the error of a row that could not be measured


@functools.cache
def zoo(name):
    return ip.load(name, device=DEVICE)


def close(ours, theirs, atol=1e-3):
    torch.testing.assert_close(ours, theirs, atol=atol, rtol=1e-3, check_device=False)


def equal(ours, theirs):
    assert ours == theirs, f"{ours!r:.200} is not {theirs!r:.200}"


def failure(work):
    """The row for the exception that is being handled."""
    text = traceback.format_exc()
    traceback.print_exc()
    return {"work": work, FAILED: text.strip().splitlines()[-1][:200]}


def figure(value):
    """Three significant digits, without an exponent."""
    return f"{float(f'{value:.3g}'):,.10g}"


@dataclass
class Case:
    """`ours` and `theirs` are timed on `data(size)`, and `agree` gets their two answers."""

    work: str
    unit: str
    sizes: tuple
    ours: Callable
    data: Callable = lambda size: size
    baseline: str | None = None
    theirs: Callable | None = None
    agree: Callable = close
    target: str | None = None

    def times(self, size):
        given = self.data(size)
        times, answers = timed(*(partial(side, given) for side in (self.ours, self.theirs) if side))
        if self.theirs:
            self.agree(*answers)
        return times

    def row(self):
        """Each cell has a figure for each size."""
        ours, *theirs = zip(*map(self.times, self.sizes), strict=True)
        sizes = " / ".join(size if isinstance(size, str) else f"{size:,}" for size in self.sizes)
        line = {"work": self.work, "size": f"{sizes} {self.unit}".strip()}
        line |= {"ms": _cell(t * 1e3 for t in ours), "MB": _cell(map(megabytes, ours))}
        line |= {"runs": _cell(t.runs for t in ours), "target": self.target}
        for other in theirs:
            ratios = (t / own for t, own in zip(other, ours, strict=True))
            line |= {"baseline": self.baseline, "ratio": _cell(ratios)}
            line["baseline MB"] = _cell(map(megabytes, other))
        return line


def _cell(values):
    return " / ".join("?" if value is None else figure(value) for value in values)


def measure(cases):
    """A row for each case. One that fails does not stop the others."""
    for case in cases:
        try:
            yield case.row()
        except Exception:
            yield failure(case.work)
