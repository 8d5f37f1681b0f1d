import math

import pytest
import torch

import interp as ip
from interp.analysis.llc import UnreliableEstimate
from interp.analysis.llc.landscape import landscape
from interp.training.train import fresh_run
from scripts.check_llc import CASES, make_power_sum, make_valley, quadratic

ORIGIN = torch.zeros(6)
QUICK = {"steps": 100}
TINY = {"n_layers": 1, "d_model": 8, "n_heads": 2}


def bowl(w):
    return w.square().sum()


@pytest.mark.parametrize(
    "name",
    [
        "quadratic, rank 5 of 20",
        "monomial (2,)",
        "monomial (1, 2)",
        "monomial (1, 1)",
        "reduced rank (5, 3, 5)",
        "reduced rank (2, 1, 6)",
    ],
)
def test_known_values_within_15_percent(name):
    """With more chains and fewer steps than the defaults, which scripts/check_llc.py runs."""
    case = CASES[name]
    steps = 1500 if name == "monomial (1, 2)" else 600
    found = ip.llc(case.loss, case.at, multiplicity=case.multiplicity, chains=64, steps=steps)
    assert found.estimate == pytest.approx(case.exact, rel=0.15)


def test_the_cases_have_the_published_values():
    assert [CASES[f"reduced rank (5, {h}, 5)"].exact for h in (3, 4)] == [6.5, 8]


def test_a_quadratic_is_exact_at_finite_n_beta_and_a_long_step():
    curvatures, n_beta, pull = torch.tensor([0.1, 1.0, 10.0]), 5.0, 8.0
    exact = float((n_beta * curvatures / (n_beta * curvatures + pull)).sum() / 2)
    settings = {"n_beta": n_beta, "localization": pull, "step_size": 0.05, "chains": 200}
    found = ip.llc(lambda w: curvatures @ (w - 3) ** 2 / 2 + 7, ORIGIN[:3] + 3, **settings, **QUICK)
    assert found.estimate == pytest.approx(exact, rel=0.03)  # the usual step gives 2.8 times this
    assert found.interval[0] < found.estimate < found.interval[1] < 1.1 * exact
    assert found.status == "scale-dependent"  # the limit is 1.5


@pytest.mark.parametrize("flat", [lambda w: 0 * w.sum() + 2, lambda w: torch.tensor(2.0)])
def test_a_flat_loss_gives_zero(flat):
    found = ip.llc(flat, ORIGIN, steps=20)
    assert (found.estimate, found.interval, found.status) == (0, (0, 0), "ok")


def test_rounding_is_not_taken_for_a_slope():
    found = ip.llc(lambda w: (w.sin() ** 2 + w.cos() ** 2).mean(), ORIGIN, **QUICK)
    assert found.estimate == pytest.approx(0, abs=0.01)


def test_linear_regression_on_minibatches_has_half_its_weights():
    xs = torch.randn(1000, 6, generator=torch.Generator().manual_seed(0))
    truth = torch.arange(6.0)
    data = {"data": (xs, xs @ truth), "batch_size": 100}
    found = ip.llc(lambda w, x, y: (x @ w - y).square().mean(), truth, **data, **QUICK)
    assert found.settings["n_beta"] == 1000 / math.log(1000)
    assert found.estimate == pytest.approx(3, rel=0.1)


def test_only_the_named_weights_move():
    at = {"a": torch.zeros(2, 2), "b": torch.zeros(9)}
    found = ip.llc(lambda w: bowl(w["a"]) + bowl(w["b"]), at, only="a", **QUICK)
    assert found.estimate == pytest.approx(2, rel=0.1)


