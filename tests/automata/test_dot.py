import random

import pytest

from interp.automata import Machine, catalogue

AWKWARD = [
    *"()[]{}<>\"',:;/|\\&# \n\t",
    *(
        "a,b",
        "a / b",
        "x/y",
        " pad ",
        "->",
        "label",
        "ε",
        r"\N",
        r"\n",
        'end\\"',
        "&amp;",
        "é",
        "\r",
        "\0",
        "e\u0301",
        "true",
        "a & !b",
        "0 1",
        "a, Z / AZ",
        "( / push(X)",
        "<b>x</b>",
        r"a\l",
        "a-z",
    ),
]


def test_every_awkward_symbol_survives_in_one_alphabet(tmp_path, random_machine, kind):
    machine = random_machine(0, kind, n=2, k=len(AWKWARD))
    machine = Machine(**dict(machine) | {"alphabet": AWKWARD})
    assert Machine.read(machine.save(tmp_path / "m.dot")) == machine


def test_any_text_survives_a_round_trip(tmp_path, random_machine, kind):
    for seed in range(60):
        rng = random.Random(seed)
        k = 1 + seed % 4
        machine = random_machine(seed, kind, n=4, k=k)
        fields = {"alphabet": rng.sample(AWKWARD, k), "state_names": rng.sample([*AWKWARD, ""], 4)}
        n_outputs = len(machine.output_names) + 1 if kind in ("moore", "mealy") else 0
        fields["output_names"] = rng.sample([*AWKWARD, ""], n_outputs)
        machine = Machine(**dict(machine) | fields)
        machine.write(tmp_path / "m.dot")
        assert Machine.read(tmp_path / "m.dot") == machine


@pytest.mark.parametrize("kind", ["dfa", "moore", "mealy"])
def test_files_pass_to_aalpy_and_back(tmp_path, random_machine, trace, kind):
    from aalpy.utils import load_automaton_from_file, save_automaton_to_file

    machine = random_machine(4, kind, n=8, k=3)
    machine = Machine(**dict(machine) | {"alphabet": ["(", "label", "a,b"]})
    machine.write(tmp_path / "ours.dot")
    theirs = load_automaton_from_file(tmp_path / "ours.dot", kind)
    ids = random.Random(0).choices(range(3), k=50)
    outputs = theirs.execute_sequence(theirs.initial_state, [machine.alphabet[a] for a in ids])
    assert len(set(outputs)) > 1
    expected = trace(machine, ids)[1]
    assert outputs == ([name == "accept" for name in expected] if kind == "dfa" else expected)
    save_automaton_to_file(theirs, tmp_path / "theirs")
    again = Machine.read(tmp_path / "theirs.dot")
    assert (again.kind, again.counterexample(machine)) == (kind, None)


@pytest.mark.parametrize(
    ("name", "kind", "n", "start", "word", "outputs"),
    [
        ("tomita_3", "dfa", 5, "s0", "100", ["accept", "reject", "accept"]),
        ("coffee_moore", "moore", 3, "A", "coin button button", ["beep", "coffee", "init"]),
        ("Angluin_Mealy", "mealy", 4, "s0", "aabb", ["0", "1", "0", "1"]),
        ("OpenSSL_1.0.2_server_regular", "mealy", 7, "s6", "Finished", ["ConnectionClosed"]),
        # Despite its name, this file has exactly one edge for each state and symbol.
        ("onfsm_0", "mealy", 2, "q0", "abb", ["1", "0", "O"]),
    ],
)
def test_published_files(published, trace, name, kind, n, start, word, outputs):
    machine = Machine.read(published / "automata" / f"{name}.dot")
    assert (machine.kind, machine.n_states, machine.state_names[machine.start]) == (kind, n, start)
    assert trace(machine, machine.encode(word).tolist())[1] == outputs


def test_the_published_tomita_3_is_the_catalogues(published):
    machine = Machine.read(published / "automata" / "tomita_3.dot")
    assert machine.counterexample(catalogue("tomita-3")) is None


def test_learnlib_labels(read):
    mealy = read('p [shape="circle" label="0"]; p -> p [label="GET /a / HTTP/1.1"];')
    assert (mealy.alphabet, mealy.output_names) == (("GET /a",), ("HTTP/1.1",))
    moore = read('p [label="0 / off"]; q [label="1 / on"]; p -> q -> p [label="x"];')
    assert (moore.kind, moore.state_names, moore.output_names) == (
        "moore",
        ("0", "1"),
        ("off", "on"),
    )


