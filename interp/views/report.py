"""One self-contained page about a run."""

import html
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from interp.activations.edges import Graph, transformer
from interp.analysis import icl
from interp.analysis.circuits import find_circuit
from interp.analysis.entry import validate_arguments
from interp.analysis.icl.curves import FewShot
from interp.analysis.metric import require_pairs
from interp.analysis.probes.probe import probe
from interp.analysis.reading import head_scores
from interp.core.limits import require_count
from interp.core.progress_bar import tqdm
from interp.core.result import Result
from interp.core.saving import write_file
from interp.tasks import Pairs, Regression
from interp.tasks.renumbered import name_of, plain
from interp.training import Run
from interp.training.run import require_run
from interp.views.attention import attention
from interp.views.style import png_base64

PROBE_ROWS = 8000
SHORT = 32  # the length of the pairs, and of the example of attention
EXACT_EDGES = 1000  # a model with more has its edges ranked by gradients
REFUSALS = (ValueError, NotImplementedError, MemoryError)  # how an analysis declines

Parts = Iterator[tuple[str, Callable[[], str]]]  # a heading, and what makes its HTML


class _NotApplicable(Exception):
    """A whole section has nothing to say about this run."""


@validate_arguments()
def report(
    run: Run, path: str | Path = "report.html", *, pairs: Pairs | None = None, seed: int = 0
) -> Path:
    """Write the run's scores, probes, heads, circuit and in-context verdict as one HTML page.

    The page needs no network and no kernel. A section that does not apply says why. The circuit
    is found on `pairs`, by default the task's own for each variable that has some.

    >>> import interp as ip
    >>> report(ip.load("dyck"), "report.html")  # doctest: +SKIP
    """
    require_run(run, "report")
    require_count("seed", seed, least=0)
    if pairs is not None:
        require_pairs(pairs)
    path = Path(path).expanduser()
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise ValueError(f"A report is one .html file, so it cannot be written to {path}.")
    path.parent.mkdir(parents=True, exist_ok=True)
    sections = {
        "Scores": _scores(run, seed),
        "Probes": _probes(run, seed),
        "Heads": _heads(run, seed),
        "Circuit": _circuit(run, pairs, seed),
        "In-context learning": _in_context(run, seed),
    }
    names = tqdm(sections, "Report", leave=False, delay=5, unit="section")
    body = "\n".join(_section(name, sections[name]) for name in names)
    title = html.escape(run.description or name_of(run.task))
    links = "".join(f'<a href="#{_anchor(name)}">{name}</a>' for name in sections)
    style = Path(__file__).with_suffix(".css").read_text(encoding="utf-8")
    write_file(
        path,
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f'<link rel="icon" href="data:,">\n<title>{title}</title>\n<style>{style}</style>\n'
        f"<header><h1>{title}</h1>{run._repr_html_()}</header>\n<nav>{links}</nav>\n{body}\n"
        f"<footer>Measured on the task's samples with seed {seed}.</footer>\n</html>\n",
    )
    return path


def _anchor(name: str) -> str:
    return name.lower().replace(" ", "-")


def _section(name: str, parts: Parts) -> str:
    content = []
    try:
        for heading, make in parts:
            content.append(heading and f"<h3>{html.escape(heading)}</h3>")
            try:
                content.append(make())
            except REFUSALS as reason:
                content.append(_note("Not measured", reason))
    except _NotApplicable as reason:
        content.append(_note("Does not apply", reason))
    return f'<section id="{_anchor(name)}"><h2>{name}</h2>\n{"".join(content)}</section>'


def _note(label: str, reason: Exception) -> str:
    return f'<p class="note"><b>{label}.</b> {html.escape(str(reason))}</p>'


def _shown(analysis: Callable[..., Result], *arguments: object, **options: object) -> str:
    return analysis(*arguments, **options)._html()


def _scores(run: Run, seed: int) -> Parts:
    yield "", lambda: _shown(run.evaluate, run.sample(seed=seed))
    if run.step:
        picture = png_base64(run.plot())
        yield "Training", lambda: f'<img src="data:image/png;base64,{picture}" alt="Training loss">'


def _probes(run: Run, seed: int) -> Parts:
    if not run.task.variables:
        kind = name_of(run.task)
        raise _NotApplicable(f"{kind} declares no hidden variables: define `variables` on it.")
    for name, variable in run.task.variables.items():
        heading = f"{name}: {variable.description}" if variable.description else name
        yield heading, partial(_shown, probe, run, name, max_rows=PROBE_ROWS, seed=seed)


def _require_transformer(run: Run) -> None:
    try:
        transformer(run.model, "This section")
    except ValueError as reason:
        raise _NotApplicable(reason) from None


def _heads(run: Run, seed: int) -> Parts:
    _require_transformer(run)
    yield "", partial(_shown, head_scores, run, seed=seed)
    example = run.task.sample(1, seed)
    if run.model.config.causal:  # then the rest of the input changes nothing
        example = example.map(lambda tensor: tensor[:, :SHORT])
    heading = "Attention on one sample" + ", at its start" * run.model.config.causal
    yield heading, partial(_shown, attention, run, example)


def _circuit(run: Run, pairs: Pairs | None, seed: int) -> Parts:
    _require_transformer(run)
    small = Graph(run.model.config).exists.sum() <= EXACT_EDGES
    find = partial(_shown, find_circuit, run, method="exact" if small else "gradients", seed=seed)
    if pairs is not None:
        yield "On the given pairs", partial(find, pairs)
        return
    for variable, own in _own_pairs(run, seed).items():
        yield f"{variable}, on pairs of length {own.clean.shape[1]}", partial(find, own)


def _own_pairs(run: Run, seed: int) -> dict[str, Pairs]:
    """The task's pairs by variable, short ones if it can make them, and no set twice."""
    task, way_out = run.task, "pass your own, as in ip.report(run, pairs=ip.Pairs(clean, corrupt))"
    if not task.defines("draw_pairs") or not task.variables:
        raise _NotApplicable(
            f"{name_of(task)} has no minimal pairs: define `variables` and "
            f"`draw_pairs` on it, or {way_out}."
        )
    length = dict(plain(task)).get("length")
    long = run.model.config.causal and isinstance(length, int) and length > SHORT
    found: dict[str, Pairs] = {}
    reasons = []
    for variable in task.variables:
        for length in [SHORT, None] if long else [None]:
            try:
                pairs = task.pairs(variable, seed=seed, length=length)
            except REFUSALS as reason:
                reasons.append(reason)
                continue
            if not any(pairs.corrupt.equal(other.corrupt) for other in found.values()):
                found[variable] = pairs
            break
    if not found:
        raise _NotApplicable(f"The task gave no pairs, so {way_out}. {reasons[0]}")
    return found


def _in_context(run: Run, seed: int) -> Parts:
    if isinstance(plain(run.task), FewShot) and not isinstance(run.task, Regression):
        title = "Accuracy against the number of examples"
        yield title, partial(_shown, icl.curves, run, n=256, seed=seed)
        return
    if not isinstance(run.task, Regression):
        raise _NotApplicable(
            "The comparison with gradient descent needs an in-context regression task, and "
            f"{name_of(run.task)} is not one."
        )
    yield "Is it gradient descent?", partial(_shown, icl.compare, run, seed=seed)
    yield "Error against the number of examples", partial(_shown, icl.curves, run, seed=seed)
