"""A summed bulk, back to tensors."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from veilsum import cores
from veilsum.arrays import Array, Floats, Watch, Words
from veilsum.encoding.blocks import Block, blocks_per_thread, work_buffers
from veilsum.encoding.plan import Plan, Section
from veilsum.encoding.scale import Scale

Adjust: TypeAlias = Callable[[int, Floats, Floats, Array], None]
"""Takes a run of parameters: its place, its mean change (to alter in place), its old values, and
where each tensor begins in it."""


def decode_exact(plan: Plan, words: Words) -> list[Array]:
    sums = [np.zeros(tensor.size, np.int64) for tensor in plan.job.layout.tensors]
    for section in plan.sections:
        for block in section.blocks:
            total = np.zeros(block.size, np.int64)
            for limb in block.limbs_in(words):
                total <<= section.level_bits + 1
                total += limb
            for part, place in block.split(total, sums):
                place[:] = part
    return sums


def decode_mean(
    scale: Scale,
    words: Words,
    weight: float,
    base: Sequence[Array] | None,
    adjust: Adjust | None = None,
    watch: Watch | None = None,
) -> list[Array]:
    """`base` plus the weighted mean change, in the layout's dtypes, the same on every machine."""
    plan = scale.plan
    means = plan.job.layout.empty()
    for index in np.flatnonzero(plan.tensor_limbs == 0).tolist():  # they stayed local
        means[index][:] = 0 if base is None else base[index]
    divisors, excess = scale.factors(weight)
    reciprocals = 1 / divisors

    def decode_blocks(items: Sequence[tuple[Section, Block]]) -> None:
        buffer, spare = work_buffers(plan.tensor_words)
        for section, block in items:
            values = buffer[: block.size]
            *upper, values[:] = block.limbs_in(words)
            if watch is not None:
                for index, limb in enumerate((*upper, values)):
                    watch(block.first_word + index * block.size, limb)
            for limb in reversed(upper):
                values /= 2 << section.level_bits
                values += limb
            if upper:  # slower, but equal float64 updates then come back to the last bit
                values /= block.per_value(divisors)
            else:
                values *= block.per_value(reciprocals)
            if excess is not None:
                np.ldexp(values, -block.per_value(excess), out=values)
            if base is not None:
                old = block.gather(base, spare)
                if adjust is not None and section.parameters:
                    adjust(block.first_value, values, old, block.starts)
                values += old
            for part, place in block.split(values, means):
                is_float = section.parameters or place.dtype.kind not in "iub"
                place[:] = part if is_float else _nearest_whole(part, place)

    items = [(section, block) for section in plan.sections for block in section.blocks]
    cores.spread(decode_blocks, items, least=blocks_per_thread(base))
    return means


def _nearest_whole(values: Floats, like: Array) -> Floats:
    if like.dtype == np.bool_:
        return np.clip(np.rint(values), 0, 1)
    limits = np.iinfo(like.dtype)
    # The largest 64-bit integers round up, out of range, as floats.
    highest = limits.max if limits.bits < 64 else np.nextafter(float(limits.max), 0)
    return np.clip(np.rint(values), limits.min, highest)
