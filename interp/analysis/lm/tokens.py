"""Few-shot prompts as token ids for one model."""

import itertools
from collections.abc import Sequence

import torch
from jaxtyping import Int
from torch import Tensor

from interp.analysis.lm.texts import FewShot, excerpt
from interp.core.limits import require_count
from interp.nn import Transformer
from interp.training import Run

Ids = list[int]
Example = tuple[Ids, Ids]  # a question and its answer


def language_model(subject: Transformer | Run) -> Transformer:
    """The model, if it is a transformer that predicts its own next token."""
    model = subject.model if isinstance(subject, Run) else subject
    if not isinstance(model, Transformer):
        raise TypeError(
            f"This needs an ip.Transformer, not a {type(model).__name__}. "
            'Open one with ip.import_model("openai-community/gpt2").'
        )
    if not model.config.causal or model.config.output_width != model.config.d_vocab:
        raise ValueError("This needs a causal model that predicts its own next token.")
    return model


def start_tokens(model: Transformer) -> Ids:
    """What every sequence begins with: the tokenizer's start token, if there is one."""
    start = getattr(model.tokenizer, "bos_token_id", None)
    return [] if start is None else [start]


MAX_CHARACTERS = 200_000


class Prompts:
    """The parts of a prompt are tokenised apart, so each has the same ids wherever it stands."""

    def __init__(self, model: Transformer, data: FewShot) -> None:
        if not isinstance(data, FewShot):
            raise TypeError(f"Pass ip.lm.FewShot(texts, labels), not a {type(data).__name__}.")
        self.tokenizer = model.tokenizer
        if self.tokenizer is None:
            raise ValueError(
                "This model has no tokenizer. Import one that has, or set model.tokenizer to a "
                "Hugging Face tokenizer."
            )
        self.data, self.start = data, start_tokens(model)
        self.limit = model.config.n_ctx if model.config.positions == "learned" else None
        # Before a word, GPT-2 reads "\n\n" as two tokens; at the end of a string, as a rare one.
        cut = len(data.ending) - data.ending[-1:].isspace()
        self.ending = self._encode(data.ending[:cut]) + self._encode(data.ending[cut:])
        self.answers = [self._encode(data.answer(label)) for label in data.classes]
        self.choices = self.answers  # the continuations whose probabilities are compared
        if self._clash():  # "good" would always beat "good enough", unless it must then stop
            self.choices = [answer + self.ending for answer in self.answers]
        if clash := self._clash():
            raise ValueError(
                f"The tokens of the label {clash[1]!r} begin with those of {clash[0]!r}, so the "
                "model cannot choose between them. Rename one with names=, or add a separator."
            )

    def _encode(self, text: str) -> Ids:
        require_count("The length of a text", len(text), least=0, most=MAX_CHARACTERS)
        plain = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
        return self.tokenizer.encode(text, **plain)

    def _clash(self) -> tuple[str, str] | None:
        named = zip(self.data.classes, self.choices, strict=True)
        pairs = itertools.permutations(named, 2)
        return next(((a, b) for (a, short), (b, ids) in pairs if ids[: len(short)] == short), None)

    def truth(self, rows: Sequence[int]) -> Int[Tensor, " row"]:
        """The number of each row's label."""
        return torch.tensor([self.data.classes.index(self.data.labels[row]) for row in rows])

    def examples(self, rows: Sequence[int], *, wrong: bool = False) -> list[Example]:
        """The rows as demonstrations. If `wrong`, each gets the label after its own."""
        labels = (self.truth(rows) + wrong) % len(self.answers)
        return [
            (self._encode(self.data.question(self.data.texts[row])), self.answers[int(label)])
            for row, label in zip(rows, labels, strict=True)
        ]

    def prefix(self, rows: Sequence[int]) -> Ids:
        """All that comes before the query."""
        shown = (question + answer + self.ending for question, answer in self.examples(rows))
        return [*self.start, *itertools.chain(*shown)]

    def longest(self, draws: Sequence[list[int]]) -> list[int]:
        """The draw of demonstrations with the most tokens."""
        return max(draws, key=lambda rows: len(self.prefix(rows)))

    def paired_tokens(self, a: list[Example], b: list[Example]) -> tuple[list[int], list[int]]:
        """Where the same tokens stand in two lists of demonstrations, reordered or relabelled.

        Two labels of one question are paired as far as the shorter goes.
        """

        def places(examples: list[Example]) -> dict[tuple[object, ...], int]:
            tokens = (
                (tuple(question), part, index)
                for question, answer in examples
                for part, ids in enumerate((question, answer, self.ending))
                for index in range(len(ids))
            )
            return {token: place for place, token in enumerate(tokens)}

        here, there = places(a), places(b)
        both = [token for token in here if token in there]
        return [here[token] for token in both], [there[token] for token in both]

    def questions(self, queries: Sequence[int | str], after: Sequence[int] = ()) -> list[Ids]:
        """Rows or new texts as queries, if each fits in the context `after` those rows."""
        texts = [each if isinstance(each, str) else self.data.texts[each] for each in queries]
        questions = [self._encode(self.data.question(text)) for text in texts]
        longest, text = max(zip(map(len, questions), texts, strict=True))
        sizes = [len(question + answer + self.ending) for question, answer in self.examples(after)]
        alone = len(self.start) + longest + max(map(len, self.choices)) - 1
        if self.limit is not None and alone + sum(sizes) > self.limit:
            fit = sum(alone + size <= self.limit for size in itertools.accumulate(sizes))
            way_out = f"Only {fit} of these demonstrations fit: use fewer shots or shorter texts."
            raise ValueError(
                f"The prompt with {len(after)} demonstrations and the query {excerpt(text)} has "
                f"{alone + sum(sizes):,} tokens, but the model's context holds {self.limit:,}. "
                + (way_out if alone <= self.limit else "That text is too long on its own.")
            )
        return questions
