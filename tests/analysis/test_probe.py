"""`ip.probe` on a model into which the answer has been planted."""

import json
import shutil
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression, Ridge
from torch.testing import assert_close

import interp as ip
from interp.analysis.probes import features, methods
from interp.analysis.probes.result import CONTROLS
from interp.analysis.probes.rows import Rows
from interp.nn import build
from interp.tasks.batch import NO_TARGET

PRE, POST, Z = "blocks.0.hook_resid_pre", "blocks.0.hook_resid_post", "blocks.0.attn.hook_z"


class Coins(ip.Task):
    length: int = 24
    vocabulary = ("0", "1")

    @property
    def variables(self):
        return {"parity": ip.Variable("class"), "belief": ip.Variable("simplex")}

    def draw(self, n, rng):
        ids = torch.randint(2, (n, self.length), generator=rng)
        odd = ids.cumsum(1) % 2
        latents = {"parity": odd, "belief": F.one_hot(odd) * 0.8 + 0.1, "sign": odd * 2.0 - 1}
        return ip.Batch(ids, odd, latents=latents)


def blank(seed=0, **changes):
    shape = {"n_layers": 1, "d_model": 16, "n_heads": 2, "d_vocab": 2, "n_ctx": 48}
    return ip.Run(build(ip.ModelConfig(**shape | changes), seed), Coins())


def planted(site=POST, index=np.s_[:, :, 3], **changes):
    """A run whose activation at `site[index]` is the parity, as -1 or 1."""
    run, seen = blank(**changes), []
    run.model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))

    def plant(x, hook):
        x[index] = (seen.pop().cumsum(1) % 2 * 2.0 - 1)[index[:2]]

    run.model.add_hook(site, plant)
    return run


BATCH = Coins().sample(200)
RNG = np.random.default_rng


@pytest.mark.parametrize("variable", ["parity", "belief", "sign"])
def test_a_planted_variable_is_found_where_it_is_and_nowhere_else(variable):
    found = ip.probe(planted(), variable, BATCH)
    table = found.table
    assert list(table) == ["score", "low", "high", *CONTROLS, "beats_controls"]
    assert found.best == POST
    assert table.loc[POST, "score"] > 0.99
    clopper_pearson = 0.025 ** (1 / 50)  # for 50 test sequences without an error
    assert table.loc[POST, "low"] > (clopper_pearson - 1e-9 if variable == "parity" else 0.99)
    assert table["beats_controls"].tolist() == [False, True]
    assert (table[list(CONTROLS)] < (0.62 if variable == "parity" else 0.15)).all(axis=None)
    assert found.fitted().directions.abs().sum(1).argmax() == 3
    assert "1,200 positions of 50 held-out sequences. That beats" in found.summary


@pytest.mark.parametrize(
    "changes", [{"attention": "linear"}, {"attn_only": True}, {"architecture": "lstm"}]
)
def test_other_architectures(changes):
    table = ip.probe(planted(**changes), "sign", BATCH).table
    assert table["beats_controls"].tolist() == [False, True]


def test_vector_inputs_and_vector_targets():
    run = ip.load("linear-attention")
    batch = run.task.sample(300)
    found = ip.probe(run, batch.inputs[..., :3], batch, PRE, control_task=1)
    row = found.table.loc[PRE]
    assert min(row["score"], row["token_position"]) > 0.999
    assert not row["beats_controls"]
    assert row["control_task"] < 0.1
    assert_close(found.readouts[PRE].weight, torch.eye(11)[:, :3], atol=1e-3, rtol=0)


def test_the_dyck_model_holds_the_top_of_its_stack():
    found = ip.probe(ip.load("dyck"), "top", max_rows=6000)
    assert found.best == "blocks.1.hook_resid_post"
    assert found.table.loc[found.best, "score"] > 0.97
    assert not found.table.loc[PRE, "beats_controls"]


@pytest.mark.parametrize("method", ["linear", "mlp", LogisticRegression()])
def test_random_labels_on_repeated_sequences_score_at_chance(method, monkeypatch):
    """Every position holds a fingerprint of its sequence, so a leak would score nearly 1."""
    monkeypatch.setattr(methods, "MLP_STEPS", 50)
    run, seen, mix = blank(d_model=128), [], torch.tensor(RNG(1).normal(size=(24, 128))).float()
    run.model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    run.model.add_hook(PRE, lambda x, hook: (seen.pop().float() @ mix).sin()[:, None].expand_as(x))
    copies, labels = torch.arange(600) % 200, torch.tensor(RNG(0).permutation(200) % 2)
    found = ip.probe(run, labels[copies], BATCH[copies], PRE, method=method, max_rows=2000)
    assert (found.fitted().predict(run, BATCH)[:, 0] == labels).float().mean() > 0.6
    assert found.table.loc[PRE, "low"] < 0.5 < found.table.loc[PRE, "high"]
    assert found.settings["test_sequences"] == 50
    assert "does not beat" in found.summary


