"""The server's side of the peer sum. `PeerSum.run` is the protocol, from top to bottom."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from veilsum.arrays import Words
from veilsum.crypto.identity import is_usable
from veilsum.crypto.shamir import SECRET_BYTES
from veilsum.encoding.shape import Shape
from veilsum.errors import Refused
from veilsum.protocols.contract import Opened, Order, Seat, Summed
from veilsum.protocols.peer import escrow, graph
from veilsum.protocols.peer import messages as wire
from veilsum.protocols.peer.algebra import Frame
from veilsum.protocols.peer.keysets import check_advert
from veilsum.protocols.peer.recovery import Prepared, rebuild_secrets, strip_masks
from veilsum.protocols.peer.totals import Collector, Total
from veilsum.wire.blob import Blob
from veilsum.wire.courier import Courier


class PeerSum:
    def __init__(self) -> None:
        self._prepared: Prepared | None = None
        self._serial = 0
        self._last_round = False

    def wind_down(self) -> None:
        self._last_round = True

    def prepare(self, courier: Courier, seat: Seat, round: int, cohort: Sequence[str]) -> list[str]:
        """Those of the cohort who hold key sets for the next sum."""
        self._prepared = self._take_keys(courier, seat, round, cohort)
        return list(self._prepared.shares)

    def run(
        self,
        courier: Courier,
        seat: Seat,
        order: Order,
        shape: Shape,
        cohort: Sequence[str],
        invited: Sequence[str],
    ) -> Summed:
        policy, position = seat.federation.policy, order.position
        frame, wanted = Frame(shape, policy.capacity), set(invited)

        # Steps 1 and 2: fresh keys, advertised and shared out.
        prepared = self._take_keys(courier, seat, order.round, cohort)
        peers = tuple(prepared.shares)

        # Step 3: masked uploads, each with a vouch for its view.
        boxes = {name: prepared.shares[name].boxes for name in peers}
        boxes = _readdress(boxes, [*prepared.adverts], peers, wire.BOX_BYTES)
        uploads = {
            name: wire.Upload(order, prepared.counter, peers, boxes[name], name in wanted)
            for name in peers
        }
        collector = Collector(courier, frame, len(peers), graph.degree(len(peers), policy))
        for name, masked in courier.ask("upload", uploads, wire.Masked):
            collector.take(name, masked, name in wanted)
            del masked
        total, audience = collector.finish()
        contributors = tuple(sorted(total.vouches))
        if order.attempt > 1 and wanted != set(contributors):
            cause = "the scale missed, and a second try needs every contributor of the first"
            raise courier.failure(cause, sorted(wanted.difference(contributors)))
        courier.require(len(contributors), policy.min_members, "uploaded")
        courier.require(len(audience), policy.threshold, "stayed for the upload")

        # Step 4: everyone signs one list of contributors. The next sum's step 1 rides along.
        advertise = self._advertise(order.round)
        vouches = _readdress(total.vouches, peers, audience, wire.MAC_BYTES)
        # After a dropout the next cohort will likely differ, and its shares would be wasted.
        rides = tuple(audience) == peers and (order.is_survey or not self._last_round)
        lists = {
            n: wire.Sign(position, contributors, vouches[n], advertise, rides) for n in audience
        }
        signed = {
            name: reply
            for name, reply in courier.ask("sign", lists, wire.Signed)
            if _fits(courier, name, reply.signatures, len(peers) * wire.MAC_BYTES)
        }
        courier.require(len(signed), policy.threshold, "signed the list")

        # Step 5: shares of seeds or of mask keys, never both. The next sum's step 2 rides along.
        signers = tuple(sorted(signed))
        steady = signers if rides and signers == peers else ()
        deal = self._deal(courier, seat, advertise, ((n, signed[n].next_keys) for n in steady))
        rider = deal if deal.cohort == peers else None
        signatures = {name: reply.signatures for name, reply in signed.items()}
        signatures = _readdress(signatures, peers, signers, wire.MAC_BYTES)
        endorsements = _endorsements(signed, peers) if rider else {}
        reveals = {
            name: wire.Reveal(
                position, signers, signatures[name], rider, endorsements.get(name, b"")
            )
            for name in signers
        }
        revealed = {
            name: reply
            for name, reply in courier.ask("release", reveals, wire.Revealed)
            if _fits(courier, name, reply.shares, len(peers) * SECRET_BYTES)
        }
        dealt = ((n, r.next_keys) for n, r in revealed.items() if r.next_keys and rider)
        self._prepared = _gather_shares(courier, deal, dealt)
        courier.require(len(revealed), policy.threshold, "released shares")

        shares = {name: reply.shares for name, reply in revealed.items()}
        secrets = rebuild_secrets(courier, prepared, contributors, shares, policy)
        strip_masks(courier, prepared, secrets, total, policy)
        return _summed(order, frame, total, contributors, tuple(audience), policy.sealed)

    def _take_keys(
        self, courier: Courier, seat: Seat, round: int, cohort: Sequence[str]
    ) -> Prepared:
        """The key sets that rode on the last sum, if they are this cohort's, or else new ones."""
        prepared, self._prepared = self._prepared, None
        if prepared is not None and list(prepared.shares) == list(cohort):
            return prepared
        advertise, needed = self._advertise(round), seat.federation.policy.fewest_present
        adverts = courier.ask("keys", dict.fromkeys(cohort, advertise), wire.Advert)
        deal = self._deal(courier, seat, advertise, adverts)
        courier.require(len(deal.cohort), needed, "advertised keys")
        shares = courier.ask("shares", dict.fromkeys(deal.cohort, deal), wire.Shares)
        prepared = _gather_shares(courier, deal, shares)
        courier.require(len(prepared.shares), needed, "shared their keys")
        return prepared

    def _advertise(self, round: int) -> wire.Advertise:
        self._serial += 1
        return wire.Advertise((round, self._serial))

    def _deal(
        self,
        courier: Courier,
        seat: Seat,
        request: wire.Advertise,
        adverts: Iterable[tuple[str, wire.Advert]],
    ) -> wire.Deal:
        """One false advert would make every member refuse the cohort, so it is left out here."""
        true = {}
        for name, advert in adverts:
            try:
                check_advert(
                    seat.federation.fingerprint, request.counter, seat.members[name], advert
                )
            except Refused as error:
                courier.exclude(name, "rejected", str(error))
                continue
            if is_usable(advert.exchange_key):
                true[name] = advert
            else:
                courier.exclude(name, "rejected", "its key is not a usable X25519 point")
        cohort = tuple(sorted(true))
        return wire.Deal(request.counter, cohort, tuple(true[name] for name in cohort))


