"""Classifying with a few-shot prompt, and accuracy against the number of shots."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pandas as pd
import torch

from interp.analysis.entry import validate_arguments
from interp.analysis.lm.intervals import share_interval
from interp.analysis.lm.passes import Context, read
from interp.analysis.lm.texts import FewShot, strings
from interp.analysis.lm.tokens import Prompts, language_model
from interp.core.limits import MAX_REPEATS, require_count
from interp.core.result import Result
from interp.nn import Transformer

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@validate_arguments()
@torch.no_grad()
def classify(
    model: Transformer,
    data: FewShot,
    texts: str | Iterable[str],
    demonstrations: Sequence[int] = (),
) -> pd.DataFrame:
    """Each label's probability for new texts, after these rows of `data` as demonstrations.

    A label's probability is that of all its tokens, normalised over the labels.

    >>> import interp as ip, transformers
    >>> model = ip.Transformer(ip.ModelConfig(n_layers=1, d_model=16, d_vocab=384, n_ctx=256))
    >>> model.tokenizer, data = transformers.ByT5Tokenizer(), ip.lm.example_texts(n=8)
    >>> classify(model, data, "A fine film.", demonstrations=[0, 1]).columns.tolist()
    ['negative', 'positive']
    """
    model = language_model(model)
    prompts, rows = Prompts(model, data), data.rows(demonstrations)
    texts = strings("texts", [texts] if isinstance(texts, str) else texts)
    if not texts:
        raise ValueError("There are no texts to classify.")
    questions = prompts.questions(texts, after=rows)
    found = read(model, Context.of(model, prompts.prefix(rows)), questions, prompts.choices)
    return pd.DataFrame(found.labels.exp().tolist(), pd.Index(texts, name="text"), data.classes)


@dataclass(frozen=True, repr=False)
class Accuracy(Result):
    """A row for each number of shots, with a 95% interval over queries and demonstrations.

    `majority` is the score for always giving the queries' commonest label. `one answer` is the
    share of queries that get the model's favourite label. `predictions` has every answer.
    """

    table: pd.DataFrame
    predictions: pd.DataFrame
    settings: Mapping[str, Any]

    @property
    def summary(self) -> str:
        table = self.table
        ends = " and ".join(
            f"{row.accuracy:.0%} ({row.low:.0%} to {row.high:.0%}) at {shots}"
            for shots, row in table.loc[table.index[[0, -1]].unique()].iterrows()
        )
        above = ", ".join(map(str, table.index[table["low"] > table["majority"]]))
        return (
            f"Accuracy on {self.settings['queries']} queries is {ends} shots. The majority label "
            f"scores {table['majority'].iloc[0]:.0%}; "
            + (
                f"the interval is above that at {above} shots."
                if above
                else "no interval clears it."
            )
        )

    def plot(self, ax: Any = None) -> "Figure":
        from interp.views.lm import accuracy_curve

        right = (self.predictions["answer"] == self.predictions["label"]).astype(float)
        draws = right.groupby([self.predictions["shots"], self.predictions["draw"]]).mean()
        return accuracy_curve(self.table, draws, ax)


@validate_arguments()
@torch.no_grad()
def accuracy(
    model: Transformer,
    data: FewShot,
    *,
    shots: int | Iterable[int] = (0, 1, 2, 4, 8, 16),
    queries: int | None = None,
    draws: int = 5,
    seed: int = 0,
) -> Accuracy:
    """Accuracy on held-out texts after each number of `shots`, over several `draws` of them.

    >>> import interp as ip, transformers
    >>> model = ip.Transformer(ip.ModelConfig(n_layers=1, d_model=16, d_vocab=384, n_ctx=256))
    >>> model.tokenizer, data = transformers.ByT5Tokenizer(), ip.lm.example_texts(n=8)
    >>> accuracy(model, data, shots=[0, 2], draws=2).table.index.tolist()
    [0, 2]
    """
    model = language_model(model)
    prompts, counts = Prompts(model, data), list(shots) if isinstance(shots, Iterable) else [shots]
    for count in counts:
        require_count("shots", count, least=0)
    if not (counts := sorted(set(map(int, counts)))):
        raise ValueError("Give at least one number of shots.")
    require_count("draws", draws, least=2, most=MAX_REPEATS)
    asked, pool = data.split(queries, counts[-1], seed)
    drawn = [data.draw(pool, counts[-1], seed, number) for number in range(draws)]
    questions = prompts.questions(asked, after=prompts.longest(drawn))

    answers: dict[int, list[torch.Tensor]] = {count: [] for count in counts}
    for number, rows in enumerate(drawn):
        context = Context.of(model, prompts.prefix(rows))  # fewer shots use its beginning
        for count in counts:
            if count or not number:  # with no shots, all draws are the same
                before = context[: len(prompts.prefix(rows[:count]))]
                found = read(model, before, questions, prompts.choices)
                answers[count].append(found.labels.argmax(1).cpu())

    truth = prompts.truth(asked)
    table = pd.DataFrame(
        [share_interval(torch.stack(each) == truth) for each in answers.values()],
        pd.Index(counts, name="shots"),
        ["accuracy", "low", "high"],
    )
    table["majority"] = commonest(truth)
    table["one answer"] = [sum(map(commonest, each)) / len(each) for each in answers.values()]
    predictions = pd.DataFrame(
        [
            (count, number, data.texts[row], data.labels[row], data.classes[answer])
            for count, each in answers.items()
            for number, given in enumerate(each)
            for row, answer in zip(asked, given.tolist(), strict=True)
        ],
        columns=["shots", "draw", "text", "label", "answer"],
    )
    settings = {"data": data, "queries": len(asked), "demonstrations": drawn, "seed": seed}
    return Accuracy(table, predictions, settings)


def commonest(labels: torch.Tensor) -> float:
    """The share of the most frequent label."""
    return int(labels.bincount().max()) / len(labels)
