"""The model as a black box that answers after every symbol of a word."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from interp.analysis.extraction.sparse import skipping_zeros
from interp.analysis.extraction.words import GAP, Spelling, Words, lengths, pack, unpack
from interp.automata import Machine
from interp.training import Run

SURE = 0.8  # an answer with less confidence is no evidence against a machine
CERTAIN = 0.999  # a model that never has less is taken to make no slips
ILLEGAL = 0  # the answer of a generative model from the first token that it forbids onwards
_LEGAL = 0.25  # of a uniform share: the least probability of a legal next token
_STEEP = 6  # the power of the ratio to that threshold that gives the odds of a decision


@dataclass(frozen=True)
class Answers:
    """The model's answer after each symbol, or GAP where there is none, and its confidence."""

    words: Words
    ids: Int[Tensor, "word pos"]
    confidence: Float[Tensor, "word pos"]

    @property
    def real(self) -> Bool[Tensor, "word pos"]:
        return self.ids != GAP

    @property
    def certain(self) -> bool:
        return bool((self.confidence[self.real] >= CERTAIN).all())

    def against(self, machine: Machine) -> Bool[Tensor, "word pos"]:
        """Where a machine from `Teacher.machine` answers otherwise."""
        return self.real & (machine.emit(self.words.clamp(min=0)) != self.ids)


class Teacher:
    """Answers are the likeliest class or, for a generative task, the set of legal next tokens.

    Sets are numbered as they turn up: `sets[id]` marks the symbols in each, and `first` is the set
    before any symbol.
    """

    def __init__(self, run: Run) -> None:
        self.run, self.spelling = run, Spelling(run, "extract_automaton")
        self._quick, self.tokens_read = skipping_zeros(run), 0
        nothing = torch.zeros(len(self.spelling.alphabet), dtype=torch.bool)
        self.sets, self.first = [nothing], ~nothing
        self._numbers: dict[int, int] = {}
        self._salts = torch.randint(
            2**48, nothing.shape, generator=torch.Generator().manual_seed(0)
        )
        if self.spelling.generative and self.spelling.before:
            self.first = self._legal(run.outputs(torch.tensor([self.spelling.before])))[0][0, -1]

    def ask(self, words: Words, *, strict: bool = True) -> Answers:
        """Answers in the shape of `words`. Those past the task's longest input are GAP.

        Unless `strict`, a generative model keeps answering after a token that it forbade.
        """
        ids, confidence = torch.full_like(words, GAP), torch.zeros(words.shape)
        sizes = lengths(words).clamp(max=self.spelling.longest)
        for rows in _by_size(sizes):
            part = words[rows, : sizes[rows].max()]
            found = self._read(part, strict)
            ids[rows, : part.shape[1]], confidence[rows, : part.shape[1]] = found
        real = torch.arange(words.shape[1]) < sizes[:, None]
        return Answers(words, ids.where(real, GAP), confidence * real)

    def machine(
        self, transitions: Sequence[Sequence[int]], outputs: Sequence[Sequence[int]]
    ) -> Machine:
        """A Mealy machine that starts in state 0 and whose outputs are the ids of answers."""
        return Machine(
            kind="mealy",
            alphabet=self.spelling.alphabet,
            state_names=tuple(map(str, range(len(transitions)))),
            transitions=tuple(map(tuple, transitions)),
            output_names=tuple(map(str, range(max(map(max, outputs)) + 1))),
            edge_outputs=tuple(map(tuple, outputs)),
        )

    def _outputs(self, words: Words) -> Float[Tensor, "word pos d_output"]:
        inputs, _ = self.spelling.inputs(words)
        self.tokens_read += inputs.numel()
        outputs = self._quick.outputs(inputs).float().cpu()
        if not outputs.softmax(2).isfinite().all():
            raise ValueError("The model's outputs are not numbers, so it has no answers to read.")
        return outputs

    def _read(self, words: Words, strict: bool) -> tuple[Tensor, Tensor]:
        if self.spelling.after:
            return self._read_at_ends(words)
        outputs = self._outputs(words)[:, len(self.spelling.before) :]
        if not self.spelling.generative:
            confidence, ids = outputs.softmax(2).max(2)
            return ids, confidence
        legal, confidence = self._legal(outputs)
        ended = self.spelling.final[words]
        legal, confidence = legal & ~ended[..., None], confidence.where(~ended, 1)
        ids = self._number(legal)
        if strict:
            before = torch.cat([self.first.expand(len(words), 1, -1), legal[:, :-1]], 1)
            broken = (~before.gather(2, words.clamp(min=0)[..., None])[..., 0]).cummax(1).values
            verdict = F.pad(confidence, (1, 0), value=1).gather(1, (~broken).sum(1, keepdim=True))
            return ids.where(~broken, ILLEGAL), confidence.where(~broken, verdict)
        return ids, confidence

    def _read_at_ends(self, words: Words) -> tuple[Tensor, Tensor]:
        """The model answers only at a closing token, so each prefix is an input of its own."""
        numbers: dict[tuple[int, ...], int] = {}
        sizes = range(1, words.shape[1] + 1)
        index = [[numbers.setdefault(w[:n], len(numbers)) for n in sizes] for w in unpack(words)]
        prefixes, extra = pack(list(numbers)), len(self.spelling.before + self.spelling.after) - 1
        ends = lengths(prefixes)
        chances = torch.zeros(len(numbers), self.run.model.config.output_width)
        for rows in _by_size(ends):
            outputs = self._outputs(prefixes[rows, : ends[rows].max()])
            chances[rows] = outputs[torch.arange(len(rows)), ends[rows] + extra].softmax(1)
        confidence, ids = chances[torch.tensor(index)].max(2)
        return ids, confidence

    def _legal(self, outputs: Tensor) -> tuple[Bool[Tensor, "word pos symbol"], Tensor]:
        """The legal next symbols, and the confidence of the closest call."""
        tokens = self.spelling.tokens
        ratios = (outputs.float().cpu().softmax(2)[..., tokens] * len(tokens) / _LEGAL).log()
        return ratios > 0, (ratios.abs().amin(2) * _STEEP).sigmoid()

    def _number(self, legal: Bool[Tensor, "word pos symbol"]) -> Int[Tensor, "word pos"]:
        flat = legal.flatten(0, 1)
        keys, inverse = (flat * self._salts).sum(1).unique(return_inverse=True)
        examples = flat[torch.zeros_like(keys).scatter_(0, inverse, torch.arange(len(flat)))]
        for key, example in zip(keys.tolist(), examples, strict=True):
            if self._numbers.setdefault(key, len(self.sets)) == len(self.sets):
                self.sets.append(example)
        numbers = torch.tensor([self._numbers[key] for key in keys.tolist()])
        return numbers[inverse].view(legal.shape[:2])


def _by_size(sizes: Int[Tensor, " word"]) -> list[Int[Tensor, " row"]]:
    """Groups of words of much the same size, so that little of a pass is padding."""
    groups = (2 * sizes.float().log2()).ceil()
    return [(groups == group).nonzero()[:, 0] for group in groups[sizes > 0].unique()]
