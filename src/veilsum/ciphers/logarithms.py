"""Small multiples of the curve's base point, and the way back from a point to its multiple.

A table holds x*G for x from 0 to its reach. Since -P differs from P only in the top bit, it serves
negative x too. Beyond its reach, Shanks's giant steps move a point into it.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence

import numpy as np
import platformdirs

from veilsum import cores
from veilsum.arrays import Array, Buffer, Words
from veilsum.crypto import curve
from veilsum.errors import StorageError
from veilsum.wire.files import read_record, write_record

_KIND, _VERSION = "logarithms", 1
_LARGEST_REACH = 1 << 19
_SIGN = np.uint64(1 << 63)
_POINTS_PER_THREAD = 64
_ADDITIONS_PER_THREAD = 1 << 14


def as_points(data: Buffer) -> Array:
    """Points as rows of four little-endian words."""
    return np.frombuffer(data, "<u8").reshape(-1, 4)


def map_points(work: Callable[..., bytes], *columns: Array) -> Array:
    """`work` on each row of the columns, on all cores. A point is passed as its 32 bytes."""
    out = np.empty((len(columns[0]), 4), "<u8")

    def run(rows: Sequence[int]) -> None:
        for start in rows[::4096]:
            part = slice(start, min(start + 4096, rows[-1] + 1))
            plain = (c[part].view("V32")[:, 0] if c.ndim == 2 else c[part] for c in columns)
            out[part] = as_points(b"".join(map(work, *(column.tolist() for column in plain))))

    cores.spread(run, range(len(out)), least=_POINTS_PER_THREAD)
    return out


def _walk(start: bytes, step: int, count: int) -> bytearray:
    """`count` points from `start` on, each `step*G` past the last."""
    stride, points = curve.times_base(step), bytearray(start)
    for _ in range(count - 1):
        start = curve.add(start, stride)
        points += start
    return points


def _count_up(multiples: Sequence[int]) -> bytearray:
    return _walk(curve.times_base(multiples[0]), 1, len(multiples))


def _load_or_build(reach: int) -> bytes:
    path = platformdirs.user_cache_path("veilsum") / f"{_KIND}-v{_VERSION}-{reach}.bin"
    with contextlib.suppress(OSError, StorageError):
        body = read_record(path, _KIND, _VERSION)
        if len(body) == (reach + 1) * curve.POINT_BYTES:
            return body
    body = b"".join(cores.spread(_count_up, range(reach + 1), least=_ADDITIONS_PER_THREAD))
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_record(path, _KIND, _VERSION, body)
    return body


class Table:
    def __init__(self, reach: int) -> None:
        self._reach = reach
        self._points = as_points(_load_or_build(reach))
        self._order = np.argsort(self._points[:, 0]).astype(np.int32)
        self._first_words = self._points[self._order, 0]

    def multiples(self, values: Words) -> Array:
        """x*G for each x."""
        magnitudes = np.abs(values.astype(np.int64))
        points: Array = self._points[np.minimum(magnitudes, self._reach)]
        points[values < 0, 3] ^= _SIGN
        far = magnitudes > self._reach
        points[far] = map_points(curve.times_base, values[far])
        return points

    def _look_up(self, points: Array) -> tuple[Array, Array]:
        """Which points are in the table, and their logarithms if so."""
        places = np.searchsorted(self._first_words, points[:, 0]).clip(max=self._reach)
        magnitudes = self._order[places]
        difference = points ^ self._points[magnitudes]
        negative = difference[:, 3] == _SIGN
        difference[negative, 3] = 0
        return ~difference.any(axis=1), np.where(negative, -magnitudes, magnitudes)

    def _centres(self, largest: int) -> range:
        """The giant steps: each x up to `largest` in magnitude is within reach of one."""
        stride = 2 * self._reach
        last = (largest + self._reach - 1) // stride * stride
        return range(-last, last + 1, stride)

    def logarithms(self, points: Array, bits: int) -> Words | None:
        """The x of each x*G, or None unless all of them fit `bits` signed bits."""
        limit = 1 << bits - 1
        values = np.full(len(points), limit, np.int32)
        pending = np.arange(len(points))
        for centre in sorted(self._centres(limit), key=abs):
            moved = points[pending]
            if centre:
                moved = map_points(functools.partial(curve.add, curve.times_base(-centre)), moved)
            found, near = self._look_up(moved)
            values[pending[found]] = centre + near[found]
            pending = pending[~found]
        return values if ((-limit <= values) & (values < limit)).all() else None

    def secret_logarithm(self, point: bytes, largest: int) -> int | None:
        """The x of x*G, or None if `|x| > largest`. It takes every giant step, whatever x is."""
        centres = self._centres(largest)
        first = curve.add(point, curve.times_base(-centres.start))
        found, near = self._look_up(as_points(_walk(first, -centres.step, len(centres))))
        values = (near + centres)[found].tolist()
        return values[0] if values and abs(values[0]) <= largest else None


_table = functools.cache(Table)


def table_for(bits: int) -> Table:
    return _table(min(1 << bits - 1, _LARGEST_REACH))