@pytest.mark.parametrize(
    ("loss", "settings", "status"),
    [
        (bowl, {"step_size": 2.1e-6}, "diverged"),  # 5% beyond the stable limit
        (lambda w: w.add(1e-3).log().sum() * 0, {"step_size": 1.0}, "diverged"),
        (lambda w: bowl(w - 0.1), {}, "negative"),
        (lambda w: w[0] ** 2 - w[1] ** 2 + w[1] ** 4, {"settle": True}, "negative"),  # a saddle
    ],
)
def test_refusals(loss, settings, status):
    with pytest.raises(UnreliableEstimate, match=status) as refusal:
        ip.llc(loss, ORIGIN, **settings, **QUICK)
    kept = ip.llc(loss, ORIGIN, strict=False, **settings, **QUICK)
    assert kept.status == refusal.value.result.status == status
    assert kept.table[["llc", "low", "high"]].isna().all(axis=None)
    assert kept.plot().axes[0].get_title("right") == status


def test_minibatch_noise_that_swamps_the_estimate_is_refused():
    ys = 18 * torch.randn(200, 6, generator=torch.Generator().manual_seed(0))
    settings = {"data": ys - ys.mean(0), "batch_size": 20, "n_beta": 1, "step_size": 0.1}
    with pytest.raises(UnreliableEstimate, match="diverged") as refusal:
        ip.llc(lambda w, y: (w - y).square().sum(1).mean(), ORIGIN, **settings, **QUICK)
    assert refusal.value.result.traces.cut.double().mean() < 0.01  # the control alone shows it


def test_a_slope_is_reported_and_settle_removes_it():
    def tilted(w):
        return bowl(w - 0.005)

    plain, settled = (ip.llc(tilted, ORIGIN, n_beta=1e4, settle=s, **QUICK) for s in (False, True))
    assert plain.control == pytest.approx(-1.5, rel=0.01) and "on a slope" in plain.summary
    assert (plain.status, settled.status) == ("sloped", "ok") and plain.interval[1] > 3
    assert plain.estimate == pytest.approx(1.5, abs=0.3)
    assert settled.estimate == pytest.approx(3, rel=0.1)


def test_chains_that_have_not_arrived_are_flagged():
    assert ip.llc(bowl, ORIGIN, step_size=1e-10, **QUICK).status == "drifting"


@pytest.mark.parametrize(
    "case",
    [
        quadratic(torch.tensor([1e3, 1e-3, 1e-3, 1e-3]), flat=3),
        quadratic(torch.tensor([1.0, 1e-6, 1e-6, 1e-6])),  # γ confines these at the default nβ
        make_power_sum([2, 6]),
    ],
)
def test_soft_directions_are_counted(case):
    result = ip.llc(case.loss, case.at, steps=600)
    assert result.status == "ok"
    assert result.estimate == pytest.approx(case.exact, rel=0.07)


@pytest.mark.parametrize("batch_size", [None, 50])
@pytest.mark.parametrize(("softness", "status"), [(1e-4, "unmixed"), (0, "ok")])
def test_soft_directions_are_distinguished_from_flat_ones(softness, status, batch_size):
    """The step size is fixed, so there is no preconditioner and the loss traces look alike."""
    xs = torch.randn(100, 6, generator=torch.Generator().manual_seed(0))
    xs *= torch.tensor([1.0] + [softness] * 5).sqrt()
    settings = {"data": xs, "batch_size": batch_size, "n_beta": 1e6, "step_size": 4e-7}
    result = ip.llc(lambda w, x: (x @ w).square().mean(), ORIGIN, steps=300, **settings)
    assert result.estimate == pytest.approx(0.5, abs=0.12)
    assert result.status == status
    assert result.summary.startswith("Unreliable") == (status != "ok")
    assert (result.interval[1] > 2.5) == (softness > 0)  # the exact value is 3 or 0.5


@pytest.mark.parametrize("case", [CASES["monomial (1, 1)"], make_valley(1e-5, bend=3)])
def test_an_underestimate_is_not_ok(case):
    result = ip.llc(case.loss, case.at, steps=600)
    assert result.estimate < 0.9 * case.exact
    assert result.status in ("unmixed", "drifting")


def test_a_wide_interval_is_not_ok():
    assert ip.llc(bowl, ORIGIN, chains=2, steps=20).status == "imprecise"


