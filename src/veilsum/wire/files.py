"""Stored files: written atomically, with a kind, a version and a checksum."""

import os
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np

from veilsum import memory
from veilsum.arrays import Buffer
from veilsum.crypto.hashing import digest_bulk
from veilsum.errors import StorageError
from veilsum.wire.blob import CHUNK_BYTES, Blob

PARTIAL = ".partial-"
"""The start of a file's name until it is whole."""
_LEAST_UNCACHED_BYTES = 1 << 18


def write_atomically(
    path: Path, chunks: Iterable[Buffer], *, mode: int = 0o600, replace: bool = True
) -> None:
    """After a crash the path holds the old bytes or the new. Without `replace` it must be new."""
    with _new_file(path, mode, replace=replace) as file:
        file.writelines(chunks)
    sync_folder(path.parent)


def write_bulk(path: Path, blob: Blob, *, cached: bool) -> None:
    """Atomically too, but the name is safe from a crash only after `sync_folder`.

    Unless the file will be read soon, leave it out of the OS's cache: filling fresh pages of that
    costs several times the write itself.
    """
    with _new_file(path, 0o600, replace=True) as file:
        done = 0
        if not cached and len(blob) >= _LEAST_UNCACHED_BYTES:
            done = file.seek(_write_uncached(file.fileno(), blob))
        file.writelines(blob.read(at, CHUNK_BYTES) for at in range(done, len(blob), CHUNK_BYTES))


def sync_folder(folder: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def _new_file(path: Path, mode: int, *, replace: bool) -> Iterator[BinaryIO]:
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=PARTIAL)
    try:
        with os.fdopen(descriptor, "wb") as file:
            yield file
            file.flush()
            os.fsync(descriptor)
        os.chmod(temporary, mode)
        (os.replace if replace else os.link)(temporary, path)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(temporary)


def _write_uncached(descriptor: int, blob: Blob) -> int:
    """Write whole blocks straight to the disk, and return how many bytes that was.

    It stops at any error. The ordinary write of the rest meets that again, if it is a real one
    and not a file system's refusal of direct writes.
    """
    if sys.platform != "linux":
        return 0
    import fcntl

    aligned = memory.empty(min(CHUNK_BYTES, len(blob)), np.uint8)
    done, end = 0, len(blob) - len(blob) % memory.PAGE_BYTES
    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
    with suppress(OSError):
        fcntl.fcntl(descriptor, fcntl.F_SETFL, flags | os.O_DIRECT)
        while done < end:
            piece = blob.array(np.uint8, done, min(CHUNK_BYTES, end - done))
            if piece.ctypes.data % memory.PAGE_BYTES:
                aligned[: len(piece)] = piece
                piece = aligned[: len(piece)]
            done += os.pwrite(descriptor, piece.data, done)
    fcntl.fcntl(descriptor, fcntl.F_SETFL, flags)
    return done


def write_record(path: Path, kind: str, version: int, body: bytes) -> None:
    title = f"veilsum {kind} {version}\n".encode()
    write_atomically(path, [title, digest_bulk([title, body]), body])


def read_record(path: Path, kind: str, version: int) -> bytes:
    """The body of a file of this version, or of an earlier one."""
    return read_versioned(path, kind, version)[1]


def read_versioned(path: Path, kind: str, version: int) -> tuple[int, bytes]:
    """`read_record`, with the version that the file has."""
    title, newline, rest = path.read_bytes().partition(b"\n")
    found_kind, _, found_version = title.rpartition(b" ")
    if found_kind != f"veilsum {kind}".encode() or not found_version[:9].isdigit():
        raise StorageError(f"{path} is damaged, or is not a veilsum {kind} file")
    if int(found_version[:9]) > version:
        raise StorageError(
            f"{path} has format {found_version[:9].decode()}, and this release reads {version}: "
            "upgrade veilsum"
        )
    checksum, body = rest[:32], rest[32:]
    if checksum != digest_bulk([title, newline, body]):
        raise StorageError(f"{path} is damaged: its checksum does not match")
    return int(found_version[:9]), body
