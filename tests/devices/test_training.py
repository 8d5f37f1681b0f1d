import pytest
import torch

import interp as ip
from interp.core.devices import no_waiting
from interp.core.seeds import stream
from interp.training import graph
from interp.training.loop import Loop
from interp.training.optimizer import Optimizer
from interp.training.train import fresh_run
from tests.devices.tasks import ON_DEVICE, ON_HOST, TASKS
from tests.training.test_train import SMALL, Majority, interrupt, on_call
from tests.views.awkward import Bare

pytestmark = pytest.mark.filterwarnings("error::UserWarning:interp")
MODELS = {
    "rotary": {"positions": "rotary", "normalization_type": "RMS"},
    "linear": {"attention": "linear", "positions": "sinusoidal"},
    "kernel": {"attention": "kernel", "positions": "scalar", "normalization_type": "LN"},
    "window": {"window": 4, "tied": True, "n_layers": 2},
    "both ways": {"attention_dir": "bidirectional", "window": 4},
    "lstm": {"architecture": "lstm"},
    "gru": {"architecture": "gru"},
}
LONG = Majority(length=70)  # enough for attention to work in chunks


def train(task=Majority(), model=SMALL, **settings):  # noqa: B008
    defaults = {"steps": 7, "batch_size": 4, "precision": "fp32", "progress": False}
    return ip.train(task, model, **defaults | settings)


def step_without_waiting(task, model=SMALL, seeds=1, **settings):
    """The second step of training: the first may put tables on the device."""
    settings = {"batch_size": 2, "weight_decay": 0.1, **settings}
    loop = Loop(*(fresh_run(task, model, None, seed, settings).to("cuda") for seed in range(seeds)))
    loop.stepper.model.train()
    loop.advance()
    with no_waiting():
        loop.advance()
    assert loop.losses.is_cuda and loop.losses[:, :2].isfinite().all()


@pytest.fixture
def replays(monkeypatch):
    calls, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: calls.append(replay(g)))
    return calls


def test_every_built_in_task_is_listed():
    assert {type(task) for task in TASKS.values()} == {*ip.tasks.BUILT_IN.values()}
    assert [name for name, task in TASKS.items() if task.draws_on_host] == [*ON_HOST]


@pytest.mark.parametrize("name", TASKS)
def test_no_task_makes_a_step_wait(name):
    batch = TASKS[name].draw(3, stream(0, device="cuda"))
    assert all(tensor.is_cuda for tensor in batch.tensors().values())
    step_without_waiting(TASKS[name], {"n_layers": 1} if name == "paired" else SMALL)


@pytest.mark.parametrize("name", MODELS)
def test_no_model_makes_a_step_wait(name):
    step_without_waiting(LONG, SMALL | MODELS[name], optimizer="adamw")


@pytest.mark.parametrize(
    "task, model", [("dyck", "rotary"), ("balanced", "both ways"), ("whole", "kernel")]
)
def test_seeds_that_train_together_do_not_wait(task, model):
    step_without_waiting(TASKS[task], SMALL | MODELS[model], seeds=2, position_shift=2)


@pytest.mark.parametrize(
    "fault, message",
    [
        (lambda outputs: outputs * torch.ones(2), "same device"),
        (lambda outputs: outputs / outputs.std().item(), "synchronizing"),
        (lambda outputs: outputs * torch.ones(2).cuda(), "synchronizing"),
    ],
)
def test_a_planted_fault_is_caught(fault, message):
    class Faulty(Majority):
        def loss(self, outputs, batch):
            return super().loss(fault(outputs), batch)

    with pytest.raises(RuntimeError, match=message):
        step_without_waiting(Faulty())


@pytest.mark.parametrize(
    "task, model, settings",
    [
        ("dyck", {}, {"position_shift": 2, "weight_decay": 0.1}),
        ("balanced", MODELS["both ways"], {"optimizer": "adamw", "precision": "bf16"}),
        ("linear", MODELS["lstm"], {}),
    ],
)
def test_a_graph_takes_the_same_steps_as_eager_training(
    task, model, settings, replays, monkeypatch
):
    graphed = train(ON_DEVICE[task], SMALL | model, **settings)
    monkeypatch.setattr(graph, "EAGER_STEPS", 100)
    eager = train(ON_DEVICE[task], SMALL | model, **settings)
    assert len(replays) == 4 and graphed.model.device.type == "cuda"
    torch.testing.assert_close(graphed.losses, eager.losses, atol=3e-3, rtol=3e-3)


