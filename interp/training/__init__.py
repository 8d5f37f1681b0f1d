"""Training, storing and finding runs."""

from interp.training.evaluation import Evaluation
from interp.training.ledger import TrainingDiverged
from interp.training.recipe import Curriculum, Recipe
from interp.training.run import Run

__all__ = ["Curriculum", "Evaluation", "Recipe", "Run", "TrainingDiverged"]
