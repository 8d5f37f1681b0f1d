import copy

import pytest
import torch

import interp as ip

VARIANTS = {
    "default": {},
    "layer norm": {"normalization_type": "LN", "act_fn": "silu"},
    "rms, rotary": {"normalization_type": "RMS", "positions": "rotary"},
    "attention only": {"attn_only": True, "normalization_type": None, "positions": "sinusoidal"},
    "bidirectional": {"attention_dir": "bidirectional"},
    "linear": {"attention": "linear", "positions": "scalar"},
    "linear, query masked": {
        **{"attention": "linear", "attention_dir": "bidirectional", "mask_query": True},
        "positions": "none",
    },
    "window": {"window": 4},
    "window, bidirectional": {"window": 3, "attention_dir": "bidirectional"},
    "kernel": {"attention": "kernel"},
    "kernel, window": {"attention": "kernel", "window": 5, "positions": "rotary"},
    "kernel, bidirectional": {"attention": "kernel", "attention_dir": "bidirectional"},
    "tied": {"tied": True},
    "vectors": {"d_vocab": None, "d_input": 3, "d_output": 2},
    "rnn": {"architecture": "rnn"},
    "gru": {"architecture": "gru"},
    "lstm": {"architecture": "lstm"},
}
every_variant = pytest.mark.parametrize("variant", VARIANTS)


def make(variant="default", **changes):
    sizes = {"d_model": 32, "n_heads": 2, "d_vocab": 7, "n_ctx": 64}
    model = ip.nn.build(ip.ModelConfig(**sizes | VARIANTS[variant] | changes))
    rng = torch.Generator().manual_seed(0)
    with torch.no_grad():  # so that biases and gains matter
        for parameter in model.parameters():
            parameter += 0.05 * torch.randn(parameter.shape, generator=rng)
    return model


def inputs(model, batch=3, length=9):
    rng = torch.Generator().manual_seed(1)
    if model.config.d_input:
        return torch.randn(batch, length, model.config.d_input, generator=rng)
    return torch.randint(model.config.d_vocab - 1, (batch, length), generator=rng)


def close(one, other, tolerance=2e-5):
    torch.testing.assert_close(one, other, atol=tolerance, rtol=tolerance)


@every_variant
def test_fast_and_hooked_paths_agree_in_outputs_and_gradients(variant):
    model = make(variant).train()
    x = inputs(model, 16, 60)  # large enough for the fused kernel and the convolution
    fast = model(x)
    hooked = model.run_with_hooks(x, fwd_hooks=[(lambda name: True, lambda value, hook: value)])
    close(fast, hooked)
    gradients = [torch.autograd.grad(y.square().mean(), model.parameters()) for y in (fast, hooked)]
    close(*gradients)


@every_variant
def test_every_hook_fires_once_and_moves_the_output(variant):
    model = make(variant)
    x, rng = inputs(model), torch.Generator().manual_seed(2)
    for name in model.hook_dict:
        calls = []

        def edit(value, hook, calls=calls):
            calls.append(hook.name)
            return value + 0.3 * torch.rand(value.shape, generator=rng)

        edited = model.run_with_hooks(x, fwd_hooks=[(name, edit)])
        assert calls == [name]
        assert (edited - model(x)).abs().max() > 1e-4, name


def test_scores_are_before_the_softmax_and_results_sum_to_the_output():
    model = make()
    model.set_use_attn_result(True)
    _, cache = model.run_with_cache(inputs(model))
    close(cache["attn_scores", 0].softmax(-1), cache["pattern", 0])
    close(cache["result", 1].sum(2) + model.blocks[1].attn.b_O, cache["attn_out", 1])
    assert "blocks.0.attn.hook_q_input" not in cache


@pytest.mark.parametrize("name", ["blocks.0.hook_resid_psot", "blocks.0.attn", lambda name: False])
def test_a_wrong_hook_name_raises_and_leaves_nothing_attached(name):
    model = make()
    good = ("hook_embed", lambda value, hook: value)
    with pytest.raises(ValueError, match="hook"):
        model.run_with_hooks(inputs(model), fwd_hooks=[good, (name, good[1])])
    with pytest.raises(ValueError, match="hook"):
        model.run_with_cache(inputs(model), names_filter=name)
    with pytest.raises(ValueError, match="hook"):
        model.add_hook(name, good[1])
    assert not model.list_hooks()


def test_an_edit_in_place_spares_earlier_cached_sites_and_the_weights():
    model = make()
    x, before = inputs(model), model.weights()
    zero = lambda value, hook: value.zero_()  # noqa: E731
    with (
        torch.no_grad(),
        model.hooks([("blocks.1.hook_resid_pre", zero), ("hook_pos_embed", zero)]),
    ):
        _, cache = model.run_with_cache(x)
    assert cache["resid_post", 0].abs().max() > 0
    close(before, model.weights(), 0)