def test_a_sweep_of_seeds_in_one_graph_equals_separate_runs(replays, tmp_path):
    settings = {"steps": 7, "batch_size": 4, "precision": "fp32", "optimizer": "adamw"}
    options = {"out": tmp_path, "workers": 0, "together": True, "progress": False}
    runs = ip.sweep(Majority(), {"seed": [0, 1]}, model=SMALL, **options, **settings)
    assert len(replays) == 4
    alone = train(seed=1, **settings)
    torch.testing.assert_close(runs.run(seed=1).losses, alone.losses, atol=1e-3, rtol=1e-3)
    assert len(runs.map(lambda run: run.model.W_U.norm()).values) == 2


def test_each_stage_of_a_curriculum_gets_its_graph(replays):
    run = train(steps=10, curriculum=ip.Curriculum({"length": 3}, 2, every=5, above=0))
    assert run.promotions == [5] and len(replays) == 4


def test_lengths_that_come_and_go_cause_few_captures():
    replayer, captures = graph.Replayer(torch.device("cuda")), []
    batches = {length: Majority(length=length).sample(1, device="cuda") for length in (2, 3)}
    for length in ([2] * 5 + [3] * 4) * 5:
        if replayer.due(batches[length]):
            captures.append(length)
            assert replayer.capture(batches[length], lambda batch: batch.inputs + 1, len)
    assert captures == [2, 3]


class Checking(Majority):
    def loss(self, outputs, batch):
        assert outputs[batch.mask].isfinite().all()
        return super().loss(outputs, batch)


@pytest.mark.parametrize("task", [Checking(), Majority()], ids=["rehearsal", "capture"])
def test_a_failed_capture_costs_no_step(task, replays, monkeypatch):
    wanted = train(optimizer="adamw")
    replays.clear()
    stream_before, step = torch.cuda.current_stream(), Optimizer.step
    monkeypatch.setattr(Optimizer, "step", lambda *args: (step(*args), args[0].lr.item()))
    with pytest.warns(UserWarning, match="without a CUDA graph"):
        run = train(task, optimizer="adamw")
    assert not replays and torch.cuda.current_stream() == stream_before
    torch.testing.assert_close(run.losses, wanted.losses, atol=1e-3, rtol=1e-3)


def test_hooks_fire_at_every_step():
    run, calls = fresh_run(Majority(), SMALL, None, 0, {"steps": 6, "batch_size": 2}), []
    run.to("cuda").model.add_hook("hook_embed", lambda x, hook: calls.append(len(x)))
    run.resume(progress=False)
    assert calls.count(2) == 6


def test_a_task_written_for_the_cpu_still_trains():
    with pytest.warns(UserWarning, match="Bare.draw does not work on the GPU"):
        run = train(Bare(), position_shift=1)
    assert run.finished and run.model.device.type == "cuda"


@pytest.mark.parametrize("first, second", [("cuda", "cpu"), ("cpu", "cuda")])
def test_a_run_stops_on_one_device_and_ends_on_the_other(first, second, tmp_path, monkeypatch):
    on_call(monkeypatch, Loop, "advance", 5, interrupt)
    with pytest.warns(UserWarning, match="interrupted at step 4"):
        train(out=tmp_path, device=first, checkpoints=(2, 6))
    run = train(out=tmp_path, device=second, checkpoints=(2, 6), resume=True)
    assert run.finished and run.at(2).model.device.type == second
    again = ip.load(tmp_path, Majority, device=first)
    assert again.evaluate().metrics["loss"] == pytest.approx(run.scores["loss"], abs=1e-3)


def test_divergence_in_a_graph_keeps_the_last_good_weights():
    with pytest.raises(ip.TrainingDiverged) as caught:
        train(ON_DEVICE["linear"], lr=1e30)
    assert all(weight.isfinite().all() for weight in caught.value.run.model.parameters())


def test_a_gpu_that_is_not_there_is_named():
    with pytest.raises(ValueError, match="There is no device cuda:99"):
        train(device="cuda:99")
