"""Members' and servers' states, privacy accounts and checkpoints, as an earlier run stored them."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from support.stored import POLICIES, consortium

from veilsum import StorageError
from veilsum.protocols.contract import Seat
from veilsum.roles import checkpoints
from veilsum.roles.ledger import Ledger
from veilsum.roles.messages import Checkpoint, Restore
from veilsum.roles.store import VERSION
from veilsum.wire import codec

FORMATS = Path(__file__).parents[1] / "formats"


@pytest.fixture(params=range(1, VERSION + 1))
def samples(request):
    return FORMATS / f"states-{request.param}"


def copy_of(samples, name, tmp_path):
    return Path(shutil.copytree(samples / name, tmp_path / name))


@pytest.mark.parametrize("name", POLICIES)
def test_a_stored_run_opens_and_carries_on(samples, name, tmp_path):
    group = consortium(copy_of(samples, name, tmp_path), name)
    member = group.members()["m0"]
    assert member.trained().steps == 2
    if name == "private":
        assert member.state.account.uploads == 3
        assert 30 < member.epsilon < 50
    if name == "multikey":
        target = np.mean([group.trainers[member].target for member in group.members()], axis=0)
        assert np.allclose(member.trained().model["w"], 0.25 + 0.75 * target, 0, 1e-6)
    assert next(group.rounds).steps == 3


def test_a_key_set_from_before_escrow_is_never_used(tmp_path):
    """It held public keys where today's holds secret seeds."""
    for version, kept in ((2, False), (3, True)):
        folder = copy_of(FORMATS / f"states-{version}", "masking", tmp_path / str(version))
        peer = consortium(folder, "masking").members()["m0"].state.peer
        assert (peer.prepared is not None) == kept
        assert peer.joined.signed == ("m0", "m1", "m2")


@pytest.mark.parametrize("name", POLICIES)
def test_a_stored_checkpoint_restores(samples, name, tmp_path):
    group = consortium(copy_of(samples, name, tmp_path), name)
    packet = codec.Packet.parse((samples / name / "checkpoint").read_bytes())
    state = group.members()["m0"].state
    seats = [
        Seat(group.federation, group.identities[member], group.federation.members, state.secret.key)
        for member in ("m0", "m1")
    ]
    vouchers = {s.identity.name: checkpoints.vouch(s, state.ledger.head()) for s in seats}
    request = Restore(codec.decode(packet, Checkpoint), vouchers)
    assert checkpoints.restore(seats[0], Ledger(), request).steps == 2


def newer(path):
    path.write_bytes(path.read_bytes().replace(b" 1\n", b" 99\n", 1))


def flip(path):
    data = bytearray(path.read_bytes())
    data[-1] ^= 1
    path.write_bytes(data)


def model_file(folder):
    return max(folder.glob("*.bulk"), key=lambda path: path.stat().st_size)


@pytest.mark.parametrize("party", ["m0", "server"])
@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda folder: newer(folder / "state"), "has format 99.*upgrade veilsum"),
        (lambda folder: flip(folder / "state"), "checksum"),
        (lambda folder: (folder / "state").write_bytes(b""), "damaged"),
        (lambda folder: flip(model_file(folder)), "missing or damaged"),
        (lambda folder: model_file(folder).unlink(), "missing or damaged"),
    ],
)
def test_a_damaged_or_newer_state_is_named_and_left_alone(tmp_path, party, damage, cause):
    folder = copy_of(FORMATS / "states-1", "masking", tmp_path)
    damage(folder / party)
    before = {path: path.read_bytes() for path in (folder / party).iterdir()}
    with pytest.raises(StorageError, match=cause):
        consortium(folder, "masking")
    assert {path: path.read_bytes() for path in before} == before
