"""The edge patcher against the plain definition, written with the per-head input hooks."""

import pytest
import torch

import interp as ip
from interp.activations.edge_patching import EdgePatcher
from interp.activations.edges import Graph

ARCHITECTURES = {
    "default": {},
    "gains": {"normalization_type": "LN", "n_layers": 3},
    "rotary": {"positions": "rotary", "normalization_type": "RMS"},
    "attention only": {"attn_only": True, "normalization_type": None, "positions": "scalar"},
    "bidirectional": {"attention_dir": "bidirectional", "tied": True},
    "linear": {"attention": "linear", "d_vocab": None, "d_input": 3},
    "masked query": {"attention": "linear", "attention_dir": "bidirectional", "mask_query": True},
    "window": {"window": 3},
    "kernel": {"attention": "kernel"},
}


def setting(name, length=7):
    config = {"d_model": 12, "n_heads": 2, "d_vocab": 6, "n_ctx": length} | ARCHITECTURES[name]
    model, rng = ip.Transformer(ip.ModelConfig(**config)), torch.Generator().manual_seed(0)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn(parameter.shape, generator=rng)
    if config["d_vocab"]:
        return model, *torch.randint(6, (2, 3, length), generator=rng)
    return model, *torch.randn(2, 3, length, 3, generator=rng)


@torch.no_grad()
def by_definition(model, clean, corrupt, edges):
    def run(inputs, other, edges):
        wrote, hooks = {}, []

        def keep(name):
            return lambda x, hook: wrote.update({name: x.clone()})

        def keep_heads(layer):
            return lambda x, hook: wrote.update(
                {f"L{layer}H{head}": x[:, :, head].clone() for head in range(x.shape[2])}
            )

        def patch(x, destination):
            return x + sum(other[s] - wrote[s] for s, d in edges if d == destination)

        def patch_heads(layer, kind):
            return lambda x, hook: torch.stack(
                [patch(each, f"L{layer}H{h}.{kind}") for h, each in enumerate(x.unbind(2))], 2
            )

        hooks.append(("blocks.0.hook_resid_pre", keep("embed")))
        for layer in range(model.config.n_layers):
            block, mlp = f"blocks.{layer}", f"L{layer}MLP"
            hooks += [(f"{block}.attn.hook_{k}_input", patch_heads(layer, k)) for k in "qkv"]
            hooks.append((f"{block}.attn.hook_result", keep_heads(layer)))
            if not model.config.attn_only:
                hooks.append((f"{block}.hook_mlp_in", lambda x, hook, mlp=mlp: patch(x, mlp)))
                hooks.append((f"{block}.hook_mlp_out", keep(mlp)))
        hooks.append((f"{block}.hook_resid_post", lambda x, hook: patch(x, "logits")))
        return model.run_with_hooks(inputs, fwd_hooks=hooks), wrote

    return run(clean, run(corrupt, {}, [])[1], edges)[0]


@pytest.mark.parametrize(("at", "shared"), [(None, 2), (-1, 0), (-1, 4), (3, 1)])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_series_of_patches_equals_the_definition(name, at, shared):
    model, clean, corrupt = setting(name)
    corrupt[:, :shared] = clean[:, :shared]
    patcher, rng = EdgePatcher(model, clean, corrupt, at), torch.Generator().manual_seed(1)
    graph, read = patcher.graph, slice(None) if at is None else at
    patched = torch.zeros_like(graph.exists)
    rows = len(patched)
    for start, density in [(0, 0.5), (rows - 1, 0.5), (rows - 5, 0.9), (rows, 0), (2, 0.1), (0, 1)]:
        drawn = graph.exists & (torch.rand(patched.shape, generator=rng) < density)
        patched[start:] = drawn[start:]
        wanted = by_definition(model, clean, corrupt, graph.names(patched))
        torch.testing.assert_close(
            patcher.outputs(patched)[:, read], wanted[:, read], atol=1e-4, rtol=1e-4
        )
    torch.testing.assert_close(wanted, model(corrupt), atol=1e-4, rtol=1e-4)
    assert not any(hook.live for hook in model.hook_dict.values())


