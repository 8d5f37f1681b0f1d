import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import interp as ip
from interp.activations import checksums

TASK = ip.tasks.Dyck(k=2, depth=3, length=10)
BATCH = TASK.sample(9)
STREAM = "blocks.0.hook_resid_post"
SITES = [
    STREAM,
    ip.Site("blocks.*.attn.hook_pattern", 1, slice(2, 5)),
    ip.Site(STREAM, positions=-1, subspace=torch.eye(8)[:, :3]),
]


def model(seed=0, **changes):
    config = ip.ModelConfig(d_model=8, n_heads=2, d_vocab=7, n_ctx=10, **changes)
    return ip.Run(ip.Transformer(config, seed), TASK)


@pytest.fixture
def folder(tmp_path):
    ip.record(model(), BATCH, SITES, to=tmp_path / "kept", batch_size=4)
    return tmp_path / "kept"


def names(folder):
    return sorted(path.name for path in folder.iterdir() if path.name != ".lock")


def test_it_reopens_equal_to_a_recording_in_memory(folder):
    expected = ip.record(model(), BATCH, SITES)
    opened = ip.open_recording(str(folder), model(), BATCH.inputs)
    assert_close(dict(opened), expected)
    assert_close(opened[SITES[2]], expected[str(SITES[2])])
    assert_close(torch.from_numpy(np.load(next(folder.glob("*-0.npy")))), expected[STREAM])
    assert "hook_embed" not in opened
    assert f"{STREAM}: [9, 10, 8]" in repr(opened)


def test_tensors_map_the_file_and_edits_do_not_reach_it(folder):
    opened = ip.open_recording(folder, model())
    opened[STREAM].zero_()
    values = opened[STREAM]
    np.load(next(folder.glob("*-0.npy")), mmap_mode="r+")[0] = 7
    assert values[1].all()
    assert (values[0] == 7).all()


def test_other_weights_and_inputs_are_refused(folder):
    nudged = model()
    nudged.model.W_U.data[0, 0] += 1e-6
    for other in (model(seed=1), model(act_fn="relu"), nudged):
        with pytest.raises(ValueError, match="other weights"):
            ip.open_recording(folder, other)
    for other in (TASK.sample(9, seed=1), BATCH[:8], BATCH.map(lambda t: t.flip(0))):
        with pytest.raises(ValueError, match="other inputs"):
            ip.open_recording(folder, model(), other)


def test_the_same_request_is_reused_and_another_needs_overwrite(folder):
    before = names(folder)
    stale = ip.record(model(), BATCH, SITES, to=folder)
    for reason, request in {
        "other weights": (model(seed=1), BATCH, SITES),
        "other inputs": (model(), BATCH[1:], SITES),
        "other sites": (model(), BATCH, STREAM),
    }.items():
        with pytest.raises(FileExistsError, match=reason):
            ip.record(*request, to=folder)
    assert names(folder) == before
    (folder / "notes.txt").write_text("mine")
    assert list(ip.record(model(seed=1), BATCH, STREAM, to=folder, overwrite=True)) == [STREAM]
    assert len(names(folder)) == 3
    with pytest.raises(FileNotFoundError):
        stale[STREAM]


def test_an_edited_run_does_not_get_the_plain_recording(folder):
    run = model()
    for editing in (
        run.model.hooks([(STREAM, lambda x, hook: x * 0)]),
        ip.intervene(run, STREAM, 0),
    ):
        with editing, pytest.raises(FileExistsError, match="hooks"):
            ip.record(run, BATCH, SITES, to=folder)


def test_an_edited_recording_says_so_and_is_not_reused(tmp_path):
    run = model()
    with ip.intervene(run, STREAM, 0):
        assert "with hooks attached" in repr(ip.record(run, BATCH, STREAM, to=tmp_path))
    with pytest.raises(FileExistsError, match="hooks"):
        ip.record(run, BATCH, STREAM, to=tmp_path)


def test_an_interrupt_leaves_the_old_recording_whole(folder):
    run, before, passes = model(), names(folder), []

    def interrupt(x, hook):
        passes.append(1)
        if len(passes) == 2:
            raise KeyboardInterrupt

    with run.model.hooks([("hook_embed", interrupt)]), pytest.raises(KeyboardInterrupt):
        ip.record(run, BATCH, STREAM, to=folder, batch_size=4, overwrite=True)
    assert names(folder) == before
    assert len(ip.open_recording(folder, run, BATCH)) == 4


def test_a_full_disk_is_refused_beforehand(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=100))
    with pytest.raises(OSError, match="GB is free"):
        ip.record(model(), BATCH, STREAM, to=tmp_path)
    assert not names(tmp_path)


