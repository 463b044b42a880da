"""One pass over `update - base`, block by block, which measures it and may write its words."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from veilsum import cores
from veilsum.arrays import Array, Floats, Words
from veilsum.crypto.hashing import derive
from veilsum.crypto.streams import Stream
from veilsum.encoding.blocks import Block, blocks_per_thread, work_buffers
from veilsum.encoding.plan import Plan, Section
from veilsum.encoding.scale import Scale

_DOT_ROW = 4096


@dataclass(frozen=True, repr=False)
class Update:
    tensors: Sequence[Array]
    base: Sequence[Array] | None
    weight: float
    metrics: Sequence[float]
    seed: bytes
    """For random rounding, so that a retry sends the same words."""


@dataclass(frozen=True, repr=False)
class Measures:
    peaks: Floats
    """The largest magnitude of `update - base`, per tensor."""
    norm: float
    """Of the parameters, under `clip_norm`. After a pass that wrote words: of those, squared."""


class Sweep:
    """Without a scale it only measures. With a `shrinkage` it finds no peaks."""

    def __init__(
        self,
        plan: Plan,
        update: Update,
        scale: Scale | None = None,
        words: Words | None = None,
        shrinkage: Floats | None = None,
        toward_zero: bool = False,
        attempt: int = 0,
    ) -> None:
        self._plan, self._update, self._words = plan, update, words
        self._needs_peaks, self._toward_zero = shrinkage is None, toward_zero
        self._needs_norm = (plan.terms.clip_norm if words is None else plan.clip_steps) is not None
        self._exact_in_float32 = not self._needs_norm
        if scale is not None:
            self._rounding_key = derive(update.seed, "rounding", attempt)
            factors, self._excess = scale.factors(update.weight)
            self._factors = factors if shrinkage is None else factors * shrinkage
            shrunk = shrinkage is not None and (shrinkage != 1).any()
            plain = not (shrunk or plan.rounds_randomly)
            self._exact_in_float32 &= plain and scale.is_exact_in_float32(update.weight)

    def run(self) -> Measures:
        items = [(section, block) for section in self._plan.sections for block in section.blocks]
        parts = cores.spread(self._run_blocks, items, least=blocks_per_thread(self._update.base))
        norms = [norm for part in parts for norm in part[1]]
        norm = math.hypot(*norms) if self._words is None else math.fsum(norms)
        return Measures(np.maximum.reduce([peaks for peaks, _ in parts]), norm)

    def _run_blocks(self, items: Sequence[tuple[Section, Block]]) -> tuple[Floats, list[float]]:
        peaks, norms = np.zeros(len(self._plan.is_buffer)), []
        buffer, spare = work_buffers(self._plan.tensor_words)
        with np.errstate(all="ignore"):
            for section, block in items:
                values = self._change(block, buffer, spare)
                if self._needs_peaks:
                    block.raise_peaks(peaks, values)
                if self._words is not None:
                    # float32 is scaled where its words will lie, so less memory is touched.
                    narrow = values.dtype == np.float32
                    out = block.limbs_in(self._words)[0].view(np.float32) if narrow else values
                    scaled = self._scale(block, values, out)
                    self._write(section, block, scaled, spare[: block.size], self._words)
                if self._needs_norm and section.parameters:
                    norms.append(_norm(values) if self._words is None else _squared_norm(scaled))
        return peaks, norms

    def _change(self, block: Block, buffer: Floats, spare: Floats) -> Array:
        """`update - base` in `buffer`; or float32 as it lies, where that gives the same words."""
        update = self._update
        if update.base is None and self._exact_in_float32 and block.limbs == 1:
            source = block.within_one(update.tensors)
            if source is not None and source.dtype == np.float32:
                return source
        values = block.gather(update.tensors, buffer)
        if update.base is not None:
            values -= block.gather(update.base, spare)
        return values

    def _scale(self, block: Block, values: Array, out: Array) -> Array:
        if self._excess is not None:
            values = np.ldexp(values, block.per_value(self._excess), out=out)
        np.multiply(values, block.per_value(self._factors), out=out, dtype=out.dtype)
        return out

    def _write(
        self, section: Section, block: Block, values: Array, spare: Floats, words: Words
    ) -> None:
        """Leaves the last limb in `values`, if they are float64."""
        *upper, last = block.limbs_in(words)
        for limb in upper:
            limb[:] = np.rint(values, out=spare)
            values -= spare
            values *= 2 << section.level_bits
        if self._toward_zero:
            np.trunc(values, out=values)
        elif self._plan.rounds_randomly:
            draws = Stream(self._rounding_key).read(block.size, np.int32, block=block.first_value)
            spare[:] = draws
            spare *= 2.0**-32
            values += spare  # uniform on [-1/2, 1/2), which makes the nearest integer unbiased
        last[:] = np.rint(values, out=values)


def _squared_norm(values: Floats) -> float:
    # In rows, since BLAS would start threads of its own for one long product.
    rest = len(values) % _DOT_ROW
    head, rows = values[:rest], values[rest:].reshape(-1, _DOT_ROW)
    return float(head @ head + np.vecdot(rows, rows).sum())


def _norm(values: Floats) -> float:
    if (squared := _squared_norm(values)) < math.inf:
        return math.sqrt(squared)
    values *= 2.0**-600
    return math.sqrt(_squared_norm(values)) * 2.0**600
