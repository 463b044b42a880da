"""What a store writes, in which order, and what it leaves behind."""

import errno
import os
import random
import sys

import pytest

from veilsum import StorageError
from veilsum.roles import store
from veilsum.roles.store import Store
from veilsum.wire import codec, files
from veilsum.wire.blob import CHUNK_BYTES, Blob
from veilsum.wire.codec import Record

LARGE = 300_001


class State(Record, frozen=True):
    blobs: tuple[Blob, ...]
    note: bytes = b""


@pytest.fixture(autouse=True, params=["cached", "direct"])
def way(request, monkeypatch):
    if request.param == "direct":
        monkeypatch.setattr(store, "_CACHED_SAVES", 0)


def blob(size, seed=0):
    data = random.Random(seed).randbytes(size)
    return Blob(data[: size // 3], data[size // 3 :])


def save(folder, *states):
    opened = Store(folder, "test state", "ana")
    try:
        for state in states:
            opened.save(state)
    finally:
        opened.close()


def load(folder):
    opened = Store(folder, "test state", "ana")
    state = opened.load(State)
    opened.close()
    return state


@pytest.mark.parametrize("size", [0, 5, 40_000, LARGE, 1 << 20, 2 * CHUNK_BYTES + 4097])
def test_bulk_of_any_size_comes_back(tmp_path, size):
    state = State((blob(size), blob(7), blob(size)))
    save(tmp_path, state)
    assert [bytes(found) for found in load(tmp_path).blobs] == [*map(bytes, state.blobs)]


def test_small_bulk_has_no_file_and_is_under_the_checksum(tmp_path):
    save(tmp_path, State((Blob(b"a small secret"),)))
    assert not list(tmp_path.glob("*.bulk"))
    path = tmp_path / "state"
    path.write_bytes(path.read_bytes().replace(b"secret", b"secreT"))
    with pytest.raises(StorageError, match="checksum"):
        load(tmp_path)


def test_only_changed_bulk_is_written_and_the_rest_is_removed(tmp_path):
    kept, old, new = (blob(LARGE, seed) for seed in range(3))
    save(tmp_path, State((kept, old)))
    (tmp_path / ".partial-crashed").touch()
    path = tmp_path / f"{kept.digest().hex()}.bulk"
    inode = path.stat().st_ino
    save(tmp_path, State((kept, new)))
    assert path.stat().st_ino == inode
    expected = {"state", path.name, f"{new.digest().hex()}.bulk"}
    assert set(os.listdir(tmp_path)) - {"lock"} == expected


@pytest.mark.skipif(os.name != "posix", reason="only there can a folder be synced")
def test_bulk_and_its_name_are_on_the_disk_before_the_state_names_it(tmp_path, monkeypatch):
    events, replace = [], os.replace

    def sync(descriptor):
        events.append("folder" if os.path.isdir(descriptor) else "data")

    def rename(source, path):
        events.append(path.suffix or path.name)
        replace(source, path)

    monkeypatch.setattr(os, "fsync", sync)
    monkeypatch.setattr(os, "replace", rename)
    state, saved = State((blob(LARGE), blob(LARGE, 1))), ["data", "state", "folder"]
    save(tmp_path, state, state)
    assert events == [*["data", ".bulk"] * 2, "folder", *saved, *saved]
    events.clear()
    save(tmp_path, state)  # the last process may have died before it synced the names
    assert events == ["folder", *saved]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux gets direct writes")
@pytest.mark.parametrize("accepted", [0, 1])
def test_a_file_system_may_refuse_direct_writes(tmp_path, monkeypatch, accepted):
    writes, pwrite = iter(range(accepted)), os.pwrite

    def refuse(descriptor, data, offset):
        if next(writes, None) is None:
            raise OSError(errno.EINVAL, "Invalid argument")
        return pwrite(descriptor, data[:8192], offset)

    monkeypatch.setattr(os, "pwrite", refuse)
    files.write_bulk(tmp_path / "a", blob(LARGE), cached=False)
    assert (tmp_path / "a").read_bytes() == bytes(blob(LARGE))


@pytest.mark.skipif(os.name != "posix", reason="needs a limit on the size of files")
def test_a_write_that_fails_leaves_the_last_state(tmp_path):
    import resource

    first = State((blob(LARGE),))
    save(tmp_path, first)
    before, limits = set(os.listdir(tmp_path)), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            save(tmp_path, State((blob(1 << 21),)))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert set(os.listdir(tmp_path)) == before
    assert load(tmp_path) == first


def test_a_state_that_could_not_be_read_back_is_not_saved(tmp_path):
    note = bytes(codec.MAX_HEADER_BYTES - 2000)
    save(tmp_path, State((), note))
    with pytest.raises(StorageError, match="too large"):
        save(tmp_path, State((blob(2000),), note))
    assert load(tmp_path) == State((), note)


def test_the_largest_bulk_leaves_memory_once_it_is_saved(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "SPILL_BYTES", LARGE - 1)
    data = bytearray(LARGE)
    held = Blob(data)
    save(tmp_path, State((held,)))
    data.clear()  # refused while any view of it is left
    assert bytes(held) == bytes(LARGE)
