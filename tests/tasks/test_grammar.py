"""Reading grammars, and the conversions between forms of a tree."""

import unicodedata
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from interp.tasks import PCFG
from interp.tasks.constituents import best_spans, f1, leaf_distances, spans_of, telling
from interp.tasks.pcfg.grammar import Grammar

PLAIN = "S -> NP 'ran' [0.75] | S \"'s\" [0.25]\nNP -> 'a' [1.0]"
FAST = settings(max_examples=60, deadline=None, derandomize=True)


def content(grammar):
    return grammar.nonterminals[0], {(r.parent, r.children, r.chance) for r in grammar.rules}


@pytest.mark.parametrize(
    "text",
    [
        PLAIN.replace("\n", "\r\n"),
        PLAIN.replace(" ", ""),
        PLAIN.replace(" ", "\t\xa0"),
        PLAIN.replace("->", "→"),
        PLAIN.replace(" | ", "\n  | "),
        PLAIN.replace(" | ", " |\n"),
        PLAIN.replace(" 'ran'", " \\\n 'ran'"),
        PLAIN.replace(" | ", "\nS -> "),
        PLAIN.replace("0.75", "3/4").replace("0.25", " 2.5e-1 "),
        "# it's a comment\n\n" + PLAIN + " | 'b' [0] # another | 'c' [1]\n",
        "% start S\n" + "\n".join(reversed(PLAIN.split("\n"))),
    ],
)
def test_spellings_of_one_grammar(text):
    assert content(Grammar.parse(text)) == content(Grammar.parse(PLAIN))


def test_rounded_probabilities_are_rescaled():
    rules = Grammar.parse("S -> 'a' [.33] | 'b' [.33] | 'c' [.33]").rules
    assert [rule.chance for rule in rules] == pytest.approx([1 / 3] * 3)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# nothing here", "no rules"),
        ("S -> 'a' [.5]\n\nS -> 'b' [.4]", r"of S sum to 0.9, not 1 \(lines 1, 3"),
        ("S -> A [1]\nA -> dog [1]", "Line 2 .* dog has no rules.*quote it"),
        ("S -> A [.5] | 'a' [.5]\nA -> 'a' A [1] | 'b' [0]", "A can never finish"),
        ("S -> 'a' | 'b' [.5]", "S -> 'a' has no probability"),
        ("S -> A [1]\nA -> 'a' | 'b'", "Line 2 .* A -> 'a' has no probability"),
        ("NP -> 'a' [1]\nTOP -> NP NP [1]", r"contain TOP \(line 2\).*%start TOP"),
        ("N -> 'a'\nNP -> N\nS -> NP", "makes N the start symbol"),
        ("S -> 'a' [.5] 'b' [.5]", r"Put \| between"),
        ("S -> 'a' [0,5] | 'b' [0,5]", r"\[0,5\] is not a probability"),
        ("S -> 'a' [1.5] | 'b' [-.5]", r"\[1.5\] is not a probability"),
        ("S -> 'a' [1/0]", "is not a probability"),
        ("S -> 'a [1]", "out of place"),
        ("S -> \u2018a\u2019 [1]", "straight quotes"),
        ("S A -> 'a' [1]", "one nonterminal and an arrow"),
        ("S -> '<mask>' [1]", "cannot be a word"),
        ("%start T\nS -> 'a' [1]", "%start must name one symbol"),
        ("S -> [1]", "no sentence .* none"),
        ("rules.pcfg", "from_file"),
        (Path("rules.pcfg"), "from_file"),
        pytest.param("#" * 200_001 + "\nS", "200,003 characters", id="text"),
        pytest.param("S -> " + "'a' " * 300 + "[1]", "300 symbols .* limit is 256", id="symbols"),
        pytest.param("S -> 'a' [0.0002]\n" * 5001, "5,001 rules", id="rules"),
    ],
)
def test_faults_are_named(text, message):
    with pytest.raises(ValueError, match=message):
        PCFG(text)


def test_a_symbol_that_no_tree_holds_is_pointed_out():
    with pytest.warns(UserWarning, match="start symbol, NP, to S"):
        PCFG("%start NP\nNP -> 'a' [1]\nS -> NP NP [1]")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("S -> 'a' S | 'b' | 'b'", "S -> 'a' S [.5] | 'b' [.5]"),
        (
            "S -> A 'b'\nA -> 'a' A |\nS -> 'c'",
            "S -> A 'b' [.5] | 'c' [.5]\nA -> 'a' A [.5] | [.5]",
        ),
        ("S -> 'a' |\n 'b'\n | 'c' |", "S -> 'a' [.25] | 'b' [.25] | 'c' [.25] | [.25]"),
    ],
)
def test_rules_without_probabilities_are_equally_likely(text, expected):
    assert content(Grammar.parse(text)) == content(Grammar.parse(expected))


