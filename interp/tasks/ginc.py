"""Random concepts in the style of GINC (Xie et al. 2022)."""

import string

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from interp.core.seeds import stream

DELIMITER = "/"
STAY = 0.9  # the least chance that the entity stays, before noise
TEMPERATURE = 0.1  # of the weights of the permutations


def names(symbols: int) -> tuple[str, ...]:
    """The delimiter, and then a to z, a1 to z1 and so on."""
    letters = string.ascii_lowercase
    return DELIMITER, *(f"{letters[i % 26]}{i // 26 or ''}" for i in range(symbols - 1))


def concepts(
    numbers: range, entities: int, properties: int, symbols: int, noise: float, seed: int
) -> list[tuple[Tensor, Tensor, Tensor]]:
    """The start, transitions and emissions of some of the endless concepts of one seed.

    State `entity * properties + property` emits one symbol, from a table that all concepts share.
    Property 0 emits the delimiter. Entities move alike in every concept; properties do not.
    """
    rng, states = stream(seed, "memory"), entities * properties
    table = torch.randperm(states - entities, generator=rng) % (symbols - 1) + 1
    emissions = F.one_hot(F.pad(table.view(entities, -1), (1, 0)).flatten(), symbols)
    drift = STAY * torch.eye(entities) + (1 - STAY) * _shuffles(entities, noise, rng)
    start = torch.full((states,), 1 / states)
    moves = (_shuffles(properties, noise, stream(seed, "concept", number)) for number in numbers)
    return [(start, torch.kron(drift, each), emissions) for each in moves]


def _shuffles(size: int, noise: float, rng: torch.Generator) -> Float[Tensor, "size size"]:
    """A weighted mean of random permutation matrices, with a share of uniform moves."""
    weights = (torch.rand(size, generator=rng, dtype=torch.float64) / TEMPERATURE).softmax(0)
    orders = torch.rand(size, size, generator=rng).argsort(dim=1, stable=True)
    mixed = weights.new_zeros(size, size).scatter_add_(1, orders.T, weights.expand(size, -1))
    return (1 - noise) * mixed + noise / size
