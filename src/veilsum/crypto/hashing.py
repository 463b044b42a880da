"""Digests and key derivation: BLAKE3 over an unambiguous encoding, with a label per purpose."""

from collections.abc import Iterable

import msgspec
from blake3 import blake3

from veilsum import cores
from veilsum.arrays import Buffer

_BYTES_PER_THREAD = 1 << 25
_encode = msgspec.msgpack.Encoder(order="deterministic").encode


def statement(label: str, *parts: object) -> bytes:
    """The bytes to hash or sign. Parts are bytes, text, numbers, structs or sequences of them."""
    return _encode(("veilsum", label, parts))


def digest(label: str, *parts: object) -> bytes:
    return blake3(statement(label, *parts)).digest()


def derive(key: bytes, label: str, *parts: object) -> bytes:
    """A 32-byte key or MAC from a 32-byte key."""
    return blake3(statement(label, *parts), key=key).digest()


def derive_long(key: bytes, label: str, *parts: object) -> bytes:
    """64 bytes from a 32-byte key."""
    return blake3(statement(label, *parts), key=key).digest(64)


def derive_each(keys: Iterable[bytes], label: str, *parts: object) -> list[bytes]:
    """`derive` under many keys."""
    message = statement(label, *parts)
    return [blake3(message, key=key).digest() for key in keys]


def digest_bulk(chunks: Iterable[Buffer], size: int = 0) -> bytes:
    """With their `size`, many bytes are hashed on all cores, to the same digest."""
    threads = max(1, min(cores.available(), size // _BYTES_PER_THREAD)) if size else 1
    hasher = blake3(derive_key_context="veilsum bulk", max_threads=threads)
    for chunk in chunks:
        hasher.update(chunk)
    return hasher.digest()
