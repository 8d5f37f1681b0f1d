import dataclasses

import pytest
import torch
from matplotlib.figure import Figure

import interp as ip
from interp.activations.edges import Graph
from interp.analysis.circuits import check_circuit, find
from interp.analysis.circuits.circuit import random_circuit
from scripts import score_circuits


@pytest.fixture(scope="module")
def run():
    return ip.load("dyck")


@pytest.fixture(scope="module")
def pairs(run):
    return run.task.pairs("top", n=32, seed=1, length=12)


@pytest.fixture(scope="module")
def circuit(run, pairs):
    return ip.find_circuit(run, pairs, faithfulness=0.8)


@pytest.mark.parametrize("case", ["Dyck-(3,4), depth", "Flip-flop"])
def test_every_method_finds_a_hand_built_circuit_with_and_without_a_disguise(case):
    rows = list(score_circuits.searches([case], seeds=1))
    assert len(rows) == 6
    for row in rows:
        assert row["found"] == row["right"] == row["true"] < row["edges"], row


def test_a_trained_circuit_is_small_and_holds_on_other_pairs(run, circuit):
    assert circuit.settings["tested_on"] == "fresh"
    assert circuit.faithfulness >= 0.8
    assert len(circuit.edges) < len(circuit.table) / 3
    assert max(torch.tensor(circuit.random).median(), circuit.knocked_out) < 0.4
    other = check_circuit(run, run.task.pairs("top", n=256, seed=2, length=12), circuit.edges)
    assert other.faithfulness == pytest.approx(circuit.faithfulness, abs=0.1)


def test_no_edge_of_the_circuit_can_be_spared(run):
    few = dataclasses.replace(run.task.pairs("top", n=1, length=12), redraw=None)
    found = ip.find_circuit(run, few, faithfulness=0.7)
    assert found.faithfulness >= 0.7
    assert "too few pairs to hold any out" in found.summary
    for edge in found.edges:
        assert abs(1 - check_circuit(run, few, set(found.edges) - {edge}).faithfulness) > 0.3


def test_trimming_in_groups_ends_at_the_same_small_circuit(monkeypatch):
    built = ip.built.disguise(ip.built.dyck(ip.tasks.Dyck(k=2, depth=3, length=12)))
    pairs = built.task.pairs("top")
    one_by_one = ip.find_circuit(built, pairs).edges
    monkeypatch.setattr(find, "GROUPS", 4)
    monkeypatch.setattr(find, "_grown", lambda trial, *_: trial.graph.exists)
    assert sorted(ip.find_circuit(built, pairs).edges) == sorted(one_by_one)


def test_every_edge_recovers_one_and_a_broken_path_nothing(run, pairs, circuit):
    every = check_circuit(run, pairs, circuit.graph.names(circuit.graph.exists))
    assert (every.faithfulness, every.knocked_out) == pytest.approx((1, 0))
    assert check_circuit(run, pairs, [("L1H0", "logits"), ("embed", "L0MLP")]).faithfulness == 0


def test_a_circuit_that_misses_on_fresh_pairs_grows_and_is_measured_again(run, pairs):
    seeds = []

    def others(n, seed):
        seeds.append(seed)
        return run.task.pairs("depth", n, seed, length=12)

    found = ip.find_circuit(run, dataclasses.replace(pairs, redraw=others), method="greedy")
    assert len(set(seeds)) == found.settings["draws"] > 2
    assert found.faithfulness >= 0.95 or "misses the requested 0.95" in found.summary
    assert found.faithfulness > 0.85


def test_pairs_are_held_out_with_their_duplicates(run, pairs):
    twice = ip.Pairs(pairs.clean[:5].repeat(3, 1), pairs.corrupt[:5].repeat(3, 1))
    about = ip.find_circuit(run, twice, faithfulness=0.5).settings
    assert (about["tested_on"], about["search_pairs"], about["test_pairs"]) == ("held-out", 9, 6)


@pytest.mark.parametrize("method", ["exact", "gradients"])
def test_a_metric_that_holds_the_answers_sees_only_its_own_pairs(run, pairs, method):
    def difference(logits):
        rows = torch.arange(len(pairs))
        return logits[rows, -1, pairs.answers] - logits[rows, -1, pairs.counterfactuals]

    settings = {"method": method, "faithfulness": 0.6}
    mine = ip.find_circuit(run, pairs, difference, **settings)
    usual = ip.find_circuit(run, dataclasses.replace(pairs, redraw=None), **settings)
    assert (mine.edges, mine.settings["metric"]) == (usual.edges, "difference")
    assert mine.faithfulness == pytest.approx(usual.faithfulness, abs=1e-4)


def test_linear_attention_carries_labels_through_its_values():
    run = ip.load("linear-attention")
    found = ip.find_circuit(run, run.task.pairs("moment"))
    assert set(found.edges) == {("embed", "L0H0.v"), ("L0H0", "logits")}


def test_an_untrained_model_gets_a_warning(run, pairs):
    found = check_circuit(run.untrained(), pairs, [("embed", "logits")])
    assert "may be chance" in found.summary


@pytest.mark.parametrize("size", [1, 2, 7, 40, 110])
def test_random_circuits_have_the_size_and_join_the_ends(size):
    graph, rng = Graph(ip.ModelConfig()), torch.Generator().manual_seed(0)
    for _ in range(5):
        kept = random_circuit(graph, size, rng)
        assert kept.sum() == (kept & graph.exists).sum() == size
        assert graph.connected(kept).sum() >= size - 1


def test_the_diagram_names_every_part_and_marks_the_ports_in_use(circuit, tmp_path):
    texts = [text.get_text() for text in circuit.plot().axes[0].texts]
    assert {*circuit.graph.sources, "logits"} <= set(texts)
    ports = sorted(end[-1] for end in {end for _, end in circuit.edges if "." in end})
    assert sorted(text for text in texts if text in ("q", "k", "v")) == ports
    figure = Figure()
    assert circuit.plot(figure.subplots()) is figure
    for suffix in ("svg", "csv", "json", "html"):
        assert circuit.save(tmp_path / f"circuit.{suffix}").stat().st_size


def test_bad_requests_name_their_cause(run, pairs):
    def changed(**settings):
        return ip.Run(ip.nn.build(run.model.config.replace(**settings)), run.task)

    refusals = {
        "no method 'acdc'": lambda: ip.find_circuit(run, pairs, method="acdc"),
        "at most 1, not 95": lambda: ip.find_circuit(run, pairs, faithfulness=95),
        "almost no gap": lambda: ip.find_circuit(run, ip.Pairs(pairs.clean, pairs.clean)),
        "task.pairs": lambda: ip.find_circuit(run, run.task.sample(4)),
        "needs a transformer": lambda: ip.find_circuit(changed(architecture="lstm"), pairs),
        "takes up to 20,000": lambda: ip.find_circuit(changed(n_layers=8, n_heads=32), pairs),
        "no gradient": lambda: ip.find_circuit(
            run, pairs, lambda x: x[:, -1].argmax(1) == pairs.answers, method="gradients"
        ),
        "does not come before": lambda: check_circuit(run, pairs, [("L1H0", "L0MLP")]),
        "no destination 'L0H0'": lambda: check_circuit(run, pairs, [("embed", "L0H0")]),
    }
    for message, request in refusals.items():
        with pytest.raises((ValueError, TypeError), match=message):
            request()
    assert not any(hook.live for hook in run.model.hook_dict.values())
