"""Skipping the blocks before an edit changes nothing."""

import pytest
import torch

import interp as ip
from interp.activations.replay import Replay, untouched_blocks

SKIPPED = {
    "hook_embed": 0,
    "blocks.0.hook_mlp_out": 0,
    "blocks.0.hook_resid_post": 1,
    "blocks.1.hook_resid_pre": 1,
    "blocks.1.attn.hook_pattern": 1,
    "blocks.1.hook_resid_post": 2,
    "ln_final.hook_normalized": 2,
}


@pytest.mark.parametrize("direction", ["causal", "bidirectional"])
@pytest.mark.parametrize("name", SKIPPED)
def test_a_replay_equals_a_whole_pass_under_an_edit(name, direction):
    model = ip.Transformer(ip.ModelConfig(d_model=16, d_vocab=5, n_ctx=4, attention_dir=direction))
    ids = torch.tensor([[1, 2, 3, 4], [4, 1, 0, 0], [2, 2, 1, 0]])
    mask, rows = None if direction == "causal" else ids > 0, torch.tensor([2, 1])
    assert untouched_blocks(model, [ip.Site(name)]) == SKIPPED[name]
    replay, intact = Replay(model, ids, mask, SKIPPED[name]), model(ids, mask)
    with ip.intervene(model, name, torch.square):
        wanted = model(ids, mask)
        torch.testing.assert_close(replay(rows), wanted[rows])
        assert not wanted.allclose(intact, atol=1e-3)
        assert untouched_blocks(model, [ip.Site(name)]) == 0
    torch.testing.assert_close(replay(), intact)
