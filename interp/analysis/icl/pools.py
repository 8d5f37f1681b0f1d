"""The effect of task diversity: models trained on finite pools of functions."""

from collections.abc import Iterable

import torch

from interp.analysis.entry import validate_arguments
from interp.analysis.icl.curves import Curves
from interp.analysis.icl.measures import MIN_EXCESS
from interp.analysis.icl.subject import ModelLearner
from interp.analysis.icl.trials import tame
from interp.core.stats import ratio_interval
from interp.tasks import LinearRegression
from interp.training import Run


@validate_arguments()
@torch.no_grad()
def diversity(runs: Iterable[Run], *, n: int = 1024, seed: int = 0) -> Curves:
    """How far models trained on finite pools are from their pool's Bayes predictor and from ridge.

    The distance is Raventós et al.'s: the squared gap between predictions, averaged over positions
    and divided by d, on tasks from the pool and on new ones.

    >>> import interp as ip
    >>> tasks = [ip.tasks.LinearRegression(noise=0.5, pool=size) for size in (2, 64)]
    >>> runs = [ip.built.gradient_descent(task, steps=1, lr=0.5) for task in tasks]
    >>> diversity(runs, n=16).table.index.unique("pool size").tolist()
    [2, 64]
    """
    gaps, control_gaps = {}, {}
    runs = list(runs)
    pools = [getattr(run.task, "pool", None) or 0 for run in runs]
    if not runs or not all(pools) or len(set(pools)) < len(pools):
        raise ValueError("Pass runs of LinearRegression(pool=...), one for each size of pool.")
    for size, run in sorted(zip(pools, runs, strict=True)):
        assert isinstance(run.task, LinearRegression)
        unlimited = run.task.replace(pool=None)
        for kind, task in {"new tasks": unlimited, "tasks from the pool": run.task}.items():
            prompts = task.prompts(n, seed)
            model, pool, ridge = (
                tame(each(prompts.xs, prompts.ys))
                for each in (ModelLearner(run), run.task.bayes(), unlimited.bayes())
            )
            if task is unlimited:
                untrained = tame(ModelLearner(run.untrained())(prompts.xs, prompts.ys))
                control_gaps[size] = (untrained - ridge).square().mean(1) / task.d
            for name, gap in {
                "model to pool Bayes": model - pool,
                "model to ridge": model - ridge,
                "pool Bayes to ridge": pool - ridge,
            }.items():
                gaps[kind, name, size] = gap.square().mean(1) / task.d

    def is_nearer_to_ridge(size: int) -> bool:
        alternatives = [gaps["new tasks", "model to pool Bayes", size], control_gaps[size]]
        differences = (
            torch.stack(alternatives, 1) - gaps["new tasks", "model to ridge", size][:, None]
        )
        min_difference = MIN_EXCESS * gaps["new tasks", "model to ridge", size].mean()
        return bool((ratio_interval(differences)[1] > min_difference).all())

    sizes = ", ".join(f"{size:,}" for size in filter(is_nearer_to_ridge, sorted(pools)))
    caption = (
        "Pools at which the model, on new tasks, is significantly nearer to ridge than to the "
        f"pool's Bayes predictor, and nearer than an untrained model: {sizes or 'none'}."
    )
    names = ["prompts", "distance", "pool size", "squared gap / d"]
    return Curves.of(
        gaps, names, {"prompts": n, "seed": seed}, caption, log_x=True, log_y=True, every_point=True
    )
