"""Stochastic gradient Langevin dynamics, for every chain and every setting at once.

The target is exp(-nβ L(w) - γ/2 |w - w*|²). A step is

    w ← w - ε/2 (nβ ∇L_batch(w) + γ (w - w*)) + √ε (ξ_t + ξ_t+1) / 2.

Averaging two successive noises (Leimkuhler and Matthews) costs nothing, and makes the step exact on
a quadratic loss at any stable ε, where the usual step overestimates by 1 / (1 - εh/4).

That is the BAOAB splitting of Langevin dynamics with no momentum, which is the form used here.

A loss function without minibatches gets more. Its tuned steps have momentum and a preconditioner.
After the draws its chains are quenched: they continue at a far larger nβ. The learning coefficient
does not depend on nβ, and a flat direction stays at zero energy, but the energy that a soft
direction lacked (because it had not mixed, or γ confined it) is multiplied and becomes visible.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from einops import rearrange
from jaxtyping import Bool, Float
from pydantic import Field
from torch import Tensor

from interp.analysis.llc.adaptation import (
    CellValues,
    Offsets,
    Preconditioner,
    StepSizeTuner,
    plan_preconditioner_updates,
)
from interp.analysis.llc.landscape import ROUNDING, Landscape
from interp.core.config import Config
from interp.core.limits import require_count, require_memory
from interp.core.seeds import stream

# A weight's drift is cut to this many noise lengths √ε. A stable step drifts by less than one, so
# this only stops a chain that strays into a very stiff region from being lost. Such draws are not
# counted.
CUT = 5.0
MAX_STEPS = 10**7
MIN_QUENCH_FACTOR, MAX_QUENCH_FACTOR = 4.0, 1e4
MAX_MOMENTUM = 0.95
DAMPING_COUNT = 40  # the momentum is low enough for the burn-in to span this many damping times


class Cell(Config):
    """One setting of the sampler. With no step size, it is tuned during the burn-in."""

    n_beta: float = Field(gt=0)
    localization: float = Field(gt=0)
    step_size: float | None = Field(None, gt=0)


@dataclass(frozen=True)
class Quench:
    """Each chain's mean energy, less the control's, after nβ was multiplied by `factor`.

    The energy of an outlying chain is NaN.
    """

    factor: float
    energies: Float[Tensor, " chain"]


@dataclass(frozen=True)
class Traces:
    """What the chains of one cell did. Row 0 is the control, which gets no noise."""

    cell: Cell  # with the step size that was used, along the stiffest direction if preconditioned
    burn_in: int
    energies: Float[Tensor, "row step"]  # nβ (L(w) - L(w*)), both on that step's minibatch
    cut: Bool[Tensor, "row step"]  # whether the drift had to be cut
    rounding: float  # energies below this are rounding error
    # nβ (w - w*) · ∇L / 2, with the two factors averaged over opposite thirds of the draws. A mixed
    # direction decorrelates and a flat one has no gradient, so only slow, curved directions count.
    slow_energies: Float[Tensor, " chain"]
    quench: Quench | None


@dataclass(frozen=True)
class _Phase:
    """The result of running every chain at a constant nβ."""

    offsets: Offsets  # after the last step
    step_size: CellValues
    energies: Float[Tensor, "cell row step"]
    cut: Bool[Tensor, "cell row step"]
    slow_energies: Float[Tensor, "cell chain"]


@dataclass
class _Sampler:
    """The state that persists from the draws to the quench."""

    land: Landscape
    localization: CellValues
    seed: int

    def __post_init__(self) -> None:
        self.preconditioner = Preconditioner()
        self.generator = stream(self.seed, "langevin", device=self.land.start.device)

    def run_phase(
        self,
        offsets: Offsets,
        n_beta: CellValues,
        step_size: CellValues | None,
        steps: int,
        burn_in: int,
        accelerate: bool,
    ) -> _Phase:
        """Take `steps` steps from `offsets`. If `step_size` is None, tune it until `burn_in`.

        `accelerate` adds the preconditioner and momentum, and requires a tuned step size.
        """
        land, preconditioner, shape = self.land, self.preconditioner, offsets.shape
        tuner = None
        if step_size is None:
            tuner = StepSizeTuner(land, n_beta, self.localization, self.seed)
            step_size = 1 / self.localization
        update_steps, window = plan_preconditioner_updates(shape, burn_in if accelerate else 0)
        window_steps = {end - lag for end in update_steps for lag in range(1, window + 1)}
        recent_steps: list[Offsets] = []
        recent_gradients: list[Offsets] = []
        order = torch.randint(len(land.batches), (steps,), generator=stream(self.seed, "order"))
        offsets, third = offsets.clone(), (steps - burn_in) // 3
        offset_sums, gradient_sums = offsets.new_zeros(2, 2, *shape)
        momentum = max(0.0, 1 - DAMPING_COUNT / max(burn_in, 1)) if accelerate else 0.0
        momentum = min(momentum, MAX_MOMENTUM)
        noise = offsets.new_zeros(shape[1:])
        noise[1:].normal_(generator=self.generator)
        velocity = noise.expand(shape).clone()
        losses, max_drifts = offsets.new_empty(2, steps, *shape[:2])

        for step, batch in enumerate(order.tolist()):
            if step <= burn_in:
                if is_update := step in update_steps:
                    preconditioner.update(recent_steps, recent_gradients)
                    recent_steps, recent_gradients = [], []
                if tuner and (is_update or step & (step - 1) == 0 or step == burn_in):
                    rounds = 12 if step == 0 else 5 if is_update else 2
                    step_size = tuner.tune(offsets[:, 1:], step_size, preconditioner, rounds)
                # With little friction, a chain that overshoots a steep wall cools slowly.
                noise_length = (step_size * (1 - 0.8 * momentum)).sqrt()
                half_length, drift_scale = noise_length / 2, -noise_length / 2
            values, gradient = land((land.start + offsets).flatten(0, 1), batch)
            gradient = gradient.view(shape).mul_(n_beta)
            if burn_in <= step < burn_in + third or step >= steps - third:
                index = int(step >= steps - third)
                offset_sums[index].add_(offsets)
                gradient_sums[index].add_(gradient)
            gradient.addcmul_(offsets, self.localization)
            gradient = preconditioner.transform_gradient(gradient)
            drift = gradient * drift_scale  # in noise lengths
            losses[step], max_drifts[step] = values.view(shape[:2]), drift.abs().amax(2)
            noise[1:].normal_(generator=self.generator)
            move = drift.clamp_(-CUT, CUT).mul_(2).add_(velocity)
            velocity = torch.add(noise * math.sqrt(1 - momentum**2), move, alpha=momentum)
            move.add_(velocity).mul_(half_length)
            offsets.add_(preconditioner.transform_step(move))
            if step in window_steps:
                recent_steps.append(move)
                recent_gradients.append(gradient)

        centre_losses = torch.stack([land.at_centre(batch) for batch in order.tolist()])
        rises = losses.cpu().double() - centre_losses.cpu().double()[:, None, None]
        # Subtracting the control cancels a slope at w* and the noise of the shared minibatches.
        offset_means, gradient_means = (
            (sums[:, :, 1:] - sums[:, :, :1]) / third for sums in (offset_sums, gradient_sums)
        )
        return _Phase(
            offsets,
            step_size * preconditioner.compute_min_scale(),
            n_beta.cpu().double() * rearrange(rises, "step cell row -> cell row step"),
            rearrange(max_drifts.cpu() > CUT, "step cell row -> cell row step"),
            (offset_means * gradient_means.flip(0)).sum(3).mean(0).cpu().double() / 2,
        )

    def run_quench(self, previous: _Phase, n_beta: CellValues, steps: int) -> list[Quench]:
        """Continue at the largest nβ that the rounding of the loss and of the weights allows."""
        start = self.land.start
        magnitude = (start + previous.offsets).abs().amax((1, 2), keepdim=True)
        weight_limit = previous.step_size / (4 * torch.finfo(start.dtype).eps * magnitude) ** 2
        loss_limit = ROUNDING / (n_beta * self.land.resolution)
        factors = weight_limit.minimum(loss_limit).nan_to_num(0)
        burn_in = steps // 2
        # The chains start √factor noise lengths from their new equilibrium and must reach it.
        factors = factors.clamp(max=min(MAX_QUENCH_FACTOR, (burn_in / 5) ** 2))
        factors = factors.clamp(min=MIN_QUENCH_FACTOR)
        phase = self.run_phase(previous.offsets, n_beta * factors, None, steps, burn_in, True)
        energies = (phase.energies - phase.energies[:, :1]).masked_fill(phase.cut, torch.nan)
        means = energies[:, 1:, burn_in:].nanmean(2)
        # A chain near a singular point has a small local curvature, and may not have relaxed. A
        # soft direction raises every chain, so dropping those beyond Tukey's outer fence keeps it.
        lower, upper = means.nanquantile(means.new_tensor([0.25, 0.75]), dim=1, keepdim=True)
        means = means.masked_fill(means > upper + 3 * (upper - lower), torch.nan)
        return list(map(Quench, factors.flatten().tolist(), means))


@torch.no_grad()
def sample(
    land: Landscape, cells: Sequence[Cell], chains: int, steps: int, burn_in: int, seed: int
) -> list[Traces]:
    """Run the chains of every cell from the centre. Cells share their noise and minibatches."""
    sampler, offsets, n_beta = _prepare_sampler(land, cells, chains, steps, seed)
    is_tuned = cells[0].step_size is None
    step_size = None if is_tuned else _stack_setting(land, cells, "step_size")
    phase = sampler.run_phase(offsets, n_beta, step_size, steps, burn_in, is_tuned and land.exact)
    quenches: Sequence[Quench | None] = [None] * len(cells)
    if land.exact:
        quenches = sampler.run_quench(phase, n_beta, steps // 2)
    return [
        Traces(
            cell.replace(step_size=cell.step_size or float(phase.step_size[index])),
            burn_in,
            phase.energies[index],
            phase.cut[index],
            cell.n_beta * land.resolution,
            phase.slow_energies[index],
            quenches[index],
        )
        for index, cell in enumerate(cells)
    ]


@torch.no_grad()
def tune_step_size(land: Landscape, cell: Cell, chains: int, burn_in: int, seed: int) -> float:
    """Return the step size that a burn-in without preconditioning arrives at."""
    steps = burn_in + 3
    sampler, offsets, n_beta = _prepare_sampler(land, [cell], chains, steps, seed)
    return float(sampler.run_phase(offsets, n_beta, None, steps, burn_in, False).step_size)


def _prepare_sampler(
    land: Landscape, cells: Sequence[Cell], chains: int, steps: int, seed: int
) -> tuple[_Sampler, Offsets, CellValues]:
    """Return a sampler, the chains' initial offsets and each cell's nβ."""
    _require_feasible(land, cells, chains, steps)
    sampler = _Sampler(land, _stack_setting(land, cells, "localization"), seed)
    offsets = land.start.new_zeros(len(cells), chains + 1, len(land.start))
    return sampler, offsets, _stack_setting(land, cells, "n_beta")


def _stack_setting(land: Landscape, cells: Sequence[Cell], name: str) -> CellValues:
    return land.start.new_tensor([getattr(cell, name) for cell in cells])[:, None, None]


def _require_feasible(land: Landscape, cells: Sequence[Cell], chains: int, steps: int) -> None:
    rows = len(cells) * (chains + 1)
    size = rows * (18 * land.start.nbytes + 64 * steps)
    require_memory(
        size, land.start.device, f"Running {rows:,} chains", "Use fewer, or fewer steps."
    )
    if max(cell.n_beta for cell in cells) * land.resolution > ROUNDING:
        raise ValueError(
            f"A loss of {land.at_centre(0):.3g} in {land.start.dtype} is too coarse for this "
            "n_beta. Lower n_beta, subtract a constant from the loss, or use float64."
        )


def schedule(
    land: Landscape, chains: int | None, steps: int | None, burn_in: int | None
) -> tuple[int, int, int]:
    """The numbers of chains, steps and burn-in steps, checked and with defaults filled in."""
    chains = land.defaults["chains"] if chains is None else chains
    steps = land.defaults["steps"] if steps is None else steps
    require_count("chains", chains, least=2)
    require_count("steps", steps, least=20)
    if steps > MAX_STEPS:
        raise ValueError(f"steps must be at most {MAX_STEPS:,}, not {steps:,}.")
    burn_in = steps // 2 if burn_in is None else burn_in
    require_count("burn_in", burn_in, least=0)
    if steps - burn_in < 10:
        raise ValueError(f"burn_in={burn_in} leaves fewer than 10 of the {steps} steps as draws.")
    return chains, steps, burn_in
