"""Prompts, accuracy, induction heads and the dual form, on tiny models."""

import json
import math

import numpy as np
import pandas as pd
import pytest
import torch

import interp as ip
from interp.analysis import lm
from interp.analysis.lm import passes
from interp.analysis.lm.intervals import crossed_interval, share_interval
from tests.analysis import test_lm_toys as toys


def test_a_prompt_keeps_braces_and_moves_spaces_to_the_next_token():
    data = lm.FewShot(
        pd.Series(["{label} {0}", "b", "b"], index=[5, 6, 7]),
        np.array([1, 0, 0]),
        template="{x} {text} = {label}.",
        separator=" ",
        names={0: "no", 1: "yes"},
    )
    assert data.prompt("{text}", [1, 0]) == " {x} b = no. {x} {label} {0} = yes. {x} {text} ="
    assert data.table.to_numpy().tolist() == [["{label} {0}", "yes"], ["b", "no"]]


@pytest.mark.parametrize(
    ("texts", "labels", "settings", "reason"),
    [
        ("ab", "xy", {}, "list or a column, not a str"),
        (["a", "b"], ["x"], {}, "2 texts but 1 labels"),
        (["a", math.nan], ["x", "y"], {}, "Entry 1 of texts is nan"),
        (["a", " "], ["x", "y"], {}, "Entry 1 of texts is blank"),
        (["a", "b"], ["x", None], {}, "Text 1 needs one label"),
        (["a", "b"], ["x", ["y", "z"]], {}, "Text 1 needs one label"),
        (["a", "b"], ["x", ""], {}, "label of text 1 is blank"),
        (["a", "b"], ["x", "x"], {}, "two different labels"),
        (["a", "a"], ["x", "y"], {}, "labelled both"),
        (["a", "b"], [0, 1], {"names": {0: "x"}}, "entry for the label 1"),
        (["a", "b"], [0, 1], {"template": "{label} {text}"}, "and then {label}"),
        (["a", "b"], [0, 1], {"template": "{text}"}, "and then {label}"),
    ],
)
def test_bad_data_is_refused(texts, labels, settings, reason):
    with pytest.raises((TypeError, ValueError), match=reason):
        lm.FewShot(texts, labels, **settings)


def test_queries_are_held_out_in_proportion_and_demonstrations_are_even():
    data = lm.FewShot(map(str, range(80)), ["rare" if i < 20 else "usual" for i in range(80)])
    asked, pool = data.split(20, 8, seed=1)
    assert sorted(asked + pool) == list(range(80))
    assert sum(row < 20 for row in asked) == 5
    rows = data.draw(pool, 8, seed=1)
    assert set(rows) <= set(pool) and sum(row < 20 for row in rows) == 4
    assert data.draw(pool, 4, seed=1) == rows[:4] != data.draw(pool, 4, seed=1, number=1)


def test_example_texts_are_distinct_balanced_and_seeded():
    data = lm.example_texts("topic", n=60, seed=1)
    assert data.table["label"].value_counts().tolist() == [20, 20, 20]
    assert (
        data.texts == lm.example_texts("topic", 60, 1).texts != lm.example_texts("topic", 60).texts
    )
    with pytest.raises(ValueError, match="1024 different"):
        lm.example_texts(n=2000)


@pytest.mark.parametrize(
    "settings", [{}, {"start": None}, {"positions": "rotary"}, {"attention": "linear"}]
)
@pytest.mark.parametrize("rows", [[], [3, 40, 0]])
def test_shared_passes_equal_one_pass_for_each_label(settings, rows, monkeypatch):
    monkeypatch.setattr(passes, "TOKENS_AT_ONCE", 12)
    model, data = toys.random_model(**settings), toys.data("very very yes", "not no")
    texts = ["h a", "a", "a b c d e f g h a b c d", "a b", "a", "a: not"]
    found = lm.classify(model, data, texts, rows)
    for text, given in zip(texts, found.to_numpy(), strict=True):
        slow = toys.label_probabilities(
            model, data.prompt(text, rows), [" not no", " very very yes"]
        )
        assert given == pytest.approx(slow.numpy(), rel=1e-6)


def test_a_label_that_begins_another_must_be_followed_by_the_separator():
    model, data = toys.random_model(), toys.data("very", "very not")
    slow = toys.label_probabilities(model, "a:", [" very\n", " very not\n"])
    assert lm.classify(model, data, "a").iloc[0].tolist() == pytest.approx(slow.tolist())
    for clashing in toys.data("very", "very not", separator=" "), toys.data("unknown", "words"):
        with pytest.raises(ValueError, match="cannot choose between them"):
            lm.classify(model, clashing, "a")


