"""Random streams. Nothing in the package reads or changes torch's global generator."""

import hashlib

import torch
from jaxtyping import Int
from torch import Tensor

from interp.core.limits import require_count


def stream(seed: int, *purpose: str | int, device: torch.device | str = "cpu") -> torch.Generator:
    """A generator for one purpose, unrelated to those of the same seed for other purposes.

    So a user who trains with seed 0 and then samples with seed 0 still gets fresh data.
    """
    require_count("seed", seed, least=0)
    digest = hashlib.blake2b(repr((int(seed), *purpose)).encode(), digest_size=8).digest()
    return torch.Generator(device).manual_seed(int.from_bytes(digest) >> 1)


def rounds(n: int, count: int, rng: torch.Generator) -> Int[Tensor, " n"]:
    """n numbers below `count`, from one shuffle after another."""
    dice = torch.rand(-(-n // count), count, generator=rng, device=rng.device)
    return dice.argsort(1).flatten()[:n]
