"""What the layers of a regression model compute on the way to its answer."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from interp import learners
from interp.activations.sites import residual_stream
from interp.analysis.entry import validate_arguments
from interp.analysis.icl.measures import MIN_EXCESS, cosine
from interp.analysis.icl.subject import ModelLearner, regression_task
from interp.analysis.icl.trials import tame
from interp.analysis.probes.fit import fit_ridge
from interp.core.limits import require_count
from interp.core.result import Result
from interp.core.stats import CORRELATION, ratio_interval
from interp.learners.checks import check_pairs
from interp.tasks import Prompts
from interp.training import Run

if TYPE_CHECKING:
    from matplotlib.figure import Figure

GD_STEPS = [2**power for power in range(9)]
NEWTON_STEPS = range(1, 23)
RATES = (0.05, 0.1, 0.2, 0.35, 0.6, 1.0)  # over the variance of an input coordinate


@dataclass(frozen=True, repr=False)
class Layers(Result):
    """For each layer: its read-out's error, and the step counts that it most resembles.

    The `table`'s "GD excess" is the similarity less an untrained model's, with its interval.
    "GD steps" is missing unless that interval is above `MIN_EXCESS`; likewise for "Newton".
    `similarity["GD"]` is the heat map, layers by steps, and `exceeds_control["GD"]` marks its
    cells that pass the same test.
    """

    table: pd.DataFrame
    similarity: dict[str, pd.DataFrame]
    exceeds_control: dict[str, pd.DataFrame]
    settings: Mapping[str, Any]

    @property
    def summary(self) -> str:
        return " ".join(
            [
                self._describe_family("Newton", "Newton's method", "iterations"),
                self._describe_family("GD", "GD", "steps"),
            ]
        )

    def _describe_family(self, name: str, title: str, unit: str) -> str:
        matched = self.table[f"{name} steps"].notna()
        if not matched.any():
            return f"No layer resembles {title} more than an untrained model does."
        rows = self.table[matched]
        last = rows.iloc[-1]
        sentences = [
            f"The errors of {_format_layers(rows.index)} most resemble those of {title} with "
            f"{unit} = {', '.join(map(str, rows[f'{name} steps']))} (at most "
            f"{self.similarity[name].columns[-1]} were tried). At layer {rows.index[-1]} the "
            f"similarity is {last[name]:.3f}, which exceeds an untrained model's by "
            f"{last[f'{name} excess']:.3f} ({last[f'{name} excess low']:.3f} to "
            f"{last[f'{name} excess high']:.3f})."
        ]
        if not matched.all():
            unmatched = _format_layers(self.table.index[~matched])
            sentences.append(f"At {unmatched} the similarity does not exceed an untrained model's.")
        return " ".join(sentences)

    def _brief(self) -> pd.DataFrame:
        hidden = self.table.columns.str.endswith(("low", "high", "excess"))
        return self.table.loc[:, ~hidden].astype(float)

    def plot(self, ax: Any = None) -> "Figure":
        from interp.views.icl import heat_maps

        return heat_maps(self.similarity, self.exceeds_control, ax)


def _format_layers(indices: pd.Index) -> str:
    return f"{'layer' if len(indices) == 1 else 'layers'} {', '.join(map(str, indices))}"


def _layer_errors(run: Run, fitting: Prompts, test: Prompts) -> Float[Tensor, "layer prompt pos"]:
    """The errors, from one example on, of an affine read-out fitted to each layer."""
    learner, sites = ModelLearner(run), residual_stream(run.model)[1:]

    def features(prompts: Prompts) -> tuple[Tensor, ...]:
        xs, shown = prompts.xs, torch.arange(1, prompts.xs.shape[1])
        found = learner.read(xs[:, :-1], prompts.ys[:, :-1], xs[:, 1:], shown, sites)
        layers = found.chunk(len(sites), 2)
        final = getattr(run.model, "ln_final", None)  # the model's own read-out sees it too
        return (
            tuple(final.unhooked(x.to(run.model.device)).cpu() for x in layers) if final else layers
        )

    targets = fitting.ys[:, 1:]
    held = (torch.arange(len(targets)) % 5 == 0).repeat_interleave(targets.shape[1])
    readouts = [fit_ridge(x.flatten(0, 1), targets.reshape(-1, 1), held) for x in features(fitting)]
    guesses = [read(x)[..., 0] for read, x in zip(readouts, features(test), strict=True)]
    return tame(torch.stack(guesses)) - test.ys[:, 1:]


@validate_arguments()
@torch.no_grad()
def layers(run: Run, *, n: int = 512, seed: int = 0) -> Layers:
    """Compare each layer with GD and Newton's method at many step counts (Fu et al. 2024).

    The measure is the cosine between two learners' errors over a prompt. For each layer and count,
    GD gets the rate and scale that suit it best, chosen on other prompts. A step count is reported
    only where the similarity exceeds an untrained model's on the same prompts. The intervals of
    that difference hold for all cells at once, so selecting the best cell does not bias the test.

    >>> import interp as ip
    >>> layers(ip.load("regression"), n=32).table["error"].is_monotonic_decreasing
    True
    """
    require_count("n", n, least=32)
    task = regression_task(run.task)
    fitting, test = task.prompts(4 * n, 2 * seed), task.prompts(n, 2 * seed + 1)
    for prompts in (fitting, test):
        check_pairs(prompts.xs, prompts.ys)
    own, blank = _layer_errors(run, fitting, test), _layer_errors(run.untrained(), fitting, test)
    spare, unit = n // 4, 1 / float(fitting.xs.square().mean())

    def predict(learner: learners.Learner, rows: slice) -> Float[Tensor, "prompt pos"]:
        return tame(learner(test.xs[rows], test.ys[rows]))[:, 1:]

    tuning_rows, test_rows = slice(spare), slice(spare, None)
    tuning_labels, test_labels = test.ys[tuning_rows, 1:], test.ys[test_rows, 1:]

    def descent(steps: int) -> Float[Tensor, "layer prompt pos"]:
        """The errors of the GD that suits each layer, as it is or rescaled as a read-out is."""
        options, similarities = [], []
        for rate in RATES:
            learner = learners.GD(steps, rate * unit)
            predictions = predict(learner, tuning_rows)
            fitted_scale = (predictions * tuning_labels).sum() / predictions.square().sum()
            for scale in (1.0, float(fitted_scale.nan_to_num())):
                options.append((learner, scale))
                errors = scale * predictions - tuning_labels
                similarities.append(cosine(own[:, tuning_rows], errors).mean(1))
        selected = [options[index] for index in torch.stack(similarities).argmax(0).tolist()]
        outputs = {learner: predict(learner, test_rows) for learner in dict(selected)}
        return torch.stack([scale * outputs[learner] for learner, scale in selected]) - test_labels

    families = {
        "Newton": {k: predict(learners.Newton(k), test_rows) - test_labels for k in NEWTON_STEPS},
        "GD": {steps: descent(steps) for steps in GD_STEPS},
    }
    index = pd.RangeIndex(len(own), name="layer")
    table = pd.DataFrame({"error": own[..., -1].square().mean(1) / task.error_scale}, index)
    level = 1 - 0.05 / (len(own) * sum(map(len, families.values())))  # Bonferroni
    maps, exceeds_control = {}, {}
    for name, family in families.items():
        alike, control = (
            torch.stack([cosine(side[:, spare:], theirs) for theirs in family.values()], 2)
            for side in (own, blank)
        )
        alike, control = alike.transpose(0, 1), control.transpose(0, 1)  # prompt, layer, steps
        columns = pd.Index(family, name="steps")
        excess = ratio_interval(alike - control, level=level, support=CORRELATION.difference)
        maps[name] = pd.DataFrame(alike.mean(0).numpy(), index, columns)
        exceeds_control[name] = pd.DataFrame((excess[1] > MIN_EXCESS).numpy(), index, columns)
        best = (slice(None), torch.arange(len(own)), alike.mean(0).argmax(1))
        step_counts = maps[name].idxmax(axis=1).astype("Int64")
        table[f"{name} steps"] = step_counts.where((excess[best][1] > MIN_EXCESS).numpy())
        interval = ratio_interval(alike[best], support=CORRELATION)
        table[[name, f"{name} low", f"{name} high"]] = interval.T.numpy()
        table[f"{name} untrained"] = control[best].mean(0).numpy()
        table[[f"{name} excess{end}" for end in ("", " low", " high")]] = excess[best].T.numpy()
    settings = {"task": task, "prompts": n - spare, "seed": seed}
    return Layers(table, maps, exceeds_control, settings)
