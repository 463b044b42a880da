"""Work arrays whose memory is used again.

The allocator hands freed arrays of a few megabytes back to the OS, and faulting their pages in
again costs as much as six masks. Here an array's memory returns to a pool when the last view of it
is gone. The largest arrays are not kept, so the pool stays small beside them.
"""

import threading
import weakref
from functools import cache

import numpy as np
from numpy.typing import DTypeLike

from veilsum.arrays import Array

LARGEST = 1 << 27
_SMALLEST = 1 << 16
_POOL_BYTES = 1 << 30
PAGE_BYTES = 1 << 12
"""Pooled arrays start at a page, so that they can go to the disk without a copy."""


class _Pool:
    def __init__(self) -> None:
        self._idle: dict[int, list[memoryview]] = {}
        """By capacity, the longest unused first."""
        self._bytes = 0
        self._lent: dict[int, tuple[object, memoryview]] = {}
        """By the identity of a weak reference to the array that holds it."""
        # The collector may call `_give_back` in the middle of any method.
        self._lock = threading.RLock()

    def lend(self, capacity: int) -> Array:
        memory = self._take(capacity)
        # Over a memoryview, every later view keeps this very array alive.
        array = np.frombuffer(memory, np.uint8)
        reference = weakref.ref(array, self._give_back)
        self._lent[id(reference)] = reference, memory
        return array

    def _take(self, capacity: int) -> memoryview:
        with self._lock:
            if spare := self._idle.get(capacity):
                self._bytes -= capacity
                return spare.pop()
        raw = np.empty(capacity + PAGE_BYTES, np.uint8)
        return raw[-raw.ctypes.data % PAGE_BYTES :][:capacity].data

    def _give_back(self, reference: object) -> None:
        _, memory = self._lent.pop(id(reference))
        with self._lock:
            spare = self._idle.pop(len(memory), [])
            spare.append(memory)
            self._idle[len(memory)] = spare
            self._bytes += len(memory)
            if self._bytes > _POOL_BYTES:
                for capacity, spare in list(self._idle.items()):
                    while spare and self._bytes > _POOL_BYTES:
                        self._bytes -= capacity
                        spare.pop()


_pool = _Pool()


def empty(count: int, dtype: DTypeLike = np.float64) -> Array:
    size = count * np.dtype(dtype).itemsize
    if not _SMALLEST <= size <= LARGEST:
        return np.empty(count, dtype)
    grain = 1 << size.bit_length() - 4
    return _pool.lend(-(-size // grain) * grain)[:size].view(dtype)


@cache
def keep_freed_buffers() -> None:
    """For the copies of a message that libraries make, which cannot come from the pool.

    glibc keeps twice as much free memory as the largest block yet freed, up to a block of 32 MiB:
    see `M_MMAP_THRESHOLD` in mallopt(3). No page of this one is touched.
    """
    np.empty(31 << 20, np.uint8)


def zeros(count: int, dtype: DTypeLike = np.float64) -> Array:
    if count * np.dtype(dtype).itemsize > LARGEST:
        return np.zeros(count, dtype)  # fresh pages are zero already
    array = empty(count, dtype)
    array.fill(0)
    return array
