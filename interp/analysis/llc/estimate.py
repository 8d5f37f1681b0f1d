"""From the chains' losses to an estimate, or to the reason that there is none."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from interp.analysis.entry import validate_arguments
from interp.analysis.llc.landscape import Data, Subject, Weights, landscape
from interp.analysis.llc.sampler import MIN_QUENCH_FACTOR, Cell, Traces, sample, schedule
from interp.core.limits import require_count
from interp.core.numbers import Estimate
from interp.core.result import Result
from interp.core.stats import mean_interval
from interp.core.words import synonyms

if TYPE_CHECKING:
    from matplotlib.figure import Figure

TOLERANCE = 0.1  # the share of an estimate that counts as a real difference
MOST_CUT = 0.01  # the share of draws whose drift may have been cut
MIN_DIFFERENCE = 0.01  # differences in energy below this are ignored when the estimate is near 0
QUENCH_TOLERANCE = 0.07  # the relative difference within which a quench confirms an estimate
CONCLUSIVE_QUENCH_FACTOR = 100  # a weaker quench can miss soft directions
REFUSALS = {
    "diverged": "The chains diverged: their loss is not finite, or their steps overshoot, or it "
    "climbs even without noise. Lower step_size or n_beta, or raise localization or batch_size; "
    "ip.llc_sweep shows what is stable.",
    "negative": "The estimate is negative: the chains found a lower loss than they started with, "
    "so these weights are not a local minimum. Raise localization, lower n_beta, or pass "
    "settle=True to measure from the bottom of the slope.",
}
WARNINGS = {
    "drifting": "the loss was still changing. Raise steps or localization.",
    "unmixed": "the chains were still spreading along directions in which the loss is not flat, "
    "so the estimate may be far too low. Raise steps or localization, or lower n_beta.",
    "sloped": "the weights are on a slope, which lowers the estimate. Pass settle=True.",
    "noisy": "minibatch noise raises the estimate. Raise batch_size, or pass settle=True.",
    "scale-dependent": "the chains mixed, but the estimate changes with nβ, so it is not the "
    "limiting value. Raise n_beta (in float64 if necessary) or lower localization.",
    "imprecise": "the interval extends over 20% from the estimate. Raise chains or steps.",
}


class UnreliableEstimate(ValueError):
    """The chains diverged or went downhill. `result.plot()` shows what they did."""

    result: "LearningCoefficient"


@dataclass(frozen=True, repr=False, eq=False)
class LearningCoefficient(Result):
    """An estimate with its 95% interval, its control and its `status`.

    Trust the estimate only if the status is "ok". If it is "diverged" or "negative", `estimate` and
    `interval` are NaN. `summary` explains any other. `energies` is nβ (L(w) - L(w*)) as
    [chain, step].
    """

    traces: Traces
    given: Mapping[str, Any]  # the settings that the traces do not hold

    @property
    def settings(self) -> dict[str, Any]:
        chains, steps = self.energies.shape
        sizes = {"chains": chains, "steps": steps, "burn_in": self.traces.burn_in}
        return {**dict(self.traces.cell), **sizes, **self.given}

    @property
    def energies(self) -> Float[Tensor, "chain step"]:
        """nβ (L(w) - L(w*)) along each chain, the burn-in included."""
        return self.traces.energies[1:]

    @property
    def control(self) -> float:
        """What a chain without noise scores. Below 0 is a slope; above 0 is minibatch noise."""
        return float(self.traces.energies[0, self.traces.burn_in :].mean())

    @property
    def _floor(self) -> float:
        return self.control if self.given["settle"] else 0.0

    @cached_property
    def _draws(self) -> Float[Tensor, "chain draw"]:
        """The energies after the burn-in; NaN where the drift was cut."""
        traces = self.traces
        energies = self.energies - traces.energies[0] if self.given["settle"] else self.energies
        return energies.masked_fill(traces.cut[1:], math.nan)[:, traces.burn_in :]

    @property
    def correction(self) -> float:
        """(m - 1) / log nβ, by which the raw estimate falls short at multiplicity m."""
        extra = self.given["multiplicity"] - 1
        return extra / math.log(self.traces.cell.n_beta) if extra else 0.0

    @cached_property
    def status(self) -> str:
        """Either "ok" or the first check that failed: a key of `REFUSALS` or `WARNINGS`."""
        draws, traces = self._draws, self.traces
        every = traces.energies[:, traces.burn_in :]
        if not every.isfinite().all() or self.control > max(1.0, float(every[1:].mean()) / 2):
            return "diverged"
        if every[1:].mean() - self._floor < -traces.rounding:
            return "negative"
        if draws.isnan().double().mean() > MOST_CUT:
            return "diverged"
        # The chains share their minibatches, so the control carries the noise common to all.
        early, late = (draws if self.given["settle"] else draws - every[0]).tensor_split(2, 1)
        change, margin = _mean_and_margin(late.nanmean(1) - early.nanmean(1))
        least = max(margin, TOLERANCE * float(draws.nanmean()), traces.rounding)
        if abs(change) > least:
            return "drifting"
        if not self._is_confirmed_by_quench and self._has_unmixed_directions:
            return "unmixed"
        if abs(self.control - self._floor) > max(self._tolerance, traces.rounding):
            return "sloped" if self.control < 0 else "noisy"
        if self._is_contradicted_by_quench:
            return "scale-dependent"
        low, high = self._compute_interval(include_quench=True)
        max_error = max(high - self._mean, self._mean - low)
        return "ok" if max_error <= 2 * max(self._tolerance, traces.rounding) else "imprecise"

    @property
    def _mean(self) -> float:
        return max(0.0, float(self._draws.nanmean())) + self.correction

    @property
    def _chain_estimates(self) -> Float[Tensor, " chain"]:
        return self._draws.nanmean(1) + self.correction

    @property
    def _tolerance(self) -> float:
        return max(TOLERANCE * self._mean, MIN_DIFFERENCE)

    @property
    def _converged_fraction(self) -> float:
        """The mean over draws of 1 - exp(-εγt), a lower bound on every direction's convergence."""
        traces = self.traces
        rate = (traces.cell.step_size or 0) * traces.cell.localization
        times = torch.arange(traces.burn_in, self.energies.shape[1], dtype=torch.float64) + 1
        return float(-torch.expm1(-rate * times).mean())

    @property
    def _max_missing_energy(self) -> float:
        """How much the energy of slow directions could still grow; 0 if none was detected."""
        energies = self.traces.slow_energies
        if not energies.mean() > 2 * energies.std() / math.sqrt(len(energies)):
            return 0.0
        return float(energies.mean() / self._converged_fraction - energies.mean())

    @property
    def _max_energy(self) -> float:
        """The learning coefficient of a regular model, which no smooth loss exceeds."""
        return self.given["weights"] / 2

    @property
    def _has_unmixed_directions(self) -> bool:
        if self._max_missing_energy > self._tolerance / 2:
            return True
        quench = self.traces.quench
        if quench is None or self._converged_fraction >= 1 - TOLERANCE:
            return False
        # Quenched chains far above the maximum did not relax, so some direction is slow.
        is_stuck = float(quench.energies.nanmean()) > (1 + 2 * TOLERANCE) * self._max_energy
        return is_stuck and self._is_contradicted_by_quench

    @property
    def _is_confirmed_by_quench(self) -> bool:
        """Whether a strong quench agrees, so that the unexplored directions are flat."""
        quench = self.traces.quench
        if quench is None or quench.factor < CONCLUSIVE_QUENCH_FACTOR:
            return False
        difference = float(quench.energies.nanmean()) - self._mean
        return abs(difference) <= max(QUENCH_TOLERANCE * self._mean, MIN_DIFFERENCE)

    @property
    def _is_contradicted_by_quench(self) -> bool:
        if (quench := self.traces.quench) is None:
            return False
        difference, margin = _mean_and_margin(quench.energies - self._chain_estimates)
        threshold = max(self._tolerance, margin, self.traces.rounding * quench.factor)
        return math.isnan(difference) or abs(difference) > threshold

    @property
    def estimate(self) -> float:
        """The mean energy after the burn-in, plus the `correction`. NaN if it is refused."""
        return math.nan if self.status in REFUSALS else self._mean

    @property
    def interval(self) -> tuple[float, float]:
        """Student's 95% interval over chains, extended to cover the biases that were measured.

        It includes the estimate less the control, and either the interval of the quenched chains
        or, without a quench, the energy that slow directions may lack. If the status is
        "scale-dependent", it describes this nβ and γ alone.
        """
        if self.status in REFUSALS:
            return math.nan, math.nan
        return self._compute_interval(include_quench=self.status != "scale-dependent")

    def _compute_interval(self, include_quench: bool) -> tuple[float, float]:
        margin = _mean_and_margin(self._chain_estimates)[1]
        bias = self.control - self._floor
        low, high = self._mean - margin - max(bias, 0), self._mean + margin - min(bias, 0)
        if self.traces.quench is None:
            high = max(high, min(high + self._max_missing_energy, self._max_energy))
        elif include_quench:
            mean, margin = _mean_and_margin(self.traces.quench.energies)
            if math.isfinite(margin):
                high = max(high, min(mean + margin, self._max_energy))
                low = min(low, mean)
        return max(low, 0.0), high

    def __float__(self) -> float:
        return self.estimate

    def numbers(self) -> dict[str, Estimate]:
        return {"llc": Estimate(self.estimate, *self.interval)}

    @property
    def table(self) -> pd.DataFrame:
        low, high = self.interval
        row = {"llc": self.estimate, "low": low, "high": high, "control": self.control}
        return pd.DataFrame([{**row, "status": self.status}])

    @property
    def summary(self) -> str:
        cell, (low, high) = self.traces.cell, self.interval
        where = f"nβ = {cell.n_beta:.4g}, γ = {cell.localization:.4g}, ε = {cell.step_size:.2g}"
        if self.status in REFUSALS:
            return f"No estimate at {where}. {REFUSALS[self.status]}"
        sentences = [
            f"The local learning coefficient is {self.estimate:.3g} ({low:.3g} to {high:.3g} over "
            f"{len(self.energies)} chains) at {where}. A regular model with these "
            f"{self.given['weights']:,} weights would have {self.given['weights'] / 2:,g}."
        ]
        if self.status in WARNINGS:
            sentences.insert(0, f"Unreliable ({self.status}): {WARNINGS[self.status]}")
        if self.status in ("sloped", "noisy"):
            sentences.append(f"A chain without noise scores {self.control:.3g}.")
        if (quench := self.traces.quench) is None:
            sentences.append(
                "The value is specific to this nβ and γ: it omits directions whose curvature is "
                f"below about {cell.localization / cell.n_beta:.2g}."
            )
        elif self.status in ("unmixed", "scale-dependent"):
            sentences.append(
                f"Continued at nβ = {cell.n_beta * quench.factor:.3g}, the chains score "
                f"{quench.energies.nanmean():.3g}."
            )
        return " ".join(sentences)

    def plot(self, ax: Any = None) -> "Figure":
        """Each chain's loss against the step, beside the control."""
        from interp.views.llc import loss_traces

        level = self.estimate - self.correction + self._floor
        return loss_traces(self.traces.energies, self.traces.burn_in, level, self.status, ax)


