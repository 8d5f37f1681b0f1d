"""Comparing tensors that were computed on different machines or in different batches."""

import torch
from jaxtyping import Shaped
from torch import Tensor


def are_close(
    actual: Shaped[Tensor, "..."], expected: Shaped[Tensor, "..."], tolerance: float
) -> bool:
    """Whether integers are equal, or floats agree relative to their own and their RMS value."""
    if actual.shape != expected.shape:
        return False
    if not (actual.is_floating_point() or expected.is_floating_point()):
        return actual.long().equal(expected.long())
    actual, expected = actual.double(), expected.double()
    scale = float(expected.nan_to_num(0, 0, 0).square().mean().sqrt().nan_to_num())
    return torch.allclose(actual, expected, tolerance, tolerance * scale, equal_nan=True)
