import gc
from types import SimpleNamespace

import psutil
import pytest
import torch
from torch.testing import assert_close

import interp as ip
from interp.activations.record import capture
from interp.nn import build

TASK = ip.tasks.Dyck(k=2, depth=3, length=12)
FIRST = "blocks.0.hook_resid_post"
TEXTS = ["()", "([])[]", "(["]


def small(**changes):
    shape = {"d_model": 16, "n_heads": 2, "d_vocab": 7, "n_ctx": 12, "pad_id": TASK.pad_id}
    return ip.Run(build(ip.ModelConfig(**shape | changes)), TASK)


def idle(model):
    return not any(hook.live for hook in model.hook_dict.values())


@pytest.mark.parametrize(
    "changes", [{}, {"attention": "linear"}, {"attn_only": True}, {"architecture": "gru"}]
)
def test_every_site_equals_the_cache(changes):
    run, batch = small(**changes), TASK.sample(7)
    cache = run.model.run_with_cache(batch.inputs, return_cache_object=False)[1]
    found = ip.record(run, batch, list(cache), batch_size=3)
    assert_close(found, cache)
    assert not any(values.requires_grad for values in found.values())


def test_vector_inputs():
    run = ip.load("linear-attention")
    inputs = run.task.sample(5).inputs
    assert_close(ip.record(run, inputs, "blocks.0.hook_resid_pre"), {FIRST[:-3] + "re": inputs})


def test_the_model_stops_after_the_last_site_and_nothing_else_is_kept():
    run, later = small(), []
    run.model.add_hook("blocks.1.hook_resid_pre", lambda x, hook: later.append(x))
    assert list(ip.record(run, TEXTS, FIRST)) == [FIRST]
    assert not later


def test_sites_own_their_memory():
    sites = [FIRST, "blocks.1.hook_resid_pre", ip.Site(FIRST, positions=slice(1))]
    post, pre, start = ip.record(small(), TEXTS, sites).values()
    post.zero_()
    assert pre.any()
    assert start.untyped_storage().nbytes() == start.nbytes


@pytest.mark.parametrize("direction", ["causal", "bidirectional"])
def test_a_string_is_the_same_alone_and_among_longer_ones(direction):
    run = small(attention_dir=direction)
    ends = [ip.Site(FIRST, positions=[0, -1]), ip.Site("blocks.1.attn.hook_pattern", None, -1)]
    together = ip.record(run, TEXTS, [FIRST, *ends], batch_size=2)
    for index, text in enumerate(TEXTS):
        for name, alone in ip.record(run, text, [FIRST, *ends]).items():
            assert_close(together[name][index][tuple(map(slice, alone.shape[1:]))], alone[0])


def test_positions_that_a_short_string_lacks_are_refused():
    with pytest.raises(ValueError, match="out of range for sequence length 3"):
        ip.record(small(), TEXTS, ip.Site(FIRST, positions=-4))
    with pytest.raises(ValueError, match="differ in length"):
        ip.record(small(), TEXTS, ip.Site(FIRST, positions=slice(-2, None)))


def test_the_users_hooks_apply_and_survive():
    run = small()
    run.model.add_hook(FIRST, lambda x, hook: x * 0)
    for _ in range(2):
        assert not ip.record(run, TEXTS, FIRST)[FIRST].any()


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_nothing_stays_attached_after_an_error(error):
    def fail(x, hook):
        raise error

    run = small()
    with run.model.hooks([("hook_embed", fail)]), pytest.raises(error):
        ip.record(run, TEXTS, "blocks.*")
    assert idle(run.model)


def test_a_hook_that_never_fires_is_an_error():
    with pytest.raises(ValueError, match="never reached"):
        capture(small().model, [ip.Site(FIRST)], lambda: None)


def test_nothing_builds_up_over_200_calls():
    def tensors():
        return sum(type(thing) is torch.Tensor for thing in gc.get_objects())

    run, batch = small(), TASK.sample(4)
    ip.record(run, batch, "blocks.*.hook_resid_post")
    gc.collect()
    gc.disable()  # so that memory held in a cycle would show
    try:
        before = tensors()
        for _ in range(200):
            ip.record(run, batch, "blocks.*.hook_resid_post")
        assert tensors() == before
    finally:
        gc.enable()
    assert idle(run.model)


def test_too_much_is_refused_after_one_part_with_the_way_out(monkeypatch):
    run, batch, passes = small(), TASK.sample(100_000), []
    run.model.add_hook("hook_embed", lambda x, hook: passes.append(1))
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=10**7))
    with pytest.raises(MemoryError, match=r"0\.1 GB.*to=folder"):
        ip.record(run, batch, FIRST)
    assert passes == [1]
