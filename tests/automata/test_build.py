import doctest
import itertools
import random
import re

import pytest
import torch

from interp.automata import Machine, catalogue, machine, named
from interp.views import machine_diagram


@pytest.mark.parametrize("module", [machine, named, machine_diagram])
def test_docstring_examples(module):
    failed, attempted = doctest.testmod(module)
    assert attempted and not failed


def test_tables_in_every_form_agree():
    rows = [[0, 1], [1, 0]]
    as_dict = {0: {0: 0, 1: 1}, 1: {1: 0, 0: 1}}
    for table in (rows, as_dict, torch.tensor(rows), torch.tensor(rows).numpy()):
        assert Machine.from_table(table) == catalogue("parity")


def test_a_partial_dfa_gains_a_dead_state_with_a_new_name():
    dfa = Machine.from_table({"dead": {"a": "p"}, "p": {"b": "dead"}}, accepting=["dead"])
    assert dfa.state_names == ("dead", "p", "dead'")
    assert dfa.counterexample(Machine.from_regex("(ab)*")) is None


@pytest.mark.parametrize(
    ("table", "options", "cause"),
    [
        ([], {}, "no states"),
        ([[]], {}, "alphabet is empty"),
        ([0, 1], {}, "row of state 0"),
        ([[0, 2]], {}, "to 2, which has no row"),
        ([[0, 1], [0]], {}, "state 1 has no transition on 1"),
        ({"p": {"a": {"p", "q"}}, "q": {"a": "q"}}, {}, "non-deterministic: state 'p' .* 'a'"),
        ([[0]], {"start": 4}, "state 4 has no row"),
        ([[0]], {"accepting": [4]}, "state 4 has no row"),
        ([[0]], {"alphabet": "ab"}, "1 entries, but needs 2"),
        ([[0, 0]], {"alphabet": "aa"}, "'a' occurs 2 times"),
        ({0: {"z": 0}}, {"alphabet": "a"}, "'z' is in the table but not"),
        ({0: {"": 0}}, {}, "empty symbol"),
        ([[0]], {"accepting": [], "outputs": "x"}, "only one of"),
        ([[0]], {"outputs": {}}, "State 0 has no output"),
        ([[0]], {"edge_outputs": {0: {}}}, "no output on 0"),
        ([[0]] * 50_001, {}, "50,000 states"),
    ],
)
def test_bad_tables_are_refused(table, options, cause):
    with pytest.raises(ValueError, match=cause):
        Machine.from_table(table, **options)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"colour": 1}, "no setting 'colour'"),
        ({"start": 2}, "start must lie"),
        ({"transitions": [[0, 1], [1, -1]]}, "transitions must lie"),
        ({"transitions": [[0, 1]]}, "transitions has the wrong shape"),
        ({"state_outputs": [0, 1]}, "state_outputs has the wrong shape"),
        ({"kind": "mealy"}, "edge_outputs has the wrong shape"),
        ({"kind": "dfa"}, "fixed"),
    ],
)
def test_bad_fields_are_refused(change, cause):
    with pytest.raises(ValueError, match=cause):
        Machine.model_validate(catalogue("parity").model_dump() | change)


