"""Von Oswald et al.'s (2023) tests of the weights of a linear-attention model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from interp import learners
from interp.analysis.entry import validate_arguments
from interp.analysis.icl.curves import Curves
from interp.analysis.icl.subject import ModelLearner, regression_task
from interp.analysis.icl.trials import tame
from interp.analysis.icl.tuning import best_gd
from interp.built.descent import descent_products, from_products
from interp.core.limits import MAX_REPEATS, require_count
from interp.core.result import Result
from interp.core.seeds import stream
from interp.core.stats import ratio_interval
from interp.learners import Learner
from interp.nn import Transformer
from interp.tasks import Regression
from interp.training import Run

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Products = Float[Tensor, "layer d+1 d+1"]
LOSS_TOLERANCE = 0.1  # the largest relative difference between two losses that count as equal


@dataclass(frozen=True, repr=False)
class WeightProducts(Result):
    """The scale-corrected products `qk` = W_Q W_Kᵀ and `vo` = W_V W_O, and losses of mixtures.

    `lr` and `gamma` are what the products imply for each layer. They describe the model only if
    `matches_construction`. Losses are half the squared error.
    """

    table: pd.DataFrame
    qk: Products
    vo: Products
    lr: list[float]
    gamma: list[float]
    matches_construction: bool  # the trained and halfway losses are the construction's
    settings: Mapping[str, Any]

    @property
    def summary(self) -> str:
        listed = {
            name: ", ".join(f"{x:.3g}" for x in getattr(self, name)) for name in ("lr", "gamma")
        }
        gamma = f" and gamma {listed['gamma']}" if len(self.lr) > 1 else ""
        loss = self.table["loss"]
        family = "GD++" if "GD++" in loss else "GD"
        finding = f"These losses do not show that the weights are {family}'s."
        if self.matches_construction:
            finding = f"The weights match {family}'s, with a rate of {listed['lr']}{gamma}."
        return (
            f"The loss halfway to {family} is {loss[f'halfway from trained to {family}']:.3g}, "
            f"against {loss['trained']:.3g} and {loss[family]:.3g} at the two ends. {finding}"
        )

    def plot(self, ax: Any = None) -> "Figure":
        from interp.views.icl import matrices

        return matrices({"$W_Q W_K^T$": self.qk[0], "$W_V W_O$": self.vo[0]}, ax)


def _products(run: Run) -> tuple[Products, Products]:
    """Scaled so that the inputs' diagonal of the first averages 1; the function is unchanged."""
    model, config, task = run.model, run.model.config, ModelLearner(run).task
    needed = task.replace(layout="paired").default_model()
    del needed["n_layers"], needed["init_scale"]
    if wrong := [f"{name}={x!r}" for name, x in needed.items() if getattr(config, name) != x]:
        raise ValueError(f"This test needs a model of the paired layout with {', '.join(wrong)}.")
    assert isinstance(model, Transformer)
    qk, vo = (model.W_Q @ model.W_K.mT)[:, 0].cpu(), (model.W_V @ model.W_O)[:, 0].cpu()
    beta = qk.diagonal(dim1=1, dim2=2)[:, :-1].mean(1)[:, None, None]
    beta = beta.where(beta != 0, 1)
    return qk / beta, vo * beta


def _losses(learner: Learner, xs: Tensor, ys: Tensor) -> Float[Tensor, " prompt"]:
    guess = tame(learner.predict(xs[:, :-1], ys[:, :-1], xs[:, -1:]))[:, 0]
    return (guess - ys[:, -1]).square() / 2


def _references(run: Run, seed: int) -> dict[str, Learner]:
    task, config = regression_task(run.task), run.model.config
    families = {"GD": False, "GD++": True} if config.n_layers > 1 else {"GD": False}
    return {
        name: best_gd(task, config.n_layers, plus=plus, per_step=not config.tied, n=2048, seed=seed)
        for name, plus in families.items()
    }


@validate_arguments()
@torch.no_grad()
def weight_products(run: Run, *, n: int = 20_000, seed: int = 0) -> WeightProducts:
    """Compare the weights with the GD construction, and score the model halfway between the two.

    If they are one algorithm, the halfway model is as good as either. Halfway from an untrained
    model is the control.

    >>> import interp as ip
    >>> round(weight_products(ip.load("linear-attention"), n=256).lr[0])
    6
    """
    task, (qk, vo), blank = regression_task(run.task), _products(run), _products(run.untrained())
    models: dict[str, Learner] = {"trained": ModelLearner(run)}
    for name, reference in _references(run, seed).items():
        built = descent_products(task.d, reference)
        models[name] = reference
        for start, ends in {"trained": (qk, vo), "untrained": blank}.items():
            halfway = ((ours + theirs) / 2 for ours, theirs in zip(ends, built, strict=True))
            models[f"halfway from {start} to {name}"] = ModelLearner(from_products(task, *halfway))
    prompts = task.prompts(n, seed)
    losses = torch.stack([_losses(each, prompts.xs, prompts.ys) for each in models.values()], 1)
    index = pd.Index(models, name="weights")
    table = pd.DataFrame(ratio_interval(losses).T.numpy(), index, ["loss", "low", "high"])
    diagonal = -vo.diagonal(dim1=1, dim2=2)
    lr, gamma = diagonal[:, -1].tolist(), diagonal[:, :-1].mean(1).tolist()
    family = "GD++" if "GD++" in models else "GD"
    columns = [
        list(models).index(name) for name in ("trained", f"halfway from trained to {family}")
    ]
    reference_losses = losses[:, list(models).index(family), None]
    relative_differences = ratio_interval(losses[:, columns] - reference_losses, reference_losses)
    matches = bool((relative_differences.abs() < LOSS_TOLERANCE).all())
    settings = {"task": task, "prompts": n, "seed": seed}
    return WeightProducts(table, qk, vo, lr, gamma, matches, settings)


