"""A party's long-term keys: Ed25519 to sign, and X25519 to receive sealed boxes (HPKE)."""

from functools import cached_property

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from nacl import bindings as sodium
from nacl.exceptions import CryptoError

from veilsum.crypto.hashing import derive, statement
from veilsum.crypto.streams import fresh_key
from veilsum.errors import Forged

KEY_BYTES = 32
SIGNATURE_BYTES = 64
_HPKE = hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_256_GCM)


class ExchangeKey:
    """An X25519 private key, made from 32 secret bytes."""

    def __init__(self, secret: bytes) -> None:
        self._key = X25519PrivateKey.from_private_bytes(secret)
        self.public = self._key.public_key().public_bytes_raw()

    def agree(self, public: bytes) -> bytes:
        """The raw shared secret. Pass it through `derive` before use."""
        try:
            return self._key.exchange(X25519PublicKey.from_public_bytes(public))
        except ValueError:
            raise Forged("a public key is not a usable X25519 point") from None

    def unseal(self, box: bytes, context: bytes) -> bytes:
        try:
            return _HPKE.decrypt(box, self._key, info=context)
        except (InvalidTag, ValueError):
            raise Forged("a sealed box does not open") from None


def is_usable(public: bytes) -> bool:
    """False for the few keys, of small order, with which no secret can be agreed."""
    try:
        _PROBE.agree(public)
    except Forged:
        return False
    return True


_PROBE = ExchangeKey(bytes(KEY_BYTES))


def seal(public: bytes, plaintext: bytes, context: bytes) -> bytes:
    """A box that only the key's holder opens, and only under the same context.

    It does not say who sealed it: sign the contents where that matters.
    """
    try:
        return _HPKE.encrypt(plaintext, X25519PublicKey.from_public_bytes(public), info=context)
    except ValueError:
        raise Forged("a public key is not a usable X25519 point") from None


def verify(signing_key: bytes, signature: bytes, label: str, *parts: object) -> None:
    """Raise `Forged` unless `Identity.sign(label, *parts)` made this signature."""
    if len(signature) == SIGNATURE_BYTES and len(signing_key) == KEY_BYTES:
        try:
            sodium.crypto_sign_open(signature + statement(label, *parts), signing_key)
        except CryptoError:
            pass
        else:
            return
    raise Forged(f"the signature on the {label} is false")


class Identity:
    """A name and its private keys, all derived from one seed."""

    def __init__(self, name: str, seed: bytes) -> None:
        self.name = name
        self.seed = seed
        self.signing_key, self._signer = sodium.crypto_sign_seed_keypair(derive(seed, "signing"))
        self._shared: dict[bytes, bytes] = {}

    @classmethod
    def generate(cls, name: str) -> "Identity":
        return cls(name, fresh_key())

    @cached_property
    def exchange(self) -> ExchangeKey:
        return ExchangeKey(derive(self.seed, "encryption"))

    @property
    def encryption_key(self) -> bytes:
        return self.exchange.public

    def shared_with(self, encryption_key: bytes) -> bytes:
        """The raw long-term secret with another party. It is never stored."""
        if encryption_key not in self._shared:
            self._shared[encryption_key] = self.exchange.agree(encryption_key)
        return self._shared[encryption_key]

    def sign(self, label: str, *parts: object) -> bytes:
        return sodium.crypto_sign(statement(label, *parts), self._signer)[:SIGNATURE_BYTES]

    def __repr__(self) -> str:
        return f"Identity({self.name!r})"
