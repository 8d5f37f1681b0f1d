"""TransformerLens's own model and tools, on our weights."""

import pytest
import torch
from transformer_lens import ActivationCache, patching

from tests.nn.test_transformer import close, inputs, make


@pytest.mark.parametrize(
    "variant", ["default", "layer norm", "rms, rotary", "bidirectional", "tied"]
)
def test_the_native_model_gives_the_same_logits(variant):
    model = make(variant)
    close(model.to_bridge()(inputs(model)), model(inputs(model)))


@pytest.mark.parametrize("variant", ["default", "bidirectional"])
@pytest.mark.parametrize("pad_id", [None, 6])
def test_the_native_model_ignores_padding_too(variant, pad_id):
    model = make(variant, pad_id=pad_id)
    tokens, bridge = inputs(model), model.to_bridge()
    padded = torch.nn.functional.pad(tokens, (2, 1), value=pad_id or -1)
    close(bridge(padded)[:, 2:-1], model(tokens))
    close(bridge.run_with_cache(padded)[0][:, 2:-1], model(tokens))


def test_export_names_what_the_native_model_lacks():
    with pytest.raises(ValueError, match="no linear attention and no scalar positions"):
        make("linear").to_bridge()


def test_cache_helpers_decompose_the_stream_and_the_logits():
    model = make()
    logits, cache = model.run_with_cache(inputs(model))
    assert isinstance(cache, ActivationCache)
    final = cache["resid_post", -1]
    close(cache.decompose_resid().sum(0), final)
    close(cache.accumulated_resid()[-1], final)
    parts = cache.get_full_resid_decomposition(expand_neurons=True)
    close(parts.sum(0), final)
    answers = torch.tensor([1, 2, 3])
    credit = cache.logit_attrs(parts[:, :, -1], answers, pos_slice=-1)
    close(credit.sum(0) + model.b_U[answers], logits[torch.arange(3), -1, answers], 1e-4)


def test_patching_runs_from_corrupt_to_clean():
    model = make()
    clean = inputs(model, 2, 5)
    corrupt = clean.clone()
    corrupt[:, 2] = 6
    metric = lambda logits: logits[:, -1, 0].mean()  # noqa: E731
    logits, cache = model.run_with_cache(clean)
    grid = patching.get_act_patch_resid_pre(model, corrupt, cache, metric)
    close(grid[0, 2], metric(logits))
    close(grid[0, 1], metric(model(corrupt)))
    heads = patching.get_act_patch_attn_head_all_pos_every(model, corrupt, cache, metric)
    assert heads.shape == (5, 2, 2)
    assert len(heads.unique()) > 10


@pytest.mark.parametrize("variant", ["layer norm", "rms, rotary"])
def test_cache_helpers_include_the_gain_of_each_norm(variant):
    model = make(variant)
    for name, parameter in model.named_parameters():
        if name.endswith(".w"):
            parameter.data *= torch.linspace(0.5, 3, len(parameter))
    logits, cache = model.run_with_cache(inputs(model))
    bias = model.unembed(model.ln_final(torch.zeros(1, 1, 32)))[0, 0]
    expected, answers = logits[:, -1] - bias, torch.tensor([1, 2, 3])
    stack = cache.decompose_resid(pos_slice=-1)
    attributions = cache.logit_attrs(stack, answers, pos_slice=-1)
    close(attributions.sum(0), expected[torch.arange(3), answers], 1e-4)
    close(cache.apply_ln_to_stack(stack, pos_slice=-1).sum(0) @ model.W_U, expected, 1e-4)
    close(model.unembed(cache.accumulated_resid(apply_ln=True)[-1]), logits, 1e-4)
    projected = cache.get_full_resid_decomposition(
        apply_ln=True, pos_slice=-1, project_output_onto=model.W_U
    )
    close(projected.sum(0), expected, 1e-4)
    norm = model.blocks[1].ln2
    mlp_input = cache.decompose_resid(1, mlp_input=True, apply_ln=True).sum(0)
    close(mlp_input + norm(torch.zeros(32)), norm(cache["resid_mid", 1]), 1e-4)


@pytest.mark.parametrize("variant", ["default", "rms, rotary", "vectors", "lstm"])
@pytest.mark.parametrize("context", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_cached_gradients_equal_finite_differences(variant, context):
    model = make(variant).double().requires_grad_(variant != "vectors")

    def get_last_output(outputs):
        return outputs[:, -1, 1]

    with context():
        tokens = inputs(model)
        _, cache = model.run_with_cache(tokens, incl_bwd=True, metric=get_last_output)
    tokens, generator = inputs(model), torch.Generator().manual_seed(0)
    for name in [name for name in cache if not name.endswith("_grad")]:
        step = 1e-6 * torch.randn(cache[name].shape, generator=generator, dtype=torch.float64)
        higher, lower = (
            model.run_with_hooks(tokens, fwd_hooks=[(name, lambda x, hook, s=shift: x + s)])
            for shift in (step, -step)
        )
        expected = get_last_output(higher - lower).sum() / 2
        torch.testing.assert_close(
            (cache[f"{name}_grad"] * step).sum(), expected, atol=1e-10, rtol=1e-4
        )


def test_a_backward_hook_works_with_an_edit_in_place():
    model, gradients = make(), []
    name = "blocks.0.hook_resid_post"
    forward_hooks = [(name, lambda value, hook: value.mul_(2))]
    with model.hooks(forward_hooks, [(name, lambda gradient, hook: gradients.append(gradient))]):
        model(inputs(model)).square().sum().backward()
    assert len(gradients) == 1 and gradients[0].abs().sum() > 0
    with model.hooks(bwd_hooks=[(name, lambda gradient, hook: None)]):
        assert model.hooked


def test_the_next_token_loss_equals_the_native_one_and_skips_padding():
    model = make(pad_id=6)
    tokens = inputs(model, 1)
    expected = model.to_bridge()(tokens, return_type="loss")
    for padding in ((0, 0), (0, 2), (2, 0)):
        padded = torch.nn.functional.pad(tokens, padding, value=6)
        loss, cache = model.run_with_cache(padded, incl_bwd=True, return_type="loss")
        close(loss, expected)
        assert cache["hook_embed_grad"].abs().sum() > 0
    with pytest.raises(ValueError, match="needs a scalar"):
        model.run_with_cache(tokens, incl_bwd=True)
    with pytest.raises(ValueError, match="predicts its own tokens"):
        make("bidirectional")(tokens, return_type="loss")
