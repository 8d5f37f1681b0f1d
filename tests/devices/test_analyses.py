"""Every public tool on a model on the GPU, given data that is on either device."""

import functools
import inspect
from types import SimpleNamespace

import pytest
import torch

import interp as ip
from tests.analysis import test_lm_toys as toys
from tests.devices.tasks import TASKS
from tests.views.awkward import tiny

SITE = "blocks.0.hook_resid_post"
SHORT = {"chains": 2, "steps": 20, "step_size": 1e-5, "strict": False}
DYCK, LINEAR = TASKS["dyck"], TASKS["linear"].replace(pool=None)


def on_gpu(task, **model):
    return tiny(task, **{"n_layers": 1, "n_heads": 2, **model}).to("cuda")


def show(result):
    """Everything that turns a result's tensors into text, tables or pictures."""
    assert len(result.table) and repr(result) and result.plot().axes
    result._script()
    for name in ("values", "recovered", "patterns"):  # what users hand to NumPy
        assert not getattr(getattr(result, name, None), "is_cuda", False)
    return result


@functools.cache
def given(device):
    pairs = DYCK.pairs("top", n=24)
    moved = [pairs.clean, pairs.corrupt, pairs.answers, pairs.counterfactuals]
    return SimpleNamespace(
        run=on_gpu(DYCK, n_layers=2),
        batch=DYCK.sample(64, device=device),
        pairs=ip.Pairs(*(each.to(device) for each in moved), pairs.at),
        parser=on_gpu(TASKS["pcfg"], attention_dir="bidirectional"),
        sentences=TASKS["pcfg"].sample(64, device=device),
        vector=torch.ones(8, device=device),
    )


def fitted(it):
    return ip.probe(it.run, "top", it.batch, SITE, controls=False).fitted()


def own_metric(it):
    return lambda outputs: outputs[:, -1].gather(1, it.pairs.answers[:, None])[:, 0]


def subspace(it):
    return ip.Site(SITE, subspace=it.vector[:, None])


# What takes tensors from the user, by its public name and then what sets the case apart.
WITH_DATA = {
    "Run evaluate": lambda it: show(it.run.evaluate(it.batch)).by("top"),
    "attention": lambda it: show(ip.attention(it.run, it.batch[0], value_weighted=True)).arcs(),
    "colored_tokens": lambda it: ip.colored_tokens(it.run, it.batch[0]),
    "probe": lambda it: ip.probe(it.run, "top", it.batch, SITE),
    "probe labels": lambda it: ip.probe(
        it.run, it.batch.targets.float(), it.batch, SITE, where=it.batch.mask, over="positions"
    ),
    "FittedProbe": lambda it: fitted(it).evaluate(it.run, it.batch),
    "pca": lambda it: ip.pca(it.run, "top", it.batch, SITE),
    "structural_probe": lambda it: ip.structural_probe(it.run, batch=it.batch, sites=SITE, rank=2),
    "patch": lambda it: ip.patch(it.run, it.pairs),
    "patch heads": lambda it: ip.patch(it.run, it.pairs, "heads", own_metric(it)),
    "path_patch": lambda it: ip.path_patch(it.run, it.pairs, ip.Site("blocks.1.attn.hook_v", 0)),
    "find_circuit": lambda it: ip.find_circuit(
        on_gpu(DYCK, n_heads=1), it.pairs, own_metric(it), method="gradients", steps=1
    ),
    "check_circuit": lambda it: ip.check_circuit(it.run, it.pairs, [("embed", "logits")]),
    "ablate": lambda it: ip.ablate(it.run, batch=it.batch, reference=it.batch),
    "ablate resample": lambda it: ip.ablate(it.run, subspace(it), "resample", it.batch),
    "erase": lambda it: ip.erase(it.run, "top", SITE, it.batch),
    "steer": lambda it: ip.steer(it.run, it.vector, SITE, strengths=[1], batch=it.batch),
    "steer probe": lambda it: ip.steer(it.run, fitted(it), toward=0, strengths=[1], batch=it.batch),
    "interchange unanswered": lambda it: ip.interchange(
        it.run, ip.Pairs(it.pairs.clean, it.pairs.corrupt), subspace(it)
    ),
    "interchange": lambda it: ip.interchange(it.run, it.pairs, subspace(it)),
    "das": lambda it: ip.das(it.run, it.pairs, SITE, steps=2),
    "logit_lens": lambda it: ip.logit_lens(it.run, it.batch[:1]),
    "attribute": lambda it: ip.attribute(it.run, it.batch),
    "attribute pairs": lambda it: ip.attribute(it.run, it.pairs),
    "masked_prediction": lambda it: ip.masked_prediction(it.parser, it.sentences, windows=[1]),
    "parse_probe": lambda it: ip.parse_probe(it.parser, batch=it.sentences, sites=SITE),
    "llc function": lambda it: ip.llc(
        lambda w, x: (w * x).square().mean(), torch.zeros(1).cuda(), data=it.vector, **SHORT
    ),
    "head_scores": lambda it: ip.head_scores(it.run, it.batch),
    "llc": lambda it: ip.llc(it.run, data=it.batch, **SHORT),
}


