"""Recordings on disk: `recording.json`, and a .npy file [batch, ...] for each site.

The description names its own arrays and they are replaced together, so a recording that was
interrupted or replaced is never mistaken for a whole one.
"""

import contextlib
import mmap
import secrets
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from tokenize import TokenError
from typing import Any, Literal, Self

import numpy as np
import torch
from einops import rearrange
from jaxtyping import Bool, Float
from pydantic import Field, model_validator
from torch import Tensor

from interp.activations.checksums import ChecksumVerifier, ChecksumWriter
from interp.activations.fingerprints import inputs_hash, model_hash
from interp.activations.sites import Site, SiteEntry
from interp.core import saving
from interp.core.limits import require_disk, unknown
from interp.core.stored import Description
from interp.core.tolerance import are_close
from interp.tasks import Batch
from interp.training.run import Data, Run

CARD = "recording.json"
_DTYPES = np.float16, np.float32, np.float64
# Linux refuses a private mapping that is larger than memory, unless told to reserve none.
_NO_RESERVE = 0x4000
_PRIVATE: dict[str, Any] = (
    {"flags": mmap.MAP_PRIVATE | _NO_RESERVE}
    if sys.platform == "linux"
    else {"access": mmap.ACCESS_COPY}
)


class RecordingCard(Description):
    subject = "a recording"
    format: Literal["interp-recording"] = "interp-recording"
    version: int = Field(2, ge=1)
    model: str
    inputs: str
    sequences: int
    sites: list[SiteEntry] = Field(min_length=1)
    hooked: bool  # whether attached hooks may have edited the activations
    prefix: str = Field(pattern=r"^[0-9a-f]{8}$")
    checksums: list[list[int]] = Field(default_factory=list)  # by site and block; none in version 1

    @model_validator(mode="after")
    def _validate_checksums(self) -> Self:
        if self.checksums and len(self.checksums) != len(self.sites):
            raise ValueError(f"checksums has {len(self.checksums)} entries, not {len(self.sites)}")
        return self

    def files(self, folder: Path) -> list[Path]:
        return [folder / f"{self.prefix}-{index}.npy" for index in range(len(self.sites))]


