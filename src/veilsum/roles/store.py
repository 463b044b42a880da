"""A party's durable state: one small file, with bulk data beside it, under a lock."""

import os
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from veilsum.errors import MalformedMessage, StorageError
from veilsum.roles import migrations
from veilsum.wire import codec, files
from veilsum.wire.blob import SPILL_BYTES, Blob
from veilsum.wire.codec import Digest, Packet, Record

VERSION = 3
_SUFFIX = ".bulk"
_SMALL_BYTES = 1 << 15
"""Bulk data up to this size is cheaper to write again with each state than to give a file."""
_CACHED_SAVES = 3
"""A Flower node opens its store anew for each message, and soon reads back what it first saves."""


class _Index(Record, frozen=True):
    owner: str
    header: bytes
    blobs: tuple[Digest, ...]
    small: dict[Digest, bytes] = {}  # noqa: RUF012
    """Version 1 has none."""


class Store:
    """Holds the folder against other processes until it is closed.

    Bulk files are named by their digests, so one that has not changed is not written again.
    """

    def __init__(self, folder: Path | str, kind: str, owner: str) -> None:
        self._folder, self._kind, self._owner = Path(folder), kind, owner
        self._path = self._folder / "state"
        self._saves = 0
        self._durable: set[str] = set()
        """Bulk files whose names are known to be on the disk. The state may name only such."""
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._lock = FileLock(self._folder / "lock", thread_local=False)
        try:
            self._lock.acquire(timeout=0)
        except Timeout:
            raise StorageError(f"{self._folder} is in use by another process") from None

    def load(self, state_type: Any) -> Any:
        """The saved state, or None if there is none yet."""
        if not self._path.exists():
            return None
        try:
            version, body = files.read_versioned(self._path, self._kind, VERSION)
            index: _Index = codec.decode(Packet(body), _Index)
            if index.owner != self._owner:
                raise StorageError(f"{self._path} belongs to {index.owner}, not {self._owner}")
            blobs = tuple(
                Blob(index.small[digest]) if digest in index.small else self._open_blob(digest)
                for digest in index.blobs
            )
            header = migrations.upgraded(self._kind, version, index.header)
            return codec.decode(Packet(header, blobs), state_type)
        except BaseException as error:
            self.close()
            if isinstance(error, MalformedMessage):
                raise StorageError(f"{self._path} is damaged: {error}") from None
            raise

    def save(self, state: Record) -> None:
        packet = codec.encode(state)
        blobs = {blob.digest(): blob for blob in packet.blobs}
        small = {digest: bytes(blob) for digest, blob in blobs.items() if len(blob) <= _SMALL_BYTES}
        digests = tuple(blob.digest() for blob in packet.blobs)
        index = codec.encode(_Index(self._owner, packet.header, digests, small)).header
        if len(index) > codec.MAX_HEADER_BYTES:
            raise StorageError(f"the state is too large for {self._path} to be read back")
        large = {_file_name(digest): blob for digest, blob in blobs.items() if digest not in small}
        present = os.listdir(self._folder)
        for name in large.keys() - present:
            self._write_blob(self._folder / name, large[name])
        if not large.keys() <= self._durable.intersection(present):
            files.sync_folder(self._folder)
        self._durable = set(large)
        files.write_record(self._path, self._kind, VERSION, index)
        self._saves += 1
        for name in present:
            if name not in large and (name.endswith(_SUFFIX) or name.startswith(files.PARTIAL)):
                (self._folder / name).unlink()

    def close(self) -> None:
        self._lock.release()

    def _write_blob(self, path: Path, blob: Blob) -> None:
        spilled = len(blob) > SPILL_BYTES
        files.write_bulk(path, blob, cached=spilled or self._saves < _CACHED_SAVES)
        if spilled:
            blob.move_to(path)

    def _open_blob(self, digest: bytes) -> Blob:
        path = self._folder / _file_name(digest)
        if not path.exists() or (blob := Blob.open(path)).digest() != digest:
            raise StorageError(f"{path} is missing or damaged")
        return blob


def _file_name(digest: bytes) -> str:
    return digest.hex() + _SUFFIX
