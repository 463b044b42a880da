"""One secure sum, in one call."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any, Unpack

from veilsum.errors import InputError, PolicyError
from veilsum.federation.policy import Settings
from veilsum.simulation.arguments import as_list
from veilsum.simulation.simulation import Simulation


def secure_mean(
    updates: Sequence[Any], weights: Sequence[float] | None = None, **policy: Unpack[Settings]
) -> Any:
    """The weighted mean, shaped like an update. Raises rather than leave a member out."""
    updates = as_list(updates, "updates")
    result = _everyone(updates, policy).round(updates, weights)
    for index, reason in result.excluded.items():
        raise InputError(f"member {index}: {reason}")
    return result.mean


def secure_sum(values: Sequence[Any], max_value: int, **policy: Unpack[Settings]) -> Any:
    """The exact sum of integer arrays, as int64. No value may pass `max_value` in magnitude."""
    if not isinstance(max_value, Integral) or max_value < 0:
        raise InputError(f"max_value={max_value!r} must be a whole number, and not negative")
    if policy.get("protocol") == "verifiable" and policy.get("clip_norm") is None:
        policy["clip_norm"] = 1.0  # the proved bound of an exact sum follows from max_value alone
    values = as_list(values, "values")
    return _everyone(values, policy).sum(values, int(max_value))


def _everyone(updates: Sequence[Any], policy: Settings) -> Simulation:
    if "members" in policy:
        raise PolicyError("members is not a policy keyword: there is one for each update")
    if policy.get("keep_best") is not None or policy.get("cohort") not in (None, len(updates)):
        raise PolicyError("keep_best and cohort leave members out: use Simulation for them")
    simulation = Simulation(len(updates), **policy)
    simulation.server.wind_down()
    return simulation
