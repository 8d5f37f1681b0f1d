"""What the parent of the tests' child processes does once, so that none of them has to."""

import gc
import os

import pytest  # noqa: F401
from tqdm import tqdm

import interp as ip
from tests.faults.things import FEW_SAMPLES


def warm_up():
    tqdm.monitor_interval = 0  # a thread would not survive a fork
    ip.Run.sample.__defaults__ = FEW_SAMPLES
    for name in ip.__all__:
        getattr(ip, name)
    ip.train(ip.tasks.Automaton("parity", 4), {"d_model": 8}, steps=1, progress=False)
    gc.freeze()


if os.getenv("INTERP_WARM_UP"):  # and not when pytest looks here for doctests
    warm_up()
