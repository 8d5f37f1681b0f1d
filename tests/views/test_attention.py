import sys

import pytest
import torch

import interp as ip
from benchmarks import timing
from interp.training.train import fresh_run


def test_the_view_holds_the_cached_patterns_under_the_right_tokens():
    run = ip.load("dyck")
    view = ip.attention(run, "([{}])")
    _, cache = run.model.run_with_cache(run.task.encode(["([{}])"]).inputs)
    expected = torch.cat([cache["pattern", layer][0] for layer in range(2)])
    torch.testing.assert_close(torch.as_tensor(view.patterns), expected)
    assert list(view.tokens[1:]) == list("([{}])")
    torch.testing.assert_close(ip.attention(run, "([{}])", layer=-1).patterns, view.patterns[4:])


def test_padding_is_left_out():
    run = ip.load("dyck")
    padded = run.task.encode(["()", "([{}])"])[0]
    torch.testing.assert_close(ip.attention(run, padded).patterns, ip.attention(run, "()").patterns)


def test_linear_attention_shows_signs_and_both_triangles():
    patterns = torch.as_tensor(ip.attention(ip.load("linear-attention")).patterns)
    assert patterns.triu(1).min() < 0 < patterns.triu(1).max()


def test_bad_requests_name_their_cause():
    run = ip.load("dyck")
    with pytest.raises(ValueError, match="one sequence, not 2"):
        ip.attention(run, ["()", "[]"])
    with pytest.raises(ValueError, match="0 to 1, not 2"):
        ip.attention(run, "()", layer=2)
    with pytest.raises(ValueError, match="no attention"):
        ip.attention(fresh_run(run.task, {"architecture": "gru"}), "()")


def test_a_value_weighted_cell_is_the_length_of_what_that_key_adds():
    run = ip.load("dyck")
    with torch.no_grad():
        run.model.blocks[1].attn.W_O[2] = 0
    view = ip.attention(run, "([])", layer=1, value_weighted=True)
    _, cache = run.model.run_with_cache(run.task.encode(["([])"]).inputs)
    pattern, values, W_O = cache["pattern", 1][0], cache["v", 1][0], run.model.blocks[1].attn.W_O
    added = torch.einsum("hqk,khd,hdm->hqkm", pattern, values, W_O.detach())
    torch.testing.assert_close(view.patterns, added.norm(dim=3))
    assert not view.heads("L1H2").patterns.any()
    assert view.plot().axes[-1].get_ylabel() == "weight × length of value"


def test_the_view_has_the_tasks_links_unless_the_string_is_forbidden():
    run = ip.load("dyck")
    assert ip.attention(run, "([])").links["matching bracket"].tolist() == [-1, 1, 2, 1, -1]
    assert ip.attention(run, "(]").links == {}


@pytest.mark.skipif(timing._reset_mark() is None, reason="needs Linux's high-water mark")
@pytest.mark.parametrize("value_weighted", [False, True])
def test_the_memory_check_covers_the_peak(monkeypatch, value_weighted):
    # Each pattern is over 32 MiB, so that glibc returns it to the system as soon as it is freed.
    task = ip.tasks.Automaton("parity", length=3000)
    run = fresh_run(task, {"n_layers": 6, "d_model": 8, "n_heads": 2, "positions": "none"})
    batch, checked_sizes = task.sample(1), []
    module = sys.modules[ip.attention.__module__]
    monkeypatch.setattr(module, "require_memory", lambda size, *_: checked_sizes.append(size))
    (duration,) = timing.race(
        lambda: ip.attention(run, batch, value_weighted=value_weighted)._scale(), rounds=1
    )
    peak_bytes = 1e6 * timing.row("attention", "", duration, duration)["interp MB"]
    assert 0.5 * checked_sizes[0] < peak_bytes <= checked_sizes[0]