def lstm():
    return on_gpu(TASKS["automaton"].replace(length=4), architecture="lstm")


def counter():
    return ip.built.counter(ip.tasks.Automaton("parity", length=4)).to("cuda")


def few_shot(analysis, **options):
    return analysis(
        toys.random_model(n_layers=1).cuda(), toys.data(), shots=2, queries=8, **options
    )


def trained():
    return ip.train(DYCK, {"n_layers": 1, "d_model": 8}, steps=2, checkpoints=[1], progress=False)


ALONE = {
    "composition": lambda: ip.composition(given("cpu").run),
    "extract_automaton": lambda: ip.extract_automaton(counter(), symbols=1024),
    "extract_automaton clusters": lambda: ip.extract_automaton(
        lstm(), "clusters", max_states=4, symbols=1024
    ),
    "find_failures": lambda: ip.find_failures(on_gpu(DYCK), 2, tokens=2**10),
    "fourier": lambda: ip.fourier(on_gpu(TASKS["modular"])),
    "over_checkpoints": lambda: ip.over_checkpoints(trained()),
    "llc lstm": lambda: ip.llc(lstm(), chains=2, steps=20, batch_size=2, strict=False),
    "llc_sweep": lambda: ip.llc_sweep(
        lambda w: w.square().sum(), torch.zeros(2).cuda(), localization=1, chains=2, steps=20
    ),
    "probe mlp": lambda: ip.probe(
        on_gpu(DYCK), "top", DYCK.sample(32), SITE, method="mlp", size=4, controls=False
    ),
    "probe simplex": lambda: ip.probe(on_gpu(TASKS["hmm"]), "posterior", None, SITE, max_rows=512),
    "icl.compare": lambda: ip.icl.compare(on_gpu(LINEAR), max_steps=1, n=32),
    "icl.curves": lambda: ip.icl.curves(on_gpu(LINEAR), shifts=["standard", "skewed"], n=16),
    "icl.side_by_side": lambda: ip.icl.side_by_side([on_gpu(DYCK)], DYCK.sample(16, 0, "cuda")),
    "icl.diversity": lambda: ip.icl.diversity([on_gpu(TASKS["linear"])], n=16),
    "icl.layers": lambda: ip.icl.layers(on_gpu(LINEAR), n=32),
    "icl.probe_solution": lambda: ip.icl.probe_solution(on_gpu(LINEAR), n=64),
    "icl.weight_products": lambda: ip.icl.weight_products(ip.load("linear-attention"), n=32),
    "icl.scaling": lambda: ip.icl.scaling(ip.load("linear-attention"), n=32),
    "icl.repeat": lambda: ip.icl.repeat(ip.load("linear-attention"), times=2, n=32),
    "lm.accuracy": lambda: few_shot(ip.lm.accuracy),
    "lm.compare": lambda: few_shot(ip.lm.compare, learning_rate=0.1),
    "lm.order_sensitivity": lambda: few_shot(ip.lm.order_sensitivity, learning_rate=0.1, orders=2),
    "lm.dual_form": lambda: few_shot(ip.lm.dual_form),
    "lm.induction_heads": lambda: ip.lm.induction_heads(toys.induction().cuda(), length=8),
}
# These have tests of their own, here or beside the training, or they never meet a model.
ELSEWHERE = """record open_recording intervene explore report load import_model import_run train
    retrain sweep zoo check_task icl.best_gd lm.classify lm.example_texts"""


