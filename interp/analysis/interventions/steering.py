"""Pushing an activation along a direction, beside random directions of the same length."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from typing import TYPE_CHECKING, Any

import pandas as pd
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from interp.activations.sites import Site
from interp.analysis.entry import validate_arguments
from interp.analysis.interventions.data import one_site, rows
from interp.analysis.interventions.effects import (
    TOKENS,
    Effects,
    Tallier,
    Tally,
    effects_table,
    main_metric,
    scored_batch,
)
from interp.analysis.probes.fitted import FittedProbe
from interp.core.limits import listed, unknown
from interp.core.seeds import stream
from interp.core.stats import PROBABILITY, UNBOUNDED, Support, ratio_interval
from interp.core.words import synonyms
from interp.tasks import Batch
from interp.tasks.task import Outputs
from interp.training import Run
from interp.training.run import require_run

if TYPE_CHECKING:
    from matplotlib.figure import Figure

DRAWS = 3  # random directions, whose effects are averaged


@dataclass(frozen=True, repr=False)
class Steering(Effects):
    """The `Effects` of steering, with the rows ("steered", strength) and ("random", strength).

    `outputs` has the same rows, and each class's mean probability or each real output's mean.
    The table's `output`, `output_low` and `output_high` follow the one that is watched.
    `vector` is what strength 1 adds.
    """

    outputs: pd.DataFrame
    vector: Float[Tensor, " width"]
    metric_support: Support = UNBOUNDED

    @property
    def summary(self) -> str:
        about, steered = self.settings, self.table.loc["steered"]
        strength = _strongest(steered.index)
        row, random = steered.loc[strength], self.table.loc["random"].loc[strength]
        control = f"random directions give {random['output']:.3g}"
        if "random_rise" in about:
            control = (
                "that is the output that rises most, and a random direction raises its own "
                f"favourite by {about['random_rise']:.3g}"
            )
        return (
            f"Steering {about['site']} along {about['direction']} at strength {strength:g} moves "
            f"the {about['output']} from {steered['output'].loc[0.0]:.3g} to {row['output']:.3g} "
            f"({row['output_low']:.3g} to {row['output_high']:.3g}) on {about['sequences']:,} "
            f"sequences; {control}. It {self._told(row)}."
        )

    def plot(self, ax: Any = None) -> "Figure":
        from interp.views.interventions import by_strength

        # The figure adds each change to the baseline, and that sum has the metric's own bounds.
        baseline, support = self.table["score"] - self.table["change"], self.metric_support
        table = self.table.assign(
            low=self.table["low"].clip(lower=support.lower - baseline),
            high=self.table["high"].clip(upper=support.upper - baseline),
        )
        return by_strength(table, self.settings["output"], self.settings["metric"], ax)


@synonyms(data="batch")
@validate_arguments()
@torch.no_grad()
def steer(
    run: Run,
    direction: FittedProbe | Float[Tensor, " width"],
    site: str | Site | None = None,
    *,
    toward: int | str | None = None,
    covarying: bool = False,
    strengths: Sequence[float] = (-2, -1, -0.5, 0.5, 1, 2),
    watch: int | str | None = None,
    batch: Batch | None = None,
    seed: int = 0,
) -> Steering:
    """Add multiples of a direction at a site, and follow the outputs and the task's scores.

    A vector is added as given. A fitted probe brings its site, `toward` picks its class or
    coordinate, and strength 1 is the typical distance of an activation from the mean. `watch`
    names the output to follow: by default the class steered toward, if the model predicts that
    variable, or else the output that rises most. `covarying` multiplies the direction by the
    activations' covariance, so that whatever varies with its read-out moves too.

    >>> import interp as ip
    >>> run = ip.load("dyck")
    >>> found = steer(run, run.model.W_U[:, 9], "blocks.1.hook_resid_post", strengths=[50])
    >>> found.settings["output"]
    'mean probability of ]'
    """
    require_run(run, "steer")
    levels = sorted({0.0, *map(float, listed("strengths", strengths, 1000))})
    if len(levels) < 2 or not all(map(math.isfinite, levels)):
        raise ValueError(f"strengths must be finite numbers and not all zero, not {strengths}.")
    batch = scored_batch(run, batch, seed, TOKENS // 2)
    place, vector, about = _vector(run, batch, direction, site, toward, covarying)
    noise = torch.randn(DRAWS, len(vector), generator=stream(seed, "random directions"))
    ways = {"steered": [vector], "random": [*F.normalize(noise).to(vector) * vector.norm()]}
    real = batch.targets.is_floating_point()
    names = [*(run.task.classes or run.task.vocabulary or ())]
    if real or len(names) != run.model.config.output_width:
        names = [f"output {index}" for index in range(run.model.config.output_width)]
    if watch is None and isinstance(direction, FittedProbe):
        watch = toward if _classes(run, direction) == names else None
    watched = None if watch is None else _number("output", watch, names)

    tally = Tallier(run, batch)
    intact = _pushed(tally, place, [0 * vector])
    found = {
        (way, level): _pushed(tally, place, [level * v for v in vectors]) if level else intact
        for way, vectors in ways.items()
        for level in levels
    }
    tallies = {key: each[0] for key, each in found.items()}
    table = effects_table(intact[0], tallies, tally.supports, "direction", "strength")
    sums = torch.stack([each[1].mean(0) for each in found.values()], 1)
    counts = batch.mask.sum(1).cpu()
    rises = {way: (found[way, _strongest(levels)][1] - intact[1]).sum(1) for way in ways}
    if picked := watched is None:
        watched = int(rises["steered"].argmax())
    support = UNBOUNDED if real else PROBABILITY
    followed = ratio_interval(sums[..., watched], counts[:, None], support=support).numpy()
    table = table.assign(output=followed[0], output_low=followed[1], output_high=followed[2])
    settings = {
        **{"site": str(place), "direction": about, "metric": main_metric(run, batch)},
        "output": f"mean {'' if real else 'probability '}of {names[watched]}",
        **{"sequences": len(batch), "seed": seed},
    }
    if picked and len(names) > 1:  # any direction raises some output, so pick for the control too
        settings["random_rise"] = float(rises["random"].amax(1).mean() / counts.sum())
    outputs = pd.DataFrame((sums.sum(0) / counts.sum()).numpy(), table.index, names)
    return Steering(table, settings, outputs, vector, tally.supports[1])


def _strongest(levels: Any) -> float:
    return max(levels, key=lambda level: (abs(level), level))


def _pushed(
    tally: Tallier, site: Site, steps: list[Tensor]
) -> tuple[Tally, Float[Tensor, "step sequence d_output"]]:
    """The mean tally over some additions, and each one's summed outputs for each sequence."""
    sums = []

    def see(part: Batch, outputs: Outputs) -> None:
        outputs = outputs if part.targets.is_floating_point() else outputs.softmax(2)
        sums.append(outputs.where(part.mask[..., None], 0).sum(1).cpu().double())

    tallies = [tally([(site, partial(torch.add, step))], see) for step in steps]
    return torch.stack(tallies).mean(0), torch.cat(sums).unflatten(0, (len(steps), -1))