def _other_inputs(task: Regression, n: int, rng: torch.Generator) -> dict[str, Tensor]:
    """Inputs from several distributions, each with the variance of the task's own."""
    own = task.draw_inputs(n, task.points, rng)
    exponential = torch.empty_like(own).exponential_(generator=rng)
    normal = torch.randn(own.shape, generator=rng)
    others = {
        "normal": normal,
        "exponential": exponential - 1,
        "Laplace": exponential * normal.sign(),
    }
    return {"scaled inputs": own} | {
        f"{name} inputs": xs * own.std() / xs.std() for name, xs in others.items()
    }


@validate_arguments()
@torch.no_grad()
def scaling(
    run: Run,
    *,
    inputs: Sequence[float] = (0.5, 0.75, 1, 1.25, 1.5, 1.75, 2),
    weights: Sequence[float] = (0.5, 1, 2, 3, 4, 5),
    n: int = 4096,
    seed: int = 0,
) -> Curves:
    """Loss on rescaled and differently distributed prompts, beside GD with its rate frozen.

    >>> import interp as ip
    >>> scaling(ip.load("linear-attention"), n=64).table.index.unique("learner").tolist()
    ['model', 'GD']
    """
    require_count("n", n)
    task, rng = regression_task(run.task), stream(seed, "scaling")
    subjects = {"model": ModelLearner(run), **_references(run, seed)}
    sources = _other_inputs(task, n, rng)
    cases = {
        (name, factor): (xs * factor, 1.0) for name, xs in sources.items() for factor in inputs
    }
    cases |= {("scaled weights", factor): (sources["scaled inputs"], factor) for factor in weights}
    losses: dict[tuple[str, str, float], Tensor] = {}
    for (panel, factor), (xs, gain) in cases.items():
        ys = gain * task.draw_labels(xs, stream(seed, "scaled labels"))[0]
        losses |= {(panel, name, factor): _losses(each, xs, ys) for name, each in subjects.items()}
    caption = f"Half the squared error over {n:,} prompts. Nothing is retuned for a scale."
    settings = {"task": task, "prompts": n, "seed": seed}
    return Curves.of(losses, ["prompts", "learner", "scale", "loss"], settings, caption, log_y=True)


@validate_arguments()
@torch.no_grad()
def repeat(
    run: Run, *, times: int = 50, damping: float = 0.75, n: int = 4096, seed: int = 0
) -> Curves:
    """Apply a one-layer model again and again, damped and to the labels only, beside damped GD.

    >>> import interp as ip
    >>> len(repeat(ip.load("linear-attention"), times=5, n=64).table)
    10
    """
    require_count("times", times, most=MAX_REPEATS)
    task, (qk, vo) = regression_task(run.task), _products(run)
    if len(qk) != 1:
        raise ValueError(f"Repeating needs a model of one layer, not {len(qk)}.")
    vo[..., :-1] = 0
    reference, prompts = _references(run, seed)["GD"], task.prompts(n, seed)
    assert isinstance(reference, learners.GD)
    rate = damping * torch.tensor(reference.lr).item()
    repeated = from_products(task, qk.expand(times, -1, -1), damping * vo.expand(times, -1, -1))
    sites = [f"blocks.{layer}.hook_resid_post" for layer in range(times)]
    xs, ys, shown = prompts.xs, prompts.ys, torch.tensor([task.points - 1])
    streams = ModelLearner(repeated).read(xs[:, :-1], ys[:, :-1], xs[:, -1:], shown, sites)
    guesses = -tame(streams).reshape(n, times, -1)[..., -1]
    losses: dict[tuple[str, str, float], Tensor] = {}
    for step in range(1, times + 1):
        losses["repeated", "model", step] = (guesses[:, step - 1] - ys[:, -1]).square() / 2
        losses["repeated", "GD", step] = _losses(learners.GD(step, rate), xs, ys)
    caption = f"Half the squared error over {n:,} prompts, with each update damped by {damping:g}."
    settings = {"task": task, "damping": damping, "prompts": n, "seed": seed}
    return Curves.of(losses, ["layer", "learner", "steps", "loss"], settings, caption, log_y=True)
