"""The member: it answers the server, contributes its update, and checks every sum."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from veilsum.crypto.hashing import derive
from veilsum.crypto.identity import Identity
from veilsum.encoding.plan import Plan, plan_sum
from veilsum.errors import (
    Behind,
    InputError,
    OutOfTurn,
    Refused,
    SumRejected,
    UnsafeRequest,
)
from veilsum.federation.roster import Certificate, Federation, Party
from veilsum.protocols import secret
from veilsum.protocols.centre import member as centre
from veilsum.protocols.centre.messages import Release, Submit
from veilsum.protocols.contract import Order, Seat, Stake
from veilsum.protocols.peer import member as peer
from veilsum.protocols.peer.algebra import Frame
from veilsum.protocols.peer.messages import Advertise, Deal, PeerResult, Reveal, Sign, Upload
from veilsum.protocols.screening import member as screening
from veilsum.protocols.screening.messages import Request as ScreeningRequest
from veilsum.roles import checkpoints
from veilsum.roles.agenda import agenda_for
from veilsum.roles.contributor import Contributor, budget_is_spent
from veilsum.roles.ledger import settle
from veilsum.roles.member_state import Awaited, MemberState
from veilsum.roles.messages import Dismiss, Fetch, HandOver, Poll, Restore, Standing, Status
from veilsum.roles.party import Responder, log
from veilsum.roles.work import Outcome, Trained, Trainer, Worker
from veilsum.wire.codec import Message, Packet
from veilsum.wire.courier import Done, Refusal

_Step = tuple[MemberState, Message]
_PEER_STEPS: dict[type, Any] = {
    Advertise: peer.advertise,
    Deal: peer.share,
    Sign: peer.sign,
    Reveal: peer.reveal,
}
_OF_PEER_SUM = Advertise | Deal | Upload | Sign | Reveal | PeerResult
_OF_CENTRE_SUM = Submit | Release
_AROUND_SUMS = Poll | secret.DrawSecret | secret.Grant | Fetch | Restore | HandOver | Dismiss


class Member(Responder[MemberState]):
    """Pass each of the server's packets to `handle`, and send back what it returns.

    `work` is the member's own code. `on_outcome` gets each round's outcome, once checked and saved.
    A member that is not in the federation file brings its `certificate`.
    With `lane_only` it leaves the model to the server, and checks only weights and metrics.
    """

    role = "member"
    requests = _OF_PEER_SUM | _OF_CENTRE_SUM | ScreeningRequest | _AROUND_SUMS
    contributor_type = Contributor

    def __init__(
        self,
        federation: Federation,
        identity: Identity,
        work: Worker | Trainer,
        *,
        folder: Path | str | None = None,
        certificate: Certificate | None = None,
        on_outcome: Callable[[Outcome], None] | None = None,
        lane_only: bool = False,
    ) -> None:
        if certificate is None or identity.name in federation.parties:
            federation.check_identity(identity, "member")
            certificate = None
        elif federation.check_certificate(certificate, time.time()) != Party.of(
            identity, weight=certificate.member.weight
        ):
            raise InputError(f"the certificate is not for the key of {identity.name!r}")
        self._agenda = agenda_for(work, federation.policy)
        self._contributor = self.contributor_type(identity.name, self._agenda)
        self._certificate, self._on_outcome, self._lane_only = certificate, on_outcome, lane_only
        self._outcome: Outcome | None = None
        self.dismissed = False
        """Whether the server has said that the run is over."""
        self.rejected_round: int | None = None
        """The last round whose sum failed this member's check."""
        super().__init__(federation, identity, MemberState(), folder)
        try:
            if (ledger := self._agenda.begin(self.state.ledger)) is not self.state.ledger:
                self._commit(replace(self.state, ledger=ledger))
        except BaseException:
            self.close()
            raise

    @property
    def reason(self) -> str | None:
        """Why this member stayed out of its last round. It is never sent."""
        return self._contributor.reason

    @property
    def reason_round(self) -> int | None:
        return self._contributor.reason_round

    @property
    def epsilon(self) -> float | None:
        """What this member has spent, under differential privacy."""
        policy = self.federation.policy
        return self.state.account.epsilon(policy.delta) if policy.private else None

    @property
    def finished(self) -> bool:
        """Whether this member's model has taken its last step, or its privacy budget is spent."""
        return self._spent(self.state) or self.state.ledger.training_is_over(self.federation.policy)

    def trained(self) -> Trained | None:
        return self.state.ledger.trained()

    def handle(self, packet: Packet) -> Packet:
        self._outcome = None
        reply = super().handle(packet)
        outcome, self._outcome = self._outcome, None
        if outcome is not None and self._on_outcome is not None:
            self._on_outcome(outcome)
        return reply

    def step(self, state: MemberState, request: Any) -> _Step:
        if isinstance(request, _AROUND_SUMS):
            return self._around_sums(state, request)
        if isinstance(
            request, _OF_PEER_SUM if self.federation.policy.uses_centre else _OF_CENTRE_SUM
        ):
            raise UnsafeRequest("that step belongs to another protocol than the policy's")
        if isinstance(request, PeerResult | Release):
            # A sum that was made in good time still counts after a certificate has lapsed.
            return self._check_result(state, self._seat(state, now=0), request)
        seat = self._seat(state)
        if isinstance(request, Upload | Submit):
            return self._join(state, seat, request)
        if isinstance(request, ScreeningRequest):
            return self._screen(state, seat, request)
        peer_state, reply = _PEER_STEPS[type(request)](state.peer, seat, request)
        return replace(state, peer=peer_state), reply

    def _seat(
        self, state: MemberState, *, with_secret: bool = True, now: float | None = None
    ) -> Seat:
        now, held = time.time() if now is None else now, state.secret
        if with_secret and not (held and held.terms.in_force(self.federation.fingerprint, now)):
            raise Behind("this member lacks the current shared secret")
        members = self.federation.enrolled(state.certificates, now)
        return Seat(self.federation, self.identity, members, held.key if held else b"")

    def _plan(self, state: MemberState, order: Order) -> Plan:
        """The plan of a sum that this member agrees is the next."""
        if state.secret is None or order.secret_id != state.secret.terms.secret_id:
            raise Behind("this member holds another shared secret")
        if order.position < state.joined or order.position <= state.ledger.position:
            raise OutOfTurn(f"rounds only increase, and this member has passed round {order.round}")
        if order.after != state.ledger.position:
            raise Behind("this member has not applied the last result")
        self._agenda.check(state.ledger, order.job)
        try:
            plan = plan_sum(self.federation.policy, order.job)
            Frame(plan.shape, self.federation.policy.capacity)  # the cipher has limits too
        except InputError as error:
            raise UnsafeRequest(str(error)) from None
        if order.attempt != state.ledger.due_attempt(plan, order.round):
            raise UnsafeRequest("no result that this member has checked calls for that try")
        return plan

    def _join(self, state: MemberState, seat: Seat, request: Upload | Submit) -> _Step:
        order, ledger = request.order, state.ledger
        plan = self._plan(state, order)
        # The key-centre sum may ask again before its result, and bounds its own retries.
        if order.position == state.joined and not (isinstance(request, Submit) and state.awaited):
            raise OutOfTurn("this member has joined a cohort for this round and try already")
        listed, summand = ledger.listed(order.round), None
        wanted = request.wanted and (listed is None or self.identity.name in listed)
        base = self._contributor.base(state, order)
        if wanted:
            state = self._contributor.train(state, seat, order, plan, has_base=base is not None)
            state, summand = self._contributor.summand(state, seat, order, plan, base)

        # The head covers the scales, and the model where the member keeps it.
        own_base = None if base is None or ledger.model else plan.job.layout.blob(base)
        base_digest = None if own_base is None else own_base.digest()
        shown = (self.federation.fingerprint, order, ledger.head(), base_digest)
        basis = derive(seat.secret, "basis", *shown)
        stake = Stake(plan.survey_shape if order.is_survey else plan.shape, basis, summand, listed)
        awaited = Awaited(order, None if self._lane_only or order.is_survey else own_base)
        state = replace(state, joined=order.position, awaited=awaited)
        if isinstance(request, Submit):
            centre_state, submitted = centre.upload(state.centre, seat, request, stake)
            return replace(state, centre=centre_state), submitted
        peer_state, masked = peer.upload(state.peer, seat, request, stake)
        return replace(state, peer=peer_state), masked

    def _screen(self, state: MemberState, seat: Seat, request: ScreeningRequest) -> _Step:
        order = request.order
        plan = self._plan(state, order)
        if order.job.kind != "mean" or order.round == state.joined[0]:
            raise OutOfTurn("screening comes before the first sum of a round of updates")
        state = self._contributor.train(state, seat, order, plan, has_base=False)
        screened, reply = screening.step(
            state.screening, seat, request, lambda: self._contributor.parameters(state, order, plan)
        )
        return replace(state, screening=screened), reply

    def _check_result(self, state: MemberState, seat: Seat, result: PeerResult | Release) -> _Step:
        awaited = state.awaited
        if awaited is None or awaited.order.position != result.position:
            raise OutOfTurn("this member awaits no such result")
        order, policy = awaited.order, self.federation.policy
        # Under the seal the chain takes in a secret, so that its head says nothing of the model.
        link = derive(seat.secret, "chain", result.view) if policy.sealed else result.view
        layout = plan_sum(policy, order.job).job.layout
        base = None if awaited.base is None else layout.arrays(awaited.base)
        closed = replace(state, awaited=None, peer=replace(state.peer, joined=None))
        try:
            if isinstance(result, Release):
                opened = centre.open_result(state.centre, seat, result)
            else:
                opened = peer.open_result(state.peer, seat, result)
            ledger, outcome, _ = settle(
                state.ledger, seat, order, link, result.contributors, opened, base,
                lane_only=self._lane_only,
            )  # fmt: skip
        except Refused as error:
            # One verdict for a sum, the same whatever failed, or the server could probe the noise.
            log.warning("%s rejects round %d: %s", self.identity.name, order.round, error)
            verdict = SumRejected("the result is not the sum of the listed uploads")
            self._note(verdict)
            self.rejected_round = order.round
            return closed, Refusal.of(verdict)
        self._outcome = outcome
        closed = closed if ledger.unfinished else closed.without_update()
        ledger, fingerprint = self._agenda.begin(ledger), self.federation.fingerprint
        return replace(closed, ledger=ledger, moved_under=fingerprint), Done()

    def _around_sums(self, state: MemberState, request: Any) -> _Step:
        now = time.time()
        match request:
            case Poll():
                return state, self._status(state)
            case Dismiss():
                self.dismissed = True
                return state, Done()
            case Fetch():
                return state, checkpoints.export(self._seat(state), state.ledger)
            case HandOver():
                return state, checkpoints.hand_over(self._seat(state), state.ledger, request)
            case Restore():
                seat, fingerprint = self._seat(state), self.federation.fingerprint
                changed = state.moved_under not in (b"", fingerprint)
                ledger = checkpoints.restore(seat, state.ledger, request, file_changed=changed)
                state = replace(state.without_update(), awaited=None)
                return replace(state, ledger=ledger, moved_under=fingerprint), Done()
        offered = (*request.certificates, *filter(None, [self._certificate]))
        certificates = self.federation.merge_certificates(state.certificates, offered, now)
        state = replace(state, certificates=certificates)
        seat = self._seat(state, with_secret=False)
        if isinstance(request, secret.Grant):
            return replace(state, secret=secret.accept(seat, state.secret, request, now)), Done()
        if self.federation.policy.uses_centre:
            raise UnsafeRequest("the key centre draws the shared secret")
        drawn, dealt = secret.deal(seat, state.secret, request.epoch, certificates)
        return replace(state, secret=drawn), dealt

    def _spent(self, state: MemberState) -> bool:
        policy = self.federation.policy
        job = self._agenda.next_job(state.ledger) if policy.private else None
        return job is not None and budget_is_spent(state, policy, plan_sum(policy, job))

    def _status(self, state: MemberState) -> Status:
        standing = Standing.of(state.ledger, self._agenda.next_job(state.ledger))
        seat, trained_in = (
            self._seat(state, with_secret=False),
            state.pending and state.pending.round,
        )
        return Status(
            standing,
            checkpoints.vouch(seat, standing.head),
            max(state.joined[0], state.peer.counter[0], trained_in or 0),
            state.awaited.order.position if state.awaited else None,
            state.secret.terms if state.secret else None,
            self._certificate,
            checkpoints.vouch(seat, checkpoints.SPENT) if self._spent(state) else None,
        )
