"""No file makes us import or run code by naming it. Each test offers a module that tells."""

import json
import pickle
import shutil
import sys

import pytest
import safetensors.torch
import torch

import interp as ip
from interp import cli
from interp.nn.tokenizer import pack_tokenizer
from tests.analysis import test_lm_toys as toys
from tests.faults.things import V1, contents
from tests.importing.test_gpt2 import garg_folder, gpt2
from tests.training.test_train import Majority, train

SOURCE = "import pathlib\npathlib.Path({!r}).touch()\nclass Thing: pass\n"


@pytest.fixture(autouse=True)
def telltale(tmp_path, monkeypatch):
    (tmp_path / "telltale.py").write_text(SOURCE.format(str(tmp_path / "ran")))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    yield
    assert not (tmp_path / "ran").exists() and "telltale" not in sys.modules


@pytest.mark.parametrize("built_in", [True, False])
@pytest.mark.parametrize(
    "name",
    ["telltale", "telltale.Thing", "telltale:Thing", "telltale.py", "__import__('telltale')"],
)
def test_a_task_is_never_found_by_its_name(name, built_in, tmp_path):
    card = shutil.copytree(V1 / "finished", tmp_path / "run") / "run.json"
    task = {"type": name, "built_in": built_in}
    card.write_text(json.dumps(json.loads(card.read_text()) | {"task": task}))
    for read in (ip.load, ip.retrain):
        with pytest.raises(ValueError, match=r"no task|not built in"):
            read(card)
    with pytest.raises(TypeError, match="a Task or its class"):
        ip.load(card, task=name)


def test_no_setting_of_a_recipe_file_names_code(tmp_path):
    parity = {"type": "Automaton", "settings": {"machine": "parity"}}
    for recipe in (
        {"task": {"type": "Automaton", "settings": {"machine": "telltale.Thing"}}},
        {"task": parity, "model": {"act_fn": "telltale.Thing"}},
        {"task": parity, "model": {"architecture": "telltale.Thing"}},
        {"task": parity, "recipe": {"optimizer": "telltale.Thing"}},
    ):
        (tmp_path / "recipe.json").write_text(json.dumps(recipe))
        assert cli.main(["train", "recipe.json"]) == 1


def test_a_users_task_reopens_only_when_passed_though_its_class_is_loaded(tmp_path):
    run = train(Majority(length=5), steps=2, out="run")
    with pytest.raises(ValueError, match=r"ip\.load\(folder, task=Majority\)"):
        ip.load("run")
    for task in (Majority, Majority(length=5)):
        again = ip.load("run", task, device="cpu")
        assert again.task == run.task and contents(again) == contents(run)
    with pytest.raises(ValueError, match="'length': 5"):
        ip.load("run", Majority())


def test_a_users_task_with_a_built_in_name_is_not_taken_for_it():
    train(type("Dyck", (Majority,), {"__module__": __name__})(), steps=1, out="run")
    with pytest.raises(ValueError, match="not built in"):
        ip.load("run")


@pytest.mark.parametrize(
    "tag", ["object/apply:telltale.Thing []", "name:telltale.Thing", "module:telltale"]
)
def test_yaml_tags_are_refused(tag, tmp_path):
    garg_folder(tmp_path)
    with (tmp_path / "config.yaml").open("a") as file:
        file.write(f"extra: !!python/{tag}\n")
    for read in (ip.import_run, ip.import_model):
        with pytest.raises(ValueError, match="not plain YAML"):
            read(tmp_path)


@pytest.mark.parametrize("name", ["state.pt", "pytorch_model.bin", "model.safetensors"])
def test_a_pickle_gets_one_safe_try_and_no_other(name, tmp_path, monkeypatch):
    garg_folder(tmp_path)
    (tmp_path / name).write_bytes(pickle.PROTO + b"\x02ctelltale\nThing\n)R.")
    load, tries = torch.load, []
    monkeypatch.setattr(torch, "load", lambda *a, **k: tries.append(k) or load(*a, **k))
    with pytest.raises(ValueError, match=r"pickled telltale\.Thing|not a PyTorch"):
        ip.import_run(tmp_path / name)
    assert [each["weights_only"] for each in tries] == [True] * (name != "model.safetensors")


def test_a_recording_holds_no_pickled_objects(tmp_path):
    folder = shutil.copytree(V1 / "recording", tmp_path / "kept")
    header = b"{'descr': '|O', 'fortran_order': False, 'shape': (2,)}".ljust(117) + b"\n"
    next(folder.glob("*.npy")).write_bytes(b"\x93NUMPY\1\0v\0" + header + b"ctelltale\nThing\n)R.")
    with pytest.raises(ValueError, match=r"not a \.npy file.*objects"):
        ip.open_recording(folder, ip.load(V1 / "finished"))


def test_code_beside_a_model_or_in_a_stored_tokenizer_stays_unrun(tmp_path):
    class Planted:
        def save_pretrained(self, folder):
            toys.tokenizer().save_pretrained(folder)
            shutil.copy("telltale.py", folder)
            remote = {"AutoTokenizer": ["telltale.Thing", "telltale.Thing"]}
            config = {"tokenizer_class": "Thing", "auto_map": remote}
            (folder / "tokenizer_config.json").write_text(json.dumps(config))

    gpt2(auto_map={"AutoConfig": "telltale.Thing"}).save_pretrained("source")
    Planted().save_pretrained(tmp_path / "source")
    weights = shutil.copytree(V1 / "finished", tmp_path / "run") / "weights.safetensors"
    tensors = safetensors.torch.load(weights.read_bytes())
    safetensors.torch.save_file(tensors | {"tokenizer/zip": pack_tokenizer(Planted())}, weights)
    assert ip.import_model("source").config.n_layers == 2
    with pytest.raises(ValueError, match="tokenizer cannot be read"):
        ip.load("run")
