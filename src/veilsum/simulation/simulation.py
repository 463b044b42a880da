"""A whole federation in this process: the real roles, passing real encoded messages."""

import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from numbers import Integral
from typing import Any, Unpack

import numpy as np
from msgspec.structs import replace

from veilsum.crypto.identity import Identity
from veilsum.encoding.job import Job
from veilsum.errors import InputError, RoundFailed, SumRejected
from veilsum.federation.policy import Policy, Settings
from veilsum.federation.roster import MAX_ROSTER, Federation, Party
from veilsum.links.local import LocalLink
from veilsum.roles.centre import KeyCentre
from veilsum.roles.member import Member
from veilsum.roles.server import Reference, Server
from veilsum.roles.summary import RoundSummary
from veilsum.roles.work import Contribution, Outcome, Trained, Trainer
from veilsum.simulation.arguments import (
    arranged,
    check_nothing_stays_local,
    checked_weights,
    one_each,
    usual_update,
)
from veilsum.simulation.cheats import CheatingMember
from veilsum.simulation.dropouts import Dropouts
from veilsum.simulation.result import Cost, Result, error_bounds
from veilsum.wire.link import Link


class _Desk:
    """A member's worker: it hands in what the caller left for this round."""

    def __init__(self) -> None:
        self.start: Any = None
        self.contribution = Contribution()

    def base(self, job: Job) -> Any:
        return self.start

    def contribute(self, job: Job, round: int) -> Contribution:
        return self.contribution