@pytest.mark.parametrize("name", ["default", "rotary"])
def test_changing_one_edge_at_a_time_equals_the_definition(name):
    model, clean, corrupt = setting(name)
    patcher, rng = EdgePatcher(model, clean, corrupt, -1), torch.Generator().manual_seed(1)
    graph = patcher.graph
    patched = graph.exists & (torch.rand(graph.exists.shape, generator=rng) < 0.5)
    for edge in map(tuple, graph.exists.nonzero().tolist()[::-3]):
        patched[edge] ^= True
        wanted = by_definition(model, clean, corrupt, graph.names(patched))[:, -1]
        torch.testing.assert_close(patcher.outputs(patched)[:, -1], wanted, atol=1e-4, rtol=1e-4)


def test_long_inputs_equal_the_definition():
    model, clean, corrupt = setting("default", length=70)
    patcher = EdgePatcher(model, clean, corrupt, -1)
    patched = patcher.graph.exists & (torch.arange(len(patcher.graph.sources)) % 2 == 0)
    wanted = by_definition(model, clean, corrupt, patcher.graph.names(patched))
    torch.testing.assert_close(patcher.outputs(patched)[:, -1], wanted[:, -1], atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_gradients_out_of_the_embedding_add_up_to_the_whole_change(name):
    model, clean, corrupt = setting(name)
    patcher = EdgePatcher(model, clean, corrupt, -1)
    steps = 128 if clean.is_floating_point() else 16  # a norm bends sharply near a zero vector
    shares = [(step + 0.5) / steps for step in range(steps)]
    slopes = patcher.gradients(lambda x: x[:, -1, 0].sum(), shares)
    change = (patcher.corrupt_outputs - patcher.clean_outputs)[:, -1, 0].sum()
    assert slopes[:, 0].sum() == pytest.approx(float(change), rel=0.03, abs=0.01)
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize("shared", [0, 2])
def test_gradients_equal_exact_patching_for_small_changes(shared):
    model, clean, corrupt = setting("linear")
    corrupt[:, :shared] = 0
    patcher = EdgePatcher(model.double(), clean, clean + 1e-3 * corrupt, -1)
    slopes = patcher.gradients(lambda x: x[:, -1].sum(), [0.0])
    for edge in map(tuple, patcher.graph.exists.nonzero().tolist()):
        patched = torch.zeros_like(patcher.graph.exists)
        patched[edge] = True
        change = (patcher.outputs(patched) - patcher.clean_outputs)[:, -1].sum()
        assert slopes[edge] == pytest.approx(float(change), rel=0.02, abs=1e-6)


def test_edges_off_every_path_change_nothing():
    model, clean, corrupt = setting("gains")
    patcher, rng = EdgePatcher(model, clean, corrupt), torch.Generator().manual_seed(2)
    graph, dropped = patcher.graph, 0
    for _ in range(10):
        kept = graph.exists & (torch.rand(graph.exists.shape, generator=rng) < 0.15)
        dropped += (kept ^ graph.connected(kept)).sum()
        both = [patcher.outputs(graph.exists & ~each) for each in (kept, graph.connected(kept))]
        torch.testing.assert_close(*both, atol=1e-4, rtol=0)
    assert dropped > 10


def test_a_users_hooks_apply_and_stay():
    model, clean, corrupt = setting("default")
    for name in ("blocks.0.hook_resid_pre", "blocks.1.hook_mlp_out"):
        model.add_hook(name, lambda x, hook: x + torch.arange(7.0 * 12).view(7, 12).sin())
    wanted = model(clean), model(corrupt)
    patcher = EdgePatcher(model, clean, corrupt, -1)
    torch.testing.assert_close(patcher.clean_outputs, wanted[0])
    torch.testing.assert_close(patcher.outputs(patcher.graph.exists), wanted[1], atol=1e-4, rtol=0)
    torch.testing.assert_close(model(clean), wanted[0])


def test_the_graph_has_every_forward_edge_and_no_other():
    graph = Graph(ip.ModelConfig(n_layers=2, n_heads=4))
    edges = set(graph.names(graph.exists))
    assert len(edges) == 12 + 5 + 72 + 10 + 11
    assert {("embed", "L0H3.k"), ("L0H1", "L0MLP"), ("L0MLP", "L1H0.q")} <= edges
    assert not {("L0H0", "L0H1.v"), ("L0MLP", "L0MLP"), ("L1H0", "L0MLP")} & edges
