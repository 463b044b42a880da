"""What a simulated round returns."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from veilsum.arrays import Array, Floats
from veilsum.encoding.layout import Layout

_PRECISION = {  # half the spacing of the values: relative, and at its least
    "float16": (2.0**-11, 2.0**-25),
    "bfloat16": (2.0**-8 + 2.0**-23, 2.0**-134),
    "float32": (2.0**-24, 2.0**-150),
    "float64": (0.0, 2.0**-1074),
}


@dataclass(frozen=True)
class Cost:
    """CPU seconds and bytes of one round. For members, the mean over those who took part."""

    member_seconds: float
    server_seconds: float
    centre_seconds: float
    upload_bytes: float
    download_bytes: float
    exchanges: int


@dataclass(frozen=True)
class Result:
    mean: Any = field(repr=False)
    """Shaped like an update."""
    included: list[int]
    excluded: dict[int, str]
    error_bound: Any = field(repr=False)
    """Shaped like an update, with a number per tensor: the most that rounding moved any value."""
    cost: Cost
    epsilon: float | None = None
    """The most that any member has spent. It protects a whole member, not a single row."""


def error_bounds(
    layout: Layout,
    means: Sequence[Array],
    base: Sequence[Array] | None,
    fixed_point: Sequence[float],
) -> list[float]:
    """Fixed point's share, plus float64's own, plus the cast to each tensor's dtype."""
    bounds = np.zeros(len(means))
    fixed = np.array(fixed_point)
    for run in layout.runs:
        filled = {i: s.start for i, s in enumerate(run.spans, run.first) if s.stop > s.start}
        tensors, starts = np.array([*filled], int), np.array([*filled.values()], int)
        relative, least = _PRECISION.get(run.dtype.name, (0.0, 0.5))
        read = peaks = _peaks(run.join(means), starts)
        if base is not None and run.dtype.name not in _PRECISION:
            read = peaks + _peaks(run.join(base), starts)  # past 2^53, reading them rounds them
        bound = fixed[tensors] + read * 2.0**-51 + np.maximum(peaks * relative, least)
        bounds[tensors] = np.nextafter(bound, np.inf)
    return list(bounds.tolist())


def _peaks(values: Array, starts: Array) -> Floats:
    if values.itemsize == 2 and values.dtype.kind not in "iu":
        values = values.astype(np.float32)  # NumPy compares these one by one
    highest, lowest = (side.reduceat(values, starts) for side in (np.maximum, np.minimum))
    return np.maximum(highest.astype(np.float64), -lowest.astype(np.float64))
