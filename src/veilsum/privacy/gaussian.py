"""An exact, vectorised sampler of the discrete Gaussian:

    P(x) is proportional to f(x) = exp(-x^2 / (2 sigma^2)), for integers |x| <= cut.

It is rejection sampling under a staircase. Sixteen random bits pick a slot, which names a stair
of `width` integers, and `x` is drawn evenly from that stair. Think of a stair's slots as stacked,
each one unit high, up to the curve `scale * width * f(x)`. Most lie wholly under it, and keep any
`x`. In the few that it crosses, `x` is kept if a random level between them is under the curve. One
slot stands for all that lies past the last stairs.

Floating point settles a draw only where its error, under 1e-12, cannot change the verdict. The
others, a few in a billion, draw more bits and compute more digits until it is certain. So no
rounding error reaches the distribution.
"""

import functools
import math
import secrets
from collections.abc import Sequence
from decimal import MIN_EMIN, Context
from fractions import Fraction

import numpy as np

from veilsum import cores, memory
from veilsum.arrays import Array, Floats, Words
from veilsum.crypto.streams import Stream, fresh_key
from veilsum.privacy.calibration import NoisePlan

_SLOTS = 1 << 16
_FAR_SLOT = _SLOTS - 1
_COIN_BITS = 32
_STAIRS_PER_SIGMA = 64
_SIGMAS_WITH_STAIRS = 6
_MARGIN = 1e-9
_DRAWS = 1 << 17
_WORDS_PER_THREAD = 1 << 20


def add_noise(words: Words, plan: NoisePlan) -> None:
    """Add fresh, secret noise to each of a flat array's words, in place."""
    staircase = _staircase(plan.sigma, plan.cut)

    def add_to_run(places: Sequence[int]) -> None:
        staircase.add_to(words[places[0] : places[-1] + 1])

    if len(words):
        cores.spread(add_to_run, range(len(words)), least=_WORDS_PER_THREAD)


class _Staircase:
    def __init__(self, sigma: float, cut: int) -> None:
        self._sigma, self._cut = sigma, cut
        self._width = width = 1 << int(sigma / _STAIRS_PER_SIGMA).bit_length()
        self._edge = width * math.ceil(_SIGMAS_WITH_STAIRS * sigma / width)
        first = np.arange(-self._edge, self._edge, width)
        last = first + width - 1
        nearest, farthest = np.minimum(abs(first), abs(last)), np.maximum(abs(first), abs(last))
        areas = self._height(nearest) * width * (1 + _MARGIN)
        self._scale = float((_FAR_SLOT - len(first) - 1) / areas.sum())
        covering = (self._scale * areas).astype(np.int64) + 1
        under = (self._scale * self._height(farthest) * width * (1 - _MARGIN)).astype(np.int64)
        crossed = covering - under
        self._sure_slots = int(under.sum())

        def by_slot(values: Array, dtype: type[np.generic], spare: float) -> Array:
            """The slots under the curve come first, so one comparison tells them apart."""
            table = np.full(_SLOTS, spare, dtype)
            table[: covering.sum()] = np.repeat(np.tile(values, 2), np.append(under, crossed))
            return table

        self._first = by_slot(first, np.int32, 0)
        # A spare slot lies above the curve everywhere.
        self._under = by_slot(under, np.float64, 2 * _SLOTS)
        self._crossed = by_slot(crossed, np.float64, 1)
        self._under[_FAR_SLOT] = 0

    def add_to(self, words: Words) -> None:
        while len(words):
            noise = self._draw(min(_DRAWS, len(words) + len(words) // 16 + 4))[: len(words)]
            words[: len(noise)] += noise
            words = words[len(noise) :]

    def _height(self, values: Array) -> Floats:
        return np.where(abs(values) <= self._cut, np.exp(-0.5 * (values / self._sigma) ** 2), 0.0)

    def _draw(self, count: int) -> Array:
        """Of `count` proposals, those that are kept."""
        slots, offsets = _random(count, np.uint16), _random(count, np.int32)
        doubtful = np.flatnonzero(slots >= self._sure_slots)
        indices, values = memory.empty(count, np.intp), memory.empty(count, np.int32)
        indices[:] = slots
        self._first.take(indices, out=values, mode="wrap")
        offsets &= self._width - 1
        values += offsets
        values[doubtful], kept = self._judge(
            values[doubtful].astype(np.int64), indices[doubtful], _random(len(doubtful), np.uint32)
        )
        return _without(values, doubtful[~kept])

    def _judge(self, values: Array, slots: Array, coins: Array) -> tuple[Array, Array]:
        widths = np.full(len(values), float(self._width))
        for index in np.flatnonzero(slots == _FAR_SLOT):
            values[index], widths[index] = self._propose_far()
        under, crossed = self._under.take(slots), self._crossed.take(slots)
        # The level is `step` wide until more bits are drawn. Both its ends are exact in float64.
        step = crossed / (1 << _COIN_BITS)
        level, curve = under + step * coins, self._scale * widths * self._height(values)
        kept = level + step <= curve * (1 - _MARGIN)
        possible = (abs(values) <= self._cut) & (level <= curve * (1 + _MARGIN))
        for index in np.flatnonzero(possible & ~kept):
            kept[index] = _falls_below(
                int(coins[index]),
                Fraction(self._scale) * int(widths[index]) / int(crossed[index]),
                (int(values[index]) / Fraction(self._sigma)) ** 2 / 2,
                Fraction(int(under[index]), int(crossed[index])),
            )
        return values, kept

    def _propose_far(self) -> tuple[int, int]:
        """A value past the stairs, and the inverse of its chance, which halves with each sigma."""
        stride, strides = math.ceil(self._sigma), 0
        while secrets.randbits(1):
            strides += 1
        value = self._edge + strides * stride + secrets.randbelow(stride)
        return (value if secrets.randbits(1) else -1 - value), stride << strides + 2


_staircase = functools.lru_cache(maxsize=4)(_Staircase)


def _random(count: int, dtype: type[np.generic]) -> Array:
    return Stream(fresh_key()).read(count, dtype)


def _without(values: Array, places: Array) -> Array:
    """The last values move into the sorted `places`, which spares a pass over all the others."""
    length = len(values) - len(places)
    holes = places[places < length]
    values[holes] = np.delete(values[length:], places[len(holes) :] - length)
    return values[:length]


def _falls_below(coin: int, factor: Fraction, exponent: Fraction, floor: Fraction) -> bool:
    """Whether `floor + u < factor * exp(-exponent)`, for a uniform u that starts with `coin`."""
    bits, digits = _COIN_BITS, 0
    while True:
        coin, bits, digits = coin << 64 | secrets.randbits(64), bits + 64, digits + 30
        context = Context(prec=digits, Emin=MIN_EMIN)
        power = context.exp(context.divide(-exponent.numerator, exponent.denominator))
        bar = factor * Fraction(power) * (1 << bits)
        error = bar * (math.ceil(exponent) + 2) / 10 ** (digits - 1)
        bar -= floor * (1 << bits)
        if coin + 1 <= bar - error:
            return True
        if coin >= bar + error:
            return False
