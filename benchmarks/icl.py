"""The analyses of in-context learning on regression models."""

from functools import partial

import interp as ip
from benchmarks.cases import Case, measure, zoo


def cases():
    run, linear = zoo("regression"), zoo("linear-attention")
    pools = [zoo(f"regression-pool-{size}") for size in (4, 1024)]
    gd, task = ip.learners.GD(2, 0.4), run.task
    analyses = {
        "compare, regression": (partial(ip.icl.compare, run), 51),
        "compare, a learner": (partial(ip.icl.compare, gd, task), 51),
        "curves, regression": (partial(ip.icl.curves, run), 128),
        "layers, regression": (partial(ip.icl.layers, run), 51),
        "probe_solution, regression": (partial(ip.icl.probe_solution, run), 256),
        "diversity, two pools": (partial(ip.icl.diversity, pools), 64),
        "best_gd, 3 steps": (partial(ip.icl.best_gd, task, 3), 410),
        "repeat, linear-attention": (partial(ip.icl.repeat, linear), 410),
        "scaling, linear-attention": (partial(ip.icl.scaling, linear), 410),
        "weight_products, linear-attention": (partial(ip.icl.weight_products, linear), 2000),
    }
    for work, (ours, n) in analyses.items():
        yield Case(work, "prompts", (n, 10 * n), lambda n, ours=ours: ours(n=n))
    learner = ip.icl.ModelLearner(run)
    yield Case(
        "ModelLearner, regression",
        "prompts",
        (1, 128, 1280),
        lambda prompts: learner(prompts.xs, prompts.ys),
        task.prompts,
    )
    dyck = zoo("dyck")
    yield Case(
        "side_by_side, dyck and a 3-gram",
        "sequences",
        (24, 240),
        partial(ip.icl.side_by_side, [dyck, ip.learners.NGram(3)]),
        dyck.task.sample,
    )
    for name in ("linear-attention", "linear-attention-3", "regression-tree", "regression-linear"):
        ours = partial(ip.icl.compare, zoo(name))
        yield Case(f"compare, {name}", "prompts", (512,), lambda n, f=ours: f(n=n), target="10 s")


def run():
    return measure(cases())
