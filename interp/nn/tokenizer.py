"""A Hugging Face tokenizer as a tensor of bytes, to be saved in one file with the weights."""

import io
import shutil
import tempfile
import zipfile
from pathlib import Path
from typing import Any

import torch
from jaxtyping import UInt8
from torch import Tensor

MAX_BYTES = 2**28  # of a tokenizer's files, unpacked


def read_tokenizer(folder: Path) -> Any:
    """The tokenizer in a folder. Nothing is fetched, and no code in the folder runs."""
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
    except Exception as error:  # damaged files fail in many ways
        raise ValueError(f"The tokenizer cannot be read: {error!s:.500}") from error


def pack_tokenizer(tokenizer: Any) -> UInt8[Tensor, " byte"]:
    """A zip archive of the files that the tokenizer saves."""
    with tempfile.TemporaryDirectory() as scratch:
        tokenizer.save_pretrained(files := Path(scratch, "files"))
        archive = Path(shutil.make_archive(str(files), "zip", files))
        return torch.frombuffer(bytearray(archive.read_bytes()), dtype=torch.uint8)


def unpack_tokenizer(packed: UInt8[Tensor, " byte"]) -> Any:
    with tempfile.TemporaryDirectory() as scratch:
        try:
            with zipfile.ZipFile(io.BytesIO(packed.numpy().tobytes())) as archive:
                if sum(entry.file_size for entry in archive.infolist()) > MAX_BYTES:
                    raise ValueError(f"its files take over {MAX_BYTES:,} bytes")
                archive.extractall(scratch)
        except Exception as error:  # as above
            raise ValueError(f"The tokenizer cannot be unpacked: {error}") from error
        return read_tokenizer(Path(scratch))
