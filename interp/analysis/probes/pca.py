"""The main directions of the activations, coloured by a hidden variable."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pandas as pd
import torch
from jaxtyping import Float, Shaped
from torch import Tensor

from interp.activations.sites import Sites, resolve_or_stream
from interp.analysis.entry import validate_arguments
from interp.analysis.probes.examples import Examples, Source
from interp.analysis.probes.features import gather
from interp.analysis.probes.fit import Moments
from interp.analysis.probes.rows import Mask, allowed, batch_for
from interp.analysis.probes.targets import Given, Kind, Target, target_rows
from interp.core.limits import require_count
from interp.core.result import Result
from interp.core.words import synonyms
from interp.tasks import Batch
from interp.training import Run
from interp.training.run import require_run

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Coordinates = Float[Tensor, "row component"]
FAINT = 0.02  # a smaller share of the spread is not said to show


@dataclass(frozen=True, repr=False, eq=False)
class PCA(Result):
    """A row for each site: the share of its `variance` that the components hold, and how much of
    that the variable accounts for in the model (`explained`) and in an `untrained` one.

    By site, `axes` are [width, component] and `coordinates` [row, component]. `values` is the
    variable at each row, and `shares` each component's part of the variance.
    """

    table: pd.DataFrame
    axes: dict[str, Float[Tensor, "width component"]]
    coordinates: dict[str, Coordinates]
    untrained: dict[str, Coordinates]
    shares: dict[str, Float[Tensor, " component"]]
    values: Shaped[Tensor, "row ..."]
    classes: Sequence[str] | None
    settings: Mapping[str, Any]

    @property
    def summary(self) -> str:
        row, about = self.table.iloc[self.table["explained"].argmax()], self.settings
        caveat = "What lies in smaller components takes a probe to find."
        if row["explained"] < FAINT:
            return (
                f"{about['variable']} accounts for under {FAINT:.0%} of the spread of "
                f"{about['rows']:,} positions in the first {about['components']} components, at "
                f"every site. {caveat}"
            )
        return (
            f"{about['variable']} shows most at {row.name}, where {about['components']} components "
            f"hold {row['variance']:.0%} of the variance of {about['rows']:,} positions. It "
            f"accounts for {row['explained']:.0%} of their spread, and for {row['untrained']:.0%} "
            f"in an untrained model. {caveat}"
        )

    def plot(self, ax: Any = None, components: tuple[int, int] = (0, 1)) -> "Figure":
        """Two components of each site, above the same for an untrained model."""
        from interp.views.probes import scatter_by_site

        count, about = self.settings["components"], self.settings
        if len(components) != 2 or not all(0 <= index < count for index in components):
            raise ValueError(f"components are two numbers from 0 to {count - 1}, not {components}.")
        clouds = {
            label: {site: points[:, list(components)].numpy() for site, points in by_site.items()}
            for label, by_site in {"model": self.coordinates, "untrained": self.untrained}.items()
        }
        values = self.values.numpy()
        return scatter_by_site(clouds, values, about["kind"], about["variable"], self.classes, ax)


@synonyms(data="batch", variable="target")
@validate_arguments()
@torch.no_grad()
def pca(
    run: Run,
    target: Given,
    batch: Batch | None = None,
    sites: Sites | None = None,
    *,
    components: int = 2,
    kind: Kind | None = None,
    where: Mask | None = None,
    max_rows: int = 4000,
    seed: int = 0,
) -> PCA:
    """The principal components of each site, coloured by `target`. Arguments are as in `ip.probe`.

    >>> import interp as ip
    >>> pca(ip.load("dyck"), "depth").coordinates["blocks.0.hook_resid_post"].shape
    torch.Size([4000, 2])
    """
    require_run(run, "pca")
    require_count("components", components, least=2)
    require_count("max_rows", max_rows, least=100)
    chosen = resolve_or_stream(run.model, sites)
    batch = batch_for(run, batch, target, where, tokens=max_rows, seed=seed, least=100)
    mask = allowed(batch, chosen, where)
    goal, rows = target_rows(run, batch, target, kind, mask, max_rows, seed)
    table, axes, coordinates, untrained, shares = {}, {}, {}, {}, {}
    sources = (gather(each, batch, chosen, rows.where) for each in (run, run.untrained()))
    for site, features, control in zip(map(str, chosen), *sources, strict=True):
        axes[site], coordinates[site], shares[site] = _project(features, goal, components)
        untrained[site] = _project(control, goal, components)[1]
        table[site] = {
            "variance": float(shares[site].sum()),
            "explained": _explained(coordinates[site], goal),
            "untrained": _explained(untrained[site], goal),
        }
    settings = {
        **{"variable": goal.name, "kind": goal.kind, "components": components},
        **{"rows": len(rows), "seed": seed},
    }
    frame = pd.DataFrame.from_dict(table, orient="index").rename_axis("site")
    classes = getattr(run.task.variables.get(goal.name), "classes", None)
    values = goal.values.long() if goal.kind == "class" else goal.values
    return PCA(frame, axes, coordinates, untrained, shares, values, classes, settings)


def _project(features: Source, goal: Target, count: int) -> tuple[Tensor, Coordinates, Tensor]:
    """The largest axes, the rows along them, and their shares of the variance."""
    examples = Examples(features, goal, torch.arange(len(goal.values)))
    if count > examples.width:
        raise ValueError(f"A site of width {examples.width} does not have {count} components.")
    moments = Moments.of(examples)
    variances, axes = (found.flip(-1)[..., :count] for found in torch.linalg.eigh(moments.xx))
    axes = axes * axes.gather(0, axes.abs().argmax(0, keepdim=True)).sign()  # a repeatable sign
    points = torch.cat([(x - moments.centre) @ axes for x, _ in examples])
    shares = variances.clamp(min=0) / moments.xx.trace().clamp(min=1e-30)
    return axes.float(), points.float().cpu(), shares.float().cpu()


def _explained(points: Coordinates, goal: Target) -> float:
    """The adjusted R² of the points, given class means or a linear function of the variable."""
    placed = points.to(goal.device)
    moments = Moments.of(Examples(goal, placed.__getitem__, torch.arange(len(points))))
    whiten, total = moments.whitening(0)[1], float(points.var(0, correction=0).sum())
    if not total or (spare := len(points) - whiten.shape[1] - 1) < 1:
        return 0.0
    missed = 1 - float((whiten.T @ moments.xy).square().sum()) / total
    return max(0.0, 1 - missed * (len(points) - 1) / spare)
