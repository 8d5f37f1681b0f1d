"""Files of format version 2, which every release must open."""

import torch

import interp as ip
from tests.faults.things import V1
from tests.fixtures.v2.write import SITE, TEXTS, Copy

V2 = V1.with_name("v2")


def test_a_run_of_a_user_task_and_its_recording():
    run = ip.load(V2 / "run", Copy, device="cpu")
    assert run.model.W_U.dtype == torch.float64 and run.scores["accuracy"] == 1
    recording = ip.open_recording(V2 / "recording", run, TEXTS)
    torch.testing.assert_close(dict(recording), ip.record(run, TEXTS, SITE))


def test_a_hand_built_run_of_a_built_in_task():
    run = ip.built.load(V2 / "built", device="cpu")
    assert len(run.circuit) == 3 and run.evaluate(run.task.sample(8)).metrics["accuracy"] == 1