def _gather_shares(
    courier: Courier, deal: wire.Deal, replies: Iterable[tuple[str, wire.Shares]]
) -> Prepared:
    size = len(deal.cohort)
    shares = {
        name: reply
        for name, reply in replies
        if _fits(courier, name, reply.boxes, size * wire.BOX_BYTES)
        and _fits(courier, name, reply.digests, size * 2 * wire.SHARE_DIGEST_BYTES)
        and _fits(courier, name, reply.escrow, escrow.size(size))
    }
    adverts = dict(zip(deal.cohort, deal.adverts, strict=True))
    return Prepared(deal.counter, adverts, dict(sorted(shares.items())))


def _fits(courier: Courier, name: str, table: bytes, size: int) -> bool:
    if len(table) != size:
        courier.exclude(name, "rejected", f"sent a table of {len(table)} bytes, not {size}")
    return len(table) == size


def _readdress(
    tables: Mapping[str, bytes], rows: Sequence[str], addressees: Sequence[str], width: int
) -> dict[str, bytes]:
    """From a table by each sender, with a row for each of `rows`, to one for each addressee."""
    joined = b"".join(tables[sender] for sender in sorted(tables))
    matrix = np.frombuffer(joined, f"V{width}").reshape(len(tables), len(rows))
    row_of = {name: row for row, name in enumerate(rows)}
    return {name: matrix[:, row_of[name]].tobytes() for name in addressees}


def _endorsements(signed: Mapping[str, wire.Signed], peers: Sequence[str]) -> dict[str, bytes]:
    """A table of the wrong size is cut or filled out, and then fails like any false one."""
    size = len(peers) * wire.MAC_BYTES
    tables = {name: reply.endorsements[:size].ljust(size) for name, reply in signed.items()}
    return _readdress(tables, peers, peers, wire.MAC_BYTES)


def _summed(
    order: Order,
    frame: Frame,
    total: Total,
    contributors: tuple[str, ...],
    audience: tuple[str, ...],
    sealed: bool,
) -> Summed:
    def stored_bulk() -> Blob:
        return total.ciphertext.finish() if total.ciphertext else frame.ring.pack(total.ring)

    def words() -> Words:
        if frame.cipher is None:
            return frame.ring.to_signed(total.ring)
        return frame.cipher.decrypt(total.view, total.lane[frame.key], stored_bulk())

    def result(opened: Words | None) -> wire.PeerResult:
        clear = None if opened is None else frame.ring.pack(frame.ring.from_signed(opened))
        bulk = stored_bulk() if sealed else clear
        return wire.PeerResult(order.position, total.view, contributors, Blob(total.lane), bulk)

    opened = None if sealed else Opened(total.lane[frame.payload], words)
    return Summed(order.position, total.view, contributors, audience, opened, result)
