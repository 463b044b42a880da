"""Spreading long loops over the cores."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from itertools import pairwise
from typing import Any, TypeVar

Item = TypeVar("Item")
Value = TypeVar("Value")
_blas_lock = threading.Lock()


def available() -> int:
    """The cores that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


@cache
def _thread_pools() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


@contextmanager
def blas_on_one_thread() -> Iterator[None]:
    """For many middling products in our own threads: BLAS's would only spin between them."""
    with _blas_lock, _thread_pools().limit(limits=1, user_api="blas"):
        yield


def spread(
    work: Callable[[Sequence[Item]], Value], items: Sequence[Item], *, least: int
) -> list[Value]:
    """Call `work` on consecutive runs of `items`, a thread each, and return the values in order.

    A thread gets at least `least` items, since starting one costs more than a short run saves.
    If one raises, the others finish first.
    """
    threads = min(available(), len(items) // least) if len(items) >= 2 * least else 1
    if threads == 1:
        return [work(items)]
    cuts = [len(items) * index // threads for index in range(threads + 1)]
    first, *others = (items[start:stop] for start, stop in pairwise(cuts))
    with ThreadPoolExecutor(threads - 1) as pool:
        values = pool.map(work, others)
        return [work(first), *values]
