"""What the sums so far have settled: the model, the scales, and the sum that is due next.

Each member holds a ledger and moves it by `settle` alone, from results that it has checked, so all
who saw the same results hold the same one. The server holds one too, unless the sums are sealed.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Annotated

import numpy as np
from msgspec import Meta
from msgspec.structs import replace

from veilsum.arrays import Array, Watch, Words
from veilsum.crypto import field
from veilsum.crypto.hashing import digest
from veilsum.encoding.decoder import decode_exact, decode_mean
from veilsum.encoding.job import Job
from veilsum.encoding.layout import Layout
from veilsum.encoding.plan import Plan, plan_sum
from veilsum.encoding.scale import Scale, read_full_survey
from veilsum.federation.policy import Policy
from veilsum.protocols.contract import Names, Opened, Order, Position, Seat
from veilsum.roles.optimiser import Step
from veilsum.roles.work import Facts, Outcome, Trained
from veilsum.wire import codec
from veilsum.wire.blob import Blob
from veilsum.wire.codec import Count, Digest, Record

_STILL_ROUNDS = 3
"""Training stops after this many steps in a row below the policy's tolerance."""


class Scales(Record, frozen=True):
    layout: Digest
    exponents: tuple[int, ...]


class Unfinished(Record, frozen=True):
    """The round at the ledger's position needs another sum."""

    attempt: Annotated[int, Meta(ge=1, le=3)]
    job: Digest
    listed: Names


class KeptModel(Record, frozen=True):
    layout: Layout
    weights: Blob
    moments: Blob | None = None
    steps: Count = 0
    still: Count = 0


class Ledger(Record, frozen=True):
    chain: Digest = bytes(32)
    position: Position = (0, 0)
    unfinished: Unfinished | None = None
    scales: Scales | None = None
    answers: tuple[bytes, ...] = ()
    model: KeptModel | None = None
    evaluated: bool = False

    def head(self) -> bytes:
        """A digest of all of it."""
        packet = codec.encode(self)
        return digest("ledger", packet.header, [blob.digest() for blob in packet.blobs])

    @property
    def facts(self) -> Facts:
        return [np.frombuffer(answer, np.int64) for answer in self.answers]

    @property
    def steps(self) -> int:
        return self.model.steps if self.model else 0

    def trained(self) -> Trained | None:
        if self.model is None:
            return None
        layout = self.model.layout
        return Trained(layout.named(layout.arrays(self.model.weights)), self.facts, self.steps)

    def training_is_over(self, policy: Policy) -> bool:
        if self.model is None:
            return False
        out_of_rounds = policy.rounds is not None and self.steps >= policy.rounds
        return out_of_rounds or self.model.still >= _STILL_ROUNDS

    def due_attempt(self, plan: Plan, round: int) -> int | None:
        """The one attempt that may come next in this round."""
        if round > self.position[0]:
            return first_attempt(plan, self.scales.layout if self.scales else None)
        due = self.unfinished
        if round == self.position[0] and due is not None and due.job == digest("job", plan.job):
            return due.attempt
        return None

    def listed(self, round: int) -> tuple[str, ...] | None:
        return self.unfinished.listed if self.unfinished and round == self.position[0] else None

    def scale(self, seat: Seat, plan: Plan, round: int) -> Scale:
        if plan.surveyed and self.scales is not None:
            found = self.scales.exponents
            return Scale.surveyed(plan, found, same_updates=round == self.position[0])
        policy = seat.federation.policy
        if policy.uses_centre:
            return Scale.fixed(plan, seat.federation.heaviest)
        return Scale.fixed(
            plan, policy.max_weight if plan.job.weighted and policy.max_weight else 1
        )


def first_attempt(plan: Plan, scaled_layout: bytes | None) -> int:
    return 0 if plan.surveyed and scaled_layout != plan.layout_digest else 1


def settle(
    ledger: Ledger,
    seat: Seat,
    order: Order,
    link: bytes,
    contributors: tuple[str, ...],
    opened: Opened,
    base: Sequence[Array] | None,
    *,
    lane_only: bool = False,
) -> tuple[Ledger, Outcome | None, Words | None]:
    """Apply one sum, chaining on `link`. There is no outcome after a survey or a miss."""
    policy, job = seat.federation.policy, order.job
    plan = plan_sum(policy, job)
    chain = digest("chain", ledger.chain, link, contributors)
    after = replace(ledger, chain=chain, position=order.position, unfinished=None)

    def again(exponents: Array | None, attempt: int) -> Ledger:
        due = Unfinished(attempt, digest("job", job), contributors) if attempt <= 3 else None
        return replace(after, scales=_scales(plan, exponents), unfinished=due)

    if order.is_survey:
        return again(read_full_survey(plan, opened.lane), order.attempt + 1), None, None
    scale = ledger.scale(seat, plan, order.round)
    if plan.surveyed and ledger.scales is not None:
        survey = opened.lane[plan.number_digits :]
        found, too_fine, too_coarse = scale.review(survey, np.array(ledger.scales.exponents))
        if too_fine or (too_coarse and order.attempt == 1):
            return again(found, order.attempt + (1 if found is None else 2)), None, None
        after = replace(after, scales=_scales(plan, found))

    words = opened.words() if policy.uses_centre or not lane_only else None
    if words is not None and policy.uses_centre:
        weight = float(sum(seat.members[name].weight for name in contributors))
        sums = plan.numbers.decode(words[plan.tensor_words :])
    else:
        weight, *sums = plan.numbers.decode(field.to_signed(opened.lane[: plan.number_digits]))

    values: list[Array] | None = None
    rounding: Sequence[float] = [0.0] * len(job.layout.tensors)
    with nullcontext() if words is None else opened.checking(words) as watch:
        if words is not None and job.exact:
            values = decode_exact(plan, words)
        elif words is not None and not lane_only and weight > 0:
            rounding = scale.rounding(len(contributors), weight).tolist()
            if ledger.model is not None and job.kind == "mean":
                values, model = _step(policy, ledger.model, scale, words, weight, watch)
                after = replace(after, model=model)
            else:
                values = decode_mean(scale, words, weight, base, watch=watch)
    named = None if values is None else job.layout.named(values)
    metrics = dict(zip(job.metrics, sums, strict=False))
    outcome = Outcome(order.round, job, contributors, named, weight, metrics, rounding)
    return _record(after, job, values), outcome, words


def _scales(plan: Plan, exponents: Array | None) -> Scales | None:
    return None if exponents is None else Scales(plan.layout_digest, tuple(exponents.tolist()))


def _step(
    policy: Policy, model: KeptModel, scale: Scale, words: Words, weight: float, watch: Watch | None
) -> tuple[list[Array], KeptModel]:
    step, layout = Step(policy, scale.plan.parameters, model.moments), model.layout
    values = decode_mean(scale, words, weight, layout.arrays(model.weights), step.adjust, watch)
    for tensor in values:
        tensor.flags.writeable = False
    still = 0 if step.moved else model.still + 1
    return values, KeptModel(layout, layout.blob(values), step.moments(), model.steps + 1, still)


def _record(ledger: Ledger, job: Job, values: list[Array] | None) -> Ledger:
    if job.kind == "statistics" and values is not None:
        return replace(ledger, answers=(*ledger.answers, b"".join(map(bytes, values))))
    if job.kind == "evaluation" and ledger.model is not None:
        return replace(ledger, evaluated=True)
    return ledger
