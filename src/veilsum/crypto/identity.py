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
_PRIME = (1 << 255) - 19
_SMALL_ORDER = {
    0,
    1,
    _PRIME - 1,
    0x00B8495F16056286FDB1329CEB8D09DA6AC49FF1FAE35616AEB8413B7C7AEBE0,
    0x57119FD0DD4E22D8868E1C58C45C44045BEF839C55B1D0B1248C50A3BC959C5F,
}
"""The points of the curve and of its twist whose order divides 8."""


class ExchangeKey:
    """An X25519 private key, made from 32 secret bytes."""

    def __init__(self, secret: bytes) -> None:
        if len(secret) != KEY_BYTES:
            raise ValueError(f"an X25519 key has {KEY_BYTES} bytes")
        self._secret = secret

    @cached_property
    def public(self) -> bytes:
        return sodium.crypto_scalarmult_base(self._secret)

    @cached_property
    def _hpke_key(self) -> X25519PrivateKey:
        return X25519PrivateKey.from_private_bytes(self._secret)

    def agree(self, public: bytes) -> bytes:
        """The raw shared secret. Pass it through `derive` before use."""
        require_usable(public)
        # OpenSSL would work out the public key first, which costs as much as the agreement.
        return sodium.crypto_scalarmult(self._secret, public)

    def unseal(self, box: bytes, context: bytes) -> bytes:
        try:
            return _HPKE.decrypt(box, self._hpke_key, info=context)
        except (InvalidTag, ValueError):
            raise Forged("a sealed box does not open") from None


def is_usable(public: bytes) -> bool:
    """False for the few keys, of small order, with which no secret can be agreed."""
    coordinate = int.from_bytes(public, "little") % (1 << 255) % _PRIME
    return len(public) == KEY_BYTES and coordinate not in _SMALL_ORDER


def require_usable(public: bytes) -> None:
    if not is_usable(public):
        raise Forged("a public key is not a usable X25519 point")


def seal(public: bytes, plaintext: bytes, context: bytes) -> bytes:
    """A box that only the key's holder opens, and only under the same context.

    It does not say who sealed it: sign the contents where that matters.
    """
    require_usable(public)
    return _HPKE.encrypt(plaintext, X25519PublicKey.from_public_bytes(public), info=context)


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
