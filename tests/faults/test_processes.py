"""Faults that need real processes: kills, rivals, missing rights and files that cannot grow."""

import os
import random
import resource
import signal
import tempfile
import time
import warnings
from pathlib import Path

import pytest
import torch

import interp as ip
from interp.core import saving
from interp.training import loop
from tests.faults.children import child, in_child, receive
from tests.faults.things import MODEL, NEW, OLD, TASK, THINGS, contents, files, train, trained

LONG = {"steps": 110, "checkpoints": 4, "curriculum": ip.Curriculum({"length": 4}, 4, 10)}
NOBODY = 65534


def save_at_every_step(pipe, steps):
    """Report each step, and wait to be killed after so many."""
    loop.CHECK_STEPS, loop.SAVE_SECONDS = 1, -1
    advance, left = loop.Loop.advance, iter(range(steps))

    def reporting(self):
        pipe.send(self.step)
        if next(left, None) is None:
            signal.pause()
        advance(self)

    loop.Loop.advance = reporting


def train_until_killed(pipe, folder, steps):
    save_at_every_step(pipe, steps)
    train(out=folder, resume=True, **LONG)


def finished(folder):
    return contents(train(out=folder, resume=folder is not None, **LONG))


def test_a_run_that_is_killed_20_times_always_opens_and_ends_with_the_same_weights(tmp_path):
    rng = random.Random(0)
    for _ in range(20):
        with child(train_until_killed, tmp_path, 5) as pipe:
            reached = [receive(pipe) for _ in range(rng.randint(2, 4))][-1]
            time.sleep(rng.uniform(0, 0.015))
        assert reached <= ip.load(tmp_path).step < LONG["steps"]
    assert in_child(finished, tmp_path) == in_child(finished, None)
    assert sorted(map(str, files(tmp_path))) == ["run.json", "weights.safetensors"]


def sweep(folder, **settings):
    usual = {"steps": 6, "batch_size": 4, "workers": 0, "progress": False, "device": "cpu"}
    return ip.sweep(TASK, {"seed": [0, 1]}, model=MODEL, out=folder, **usual | settings)


def sweep_until_killed(pipe, folder, steps):
    save_at_every_step(pipe, steps)
    sweep(folder, together=False)


def swept(folder):
    return [contents(run) for run in sweep(folder, together=False)]


def test_a_second_sweep_leaves_a_busy_cell_alone_and_finishes_it_after_a_kill(tmp_path):
    with child(sweep_until_killed, tmp_path / "a", 3) as pipe:
        while receive(pipe) < 3:
            pass
        assert "Another process" in in_child(failures, tmp_path / "a")["seed=0"]
    assert in_child(swept, tmp_path / "a") == in_child(swept, tmp_path / "b")
    assert not list(tmp_path.glob("a/*/error.txt"))


def failures(folder):
    with warnings.catch_warnings(action="ignore"):
        return sweep(folder, together=False).failed


def hold(pipe, folder):
    with saving.locked(folder):
        pipe.send("held")
        signal.pause()


@pytest.mark.parametrize("name", THINGS)
def test_a_second_writer_is_refused_until_the_first_is_dead(name, tmp_path):
    thing = THINGS[name]
    thing.write(OLD, tmp_path)
    old, before = thing.read(tmp_path), files(tmp_path)
    with child(hold, tmp_path) as pipe:
        receive(pipe)
        with pytest.raises(BlockingIOError, match="Another process"):
            thing.write(NEW, tmp_path)
        assert files(tmp_path) == before and thing.read(tmp_path) == old
    thing.write(NEW, tmp_path)
    assert thing.read(tmp_path) != old


def test_a_run_in_training_can_be_read_but_not_trained_twice(tmp_path):
    with child(train_until_killed, tmp_path, 15) as pipe:
        while (step := receive(pipe)) < 15:
            assert ip.load(tmp_path).step >= step
        for rival in (lambda: train(out=tmp_path, resume=True, **LONG), ip.load(tmp_path).resume):
            with pytest.raises(BlockingIOError, match="Another process"):
                rival()


def drop_rights(folder):
    for path in [folder, *folder.rglob("*")]:
        path.chmod(0o555 if path.is_dir() else 0o444)
    if os.getuid() == 0:
        os.setuid(NOBODY)


def stop_growth(_):
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))


def write_under(fault, folder):
    """What each way of writing says, once everything has been written and the fault has set in."""
    result = trained(NEW).evaluate(TASK.sample(8))
    writers = {name: lambda path, t=thing: t.write(NEW, path) for name, thing in THINGS.items()}
    writers["training"] = lambda path: train(out=path, overwrite=True)
    writers["result.csv"] = writers["result.json"] = result.save
    writers["machine.dot"] = TASK.machine.write
    for name, write in writers.items():
        write(folder / name)
    sweep(folder / "sweep", together=False)
    before, read = files(folder), {name: t.read(folder / name) for name, t in THINGS.items()}
    fault(folder)
    messages = {}
    for name, write in writers.items():
        for path in (folder / name, folder / f"new {name}"):
            with pytest.raises(OSError) as caught:
                write(path)
            messages[path] = str(caught.value)
    with warnings.catch_warnings(action="ignore"):
        messages[folder / "sweep"] = sweep(folder / "sweep", steps=7).failed["seed=1"]
    assert before.items() <= files(folder).items()
    assert not [path for path in files(folder) if path.name.startswith(".")]
    assert read == {name: thing.read(folder / name) for name, thing in THINGS.items()}
    assert len(sweep(folder / "sweep")) == 2
    return messages


@pytest.mark.parametrize(
    ("fault", "reason"), [(drop_rights, "Permission denied"), (stop_growth, "File too large")]
)
def test_a_folder_that_takes_no_writing_is_named_and_keeps_what_it_had(fault, reason):
    with tempfile.TemporaryDirectory() as folder:  # another user cannot reach tmp_path
        for path, message in in_child(write_under, fault, Path(folder).resolve()).items():
            assert f"Cannot write {path}" in message and reason in message


def logits_of_another_seed(folder):
    stored = ip.load(folder)
    model = ip.Transformer(stored.model.config, seed=99)
    model.load_weights(stored.model.weights())
    return [each(TASK.sample(4).inputs).tolist() for each in (stored.model, model)]


def test_stored_weights_give_the_same_logits_in_a_new_process_and_another_seeds_model(tmp_path):
    expected = trained(NEW).model(TASK.sample(4).inputs)
    for found in in_child(logits_of_another_seed, trained(NEW).save(tmp_path)):
        torch.testing.assert_close(torch.tensor(found), expected)
