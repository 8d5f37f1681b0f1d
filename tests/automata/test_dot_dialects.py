"""DOT as people and other tools write it: the right machine, or an error that names the cause."""

import unicodedata

import pytest

from interp.automata import Machine

EVEN_LENGTH = Machine.from_regex("(00)*")
CYCLE = 'p [shape=doublecircle]; p -> q [label="0"]; q -> p [label="0"];'
POINT_START = "digraph { i [shape=point]; i -> p;"


def format_self_loops(*labels):
    return " ".join(f'p -> p [label="{label}"];' for label in labels)


@pytest.mark.parametrize(
    "marker",
    [
        '"" [shape=none]; "" -> p;',
        '"" -> p;',
        '" " -> p;',
        "start -> p;",
        'starting_p [shape=None, label="", height=0, width=0]; starting_p -> p;',
        'x [label=""]; x -> p;',
        'x [shape=point]; x -> p [label="start"];',
        "dummy [style=invis]; dummy -> p;",
        "x [shape=point]; p -> x [dir=back];",
        'x [shape=point]; x -> p; legend [shape=plaintext, label="Even"];',
    ],
)
def test_start_markers(read, marker):
    machine = read(marker + CYCLE, head="digraph {")
    assert machine.state_names == ("p", "q") and machine.counterexample(EVEN_LENGTH) is None


def test_a_state_or_symbol_may_be_named_start(read):
    machine = read(
        "i [shape=point]; i -> start; start -> p [label=start]; p [peripheries=2]", "digraph {"
    )
    assert machine.accepts(["start"]) and not machine.accepts(["start", "start"])


@pytest.mark.parametrize(
    "head",
    [
        "/* exported */ strict digraph",
        "/* strict digraph\n*/ // a\n# 1\nSTRICT /* b */ DiGraph",
        "strict\ndigraph",
    ],
)
def test_a_strict_graph_keeps_parallel_edges(read, head):
    assert read(format_self_loops("0", "1"), head + "{ __start0 -> p;").alphabet == ("0", "1")


@pytest.mark.parametrize(
    "body",
    [
        "p [shape=doublecircle]; p -> q [label=0]; p -> q [label=0, dir=back];",
        "p [shape=doublecircle]; p -> q [label=0, dir=both];",
        CYCLE + "p -> q [style=invis];",
        CYCLE + "layout=circo; charset=latin1; p [color=nosuch, pos=x]; q [shape=nosuch];",
        CYCLE + "edges=2; objects=1; directed=no; p [name=q]; p -> q [label=0, head=0, tail=1];",
        CYCLE + "subgraph cluster_a { label=A; p } { rank=same; p q }",
        'p [shape=doublecircle]; p:n -> q:s [label=<<b><i>0</i></b>>]; q -> p [label="&#48;\\l"];',
    ],
)
def test_presentation_attributes(read, body):
    assert read(body).counterexample(EVEN_LENGTH) is None


def test_markup_in_state_labels_is_not_an_output(read):
    machine = read("p [label=<q<sub>0</sub>>]; p -> p [label=a];")
    assert (machine.kind, machine.state_names) == ("semiautomaton", ("q0",))
    with pytest.raises(ValueError, match="state p has an HTML label"):
        read("p [label=<p<br/>on>]; p -> p [label=a];")


@pytest.mark.parametrize(
    ("label", "cause"),
    [
        *[(label, "Boolean guard") for label in ("~p", "a & !b", "true", "¬a", "(a | ~b)")],
        *[(label, "Boolean guard") for label in ("a && b", "not a", "a and b", "a &amp; b")],
        *[(label, "separator=' '") for label in ("0 1", "10 11", "( )", "coin go")],
        ("a;b", "separator=';'"),
        ("a+b", r"separator='\+'"),
        ("0, 1", "separator=','"),
        *[(label, "stack or tape") for label in ("a, Z / AZ", "a,ε→X", "a, X -> Y", "a,Z;AZ")],
        *[(label, "stack or tape") for label in ("( / push(X)", ") / pop", "a, push X")],
        *[(label, "stack or tape") for label in ("a, Z | AZ", "0→1,R", "0;1,R", "a→X")],
        *[(label, "wildcard") for label in ("Σ", "else", "Σ - a", "*")],
        *[(label, "character range") for label in ("a-z", "[0-9]", "0..9", "[^a]")],
        *[(label, "probability") for label in ("a:0.5", "0.25")],
        *[(label, "reads no input") for label in ("ɛ", "@epsilon", "<eps>", "&epsilon;", "λ")],
    ],
)
def test_a_label_that_is_not_one_symbol_is_rejected(read, label, cause):
    body = f'p [shape=doublecircle]; p -> q [label=go]; q -> q [label="{label}"];'
    with pytest.raises(ValueError, match=f"q -> q .*{cause}"):
        read(body)
    assert len(read(body, separator="").alphabet) == 2


