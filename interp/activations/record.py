"""Recording chosen activations, and computing no more of the model than they need."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import cast

import torch
from jaxtyping import Float
from torch import Tensor

from interp.activations.sites import Site, Sites, resolve
from interp.activations.store import store
from interp.core.limits import require_count, require_memory
from interp.core.words import synonyms
from interp.nn.hook_point import Hook
from interp.nn.hooked import HookedModel
from interp.tasks import Batch
from interp.training.run import Data, Run, require_run

Activations = dict[str, Float[Tensor, "batch ..."]]


class _Enough(BaseException):
    """Ends a forward pass whose remainder nobody reads."""


@contextlib.contextmanager
def reading(
    model: HookedModel, sites: list[Site], read: Callable[[Site, Tensor], None]
) -> Iterator[None]:
    """Call `read(site, activation)` in every forward pass. It must not change the activation."""
    with contextlib.ExitStack() as stack:
        for site in sites:
            readers, reader = cast(Hook, model.hook_dict[site.name]).readers, partial(read, site)
            stack.callback(readers.remove, reader)
            readers.append(reader)
        yield


def capture(model: HookedModel, sites: list[Site], forward: Callable[[], object]) -> Activations:
    """The sites in one call of `forward`, which stops after the last. They may share memory."""
    found: dict[Site, Tensor] = {}
    wanted = len(set(sites))

    def keep(site: Site, activation: Tensor) -> None:
        found[site] = site.select(activation, model.current_attention_mask)
        if len(found) == wanted:
            raise _Enough

    with reading(model, sites, keep), contextlib.suppress(_Enough):
        forward()
    if silent := [site.name for site in sites if site not in found]:
        raise ValueError(f"The forward pass never reached {silent[0]}.")
    return {str(site): found[site] for site in sites}


def pieces(
    run: Run, batch: Batch, sites: list[Site], batch_size: int | None = None
) -> Iterator[Activations]:
    """The sites for consecutive parts of a batch, one forward pass each."""
    if not len(batch):
        raise ValueError("The batch has no sequences.")
    size = batch_size or run.model.rows_at_once(batch.real.shape[1])
    for part in [batch] if len(batch) <= size else batch.split(size):
        yield capture(run.model, sites, partial(run.forward, part))


@torch.no_grad()
@synonyms(batch="data")
def record(
    run: Run,
    data: Data,
    sites: Sites,
    *,
    batch_size: int | None = None,
    device: torch.device | str | None = None,
    to: str | Path | None = None,
    overwrite: bool = False,
) -> Mapping[str, Float[Tensor, "batch ..."]]:
    """The activations at some sites, by name, for a batch, inputs or texts.

    The model runs on `batch_size` sequences at a time and only as far as the last site. The
    results are on `device`, by default the model's. With `to`, they stream into that folder and
    come back memory-mapped. A folder that holds the same recording is reused; one that holds
    another is refused unless `overwrite`.

    >>> import interp as ip
    >>> found = record(ip.load("dyck"), ["([])"], "blocks.*.hook_resid_post")
    >>> found["blocks.1.hook_resid_post"].shape
    torch.Size([1, 5, 64])
    """
    require_run(run, "record")
    batch, chosen = run.as_batch(data), resolve(run.model, sites)
    if batch_size is not None:
        require_count("batch_size", batch_size)
    parts = pieces(run, batch, chosen, batch_size)
    if to is not None:
        if device is not None:
            raise ValueError("A recording on disk is read on the CPU: give `to` or `device`.")
        return store(Path(to).expanduser(), run, batch, chosen, parts, overwrite=overwrite)
    whole: Activations = {}
    start = 0
    for found in parts:
        first = next(iter(found.values()))
        if not whole:
            device = torch.device(device or first.device)
            size = len(batch) * sum(value.nbytes for value in found.values()) / len(first)
            way_out = (
                "Stream it to disk with to=folder, record fewer sequences or sites, "
                "or narrow them: ip.Site(name, positions=...)."
            )
            require_memory(size, device, "This recording", way_out)
            for name, value in found.items():
                whole[name] = value.new_empty(len(batch), *value.shape[1:], device=device)
        for name, value in found.items():
            whole[name][start : start + len(first)] = value
        start += len(first)
    return whole
