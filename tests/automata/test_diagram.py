import io
from xml.etree import ElementTree

import numpy as np
import pytest
from IPython.core.formatters import DisplayFormatter
from matplotlib.colors import to_rgb
from PIL import Image

import interp as ip
from interp.automata import Machine, catalogue
from interp.views import graph_artist
from interp.views.machine_diagram import draw
from interp.views.style import COLOURS

SVG = "{http://www.w3.org/2000/svg}"


def shown(machine):
    return DisplayFormatter().format(machine)[0]


def groups(machine, role):
    root = ElementTree.fromstring(shown(machine)["image/svg+xml"])
    return [g for g in root.iter(SVG + "g") if g.get("class") == role]


def texts(group):
    return [text.text for text in group.iter(SVG + "text")]


def test_states_arrows_and_accepting_rings():
    machine = catalogue("tomita-2")
    rings = {texts(g)[0]: len(g.findall(SVG + "ellipse")) for g in groups(machine, "node")[1:]}
    assert rings == {"0": 2, "1": 1, "2": 1}
    labels = sorted(label for g in groups(machine, "edge") for label in texts(g))
    assert labels == ["0", "0", "0, 1", "1", "1"]


@pytest.mark.parametrize(
    "text", ["<b>", "</svg><script>x</script>", "&amp;", r"\N", 'a"b', "end\\", "{a|b}", "$x$"]
)
def test_names_stay_text(text):
    table = {text: {text: text}}
    mealy = Machine.from_table(table, edge_outputs=table)
    assert texts(groups(mealy, "edge")[-1]) == [f"{text} / {text}"]
    moore = Machine.from_table(table, outputs=[text])
    assert texts(groups(moore, "node")[-1]) == [text, f"→ {text}"]


def test_a_big_machine_shows_a_summary():
    assert shown(catalogue("S5")) == {
        "text/plain": "<Machine: 120-state semiautomaton over '0' '1' '2'>"
    }


def test_saving_pictures(tmp_path):
    for suffix, mark in (("svg", b"<svg"), ("pdf", b"%PDF"), ("PNG", b"PNG")):
        catalogue("parity").write(tmp_path / f"m.{suffix}")
        assert mark in (tmp_path / f"m.{suffix}").read_bytes()[:400]
    with pytest.raises(ValueError, match="at most 128 states"):
        catalogue("S6").write(tmp_path / "big.svg")


def get_pixels(machine):
    return np.asarray(Image.open(io.BytesIO(draw(machine, "png"))).convert("RGB")) / 255


def test_png_has_one_colour_per_symbol_and_an_empty_margin():
    pixels = get_pixels(catalogue("parity"))
    counts = [(np.abs(pixels - to_rgb(colour)).max(2) < 0.1).sum() for colour in COLOURS[:3]]
    assert counts[0] > 50 and counts[1] > 50 and counts[2] == 0
    assert pixels[[0, -1]].min() == pixels[:, [0, -1]].min() == 1


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["$x$", "a\\", '<b>"&amp;', "é→ε", "中"])
def test_png_draws_names_literally(name, monkeypatch):
    labels, make_text_path = [], graph_artist._make_text_path
    monkeypatch.setattr(
        graph_artist, "_make_text_path", lambda text: labels.append(text) or make_text_path(text)
    )
    get_pixels(Machine.from_table({name: {"a": name}}))
    has_glyphs = all(map(graph_artist.find_font_family, name))
    assert labels == ["a", name if has_glyphs else r"\u4e2d"]


def test_figures_contain_the_diagram_as_vectors(tmp_path):
    path = catalogue("tomita-3").trace("101").save(tmp_path / "trace.svg")
    assert "<image" not in path.read_text() and "GraphArtist" in path.read_text()


def marked(trace):
    """The arrows drawn in each colour of a path, by the states that they join."""
    root = ElementTree.fromstring(draw(trace.machine, "svg", trace._walk()))
    arrows = {}
    for group in root.iter(SVG + "g"):
        if group.get("class") == "edge":
            ends = tuple(sorted(group.find(SVG + "title").text.split("->")))
            arrows.setdefault(group.find(SVG + "path").get("stroke").upper(), []).append(ends)
    return [sorted(arrows.get(colour, [])) for colour in COLOURS[:2]]


def test_a_path_is_marked_as_far_as_the_model_keeps_to_it():
    machine = catalogue("C5")
    trace = machine.trace("1111", [1, 2, 0, 4])
    assert trace.leaves_at == 2 and "answers 0 instead of 3" in trace.summary
    assert marked(trace) == [[("0", "1"), ("1", "2"), ("2", "3")], [("0", "2")]]
    assert marked(machine.trace("10")) == [[("0", "1"), ("1", "1")], []]
    accepting = catalogue("tomita-2").trace("11", ["reject", "accept"])
    assert marked(accepting)[1] == [("1", "model")]


def test_a_run_leaves_the_path_where_it_is_first_wrong():
    task = ip.tasks.Automaton("C3", length=12)
    word, right = "110100111010", ip.built.counter(task)
    assert task.machine.trace(word, right).leaves_at is None
    batch, wrong = task.encode([word]), right.untrained()
    errors = wrong.outputs(batch).argmax(2) != batch.targets
    assert task.machine.trace(word, wrong).leaves_at == errors[0].nonzero()[0]
    pad = ip.load("parity-scratchpad")
    assert pad.task.machine.trace("1101", pad).table["model"].tolist() == list("1001")


def test_a_big_machine_shows_only_the_end_of_the_path():
    trace = catalogue("S6").trace("12" * 50)
    assert "at most 6 steps" in trace.summary and 0 < len(marked(trace)[0]) <= 6
    assert "of 100" in trace.plot().axes[1].get_xlabel()


@pytest.mark.parametrize(
    ("word", "model", "reason"),
    [("", None, "empty"), ("12", None, "'2' at position 1"), ("11", [1], "as many answers")],
)
def test_a_bad_trace_names_its_cause(word, model, reason):
    with pytest.raises(ValueError, match=reason):
        catalogue("parity").trace(word, model)
