"""Probes of pairs and of trees on planted activations, and the masked-word baselines."""

import json

import pytest
import torch
import torch.nn.functional as F

import interp as ip
from interp.analysis.masked import masked_prediction
from interp.analysis.probes.parsing import parse_probe

TASK, POST = ip.tasks.PCFG(length=10, min_length=6), "blocks.0.hook_resid_post"
BATCH = TASK.sample(240)
NOISE = torch.randn(240, 10, 24, generator=torch.Generator().manual_seed(0))
WEIGHTS = 50 ** torch.arange(10)


def model(planted=None):
    """A run whose stream after the layer is `planted`, for the sequences of BATCH."""
    config = ip.ModelConfig(
        1, 24, 2, d_vocab=TASK.pad_id + 1, n_ctx=10, attention_dir="bidirectional"
    )
    run, seen = ip.Run(ip.Transformer(config), TASK), []
    if planted is not None:
        rows = {key: row for row, key in enumerate((BATCH.inputs * WEIGHTS).sum(1).tolist())}
        run.model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
        keys = lambda: (seen.pop() * WEIGHTS).sum(1).tolist()  # noqa: E731
        run.model.add_hook(POST, lambda x, hook: planted[[rows[key] for key in keys()]])
    return run


def test_offsets_read_a_pair_that_neither_position_holds(tmp_path):
    run, target = model(NOISE), NOISE[..., 0].roll(1, 1) - NOISE[..., 1].roll(-2, 1)
    assert ip.probe(run, target, BATCH, POST, controls=False).table["score"][POST] < 0.05
    found = ip.probe(run, target, BATCH, POST, offsets=(-1, 2))
    assert found.table["score"][POST] > 0.97
    assert found.table["beats_controls"][POST]
    assert found.settings["rows"] == (BATCH.real.sum(1) - 3).sum()

    fitted = ip.FittedProbe.load(found.fitted().save(tmp_path))
    assert fitted.evaluate(run, BATCH, target).score > 0.97
    read, length = fitted.predict(run, BATCH)[0, :, 0], int(BATCH.real[0].sum())
    assert read[:length].isnan().nonzero()[:, 0].tolist() == [0, length - 2, length - 1]
    assert (read - target[0])[1 : length - 2].abs().max() < 0.2
    with pytest.raises(ValueError, match="no directions at one position"):
        fitted.directions  # noqa: B018


def test_the_controls_read_the_same_positions():
    ahead = BATCH.inputs.roll(-2, 1) % 2
    found = ip.probe(model(), ahead, BATCH, POST, offsets=(0, 2), control_task=1)
    assert found.table["token_position"][POST] > 0.98
    assert not found.table["beats_controls"][POST]


def test_a_probe_saved_without_offsets_opens(tmp_path):
    ip.probe(model(), "depth_change", BATCH, POST, controls=False).fitted().save(tmp_path)
    card = json.loads((tmp_path / "probe.json").read_text())
    del card["offsets"]
    (tmp_path / "probe.json").write_text(json.dumps(card))
    assert ip.FittedProbe.load(tmp_path).directions.shape == (24, 1)


def test_offsets_read_a_recording_of_every_position(tmp_path):
    run, options = model(), {"offsets": (0, 1), "controls": False}
    whole = ip.record(run, BATCH, POST, to=tmp_path / "whole")
    direct = ip.probe(run, "depth_change", BATCH, POST, **options).table["score"][POST]
    recorded = ip.probe(run, "depth_change", BATCH, recording=whole, **options).table["score"][POST]
    assert recorded == pytest.approx(direct, abs=1e-4)
    part = ip.record(run, BATCH, ip.Site(POST, positions=2), to=tmp_path / "part")
    with pytest.raises(ValueError, match="recording of every position"):
        ip.probe(run, "depth_change", BATCH, recording=part, **options)


@pytest.mark.parametrize("offsets", [(), (1, 1), 1, (0.5,), "01", (0, 10), (0, 10**30)])
def test_bad_offsets(offsets):
    with pytest.raises(ValueError, match="offsets"):
        ip.probe(model(), "depth", BATCH, offsets=offsets)


def test_the_tree_probe_finds_planted_trees_and_none_in_noise():
    run = model(F.one_hot(BATCH.latents["depth_change"] + 12, 24).float())
    found = parse_probe(run, batch=BATCH, sites=POST)
    row = found.table.loc[POST]
    assert row["score"] > 0.98
    assert row["beats_controls"]
    assert row["left_branching"] < row["right_branching"] < row["inside_outside"] < row["score"]
    (tree,) = found.trees(run, BATCH[0])
    gaps = [word.count("(") - word.count(")") for word in tree.split()]
    assert gaps == BATCH.latents["depth_change"][0][BATCH.real[0]].tolist()
    assert not parse_probe(model(NOISE), batch=BATCH, sites=POST).table["beats_controls"][POST]


def test_the_tree_probe_refuses_what_has_no_answer():
    for depths, message in [
        (BATCH.real.long(), "flat"),
        (torch.arange(1, 11).expand(240, 10), "branches to the right"),
        ("depth_change", "whole numbers from 0"),
        ("height", "no variable 'height'"),
    ]:
        with pytest.raises(ValueError, match=message):
            parse_probe(model(), depths, BATCH)


def test_the_structural_probe_takes_depths():
    # A coordinate for each edge: one to each word, and one to each of two fixed phrases.
    first = torch.arange(10) < 3
    points = F.pad(torch.cat([torch.eye(10), first[:, None], ~first[:, None]], 1), (0, 12))
    depths = torch.tensor([2, 2, 1, 2, 2, 2, 2, 2, 2, 2]).expand(240, 10)
    run = model(points.expand(240, 10, 24))
    found = ip.structural_probe(run, batch=BATCH, sites=POST, depths=depths)
    mapped = points @ found.maps[POST]
    assert (mapped[0] - mapped[[1, 4]]).square().sum(1).tolist() == pytest.approx([2, 4], abs=0.2)


def test_window_baselines_on_a_grammar_with_one_dependency():
    task = ip.tasks.PCFG("S -> 'a' 'x' 'a' [.5] | 'b' 'x' 'b' [.5]", length=3)
    run = ip.Run(ip.Transformer(ip.ModelConfig(1, 8, 1, d_vocab=5, n_ctx=3)), task)
    batch = task.encode(["<mask> x a", "b x <mask>"])
    kl = masked_prediction(run, batch, windows=[0, 1, 2]).table["kl"]
    names = ["oracle", "2 words each way", "1 word each way", "position and length"]
    assert kl[names].tolist() == pytest.approx([0, 0, 0.6931, 0.6931], abs=1e-4)
    assert kl["model"] == pytest.approx(run.evaluate(batch).metrics["kl"])
    with pytest.raises(ValueError, match="no hidden word"):
        masked_prediction(run, task.encode("a x a"))
    with pytest.raises(ValueError, match="<mask> token, not Dyck"):
        masked_prediction(ip.load("dyck"))
