"""Activation patching: give one run a part of the other's activations, and see what returns."""

import torch

from interp.activations.sites import NODE, Sites, resolve
from interp.analysis.entry import validate_arguments
from interp.analysis.metric import MetricFunction, require_pairs
from interp.analysis.patching import resume
from interp.analysis.patching.grid import Grid
from interp.analysis.patching.result import Patching
from interp.analysis.patching.twins import Direction, Twins
from interp.tasks import Pairs
from interp.training import Run
from interp.training.run import require_run


@validate_arguments()
@torch.no_grad()
def patch(
    run: Run,
    pairs: Pairs,
    over: Sites = "resid",
    metric: MetricFunction | None = None,
    *,
    direction: Direction = "denoise",
    by_position: bool = False,
) -> Patching:
    """Patch each cell of a sweep in turn: clean into corrupt, or the reverse with "noise".

    `over` is "resid" (the stream before each layer), "prefix" (that stream up to a position),
    "attn" or "mlp", for values [layer, pos]; "heads", "patterns", "queries", "keys", "values" or
    "neurons", for [layer, unit], or [layer, pos, unit] with `by_position`; or any sites, for
    [site]. `metric` maps the outputs of all pairs, [pair, pos, d_output], to [pair]; the default
    is the logit difference between the two answers.

    >>> import interp as ip
    >>> run = ip.load("dyck")
    >>> patch(run, run.task.pairs("top", n=16, length=12)).recovered.shape
    torch.Size([2, 12])
    """
    require_run(run, "patch")
    require_pairs(pairs)
    model = run.model
    if isinstance(over, str) and not (set(over) & set("._*") or NODE.fullmatch(over)):
        grid = Grid.of(model, over, pairs.clean.shape[1], by_position)
        axes: dict[str, list] = {name: list(range(size)) for name, size in grid.axes.items()}
        if resume.applies(model, grid):
            twins = Twins.of(run, pairs, metric, direction, **resume.needs(model, grid))
            return _result(run, pairs, twins, resume.scores(twins, grid), axes, over)
        sites = [grid.site(cell) for cell in grid.cells()]
    elif by_position:
        raise ValueError("by_position is for named sweeps. Use ip.Site(name, positions=...).")
    else:
        sites, over = resolve(model, over), "sites"
        axes = {"site": [str(site) for site in sites]}
    twins = Twins.of(run, pairs, metric, direction, source=[site.name for site in sites])
    scores = torch.stack([twins.metric(twins.outputs([twins.swap(site)])) for site in sites])
    return _result(run, pairs, twins, scores, axes, over)


def _result(
    run: Run, pairs: Pairs, twins: Twins, scores: torch.Tensor, axes: dict[str, list], over: str
) -> Patching:
    per_pair = scores.unflatten(0, [len(each) for each in axes.values()])
    return Patching(
        per_pair, axes, twins.metric, _labels(run, pairs), twins.settings | {"over": over}
    )


def _labels(run: Run, pairs: Pairs) -> list[str]:
    """What stands at each position, where all the pairs agree, and else the position's number."""
    numbers = [str(at) for at in range(pairs.clean.shape[1])]
    if pairs.clean.is_floating_point():
        return run.task.labels(pairs.clean[0])
    sides = [pairs.clean, pairs.corrupt]
    if any((side != side[0]).any() for side in sides):
        return numbers
    if not all(0 <= side.min() <= side.max() < len(run.task.vocabulary or ()) for side in sides):
        return numbers
    both = zip(*(run.task.labels(side[0]) for side in sides), strict=True)
    return [one if one == other else f"{one} / {other}" for one, other in both]
