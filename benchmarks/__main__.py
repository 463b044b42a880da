"""Runs the benchmarks, and writes the performance page from their results.

python -m benchmarks                  # all of them, in about an hour
python -m benchmarks rounds mqtt      # only these; the others keep their figures
python -m benchmarks page             # only the page
"""

import argparse
import importlib
import json
import os
from pathlib import Path

from benchmarks.common import in_new_process
from benchmarks.page import write_page

RESULTS = Path(__file__).parent / "results.json"
SECTIONS = {
    "rounds": "rounds.run",
    "cores": "rounds.cores",
    "second_core": "floor.second_core",
    "narrow": "rounds.narrow",
    "ciphers": "ciphers.run",
    "screening": "screening.run",
    "verifiable": "verifiable.run",
    "noise": "privacy.timing",
    "matrix": "matrix.run",
    "interfaces": "interfaces.run",
    "cohort": "rounds.largest_cohort",
    "centre_cohort": "verifiable.largest_cohort",
    "mqtt": "mqtt.run",
    "memory": "mqtt.memory",
    "uploads": "mqtt.memory_by_uploads",
    "flower": "flower_deployment.run",
    "tables": "tables.run",
    "startup": "startup.run",
}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}, or page")
    chosen = parser.parse_args().sections or SECTIONS
    if unknown := set(chosen) - {*SECTIONS, "page"}:
        parser.error(f"there is no section named {', '.join(unknown)}")
    # Some machines pin an old BLAS kernel for old builds' sake. Users' machines do not.
    for variable in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        os.environ.pop(variable, None)
    results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    for section in (name for name in chosen if name != "page"):
        module, function = SECTIONS[section].split(".")
        measure = getattr(importlib.import_module(f"benchmarks.{module}"), function)
        results[section] = in_new_process(measure)
        print(section, json.dumps(results[section]), flush=True)
        RESULTS.write_text(json.dumps(results, indent=1, sort_keys=True) + "\n")
    if results.keys() >= SECTIONS.keys():
        write_page(results)


if __name__ == "__main__":
    main()
