"""Views and widgets, as far as the kernel's answer. `explorer` times the browser too."""

import itertools
import tempfile
from functools import partial
from pathlib import Path

import interp as ip
from benchmarks.cases import Case, measure, zoo


def shown(view):
    return view._repr_mimebundle_()


def cases(folder):
    run = zoo("dyck-yao")

    def text(length):
        return "([{}])()" * (length // 8)

    typed = partial(Case, unit="tokens", sizes=(64, 640), data=text)
    yield typed("attention, dyck-yao", ours=lambda given: shown(ip.attention(run, given)))
    yield typed("colored_tokens", ours=lambda given: shown(ip.colored_tokens(run, given)))
    yield typed("explore, opening", ours=lambda given: ip.explore(run, given).close())

    def moved(name, values, **controls):
        def opened(length):
            return ip.explore(run, text(length), **controls), itertools.cycle(values)

        return {"ours": lambda state: state[0].set(**{name: next(state[1])}), "data": opened}

    yield typed("explore, switching a head", **moved("off", [["L0H0"], ["L1H0"]]))
    everything = moved("head", ["L0H0", "L1H0"], lens=True, probe="top")
    yield typed("explore, enlarging a head, with the lens and probes", **everything)

    dyck = zoo("dyck")

    def patched(length):
        return ip.patch(dyck, dyck.task.pairs("top", 4, length=length))

    result = partial(Case, unit="positions", sizes=(12, 120), data=patched)
    yield result("a result's display", ours=shown)
    yield result("a result's plot", ours=lambda found: found.plot())
    for kind in ("png", "svg", "pdf", "html", "csv", "json"):
        path = folder / f"result.{kind}"
        yield result(f"a result, saved as {kind}", ours=lambda found, to=path: found.save(to))
    page = partial(ip.report, path=folder / "report.html")
    yield Case("report", "", ("linear-attention", "dyck"), page, zoo)


def run():
    with tempfile.TemporaryDirectory() as folder:
        yield from measure(cases(Path(folder)))
