"""The pairs that a circuit is measured on were not used to find it."""

import dataclasses
import itertools

import pytest
import torch

import interp as ip
from interp.analysis.circuits.held_out import iter_trials
from interp.tasks.pairs import subset


def get_keys(pairs):
    rows = zip(pairs.clean.tolist(), pairs.corrupt.tolist(), strict=True)
    return [frozenset(map(tuple, row)) for row in rows]


@pytest.mark.parametrize(("length", "origin"), [(4, "held-out"), (8, "fresh"), (24, "fresh")])
def test_no_pair_is_in_two_trials(length, origin):
    run = ip.built.counter(ip.tasks.Automaton("parity", length=length))
    pairs = run.task.pairs("state", n=64)
    origins, trials = zip(*itertools.islice(iter_trials(run, pairs, None, 0), 4), strict=True)
    assert origins[0] == "given" and set(origins[1:]) == {origin}
    for first, second in itertools.combinations(trials, 2):
        assert not set(get_keys(first.pairs)) & set(get_keys(second.pairs))
    if origin == "fresh":
        assert all(len(set(get_keys(trial.pairs))) == len(trial.pairs) for trial in trials[1:])
    assert ip.find_circuit(run, pairs).settings["tested_on"] == origin


def test_edited_pairs_are_not_tested_on_the_original_distribution():
    run = ip.built.dyck(ip.tasks.Dyck(k=2, depth=3, length=12))
    pairs = run.task.pairs("top")
    assert dataclasses.replace(pairs, corruption="renamed", clean=pairs.clean.clone()).can_redraw
    for edited in (
        dataclasses.replace(pairs, corrupt=pairs.corrupt.roll(1, 0)),
        dataclasses.replace(pairs, answers=pairs.counterfactuals, counterfactuals=pairs.answers),
        dataclasses.replace(pairs, at=-3),
        subset(pairs, torch.arange(32)),
    ):
        assert edited.redraw is None
    pairs.corrupt[0] = pairs.clean[0]
    assert ip.find_circuit(run, pairs).settings["tested_on"] == "held-out"
