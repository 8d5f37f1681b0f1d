"""Merging configs, parsing their values, and loading the metadata beside the weights."""

import argparse
import collections
import datetime
import decimal
import json
import pathlib
import types
import uuid
import zoneinfo

import numpy as np
import pytest
import torch
import yaml

import interp as ip
from tests.importing.test_gpt2 import garg_folder, gpt2
from tests.importing.test_lens import TOKENS, TOLD, classic, native

WEIGHTS = classic()


@pytest.fixture
def save_checkpoint(tmp_path):
    def save(config_file=None, **metadata):
        if config_file is not None:
            (tmp_path / "config.json").write_text(json.dumps(config_file))
        torch.save({"model": WEIGHTS, **metadata}, tmp_path / "model.pt")
        return tmp_path / "model.pt"

    return save


def assert_has_settings(model, **settings):
    expected = ip.import_model(WEIGHTS, **TOLD | settings)
    torch.testing.assert_close(model(TOKENS), expected(TOKENS))


@pytest.mark.parametrize(
    "metadata",
    [
        {"config": {"lr": 1e-3, "eps": 1e-8, "model_type": "mine", "act_fn": "relu"}},
        {"config": {"lr": 1e-3, "model": {"act_fn": "ReLU", "eps": np.float32(0.1)}}},
        {"cfg": {"seed": 0, "d_vocab": -1}, "args": argparse.Namespace(act_fn="relu")},
        {"hyper_parameters": {"cfg": types.SimpleNamespace(act_fn="relu")}},
    ],
)
def test_stored_configs_are_merged_with_the_config_file(save_checkpoint, metadata):
    settings = {"attention_dir": "causal", "use_attn_scale": False, "eps": 0.1, "d_vocab": 7}
    assert_has_settings(ip.import_model(save_checkpoint(settings, **metadata)), **settings)


def test_a_conflict_names_both_sources(save_checkpoint, tmp_path):
    path = save_checkpoint(TOLD, config={"act_fn": "gelu"})
    message = r"checkpoint's 'config' says act_fn='gelu', but .*config\.json says 'relu'"
    with pytest.raises(ValueError, match=message):
        ip.import_model(path)
    assert_has_settings(ip.import_model(path, config=tmp_path / "config.json"))
    (tmp_path / "cfg.json").write_text('{"attention_dir": "bidirectional"}')
    with pytest.raises(ValueError, match=r"config\.json says attention_dir.*cfg\.json says"):
        ip.import_model(save_checkpoint())


def test_the_optimizers_eps_is_not_the_normalizations(save_checkpoint):
    assert_has_settings(ip.import_model(save_checkpoint(config={"lr": 1, "eps": 0.1}), **TOLD))
    path = save_checkpoint(config=TOLD | {"lr": 1, "eps": 0.1})
    with pytest.raises(ValueError, match="optimizer's or the normalization's"):
        ip.import_model(path)
    assert_has_settings(ip.import_model(path, eps=0.2), eps=0.2)
    path = save_checkpoint(config=TOLD | {"lr": 1, "eps": 0.1, "ln_eps": 0.3})
    assert_has_settings(ip.import_model(path), eps=0.3)


def test_quoted_values_are_parsed(save_checkpoint):
    quoted = {"eps": "1e-1", "n_heads": "2", "use_attn_scale": "false", "gated_mlp": "False"}
    path = save_checkpoint(TOLD | quoted | {"num_experts": "None"})
    assert_has_settings(ip.import_model(path, n_heads=2), eps=0.1, use_attn_scale=False)
    with pytest.raises(ValueError, match=r"use_attn_scale in .*config\.json must be .* 'maybe'"):
        ip.import_model(save_checkpoint(TOLD | {"use_attn_scale": "maybe"}))


def test_quoted_values_in_a_hugging_face_config():
    source = gpt2(scale_attn_weights=False, tie_word_embeddings=False)
    config = {name: str(value) for name, value in source.config.to_dict().items()}
    model = ip.import_model(source.state_dict(), config=config)
    assert model(TOKENS).equal(ip.import_model(source)(TOKENS))


def update_garg_model(directory, **settings):
    config = yaml.safe_load((directory / "config.yaml").read_text())
    config["model"] |= settings
    (directory / "config.yaml").write_text(yaml.dump(config))


def test_garg_model_settings_are_applied_or_rejected(tmp_path):
    options = {"noise_std": "5e-1", "renormalize_ys": "false"}
    garg_folder(tmp_path, task="noisy_linear_regression", task_kwargs=options)
    update_garg_model(tmp_path, n_dims="3", n_head="4", activation_function="relu", dropout=0.1)
    run = ip.import_run(tmp_path)
    assert run.task == ip.tasks.LinearRegression(3, 7, noise=0.5)
    assert run.model.config.act_fn == "relu"
    update_garg_model(tmp_path, softmax=False)
    with pytest.raises(ValueError, match="could change the outputs: softmax"):
        ip.import_run(tmp_path)


def test_a_live_model_with_an_unrecorded_setting_is_rejected():
    source = native(WEIGHTS, attn_scale=9.0).train()
    with pytest.raises(ValueError, match="logits differ from the source's"):
        ip.import_model(source, config=TOLD, n_heads=2)
    model = ip.import_model(source, config=TOLD, n_heads=2, attn_scale=9.0)
    assert_has_settings(model, attn_scale=9.0)
    assert source.training


METADATA = {
    "version": torch.__version__,
    "arrays": [np.zeros((2, 3)), np.zeros(0), np.array(["a"]), np.array([1, None]), np.array(2)],
    "scalars": [np.int64(1), np.bool_(True), np.str_("a"), np.str_(""), np.datetime64("2020")],
    "dtypes": [np.float32, np.dtype("int8"), torch.float16, torch.device("cpu")],
    "generators": [np.random.default_rng(0), np.random.RandomState(0)],
    "paths": [pathlib.Path("a"), pathlib.PureWindowsPath("a")],
    "times": [
        datetime.datetime(2020, 1, 1, tzinfo=datetime.UTC),
        datetime.datetime(2020, 1, 1, tzinfo=zoneinfo.ZoneInfo("UTC")),
        datetime.date(2020, 1, 1),
        datetime.timedelta(1),
    ],
    "containers": [
        collections.defaultdict(list, losses=[1.0]),
        collections.deque([1], 5),
        frozenset({1}),
        range(3),
    ],
    "other": [decimal.Decimal(1), uuid.UUID(int=1), argparse.Namespace(out=pathlib.Path("a"))],
}


@pytest.mark.parametrize("name", METADATA)
def test_ordinary_metadata_opens(save_checkpoint, name):
    assert_has_settings(ip.import_model(save_checkpoint(metadata=METADATA[name]), **TOLD))


def test_the_users_allowlist_is_preserved(save_checkpoint):
    with torch.serialization.safe_globals([np.dtype, np.ndarray, argparse.Namespace]):
        expected = set(torch.serialization.get_safe_globals())
        assert_has_settings(ip.import_model(save_checkpoint(**METADATA), **TOLD))
        with pytest.raises(ValueError, match=r"pickled argparse\.FileType"):
            ip.import_model(save_checkpoint(metadata=argparse.FileType), **TOLD)
        assert set(torch.serialization.get_safe_globals()) == expected