def test_a_file_written_by_hand(read):
    head = "// even\nstrict digraph G { rankdir=LR; go [shape=point]; go -> p\n"
    body = """node [shape=DoubleCircle]; r; node [shape=circle];
    p -> q [label=" i10 "]; p -> q [label=i2]; p -> q [label=i2]; subgraph { q -> r [label=i2] }"""
    machine = read(body, head)
    assert (machine.alphabet, machine.state_names) == (("i2", "i10"), ("p", "r", "q", "dead"))
    assert machine.accepts("i10 i2") and machine.accepts("i2 i2") and not machine.accepts("i2 i10")


def test_line_ends_and_encodings(tmp_path):
    path, machine = tmp_path / "m.dot", catalogue("tomita-3")
    machine.write(path)
    text = path.read_text()
    for end in ("\r\n", "\r", " \n\n"):
        path.write_bytes(text.replace("\n", end).encode("utf-8-sig"))
        assert Machine.read(path) == machine
    path.write_bytes(text.encode("utf-16"))
    with pytest.raises(ValueError, match="not UTF-8"):
        Machine.read(path)


def test_options_settle_ambiguous_labels(read):
    body = 'p -> p [label="a, b"];'
    assert read(body, separator=",").alphabet == ("a", "b")
    assert read(body, separator="").alphabet == ("a, b",)
    assert read('p -> p [label="f(a, b)"];').alphabet == ("f(a, b)",)
    assert read('p -> p [label="a,b/x,y"];', separator=",").output_names == ("x,y",)
    assert read(r'p -> p [label="a/x\nb/y"];', separator="\n").edge_outputs == ((0, 1),)
    assert read('p -> p [label="a/b"];', kind="dfa").alphabet == ("a/b",)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("p -> p [label=a]; p -> q [label=a];", "non-deterministic: state 'p' .* on 'a'"),
        ('p -> p [label="a/0"]; p -> p [label="a/1"];', "non-deterministic: state 'p' .* on 'a'"),
        ('p -> q [label="ε"]; q [shape=doublecircle];', "p -> q .* reads no input"),
        ("__start0 -> q; p -> q [label=a];", "several starts"),
        ("p -> q;", "p -> q .* empty label"),
        ('p -> q [label=" "];', "p -> q .* empty label"),
        ('p -> p [label="a/0"]; p -> p [label="/1"];', "p -> p .*/1.* empty symbol"),
        ('p -> q [label="a,b"]; q [shape=doublecircle];', "p -> q .* one symbol or several"),
        ('p -> p [label="a/b/c"];', "p -> p .* one slash"),
        ("p -> p [label=<a<br/>b>];", "p -> p .* HTML"),
        ('p -> p [label="a/0"]; p -> q [label=b];', "p -> q .* no output"),
        ('p -> p [label="a/0"]; p [shape=doublecircle];', "p -> p .* accepting"),
        ('p -> q [label="a/0"];', "incomplete: state 'q' has no transition on 'a'"),
        ('p [label="p|x"]; p -> q -> p [label=a];', "state q .* needs one output"),
        ("p -> __start0 [label=a];", "start marker"),
        ("", "no transitions"),
        ("p -> ", "not a valid DOT.* line 4"),
        ("p -> p [label=a]; } p -> q [label=b];", "Line 3 has text after"),
        ("p -> p [label=1a];", "not a valid DOT.*'1a'"),
        ("p -> p [label=a]; } digraph {", "each graph in its own file"),
        ('p -> p [label="a];', "not a valid DOT"),
        ("p -> p [label=a]; /* open", "not a valid DOT"),
        ("p -> p [label=a]; interp=3;", "attribute 'interp'"),
        pytest.param(" ".join(map(str, range(50_001))), "50,000 states", id="huge"),
    ],
)
def test_bad_files_are_refused_and_the_next_one_reads(read, body, cause):
    with pytest.raises(ValueError, match=f"m.dot.*{cause}"):
        read(body)
    assert read("p -> p [label=a];").n_states == 1


def test_graphs_that_are_not_machines(read):
    with pytest.raises(ValueError, match="No start state"):
        read("p -> p [label=a];", head="digraph {")
    with pytest.raises(ValueError, match="undirected"):
        read("p -- p [label=a];", head="graph {")
