import pytest

from veilsum.errors import Forged, MalformedMessage
from veilsum.wire.blob import Blob
from veilsum.wire.sealing import Chunks, Unsealer, seal_bulk, unseal_bulk

KEY, DATA = b"k" * 32, bytes(range(250))


@pytest.mark.parametrize("spill_bytes", [0, 1000])
def test_nothing_comes_out_until_every_chunk_has_opened(spill_bytes):
    chunks = Chunks(KEY, len(DATA), 100)
    unsealer = Unsealer(chunks, spill_bytes)
    for index in range(chunks.count):
        with pytest.raises(MalformedMessage, match="cut short"):
            unsealer.finish()
        sealed = bytes(chunks.seal(index, DATA[100 * index : 100 * index + 100]))
        for wrong in (sealed[:-1], sealed + b"!", bytes(len(sealed))):
            with pytest.raises(Forged):
                unsealer.feed(wrong)
        unsealer.feed(sealed)
    with pytest.raises(Forged):
        unsealer.feed(sealed)
    assert bytes(unsealer.finish()) == DATA


@pytest.mark.parametrize("size", [0, 1 << 20])
@pytest.mark.parametrize("extra", [1, 16, 17])
def test_bytes_after_sealed_bulk_are_refused(size, extra):
    sealed = bytes(seal_bulk(KEY, size, [bytes(size)]))
    assert bytes(unseal_bulk(KEY, Blob(sealed))) == bytes(size)
    with pytest.raises(Forged):
        unseal_bulk(KEY, Blob(sealed, bytes(extra)))


def test_a_chunk_is_the_same_in_whatever_pieces_it_comes():
    chunks = Chunks(KEY, len(DATA), len(DATA))
    pieces = [*Blob(DATA[:7], b"", DATA[7:40], DATA[40:]).pieces(0, len(DATA))]
    assert len(pieces) > 2
    assert bytes(chunks.seal(0, *pieces)) == bytes(chunks.seal(0, DATA))
