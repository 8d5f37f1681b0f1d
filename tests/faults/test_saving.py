"""A crash at every step of a save, a disk that fills up, and files that are not what they seem."""

import errno
import itertools
import json
import os
import shutil
import stat

import pytest
import safetensors.torch
import torch

import interp as ip
from interp.core import saving, stored
from interp.training import loop
from tests.faults.things import MODEL, NEW, OLD, TASK, THINGS, contents, files, train, trained


def crashes(folder, action):
    """Copies of a folder as a kill would leave it, before each call that changes the disk."""
    copies, states = [], []

    def watched(call):
        def wrapper(*args, **kwargs):
            if (state := files(folder)) not in states:
                states.append(state)
            return call(*args, **kwargs)

        return wrapper

    with pytest.MonkeyPatch.context() as patch:
        for name in ("mkdir", "fsync", "rename", "replace", "rmdir", "unlink"):
            patch.setattr(os, name, watched(getattr(os, name)))
        action()
    for number, state in enumerate([*states, files(folder)]):
        copies.append(copy := folder.with_name(f"{folder.name} {number}"))
        copy.mkdir()
        for path, content in sorted(state.items()):
            (copy / path).mkdir() if content is False else (copy / path).write_bytes(content)
    return copies


def read_or_none(thing, folder):
    try:
        return thing.read(folder)
    except FileNotFoundError:
        return None


@pytest.mark.parametrize("first", [True, False], ids=["first save", "overwrite"])
@pytest.mark.parametrize("name", THINGS)
def test_a_kill_at_any_step_of_a_save_leaves_the_old_or_the_new(name, first, tmp_path):
    thing, folder = THINGS[name], tmp_path / "kept"
    if not first:
        thing.write(OLD, folder)
    old = read_or_none(thing, folder)
    copies = crashes(folder, lambda: thing.write(NEW, folder))
    found, new = [read_or_none(thing, copy) for copy in copies], thing.read(folder)
    assert len(copies) > 5 and [state for state, _ in itertools.groupby(found)] == [old, new]
    for copy, state in zip(copies, found, strict=True):
        with saving.locked(copy):  # as the next writer does
            assert not [path for path in files(copy) if str(path).startswith(".")]
        assert read_or_none(thing, copy) == state


def test_a_kill_in_the_first_or_last_save_resumes_to_a_run_with_scores(tmp_path):
    expected = contents(train())
    for copy in crashes(tmp_path / "run", lambda: train(out=tmp_path / "run")):
        found = read_or_none(THINGS["run"], copy)
        assert found in (None, expected) or found[1] == []
        train(out=copy, resume=True)
        assert THINGS["run"].read(copy) == expected


def test_a_save_between_the_reading_of_two_files_mixes_nothing(tmp_path, monkeypatch):
    trained(OLD).save(tmp_path)
    read = stored.read_packed

    def overtaken(path):
        monkeypatch.undo()
        trained(NEW).save(tmp_path, overwrite=True)
        return read(path)

    monkeypatch.setattr(stored, "read_packed", overtaken)
    assert contents(ip.load(tmp_path, device="cpu")) == contents(trained(NEW))


@pytest.fixture
def fill_disk(monkeypatch):
    """Make the disk full during the given steps of training, which saves after each."""
    monkeypatch.setattr(loop, "CHECK_STEPS", 1)
    monkeypatch.setattr(loop, "SAVE_SECONDS", -1)
    advance, fsync, full, step = loop.Loop.advance, os.fsync, set(), [0]

    def counting(self):
        advance(self)
        step[0] = self.step

    def syncing(handle):
        if step[0] in full:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fsync(handle)

    monkeypatch.setattr(loop.Loop, "advance", counting)
    monkeypatch.setattr(os, "fsync", syncing)
    return lambda *steps: (full.clear(), full.update(steps), step.__setitem__(0, 0))


def test_training_outlasts_a_disk_that_is_full_for_a_while(tmp_path, fill_disk):
    fill_disk(2, 3, 4)
    with pytest.warns(UserWarning, match="No space left.*Step 2 is in memory only") as caught:
        train(out=tmp_path)
    assert len(caught) == 1
    assert THINGS["run"].read(tmp_path) == contents(trained(0))


def test_a_run_that_cannot_be_saved_in_the_end_is_in_the_error(tmp_path, fill_disk):
    fill_disk(4, 5, 6)
    with pytest.warns(UserWarning), pytest.raises(OSError, match=r"No space left.*\.run") as caught:
        train(out=tmp_path / "a")
    fill_disk()
    assert caught.value.errno == errno.ENOSPC and ip.load(tmp_path / "a").step == 3
    caught.value.run.save(tmp_path / "b")
    train(out=tmp_path / "a", resume=True)
    for folder in "ab":
        assert THINGS["run"].read(tmp_path / folder) == contents(trained(0))


def test_a_full_disk_does_not_hide_a_divergence(tmp_path, fill_disk):
    fill_disk(1, 2, 3)
    with pytest.warns(UserWarning), pytest.raises(ip.TrainingDiverged) as caught:
        train(out=tmp_path, lr=1e30)
    assert "saved in" not in str(caught.value)


def test_a_sweep_fails_the_cell_on_a_full_disk_and_goes_on_later(tmp_path, fill_disk):
    settings = {"model": MODEL, "steps": 6, "batch_size": 4, "workers": 0, "device": "cpu"}
    fill_disk(6)
    with pytest.warns(UserWarning, match="No space left"):
        assert len(ip.sweep(TASK, {"seed": [0]}, out=tmp_path, progress=False, **settings)) == 0
    fill_disk()
    (run,) = ip.sweep(TASK, {"seed": [0]}, out=tmp_path, progress=False, **settings)
    assert contents(run) == contents(trained(0))


