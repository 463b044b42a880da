"""From a member's own code to its summand. Why it stays out of a round is known here alone."""

import numpy as np
from msgspec.structs import replace

from veilsum.arrays import Array
from veilsum.crypto.hashing import digest
from veilsum.crypto.streams import fresh_key
from veilsum.encoding import encoder
from veilsum.encoding.layout import Layout
from veilsum.encoding.plan import Plan
from veilsum.encoding.shape import Summand
from veilsum.encoding.sweep import Update
from veilsum.encoding.tensors import flatten
from veilsum.errors import Declined, InputError, OutOfTurn, Quit
from veilsum.federation.policy import Policy
from veilsum.protocols.contract import Order, Seat
from veilsum.roles.agenda import TrainerAgenda, WorkerAgenda, metrics_for, weight_for
from veilsum.roles.member_state import MemberState, Pending
from veilsum.roles.party import log
from veilsum.roles.work import Contribution, Progress
from veilsum.wire.blob import Blob


class Contributor:
    def __init__(self, name: str, agenda: WorkerAgenda | TrainerAgenda) -> None:
        self._name, self._agenda = name, agenda
        self.reason: str | None = None
        self.reason_round: int | None = None

    def base(self, state: MemberState, order: Order) -> list[Array] | None:
        try:
            return self._agenda.base(state.ledger, order.job)
        except InputError as error:
            self._stay_out(order, error)
            raise Declined from None

    def train(
        self, state: MemberState, seat: Seat, order: Order, plan: Plan, *, has_base: bool
    ) -> MemberState:
        """Make this round's update, unless it is made."""
        job, job_digest = order.job, digest("job", order.job)
        if state.pending is not None and state.pending.round >= order.round:
            if (state.pending.round, state.pending.job) != (order.round, job_digest):
                raise OutOfTurn("this member has made its update for another job or a later round")
            return state
        policy = seat.federation.policy
        if budget_is_spent(state, policy, plan):
            raise Quit(f"has spent its privacy budget of epsilon={policy.epsilon}")
        self.reason = None
        pending = Pending(order.round, job_digest, fresh_key())
        progress = Progress(order.round, state.ledger.steps, state.uploads)
        try:
            contribution = self._agenda.contribute(state.ledger, job, progress)
            if not isinstance(contribution, Contribution):
                raise InputError(f"expected a Contribution, not {type(contribution).__name__}")
            tensors = flatten(contribution.update, integers=job.exact).arranged(job.layout)
            weight = seat.members[self._name].weight
            if not policy.uses_centre:
                weight = weight_for(policy, job, contribution.weight)
            metrics = metrics_for(job, contribution.metrics)
            kept = self._agenda.keep(plan.job.layout, tensors)
            pending = replace(pending, tensors=kept, weight=weight, metrics=metrics)
        except InputError as error:
            self._stay_out(order, error)
            if plan.noise is not None and has_base:
                # Its absence would be a signal outside the accounting, so it sends only noise.
                # Without a base, the layout is only the server's word, and could be of any size.
                pending = replace(pending, tensors=_not_numbers(job.layout), weight=1.0)
        return replace(state, pending=pending)

    def summand(
        self, state: MemberState, seat: Seat, order: Order, plan: Plan, base: list[Array] | None
    ) -> tuple[MemberState, Summand | None]:
        """Encode the update that `train` made, and charge the account for it."""
        pending = state.pending
        if pending is None or pending.tensors is None:
            return state, None
        try:
            update = _update(pending, pending.tensors, plan, base)
            if order.is_survey:
                return state, encoder.encode_survey(plan, update)
            summand = self._encode(state, seat, order, plan, update)
        except InputError as error:
            self._stay_out(order, error)
            return replace(state, pending=replace(pending, tensors=None)), None
        if not pending.counted and order.job.kind == "mean":
            account = state.account.charged(plan.noise) if plan.noise else state.account
            pending = replace(pending, counted=True)
            state = replace(state, pending=pending, account=account, uploads=state.uploads + 1)
        return state, summand

    def parameters(
        self, state: MemberState, order: Order, plan: Plan
    ) -> tuple[list[Array], list[Array] | None]:
        """For screening: the update's parameters, and those that it started from."""
        pending, origin = state.pending, self.base(state, order)
        if pending is None or pending.tensors is None:
            raise Declined
        try:
            update = _update(pending, pending.tensors, plan, None)
            encoder.measure(plan, update)
        except InputError as error:
            self._stay_out(order, error)
            raise Declined from None
        return plan.without_buffers(update.tensors), origin and plan.without_buffers(origin)

    def _encode(
        self, state: MemberState, seat: Seat, order: Order, plan: Plan, update: Update
    ) -> Summand:
        scale = state.ledger.scale(seat, plan, order.round)
        return encoder.encode(plan, scale, update, update.weight / seat.federation.heaviest)

    def _stay_out(self, order: Order, error: InputError) -> None:
        self.reason, self.reason_round = str(error), order.round
        log.warning("%s has no update for round %d: %s", self._name, order.round, error)


def budget_is_spent(state: MemberState, policy: Policy, plan: Plan) -> bool:
    if policy.epsilon is None or plan.noise is None:
        return False
    return state.account.charged(plan.noise).epsilon(policy.delta) > policy.epsilon


def _not_numbers(layout: Layout) -> Blob:
    """Under noise, the encoder turns such an update into zeros."""
    fills = (np.nan if tensor.is_float else 0 for tensor in layout.tensors)
    return Blob(*(np.full(n, x, dtype) for (n, dtype), x in zip(layout.flat, fills, strict=True)))


def _update(pending: Pending, blob: Blob, plan: Plan, base: list[Array] | None) -> Update:
    tensors = plan.job.layout.arrays(blob)
    return Update(tensors, base, pending.weight, pending.metrics, pending.seed)
