"""The bytes of a checkpoint: `torch.save`'s zip, with a checksum over every byte.

The zip's own checksums cover the data of its entries, though `torch.load` never checks them. devshim adds one over
all the other bytes, the headers, and stores it in the zip's comment, which `torch.load` ignores.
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

_COMMENT = b"devshim 1 %08x"
_COMMENT_BYTES = len(_COMMENT % 0)
# A zip ends with a record of 22 bytes, whose last two are the length of the comment that follows.
_END_RECORD_BYTES = 22
_END_RECORD_WITHOUT_COMMENT = re.compile(rb"PK\x05\x06.{16}\0\0", re.DOTALL)
_COMMENT_LENGTH = struct.Struct("<H")
# An entry's header ends with the lengths of its name and of its extra field, which come before its data.
_ENTRY_HEADER = struct.Struct("<26xHH")
_OLD_FORMAT_MAGIC = torch.serialization.MAGIC_NUMBER.to_bytes(10, "little")

_NEEDS_TRUST = (
    "which this torch can't read without letting the file run code. If you trust the file, open it with "
    "torch.load(weights_only=False), or with pickle if that wrote it, and save it again."
)
_TORCHSCRIPT = (
    "is a TorchScript program, and devshim never runs code from a file. If you trust the file, open it with "
    "torch.jit.load(), which torch has up to 2.15, and save its state_dict()."
)
# By how a file, or an entry of a zip, begins.
_OTHER_FORMATS = {
    rb'.{8}\{"': "is a safetensors file, not a checkpoint. Open it with safetensors.torch.load_file().",
    rb"\x93NUMPY": "is a NumPy file, not a checkpoint. Open it with numpy.load().",
    rb"version https://git-lfs": "is a Git LFS pointer, not the checkpoint itself. Fetch that with `git lfs pull`.",
    rb"\x80\x04": f"was written with pickle protocol 4, {_NEEDS_TRUST}",
    rb"\x80\x05": f"was written with pickle protocol 5, {_NEEDS_TRUST}",
}


class UnreadableArchive(Exception):
    """The message says what is wrong with a file, and is meant to follow its name."""


def dump(contents: Any, file: IO[bytes]) -> None:
    """Write a checkpoint to a file that is open for both writing and reading."""
    had_checksums_on = torch.serialization.get_crc32_options()
    torch.serialization.set_crc32_options(True)
    try:
        torch.save(contents, file)
    except RuntimeError as error:
        if isinstance(error.__context__, OSError):  # torch's writer hides the disk's own error.
            raise error.__context__ from None
        raise
    finally:
        torch.serialization.set_crc32_options(had_checksums_on)
    entries = zipfile.ZipFile(file).infolist()
    file.seek(-_COMMENT_LENGTH.size, os.SEEK_END)
    file.write(_COMMENT_LENGTH.pack(_COMMENT_BYTES))
    file.write(_COMMENT % _header_checksum(file, entries, end=file.tell()))
    file.flush()


def load(file: IO[bytes], same_file: IO[bytes]) -> Any:
    """Read and verify a checkpoint. It is open twice, so that both can happen at once."""
    try:
        first_bytes = same_file.read(64)
        if first_bytes.startswith(b"PK"):
            return _load_zip(file, same_file)
        _refuse_other_formats(first_bytes)
        return _unpickle(file)  # torch's format from before 1.6 has no checksums.
    except (UnreadableArchive, MemoryError):
        raise
    except Exception as error:  # Damage can surface as almost any error.
        reason = str(error).split(". ")[0].strip() or type(error).__name__
        raise UnreadableArchive(f"is damaged, or is not a checkpoint ({reason:.200}). Use an earlier copy.") from None


def _load_zip(file: IO[bytes], same_file: IO[bytes]) -> Any:
    archive = zipfile.ZipFile(same_file)
    entries = archive.infolist()
    checksum = _header_checksum(same_file, entries, end=same_file.seek(-_COMMENT_BYTES, os.SEEK_END))
    same_file.seek(-_END_RECORD_BYTES, os.SEEK_END)
    last_bytes = same_file.read()
    if _END_RECORD_WITHOUT_COMMENT.fullmatch(last_bytes):
        # Plain `torch.save` wrote this file, and it can be told to leave the checksums out.
        entries = [entry for entry in entries if entry.CRC]
    elif not last_bytes.endswith(_COMMENT % checksum):
        raise zipfile.BadZipFile("its headers do not match their checksum")
    # Only the tensors' bytes are safe to read while they are still being verified.
    tensor_entries = [entry for entry in entries if "/data/" in entry.filename]
    _verify(archive, [entry for entry in entries if "/data/" not in entry.filename])
    for name in archive.namelist():
        if name.partition("/")[2] == "constants.pkl":
            raise UnreadableArchive(_TORCHSCRIPT)
        if name.endswith(("/data.pkl", ".npy")):
            with archive.open(name) as entry:
                _refuse_other_formats(entry.read(8))
    with ThreadPoolExecutor(1) as pool:
        verification = pool.submit(_verify, archive, tensor_entries)
        contents = _unpickle(file)
        verification.result()
    return contents


def _refuse_other_formats(first_bytes: bytes) -> None:
    """Say what a healthy file of another kind is, so that nobody takes it for damaged."""
    for pattern, message in _OTHER_FORMATS.items():
        if re.match(pattern, first_bytes, re.DOTALL):
            raise UnreadableArchive(message)
    if _OLD_FORMAT_MAGIC in first_bytes and torch.__version__ >= "2.16":
        raise UnreadableArchive(f"is in torch's format from before 1.6, {_NEEDS_TRUST}")


def _header_checksum(file: IO[bytes], entries: list[zipfile.ZipInfo], end: int) -> int:
    """Return the CRC-32 of all bytes before `end` that are no entry's data. The file is left at `end`."""
    checksum = 0
    position = 0
    for entry in entries:
        file.seek(entry.header_offset)
        name_bytes, extra_bytes = _ENTRY_HEADER.unpack(file.read(_ENTRY_HEADER.size))
        data_start = entry.header_offset + _ENTRY_HEADER.size + name_bytes + extra_bytes
        file.seek(position)
        checksum = zlib.crc32(file.read(max(data_start - position, 0)), checksum)
        position = min(data_start + entry.compress_size, end)
    file.seek(position)
    return zlib.crc32(file.read(end - position), checksum)


def _verify(archive: zipfile.ZipFile, entries: list[zipfile.ZipInfo]) -> None:
    for entry in entries:
        with archive.open(entry) as data:
            while data.read(1 << 20):  # zipfile compares the checksum when it gets to the end.
                pass


def _unpickle(file: IO[bytes]) -> Any:
    try:
        return torch.load(file, map_location="cpu", weights_only=True, mmap=False)
    except pickle.UnpicklingError as error:
        refused_global = re.search(r"GLOBAL (\S+)", str(error))
        if refused_global is None:
            raise pickle.UnpicklingError("it is not a pickle of plain data") from None
        raise UnreadableArchive(
            f"needs {refused_global[1]} to load, and devshim never runs code from a file. If you trust the file, open "
            "it with torch.load(weights_only=False), and save its tensors and plain values again."
        ) from None
