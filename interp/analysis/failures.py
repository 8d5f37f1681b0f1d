"""Short inputs on which a model and its task's oracle disagree."""

import itertools
import math
import random
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from interp.analysis.entry import validate_arguments
from interp.analysis.extraction.sparse import skipping_zeros
from interp.analysis.extraction.words import Spelling, Word, pack, unpack
from interp.core.limits import require_count
from interp.core.result import Result
from interp.core.stats import ratio_interval
from interp.core.words import counted
from interp.tasks import Batch
from interp.tasks.task import BadString
from interp.tasks.unlabelled import get_labelled_mask
from interp.training import Run

if TYPE_CHECKING:
    from matplotlib.figure import Figure

COLUMNS = ("input", "length", "model", "oracle", "probability", "found_by", "shrunk_from")
_EXPECTED = 0.25  # of a uniform share: the least that the oracle gives an output that it expects
_LEVEL = 2048  # the most words of one length that are all tried
_PARENTS, _CHILDREN = 16, 128
_CHEAPEST = 32  # a shorter word costs as much to check as one of this length
_BLOCK = 64  # simpler words tried at once
_PAIRS = 24  # up to this length, every two symbols are tried for deletion together


@dataclass(frozen=True, repr=False)
class Failures(Result):
    """A row for each failing input, shortest first. The table is empty if none was found.

    `model` is the forbidden output that the model gives `probability`, and `oracle` the expected
    output that it ranks lower. `rate` is the share of sampled strings that hold a failure.
    """

    table: pd.DataFrame
    rate: float
    interval: tuple[float, float]
    traces: Mapping[str, tuple[list[int], list[float]]]
    settings: Mapping[str, Any]

    @property
    def inputs(self) -> list[str]:
        """The failing inputs as text, for `task.encode` or `ip.attention`."""
        return self.table["input"].tolist()

    def __len__(self) -> int:
        return len(self.table)

    @property
    def summary(self) -> str:
        about, (low, high) = self.settings, self.interval
        clean = f"No input of up to {counted(about['clean_up_to'], 'symbol')} fails. "
        clean = clean if about["clean_up_to"] > 0 else ""
        if not len(self):
            rest = "Others may." if about["clean_up_to"] < about["longest"] else "None is longer."
            return f"Found no failure in {about['tried']:,} inputs. {clean}{rest}"
        first = self.table.iloc[0]
        share = f"{self.rate:.2%} ({low:.2%} to {high:.2%}) fail"
        if not self.rate:
            share = f"none fails (a failure rate of at most {high:.2%})"
        return (
            f"The shortest failure found is {first['input']!r}, where the model ranks "
            f"{first['model']!r} above the oracle's {first['oracle']!r}. {clean}Of "
            f"{about['sampled']:,} sampled strings, {share}."
        )

    def plot(self, ax: Any = None) -> "Figure":
        """The margin along each failing input, or else along the input that came closest."""
        from interp.views.extraction import failure_traces

        return failure_traces(self.traces, bool(len(self)), ax)

    def _brief(self) -> pd.DataFrame | None:
        return self.table if len(self) else None