def test_minibatch_noise_that_biases_the_estimate_is_not_ok():
    ys = 5 * torch.randn(200, 6, generator=torch.Generator().manual_seed(0))
    settings = {"data": ys - ys.mean(0), "batch_size": 20, "n_beta": 2, "step_size": 0.1}
    result = ip.llc(lambda w, y: (w - y).square().sum(1).mean(), ORIGIN, **settings, steps=200)
    assert result.status == "noisy"
    assert result.interval[0] < 2.4 < result.estimate  # 6 / 2 * nβh / (nβh + γ)


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
def test_gradient_modes_do_not_change_the_estimate(mode):
    def compute_estimates():
        scales, xs = torch.arange(1.0, 7), torch.eye(6)
        run = fresh_run(ip.tasks.LinearRegression(d=2, points=3), TINY)
        settings = {"chains": 2, "steps": 20, "step_size": 1e-4}
        function = (lambda w, x: bowl(scales * (x @ w)), torch.zeros(6))
        return [
            ip.llc(*function, data=xs, **settings).estimate,
            ip.llc_sweep(*function, data=xs, localization=1, **settings).table["llc"].item(),
            ip.llc(run, data=run.task.sample(4), only="blocks.*", settle=True, **settings).estimate,
        ]

    expected = compute_estimates()
    with mode():
        assert compute_estimates() == pytest.approx(expected)
        assert not torch.is_grad_enabled()


def test_nan_in_a_run_is_named():
    run = fresh_run(ip.tasks.LinearRegression(d=2, points=3), TINY)
    batch = run.task.sample(32)
    batch.inputs[29, 0, 0] = math.nan
    with pytest.raises(ValueError, match=r"inputs.*NaN"):
        ip.llc(run, data=batch, batch_size=4)
    run.model.W_U.data[0] = math.nan
    with pytest.raises(ValueError, match=r"W_U.*NaN"):
        ip.llc(run, only="blocks.*")


def test_seeds_and_together():
    def branching(w):
        return bowl(w) if w[0] > 0 else bowl(-w)

    small, state = {"chains": 2, "steps": 20}, torch.get_rng_state()
    with pytest.raises(RuntimeError, match="together=False"):
        ip.llc(branching, ORIGIN, **small)
    first, apart = ip.llc(bowl, ORIGIN, **small), ip.llc(branching, ORIGIN, together=False, **small)
    assert apart.estimate == pytest.approx(first.estimate, rel=1e-4)
    assert ip.llc(bowl, ORIGIN, seed=1, **small).estimate != first.estimate
    assert torch.equal(state, torch.get_rng_state())


def test_a_sweep_finds_the_plateau_and_marks_the_rest():
    sizes = [1e-10, 3e-7, 1e-6, 1e-5]
    sweep = ip.llc_sweep(bowl, ORIGIN, localization=[1, 2e6], step_size=sizes, **QUICK)
    line = sweep.table.loc[1e6, 1]
    assert line["status"].tolist() == ["drifting", "ok", "ok", "diverged"]
    assert line["stable"].tolist() == [False, True, True, False]
    assert sweep.table.loc[(1e6, 2e6, 3e-7), "llc"] == pytest.approx(1.5, rel=0.1)
    alone = ip.llc(bowl, ORIGIN, step_size=1e-6, **QUICK)
    assert sweep.cells[1e6, 1, 1e-6].estimate == pytest.approx(alone.estimate)
    assert [text.get_text() for text in sweep.plot().axes[0].texts].count("diverged") == 2


def test_the_default_sweep_brackets_the_stable_steps():
    table = ip.llc_sweep(bowl, ORIGIN, steps=400).table
    assert table.loc[table["stable"], "llc"].tolist() == pytest.approx([3] * 12, rel=0.15)
    assert (table["status"] == "diverged").sum() == 3


