"""A member's side of screening. It learns its own score, and has it compared with its peers'."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from msgspec.structs import replace

from veilsum.arrays import Array
from veilsum.crypto.hashing import derive, digest
from veilsum.crypto.identity import ExchangeKey
from veilsum.crypto.streams import fresh_key
from veilsum.errors import MalformedMessage, OutOfTurn
from veilsum.protocols.contract import Seat
from veilsum.protocols.screening import comparison, product
from veilsum.protocols.screening.messages import (
    Compare,
    Compared,
    ComparisonKey,
    Measure,
    Measured,
    Request,
    screening_view,
)
from veilsum.protocols.screening.sketch import FARTHEST, Sketch, score, sketch, sketch_size
from veilsum.wire.codec import Record

TensorSource: TypeAlias = Callable[[], tuple[Sequence[Array], Sequence[Array] | None]]
"""Gives the member's flat float tensors, and those that it trained from (None for zeros)."""


class _Product(Record, frozen=True):
    """The encrypted inner product, and the rest of what the score needs."""

    key: bytes
    random_half: bytes
    kept_half: bytes
    square: int | None
    """None for weights too large to sketch."""
    exponent: int
    reference_exponent: int


class _Entry(Record, frozen=True):
    """The member's part in one round."""

    order: bytes
    view: bytes
    secret: bytes
    product: _Product
    score: int | None = None
    compared: tuple[str, ...] = ()


class ScreeningState(Record, frozen=True):
    round: int = -1
    entry: _Entry | None = None


def step(
    state: ScreeningState, seat: Seat, request: Request, tensors: TensorSource
) -> tuple[ScreeningState, Measured | Compared]:
    if seat.federation.policy.keep_best is None:
        raise OutOfTurn("the policy has no keep_best, so nobody is screened")
    if isinstance(request, Measure):
        return _measure(state, seat, request, tensors)
    return _compare(state, seat, request)


def _measure(
    state: ScreeningState, seat: Seat, request: Measure, tensors: TensorSource
) -> tuple[ScreeningState, Measured]:
    order, reference = request.order, request.reference
    if order.round <= state.round:
        raise OutOfTurn(f"this member has already been screened in round {state.round}")
    weights, origin = tensors()
    size = sketch_size(weights)
    if len(reference.ciphertexts) != size:
        raise MalformedMessage(f"the encrypted reference does not have the model's {size} values")
    own = sketch(seat.federation.fingerprint, order.round, weights, origin)
    # Weights that overflow go through the same motions as any others, and then rank last.
    stand_in = own or Sketch((0,) * size, 0)
    random_half, kept_half = product.multiply(stand_in.values, reference)
    square = None if own is None else own.square
    pending = _Product(
        reference.key, random_half, kept_half, square, stand_in.exponent, reference.exponent
    )
    view, secret = screening_view(seat, order, reference), fresh_key()
    key = ComparisonKey.signed(seat.identity, view, ExchangeKey(secret).public)
    entry = _Entry(digest("screening order", order), view, secret, pending)
    return ScreeningState(order.round, entry), Measured(random_half, key)


def _compare(
    state: ScreeningState, seat: Seat, request: Compare
) -> tuple[ScreeningState, Compared]:
    entry, name = state.entry, seat.identity.name
    if entry is None or entry.order != digest("screening order", request.order):
        raise OutOfTurn("this member has not been measured under that order")
    if not request.peers.keys().isdisjoint((name, *entry.compared)):
        raise OutOfTurn("a member is compared with each of its peers once a round")
    for peer, key in request.peers.items():
        key.check(seat, peer, entry.view)
    own_score = _settle_score(entry, request.opening)

    exchange, prefixes, sets = ExchangeKey(entry.secret), comparison.Prefixes(own_score), {}
    for peer, key in request.peers.items():
        pair = sorted([(name, exchange.public), (peer, key.public)])
        pair_key = derive(exchange.agree(key.public), "comparison pair", entry.view, pair)
        sets[peer] = prefixes.hashed(pair_key, first=name < peer)
    entry = replace(entry, score=own_score, compared=(*entry.compared, *request.peers))
    return replace(state, entry=entry), Compared(sets)


def _settle_score(entry: _Entry, opening: product.Opening | None) -> int:
    if entry.score is not None and opening is None:
        return entry.score
    if entry.score is not None or opening is None:
        raise OutOfTurn("the opening comes with a member's first comparisons, and only then")
    pending = entry.product
    inner = product.decrypt(pending.key, pending.random_half, pending.kept_half, opening)
    # A refusal here would tell a server with an oversized reference about the member's values.
    if inner is None or pending.square is None:
        return FARTHEST
    return score(pending.square, pending.exponent, inner, pending.reference_exponent)
