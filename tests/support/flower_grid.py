"""A Flower grid in this process, with no Ray, SuperLink or socket."""

import os
import tempfile
from collections import deque
from contextlib import contextmanager
from itertools import count

_HOME = tempfile.TemporaryDirectory(prefix="flwr-home-")
QUIET = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
}
os.environ.update(QUIET, FLWR_HOME=_HOME.name)  # Flower reads these as it is imported

from flwr.app import Context, Error, Message, RecordDict  # noqa: E402
from flwr.common.serde import message_from_proto, message_to_proto  # noqa: E402
from flwr.serverapp import Grid  # noqa: E402
from flwr.supercore.run import Run  # noqa: E402
from flwr.supercore.task_identity import TaskIdentity  # noqa: E402

from veilsum.crypto.identity import Identity  # noqa: E402
from veilsum.federation.file import save_federation  # noqa: E402
from veilsum.federation.keyfiles import save_identity  # noqa: E402
from veilsum.federation.roster import Federation, Party  # noqa: E402
from veilsum.flower import SecureGrid  # noqa: E402
from veilsum.links.flower import FlowerLink  # noqa: E402
from veilsum.links.flower_envelope import answer  # noqa: E402

RUN_ID = 7
TaskIdentity.run_id, TaskIdentity.node_id, TaskIdentity.task_id = RUN_ID, 1, 1


def over_the_wire(message):
    return message_from_proto(message_to_proto(message))


class MemoryGrid(Grid):
    """`nodes` maps a node id to a function from a message to its reply, or to None for silence.

    As on a real node, the text of an exception goes back to the server. All traffic is kept,
    unless `kept` limits how many messages are.
    """

    def __init__(self, nodes, kept=None):
        self.nodes = dict(nodes)
        self.sent, self.received = deque(maxlen=kept), deque(maxlen=kept)
        self.exchanges = 0
        self._ids = count(1)
        self._queue, self._replies = [], {}

    def set_run(self, run):
        raise NotImplementedError

    @property
    def run(self):
        return Run.create_empty(RUN_ID)

    def create_message(self, content, message_type, dst_node_id, group_id, ttl=None):
        return Message(content, dst_node_id, message_type, group_id=group_id, ttl=ttl)

    def get_node_ids(self):
        return list(self.nodes)

    def push_messages(self, messages):
        ids = []
        for message in messages:
            message.metadata.__dict__["_message_id"] = str(next(self._ids))
            if message.metadata.dst_node_id in self.nodes:
                self._queue.append(over_the_wire(message))
                self.sent.append(message)
                ids.append(message.metadata.message_id)
        return ids

    def pull_messages(self, message_ids):
        queue, self._queue = self._queue, []
        self.exchanges += bool(queue)
        for message in queue:
            try:
                reply = self.nodes[message.metadata.dst_node_id](message)
            except Exception as error:
                reply = Message(Error(2, f"{type(error)}:<'{error}'>"), reply_to=message)
            if reply is not None:
                self.received.append(reply)
                self._replies[message.metadata.message_id] = over_the_wire(reply)
        return [self._replies.pop(key) for key in message_ids if key in self._replies]

    def send_and_receive(self, messages, *, timeout=None):
        return self.pull_messages(self.push_messages(messages))


def bare_node(federation, identity, handle, certificate=None):
    """A node that hands each packet to `handle`, with no app behind it."""

    def respond(call):
        return call.deliver(handle)

    return lambda message: answer(message, federation, identity, respond, certificate)


@contextmanager
def flower_link(federation, server_identity, handlers, identities, certificates=None):
    """A link to a node for each of `handlers`. One that raises is a dropout."""
    certificates = certificates or {}
    nodes = {
        node: bare_node(federation, identities[name], handle, certificates.get(name))
        for node, (name, handle) in enumerate(handlers.items(), 100)
    }
    link = FlowerLink(MemoryGrid(nodes, kept=0), federation, server_identity, timeout=5)
    link.gather()
    yield link
    link.flush()


class Deployment:
    """Key files and a federation file in `folder`, and a node that runs `app` for each party.

    Members are "m0", "m1" and so on, at nodes 100, 101 and so on. The key centre is at node 99.
    """

    def __init__(self, folder, app, members=4, **policy):
        self.folder, self.app = folder, app
        roles = {"server": "server", **{f"m{index}": "member" for index in range(members)}}
        if policy.get("protocol") == "verifiable":
            roles["centre"] = "key-centre"
        identities = [Identity.generate(name) for name in roles]
        for identity in identities:
            save_identity(identity, folder / f"{identity.name}.key")
        self.federation = Federation([Party.of(i, roles[i.name]) for i in identities], **policy)
        save_federation(self.federation, folder / "federation.toml")
        self.contexts, self.grid = {}, MemoryGrid({})
        for index in range(members):
            self.add_node(100 + index, f"m{index}", **{"partition-id": index})
        if "centre" in roles:
            self.add_node(99, "centre")

    def add_node(self, node, name, **node_config):
        files = {"federation": "federation.toml", "key": f"{name}.key"}
        config = {f"veilsum-{key}": str(self.folder / file) for key, file in files.items()}
        self.contexts[node] = Context(RUN_ID, node, config | node_config, RecordDict(), {})
        self.grid.nodes[node] = lambda message: self.app(message, self.contexts[node])

    def secure_grid(self, **options):
        files = self.folder / "federation.toml", self.folder / "server.key"
        return SecureGrid(self.grid, *files, **options)

    def heard_by_server(self):
        return b"".join(message_to_proto(m).SerializeToString() for m in self.grid.received)
