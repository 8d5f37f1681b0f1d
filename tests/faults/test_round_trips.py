"""What is written is what is read, for any content. DOT and patterns are under tests/automata."""

import csv
import json
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import interp as ip
from interp.activations.sites import SiteEntry
from interp.automata import checks
from interp.automata.dot_extent import check_extent
from interp.automata.graphviz import run_graphviz
from interp.tasks.corpus import entries
from interp.training.card import Card, TaskEntry

quick = settings(max_examples=25, deadline=None, derandomize=True, database=None)
LETTERS = st.sampled_from("ab1é漢 ,;|\t\"'\n")
CELLS = st.text(LETTERS, min_size=1, max_size=6).map(lambda text: f"x{text}x")
SAVING = {
    "delimiter": st.sampled_from(",;\t|"),
    "lineterminator": st.sampled_from(["\n", "\r\n"]),
    "quoting": st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
}


@pytest.fixture(scope="module")
def folder():
    with tempfile.TemporaryDirectory() as name:
        yield Path(name)


def as_csv(path, rows, dialect):
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, **dialect).writerows(rows)
    return path


@quick
@given(st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=4), st.fixed_dictionaries(SAVING))
def test_labelled_strings_in_csv_and_json(folder, rows, dialect):
    (folder / "a.json").write_text(json.dumps(rows))
    for path in (folder / "a.json", as_csv(folder / "a.csv", [("text", "label"), *rows], dialect)):
        assert [(entry.text, entry.label) for entry in entries(path)] == rows


@quick
@given(
    st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=2, max_size=5),
    st.fixed_dictionaries(SAVING),
    st.sampled_from(".,"),
)
def test_a_table_keeps_every_digit(folder, xs, dialect, decimal):
    rows = [(repr(x).replace(".", decimal), y) for y, x in enumerate(xs)]
    path = as_csv(folder / "a.csv", [("x", "y"), *rows], dialect)
    assert ip.tasks.Table.from_csv(path, "y", decimal=decimal).xs == tuple((x,) for x in xs)


@quick
@given(st.integers(0, 10**6), st.sampled_from(["\n", "\r\n"]))
def test_samples_in_yaos_and_flares_spelling(folder, seed, end):
    task = ip.tasks.Dyck(k=2, depth=3, length=12, complete=True)
    batch = task.sample(3, seed)
    words = [[t for t in task.labels(row) if t in "([])"] for row in batch.inputs]
    for name, spelling, last in (
        ("yao.txt", {"(": "(a", ")": "a)", "[": "(b", "]": "b)"}, ["END"]),
        ("main.tok", {"(": "(0", ")": ")0", "[": "(1", "]": ")1"}, []),
    ):
        lines = (" ".join([*map(spelling.get, word), *last]) + end for word in words)
        (folder / name).write_bytes("".join(lines).encode())
        read = task.read(folder / name)
        assert read.inputs[read.mask].equal(batch.inputs[batch.mask])


@quick
@given(
    st.text(),
    st.integers(0, 2**80),
    st.floats(1e-300, 1e300),
    st.lists(CELLS, min_size=1, max_size=3),
)
def test_the_description_of_a_run(folder, description, seed, lr, texts):
    task = ip.tasks.LabelledStrings([*texts, "x"], [0] * len(texts) + [1])
    card = Card(
        task=TaskEntry.of(task), description=description, seed=seed, recipe=ip.Recipe(lr=lr)
    ).stamped()
    (folder / "run.json").write_bytes(card.as_bytes())
    again = Card.read(folder / "run.json")
    assert again == card == again.stamped() and again.task.build() == task


@quick
@given(
    st.none()
    | st.integers()
    | st.lists(st.integers())
    | st.slices(9).filter(lambda s: (s.step or 1) > 0)
)
def test_the_positions_of_a_stored_site(positions):
    site = ip.Site("hook_embed", positions=positions)
    again = SiteEntry.model_validate_json(SiteEntry.of(site).model_dump_json()).build()
    assert again.positions == positions


NODES = st.sampled_from(["a", "b", '"c {"', "1.5", "é"])
ENDS = st.recursive(
    st.lists(NODES, min_size=1, max_size=3).map(",".join),
    lambda inner: st.builds(
        "{}{{{}}}".format,
        st.sampled_from(["", "subgraph ", "subgraph s "]),
        st.lists(st.lists(inner, min_size=1, max_size=2).map(" -> ".join), max_size=3).map(
            "; ".join
        ),
    ),
    max_leaves=8,
)


@quick
@given(st.lists(ENDS, min_size=2, max_size=3))
def test_no_graph_has_more_edges_than_the_count_before_parsing(ends):
    text = f'digraph {{ {" /* { */ -> ".join(ends)} [label="]"] }}'
    graph = json.loads(run_graphviz(text, "-Knop", "-Tdot_json").stdout)
    edges = len(graph.get("edges", []))
    check_extent(text)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ValueError, match="too large"):
        patch.setattr("interp.automata.dot_extent.MAX_STATES", 0)
        patch.setattr(checks, "MAX_TRANSITIONS", edges - 2)  # one edge may mark the start
        check_extent(text)
