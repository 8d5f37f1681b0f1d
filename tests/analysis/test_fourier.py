import math

import pytest
import torch
import torch.nn.functional as F

import interp as ip
from interp.analysis.fourier import Waves
from interp.training.train import fresh_run
from tests.importing.test_own_ids import shuffled

P = 23
RNG = torch.Generator().manual_seed(0)
TRAINING = torch.rand(P, P, generator=RNG) < 0.4
NOISE = torch.randn(P, P, P, generator=RNG).double()
SUMS = (torch.arange(P)[:, None] + torch.arange(P)) % P
LOOKUP = 12.0 * F.one_hot(SUMS, P) * TRAINING[..., None]


def wave(k, p=P, sign=1):
    n = torch.arange(p).double()
    return (2 * math.pi * k / p * (n[:, None, None] + sign * n[:, None] - n)).cos()


@pytest.fixture(scope="module")
def run():
    return ip.load("grokking")


def test_planted_waves_are_found_with_their_sizes():
    planted = 6 * wave(2) + 8 * wave(7)
    waves = Waves(planted + 10 * wave(5, sign=-1), TRAINING)  # a wave in a - b is no use
    assert waves.key_frequencies() == [2, 7]
    assert waves.amplitudes.tolist() == pytest.approx([0, 6, 0, 0, 0, 0, 8, 0, 0, 0, 0], abs=1e-9)
    assert waves.shares[[1, 6]].tolist() == pytest.approx([0.18, 0.32])
    wanted = F.cross_entropy(planted.flatten(0, 1), SUMS.flatten())
    assert waves.restricted([2, 7]) == pytest.approx(float(wanted))
    assert waves.restricted([3, 5]) == pytest.approx(math.log(P))
    assert Waves(planted, TRAINING).excluded([2, 7]) == pytest.approx(math.log(P))


def test_an_even_modulus_counts_its_middle_frequency_once():
    waves = Waves(3 * wave(6, 12) + 2 * wave(1, 12), TRAINING[:12, :12])
    assert waves.amplitudes.tolist() == pytest.approx([2, 0, 0, 0, 0, 3], abs=1e-9)
    assert waves.shares.tolist() == pytest.approx([2 / 11, 0, 0, 0, 0, 9 / 11], abs=1e-9)


def test_a_part_is_the_least_squares_fit_of_cos_and_sin():
    waves, angles = Waves(NOISE, TRAINING), 2 * math.pi * 4 / P * SUMS.flatten().double()
    basis = torch.stack([angles.cos(), angles.sin()], 1)
    assert torch.allclose(waves.part([4]), basis @ basis.pinverse() @ waves.logits)


@pytest.mark.parametrize("logits", [NOISE, LOOKUP, LOOKUP + NOISE, 0 * NOISE, -9 * wave(3)])
def test_noise_and_lookup_tables_have_no_key_frequency(logits):
    assert Waves(logits, TRAINING).key_frequencies() == []


def test_excluding_frequencies_does_not_hurt_a_lookup_table():
    assert Waves(LOOKUP, TRAINING).excluded([2, 7]) < 0.01


def test_an_untrained_model_has_none(run):
    found = ip.fourier(run.untrained())
    assert found.frequencies == [] and found.summary.startswith("No frequency")


def test_the_zoo_model_adds_with_a_few_waves(run):
    found = ip.fourier(run)
    loss, random = found.losses["model"], found.losses["random frequencies"]
    assert 2 <= len(found.frequencies) <= 6
    assert found.table.loc[found.frequencies, ["embedding", "logits"]].sum().min() > 0.8
    assert loss["restricted"] < 1e-3 and random["restricted"] > math.log(47) - 0.1
    assert loss["excluded"] > math.log(47) and random["excluded"] < 1e-3
    for part in "train", "test":
        assert loss[part] == pytest.approx(run.scores[f"{part}_loss"], rel=0.02, abs=1e-7)


def test_it_generalises_long_after_it_fits_and_the_waves_come_first(run):
    key = ip.fourier(run).frequencies
    scores = ip.over_checkpoints(run, lambda then: then.evaluate().metrics)
    fits, generalises = (scores.reaches(f"{part}_accuracy", 0.99) for part in ("train", "test"))
    assert generalises > 10 * fits
    early, late = 900, 1500
    assert fits < early and scores.curve("test_accuracy")[[early, late]].max() < 0.45
    waves = ip.over_checkpoints(run, lambda then: ip.fourier(then, key), steps=[early, late])
    change = waves.table.loc[late] - waves.table.loc[early]
    assert change["restricted loss key"] < -0.3 and change["excluded loss key"] > 0.3
    assert change["restricted loss random"] > 0 > change["excluded loss random"]


def test_a_models_own_ids_change_nothing(run):
    tokens, classes = run.task.vocabulary, run.task.classes
    orders = [sorted(range(len(names)), key=names.__getitem__) for names in (tokens, classes)]
    other = ip.Run(shuffled(run, *orders), run.task, ids=sorted(tokens), class_ids=sorted(classes))
    columns = ["embedding", "unembedding", "logits"]
    ours, theirs = (ip.fourier(each).table[columns].to_numpy() for each in (run, other))
    assert theirs == pytest.approx(ours, abs=1e-5)


def test_recurrent_models_and_too_many_frequencies_for_a_control():
    lstm = fresh_run(ip.tasks.ModularAddition(p=7), {"architecture": "lstm", "d_model": 8})
    found = ip.fourier(lstm, [1, 2])
    assert found.table["embedding"].sum() == pytest.approx(1)
    assert found.losses["random frequencies"].isna().all() and "nan" not in found.summary


def test_bad_requests_are_refused(run):
    for frequencies in [0], [24], [1.5], 3, "12":
        with pytest.raises(ValueError, match="whole numbers from 1 to 23"):
            ip.fourier(run, frequencies)
    with pytest.raises(NotImplementedError, match="Dyck has no table of sums"):
        ip.fourier(ip.load("dyck"))

    class Subtraction(ip.tasks.ModularAddition):
        def table(self, split="all"):
            batch = super().table(split)
            return ip.Batch(batch.inputs, (batch.latents["a"] - batch.latents["b"]) % self.p)

    with pytest.raises(ValueError, match="needs addition modulo 5"):
        ip.fourier(fresh_run(Subtraction(p=5)))
