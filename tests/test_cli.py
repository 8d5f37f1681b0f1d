import json
import os
import subprocess
import sys

import pytest

import interp as ip
from interp.cli import main


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_train_then_eval(capsys):
    assert main(["train", "gridworld", "--steps", "3", "--seed", "2"]) == 0
    run = ip.load("runs/gridworld")
    assert (run.step, run.seed) == (3, 2)
    assert main(["train", "gridworld", "--steps", "3"]) == 1
    assert "--overwrite" in capsys.readouterr().err
    assert main(["eval", "runs/gridworld", "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == pytest.approx(run.scores)


def test_a_recipe_file_needs_only_a_task(tmp_path):
    task = {"type": "Automaton", "settings": {"machine": "parity", "length": 8}}
    (tmp_path / "mine.json").write_text(json.dumps({"task": task}), encoding="utf-8-sig")
    assert main(["train", "mine.json", "--steps", "2"]) == 0
    assert ip.load("runs/mine").task == ip.tasks.Automaton("parity", length=8)


def test_eval_reads_a_file_and_breaks_it_down(tmp_path, capsys):
    (tmp_path / "strings.txt").write_text("([])\n{}\n")
    assert main(["eval", "dyck", "--data", "strings.txt", "--by", "depth"]) == 0
    assert "close_accuracy" in capsys.readouterr().out


def test_zoo_lists_models_and_a_typo_gets_a_suggestion(capsys):
    assert main(["zoo"]) == 0
    assert "linear-attention" in capsys.readouterr().out
    assert main(["eval", "dyk"]) == 1
    assert "dyck" in capsys.readouterr().err


def test_lab_adds_notebooks_without_replacing_edits(tmp_path, monkeypatch):
    commands = []
    monkeypatch.setattr(os, "execve", lambda _, command, environment: commands.append(command))
    main(["lab", "mine"])
    tour = tmp_path / "mine" / "01_tour.ipynb"
    assert json.loads(tour.read_text())["cells"]
    tour.write_text("edited")
    main(["lab", "mine", "--no-browser"])
    assert tour.read_text() == "edited"
    assert "--no-browser" in commands[1]


def test_importing_loads_nothing_heavy_and_every_public_name_resolves():
    code = "import sys, interp, interp.cli; print({'torch', 'pandas'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
    assert all(getattr(ip, name).__doc__ for name in ip.__all__)


def test_the_first_picture_does_not_wait_for_transformer_lens_bridges():
    code = "import sys, interp; interp.attention; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "transformer_lens" in loaded and "transformer_lens.model_bridge" not in loaded


def test_report_says_why_a_recurrent_model_has_no_heads(tmp_path, capsys):
    assert main(["report", "parity-lstm", "--out", "lstm.html"]) == 0
    assert "lstm.html" in capsys.readouterr().out
    page = (tmp_path / "lstm.html").read_text(encoding="utf-8")
    assert "state is read best" in page and page.count("has no attention heads") == 2
