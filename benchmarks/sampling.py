"""Drawing a batch with its hidden variables, beside a whole training step on it.

The target ratio of 10 means that sampling takes under a tenth of the step.
"""

import interp as ip
from benchmarks.cases import DEVICE
from benchmarks.timing import race, row
from interp.core.seeds import stream
from interp.tasks import PCFG, Automaton, Balanced, Dyck, HMMMixture, Induction, ModularAddition
from interp.training.loop import Loop
from interp.training.train import fresh_run

BATCH_SIZE = {100: 32, 1000: 8}


def tasks(length):
    return {
        "Dyck": Dyck(length=length),
        "whole Dyck strings": Dyck(length=length, complete=True),
        "Balanced": Balanced(length=length),
        "gridworld": Automaton("gridworld-9", length),
        "S5": Automaton("S5", length),
        "weighted parity with a scratchpad": Automaton(
            "parity", length // 2, weights=(1, 3), scratchpad=True
        ),
        "legal brackets": Automaton("dyck-2-4", length, legal="balanced-2-4"),
        "Tomita membership": Automaton("tomita-3", length, "membership"),
        "Induction": Induction(length=length),
        "HMMMixture": HMMMixture(length=length),
    }


def measure(name, task, size):
    loop = Loop(fresh_run(task, settings={"batch_size": size}).to(DEVICE))
    loop.stepper.model.train()

    def draw():  # the batch of the step just taken, since batches can differ in length
        return task.draw(size, stream(0, "train", loop.step - 1, device=DEVICE))

    step, sampling = race(loop.advance, draw, rounds=3)
    if not isinstance(task, HMMMixture | PCFG):  # whose inputs leave some variables open
        batch = draw()
        again = task.annotate(batch.inputs, batch.real)
        assert all(value.equal(again.latents[name]) for name, value in batch.latents.items())
    return row(f"Sampling {name}", "a training step", step, sampling, target=10)


def run():
    for length, size in BATCH_SIZE.items():
        for name, task in tasks(length).items():
            yield measure(f"{name}, {size} x {length:,}", task, size)
    for task in (ModularAddition(), PCFG()):
        size = ip.Recipe(**task.default_recipe()).batch_size
        yield measure(f"{type(task).__name__}, batch {size}", task, size)
