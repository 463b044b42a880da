import struct

import msgspec
import numpy as np
import pytest

from veilsum import cores
from veilsum.crypto import hashing
from veilsum.errors import Forged, MalformedMessage, StorageError
from veilsum.wire import blob as blob_module
from veilsum.wire import codec, files
from veilsum.wire.blob import Blob, BlobWriter, Shelf
from veilsum.wire.codec import Digest, Message, Packet
from veilsum.wire.sealing import seal_bulk, unseal_bulk


class Note(Message, frozen=True):
    key: Digest
    bulk: Blob | None = None


NOTE = Note(b"k" * 32, Blob(b"ab", np.arange(3, dtype=np.uint8)))


def test_a_message_survives_its_bytes():
    packet = codec.encode(NOTE)
    assert len(bytes(packet)) == len(packet)
    assert codec.decode(Packet.parse(bytes(packet)), Note) == NOTE


def test_a_repr_shows_no_field():
    assert repr(NOTE) == "Note(...)"


@pytest.mark.parametrize(
    ("fields", "blobs"),
    [
        ({"key": b"short"}, 0),
        ({"key": b"k" * 32, "extra": 1}, 0),
        ({"key": b"k" * 32}, 1),
        ({"key": b"k" * 32, "bulk": 1}, 1),
        ({"key": b"k" * 32, "bulk": False}, 1),
        ({"type": "Other", "key": b"k" * 32}, 0),
    ],
)
def test_the_codec_is_strict(fields, blobs):
    header = msgspec.msgpack.encode({"type": "Note"} | fields)
    with pytest.raises(MalformedMessage):
        codec.decode(Packet(header, (Blob(b"x"),) * blobs), Note)


def test_trailing_missing_and_newer_bytes_are_refused():
    data = bytes(codec.encode(NOTE))
    for cut in range(len(data)):
        with pytest.raises(MalformedMessage):
            Packet.parse(data[:cut])
    with pytest.raises(MalformedMessage, match="bytes, not"):
        Packet.parse(data + b"\0")
    with pytest.raises(MalformedMessage, match="format 2"):
        Packet.parse(b"\2" + data[1:])


def test_sizes_past_the_limits_are_refused_before_they_are_read():
    with pytest.raises(MalformedMessage, match="limit"):
        Packet.parse(struct.pack("<BBI", 1, 0, 1 << 30))
    with pytest.raises(MalformedMessage, match="limit"):
        codec.decode(Packet(bytes(codec.MAX_HEADER_BYTES + 1)), Note)
    with pytest.raises(MalformedMessage):
        codec.decode(Packet(b"\x81\xa4bulk" + b"\x91" * 100_000 + b"\0"), Note)


@pytest.mark.parametrize("spill_bytes", [0, 1000])
def test_a_blob_reads_the_same_from_memory_and_from_disk(spill_bytes):
    data = bytes(range(200))
    writer = BlobWriter(200, spill_bytes=spill_bytes)
    writer.write(50, data[50:])
    writer.append(data[:50])
    for blob in (writer.finish(), Blob(data[:7], b"", data[7:]), Shelf(0).keep(Blob(data))):
        assert bytes(blob) == data
        assert bytes(blob.cut(5, 20).read(1, 100)) == data[6:25]
        assert blob == Blob(data)
    with pytest.raises(MalformedMessage):
        writer.write(199, b"ab")


@pytest.mark.parametrize("spill_bytes", [0, 1000])
def test_a_blob_with_a_gap_is_not_finished(spill_bytes):
    writer = BlobWriter(6, spill_bytes=spill_bytes)
    with writer.region(2, 4) as out:
        out[:] = 7
    with pytest.raises(MalformedMessage, match="shorter"):
        writer.finish()
    with pytest.raises(MalformedMessage, match="past"), writer.region(5, 2):
        pass
    writer.append(b"ab")
    assert bytes(writer.finish()) == b"ab\7\7\7\7"


def test_a_long_shelf_loses_nothing_when_it_gives_back_the_cache(monkeypatch):
    monkeypatch.setattr(blob_module, "_CACHED_BYTES", 4096)
    monkeypatch.setattr(blob_module, "_UNCACHE_EVERY", 20_000)
    shelf, rng = Shelf(0), np.random.default_rng(0)
    uploads = [rng.bytes(size) for size in rng.integers(1, 30_000, 40)]
    kept = [shelf.keep(Blob(upload)) for upload in uploads]
    assert [bytes(blob) for blob in kept] == uploads


def test_sealed_bulk_opens_only_whole_and_in_order():
    key, data = b"k" * 32, np.random.default_rng(0).bytes(2_500_000)
    sealed = bytes(seal_bulk(key, len(data), [data[:10], data[10:]]))
    assert bytes(unseal_bulk(key, Blob(sealed))) == data
    chunk = (1 << 20) + 16
    swapped = sealed[chunk : 2 * chunk] + sealed[:chunk] + sealed[2 * chunk :]
    for altered in (sealed[: 2 * chunk], swapped, sealed[:-1] + bytes([sealed[-1] ^ 1])):
        with pytest.raises(Forged):
            unseal_bulk(key, Blob(altered))


def test_a_file_that_must_be_new_is_never_replaced(tmp_path):
    files.write_atomically(tmp_path / "a", [b"old"], replace=False)
    with pytest.raises(FileExistsError):
        files.write_atomically(tmp_path / "a", [b"new"], replace=False)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_a_record_of_another_kind_is_refused(tmp_path):
    files.write_record(tmp_path / "a", "member state", 1, b"body")
    assert files.read_record(tmp_path / "a", "member state", 1) == b"body"
    with pytest.raises(StorageError, match="not a veilsum server state"):
        files.read_record(tmp_path / "a", "server state", 1)


def test_a_digest_is_the_same_on_any_number_of_threads(monkeypatch):
    monkeypatch.setattr(cores, "available", lambda: 3)
    monkeypatch.setattr(hashing, "_BYTES_PER_THREAD", 1 << 16)
    data = np.random.default_rng(0).bytes(1_000_003)
    assert Blob(data[:5], data[5:]).digest() == hashing.digest_bulk([data])
