"""One thread that keeps a connection to the broker up, and runs all of an endpoint's logic.

Frames go at QoS 0 in a clean session, so the broker stores nothing. Any may be lost: `line.py`
makes up for that from end to end, as it must with a broker that can restart or lie.
"""

import logging
import queue
import secrets
import selectors
import socket
import ssl
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self, TypeVar

from paho.mqtt import client as paho
from paho.mqtt.enums import CallbackAPIVersion

from veilsum.errors import LinkError
from veilsum.links.mqtt.broker import Broker

log = logging.getLogger("veilsum")
Value = TypeVar("Value")

_TICK_SECONDS = 0.1
_KEEPALIVE_SECONDS = 60
_LONGEST_PAUSE_SECONDS = 5.0
_BACKLOG_BYTES = 80 << 20
_FRAMES_AT_ONCE = 16
_LOGIN_REFUSED = (134, 135)  # a wrong user or password; not authorised
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)
"""For one wait on two sockets. The default, epoll, takes four more system calls."""


class Endpoint(ABC):
    """Runs from `with` on. Other threads reach its logic only through `_submit` and `_call`."""

    def __init__(self, broker: Broker, inbox: str, will: tuple[str, bytes] | None = None) -> None:
        self._broker, self._inbox = broker, inbox
        self._online = False
        self._was_online = False
        self._stopping = False
        self._failure: Exception | None = None
        self._trouble = ""
        self._pause = 0.0
        self._redial_at = 0.0
        self._jobs: deque[Callable[[], object]] = deque()
        self._arrived: list[paho.MQTTMessage] = []
        self._unsent: deque[tuple[paho.MQTTMessageInfo, int]] = deque()
        self._backlog = 0
        self._thread = threading.Thread(target=self._run, name="veilsum-mqtt", daemon=True)
        # A random client id, since whoever knows an id can throw its owner off the broker.
        self._client = paho.Client(CallbackAPIVersion.VERSION2, f"vs{secrets.token_hex(10)}")
        self._client.on_connect = self._on_connect
        self._client.on_subscribe = self._on_subscribe
        self._client.on_message = lambda _client, _data, message: self._arrived.append(message)
        if broker.username is not None:
            self._client.username_pw_set(broker.username, broker.password)
        if broker.tls is not None:
            self._client.tls_set_context(broker.tls)
        if will is not None:
            self._client.will_set(*will)

    @abstractmethod
    def _connected(self, now: float) -> None:
        """The subscription is in place, for the first time or again."""

    @abstractmethod
    def _received(self, topic: str, frame: bytes, now: float) -> None: ...

    @abstractmethod
    def _tick(self, now: float) -> None: ...

    def __enter__(self) -> Self:
        if self._broker.password is not None and self._broker.tls is None:
            log.warning("mqtt:// shows the broker's password to the network: use mqtts://")
        self._bell, self._ringer = socket.socketpair()
        self._ringer.setblocking(False)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._submit(lambda: setattr(self, "_stopping", True))
        self._thread.join(_LONGEST_PAUSE_SECONDS)
        self._ringer.close()

    def _submit(self, job: Callable[[], object]) -> None:
        self._jobs.append(job)
        with suppress(OSError):  # the bell is already ringing, or the thread has ended
            self._ringer.send(b"!")

    def _call(self, job: Callable[[], Value]) -> Value:
        answer: queue.SimpleQueue[Value] = queue.SimpleQueue()
        self._submit(lambda: answer.put(job()))
        return self._take(answer)

    def _take(self, source: "queue.SimpleQueue[Value]") -> Value:
        """Wait for what the thread puts in `source`, or raise what ended the thread."""
        while True:
            with suppress(queue.Empty):
                return source.get(timeout=_TICK_SECONDS)
            if not self._thread.is_alive():
                raise self._failure or LinkError("the link is closed")

    def _publish(self, topic: str, frame: bytes) -> None:
        while self._unsent and (self._unsent[0][0].rc or self._unsent[0][0].is_published()):
            self._backlog -= self._unsent.popleft()[1]
        if self._online and self._backlog < _BACKLOG_BYTES:
            self._unsent.append((self._client.publish(topic, frame), len(frame)))
            self._backlog += len(frame)

    def _run(self) -> None:
        try:
            ticked = 0.0
            while not self._stopping:
                self._keep_connected()
                self._transfer(_TICK_SECONDS)
                while self._jobs:
                    self._jobs.popleft()()
                if (now := time.monotonic()) - ticked >= _TICK_SECONDS:
                    ticked = now
                    self._client.loop_misc()
                    self._tick(now)
            self._client.disconnect()
            give_up = time.monotonic() + 1
            while self._client.socket() is not None and time.monotonic() < give_up:
                self._transfer(_TICK_SECONDS)
        except Exception as error:
            self._failure = error
        finally:
            if (wire := self._client.socket()) is not None:
                wire.close()
            self._bell.close()

    def _keep_connected(self) -> None:
        if self._client.socket() is not None or time.monotonic() < self._redial_at:
            return
        if self._online:
            self._report("lost the connection")
        elif self._pause and not self._trouble:
            self._report("it hung up; check mqtt:// against mqtts://")
        self._online = False
        try:
            self._client.connect(self._broker.host, self._broker.port, _KEEPALIVE_SECONDS)
            self._set_option(socket.TCP_NODELAY)
        except OSError as error:
            if isinstance(error, ssl.SSLCertVerificationError) and not self._was_online:
                raise LinkError(
                    f"the certificate of the broker at {self._broker} is not trusted: "
                    f"{error.verify_message}"
                ) from None
            self._report(error.strerror or str(error))
        self._pause = min(_LONGEST_PAUSE_SECONDS, 1.5 * self._pause + _TICK_SECONDS)
        self._redial_at = time.monotonic() + self._pause

    def _report(self, trouble: str) -> None:
        if trouble != self._trouble:
            self._trouble = trouble
            log.warning("no broker at %s (%s): trying again", self._broker, trouble)

    def _transfer(self, timeout: float) -> None:
        wire: Any = self._client.socket()
        decrypted = isinstance(wire, ssl.SSLSocket) and wire.pending() > 0
        with _Selector() as selector:
            selector.register(self._bell, selectors.EVENT_READ)
            if wire is not None:
                writing = selectors.EVENT_WRITE if self._client.want_write() else 0
                selector.register(wire, selectors.EVENT_READ | writing)
            ready = {key.fileobj for key, _ in selector.select(0 if decrypted else timeout)}
        if self._bell in ready:
            self._bell.recv(4096)
        if wire not in ready and not decrypted:
            return
        self._drive(self._client.loop_write, wire)
        for _ in range(_FRAMES_AT_ONCE):
            self._drive(self._client.loop_read, wire)
            if not self._arrived:
                break
            while self._arrived:
                message = self._arrived.pop(0)
                with suppress(UnicodeDecodeError):
                    self._received(message.topic, bytes(message.payload), time.monotonic())
        # Mosquitto by default holds a small packet back until the last one is acknowledged.
        if hasattr(socket, "TCP_QUICKACK"):
            self._set_option(socket.TCP_QUICKACK)

    def _drive(self, loop: Callable[[], object], wire: socket.socket) -> None:
        try:
            loop()
        except LinkError:
            raise
        except Exception:
            # paho 2.1 raises whatever a packet that breaks MQTT's rules runs into.
            with suppress(OSError):
                wire.shutdown(socket.SHUT_RDWR)
            self._client.disconnect()

    def _set_option(self, option: int) -> None:
        if isinstance(wire := self._client.socket(), socket.socket):
            with suppress(OSError):
                wire.setsockopt(socket.IPPROTO_TCP, option, 1)

    def _on_connect(self, client: paho.Client, _data: Any, _flags: Any, code: Any, _: Any) -> None:
        if not code.is_failure:
            client.subscribe(self._inbox)
        elif code.value in _LOGIN_REFUSED and not self._was_online:
            raise LinkError(f"the broker at {self._broker} refused the user or password")
        else:
            self._report(str(code))

    def _on_subscribe(self, _client: Any, _data: Any, _id: int, codes: Any, _: Any) -> None:
        if any(code.is_failure for code in codes):
            raise LinkError(f"the broker at {self._broker} does not let us read {self._inbox}")
        if self._trouble:
            log.info("connected to the broker at %s", self._broker)
        self._online = self._was_online = True
        self._trouble, self._pause = "", 0.0
        self._jobs.append(lambda: self._connected(time.monotonic()))
