"""From distances to a verdict, and from the verdict to plain sentences."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pandas as pd
import torch
from torch import Tensor

from interp.analysis.icl.bounds import LOWER_BOUND
from interp.analysis.icl.outliers import cap_outliers, estimate_capped_mean
from interp.analysis.icl.trials import Behaviour
from interp.core.result import Result
from interp.core.words import counted
from interp.learners import Learner

if TYPE_CHECKING:
    from matplotlib.figure import Figure

YES, NO, UNDECIDED = "gradient descent", "not gradient descent", "undecided"
LEVEL = 0.99  # of each interval, so that the five kinds of prompt together have 95%
LEAST_GAIN = 0.01  # the share of the error of predicting zero that a subject must remove
TIE = 0.1  # a simpler candidate is preferred unless it is this share of the margin further away
RIVAL_RATIO = 0.5  # a match that is within this fraction of GD's minimum distance excludes GD
NESTING = ("GD (", "GD++", "preconditioned GD")  # these families all contain GD


@dataclass(frozen=True)
class Evidence:
    seen: dict[str, Behaviour]  # the subject, by kind of prompt
    predictions: dict[str, dict[str, Tensor]]  # by candidate, then by kind of prompt
    minimum_gaps: dict[tuple[int, str], Tensor]  # of any GD, by example count and method
    gain: list[float]  # with the ends of its interval
    order_sensitivity: list[float]  # likewise


class Report(Result):
    """The `verdict`, the `best` candidate, and the `explanation` of both.

    `table` has a row for each candidate: its `distance` over all prompts, and the usual similarity
    measures on ordinary prompts, each beside an untrained model's. `by_prompts` gives the distance
    on each kind of prompt, and `learners` holds the tuned candidates. `gd_bounds` gives the least
    distance that any schedule can have on its worst kind of prompt, before outliers are capped.
    Every other distance caps each prompt's squared gap at four times the 99th percentile.

    >>> import interp as ip
    >>> task = ip.tasks.LinearRegression(d=2, points=5)
    >>> report = ip.icl.compare(ip.learners.OLS(), task, max_steps=1, n=32)
    >>> report.verdict, report.best
    ('not gradient descent', 'least squares')
    """

    def __init__(
        self,
        evidence: Evidence,
        learners: dict[str, Learner],
        similarities: pd.DataFrame,
        settings: Mapping[str, Any],
    ) -> None:
        self.learners, self.margin = learners, settings["margin"]
        self.settings = settings  # type: ignore[misc]
        self.gain, self.order_sensitivity = evidence.gain[0], evidence.order_sensitivity[0]
        self._evidence = evidence
        by_prompts: dict[tuple[str, str], list[float]] = {}
        overall = {}
        for name, predictions in evidence.predictions.items():
            gaps = torch.stack([seen.gaps(predictions[k]) for k, seen in evidence.seen.items()], 1)
            capped = cap_outliers(gaps, LEVEL)
            intervals = estimate_capped_mean(torch.cat([capped, capped.mean(2, True)], 2), LEVEL)
            *each, overall[name] = intervals.sqrt().T.tolist()
            by_prompts |= {(name, kind): row for kind, row in zip(evidence.seen, each, strict=True)}
        columns = ["distance", "low", "high"]
        index = pd.MultiIndex.from_tuples(by_prompts, names=["candidate", "prompts"])
        self.by_prompts = pd.DataFrame(list(by_prompts.values()), index, columns)
        table = pd.DataFrame.from_dict(overall, orient="index", columns=columns)
        self.table = table.join(similarities).rename_axis("candidate")  # type: ignore[misc]

        minimum_gaps = torch.stack(list(evidence.minimum_gaps.values()), 1)
        bounds = estimate_capped_mean(cap_outliers(minimum_gaps, LEVEL), LEVEL)
        index = pd.MultiIndex.from_tuples(evidence.minimum_gaps, names=["examples", "method"])
        self.gd_bounds = pd.DataFrame(bounds.sqrt().T.numpy(), index, columns)

        distance = table["distance"]
        descent = [name for name in learners if name.startswith("GD (")]
        self.best = self._select_simplest()
        self.closest_gd = self.best if self.best in descent else str(distance[descent].idxmin())
        self.indistinguishable = [name for name in learners if self._like_best(name)]
        self.verdict, self._reason = self._judge(descent)

    def _select_simplest(self) -> str:
        """The first candidate that ties with the closest, preferring those within the margin."""
        distance = self.table["distance"]
        tied = list(distance.index[distance <= distance.min() + TIE * self.margin])
        return next(filter(self._matches, tied), tied[0])

    def _describe_bound(self, threshold: float) -> str | None:
        """The strongest evidence that every schedule is further than `threshold`, if any."""
        bounds = self.gd_bounds["low"][self.gd_bounds["low"] > threshold].groupby("method").max()
        if LOWER_BOUND in bounds:
            return f"A lower bound for all learning rates is {bounds[LOWER_BOUND]:.1%}."
        if len(bounds):
            return (
                f"The converged fit of all learning rates differs by at least {bounds.max():.1%}."
            )
        return None

    def _of(self, name: str) -> pd.DataFrame:
        return pd.DataFrame(self.by_prompts.xs(name))

    def _matches(self, name: str) -> bool:
        return bool((self._of(name)["high"] < self.margin).all())

    def _like_best(self, name: str) -> bool:
        if name == self.best or (name.startswith(NESTING) and self.best.startswith("GD (")):
            return False
        best, other = (self._evidence.predictions[each] for each in (self.best, name))
        gaps = (Behaviour(best[kind], best[kind]).gaps(other[kind]).mean() for kind in best)
        return all(gap < self.margin**2 for gap in gaps)

    def _judge(self, descent: list[str]) -> tuple[str, str]:
        limit, margin = (
            counted(self.settings["max_steps"], "step"),
            f"the margin of {self.margin:.0%}",
        )
        rows = self._of(self.closest_gd)
        worst = rows["distance" if (rows["low"] > self.margin).any() else "high"].idxmax()
        distance, low, high = rows.loc[str(worst)]
        gap = f"{distance:.1%} ({low:.1%} to {high:.1%})"
        min_distance = min(self._of(name)["low"].max() for name in descent)
        all_differ = min_distance > self.margin
        if all_differ and (bound := self._describe_bound(self.margin)):
            within = list(rows.index[rows["high"] < self.margin])
            return NO, (
                f"No gradient descent of at most {limit} comes within {margin}. {bound} The "
                f"closest, {self.closest_gd}, differs by {gap} on {worst} prompts"
                + (f", though it matches on these: {', '.join(within)}." if within else ".")
            )
        if self.best not in descent and self._matches(self.best):
            rival_distance = self._of(self.best)["high"].max()
            threshold = max(rival_distance / RIVAL_RATIO, TIE * self.margin)
            if min_distance > threshold and (bound := self._describe_bound(threshold)):
                return NO, (
                    f"The subject is within {rival_distance:.1%} of {self.best} on every kind of "
                    f"prompt, and no gradient descent of at most {limit} comes that close. {bound}"
                )
        if not self._evidence.gain[1] > LEAST_GAIN:
            return UNDECIDED, "Matching gradient descent would mean nothing here."
        if all_differ:
            return UNDECIDED, (
                f"The closest schedule found, {self.closest_gd}, differs by {gap} on {worst} "
                "prompts, but neither a lower bound nor a converged fit excludes a closer one."
            )
        if not self._matches(self.closest_gd):
            return UNDECIDED, (
                f"{self.closest_gd} differs by {gap} on {worst} prompts, too near {margin} to "
                "call. A larger n narrows the intervals."
            )
        if self.best != self.closest_gd:
            return UNDECIDED, f"{self.closest_gd} is within {margin}, but {self.best} is closer."
        return YES, (
            f"{self.best} matches within {margin} on every kind of prompt; the largest gap is "
            f"{gap}, on {worst} prompts."
        )

    @property
    def explanation(self) -> str:
        """The verdict and its reasons in a few sentences."""
        sentences = [f"Verdict: {self.verdict}.", self._reason]
        if not self._evidence.gain[1] > LEAST_GAIN:
            sentences.append(
                "The subject has learned nothing: predicting zero is about as good, or better."
            )
            return " ".join(sentences)
        if self.verdict == NO or self.best != self.closest_gd:
            standard, overall = (
                self._of(self.best)["distance"]["standard"],
                self.table["distance"][self.best],
            )
            fit = "too near the margin on some prompts to call a match"
            if self._matches(self.best):
                fit = "within the margin everywhere"
            elif (self._of(self.best)["low"] > self.margin).any():
                fit = "which is not a match"
            sentences.append(
                f"The closest candidate is {self.best}, at {standard:.1%} on standard prompts and "
                f"{overall:.1%} overall, {fit}."
            )
        if rivals := " or ".join(self.indistinguishable):
            sentences.append(f"These prompts cannot tell {self.best} apart from {rivals}.")
        _, low, high = self._evidence.order_sensitivity
        if low > self.margin:
            sentences.append(
                f"Shuffling the examples changes the predictions by {self.order_sensitivity:.1%} "
                f"({low:.1%} to {high:.1%}), which batch gradient descent never does."
            )
        return " ".join(sentences)

    summary = explanation

    def numbers(self) -> dict[str, Any]:
        """Whether the verdict is yes, so that a sweep gives its share; then the measures."""
        return {"is gradient descent": self.verdict == YES, **dict(super().numbers().items())}

    def _brief(self) -> pd.DataFrame:
        shown = {
            **{name: name for name in ("distance", "low", "high")},
            "sensitivity_cosine": "sensitivity cosine",
            "untrained_sensitivity_cosine": "(untrained)",
            "error_similarity": "error similarity",
            "untrained_error_similarity": "(untrained) ",
        }
        return self.table[list(shown)].rename(columns=shown).round(4)

    def plot(self, ax: Any = None) -> "Figure":
        from interp.views.icl import distances

        return distances(self.by_prompts, self.margin, self.verdict, ax)
