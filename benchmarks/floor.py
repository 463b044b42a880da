"""The AES, memory and key-agreement work that a round cannot avoid, at this machine's speeds."""

import time
import timeit
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from statistics import median

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from veilsum.ciphers.choose import choose_cipher
from veilsum.crypto import streams
from veilsum.crypto.identity import Identity, verify
from veilsum.protocols.peer.graph import degree


def _one_block_of_aes():
    aes = Cipher(algorithms.AES(bytes(range(64))), modes.XTS(bytes(16))).encryptor()
    return partial(aes.update_into, bytes(streams.BLOCK_BYTES), streams.scratch().data)


@cache
def _unit_costs():
    """Seconds for: a byte of keystream, a byte copied, a key agreement, a signature check."""
    source, target = np.ones((2, 1 << 23), np.uint8)
    identity = Identity.generate("floor")
    signature = identity.sign("floor")

    def best(work):
        return min(timeit.repeat(work, number=20, repeat=5)) / 20

    return (
        best(_one_block_of_aes()) / streams.BLOCK_BYTES,
        best(lambda: np.copyto(target, source)) / len(source),
        best(lambda: identity.exchange.agree(identity.encryption_key)),
        best(lambda: verify(identity.signing_key, signature, "floor")),
    )


def _gain(works):
    """How many times sooner two threads finish these two jobs than one does."""

    def wall(threads):
        with ThreadPoolExecutor(threads) as pool:
            started = time.perf_counter()
            list(pool.map(lambda work: timeit.timeit(work, number=20), works))
            return time.perf_counter() - started

    return median(wall(1) / wall(2) for _ in range(15))


def second_core():
    """What this machine's second core can give at best: to AES, and to a pass over memory."""
    blocks = [partial(timeit.timeit, _one_block_of_aes(), number=200) for _ in range(2)]
    passes = [partial(np.add, a, b, a) for a, b in np.ones((2, 2, 1 << 24), np.uint32)]
    return {"aes": _gain(blocks), "memory": _gain(passes)}


def seconds(policy, parameters):
    """For a steady round of the whole cohort, with no dropouts.

    Memory: each update is read with its base, each upload written and folded in, and each party
    reads the sum and writes the mean.
    """
    aes, copy, agreement, check = _unit_costs()
    n = policy.cohort
    memory = 4 * parameters * (4 * n + 1) * copy
    if policy.uses_centre:  # each mask at both ends, and the pad at every member and the key centre
        return memory + 8 * parameters * (3 * n + 1) * aes + n * (4 * agreement + 3 * check)
    name = "lattice" if (policy.protocol, policy.cipher) == ("multikey", "auto") else policy.cipher
    openers, pairs = n if policy.sealed else 1, n * degree(n, policy)
    if name == "curve":  # a multiplication to encrypt, and one to decrypt
        bulk = parameters * (n + openers) * agreement
    elif choose_cipher(name, parameters, policy.bits, n):  # the public polynomials
        bulk = 8 * parameters * (n + openers) * aes
    else:
        bulk = policy.bits / 8 * parameters * (pairs + 2 * n + 4 * n * policy.sealed) * aes
    return memory + bulk + n * (n - 1) * agreement + n * check