def _mean_and_margin(values: Float[Tensor, " chain"]) -> tuple[float, float]:
    values = values[values.isfinite()]
    if len(values) < 2:
        return math.nan, math.nan
    mean, _, high = mean_interval(values).tolist()
    return mean, high - mean


def reading(
    cells: Sequence[Cell], weights: int, settle: bool, multiplicity: int, seed: int
) -> dict[str, Any]:
    """The checked settings that say how traces are read."""
    require_count("multiplicity", multiplicity)
    if multiplicity > 1 and min(cell.n_beta for cell in cells) < 10:
        raise ValueError("The correction for multiplicity is asymptotic: it needs n_beta ≥ 10.")
    return {"weights": weights, "settle": settle, "multiplicity": multiplicity, "seed": seed}


@synonyms(batch="data")
@validate_arguments()
def llc(
    subject: Subject,
    at: Weights | None = None,
    *,
    data: Data | None = None,
    n_beta: float | None = None,
    localization: float | None = None,
    step_size: float | None = None,
    chains: int | None = None,
    steps: int | None = None,
    burn_in: int | None = None,
    batch_size: int | None = None,
    only: str | Sequence[str] | None = None,
    settle: bool = False,
    multiplicity: int = 1,
    strict: bool = True,
    together: bool = True,
    seed: int = 0,
) -> LearningCoefficient:
    """Estimate the local learning coefficient, nβ (E L(w) - L(w*)), by Langevin dynamics.

    `subject` is a run, or a function `loss(weights, *data)` with a scalar value, whose weights w*
    are `at`: a tensor of any shape, or a dict of them. `localization` is the pull γ towards w*.
    The step size is tuned during the burn-in unless it is given. `only` names the weights that
    move, as in "blocks.0.*".

    The estimate is reliable only if `status` is "ok". For a function without `data`, the default
    nβ is raised once if the estimate turns out to depend on it.

    A diverged or negative estimate raises `UnreliableEstimate`, or is NaN if not `strict`.
    `settle` measures from where a chain without noise settles, for weights that are not yet at a
    minimum. A known `multiplicity` m adds the (m - 1) / log nβ that finite nβ leaves out.

    >>> import torch
    >>> round(llc(lambda w: w[:4].square().sum(), torch.zeros(10), steps=200).estimate)
    2
    """
    land = landscape(subject, at, data, batch_size, only, together, seed)
    cell = Cell(
        n_beta=land.n_beta if n_beta is None else n_beta,
        localization=land.defaults["localization"] if localization is None else localization,
        step_size=step_size,
    )
    given = reading([cell], len(land.start), settle, multiplicity, seed) | land.facts
    sizes = schedule(land, chains, steps, burn_in)
    (traces,) = sample(land, [cell], *sizes, seed)
    result = LearningCoefficient(traces, given)
    has_default_scale = n_beta is None and localization is None and step_size is None
    if has_default_scale and data is None and result.status == "scale-dependent":
        factor = traces.quench.factor if traces.quench else 1
        if factor >= CONCLUSIVE_QUENCH_FACTOR:
            cell = cell.replace(n_beta=cell.n_beta * factor / MIN_QUENCH_FACTOR)
            result = LearningCoefficient(sample(land, [cell], *sizes, seed)[0], given)
    if strict and result.status in REFUSALS:
        error = UnreliableEstimate(f"{result.summary} With strict=False you get the traces.")
        error.result = result
        raise error
    return result