class Simulation:
    """`members` is their number, or their names. `wrap_link` may watch or alter every packet."""

    def __init__(
        self,
        members: int | Sequence[str] = 10,
        *,
        wrap_link: Callable[[Link], Link] | None = None,
        **policy: Unpack[Settings],
    ) -> None:
        named = isinstance(members, list | tuple) and all(isinstance(n, str) for n in members)
        if not (named or isinstance(members, Integral)) or "open_roster" in policy:
            raise InputError(
                "a simulation takes a number of members or a list of names, and a policy"
            )
        count = len(members) if isinstance(members, Sequence) else int(members)
        uses_centre = Policy(count, **policy).uses_centre
        if count > MAX_ROSTER - 2:
            raise InputError(f"a roster of {count} members is past the limit of {MAX_ROSTER - 2}")
        numbered = (f"member-{index:0{len(str(count - 1))}}" for index in range(count))
        self.names = list(members if isinstance(members, Sequence) else numbered)
        self._identities = [Identity.generate(name) for name in self.names]
        parties = [Party.of(identity) for identity in self._identities]
        server = Identity.generate(self._unused("server"))
        parties.append(Party.of(server, "server"))
        centre = Identity.generate(self._unused("key-centre")) if uses_centre else None
        parties += [Party.of(centre, "key-centre")] if centre else []
        self._server_identity, self._centre_identity = server, centre
        self._desks = [_Desk() for _ in self.names]
        self._outcome: Outcome | None = None
        self._local = LocalLink({})
        self._dropouts = Dropouts(self._local)
        self._link = wrap_link(self._dropouts) if wrap_link else self._dropouts
        self._assemble(Federation(parties, **policy), self._desks)

    def round(
        self,
        updates: Sequence[Any],
        weights: Sequence[float] | None = None,
        base: Any = None,
        drop: Mapping[int, str] | None = None,
        reference: Any = None,
    ) -> Result:
        """The weighted mean of those who take part. Raises `RoundFailed` if they are too few."""
        started = time.process_time()
        self._local.seconds.clear()
        updates = one_each(updates, len(self.names), "updates")
        model = usual_update(updates, base, integers=False)
        start = None if base is None else arranged(base, model, "base")
        weights = self._weigh(weights)
        job = Job("mean", model.layout, weighted=weights is not None)
        if base is None:
            check_nothing_stays_local(self.federation.policy, model)
        if reference is not None:
            arranged(reference, model, "reference")
        try:
            summary, outcome = self._run(job, updates, weights, base, drop or {}, reference)
        except RoundFailed:
            for spec, tensor in zip(model.layout.tensors, start or (), strict=False):
                if not np.isfinite(tensor).all():
                    raise InputError(f"base holds NaN or infinity, in {spec.title}") from None
            raise
        means = [tensor.reshape(-1) for tensor in (outcome.values or {}).values()]
        bounds = error_bounds(model.layout, means, start, outcome.rounding)
        excluded = self._left_out(summary)
        return Result(
            mean=model.rebuild(means),
            included=[index for index in range(len(self.names)) if index not in excluded],
            excluded=excluded,
            error_bound=model.label(bounds),
            cost=self._cost(summary, time.process_time() - started),
            epsilon=max(m.epsilon or 0.0 for m in self.members) if summary.epsilon else None,
        )

    def sum(self, values: Sequence[Any], max_value: int) -> Any:
        """The exact sum of everyone's integers, as int64. Raises rather than leave a member out."""
        values = one_each(values, len(self.names), "values")
        model = usual_update(values, None, integers=True)
        job = Job("sum", model.layout, max_value=max_value, weighted=False)
        summary, outcome = self._run(job, values, None, None, {}, None)
        for index, reason in self._left_out(summary).items():
            raise InputError(f"member {index}: {reason}")
        return model.rebuild(list((outcome.values or {}).values()))

    def train(
        self,
        trainers: Sequence[Trainer],
        *,
        reference: Reference | None = None,
        drop: Callable[[int], Mapping[int, str]] | None = None,
        weights: Sequence[float] | None = None,
        cheats: Collection[int] = (),
    ) -> Iterator[tuple[RoundSummary, Outcome | None]]:
        """Train from the start, and yield each round with the outcome that the members checked.

        `drop` gives a round's dropouts from its number. Under `"verifiable"`, `weights` go into the
        roster, and the members in `cheats` do not clip.
        """
        trainers = one_each(trainers, len(self.names), "trainers")
        if drop is not None and not callable(drop):
            raise InputError(
                "in training, drop is a function from a round's number to its dropouts"
            )
        if self.federation.policy.rounds is None:
            raise InputError("training needs an end: set rounds")
        federation = self.federation
        if federation.policy.uses_centre and weights is not None and not federation.policy.private:
            federation = self._reweighed(checked_weights(weights, len(self.names)))
        self._assemble(federation, trainers, cheats if federation.policy.uses_centre else ())
        self._plan_dropouts(drop(1) if drop else {})
        for summary in self.server.train(reference):
            outcome, reasons = self._take_outcome(summary), self._own_reasons()
            # A question that one cannot answer, or a step that none can take, will not mend.
            asked = len(summary.present) if summary.job.kind != "statistics" else 1
            if reasons and len(reasons) >= min(asked, federation.policy.capacity):
                raise InputError(next(iter(reasons.values())))
            yield summary, None if summary.failure else outcome
            self._plan_dropouts(drop(self.server.state.round + 1) if drop else {})

    def trained(self) -> Trained:
        """The members' latest model."""
        trained = max(self.members, key=lambda member: member.state.ledger.position).trained()
        if trained is None:
            raise InputError("nothing has been trained yet")
        return trained

    def _unused(self, name: str) -> str:
        taken = {name.casefold() for name in self.names}
        while name in taken:
            name += "'"
        return name

    def _assemble(
        self, federation: Federation, work: Sequence[Any], cheats: Collection[int] = ()
    ) -> None:
        self.federation, self._work = federation, work
        self.members = [
            (CheatingMember if index in cheats else Member)(
                federation, identity, work[index], on_outcome=self._note_outcome
            )
            for index, identity in enumerate(self._identities)
        ]
        self.centre = self._centre_identity and KeyCentre(federation, self._centre_identity)
        parties = [party for party in (*self.members, self.centre) if party]
        for party in parties:
            # Otherwise this process would hold every member's upload at once.
            party.keeps_bulk = self._link is not self._dropouts
        self._local.parties = {party.identity.name: party for party in parties}
        self.server = Server(federation, self._server_identity, self._link)

    def _note_outcome(self, outcome: Outcome) -> None:
        # In a single round the server's mean is the same, if it has one. That spares a copy.
        if self.federation.policy.sealed or self._work is not self._desks:
            self._outcome = outcome

    def _take_outcome(self, summary: RoundSummary) -> Outcome | None:
        """Not an earlier round's, which a member that missed it may have been sent since."""
        outcome, self._outcome = self._outcome, None
        return outcome if outcome is not None and outcome.round == summary.round else None

    def _weigh(self, weights: Sequence[float] | None) -> list[float] | None:
        """The weights that members claim. Under `"verifiable"` they go into the roster instead."""
        policy = self.federation.policy
        checked = None if weights is None else checked_weights(weights, len(self.names))
        if policy.private:
            if checked and len(set(checked)) > 1:
                raise InputError("weights are equal under differential privacy: pass none")
            return None
        if policy.uses_centre:
            wanted = checked or [1.0] * len(self.names)
            if wanted != [self.federation.members[name].weight for name in self.names]:
                self._assemble(self._reweighed(wanted), self._desks)
            return None
        return checked

    def _reweighed(self, weights: Sequence[float]) -> Federation:
        by_name = dict(zip(self.names, weights, strict=True))
        parties = self.federation.parties.values()
        roster = [replace(party, weight=by_name.get(party.name, 1.0)) for party in parties]
        return Federation(roster, **self.federation.policy.settings)

    def _plan_dropouts(self, drop: Mapping[int, str]) -> None:
        if not isinstance(drop, Mapping):
            raise InputError('drop maps a member\'s index to a step, as in {3: "upload"}')
        for index in drop:
            if not isinstance(index, Integral) or index not in range(len(self.names)):
                raise InputError(f"drop names member {index!r}, but there are {len(self.names)}")
        self._dropouts.plan({self.names[index]: step for index, step in drop.items()})

    def _run(
        self,
        job: Job,
        updates: Sequence[Any],
        weights: Sequence[float] | None,
        base: Any,
        drop: Mapping[int, str],
        reference: Any,
    ) -> tuple[RoundSummary, Outcome]:
        if self._work is not self._desks:
            raise InputError("this simulation has trained: make a new one for single rounds")
        self._plan_dropouts(drop)
        for index, desk in enumerate(self._desks):
            desk.start = base
            desk.contribution = Contribution(updates[index], weights[index] if weights else 1.0)
        self._outcome, policy = None, self.federation.policy
        shown = None if policy.sealed and policy.keep_best is None else base
        try:
            summary = self.server.round(job, base=shown, reference=reference)
        except RoundFailed as failure:
            self._raise_rejection()
            raise RoundFailed(failure.cause, self._reasons(failure.missing)) from None
        finally:
            for desk in self._desks:
                desk.start, desk.contribution = None, Contribution()
        self._raise_rejection()
        outcome = self._take_outcome(summary) or summary.outcome
        if outcome is None:
            raise RoundFailed("no member stayed to open the sum", self._reasons(summary.excluded))
        if outcome.values is None:
            raise RoundFailed("the contributors' weights are all 0, so there is no mean")
        return summary, outcome

    def _raise_rejection(self) -> None:
        for member in self.members:
            if member.rejected_round == self.server.state.round:
                raise SumRejected(f"{member.identity.name} found that the server's sum is false")

    def _own_reasons(self) -> dict[str, str]:
        current = (m for m in self.members if m.reason_round == self.server.state.round)
        return {member.identity.name: member.reason for member in current if member.reason}

    def _left_out(self, summary: RoundSummary) -> dict[int, str]:
        included, reasons = set(summary.included), self._reasons(summary.excluded)
        return {
            index: reasons.get(name, "not in this round's cohort")
            for index, name in enumerate(self.names)
            if name not in included
        }

    def _reasons(self, excluded: Mapping[str, Any]) -> dict[str, str]:
        """The server's reasons, or the member's own, which the server never hears."""
        own = self._own_reasons()
        return {
            name: own.get(name) or getattr(why, "reason", why) for name, why in excluded.items()
        }

    def _cost(self, summary: RoundSummary, seconds: float) -> Cost:
        spent = self._local.seconds
        active = [name for name in self.names if name in summary.received]
        uploaders = summary.included
        return Cost(
            member_seconds=sum(spent[name] for name in active) / len(active),
            server_seconds=seconds - sum(spent.values()),
            centre_seconds=spent[self.centre.identity.name] if self.centre else 0.0,
            upload_bytes=sum(summary.received[name] for name in uploaders) / len(uploaders),
            download_bytes=sum(summary.sent[name] for name in uploaders) / len(uploaders),
            exchanges=summary.exchanges,
        )