def test_the_context_can_be_filled_but_not_exceeded():
    model, data = toys.random_model(n_ctx=12), toys.data()
    assert lm.classify(model, data, "a b", [0, 6]).shape == (1, 2)  # 1 + 4 + 4 + 3 tokens
    with pytest.raises(ValueError, match=r"13 tokens.*holds 12\. Only 1 of these"):
        lm.classify(model, data, "a b c", [0, 6])
    with pytest.raises(ValueError, match="too long on its own"):
        lm.classify(model, data, "a " * 11)
    for analysis in lm.accuracy, lm.dual_form, lm.compare, lm.order_sensitivity:
        with pytest.raises(ValueError, match="context holds 12"):
            analysis(model, data, shots=4)


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda m, d: lm.accuracy("gpt2", d), "import_model"),
        (lambda m, d: lm.accuracy(m, ["a"]), "FewShot"),
        (lambda m, d: lm.accuracy(ip.Transformer(m.config), d), "no tokenizer"),
        (lambda m, d: lm.accuracy(toys.random_model(attention_dir="bidirectional"), d), "causal"),
        (lambda m, d: lm.accuracy(m, d, shots=[]), "at least one"),
        (lambda m, d: lm.accuracy(m, d, shots=[-1]), "shots must be"),
        (lambda m, d: lm.accuracy(m, d, draws=1), "draws must be"),
        (lambda m, d: lm.accuracy(m, d, shots=4, queries=45), "49 different texts"),
        (lambda m, d: lm.classify(m, d, "a", [48]), "rows are 0 to 47"),
        (lambda m, d: lm.classify(m, d, []), "no texts"),
        (lambda m, d: lm.induction_heads(m), "15 ordinary tokens"),
        (lambda m, d: lm.induction_heads(m, length=10, repeats=7), "context holds 64"),
        (lambda m, d: lm.compare(m, d, shots=2, learning_rate=0), "positive number"),
        (lambda m, d: lm.compare(m, d, shots=2, learning_rate="0.1"), "positive number"),
        (lambda m, d: lm.compare(m, d, shots=2, loss="all"), "no loss 'all'"),
        (lambda m, d: lm.compare(m, d, shots=2, queries=46), "No texts are left"),
        (lambda m, d: lm.order_sensitivity(m, d, shots=3), "only 6 orders"),
    ],
)
def test_bad_requests_are_refused(call, reason):
    with pytest.raises((TypeError, ValueError), match=reason):
        call(toys.random_model(), toys.data())


def test_accuracy_rises_for_a_model_that_copies_and_not_for_one_that_cannot():
    # The last word decides the label, which follows it at once: an induction head's task.
    texts = [f"{a} {b} {word}" for a in "cdefgh" for b in "cdefgh" for word in "ab"]
    data = lm.FewShot(texts, ["yes", "no"] * 36, template="{text} {label}", separator="\n")
    result = lm.accuracy(toys.induction(), data, shots=[2, 0, 1, 4], queries=20)
    assert result.table["accuracy"][[0, 2, 4]].tolist() == [0.5, 1, 1]
    assert result.table["one answer"][[0, 4]].tolist() == [1, 0.5]
    assert result.table["low"][4] == pytest.approx(0.025 ** (1 / 20))  # Clopper-Pearson, 20 of 20
    assert result.summary.endswith("above that at 2, 4 shots.")
    shown = {data.texts[row] for rows in result.settings["demonstrations"] for row in rows}
    assert not shown & set(result.predictions["text"])
    nothing = lm.accuracy(toys.induction(copy=0), data, shots=[0, 4], queries=20)
    assert nothing.table["accuracy"].tolist() == nothing.table["majority"].tolist() == [0.5, 0.5]
    assert "no interval clears it" in nothing.summary


def test_fewer_shots_reuse_the_beginning_of_more():
    model, data = toys.random_model(), toys.data("very yes")
    model.b_U.data[toys.WORDS.index("no")] -= 3  # so that both answers occur
    result = lm.accuracy(model, data, shots=[0, 1, 3], queries=12, draws=2)
    assert result.predictions["answer"].nunique() == 2
    for (shots, draw), part in result.predictions.groupby(["shots", "draw"]):
        alone = lm.classify(
            model, data, part["text"], result.settings["demonstrations"][draw][:shots]
        )
        assert alone.idxmax(axis=1).tolist() == part["answer"].tolist()


def test_intervals_cover_the_truth_when_draws_differ():
    rng, covered = torch.Generator().manual_seed(0), torch.zeros(2)
    for _ in range(200):
        values = sum(torch.randn(shape, generator=rng) for shape in [(3, 1), (1, 16), (3, 16)])
        found = [(crossed_interval(values), 0), (share_interval(values > 0), 0.5)]
        covered += torch.tensor([low <= truth <= high for (_, low, high), truth in found])
    assert (covered >= 186).all() and covered[0] < 200


