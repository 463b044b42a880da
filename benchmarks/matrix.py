"""Every protocol, cipher and layer, on small, real and awkward inputs, in this process."""

import re
from functools import partial
from statistics import median

from benchmarks import floor, models
from benchmarks.common import cpu_seconds, in_new_process
from veilsum import Simulation, secure_mean
from veilsum.protocols.screening.sketch import sketch_size

FEATURES = {
    "masks": {},
    "seal": {"reveal": "never"},
    "16 bits": {"bits": 16},
    "privacy": {"clip_norm": 10.0, "noise_multiplier": 1.0},
    "screening": {"keep_best": 3},
    "lattice": {"cipher": "lattice"},
    "multikey": {"protocol": "multikey"},
    "curve": {"protocol": "multikey", "cipher": "curve"},
    "verifiable": {"protocol": "verifiable", "clip_norm": 10.0},
}
CURVE_PARAMETERS = 1_000
"""The curve is for models this small. Its peers are EC-ElGamal packages, not Flower."""
INPUTS = [
    ("100 parameters", 3, partial(models.plain, 1, 100)),
    ("100 parameters", 30, partial(models.plain, 1, 100)),
    ("2,000 tensors of 20", 3, partial(models.plain, 2_000, 20)),
    ("LoRA, 295k", 30, models.lora),
    ("ResNet-18, 11.7M", 3, models.resnet18),
    ("GPT-2, 124M", 3, models.gpt2),
    ("10,000 parameters", 300, partial(models.plain, 1, 10_000)),
    ("10,000 parameters", 1_000, partial(models.plain, 1, 10_000)),
]
_MOST_SCREENED = 200
_PEER_NEIGHBOURS = 21
_MOST_REPEATS, _SECONDS_OF_REPEATS = 9, 5


def _timed(seconds, at_least=0):
    """A first round, and the median of as many more as fit in a few seconds, or else the first."""
    first = seconds()
    repeats = max(at_least, min(_MOST_REPEATS, int(_SECONDS_OF_REPEATS / first)))
    return first, median([seconds() for _ in range(repeats)] or [first])


def _cell(feature, base, updates):
    members, parameters = len(updates), sum(tensor.size for tensor in base.values())
    policy, reference = dict(FEATURES[feature]), None
    if feature == "screening":
        policy["keep_best"], reference = max(3, 7 * members // 10), updates[0]
    if (reference and members > _MOST_SCREENED) or (
        feature == "curve" and parameters > CURVE_PARAMETERS
    ):
        return None
    simulation = Simulation(members, **policy)
    play = partial(simulation.round, updates, base=base, reference=reference)
    first, steady = _timed(lambda play=play: cpu_seconds(play)[0], at_least=1)
    least = floor.seconds(simulation.federation.policy, parameters)
    del simulation, play
    # A large cohort's `secure_mean` is its first round over again, and takes long.
    once = members <= 30 and reference is None
    if feature == "privacy":  # with no base to take them from, buffers must be left out
        shared = [name for name in base if not re.search("running_|num_batches", name)]
        updates = [{name: update[name] for name in shared} for update in updates]
    return {
        "first": first,
        "steady": steady,
        "floor": least,
        "secure_mean": cpu_seconds(lambda: secure_mean(updates, **policy))[0] if once else None,
    }


def measure(title, members, make):
    from benchmarks import ckks, secaggplus

    base = make()
    updates = [models.trained(base, member) for member in range(members)]
    cells = {feature: _cell(feature, base, updates) for feature in FEATURES}
    neighbours = _PEER_NEIGHBOURS if members > 30 else None
    product = None
    if cells["screening"]:
        size = sketch_size([tensor.ravel() for tensor in base.values()])
        _, product = _timed(lambda: ckks.product_seconds(members, size))
    del base
    lists = [list(update.values()) for update in updates]
    first, peer = _timed(lambda: secaggplus.measure(lists, neighbours=neighbours)["total_seconds"])
    return {
        "input": title,
        "members": members,
        "parameters": sum(tensor.size for tensor in lists[0]),
        "peer": peer,
        "peer_first": first,
        "peer_product": product,
        "cells": cells,
    }


def run(quick=False):
    return [in_new_process(measure, *case) for case in (INPUTS[:1] if quick else INPUTS)]


if __name__ == "__main__":
    print(*run(), sep="\n")
