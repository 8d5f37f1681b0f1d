"""Recording chosen sites, against TransformerLens and nnsight with the same weights."""

from functools import partial

import torch

import interp as ip
from benchmarks.baselines import UNTUNED, Models, contest
from benchmarks.cases import DEVICE, close


def streams(model, inputs, layers):
    with model.trace(inputs) as tracer:
        found = [model.transformer.h[layer].output for layer in layers].save()
        tracer.stop()
    return found


def patterns(model, inputs, layers):
    with model.trace(inputs) as tracer:
        found = [model.transformer.h[layer].attn.output[1] for layer in layers].save()
        tracer.stop()
    return found


def rows(models, n, target):
    batch, every = models.run.task.sample(n, device=DEVICE), range(models.layers)
    choices = {
        "every stream": ("hook_resid_post", every, streams),
        "the first stream": ("hook_resid_post", every[:1], streams),
        "the last pattern": ("attn.hook_pattern", every[-1:], patterns),
    }
    for name, (hook, layers, trace) in choices.items():
        sites = [f"blocks.{layer}.{hook}" for layer in layers]

        def cached(sites=sites):
            _, cache = models.native.run_with_cache(batch.inputs, names_filter=sites)
            return [cache[site] for site in sites]

        traced = models.traced(patterns=trace is patterns)
        yield from contest(
            {f"record {name}, {models}, batch {n}": partial(ip.record, models.run, batch, sites)},
            {
                "TransformerLens, names_filter": cached,
                "nnsight, stopping early": partial(trace, traced, batch.inputs, layers),
            },
            lambda ours, theirs: close(list(ours.values()), theirs, atol=1e-4),
            target,
            seconds=0.4 if n == 1 else 1,
            most=51,
        )


@torch.no_grad()
def run():
    for models, sizes in [(Models(), {512: 2, 1: 5}), (Models(**UNTUNED), {16: 2, 1: 5})]:
        for n, target in sizes.items():
            yield from rows(models, n, target)
