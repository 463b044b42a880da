"""How a job's tensors lie in the words and the lane. It follows from the policy and the job alone.

A value v of a tensor with exponent e becomes v * 2^(level_bits - e): its nearest integer is the
first limb, and each further limb holds what is left, 2^(level_bits + 1) times finer.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property, lru_cache
from typing import Literal, Protocol

import numpy as np

from veilsum.arrays import Array
from veilsum.crypto.hashing import digest
from veilsum.encoding import blocks, numbers
from veilsum.encoding.job import Job
from veilsum.encoding.layout import TensorSpec
from veilsum.encoding.shape import MAX_PROVED_NORM, CipherName, Group, Shape
from veilsum.encoding.survey import WINDOW_RUNGS, Ladder
from veilsum.errors import InputError, PolicyError
from veilsum.privacy.calibration import NoisePlan, plan_noise

_BATCH_NORM = ("*running_mean", "*running_var")
_BUFFER_BITS = 50
"""Counters and buffers keep about float64's precision under their bound, at any width."""


class Terms(Protocol):
    """The part of the policy that the encoding depends on."""

    @property
    def uses_centre(self) -> bool: ...

    protocol: Literal["masking", "multikey", "verifiable"]
    cipher: CipherName
    bits: int
    capacity: int
    min_members: int
    max_corrupt: int
    clip_norm: float | None
    max_weight: float | None
    noise_multiplier: float | None
    buffers: tuple[str, ...]
    buffer_bound: float


def is_buffer(terms: Terms, tensor: TensorSpec) -> bool:
    """Counters and buffers lie outside `clip_norm`, screening and the optimiser."""
    patterns = (*_BATCH_NORM, *terms.buffers)
    return not tensor.is_float or any(fnmatchcase(tensor.name, p) for p in patterns)


@dataclass(frozen=True)
class Section:
    """Tensors that are encoded alike."""

    blocks: Sequence[blocks.Block]
    level_bits: int
    """No limb passes 2^level_bits in magnitude."""
    parameters: bool
    """False for counters, buffers and exact sums."""

    @property
    def words(self) -> int:
        return sum(block.limbs * block.size for block in self.blocks)


