"""The task: guess the hidden words of a sentence."""

import unicodedata
import warnings
from pathlib import Path
from typing import Any, Self

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from pydantic import Field, field_validator, model_validator
from torch import Tensor

from interp.core.files import naming
from interp.core.limits import require_count, require_memory
from interp.core.seeds import stream
from interp.tasks.batch import NO_TARGET, Batch, Score, Variable
from interp.tasks.constituents import best_spans, bracketed
from interp.tasks.pcfg.binary import Binary, binary
from interp.tasks.pcfg.english import ENGLISH
from interp.tasks.pcfg.grammar import MASK, MAX_CHARACTERS, PAD
from interp.tasks.pcfg.inside_outside import Posterior, Wanted, posterior
from interp.tasks.pcfg.sampling import by_width, sampler
from interp.tasks.sheet import read_text
from interp.tasks.task import BadString, Outputs, Task

MAX_WORDS = 64  # in a sentence; the oracle's work grows with the cube of it
Ids = Int[Tensor, "batch pos"]
Mask = Bool[Tensor, "batch pos"]
Sentences = Batch | str | list[str]


def _prepare_grammar(text: str) -> str:
    """Check the start symbol, and merge words that differ only in how accents are encoded."""
    grammar = binary(text).grammar
    grammar.require_unambiguous_start()
    composed_words = {unicodedata.normalize("NFC", word) for word in grammar.words}
    return text if len(composed_words) == len(grammar.words) else unicodedata.normalize("NFC", text)


