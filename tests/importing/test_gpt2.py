"""GPT-2 and Garg et al.'s runs. The reference is Hugging Face's own model."""

import huggingface_hub
import pytest
import torch
import torch.nn.functional as F
import yaml
from transformers import GPT2Config, GPT2LMHeadModel, GPT2Model, GPT2Tokenizer

import interp as ip

SIZES = {"n_positions": 22, "n_embd": 16, "n_layer": 2, "n_head": 4, "vocab_size": 7}
TOKENS = torch.randint(7, (3, 9), generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def randomised(module):
    rng = torch.Generator().manual_seed(0)
    for parameter in module.parameters():
        parameter.copy_(0.4 * torch.randn(parameter.shape, generator=rng))
    return module.eval()


def gpt2(kind=GPT2LMHeadModel, **settings):
    return randomised(kind(GPT2Config(**SIZES, **settings, bos_token_id=0, eos_token_id=0)))


def close(ours, theirs):
    return (ours - theirs).abs().max() < 1e-5 * theirs.abs().max()


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"activation_function": "relu", "n_inner": 10, "layer_norm_epsilon": 0.1},
        {"tie_word_embeddings": False, "scale_attn_weights": False},
        {"scale_attn_by_inverse_layer_idx": True},
    ],
)
def test_a_folder_and_a_live_model(tmp_path, settings):
    source = gpt2(**settings)
    source.save_pretrained(tmp_path, max_shard_size="10KB" if settings else "1GB")
    for model in ip.import_model(tmp_path), ip.import_model(source):
        assert close(model(TOKENS), source(TOKENS).logits) and model.tokenizer is None


def test_the_tokenizer_is_saved_with_a_run(tmp_path):
    gpt2().save_pretrained(tmp_path / "source")
    vocab = {symbol: id_ for id_, symbol in enumerate(["<|endoftext|>", "a", "b", "ab", "Ġ"])}
    GPT2Tokenizer(vocab=vocab, merges=[("a", "b")]).save_pretrained(tmp_path / "source")
    model = ip.import_model(tmp_path / "source")
    run = ip.Run(model, ip.tasks.Automaton("parity", length=8))
    again = ip.load(run.save(tmp_path / "run"))
    assert again.untrained().model.to_tokens("ab ba").tolist() == [[0, 3, 4, 2, 1]]
    assert again.model(TOKENS).equal(model(TOKENS))
    assert model.to_bridge().tokenizer.encode("ab", add_special_tokens=False) == [3]
    with pytest.raises(ValueError, match=r"Open it with ip\.load"):
        ip.import_model(tmp_path / "run")


def test_other_architectures_are_refused():
    with pytest.raises(ValueError, match="cross-attention"):
        ip.import_model(gpt2(add_cross_attention=True))
    with pytest.raises(ValueError, match="architecture 'llama'"):
        ip.import_model({}, config={"model_type": "llama"})
    with pytest.raises(ValueError, match="do not tell n_heads or act_fn"):
        ip.import_model(gpt2().state_dict())


@pytest.mark.parametrize("path", ["old.pt", "runs/gpt2", "gtp2", "distilbert/distilgpt3", "a/b/c"])
def test_a_mistyped_path_is_not_looked_up(monkeypatch, tmp_path, path):
    monkeypatch.chdir(tmp_path)
    for name in "hf_hub_download", "snapshot_download":
        monkeypatch.setattr(huggingface_hub, name, lambda *_, **__: pytest.fail("a request"))
    with pytest.raises(FileNotFoundError, match="no file or folder"):
        ip.import_model(path)


@torch.no_grad()
def test_distilgpt2():
    try:
        model = ip.import_model("distilbert/distilgpt2")
    except ConnectionError as error:
        pytest.skip(f"distilgpt2 cannot be downloaded: {error}")
    tokens = model.to_tokens("The quick brown fox")
    assert tokens.tolist() == [[50256, 464, 2068, 7586, 21831]]
    source = GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2", local_files_only=True)
    assert close(model(tokens), source(tokens).logits)