class Recording(Mapping[str, Float[Tensor, "batch ..."]]):
    """Activations on disk, by site name. Each is a memory-mapped tensor on the CPU.

    Only the parts that are read take memory, and editing a tensor never changes the file.
    The first access to a site verifies its checksums; `read_rows` verifies only some rows.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder.resolve()
        self.card = RecordingCard.read(self.folder / CARD)
        self.sites = [entry.build() for entry in self.card.sites]
        self._files = dict(zip(map(str, self.sites), self.card.files(self.folder), strict=True))
        verifiers = map(ChecksumVerifier, self.card.checksums)
        self._verifiers = dict(zip(map(str, self.sites), verifiers, strict=False))
        self.shapes = {name: self._read_header(name).shape for name in self}
        for name, shape in self.shapes.items():
            if shape[0] != self.card.sequences:
                raise ValueError(
                    f"{self._files[name]} has {shape[0]} sequences, not {self.card.sequences}."
                )

    def __getitem__(self, site: str | Site) -> Float[Tensor, "batch ..."]:
        return self.read_rows(site, 0, self.card.sequences)

    def read_rows(self, site: str | Site, start: int, stop: int) -> Float[Tensor, "rows ..."]:
        """`recording[site][start:stop]`, without reading the other rows to verify them."""
        layout = self._read_header(str(site))
        path, verifier = saving.latest(self._files[str(site)]), self._verifiers.get(str(site))
        start, stop, _ = slice(start, stop).indices(len(layout))
        start_byte, stop_byte = (layout.offset + layout[:row].nbytes for row in (start, stop))
        if verifier and not verifier.is_intact(path, start_byte, stop_byte):
            raise ValueError(
                f"{path} is damaged: the activations of {site} do not match the checksums in "
                f"{CARD}. Restore the file, or call ip.record again with overwrite=True."
            )
        with path.open("rb") as file:
            pages = mmap.mmap(file.fileno(), 0, **_PRIVATE)
        array: np.ndarray = np.ndarray(layout.shape, layout.dtype, pages, layout.offset)
        return torch.from_numpy(array[start:stop])

    def _read_header(self, name: str) -> np.memmap:
        if name not in self._files:
            raise KeyError(str(unknown("recorded site", name, self._files)))
        path = saving.latest(self._files[name])
        try:
            layout = np.lib.format.open_memmap(path, "r")
        except (ValueError, TypeError, OverflowError, SyntaxError, TokenError) as error:
            raise ValueError(f"{path} is cut short or is not a .npy file: {error}") from None
        if layout.dtype not in _DTYPES or not layout.ndim or not layout.flags.c_contiguous:
            raise ValueError(f"{path} holds no activations: {layout.dtype} {list(layout.shape)}.")
        return layout

    def __contains__(self, site: object) -> bool:
        return str(site) in self._files

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)

    def require_from(
        self, run: Run, data: Data | None = None, *, allow_other_hooks: bool = False
    ) -> None:
        """Raise ValueError unless this run, with its hooks, gives the recording for `data`."""
        if self.card.model != model_hash(run.model):
            raise ValueError(f"The recording in {self.folder} was made with other weights.")
        batch = None if data is None else run.as_batch(data)
        if batch is not None and self.card.inputs != inputs_hash(batch):
            raise ValueError(f"The recording in {self.folder} was made from other inputs.")
        if allow_other_hooks or not (self.card.hooked or run.model.hooked):
            return
        if batch is None:
            subject = "it was made with" if self.card.hooked else "the model has"
            raise ValueError(
                f"The recording in {self.folder} may differ from this run, because {subject} hooks "
                "attached. Pass data to compare the two, or allow_other_hooks=True to open it."
            )
        from interp.activations.record import pieces  # which imports this module

        if site := self.find_differing_site(run, batch, pieces(run, batch, self.sites)):
            raise ValueError(
                f"The recording in {self.folder} was made with other hooks than this run has: "
                f"the activations of {site} differ. Attach the same hooks or ip.intervene block, "
                "or record again. ip.open_recording(..., allow_other_hooks=True) reads it as it is."
            )

    @torch.no_grad()
    def find_differing_site(
        self, run: Run, batch: Batch, chunks: Iterable[Mapping[str, Tensor]]
    ) -> Site | None:
        """The first site at which the run's `chunks` for `batch` differ by more than rounding.

        Every row is computed once: a hook may edit only some rows, or hold a value for each.
        """
        tolerance = torch.finfo(next(run.model.parameters()).dtype).eps ** 0.5
        differing_site, start = None, 0
        for chunk in chunks:
            stop = start + len(next(iter(chunk.values())))
            attention_mask = batch.real[start:stop].cpu()
            for site in self.sites if differing_site is None else ():
                actual, expected = (
                    _drop_padding(site, values.cpu(), attention_mask)
                    for values in (chunk[str(site)], self.read_rows(site, start, stop))
                )
                if not are_close(actual, expected, tolerance):
                    differing_site = site
                    break
            start = stop
        return differing_site

    def __repr__(self) -> str:
        lines = [f"  {name}: {list(shape)}" for name, shape in self.shapes.items()]
        note = ", made with hooks attached" if self.card.hooked else ""
        return "\n".join([f"Recording in {self.folder}{note}", *lines])


def _drop_padding(
    site: Site, values: Float[Tensor, "batch ..."], attention_mask: Bool[Tensor, "batch pos"]
) -> Float[Tensor, "rows ..."]:
    """Activations under padding depend on the ids there, which do not identify a recording."""
    if site.positions is not None:
        return values
    if site.head_axis == 1 and site.head is None:
        values = rearrange(values, "batch head query key -> batch query head key")
    return values[attention_mask] if values.shape[:2] == attention_mask.shape else values


def open_recording(
    folder: str | Path, run: Run, data: Data | None = None, *, allow_other_hooks: bool = False
) -> Recording:
    """Reopen what `ip.record(..., to=folder)` wrote: a mapping from site to tensor [batch, ...].

    Raises ValueError unless it comes from this run's weights and, if given, from `data`. If hooks
    are attached now or were during recording, the model runs on `data` and must give the recorded
    activations. `allow_other_hooks` skips that comparison, to read an intervention's recording.

    >>> import interp as ip, tempfile
    >>> run = ip.load("dyck")
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     _ = ip.record(run, ["([])"], "blocks.0.hook_resid_post", to=folder)
    ...     open_recording(folder, run, ["([])"])["blocks.0.hook_resid_post"].shape
    torch.Size([1, 5, 64])
    """
    recording = Recording(Path(folder).expanduser())
    recording.require_from(run, data, allow_other_hooks=allow_other_hooks)
    return recording


def store(
    folder: Path,
    run: Run,
    batch: Batch,
    sites: list[Site],
    pieces: Iterable[Mapping[str, Tensor]],
    *,
    overwrite: bool,
) -> Recording:
    """Write the pieces one after another, unless the folder already holds this very recording."""
    card = RecordingCard(
        model=model_hash(run.model),
        inputs=inputs_hash(batch),
        sequences=len(batch),
        sites=[SiteEntry.of(site) for site in sites],
        hooked=run.model.hooked,
        prefix=secrets.token_hex(4),
    )

    def can_reuse() -> bool:
        return not overwrite and saving.latest(folder / CARD).exists()

    if not can_reuse():  # reuse needs no write permission
        with saving.locked(folder):
            if not can_reuse():
                _write_recording(folder, card, pieces)
                return Recording(folder)
    _require_same_request(folder, card)
    recording = Recording(folder)
    has_hooks = card.hooked or recording.card.hooked
    if has_hooks and (site := recording.find_differing_site(run, batch, pieces)):
        raise _make_exists_error(folder, f"made with other hooks: its activations of {site} differ")
    return recording


def _require_same_request(directory: Path, card: RecordingCard) -> None:
    old = RecordingCard.read(directory / CARD)
    reasons = {
        "made with other weights": old.model != card.model,
        "made from other inputs": old.inputs != card.inputs,
        "of other sites": old.sites != card.sites,
    }
    if reason := next(filter(reasons.get, reasons), None):
        raise _make_exists_error(directory, reason)


def _make_exists_error(directory: Path, reason: str) -> FileExistsError:
    return FileExistsError(
        f"{directory} holds a recording {reason}. Pass overwrite=True to replace it."
    )


def _write_recording(
    directory: Path, card: RecordingCard, chunks: Iterable[Mapping[str, Tensor]]
) -> None:
    """Replace the recording in a locked directory."""
    old_paths = []
    with contextlib.suppress(FileNotFoundError, ValueError):  # a damaged one is replaced too
        old_paths = RecordingCard.read(directory / CARD).files(directory)
    with saving.together(directory) as draft:
        writers = [ChecksumWriter(path) for path in card.files(draft)]
        for chunk in chunks:
            _append(writers, list(chunk.values()), card.sequences)
        card = card.replace(checksums=[writer.checksums for writer in writers])
        (draft / CARD).write_bytes(card.as_bytes())
    for path in old_paths:
        path.unlink(missing_ok=True)


def _append(writers: list[ChecksumWriter], chunk: list[Tensor], sequence_count: int) -> None:
    widened = [values.float() if values.dtype == torch.bfloat16 else values for values in chunk]
    if not writers[0].size:
        size = sequence_count * sum(values[0].nbytes for values in widened)
        require_disk(
            size, writers[0].path.parents[1], "This recording", "Record fewer sequences or sites."
        )
    for writer, values in zip(writers, widened, strict=True):
        array = values.cpu().contiguous().numpy()
        if not writer.size:
            header = np.lib.format.header_data_from_array_1_0(array)
            header["shape"] = (sequence_count, *array.shape[1:])
            np.lib.format.write_array_header_1_0(writer, header)
        writer.write(array.ravel().view(np.uint8).data)
