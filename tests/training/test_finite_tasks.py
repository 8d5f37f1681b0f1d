"""Runs of finite tasks: those stored without a split, and analyses of held-out data."""

import json

import numpy as np
import pytest

import interp as ip
from interp.analysis.probes.rows import batch_for
from interp.training.train import fresh_run

MODEL = {"n_layers": 1, "d_model": 8, "n_heads": 2}
SETTINGS = {"steps": 3, "batch_size": 4}
FEATURES = np.random.default_rng(0).normal(size=(60, 2))
TABLE = ip.tasks.Table(FEATURES, FEATURES.sum(1))
STRINGS = ip.tasks.LabelledStrings([format(number, "04b") for number in range(16)], [0, 1] * 8)


@pytest.mark.parametrize("task", [STRINGS, TABLE], ids=["strings", "table"])
def test_a_run_stored_without_a_split_resumes_on_all_data(task, tmp_path):
    unsplit_task = task.replace(test_fraction=0)
    fresh_run(unsplit_task, MODEL, settings=SETTINGS).save(tmp_path)
    stored_settings = json.loads((tmp_path / "run.json").read_text())["task"]["settings"]
    assert "test_fraction" not in stored_settings
    assert "scored_on='training" in repr(ip.load(tmp_path))
    resumed = ip.train(task, MODEL, out=tmp_path, resume=True, progress=False, **SETTINGS)
    expected = ip.train(unsplit_task, MODEL, progress=False, **SETTINGS)
    assert resumed.task == unsplit_task and resumed.losses.equal(expected.losses)


def test_probes_of_modular_addition_use_held_out_sums():
    run = fresh_run(ip.tasks.ModularAddition(p=7), MODEL)
    batch = batch_for(run, None, "sum", tokens=999, seed=0)
    assert len(batch) == 27 and batch.latents["split"].all()


def test_the_interval_of_a_table_counts_each_row_once():
    run = fresh_run(TABLE, MODEL)
    prompts = TABLE.prompts(4000)
    widths = [
        evaluation.table.loc["loss", "high"] - evaluation.table.loc["loss", "low"]
        for evaluation in (run.evaluate(), run.evaluate(TABLE.pack(prompts.xs, prompts.ys)))
    ]
    assert widths[1] > 0.8 * widths[0]


def test_probe_solution_accepts_a_table_with_few_held_out_rows():
    result = ip.icl.probe_solution(fresh_run(TABLE, MODEL), n=64)
    assert result.table.index.unique("target").tolist() == ["weights", "Xᵀy", "XᵀX"]
