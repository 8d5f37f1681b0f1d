"""Rows of features and targets, which may be too many to hold in memory."""

import tempfile
from collections.abc import Callable, Iterator

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.core.seeds import stream

Index = Int[Tensor, " row"]  # row numbers in increasing order, on the CPU
Features = Float[Tensor, "row width"]
Targets = Float[Tensor, "row target"]
Source = Callable[[Index], Float[Tensor, "row column"]]

CHUNK = 2**22  # numbers that are worked on at once
HELD = 2**25  # numbers that a set of examples keeps in memory between passes


def side_by_side(sources: list[Source]) -> Source:
    """One source with the columns of them all."""
    if len(sources) == 1:
        return sources[0]
    return lambda rows: torch.cat([source(rows) for source in sources], 1)


class Examples:
    """The features and targets of some rows. Iterating gives them in chunks."""

    def __init__(self, features: Source, targets: Source, rows: Index) -> None:
        self.features, self.targets, self.rows = features, targets, rows
        x, y = features(rows[:1]), targets(rows[:1])
        self.width, self.outputs, self.device = x.shape[1], y.shape[1], x.device
        self.room = max(1, HELD // (self.width + self.outputs))  # the most rows that are kept
        self.chunks = rows.split(max(1, CHUNK // max(self.width, self.outputs)))
        self._kept: list[tuple[Features, Targets]] = []

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[tuple[Features, Targets]]:
        # Targets lie target by target in memory, which is the fast layout when they are few.
        fresh = ((self.features(rows), self.targets(rows).T.contiguous().T) for rows in self.chunks)
        if len(self) > self.room:
            return fresh
        self._kept = self._kept or list(fresh)
        return iter(self._kept)

    def thinned(self, most: int) -> "Examples":
        """Rows from all over: at most this many, and few enough to keep in memory.

        Each is drawn from its own stretch. A fixed stride would meet the same few positions.
        """
        most = min(most, self.room)
        if len(self) <= most:
            return self
        edges = torch.arange(most + 1) * len(self) // most
        offsets = torch.randint(2**31, (most,), generator=stream(0, "thinning")) % edges.diff()
        return Examples(self.features, self.targets, self.rows[edges[:-1] + offsets])

    def whole(self) -> tuple[Features, Targets]:
        features, targets = zip(*self, strict=True)
        return torch.cat(features), torch.cat(targets)


class InMemory:
    """A source that is filled piece by piece."""

    def __init__(self, rows: int, width: int, device: torch.device) -> None:
        self.values, self.filled = torch.empty(rows, width, device=device), 0

    def append(self, piece: Features) -> None:
        self.values[self.filled : self.filled + len(piece)] = piece
        self.filled += len(piece)

    def __call__(self, rows: Index) -> Features:
        return self.values.index_select(0, rows.to(self.values.device))


class OnDisk:
    """The same in a temporary file, which goes when this object does."""

    def __init__(self, rows: int, width: int, device: torch.device) -> None:
        self.shape, self.device = (rows, width), device
        self.file = tempfile.TemporaryFile()  # noqa: SIM115

    def __del__(self) -> None:
        self.file.close()

    def append(self, piece: Features) -> None:
        self.file.write(piece.float().cpu().contiguous().numpy().data)
        self.file.flush()

    def __call__(self, rows: Index) -> Features:
        found = torch.empty(len(rows), self.shape[1])
        # Mapped pages count as this process's memory, so each stretch gets a mapping of its own.
        stretch = max(1, 4 * CHUNK // self.shape[1])
        sizes = (rows // stretch).unique_consecutive(return_counts=True)[1].tolist()
        for some, out in zip(rows.split(sizes), found.split(sizes), strict=True):
            mapped = np.memmap(self.file, np.float32, "r+", shape=self.shape)
            torch.index_select(torch.from_numpy(mapped), 0, some, out=out)
        return found.to(self.device)
