import pytest
import torch

import interp as ip
from interp import learners
from interp.training.train import fresh_run

TASK = ip.tasks.LinearRegression(d=4, points=9)
OSWALD = ip.tasks.LinearRegression(d=10, points=11, distribution="uniform")


@pytest.mark.parametrize(
    "model",
    [{}, {"positions": "rotary"}, {"attention": "linear"}, {"architecture": "lstm"}],
    ids=str,
)
def test_a_model_as_a_learner_gives_the_models_own_outputs(model):
    run = fresh_run(TASK, model)
    learner, batch = ip.icl.ModelLearner(run), TASK.sample(6)
    xs, ys = TASK.unpack(batch)
    expected = run.outputs(batch)[:, ::2, 0]
    torch.testing.assert_close(learner(xs, ys), expected, atol=1e-4, rtol=1e-4)
    together = learner.predict(xs[:, :5], ys[:, :5], xs[:, [2, 5, 0]])
    torch.testing.assert_close(together[:, 1], expected[:, 5], atol=1e-4, rtol=1e-4)


def test_curves_follow_the_closed_forms():
    found = ip.icl.curves(learners.OLS(), TASK, baselines=[learners.Averaging()], n=20_000)
    error = found.table["error"].sort_index()["standard"]
    for k in range(1, 9):
        assert error[learners.OLS().name, k] == pytest.approx(max(0, 1 - k / 4), abs=0.03)
        assert error[learners.Averaging().name, k] == pytest.approx(5 / k, rel=0.15)
    assert (found.table["low"] <= found.table["high"]).all()


def test_curves_cover_every_shift():
    found = ip.icl.curves(ip.load("regression"), shifts=list(ip.tasks.SHIFTS), n=128)
    assert list(found.table.index.unique("prompts")) == list(ip.tasks.SHIFTS)
    assert len(found.plot().axes) >= len(ip.tasks.SHIFTS)
    with pytest.raises(ValueError, match="from 0 to 10"):
        ip.icl.curves(ip.load("regression"), examples=[11])


def test_the_best_single_step_is_the_closed_form():
    assert ip.icl.best_gd(OSWALD, n=20_000).lr[0] == pytest.approx(6.0606, rel=0.02)


def test_layers_of_descent_resemble_their_own_step_counts():
    run = ip.built.gradient_descent(TASK.replace(points=13), steps=4, lr=0.1)
    table = ip.icl.layers(run, n=128).table
    assert table["GD steps"][[0, 1, 3]].tolist() == [1, 2, 4]  # 3 is not among the counts tried
    assert (table["GD"] > 0.99).all()
    assert (table["GD excess low"] > 0.01).all()
    assert table["error"].is_monotonic_decreasing


@pytest.mark.parametrize("layout", ["interleaved", "paired"])
def test_layers_find_no_resemblance_in_an_untrained_model(layout):
    model = fresh_run(TASK.replace(layout=layout), seed=1).model
    result = ip.icl.layers(ip.Run(model, TASK.replace(layout=layout), seed=2), n=128)
    assert (result.table["GD"] > 0.95).all()  # the raw similarity is high all the same
    assert result.table[["GD steps", "Newton steps"]].isna().all(axis=None)
    assert result.summary.count("No layer resembles") == 2
    for panel in result.plot().axes[:2]:
        assert panel.images[0].get_array().mask.all()
        assert len(panel.collections[0].get_offsets()) == 0


def test_summaries_claim_nothing_for_an_untrained_model():
    probes = ip.icl.probe_solution(fresh_run(TASK, {"n_layers": 1}), n=256)
    assert probes.summary.count("not above the controls") == 3
    products = ip.icl.weight_products(ip.load("linear-attention").untrained(), n=512)
    assert not products.matches_construction
    assert "rate" not in products.summary
    runs = [fresh_run(TASK.replace(noise=0.5, pool=2), {"n_layers": 1})]
    assert ip.icl.diversity(runs, n=128).summary.endswith("none.")


