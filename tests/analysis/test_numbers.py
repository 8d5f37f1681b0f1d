import math

import numpy as np
import pandas as pd
import pytest
import torch

import interp as ip
from interp.core.numbers import Estimate, estimates, named_numbers
from tests.views.awkward import ALL, Awkward, tiny

FRAME = pd.DataFrame({"x": [1, 2], "x low": [0, 1], "x high": [2, 3], "n": [5, 6]}, ["p", "q"])


@pytest.mark.parametrize(
    ("value", "wanted"),
    [
        (2, {"value": 2}),
        (np.True_, {"value": 1}),
        (torch.tensor(2.0, requires_grad=True), {"value": 2}),
        (torch.tensor([[1, 2]]), {"0, 0": 1, "0, 1": 2}),
        (np.array([1.5]), {"0": 1.5}),
        ([1, {"a": 2}], {"0": 1, "1 a": 2}),
        ({"a": {"b": 1}, "note": "text", "none": None}, {"a b": 1}),
        ({"low": 1, "high": 2}, {"low": 1, "high": 2}),
        (pd.Series({("a", 1): 3}), {"a, 1": 3}),
        (FRAME, {"x p": 1, "x q": 2, "n p": 5, "n q": 6}),
        (FRAME.loc["q"], {"x": 2, "n": 6}),
        (pd.DataFrame({"head": ["h", "k"], "value": [1, 2]}), {"h": 1, "k": 2}),
    ],
)
def test_each_kind_of_value_gets_names(value, wanted):
    found = named_numbers(value)
    assert found == wanted and {type(number) for number in found.values()} == {float}


def test_intervals_stay_with_their_numbers():
    found = estimates({"frame": FRAME, "own": Estimate(1, 0, 3)})
    assert found["frame", "x", "q"] == (2, 1, 3) and found["own",] == (1, 0, 3)
    assert math.isnan(found["frame", "n", "q"].low)


def test_results_give_their_findings():
    run = tiny(Awkward())
    batch = run.task.sample(96)
    evaluation, heads = run.evaluate(batch), ip.head_scores(run, batch)
    assert named_numbers(evaluation) == pytest.approx(evaluation.metrics)
    wanted = [table[ALL]["L1H0"] for table in (heads.table, heads.low, heads.high)]
    assert list(estimates(heads)[ALL, "L1H0"]) == wanted
    probe = ip.probe(run, ALL, batch, "blocks.0.hook_resid_post")
    assert list(estimates(probe).values()) == [tuple(probe.table[["score", "low", "high"]].iloc[0])]
    circuit = ip.find_circuit(run, run.task.pairs(ALL, n=8))
    assert estimates(circuit) == {("faithfulness",): (circuit.faithfulness, *circuit.interval)}


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        (None, "returned None, which holds no numbers"),
        ("0.5", "holds no numbers"),
        ({}, "holds no numbers"),
        (torch.zeros(1).expand(10**6, 10**6), "more than 10,000"),
        (torch.tensor([1j]), "complex"),
        ({1: 1, "1": 2}, "both named '1'"),
        ({"a b": 1, "a": {"b": 2}}, "both named 'a b'"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_what_cannot_be_named_is_refused(value, reason):
    with pytest.raises((TypeError, ValueError), match=reason):
        named_numbers(value)
