"""Ways in which other tools have failed their users, where no other test covers them."""

import pytest
import torch
from torch.testing import assert_close

import interp as ip
from tests.faults.things import V1

SITE = "blocks.0.hook_resid_post"


def test_labels_variables_caches_and_patches_count_positions_alike():
    run = ip.load(V1 / "finished", device="cpu")
    task, one, other = run.task, "(([", "([["  # they differ at position 2, after the start token
    batch = task.encode([one, other])
    labels = task.labels(batch.inputs[0])
    assert labels[1:] == list(one) and ip.attention(run, one).tokens == labels
    assert batch.latents["depth"][0].tolist() == [0, 1, 2, 3]
    assert batch.latents["top"].diff(dim=0).nonzero()[:, 1].tolist() == [2]
    for cache in (run.model.run_with_cache(batch.inputs)[1], ip.record(run, batch, "hook_embed")):
        assert cache["hook_embed"].diff(dim=0).any(2).nonzero()[:, 1].tolist() == [2]
    pairs = ip.Pairs(batch.inputs[:1], batch.inputs[1:])
    patched = ip.patch(run, pairs, over="resid", metric=lambda outputs: outputs[:, -1, 0])
    assert_close(patched.recovered[0], torch.tensor([0.0, 0, 1, 0]), atol=1e-3, rtol=0)
    assert patched.labels[0] == labels[0] and patched.labels[3] == labels[3]


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({"attn_only": True}, "blocks.0.hook_mlp_out"),
        ({"positions": "none"}, "hook_pos_embed"),
        ({"normalization_type": None}, "ln_final.hook_scale"),
        ({}, "blocks.0.attn.hook_rot_q"),
    ],
)
def test_the_hook_of_a_part_that_is_switched_off_raises(changes, name):
    model = ip.Transformer(ip.ModelConfig(d_model=8, d_vocab=7, n_ctx=4, **changes))
    with pytest.raises(ValueError, match="no hook"):
        model.add_hook(name, lambda value, hook: value)
    with pytest.raises(ValueError, match="no hook"):
        model.run_with_cache(torch.zeros(1, 4, dtype=torch.long), names_filter=name)


TOOLS = {
    "patch": lambda run, pairs, batch: ip.patch(run, pairs, over="heads"),
    "find_circuit": lambda run, pairs, batch: ip.find_circuit(run, pairs),
    "ablate": lambda run, pairs, batch: ip.ablate(run, batch=batch),
    "steer": lambda run, pairs, batch: ip.steer(run, torch.ones(8), SITE, batch=batch),
    "das": lambda run, pairs, batch: ip.das(run, pairs, SITE, steps=2),
    "attribute": lambda run, pairs, batch: ip.attribute(run, batch),
    "head_scores": lambda run, pairs, batch: ip.head_scores(run, batch),
    "probe": lambda run, pairs, batch: ip.probe(run, "depth", batch, controls=False),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("tool", TOOLS)
def test_an_interrupt_in_any_pass_leaves_only_the_users_hooks(tool):
    run = ip.load(V1 / "finished", device="cpu")
    inputs = run, run.task.pairs("top", 64), run.task.sample(64)
    passes, stop = [], None

    def users(value, hook):
        passes.append(None)
        if len(passes) == stop:
            raise KeyboardInterrupt

    run.model.add_hook("blocks.0.attn.hook_z", users)
    TOOLS[tool](*inputs)
    for stop in sorted({1, (len(passes) + 1) // 2, len(passes)}):  # noqa: B007
        passes.clear()
        with pytest.raises(KeyboardInterrupt):
            TOOLS[tool](*inputs)
        hooks = run.model.hook_dict.values()
        assert sum(len(each._forward_hooks) + len(each.readers) for each in hooks) == 1
    run.model.reset_hooks()
    assert not run.model.hooked


def test_apples_gpu_is_used_only_when_asked_for(monkeypatch):
    from interp.core.devices import pick

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda *_: torch.device("mps"))
    assert ip.load(V1 / "finished").model.device.type == "cpu"
    assert pick("mps").type == "mps"


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_a_recipe_reaches_its_stated_score_on_other_seeds(seed):
    run = ip.retrain("parity-lstm", seed=seed, progress=False)
    assert run.evaluate(run.task.sample(256)).metrics["accuracy"] >= 0.999
    assert ip.load("parity-lstm").scores["accuracy"] == 1


def test_no_similarity_to_an_algorithm_is_shown_without_an_untrained_models():
    task = ip.tasks.LinearRegression(d=2, points=4)
    report = ip.icl.compare(ip.learners.GD(1, 0.5), task, max_steps=1, n=32)
    for measure in ("sensitivity_cosine", "error_similarity"):
        assert report.table[[measure, f"untrained_{measure}"]].notna().all(axis=None)
    assert repr(report).count("(untrained)") == 2


def test_a_claim_about_a_head_comes_with_its_ablation():
    run = ip.load("dyck")
    summary = ip.head_scores(run, run.task.sample(8)).summary
    assert summary.count("of its attention") == summary.count("ablating it changes") > 0
