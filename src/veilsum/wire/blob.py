"""Bulk bytes that live in memory while small and in a temporary file when large.

Roles and links read them in chunks, so no model-sized message is ever copied whole.
"""

import os
import sys
import tempfile
import threading
import weakref
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import DTypeLike

from veilsum import memory
from veilsum.arrays import Array, Buffer
from veilsum.crypto.hashing import digest_bulk
from veilsum.errors import MalformedMessage, StorageError

CHUNK_BYTES = 1 << 22
SPILL_BYTES = memory.LARGEST
_CACHED_BYTES, _UNCACHE_EVERY = 1 << 28, 1 << 24


class _File:
    """A file that threads share, closed when the last blob in it is gone."""

    def __init__(self, handle: BinaryIO) -> None:
        self._handle = handle
        self._lock = threading.Lock()
        weakref.finalize(self, handle.close)

    def read_into(self, offset: int, out: memoryview) -> None:
        with self._lock:
            self._handle.seek(offset)
            if self._handle.readinto(out) != len(out):  # type: ignore[attr-defined]
                raise StorageError("a file of bulk data is cut short")

    def write(self, offset: int, data: memoryview) -> None:
        with self._lock:
            self._handle.seek(offset)
            self._handle.write(data)


class _Spool(_File):
    """Written once and read once. When long, it gives the OS's cache back as it goes.

    Filling gigabytes of fresh pages costs several times the copies into them.
    """

    _moved = 0

    def read_into(self, offset: int, out: memoryview) -> None:
        super().read_into(offset, out)
        self._count(len(out), behind=offset)

    def write(self, offset: int, data: memoryview) -> None:
        super().write(offset, data)
        self._count(len(data), behind=offset)

    def _count(self, size: int, behind: int) -> None:
        self._moved += size
        if self._moved >= _UNCACHE_EVERY and behind > _CACHED_BYTES and sys.platform == "linux":
            self._moved, length = 0, behind - _CACHED_BYTES
            os.posix_fadvise(self._handle.fileno(), _CACHED_BYTES, length, os.POSIX_FADV_DONTNEED)


def _temporary_file(kind: type[_File] = _File) -> _File:
    return kind(tempfile.TemporaryFile(prefix="veilsum-"))


def _as_bytes(part: Buffer | Array) -> memoryview:
    if isinstance(part, np.ndarray):
        return part.ravel().view(np.uint8).data
    return memoryview(part).cast("B")


