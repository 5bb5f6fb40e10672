"""The bytes of a checkpoint: `torch.save`'s zip, with a checksum for every byte.

The zip's own checksums cover its entries. The seal, in the zip's comment, covers the rest.
"""

import os
import pickle
import re
import struct
import zipfile
import zlib
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any

import torch

_SEAL = b"devshim 1 %08x"
_SEAL_BYTES = len(_SEAL % 0)
_UNSEALED_END = re.compile(rb"PK\x05\x06.{16}\0\0", re.DOTALL)
_LOCAL_HEADER = struct.Struct("<26xHH")


class Unreadable(Exception):
    """Says what is wrong with a file, after its name."""


def dump(contents: Any, file: IO[bytes]) -> None:
    had_checksums = torch.serialization.get_crc32_options()
    torch.serialization.set_crc32_options(True)
    try:
        torch.save(contents, file)
    except RuntimeError as error:  # torch's writer hides the disk's own error
        raise error.__context__ if isinstance(error.__context__, OSError) else error from None
    finally:
        torch.serialization.set_crc32_options(had_checksums)
    entries = zipfile.ZipFile(file).infolist()
    end = file.seek(-2, os.SEEK_END) + 2
    file.write(struct.pack("<H", _SEAL_BYTES))
    file.write(_SEAL % _checksum_between(file, entries, end))
    file.flush()


def _checksum_between(file: IO[bytes], entries: list[zipfile.ZipInfo], end: int) -> int:
    """Of all bytes before `end` that are no entry's data."""
    checksum = position = 0
    for entry in entries:
        file.seek(entry.header_offset)
        start = entry.header_offset + _LOCAL_HEADER.size + sum(_LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size)))
        file.seek(position)
        checksum = zlib.crc32(file.read(max(start - position, 0)), checksum)
        position = min(start + entry.compress_size, end)
    file.seek(position)
    return zlib.crc32(file.read(end - position), checksum)


def parse(file: IO[bytes], twin: IO[bytes]) -> tuple[Any, int]:
    """The contents, and a number that tells one file from another. `twin` is the same file, opened again."""
    try:
        size = twin.seek(0, os.SEEK_END)
        twin.seek(0)
        if twin.read(2) != b"PK":  # torch's old format has no checksums
            return _unpickle(file), size
        archive = zipfile.ZipFile(twin)
        entries = archive.infolist()
        checksum = _checksum_between(twin, entries, size - _SEAL_BYTES)
        twin.seek(-22, os.SEEK_END)
        tail = twin.read()
        if _UNSEALED_END.fullmatch(tail):
            entries = [entry for entry in entries if entry.CRC]  # torch.save can be told to leave them out
        elif not tail.endswith(_SEAL % checksum):
            raise zipfile.BadZipFile("its headers do not match their checksum")
        # Only the tensors' bytes are safe to read while they are still being checked.
        _verify(archive, [entry for entry in entries if "/data/" not in entry.filename])
        with ThreadPoolExecutor(1) as pool:
            verifying = pool.submit(_verify, archive, [entry for entry in entries if "/data/" in entry.filename])
            contents = _unpickle(file)
            verifying.result()
        return contents, checksum
    except (Unreadable, MemoryError):
        raise
    except Exception as error:  # damage can surface as almost any error
        reason = str(error).split(". ")[0].strip() or type(error).__name__
        raise Unreadable(f"is damaged, or is not a checkpoint ({reason:.200}). Use an earlier copy.") from None


def _verify(archive: zipfile.ZipFile, entries: list[zipfile.ZipInfo]) -> None:
    for entry in entries:
        with archive.open(entry) as data:
            while data.read(1 << 20):
                pass


def _unpickle(file: IO[bytes]) -> Any:
    try:
        return torch.load(file, map_location="cpu", weights_only=True, mmap=False)
    except pickle.UnpicklingError as error:
        needed = re.search(r"GLOBAL (\S+)", str(error))
        if needed is None:
            raise pickle.UnpicklingError("it is not a pickle of plain data") from None
        raise Unreadable(
            f"needs {needed[1]} to load, and devshim never runs code from a file. If you trust the file, open it "
            "with torch.load(weights_only=False), and save its tensors and plain values again."
        ) from None