@pytest.mark.parametrize("damage", [{"version": 3}, {"seed": "x"}])
def test_a_sweep_reports_an_unreadable_description_and_does_not_train_over_it(damage, tmp_path):
    settings = {"model": MODEL, "steps": 2, "workers": 0, "device": "cpu", "progress": False}
    (run,) = ip.sweep(TASK, {"seed": [0]}, out=tmp_path, **settings)
    edit(run.folder / "run.json", **damage)
    before = files(run.folder)
    with pytest.warns(UserWarning, match="format version 3|does not describe a run"):
        assert ip.sweep(TASK, {"seed": [0]}, out=tmp_path, **settings).failed
    assert before.items() <= files(run.folder).items()


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("name", THINGS)
def test_each_file_is_named_when_cut_short_or_missing_and_overwrite_mends_it(name, tmp_path):
    thing = THINGS[name]
    thing.write(OLD, tmp_path)
    old = thing.read(tmp_path)
    for path, content in files(tmp_path).items():
        for size in (0, 7, 20, len(content) // 2, len(content) - 2):
            (tmp_path / path).write_bytes(content[:size])
            with pytest.raises(ValueError, match=path.name):
                thing.read(tmp_path)
        (tmp_path / path).unlink()
        with pytest.raises((FileNotFoundError, ValueError), match=f"{path.name}|no circuit"):
            thing.read(tmp_path)
        (tmp_path / path).write_bytes(content)
    (tmp_path / thing.card).write_text("{")
    thing.write(OLD, tmp_path)
    assert thing.read(tmp_path) == old


@pytest.mark.parametrize("name", THINGS)
def test_a_newer_version_and_another_format_are_refused(name, tmp_path):
    thing = THINGS[name]
    thing.write(OLD, tmp_path)
    edit(tmp_path / thing.card, format="interp-other")
    with pytest.raises(ValueError, match="does not describe a"):
        thing.read(tmp_path)
    edit(tmp_path / thing.card, version=3, novelty=True)
    with pytest.raises(ValueError, match=r"version 3.*Upgrade"):
        thing.read(tmp_path)


def test_the_weights_of_another_run_are_refused_even_if_they_fit(tmp_path):
    ours, theirs = (trained(edition).save(tmp_path / str(edition)) for edition in (OLD, NEW))
    edit(ours / "run.json", description="edited by hand")
    assert ip.load(ours).description == "edited by hand"
    shutil.copy(theirs / "weights.safetensors", ours)
    with pytest.raises(ValueError, match="belongs to another run"):
        ip.load(ours)
    edit(ours / "run.json", fingerprint="", checksums={})
    assert ip.load(ours, device="cpu").model.W_U.equal(trained(NEW).model.W_U)


def test_other_files_in_place_of_the_weights_are_named(tmp_path):
    weights = trained(OLD).save(tmp_path) / "weights.safetensors"
    torch.save(trained(OLD).model.state_dict(), weights)
    with pytest.raises(ValueError, match="not safetensors"):
        ip.load(tmp_path)
    weights.write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(ValueError, match="git lfs pull"):
        ip.load(tmp_path)
    safetensors.torch.save_file({"fc.weight": torch.zeros(2)}, weights)
    edit(tmp_path / "run.json", checksums={})
    with pytest.raises(ValueError, match=r"embed\.W_E is missing"):
        ip.load(tmp_path)


def test_a_run_without_its_optimizer_opens_but_does_not_resume(tmp_path):
    run = train()
    run.losses = run.losses[:3]
    with pytest.raises(ValueError, match=r"cannot be resumed: optimizer/mean/embed\.W_E"):
        ip.load(run.save(tmp_path)).resume(progress=False)


def test_weights_that_lost_their_description_are_not_trained_over(tmp_path):
    (trained(NEW).save(tmp_path) / "run.json").unlink()
    before = files(tmp_path)
    with pytest.raises(FileNotFoundError, match=r"no run\.json"):
        train(out=tmp_path, resume=True)
    assert files(tmp_path) == before


def test_a_result_that_fails_to_draw_or_to_be_written_leaves_the_old_file(tmp_path, monkeypatch):
    result = trained(OLD).evaluate(TASK.sample(8))
    for name in ("old.png", "old.html", "old.csv"):
        (tmp_path / name).write_text("old")
    before = files(tmp_path)
    monkeypatch.setattr(type(result), "plot", lambda _: 1 / 0)
    monkeypatch.setattr(os, "fsync", lambda _: 1 / 0)
    for name in before:
        with pytest.raises(ZeroDivisionError):
            result.save(tmp_path / name)
    assert files(tmp_path) == before


def test_a_replaced_file_keeps_its_mode_and_the_links_to_it(tmp_path):
    (real := tmp_path / "real.csv").touch(0o600)
    (link := tmp_path / "link.csv").symlink_to(real)
    trained(OLD).evaluate(TASK.sample(8)).save(link)
    assert link.is_symlink() and "loss" in real.read_text()
    assert stat.S_IMODE(real.stat().st_mode) == 0o600


def test_a_file_in_place_of_the_folder_is_named(tmp_path):
    (tmp_path / "taken").write_text("mine")
    with pytest.raises(OSError, match="taken: a file has that name"):
        trained(OLD).save(tmp_path / "taken")
