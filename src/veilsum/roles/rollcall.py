"""The server's roll call: it finds where the members stand, and brings them level.

Nothing here is taken on the server's word. Members check each certificate, secret and checkpoint.
"""

import time
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from veilsum.crypto.identity import Identity
from veilsum.errors import Refused
from veilsum.federation.roster import Certificate, Federation
from veilsum.protocols import secret
from veilsum.protocols.contract import Seat, SumResult
from veilsum.roles.checkpoints import is_vouched
from veilsum.roles.ledger import Ledger
from veilsum.roles.messages import (
    CentreStatus,
    Checkpoint,
    Fetch,
    Handed,
    HandOver,
    Poll,
    Restore,
    Standing,
    Status,
)
from veilsum.wire.courier import Courier


@dataclass(frozen=True)
class Muster:
    standing: Standing
    ready: list[str]
    """Those who hold the shared secret and that standing, once they have read their notices."""
    ledger: Ledger | None
    """None under the seal."""
    round: int
    """A round that an honest party has reached."""


class RollCall:
    def __init__(self, federation: Federation, identity: Identity) -> None:
        self._federation, self._identity = federation, identity
        self._certificates: tuple[Certificate, ...] = ()
        self._dealt: secret.Dealt | None = None
        self._terms: secret.Terms | None = None
        self._granted: set[str] = set()
        self._times_dealt: Counter[str] = Counter()
        self._spent: dict[str, bytes] = {}
        self._fetches = 0

    def seat(self) -> Seat:
        members = self._federation.enrolled(self._certificates, time.time())
        return Seat(self._federation, self._identity, members)

    def secret_id(self) -> bytes | None:
        """Of the shared secret in use, unless it has lapsed."""
        terms = self._terms
        in_force = terms and terms.in_force(self._federation.fingerprint, time.time())
        return terms.secret_id if terms and in_force else None

    def muster(
        self,
        courier: Courier,
        names: Collection[str],
        own: Ledger | None,
        last: SumResult | None,
        *,
        may_redraw: bool = True,
    ) -> Muster:
        """`own` is the server's ledger, and `last` the result that it sent out last."""
        statuses = self._poll(courier, names)
        if late := [n for n, s in statuses.items() if last and s.awaiting == last.position]:
            courier.tell("result", dict.fromkeys(late, last))  # type: ignore[arg-type]
            statuses = {n: s for n, s in statuses.items() if n not in late}
            statuses |= self._poll(courier, late)
        # Among any max_corrupt + 1 members one is honest, so a liar cannot run the numbers up.
        round = self._honest_maximum(status.round for status in statuses.values())
        courier.require(len(statuses), self._federation.policy.quorum, "answered the roll call")
        if may_redraw:
            round = max(round, self._ensure_secret(courier, statuses))
        statuses = self._grant(courier, statuses)

        standing, holders = self._agree(courier, statuses)
        behind = [name for name, status in statuses.items() if status.standing != standing]
        sealed = self._federation.policy.sealed
        checkpoint = Checkpoint(own) if own is not None and own.head() == standing.head else None
        if checkpoint is None and (behind or not sealed):
            checkpoint = self._fetch(courier, holders, standing)
        if checkpoint is not None and behind:
            vouchers = self._vouchers(statuses, holders, standing)
            courier.tell("catch-up", dict.fromkeys(behind, Restore(checkpoint, vouchers)))
        ledger = checkpoint.ledger if checkpoint and not sealed else None
        return Muster(standing, sorted(statuses), ledger, max(round, standing.position[0]))

    def verdict(self, courier: Courier, audience: Sequence[str]) -> tuple[Standing, list[str]]:
        """Where members stand after a sum that the server cannot read, and who stands there."""
        return self._agree(courier, self._poll(courier, audience))

    def collect(
        self, courier: Courier, names: Sequence[str], what: Literal["model", "facts"]
    ) -> Ledger:
        """What members hand over, checked against a quorum's digests."""
        quorum = self._federation.policy.quorum
        requests = {name: HandOver(what, name == names[0], self._spent) for name in names}
        replies = dict(courier.ask("hand-over", requests, Handed))
        heads = Counter(reply.head for reply in replies.values()).most_common(1)
        head, count = heads[0] if heads else (b"", 0)
        courier.require(count, quorum, f"handed over the same {what}")
        for name in (name for name in names if name in replies and replies[name].head == head):
            if replies[name].content is None:
                request = HandOver(what, True, self._spent)
                replies |= courier.ask("hand-over", {name: request}, Handed)
            if (content := replies[name].content) is not None and content.head() == head:
                return content
            courier.exclude(name, "rejected", f"handed over a false {what}")
        raise courier.failure(f"no member handed over the {what} that the quorum vouched for")

    def _poll(self, courier: Courier, names: Collection[str]) -> dict[str, Status]:
        statuses = dict(courier.ask("roll call", dict.fromkeys(names, Poll()), Status))
        self._learn(status.certificate for status in statuses.values() if status.certificate)
        members = self.seat().members
        for name in statuses.keys() - members.keys():
            courier.exclude(name, "rejected", "is not on the roster, and has no valid certificate")
        statuses = {name: statuses[name] for name in sorted(statuses) if name in members}
        self._spent |= {name: status.spent for name, status in statuses.items() if status.spent}
        return statuses

    def _learn(self, certificates: Iterable[Certificate]) -> None:
        self._certificates = self._federation.merge_certificates(
            self._certificates, certificates, time.time(), skip_false=True
        )

    def _honest_maximum(self, claims: Iterable[int]) -> int:
        ordered = sorted(claims, reverse=True)
        return ordered[min(self._federation.policy.max_corrupt, len(ordered) - 1)] if ordered else 0

    def _ensure_secret(self, courier: Courier, statuses: dict[str, Status]) -> int:
        """Have a secret drawn, unless all can hold this one. Returns the key centre's round."""
        held = [status.secret for status in statuses.values()]
        epoch = self._honest_maximum(terms.epoch if terms else 0 for terms in held)
        centre, round, centre_agrees = None, 0, True
        if self._dealt is None and len(set(held)) == 1:
            self._terms = held[0]
        if self._federation.policy.uses_centre:
            centre = self._federation.sole("key-centre").name
            status = courier.ask_centre("roll call", centre, Poll(), CentreStatus)
            epoch = max(epoch, status.secret.epoch if status.secret else 0)
            round, centre_agrees = status.round, status.secret == self._terms
        if centre_agrees and self.secret_id() and all(map(self._can_hold, statuses.items())):
            return round

        # A dealer that fell out may have kept its secret, so each one asked gets a new epoch.
        epoch = max(epoch, self._terms.epoch if self._terms else 0)
        # They take turns, so that one whose boxes do not open is not asked again at once.
        queue = sorted(statuses, key=lambda n: (self._times_dealt[n], not statuses[n].secret))
        for dealer in [centre] if centre else queue:
            epoch += 1
            self._times_dealt[dealer] += 1
            request = secret.DrawSecret(min(epoch, 1 << 62), self._certificates)
            if centre:
                replies = [(centre, courier.ask_centre("secret", centre, request, secret.Dealt))]
            else:
                replies = list(courier.ask("secret", {dealer: request}, secret.Dealt))
            for _, dealt in replies:
                self._learn(dealt.certificates)
                try:
                    secret.check_terms(self.seat(), dealt.terms, dealt.signature, time.time())
                except Refused as error:
                    courier.exclude(dealer, "rejected", str(error))
                    continue
                if dealt.terms.epoch == request.epoch and dealt.boxes.keys() >= statuses.keys():
                    self._dealt, self._terms, self._granted = dealt, dealt.terms, set()
                    return round
                courier.exclude(dealer, "rejected", "did not deal the secret that was asked for")
        raise courier.failure("nobody drew a shared secret")

    def _can_hold(self, entry: tuple[str, Status]) -> bool:
        name, status = entry
        if status.secret == self._terms:
            return True
        dealt, epoch = self._dealt, status.secret.epoch if status.secret else 0
        if dealt is None or name in self._granted:  # one that was sent its box could not use it
            return False
        return name in dealt.boxes and epoch < dealt.terms.epoch

    def _grant(self, courier: Courier, statuses: dict[str, Status]) -> dict[str, Status]:
        """Those who hold the secret, or are now sent it."""
        holders = dict(filter(self._can_hold, statuses.items()))
        for name in statuses.keys() - holders.keys():
            courier.exclude(name, "dropped", "waits for the next shared secret")
        if (dealt := self._dealt) is not None:
            lacking = [name for name, status in holders.items() if status.secret != dealt.terms]
            courier.tell("secret", {n: dealt.grant(n, self._certificates) for n in lacking})
            self._granted.update(lacking)
        return holders

    def _agree(self, courier: Courier, statuses: dict[str, Status]) -> tuple[Standing, list[str]]:
        """The latest standing that a quorum holds."""
        groups: dict[Standing, list[str]] = {}
        for name, status in statuses.items():
            groups.setdefault(status.standing, []).append(name)
        quorum = self._federation.policy.quorum
        backed = [standing for standing, names in groups.items() if len(names) >= quorum]
        if not backed:
            raise courier.failure(f"no {quorum} members agree on the model and the task")
        standing = max(backed, key=lambda standing: (standing.position, len(groups[standing])))
        return standing, groups[standing]

    def _fetch(self, courier: Courier, holders: Sequence[str], standing: Standing) -> Checkpoint:
        sealed = self._federation.policy.sealed
        # The server cannot check a sealed checkpoint, so a different holder is first each time.
        self._fetches += 1
        turn = self._fetches % len(holders)
        for name in (*holders[turn:], *holders[:turn]):
            for _, checkpoint in courier.ask("catch-up", {name: Fetch()}, Checkpoint):
                if sealed or (checkpoint.ledger and checkpoint.ledger.head() == standing.head):
                    return checkpoint
                courier.exclude(name, "rejected", "sent a false checkpoint")
        raise courier.failure("no member sent a checkpoint")

    def _vouchers(
        self,
        statuses: dict[str, Status],
        holders: Sequence[str],
        standing: Standing,
    ) -> dict[str, bytes]:
        seat, vouchers = self.seat(), {}
        for name in holders:
            if is_vouched(seat, name, statuses[name].voucher, standing.head):
                vouchers[name] = statuses[name].voucher
            if len(vouchers) == self._federation.policy.quorum:
                break
        return vouchers
