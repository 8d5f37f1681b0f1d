"""The local learning coefficient: how fast the volume of good weights shrinks near a minimum."""

from interp.analysis.llc.estimate import LearningCoefficient, UnreliableEstimate, llc
from interp.analysis.llc.sweep import LLCSweep, llc_sweep

__all__ = ["LLCSweep", "LearningCoefficient", "UnreliableEstimate", "llc", "llc_sweep"]