ANALYSES = {
    **{
        name: getattr(ip.icl, name)
        for name in ("compare", "curves", "layers", "probe_solution", "repeat", "scaling")
    },
    "weight_products": ip.icl.weight_products,
    "diversity": lambda run: ip.icl.diversity([run]),
    "side_by_side": ip.icl.side_by_side,
}


@pytest.mark.parametrize("name", ANALYSES)
def test_nan_weights_raise(name):
    run = ip.built.gradient_descent(TASK.replace(pool=2), steps=1, lr=0.3)
    run.model.blocks[0].attn.W_Q.data[0, 0, 0] = torch.nan
    with pytest.raises(ValueError, match=r"W_Q.*NaN"):
        ANALYSES[name](run)


class NanLabels(ip.tasks.Regression):
    def function(self, xs, rng):
        return xs.sum(2).sqrt()


@pytest.mark.parametrize("name", sorted(ANALYSES.keys() - {"diversity"}))
def test_nan_prompts_raise(name):
    run = ip.built.gradient_descent(NanLabels(d=2, points=4), steps=1, lr=0.3)
    with pytest.raises(ValueError, match=r"finite|NaN"):
        ANALYSES[name](run)


def test_a_learner_that_predicts_nan_raises():
    class Broken(learners.Learner):
        def _predict(self, xs, ys, queries):
            return queries.sum(2) * torch.nan

    for analysis in (ip.icl.compare, ip.icl.curves):
        with pytest.raises(ValueError, match="'Broken' predicts NaN"):
            analysis(Broken(), TASK)


def test_probes_find_the_solution_only_after_training():
    score = ip.icl.probe_solution(ip.load("regression"), n=2048).table["R²"].unstack()
    assert score.loc[("Xᵀy", "model")].max() > 0.7
    assert score.loc[("Xᵀy", "model"), 0] < 0.05
    assert score.loc[("Xᵀy", "untrained model")].max() < 0.3
    assert score.xs("shuffled labels", level="probe").abs().max(axis=None) < 0.05


def test_weight_products_undo_a_rescaling():
    run = ip.built.gradient_descent(OSWALD, steps=1, lr=6.06)
    with torch.no_grad():
        run.model.blocks[0].attn.W_Q.mul_(-4)
        run.model.blocks[0].attn.W_V.div_(-4)
    found = ip.icl.weight_products(run, n=4096)
    loss = found.table["loss"]
    assert found.matches_construction
    assert found.lr == pytest.approx([6.06], rel=1e-4)
    assert loss["halfway from trained to GD"] == pytest.approx(loss["GD"], rel=0.005)
    assert loss["halfway from untrained to GD"] > 1.1 * loss["GD"]
    assert found.plot().axes


def test_scaling_and_repeating_follow_descent_only_after_training():
    def gap(result):
        loss = result.table["loss"].unstack("learner")
        return (loss["model"] / loss["GD"] - 1).abs().median()

    run = ip.load("linear-attention")
    for test in (ip.icl.scaling, lambda run, n: ip.icl.repeat(run, times=3, n=n)):
        assert gap(test(run, n=512)) < 0.03
        assert gap(test(run.untrained(), n=512)) > 0.2


def test_the_weight_tests_refuse_other_models():
    with pytest.raises(ValueError, match="attention='linear'"):
        ip.icl.weight_products(ip.load("regression"))
    with pytest.raises(ValueError, match="one layer, not 2"):
        ip.icl.repeat(ip.built.gradient_descent(OSWALD, steps=2, lr=1.0))


def test_diversity_places_descent_nearer_to_ridge_than_to_a_small_pool():
    tasks = [TASK.replace(noise=0.5, pool=pool) for pool in (2, 4)]
    found = ip.icl.diversity([ip.built.gradient_descent(t, 2, 0.1) for t in tasks], n=256)
    gaps = found.table.iloc[:, 0].sort_index()
    assert gaps["new tasks", "model to ridge", 2] < gaps["new tasks", "model to pool Bayes", 2]
    assert found.summary.endswith("2, 4.")
    with pytest.raises(ValueError, match="one for each size"):
        ip.icl.diversity([ip.load("regression")])
