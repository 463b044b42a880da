import time

import pytest
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.common.serde import message_to_proto
from support.flower_grid import MemoryGrid, bare_node, over_the_wire

from veilsum.crypto.identity import Identity
from veilsum.errors import Forged, MalformedMessage
from veilsum.federation.roster import Federation, Party
from veilsum.links import flower_envelope as envelope
from veilsum.links.channel import Channel
from veilsum.links.flower import FlowerLink
from veilsum.wire import codec
from veilsum.wire.blob import CHUNK_BYTES, Blob
from veilsum.wire.codec import Packet
from veilsum.wire.link import Missing

NAMES = ("a", "b", "c")


class Setting:
    """Three nodes that echo, and remember each call."""

    def __init__(self):
        self.identities = {name: Identity.generate(name) for name in (*NAMES, "server", "admitter")}
        parties = [Party.of(i, "member" if n in NAMES else n) for n, i in self.identities.items()]
        self.federation = Federation(parties)
        self.calls = {name: [] for name in NAMES}
        self.grid = MemoryGrid({node: self.node(name) for node, name in enumerate(NAMES, 10)})
        self.link = FlowerLink(self.grid, self.federation, self.identities["server"], timeout=0.05)

    def node(self, name):
        def respond(call):
            self.calls[name].append(call)
            return call.request or envelope.NOTHING

        identity = self.identities[name]
        return lambda message: envelope.answer(message, self.federation, identity, respond)

    def ask(self, *names, request=None):
        return dict(self.link.exchange(dict.fromkeys(names, request or Packet(b"question"))))


@pytest.fixture
def setting():
    return Setting()


@pytest.fixture
def met(setting):
    setting.link.gather()
    return setting


def test_the_greeting_carries_the_briefing_and_the_first_request(setting):
    setting.link.invite([10, 11], Packet(b"briefing"))
    replies = setting.link.gather(request=Packet(b"first"))
    assert replies == {"a": Packet(b"first"), "b": Packet(b"first")}
    assert setting.grid.exchanges == 1
    assert setting.link.names == {10: "a", 11: "b", 12: "c"}
    setting.ask("a", "c")
    assert [call.briefing for call in setting.calls["a"]] == [Packet(b"briefing"), None]
    assert [call.briefing for call in setting.calls["c"]] == [None, None]
    assert setting.calls["c"][0].request is None