def _vector(
    run: Run,
    batch: Batch,
    direction: FittedProbe | Tensor,
    site: str | Site | None,
    toward: int | str | None,
    covarying: bool,
) -> tuple[Site, Float[Tensor, " width"], str]:
    """The site, what strength 1 adds there, and its description."""
    if isinstance(direction, FittedProbe):
        site, (vector, about) = site or direction.site, _of_probe(run, direction, toward)
    elif not isinstance(direction, Tensor):
        raise TypeError(
            "direction must be a vector or a fitted probe, as from ip.probe(...).fitted(), "
            f"not a {type(direction).__name__}."
        )
    elif site is None or toward is not None:
        raise ValueError("A plain vector needs a site, and has no classes to steer `toward`.")
    else:
        vector, about = direction.detach(), "the given vector"
    place = one_site(run.model, site)
    seen = rows(run, batch, place)
    if vector.shape != seen.shape[1:]:
        raise ValueError(f"A direction at {place} is [{seen.shape[1]}], not {list(vector.shape)}.")
    vector = vector.to(seen)
    if covarying:
        centred = seen - seen.mean(0)
        vector = F.normalize(centred.T @ (centred @ vector), dim=0) * vector.norm()
        about = f"what covaries with {about}"
    if not 0 < vector.norm() < math.inf:
        raise ValueError("The direction must be finite and not zero.")
    if isinstance(direction, FittedProbe):
        vector = vector / vector.norm() * seen.var(0, correction=0).sum().sqrt()
    return place, vector, about


def _classes(run: Run, probe: FittedProbe) -> list[str]:
    """The name of each of a probe's directions."""
    declared, count = run.task.variables.get(probe.variable), probe.directions.shape[1]
    return [*((declared and declared.classes) or map(str, range(count)))][:count]


def _of_probe(run: Run, probe: FittedProbe, toward: int | str | None) -> tuple[Tensor, str]:
    probe.require_from(run)
    directions, names = probe.directions, _classes(run, probe)
    count = len(names)
    if toward is None and count == 1:
        return directions[:, 0], f"the probe for {probe.variable}"
    if toward is None:
        raise ValueError(f"The probe has {count} directions. Pick one, as in toward={names[0]!r}.")
    column = _number(f"value of {probe.variable}", toward, names)
    if probe.kind != "real":  # what raises every class's logit favours none
        directions = directions - directions.mean(1, keepdim=True)
    return directions[:, column], f"the probe for {probe.variable} = {names[column]}"


def _number(what: str, choice: int | str, names: list[str]) -> int:
    """The index of something that is given by index or by name."""
    if isinstance(choice, Integral) and 0 <= choice < len(names):
        return int(choice)
    if choice not in names:
        raise unknown(what, choice, names)
    return names.index(str(choice))
