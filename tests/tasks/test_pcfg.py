"""The grammar task, against an enumeration of trees that shares no code with it."""

import math
from collections import Counter, defaultdict

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import interp as ip
from interp.tasks import NO_TARGET, PCFG
from interp.tasks.constituents import spans_of
from interp.tasks.pcfg import inside_outside
from interp.tasks.pcfg.grammar import Grammar

GRAMMARS = {
    "normal form": "S -> S A [.3] | A S [.2] | 'a' [.5]\nA -> A A [.2] | 'a' [.3] | 'b' [.5]",
    "long and mixed": """S -> 'a' S 'b' [.2] | A A S [.3] | A 'b' A 'a' [.1] | 'b' [.4]
        A -> 'a' [.5] | 'a' 'b' [.3] | S [.2]""",
    "unary cycle": "S -> A [.3] | S A [.3] | 'a' [.4]\nA -> S [.2] | A [.1] | 'b' [.7]",
    "empty rules": "S -> 'a' A A [.5] | A S A [.2] | 'b' [.3]\nA -> [.5] | 'b' [.3] | A A [.2]",
    "may never end": "S -> S S [.8] | 'a' [.15] | 'b' [.05]",
}


def enumerated(text, most):
    """The chance of each (words, tags, labelled spans), summed over trees of ever greater depth."""
    grammar = Grammar.parse(text)
    found = {name: {} for name in grammar.nonterminals}
    for _ in range(500):
        deeper = {name: defaultdict(float) for name in found}
        for parent, children, chance, _ in grammar.rules:
            partial = {((), (), frozenset()): chance}
            for name, is_word in children:
                options = {((name,), (parent,), frozenset()): 1} if is_word else found[name]
                longer = defaultdict(float)
                for (words, tags, spans), p in partial.items():
                    for (more, their_tags, theirs), q in options.items():
                        if len(words) + len(more) <= most:
                            moved = {(t + len(words), k, label) for t, k, label in theirs}
                            longer[words + more, tags + their_tags, spans | moved] += p * q
                partial = longer
            for (words, tags, spans), p in partial.items():
                own = {(0, len(words) - 1, parent)} if words else set()
                deeper[parent][words, tags, spans | own] += p
        done = all(p - found[n].get(t, 0) < 1e-6 * p for n in found for t, p in deeper[n].items())
        found = deeper
        if done:
            return {tree: p for tree, p in found[grammar.nonterminals[0]].items() if tree[0]}
    raise AssertionError("The enumeration did not converge.")


def assert_exact(text, most, trees):
    task = PCFG(text, length=most, mask_rate=0.5)
    drawn = task.sample(12)
    batches = drawn, task.unmasked(drawn[:4])
    for batch in batches:
        words, spans = torch.zeros(*batch.mask.shape, task.pad_id + 1), batch.latents["spans"] * 0
        labelled, totals = task.marginals(batch) * 0, torch.zeros(len(batch))
        for row in range(len(batch)):
            seen = task.labels(batch.inputs[row][batch.real[row]])
            fits = {
                (own, held): 0.0
                for own, _, held in trees
                if len(own) == len(seen)
                and all(b in (a, "<mask>") for a, b in zip(own, seen, strict=True))
            }
            for (own, _, held), p in trees.items():
                if (own, held) in fits:
                    fits[own, held] += p
            totals[row] = total = sum(fits.values())
            shares = Counter(), Counter(), Counter()
            for (own, held), p in fits.items():
                shares[0].update({(t, task.vocabulary.index(w)): p for t, w in enumerate(own)})
                shares[1].update({(t, k): p for t, k, _ in held})
                shares[2].update({(t, k, task.nonterminals.index(a)): p for t, k, a in held})
            for tensor, share in zip((words, spans, labelled), shares, strict=True):
                for place, p in share.items():
                    tensor[row, *place] = p / total
        close = {"atol": 1e-4, "rtol": 1e-4}
        assert_close(task.oracle(batch).exp()[batch.real], words[batch.real], **close)
        assert_close(batch.latents["spans"], spans, **close)
        assert_close(task.marginals(batch), labelled, **close)
        assert_close(
            task.log_probability(batch).exp().float(), totals / sum(trees.values()), **close
        )


@pytest.mark.parametrize("name", GRAMMARS)
def test_inside_outside_equals_a_sum_over_all_trees(name):
    most = 3 if name in ("unary cycle", "empty rules") else 5 - (name == "normal form")
    assert_exact(GRAMMARS[name], most, enumerated(GRAMMARS[name], most))


sides = st.lists(st.sampled_from(["S", "A", "'a'", "'b'"]), max_size=4).map(" ".join)
ends = st.sampled_from(["'a'", "'b'", "", "'a' 'b'"])


@given(st.tuples(sides, sides, ends, sides, ends))
@settings(max_examples=15, deadline=None, derandomize=True)
def test_inside_outside_on_random_grammars(parts):
    text = "S -> {} [.1] | A {} [.2] | {} [.7]\nA -> {} [.2] | {} [.8]".format(*parts)
    assume(trees := enumerated(text, 3))
    assert_exact(text, 3, trees)


