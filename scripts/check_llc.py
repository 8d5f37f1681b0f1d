"""Calibrate `ip.llc`'s status and interval, at its defaults, on losses whose exact value is known.

    python scripts/check_llc.py [--seed SEED] [--count COUNT]

It runs the named losses, then COUNT losses that are generated from SEED. `ip.llc` is not told the
multiplicity. A loss takes 5 to 15 seconds.
"""

import argparse
import random
from collections.abc import Callable
from typing import NamedTuple

import pandas as pd
import torch

import interp as ip

MAX_ERROR = 0.1  # an "ok" estimate with a larger relative error counts as wrong


class Case(NamedTuple):
    loss: Callable
    at: torch.Tensor | dict
    exact: float
    multiplicity: int = 1


def quadratic(eigenvalues, flat=0):
    """A bowl with these curvatures along random axes, and some flat directions."""
    curvatures = torch.cat([eigenvalues, torch.zeros(flat)])
    size = len(curvatures)
    axes = torch.linalg.qr(torch.randn(size, size, generator=torch.Generator().manual_seed(0))).Q
    return Case(
        lambda w: (curvatures * (w @ axes).square()).sum() / 2,
        torch.zeros(size),
        len(eigenvalues) / 2,
    )


def monomial(*powers):
    """The population loss of y = x·w₁^a·w₂^b··· when the truth is zero."""
    return Case(
        lambda w: torch.stack([w[i] ** (2 * k) for i, k in enumerate(powers)]).prod(),
        torch.zeros(len(powers)),
        1 / (2 * max(powers)),
        powers.count(max(powers)),
    )


def reduced_rank(m, h, n, rank=0):
    """A linear network m → h → n whose true map has this rank (Aoyagi and Watanabe 2005)."""
    at = {"A": torch.zeros(m, h), "B": torch.zeros(h, n)}
    for matrix in at.values():
        matrix[:rank, :rank] = torch.eye(rank)
    truth, odd = at["A"] @ at["B"], 0
    if m + h < n + rank:
        exact = (h * m - h * rank + n * rank) / 2
    elif n + h < m + rank:
        exact = (h * n - h * rank + m * rank) / 2
    elif m + n < h + rank:
        exact = m * n / 2
    else:
        odd = (m + h + n + rank) % 2
        exact = (2 * (h + rank) * (m + n) - (m - n) ** 2 - (h + rank) ** 2 + odd) / 8
    return Case(lambda w: (w["A"] @ w["B"] - truth).square().sum(), at, exact, 1 + odd)


CASES = {
    "quadratic, 1 weight": quadratic(torch.ones(1)),
    "quadratic, 20 weights, curvatures 0.1 to 10": quadratic(torch.logspace(-1, 1, 20)),
    "quadratic, rank 5 of 20": quadratic(torch.ones(5), flat=15),
    **{
        f"monomial {powers}": monomial(*powers)
        for powers in [(2,), (3,), (0, 1), (1, 2), (1, 3), (2, 3), (1, 1), (2, 2)]
    },
    "sum of powers (2, 4)": Case(lambda w: w[0] ** 2 + w[1] ** 4, torch.zeros(2), 1 / 2 + 1 / 4),
    "sum of powers (2, 6)": Case(lambda w: w[0] ** 2 + w[1] ** 6, torch.zeros(2), 1 / 2 + 1 / 6),
    **{
        f"reduced rank {sizes}": reduced_rank(*sizes)
        for sizes in [(5, 3, 5), (5, 4, 5), (2, 1, 6), (2, 6, 2), (6, 4, 6, 2)]
    },
}


def make_valley(softness, bend):
    """A stiff parabolic valley with a soft floor, which no linear preconditioner straightens."""
    return Case(
        lambda w: (w[1] - bend * w[0] ** 2) ** 2 + softness * w[0] ** 2, torch.zeros(2), exact=1.0
    )


def make_power_sum(powers):
    """The sum of w_i^powers[i]."""
    exponents = torch.tensor(powers)
    return Case(lambda w: (w**exponents).sum(), torch.zeros(len(powers)), float(sum(1 / exponents)))


def rotate_case(case, seed):
    """The same loss along random orthogonal axes."""
    size, generator = len(case.at), torch.Generator().manual_seed(seed)
    axes = torch.linalg.qr(torch.randn(size, size, generator=generator)).Q
    return case._replace(loss=lambda w: case.loss(w @ axes))


def generate_case(index, rng):
    """Return a random loss's family, description and `Case`. `index` selects the family."""
    match index % 10:
        case 0 | 2 | 4 | 6 | 8:
            size = round(2 * 150 ** rng.random())
            flat_count = rng.choice([0, rng.randrange(size - 1)])
            log_condition, log_max = rng.randint(0, 8), rng.randint(0, 3)
            exponents = [rng.choice([0, 1, rng.random()]) for _ in range(size - flat_count - 2)]
            curvatures = 10 ** (log_max - log_condition * torch.tensor([0.0, 1.0, *exponents]))
            description = (
                f"{size} weights, {flat_count} flat, 1e{log_max - log_condition} to 1e{log_max}"
            )
            return "quadratic", description, quadratic(curvatures, flat_count)
        case 1:
            powers = [rng.randint(1, 3) for _ in range(rng.randint(2, 3))]
            return "monomial", str(powers), rotate_case(monomial(*powers), rng.getrandbits(32))
        case 3:
            powers = [2 * rng.randint(1, 4) for _ in range(rng.randint(2, 6))]
            case = rotate_case(make_power_sum(powers), rng.getrandbits(32))
            return "sum of powers", str(powers), case
        case 5:
            softness, bend = 10.0 ** -rng.randint(1, 7), rng.choice([0.3, 1, 3])
            return "curved valley", f"{softness=:g}, {bend=}", make_valley(softness, bend)
        case _:
            sizes = [rng.randint(2, 8) for _ in range(3)]
            sizes.append(rng.randrange(min(sizes)))
            return "reduced rank", str(sizes), reduced_rank(*sizes)


def measure_case(family, description, case, seed):
    result = ip.llc(case.loss, case.at, strict=False, seed=seed)
    error, (low, high) = result.estimate / case.exact - 1, result.interval
    print(
        f"{family:14}{description:44} m={case.multiplicity} exact {case.exact:<7.3g}{error:+7.1%}  "
        f"{low:.3g} to {high:.3g}  {result.status}",
        flush=True,
    )
    is_ok, is_covered = result.status == "ok", low <= case.exact <= high
    return {
        "family": family,
        "cases": 1,
        "covered": is_covered,
        "ok": is_ok,
        "ok and covered": is_ok and is_covered,
        "ok and wrong": is_ok and abs(error) > MAX_ERROR,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--count", type=int, default=60)
    arguments = parser.parse_args()
    rng = random.Random(arguments.seed)
    cases = [("named", name, case) for name, case in CASES.items()]
    cases += [generate_case(index, rng) for index in range(arguments.count)]
    rows = [measure_case(*case, arguments.seed + index) for index, case in enumerate(cases)]
    counts = pd.DataFrame(rows).groupby("family").sum()
    counts.loc["all"] = counts.sum()
    print(counts.to_string())
