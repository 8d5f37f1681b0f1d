"""Everything that is stored in a folder, in an old and a new edition."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

import interp as ip
from interp.activations.store import Recording
from interp.analysis.probes.fit import Readout

V1 = Path(__file__).parents[1] / "fixtures" / "v1"
TASK = ip.tasks.Automaton("flipflop", length=8)
MODEL = {"n_layers": 1, "d_model": 8, "n_heads": 2}
SITE = "blocks.0.hook_resid_post"
OLD, NEW = 0, 1
FEW_SAMPLES = 512, *ip.Run.sample.__defaults__[1:]


def train(**settings):
    usual = {"steps": 6, "batch_size": 4, "progress": False, "device": "cpu"}
    return ip.train(TASK, MODEL, **usual | settings)


@functools.cache
def trained(edition):
    return train(seed=edition)


def contents(run):
    """All of a run, in a form that compares."""
    weights = {"now": run.model.weights(), **run.checkpoints}
    plain = {at: {name: t.tolist() for name, t in each.items()} for at, each in weights.items()}
    return plain, run.losses.tolist(), run.seed, run.scores, getattr(run, "circuit", None)


def built(edition):
    return (ip.built.flipflop(TASK), ip.built.counter(ip.tasks.Automaton("parity", 8)))[edition]


def record(edition, folder):
    ip.record(trained(edition), TASK.sample(64), [SITE, "hook_embed"], to=folder, overwrite=True)


def probe(edition):
    readout = Readout(torch.full((8, 64), float(edition)), torch.zeros(64))
    return ip.FittedProbe(ip.Site(SITE), readout, f"variable {edition}", "real", "0" * 64)


class Thing(NamedTuple):
    write: Callable[[int, Path], object]
    read: Callable[[Path], object]
    card: str


THINGS = {
    "run": Thing(
        lambda edition, folder: trained(edition).save(folder, overwrite=True),
        lambda folder: contents(ip.load(folder, device="cpu")),
        "run.json",
    ),
    "hand-built run": Thing(
        lambda edition, folder: built(edition).save(folder, overwrite=True),
        lambda folder: contents(ip.built.load(folder, device="cpu")),
        "run.json",
    ),
    "recording": Thing(
        record,
        lambda folder: [values.tolist() for values in Recording(folder).values()],
        "recording.json",
    ),
    "probe": Thing(
        lambda edition, folder: probe(edition).save(folder, overwrite=True),
        lambda folder: ((p := ip.FittedProbe.load(folder)).variable, p.readout.weight.tolist()),
        "probe.json",
    ),
}


def files(folder):
    """Every file and folder with its content, the lock apart."""
    paths = (path for path in folder.rglob("*") if path.name != ".lock")
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in paths}
