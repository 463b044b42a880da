"""What the round and the secure sums promise each other.

The round (in `roles`) decides what is summed and keeps the model. A secure sum only adds up
`Summand`s. Its member side is plain functions from a frozen state and a request to a new state
and a reply; they raise `Refused`, and then the old state stands.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Annotated, Protocol, TypeAlias

from msgspec import Meta

from veilsum.arrays import Elements, Watch, Words
from veilsum.crypto.identity import Identity
from veilsum.encoding.job import Job
from veilsum.encoding.shape import Shape, Summand
from veilsum.federation.roster import MAX_ROSTER, Federation, Party
from veilsum.wire.codec import Count, Digest, Message, Name, Record
from veilsum.wire.courier import Courier

Names: TypeAlias = Annotated[tuple[Name, ...], Meta(max_length=MAX_ROSTER)]
Position: TypeAlias = tuple[Count, Count]
"""A round and an attempt within it. Positions only increase."""


def is_survey(position: Position) -> bool:
    return position[1] % 2 == 0


class Order(Record, frozen=True):
    """The server's call for one sum."""

    round: Count
    attempt: Annotated[int, Meta(ge=0, le=3)]
    """0 and 2 are surveys, 1 is the first try, and 3 the second."""
    job: Job
    after: Position
    """The last sum whose result the members should have applied."""
    secret_id: Digest

    @property
    def position(self) -> Position:
        return self.round, self.attempt

    @property
    def is_survey(self) -> bool:
        return is_survey(self.position)


class Ordered(Message, frozen=True):
    """Base of requests that draw on the member's update. The round checks the order first."""

    order: Order


class SumResult(Message, frozen=True):
    """Base of the notices that bring a sum back to the members."""

    position: Position
    view: Digest
    contributors: Names


@dataclass(frozen=True, repr=False)
class Seat:
    """What a party knows of its own, without taking the server's word."""

    federation: Federation
    identity: Identity
    members: Mapping[str, Party]
    """Those in the file, and those enrolled by certificate."""
    secret: bytes = b""
    """The members' shared secret. The server has none."""


@dataclass(frozen=True, repr=False)
class Stake:
    """A member's part in one sum."""

    shape: Shape
    basis: bytes
    """Covers the fingerprint, order, model, scales and shared secret; a view builds on it.

    It is keyed by the shared secret, so it may be shown to the server.
    """
    summand: Summand | None
    """None for a member that has no usable update."""
    listed: tuple[str, ...] | None = None
    """The contributors of this round's previous sum, if it had one."""


@dataclass(frozen=True, repr=False)
class Opened:
    """A sum in the clear. A member gets a lane that it has checked."""

    lane: Elements
    words: Callable[[], Words]
    """Opens the bulk. Never called after a miss."""
    checking: Callable[[Words], AbstractContextManager[Watch | None]] = lambda _: nullcontext()
    """A member's check of the words, unless `words` has made it. It raises as the block ends.

    Decode within the block, and let nothing out before then. Showing the words to the watcher as
    they are decoded spares it a pass of its own.
    """


@dataclass(frozen=True, repr=False)
class Summed:
    """What the server holds at the end of a sum."""

    position: Position
    view: bytes
    contributors: tuple[str, ...]
    audience: tuple[str, ...]
    """All who took part in this view, and so can check the result."""
    opened: Opened | None
    """None under the seal."""
    result: Callable[[Words | None], SumResult]
    """The members' notice. Pass the opened words, or None if there are none to pass on."""


class SecureSum(Protocol):
    """The server's side. One object serves many rounds."""

    def prepare(self, courier: Courier, seat: Seat, round: int, cohort: Sequence[str]) -> list[str]:
        """Do what must come before the uploads, and return those of the cohort who did."""
        return list(cohort)

    def wind_down(self) -> None:
        """The coming round is the last, so it need prepare nothing for another."""
        return

    def run(
        self,
        courier: Courier,
        seat: Seat,
        order: Order,
        shape: Shape,
        cohort: Sequence[str],
        invited: Sequence[str],
    ) -> Summed:
        """Sum the uploads of `invited`, who are among the sorted `cohort`, or raise `RoundFailed`.

        The rest of the cohort take part without an update, so that they can check the result.
        All who fall out are named to the courier.
        """
