"""The server's side of screening: two exchanges, and two more if there are latecomers."""

from collections.abc import Callable, Sequence

from veilsum.arrays import Array
from veilsum.crypto.identity import require_usable
from veilsum.errors import InputError, Refused
from veilsum.protocols.contract import Order, Seat
from veilsum.protocols.screening import comparison
from veilsum.protocols.screening.messages import (
    Compare,
    Compared,
    ComparisonKey,
    Measure,
    Measured,
    screening_view,
)
from veilsum.protocols.screening.product import Opening, ReferenceKey
from veilsum.protocols.screening.sketch import Sketch, sketch
from veilsum.wire.courier import Courier


def rank(
    courier: Courier,
    seat: Seat,
    order: Order,
    candidates: Sequence[str],
    reference: Sequence[Array],
    origin: Sequence[Array] | None,
    latecomers: Callable[[], Sequence[str]],
) -> list[str]:
    """Those who could be ranked, nearest to `reference - origin` first. Ties go by name.

    `latecomers` is called once the candidates are ranked. The courier hears who falls out.
    """
    sketched = sketch(seat.federation.fingerprint, order.round, reference, origin)
    if sketched is None:
        raise InputError("the reference model has values that are not finite, or too large to add")
    contest = _Contest(courier, seat, order, sketched)
    contest.admit(candidates)
    contest.admit(latecomers())
    return contest.ranking()


class _Contest:
    """One round's comparisons, each member against each."""

    def __init__(self, courier: Courier, seat: Seat, order: Order, reference: Sketch) -> None:
        self._courier, self._seat, self._order = courier, seat, order
        self._key = ReferenceKey()
        self._request = Measure(order, self._key.encrypt(reference))
        self._view = screening_view(seat, order, self._request.reference)
        self._measured: dict[str, ComparisonKey] = {}
        self._sets: dict[str, dict[str, bytes]] = {}
        """For each member that is still in, its prefix set for each peer."""

    def admit(self, names: Sequence[str]) -> None:
        """Measure these members, and compare them with each other and with all who came before."""
        openings = self._measure([name for name in names if name not in self._measured])
        if openings:
            self._compare(openings)

    def ranking(self) -> list[str]:
        """By the number of comparisons lost, which is an order even if answers contradict."""
        names = sorted(self._sets)
        losses = dict.fromkeys(names, 0)
        for index, first in enumerate(names):
            for second in names[index + 1 :]:
                farther = comparison.meet(self._sets[first][second], self._sets[second][first])
                losses[first if farther else second] += 1
        return sorted(names, key=losses.__getitem__)

    def _measure(self, names: Sequence[str]) -> dict[str, Opening]:
        requests = dict.fromkeys(names, self._request)
        openings = {}
        for name, reply in self._courier.ask("measure", requests, Measured):
            try:
                # Passing on a bad key would make every honest peer refuse.
                reply.key.check(self._seat, name, self._view)
                require_usable(reply.key.public)
                openings[name] = self._key.open(reply.random_half)
            except Refused as error:
                self._courier.exclude(name, "rejected", str(error))
            else:
                self._measured[name] = reply.key
        return openings

    def _compare(self, openings: dict[str, Opening]) -> None:
        earlier, everyone = self._sets, [*self._sets, *openings]
        requests = {}
        for name in everyone:
            peers = openings if name in earlier else everyone
            keys = {peer: self._measured[peer] for peer in peers if peer != name}
            requests[name] = Compare(self._order, openings.get(name), keys)
        self._sets = {}
        for name, reply in self._courier.ask("compare", requests, Compared):
            if reply.sets.keys() == requests[name].peers.keys():
                self._sets[name] = earlier.get(name, {}) | reply.sets
            else:
                self._courier.exclude(name, "rejected", "did not answer for the peers it was given")
