"""A task's inputs as plain words, without their start, end and padding tokens."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Int
from torch import Tensor

from interp.tasks import Batch
from interp.tasks.renumbered import name_of
from interp.training import Run
from interp.training.run import require_run

Word = tuple[int, ...]
Words = Int[Tensor, "word pos"]  # places in the alphabet, and then GAP
GAP = -1


def pack(words: Sequence[Word]) -> Words:
    """Words of any lengths as one tensor."""
    width = max(1, *map(len, words))
    return torch.tensor([word + (GAP,) * (width - len(word)) for word in words])


def lengths(words: Words) -> Int[Tensor, " word"]:
    return (words != GAP).sum(1)


def unpack(words: Words, sizes: Int[Tensor, " word"] | None = None) -> list[Word]:
    """Each row as a word, cut to its size if that is given."""
    sizes = lengths(words) if sizes is None else sizes
    return [tuple(row[:size]) for row, size in zip(words.tolist(), sizes.tolist(), strict=True)]


class Spelling:
    """How a run's task writes a word: `before`, the tokens of its symbols, then `after`.

    A task is `generative` if its targets are its next inputs. Its alphabet is then the tokens that
    it samples, and `final` marks those that nothing ever follows.
    """

    def __init__(self, run: Run, tool: str, causal: bool = True) -> None:
        require_run(run, tool)
        task = self.task = run.task
        batch = task.sample(256)
        if task.vocabulary is None or batch.targets.is_floating_point():
            raise ValueError(
                f"{tool} needs tokens as inputs and classes as outputs, "
                f"and {name_of(task)} has real numbers."
            )
        if causal and not run.model.config.causal:
            raise ValueError(f"{tool} needs a causal model, whose answers ignore later inputs.")
        frame = task.tokenize([])
        starts = int(bool(frame) and bool((batch.inputs[:, 0] == frame[0]).all()))
        self.before, self.after = frame[:starts], frame[starts:]

        followed = batch.real[:, 1:]
        predicted = (batch.targets[:, :-1] == batch.inputs[:, 1:])[followed]
        self.generative = task.classes is None and bool(followed.any() and predicted.all())
        seen = batch.inputs[batch.real].unique().tolist()
        known = seen if self.generative else range(len(task.vocabulary))
        others = {*frame, task.pad_id, *task.unused_ids}
        if self.generative:  # a start token that comes again later is a symbol too
            others -= set(self.before) & set(batch.inputs[:, 1:][followed].unique().tolist())
        self.tokens = torch.tensor([token for token in known if token not in others])
        self.alphabet = tuple(task.vocabulary[token] for token in self.tokens)
        self.final = ~torch.isin(self.tokens, batch.inputs[:, :-1][followed]) & self.generative
        if len(task.tokenize(self.alphabet[:1] * 2)) != len(frame) + 2:
            raise ValueError(f"{tool} cannot read a task that puts tokens between the symbols.")
        self.longest = (task.longest or batch.inputs.shape[1]) - len(frame)
        self._usual = int(batch.real.sum()) // len(batch)

    def sample(self, symbols: int, seed: int, min_strings: int = 16) -> Words:
        """At least `min_strings` words from the task, with about `symbols` symbols in all."""
        batch = self.task.sample(max(min_strings, symbols // self._usual), seed)
        places = torch.full((len(self.task.vocabulary or ()),), GAP)
        places[self.tokens] = torch.arange(len(self.tokens))
        return places[batch.inputs].where(batch.real, GAP)[:, len(self.before) :]

    def inputs(self, words: Words) -> tuple[Int[Tensor, "word pos"], Bool[Tensor, "word pos"]]:
        """The token ids of some words, and which of them are not padding."""
        ends = lengths(words)[:, None] + len(self.before)
        tokens = F.pad(self.tokens[words], (len(self.before), len(self.after)))
        tokens[:, : len(self.before)] = torch.tensor(self.before, dtype=torch.long)
        for offset, token in enumerate(self.after):
            tokens.scatter_(1, ends + offset, token)
        real = torch.arange(tokens.shape[1]) < ends + len(self.after)
        return tokens.where(real, self.task.pad_id or 0), real

    def annotate(self, words: Words) -> Batch:
        """The words with the task's answers, or a ValueError if the task does not allow one."""
        return self.task.annotate(*self.inputs(words))

    def text(self, word: Word) -> str:
        """A word as one would type it."""
        joint = "" if all(len(symbol) == 1 for symbol in self.alphabet) else " "
        return joint.join(self.alphabet[symbol] for symbol in word)
