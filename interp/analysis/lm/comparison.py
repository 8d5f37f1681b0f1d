"""In-context learning against one pass of fine-tuning (Dai et al.), with Deutch et al.'s fixes."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pandas as pd
import torch

from interp.analysis.entry import validate_arguments
from interp.analysis.lm.cases import Case, pairings
from interp.analysis.lm.finetune import RATES, Loss, Rates
from interp.analysis.lm.intervals import answered, crossed_interval, share_interval
from interp.analysis.lm.shots import commonest
from interp.analysis.lm.texts import FewShot
from interp.analysis.lm.tokens import language_model
from interp.analysis.lm.trial import Trial, rate_note
from interp.core.numbers import wide
from interp.core.result import Result
from interp.core.stats import CORRELATION
from interp.core.words import synonyms
from interp.nn import Transformer

if TYPE_CHECKING:
    from matplotlib.figure import Figure

CONTROLS = ("untrained", "wrong labels", "baseline")


@dataclass(frozen=True, repr=False)
class Comparison(Result):
    """How alike the two are, by measure and case, with 95% intervals over queries and draws.

    - "model": the model in context against itself fine-tuned.
    - "untrained": the same for an untrained model.
    - "wrong labels": the model in context against itself fine-tuned on wrong labels.
    - "baseline": the measure with fine-tuning left out, or replaced by noise.
    - "another order": the model in context against itself in context, reordered. Not a control:
      it shows what agreement looks like.

    `exceeds` says where the model is clearly above a control. `layers` has the measures by layer,
    and `accuracy` each way of answering.
    """

    table: pd.DataFrame
    exceeds: pd.DataFrame
    layers: pd.DataFrame
    accuracy: pd.DataFrame
    settings: Mapping[str, Any]

    @property
    def summary(self) -> str:
        scores, passed = self.accuracy["accuracy"], self.exceeds.all(axis=1)
        above, draws = ", ".join(passed.index[passed]), len(self.settings["demonstrations"])
        learned = self.accuracy["low"] > max(scores["zero-shot"], scores["majority"])
        idle = [way for way in ("in context", "fine-tuned") if not learned[way]]
        sentences = [
            f"Accuracy is {scores['zero-shot']:.0%} zero-shot, {scores['in context']:.0%} in "
            f"context, {scores['fine-tuned']:.0%} fine-tuned ({rate_note(self.settings)}) and "
            f"{scores['fine-tuned on wrong labels']:.0%} fine-tuned on wrong labels.",
            f"The model {' or '.join(idle)} is not clearly better than zero-shot and the majority "
            "label, so there may be little learning to compare."
            if idle
            else "",
            f"The two are more alike than under all three controls on: {above}."
            if above
            else "On no measure are the two clearly more alike than under all three controls.",
            f"Intervals are over {self.settings['queries']} queries "
            + (f"and {draws} draws." if draws > 1 else "only: other demonstrations may differ."),
            f"Rec2FTP rests on {self.table['queries']['Rec2FTP', 'model']} of the queries.",
        ]
        return " ".join(filter(None, sentences))

    def _brief(self) -> pd.DataFrame:
        return wide(self.table["value"], 1).round(3)

    def plot(self, ax: Any = None) -> "Figure":
        from interp.views.lm import similarities

        return similarities(self.table, ax)


@synonyms(lr="learning_rate")
@validate_arguments()
@torch.no_grad()
def compare(
    model: Transformer,
    data: FewShot,
    *,
    shots: int = 16,
    queries: int | None = None,
    draws: int = 3,
    learning_rate: Rates = RATES,
    loss: Loss = "text",
    keep_embeddings: bool = False,
    seed: int = 0,
) -> Comparison:
    """Does showing the demonstrations change the model as training on them does?

    Fine-tuning takes one SGD step on each, in the prompt's order, in the key and value projections,
    with the `loss` on its whole "text" or its "label". Of several rates, the best on further texts
    is used. With `keep_embeddings`, the untrained control has the model's embeddings and norms.
    The model's weights are never written to.

    >>> import interp as ip, transformers
    >>> model = ip.Transformer(ip.ModelConfig(n_layers=1, d_model=16, d_vocab=384, n_ctx=256))
    >>> model.tokenizer, data = transformers.ByT5Tokenizer(), ip.lm.example_texts(n=8)
    >>> compare(model, data, shots=2, draws=1, learning_rate=0.01).exceeds.columns.tolist()
    ['untrained', 'wrong labels', 'baseline']
    """
    model = language_model(model)
    trial = Trial(
        model,
        data,
        shots=shots,
        queries=queries,
        draws=draws,
        rates=learning_rate,
        loss=loss,
        seed=seed,
    )
    cases: dict[str, list[Case]] = {name: [] for name in ("model", *CONTROLS)}
    hits = defaultdict(list)
    for pairing, (right, wrong) in pairings(model, trial, also_wrong=True):
        case, tuned = pairing.fine_tuned(right)
        found = {"model": case, "wrong labels": pairing.fine_tuned(wrong)[0]}
        found["baseline"] = pairing.baseline(tuned)
        if shots > 1:
            found["another order"] = pairing.reordered()
        for name, each in found.items():
            cases.setdefault(name, []).append(each)
        hits["zero-shot"].append(pairing.zero.correct(trial.truth))
        hits["in context"].append(pairing.few.correct(trial.truth))
        hits["fine-tuned"].append(case.correct)
        hits["fine-tuned on wrong labels"].append(found["wrong labels"].correct)
    untrained = _untrained(model, keep_embeddings, seed)
    for pairing, (right,) in pairings(untrained, trial, also_wrong=False):
        cases["untrained"].append(pairing.fine_tuned(right)[0])
        hits["untrained, in context"].append(pairing.few.correct(trial.truth))

    shares = {name: share_interval(torch.stack(each)) for name, each in hits.items()}
    shares["majority"] = (commonest(trial.truth), math.nan, math.nan)
    accuracy = pd.DataFrame(list(shares.values()), list(shares), ["accuracy", "low", "high"])
    settings = {**trial.settings, "keep_embeddings": keep_embeddings}
    return Comparison(*_tables(cases), accuracy, settings)


def _tables(cases: Mapping[str, list[Case]]) -> tuple[pd.DataFrame, pd.DataFrame, pd.DataFrame]:
    """The measures, where the model exceeds each control, and the measures by layer."""
    measures, rows, layers = list(cases["model"][0].measures), {}, {}
    exceeds = pd.DataFrame(False, pd.Index(measures, name="measure"), list(CONTROLS))
    for measure in measures:
        found = {
            name: torch.stack([case.measures[measure] for case in draws])
            for name, draws in cases.items()
        }
        for name, values in found.items():
            means = values.nanmean(2)
            if measure == "Rec2FTP":  # each case counts other queries, so they cannot be paired
                rows[measure, name] = (*share_interval(means), answered(means))
                above = rows[measure, "model"][1] > rows[measure, name][2]
            else:
                rows[measure, name] = (*crossed_interval(means, CORRELATION), answered(means))
                layers[measure, name] = values.nanmean((0, 1)).tolist()
                above = crossed_interval(found["model"].nanmean(2) - means)[1] > 0
            if name in CONTROLS:
                exceeds.loc[measure, name] = above
    table, by_layer = (
        pd.DataFrame(
            list(each.values()), pd.MultiIndex.from_tuples(each, names=["measure", "case"])
        )
        for each in (rows, layers)
    )
    table = table.set_axis(["value", "low", "high", "queries"], axis=1)
    return table, exceeds, by_layer.rename_axis(columns="layer")


def _untrained(model: Transformer, keep_embeddings: bool, seed: int) -> Transformer:
    fresh = Transformer(model.config, seed).to(model.W_U)
    for name, parameter in fresh.named_parameters():
        if keep_embeddings and ".attn." not in name and ".mlp." not in name:
            parameter.copy_(model.get_parameter(name))
    return fresh
