"""Damage for files, and the rule that every reader obeys: a result or a message, and soon."""

import copy
import dis
import os
import random
import traceback
import warnings

import torch

from tests.faults.children import TooSlow, cpu_limit

SEED, DEPTH = (int(os.getenv(name, usual)) for name, usual in (("FUZZ_SEED", 0), ("FUZZ", 1)))
ODD_VALUES = [
    *(None, True, False, 0, 1, -1, 2, 3, 0.5, -0.0, 1e308, float("nan"), float("inf")),
    *(10**12, 10**30, "", "x", "1", "os.system", "../x", "\0", "\ud800", "é"),
    *([], [[]], [0], [None], ["x"], [1, 2, 3], [[1.0], [1.0, 2.0]], [-1, 0, 0], {}, {"x": 1}),
]
ODD_BYTES = [
    *(bytes([code]) for code in b"\0\n\r\t \"'\\,;|/{}[]()<>=-+*?.:#&!%019ex\xff"),
    *(text.encode() for text in ("->", "\ufeff", "\u2028", "²", "٣", "1e999", "9" * 5000, "nan")),
]


def damaged_bytes(content, rng, extras=()):
    content = bytearray(content)
    for _ in range(rng.choice([1, 1, 2, 5])):
        at, other = (rng.randint(0, len(content)) for _ in range(2))
        size = rng.choice([0, 1, 1, 3, 12])
        content[at : at + size] = rng.choice(
            [
                b"",
                rng.choice(ODD_BYTES),
                rng.choice(extras or ODD_BYTES),
                content[other : other + rng.randint(1, 30)],
                rng.randbytes(len(content[at : at + size])),
            ]
        )
    return bytes(content[: rng.randint(0, len(content))] if rng.random() < 0.05 else content)


def damaged_data(data, rng):
    """Nested lists and dicts with an entry replaced, dropped or renamed."""
    root = [copy.deepcopy(data)]
    owner, key = root, 0
    while isinstance(inner := owner[key], dict | list) and inner:
        if rng.random() < (0.02 if owner is root else 0.2):
            break
        owner, key = (
            inner,
            rng.choice(list(inner) if isinstance(inner, dict) else range(len(inner))),
        )
    value, change = owner[key], rng.random()
    if change < 0.2 and owner is not root:
        del owner[key]
        if change < 0.07 and isinstance(owner, dict):
            owner[damaged_bytes(str(key).encode(), rng).decode(errors="ignore")] = value
    elif isinstance(value, torch.Tensor) and change < 0.9:
        options = [value.flatten()[:0], value.sum(), value[None], value.flatten(), value.bool()]
        options += [value.long(), value.bfloat16(), value * torch.nan, value.to(torch.complex64)]
        options += [value[1:], value[..., :1], value[..., :0]] if value.ndim else []
        owner[key] = rng.choice(options).clone()
    else:
        owner[key] = rng.choice(ODD_VALUES)
    return root[0]


def _raised(trace):
    while trace.tb_next:
        trace = trace.tb_next
    return dis.opname[trace.tb_frame.f_code.co_code[trace.tb_lasti]] == "RAISE_VARARGS"


def fuzz(rounds, attempt):
    """Call `attempt(rng)` many times. FUZZ=50 and FUZZ_SEED=1 search further."""
    faults, results = {}, 0
    for number in range(rounds * DEPTH):
        try:
            with warnings.catch_warnings(action="ignore"), cpu_limit(5):
                attempt(random.Random(f"{SEED} {number}"))
            results += 1
        except (Exception, TooSlow) as error:
            frames = traceback.extract_tb(error.__traceback__)
            ours = [frame for frame in frames if f"{os.sep}interp{os.sep}" in frame.filename]
            # A refusal is one that we raised ourselves, and not an accident inside a call.
            refused = isinstance(error, ValueError | FileNotFoundError) or "GB is" in str(error)
            meant = frames[-1] in ours and _raised(error.__traceback__)
            if not (refused and (meant or isinstance(error, FileNotFoundError))):
                frame = (ours or frames)[-1]
                place = f"{frame.filename}:{frame.lineno} {type(error).__name__}"
                faults.setdefault(place, f"{place} in round {number}: {error!s:.150}")
    assert not faults, "\n".join(faults.values())
    assert results < rounds * DEPTH, "No damage was ever noticed."
