"""The survey: the cohort's largest magnitude per tensor, to a power of two, and nothing more.

A member fills each rung of a ladder that its tensor exceeds with a random field element. In the
sum, a rung is zero if nobody exceeds it and uniform otherwise, so it does not show how many do.
An exponent e says that magnitudes are below 2^e.
"""

import math
from dataclasses import dataclass

import numpy as np

from veilsum.arrays import Array, Elements, Floats
from veilsum.crypto import field
from veilsum.encoding.layout import Layout

ALL_ZERO = -(1 << 15)
"""The exponent of a tensor of zeros, and the lowest rung of every ladder."""
_WINDOW = np.arange(-22, 10)
WINDOW_RUNGS = len(_WINDOW)
# float32 times any weight, octave by octave. Beyond it, float64's second limb has bits to spare.
_FLOAT32_RANGE = np.arange(-210, 192)
_FLOAT64_RANGE = np.concatenate(
    [np.arange(-1138, -210, 8), _FLOAT32_RANGE, np.arange(192, 1096, 8)]
)


def exponents_of(peaks: Floats, weight: float) -> Array:
    """The exponents of `weight * peaks`, which may themselves be out of float64's range."""
    peak_fraction, peak_exponent = np.frexp(peaks)
    weight_fraction, weight_exponent = math.frexp(weight)
    fraction, carry = np.frexp(peak_fraction * weight_fraction)
    return np.where(fraction == 0, ALL_ZERO, peak_exponent + weight_exponent + carry)


@dataclass(frozen=True)
class Ladder:
    rungs: Array
    """A row of rising exponents per tensor."""

    @classmethod
    def full(cls, layout: Layout) -> "Ladder":
        wide = any(tensor.dtype == "float64" for tensor in layout.tensors)
        row = np.concatenate([[ALL_ZERO], _FLOAT64_RANGE if wide else _FLOAT32_RANGE])
        return cls(np.broadcast_to(row, (len(layout.tensors), len(row))))

    @classmethod
    def around(cls, exponents: Array) -> "Ladder":
        rungs = exponents[:, None] + _WINDOW
        rungs[:, 0] = ALL_ZERO
        return cls(rungs)

    def fill(self, exponents: Array) -> Elements:
        exceeded = (exponents[:, None] > self.rungs).ravel()
        return np.multiply(field.random(exceeded.size), exceeded)

    def read(self, sums: Elements) -> tuple[Array, bool]:
        """The cohort's exponents, and whether every tensor that is not zero lay on the ladder."""
        filled = sums.reshape(self.rungs.shape) != 0
        top = filled.shape[1]
        height = np.where(filled.any(axis=1), top - filled[:, ::-1].argmax(axis=1), 0)
        exponents = self.rungs[np.arange(len(height)), np.minimum(height, top - 1)]
        return exponents, not ((height == 1) | (height == top)).any()
