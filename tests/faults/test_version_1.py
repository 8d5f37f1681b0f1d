"""Files of format version 1, which every release must open."""

import shutil

import pytest
import safetensors.torch
from torch.testing import assert_close

import interp as ip
from tests.faults.things import FEW_SAMPLES, V1, files
from tests.fixtures.v1.write import SITES, TEXTS, train
from tests.fixtures.v1_sweep import write

V1_SWEEP = V1.with_name("v1_sweep")
EXPECTED = safetensors.torch.load_file(V1 / "expected.safetensors")
CLOSE = {"atol": 1e-5, "rtol": 1e-5}  # processors round differently


@pytest.fixture
def run():
    return ip.load(V1 / "finished", device="cpu")


def test_a_finished_run(run):
    assert run.task == ip.tasks.Dyck(k=2, depth=3, length=10)
    assert run.finished and run.seed == 3 and run.promotions == [4, 8]
    assert run.losses.equal(EXPECTED["losses"])
    assert_close(run.outputs(TEXTS), EXPECTED["finished"], **CLOSE)
    assert_close(run.at(3).outputs(TEXTS), EXPECTED["checkpoint 3"], **CLOSE)
    assert run.evaluate(run.sample(2**14)).metrics["loss"] == pytest.approx(
        run.scores["loss"], rel=0.02
    )


def test_an_unfinished_run_resumes_to_the_finished_one(tmp_path):
    folder = shutil.copytree(V1 / "unfinished", tmp_path / "run")
    run = ip.load(folder, device="cpu")
    assert (run.step, run.finished, list(run.checkpoints)) == (6, False, [1, 3])
    assert_close(run.outputs(TEXTS), EXPECTED["unfinished"], **CLOSE)
    train(folder, resume=True)
    # Muon rounds to bfloat16 on some processors.
    assert_close(
        ip.load(folder, device="cpu").outputs(TEXTS), EXPECTED["finished"], atol=0.02, rtol=0
    )


def test_a_recording_opens_and_is_reused(run):
    before = files(V1)
    for found in (
        ip.open_recording(V1 / "recording", run, TEXTS),
        ip.record(run, TEXTS, SITES, to=V1 / "recording"),
    ):
        assert list(found) == list(map(str, SITES))
        assert all(values.equal(EXPECTED[name]) for name, values in found.items())
    assert files(V1) == before


def test_a_probe(run):
    probe = ip.FittedProbe.load(V1 / "probe")
    assert (probe.variable, probe.kind) == ("depth", "real")
    assert_close(probe.predict(run, TEXTS), EXPECTED["probe"], atol=1e-3, rtol=0)


def test_a_sweep_is_reused_without_training(tmp_path):
    directory = shutil.copytree(V1_SWEEP / "sweep", tmp_path / "sweep")
    sweep = write.run_sweep(directory, write.Copy())
    assert [run.step for run in sweep if run.scores] == [40, 40]
    assert files(directory) == files(V1_SWEEP / "sweep")


def test_a_new_cell_has_the_directory_name_of_version_1(tmp_path, monkeypatch):
    monkeypatch.setattr(ip.Run.sample, "__defaults__", FEW_SAMPLES)
    write.run_sweep(tmp_path, write.Copy())
    assert files(tmp_path).keys() == files(V1_SWEEP / "sweep").keys()


def test_stored_scores_reveal_a_changed_task(tmp_path, monkeypatch):
    monkeypatch.setattr(ip.Run.sample, "__defaults__", FEW_SAMPLES)
    directory, task = shutil.copytree(V1_SWEEP / "sweep", tmp_path / "sweep"), make_inverted_copy()
    (run_directory,) = directory.glob("task=copy*")
    with pytest.warns(UserWarning, match="without its scores"):
        assert ip.load(run_directory, task).scores == {}
    with pytest.warns(UserWarning, match="cannot reuse 1 stored run"):
        assert write.run_sweep(directory, task).run(task="copy").evaluate().metrics["accuracy"] == 1


def make_inverted_copy():
    class Copy(write.Copy):
        def draw(self, n, rng):
            bits = super().draw(n, rng).inputs
            return ip.Batch(bits, 1 - bits)

    return Copy()


def test_a_recording_of_an_intervention_opens():
    run = ip.load(next(V1_SWEEP.glob("sweep/task=parity*")), device="cpu")
    recording = ip.open_recording(V1_SWEEP / "recording", run, allow_other_hooks=True)
    with ip.intervene(run, "blocks.0.hook_attn_out", 0):
        assert_close(dict(recording), ip.record(run, ["0110"], write.SITE), **CLOSE)
        recording.require_from(run, ["0110"])


def test_saving_a_probe_again_is_no_conflict(tmp_path):
    directory = shutil.copytree(V1 / "probe", tmp_path / "probe")
    assert ip.FittedProbe.load(ip.FittedProbe.load(directory).save(directory)).variable == "depth"
