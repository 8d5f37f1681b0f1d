"""Patching sweeps against TransformerLens's own, and against batched ones under nnsight."""

import contextlib
import io
from functools import partial

import torch
from transformer_lens import patching

import interp as ip
from benchmarks.baselines import UNTUNED, Models, contest
from benchmarks.cases import DEVICE, close

TOKENS = 2**12 if DEVICE.type == "cpu" else 2**19  # in one pass under nnsight
SWEEPS = {
    "resid": (patching.get_act_patch_resid_pre, "hook_resid_pre"),
    "heads": (patching.get_act_patch_attn_head_out_all_pos, "hook_z"),
}
TARGETS = {
    ("resid", "one token differs"): 15,
    ("resid", "all tokens differ"): 4,
    ("heads", "one token differs"): 3,
    ("heads", "all tokens differ"): 3,
}


def _pairs(n, length, differ):
    clean = torch.randint(16, (n, length), generator=torch.Generator().manual_seed(0)).to(DEVICE)
    corrupt = clean.clone()
    where = slice(None) if differ == "all tokens differ" else length // 2
    corrupt[:, where] = (clean[:, where] + 1) % 16
    return ip.Pairs(clean, corrupt, torch.zeros(n).long(), torch.ones(n).long())


def _difference(outputs):
    return outputs[:, -1, 0] - outputs[:, -1, 1]


def _whole_outputs(outputs):
    """The same number, from a metric that takes in every position."""
    return _difference(outputs.log_softmax(2))


def with_lens(native, pairs, over):
    sweep, hook = SWEEPS[over]
    _, cache = native.run_with_cache(pairs.clean, names_filter=lambda name: name.endswith(hook))
    with contextlib.redirect_stderr(io.StringIO()):  # its progress bar
        return sweep(native, pairs.corrupt, cache, lambda outputs: _difference(outputs).mean())


def with_nnsight(model, heads, pairs, over):
    """Many patches share a pass, as copies of the batch, which one assignment edits."""
    n, length = pairs.clean.shape
    blocks = model.transformer.h
    places = [block if over == "resid" else block.attn.c_proj for block in blocks]
    with model.trace(pairs.clean) as tracer:
        sources = [place.input for place in places].save()
        tracer.stop()
    cells = torch.eye(length if over == "resid" else heads, dtype=torch.bool, device=DEVICE)
    if over == "resid":
        masks = cells[:, None, :, None]
    else:
        masks = cells.repeat_interleave(sources[0].shape[2] // heads, 1)[:, None, None]
    values = []
    for place, source in zip(places, sources, strict=True):
        for mask in masks.split(max(1, TOKENS // (n * length))):
            with model.trace(pairs.corrupt.repeat(len(mask), 1), logits_to_keep=1):
                place.input = source.where(mask, place.input.unflatten(0, (-1, n))).flatten(0, 1)
                logits = model.lm_head.output.save()
            values.append(_difference(logits).view(-1, n).mean(1))
    return torch.cat(values).view(len(places), -1)


def rows(models, n, over, differ):
    pairs, work = _pairs(n, models.length, differ), f"{over}, {models}, batch {n}, {differ}"

    def ours(metric):
        return ip.patch(models.run, pairs, over, metric).values

    yield from contest(
        {
            f"{work}, one position read": partial(ours, _difference),
            f"{work}, every position read": partial(ours, _whole_outputs),
        },
        {
            "TransformerLens": partial(with_lens, models.native, pairs, over),
            "nnsight, batched": partial(with_nnsight, models.traced(), models.heads, pairs, over),
        },
        partial(close, atol=1e-4),
        TARGETS[over, differ],
    )


@torch.no_grad()
def run():
    usual = Models()
    for over, differ in TARGETS:
        for n in (1, 32):
            yield from rows(usual, n, over, differ)
    # TransformerLens takes most of a minute over the stream at the full length.
    for over, length in {"resid": 250, "heads": 1000}.items():
        yield from rows(Models(**UNTUNED | {"length": length}), 1, over, "all tokens differ")
