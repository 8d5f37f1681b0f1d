"""A run's folder: `run.json` describes it and `weights.safetensors` holds its tensors.

They are replaced together, so a process that is killed at any moment leaves a run that opens.
"""

import functools
import hashlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch
from jaxtyping import Float
from torch import Tensor

from interp.core import saving, stored
from interp.training.card import Card

CARD, WEIGHTS = "run.json", "weights.safetensors"


@contextmanager
def claim(folder: Path, *, replace: bool, ways_out: str) -> Iterator[None]:
    """Hold the only right to write a run in `folder`, which must have none unless `replace`."""
    with saving.locked(folder):
        if not replace and occupied(folder):
            raise FileExistsError(f"{folder} already holds a run. {ways_out}")
        yield


def occupied(folder: Path) -> bool:
    """Whether a claimed folder holds a run, or what is left of one."""
    return (folder / CARD).exists() or (folder / WEIGHTS).exists()


def write(
    folder: Path, card: Card, tensors: Mapping[str, Tensor], others: Mapping[str, bytes]
) -> None:
    """Replace the run in a claimed folder, and any `others` of its files, in one step."""
    card = card.stamped()
    contents = {WEIGHTS: stored.pack(tensors, {"fingerprint": card.fingerprint}), **others}
    checksums = {name: compute_checksum(content) for name, content in contents.items()}
    contents[CARD] = card.model_copy(update={"checksums": checksums}).as_bytes()
    with saving.together(folder) as draft:
        for name, content in contents.items():
            (draft / name).write_bytes(content)


def read(folder: Path) -> tuple[Card, dict[str, Tensor]]:
    """The two files of one save, even while another process trains the run."""
    card, content = saving.steadily(
        folder / CARD, lambda: (Card.read(folder / CARD), stored.read_packed(folder / WEIGHTS))
    )
    tensors, notes = stored.unpack(content, folder / WEIGHTS)
    if card.fingerprint and notes.get("fingerprint", card.fingerprint) != card.fingerprint:
        raise ValueError(
            f"{folder / WEIGHTS} belongs to another run than {CARD} describes. Restore the file "
            f'or, to use these weights anyway, delete "fingerprint", "checksums" and "scores" '
            f"from {CARD}."
        )
    verify_checksum(card, folder / WEIGHTS, content)
    return card, tensors


def compute_checksum(content: bytes) -> str:
    """The SHA-256 of a file's content, as `sha256sum` prints it."""
    return hashlib.sha256(content).hexdigest()


def verify_checksum(card: Card, path: Path, content: bytes) -> None:
    """Raise ValueError if `card` has a checksum for `path` that `content` does not match."""
    if path.name in card.checksums and card.checksums[path.name] != compute_checksum(content):
        raise ValueError(
            f"{path} is damaged or was modified: its SHA-256 differs from the one in {CARD}. "
            f'Restore the file or, to use it anyway, delete "checksums" and "scores" from {CARD}.'
        )


def get_dtype_name(model: torch.nn.Module) -> str:
    """The narrowest dtype that represents every parameter exactly."""
    dtype = functools.reduce(torch.promote_types, {p.dtype for p in model.parameters()})
    return str(dtype).removeprefix("torch.")


def prefixed(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {f"{prefix}/{name}": tensor for name, tensor in tensors.items()}


def section(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors that `prefixed` put under a prefix."""
    start = f"{prefix}/"
    return {name[len(start) :]: t for name, t in tensors.items() if name.startswith(start)}


def history(card: Card, tensors: Mapping[str, Tensor]) -> tuple[Float[Tensor, " step"], list[int]]:
    """The loss at each step so far, and the steps at which the curriculum advanced."""
    losses = tensors.get("history/losses", torch.zeros(0))
    promotions = tensors.get("history/promotions", torch.zeros(0, dtype=torch.long))
    for name, tensor in {"losses": losses, "promotions": promotions}.items():
        if tensor.ndim != 1 or tensor.is_floating_point() != (tensor is losses):
            raise ValueError(f"history/{name} is damaged: {tensor.dtype} {list(tensor.shape)}.")
    if card.recipe and card.recipe.curriculum and len(promotions) >= card.recipe.curriculum.stages:
        raise ValueError("history/promotions has more stages than the recipe's curriculum.")
    return losses.float(), promotions.tolist()


def checkpoints(tensors: Mapping[str, Tensor]) -> dict[int, dict[str, Tensor]]:
    """The earlier weights by step, in order."""
    found: dict[int, dict[str, Tensor]] = {}
    for name, tensor in section("checkpoints", tensors).items():
        step, _, own = name.partition("/")
        if not step.isdecimal():
            raise ValueError(f"checkpoints/{name:.60} does not say which step it is from.")
        found.setdefault(int(step), {})[own] = tensor
    return dict(sorted(found.items()))
