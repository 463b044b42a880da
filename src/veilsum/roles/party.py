"""What the roles share: state that is saved before it is acted on, and safe replies."""

import logging
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, ClassVar, Generic, Self, TypeVar

from veilsum.crypto.hashing import digest
from veilsum.crypto.identity import Identity
from veilsum.errors import Refused
from veilsum.federation.roster import Federation
from veilsum.wire import codec
from veilsum.wire.blob import Blob
from veilsum.wire.codec import Digest, Message, Packet, Record
from veilsum.wire.courier import Done, Refusal, read_request

log = logging.getLogger("veilsum")
State = TypeVar("State", bound=Record)


class _LastReply(Record, frozen=True):
    request: Digest
    header: bytes
    blobs: tuple[Blob, ...]


class _Saved(Record, Generic[State], frozen=True):
    state: State
    last: _LastReply | None = None


class Stateful(Generic[State]):
    """A party. With a `folder` its state is on disk, and locked until `close`."""

    role: ClassVar[str]

    def __init__(
        self, federation: Federation, identity: Identity, fresh: State, folder: Path | str | None
    ) -> None:
        self.federation = federation
        self.identity = identity
        self._saved = _Saved(fresh)
        self._store = None
        if folder is not None:
            from veilsum.roles.store import Store

            owner = f"{identity.name} in run {federation.run}"
            self._store = Store(folder, f"{self.role} state", owner)
            self._saved = self._store.load(_Saved[type(fresh)]) or self._saved  # type: ignore[misc]

    @property
    def state(self) -> State:
        return self._saved.state

    def _commit(self, state: State, last: _LastReply | None = None) -> None:
        saved = _Saved(state, last)
        if self._store is not None:
            self._store.save(saved)
        self._saved = saved

    def close(self) -> None:
        if self._store is not None:
            self._store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.identity.name!r})"


class Responder(Stateful[State], ABC):
    """A party that answers the server."""

    requests: ClassVar[Any]
    """The union of the messages that `step` takes."""
    refusal: Refused | None = None
    """Why the last message was refused, if it was."""
    keeps_bulk = True
    """False on a link that loses nothing. A retry of an upload is then refused, not answered."""

    @abstractmethod
    def step(self, state: State, request: Any) -> tuple[State, Message]:
        """The new state and the reply, or `Refused`, which leaves the state as it was."""

    def handle(self, packet: Packet) -> Packet:
        """Answer one of the server's packets. An identical retry gets the same reply."""
        self.refusal = None
        try:
            request = read_request(self.federation.fingerprint, packet, self.requests)
            last = self._saved.last
            if last is not None and last.request == _identify(packet):
                return Packet(last.header, last.blobs)
            state, reply = self.step(self.state, request)
        except Refused as error:
            self._note(error)
            return codec.encode(Refusal.of(error))
        answer = codec.encode(reply)
        if state is not self.state:
            keep = not isinstance(reply, Done) and (self.keeps_bulk or not answer.blobs)
            last = _LastReply(_identify(packet), answer.header, answer.blobs) if keep else None
            self._commit(state, last)
        return answer

    def _note(self, error: Refused) -> None:
        # A traceback would keep the step's arrays and secrets alive.
        self.refusal = error.with_traceback(None)
        log.info("%s refused a message: %s", self.identity.name, error)


def _identify(packet: Packet) -> bytes:
    # A result's bulk is large, and its header already names the sum.
    blobs = [blob.digest() if len(blob) < 1 << 16 else len(blob) for blob in packet.blobs]
    return digest("request", packet.header, blobs)
