"""A member that does not clip, to show what the norm proof catches."""

import numpy as np

from veilsum.encoding import encoder
from veilsum.encoding.plan import Plan
from veilsum.encoding.shape import Summand
from veilsum.encoding.sweep import Update
from veilsum.protocols.contract import Order, Seat
from veilsum.roles.contributor import Contributor
from veilsum.roles.member import Member
from veilsum.roles.member_state import MemberState


class _Unclipped(Contributor):
    def _encode(
        self, state: MemberState, seat: Seat, order: Order, plan: Plan, update: Update
    ) -> Summand:
        summand, bound = super()._encode(state, seat, order, plan, update), plan.terms.clip_norm
        if order.job.kind == "mean" and summand.words is not None and bound is not None:
            parameters = summand.words[: plan.parameters]
            restored = parameters * max(1.0, encoder.measure(plan, update).norm / bound)
            parameters[:] = np.clip(restored, -(2**31), 2**31 - 1)
        return summand


class CheatingMember(Member):
    contributor_type = _Unclipped
