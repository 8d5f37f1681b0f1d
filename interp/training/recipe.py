"""How a model is trained."""

import math
from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from interp.core.config import Config
from interp.core.limits import unknown
from interp.tasks import Task

MAX_CHECKPOINTS = 1000
Share = Annotated[float, Field(ge=0, le=1)]


class Curriculum(Config):
    """Start on an easier task and move to the real one in equal stages.

    `start` holds whole-number settings of the task. A promotion comes `every` so many steps; with
    `above` or `below`, only if the task's main metric has passed that value.

    >>> from interp.tasks import Dyck
    >>> Curriculum({"length": 16}, stages=8).task(Dyck(length=128), stage=1).length
    32
    """

    start: dict[str, int]
    stages: int = Field(16, ge=2)
    every: int = Field(100, ge=1)
    above: float | None = None
    below: float | None = None

    @property
    def gated(self) -> bool:
        """Whether promotions wait for a score."""
        return self.above is not None or self.below is not None

    def task(self, final: Task, stage: int) -> Task:
        """The task at a stage, from 0 to `stages - 1`."""
        settings = {}
        for name, first in self.start.items():
            if not isinstance(last := dict(final).get(name), int):
                known = [name for name, value in final if isinstance(value, int)]
                raise unknown(f"whole-number setting of {type(final).__name__}", name, known)
            settings[name] = round(first + (last - first) * stage / (self.stages - 1))
        return final if stage == self.stages - 1 else final.easier(**settings)


class Recipe(Config):
    """The settings of training. Each is also a keyword of `ip.train`.

    >>> Recipe(steps=100, warmup=0.1, decay=0.5).rate(75)
    0.5
    """

    steps: int = Field(2000, ge=1, le=10**8)
    batch_size: int = Field(64, ge=1)
    optimizer: Literal["muon", "adamw"] = "muon"  # Muon leaves all but block matrices to AdamW
    lr: float = Field(1e-2, gt=0)
    betas: tuple[Share, Share] = (0.9, 0.98)
    momentum: float = Field(0.95, ge=0, lt=1)  # Muon's
    weight_decay: float = Field(0.0, ge=0)
    clip: float | None = Field(1.0, gt=0)  # the largest gradient norm
    warmup: Share = 0.03  # the share of the steps over which the rate rises
    decay: Share = 0.6  # and over which it falls to zero at the end; 0 keeps it constant
    schedule: Literal["linear", "cosine"] = "linear"  # the shape of the fall
    curriculum: Curriculum | None = None
    position_shift: int = Field(0, ge=0, le=2**24)  # each sequence starts at random, up to this
    precision: Literal["auto", "bf16", "fp32"] = "auto"
    # How many earlier weights to keep, log-spaced, or the steps after which to keep them.
    checkpoints: (
        Annotated[int, Field(ge=0, le=MAX_CHECKPOINTS)]
        | Annotated[tuple[PositiveInt, ...], Field(max_length=MAX_CHECKPOINTS)]
    ) = 0

    def rate(self, step: int) -> float:
        """The share of `lr` that is used at a step, counting from 0."""
        rise = min(1, (step + 1) / max(1, self.warmup * self.steps))
        fall = min(1, (self.steps - step) / max(1, self.decay * self.steps))
        return rise * (fall if self.schedule == "linear" else math.sin(fall * math.pi / 2) ** 2)

    def kept_steps(self) -> set[int]:
        """After which numbers of steps the weights are kept."""
        if isinstance(self.checkpoints, tuple):
            return {step for step in self.checkpoints if step < self.steps}
        return {round(self.steps ** (i / self.checkpoints)) for i in range(self.checkpoints)}