@pytest.mark.parametrize(
    "name",
    [
        *["@NP", "S+VP", "NP|<DT-NN>", "NP|<,--NONE->^<S>", "A@$@B", "S/NP", "PRP$", "-LRB-"],
        *[".", ",", "``", "NP=2", "Ve\u0301"],
    ],
)
def test_nonterminal_names_of_nltk_and_treebanks(name):
    grammar = Grammar.parse(f"S -> {name} {name}|'b'\n{name} -> 'a'")
    assert grammar.nonterminals == ("S", unicodedata.normalize("NFC", name))
    assert [len(rule.children) for rule in grammar.rules] == [2, 1, 1]


def test_accent_encodings_are_one_word_in_a_new_grammar():
    assert PCFG("S -> '\u00e9' | 'e\u0301' 'a'").vocabulary[:-2] == ("\u00e9", "a")


@pytest.mark.filterwarnings("ignore:No rule leads")
def test_stored_grammars_keep_their_ids_and_start_symbol():
    text = "A -> '\u00e9' [.5] | 'e\u0301' [.5]\nS -> A A [1]"
    task = PCFG(**PCFG().model_dump() | {"grammar": text})
    assert task.nonterminals[0] == "A"
    assert task.encode(["\u00e9", "e\u0301"]).inputs.tolist() == [[0], [1]]


def test_files(tmp_path):
    (path := tmp_path / "g.txt").write_bytes(PLAIN.replace("\n", "\r\n").encode("utf-8-sig"))
    assert PCFG.from_file(path, length=5) == PCFG(PLAIN, length=5)
    path.write_text("S -> A [1]")
    with pytest.raises(ValueError, match=r"g\.txt\. Line 1"):
        PCFG.from_file(path)


words = st.text(
    st.characters(exclude_categories=["C", "Zl", "Zp"], exclude_characters="'"),
    min_size=1,
    max_size=3,
)


@given(st.lists(st.lists(words, max_size=3), min_size=1, max_size=4))
@FAST
def test_any_quoted_text_is_a_word(sides):
    written = [" ".join(f"'{word}'" for word in side) + f" [1/{len(sides)}]" for side in sides]
    rules = Grammar.parse("S -> " + " | ".join(written)).rules
    assert [[child.name for child in rule.children] for rule in rules] == sides


pieces = ["S", "A", "->", "|", "'a'", "''", "[1]", "[.5]", "\n", "\nA ->", "'", "[", "#", "\\"]


@given(st.lists(st.sampled_from(pieces), max_size=8))
@FAST
@pytest.mark.filterwarnings("ignore:No rule leads")
def test_any_text_is_refused_or_can_be_sampled(parts):
    try:
        task = PCFG("S -> 'b' [.5] | " + " ".join(parts) + " [.5]", length=4)
    except ValueError:
        return
    assert task.log_probability(task.sample(4)).isfinite().all()


def test_forms_of_one_tree():
    # ((a b c) (d e)), and padding
    depths, real = torch.tensor([[2, 2, 1, 2, 0, 9]]), torch.arange(6)[None] < 5
    spans = spans_of(depths, real)
    assert spans[0].nonzero().tolist() == [[0, 2], [0, 4], [3, 1]]
    assert spans_of(3 * depths - 20, real).equal(spans)
    assert leaf_distances(depths, real)[0, 1].tolist() == [2, 0, 2, 4, 4, 0]
    assert best_spans(spans.float(), real).equal(spans & telling(real))
    assert f1(spans, spans, real) == 1
    assert f1(spans_of(torch.arange(6)[None], real), spans, real) == pytest.approx(2 / 5)


def test_the_parse_takes_the_best_spans_that_do_not_cross():
    chances = torch.zeros(1, 4, 4)
    chances[0, 0, 1], chances[0, 1, 1], chances[0, 2, 1] = 0.45, 0.55, 0.45
    assert best_spans(chances, torch.ones(1, 4).bool())[0].nonzero().tolist() == [[0, 1], [2, 1]]
    assert PCFG("S -> '(' S ')' [.5] | 'x' [.5]").parse(["( x )", "x"]) == ["(S ( x ))", "(S x)"]
