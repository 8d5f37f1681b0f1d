"""What every kind of result promises. A new kind needs a line in `CASES`."""

import functools
import importlib
import inspect
import pkgutil
import re
import tempfile
from html.parser import HTMLParser
from xml.etree import ElementTree

import matplotlib
import pytest
import torch
from IPython.core.formatters import DisplayFormatter
from matplotlib.figure import Figure

import interp as ip
from interp.analysis import lm
from tests.analysis import test_lm_toys as toys
from tests.analysis.test_llc import bowl
from tests.views.awkward import ALL, NAMES, TINY, Awkward, tiny

run = tiny(Awkward())
batch, pairs, text = run.task.sample(96), run.task.pairs(ALL, n=8), [list(NAMES)]
SITE = "blocks.0.hook_resid_post"
machine = ip.Machine.from_table({state: {name: name for name in NAMES} for state in NAMES})
pcfg = ip.load("pcfg")
regression = ip.tasks.LinearRegression(d=2, points=4)


@functools.cache
def probe():
    return ip.probe(run, ALL, batch, SITE)


def extraction():
    built = ip.built.flipflop(ip.tasks.Automaton(machine, length=4))
    return ip.extract_automaton(built, symbols=1024)


def structural():
    dyck = tiny(ip.tasks.Dyck(k=2, depth=2, length=6))
    return ip.structural_probe(dyck, batch=dyck.task.sample(96), sites=SITE, rank=2)


def few_shot(analysis, **options):
    data = toys.data(yes=f"yes {ALL}")
    return analysis(toys.random_model(n_layers=1), data, shots=2, queries=8, **options)


def dynamics():
    trained = ip.train(Awkward(), TINY, steps=2, checkpoints=1, progress=False)
    return ip.over_checkpoints(trained, lambda each: each.evaluate(batch))


@functools.cache
def sweep():
    grid = {"model": {ALL: {}}, "seed": range(2)}
    with tempfile.TemporaryDirectory() as out:
        return ip.sweep(Awkward(), grid, out=out, model=TINY, steps=2, workers=0, progress=False)


# How to make each kind, and whether its figure then holds the awkward names.
CASES = {
    "Evaluation": (lambda: run.evaluate(batch), True),
    "Breakdown": (lambda: run.evaluate(batch).by(ALL), True),
    "AttentionView": (lambda: ip.attention(run, text, 0), True),
    "Arcs": (lambda: ip.attention(run, text, 0).arcs(), True),
    "ColoredTokens": (lambda: ip.colored_tokens(run, text), True),
    "Trace": (lambda: machine.trace(NAMES, NAMES[::-1]), True),
    "Probe": (probe, True),
    "Transfer": (lambda: probe().fitted().evaluate(run, batch), True),
    "PCA": (lambda: ip.pca(run, ALL, batch, SITE), True),
    "StructuralProbe": (structural, False),
    "Patching": (lambda: ip.patch(run, ip.Pairs(pairs.clean[:1], pairs.corrupt[:1])), True),
    "Ablation": (lambda: ip.ablate(run, batch=batch), True),
    "Erasure": (lambda: ip.erase(run, ALL, SITE, batch), True),
    "Steering": (lambda: ip.steer(run, probe().fitted(), toward="$x$", batch=batch), True),
    "Interchange": (lambda: ip.interchange(run, pairs, probe().fitted()), False),
    "Circuit": (lambda: ip.find_circuit(run, pairs), False),
    "Lens": (lambda: ip.logit_lens(run, text), True),
    "Attribution": (lambda: ip.attribute(run, batch), False),
    "HeadScores": (lambda: ip.head_scores(run, batch), True),
    "Composition": (lambda: ip.composition(run), False),
    "Extraction": (extraction, False),  # its diagram is a picture: see automata/test_diagram.py
    "Failures": (lambda: ip.find_failures(run, 8, tokens=2**10), False),
    "Report": (lambda: ip.icl.compare(ip.learners.OLS(), regression, max_steps=1, n=32), False),
    "Curves": (lambda: ip.icl.curves(ip.learners.OLS(), regression, n=32), False),
    "Layers": (lambda: ip.icl.layers(tiny(regression), n=32), False),
    "WeightProducts": (lambda: ip.icl.weight_products(ip.load("linear-attention"), n=64), False),
    "Dynamics": (dynamics, True),
    "Fourier": (lambda: ip.fourier(tiny(ip.tasks.ModularAddition(p=7)), [1]), False),
    "LearningCoefficient": (lambda: ip.llc(bowl, torch.zeros(4), steps=20), False),
    "LLCSweep": (lambda: ip.llc_sweep(bowl, torch.zeros(4), steps=20), False),
    "ParseProbe": (lambda: ip.parse_probe(pcfg, batch=pcfg.task.sample(60), sites=SITE), False),
    "MaskedPrediction": (
        lambda: ip.masked_prediction(pcfg, pcfg.task.sample(16), windows=[1]),
        False,
    ),
    "Sweep": (sweep, True),
    "Spread": (lambda: sweep().scores, True),
    "Accuracy": (lambda: few_shot(lm.accuracy), False),
    "Comparison": (lambda: few_shot(lm.compare, learning_rate=0.1), False),
    "OrderSensitivity": (
        lambda: few_shot(lm.order_sensitivity, learning_rate=0.1, orders=2),
        False,
    ),
    "DualForm": (lambda: few_shot(lm.dual_form), False),
    "InductionHeads": (lambda: lm.induction_heads(toys.induction(), length=8), False),
}


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.ends, self.text = [], [], ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_endtag(self, tag):
        self.ends.append(tag)

    def handle_data(self, data):
        self.text += data


def test_every_kind_has_a_case():
    for module in pkgutil.walk_packages(ip.__path__, "interp."):
        if module.name.startswith(("interp.analysis", "interp.training", "interp.views")):
            importlib.import_module(module.name)

    def leaves(kind):
        below = [each for each in kind.__subclasses__() if each.__module__.startswith("interp.")]
        return [leaf for each in below for leaf in leaves(each)] or [kind]

    assert {kind.__name__ for kind in leaves(ip.Result) if not inspect.isabstract(kind)} == {*CASES}


@pytest.mark.parametrize("kind", CASES)
def test_it_displays_saves_takes_axes_and_shows_text_as_typed(kind, tmp_path):
    make, named = CASES[kind]
    result = make()
    assert type(result).__name__ == kind and len(result.table) and result.settings
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        settings = dict(matplotlib.rcParams.copy())

        shown = DisplayFormatter().format(result)[0]
        page = Page(shown.get("text/html", ""))
        assert "image/png" in shown or "img" in page.tags or ALL in page.text
        assert not {"script", "bos"} & {*page.tags, *page.ends} and result.summary in page.text
        assert "</script" not in shown.get("application/javascript", "")

        for suffix, start in {"pdf": b"%PDF", "png": b"\x89PNG", "svg": b"<?xml"}.items():
            assert result.save(tmp_path / f"it.{suffix}").read_bytes().startswith(start)
        drawn = " ".join(ElementTree.parse(tmp_path / "it.svg").getroot().itertext())
        assert not named or all(name in drawn for name in NAMES)

        figure = Figure()
        try:
            result.plot(ax=(axes := [figure.subplots()])[0])
        except ValueError as error:
            figure = Figure()
            axes = figure.subplots(1, int(re.search(r"needs (\d+) axes", str(error))[1]))
            assert result.plot(ax=axes) is figure
        assert all(ax.has_data() or ax.texts for ax in axes)
        assert dict(matplotlib.rcParams.copy()) == settings