def test_every_public_function_has_a_case():
    public = {
        prefix + name
        for prefix, module in {"": ip, "icl.": ip.icl, "lm.": ip.lm}.items()
        for name in module.__all__
        if inspect.isfunction(getattr(module, name))
    }
    assert public <= {*" ".join([*WITH_DATA, *ALONE, ELSEWHERE]).split()}


@pytest.mark.parametrize("name", WITH_DATA)
def test_data_may_be_on_either_device(name):
    from_host, from_gpu = (WITH_DATA[name](given(device)) for device in ("cpu", "cuda"))
    assert from_host.table.shape == show(from_gpu).table.shape


@pytest.mark.parametrize("name", ALONE)
def test_a_tool_that_samples_its_own_data(name):
    show(ALONE[name]())


@pytest.mark.parametrize("name", TASKS)
def test_every_task_scores_a_batch_on_either_device(name):
    run = on_gpu(TASKS[name], **({"d_model": 3, "n_heads": 1} if name == "paired" else {}))
    batches = [run.task.sample(4, device=device) for device in ("cpu", "cuda")]
    from_host, from_gpu = (run.evaluate(batch).table for batch in batches)
    assert from_gpu.to_numpy() == pytest.approx(from_host.to_numpy(), abs=1e-4, nan_ok=True)
    for batch in batches:  # the outputs come to where the data is
        assert run.task.loss(run.outputs(batch), batch).values.device == batch.inputs.device
    assert all(keys.is_cuda for keys in run.task.links(batches[1]).values())


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_recordings_probes_and_edits_move_between_devices(device, tmp_path):
    it, twin = given(device), given(device).run.untrained().to("cpu")
    stream = ip.record(it.run, it.batch, SITE, device=device)[SITE]
    ip.record(it.run, it.batch, SITE, to=tmp_path / "recording")
    stored = ip.open_recording(tmp_path / "recording", twin, it.batch)
    torch.testing.assert_close(stored[SITE].cpu(), stream.cpu())
    assert len(ip.probe(it.run, "top", it.batch, SITE, recording=stored, controls=False).table)
    with ip.intervene(it.run, SITE, stream):
        edited = it.run.outputs(it.batch)
    torch.testing.assert_close(edited, twin.outputs(it.batch), atol=1e-4, rtol=0)
    fitted(it).save(tmp_path / "probe")
    probe = ip.FittedProbe.load(tmp_path / "probe")
    assert probe.predict(it.run, it.batch).shape == probe.predict(twin, it.batch).shape


def test_a_model_generates_exports_and_imports():
    model = on_gpu(DYCK, normalization_type="LN").model
    tokens = model.generate(DYCK.sample(2).inputs[:, :2], 2)
    again = ip.import_model(model.state_dict(), act_fn="gelu", attention_dir="causal")
    torch.testing.assert_close(again(tokens).cuda(), model(tokens), atol=1e-4, rtol=0)
    torch.testing.assert_close(model.to_bridge()(tokens), model(tokens), atol=1e-4, rtol=0)
    assert len(ip.lm.classify(toys.random_model().cuda(), toys.data(), "a b", [0, 30])) == 1


@pytest.mark.parametrize(
    "make, controls",
    [
        (trained, {"input": "([", "off": ["L0H0"], "lens": True, "probe": "top", "step": 1}),
        (lambda: on_gpu(LINEAR), {"examples": 2, "off": ["L0MLP"], "lens": True}),
        (lstm, {"seed": 1}),
    ],
    ids=["tokens", "regression", "lstm"],
)
def test_the_explorer_and_the_python_that_it_offers(make, controls):
    explorer = ip.explore(run := make(), **controls)
    exec(explorer.code.rpartition("\n")[0], {"run": run})
    assert not explorer.message and explorer.scene.outputs.isfinite().all()
    explorer._ipython_display_()


def test_the_report(tmp_path):
    run = on_gpu(TASKS["weighted"].replace(scratchpad=False), n_heads=1, attn_only=True)
    assert "<img" in ip.report(run, tmp_path / "report.html").read_text(encoding="utf-8")
