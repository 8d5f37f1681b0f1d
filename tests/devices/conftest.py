"""Every test here runs on the GPU if there is one, and otherwise on a simulated one."""

import contextlib

import pytest
import torch

from interp.training.run import Run
from tests.devices.simulated import simulated_gpu


@pytest.fixture(autouse=True)
def gpu():
    with contextlib.nullcontext() if torch.cuda.is_available() else simulated_gpu():
        yield


@pytest.fixture(autouse=True)
def quick_scores(monkeypatch):
    monkeypatch.setattr(Run.sample, "__defaults__", (512, 0, 64))