class Garg(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self._read_in, self._read_out = torch.nn.Linear(3, 16), torch.nn.Linear(16, 1)
        self._backbone = gpt2(GPT2Model)

    def forward(self, xs, ys):
        tokens = torch.stack([xs, F.pad(ys[..., None], (0, 2))], 2).flatten(1, 2)
        hidden = self._backbone(inputs_embeds=self._read_in(tokens)).last_hidden_state
        return self._read_out(hidden)[:, ::2, 0]


def garg_folder(folder, family="gpt2", **training):
    source = randomised(Garg())
    weights = source.state_dict()
    weights["_backbone.h.0.attn.bias"] = torch.ones(1, 1, 22, 22, dtype=torch.uint8).tril()
    weights["_backbone.h.0.attn.masked_bias"] = torch.tensor(-1e4)
    state = {"model_state_dict": weights, "optimizer_state_dict": {}, "train_step": 500}
    torch.save(state, folder / "state.pt")
    torch.save({name: 0 * tensor for name, tensor in weights.items()}, folder / "model_100.pt")
    model = {"family": family, "n_dims": 3, "n_positions": 11, "n_embd": 16, "n_layer": 2}
    curriculum = {"dims": {"start": 1, "end": 3}, "points": {"start": 3, "end": 7}}
    usual = {"task": "linear_regression", "task_kwargs": {}, "data": "gaussian", "num_tasks": None}
    config = {
        "model": model | {"n_head": 4},
        "training": usual | {"curriculum": curriculum} | training,
    }
    (folder / "config.yaml").write_text(yaml.dump(config))
    return source


def test_a_run_of_gargs_comes_with_its_task(tmp_path):
    source = garg_folder(tmp_path)
    run = ip.load(ip.import_run(tmp_path).save(tmp_path / "ours"))
    assert run.task == ip.tasks.LinearRegression(d=3, points=7) and "step 500" in run.description
    prompts = run.task.prompts(5)
    assert close(ip.icl.ModelLearner(run)(prompts.xs, prompts.ys), source(prompts.xs, prompts.ys))
    assert ip.import_model(tmp_path).W_Q.equal(run.model.W_Q)
    assert not ip.import_run(tmp_path / "model_100.pt").model.W_Q.any()
    assert ip.icl.compare(run, max_steps=1, n=32).verdict == "not gradient descent"


@pytest.mark.parametrize(
    ("name", "options", "task"),
    [
        ("sparse_linear_regression", {"sparsity": 2}, ip.tasks.SparseRegression(3, 7, nonzero=2)),
        ("relu_2nn_regression", {"hidden_layer_size": 9}, ip.tasks.ReLURegression(3, 7, hidden=9)),
        ("decision_tree", {"depth": 2}, ip.tasks.TreeRegression(3, 7, depth=2)),
        ("noisy_linear_regression", {"noise_std": 1}, ip.tasks.LinearRegression(3, 7, noise=1)),
    ],
)
def test_gargs_other_tasks(tmp_path, name, options, task):
    garg_folder(tmp_path, task=name, task_kwargs=options)
    assert ip.import_run(tmp_path).task == task


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"task": "quadratic_regression"}, "the task 'quadratic_regression'"),
        ({"task_kwargs": {"scale": 2}}, "scale=2"),
        ({"family": "lstm"}, "family 'lstm'"),
        ({"curriculum": {}}, "no training.curriculum.dims.end"),
    ],
)
def test_runs_that_have_no_built_in_task(tmp_path, changes, message):
    garg_folder(tmp_path, **changes)
    with pytest.raises(ValueError, match=message):
        ip.import_run(tmp_path)


def test_a_pool_that_was_not_saved_is_reported(tmp_path):
    garg_folder(tmp_path, num_tasks=64)
    with pytest.warns(UserWarning, match="num_tasks=64"):
        run = ip.import_run(tmp_path)
    assert "num_tasks=64" in ip.load(run.save(tmp_path / "run")).description
