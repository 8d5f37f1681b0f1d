import pytest
import torch
from torch.testing import assert_close

import interp as ip

TASK = ip.tasks.Dyck(k=2, depth=3, length=8)
BATCH = TASK.sample(6)
STREAM = "blocks.0.hook_resid_post"


@pytest.fixture
def run():
    config = ip.ModelConfig(d_model=16, n_heads=2, d_vocab=7, n_ctx=8, pad_id=TASK.pad_id)
    return ip.Run(ip.Transformer(config), TASK)


def read(run, site, data=BATCH):
    return ip.record(run, data, site)[str(site)]


def test_an_edit_at_every_hook_moves_the_output(run):
    intact, rng = run.outputs(BATCH), torch.Generator().manual_seed(0)
    for name in run.model.hook_dict:
        with ip.intervene(run, name, lambda x: x + torch.rand(x.shape, generator=rng)):
            assert (run.outputs(BATCH) - intact).abs().max() > 1e-4, name
    assert torch.equal(run.outputs(BATCH), intact)


@pytest.mark.parametrize(
    ("site", "index"),
    [
        (ip.Site(STREAM, positions=[1, -1]), (slice(None), [1, 7])),
        (ip.Site("blocks.0.attn.hook_z", head=1), (slice(None), slice(None), 1)),
        (ip.Site("blocks.1.attn.hook_k", 0, slice(2, 4)), (slice(None), slice(2, 4), 0)),
        (ip.Site("blocks.0.attn.hook_pattern", 1, 3), (slice(None), 1, 3)),
        (ip.Site("blocks.0.attn.hook_pattern", None, 3), (slice(None), slice(None), 3)),
    ],
)
def test_only_the_site_changes(run, site, index):
    expected = read(run, site.name)
    expected[index] = 7
    with ip.intervene(run, site, 7):
        assert torch.equal(read(run, site.name), expected)


def test_a_subspace_gets_its_coordinates_and_the_rest_stays(run):
    columns = torch.randn(16, 2, generator=torch.Generator().manual_seed(0))
    before, wanted = read(run, STREAM), torch.tensor([1.0, -2.0])
    with ip.intervene(run, ip.Site(STREAM, subspace=columns), wanted):
        after = read(run, STREAM)
    assert_close(after @ columns, wanted.expand(6, 8, 2), atol=1e-4, rtol=0)
    rest = torch.linalg.svd(columns).U[:, 2:]
    assert_close(after @ rest, before @ rest)


def test_a_recording_is_used_in_order_when_the_batch_runs_in_parts(run):
    other = TASK.sample(6, seed=1)
    with ip.intervene(run, STREAM, ip.record(run, other, STREAM)):
        outputs = torch.cat([run.outputs(part) for part in BATCH.split(4)])
    assert_close(outputs, run.outputs(other))


@pytest.mark.parametrize("count", [4, 7])
def test_a_recording_of_other_sequences_is_refused(run, count):
    values = ip.record(run, BATCH, STREAM)
    with pytest.raises(ValueError, match="has 6 sequences"), ip.intervene(run, STREAM, values):
        run.outputs(TASK.sample(count))


def test_a_recording_of_a_padded_batch_returns_to_its_own_strings(run):
    batch = TASK.encode(["(", "[[]]"])
    intact = run.outputs(batch)
    with ip.intervene(run, STREAM, ip.record(run, batch, STREAM)):
        assert_close(run.outputs(batch)[batch.real], intact[batch.real])


def test_the_last_position_is_each_strings_own(run):
    with ip.intervene(run, ip.Site(STREAM, positions=-1), 1.0):
        assert_close(run.outputs(["(", "([])"])[:1, :2], run.outputs("("))


def test_an_edit_in_place_does_not_reach_an_earlier_site(run):
    before = read(run, STREAM)
    with ip.intervene(run.model, "blocks.1.hook_resid_pre", torch.Tensor.zero_):
        _, cache = run.model.run_with_cache(BATCH.inputs)
    assert_close(cache[STREAM], before)
    assert not cache["blocks.1.hook_resid_pre"].any()


def test_gradients_reach_the_value(run):
    value = torch.ones(16, requires_grad=True)
    with ip.intervene(run, ip.Site(STREAM, positions=2), lambda x: x * value):
        run.forward(BATCH)[..., 0].sum().backward()
    assert value.grad.abs().min() > 0


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_our_hooks_go_and_the_users_stay(run, error):
    def fail(_):
        raise error

    run.model.add_hook(STREAM, lambda x, hook: 2 * x)
    doubled = run.outputs(BATCH)
    with pytest.raises(error), ip.intervene(run, "blocks.*.hook_resid_post", fail):
        run.outputs(BATCH)
    assert torch.equal(run.outputs(BATCH), doubled)
    run.model.reset_hooks()
    assert not run.model.hooked
    assert not torch.equal(run.outputs(BATCH), doubled)


@pytest.mark.parametrize(
    ("site", "to", "message"),
    [
        ("blocks.0.hook_resid_pots", 0, "hook_resid_post"),
        (STREAM, "zero", "a number, a tensor or a function"),
        (STREAM, torch.ones(5), r"\[6, 8, 16\]"),
        (STREAM, lambda x: None, "must return a tensor"),
        (STREAM, {"other": 0}, "no value for"),
        (ip.Site(STREAM, positions=8), 0, "position 8 is out of range"),
    ],
)
def test_bad_input_names_its_cause(run, site, to, message):
    with pytest.raises((ValueError, TypeError), match=message), ip.intervene(run, site, to):
        run.outputs(BATCH)
    assert not run.model.hooked
