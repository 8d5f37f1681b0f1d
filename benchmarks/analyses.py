"""How long a user waits for each analysis, at a small size and at about ten times that."""

import functools
from functools import partial

import torch
from sklearn.decomposition import PCA
from transformer_lens.tools.analysis.logit_lens import logit_lens

import interp as ip
from benchmarks.baselines import UNTUNED
from benchmarks.cases import DEVICE, Case, close, measure, zoo

LAST = "blocks.1.hook_resid_post"


@functools.cache
def untuned():
    """A model of a shape that nothing was tuned on, untrained."""
    task = ip.tasks.Dyck(length=UNTUNED["length"])
    shape = UNTUNED["layers"], UNTUNED["width"], UNTUNED["heads"]
    config = ip.ModelConfig(*shape, d_vocab=len(task.vocabulary), n_ctx=task.length)
    return ip.Run(ip.Transformer(config), task).to(DEVICE)


def on_samples(run, name, sizes):
    """The analyses that take a batch."""
    direction = run.model.W_U[:, 9].detach()
    analyses = {
        "evaluate": run.evaluate,
        "evaluate, by depth": lambda batch: run.evaluate(batch).by("depth"),
        "probe": lambda batch: ip.probe(run, "depth", batch, max_rows=None),
        "pca": lambda batch: ip.pca(run, "depth", batch, max_rows=batch.real.numel()),
        "logit_lens": partial(ip.logit_lens, run),
        "attribute": partial(ip.attribute, run),
        "head_scores": partial(ip.head_scores, run),
        "ablate": lambda batch: ip.ablate(run, batch=batch),
        "erase": lambda batch: ip.erase(run, "top", LAST, batch),
        "steer": lambda batch: ip.steer(run, direction, LAST, batch=batch),
    }
    for work, ours in analyses.items():
        yield Case(f"{work}, {name}", "sequences", sizes, ours, run.task.sample)


def on_pairs(run, name, sizes, length, methods):
    """The analyses that take pairs."""
    subspace = ip.Site(LAST, subspace=run.model.W_U[:, 8:16].detach())
    analyses = {
        "patch": partial(ip.patch, run),
        "path_patch": partial(ip.path_patch, run, to=ip.Site("blocks.1.attn.hook_v", head=0)),
        "check_circuit": partial(ip.check_circuit, run, edges=[("embed", "logits")]),
        "interchange": partial(ip.interchange, run, site=subspace),
        "das, 20 steps": partial(ip.das, run, site=LAST, rank=7, steps=20),
    }
    for method in methods:
        analyses[f"find_circuit, {method}"] = partial(ip.find_circuit, run, method=method)
    pairs = partial(run.task.pairs, "top", length=length)
    for work, ours in analyses.items():
        yield Case(f"{work}, {name}", f"pairs of length {length:,}", sizes, ours, pairs)


def beside_others(run):
    """Two analyses without their controls, which the baselines lack."""
    native = run.model.to_bridge()

    def tokens(n):
        return run.task.sample(n, device=DEVICE).inputs

    yield Case(
        "logit_lens, dyck, without answers",
        "sequences",
        (1, 64),
        lambda ids: ip.logit_lens(run, ids).values,
        tokens,
        "TransformerLens",
        lambda ids: logit_lens(native, ids, incl_mid=True, positions=None).values,
    )

    def components(batch):
        with torch.no_grad():
            stream = native.run_with_cache(batch.inputs, names_filter=LAST)[1][LAST]
        return torch.from_numpy(PCA(2).fit_transform(stream.flatten(0, 1).cpu().numpy()))

    yield Case(
        "pca, dyck, one site",
        "sequences",
        (24, 240),
        lambda batch: ip.pca(run, "depth", batch, LAST, max_rows=batch.real.numel()),
        partial(run.task.sample, device=DEVICE),
        "TransformerLens and scikit-learn",
        components,
        lambda ours, theirs: close(ours.coordinates[LAST].float().std(0), theirs.std(0)),
    )


def others(run):
    fitted = ip.probe(run, "top", sites=LAST, controls=False, max_rows=5000).fitted()
    sample = partial(Case, unit="sequences", sizes=(24, 240), data=run.task.sample)
    yield sample("FittedProbe.predict, dyck", ours=partial(ip.FittedProbe.predict, fitted, run))
    yield sample("FittedProbe.evaluate, dyck", ours=partial(fitted.evaluate, run))
    yield Case(
        "structural_probe, dyck, one site",
        "sequences of length 32",
        (64, 640),
        lambda batch: ip.structural_probe(run, batch=batch, sites=LAST),
        run.task.replace(length=32).sample,
    )
    yield Case("composition", "", ("dyck", "regression-linear"), ip.composition, zoo)

    def trained(checkpoints):
        task, steps = ip.tasks.Dyck(length=16), list(range(1, checkpoints))
        model = {"n_layers": 1, "d_model": 16}
        return ip.train(task, model, steps=checkpoints, checkpoints=steps, progress=False)

    def curves(run):
        return ip.over_checkpoints(run, lambda then: then.evaluate(then.task.sample(64)))

    yield Case("over_checkpoints, 1x16, evaluate", "checkpoints", (4, 40), curves, trained)

    def adder(p):
        return ip.train(ip.tasks.ModularAddition(p), steps=1, progress=False)

    yield Case("fourier", "as the modulus", (31, 97), partial(ip.fourier, frequencies=[1]), adder)
    grammar = zoo("pcfg")
    sentences = partial(Case, unit="sentences", sizes=(64, 640), data=grammar.task.sample)
    yield sentences("masked_prediction, pcfg", ours=partial(ip.masked_prediction, grammar))
    yield sentences("parse_probe, pcfg", ours=partial(ip.parse_probe, grammar, "depth"))
    stages = zoo("regression-stages")
    chains = {"data": stages.task.sample(256), "batch_size": 32, "chains": 2, "n_beta": 30.0}
    chains |= {"localization": 300.0}
    yield Case(
        "llc, regression-stages, 2 chains",
        "steps",
        (20, 200),
        lambda steps: ip.llc(stages, steps=steps, step_size=1e-4, strict=False, **chains),
    )
    yield Case(
        "llc_sweep, the same, 2 step sizes",
        "steps",
        (20, 200),
        lambda steps: ip.llc_sweep(stages, steps=steps, step_size=[5e-5, 1e-4], **chains),
    )


def circuits():
    """With its defaults, on 64 pairs of full length."""
    variables = {"dyck": "top", "gridworld": "state", "D8": "state", "regression": "weights"}
    variables |= {"dyck-yao": "top", "S3": "state", "regression-linear": "weights"}
    for name, variable in variables.items():
        ours, pairs = partial(ip.find_circuit, zoo(name)), partial(zoo(name).task.pairs, variable)
        yield Case(f"find_circuit, {name}", "pairs", (64,), ours, pairs, target="10 s")


def run():
    dyck = zoo("dyck")
    yield from measure(on_samples(dyck, "dyck", (24, 240)))
    yield from measure(on_samples(untuned(), "2x30, one head, length 1,000", (24,)))
    yield from measure(on_pairs(dyck, "dyck", (16, 160), 24, ["exact", "gradients", "greedy"]))
    yield from measure(on_pairs(untuned(), "2x30, one head", (16,), 1000, ["exact"]))
    yield from measure(beside_others(dyck))
    yield from measure(others(dyck))
    yield from measure(circuits())
