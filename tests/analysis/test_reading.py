import pytest
import torch
from transformer_lens import FactoredMatrix
from transformer_lens.utilities import composition_scores

import interp as ip

NORMS = ["LN", "LNPre", "RMS", "RMSPre", None]
DYCK = ip.tasks.Dyck(k=2, depth=3, length=12)
TOOLS = [ip.logit_lens, ip.attribute, ip.head_scores, ip.composition]


def random_run(task=DYCK, **settings):
    """A model whose gains and biases are far from their starting values."""
    inputs = task.sample(1).inputs
    sizes = {"d_input": inputs.shape[2]} if inputs.ndim == 3 else {"d_vocab": len(task.vocabulary)}
    config = ip.ModelConfig(**{"d_model": 16, "n_heads": 2, "n_ctx": 16} | sizes | settings)
    model, rng = ip.nn.build(config), torch.Generator().manual_seed(0)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.3 * torch.randn(parameter.shape, generator=rng) / config.n_layers
    return ip.Run(model, task)


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("attn_only", [False, True])
def test_attributions_sum_to_the_logits(norm, attn_only):
    run, batch = random_run(normalization_type=norm, attn_only=attn_only), DYCK.sample(5)
    found = ip.attribute(run, batch)
    torch.testing.assert_close(found.values.sum(0), run.outputs(batch), atol=1e-4, rtol=0)
    assert len(found.table) == len(found.values) == 6 + 2 * (not attn_only)


@pytest.mark.parametrize("name", ["dyck", "regression", "linear-attention"])
def test_attributions_sum_to_the_outputs_of_trained_models(name):
    run = ip.load(name)
    batch = run.task.sample(64)
    found = ip.attribute(run, batch)
    torch.testing.assert_close(found.values.sum(0), run.outputs(batch), atol=1e-3, rtol=0)
    assert found.table["effect"].sum() > 0.3


def test_a_heads_part_is_what_the_logits_lose_when_it_is_taken_from_the_final_stream():
    run, batch = random_run(normalization_type="LN"), DYCK.sample(3)
    found = ip.attribute(run, batch)
    seen = ip.record(run, batch, ["blocks.0.attn.hook_result", "ln_final.hook_scale"])
    head, scale = seen["blocks.0.attn.hook_result"][:, :, 1], seen["ln_final.hook_scale"]
    with (
        ip.intervene(run, "blocks.1.hook_resid_post", lambda x: x - head),
        ip.intervene(run, "ln_final.hook_scale", scale),
    ):
        without = run.outputs(batch)
    part = found.values[found.table.index.get_loc("L0H1")]
    torch.testing.assert_close(part, run.outputs(batch) - without, atol=1e-4, rtol=0)


def test_attribution_of_pairs_sums_to_their_metric():
    run = ip.load("dyck")
    pairs = run.task.pairs("top", n=16, length=16)
    table = ip.attribute(run, pairs).table
    for column, inputs in {"effect": pairs.clean, "corrupt": pairs.corrupt}.items():
        logits, rows = run.outputs(inputs)[:, -1], torch.arange(16)
        difference = logits[rows, pairs.answers] - logits[rows, pairs.counterfactuals]
        assert table[column].sum() == pytest.approx(float(difference.mean()), abs=1e-3)


@pytest.mark.parametrize("norm", NORMS)
def test_the_lens_equals_the_model_with_its_later_parts_removed(norm):
    run, batch = random_run(normalization_type=norm), DYCK.sample(4)
    lens = ip.logit_lens(run, batch)
    later = [f"blocks.{layer}.hook_{part}_out" for layer in (0, 1) for part in ("attn", "mlp")]
    for stage in range(4):
        with ip.intervene(run, later[stage:], 0):
            torch.testing.assert_close(lens.values[stage], run.outputs(batch), atol=1e-4, rtol=0)
    assert lens.table["to_final"].iloc[-1] == 0 < lens.table["to_final"].iloc[0]
    assert lens.table["loss"].iloc[-1] == pytest.approx(run.evaluate(batch).metrics["loss"])


@pytest.mark.parametrize("direction", ["causal", "bidirectional"])
def test_padding_changes_no_reading(direction):
    run = random_run(attention_dir=direction)
    alone, padded = DYCK.encode(["([])("]), DYCK.encode(["([])(", "([()])[]()"])[:1]
    for tool in TOOLS[:3]:
        one, other = (torch.tensor(tool(run, each).table.to_numpy()) for each in (alone, padded))
        torch.testing.assert_close(one, other, atol=1e-4, rtol=0)


