"""The shortcuts against a loop of plain forward passes, and against TransformerLens."""

import dataclasses
import itertools
from functools import partial

import pytest
import torch
from torch.testing import assert_close
from transformer_lens import patching

import interp as ip
from interp.analysis.metric import pair_metric
from interp.analysis.patching import reads, resume
from interp.analysis.patching.grid import KINDS
from interp.nn import build

LENGTH, TASK = 6, ip.tasks.Dyck(k=2, depth=3, length=6)
MODELS = {
    "plain": {},
    "bidirectional": {"attention_dir": "bidirectional", "pad_id": 4},
    "masked query": {"attention_dir": "bidirectional", "mask_query": True, "attention": "linear"},
    "linear": {"attention": "linear", "normalization_type": None},
    "tied rotary": {"tied": True, "positions": "rotary", "normalization_type": "RMS"},
    "attention only": {"attn_only": True, "n_layers": 3, "normalization_type": "LN"},
    "vectors": {"d_vocab": None, "d_input": 3, "d_output": 7, "positions": "sinusoidal"},
}


def subject(**changes):
    sizes = {"d_model": 8, "n_heads": 2, "d_mlp": 3, "d_vocab": 7, "n_ctx": LENGTH}
    model = build(ip.ModelConfig(**sizes | changes))
    rng = torch.Generator().manual_seed(1)
    with torch.no_grad():  # biases and gains start neutral, which would hide a forgotten one
        for parameter in model.parameters():
            parameter += 0.2 * torch.randn(parameter.shape, generator=rng)
    ids = [*"([)]", "<pad>", "</s>", "<s>"] if model.config.pad_id == 4 else None
    return ip.Run(model, ip.tasks.LinearRegression(3, 3) if model.config.d_input else TASK, ids=ids)


def pairs_for(run, changed=(1, 3), at=-1):
    rng = torch.Generator().manual_seed(0)
    if run.model.config.d_input:
        clean = torch.randn(5, LENGTH, 3, generator=rng)
    else:
        clean = torch.randint(4, (5, LENGTH), generator=rng)  # brackets, and no padding
    corrupt = clean.clone()
    corrupt[:, changed] = (clean[:, changed] + 1) % 4
    return ip.Pairs(clean, corrupt, torch.arange(5), torch.arange(5) + 2, at)


def awkward(outputs):
    """Reads every position, is not linear, and knows which pair is which."""
    assert outputs.shape == (5, LENGTH, 7)
    return (outputs.tanh().amax(2) * torch.arange(1.0, 31).view(5, LENGTH)).mean(1)


def one_position(outputs):
    """Is not linear, and indexes one position in three ways."""
    rows = torch.arange(len(outputs), device=outputs.device)
    return outputs[:, 4].softmax(1)[:, 0] + outputs[rows, -2, rows] * outputs[..., 4, 1]


@torch.no_grad()
def looped(model, base, source, over, by_position, metric):
    hook, unit = KINDS[over]
    _, cache = model.run_with_cache(source)
    spans = range(LENGTH) if by_position or not unit else [slice(None)]
    spans = [slice(at + 1) for at in spans] if over == "prefix" else spans
    units = {"head": range(2), "neuron": range(3), None: [slice(None)]}[unit]

    def put(x, hook, index):
        x[:, *index] = cache[hook.name][:, *index]

    found = []
    for layer, span, one in itertools.product(range(model.config.n_layers), spans, units):
        index = (one, span) if over == "patterns" else (span, one)
        hooks = [(f"blocks.{layer}.{hook}", partial(put, index=index))]
        found.append(metric(model.run_with_hooks(base, fwd_hooks=hooks)))
    return torch.stack(found)