class Blob:
    """Immutable bytes. `Blob(a, b)` joins buffers or arrays without copying them."""

    def __init__(self, *parts: Buffer | Array) -> None:
        self._parts = [_as_bytes(part) for part in parts]
        self._starts = [0, *accumulate(map(len, self._parts))]
        self._size = self._starts[-1]
        self._file: _File | None = None
        self._offset = 0
        self._digest: bytes | None = None

    @classmethod
    def _in_file(cls, file: _File, offset: int, size: int) -> "Blob":
        blob = cls()
        blob._file, blob._offset, blob._size = file, offset, size
        return blob

    @classmethod
    def open(cls, path: Path) -> "Blob":
        return cls._in_file(_File(path.open("rb")), 0, path.stat().st_size)

    @classmethod
    def collect(cls, size: int, chunks: Iterable[Buffer | Array]) -> "Blob":
        """Copy chunks that add up to `size` bytes."""
        writer = BlobWriter(size)
        for chunk in chunks:
            writer.append(chunk)
        return writer.finish()

    def __len__(self) -> int:
        return self._size

    def __repr__(self) -> str:
        return f"Blob({self._size} bytes)"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Blob) and self.digest() == other.digest()

    def __hash__(self) -> int:
        return hash(self.digest())

    def __bytes__(self) -> bytes:
        return b"".join(self.chunks())

    def read(self, start: int, size: int) -> memoryview:
        """A read-only range, cut short at the end. It is a copy only where it has to be."""
        size = max(0, min(size, self._size - start))
        index = bisect_right(self._starts, start) - 1
        if size and self._file is None and start + size <= self._starts[index + 1]:
            inner = start - self._starts[index]
            return self._parts[index][inner : inner + size].toreadonly()
        out = memory.empty(size, np.uint8).data
        self.read_into(start, out)
        return out.toreadonly()

    def read_into(self, start: int, out: memoryview) -> None:
        """Fill `out` from a range that lies within the blob."""
        if self._file is not None:
            self._file.read_into(self._offset + start, out)
            return
        done = 0
        for piece in self.pieces(start, len(out)):
            out[done : done + len(piece)] = piece
            done += len(piece)

    def pieces(self, start: int, size: int) -> Iterator[memoryview]:
        """A range that lies within the blob, in the pieces that need no copy."""
        if self._file is not None:
            yield self.read(start, size)
            return
        index, stop = bisect_right(self._starts, start) - 1, start + size
        while start < stop:
            offset = self._starts[index]
            yield (piece := self._parts[index][start - offset : stop - offset].toreadonly())
            start, index = start + len(piece), index + 1

    def array(self, dtype: DTypeLike, start: int = 0, count: int | None = None) -> Array:
        """Read-only values; `start` and `count` are in values, not bytes."""
        width = np.dtype(dtype).itemsize
        size = self._size if count is None else count * width
        return np.frombuffer(self.read(start * width, size), dtype)

    def chunks(self, size: int = CHUNK_BYTES) -> Iterator[memoryview]:
        return (self.read(start, size) for start in range(0, self._size, size))

    def split(self, sizes: list[int], what: str) -> list[memoryview]:
        """Consecutive read-only ranges that cover the blob."""
        starts = [0, *accumulate(sizes)]
        self.expect(starts[-1], what)
        if starts == self._starts:
            return [part.toreadonly() for part in self._parts]
        return [self.read(start, size) for start, size in zip(starts, sizes, strict=False)]

    def cut(self, start: int, size: int) -> "Blob":
        if self._file is None:
            return Blob(self.read(start, size))
        return Blob._in_file(self._file, self._offset + start, min(size, self._size - start))

    def digest(self) -> bytes:
        if self._digest is None:
            self._digest = digest_bulk(self._parts or self.chunks(), self._size)
        return self._digest

    def move_to(self, path: Path) -> None:
        """Free the memory, and read from now on from `path`, which holds the same bytes."""
        self._file, self._offset = _File(path.open("rb")), 0
        self._parts, self._starts = [], [0]

    def expect(self, size: int, what: str) -> None:
        if self._size != size:
            raise MalformedMessage(f"{what} has {self._size} bytes, not {size}")


class BlobWriter:
    """Builds a blob of a known size. Threads may `write` to ranges that do not overlap."""

    def __init__(self, size: int, *, spill_bytes: int = SPILL_BYTES) -> None:
        self._size = size
        self._appended = 0
        self._file = _temporary_file() if size > spill_bytes else None
        self._memory = memory.empty(0 if self._file else size, np.uint8)
        self._written: list[int] = []

    def write(self, offset: int, data: Buffer | Array) -> None:
        view = _as_bytes(data)
        self._check_room(offset, len(view))
        if self._file:
            self._file.write(offset, view)
        else:
            self._memory[offset : offset + len(view)] = view
        self._written.append(len(view))

    @contextmanager
    def region(self, offset: int, size: int) -> Iterator[Array]:
        """Bytes for the caller to fill, all of them, which spares `write`'s copy."""
        if self._file:
            yield (out := memory.empty(size, np.uint8))
            self.write(offset, out)
        else:
            self._check_room(offset, size)
            yield self._memory[offset : offset + size]
            self._written.append(size)

    def _check_room(self, offset: int, size: int) -> None:
        if offset + size > self._size:
            raise MalformedMessage("bulk data runs past its stated size")

    def append(self, data: Buffer | Array) -> None:
        view = _as_bytes(data)
        self.write(self._appended, view)
        self._appended += len(view)

    def finish(self) -> Blob:
        # The memory is not cleared first, so a gap would show what it held before.
        if sum(self._written) != self._size:
            raise MalformedMessage("bulk data is shorter than its stated size")
        return Blob._in_file(self._file, 0, self._size) if self._file else Blob(self._memory)


class Shelf:
    """Keeps uploads that cannot be summed yet: a fixed amount in memory, the rest in one file."""

    def __init__(self, memory_bytes: int = 1 << 26) -> None:
        self._room = memory_bytes
        self._file: _File | None = None
        self._end = 0

    def keep(self, blob: Blob) -> Blob:
        if blob._file is not None and len(blob) > SPILL_BYTES:
            return blob
        if len(blob) <= self._room:
            self._room -= len(blob)
            return blob
        self._file = self._file or _temporary_file(_Spool)
        start = self._end
        for chunk in blob.chunks():
            self._file.write(self._end, chunk)
            self._end += len(chunk)
        return Blob._in_file(self._file, start, len(blob))
