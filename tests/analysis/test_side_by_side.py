import math

import pytest
import torch

import interp as ip
from interp.learners import OLS, NGram

COINS = [{"start": [1], "transitions": [[1]], "emissions": [[p, 1 - p]]} for p in (0.1, 0.9)]
TASK = ip.tasks.HMMMixture(COINS, length=16)


def uniform(batch):
    return torch.tensor([0, 0, -1e9]).expand(*batch.mask.shape, 3)


def test_lines_have_their_closed_forms():
    known = TASK.replace(prior=[1, 0])
    found = ip.icl.side_by_side([uniform, TASK, known], task=TASK).table["kl"]["samples"]
    assert list(found.index.unique(0)) == [
        "uniform",
        "oracle of HMMMixture",
        "oracle of HMMMixture (2)",
    ]
    assert found["oracle of HMMMixture"].abs().max() < 1e-6
    assert found["uniform"][0] == pytest.approx(0, abs=1e-6)
    one_toss = math.log(2) + 0.82 * math.log(0.82) + 0.18 * math.log(0.18)
    assert found["uniform"][1] == pytest.approx(one_toss, abs=1e-5)
    assert found["oracle of HMMMixture (2)"][0] == pytest.approx(math.log(0.5 / 0.3), abs=1e-5)


def test_a_run_and_the_oracle_score_as_in_its_evaluation():
    run = ip.load("dyck")
    batch = run.task.sample(8)
    found = ip.icl.side_by_side(run, batch, by="top")
    own = run.evaluate(batch).by("top").table
    assert found.table.loc["samples", "dyck"].equals(own.drop(columns="oracle"))
    assert (found.table["close_accuracy"]["samples", "oracle"] == own["oracle"]).all()
    labels = [label.get_text() for label in found.plot().axes[0].get_xticklabels()]
    assert labels == list(own.index)


def test_an_ngram_is_exact_within_its_window_and_at_chance_beyond():
    task = ip.tasks.Automaton("parity", length=6)
    kl = ip.icl.side_by_side([NGram(4)], task=task, metric="kl").table["kl"]["samples", "4-gram"]
    # Three symbols give the parity at position 2, and by chance at the three later ones.
    right, wrong = -math.log(5 / 8), -math.log(3 / 8)
    assert kl.iloc[:3].tolist() == pytest.approx([0, 0, right], abs=0.01)
    assert kl.iloc[3:].mean() == pytest.approx((right + wrong) / 2, abs=0.02)


def test_regression_learners_get_a_panel_for_each_batch():
    task = ip.tasks.LinearRegression(d=2, points=5)
    data = {"clean": task.sample(64), "noisy": task.replace(noise=1.0).sample(64)}
    found = ip.icl.side_by_side({"$a$": OLS()}, data, task=task, metric="loss")
    assert found.table["loss"]["clean", "$a$", 8] < 1e-6 < found.table["loss"]["noisy", "$a$", 8]
    assert [panel.get_title() for panel in found.plot().axes] == list(data)
    assert "$a$" in repr(found)


def test_counting_in_context_equals_fitting_to_each_prefix():
    inputs = torch.randint(3, (2, 14), generator=torch.Generator().manual_seed(0))
    for order in (1, 3, 20):
        ngram = NGram(order, smoothing=0.5)
        found = ngram.in_context()(inputs, 4)
        assert torch.allclose(found[:, 0].exp(), torch.tensor(0.25))
        for row, at in [(0, 1), (0, 13), (1, 6), (1, 13)]:
            seen = inputs[row, None, : at + 1]
            fitted = ngram.fit(seen[:, :-1], seen[:, 1:], seen[:, 1:] >= 0, 4)
            assert torch.allclose(found[row, at], fitted(seen)[0, -1], atol=1e-5)
    with pytest.raises(ValueError, match="ids from 0"):
        NGram().in_context()(inputs, 2)


@pytest.mark.parametrize("name", ["hmm-mixture", "hmm-mixture-lstm"])
def test_the_zoo_learns_seen_concepts_in_context_and_not_unseen_ones(name):
    shifts = ["standard", "unseen concepts"]
    found = ip.icl.curves(
        ip.load(name), shifts=shifts, baselines=[], examples=[0, 16, 18, 20], n=96
    )
    accuracy = found.table["accuracy"]
    first, *late = accuracy["standard", name]
    assert sum(late) / 3 > max(0.85, first + 0.1)
    assert accuracy["unseen concepts", name].max() < 0.5
    assert accuracy["unseen concepts", "oracle"].max() < 0.5


PARITY = ip.tasks.Automaton("parity", length=4)


@pytest.mark.parametrize(
    ("message", "predictors", "options"),
    [
        ("no predictors", [], {"task": TASK}),
        ("task=", [NGram()], {}),
        ("ip.load opens", ["dyck"], {"task": TASK}),
        ("data is a Batch", [uniform], {"task": TASK, "data": "0 1"}),
        ("no metric 'error'", [uniform], {"task": TASK, "metric": "error"}),
        ("no one-number variable 'posterior'", [uniform], {"task": TASK, "by": "posterior"}),
        (r"uniform must return .* \[512, 4, 2\]", [uniform], {"task": PARITY}),
        ("predicts the next token", [NGram().in_context()], {"task": PARITY}),
        ("needs tokens", [NGram()], {"task": ip.tasks.LinearRegression()}),
        ("other ids", [PARITY], {"task": TASK}),
    ],
)
def test_bad_input_is_named(message, predictors, options):
    with pytest.raises((TypeError, ValueError), match=message):
        ip.icl.side_by_side(predictors, **options)


def test_curves_say_what_a_task_of_tokens_lacks():
    with pytest.raises(TypeError, match="side_by_side takes any task"):
        ip.icl.curves(NGram(), PARITY)
    with pytest.raises(ValueError, match="counts from 0 to 20"):
        ip.icl.curves(NGram(), ip.tasks.HMMMixture(), examples=[21], n=2)
