"""The rows that a probe is fitted and scored on. A row is one position of one sequence."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral

import torch
from jaxtyping import Bool, Int, Shaped
from torch import Tensor

from interp.activations.fingerprints import visible_inputs
from interp.activations.sites import Site
from interp.analysis.probes.examples import Features, Index, Source, side_by_side
from interp.core.seeds import stream
from interp.tasks import Batch
from interp.training import Run

TRAIN, VALIDATION, TEST = range(3)
SHARES = (0.6, 0.75)  # of the distinct sequences: where training ends, and where validation does
LEAST_SEQUENCES = 20
MAX_BINS = 128  # of positions, and
MAX_TOKENS = 1024  # of the commonest tokens, that the token-and-position control tells apart
MAX_SPANS = 24
MAX_OFFSETS = 16

Mask = Bool[Tensor, "batch pos"]
Offsets = tuple[int, ...]  # the row at position t reads the positions t + offset, side by side
HERE = (0,)


def batch_for(
    run: Run, batch: Batch | None, *given: object, tokens: int, seed: int, least: int = 400
) -> Batch:
    """The user's batch, or else fresh sequences, unlike any that `task.sample(n, seed)` gives."""
    if batch is None:
        if not all(thing is None or isinstance(thing, str) for thing in given):
            raise ValueError("Pass the batch that your tensor or recording belongs to: batch=...")
        batch = run.sample(tokens, stream(seed, "probe data").initial_seed(), least)
        variable = next((name for name in given if isinstance(name, str)), None)
        return run.task.select_probe_data(batch, variable)
    if not isinstance(batch, Batch):
        raise TypeError(
            f"batch must be a Batch, from task.sample(n) or task.encode(texts), "
            f"not a {type(batch).__name__}. Sites come after the batch, or by keyword: sites=..."
        )
    run.task.require_own(batch, targets=False)
    return batch


def checked_offsets(offsets: Sequence[int]) -> Offsets:
    """A user's offsets as a tuple."""
    if (
        not isinstance(offsets, Sequence)
        or not 0 < len(offsets) <= MAX_OFFSETS
        or not all(isinstance(offset, Integral) for offset in offsets)
        or len(set(offsets)) < len(offsets)
    ):
        raise ValueError(
            f"offsets must be 1 to {MAX_OFFSETS} different whole numbers, such as (0, 1) for each "
            f"position and the next, not {offsets!r:.60}."
        )
    return tuple(map(int, offsets))


def in_reach(real: Mask, offsets: Offsets) -> Mask:
    """The positions from which every offset stays inside the sequence."""
    places, most = torch.arange(real.shape[1], device=real.device), real.shape[1]
    back, ahead = min(-min(offsets), most), min(max(offsets), most)
    return real & (places >= back) & (places + ahead < real.sum(1, keepdim=True))


def allowed(batch: Batch, sites: list[Site], where: Mask | None, offsets: Offsets = HERE) -> Mask:
    """The positions that are not padding, are in `where` and in the sites, and have the offsets."""
    real = batch.real.cpu()
    if where is not None and (
        not isinstance(where, Tensor) or where.dtype != torch.bool or where.shape != real.shape
    ):
        raise ValueError(f"where must be a boolean tensor of shape {list(real.shape)}.")
    mask = sites[0].position_mask(real)
    for site in sites:
        if site.positions != sites[0].positions and not site.position_mask(real).equal(mask):
            raise ValueError(
                "The sites must have the same positions, to be comparable. "
                'To compare positions, pass over="positions" to ip.probe.'
            )
    if offsets != HERE and not (mask := mask & in_reach(real, offsets)).any():
        raise ValueError(f"No sequence is long enough for the offsets {offsets}.")
    return mask if where is None else mask & where.cpu()


