"""Who takes part: the parties, admitters' certificates, and the federation that binds them."""

import math
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext, suppress
from functools import cached_property
from typing import Literal, Unpack

from veilsum.crypto.hashing import digest
from veilsum.crypto.identity import Identity, is_usable, verify
from veilsum.errors import Forged, InputError, PolicyError
from veilsum.federation.policy import Policy, Settings
from veilsum.wire.codec import Count, Digest, Name, Record, Signature

Role = Literal["member", "server", "key-centre", "admitter"]
MAX_ROSTER = 10_000


class Party(Record, frozen=True):
    name: Name
    role: Role
    signing_key: Digest
    encryption_key: Digest
    weight: float = 1.0
    """Counts only under `"verifiable"`, where a member may not claim its own."""

    @classmethod
    def of(cls, identity: Identity, role: Role = "member", weight: float = 1.0) -> "Party":
        return cls(identity.name, role, identity.signing_key, identity.encryption_key, weight)

    def __repr__(self) -> str:
        return f"Party({self.name!r}, {self.role!r})"


class Certificate(Record, frozen=True):
    """An admitter's word that enrols a member in one run, until `expires` (Unix seconds)."""

    member: Party
    expires: Count
    admitter: Name
    signature: Signature


class Federation:
    """The policy and the roster. Each party holds its own copy.

    `run` names one training run, and stays the same when members are admitted or removed.
    `task` is what members train, as plain text settings that they all must share.
    """

    def __init__(
        self,
        parties: Sequence[Party],
        *,
        run: str | None = None,
        task: dict[str, str] | None = None,
        **settings: Unpack[Settings],
    ) -> None:
        self.run = os.urandom(16).hex() if run is None else run
        self._checked: set[Certificate] = set()
        self.task = dict(task or {})
        self.parties = {party.name: party for party in sorted(parties, key=lambda p: p.name)}
        self.members = {n: party for n, party in self.parties.items() if party.role == "member"}
        problems = list(_roster_problems(parties))
        try:
            self.policy = Policy(len(self.members), open_roster=self.has("admitter"), **settings)
        except PolicyError as error:
            raise PolicyError([*problems, *error.problems]) from None
        if self.policy.uses_centre != self.has("key-centre"):
            problems.append('the roster names a key centre exactly when protocol="verifiable"')
        if any(party.weight != 1 for party in parties) and (
            self.policy.private or not self.policy.uses_centre
        ):
            problems.append('roster weights need protocol="verifiable", and no noise: remove them')
        if problems:
            raise PolicyError(problems)
        self.heaviest = max((party.weight for party in self.members.values()), default=1.0)
        # A derived noise multiplier is left out, since its last bits may differ between machines.
        terms = self.policy.resolved()
        terms["noise_multiplier"] = self.policy.settings.get("noise_multiplier")
        self.fingerprint = digest(
            "federation", self.run, self.task, terms, self.policy.capacity, [*self.parties.values()]
        )

    def has(self, role: Role) -> bool:
        return any(party.role == role for party in self.parties.values())

    def sole(self, role: Literal["server", "key-centre"]) -> Party:
        return next(party for party in self.parties.values() if party.role == role)

    def check_identity(self, identity: Identity, role: Role) -> None:
        party = self.parties.get(identity.name)
        if party is None or party.role != role:
            raise InputError(f"the federation has no {role} named {identity.name!r}")
        if party.signing_key != identity.signing_key:
            raise InputError(f"the federation lists another key for {identity.name!r}")

    def certify(self, admitter: Identity, member: Party, expires: int) -> Certificate:
        self.check_identity(admitter, "admitter")
        signature = admitter.sign("certificate", self.run, member, expires)
        return Certificate(member, expires, admitter.name, signature)

    def check_certificate(self, certificate: Certificate, now: float) -> Party:
        """The member that it enrols, or `Forged`."""
        if certificate.expires <= now:
            raise Forged(f"the certificate of {certificate.member.name!r} has expired")
        if certificate not in self._checked:
            self._check_issue(certificate)
            self._checked.add(certificate)
        return certificate.member

    def _check_issue(self, certificate: Certificate) -> None:
        member, admitter = certificate.member, self.parties.get(certificate.admitter)
        if admitter is None or admitter.role != "admitter":
            raise Forged(f"{certificate.admitter!r} is not an admitter of this federation")
        signed = (self.run, member, certificate.expires)
        verify(admitter.signing_key, certificate.signature, "certificate", *signed)
        if not is_usable(member.encryption_key):
            raise Forged(f"the encryption key of {member.name!r} is not usable")
        if member.role != "member" or not 0 <= member.weight <= self.heaviest:
            raise Forged("a certificate enrols only a member, no heavier than the roster's")
        if not self._taken.isdisjoint(_marks(member)):
            raise Forged(f"the certificate of {member.name!r} reuses a name or key of the roster")

    @cached_property
    def _taken(self) -> set[tuple[str, str | bytes]]:
        return {mark for party in self.parties.values() for mark in _marks(party)}

    def _standing(self, certificates: Iterable[Certificate], now: float) -> dict[str, Certificate]:
        """Those still valid. An edit of the file may have removed an admitter, or taken a name."""
        valid = {}
        for certificate in certificates:
            with suppress(Forged):
                valid[self.check_certificate(certificate, now).name] = certificate
        return valid

    def enrolled(self, certificates: Iterable[Certificate], now: float) -> dict[str, Party]:
        """The file's members, and those whose certificates are valid."""
        extra = {name: c.member for name, c in self._standing(certificates, now).items()}
        return self.members | extra if extra else self.members

    def merge_certificates(
        self,
        known: Sequence[Certificate],
        offered: Iterable[Certificate],
        now: float,
        *,
        skip_false: bool = False,
    ) -> tuple[Certificate, ...]:
        """`known` less the invalid, plus each of `offered`, which must be true and not clash."""
        held = self._standing(known, now)
        owners = {mark: c.member for c in held.values() for mark in _marks(c.member)}

        def merge(certificate: Certificate) -> None:
            earlier = held.get(certificate.member.name)
            if certificate == earlier or certificate.expires <= now:
                return
            member = self.check_certificate(certificate, now)
            if any(owners.get(mark, member) != member for mark in _marks(member)):
                raise Forged(f"the certificate of {member.name!r} reuses a name or a key")
            if earlier is None and len(held) + len(self.parties) >= MAX_ROSTER:
                raise Forged(f"the roster would pass its limit of {MAX_ROSTER} parties")
            if earlier is None or certificate.expires > earlier.expires:
                held[member.name] = certificate
                owners.update(dict.fromkeys(_marks(member), member))

        for certificate in offered:
            with suppress(Forged) if skip_false else nullcontext():
                merge(certificate)
        return tuple(held.values())


