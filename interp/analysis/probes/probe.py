"""Where a variable can be read, and how much of that the controls already explain."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import pandas as pd
import torch
from torch import Tensor

from interp.activations.fingerprints import model_hash
from interp.activations.sites import Site, Sites, resolve, resolve_or_stream
from interp.activations.store import Recording
from interp.analysis.entry import validate_arguments
from interp.analysis.probes import methods
from interp.analysis.probes.examples import Examples, Index, Source
from interp.analysis.probes.features import gather
from interp.analysis.probes.result import Probe, against_controls
from interp.analysis.probes.rows import (
    HERE,
    TEST,
    TRAIN,
    VALIDATION,
    Mask,
    Rows,
    allowed,
    batch_for,
    checked_offsets,
    span_name,
    span_positions,
)
from interp.analysis.probes.targets import (
    SCORES,
    SUPPORTS,
    Given,
    Kind,
    Predict,
    Sums,
    Target,
    target_rows,
)
from interp.core.limits import require_count, unknown
from interp.core.words import synonyms
from interp.tasks import Batch
from interp.training import Run
from interp.training.run import require_run

SWEEPS = ("sites", "heads", "positions")
LEAST_TEST_SEQUENCES = 5


@synonyms(data="batch", variable="target")
@validate_arguments()
@torch.no_grad()
def probe(
    run: Run,
    target: Given,
    batch: Batch | None = None,
    sites: Sites | None = None,
    *,
    kind: Kind | None = None,
    where: Mask | None = None,
    offsets: Sequence[int] = HERE,
    over: Literal["sites", "heads", "positions"] = "sites",
    method: Any = "linear",
    size: int | None = None,
    controls: bool = True,
    control_task: int = 0,
    recording: Recording | None = None,
    max_rows: int | None = 30_000,
    seed: int = 0,
) -> Probe:
    """Fit a read-out of `target` at each site, by default the residual stream of each layer.

    `target` is a variable of the task, or a tensor for the given `batch`: [batch, pos, ...], or
    [batch] for one label per sequence. Integers are classes and floats are real, unless `kind`
    says otherwise. Rows are the positions that are not padding and are in `where`: at most
    `max_rows` of them, or with None all. Activations too large for memory pass through a file.

    With `offsets=(0, 3)`, the row at t reads positions t and t + 3 side by side, as do the
    controls. That suits a target about a pair of positions or the span between them.

    `over` fits a probe for each head or position as well. `method` is "linear", "sparse" (`size`
    coordinates), "mlp" (`size` hidden units) or a scikit-learn estimator. `control_task=n` adds
    the score on random labels that the last n inputs fix, and the selectivity. A `recording` of
    this run and batch supplies the activations, and the default sites.

    >>> import interp as ip
    >>> run = ip.load("gridworld")
    >>> found = probe(run, "state", run.task.sample(40), "blocks.1.hook_resid_post")
    >>> found.table.loc[found.best, "beats_controls"]
    np.True_
    """
    require_run(run, "probe")
    if max_rows is not None:
        require_count("max_rows", max_rows, least=100)
    elif batch is None:
        raise ValueError("max_rows=None takes every position of a batch, so pass one.")
    require_count("control_task", 1 if control_task is True else control_task or 0, least=0)
    if recording is not None and not isinstance(recording, Recording):
        raise TypeError("recording must come from ip.record(..., to=folder) or ip.open_recording.")
    offsets = checked_offsets(offsets)
    chosen = _sites(run, recording.sites if recording and sites is None else sites, over)
    batch = batch_for(run, batch, target, where, recording, tokens=max_rows or 0, seed=seed)
    if recording:
        recording.require_from(run, batch)
    goal, rows = target_rows(
        run, batch, target, kind, allowed(batch, chosen, where, offsets), max_rows, seed
    )
    fit = methods.choose(method, size, goal.kind, seed)
    groups = _groups(goal, rows, over, seed)
    task = goal.by_type(rows.types(batch, control_task, offsets), seed) if control_task else None

    features = gather(run, batch, chosen, rows.where, recording, offsets)
    for group in groups:
        group.fit_sites(fit, features, task, shuffle=controls)
    del features
    if controls:
        # A handful of one-hot coordinates would understate what the token and position tell.
        on_surface = methods.choose("linear", None, goal.kind, seed) if method == "sparse" else fit
        untrained = gather(run.untrained(), batch, chosen, rows.where, offsets=offsets)
        surface = rows.surface(batch, run.model.device, offsets)
        for group in groups:
            group.fit_baselines(fit, untrained, on_surface, surface)
    settings = {
        **{"variable": goal.name, "kind": goal.kind, "score": SCORES[goal.kind], "over": over},
        **{"method": str(method), "size": size or methods.SIZES.get(str(method))},
        **{"controls": controls, "control_task": int(control_task), "seed": seed},
        **{"offsets": offsets, "rows": len(rows), "model": model_hash(run.model)},
    }
    return _result(groups, chosen, settings)


def _sites(run: Run, sites: Sites | None, over: str) -> list[Site]:
    if over not in SWEEPS:
        raise unknown("sweep over", over, SWEEPS)
    if over != "heads":
        return resolve_or_stream(run.model, sites)
    if all(Site(name).head_axis is None for name in run.model.hook_dict):
        raise ValueError("This model has no attention heads.")
    split = [
        Site(site.name, head, site.positions, site.subspace)
        for site in resolve(run.model, "blocks.*.attn.hook_z" if sites is None else sites)
        for head in (range(run.model.config.n_heads) if site.head is None else [site.head])
    ]
    return resolve(run.model, split)


@dataclass
class _Fitted:
    """One read-out, and what it and its controls earn on each test sequence."""

    readout: Predict
    validation: float  # the lead over the majority, since some positions are easy to guess
    score: Sums
    possible: Sums
    controls: dict[str, Sums]
    control_task: float | None


@dataclass
class _Group:
    """Rows that are fitted together: all of them, or those of a span of positions."""

    goal: Target
    rows: Rows
    span: tuple[int, int] | None
    sides: list[Index]
    seed: int
    found: list[_Fitted] = field(default_factory=list)

    def fault(self) -> str | None:
        """Why these rows cannot be probed, if they cannot."""
        tested = len(self.rows.sequence[self.sides[TEST]].unique())
        if tested < LEAST_TEST_SEQUENCES or not len(self.sides[VALIDATION]):
            return "Too few sequences reach these positions."
        if not (self.goal.varies(self.sides[TEST]) and self.goal.varies(self.sides[TRAIN])):
            return "The target is constant on the training or test sequences: nothing to probe."
        return None

    def _fit(self, fit: methods.Fit, features: Source, goal: Target) -> Predict:
        train, held = (Examples(features, goal, self.sides[side]) for side in (TRAIN, VALIDATION))
        return fit(train, held)

    def _credit(
        self, predict: Predict, features: Source, goal: Target | None = None, side: int = TEST
    ) -> tuple[Sums, Sums]:
        return (goal or self.goal).credit(predict, features, self.sides[side], self.rows.sequence)

    def _earned(self, fit: methods.Fit, features: Source, fitted_to: Target) -> Sums:
        return self._credit(self._fit(fit, features, fitted_to), features)[0]

    def fit_sites(
        self, fit: methods.Fit, sources: list[Source], task: Target | None, *, shuffle: bool
    ) -> None:
        if self.fault():
            return
        goal = self.goal
        constant = goal.constant(self.sides[TRAIN])
        majority = self._credit(constant, goal)[0]
        floor = _ratio(*self._credit(constant, goal, side=VALIDATION))
        shuffled = goal.shuffled(torch.cat(self.sides[:TEST]), self.seed) if shuffle else None
        for features in sources:
            readout = self._fit(fit, features, goal)
            controls, memorised = {"majority": majority}, None
            if shuffled:
                controls["shuffled"] = self._earned(fit, features, shuffled)
            if task:
                memorised = torch.nan
                if task.varies(self.sides[TRAIN]) and task.varies(self.sides[TEST]):
                    memorised = _ratio(
                        *self._credit(self._fit(fit, features, task), features, task)
                    )
            validation = _ratio(*self._credit(readout, features, side=VALIDATION)) - floor
            score, possible = self._credit(readout, features)
            self.found.append(_Fitted(readout, validation, score, possible, controls, memorised))

    def fit_baselines(
        self, fit: methods.Fit, untrained: list[Source], on_surface: methods.Fit, surface: Source
    ) -> None:
        if not self.found:
            return
        shared = self._earned(on_surface, surface, self.goal)
        for fitted, features in zip(self.found, untrained, strict=True):
            fitted.controls["untrained"] = self._earned(fit, features, self.goal)
            fitted.controls["token_position"] = shared


def _ratio(earned: Tensor, possible: Tensor) -> float:
    return float(earned.sum() / possible.sum())


def _groups(goal: Target, rows: Rows, over: str, seed: int) -> list[_Group]:
    part, groups = rows.parts(seed), []
    spans: list[Any] = rows.spans() if over == "positions" else [None]
    for span in spans:
        inside = rows.within(span) if span else True
        sides = [((part == side) & inside).nonzero()[:, 0] for side in (TRAIN, VALIDATION, TEST)]
        groups.append(_Group(goal, rows, span, sides, seed))
    if all(faults := [group.fault() for group in groups]):
        raise ValueError(faults[0])
    return groups


def _result(groups: list[_Group], chosen: list[Site], settings: dict[str, Any]) -> Probe:
    """A span that cannot be probed keeps its row, with no score."""
    table: dict[str, dict[str, Any]] = {}
    sites, ranked, readouts, support = {}, [], {}, SUPPORTS[settings["kind"]]
    for index, whole in enumerate(chosen):
        for group in groups:
            site = whole
            place: dict[str, Any] = {}
            if group.span:
                site = Site(whole.name, whole.head, span_positions(group.span), whole.subspace)
                place = {"hook": str(whole), "position": span_name(group.span)}
            elif settings["over"] == "heads":
                place = {"hook": whole.name, "head": whole.head}
            name = str(site)
            row: dict[str, Any] = {"beats_controls": False}
            if group.found:
                fitted = group.found[index]
                row = against_controls(fitted.score, fitted.controls, fitted.possible, support)
                if (memorised := fitted.control_task) is not None:
                    row |= {"control_task": memorised, "selectivity": row["score"] - memorised}
                sites[name], readouts[name], columns = site, fitted.readout, [*row, *place]
                ranked.append((fitted.validation, name, len(group.sides[TEST]), len(fitted.score)))
            table[name] = row | place
    _, best, test_rows, test_sequences = max(
        ranked, key=lambda entry: entry[0] if entry[0] == entry[0] else -torch.inf
    )
    frame = pd.DataFrame(list(table.values()), pd.Index(table, name="site"), columns)
    if not settings["controls"]:
        frame = frame.drop(columns="beats_controls")
    settings |= {"test_rows": test_rows, "test_sequences": test_sequences}
    return Probe(frame, readouts, best, settings, sites)
