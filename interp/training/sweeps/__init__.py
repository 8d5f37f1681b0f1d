"""Training a grid of runs."""

from interp.training.sweeps.result import Spread, Sweep
from interp.training.sweeps.sweep import sweep

__all__ = ["Spread", "Sweep", "sweep"]