def test_a_packet_of_several_chunks_arrives_whole(met):
    request = Packet(b"large", (Blob(bytes(range(256)) * (CHUNK_BYTES // 100)),))
    assert met.ask("a", request=request) == {"a": request}


def test_notices_ride_in_order_with_the_next_request(met):
    met.link.post({"a": Packet(b"one")})
    met.link.post({"a": Packet(b"two", (Blob(b"bulk"),))})
    met.ask("a")
    met.ask("a")
    assert met.grid.exchanges == 3
    assert met.calls["a"][1].notices == [Packet(b"one"), Packet(b"two", (Blob(b"bulk"),))]
    assert met.calls["a"][2].notices == []


def test_only_the_latest_notices_are_kept_and_flush_delivers_them(met):
    notices = [Packet(bytes([index])) for index in range(50)]
    for notice in notices:
        met.link.post({"a": notice})
    met.link.flush()
    assert met.calls["a"][-1].notices == notices[-envelope.MAX_NOTICES :]
    assert len(met.calls["b"]) == 1


def test_the_superlink_reads_nothing(met):
    met.link.invite(briefing=Packet(b"MARKER briefing"))
    met.link.post({"a": Packet(b"MARKER notice")})
    assert met.ask("a", request=Packet(b"MARKER request")) == {"a": Packet(b"MARKER request")}
    for message in [*met.grid.sent, *met.grid.received]:
        assert b"MARKER" not in message_to_proto(message).SerializeToString()


def test_a_silent_node_times_out_and_is_absent_until_it_answers(met):
    working, met.grid.nodes[10] = met.grid.nodes[10], lambda message: None
    assert met.ask("a", "b")["a"] == Missing("timed out after 0.05 s")
    assert set(met.link.present()) == {"b", "c"}
    assert met.ask("a") == {"a": Missing("disconnected")}
    met.grid.nodes[10] = working
    time.sleep(0.06)
    met.link.gather(needed=3)
    assert set(met.link.present()) == set(NAMES)


def test_an_absent_node_is_not_waited_for_while_enough_are_at_hand(met):
    met.grid.nodes[10] = lambda message: None
    met.ask("a")
    met.link.timeout = None
    met.link.gather(needed=2)
    assert set(met.link.present()) == {"b", "c"}


def test_a_node_that_left_or_came_back_under_a_new_id(met):
    met.grid.nodes[20] = met.grid.nodes.pop(10)
    assert met.ask("a") == {"a": Missing("disconnected")}
    met.link.gather()
    assert met.link.names == {20: "a", 11: "b", 12: "c"}
    assert met.ask("a") == {"a": Packet(b"question")}


def test_an_exchange_left_half_read_does_not_spill_into_the_next(met):
    working, met.grid.nodes[11] = met.grid.nodes[11], lambda message: None
    next(met.link.exchange(dict.fromkeys("ab", Packet(b"old"))))
    met.grid.nodes[11] = working
    assert list(met.link.exchange({"c": Packet(b"new")})) == [("c", Packet(b"new"))]


def test_a_node_cannot_take_a_members_name(setting):
    claim = ConfigRecord({"party": codec.encode(envelope.Sender("a", None)).header})

    def claims_to_be_a(message):
        reply = setting.node("c")(message)
        reply.content[envelope.SENDER] = claim
        return reply

    setting.grid.nodes[12] = claims_to_be_a
    setting.link.gather()
    assert setting.link.names == {10: "a", 11: "b"}
    assert "not believed" in setting.link.absent[12]


def test_an_old_reply_does_not_answer_a_new_request(met):
    met.ask("a")
    old = met.grid.received[-1].content
    met.grid.nodes[10] = lambda message: Message(old, reply_to=message)
    assert "not believed" in met.ask("a")["a"].reason


def test_a_node_without_the_mod_is_named(setting):
    setting.grid.nodes[12] = lambda message: Message(RecordDict(), reply_to=message)
    setting.link.gather()
    assert "lacks secure_mod" in setting.link.absent[12]


def test_only_the_rosters_server_is_answered(setting):
    link = FlowerLink(setting.grid, setting.federation, Identity.generate("server"))
    assert link.gather(request=Packet(b"question")) == {}
    assert setting.calls == {name: [] for name in NAMES}


def test_a_changed_briefing_is_refused(met):
    met.link.invite(briefing=Packet(b"briefing"))
    met.ask("a")
    message = over_the_wire(met.grid.sent[-1])
    (data,) = envelope.chunks_in(message.content, envelope.BRIEFING)
    message.content[envelope.BRIEFING] = envelope.as_record([data[:-1] + bytes([data[-1] ^ 1])])
    with pytest.raises(Forged, match="briefing"):
        met.node("a")(message)


def test_a_call_with_no_box_is_malformed(setting):
    message = Message(RecordDict({envelope.BOX: ConfigRecord({"x": 1})}), 10, "train")
    with pytest.raises(MalformedMessage):
        setting.node("a")(message)


@pytest.mark.parametrize("fault", [None, "expired", "another name", "no certificate"])
def test_a_member_enrolled_by_certificate_is_found(setting, fault):
    newcomer = Identity.generate("d")
    party = Party.of(Identity("e", newcomer.seed) if fault == "another name" else newcomer)
    expires = int(time.time()) + (-1 if fault == "expired" else 1000)
    certificate = setting.federation.certify(setting.identities["admitter"], party, expires)
    shown = None if fault == "no certificate" else certificate
    setting.grid.nodes[13] = bare_node(setting.federation, newcomer, lambda packet: packet, shown)
    replies = setting.link.gather(request=Packet(b"first"))
    assert set(replies) == ({*NAMES} if fault else {*NAMES, "d"})
    reasons = {"expired": "expired", "another name": "is for 'e'", "no certificate": "not address"}
    assert reasons.get(fault, "none") in setting.link.absent.get(13, "none")


def test_a_call_whose_notices_run_past_its_end_is_malformed(setting):
    notice = Blob(bytes(Packet(b"notice")))
    call = codec.encode(envelope._Envelope(None, (len(notice) + 1,), notice))
    box = Channel(setting.identities["server"], setting.federation.parties["a"]).seal(call)
    with pytest.raises(MalformedMessage, match="a call is cut short"):
        setting.node("a")(Message(RecordDict({envelope.BOX: envelope.as_record(box)}), 10, "train"))
