"""From a party's state as an earlier release stored it, to today's fields."""

from typing import Any

import msgspec


def upgraded(kind: str, version: int, header: bytes) -> bytes:
    """Format 2 changed where bulk data lies, and no field."""
    if version >= 3 or kind not in _TO_FORMAT_3:
        return header
    saved = msgspec.msgpack.decode(header)
    _TO_FORMAT_3[kind](saved["state"])
    return msgspec.msgpack.encode(saved)


def _member_to_3(state: dict[str, Any]) -> None:
    # An unused key set has no escrow. The server asks for a new one whenever it starts.
    state["peer"]["prepared"] = None


def _server_to_3(state: dict[str, Any]) -> None:
    if state["last"] is not None and state["last"]["type"] == "Release":
        state["last"]["tags"] = [state["last"].pop("tag")]


def _centre_to_3(state: dict[str, Any]) -> None:
    for held in state["ledger"]["held"].values():
        held["tags"] = [held.pop("tag")]


_TO_FORMAT_3 = {
    "member state": _member_to_3,
    "server state": _server_to_3,
    "key-centre state": _centre_to_3,
}
