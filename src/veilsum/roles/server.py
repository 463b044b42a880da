"""The server: single rounds for members that bring updates, or a whole training run."""

from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeAlias

from veilsum.crypto.identity import Identity
from veilsum.encoding.job import Job
from veilsum.encoding.plan import plan_sum
from veilsum.encoding.tensors import flatten
from veilsum.errors import InputError, RoundFailed
from veilsum.federation.roster import Federation
from veilsum.protocols.centre.server import CentreSum
from veilsum.protocols.peer.server import PeerSum
from veilsum.roles.attendance import Attendance
from veilsum.roles.messages import Dismiss
from veilsum.roles.party import Stateful
from veilsum.roles.rollcall import RollCall
from veilsum.roles.round import Round, ServerState, Station, Yardstick
from veilsum.roles.summary import RoundSummary
from veilsum.roles.work import Facts, Trained
from veilsum.wire.courier import Courier
from veilsum.wire.link import Link

Reference: TypeAlias = Callable[[Facts], tuple[Any, Any]]
"""Gives the initial model, and the private model that screening ranks members against."""
MAX_FAILURES = 10


class Server(Stateful[ServerState]):
    role = "server"

    def __init__(
        self,
        federation: Federation,
        identity: Identity,
        link: Link,
        *,
        folder: Path | str | None = None,
    ) -> None:
        federation.check_identity(identity, "server")
        super().__init__(federation, identity, ServerState(), folder)
        self._station = Station(
            federation,
            link,
            CentreSum() if federation.policy.uses_centre else PeerSum(),
            RollCall(federation, identity),
            Attendance(federation, link),
            self.state,
            self._commit,
        )

    def round(
        self,
        job: Job,
        *,
        base: Any = None,
        reference: Any = None,
        among: Collection[str] | None = None,
        lane_only: bool = False,
    ) -> RoundSummary:
        """One round with members that have a `Worker`. Raises `RoundFailed`.

        `base` is the one that the members hold. Screening measures from it to `reference`.
        With `among`, the cohort comes from those alone; others may still vouch at the roll call.
        With `lane_only`, members are sent the summed weights and metrics but not the mean.
        """
        if job.kind == "mean":
            self._check_reference(reference)
        plan = plan_sum(self.federation.policy, job)
        start = None if base is None else flatten(base).arranged(job.layout)
        target = None
        if reference is not None:
            target = Yardstick(start, flatten(reference).arranged(job.layout))
        while True:
            round = Round(self._station, among)
            try:
                round.gather(training=False)
                round.play(plan, start, target, lane_only=lane_only)
            except RoundFailed as failure:
                round.close(job, failure)
                if not round.misjudged:
                    raise
            else:
                return round.close(job, None)

    def wind_down(self) -> None:
        """Say that the coming round is the last, so that it prepares no keys for another."""
        self._station.secure_sum.wind_down()

    def train(self, reference: Reference | None = None) -> Iterator[RoundSummary]:
        """Run what the members' `Trainer`s have next, round by round, until they are done.

        A failed round is yielded too, and training goes on. It ends early if too many members have
        quit, and raises `RoundFailed` after `MAX_FAILURES` failures with no progress.
        """
        self._check_reference(reference)
        policy, station = self.federation.policy, self._station
        failures, job, target, reached = 0, Job("mean"), None, None
        while True:
            round, failure, standing = Round(station), None, None
            try:
                standing = round.gather(training=True)
                due = standing.job
                if due is None or due.kind == "evaluation":
                    round.take_final_model()
                if due is None:
                    return
                job = due
                if job.kind == "mean" and policy.keep_best and reference and target is None:
                    models = reference(round.facts())
                    target = Yardstick(*(flatten(m).arranged(job.layout) for m in models))
                round.play(plan_sum(policy, job), reference=target)
            except RoundFailed as error:
                failure = error
            summary = round.close(job, failure)
            if failure and round.misjudged:
                continue
            # A sum counts as progress only once members have built on it.
            if standing is not None and (standing.steps, standing.job) != reached:
                failures, reached = 0, (standing.steps, standing.job)
            failures += failure is not None
            yield summary
            del summary, round  # they hold the last model
            if failure and station.attendance.too_many_left(station.rollcall.seat().members):
                self._ask_for_unfinished_model()
                return
            if failure and failures == MAX_FAILURES:
                if job.kind == "evaluation":
                    return
                raise failure

    def trained(self) -> Trained | None:
        """The model, if the policy has let the server see it."""
        return self.state.ledger.trained() if self.state.ledger else None

    def dismiss(self) -> None:
        """Tell every party within reach that the run is over."""
        link = self._station.link
        Courier(link, self.federation.fingerprint).tell(
            "dismiss", dict.fromkeys(link.present(), Dismiss())
        )

    def _check_reference(self, reference: object) -> None:
        if self.federation.policy.keep_best is not None and reference is None:
            raise InputError("keep_best ranks updates against the server's model: pass reference")

    def _ask_for_unfinished_model(self) -> None:
        """Members hand it over if their privacy budgets are spent, and refuse otherwise."""
        with suppress(RoundFailed):
            round = Round(self._station)
            round.gather(training=True)
            round.take_final_model()