def test_no_sequence_is_on_two_sides():
    rows = Rows.of(BATCH[torch.arange(400) % 200], torch.ones(400, 24, dtype=torch.bool))
    sides = rows.parts(seed=0).view(2, 200, 24)
    assert (sides == sides[:1, :, :1]).all()
    assert sides[0, :, 0].bincount().tolist() == [120, 30, 50]


def test_lopsided_noise_does_not_look_like_success():
    table = ip.probe(blank(), torch.tensor(RNG(0).random((200, 24)) < 0.05), BATCH).table
    assert (table["score"] > 0.93).all()
    assert not table["beats_controls"].any()


def test_test_rows_touch_neither_the_fit_nor_the_choice_of_site():
    test = (Rows.of(BATCH, BATCH.real).parts(seed=0) == 2).view(200, 24)
    sign = BATCH.latents["sign"]
    plain, flipped = (ip.probe(planted(), y, BATCH) for y in (sign, sign.where(~test, -sign)))
    assert flipped.readouts[POST].weight.equal(plain.readouts[POST].weight)
    assert flipped.best == POST == flipped.table["score"].idxmin()


def test_padding_and_unknown_targets_are_not_rows():
    real = torch.arange(24) < torch.tensor(RNG(0).integers(12, 25, size=(200, 1)))
    run, parity, tables = blank(attention_dir="bidirectional"), BATCH.latents["parity"], []
    for filler in (0, 1):
        batch = ip.Batch(BATCH.inputs.where(real, filler), parity, real=real)
        target = parity.where(real, filler).index_fill(1, torch.tensor(0), NO_TARGET)
        found = ip.probe(run, target, batch)
        assert found.settings["rows"] == real.sum() - 200
        tables.append(found.table)
    pd.testing.assert_frame_equal(*tables)
    last = ip.probe(planted(), parity, batch, ip.Site(POST, positions=-1))
    assert (last.settings["rows"], last.table["score"].item()) == (200, 1)


def test_over_heads_finds_the_head():
    table = ip.probe(planted(Z, np.s_[:, :, 1, 0]), "parity", BATCH, over="heads").table
    assert table.set_index("head")["beats_controls"].to_dict() == {0: False, 1: True}


def test_over_positions_finds_the_positions_and_skips_constant_ones():
    sign, site = BATCH.latents["sign"].clone(), ip.Site(POST, positions=slice(8, 14))
    sign[:, 8] = 0
    found = ip.probe(planted(index=np.s_[:, 10:12, 3]), sign, BATCH, site, over="positions")
    table = found.table.set_index("position")
    assert table.index[table["beats_controls"]].tolist() == ["10", "11"]
    assert table["score"].isna().tolist() == [True] + [False] * 5
    assert found.fitted().site.positions in (10, 11)
    assert "2 of the 5 probes" in found.summary


def test_the_best_position_is_not_one_that_is_merely_easy_to_guess():
    target, site = BATCH.latents["parity"].clone(), ip.Site(POST, positions=[9, 10])
    target[:, 9] = torch.arange(200) % 20 == 0
    target[::5, 10] = 1 - target[::5, 10]
    found = ip.probe(planted(), target, BATCH, site, over="positions")
    assert found.table["score"].argmax() == 0
    assert found.fitted().site.positions == 10


def test_a_token_code_is_memorised_and_a_longer_context_is_not():
    run = ip.load("dyck")
    tables = [ip.probe(run, "top", None, PRE, control_task=n, max_rows=3000).table for n in (1, 4)]
    assert tables[0]["control_task"].item() > 0.99
    assert tables[1]["control_task"].item() < 0.3
    assert_close(tables[1].eval("score - control_task").item(), tables[1]["selectivity"].item())


def test_a_scikit_learn_regressor_reads_a_simplex():
    assert ip.probe(planted(), "belief", BATCH, POST, method=Ridge()).table["low"].item() > 0.99


