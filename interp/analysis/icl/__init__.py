"""Which learning algorithm runs in a model's context."""

from interp.analysis.icl.comparison import compare
from interp.analysis.icl.curves import curves, side_by_side
from interp.analysis.icl.inside import layers
from interp.analysis.icl.linear_attention import repeat, scaling, weight_products
from interp.analysis.icl.pools import diversity
from interp.analysis.icl.report import Report
from interp.analysis.icl.solution import probe_solution
from interp.analysis.icl.subject import ModelLearner
from interp.analysis.icl.tuning import best_gd

__all__ = [
    "ModelLearner",
    "Report",
    "best_gd",
    "compare",
    "curves",
    "diversity",
    "layers",
    "probe_solution",
    "repeat",
    "scaling",
    "side_by_side",
    "weight_products",
]
