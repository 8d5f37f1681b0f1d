"""A changed task is detected, and an unchanged one is accepted in every environment."""

import json
import random
import shutil

import numpy as np
import pytest
import torch

import interp as ip
from interp.training import task_fingerprint, task_samples
from interp.training.task_fingerprint import TaskFingerprint
from tests.faults.things import FEW_SAMPLES, files

MODEL = {"n_layers": 1, "d_model": 8, "n_heads": 1}
OPTIONS = {"steps": 30, "batch_size": 8, "lr": 0.05, "progress": False, "device": "cpu"}


@pytest.fixture(autouse=True, scope="module")
def use_small_evaluation_sample():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ip.Run.sample, "__defaults__", FEW_SAMPLES)
        yield


def draw_bits(n, rng):
    return torch.randint(2, (n, 8), generator=rng)


def make_task(sampler=draw_bits, label=lambda bits: bits, **attributes):
    """A class named Copy without settings, as after editing a notebook cell."""

    def draw(self, n, rng):
        inputs = sampler(n, rng)
        return ip.Batch(inputs, label(inputs))

    namespace = {"vocabulary": ("no", "yes"), "draw": draw, "__module__": __name__}
    return type("Copy", (ip.Task,), namespace | attributes)()


def invert(bits):
    return 1 - bits


def double_loss(self, outputs, batch):
    score = ip.Task.loss(self, outputs, batch)
    return ip.Score(2 * score.values, score.where)


def score_last_position(self, outputs, batch):
    score = ip.Task.metrics(self, outputs, batch)["accuracy"]
    return {"accuracy": ip.Score(score.values, score.where & (torch.arange(8) == 7))}


def run_sweep(directory, task):
    return ip.sweep(task, {"seed": [0]}, out=directory, model=MODEL, workers=0, **OPTIONS)


@pytest.fixture(scope="module")
def sweep_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sweep")
    run_sweep(directory, make_task())
    return directory


@pytest.fixture
def run_directory(sweep_directory):
    return next(sweep_directory.iterdir())


@pytest.fixture
def other_environment(monkeypatch):
    monkeypatch.setattr(task_fingerprint, "_hash_environment", lambda: "other")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"label": invert}, "other targets"),
        ({"sampler": lambda n, rng: draw_bits(n, rng)[:, :7]}, "other inputs"),
        ({"vocabulary": ("yes", "no")}, r"vocabulary\[0\] is 'yes' and was 'no'"),
        ({"vocabulary": ("no", "yes", "maybe")}, r"vocabulary\[2\] is 'maybe'"),
        ({"classes": ("a", "b")}, r"classes\[0\]"),
        ({"loss": double_loss}, "same outputs, loss is"),
        ({"metrics": score_last_position}, "same outputs, accuracy is"),
    ],
)
def test_load_and_resume_name_the_change(run_directory, changes, message):
    with pytest.raises(ValueError, match=f"{message}.*allow_changed_task=True"):
        ip.load(run_directory, make_task(**changes))
    with pytest.raises(ValueError, match=message):
        ip.train(make_task(**changes), MODEL, out=run_directory, resume=True, **OPTIONS)


def test_allow_changed_task_opens_the_weights_without_scores(run_directory, tmp_path):
    original, task = ip.load(run_directory, make_task()), make_task(label=invert)
    run = ip.load(run_directory, task, allow_changed_task=True)
    assert original.scores["accuracy"] == 1 and run.evaluate().metrics["accuracy"] == 0
    assert (run.scores, run.folder) == ({}, None)
    assert ip.load(run.save(tmp_path), task).model.W_U.equal(original.model.W_U)


def test_allow_changed_task_accepts_new_settings_or_no_task(run_directory):
    class Copy(type(make_task())):
        noise: float = 0.0

    expected = ip.load(run_directory, make_task()).outputs("no yes")
    assert ip.load(run_directory, Copy, allow_changed_task=True).task == Copy()
    run = ip.load(run_directory, allow_changed_task=True)
    assert run.outputs("no yes").equal(expected)
    with pytest.raises(ValueError, match="opened without its task"):
        run.evaluate()