class PCFG(Task):
    """Masked-word prediction on sentences of `min_length` to `length` words of a grammar.

    `grammar` is text in NLTK's notation, by default an ambiguous toy English. Without
    probabilities, a nonterminal's rules are equally likely. Each word is hidden with probability
    `mask_rate`, and at least one in each sentence. Ids run words, mask, pad.

    >>> task = PCFG("S -> 'a' S 'b' [0.5] | 'c' [0.5]", length=9)
    >>> task.oracle(task.encode("a <mask> c b b"))[0, 1].exp()
    tensor([1., 0., 0., 0., 0.])
    """

    grammar: str = ENGLISH
    length: int = Field(20, ge=1, le=MAX_WORDS)
    min_length: int = Field(1, ge=1)
    mask_rate: float = Field(0.15, ge=0, le=1)
    members_only = True

    @classmethod
    def from_file(cls, path: str | Path, **settings: Any) -> Self:
        """The task for the grammar in a file. A saved run keeps the text, and not the path."""
        path = Path(path).expanduser()
        with naming(path):
            if path.stat().st_size > 4 * MAX_CHARACTERS:
                raise ValueError(f"A grammar has at most {MAX_CHARACTERS:,} characters.")
            text = _prepare_grammar(read_text(path))
        return cls(grammar=text, **settings)

    @model_validator(mode="before")
    @classmethod
    def _prepare_new_grammar(cls, settings: Any) -> Any:
        """Stored settings list every field, and keep the start symbol and ids that they had."""
        is_new = isinstance(settings, dict) and settings.keys() < cls.model_fields.keys()
        if is_new and isinstance(text := settings.get("grammar"), str):
            return settings | {"grammar": _prepare_grammar(cls._is_text(text))}
        return settings

    @field_validator("grammar", mode="before")
    @classmethod
    def _is_text(cls, grammar: Any) -> Any:
        one_name = isinstance(grammar, str) and len(grammar.split()) == 1
        if isinstance(grammar, Path) or (one_name and not {">", "→"} & set(grammar)):
            raise ValueError("grammar is the rules as text. For a file, use PCFG.from_file(path).")
        return grammar

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.min_length > self.length:
            raise ValueError(f"min_length={self.min_length} is more than length={self.length}.")
        if not by_width(self._tables, self.length)[0, self.min_length :, 0].any():
            possible = by_width(self._tables, MAX_WORDS)[0, :, 0].nonzero()[:, 0].tolist()
            listed = ", ".join(map(str, possible[:8])) + ", …" * (len(possible) > 8)
            raise ValueError(
                f"The grammar has no sentence of {self.min_length} to {self.length} words. Up to "
                f"the limit of {MAX_WORDS}, its lengths are: {listed or 'none'}."
            )
        if unused := self._tables.grammar.unreachable():
            warnings.warn(
                f"No rule leads from the start symbol, {self.nonterminals[0]}, to "
                f"{', '.join(unused)}. To start elsewhere, add a line such as %start {unused[0]}",
                stacklevel=4,
            )
        return self

    def __repr_args__(self) -> list[tuple[str | None, Any]]:
        shown = [(name, value) for name, value in self if value != ENGLISH]
        if self.grammar != ENGLISH and len(self.grammar) > 200:
            shown[0] = "grammar", self.grammar[:60] + "…"
        return list(shown)

    @property
    def _tables(self) -> Binary:
        return binary(self.grammar)

    @property
    def nonterminals(self) -> tuple[str, ...]:
        """Their names, the start symbol first."""
        return self._tables.grammar.nonterminals

    @property
    def vocabulary(self) -> tuple[str, ...]:  # type: ignore[override]
        return (*self._tables.grammar.words, MASK, PAD)

    @property
    def mask_id(self) -> int:
        """The token that stands in for a hidden word."""
        return len(self._tables.grammar.words)

    @property
    def pad_id(self) -> int:  # type: ignore[override]
        return self.mask_id + 1

    @property
    def variables(self) -> dict[str, Variable]:  # type: ignore[override]
        """The first three describe the tree that was drawn, so typed sentences lack them."""
        depths = [str(depth) for depth in range(self.length)]
        described: dict[str, tuple[Any, ...]] = {
            "tag": ("class", "The nonterminal just above the word", self.nonterminals),
            "depth": ("class", "How many constituents hold this word and the next", depths),
            "depth_change": ("real", "That depth, less the one at the word before"),
            "spans": ("real", "The chance that this word and the next k are a constituent"),
        }
        return {name: Variable(*about, causal=False) for name, about in described.items()}  # type: ignore[misc]

    def default_model(self) -> dict[str, Any]:
        shape = {"n_layers": 4, "d_model": 64, "n_heads": 4}
        return {**shape, "attention_dir": "bidirectional", "positions": "rotary"}

    def default_recipe(self) -> dict[str, Any]:
        return {"steps": 9500, "batch_size": 64, "lr": 1e-2, "weight_decay": 0.02, "decay": 0.8}

    def easier(self, **settings: int) -> Self:
        """A shorter task lowers `min_length` if it no longer fits."""
        if self.min_length > settings.get("length", self.length):
            settings = {"min_length": 1, **settings}
        return self.replace(**settings)

    def draw(self, n: int, rng: torch.Generator) -> Batch:
        """Training needs no "spans", which cost a parse, so only `sample` adds them."""
        trees = sampler(self.grammar, self.min_length, self.length, rng.device).draw(n, rng)
        real = torch.arange(self.length, device=rng.device) < trees.lengths[:, None]
        changes = trees.depths - F.pad(trees.depths[:, :-1], (1, 0))
        latents = {"tag": trees.tags * real, "depth": trees.depths, "depth_change": changes}
        return self._hide(trees.words, self._chosen(real, rng), real, latents)

    def sample(self, n: int, seed: int = 0, device: torch.device | str = "cpu") -> Batch:
        require_count("n", n)
        size, what = 16 * n * self.length**2, f"Sampling {n:,} sentences"
        require_memory(size, torch.device("cpu"), what, "Ask for fewer.")
        return self._with_spans(super().sample(n, seed)).to(device)

    def _chosen(self, real: Mask, rng: torch.Generator) -> Mask:
        """The choice ignores the words, so a mask tells nothing about what it hides."""
        noise = torch.rand(real.shape, generator=rng, device=rng.device).to(real.device)
        noise = noise.where(real, 2)
        return (noise < self.mask_rate) | (noise == noise.amin(1, keepdim=True))

    def _hide(self, words: Ids, hidden: Mask, real: Mask, latents: dict[str, Tensor]) -> Batch:
        inputs = words.where(~hidden, self.mask_id).where(real, self.pad_id)
        targets = words.where(real & (words != self.mask_id), NO_TARGET)
        return Batch(inputs, targets, inputs == self.mask_id, latents, real)

    def _with_spans(self, batch: Batch) -> Batch:
        spans = self._posterior(batch, "spans").values
        batch.latents["spans"] = F.pad(spans, (0, self.length - spans.shape[2]))
        return batch

    def annotate(self, inputs: Ids, real: Mask) -> Batch:
        if (stray := real & (inputs == self.pad_id)).any():
            raise BadString(int(stray.nonzero()[0, 0]), f"holds {PAD}.", stray.any(1))
        if (long := real.sum(1) > self.length).any():
            row = int(long.nonzero()[0])
            fault = f"has {int(real[row].sum()):,} words, more than length={self.length}."
            raise BadString(row, fault, long)
        return self._with_spans(self._hide(inputs, torch.zeros_like(real), real, {}))

    def masked(self, batch: Batch, seed: int = 0) -> Batch:
        """The same sentences with words hidden afresh, as a corpus needs before it is scored."""
        return self._again(batch, self._chosen(batch.real, stream(seed, "masks")))

    def unmasked(self, batch: Batch) -> Batch:
        """The same sentences with every known word shown, and "spans" to match."""
        return self._again(batch, torch.zeros_like(batch.real))

    def _again(self, batch: Batch, hidden: Mask) -> Batch:
        self.require_own(batch)
        words = batch.targets.where(batch.targets != NO_TARGET, batch.inputs)
        again = self._hide(words, hidden, batch.real, batch.latents)
        return self.with_legend(self._with_spans(again))

    def _posterior(self, batch: Batch, wanted: Wanted) -> Posterior:
        self.require_own(batch, targets=False)
        found = posterior(self._tables, batch.inputs, batch.real.sum(1), wanted)
        if (impossible := found.log_chance == -torch.inf).any():
            row = int(impossible.nonzero()[0])
            text = " ".join(self.labels(batch.inputs[row][batch.real[row]]))
            raise BadString(row, f"has no tree in the grammar: {text!r}.", impossible)
        return found

    def _batch(self, sentences: Sentences) -> Batch:
        return sentences if isinstance(sentences, Batch) else self.encode(sentences)

    def oracle(self, batch: Batch) -> Outputs:
        """Exact: each word's law given the visible words and the length, summed over all trees."""
        chances = F.pad(self._posterior(batch, "words").values, (0, 2))
        return chances.log().where(batch.real[..., None], 0)

    def metrics(self, outputs: Outputs, batch: Batch) -> dict[str, Score]:
        """The KL divergence from the oracle in nats, and the accuracy, at the hidden words."""
        return {"kl": self.divergence(outputs, batch), **super().metrics(outputs, batch)}

    def log_probability(self, sentences: Sentences) -> Float[Tensor, " batch"]:
        """The log-chance of each sentence among those of the task's lengths; masks fit any word.

        >>> PCFG("S -> 'a' S [0.5] | 'b' [0.5]", length=2).log_probability("a b").exp()
        tensor([0.3333], dtype=torch.float64)
        """
        batch = self._batch(sentences)
        within = by_width(self._tables, self.length)[0, self.min_length :, 0].sum()
        found, lengths = self._posterior(batch, "spans").log_chance, batch.real.sum(1)
        allowed = (lengths >= self.min_length) & (lengths <= self.length)
        return (found - float(within.log())).where(allowed, -torch.inf)

    def marginals(self, sentences: Sentences) -> Float[Tensor, "batch start extra nonterminal"]:
        """At [b, t, k, A], the chance that nonterminal A covers exactly words t to t + k.

        >>> PCFG("S -> S S [0.5] | 'a' [0.5]").marginals("a a a")[0, 0, :, 0]
        tensor([1.0000, 0.5000, 1.0000])
        """
        return self._posterior(self._batch(sentences), "labels").values

    def parse(self, sentences: Sentences) -> list[str]:
        """The inside-outside parse of each sentence, with the likeliest label on each phrase.

        >>> PCFG().parse("the dog chases Ada")
        ['(S (NP1 the dog) (VP1 chases Ada))']
        """
        batch = self._batch(sentences)
        chosen = best_spans(self._posterior(batch, "spans").values, batch.real)
        labels, trees = self.marginals(batch).argmax(3), []
        for inputs, real, spans, names in zip(
            batch.inputs, batch.real, chosen, labels, strict=True
        ):
            words = self.labels(inputs[real])
            found = [(0, len(words) - 1), *map(tuple, spans.nonzero().tolist())]
            trees.append(bracketed(words, {span: self.nonterminals[names[span]] for span in found}))
        return trees
