"""The inside-outside algorithm on batches of sentences in which any words may be hidden."""

from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from interp.core.limits import require_memory
from interp.tasks.pcfg.binary import Binary

CHART = 2**20  # numbers in one chart; on a GPU, 32 times as many
Wanted = Literal["words", "spans", "labels"]


class Posterior(NamedTuple):
    """`log_chance` is of the visible words and the length. `values` is zero where that is -inf."""

    log_chance: Float[Tensor, " batch"]
    values: Float[Tensor, "batch pos ..."]


def posterior(
    tables: Binary, ids: Int[Tensor, "batch pos"], lengths: Int[Tensor, " batch"], wanted: Wanted
) -> Posterior:
    """What the visible words imply. An id past the last word hides the word there.

    "words" is each position's word, [batch, pos, word]. "spans" is the chance that words t to t + k
    are a constituent, [batch, t, k], and "labels" splits it up, [batch, t, k, nonterminal].

    >>> from interp.tasks.pcfg.binary import binary
    >>> tables = binary("S -> S S [0.5] | 'a' [0.5]")
    >>> posterior(tables, torch.zeros(1, 3).long(), torch.tensor([3]), "spans").values[0, 0]
    tensor([1.0000, 0.5000, 1.0000])
    """
    tables, (rows, width) = tables.to(ids.device), ids.shape
    names, words = len(tables.grammar.nonterminals), tables.words.shape[1]
    shape = {"words": [words], "spans": [width], "labels": [width, names]}[wanted]
    size = 4 * rows * width * torch.Size(shape).numel()
    require_memory(3 * size, ids.device, f"Parsing {rows:,} sentences", "Give fewer at once.")
    values = torch.zeros(rows, width, *shape, device=ids.device)
    log_chance = torch.zeros(rows, dtype=torch.float64, device=ids.device)
    waiting, room = lengths.argsort(descending=True), CHART * (1 if ids.is_cpu else 32)
    while len(waiting):  # sentences of like length go together, cut to that length
        n = int(lengths[waiting[0]])
        each = max(n * n * max(tables.splits.shape), n * words)
        some, waiting = waiting.tensor_split([max(1, room // each)])
        chart = _Chart(tables, ids[some, :n], lengths[some])
        found = chart.outside(wanted).float()
        log_chance[some], values[some, :n, : found.shape[2]] = chart.log_chance, found
    return Posterior(log_chance, values)


class _Chart:
    """Inside probabilities of some sentences. Tensors run [start, batch, symbol], by width.

    `left[w, i]` and `right[n - w, j]` are those of each rule's children over w words from i, and
    up to j. So the ways of splitting all spans of one width are two aligned slices.
    """

    def __init__(self, tables: Binary, ids: Tensor, lengths: Tensor) -> None:
        self.tables, self.chains, self.lengths = tables, tables.chains, lengths
        n, words = ids.shape[1], tables.words.shape[1]
        self.n, self.ids = n, ids.T.clamp(max=words)
        self.sides = F.one_hot(tables.pairs, len(self.chains)).double()
        real = torch.arange(n, device=ids.device)[:, None] < lengths
        leaves = torch.cat([tables.words.T, tables.words.sum(1)[None]])[self.ids]
        scales = leaves.amax(2).clamp(min=1e-300)  # so that rare words do not underflow
        self.left, self.right = leaves.new_empty(2, n + 1, n + 1, len(ids), tables.pairs.shape[1])
        self.bottoms = {1: leaves / scales[..., None] * real[..., None]}
        self.total = leaves.new_zeros(len(ids))
        as_left, as_right = (self.chains[side].T for side in tables.pairs)
        for w in range(1, n + 1):
            if w > 1:
                lefts, rights = self._parts(self.left, self.right, w)
                self.bottoms[w] = (lefts * rights).sum(0) @ tables.splits.T
            self.left[w, : n - w + 1] = self.bottoms[w] @ as_left
            self.right[n - w, w:] = self.bottoms[w] @ as_right
            self.total += (self.bottoms[w][0] @ self.chains[0]) * (lengths == w)
        self.log_chance = self.total.log() + (scales.log() * real).sum(0)

    def _parts(self, left: Tensor, right: Tensor, w: int) -> tuple[Tensor, Tensor]:
        return left[1:w, : self.n - w + 1], right[self.n - w + 1 : self.n, w:]

    def outside(self, wanted: Wanted) -> Float[Tensor, "batch pos ..."]:
        """Pass the weight of everything around each span down from the root."""
        tables, n, chains = self.tables, self.n, self.chains
        names = len(tables.grammar.nonterminals)
        to_left, to_right = torch.zeros_like(self.left), torch.zeros_like(self.right)
        root = (1 / self.total).nan_to_num(posinf=0)
        spans = root.new_zeros(len(root), n, n, *[names] * (wanted == "labels"))
        for w in range(n, 0, -1):
            count, bottom = n - w + 1, self.bottoms[w]
            top = to_left[w, :count] @ self.sides[0] + to_right[n - w, w:] @ self.sides[1]
            top[0, :, 0] += root * (self.lengths == w)
            around = top @ chains
            if wanted == "spans":
                spans[:, :count, w - 1] = (top @ tables.named * bottom).sum(2).T
            elif wanted == "labels":  # a cycle passes a symbol many times, which counts once
                visits = around * (bottom @ chains.T) / chains.diag()
                spans[:, :count, w - 1] = visits[..., :names].transpose(0, 1)
            if w > 1:
                lefts, rights = self._parts(self.left, self.right, w)
                for_left, for_right = self._parts(to_left, to_right, w)
                by_pair = around @ tables.splits
                for_left.addcmul_(by_pair, rights)
                for_right.addcmul_(by_pair, lefts)
        if wanted != "words":
            return spans
        words, ids = tables.words.shape[1], self.ids[..., None]
        fits = (ids == words) | (ids == torch.arange(words, device=ids.device))
        return F.normalize(around @ tables.words * fits, 1, 2, eps=1e-300).transpose(0, 1)