def test_a_new_metric_or_latent_is_not_a_change(run_directory):
    def draw(self, n, rng):
        bits = draw_bits(n, rng)
        return ip.Batch(bits, bits, latents={"count": bits.cumsum(1)})

    def metrics(self, outputs, batch):
        count = ip.Score(batch.latents["count"], batch.mask)
        return {**ip.Task.metrics(self, outputs, batch), "count": count}

    assert ip.load(run_directory, make_task(draw=draw, metrics=metrics)).scores


def test_a_change_after_training_is_not_saved_as_the_trained_task(tmp_path):
    offset = [0]
    task = make_task(label=lambda bits: (bits + offset[0]) % 2)
    run = ip.train(task, MODEL, **OPTIONS | {"steps": 2})
    offset[0] = 1
    with pytest.raises(ValueError, match="other targets"):
        ip.load(run.save(tmp_path), task)
    run.recipe = run.recipe.replace(steps=4)
    with pytest.raises(ValueError, match="other targets"):
        run.resume(progress=False)


def test_another_environment_compares_distributions(run_directory, other_environment):
    def draw_equivalently(n, rng):
        return (torch.rand(n, 8, generator=rng) < 0.5).long()

    def draw_skewed(n, rng):
        return (torch.rand(n, 8, generator=rng) < 0.8).long()

    assert ip.load(run_directory, make_task(draw_equivalently)).scores
    for task, message in [
        (make_task(label=invert), "other targets"),
        (make_task(draw_skewed), "mean input"),
        (make_task(draw_equivalently, lambda bits: bits.roll(1, 1)), "of its samples"),
    ]:
        with pytest.raises(ValueError, match=message):
            ip.load(run_directory, task)


def test_a_length_shared_by_a_batch_is_not_a_change():
    generator = np.random.default_rng(0)

    def sampler(n, _):
        return torch.from_numpy(generator.integers(2, size=(n, generator.integers(1, 40))))

    task = make_task(sampler)
    assert TaskFingerprint.from_task(task).find_change(task, lambda batch: 0.0) is None


def test_rounding_of_float_samples_is_not_a_change():
    def make_scaled_task(scale):
        def sampler(n, rng):
            return scale * torch.randn(n, 4, 2, generator=rng)

        return make_task(sampler, lambda inputs: inputs.sum(2), vocabulary=None)

    fingerprint = TaskFingerprint.from_task(make_scaled_task(1))
    assert fingerprint.find_change(make_scaled_task(1 + 1e-6), None) is None
    assert "other inputs" in fingerprint.find_change(make_scaled_task(1.01), None)


@pytest.mark.parametrize(
    "sampler",
    [
        lambda n, _: torch.randint(2, (n, 8)),
        lambda n, _: torch.from_numpy(np.random.randint(2, size=(n, 8))),
        lambda n, _: torch.tensor([random.choices([0, 1], k=8) for _ in range(n)]),
        lambda n, _, generator=np.random.default_rng(0): torch.from_numpy(  # noqa: B008
            generator.integers(2, size=(n, 8))
        ),
    ],
    ids=["torch", "numpy", "random", "private generator"],
)
def test_a_task_that_ignores_rng_is_verified_too(sampler, run_directory, tmp_path):
    ip.Run(ip.load(run_directory, make_task()).model, make_task(sampler)).save(tmp_path)
    torch_state, python_state = torch.get_rng_state(), random.getstate()
    ip.load(tmp_path, make_task(sampler))
    assert torch.get_rng_state().equal(torch_state) and random.getstate() == python_state
    with pytest.raises(ValueError, match="has changed"):
        ip.load(tmp_path, make_task(sampler, invert))


def test_a_built_in_task_may_change_its_sampler_but_not_its_targets(monkeypatch):
    task = ip.tasks.Automaton("parity", length=8)
    fingerprint, draw, annotate = (
        TaskFingerprint.from_task(task),
        type(task).draw,
        type(task).annotate,
    )
    monkeypatch.setattr(type(task), "draw", lambda self, n, rng: draw(self, 2 * n, rng)[n:])
    assert fingerprint.find_change(task, None) is None
    monkeypatch.setattr(type(task), "annotate", lambda self, x, real: annotate(self, 1 - x, real))
    assert "annotate gives other targets" in fingerprint.find_change(task, None)


