import math
import os
import signal
import subprocess
import sys

import pytest
import torch

import interp as ip
from interp.training.optimizer import Optimizer

TASK = ip.tasks.Automaton("flipflop", length=12)
SMALL = {"n_layers": 1, "d_model": 16, "n_heads": 2}


def train(task=TASK, model=SMALL, **settings):
    defaults = {"steps": 120, "batch_size": 8, "progress": False, "device": "cpu"}
    return ip.train(task, model, **defaults | settings)


def same(one, other):
    torch.testing.assert_close(one.model.weights(), other.model.weights(), atol=0, rtol=0)
    assert one.history.equals(other.history)


class Majority(ip.Task):
    length: int = 9
    vocabulary = ("no", "yes")
    variables = {"lead": ip.Variable("real")}  # noqa: RUF012

    def draw(self, n, rng):
        votes = torch.randint(2, (n, self.length), generator=rng, device=rng.device)
        lead = (2 * votes - 1).cumsum(1)
        return ip.Batch(votes, (lead > 0).long(), latents={"lead": lead})


def on_call(monkeypatch, owner, method, number, action):
    """Run `action` just before the given call of a method."""
    original, calls = getattr(owner, method), []

    def wrapped(*args, **kwargs):
        calls.append(None)
        if len(calls) == number:
            action(*args)
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, method, wrapped)


def alone(model):
    return {name: parameter.detach()[None] for name, parameter in model.named_parameters()}


def interrupt(*_):
    os.kill(os.getpid(), signal.SIGINT)


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_model_learns(optimizer, precision):
    run = train(optimizer=optimizer, precision=precision, steps=200, batch_size=32)
    assert run.scores["accuracy"] > 0.85 > 0.6 > run.untrained().evaluate().metrics["accuracy"]
    assert not run.model.training


@pytest.mark.parametrize("architecture", ["rnn", "gru", "lstm"])
def test_recurrent_models_train_record_and_probe(architecture, tmp_path):
    task = ip.tasks.Automaton("parity", length=12)
    train(task, {**SMALL, "architecture": architecture}, steps=250, batch_size=32, out=tmp_path)
    run = ip.load(tmp_path)
    assert run.evaluate(task.replace(length=40).sample(64)).metrics["accuracy"] > 0.95
    assert ip.probe(run, "state", max_rows=3000).table["score"].iloc[-1] > 0.99


def test_a_users_task_goes_through_every_tool(tmp_path):
    run = train(Majority(), steps=200, batch_size=32, out=tmp_path)
    assert run.scores["accuracy"] > 0.95
    assert ip.probe(run, "lead", max_rows=4000).table["beats_controls"].iloc[-1]
    assert ip.attention(run, "yes no no").tokens == ["yes", "no", "no"]
    with pytest.raises(ValueError, match="task=Majority"):
        ip.load(tmp_path)
    with pytest.raises(ValueError, match="length"):
        ip.load(tmp_path, Majority(length=5))
    same(ip.load(tmp_path, Majority, device="cpu"), run)


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_the_optimizer_follows_torchs(optimizer):
    rng = torch.Generator().manual_seed(0)
    ours = ip.Transformer(ip.ModelConfig(**SMALL, d_vocab=3, n_ctx=4))
    recipe = ip.Recipe(optimizer=optimizer, weight_decay=0.1, clip=None)
    stepper = Optimizer(alone(ours), recipe)
    stepper.lr.fill_(0.01)
    views = {  # as [output, input], which is what torch expects
        "blocks.0.mlp.W_in": lambda w: w.T,
        "blocks.0.mlp.W_out": lambda w: w.T,
        "blocks.0.attn.W_Q": lambda w: w.mT.flatten(0, 1),
        "blocks.0.attn.W_O": lambda w: w.flatten(0, 1).T,
    }
    start = {name: view(ours.weights()[name]) for name, view in views.items()}
    theirs = {name: torch.nn.Parameter(value.clone()) for name, value in start.items()}
    if optimizer == "muon":
        reference = torch.optim.Muon(theirs.values(), 0.01, weight_decay=0.1)
    else:
        reference = torch.optim.AdamW(theirs.values(), 0.01, recipe.betas, weight_decay=0.1)
    for _ in range(4):
        grads = {n: torch.randn(p.shape, generator=rng) for n, p in stepper.parameters.items()}
        for name, view in views.items():
            theirs[name].grad = view(grads[name][0]).clone()
        stepper.step(tuple(grads.values()))
        reference.step()
    for name, view in views.items():
        error = (view(ours.weights()[name]) - theirs[name]).norm()
        # Muon works in bfloat16, so two implementations differ by its rounding.
        assert error / (theirs[name] - start[name]).norm() < (0.06 if optimizer == "muon" else 1e-4)


def test_clipping_scales_the_gradient_that_both_methods_see():
    model = ip.Transformer(ip.ModelConfig(**SMALL, d_vocab=3, n_ctx=4))
    stepper = Optimizer(alone(model), ip.Recipe(clip=2.0, momentum=0.9))
    stepper.step(tuple(torch.ones_like(p) for p in stepper.parameters.values()))
    kept = [value for name, value in stepper.state.items() if name.startswith(("mean", "momentum"))]
    assert torch.nn.utils.get_total_norm(kept).item() == pytest.approx(0.1 * 2.0, rel=1e-4)