def test_step_functions_of_each_kind(trace):
    def step(n, bit):
        return (2 * n + bit) % 3

    thirds = Machine.from_step(step, 0, [0, 1], accepting=lambda n: n == 0)
    assert [n for n in range(13) if thirds.accepts(f"{n:b}")] == [0, 3, 6, 9, 12]
    moore = Machine.from_step(step, 0, [0, 1], output=lambda n: "abc"[n])
    assert trace(moore, [1, 0, 0])[1] == ["b", "c", "b"]
    divide = Machine.from_step(step, 0, [0, 1], edge_output=lambda n, bit: (2 * n + bit) // 3)
    assert int("".join(trace(divide, map(int, f"{1000:b}"))[1]), 2) == 333


@pytest.mark.parametrize(
    ("step", "start", "alphabet", "cause"),
    [
        (lambda n, a: n + a, 0, [1], "50,000 states"),
        (lambda n, a: n + a, 0, range(1000), "1,000,000 transitions"),
        (lambda stack, a: (*stack, a), (), [1], "grow"),
        (lambda n, a: [n], 0, [1], "not hashable"),
    ],
)
def test_runaway_step_functions_are_refused(step, start, alphabet, cause):
    with pytest.raises(ValueError, match=cause):
        Machine.from_step(step, start, alphabet)


def test_generators():
    group = Machine.from_generators({"t": [1, 2, 0], "s": [1, 0, 2]})
    assert [group.state_names[s] for s in group.run(group.encode("tst"))] == ["120", "210", "102"]
    for bad in ([[1, 2, 3]], [[0, 0]], [[1, 0], [0, 1, 2]]):
        with pytest.raises(ValueError, match="not a permutation"):
            Machine.from_generators(bad)
    with pytest.raises(ValueError, match="group is too large"):
        Machine.from_generators([[*range(1, 12), 0], [1, 0, *range(2, 12)]])


def test_words():
    turnstile = Machine.from_table({"p": {"coin": "q"}, "q": {"push": "p"}}, accepting=["p"])
    assert turnstile.accepts("coin push") and turnstile.accepts(["coin", "push"])
    assert turnstile.accepts("") and not turnstile.accepts("coin")
    assert catalogue("tomita-2").accepts([1, 0]) and catalogue("tomita-2").accepts("1 0")
    with pytest.raises(ValueError, match="'kick' at position 1"):
        turnstile.accepts("coin kick")
    with pytest.raises(ValueError, match="does not accept or reject"):
        catalogue("parity").accepts("0")
    mealy = Machine.from_table([[0, 0]], edge_outputs=[["reject", "accept"]])
    assert mealy.accepts("01") and not mealy.accepts("10")
    with pytest.raises(ValueError, match="empty string"):
        mealy.accepts("")


def random_pattern(rng, depth):
    if depth == 0:
        return rng.choice(["a", "b", "a", "B", ".", "[^a]", "[a-b]", r"\w", "", "^", "$", r"\Z"])
    x, y = random_pattern(rng, depth - 1), random_pattern(rng, rng.randrange(depth))
    repeat = rng.choice(["*", "+", "?", "*?", "{2}", "{0,2}", "{1,}", "{0}"])
    return rng.choice([x + y, x + y, f"({x}|{y})", f"(?:{x}){repeat}", f"(?i:{x}){y}"])


def test_patterns_agree_with_fullmatch(trace):
    words = [w for n in range(1, 5) for w in itertools.product(range(3), repeat=n)]
    for seed in range(300):
        pattern = random_pattern(random.Random(seed), 4)
        dfa = Machine.from_regex(pattern, "abB")
        assert dfa.accepts("") == bool(re.fullmatch(pattern, "")), pattern
        for word in words:
            matched = re.fullmatch(pattern, "".join("abB"[a] for a in word))
            assert (trace(dfa, word)[1][-1] == "accept") == bool(matched), (pattern, word)


def test_a_pattern_gives_its_alphabet_and_a_minimal_machine():
    assert Machine.from_regex(r"\([a-c]\)|,").alphabet == ("(", ")", ",", "a", "b", "c")
    assert Machine.from_regex("[01]*1[01]{4}").n_states == 32


@pytest.mark.parametrize(
    ("pattern", "alphabet", "cause"),
    [
        ("(a", None, "not a valid regular expression"),
        (r"(a)\1", None, "backreference"),
        ("(?=a)a", None, "lookahead"),
        ("a*+", None, "possessive"),
        (r"a\b", None, "word boundary"),
        ("a.", None, "spell out"),
        ("", None, "between 1 and"),
        ("[\0-\U0010ffff]{1000}", None, "between 1 and"),
        ("abc", "ab", "'c', which is not in the alphabet"),
        ("a", ["a", "bc"], "single characters"),
        ("a$", "a\n", "line break"),
        ("a{99999999}", None, "pattern is too large"),
        ("[01]*1[01]{25}", None, "50,000 states"),
    ],
)
def test_bad_patterns_are_refused(pattern, alphabet, cause):
    with pytest.raises(ValueError, match=cause):
        Machine.from_regex(pattern, alphabet)