@pytest.mark.parametrize("attention", ["softmax", "linear"])
def test_a_head_with_constant_queries_and_keys_is_uniform_and_a_silent_one_costs_nothing(attention):
    run = random_run(attention=attention)
    with torch.no_grad():
        attn = run.model.blocks[0].attn
        attn.W_Q[1] = attn.W_K[1] = attn.W_O[1] = 0
    found = ip.head_scores(run, DYCK.sample(16))
    row, even = found.table.loc["L0H1"], found.controls.loc["even attention"]
    assert row[even.index].tolist() == pytest.approx(even.tolist(), abs=1e-5)
    assert row["uniform"] == pytest.approx(1)
    assert row["previous token"] == pytest.approx(sum(1 / n for n in range(2, 13)) / 11)
    assert row["ablation"] == row["ablation_low"] == 0


def test_an_untrained_model_has_no_special_head():
    assert ip.head_scores(ip.load("dyck").untrained()).summary.startswith("No head")


def test_your_own_links_are_scored_and_checked():
    run, batch = random_run(), DYCK.sample(8)
    back = torch.arange(12).expand(8, 12) - 1
    table = ip.head_scores(run, batch, links={"mine": back}).table
    assert table["mine"].tolist() == pytest.approx(table["previous token"].tolist())
    for bad, message in [(back + 5, "key positions"), (back[0], r"\[8, 12\]")]:
        with pytest.raises(ValueError, match=message):
            ip.head_scores(run, batch, links={"mine": bad})


@pytest.mark.parametrize("norm", ["LN", "RMS", None])
def test_qk_and_ov_reproduce_a_heads_scores_and_result(norm):
    run = random_run(normalization_type=norm, bias=False)
    with torch.no_grad():
        for name, parameter in run.model.named_parameters():
            parameter *= not name.rpartition(".")[2].startswith("b")
    seen = ip.record(run, DYCK.sample(1), "blocks.1.*")
    seen = {name.partition("hook_")[2]: x[0] for name, x in reversed(seen.items())}
    x, found = seen["resid_pre"] / seen.get("scale", 1), ip.composition(run)
    scores = x @ found.qk[1, 0].AB @ x.T / 8**0.5
    torch.testing.assert_close(scores.tril(), seen["attn_scores"][0].tril(), atol=1e-4, rtol=1e-4)
    result = seen["result"][:, 0]
    result = result - result.mean(1, keepdim=True) * (norm == "LN")
    torch.testing.assert_close(
        seen["pattern"][0] @ x @ found.ov[1, 0].AB, result, atol=1e-4, rtol=0
    )


def test_composition_equals_transformer_lens():
    found = ip.composition(random_run(normalization_type="LN"))
    assert isinstance(found.qk, FactoredMatrix)
    scores = found.table.set_index(["source", "destination"])["score"]
    for kind, reads in {"q": found.qk, "k": found.qk.T, "v": found.ov}.items():
        wanted = composition_scores(found.ov[0, 1], reads[1, 0])
        assert scores["L0H1", f"L1H0.{kind}"] == pytest.approx(float(wanted), abs=1e-5)


def test_composition_finds_a_planted_edge_and_none_in_random_weights():
    run = random_run(d_model=48, n_heads=4)
    assert not ip.composition(run).table["above_chance"].any()
    with torch.no_grad():
        run.model.blocks[1].attn.W_K[2] = run.model.blocks[0].attn.W_O[1].T
    table = ip.composition(run).table.query("above_chance")
    assert table[["source", "destination"]].to_numpy().tolist() == [["L0H1", "L1H2.k"]]


@pytest.mark.parametrize("tool", TOOLS)
def test_results_display_and_save(tool, tmp_path):
    regression = ip.tasks.LinearRegression(d=2, points=4)
    for run in (random_run(), random_run(regression, n_layers=1, attn_only=True)):
        found = tool(run)
        assert found.summary in repr(found)
        assert "<img" in found._repr_mimebundle_()["text/html"]
        assert found.save(tmp_path / "found.json").stat().st_size


def test_one_sequence_without_answers_is_read_too():
    run = random_run()
    inputs = DYCK.sample(1).inputs
    lens = ip.logit_lens(run, inputs)
    assert list(lens.table) == ["to_final"]
    assert len(lens.plot().axes[0].texts) == 5 * 12
    assert ip.attribute(run, inputs).settings["read_out"].startswith("prediction")


@pytest.mark.parametrize("tool", TOOLS)
def test_a_recurrent_model_is_refused(tool):
    with pytest.raises(ValueError, match=r"needs a transformer.*GRU"):
        tool(random_run(architecture="gru"))


@pytest.mark.parametrize("direction", ["causal", "bidirectional"])
def test_even_attention_stays_inside_a_window(direction):
    run = random_run(window=3, attention_dir=direction)
    for name in ("W_Q", "b_Q"):
        run.model.get_parameter(f"blocks.0.attn.{name}").data[1] = 0
    found = ip.head_scores(run, DYCK.sample(8))
    row, even = found.table.loc["L0H1"], found.controls.loc["even attention"]
    assert row["uniform"] == pytest.approx(1)
    assert row[even.index].tolist() == pytest.approx(even.tolist(), abs=1e-5)