def test_the_induction_head_is_found_and_matters():
    result = lm.induction_heads(toys.induction(), length=10)
    assert result.heads == ["L1H1"]
    found = result.table.loc["L1H1", ["prefix matching", "copying"]].tolist()
    assert found == pytest.approx([1, 8 * 15 / 16], abs=1e-3)
    even = np.mean([(1 + i // 10) / (12 + i) for i in range(30)])
    assert result.table["prefix matching"]["L1H0"] == pytest.approx(even)
    assert result.controls["even attention"] == pytest.approx(even)
    assert result.table["prefix matching"]["L0H0"] < 1e-6 < result.controls["untrained"] < 0.15
    loss = result.losses["loss"]
    assert loss["repeats"] == pytest.approx(math.log(1 + 15 * math.exp(-8)), abs=1e-4)
    assert loss["first time"] > 2.5 and loss["repeats, induction heads ablated"] > 2.5


def test_matching_without_copying_is_not_induction():
    result = lm.induction_heads(toys.induction(copy=-1), length=10)
    assert result.table["prefix matching"]["L1H1"] > 0.99 and result.heads == []
    nothing = lm.induction_heads(toys.random_model(start=None), length=10)
    assert nothing.heads == [] and "none of 4" in nothing.summary


def test_copying_is_the_heads_direct_part_of_the_logit():
    model, rows = toys.random_model(n_layers=1, attn_only=True), []
    with model.embed.register_forward_pre_hook(lambda _, inputs: rows.extend(inputs)):
        result = lm.induction_heads(model, n=2, length=5, repeats=2)
    (ids,) = rows
    whole, cache = model.run_with_cache(ids)
    with (
        ip.intervene(model, ip.Site("blocks.0.attn.hook_z", head=1), 0),
        ip.intervene(model, "ln_final.hook_scale", cache["ln_final.hook_scale"]),
    ):
        part = (whole - model(ids)).detach()[:, 6:]
    expected = part.gather(2, ids[:, 2:7, None]).mean() - part.mean()
    assert result.table["copying"]["L0H1"] == pytest.approx(float(expected))


@pytest.mark.parametrize("settings", [{}, {"positions": "rotary"}, {"start": None}])
def test_the_dual_form_is_exact_for_linear_attention(settings):
    result = lm.dual_form(toys.random_model(attention="linear", **settings), toys.data(), shots=4)
    errors = result.table["error"]
    assert errors["dual form"].max() < 1e-12 and "is exact" in result.summary
    assert errors["without ΔW"].min() > 0.3 and errors["zero-shot W and q"].min() > 0.01


def test_the_update_is_a_gradient_step_on_the_demonstrations():
    model, data = toys.random_model(attention="linear", positions="none"), toys.data()
    result = lm.dual_form(model, data, shots=3)
    shown = data.prompt("a", result.settings["demonstrations"]).removesuffix("a:")
    cache = model.run_with_cache(toys.ids(model, shown))[1]
    keys, values = (cache[name, 1][0, 1:, 0] for name in "kv")
    W = torch.zeros(8, 8, dtype=torch.float64, requires_grad=True)
    (0.5 * (keys @ W.T - values).square().sum()).backward()
    torch.testing.assert_close(result.update[1, 0], -W.grad)
    # Only the first layer's keys, values and queries do not depend on the demonstrations.
    literal = result.table["error"]["zero-shot W and q"]
    assert literal[0] < 1e-12 and literal[1] > 0.01


def test_the_dual_form_is_not_exact_for_softmax():
    model = toys.random_model()
    result = lm.dual_form(model, toys.data(), shots=4)
    assert result.table["low"]["dual form"].min() > 0.3 and "not exact" in result.summary
    for block in model.blocks:  # with equal scores, both are the mean of the values
        block.attn.W_K.data.zero_()
    errors = lm.dual_form(model, toys.data(), shots=4).table["error"]
    assert errors[["dual form", "even attention"]].max() < 1e-12
    assert "nothing to reproduce" in lm.dual_form(toys.blank(1, 4), toys.data()).summary


@pytest.mark.parametrize(
    "analysis",
    [
        lambda m, d: lm.accuracy(m, d, shots=2),
        lambda m, d: lm.induction_heads(m, length=8),
        lambda m, d: lm.dual_form(m, d),
        lambda m, d: lm.compare(m, d, shots=2, draws=1, learning_rate=0.1),
        lambda m, d: lm.order_sensitivity(m, d, shots=2, orders=2),
    ],
)
def test_results_draw_and_save(analysis, tmp_path):
    result = analysis(toys.induction(), toys.data())
    assert isinstance(result, ip.Result) and "nan%" not in result.summary
    assert "<img" in result.save(tmp_path / "a.html").read_text(encoding="utf-8")
    saved = json.loads(result.save(tmp_path / "a.json").read_text(encoding="utf-8"))
    assert len(saved["table"]) == len(result.table)


@pytest.mark.parametrize(("window", "even"), [(4, 0), (10, 0.1)])
def test_the_induction_control_sees_only_the_window(window, even):
    found = lm.induction_heads(toys.random_model(window=window), length=9, repeats=2)
    assert found.controls["even attention"] == pytest.approx(even)