def test_one_seed_gives_one_table_and_leaves_the_global_generator():
    state = torch.get_rng_state()
    a, b, c = (ip.probe(blank(), "sign", max_rows=1000, seed=seed).table for seed in (0, 0, 1))
    assert a.equals(b)
    assert not a.equals(c)
    assert torch.get_rng_state().equal(state)


@pytest.mark.parametrize(
    ("recorded", "options"),
    [
        ([PRE, POST], {}),
        (Z, {"over": "heads"}),
        (ip.Site("*pattern", positions=[9, 4, -1]), {}),
        (ip.Site(Z, positions=slice(4, 7)), {"over": "heads"}),
        (ip.Site(POST, positions=slice(3, 9), subspace=torch.eye(16)[:, 2:5]), {}),
    ],
)
def test_a_recording_and_a_spill_to_disk_give_the_same_table(
    recorded, options, tmp_path, monkeypatch
):
    run = planted()
    expected = ip.probe(run, "sign", BATCH, recorded, **options).table
    recording = ip.record(run, BATCH, recorded, to=tmp_path)
    monkeypatch.setattr(features, "IN_MEMORY", 0)
    spy = Mock(wraps=features._run)
    monkeypatch.setattr(features, "_run", spy)
    found = ip.probe(run, "sign", BATCH, recording=recording, **options)
    assert run not in [call.args[0] for call in spy.call_args_list]  # only the untrained control
    pd.testing.assert_frame_equal(found.table, expected, atol=1e-5)


def test_a_foreign_recording_and_a_full_disk_are_refused(tmp_path, monkeypatch):
    recording = ip.record(blank(), BATCH, POST, to=tmp_path)
    for message, arguments in {
        "other weights": (blank(seed=1), "sign", BATCH),
        "other inputs": (blank(), "sign", BATCH[1:]),
        "no recorded site": (blank(), "sign", BATCH, PRE),
    }.items():
        with pytest.raises(ValueError, match=message):
            ip.probe(*arguments, recording=recording)
    monkeypatch.setattr(features, "IN_MEMORY", 0)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
    with pytest.raises(OSError, match="Lower max_rows"):
        ip.probe(blank(), "sign", BATCH)


@pytest.mark.parametrize(
    ("message", "options"),
    [
        ("Choose from: parity", {"target": "partiy"}),
        ("one variable's name", {"target": ["parity", "sign"]}),
        ("Pass the batch", {"target": BATCH.targets, "batch": None}),
        ("must be a Batch", {"batch": BATCH.inputs}),
        (r"\[200, 24\]", {"target": torch.zeros(200, 3)}),
        ("NaN", {"target": torch.full((200, 24), torch.nan)}),
        ("constant", {"target": torch.ones(200, 24)}),
        ('kind="real"', {"target": BATCH.targets - 1}),
        ("sum to 1", {"target": BATCH.latents["belief"] * 2, "kind": "simplex"}),
        ("no kind", {"kind": "ordinal"}),
        ("at least 20 distinct", {"batch": BATCH[torch.arange(100) % 10]}),
        ("boolean", {"where": BATCH.inputs}),
        ("No position", {"where": ~BATCH.real}),
        ("same positions", {"sites": [ip.Site(PRE, positions=1), POST]}),
        ("not split by head", {"sites": POST, "over": "heads"}),
        ("no method", {"method": "forest"}),
        ("estimator such as", {"method": LogisticRegression}),
        ("needs a classifier", {"method": Ridge()}),
        ("size is for", {"size": 3}),
        ("max_rows", {"max_rows": 5}),
    ],
)
def test_bad_requests_name_their_cause(message, options):
    with pytest.raises((ValueError, TypeError), match=message):
        ip.probe(blank(), **{"target": "parity", "batch": BATCH} | options)


def test_broken_activations_are_named():
    run = blank()
    run.model.add_hook(POST, lambda x, hook: x / 0)
    with pytest.raises(ValueError, match=f"{POST} hold NaN"):
        ip.probe(run, "parity", BATCH)


@pytest.mark.parametrize("controls", [True, False])
@pytest.mark.parametrize("over", ["sites", "heads", "positions"])
def test_results_draw_and_save(over, controls, tmp_path):
    site = ip.Site(Z, positions=[3, 4])
    found = ip.probe(blank(), "sign", BATCH, site, over=over, controls=controls)
    assert ("beats_controls" in found.table) == controls
    assert "sign: R²" in found.save(tmp_path / "a.svg").read_text()
    saved = json.loads(found.save(tmp_path / "a.json").read_text())
    assert [row["site"] for row in saved["table"]] == list(found.table.index)