def test_one_seed_gives_the_same_weights_in_another_process(tmp_path):
    code = (
        f"import interp as ip; ip.train(ip.tasks.Automaton('flipflop', length=12), {SMALL}, "
        f"steps=120, batch_size=8, device='cpu', out={str(tmp_path)!r})"
    )
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)
    same(ip.load(tmp_path, device="cpu"), train())
    assert not train(seed=1).losses.equal(train().losses)


@pytest.mark.parametrize("during", [(ip.Transformer, "forward"), (Optimizer, "step")])
def test_an_interrupted_run_resumes_to_the_same_weights(during, monkeypatch, tmp_path):
    curriculum = ip.Curriculum({"length": 3}, stages=4, every=20, above=0.5)
    settings = {"curriculum": curriculum, "checkpoints": 4, "position_shift": 3}
    unbroken, handler = train(**settings), signal.getsignal(signal.SIGINT)
    on_call(monkeypatch, *during, 67, interrupt)
    with pytest.warns(UserWarning, match="interrupted"):
        stopped = train(**settings, out=tmp_path)
    assert 60 < stopped.step < 70
    assert signal.getsignal(signal.SIGINT) is handler
    resumed = train(**settings, out=tmp_path, resume=True)
    same(resumed, unbroken)
    assert list(resumed.checkpoints) == [1, 3, 11, 36]
    torch.testing.assert_close(ip.load(tmp_path).checkpoints, unbroken.checkpoints, atol=0, rtol=0)
    with pytest.raises(FileExistsError, match="later or different"):
        stopped.resume(progress=False)
    stopped.folder = None
    same(stopped.resume(progress=False), unbroken)


def test_a_nan_loss_stops_with_the_last_good_checkpoint(monkeypatch, tmp_path):
    on_call(monkeypatch, ip.Transformer, "forward", 170, lambda m, *_: m.W_U.data.fill_(math.nan))
    with pytest.raises(ip.TrainingDiverged, match=r"at step 170\. .* from step 100") as caught:
        train(steps=300, out=tmp_path)
    same(ip.load(tmp_path, device="cpu"), caught.value.run)
    same(caught.value.run.resume(progress=False), train(steps=300))


def test_a_curriculum_waits_for_its_score_and_says_if_it_fell_short():
    timed = train(curriculum=ip.Curriculum({"length": 4}, stages=3, every=30))
    assert timed.history["stage"].tolist() == [0] * 30 + [1] * 30 + [2] * 60
    with pytest.warns(UserWarning, match="only as far as .*length=4"):
        assert not train(curriculum=ip.Curriculum({"length": 4}, every=30, above=1.1)).promotions


def test_a_curriculum_over_dimensions_keeps_the_input_width():
    task = ip.tasks.LinearRegression(d=20, points=41)
    stage = ip.Curriculum({"d": 5, "points": 11}).task(task, 1).sample(2).inputs
    assert stage.shape == (2, 26, 20)
    assert stage.abs().sum((0, 1)).count_nonzero() == 6


def test_schedules_rise_hold_and_fall():
    recipe = ip.Recipe(steps=100, warmup=0.1, decay=0.4, schedule="cosine")
    assert [recipe.rate(s) for s in (0, 9, 59, 80)] == pytest.approx([0.1, 1, 1, 0.5])
    assert recipe.rate(99) < 0.01
    assert recipe.replace(decay=0, warmup=0).rate(99) == 1


def test_a_compiled_model_still_caches_and_ablates(monkeypatch):
    real = torch.compile  # the default backend needs a C++ compiler
    monkeypatch.setattr(torch, "compile", lambda m, **kw: real(m, backend="aot_eager", **kw))
    compiled, eager = (train(steps=5, compile=on, precision="fp32") for on in (True, False))
    x, zero = TASK.sample(2).inputs, [("blocks.0.attn.hook_z", lambda z, hook: 0 * z)]
    ablated = [run.model.run_with_hooks(x, fwd_hooks=zero) for run in (compiled, eager)]
    torch.testing.assert_close(*ablated, atol=1e-2, rtol=0)
    assert not torch.allclose(ablated[0], compiled.model(x), atol=1e-2)
    assert len(compiled.model.run_with_cache(x)[1]) == len(eager.model.run_with_cache(x)[1])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"step": 5}, "closest are: steps|Choose from: steps"),
        ({"n_layers": 5}, "setting of the model"),
        ({"steps": 0}, "steps"),
        ({"lr": math.nan}, "lr"),
        ({"resume": True}, "needs `out`"),
        ({"batch_size": 10**10}, "Lower batch_size"),
        ({"model": {"d_vocab": 99}}, "d_vocab=99"),
        ({"curriculum": ip.Curriculum({"width": 1})}, "width"),
        ({"task": ip.tasks.Dyck}, "Expected a task"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises((ValueError, TypeError, MemoryError), match=message):
        train(**settings)
