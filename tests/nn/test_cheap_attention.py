import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

import interp as ip
from tests.nn.test_transformer import close, inputs, make

CHEAP = [{"window": 1}, {"window": 11}, {"attention": "kernel"}, {"attention": "linear"}]


def test_kernel_attention_is_the_recurrence_of_katharopoulos_et_al():
    model = make("kernel")
    cache = model.run_with_cache(inputs(model))[1]
    q, k, v = F.elu(cache["q", 1]) + 1, F.elu(cache["k", 1]) + 1, cache["v", 1]
    state = torch.einsum("bphk,bphv->bphkv", k, v).cumsum(1)
    wanted = torch.einsum("bphk,bphkv->bphv", q, state) / (q * k.cumsum(1)).sum(3, keepdim=True)
    close(cache["z", 1], wanted)
    close(cache["pattern", 1].sum(3), torch.ones(3, 2, 9))


@pytest.mark.parametrize("length", [20, 100])
def test_two_layers_of_window_four_reach_back_six_positions_and_no_further(length):
    model = make("window", n_ctx=100)
    x = inputs(model, length=length)
    changed = x.clone()
    changed[:, 5] = (x[:, 5] + 1) % 6
    moved = (model(x) - model(changed)).abs().amax((0, 2)) > 0
    assert moved.nonzero()[:, 0].tolist() == list(range(5, 12))


def test_a_window_as_long_as_the_input_changes_nothing():
    x = inputs(make())
    close(make(window=9)(x), make()(x))


@pytest.mark.parametrize("settings", CHEAP)
@pytest.mark.parametrize("length", [65, 96, 131])
def test_the_chunked_path_equals_the_hooked_one(settings, length):
    model = make(**settings, n_ctx=131).train()
    x = inputs(model, length=length)
    both = model(x), model.run_with_cache(x)[0]
    close(*both)
    close(*(torch.autograd.grad(y.square().mean(), model.parameters()) for y in both))


@pytest.mark.parametrize("settings", CHEAP)
def test_the_work_grows_with_the_length_and_not_its_square(settings):
    model, work = make(**settings, positions="none"), []
    for length in (352, 3520):
        with FlopCounterMode(display=False) as counter:
            model(inputs(model, 1, length))
        work.append(counter.get_total_flops())
    assert work[1] < 10.2 * work[0]


@pytest.mark.parametrize("settings", CHEAP[1:3])
def test_patching_shortcuts_equal_plain_patching(settings):
    model = make(**settings, d_vocab=3)
    run = ip.Run(model, ip.tasks.Automaton("flipflop", length=20))
    clean = inputs(model, 4, 20)
    pairs = ip.Pairs(clean, 1 - clean)
    fast = ip.patch(run, pairs, metric=lambda y: y[:, -1, 0]).values
    with model.hooks([("hook_embed", lambda value, hook: value)]):
        close(fast, ip.patch(run, pairs, metric=lambda y: y[:, -1, 0]).values)


def test_a_window_is_refused_where_it_has_no_meaning():
    with pytest.raises(ValueError, match="window"):
        ip.ModelConfig(architecture="lstm", window=4)
    with pytest.raises(ValueError, match="no kernel attention and no windows"):
        make("kernel, window").to_bridge()