@validate_arguments()
def find_failures(run: Run, n: int = 5, *, tokens: int = 2**19, seed: int = 0) -> Failures:
    """Up to n short inputs on which the model ranks a forbidden output above an expected one.

    It tries all the shortest inputs, then samples, then mutations of the closest calls, and shrinks
    what fails. The search looks at about `tokens` tokens at most, and so does the shrinking.

    >>> import interp as ip
    >>> run = ip.built.flipflop(ip.tasks.Automaton("flipflop", length=16))
    >>> find_failures(run, tokens=4096).inputs
    []
    >>> len(find_failures(run.untrained(), n=1, tokens=4096).inputs[0])
    1
    """
    require_count("n", n)
    require_count("tokens", tokens, least=1024, most=10**8)
    judge = Judge(run)
    clean, failing = _enumerate(judge, n, tokens // 3)
    found = dict.fromkeys(failing, "enumeration")
    sample = unpack(judge.spelling.sample(min(tokens // 8, 2**16), seed))
    margins = judge.margins(sample)
    rate, low, high = ratio_interval(torch.tensor([margins[word] <= 0 for word in sample])).tolist()
    found = {word: "sampling" for word in sample if margins[word] <= 0} | found
    rng = random.Random(seed)
    while len(found) < n and judge.tokens < tokens:
        parents = sorted(margins, key=margins.__getitem__)[:_PARENTS]
        mutants = [_mutate(rng.choice(parents), judge, rng) for _ in range(_CHILDREN)]
        margins = {word: margins[word] for word in parents} | judge.margins(mutants)
        found = {word: "mutation" for word, margin in margins.items() if margin <= 0} | found

    shrunk: dict[Word, Word] = {}
    distinct = {judge.cut(word): word for word in sorted(found, key=_order, reverse=True)}
    starts = [distinct[cut] for cut in sorted(distinct, key=_order)[:n]]
    for start in starts:
        shrunk.setdefault(_shrink(start, judge, judge.tokens + tokens // len(starts)), start)
    words = sorted(shrunk, key=_order)
    rows = [(*judge.describe(word), found[shrunk[word]], len(shrunk[word])) for word in words]
    closest = words or [min(margins, key=margins.__getitem__)]
    settings = {
        "seed": seed,
        "clean_up_to": clean,
        "longest": judge.spelling.longest,
        "sampled": len(sample),
        "tried": len(judge.known),
        "tokens": tokens,
    }
    traces = {judge.spelling.text(word): judge.trace(word) for word in closest}
    return Failures(pd.DataFrame(rows, columns=COLUMNS), rate, (low, high), traces, settings)


class Judge:
    """A margin is the lowest logit of an expected output minus the highest of a forbidden one."""

    def __init__(self, run: Run) -> None:
        self.spelling = Spelling(run, "find_failures", causal=False)
        self.run, self.tokens = skipping_zeros(run), 0
        self.known: dict[Word, tuple[float, int]] = {}  # the least margin; symbols up to a failure
        self.refused: set[Word] = set()  # words that the task does not allow
        batch = self.spelling.annotate(self.spelling.sample(1024, seed=0))
        if run.task.oracle(batch)[batch.mask].isfinite().all():
            raise ValueError("This task's oracle forbids no output, so no answer is a failure.")

    def margins(self, words: Iterable[Word]) -> dict[Word, float]:
        """The least margin along each word that the task allows."""
        least = int(not self.spelling.before)
        words = [word for word in words if least <= len(word) <= self.spelling.longest]
        self.tokens += sum(max(len(word), _CHEAPEST) for word in words)
        fresh = sorted(
            {word for word in words if word not in self.known} - self.refused, key=_order
        )
        for start in range(0, len(fresh), 256):
            if allowed := self._allowed(fresh[start : start + 256]):
                margins = self._compare(self.spelling.annotate(pack(allowed)))[0]
                sizes = (margins <= 0).max(1).indices + 1 - len(self.spelling.before)
                if not self.run.model.config.causal:  # any answer may depend on the whole word
                    sizes = torch.tensor([len(word) for word in allowed])
                verdicts = zip(margins.amin(1).tolist(), sizes.tolist(), strict=True)
                self.known.update(zip(allowed, verdicts, strict=True))
        # A failure stands only if it stays when the rest of the word is cut off. An oracle may
        # treat a word differently for what comes later, and a causal model cannot.
        early = [w for w in fresh if w in self.known and self.known[w][0] <= 0 and self.cut(w) != w]
        cuts = self.margins(map(self.cut, early)) if early else {}
        for word in early:
            if cuts.get(self.cut(word), 0) > 0:
                self.known[word] = math.inf, len(word)
        return {word: self.known[word][0] for word in words if word in self.known}

    def cut(self, word: Word) -> Word:
        """A failing word up to its first failure."""
        return word[: self.known[word][1]]

    def trace(self, word: Word) -> tuple[list[int], list[float]]:
        """The scored positions of a word, and the margin at each."""
        margins = self._compare(self.spelling.annotate(pack([word])))[0][0]
        scored = margins.isfinite()
        return scored.nonzero()[:, 0].tolist(), margins[scored].tolist()

    def describe(self, word: Word) -> tuple[str, int, str, str, float]:
        """A failing word's text and length, and what the model and the oracle say."""
        margins, wrong, right, chances = self._compare(self.spelling.annotate(pack([word])))
        at = 0, int(margins[0].argmin())
        names = self.run.task.classes or self.run.task.vocabulary or ()
        said = names[int(wrong[at])], names[int(right[at])], float(chances[at][wrong[at]])
        return self.spelling.text(word), len(word), *said

    @torch.inference_mode()
    def _allowed(self, words: list[Word]) -> list[Word]:
        inputs, real = self.spelling.inputs(pack(words))

        def refused(rows: slice) -> list[Word]:
            try:
                self.run.task.annotate(inputs[rows], real[rows])
            except ValueError as error:
                if isinstance(error, BadString) and error.refused is not None:
                    return list(itertools.compress(words[rows], error.refused.tolist()))
                if len(words[rows]) == 1:
                    return words[rows]
                return [word for row in range(len(words)) for word in refused(slice(row, row + 1))]
            return []

        self.refused.update(refused(slice(None)))
        return [word for word in words if word not in self.refused]

    def _compare(self, batch: Batch) -> tuple[Float[Tensor, "word pos"], Tensor, Tensor, Tensor]:
        """The margins, the two outputs that set each one, and the model's probabilities."""
        logits, ideal = self.run.outputs(batch).float().cpu(), self.run.task.oracle(batch).exp()
        if logits.isnan().any():
            raise ValueError("The model's outputs have NaN. Check its hooks and interventions.")
        wrong = logits.where(ideal == 0, -math.inf).max(2)
        right = logits.where(ideal >= _EXPECTED / ideal.shape[2], math.inf).min(2)
        margins = (right.values - wrong.values).nan_to_num(0, math.inf, -math.inf)
        scored = batch.mask
        if not self.spelling.generative:  # the oracle of a next token needs no label
            scored = get_labelled_mask(batch.targets, scored, "batch.targets")
        return margins.where(scored, math.inf), wrong.indices, right.indices, logits.softmax(2)


def _order(word: Word) -> tuple[int, Word]:
    return len(word), word


def _enumerate(judge: Judge, n: int, tokens: int) -> tuple[int, list[Word]]:
    """The length up to which no word fails, and the shortest words that fail only at their end."""
    symbols, clean = range(len(judge.spelling.alphabet)), -1
    level: list[Word] = [()]
    failing: list[Word] = []
    while 0 < len(level) <= _LEVEL and len(level[0]) <= judge.spelling.longest:
        margins = judge.margins(level) if level[0] or judge.spelling.before else {(): math.inf}
        failing += [word for word, margin in margins.items() if margin <= 0]
        clean += not failing
        level = [(*word, a) for word, margin in margins.items() if margin > 0 for a in symbols]
        if len(failing) >= n or judge.tokens + _CHEAPEST * len(level) > tokens:
            break
    return clean, failing[:n]


def _mutate(word: Word, judge: Judge, rng: random.Random) -> Word:
    """A word with a stretch deleted, repeated or overwritten by copies of a short motif."""
    size = 2 ** rng.randrange(max(1, len(word).bit_length()))
    start = rng.randrange(len(word) + 1)
    motif = tuple(rng.choices(range(len(judge.spelling.alphabet)), k=rng.randint(1, 2)))
    middle = rng.choice([(), word[start : start + size] * 2, (motif * size)[:size]])
    return (word[:start] + middle + word[start + size :])[: judge.spelling.longest]


def _simpler(word: Word) -> Iterator[Word]:
    """The word with a stretch or two symbols deleted, or with symbols replaced by the first."""
    size = len(word)
    for cut in range(1, size + 1):
        yield from (word[cut:], word[:-cut])
    for span in {2**power for power in range(size.bit_length())} | {3, 6}:
        yield from (word[:i] + word[i + span :] for i in range(size))
        yield from (word[:i] + (0,) * span + word[i + span :] for i in range(size - span + 1))
    if size <= _PAIRS:
        for i, j in itertools.combinations(range(size), 2):
            yield word[:i] + word[i + 1 : j] + word[j + 1 :]


def _shrink(word: Word, judge: Judge, limit: int) -> Word:
    """Move to the simplest simpler word that still fails, until none does or the tokens run out."""
    waiting = [judge.cut(word), *sorted(set(_simpler(word)), key=_order)]
    while waiting and judge.tokens < limit:
        block, waiting = waiting[:_BLOCK], waiting[_BLOCK:]
        margins = judge.margins(other for other in block if _order(other) < _order(word))
        if failing := [other for other, margin in margins.items() if margin <= 0]:
            word = min(failing, key=_order)
            waiting = [judge.cut(word), *sorted(set(_simpler(word)), key=_order)]
    return word
