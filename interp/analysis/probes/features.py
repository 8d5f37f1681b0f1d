"""The activations at a probe's rows, from the model or from a recording."""

import math
import tempfile
from collections.abc import Iterator

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from interp.activations.record import pieces
from interp.activations.sites import Site
from interp.activations.store import Recording
from interp.analysis.probes.examples import Features, Index, InMemory, OnDisk, Source, side_by_side
from interp.analysis.probes.rows import HERE, Mask, Offsets
from interp.core.limits import require_disk, require_memory, unknown
from interp.tasks import Batch
from interp.training import Run

IN_MEMORY = 2**29  # bytes of features; more than this go to a temporary file
WAY_OUT = "Lower max_rows, or use fewer sites."


def everywhere(site: Site) -> Site:
    """The site at every position."""
    return Site(site.name, site.head, None, site.subspace)


def by_position(
    site: Site, activation: Float[Tensor, "batch ..."]
) -> Float[Tensor, "batch pos width"]:
    """A vector for each position, with the heads side by side and masked attention scores zero."""
    if site.head_axis == 1:
        activation = activation.nan_to_num(torch.nan, torch.inf, neginf=0)
        activation = activation.transpose(1, 2) if site.head is None else activation
    return activation.flatten(2)


def gather(
    run: Run,
    batch: Batch,
    sites: list[Site],
    where: Mask,
    recording: Recording | None = None,
    offsets: Offsets = HERE,
) -> list[Source]:
    """Each site's activations at these offsets from the positions in `where`, and no others."""
    if offsets == HERE:
        return _gather(run, batch, sites, where, recording)
    if recording and any(_holder(site, recording).positions is not None for site in sites):
        raise ValueError("A probe with offsets needs a recording of every position.")
    moved = torch.stack([where.roll(offset, 1) for offset in offsets])
    needed = moved.any(0)  # a position that several rows read is kept once
    places = [each[needed].nonzero()[:, 0] for each in moved]

    def at(shelf: Source, place: Index) -> Source:
        return lambda rows: shelf(place[rows])

    shelves = _gather(run, batch, sites, needed, recording)
    return [side_by_side([at(shelf, place) for place in places]) for shelf in shelves]


def _gather(
    run: Run, batch: Batch, sites: list[Site], where: Mask, recording: Recording | None
) -> list[Source]:
    device, count = run.model.device, int(where.sum())
    found = (
        _recorded(recording, batch, sites, where) if recording else _run(run, batch, sites, where)
    )
    shelves: list[InMemory | OnDisk] = []
    for piece in found:
        if not shelves:
            widths = [features.shape[1] for features in piece]
            size = 4 * count * sum(widths)
            if size > IN_MEMORY:
                way_out = f"{WAY_OUT} TMPDIR chooses another folder."
                require_disk(size, tempfile.gettempdir(), "Keeping these activations", way_out)
            else:
                require_memory(size, device, "Keeping these activations", WAY_OUT)
            shelf = OnDisk if size > IN_MEMORY else InMemory
            shelves = [shelf(count, width, device) for width in widths]
        for site, kept, features in zip(sites, shelves, piece, strict=True):
            if not features.sum(dtype=torch.float32).isfinite():
                raise ValueError(f"The activations at {site} hold NaN or infinity.")
            kept.append(features)
    return list(shelves)


def _run(run: Run, batch: Batch, sites: list[Site], where: Mask) -> Iterator[list[Features]]:
    if not (used := where.any(1)).all():
        batch, where = batch[used.to(batch.real.device)], where[used]
    whole, size = list(map(everywhere, sites)), run.model.rows_at_once(where.shape[1])
    for found, mask in zip(pieces(run, batch, whole, size), where.split(size), strict=True):
        yield [_pick(by_position(site, found[str(site)]), mask) for site in whole]


def _pick(values: Float[Tensor, "batch pos width"], mask: Bool[Tensor, "batch pos"]) -> Features:
    return values.flatten(0, 1).index_select(0, mask.flatten().nonzero()[:, 0].to(values.device))


def _recorded(
    recording: Recording, batch: Batch, sites: list[Site], where: Mask
) -> Iterator[list[Features]]:
    stored = [_holder(site, recording) for site in sites]
    size = max(1, 2**23 // sum(math.prod(shape[1:]) for shape in recording.shapes.values()))
    for start in range(0, len(batch), size):
        some = slice(start, start + size)
        sequence, position = where[some].nonzero().T
        if not len(sequence):
            continue
        real, piece = batch.real[some].cpu(), []
        for site, held in zip(sites, stored, strict=True):
            head = site.head if held.head is None else None
            subspace = site.subspace if held.subspace is None else None
            recorded = recording.read_rows(held, start, start + size)
            values = Site(site.name, head, None, subspace).select(recorded)
            column = _columns(held, real)[sequence, position]
            piece.append(by_position(site, values)[sequence, column])
        yield piece


def _holder(site: Site, recording: Recording) -> Site:
    """The recorded site that is this one, or has it as a part."""
    for held in recording.sites:
        if (
            held.name == site.name
            and held.head in (None, site.head)
            and held.positions in (None, site.positions)
            and (held.subspace is None or _same_subspace(site, held.subspace))
        ):
            return held
    raise unknown("recorded site", str(site), recording)


def _same_subspace(one: Site, subspace: Tensor) -> bool:
    return one.subspace is not None and one.subspace.float().cpu().equal(subspace)


def _columns(site: Site, real: Mask) -> Tensor:
    """Where each position [batch, pos] lies in a recording that kept only the site's positions."""
    places = torch.arange(real.shape[1]).expand(real.shape)
    kept = Site("", positions=site.positions).select(places, real)
    return torch.zeros_like(places).scatter(1, kept, torch.arange(kept.shape[1]).expand_as(kept))