@every_variant
def test_a_sequence_is_the_same_alone_and_padded(variant):
    model = make(variant)
    x, real = inputs(model), torch.arange(9) < torch.tensor([[9], [5], [2]])
    padded = model(x, real)
    for row, length in enumerate([9, 5, 2]):
        close(padded[row, :length], model(x[row : row + 1, :length])[0])
    if isinstance(model, ip.Transformer):
        close(model(x[1:2].roll(4, 1), real[1:2].flip(1))[0, 4:], padded[1, :5])


def test_a_bidirectional_model_masks_its_pad_token_unasked():
    model = make("bidirectional", pad_id=6)
    close(model(torch.tensor([[1, 2, 6, 6]]))[:, :2], model(torch.tensor([[1, 2]])))


@every_variant
def test_only_causal_models_ignore_the_future(variant):
    model = make(variant)
    x = inputs(model)
    changed = torch.cat([x[:, :5], x.flip(0)[:, 5:]], 1)
    assert torch.allclose(model(x)[:, :5], model(changed)[:, :5], atol=1e-6) == model.config.causal


def test_tied_layers_share_weights_but_not_hooks():
    model = copy.deepcopy(make("tied"))
    assert model.blocks[0].attn.W_Q is model.blocks[1].attn.W_Q
    _, cache = model.run_with_cache(inputs(model))
    assert not cache["pattern", 0].equal(cache["pattern", 1])


@pytest.mark.parametrize("variant", ["default", "rms, rotary", "linear", "lstm"])
def test_generation_equals_greedy_decoding_from_scratch(variant):
    model = make(variant)
    expected = x = inputs(model, length=3)
    for _ in range(6):
        expected = torch.cat([expected, model(expected)[:, -1:].argmax(2)], 1)
    assert model.generate(x, 6, temperature=0).equal(expected)


def test_sampling_follows_the_logits_and_the_seed():
    model = make()
    x = torch.ones(4000, 1, dtype=torch.long)
    drawn = model.generate(x, 1, seed=3)
    assert drawn.equal(model.generate(x, 1, seed=3))
    close(drawn[:, 1].bincount(minlength=7) / 4000, model(x[:1])[0, 0].softmax(0), 0.03)


def test_generation_continues_padded_prompts_and_stops():
    run = ip.load("dyck", device="cpu")
    prompts = run.task.encode(["([{", "("]).inputs
    together = run.model.generate(prompts, 5, temperature=0)
    assert together[1, :7].equal(run.model.generate(prompts[1:, :2], 5, temperature=0)[0])
    assert (together[1, 7:] == run.task.pad_id).all()
    stopped = run.model.generate(prompts[:1], 100, temperature=0, stop_id=run.task.k)
    assert run.task.labels(stopped[0]) == ["<s>", "(", "[", "{", "}", "]", ")"]


def test_forward_mode_and_second_derivatives_work():
    model = make("vectors")
    x = inputs(model, 1, 50)
    last = lambda x: model(x)[0, -1, 0]  # noqa: E731
    close(torch.func.jacfwd(last)(x), torch.func.jacrev(last)(x))
    assert torch.func.hessian(lambda q: last(torch.cat([x[:, :-1], q], 1)))(x[:, -1:]).any()


def test_building_a_model_leaves_the_global_generator_alone():
    before = torch.get_rng_state()
    make(), make("lstm")
    assert torch.get_rng_state().equal(before)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (torch.tensor([1, 2]), r"\[batch, pos\]"),
        (torch.zeros(1, 2), "integer"),
        (torch.tensor([[1, 7]]), "7 is outside"),
        (torch.zeros(1, 65, dtype=torch.long), "learned only 64"),
        ("()", "task.encode"),
    ],
)
def test_bad_inputs_are_named(x, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()(x)


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"layers": 2}, "layers"), ({"n_heads": 5}, "multiple"), ({"mask_query": True}, "bidirec")],
)
def test_bad_configs_are_named(settings, message):
    with pytest.raises(ValueError, match=message):
        ip.ModelConfig(**settings)


def test_weights_load_with_prefixes_and_faults_are_named():
    source, target = make(), ip.Transformer(make().config, seed=5)
    weights = source.weights()
    target.load_weights({f"_orig_mod.module.{name}": value for name, value in weights.items()})
    close(source(inputs(source)), target(inputs(source)), 0)
    weights["extra"] = weights.pop("unembed.b_U")
    with pytest.raises(ValueError, match=r"unembed\.b_U is missing; extra has no place"):
        target.load_weights(weights)


@torch.no_grad()
def test_the_fast_path_does_not_hide_nan():
    model = make("default")
    model.blocks[0].attn.W_Q[0] = torch.nan
    assert model(inputs(model, 2, 60)).isnan().all()