def test_a_changed_test_set_is_detected():
    def make_test_set(label):
        return make_task(draw_test=type(make_task(label=label)).draw)

    fingerprint = TaskFingerprint.from_task(make_test_set(lambda bits: bits))
    assert fingerprint.find_change(make_test_set(lambda bits: bits), None) is None
    assert "draw_test gives other targets" in fingerprint.find_change(make_test_set(invert), None)


def test_a_task_that_cannot_draw_does_not_block_loading_or_saving(run_directory, tmp_path):
    def read_missing_file(n, rng):
        raise FileNotFoundError("corpus.txt")

    task = make_task(read_missing_file)
    model = ip.load(run_directory, task).model
    assert ip.load(ip.Run(model, task).save(tmp_path), task).model.W_U.equal(model.W_U)


def test_the_stored_sample_of_long_sequences_is_bounded():
    task = make_task(lambda n, rng: torch.randint(2, (n, 5000), generator=rng))
    fingerprint = TaskFingerprint.from_task(task)
    assert sum(map(len, task_samples.decode_batches(fingerprint.sample))) == 2
    assert fingerprint.find_change(task, None) is None


def test_a_damaged_fingerprint_is_named_and_can_be_skipped(run_directory, tmp_path):
    path = shutil.copytree(run_directory, tmp_path / "run") / "run.json"
    metadata = json.loads(path.read_text())
    metadata["task_fingerprint"]["sample"] = metadata["task_fingerprint"]["sample"][8:]
    path.write_text(json.dumps(metadata))
    with pytest.raises(ValueError, match="task_fingerprint is damaged"):
        ip.load(path.parent, make_task())
    assert ip.load(path.parent, make_task(), allow_changed_task=True).step == 30


def test_a_sweep_keeps_the_runs_of_both_versions_of_a_task(sweep_directory, tmp_path):
    directory = shutil.copytree(sweep_directory, tmp_path / "sweep")
    original_files = files(directory)
    with pytest.warns(UserWarning, match="cannot reuse 1 stored run.*other targets"):
        inverted = run_sweep(directory, make_task(label=invert)).run()
    assert inverted.evaluate().metrics["accuracy"] == inverted.scores["accuracy"] == 1
    all_files = files(directory)
    assert original_files.items() < all_files.items()
    assert run_sweep(directory, make_task(label=invert)).run().folder == inverted.folder
    assert run_sweep(directory, make_task()).run().folder != inverted.folder
    assert files(directory) == all_files


@pytest.mark.parametrize("damage", ["deleted", "truncated", "bit flip"])
def test_a_sweep_retrains_a_cell_with_damaged_weights(damage, sweep_directory, tmp_path):
    directory = shutil.copytree(sweep_directory, tmp_path / "sweep")
    path = next(directory.glob("*/weights.safetensors"))
    content = path.read_bytes()
    path.unlink()
    if damage != "deleted":
        path.write_bytes(content[:-1] + (bytes([content[-1] ^ 1]) if damage == "bit flip" else b""))
    damaged_files = files(directory)
    with pytest.warns(UserWarning, match="cannot reuse.*weights.safetensors"):
        assert run_sweep(directory, make_task()).run().step == 30
    assert damaged_files.items() < files(directory).items()


def test_a_sweep_scores_a_cell_again_that_was_saved_with_a_changed_task(sweep_directory, tmp_path):
    (run_directory,) = shutil.copytree(sweep_directory, tmp_path / "sweep").iterdir()
    task, original = make_task(loss=double_loss), ip.load(run_directory, make_task())
    ip.load(run_directory, task, allow_changed_task=True).save(run_directory, overwrite=True)
    run = run_sweep(tmp_path / "sweep", task).run()
    assert run.folder == run_directory and run.model.W_U.equal(original.model.W_U)
    assert run.scores["loss"] == pytest.approx(2 * original.scores["loss"])
