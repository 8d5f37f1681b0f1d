import os
import signal

import pytest
import torch

import interp as ip
from interp.cli import main
from interp.training import run as run_module
from interp.training.loop import Loop
from interp.training.sweeps import jobs, launch
from interp.training.train import fresh_run
from tests.training.test_train import SMALL, TASK, Majority, interrupt, on_call, same, train


@pytest.fixture(autouse=True)
def quick_scores(monkeypatch):
    monkeypatch.setattr(run_module.Run.sample, "__defaults__", (2048, 0, 64))


def sweep(out, grid, task=TASK, **options):
    defaults = {"model": SMALL, "steps": 10, "batch_size": 8, "workers": 0, "device": "cpu"}
    return ip.sweep(task, grid, out=out, progress=False, **defaults | options)


def test_a_grid_over_task_model_recipe_and_seed(tmp_path):
    grid = {"length": [6, 9], "n_layers": [1, 2], "lr": [0.02], "seed": range(2)}
    runs = sweep(tmp_path, grid, together=False)
    assert list(runs.table.index.names) == list(grid)
    assert runs.table["status"].tolist() == ["done"] * 8
    wanted = train(TASK.replace(length=9), {**SMALL, "n_layers": 2}, steps=10, lr=0.02, seed=1)
    same(runs.run(length=9, n_layers=2, seed=1), wanted)
    found = runs.map(lambda run: {"x": run.task.length + 2 * run.seed, "one": 1}).table
    assert found.loc[9, 2, 0.02, "x"].tolist() == pytest.approx([10, 2**0.5, 9, 11, 2])
    assert found.xs("one", level="number")["std"].eq(0).all()
    losses = runs.map(lambda run: run.evaluate()).values["loss"]
    assert losses.tolist() == pytest.approx(runs.table["loss"].tolist())
    with pytest.raises(ValueError, match="Give n_layers and seed"):
        runs.run(length=9)


def test_named_tasks_models_and_recipes(tmp_path):
    tasks = {"../memory": TASK, "votes": Majority()}
    grid = {"model": {"lstm": {"architecture": "lstm"}}, "recipe": [{"optimizer": "adamw"}]}
    run = sweep(tmp_path / "a", grid, tasks).run(task="votes")
    assert (run.task, run.model.config.outline) == (Majority(), "1x16 LSTM")
    assert run.recipe.optimizer == "adamw"
    assert [path.name for path in tmp_path.iterdir()] == ["a"]


def test_a_restart_trains_only_what_is_new_even_in_a_grid_with_other_axes(tmp_path, monkeypatch):
    sweep(tmp_path, {"seed": [0, 1]})
    trained, start = [], jobs.start
    monkeypatch.setattr(jobs, "start", lambda runs, *a: trained.extend(runs) or start(runs, *a))
    assert len(sweep(tmp_path, {"n_layers": [1], "seed": [0, 1, 2]})) == 3
    assert [run.seed for run in trained] == [2]
    assert [run.step for run in sweep(tmp_path, {"seed": [0]}, steps=11)] == [11]


def test_an_interrupt_keeps_the_work_and_a_restart_finishes_it(tmp_path, monkeypatch):
    options = {"steps": 30, "together": True}
    unbroken = sweep(tmp_path / "whole", {"seed": range(2)}, **options)
    on_call(monkeypatch, ip.Transformer, "forward", 17, interrupt)
    with pytest.warns(UserWarning, match="0 of 2 cells"):
        stopped = sweep(tmp_path / "broken", {"seed": range(2)}, **options)
    assert stopped.table["status"].tolist() == ["unfinished"] * 2
    assert stopped.run(seed=1).step == 16
    for both in zip(
        sweep(tmp_path / "broken", {"seed": range(2)}, **options), unbroken, strict=True
    ):
        same(*both)


