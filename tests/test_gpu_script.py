import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from interp.training.loop import Loop
from scripts import gpu, gpu_jobs
from scripts.gpu_export import export_float16
from tests.training.test_train import interrupt, on_call, train


def python(code):
    return [sys.executable, "-S", "-c", code]


def statuses(state):
    return {name: entry["status"] for name, entry in state.items()}


def test_a_piece_skips_what_is_done_and_a_failure_loses_no_other_job(tmp_path):
    marker = str(tmp_path / "started")
    twice = (
        f"import os\ntry: os.mkdir({marker!r})\nexcept OSError: pass\nelse: os._exit({gpu.MORE})"
    )
    jobs = {"broken": python("1 / 0"), "once": python("print('ran')"), "recipe-a": python(twice)}
    first = statuses(gpu.piece(jobs, tmp_path, 600))
    assert first == {"broken": "failed", "once": "passed", "recipe-a": "waiting"}
    jobs["broken"] = python("pass")
    assert statuses(gpu.piece(jobs, tmp_path, 600)) == first | {"recipe-a": "passed"}
    assert {*statuses(gpu.piece(jobs, tmp_path, 600, retry=True)).values()} == {"passed"}
    assert (tmp_path / "logs/once.log").read_text() == "ran\n"
    assert "ZeroDivisionError" in (tmp_path / "logs/broken.log").read_text()


def test_a_job_is_stopped_when_the_piece_ends(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu, "GRACE", 0.01)
    started, popen = [], subprocess.Popen
    monkeypatch.setattr(
        subprocess, "Popen", lambda *a, **k: started.append(popen(*a, **k)) or started[-1]
    )
    jobs = dict.fromkeys(["bench-a", "recipe-b"], python("import time; time.sleep(600)"))
    for _ in range(2):
        assert [*statuses(gpu.piece(jobs, tmp_path, 0.3)).values()] == ["too long", "waiting"]
    assert len(started) == 2 and all(process.poll() is not None for process in started)


def test_a_recipe_goes_on_from_where_it_stopped(tmp_path, monkeypatch, capsys):
    job, changes = "recipe-tiny.json", {"steps": 6, "batch_size": 2}
    task = {"type": "LinearRegression", "settings": {"d": 2, "points": 5}}
    (tmp_path / "tiny.json").write_text(json.dumps({"task": task, "model": {"d_model": 8}}))
    monkeypatch.chdir(tmp_path)
    assert gpu_jobs.main(job, tmp_path / "whole", changes) == 0
    on_call(monkeypatch, Loop, "advance", 3, interrupt)
    with pytest.warns(UserWarning, match="interrupted"):
        assert gpu_jobs.main(job, tmp_path / "cut", changes) == gpu.MORE
    on_call(monkeypatch, Loop, "advance", 5, lambda loop: pytest.fail("It started again."))
    assert gpu_jobs.main(job, tmp_path / "cut", changes) == 0
    whole, cut = (gpu.read(tmp_path / out / f"results/{job}.json") for out in ("whole", "cut"))
    for figure in ("error at 2 examples", "error at 4 examples"):
        assert cut["figures"][figure] == pytest.approx(whole["figures"][figure], rel=1e-2)


@pytest.mark.parametrize(
    "hardware, changes, verdicts",
    [
        ("NVIDIA H100", {}, ["missed", "met"]),
        ("NVIDIA H100", {"steps": 5}, ["not judged"] * 2),
        ("x86_64 CPU", {}, ["not judged"] * 2),
    ],
)
def test_only_a_whole_run_on_an_h100_is_judged(hardware, changes, verdicts, tmp_path):
    job, figures = f"recipe-{gpu.QUICK}", {"error at 20 examples": 0.03, "error at 40 examples": 0}
    result = {"hardware": hardware, "changes": changes, "figures": figures}
    gpu.write(tmp_path / f"results/{job}.json", result)
    rows = gpu.report({job: {"status": "passed", "seconds": 1}}, tmp_path).splitlines()[4:9]
    found = [row.split("|")[-2].strip() for row in rows]
    assert found == ["not measured"] * 2 + verdicts + ["not measured"]


def test_the_plan_has_every_recipe_and_a_misspelt_job_is_refused(tmp_path, capsys):
    wanted = {"tests", "bench-training", "recipe-liu-S5", *(job for job, *_ in gpu.TARGETS)}
    assert wanted <= gpu.plan(tmp_path, {}).keys() and "bench-timing" not in gpu.plan(tmp_path, {})
    with pytest.raises(SystemExit):
        gpu.main(["--out", str(tmp_path), "--only", "recipes"])
    assert "no job matches 'recipes'" in capsys.readouterr().err


def test_an_export_stores_float16_weights_with_their_own_scores(tmp_path):
    original = train(steps=3, out=tmp_path / "original")
    exported = export_float16(tmp_path / "original", tmp_path / "exported")
    stored = load_file(tmp_path / "exported/weights.safetensors")
    for name, weight in original.model.weights().items():
        torch.testing.assert_close(stored[name], weight.half(), atol=0, rtol=0)
    assert exported.model.W_U.dtype == torch.float32 and exported.recipe == original.recipe
    assert exported.scores == exported.evaluate().metrics != original.scores


def test_an_export_rejects_weights_that_overflow_float16(tmp_path):
    run = train(steps=1)
    run.model.W_U.data[0, 0] = 1e5
    with pytest.raises(ValueError, match=r"unembed\.W_U exceeds 65504"):
        export_float16(run.save(tmp_path / "original"), tmp_path / "exported")
    assert not (tmp_path / "exported").exists()
