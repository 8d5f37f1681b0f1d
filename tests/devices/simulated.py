"""A stand-in for `torch.cuda`, so that the code written for a GPU runs where there is none."""

import contextlib
import functools
from unittest import mock

import torch

from tests.devices.placement import GPU, Operations, Placement, on_gpu, tensors_in

MEMORY = 2**33


class Generator(torch.Generator):
    """As on CUDA, a seed gives other numbers on the device than on the CPU."""

    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self._device = torch.device(device)

    device = property(lambda self: self._device)

    def manual_seed(self, seed):
        return super().manual_seed(seed + (self.device.type == "cuda"))


class Stream:
    """Everything runs at once, so there is nothing to order."""

    def __init__(self, device=None):
        pass

    def wait_stream(self, other):
        pass

    def is_capturing(self):
        return False


class Graph(Operations):
    """Like a CUDA graph, it changes nothing while it records, and replays on the same memory.

    Python does not run again in a replay, so a number that was read on the host stays as it was.
    """

    def __init__(self):
        super().__init__()
        self.calls, self.overwritten = [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func.is_view or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        for formal, value in zip(func._schema.arguments, args, strict=False):
            if formal.alias_info and formal.alias_info.is_write:
                self.overwritten += [(each, each.clone()) for each in tensors_in(_pinned(value))]
        result = func(*args, **kwargs)
        self.calls.append((functools.partial(func, *_pinned(args), **kwargs), _pinned(result)))
        return result

    @torch.no_grad()
    def replay(self):
        with torch._C.DisableTorchFunction():
            for call, result in self.calls:
                for old, new in zip(tensors_in(result), tensors_in(call()), strict=True):
                    if old.data_ptr() != new.data_ptr():
                        old.copy_(new)


def _pinned(value):
    """Aliases that keep their shape if the originals are reshaped in place."""
    if isinstance(value, list | tuple):
        return [_pinned(each) for each in value]
    return value.detach() if isinstance(value, torch.Tensor) else value


@contextlib.contextmanager
def _capture(placement, graph, stream=None):
    with mock.patch.object(placement, "strict", True):
        try:
            with graph:
                yield
        finally:
            with torch.no_grad(), torch._C.DisableTorchFunction():
                for tensor, before in reversed(graph.overwritten):
                    tensor.copy_(before)


class Autocast(torch.autocast):
    """The CPU's mixed precision in place of CUDA's."""

    def __init__(self, device_type, *args, **kwargs):
        super().__init__("cpu", *args, **kwargs)


def _grouped(lists, with_indices, group=torch._C._group_tensors_by_device_and_dtype):
    """The optimisers ask C++ where their tensors are."""
    return {
        (GPU if on_gpu(found[0][0][0]) else device, dtype): found
        for (device, dtype), found in group(lists, with_indices).items()
    }


@contextlib.contextmanager
def simulated_gpu():
    """Within this, torch finds one GPU, `cuda:0`."""
    placement, stream = Placement(), Stream()
    cuda = {
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "get_device_name": lambda device=None: "a simulated GPU",
        "is_bf16_supported": lambda including_emulation=True: True,
        "mem_get_info": lambda device=None: (MEMORY, MEMORY),
        "synchronize": lambda device=None: placement.wait("synchronize"),
        "get_sync_debug_mode": lambda: placement.strict and "error",
        "set_sync_debug_mode": lambda mode: setattr(placement, "strict", mode == "error"),
        "is_current_stream_capturing": lambda: False,
        "device": contextlib.nullcontext,
        "stream": contextlib.nullcontext,
        "Stream": Stream,
        "current_stream": lambda device=None: stream,
        "CUDAGraph": Graph,
        "graph": functools.partial(_capture, placement),
    }
    with (
        mock.patch.multiple(torch.cuda, **cuda),
        mock.patch.object(torch.accelerator, "current_stream", cuda["current_stream"]),
        mock.patch.multiple(torch, Generator=Generator, autocast=Autocast),
        mock.patch.object(torch._C, "_group_tensors_by_device_and_dtype", _grouped),
        mock.patch.object(torch.backends.cudnn, "is_acceptable", lambda tensor: False),
        torch.backends.mkldnn.flags(enabled=False, allow_tf32=None, fp32_precision=None),
        placement,
    ):
        yield
