"""Running, saving, loading and importing models, and the entry points of training."""

import tempfile
from functools import partial
from pathlib import Path

import torch
import yaml
from transformers import GPT2LMHeadModel
from transformers.utils import logging

import interp as ip
from benchmarks.baselines import UNTUNED, Models
from benchmarks.cases import DEVICE, Case, close, measure, zoo

SHAPES = {"2x64": Models(2, 64), "6x128": Models(6, 128)}  # 0.1 and 1.2 million weights
HEADS = "blocks.*.attn.hook_z"


def passes(models, sizes):
    run, native = models.run, models.native
    versus = partial(
        Case,
        unit="sequences",
        sizes=sizes,
        data=lambda n: run.task.sample(n, device=DEVICE).inputs,
        baseline="TransformerLens",
    )
    yield versus(f"outputs, {models}", ours=run.outputs, theirs=native)
    yield versus(
        f"outputs, {models}",
        ours=run.outputs,
        baseline="Hugging Face",
        theirs=lambda ids: models.gpt2(ids).logits,
    )
    yield versus(
        f"run_with_cache, {models}",
        ours=lambda ids: run.model.run_with_cache(ids)[1]["pattern", 1],
        theirs=lambda ids: native.run_with_cache(ids)[1]["pattern", 1],
    )

    def silenced(ids):
        with ip.intervene(run, HEADS, 0):
            return run.outputs(ids)

    hooks = [
        (f"blocks.{layer}.attn.hook_z", lambda z, hook: 0 * z) for layer in range(models.layers)
    ]
    theirs = partial(native.run_with_hooks, fwd_hooks=hooks)
    yield versus(f"intervene, {models}", ours=silenced, theirs=theirs)


def generation():
    models = Models(length=256)
    prompt = torch.arange(1, 9, device=DEVICE)[:, None]
    greedy = {"do_sample": False, "use_cache": True, "attention_mask": torch.ones_like(prompt)}
    yield Case(
        "generate, 4x64, 8 sequences",
        "tokens",
        (25, 250),
        partial(models.run.model.generate, prompt, temperature=0),
        baseline="Hugging Face",
        theirs=lambda n: models.gpt2.generate(prompt, max_new_tokens=n, **greedy),
    )
    lstm = ip.nn.build(ip.ModelConfig(architecture="lstm", d_vocab=19)).to(DEVICE)
    sample = partial(ip.tasks.Dyck().sample, device=DEVICE)
    yield Case("a pass of a 2x64 LSTM", "sequences", (16, 160), lstm, lambda n: sample(n).inputs)


def garg_folder(folder, models):
    """A run in the layout of dtsip/in-context-learning."""
    parts = {"_backbone": models.gpt2.transformer, "_read_in": torch.nn.Linear(5, models.width)}
    whole = torch.nn.ModuleDict(parts | {"_read_out": torch.nn.Linear(models.width, 1)})
    folder.mkdir()
    torch.save({"model_state_dict": whole.state_dict()}, folder / "state.pt")
    model = {"family": "gpt2", "n_dims": 5, "n_positions": models.length // 2}
    model |= {"n_embd": models.width, "n_layer": models.layers, "n_head": models.heads}
    training = {"task": "linear_regression", "task_kwargs": {}, "data": "gaussian"}
    training["curriculum"] = {"dims": {"end": 5}, "points": {"end": 11}}
    (folder / "config.yaml").write_text(yaml.dump({"model": model, "training": training}))
    return folder


def storage(folder):
    logging.disable_progress_bar()
    ids = torch.arange(16)[None]
    for each in SHAPES.values():
        each.run.outputs(ids)  # builds it, before anything is timed
    shaped = partial(Case, unit="", sizes=tuple(SHAPES), data=SHAPES.get)

    def saved(shape):
        SHAPES[shape].run.save(folder / shape, overwrite=True)
        SHAPES[shape].gpt2.save_pretrained(folder / f"{shape}-gpt2")
        return folder / shape, folder / f"{shape}-gpt2"

    def same_logits(ours, theirs):
        close(ours(ids), theirs(ids).logits)

    yield shaped("Transformer", ours=lambda each: ip.Transformer(each.run.model.config))
    yield shaped("untrained", ours=lambda each: each.run.untrained())
    yield shaped("to_bridge", ours=lambda each: each.run.model.to_bridge())
    yield shaped(
        "save",
        ours=lambda each: each.run.save(folder / "ours", overwrite=True),
        baseline="Hugging Face",
        theirs=lambda each: each.gpt2.save_pretrained(folder / "theirs"),
        agree=lambda path, _: same_logits(
            ip.load(path).model, GPT2LMHeadModel.from_pretrained(folder / "theirs")
        ),
    )
    opened = partial(
        shaped,
        data=saved,
        baseline="Hugging Face",
        theirs=lambda paths: GPT2LMHeadModel.from_pretrained(paths[1]),
        agree=same_logits,
    )
    yield opened("load", ours=lambda paths: ip.load(paths[0]).model)
    yield opened("import_model, a GPT-2 folder", ours=lambda paths: ip.import_model(paths[1]))

    def checkpoint(shape):
        torch.save(SHAPES[shape].run.model.state_dict(), folder / "old.pt")
        return folder / "old.pt"

    old = partial(ip.import_model, act_fn="gelu", attention_dir="causal")
    yield shaped("import_model, a HookedTransformer checkpoint", ours=old, data=checkpoint)
    yield shaped(
        "import_run",
        ours=ip.import_run,
        data=lambda shape: garg_folder(folder / f"{shape}-garg", SHAPES[shape]),
    )
    yield Case("zoo", "models", (len(ip.zoo()),), lambda _: ip.zoo())

    dyck = zoo("dyck")

    def stored(batch):  # in a new folder each time, since an equal recording would be reused
        path = Path(tempfile.mkdtemp(dir=folder), "recording")
        ip.record(dyck, batch, "blocks.*.hook_resid_post", to=path)
        return path

    yield Case("record, to disk, dyck", "sequences", (24, 240), stored, dyck.task.sample)
    yield Case(
        "open_recording, the same",
        "sequences",
        (24, 240),
        lambda path: ip.open_recording(path, dyck),
        lambda n: stored(dyck.task.sample(n)),
    )


def training():
    """With everything around the steps, such as the final scores."""
    task, model = ip.tasks.Dyck(length=16), {"n_layers": 1, "d_model": 16}
    train = partial(ip.train, task, model, batch_size=16, progress=False)
    yield Case("train, 1x16", "steps", (20, 200), lambda steps: train(steps=steps))
    retrain = partial(ip.retrain, "linear-attention", progress=False)
    yield Case("retrain, linear-attention", "steps", (10, 100), lambda steps: retrain(steps=steps))


def run():
    with torch.no_grad():
        yield from measure(passes(Models(), (1, 16, 160)))
        yield from measure(passes(Models(**UNTUNED), (1, 10)))
        yield from measure(generation())
    with tempfile.TemporaryDirectory() as folder:
        yield from measure(storage(Path(folder)))
    yield from measure(training())
