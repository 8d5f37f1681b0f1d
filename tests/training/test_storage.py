import json
import os

import filelock
import pytest
import safetensors.torch
import torch
from transformers import GPT2Tokenizer

import interp as ip
from interp.training.train import fresh_run
from tests.faults.things import FEW_SAMPLES
from tests.training.test_train import SMALL, TASK, interrupt, on_call, same, train


@pytest.fixture
def folder(tmp_path):
    train(steps=3, out=tmp_path)
    return tmp_path


def edit_card(folder, **changes):
    card = json.loads((folder / "run.json").read_text())
    (folder / "run.json").write_text(json.dumps(card | changes))


def test_an_existing_run_is_replaced_only_on_request(folder):
    before = ip.load(folder, device="cpu")
    with pytest.raises(FileExistsError, match="resume=True"):
        train(steps=4, out=folder)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        train(steps=4).save(folder)
    with pytest.raises(ValueError, match="started with steps=3, not 4"):
        train(steps=4, out=folder, resume=True)
    same(ip.load(folder, device="cpu"), before)
    assert train(steps=4, out=folder, overwrite=True).step == ip.load(folder).step == 4


def test_a_failed_write_leaves_the_old_run_whole(folder, monkeypatch):
    before, names = ip.load(folder, device="cpu"), sorted(folder.iterdir())

    def full(_):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        train(steps=4).save(folder, overwrite=True)
    same(ip.load(folder, device="cpu"), before)
    assert sorted(folder.iterdir()) == names


def test_two_writers_cannot_share_a_folder(folder):
    with filelock.FileLock(folder / ".lock"), pytest.raises(OSError, match="Another process"):
        train(steps=4, out=folder, overwrite=True)


def test_a_tied_model_keeps_its_outputs_and_its_ties(tmp_path):
    run = train(model={"n_layers": 3, "d_model": 8, "tied": True}, steps=3, out=tmp_path)
    loaded = ip.load(tmp_path, device="cpu")
    assert loaded.outputs("0 1 2").equal(run.outputs("0 1 2"))
    assert loaded.model.blocks[2].mlp.W_in is loaded.model.blocks[0].mlp.W_in
    assert (loaded.task, loaded.recipe, loaded.scores) == (run.task, run.recipe, run.scores)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 3, "novelty": 1}, "format version 3"),
        ({"colour": "red"}, "colour"),
        ({"task": {"type": "os.system"}}, "no task 'os.system'"),
    ],
)
def test_a_foreign_card_is_refused(folder, changes, message):
    edit_card(folder, **changes)
    with pytest.raises(ValueError, match=message):
        ip.load(folder)


def test_damaged_weights_are_refused(folder):
    path = folder / "weights.safetensors"
    tensors = safetensors.torch.load(path.read_bytes())
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match="cut short"):
        ip.load(folder)
    del tensors["embed.W_E"]
    path.write_bytes(safetensors.torch.save(tensors))
    edit_card(folder, checksums={})
    with pytest.raises(ValueError, match=r"embed\.W_E is missing"):
        ip.load(folder)


def test_ones_own_folder_comes_before_a_zoo_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train(steps=3, out="dyck")
    assert ip.load("dyck").step == 3
    with pytest.raises(ValueError, match="gridworld"):
        ip.load("gridwrld")
    with pytest.raises(FileNotFoundError, match="no run in"):
        ip.load("runs/none")


def test_a_flipped_bit_in_the_weights_is_detected(folder):
    path = folder / "weights.safetensors"
    content = bytearray(path.read_bytes())
    content[-100] ^= 1
    path.write_bytes(content)
    with pytest.raises(ValueError, match=r"weights\.safetensors is damaged"):
        ip.load(folder)
    edit_card(folder, checksums={}, scores={})
    assert ip.load(folder).step == 3


def test_a_modified_circuit_is_detected_but_line_endings_are_ignored(tmp_path):
    run = ip.built.flipflop(TASK)
    path = run.save(tmp_path) / "circuit.json"
    path.write_text(path.read_text(), newline="\r\n")
    assert ip.built.load(tmp_path).circuit == run.circuit
    path.write_text(path.read_text().replace("L0H0.k", "L0H0.q"))
    with pytest.raises(ValueError, match=r"circuit\.json is damaged"):
        ip.built.load(tmp_path)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16], ids=str)
def test_the_dtype_survives_saving(dtype, tmp_path):
    run = fresh_run(TASK, SMALL)
    run.model.to(dtype).W_U.data.div_(3)  # not representable in a narrower dtype
    run.checkpoints[0] = run.model.weights()
    loaded = ip.load(run.save(tmp_path), device="cpu")
    assert loaded.model.W_U.dtype == dtype and loaded.outputs("0 1 2").equal(run.outputs("0 1 2"))
    same(loaded, run)
    same(loaded.at(0), run)
    same(loaded.untrained(), run.untrained())


@pytest.mark.filterwarnings("ignore:Training was interrupted")
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16], ids=str)
def test_a_run_resumes_in_its_dtype(dtype, tmp_path, monkeypatch):
    monkeypatch.setattr(ip.Run.sample, "__defaults__", FEW_SAMPLES)
    settings = {"steps": 6, "batch_size": 4, "checkpoints": 3, "precision": "fp32"}
    expected, stopped = (fresh_run(TASK, SMALL, settings=settings) for _ in range(2))
    for run in (expected, stopped):
        run.model.to(dtype)
    expected.resume(progress=False)
    on_call(monkeypatch, ip.Transformer, "forward", 5, interrupt)
    stopped.resume(progress=False)
    loaded = ip.load(stopped.save(tmp_path), device="cpu")
    assert loaded.step == 4 and loaded.outputs("0 1 2").equal(stopped.outputs("0 1 2"))
    same(loaded.resume(progress=False), expected)
    assert ip.load(tmp_path).model.W_U.dtype == dtype


def test_float16_tensors_without_a_dtype_key_load_as_float32(tmp_path):
    run = fresh_run(TASK, SMALL)
    run.model.half()
    path = run.save(tmp_path) / "run.json"
    metadata = json.loads(path.read_text())
    del metadata["dtype"]
    path.write_text(json.dumps(metadata))
    torch.testing.assert_close(ip.load(tmp_path, device="cpu").model.W_U, run.model.W_U.float())


def test_a_loaded_run_with_a_tokenizer_exports_to_a_bridge(tmp_path):
    run = fresh_run(TASK, SMALL)
    vocabulary = {"<|endoftext|>": 0, "a": 1, "b": 2, "ab": 3}
    run.model.tokenizer = GPT2Tokenizer(vocab=vocabulary, merges=[("a", "b")])
    model, generator_state = ip.load(run.save(tmp_path), device="cpu").model, torch.get_rng_state()
    assert model.to_bridge().to_tokens("abb").tolist() == [[0, 3, 2]]
    assert torch.get_rng_state().equal(generator_state)