def test_bfloat16_is_stored_as_float32(tmp_path):
    run = model()
    run.model.bfloat16()
    stored = ip.record(run, BATCH, STREAM, to=tmp_path)[STREAM]
    assert stored.equal(ip.record(run, BATCH, STREAM)[STREAM].float())


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_description_saved_on_windows_reads(folder, encoding):
    card = folder / "recording.json"
    card.write_text(card.read_text(), encoding=encoding, newline="\r\n")
    assert len(ip.open_recording(folder, model(), BATCH)) == 4


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 3}, "Upgrade"),
        ({"format": "interp-run"}, "does not describe a recording"),
        ({"prefix": "../kept"}, "prefix"),
        ({"sequences": 10}, "9 sequences, not 10"),
    ],
)
def test_a_wrong_description_is_named(folder, change, message):
    card = folder / "recording.json"
    card.write_text(json.dumps(json.loads(card.read_text()) | change))
    with pytest.raises(ValueError, match=message):
        ip.open_recording(folder, model())


def test_damaged_and_missing_files_are_named(folder):
    array = next(folder.glob("*-0.npy"))
    for content in (array.read_bytes()[:-4], b""):
        array.write_bytes(content)
        with pytest.raises(ValueError, match=f"{array.name} is cut short"):
            ip.open_recording(folder, model())
    with pytest.raises(FileNotFoundError, match=r"no recording\.json"):
        ip.open_recording(folder.parent, model())


def edit_last_row(activation, hook):
    activation[-1] += 0.01 * activation[-1].flip(-1)
    return activation


def assert_hooks_disagree(run, directory):
    with pytest.raises(ValueError, match="other hooks"):
        ip.open_recording(directory, run, BATCH)
    with pytest.raises(ValueError, match="Pass data"):
        ip.open_recording(directory, run)
    with pytest.raises(FileExistsError, match="other hooks"):
        ip.record(run, BATCH, SITES, to=directory)
    assert len(ip.open_recording(directory, run, allow_other_hooks=True)) == 4


def test_hooks_must_agree_in_both_directions_and_in_every_row(folder, tmp_path):
    run, edited_directory = model(), tmp_path / "edited"
    with run.model.hooks([("hook_embed", edit_last_row)]):
        ip.record(run, BATCH, SITES, to=edited_directory)
        assert len(ip.open_recording(edited_directory, run, BATCH)) == 4
        assert_hooks_disagree(run, folder)
    assert_hooks_disagree(run, edited_directory)
    with ip.intervene(run, "hook_embed", 0):
        assert_hooks_disagree(run, edited_directory)


def test_a_probe_needs_the_hooks_of_its_recording(tmp_path):
    run, batch = model(), TASK.sample(40)
    patch = ip.record(run, TASK.sample(40, seed=1), "hook_embed")
    options = {"sites": STREAM, "kind": "real", "controls": False}
    with ip.intervene(run, "hook_embed", patch):  # has a value for each row, used in order
        recording = ip.record(run, batch, STREAM, to=tmp_path, batch_size=16)
        actual = ip.probe(run, "depth", batch, recording=recording, **options)
        expected = ip.probe(run, "depth", batch, **options)
    assert actual.table["score"].tolist() == pytest.approx(expected.table["score"].tolist(), 1e-3)
    with pytest.raises(ValueError, match="other hooks"):
        ip.probe(run, "depth", batch, recording=recording, **options)


def test_a_hook_that_only_reads_changes_nothing(folder, tmp_path):
    run, file_names = model(), names(folder)
    with run.model.hooks([("blocks.0.attn.hook_pattern", lambda activation, hook: None)]):
        ip.record(run, BATCH, SITES, to=folder)
        ip.record(run, BATCH, SITES, to=tmp_path / "observed")
    assert names(folder) == file_names
    assert len(ip.open_recording(tmp_path / "observed", run, BATCH)) == 4


def test_damage_is_detected_in_the_rows_that_are_read(tmp_path, monkeypatch):
    monkeypatch.setattr(checksums, "BLOCK_BYTES", 500)
    ip.record(model(), BATCH, SITES, to=tmp_path, batch_size=4)
    path, expected = next(tmp_path.glob("*-0.npy")), ip.record(model(), BATCH, SITES)
    original = path.read_bytes()
    for row in range(len(BATCH)):
        path.write_bytes(original)
        np.load(path, mmap_mode="r+").view(np.int32)[row, -1, -1] ^= 1
        recording = ip.open_recording(tmp_path, model())
        with pytest.raises(ValueError, match=f"{path.name} is damaged"):
            recording.read_rows(STREAM, row, row + 1)
        with pytest.raises(ValueError, match="overwrite=True"):
            recording[STREAM]
    assert_close(recording.read_rows(STREAM, 2, 5), expected[STREAM][2:5])
    assert_close(recording[SITES[2]], expected[str(SITES[2])])
