"""A label of -100 leaves its position out, and NaN in a real-valued label raises ValueError."""

from dataclasses import replace

import pandas as pd
import pytest
import torch

import interp as ip
from interp.tasks import NO_TARGET
from interp.tasks.pairs import subset

SITE = "blocks.0.hook_resid_post"


@pytest.fixture(scope="module")
def run():
    return ip.load("dyck")


@pytest.fixture
def batch(run):
    return run.task.replace(length=16).sample(48)


def sample_positions(batch):
    return torch.rand(batch.mask.shape, generator=torch.Generator().manual_seed(0)) < 0.4


def unlabel_variable(batch, name, positions):
    values = batch.latents[name].masked_fill(positions, NO_TARGET)
    return replace(batch, latents=batch.latents | {name: values})


def assert_unlabelled_equals_masked(analyse, batch):
    positions = sample_positions(batch)
    unlabelled = replace(batch, targets=batch.targets.masked_fill(positions, NO_TARGET))
    expected = analyse(replace(batch, mask=batch.mask & ~positions)).table
    pd.testing.assert_frame_equal(analyse(unlabelled).table, expected)
    assert not expected.equals(analyse(batch).table)


SCORING_ANALYSES = {
    "evaluate": lambda run, batch: run.evaluate(batch),
    "breakdown": lambda run, batch: run.evaluate(batch).by("position"),
    "ablate": lambda run, batch: ip.ablate(run, "mlp", batch=batch),
    "steer": lambda run, batch: ip.steer(run, torch.ones(64), SITE, strengths=[1], batch=batch),
    "erase": lambda run, batch: ip.erase(run, next(iter(batch.latents)), SITE, batch),
    "logit_lens": ip.logit_lens,
    "attribute": ip.attribute,
}


@pytest.mark.parametrize("name", SCORING_ANALYSES)
def test_unlabelled_targets_are_masked(run, batch, name):
    assert_unlabelled_equals_masked(lambda batch: SCORING_ANALYSES[name](run, batch), batch)


def test_masked_prediction_masks_unlabelled_targets():
    run = ip.load("pcfg")
    batch = run.task.replace(length=8).sample(16)
    assert_unlabelled_equals_masked(
        lambda batch: ip.masked_prediction(run, batch, windows=[0]), batch
    )


def test_the_oracle_still_scores_the_end_of_a_text(run):
    positions = run.evaluate("(((").table["positions"]
    assert positions.to_dict() == {"loss": 3, "close_accuracy": 3}


@pytest.mark.parametrize("name", SCORING_ANALYSES)
def test_nan_target_raises_only_where_it_is_scored(name):
    run = ip.load("regression")
    batch = run.task.sample(32)
    batch.targets[~batch.mask] = torch.nan
    assert SCORING_ANALYSES[name](run, batch).table.iloc[:, 0].notna().all()
    position = int(batch.mask[3].nonzero()[-1])
    batch.targets[3, position] = torch.nan
    with pytest.raises(ValueError, match=f"batch.targets has NaN .* 3 at position {position}"):
        SCORING_ANALYSES[name](run, batch)


@pytest.mark.parametrize(
    "analyse",
    [
        lambda run, batch: ip.probe(run, "weight", batch, SITE),
        lambda run, batch: ip.pca(run, "weight", batch, SITE),
        lambda run, batch: ip.erase(run, "weight", SITE, batch),
        lambda run, batch: run.evaluate(batch).by("weight", "loss"),
    ],
)
def test_nan_in_a_variable_is_named(run, batch, analyse):
    batch.latents["weight"] = batch.latents["depth"].float()
    batch.latents["weight"][40, 5] = torch.nan
    with pytest.raises(ValueError, match="weight has NaN or infinity in sequence 40 at position 5"):
        analyse(run, batch)


