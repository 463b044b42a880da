"""Every protocol, cipher and layer through the command line, MQTT and Flower, with 4 members."""

import json
import subprocess
import sys
import tempfile
import time
from functools import partial
from itertools import count
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks import floor, mqtt
from benchmarks.common import cpu_seconds, in_new_process, normal_updates, stepped
from benchmarks.matrix import CURVE_PARAMETERS, FEATURES
from veilsum import Federation, Identity, KeyCentre, Member, Party, Policy, Server

MEMBERS, PARAMETERS, ROUNDS = 4, 1_000_000, 12


def _command_line(policy):
    """Wall time of 20 rounds on the bundled table, from the interpreter's start."""
    options = [f"--{key.replace('_', '-')}={value}" for key, value in policy.items()]
    command = [sys.executable, "-m", "veilsum", "train", "--json", "--baselines=none", *options]
    started = time.perf_counter()
    printed = subprocess.run([*command, f"--members={MEMBERS}"], capture_output=True, check=True)
    seconds = time.perf_counter() - started
    if json.loads(printed.stdout)["failed_rounds"]:
        raise AssertionError("a round failed")
    return seconds


def _grids():
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from support import flower_grid

    return flower_grid


def _flower(policy, parameters):
    """CPU time of each round through Flower's messages and serialiser, on a grid in memory."""
    flower_link = _grids().flower_link
    roles = {f"member-{index}": "member" for index in range(MEMBERS)} | {"server": "server"}
    roles |= {"centre": "key-centre"} if policy.get("protocol") == "verifiable" else {}
    identities = {name: Identity.generate(name) for name in roles}
    parties = [Party.of(identities[name], role) for name, role in roles.items()]
    federation = Federation(parties, rounds=ROUNDS + 1, **policy)
    with tempfile.TemporaryDirectory() as folder:
        nodes = {
            name: Member(federation, identities[name], trainer, folder=Path(folder, name))
            for index, name in enumerate(federation.members)
            for trainer in [mqtt.Drifter(parameters, index)]
        }
        if "centre" in roles:
            nodes["centre"] = KeyCentre(federation, identities["centre"], folder=Path(folder, "c"))
        handlers = {name: node.handle for name, node in nodes.items()}
        with flower_link(federation, identities["server"], handlers, identities) as link:
            server = Server(federation, identities["server"], link, folder=Path(folder, "s"))
            rounds = server.train(mqtt.Drifter(parameters, 0).reference)
            while True:
                seconds, summary = cpu_seconds(lambda: next(rounds))
                if summary.failure:
                    raise AssertionError("a round failed")
                yield seconds


def _peer_flower(parameters):
    """`_flower`'s rounds under Flower's SecAgg+: the same model, training, grid and clock."""
    make_grid = partial(_grids().MemoryGrid, kept=0)
    from benchmarks import secaggplus

    trainers = [mqtt.Drifter(parameters, index) for index in range(MEMBERS)]
    start = [*trainers[0].initial_model([]).values()]

    def step(trainer, model):
        return [*trainer.train(dict(enumerate(model)), [], None).update.values()]

    rounds = secaggplus.train(make_grid, start, [partial(step, trainer) for trainer in trainers])
    mean_step = np.mean([step(trainer, [0.0]) for trainer in trainers])
    for number in count(1):
        seconds, model = cpu_seconds(lambda: next(rounds))
        for tensor, first in zip(model, start, strict=True):
            if np.abs((tensor - first) / number - mean_step).max() > 0.01 * mean_step:
                raise AssertionError("the model did not move by the mean of the steps")
        yield seconds


def _on_the_grid(policy, parameters):
    """A steady round of ours and of SecAgg+, taking turns."""
    with stepped(_flower, policy, parameters) as ours, stepped(_peer_flower, parameters) as theirs:
        _, *steady = [(ours(), theirs()) for _ in range(ROUNDS)]
    flower, peer = map(median, zip(*steady, strict=True))
    return {"flower": flower, "peer_flower": peer}


def _peer(parameters):
    from benchmarks import secaggplus

    updates = normal_updates(MEMBERS, parameters)
    return median(secaggplus.measure(updates)["total_seconds"] for _ in range(3))


def run(quick=False):
    rows, largest = [], 10_000 if quick else PARAMETERS
    for feature, policy in list(FEATURES.items())[: 1 if quick else None]:
        parameters = CURVE_PARAMETERS if feature == "curve" else largest
        rows.append(
            {
                "feature": feature,
                "parameters": parameters,
                "command_line": _command_line(policy),
                "mqtt": median(mqtt.federate(policy, parameters, MEMBERS, ROUNDS)[1]),
                **_on_the_grid(policy, parameters),
                "floor": floor.seconds(Policy(MEMBERS, **policy), parameters),
                "peer": in_new_process(_peer, parameters),
            }
        )
    return rows


if __name__ == "__main__":
    print(*run(), sep="\n")