def _marks(party: Party) -> set[tuple[str, str | bytes]]:
    """What no two parties may share."""
    return {
        ("name", party.name.casefold()),
        ("signing key", party.signing_key),
        ("encryption key", party.encryption_key),
    }


def _roster_problems(parties: Sequence[Party]) -> Iterator[str]:
    if len(parties) > MAX_ROSTER:
        yield f"a roster of {len(parties)} parties is past the limit of {MAX_ROSTER}"
        return
    roles = Counter(party.role for party in parties)
    if roles["server"] != 1 or roles["key-centre"] > 1:
        yield "the roster needs exactly one server, and at most one key centre"
    for what, values in (
        ("name", [party.name.casefold() for party in parties]),
        ("signing key", [party.signing_key for party in parties]),
        ("encryption key", [party.encryption_key for party in parties]),
    ):
        counts = Counter(values)
        shared = [p.name for p, value in zip(parties, values, strict=True) if counts[value] > 1]
        if shared:
            yield f"{', '.join(shared)} share a {what}: each party needs its own"
    for party in parties:
        if not 0 < len(party.name) <= 64 or not party.name.isprintable():
            yield f"the name {party.name!r} must be 1 to 64 printable characters"
        if not is_usable(party.encryption_key):
            yield f"the encryption key of {party.name} is not a usable X25519 key"
        if not 0 <= party.weight < math.inf:
            yield f"the weight of {party.name} must be finite and not negative"
    if roles["member"] and not any(p.weight > 0 for p in parties if p.role == "member"):
        yield "all weights are 0, so there is no mean"