@pytest.mark.parametrize("name", GRAMMARS)
def test_sentences_tags_and_trees_follow_the_law_given_the_lengths(name):
    task, n = PCFG(GRAMMARS[name], length=3, min_length=2), 10_000
    law = Counter()
    for (words, tags, spans), p in enumerated(GRAMMARS[name], 3).items():
        if len(words) >= 2:
            depths = [len({(i, k) for i, k, _ in spans if i <= t < i + k}) for t in range(3)]
            ids = [task.vocabulary.index(word) for word in words] + [NO_TARGET]
            law[*ids[:3], *[*map(task.nonterminals.index, tags), 0][:3], *depths] += p
    batch = task.draw(n, torch.Generator().manual_seed(0))
    rows = torch.cat([batch.targets, batch.latents["tag"], batch.latents["depth"]], 1)
    counts = Counter(map(tuple, rows.tolist()))
    assert counts.keys() <= law.keys()
    for tree, p in law.items():
        expected = n * p / law.total()
        assert abs(counts[tree] - expected) < 4 * math.sqrt(expected) + 2


def test_the_marginals_are_calibrated_on_the_drawn_trees():
    batch = PCFG(length=12, min_length=6).sample(1000)
    chances = batch.latents["spans"][..., 1:]
    truth = spans_of(batch.latents["depth"], batch.real)[..., 1:]
    assert not truth[chances == 0].any()
    for low in (0.01, 0.33, 0.66):
        some = (chances > low) & (chances < low + 0.33)
        assert abs(truth[some].float().mean() - chances[some].mean()) < 0.03


def test_a_sentence_is_parsed_alike_alone_and_in_any_batch(monkeypatch):
    task = PCFG(length=10)
    batch = task.sample(12)
    whole = task.oracle(batch)
    monkeypatch.setattr(inside_outside, "CHART", 1)
    with torch.inference_mode():
        assert_close(task.oracle(batch), whole)
    typed = task.encode([task.labels(batch.inputs[0][batch.real[0]])])
    assert_close(task.oracle(typed)[0], whole[0][batch.real[0]])


def test_long_sentences_of_rare_words_do_not_underflow():
    task = PCFG("S -> W S [.5] | W [.5]\nW -> 'a' [1] | 'b' [1e-12]", length=64, min_length=64)
    assert task.log_probability("b " * 64).item() == pytest.approx(64 * math.log(1e-12))


def test_a_symbol_that_is_always_empty_may_be_critical():
    task = PCFG("S -> 'a' E [.5] | S E 'b' [.5]\nE -> E E [.5] | [.5]", length=2)
    assert task.log_probability("a b").exp().item() == pytest.approx(1 / 3)


@pytest.mark.parametrize("task", [PCFG(length=8), PCFG("S -> 'a' [.5] | 'b' [.5]", length=1)])
def test_it_keeps_the_contract(task):
    assert not ip.check_task(task, 128).unchecked


def test_training_never_parses(monkeypatch):
    monkeypatch.delattr(inside_outside, "_Chart")
    assert "spans" not in PCFG().draw(4, torch.Generator()).latents


def test_masks():
    task = PCFG(length=12, min_length=12, mask_rate=0.3)
    batch = task.sample(300)
    assert batch.mask.float().mean() == pytest.approx(0.3, abs=0.02)
    assert task.replace(mask_rate=0).sample(20).mask.sum(1).tolist() == [1] * 20
    shown = task.unmasked(batch[:20])
    assert shown.inputs.equal(batch.targets[:20])
    again = task.masked(shown, seed=1)
    assert again.mask.any(1).all()
    assert again.targets.equal(shown.targets)
    assert_close(again.latents["spans"], task.annotate(again.inputs, again.real).latents["spans"])
    assert task.unmasked(task.encode("Ada <mask>")).mask.tolist() == [[False, True]]


def test_a_run_keeps_its_grammar_when_the_file_is_gone(tmp_path):
    (path := tmp_path / "own.pcfg").write_text(GRAMMARS["long and mixed"])
    task = PCFG.from_file(path, length=6)
    ip.Run(ip.Transformer(ip.ModelConfig(1, 8, 1, d_vocab=4, n_ctx=6)), task).save(tmp_path / "run")
    path.unlink()
    assert ip.load(tmp_path / "run").task == task


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("the dog sleep", "has no tree in the grammar: 'the dog sleep'"),
        ("<mask>", "has no tree"),
        ("Ada <pad>", "holds <pad>"),
        ("Ada flies", "'flies' after 'Ada'"),
        ("Ada sleeps and " * 7, "21 words, more than length=20"),
    ],
)
def test_bad_sentences(text, message):
    with pytest.raises(ValueError, match=f"String 1 .*{message}"):
        PCFG().encode(["Ada sleeps", text])


def test_impossible_settings():
    with pytest.raises(ValueError, match=r"no sentence of 2 to 2 words.*1, 3, 5"):
        PCFG("S -> 'a' S 'b' [.5] | 'c' [.5]", length=2, min_length=2)
    with pytest.raises(ValueError, match="less than or equal to 64"):
        PCFG(length=65)
    with pytest.raises(MemoryError, match="Ask for fewer"):
        PCFG().sample(10**10)
