"""CRC-32 checksums of a large file's blocks, so that reading a part verifies only that part."""

import os
import zlib
from collections.abc import Sequence
from pathlib import Path

BLOCK_BYTES = 2**24  # part of the file format
_READ_BYTES = 2**18  # small enough to stay in the processor's cache


class ChecksumWriter:
    """Appends to a file, and keeps the checksum of each block in `checksums`."""

    def __init__(self, path: Path) -> None:
        self.path, self.size = path, 0
        self.checksums: list[int] = []

    def write(self, content: bytes | memoryview) -> None:
        remainder = memoryview(content)
        with self.path.open("ab") as file:
            file.write(remainder)
        while remainder:
            if not (offset := self.size % BLOCK_BYTES):
                self.checksums.append(0)
            chunk, remainder = remainder[: BLOCK_BYTES - offset], remainder[BLOCK_BYTES - offset :]
            self.checksums[-1] = zlib.crc32(chunk, self.checksums[-1])
            self.size += len(chunk)


class ChecksumVerifier:
    """Verifies each block of a file once, and again after the file has been modified."""

    def __init__(self, checksums: Sequence[int]) -> None:
        self._checksums = checksums
        self._verified_blocks: set[int] = set()
        self._file_version: tuple[int, int, int] | None = None

    def is_intact(self, path: Path, start: int, stop: int) -> bool:
        """Whether the bytes from `start` to `stop`, and the block with the header, are intact."""
        with path.open("rb") as file:
            status = os.fstat(file.fileno())
            if -(-status.st_size // BLOCK_BYTES) != len(self._checksums):
                return False
            file_version = status.st_ino, status.st_size, status.st_ctime_ns
            if file_version != self._file_version:
                self._file_version, self._verified_blocks = file_version, set()
            blocks = {0, *range(start // BLOCK_BYTES, -(-stop // BLOCK_BYTES))}
            for block in sorted(blocks - self._verified_blocks):
                file.seek(block * BLOCK_BYTES)
                checksum, remaining = 0, BLOCK_BYTES
                while chunk := file.read(min(remaining, _READ_BYTES)):
                    checksum, remaining = zlib.crc32(chunk, checksum), remaining - len(chunk)
                if checksum != self._checksums[block]:
                    return False
                self._verified_blocks.add(block)
        return True