@pytest.mark.parametrize(
    ("task", "model", "settings"),
    [
        (TASK, {"tied": True}, {"position_shift": 3, "checkpoints": 3, "weight_decay": 0.1}),
        (ip.tasks.Dyck(2, 3, 60, complete=True), {"attention": "kernel"}, {"clip": 0.01}),
        (ip.tasks.Balanced(length=10), {"normalization_type": "LN"}, {"optimizer": "adamw"}),
        (ip.tasks.LinearRegression(), {}, {"curriculum": ip.Curriculum({"d": 1}, 3, 2)}),
    ],
    ids=["shifted", "of unequal lengths", "bidirectional", "regression"],
)
def test_seeds_trained_together_equal_separate_runs(task, model, settings):
    settings = {"steps": 8, "batch_size": 4, "precision": "fp32", "lr": 1e-3, **settings}
    together, apart = (
        [fresh_run(task, SMALL | model, None, seed, settings) for seed in range(3)] for _ in "ab"
    )
    Loop(*together).finish(show=False)
    for one, other in zip(together, apart, strict=True):
        Loop(other).finish(show=False)
        torch.testing.assert_close(one.losses, other.losses, atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(
            *(run.outputs(task.sample(8)) for run in (one, other)), atol=1e-3, rtol=0
        )
        assert (one.promotions, [*one.checkpoints]) == (other.promotions, [*other.checkpoints])
    assert not together[0].losses.allclose(together[1].losses, atol=1e-2)


@pytest.mark.parametrize(("seconds", "sizes"), [((1.0, 2.0), [4]), ((1.0, 4.0), [1, 1, 1, 1])])
def test_seeds_go_together_only_if_that_measures_faster(seconds, sizes, tmp_path, monkeypatch):
    seen, finish = [], Loop.finish
    monkeypatch.setattr(jobs, "_step_seconds", lambda loop: seconds[len(loop.ledgers) > 1])
    monkeypatch.setattr(
        Loop, "finish", lambda s, show: seen.append(len(s.ledgers)) or finish(s, show)
    )
    assert len(sweep(tmp_path, {"seed": range(4)})) == 4
    assert seen == sizes


def test_a_seed_that_diverges_spoils_none_of_its_batch(tmp_path, monkeypatch):
    wanted = sweep(tmp_path / "a", {"seed": range(3)}, together=True, steps=60)
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="1 failed"):
        on_call(
            patch, Loop, "advance", 5, lambda s: s.ledgers[0].run.model.W_U.data.fill_(torch.nan)
        )
        runs = sweep(tmp_path / "b", {"seed": range(3)}, together=True, steps=60)
    assert "at step 5" in runs.failed["seed=0"]
    assert runs.run(seed=0).model.W_U.isfinite().all()
    same(runs.run(seed=2), wanted.run(seed=2))
    assert runs.scores.table["seeds"].eq(2).all()
    assert not sweep(tmp_path / "b", {"seed": range(3)}, steps=60).failed
    assert not list(tmp_path.rglob("error.txt"))


def test_workers_survive_bad_settings_an_exception_and_a_crash(tmp_path):
    class Fragile(ip.Task):  # local, like a class in a notebook: no worker could import it
        fate: str = "fine"
        vocabulary = ("a", "b")

        def draw(self, n, rng):
            ids = torch.randint(2, (n, 200), generator=rng)
            if n == 5 and self.fate == "crash":
                os.kill(os.getpid(), signal.SIGKILL)
            if n == 5 and self.fate == "error":
                raise KeyError("no luck")
            return ip.Batch(ids, ids)

    grid = {"fate": ["crash", "error", "fine"], "n_heads": [2, 3]}
    with pytest.warns(UserWarning, match="1 of 6 cells are done. 5 failed"):
        runs = sweep(tmp_path, grid, Fragile(), workers=1, batch_size=5)
    assert "SIGKILL" in runs.failed["fate=crash, n_heads=2"]
    assert runs.failed["fate=error, n_heads=2"] == "KeyError: 'no luck'"
    assert "not a multiple" in runs.failed["fate=fine, n_heads=3"]
    assert "in draw" in (tmp_path / runs.table.loc["error", 2]["folder"] / "error.txt").read_text()
    assert [run.step for run in runs] == [10]


def test_submitit_runs_a_sweep(tmp_path):
    runs = sweep(tmp_path, {"seed": [3]}, workers=None, slurm={"cluster": "local"})
    torch.testing.assert_close(runs.run().losses, train(steps=10, seed=3).losses)


def test_each_gpu_gets_a_worker(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    cuda = torch.device("cuda")
    assert [each.index for each in launch.devices_for(cuda, None)] == [0, 1, 2]
    assert [each.index for each in launch.devices_for(cuda, 4)] == [0, 1, 2, 0]
    assert [each.index for each in launch.devices_for(torch.device("cuda:1"), None)] == [1]


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ({"n_layer": [1]}, "closest are: n_layers"),
        ({"seed": 3}, "needs a list"),
        ({"optimizer": "muon"}, "needs a list"),
        ({"seed": [1, 1]}, "twice"),
        ({"seed": [-1]}, "at least 0"),
        ({"steps": [5]}, "Give it once"),
        ({"seed": range(10**9)}, "limit is 100,000"),
        ({"n_heads": [3]}, "No cell can be trained"),
        ({"lr": [0.1], "recipe.lr": [0.2]}, "same setting"),
        ({}, "empty"),
    ],
)
def test_a_bad_grid_is_refused_before_anything_is_written(grid, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        sweep(tmp_path / "out", grid)
    assert not (tmp_path / "out").exists()


def test_the_command(tmp_path, capsys):
    train(steps=5, out=tmp_path / "base")
    axes = ["seed=0,1", "positions=rotary,none", "clip=None"]
    options = ["--out", str(tmp_path / "grid"), "--workers", "0"]
    assert main(["sweep", str(tmp_path / "base"), *axes, *options]) == 0
    assert "4 of 4 cells are done" in capsys.readouterr().out
    run = ip.load(next((tmp_path / "grid").glob("positions=none*seed=1*")))
    assert (run.model.config.positions, run.recipe.clip, run.step) == ("none", None, 5)
