import math

import pytest
import torch

import interp as ip
from interp.core.numbers import Estimate
from tests.views.awkward import ALL, TINY, Awkward, tiny


@pytest.fixture(scope="module")
def run():
    return ip.train(Awkward(), TINY, steps=8, checkpoints=[2, 4, 6], progress=False)


@pytest.fixture(scope="module")
def induction():
    return ip.load("induction")


def test_each_step_has_its_own_weights_and_loss(run):
    before = run.model.weights()
    table = ip.over_checkpoints(run, lambda then: then.model.W_U[0, 0]).table
    stored = [run.untrained().model.weights(), *run.checkpoints.values(), before]
    assert table.index.tolist() == [0, 2, 4, 6, 8]
    assert table["value"].tolist() == [float(each["unembed.W_U"][0, 0]) for each in stored]
    assert table["value"].is_unique
    assert table["training loss"].tolist() == run.losses[[0, 2, 4, 6, 7]].tolist()
    assert all(torch.equal(before[name], now) for name, now in run.model.weights().items())


def test_a_result_keeps_its_intervals(run):
    batch = run.task.sample(64)
    found = ip.over_checkpoints(run, lambda then: then.evaluate(batch), steps=[8, 4])
    wanted = run.at(4).evaluate(batch).table.loc["loss", ["value", "low", "high"]]
    assert found.table.loc[4, ["loss", "loss low", "loss high"]].tolist() == wanted.tolist()
    assert list(found.panels) == ["loss", ALL] and found.table.index.tolist() == [4, 8]


def test_each_named_analysis_has_a_panel(run):
    analyses = {
        "training loss": lambda then: 1,
        "tensor": lambda then: torch.arange(9) * then.step,
        "dict": lambda then: {"always": 0, **({"later": 1} if then.step > 2 else {})},
    }
    found = ip.over_checkpoints(run, analyses)
    assert [len(lines) for lines in found.panels.values()] == [1, 9, 2]
    assert found.curve("tensor 3").tolist() == [0, 6, 12, 18, 24]
    assert found.curve("dict later").index.tolist() == [4, 6, 8]
    axes = found.plot().axes
    assert len(axes) == 4 and axes[2].get_legend().get_texts()[-1].get_text() == "3 more"


def test_a_jump_is_dated_and_a_flat_curve_is_not(run):
    found = ip.over_checkpoints(
        run,
        lambda then: {
            "falls": -1 if then.step >= 6 else 3,
            "flat": 2,
            "unsure": Estimate(then.step, then.step - 5, then.step + 5),
            "undefined": math.nan,
        },
    )
    assert [found.halfway(name) for name in found.panels["value"]] == [6, None, None, None]
    assert found.reaches("unsure", 3) == 4 and found.reaches("unsure", 9) is None
    assert found.reaches("falls", 0) == 6


def test_a_refusal_names_its_step_or_leaves_a_gap(run):
    def picky(then):
        if then.step < 4:
            raise ValueError("Too early.")
        return 1

    with pytest.raises(ValueError, match="In picky, at step 0"):
        ip.over_checkpoints(run, {"picky": picky})
    found = ip.over_checkpoints(run, {"picky": picky}, errors="gap")
    assert found.gaps == {("picky", 0): "Too early.", ("picky", 2): "Too early."}
    assert found.curve("picky").index.tolist() == [4, 6, 8] and "Too early." in found.summary
    with pytest.raises(ValueError, match="refused at every step"):
        ip.over_checkpoints(run, picky, steps=[0, 2], errors="gap")
    with pytest.raises(AttributeError):
        ip.over_checkpoints(run, lambda then: then.misspelt, errors="gap")


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda run: ip.over_checkpoints(tiny(Awkward())), "kept no checkpoints"),
        (lambda run: ip.over_checkpoints(run.model), "takes a Run"),
        (lambda run: ip.over_checkpoints(run, 0.5), "function of a run"),
        (lambda run: ip.over_checkpoints(run, {}), "function of a run"),
        (lambda run: ip.over_checkpoints(run, lambda then: None), "no numbers"),
        (lambda run: ip.over_checkpoints(run, steps=[3]), "Choose from: 0, 2, 4, 6, 8"),
        (lambda run: ip.over_checkpoints(run, steps=3), "list of steps"),
        (lambda run: ip.over_checkpoints(run, steps=[]), "empty"),
        (lambda run: ip.over_checkpoints(run, errors="ignore"), "raise, gap"),
        (lambda run: ip.over_checkpoints(run, lambda then: 1).curve("x"), "no curve 'x'"),
    ],
)
def test_bad_requests_are_refused(run, call, reason):
    with pytest.raises((TypeError, ValueError), match=reason):
        call(run)


def test_prefix_matching_and_the_in_context_score_jump_together(induction):
    batch = induction.task.sample(128)

    def scores(then):
        heads = ip.lm.induction_heads(then, length=12)
        return {"matching": heads.table["prefix matching"].max(), **then.evaluate(batch).metrics}

    found = ip.over_checkpoints(induction, scores)
    both = found.table[["matching", "in_context_score"]]
    progress = (both - both.iloc[0]) / (both.iloc[-1] - both.iloc[0])
    assert both.iloc[-1, 0] > 0.9 and both.iloc[-1, 1] < -1.5
    assert progress.loc[:200].abs().max().max() < 0.15 and progress.loc[340:].min().min() > 0.75
    assert abs(found.halfway("matching") - found.halfway("in_context_score")) <= 50


def test_the_circuit_has_the_previous_token_head_feed_the_induction_heads_keys(induction):
    previous = ip.head_scores(induction).table["previous token"].idxmax()
    heads = ip.lm.induction_heads(induction, length=12).heads
    circuit = ip.find_circuit(
        induction, induction.task.pairs("source", length=24), faithfulness=0.9
    )
    assert {("embed", f"{previous}.v"), (previous, f"{heads[0]}.k"), (heads[0], "logits")} <= {
        *circuit.edges
    }
    assert all(to.endswith(".k") for _, to in circuit.edges if to.startswith("L1"))
    assert circuit.faithfulness > 0.88 and max(circuit.random) < 0.2 and circuit.knocked_out < 0.1


def test_there_is_no_induction_head_before_the_jump(induction):
    assert ip.lm.induction_heads(induction.at(140), length=12).heads == []


def test_a_tasks_start_token_opens_the_repeats_and_is_not_repeated(induction):
    rows = []
    with induction.model.embed.register_forward_pre_hook(lambda _, inputs: rows.extend(inputs)):
        ip.lm.induction_heads(induction, length=26, repeats=2)
    starts = rows[0] == induction.task.vocabulary.index("|")
    assert starts[:, 0].all() and not starts[:, 1:].any()
