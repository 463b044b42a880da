"""One member's update, weight and metrics, to a summand."""

import math
from collections.abc import Sequence

import numpy as np

from veilsum import memory
from veilsum.arrays import Array, Floats, Words
from veilsum.crypto import field
from veilsum.encoding.blocks import BLOCK_VALUES
from veilsum.encoding.plan import Plan
from veilsum.encoding.scale import Scale
from veilsum.encoding.shape import Summand
from veilsum.encoding.survey import exponents_of
from veilsum.encoding.sweep import Measures, Sweep, Update
from veilsum.errors import InputError
from veilsum.privacy.gaussian import add_noise

_ROUNDING_TRIES = 200


def measure(plan: Plan, update: Update) -> Measures:
    """Raises `InputError` for a tensor that is not finite."""
    return _checked(plan, Sweep(plan, update).run())


def encode_survey(plan: Plan, update: Update) -> Summand:
    measures = measure(plan, update)
    peaks = measures.peaks * _shrinkage(plan, measures.norm, plan.terms.clip_norm)
    lane = plan.full_ladder.fill(exponents_of(peaks, update.weight))
    return Summand(lane, np.empty(0, np.int32))


def encode(plan: Plan, scale: Scale, update: Update, share: float = 1.0) -> Summand:
    """`share` is the member's roster weight over the heaviest, in the key-centre sum."""
    words = memory.empty(plan.shape.words, np.int32)
    peaks = np.empty(0)
    if plan.job.exact:
        _write_exact(plan, update.tensors, words)
    elif plan.noise is not None:
        _write_private(plan, scale, update, words)
        if not plan.terms.uses_centre:
            add_noise(words, plan.noise)
    else:
        peaks = _write_mean(plan, scale, update, share, words)

    if plan.terms.uses_centre:
        words[plan.tensor_words :] = 0
        digits = plan.numbers.encode(update.metrics)
        words[plan.tensor_words : plan.tensor_words + len(digits)] = digits
        return Summand(np.empty(0, np.uint64), words)
    lane = field.from_signed(plan.numbers.encode([update.weight, *update.metrics]))
    if not plan.surveyed:
        return Summand(lane, words)
    exponents = exponents_of(peaks, update.weight)
    lane = np.concatenate([lane, scale.ladder.fill(exponents)])
    return Summand(lane, None if (exponents > scale.exponents).any() else words)


def _write_mean(plan: Plan, scale: Scale, update: Update, share: float, words: Words) -> Floats:
    """Returns the peaks, for the survey."""
    bound = plan.terms.clip_norm
    if bound is None:
        return _checked(plan, Sweep(plan, update, scale, words).run()).peaks
    measures = measure(plan, update)
    for index in np.flatnonzero(measures.peaks > plan.terms.buffer_bound):
        if plan.is_buffer[index] and not plan.surveyed:
            title = plan.job.layout.tensors[index].title
            raise InputError(f"{title} changed by more than buffer_bound: raise that")
    shrinkage = _shrinkage(plan, measures.norm, bound)
    if plan.clip_steps is None or not plan.parameters or not share:
        Sweep(plan, update, scale, words, shrinkage).run()
        return measures.peaks * shrinkage

    # Rounding may lengthen the vector, and it must still pass the proof. One that is within the
    # bound is never shrunk for that if rounding toward zero will do.
    proved = plan.shape.groups[0].bound_for(share)
    for toward_zero in (False, True) if measures.norm <= bound else ():
        if Sweep(plan, update, scale, words, shrinkage, toward_zero).run().norm <= proved**2:
            return measures.peaks
    room = math.sqrt(plan.parameters) * (1.0 if plan.rounds_randomly else 0.5) + 1
    bound *= max(0.0, proved - room) / (plan.clip_steps * share)
    Sweep(plan, update, scale, words, _shrinkage(plan, measures.norm, bound)).run()
    return measures.peaks


def _write_private(plan: Plan, scale: Scale, update: Update, words: Words) -> None:
    """Conditional randomised rounding: round again until the norm is within the accounted one."""
    measures = Sweep(plan, update).run()
    if plan.noise is not None and np.isfinite(measures.peaks).all():
        shrinkage = _shrinkage(plan, measures.norm, plan.terms.clip_norm)
        for attempt in range(_ROUNDING_TRIES):
            squared = Sweep(plan, update, scale, words, shrinkage, attempt=attempt).run().norm
            if squared * (1 + 2**-40) <= plan.noise.max_norm_squared:
                return
    words[:] = 0  # a refusal would be a signal outside the accounting


def _write_exact(plan: Plan, tensors: Sequence[Array], words: Words) -> None:
    bound = plan.job.max_value
    for spec, tensor in zip(plan.job.layout.tensors, tensors, strict=True):
        if tensor.size and max(int(tensor.max()), -int(tensor.min())) > bound:
            raise InputError(f"{spec.title} has a value past max_value={bound}")
    buffer = np.empty(BLOCK_VALUES, np.int64)
    for section in plan.sections:
        # Balanced digits: with unsigned ones, the top limb's sum would count the negative values.
        half = 1 << section.level_bits
        for block in section.blocks:
            rest = block.gather(tensors, buffer)
            top, *lower = block.limbs_in(words)
            for limb in reversed(lower):
                rest += half
                limb[:] = (rest & (2 * half - 1)) - half
                rest >>= section.level_bits + 1
            top[:] = rest


def _shrinkage(plan: Plan, norm: float, bound: float | None) -> Floats:
    """What each tensor is multiplied by, to bring the parameters' norm within the bound."""
    factor = 1.0 if bound is None or norm <= bound else bound / norm
    return np.where(plan.is_buffer, 1.0, factor)


def _checked(plan: Plan, measures: Measures) -> Measures:
    if not math.isfinite(np.maximum.reduce(measures.peaks, initial=0)):
        tensor = plan.job.layout.tensors[np.isfinite(measures.peaks).argmin()]
        raise InputError(f"{tensor.title} holds NaN or infinity")
    if not math.isfinite(measures.norm):
        raise InputError("the update's norm is past the range of float64")
    return measures
