import math

import pytest
import torch

import interp as ip
from interp.core.seeds import stream
from interp.tasks import ModularAddition

TASK = ModularAddition(p=11, share=0.4)


def cells(batch):
    return [tuple(row) for row in batch.inputs[:, :2].tolist()]


@pytest.mark.parametrize("task", [TASK, ModularAddition(), ModularAddition(2, 0.5)], ids=repr)
def test_it_passes_the_checks(task):
    assert not ip.check_task(task, n=256).unchecked


def test_training_never_sees_a_test_pair():
    train, test = (set(cells(TASK.table(split))) for split in ("train", "test"))
    assert (len(train), len(test), len(train | test)) == (48, 73, 121)
    for step in range(3):
        assert set(cells(TASK.draw(48, stream(step, "train")))) == train
    assert set(cells(TASK.draw(500, stream(0, "train")))) == train
    assert set(cells(TASK.replace(split_seed=1).table("train"))) != train


def test_samples_cover_the_table_and_have_the_right_answers():
    batch = TASK.sample(121, seed=3)
    assert sorted(cells(batch)) == cells(TASK.table())
    assert batch.targets[batch.mask].tolist() == [(a + b) % 11 for a, b in cells(batch)]
    assert batch.mask[:, 2].all() and TASK.loss(TASK.oracle(batch), batch).mean() == 0


def test_a_memoriser_scores_nothing_on_the_main_metric():
    batch = TASK.sample(121)
    known = set(cells(TASK.table("train")))
    wrong = torch.tensor([cell not in known for cell in cells(batch)])
    outputs = torch.nn.functional.one_hot((batch.targets + wrong[:, None]) % 11, 11) * 30.0
    scores = {name: float(score.mean()) for name, score in TASK.metrics(outputs, batch).items()}
    assert list(scores) == ["test_accuracy", "train_accuracy", "test_loss", "train_loss"]
    assert list(scores.values()) == pytest.approx([0, 1, 30, 0], abs=1e-5)


def test_stored_scores_are_measured_on_both_parts():
    run = ip.train(TASK, {"d_model": 16}, steps=60, lr=2e-2, weight_decay=0, progress=False)
    assert run.scores["train_accuracy"] > 0.9 and run.scores["test_accuracy"] < 0.5
    held_out = run.evaluate(TASK.table("test")).metrics
    assert held_out["test_accuracy"] == pytest.approx(run.scores["test_accuracy"])
    assert math.isnan(held_out["train_accuracy"])


@pytest.mark.parametrize(("variable", "at"), [("a", 0), ("b", 1), ("sum", 1)])
def test_pairs_change_one_number(variable, at):
    pairs = TASK.pairs(variable, n=200)
    assert (pairs.clean != pairs.corrupt).sum(0).tolist() == [200 * (i == at) for i in range(3)]
    for ids, answers in (pairs.clean, pairs.answers), (pairs.corrupt, pairs.counterfactuals):
        assert answers.equal((ids[:, 0] + ids[:, 1]) % 11)


@pytest.mark.parametrize("variable", ["a", "b"])
def test_both_sides_of_a_pair_are_held_out(variable):
    pairs, test_cells = TASK.pairs(variable, n=200), set(cells(TASK.table("test")))
    for inputs in pairs.clean, pairs.corrupt:
        assert {(a, b) for a, b, _ in inputs.tolist()} <= test_cells


def test_probe_data_is_held_out_unless_the_variable_is_the_split():
    batch = TASK.table()
    assert cells(TASK.select_probe_data(batch, "sum")) == cells(TASK.table("test"))
    assert len(TASK.select_probe_data(batch, "split")) == 121


def test_a_large_sample_has_no_repeats():
    assert sorted(cells(TASK.sample(500))) == cells(TASK.table())


def test_typed_sums():
    batch = TASK.encode(["10+4", "10 + 4 =", "10 4", [10, 4], "10"])
    assert batch.inputs[:4].tolist() == [[10, 4, 11]] * 4
    assert batch.targets[batch.mask].tolist() == [3] * 4


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda: TASK.encode("11+4"), "'11' is not one of"),
        (lambda: TASK.encode("1+2+3"), "not two numbers"),
        (lambda: TASK.encode("1 ="), "not two numbers"),
        (lambda: TASK.table("validation"), "Choose from: train, test, all"),
        (lambda: TASK.pairs("split"), "Choose from: a, b, sum"),
        (lambda: ModularAddition(p=3, share=0.01), "none for training"),
        (lambda: ModularAddition(p=2, share=0.75).pairs("a"), "no two held-out sums"),
        (lambda: ModularAddition(p=10**6), "1024"),
        (lambda: TASK.sample(10**12), "GB"),
    ],
)
def test_bad_input_is_refused(call, reason):
    with pytest.raises((ValueError, MemoryError), match=reason):
        call()
