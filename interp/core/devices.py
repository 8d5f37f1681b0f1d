"""Choosing a device and a precision."""

import contextlib
import functools
import warnings
from collections.abc import Iterator

import torch


def pick(device: torch.device | str | None = None) -> torch.device:
    """The device asked for, or else CUDA when present, or else the CPU. MPS is never assumed."""
    try:
        chosen = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError:
        raise ValueError(f'There is no device {device!r}. Use "cpu" or "cuda".') from None
    if chosen.type == "cuda" and not torch.cuda.is_available():
        raise ValueError('CUDA was asked for, but torch finds no GPU here. Use device="cpu".')
    if chosen.type == "cuda" and (chosen.index or 0) >= (count := torch.cuda.device_count()):
        raise ValueError(f"There is no device {chosen}: the last GPU here is cuda:{count - 1}.")
    return chosen


@functools.cache
def has_bf16(device: torch.device) -> bool:
    """Whether the device multiplies bfloat16 in hardware. Emulating it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


@contextlib.contextmanager
def no_waiting() -> Iterator[None]:
    """Within this, whatever makes the host wait for a GPU raises a RuntimeError."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # torch announces the mode as a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
