"""The scale of each tensor in one sum, and how the survey moves it."""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from veilsum.arrays import Array, Elements, Floats
from veilsum.encoding.plan import Plan
from veilsum.encoding.survey import ALL_ZERO, Ladder

_SAFE_SHIFT = 800
"""A power of two that still leaves room for a weight in float64."""
_FLOAT32_OCTAVES = 126


@dataclass(frozen=True)
class Scale:
    """A value v of tensor t becomes `v * weight * gains[t] * 2^shifts[t]` steps."""

    plan: Plan
    exponents: Array
    gains: Floats

    @classmethod
    @lru_cache(maxsize=2)
    def surveyed(cls, plan: Plan, found: tuple[int, ...], *, same_updates: bool) -> "Scale":
        """From a survey's exponents. Later updates get room to grow."""
        exponents = np.array(found, np.int64) + (0 if same_updates else _headroom(plan))
        return cls(plan, exponents, np.ones(len(found)))

    @classmethod
    @lru_cache(maxsize=2)
    def fixed(cls, plan: Plan, heaviest: float) -> "Scale":
        """From the policy's bounds, for weights up to `heaviest`."""
        terms, is_buffer = plan.terms, np.array(plan.is_buffer, bool)
        clip = (terms.clip_norm or 1.0) * heaviest
        exponents = np.where(
            is_buffer, math.frexp(terms.buffer_bound * heaviest)[1], math.frexp(clip)[1]
        )
        if plan.clip_steps is None:
            return cls(plan, exponents, np.ones(len(is_buffer)))
        exponents = np.where(is_buffer, exponents, plan.level_bits)
        return cls(plan, exponents, np.where(is_buffer, 1.0, plan.clip_steps / clip))

    def factors(self, weight: float) -> tuple[Floats, Array | None]:
        """Steps per unit of each tensor, and a further power of two where that would overflow."""
        safe, excess = self._shifts
        return np.ldexp(self.gains * weight, safe), excess

    def is_exact_in_float32(self, weight: float) -> bool:
        """Whether all of `factors(weight)` are powers of two that float32 holds."""
        fraction, exponent = math.frexp(weight)
        return fraction == 0.5 and abs(exponent) + self._largest_power < _FLOAT32_OCTAVES

    @cached_property
    def _largest_power(self) -> float:
        return float(np.abs(self._shifts[0]).max(initial=0)) if (self.gains == 1).all() else np.inf

    @cached_property
    def _shifts(self) -> tuple[Array, Array | None]:
        shifts = self.plan.tensor_level_bits - self.exponents
        safe = np.clip(shifts, -_SAFE_SHIFT, _SAFE_SHIFT)
        excess = shifts - safe
        return safe, excess if excess.any() else None

    @cached_property
    def ladder(self) -> Ladder:
        """Of the survey that rides with an upload at this scale."""
        return Ladder.around(self.exponents)

    def rounding(self, contributors: int, weight: float) -> Floats:
        """Per tensor, the most that fixed point can move the mean; infinite if it stays local."""
        with np.errstate(over="ignore"):
            bound = self._rounded_steps * contributors / (weight * self.gains)
            np.ldexp(bound, self.exponents - self.plan.tensor_level_bits, out=bound)
        return bound

    @cached_property
    def _rounded_steps(self) -> Floats:
        """The most that one member's rounding moves a value."""
        plan = self.plan
        levels, limbs = plan.tensor_level_bits, plan.tensor_limbs
        steps = np.ldexp(
            1.0 if plan.rounds_randomly or plan.clip_steps else 0.5, -(levels + 1) * (limbs - 1)
        )
        steps += np.ldexp(1.0, levels - 49)  # float64's own rounding, on the way in and out
        return np.where(plan.tensor_sizes == 0, 0.0, np.where(limbs == 0, np.inf, steps))

    def review(self, survey: Elements, previous: Array) -> tuple[Array | None, bool, bool]:
        """What a window survey found (None if beyond it); is the scale too fine, too coarse?"""
        found, on_ladder = self.ladder.read(survey)
        nonzero = found != ALL_ZERO
        spare = (self.exponents - found)[nonzero]
        coarse = min(6, _headroom(self.plan) + max(2, self.plan.level_bits // 3))
        exponents = np.where(nonzero, found, previous) if on_ladder else None
        return exponents, bool((spare < 0).any()), bool((spare >= coarse).any())


def read_full_survey(plan: Plan, survey: Elements) -> Array:
    found, _ = plan.full_ladder.read(survey)
    return np.where(found == ALL_ZERO, 0, found)


def _headroom(plan: Plan) -> int:
    """Octaves by which the next round's updates may be larger. A narrow ring has fewer to give."""
    return min(2, plan.level_bits // 4)