class Plan:
    def __init__(self, terms: Terms, job: Job) -> None:
        self.terms, self.job = terms, job
        self.layout_digest = digest("layout", job.layout)
        self._check_job()
        # Statistics are few, and their exact sums gain nothing from a cipher or a narrow ring.
        plain_ring = job.kind == "statistics" or (job.exact and terms.cipher != "curve")
        self.bits = 32 if plain_ring else terms.bits
        self.surveyed = bool(job.kind == "mean" and job.layout.size) and self._lacks_a_bound()
        self.is_buffer = [is_buffer(terms, tensor) for tensor in job.layout.tensors]
        self.parameters = sum(self._sizes(lambda _, buffer: not buffer).values())
        self.noise = self._plan_noise()
        self.rounds_randomly = self.bits < 32 or self.noise is not None
        self.sections: list[Section] = []
        self._add_sections()
        self.tensor_words = sum(section.words for section in self.sections)

        self.numbers = numbers.IN_WORDS if terms.uses_centre else numbers.IN_LANE
        count = len(job.metrics) + (not terms.uses_centre)  # the weight comes first
        # The key-centre sum needs something to prove, even for an empty update.
        self.number_digits = self.numbers.digits * max(count, not self.tensor_words)

    @cached_property
    def shape(self) -> Shape:
        if self.terms.uses_centre:
            words = self.tensor_words + self.number_digits
            return Shape(0, words, 32, groups=self._groups(), noise=self.noise)
        cipher = self.terms.cipher
        if self.job.kind == "statistics":
            cipher = "masks"
        elif cipher == "auto" and self.terms.protocol == "multikey":
            cipher = "lattice"
        survey = WINDOW_RUNGS * len(self.job.layout.tensors) if self.surveyed else 0
        lane = self.number_digits + survey
        return Shape(lane, self.tensor_words, self.bits, cipher, noise=self.noise)

    @cached_property
    def full_ladder(self) -> Ladder:
        return Ladder.full(self.job.layout)

    @cached_property
    def survey_shape(self) -> Shape:
        return Shape(self.full_ladder.rungs.size, 0, 32)

    @cached_property
    def level_bits(self) -> int:
        return self._limit(self.bits).bit_length() - 1

    @cached_property
    def clip_steps(self) -> float | None:
        """The steps that `clip_norm` spans, where a proof or the noise fixes that exactly."""
        if self.noise is not None:
            return self.noise.steps
        return self._proved_limit(self.bits) if self.terms.uses_centre else None

    def without_buffers(self, tensors: Sequence[Array]) -> list[Array]:
        return [t for t, buffer in zip(tensors, self.is_buffer, strict=True) if not buffer]

    def _per_tensor(self, value: Callable[[Section], int]) -> Array:
        """A value for each tensor from its section, and 0 for a tensor in none."""
        values = np.zeros(len(self.is_buffer), np.int64)
        for section in self.sections:
            tensors = [piece[0] for block in section.blocks for piece in block.pieces]
            values[tensors] = value(section)
        return values

    @cached_property
    def tensor_sizes(self) -> Array:
        return np.array([size for size, _ in self.job.layout.flat], np.int64)

    @cached_property
    def tensor_level_bits(self) -> Array:
        return self._per_tensor(lambda section: section.level_bits)

    @cached_property
    def tensor_limbs(self) -> Array:
        return self._per_tensor(lambda section: section.blocks[0].limbs)

    def _check_job(self) -> None:
        job, terms = self.job, self.terms
        if terms.noise_multiplier is not None and (job.kind != "mean" or job.metrics):
            raise InputError("exact sums and metrics lie outside the privacy accounting")
        if job.kind == "evaluation" and job.layout.tensors:
            raise InputError("an evaluation sums metrics only")
        if job.exact and terms.capacity * job.max_value >= 1 << 63:
            raise InputError(
                f"{terms.capacity} values up to max_value={job.max_value} could overflow int64"
            )
        for tensor in job.layout.tensors if job.exact else ():
            if tensor.is_float:
                raise InputError(f"{tensor.title} is {tensor.dtype}; an exact sum takes integers")

    def _lacks_a_bound(self) -> bool:
        terms = self.terms
        if terms.uses_centre or terms.noise_multiplier is not None:
            return False
        return terms.clip_norm is None or (self.job.weighted and terms.max_weight is None)

    def _limit(self, bits: int) -> int:
        """The largest magnitude of which the whole cohort's sum still fits."""
        return ((1 << bits - 1) - 1) // self.terms.capacity

    def _proved_limit(self, bits: int) -> int:
        return min(self._limit(bits), MAX_PROVED_NORM)

    def _plan_noise(self) -> NoisePlan | None:
        terms = self.terms
        if terms.noise_multiplier is None:
            return None
        if not self.parameters:
            raise InputError("under differential privacy an update needs floating-point tensors")
        return plan_noise(
            terms.noise_multiplier,
            self.parameters,
            bits=self.bits,
            members=terms.capacity,
            carriers=1 if terms.uses_centre else terms.min_members - terms.max_corrupt,
            max_norm=MAX_PROVED_NORM if terms.uses_centre else None,
        )

    def _sizes(self, chosen: Callable[[TensorSpec, bool], bool]) -> dict[int, int]:
        pairs = enumerate(zip(self.job.layout.tensors, self.is_buffer, strict=True))
        return {index: t.size for index, (t, buffer) in pairs if chosen(t, buffer) and t.size}

    def _add_sections(self) -> None:
        if self.job.exact:
            self._add_limbed(self._sizes(lambda *_: True), (self.job.max_value + 1).bit_length(), 1)
            return
        if self.clip_steps is not None:
            self._check_rounding_room(self.clip_steps)
        two_limbs = self.clip_steps is None and self.bits == 32
        wide = self._sizes(lambda t, buffer: not buffer and two_limbs and t.dtype == "float64")
        narrow = self._sizes(lambda _, buffer: not buffer)
        self._add(
            {i: size for i, size in narrow.items() if i not in wide}, 1, self.level_bits, True
        )
        self._add(wide, 2, self.level_bits, True)
        if self.noise is None:
            self._add_limbed(self._sizes(lambda _, buffer: buffer), _BUFFER_BITS, 2)

    def _check_rounding_room(self, steps: float) -> None:
        needed = math.ceil(4 * math.sqrt(self.parameters))
        if steps < needed:
            bits = 1 + (needed * self.terms.capacity).bit_length()
            raise PolicyError(
                f"bits={self.bits} is too narrow to bound the norm of {self.parameters} "
                f"parameters from {self.terms.capacity} members: it takes bits={bits}"
            )

    def _add_limbed(self, sizes: dict[int, int], value_bits: int, limbs: int) -> None:
        """A section with as many limbs as `value_bits` take."""
        while sizes:
            level_bits = self.level_bits
            if self.terms.uses_centre:  # the proved norm of all limbs together must fit the limit
                spread = math.isqrt(limbs * sum(sizes.values())) + 1
                level_bits = (self._proved_limit(32) // spread).bit_length() - 1
                if level_bits < 1:
                    raise InputError("too many counters or exact values for a cohort of this size")
            if limbs * (level_bits + 1) - 1 >= value_bits:
                self._add(sizes, limbs, level_bits, False)
                return
            limbs += 1

    def _add(self, sizes: dict[int, int], limbs: int, level_bits: int, parameters: bool) -> None:
        if sizes:
            values = sum(block.size for section in self.sections for block in section.blocks)
            words = sum(section.words for section in self.sections)
            cut = blocks.cut(sizes.items(), limbs, values, words)
            self.sections.append(Section(cut, level_bits, parameters))

    def _groups(self) -> tuple[Group, ...]:
        def of_digits(count: int, bits: int) -> Group:
            return Group(count, (math.isqrt(count) + 1) << bits)

        groups = []
        for section in self.sections:
            if not section.parameters:
                groups.append(of_digits(section.words, section.level_bits))
            elif self.noise is not None:
                groups.append(Group(section.words, math.isqrt(self.noise.max_norm_squared) + 1))
            else:
                groups.append(Group(section.words, self._proved_limit(self.bits), weighted=True))
        if self.number_digits:
            groups.append(of_digits(self.number_digits, self.numbers.digit_bits))
        return tuple(groups)


@lru_cache(maxsize=8)
def plan_sum(terms: Terms, job: Job) -> Plan:
    return Plan(terms, job)
