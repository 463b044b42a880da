"""What `keep_best` adds to a round: the same updates, with screening and without."""

import os
import statistics
import tempfile

import numpy as np

from benchmarks.common import cpu_seconds, in_new_process
from veilsum import Simulation
from veilsum.ciphers.logarithms import table_for
from veilsum.protocols.screening import product

MEMBERS = 10
_COSTS = ("member_seconds", "server_seconds", "upload_bytes", "download_bytes", "exchanges")


def _steady_costs(updates: list[np.ndarray], repeats: int, protocol: str, reference) -> dict:
    """Medians over the rounds after the first, which also sets up keys and the scale."""
    # Keeping everyone makes both runs do the same sum, so the difference is screening alone.
    keep_best = None if reference is None else MEMBERS
    simulation = Simulation(MEMBERS, protocol=protocol, keep_best=keep_best)
    costs = [simulation.round(updates, reference=reference).cost for _ in range(1 + repeats)][1:]
    return {name: statistics.median(getattr(cost, name) for cost in costs) for name in _COSTS}


def _table_seconds(cache_folder: str) -> float:
    """Simulated members share one logarithm table. Real ones each load it, or at first build it."""
    os.environ["XDG_CACHE_HOME"] = cache_folder
    return cpu_seconds(lambda: table_for(product.TABLE_BITS))[0]


def run(quick: bool = False) -> list[dict]:
    parameters, repeats = (10_000, 1) if quick else (1_000_000, 5)
    random = np.random.default_rng(0)
    reference, *updates = 0.1 * random.standard_normal((1 + MEMBERS, parameters), np.float32)
    with tempfile.TemporaryDirectory() as folder:
        build, load = (in_new_process(_table_seconds, folder) for _ in range(2))
    rows = []
    for protocol in ("masking", "multikey"):
        plain = _steady_costs(updates, repeats, protocol, None)
        screened = _steady_costs(updates, repeats, protocol, reference)
        added = {f"added_{name}": screened[name] - plain[name] for name in _COSTS}
        rows.append(
            {
                "protocol": protocol,
                "members": MEMBERS,
                "parameters": parameters,
                "unscreened_member_seconds": plain["member_seconds"],
                "screened_member_seconds": screened["member_seconds"],
                **added,
                "added_member_seconds_cold": added["added_member_seconds"] + load,
                "added_member_seconds_first_ever": added["added_member_seconds"] + build,
            }
        )
    return rows


if __name__ == "__main__":
    for row in run():
        print(row)