@dataclass(frozen=True)
class Rows:
    """Which positions are rows and, for each row, its position and its distinct sequence."""

    where: Mask
    position: Int[Tensor, " row"]
    sequence: Int[Tensor, " row"]

    @classmethod
    def of(cls, batch: Batch, where: Mask, limit: int | None = None, seed: int = 0) -> "Rows":
        """At most `limit` of the positions, drawn at random."""
        if not (count := int(where.sum())):
            raise ValueError("No position is left once padding, `where` and the sites are applied.")
        if limit is not None and count > limit:
            drawn = torch.randperm(count, generator=stream(seed, "probe rows")) < limit
            where = where.masked_scatter(where, drawn)
        seen: dict[bytes, int] = {}
        ids = [
            seen.setdefault(hashlib.sha256(content.data).digest(), len(seen))
            for part in batch.split(1024)
            for content in visible_inputs(part).cpu().contiguous().numpy()
        ]
        places = torch.arange(where.shape[1], dtype=torch.int32)
        sequence = torch.tensor(ids, dtype=torch.int32).repeat_interleave(where.sum(1))
        return cls(where, places.masked_select(where), sequence)

    def __len__(self) -> int:
        return len(self.position)

    def take(self, values: Shaped[Tensor, "batch pos ..."]) -> Shaped[Tensor, "row ..."]:
        return values[self.where.to(values.device)].cpu()

    def parts(self, seed: int) -> Int[Tensor, " row"]:
        """Each row's side of the split. Equal sequences always fall on the same side."""
        present = self.sequence.bincount() > 0
        if (count := int(present.sum())) < LEAST_SEQUENCES:
            raise ValueError(
                f"A probe needs at least {LEAST_SEQUENCES} distinct sequences to split between "
                f"training and test, but these positions come from {count}."
            )
        place = torch.randperm(count, generator=stream(seed, "probe split")) / count
        sides = torch.bucketize(place, torch.tensor(SHARES), right=True).byte()
        return sides.new_zeros(len(present)).masked_scatter(present, sides)[self.sequence]

    def spans(self) -> list[tuple[int, int]]:
        """Each position that has rows or, past MAX_SPANS of them, equal ranges: start and stop."""
        present = self.position.bincount().nonzero()[:, 0]
        size = -(-len(present) // MAX_SPANS)
        return [(int(some[0]), int(some[-1]) + 1) for some in present.split(size)]

    def within(self, span: tuple[int, int]) -> Bool[Tensor, " row"]:
        return (self.position >= span[0]) & (self.position < span[1])

    def _moved(self, offset: int) -> "Rows":
        return Rows(self.where.roll(offset, 1), self.position + offset, self.sequence)

    def surface(self, batch: Batch, device: torch.device, offsets: Offsets = HERE) -> Source:
        """What the positions that a row reads show with no computation: inputs and numbers."""
        return side_by_side([self._moved(offset)._surface(batch, device) for offset in offsets])

    def _surface(self, batch: Batch, device: torch.device) -> Source:
        inputs, length = self.take(batch.inputs), self.where.shape[1]
        bins = min(length, MAX_BINS)
        if inputs.is_floating_point():
            width = inputs.shape[1]
        else:  # tokens are numbered from the commonest, and the rarest share a number
            counts = inputs.bincount()
            width = min(int(counts.count_nonzero()), MAX_TOKENS)
            ranks = counts.argsort(descending=True, stable=True).argsort()
            inputs = ranks.clamp(max=width - 1).short()[inputs.long()]

        def read(rows: Index) -> Features:
            own, at = inputs[rows].to(device), self.position[rows, None].to(device).long()
            features = torch.zeros(len(rows), width + bins + 1, device=device)
            if own.is_floating_point():
                features[:, :width] = own
            else:
                features.scatter_(1, own[:, None].long(), 1)
            features[:, -1:] = at % 2
            return features.scatter_(1, width + at * bins // length, 1)

        return read

    def types(self, batch: Batch, context: int, offsets: Offsets = HERE) -> Int[Tensor, " row"]:
        """A number for the last `context` tokens at each offset. A vector counts as its signs."""
        inputs = batch.inputs.cpu()
        if inputs.is_floating_point():
            codes = torch.randint(2**40, inputs.shape[2:], generator=stream(0, "signs"))
            inputs = (inputs.sign().long() * codes).sum(2)
        tokens = inputs.unique(return_inverse=True)[1] + 1
        types, base = torch.zeros(len(self), dtype=torch.long), int(tokens.max()) + 1
        backs = {back - at for at in offsets for back in range(min(context, tokens.shape[1]))}
        for back in sorted(backs):
            earlier = self.take(tokens.roll(back, 1)).where(self.position >= back, 0)
            types = (types * base + earlier).unique(return_inverse=True)[1]
        return types


def span_positions(span: tuple[int, int]) -> int | slice:
    return span[0] if span[1] - span[0] == 1 else slice(*span)


def span_name(span: tuple[int, int]) -> str:
    return str(span[0]) if span[1] - span[0] == 1 else f"{span[0]}–{span[1] - 1}"