@pytest.mark.parametrize("analyse", [ip.probe, ip.pca])
def test_probes_leave_out_unlabelled_positions(run, batch, analyse):
    positions = sample_positions(batch)
    result = analyse(run, "top", unlabel_variable(batch, "top", positions), SITE)
    expected = analyse(run, "top", batch, SITE, where=~positions)
    pd.testing.assert_frame_equal(result.table, expected.table)


@pytest.mark.parametrize("name", ["top", "depth"])
def test_a_breakdown_has_no_group_for_unlabelled_positions(run, batch, name):
    positions = sample_positions(batch)
    evaluation = run.evaluate(unlabel_variable(batch, name, positions))
    expected = run.evaluate(replace(batch, mask=~positions)).by(name)
    pd.testing.assert_frame_equal(evaluation.by(name).table, expected.table)
    assert evaluation.metrics == run.evaluate(batch).metrics  # the metric reads both variables


def test_an_eraser_is_fitted_on_labelled_positions(run, batch):
    positions = (torch.arange(16) < 8).expand_as(batch.mask)
    result = ip.erase(run, "top", SITE, unlabel_variable(batch, "top", positions))
    expected = ip.erase(run, "top", ip.Site(SITE, positions=slice(8, None)), batch)
    columns = ["rank", "readable_before", "readable"]
    assert result.table[columns].iloc[0].tolist() == pytest.approx(
        expected.table[columns].iloc[0].tolist(), abs=1e-4
    )


def test_a_real_variable_may_equal_the_unlabelled_value(run, batch):
    table = run.evaluate(unlabel_variable(batch, "distance", sample_positions(batch))).by(
        "distance"
    )
    assert NO_TARGET in table.table.index


@pytest.mark.parametrize(
    "analyse",
    [
        lambda run, batch: ip.probe(run, "top", batch, SITE),
        lambda run, batch: ip.erase(run, "top", SITE, batch),
        lambda run, batch: run.evaluate(batch).by("top"),
    ],
)
def test_a_variable_without_labels_is_named(run, batch, analyse):
    with pytest.raises(ValueError, match="top is unlabelled"):
        analyse(run, unlabel_variable(batch, "top", batch.real))


@pytest.mark.parametrize(
    "analyse",
    [
        lambda run, pairs: ip.interchange(run, pairs, ip.Site(SITE, subspace=torch.eye(64, 4))),
        lambda run, pairs: ip.das(run, pairs, SITE, steps=2),
        ip.attribute,
    ],
)
def test_unlabelled_pairs_are_dropped(run, analyse):
    pairs, is_labelled = run.task.pairs("top", n=48, length=8), torch.arange(48) % 4 > 0
    unlabelled = replace(pairs, answers=pairs.answers.where(is_labelled, NO_TARGET))
    expected = analyse(run, subset(pairs, is_labelled)).table
    pd.testing.assert_frame_equal(analyse(run, unlabelled).table, expected)


@pytest.mark.parametrize(
    ("model", "variable", "analyse"),
    [("dyck", "match", ip.structural_probe), ("pcfg", "depth", ip.parse_probe)],
)
def test_a_tree_with_an_unlabelled_node_is_left_out(model, variable, analyse):
    run = ip.load(model)
    batch = run.task.replace(length=8).sample(60)
    positions = torch.zeros_like(batch.real)
    positions[50:, 1] = True
    result = analyse(run, variable, unlabel_variable(batch, variable, positions), SITE)
    expected = analyse(run, variable, batch[:50], SITE)
    pd.testing.assert_frame_equal(result.table, expected.table, atol=1e-3)


def test_an_unlabelled_position_is_not_a_failure():
    class PartlyLabelled(ip.tasks.Automaton):
        def annotate(self, inputs, real):
            batch = super().annotate(inputs, real)
            return replace(batch, targets=batch.targets.masked_fill(inputs == 1, NO_TARGET))

    model = ip.built.counter(ip.tasks.Automaton("C3", length=8)).model
    assert ip.find_failures(ip.Run(model, PartlyLabelled("C3", length=8)), tokens=1024).inputs == []
