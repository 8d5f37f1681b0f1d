"""Replaying a step as a CUDA graph, which launches all its kernels in one call."""

import collections
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from interp.core.devices import no_waiting
from interp.tasks import Batch

EAGER_STEPS = 3  # in a row with one shape, before it is first captured
Shapes = tuple[torch.Size, ...]


@dataclass(frozen=True)
class _Captured:
    shapes: Shapes
    graph: torch.cuda.CUDAGraph
    batch: Batch  # what it reads
    losses: Tensor  # and writes


class Replayer:
    """Holds the graph of one shape of batch. Batches of other shapes are left to the caller."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._side = device, torch.cuda.Stream(device)
        self._captured: _Captured | None = None
        self._captures: collections.Counter[Shapes] = collections.Counter()
        self._shapes: Shapes = ()
        self._repeats = 0

    def due(self, batch: Batch) -> bool:
        """Note the next batch, and say whether to capture it.

        A shape waits longer each time, so lengths that come and go cause few captures.
        """
        shapes = tuple(tensor.shape for tensor in batch.tensors().values())
        self._shapes, self._repeats = shapes, self._repeats * (shapes == self._shapes) + 1
        return not self.fits and self._repeats > EAGER_STEPS * 4 ** self._captures[shapes]

    @property
    def fits(self) -> bool:
        """Whether there is a graph for the batch that was noted last."""
        return self._captured is not None and self._captured.shapes == self._shapes

    def capture(
        self, batch: Batch, step: Callable[[Batch], Tensor], rehearse: Callable[[Batch], object]
    ) -> bool:
        """Record `step` without running it, or warn and return False.

        `rehearse` is the part of it that changes nothing. Running that first sets up cuBLAS for
        the capturing stream, and finds most faults before they can break off a capture.
        """
        self._captured = None
        self._captures[self._shapes] += 1
        graph, fixed = torch.cuda.CUDAGraph(), batch.map(torch.clone)
        usual = torch.cuda.current_stream(self._device)
        self._side.wait_stream(usual)
        try:  # torch.cuda.graph alone would stay on the side stream after an error
            with torch.cuda.device(self._device), torch.cuda.stream(self._side):
                with no_waiting():
                    rehearse(fixed)
                with torch.cuda.graph(graph, stream=self._side):
                    losses = step(fixed)
        except RuntimeError as error:
            cause = str(error).partition("\n")[0]
            warnings.warn(
                f"Training goes on without a CUDA graph, so slower: {cause}", stacklevel=2
            )
            return False
        finally:
            usual.wait_stream(self._side)
        self._captured = _Captured(self._shapes, graph, fixed, losses)
        return True

    def replay(self, batch: Batch) -> Tensor:
        """Take the step. The next one overwrites the losses that it returns."""
        assert self._captured is not None
        slots = self._captured.batch.tensors().values()
        for slot, tensor in zip(slots, batch.tensors().values(), strict=True):
            slot.copy_(tensor)
        with torch.cuda.device(self._device):
            self._captured.graph.replay()
        return self._captured.losses
