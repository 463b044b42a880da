"""Whole rounds against Flower's SecAgg+: the CPU time of all members and the server together."""

import os
import time
from itertools import count, islice
from statistics import median

from benchmarks.common import check_mean, cpu_seconds, normal_updates, stepped
from veilsum import Simulation

CASES = [  # members, parameters, dropouts, Flower's neighbours, our protocol, weighted
    (10, 1_000_000, 0, None, "masking"),
    (10, 1_000_000, 0, None, "masking", True),
    (20, 1_000_000, 6, None, "masking"),
    (5, 11_000_000, 0, None, "masking"),
    (100, 100_000, 10, 21, "masking"),
    (100, 100_000, 10, 21, "multikey"),
]


def _weights(members, weighted):
    return [100 + 37 * member for member in range(members)] if weighted else None


def _rounds(members, parameters, dropouts, protocol, weights=None):
    """Each round's seconds and cost. The first includes making the keys and the federation."""
    drop = dict.fromkeys(range(members - dropouts, members), "upload")
    set_up, simulation = cpu_seconds(lambda: Simulation(members, protocol=protocol))
    for seed in count():
        updates = normal_updates(members, parameters, seed)
        seconds, result = cpu_seconds(lambda u=updates: simulation.round(u, weights, drop=drop))
        check_mean(result, updates, weights)
        yield seconds + (0 if seed else set_up), result.cost
        del result


def _flowers(members, parameters, dropouts, neighbours, weights):
    from benchmarks import secaggplus

    updates = normal_updates(members, parameters)
    options = {"neighbours": neighbours, "dropouts": dropouts, "weights": weights}
    while True:
        yield secaggplus.measure(updates, **options)


def compare(members, parameters, dropouts, neighbours, protocol, weighted=False, *, repeats):
    """Each side starts in a new process, so that both first rounds pay for fresh memory."""
    size, weights = (members, parameters, dropouts), _weights(members, weighted)
    with (
        stepped(_rounds, *size, protocol, weights) as ours,
        stepped(_flowers, *size, neighbours, weights) as theirs,
    ):
        (first, _), peer_first, steady, peers = ours(), theirs(), [], []
        for _ in range(repeats):
            steady += [ours(), ours()]
            peers.append(theirs())
    cost = steady[-1][1]
    return {
        "members": members,
        "parameters": parameters,
        "dropouts": dropouts,
        "neighbours": neighbours,
        "protocol": protocol,
        "weighted": weighted,
        "first_seconds": first,
        "seconds": median(seconds for seconds, _ in steady),
        "server_seconds": median(cost.server_seconds for _, cost in steady),
        "bytes": cost.upload_bytes / parameters,
        "exchanges": cost.exchanges,
        "peer_first_seconds": peer_first["total_seconds"],
        "peer_seconds": median(peer["total_seconds"] for peer in peers),
        "peer_server_seconds": median(peer["server_seconds"] for peer in peers),
        "peer_bytes": peers[0]["upload_bytes_per_parameter"],
        "peer_exchanges": peers[0]["exchanges"],
    }


def _wall_seconds(cores, protocol, parameters):
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    bound = {"clip_norm": parameters**0.5} if protocol == "verifiable" else {}
    simulation = Simulation(5, protocol=protocol, **bound)
    updates = normal_updates(5, parameters)
    while True:
        started = time.perf_counter()
        simulation.round(updates)
        yield time.perf_counter() - started


def _on_one_core_and_two(*case):
    with stepped(_wall_seconds, 1, *case) as one, stepped(_wall_seconds, 2, *case) as two:
        _, *steady = [(one(), two()) for _ in range(7)]
    return dict(zip(("one", "two"), map(median, zip(*steady, strict=True)), strict=True))


def cores(quick=False):
    """Wall time of a steady round of 5 members, pinned to one core and to two (Linux)."""
    return [
        {"protocol": protocol, "parameters": parameters}
        | _on_one_core_and_two(protocol, parameters)
        for parameters in ([100_000] if quick else [11_000_000, 30_000_000])
        for protocol in ("masking", "multikey", "verifiable")
    ]


def largest_cohort(quick=False):
    """The first round, set-up included, and the next, with 30% dropping before they upload."""
    from benchmarks import secaggplus

    members, parameters = (50, 1_000) if quick else (1_000, 100_000)
    dropouts = 3 * members // 10
    (seconds, cost), (steady, _) = islice(_rounds(members, parameters, dropouts, "masking"), 2)
    peer = secaggplus.measure(normal_updates(members, parameters), neighbours=21, dropouts=dropouts)
    return [
        {
            "members": members,
            "parameters": parameters,
            "seconds": seconds,
            "steady_seconds": steady,
            "member_seconds": cost.member_seconds,
            "server_seconds": cost.server_seconds,
            "peer_seconds": peer["total_seconds"],
            "peer_server_seconds": peer["server_seconds"],
            "peer_threshold": peer["threshold"],
        }
    ]


def narrow():
    """Bytes a parameter that a member sends in a steady round, with 10 members at 16 bits."""
    simulation, updates = Simulation(10, bits=16), normal_updates(10, 1_000_000)
    results = [simulation.round(updates) for _ in range(2)]
    check_mean(results[-1], updates)
    return results[-1].cost.upload_bytes / 1_000_000


def run(quick=False):
    if quick:
        return [compare(10, 10_000, 1, None, "masking", repeats=1)]
    return [compare(*case, repeats=25 if case[0] == 10 else 5) for case in CASES]


if __name__ == "__main__":
    print(*run(), sep="\n")
