"""Training sets and test sets of tasks that hold a finite data set."""

import numpy as np
import pytest
import torch

import interp as ip
from interp.core.seeds import stream
from interp.tasks import LabelledStrings, Table
from interp.tasks.holdout import make_test_mask

TEXTS = [format(number, "07b") for number in range(128)]
MODEL = {"n_layers": 1, "d_model": 32}


def get_input_rows(batch):
    return [tuple(row) for row in batch.inputs.tolist()]


def get_label_set(labels):
    return set(labels.flatten().long().tolist())


def make_indexed_table(row_count, copies=1, **settings):
    """A table whose labels identify its rows."""
    indices = np.tile(np.arange(float(row_count)), copies)
    return Table(indices, indices, standardise=False, **settings)


@pytest.mark.parametrize("test_fraction", [0, 0.01, 0.2, 0.5, 0.99, 1])
def test_every_stratum_is_split_in_proportion(test_fraction):
    strata = torch.tensor([0] * 90 + [1] * 10 + [2] * 3)
    for seed in range(10):
        test_counts = strata[make_test_mask(strata, test_fraction, stream(seed))].bincount(None, 3)
        assert (test_counts - test_fraction * strata.bincount()).abs().max() < 1.5
        assert test_counts.sum() == round(test_fraction * len(strata))


def test_strings_are_split_by_distinct_text_and_class():
    texts = [" ".join(text) for text in TEXTS] + ["  ".join(text) for text in TEXTS]
    task = LabelledStrings(texts, [text < "0001010" for text in TEXTS] * 2)
    train_rows = set(get_input_rows(task.draw(999, stream(0))))
    test_rows = get_input_rows(task.sample(999))
    assert (len(train_rows), len(test_rows), len(train_rows | set(test_rows))) == (102, 26, 128)
    assert len(task.train_data) == task.training_population == 204
    assert task.test_data.targets[:, 0].sum() == 2
    assert set(get_input_rows(LabelledStrings(**task.model_dump()).test_data)) == set(test_rows)
    assert set(get_input_rows(task.replace(split_seed=1).test_data)) != set(test_rows)


def test_random_labels_score_at_chance_and_a_rule_generalises():
    labels = np.random.default_rng(3).integers(2, size=128)
    run = ip.train(
        LabelledStrings(TEXTS, labels), MODEL | {"n_layers": 2}, steps=200, lr=0.01, progress=False
    )
    assert run.evaluate(run.task.train_data).metrics["accuracy"] > 0.9
    assert 0.25 < run.scores["accuracy"] < 0.75
    task = LabelledStrings(TEXTS, [text[2] for text in TEXTS])
    assert ip.train(task, MODEL, steps=40, lr=0.02, progress=False).scores["accuracy"] == 1


def test_renumbered_strings_keep_the_split():
    task = LabelledStrings(TEXTS, [text[0] for text in TEXTS])
    model = ip.Transformer(ip.ModelConfig(d_vocab=5, d_output=2, n_ctx=9))
    run = ip.Run(model, task, ids=task.vocabulary[::-1])
    assert sorted(get_input_rows(run.sample())) == sorted(get_input_rows(run.task.test_data))
    assert set(get_input_rows(run.sample())).isdisjoint(get_input_rows(run.task.train_data))


def test_tiny_lists_of_strings():
    task = LabelledStrings(["a", "b"], [0, 1])
    assert len(task.train_data) == len(task.sample(8)) == 1
    with pytest.raises(ValueError, match="none can be held out"):
        LabelledStrings(["a", "a"], [0, 1]).sample(1)
    with pytest.raises(ValueError, match="leaves no text for training"):
        ip.train(task.replace(test_fraction=1))


def test_table_prompts_use_only_held_out_rows():
    table = make_indexed_table(100, copies=2)
    train_labels = get_label_set(table.draw(999, stream(0)).targets)
    test_labels = get_label_set(table.sample(999).targets)
    assert (len(train_labels), len(test_labels), len(train_labels | test_labels)) == (80, 20, 100)
    assert get_label_set(table.replace(points=15).prompts(99).ys) == test_labels
    assert get_label_set(table.draw_inputs(99, 3, stream(0))) == test_labels
    assert get_label_set(table.easier(points=2).draw(999, stream(0)).targets) == train_labels


def test_each_held_out_row_occurs_once_at_each_position():
    table = make_indexed_table(120, groups=np.arange(120) % 2)
    ip.check_task(table, 64)
    labels = table.unpack(table.sample(999))[1].long()
    assert [len(column.unique()) for column in labels.T] == [len(labels)] * 3 == [24] * 3
    assert (labels.sort().values.diff() > 0).all() and (labels % 2 == labels[:, :1] % 2).all()
    assert (labels[:, 0] % 2).sum() == 12


def test_example_ids_identify_table_rows():
    table = make_indexed_table(100)
    batch = table.sample(99)
    ids, labels = table.get_example_ids(batch)[batch.mask], batch.targets[batch.mask]
    assert (ids[:, None] == ids).equal(labels[:, None] == labels)


def test_small_groups_are_held_out_whole():
    table = make_indexed_table(50, groups=np.arange(50) // 5)
    train_groups = get_label_set(table.draw(999, stream(0)).targets // 5)
    test_groups = get_label_set(table.sample(999).targets // 5)
    assert (table.split_by, len(train_groups), len(test_groups)) == ("group", 8, 2)
    assert train_groups.isdisjoint(test_groups)


def test_a_table_too_small_to_split_can_only_be_scored():
    table = make_indexed_table(5)
    assert len(table.sample(99)) == 5
    with pytest.raises(ValueError, match="has 0 training rows with test_fraction=1"):
        ip.train(table)


def test_standardisation_is_fitted_on_training_rows():
    xs = np.random.default_rng(0).exponential(size=50)
    table = Table(xs, xs**2)
    for values in table.unpack(table.draw(999, stream(0))):
        values = values.unique()
        assert [values.mean(), values.std(correction=0)] == pytest.approx([0, 1], abs=1e-5)


def test_a_memorised_table_scores_at_chance():
    rng = np.random.default_rng(0)
    table = Table(rng.normal(size=(64, 4)), rng.normal(size=64), points=2, test_fraction=0.5)
    run = ip.train(table, MODEL, steps=100, lr=0.02, progress=False)
    assert run.evaluate(table.draw(256, stream(1))).metrics["error"] < 0.2
    assert run.scores["error"] > 0.8


@pytest.mark.parametrize(
    "task", [LabelledStrings(TEXTS, [text[0] for text in TEXTS]), make_indexed_table(40)]
)
def test_settings_stored_without_a_split_mean_training_on_all_data(task):
    unsplit_task = task.replace(test_fraction=0)
    settings = unsplit_task.model_dump(mode="json")
    assert "test_fraction" not in settings and "scored_on='training" in repr(unsplit_task)
    assert type(task)(**settings).align_with_stored(settings) == unsplit_task
    assert task.align_with_stored(task.model_dump(mode="json")) == task
    del settings[next(reversed(settings))]  # as in a recipe file
    assert task.align_with_stored(settings) == task
