"""What the benchmarks share: clocks, fresh processes, and a check of every mean."""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager

import numpy as np

_running = []


def cpu_seconds(work):
    """The CPU time of all threads, and the value."""
    started = time.process_time()
    value = work()
    return time.process_time() - started, value


def _new_process():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def in_new_process(function, *arguments):
    """So that no case inherits another's caches, kernels or heap."""
    with _new_process() as pool:
        return pool.submit(function, *arguments).result()


def _start(generator, *arguments):
    _running.append(generator(*arguments))


def _advance():
    return next(_running[0])


def _finish():
    _running.pop().close()


@contextmanager
def stepped(generator, *arguments):
    """A function that gets the generator's next value, from a new process that waits in between.

    Two systems can so take turns, and meet the same moods of a shared machine.
    """
    with _new_process() as pool:
        pool.submit(_start, generator, *arguments).result()
        yield lambda: pool.submit(_advance).result()
        pool.submit(_finish).result()


def normal_updates(members, parameters, seed=0):
    rng = np.random.default_rng(seed)
    return [[0.1 * rng.standard_normal(parameters, np.float32)] for _ in range(members)]


def check_mean(result, updates, weights=None):
    """Each tensor of a list is the plain mean of those included, within the stated bound."""
    weights = weights or [1] * len(updates)
    weight = sum(weights[member] for member in result.included)
    for index, (mean, bound) in enumerate(zip(result.mean, result.error_bound, strict=True)):
        expected = np.zeros(mean.shape)
        for member in result.included:
            expected += np.float64(weights[member]) * updates[member][index]
        if np.abs(mean - expected / weight).max(initial=0) > bound:
            raise AssertionError(f"tensor {index} of the mean is wrong")
