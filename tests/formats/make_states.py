"""Writes the sample states in the present format. An earlier format's folder never changes.

PYTHONPATH=tests python tests/formats/make_states.py
"""

import shutil
from pathlib import Path

from support.stored import POLICIES, consortium

from veilsum.protocols.peer.messages import Reveal
from veilsum.roles.member import Member
from veilsum.roles.messages import Fetch
from veilsum.roles.store import VERSION
from veilsum.wire.courier import address, read_request

FOLDER = Path(__file__).parent / f"states-{VERSION}"


def write(name):
    """Two steps of training, and a crash in the middle of the third."""
    shutil.rmtree(FOLDER / name, ignore_errors=True)
    group = consortium(FOLDER / name, name)
    while next(group.rounds).steps < 2:
        pass
    fingerprint, deliver = group.federation.fingerprint, group.link._deliver
    checkpoint = deliver("m0", address(fingerprint, Fetch()))
    (FOLDER / name / "checkpoint").write_bytes(bytes(checkpoint))

    def crash(party, packet):
        if party == "centre":
            raise KeyboardInterrupt
        if isinstance(read_request(fingerprint, packet, Member.requests), Reveal):
            raise KeyboardInterrupt
        return deliver(party, packet)

    group.link._deliver = crash
    try:
        next(group.rounds)
    except KeyboardInterrupt:
        group.close()
    for lock in FOLDER.rglob("lock"):
        lock.unlink()


if __name__ == "__main__":
    for name in POLICIES:
        write(name)