@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        (("p", "~p"), "Boolean guard"),
        (("0,1", "2"), "one symbol or several"),
        (("0 1", "2"), "one symbol or several"),
        (("a", "ε"), "reads no input"),
        (("a,Z/AZ", "b,A/ε"), "stack or tape"),
        (("( / push(X)", ") / pop(X)"), "stack or tape"),
    ],
)
def test_a_complete_table_does_not_hide_the_notation(read, labels, cause):
    with pytest.raises(ValueError, match=cause):
        read(format_self_loops(*labels), POINT_START)


@pytest.mark.parametrize(
    ("head", "label", "cause"),
    [
        ('digraph MONA_DFA { init [shape=plaintext, label=""]; init -> p;', "X", "Boolean guard"),
        ('digraph "" { I [label="", style=invis, width=0] I -> p;', "1", "Boolean guard"),
        ('digraph { label="\\n[Büchi]" I [style=invis] I -> p;', "a", "ω-automaton"),
    ],
)
def test_mona_and_spot_files_are_rejected(read, head, label, cause):
    with pytest.raises(ValueError, match=cause):
        read(format_self_loops(label), head)


def test_ordinary_symbols_are_accepted_in_a_partial_dfa(read):
    symbols = [*"!&*+-.|~", "insert coin", "push", "true", "false", "(0, 1)", "e-mail", "-1", "1.2"]
    body = "q [shape=doublecircle];" + " ".join(f'p -> q [label="{s}"];' for s in symbols)
    machine = read(body)
    assert sorted(machine.alphabet) == sorted(symbols)
    assert all(machine.accepts([symbol]) for symbol in symbols)


def test_ordinary_mealy_labels_are_not_stack_operations(read):
    assert read(format_self_loops("(0, 1)/x", "(1, 1)/y")).alphabet == ("(0, 1)", "(1, 1)")
    assert read(format_self_loops("coin/pop")).output_names == ("pop",)
    assert read(format_self_loops("a/push(X)"), kind="mealy").output_names == ("push(X)",)


def test_separator_splits_lists(read):
    assert read(format_self_loops(" 0 1 "), separator=" ").alphabet == ("0", "1")
    turnstile = read("p [shape=doublecircle];" + format_self_loops("coin, push"), separator=",")
    assert turnstile.alphabet == ("coin", "push")


def test_composed_and_decomposed_accents_are_equal(read, tmp_path):
    composed, decomposed = "\u00e9", "e\u0301"
    machine = read(
        f"{composed} [shape=doublecircle]; p -> {decomposed} [label={composed}];"
        f"{composed} -> p [label={decomposed}];"
    )
    assert (machine.alphabet, machine.state_names) == ((composed,), ("p", composed))
    for word in (composed * 3, decomposed * 3, [decomposed, composed, decomposed]):
        assert machine.accepts(word)
    path = machine.save(tmp_path / "saved.dot")
    path.write_text(unicodedata.normalize("NFD", path.read_text("utf-8")), "utf-8")
    assert Machine.read(path).counterexample(machine) is None


def test_an_alphabet_with_both_spellings_keeps_them_distinct():
    machine = Machine.from_table([[0, 0, 0]], alphabet=["\u00e9", "e\u0301", "a\u0300"])
    assert machine.encode(["\u00e9", "e\u0301", "\u00e0"]).tolist() == [0, 1, 2]
