"""A training step, sampling included, against TransformerLens's native model and GPT-2.

Both baselines use torch's fused AdamW. Muon's step is also set against torch's own Muon.
"""

import torch
import torch.nn.functional as F

import interp as ip
from benchmarks.convergence import GPT2
from benchmarks.timing import race, row
from interp.core.devices import has_bf16, pick
from interp.training.loop import Loop
from interp.training.train import fresh_run

# layers, width, heads, batch, length; nothing was tuned on the other sizes
SIZES = [(2, 64, 4, 32, 128), (4, 128, 4, 32, 128), (12, 256, 8, 16, 82)]
OTHER_SIZES = [(2, 30, 1, 4, 1000), (3, 64, 4, 1, 24), (6, 96, 6, 96, 40)]


def ours(task, config, batch, device, **settings):
    run = fresh_run(task, config, settings={"batch_size": batch, "steps": 10**5, **settings})
    run.to(device).model.train()
    return Loop(run).advance


def native(run):
    model, sample = (
        run.model.to_bridge().train(),
        run.task.sample(2, device=run.model.device).inputs,
    )
    torch.testing.assert_close(model(sample), run.model(sample), atol=1e-3, rtol=1e-3)
    return model


def theirs(model, task, batch, mixed=False, muon=False):
    matrices = [w for w in model.blocks.parameters() if w.ndim == 2] if muon else []
    rest = [w for w in model.parameters() if not any(w is each for each in matrices)]
    optimizers = [torch.optim.AdamW(rest, lr=1e-3, fused=True)]
    optimizers += [torch.optim.Muon(matrices, lr=1e-3)] if muon else []
    rng = torch.Generator(rest[0].device).manual_seed(0)

    def step():
        data = task.draw(batch, rng)
        with torch.autocast(rng.device.type, torch.bfloat16, enabled=mixed):
            logits = model(data.inputs)
        F.cross_entropy(logits.flatten(0, 1).float(), data.targets.flatten()).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()

    return step


def product_rate(device, dtype):
    """Operations a second in a large matrix product."""
    size = 8192 if device.type == "cuda" else 1536
    matrix = torch.randn(size, size, device=device, dtype=dtype)
    return 2 * size**3 / race(lambda: matrix @ matrix, rounds=5)[0]


def operations(layers, width, batch, length):
    """In the products of the blocks, forward and back. Causal attention needs half of its own."""
    return 3 * batch * length * layers * (24 * width**2 + 2 * length * width)


def measure(size, device, rates, rounds):
    layers, width, heads, batch, length = size
    task, config = ip.tasks.Dyck(length=length), ip.ModelConfig(layers, width, heads)
    subject, best = fresh_run(task, config).to(device), [*rates][-1]
    gpt2 = GPT2(subject.model.config).to(device)
    baselines = {
        "TransformerLens, fp32": theirs(native(subject), task, batch),
        f"Hugging Face GPT-2, {best}": theirs(gpt2, task, batch, best == "bf16"),
    }
    if best == "bf16":  # torch's Muon works in bfloat16, which other hardware only emulates
        baselines["TransformerLens, autocast"] = theirs(native(subject), task, batch, True)
        baselines["the same with Muon"] = theirs(native(subject), task, batch, True, True)
    own = {
        (optimizer, p): ours(task, config, batch, device, optimizer=optimizer, precision=p)
        for optimizer in ("adamw", "muon")
        for p in rates
    }
    steps, repeats = baselines | own, 10 if device.type == "cuda" else 1
    laps = [lambda step=step: [step() for _ in range(repeats)] for step in steps.values()]
    times = dict(zip(steps, race(*laps, rounds=rounds, warmup=2), strict=True))
    for optimizer, p in own:
        target = {"fp32": 1.5, "bf16": 2.5}[p] if size in SIZES else 1
        share = repeats * operations(layers, width, batch, length) / times[optimizer, p] / rates[p]
        work = f"step, {layers}x{width}, {batch} x {length} tokens, {p}, {optimizer}"
        work += f", {repeats} times" * (repeats > 1)
        for index, name in enumerate(baselines):
            if index == 0 or (p == best and ("Muon" in name) == (optimizer == "muon")):
                line = row(work, name, times[name], times[optimizer, p], None if index else target)
                yield line | {
                    "share of the product rate": f"{share:.0%} of {rates[p] / 1e9:,.0f} G/s"
                }


def run(sizes=SIZES + OTHER_SIZES, rounds=7):
    device = pick()
    kinds = {"fp32": torch.float32} | ({"bf16": torch.bfloat16} if has_bf16(device) else {})
    rates = {name: product_rate(device, dtype) for name, dtype in kinds.items()}
    return [line for size in sizes for line in measure(size, device, rates, rounds)]