@pytest.mark.parametrize(
    ("task", "model"),
    [
        (ip.tasks.Dyck(k=2, length=8), {"n_layers": 2, "tied": True}),
        (ip.tasks.Automaton("flipflop", length=8), {"architecture": "lstm"}),
        (ip.tasks.LinearRegression(d=2, points=3), {}),
    ],
)
def test_a_runs_losses_and_gradients_are_its_models(task, model):
    run, batch = fresh_run(task, TINY | model), task.sample(8)
    before = run.model.weights()
    land = landscape(run, None, batch, 8, None, True, 0)
    points = land.start * torch.tensor([[1.0], [1.5]])
    losses, slopes = land(points, 0)
    assert ip.llc(run, data=batch, chains=2, steps=20, settle=True).estimate > 0
    assert all(torch.equal(value, before[name]) for name, value in run.model.weights().items())
    run.model.load_weights({name: 1.5 * value for name, value in before.items()})
    loss = task.loss(run.forward(batch), batch).mean()
    expected = torch.autograd.grad(loss, list(run.model.parameters()))
    torch.testing.assert_close(losses[1], loss.detach())
    torch.testing.assert_close(slopes[1], torch.cat([each.flatten() for each in expected]))


def test_over_training_the_start_is_a_gap_and_the_estimate_grows():
    run = ip.load("regression-stages")
    settings = {"data": run.task.sample(32), "batch_size": 16, "chains": 2, "steps": 30}
    settings |= {"localization": 1000, "step_size": 2e-4}
    curves = ip.over_checkpoints(
        run, lambda then: ip.llc(then, **settings), steps=[0, 400, 8000], errors="gap"
    )
    early, late = curves.curve("llc")
    assert "negative" in curves.gaps["the analysis", 0] and 0 < 2 * early < late
    assert curves.table.loc[8000, "llc low"] < late


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"subject": torch.nn.Identity()}, TypeError, "a Run or a loss function"),
        ({"at": None}, TypeError, "needs `at`"),
        ({"at": ORIGIN.long()}, TypeError, "real tensor"),
        ({"at": ORIGIN[:0]}, ValueError, "no weights"),
        ({"at": ORIGIN / 0}, ValueError, "finite"),
        ({"at": {"a": ORIGIN, "b": ORIGIN / 0}, "only": "a"}, ValueError, "'b' contains NaN"),
        ({"data": torch.tensor([0, 1, math.nan])}, ValueError, r"data\[0\] contains NaN in row 2"),
        ({"subject": lambda w: bowl(w).log()}, ValueError, "must be finite, but it is -inf"),
        ({"subject": torch.square}, ValueError, "no axes"),
        ({"subject": lambda w: bowl(w.detach())}, ValueError, "no gradient"),
        ({"subject": lambda w: bowl(w) + 1e6}, ValueError, "float64"),
        ({"only": "W_Q"}, ValueError, "no weight 'W_Q'"),
        ({"data": (ORIGIN, ORIGIN[:2])}, ValueError, "one length"),
        ({"batch_size": 4}, ValueError, "needs `data`"),
        ({"n_beta": 0}, ValueError, "n_beta"),
        ({"step_size": math.nan}, ValueError, "step_size"),
        ({"chains": 1}, ValueError, "chains"),
        ({"burn_in": 4000}, ValueError, "fewer than 10"),
        ({"multiplicity": 2, "n_beta": 1}, ValueError, "asymptotic"),
        ({"steps": 10**9}, ValueError, "at most"),
        ({"chains": 10**10}, MemoryError, "chains"),
    ],
)
@pytest.mark.parametrize("tool", [ip.llc, ip.llc_sweep])
def test_bad_input(tool, change, error, message):
    with pytest.raises(error, match=message):
        tool(**{"subject": bowl, "at": ORIGIN, **change})


@pytest.mark.parametrize("values", [[], "small", range(1, 10**9)])
def test_bad_grids(values):
    with pytest.raises(ValueError, match="1 to 12"):
        ip.llc_sweep(bowl, ORIGIN, localization=values)


def test_the_default_data_leaves_out_what_training_never_saw():
    run = fresh_run(ip.tasks.ModularAddition(p=5), TINY)
    batches = landscape(run, None, None, None, None, True, 0).batches
    assert not any(batch.latents["split"].any() for batch in batches)