def check(run, pairs, over, metric, by_position=False, direction="denoise"):
    found = ip.patch(run, pairs, over, metric, direction=direction, by_position=by_position)
    sides = (pairs.corrupt, pairs.clean)[:: 1 if direction == "denoise" else -1]
    expected = looped(run.model, *sides, over, by_position, found.metric)
    assert_close(found.per_pair.flatten(0, -2), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("metric", [None, awkward, one_position])
@pytest.mark.parametrize("model", MODELS)
def test_every_sweep_equals_a_loop(model, metric):
    run = subject(**MODELS[model])
    for over in KINDS:
        if not (run.model.config.attn_only and over in ("mlp", "neurons")):
            check(run, pairs_for(run), over, metric)


@pytest.mark.parametrize("model", ["plain", "bidirectional", "masked query"])
def test_every_sweep_of_padded_pairs_equals_a_loop(model):
    run = subject(**MODELS[model])
    pairs = pairs_for(run)
    for side in (pairs.clean, pairs.corrupt):
        side[0, 4:] = side[2, 5:] = run.model.config.pad_id
    for over in KINDS:
        check(run, pairs, over, None)
        check(run, dataclasses.replace(pairs, at=3), over, None)


@pytest.mark.parametrize("model", ["plain", "bidirectional"])
@pytest.mark.parametrize("over", [over for over, (_, unit) in KINDS.items() if unit])
def test_by_position_and_noising_equal_a_loop(over, model):
    run = subject(**MODELS[model])
    check(run, pairs_for(run, at=4), over, None, by_position=True, direction="noise")


@pytest.mark.parametrize("metric", [None, awkward])
@pytest.mark.parametrize("model", ["plain", "bidirectional"])
def test_the_size_of_a_pass_changes_nothing(model, metric, monkeypatch):
    run = subject(**MODELS[model])
    monkeypatch.setattr(run.model, "rows_at_once", lambda length: 2)
    monkeypatch.setattr(resume, "CALL_COST", 0)
    for over in ("resid", "heads", "mlp"):
        check(run, pairs_for(run, changed=range(LENGTH)), over, metric)


@pytest.mark.parametrize(
    ("metric", "at"),
    [
        (one_position, 4),
        (lambda x: x[:, -1, 0] - x[:, -1, 1], 5),
        (lambda x: x[:, -1, 0] - x[:, 2, 1], None),
        (lambda x: x[..., 2].sum(1), None),
        (lambda x: x[..., 2, None].sum((1, 2)), None),
        (lambda x: x[None, 2].sum((0, 1))[:5], None),
        (lambda x: x[torch.eye(5, LENGTH).bool(), 2], None),
        (lambda x: x[:, -1, 0] + x.nanmean((1, 2)), None),
        (lambda x: x[:, -1, 0] + torch.as_tensor(x)[:, 3, 0], None),
    ],
)
def test_only_a_metric_that_reads_one_position_gets_that_shortcut(metric, at, monkeypatch):
    run, seen, values = subject(), set(), reads.values
    monkeypatch.setattr(reads, "values", lambda *given: seen.add(given[2]) or values(*given))
    check(run, pairs_for(run, changed=range(LENGTH)), "resid", metric)
    assert seen == {at} - {None}


def test_a_metric_that_looks_elsewhere_only_under_a_patch_is_exact():
    run = subject()
    pairs = pairs_for(run)
    base = run.outputs(pairs.corrupt)[:, 4]
    check(run, pairs, "resid", lambda x: x[:, 4 if x[:, 4].allclose(base, atol=1e-4) else 5, 0])


def test_a_users_hook_takes_part_and_survives():
    run, gains = subject(), torch.linspace(0.5, 2, 5 * LENGTH).view(5, LENGTH, 1)
    run.model.add_hook("blocks.0.hook_attn_out", lambda x, hook: x.flip(1) * gains)
    for over in ("resid", "heads", "neurons"):
        check(run, pairs_for(run), over, awkward)
    assert run.model.hook_dict["blocks.0.hook_attn_out"].live


def test_a_recurrent_model_has_a_stream_and_nothing_else():
    run = subject(architecture="gru")
    check(run, pairs_for(run), "resid", None)
    with pytest.raises(ValueError, match=r"no attn\.hook_z"):
        ip.patch(run, pairs_for(run), "heads")
    with pytest.raises(ValueError, match="needs a transformer"):
        ip.path_patch(run, pairs_for(run))


@torch.no_grad()
def test_it_equals_transformer_lens_on_a_native_model():
    run = subject(normalization_type="LN")
    pairs, native = pairs_for(run), run.model.to_bridge()
    _, cache = native.run_with_cache(pairs.clean)
    for over, sweep in {
        "resid": patching.get_act_patch_resid_pre,
        "attn": patching.get_act_patch_attn_out,
        "mlp": patching.get_act_patch_mlp_out,
        "heads": patching.get_act_patch_attn_head_out_all_pos,
        "values": patching.get_act_patch_attn_head_v_all_pos,
    }.items():
        theirs = sweep(native, pairs.corrupt, cache, lambda x: awkward(x).mean())
        assert_close(ip.patch(run, pairs, over, awkward).values, theirs, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("direction", "nothing"), [("denoise", 0.0), ("noise", 1.0)])
def test_patching_nothing_and_everything(direction, nothing):
    run = subject()
    found = ip.patch(run, pairs_for(run), "prefix", direction=direction)
    assert_close(found.recovered[:, 0], torch.full((2,), nothing))
    assert_close(found.recovered[:, -1], torch.full((2,), 1 - nothing), atol=1e-4, rtol=0)
    assert found.table.loc[(0, 0)].tolist()[1:] == pytest.approx([nothing] * 3)
    sites = ["hook_embed", ip.Site("hook_embed", positions=0)]
    found = ip.patch(run, pairs_for(run), sites, direction=direction)
    assert_close(found.recovered, torch.tensor([1 - nothing, nothing]))


def test_direct_paths_into_the_outputs_add_up_without_a_norm():
    run = subject(normalization_type=None)
    found = ip.path_patch(run, pairs_for(run, changed=(1, 5)))
    assert found.values.shape == (7,)
    assert found.recovered.sum() == pytest.approx(1, abs=1e-4)


def test_the_only_path_into_a_receiver_is_the_receiver():
    run = subject()
    for end in "qkv":
        site = ip.Site(f"blocks.0.attn.hook_{end}", head=1, positions=[3, 5])
        pairs = pairs_for(run)
        assert_close(ip.path_patch(run, pairs, site).values, ip.patch(run, pairs, site).values)


def test_the_default_metric_for_real_outputs_and_without_answers():
    run = subject(d_vocab=None, d_input=3)
    pairs = run.task.pairs("moment", n=8)
    guess = run.outputs(pairs.clean)[:, -1, 0]
    expected = ((guess - pairs.counterfactuals) ** 2 - (guess - pairs.answers) ** 2) / 2
    assert_close(pair_metric(run, pairs).clean, expected)

    run = subject()
    bare = ip.Pairs(pairs_for(run).clean, pairs_for(run).corrupt)
    p, q = (run.outputs(side)[:, -1].softmax(1) for side in (bare.clean, bare.corrupt))
    metric = pair_metric(run, bare)
    assert_close(metric.clean - metric.corrupt, ((p - q) * (p / q).log()).sum(1))


def test_a_gap_that_may_be_chance_is_flagged():
    run = subject()
    pairs, signs = pairs_for(run), torch.tensor([1, -1, 1, -1, 0.1])
    metric = pair_metric(run, pairs)
    scale = signs / (metric.clean - metric.corrupt)
    assert "may be chance" in ip.patch(run, pairs, metric=lambda x: metric(x) * scale).summary
    assert "chance" not in ip.patch(run, pairs, metric=lambda x: metric(x) * scale * signs).summary


def test_bad_input_names_its_cause():
    run = subject(pad_id=TASK.pad_id)
    pairs, texts = pairs_for(run), TASK.encode(["([", "((["]).inputs
    for message, call in {
        "almost no gap": lambda: ip.patch(run, ip.Pairs(pairs.clean, pairs.clean)),
        "the metric is 5 and 5": lambda: ip.patch(
            run, pairs, metric=lambda x: 5 + 1e-7 * awkward(x)
        ),
        "3 and 4 tokens": lambda: ip.patch(run, ip.Pairs(texts[:1], texts[1:])),
        "at=3 is out of range for pair 0": lambda: ip.patch(run, ip.Pairs(texts, texts, at=3)),
        "under the padding of pair 0": lambda: ip.patch(
            run, ip.Pairs(texts, texts), metric=lambda outputs: outputs[:, -1, 0]
        ),
        "one number per sequence": lambda: ip.patch(run, pairs, metric=torch.mean),
        "NaN": lambda: ip.patch(run, pairs, metric=lambda x: awkward(x) * torch.nan),
        "Choose from: resid": lambda: ip.patch(run, pairs, "head"),
        "denoise, noise": lambda: ip.patch(run, pairs, direction="back"),
        "task.pairs": lambda: ip.patch(run, (pairs.clean, pairs.corrupt)),
        "not a receiver": lambda: ip.path_patch(run, pairs, "blocks.1.attn.hook_z"),
    }.items():
        with pytest.raises((ValueError, TypeError), match=message):
            call()
        assert not run.model.hooked


def test_a_sweep_that_is_too_big_is_refused_at_once():
    run = subject(positions="none")
    ids = torch.zeros(64, 40_000, dtype=torch.long)
    with pytest.raises(MemoryError, match="fewer or shorter pairs"):
        ip.patch(run, ip.Pairs(ids, ids + 1))
    with pytest.raises(ValueError, match="limit"):
        ip.patch(run, ip.Pairs(ids, ids + 1), "neurons", by_position=True)


def test_results_draw_and_save(tmp_path):
    run = subject()
    one = ip.Pairs(*TASK.encode(["([", "[["]).inputs.split(1))
    found = ip.patch(run, one, "heads", by_position=True)
    ticks = [tick.get_text() for tick in found.plot().axes[0].get_xticklabels()]
    assert ticks == ["<s>", "( / [", "["]
    paths = ip.path_patch(run, pairs_for(run), direction="noise")
    assert len(paths.plot().axes[0].patches) == 7
    assert '"corruption": "given by the user"' in paths.save(tmp_path / "a.json").read_text()
