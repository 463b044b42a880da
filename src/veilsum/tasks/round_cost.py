"""What one round of secure aggregation costs a member, measured on this machine.

The cipher is timed on a sample of the model and the peer steps on a sample of the cohort. Both
grow linearly, so each is scaled up to the real size.
"""

import functools
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Unpack

import numpy as np

from veilsum.arrays import Words
from veilsum.ciphers.base import Cipher
from veilsum.ciphers.choose import choose_cipher
from veilsum.ciphers.curve import CurveCipher
from veilsum.ciphers.lattice import LatticeCipher
from veilsum.crypto.streams import add_streams, fresh_key
from veilsum.federation.policy import Policy, Settings
from veilsum.proofs.tag import Tagger
from veilsum.protocols.peer import graph
from veilsum.simulation.simulation import Simulation
from veilsum.wire.codec import Packet
from veilsum.wire.link import Link, Missing
from veilsum.wire.packing import packed_size

_SAMPLE_WORDS = 1 << 20
_SAMPLE_CURVE_WORDS = 1 << 8
_SAMPLE_PROVED_WORDS = 1 << 17
_FEW_MEMBERS, _SAMPLE_MEMBERS = 3, 20
_REPEATS = 3


@dataclass(frozen=True)
class RoundCost:
    seconds: float
    """CPU time, over all cores."""
    upload_bytes: int
    download_bytes: int

    def __add__(self, other: "RoundCost") -> "RoundCost":
        return RoundCost(
            self.seconds + other.seconds,
            self.upload_bytes + other.upload_bytes,
            self.download_bytes + other.download_bytes,
        )

    def times(self, factor: float) -> "RoundCost":
        return RoundCost(
            self.seconds * factor,
            round(self.upload_bytes * factor),
            round(self.download_bytes * factor),
        )


def measure_round(policy: Policy, parameters: int) -> RoundCost:
    """A steady round without dropouts. Raises `InputError` for a model past the cipher's limit."""
    if policy.uses_centre:
        sample = min(parameters, _SAMPLE_PROVED_WORDS)
        cost = _simulated(_FEW_MEMBERS, sample, protocol="verifiable", clip_norm=1.0)
        return cost.times(parameters / sample)
    return _bulk(policy, parameters) + _peer_steps(policy.capacity)


def _peer_steps(members: int) -> RoundCost:
    """Keys, shares and signatures. Past the sample, along the line through two cohorts."""
    if members <= _SAMPLE_MEMBERS:
        return _simulated(members, 1, min_members=members)
    few, many = _peer_steps(_FEW_MEMBERS), _peer_steps(_SAMPLE_MEMBERS)
    growth = many + few.times(-1)
    return many + growth.times((members - _SAMPLE_MEMBERS) / (_SAMPLE_MEMBERS - _FEW_MEMBERS))


def _fastest(work: Callable[[], object]) -> float:
    """The best of a few runs, which leaves out compiling and building tables."""

    def timed() -> float:
        start = time.process_time()
        work()
        return time.process_time() - start

    return min(timed() for _ in range(_REPEATS))


def _bulk(policy: Policy, parameters: int) -> RoundCost:
    name = "lattice" if (policy.protocol, policy.cipher) == ("multikey", "auto") else policy.cipher
    cipher = choose_cipher(name, parameters, policy.bits, policy.capacity)
    on_curve = isinstance(cipher, CurveCipher)
    sample = min(parameters, _SAMPLE_CURVE_WORDS if on_curve else _SAMPLE_WORDS)
    # Like a sum of updates, these lie in the middle eighth of the range.
    spread = 1 << policy.bits - 4
    words = np.random.default_rng(0).integers(-spread, spread, sample, np.int32)

    if cipher is None:
        size = packed_size(parameters, policy.bits)
        masked = words.astype(np.min_scalar_type((1 << policy.bits) - 1))
        masks = 1 + graph.degree(policy.capacity, policy)
        keys = [fresh_key() for _ in range(min(masks, _SAMPLE_MEMBERS))]
        seconds = _fastest(lambda: add_streams(masked, keys)) * masks / len(keys)
    else:
        size = cipher.size + 8 * cipher.key_length
        small = (CurveCipher if on_curve else LatticeCipher)(sample, policy.bits, policy.capacity)
        seconds = _fastest(functools.partial(_round_trip, small, words))

    tagger = Tagger(fresh_key(), b"")
    seconds += 2 * _fastest(lambda: tagger.of_words(words))
    return RoundCost(seconds * parameters / sample, size, size)


def _round_trip(cipher: Cipher, words: Words) -> None:
    view, key = fresh_key(), cipher.draw_key()
    cipher.decrypt(view, key, cipher.encrypt(view, key, words))


class _Meter:
    """A link that counts the bytes sent to each party."""

    def __init__(self, link: Link, sent: Counter[str]) -> None:
        self._link, self._sent = link, sent

    def present(self) -> Collection[str]:
        return self._link.present()

    def exchange(self, requests: Mapping[str, Packet]) -> Iterator[tuple[str, Packet | Missing]]:
        return self._link.exchange(self._counted(requests))

    def post(self, notices: Mapping[str, Packet]) -> None:
        self._link.post(self._counted(notices))

    def _counted(self, packets: Mapping[str, Packet]) -> Mapping[str, Packet]:
        self._sent.update({name: len(packet) for name, packet in packets.items()})
        return packets


@functools.cache
def _simulated(members: int, parameters: int, **settings: Unpack[Settings]) -> RoundCost:
    sent: Counter[str] = Counter()
    simulation = Simulation(members, wrap_link=lambda link: _Meter(link, sent), **settings)
    updates = [np.full(parameters, 1e-3, np.float32)] * members
    costs = []
    for _ in range(_REPEATS):
        sent.clear()
        costs.append(simulation.round(updates).cost)
    seconds = min(cost.member_seconds for cost in costs)
    return RoundCost(seconds, round(costs[-1].upload_bytes), sent[simulation.names[-1]])
