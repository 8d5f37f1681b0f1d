"""The two kinds of file that stored things consist of: versioned JSON, and safetensors."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar, Self

import safetensors
import safetensors.torch
import torch
from pydantic import Field, ValidationError
from torch import Tensor

from interp.core.config import Config, explain
from interp.core.files import MAX_JSON_BYTES, read_json
from interp.core.limits import require_memory
from interp.core.saving import latest


class Description(Config):
    """Versioned JSON that describes the tensors beside it."""

    subject: ClassVar[str]  # what it describes, as in "a run"
    format: str
    version: int = Field(1, ge=1)  # the default is the newest version of the format

    @classmethod
    def read(cls, path: Path) -> Self:
        if not (newest := latest(path)).is_file():
            raise FileNotFoundError(f"There is no {path.name} in {path.parent}.")
        content = read_json(newest)
        max_version = cls.model_fields["version"].default
        version = content.get("version") if isinstance(content, dict) else None
        if isinstance(version, int | float) and version > max_version:
            raise ValueError(
                f"{path} has format version {version!r:.20}, and this release reads up to "
                f"version {max_version}. Upgrade interp-workbench to open it."
            )
        try:
            return cls.model_validate(content)
        except ValidationError as error:
            raise ValueError(f"{path} does not describe {cls.subject}. {explain(error)}") from None

    def as_bytes(self) -> bytes:
        content = self.model_dump_json(indent=1).encode() + b"\n"
        if len(content) > MAX_JSON_BYTES:
            raise ValueError(
                f"The description of {self.subject} may take {MAX_JSON_BYTES:,} bytes, and this "
                f"one takes {len(content):,}, too much to reopen. Use less data."
            )
        return content


def pack(tensors: Mapping[str, Tensor], notes: dict[str, str] | None = None) -> bytes:
    """The content of a safetensors file."""
    plain = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    return safetensors.torch.save(plain, notes)


def read_packed(path: Path) -> bytes:
    """The content of a file that begins as safetensors does, if there is room to unpack it."""
    if not (newest := latest(path)).is_file():
        raise FileNotFoundError(f"There is no {path.name} in {path.parent}.")
    with newest.open("rb") as file:
        start, size = file.read(40), newest.stat().st_size
        refuse_pointer(path, start)
        if start[8:9] != b"{" or int.from_bytes(start[:8], "little") > size:
            raise ValueError(f"{path} is cut short or is not safetensors.")
        require_memory(2 * size, torch.device("cpu"), f"Opening {path}", "Free some memory.")
        file.seek(0)
        return file.read()


def unpack(content: bytes, path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors and the notes that `pack` was given."""
    try:
        tensors = safetensors.torch.load(content)
    except (safetensors.SafetensorError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is cut short or is not safetensors: {error}") from None
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    return tensors, header.get("__metadata__") or {}


def refuse_pointer(path: Path, start: bytes) -> None:
    """Refuse the stand-in that a clone without Git LFS has in place of a large file."""
    if start.startswith(b"version https://git-lfs"):
        raise ValueError(f"{path} is a Git LFS pointer, not the weights. Run: git lfs pull")
