"""Flower's own SecAgg+ in one process, as the peer that veilsum's rounds are measured against.

Only `SecAggPlusWorkflow` and `secaggplus_mod` are on the clock. Every choice favours Flower: no
model is sent down, nothing is serialised for a network, its strategy does not average the result
again, and `max_weight` is the largest weight, which gives its finest quantisation.

`train` is the same workflow and mod as rounds of training, over a grid that the caller brings.
"""

import logging
import os
import time
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import count

import numpy as np

# Flower reads these as it is imported.
os.environ["FLWR_TELEMETRY_ENABLED"] = "0"
os.environ["FLWR_DISABLE_UPDATE_CHECK"] = "1"
os.environ["FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION"] = "1"

from flwr.app import ArrayRecord, ConfigRecord, Context, Message, RecordDict
from flwr.client.mod import secaggplus_mod
from flwr.common import Code, FitIns, FitRes, Status, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.common.secure_aggregation.secaggplus_constants import RECORD_KEY_CONFIGS, Key, Stage
from flwr.compat.common.recorddict_compat import (
    fitres_to_recorddict,
    parameters_to_arrayrecord,
    recorddict_to_fitins,
)
from flwr.server import LegacyContext
from flwr.server.compat.grid_client_proxy import GridClientProxy
from flwr.server.strategy import FedAvg
from flwr.server.workflow import SecAggPlusWorkflow, constant
from flwr.supercore.task_identity import TaskIdentity

_RUN = 1
_FIRST_NODE = 100


def _context(node: int) -> Context:
    return Context(run_id=_RUN, node_id=node, node_config={}, state=RecordDict(), run_config={})


class _Grid:
    """Calls each client's mod directly. The last `dropouts` clients vanish before they upload."""

    def __init__(self, updates: list[list[np.ndarray]], weights: list[float], dropouts: int):
        self.nodes = range(_FIRST_NODE, _FIRST_NODE + len(updates))
        self.survivors = self.nodes[: len(updates) - dropouts]
        self._fits = dict(zip(self.nodes, zip(updates, weights, strict=True), strict=True))
        self._contexts = {node: _context(node) for node in self.nodes}
        self.client_seconds: Counter[int] = Counter()
        self.upload_bytes: Counter[int] = Counter()
        self.seconds = 0.0
        """All time spent in here, which is not the server's."""
        self.exchanges = 0

    def send_and_receive(self, messages: list[Message], *, timeout: float | None = None) -> list:
        started = time.process_time()
        replies = [reply for message in messages if (reply := self._deliver(message)) is not None]
        self.exchanges += 1
        self.seconds += time.process_time() - started
        return replies

    def _deliver(self, message: Message) -> Message | None:
        node, configs = message.metadata.dst_node_id, message.content[RECORD_KEY_CONFIGS]
        trained = None
        if configs[Key.STAGE] == Stage.COLLECT_MASKED_VECTORS:
            if node not in self.survivors:
                return None
            update, weight = self._fits[node]
            fit = FitRes(Status(Code.OK, ""), ndarrays_to_parameters(update), weight, {})
            trained = Message(fitres_to_recorddict(fit, keep_input=False), reply_to=message)
        elif configs[Key.STAGE] == Stage.SETUP:
            # The workflow gives all clients one record, and the mod takes the stage out of it.
            message.content = RecordDict({RECORD_KEY_CONFIGS: ConfigRecord(dict(configs))})
        started = time.process_time()
        reply = secaggplus_mod(message, self._contexts[node], lambda *_: trained)
        self.client_seconds[node] += time.process_time() - started
        self.upload_bytes[node] += reply.content[RECORD_KEY_CONFIGS].count_bytes()
        return reply


class _Strategy(FedAvg):
    """Invites every client, and keeps the mean that the workflow hands it."""

    def __init__(self, grid: _Grid):
        super().__init__()
        self._proxies = [GridClientProxy(node, grid, _RUN) for node in grid.nodes]
        self.mean = None

    def configure_fit(self, server_round, parameters, client_manager):
        return [(proxy, FitIns(parameters, {})) for proxy in self._proxies]

    def aggregate_fit(self, server_round, results, failures):
        self.mean = results[0][1].parameters
        return None, {}


def _run_workflow(grid: _Grid, workflow: SecAggPlusWorkflow) -> tuple[list[np.ndarray], float]:
    """The mean (empty if the workflow halted), and the server's seconds."""
    strategy = _Strategy(grid)
    context = LegacyContext(_context(0), strategy=strategy)
    context.state[constant.MAIN_CONFIGS_RECORD] = ConfigRecord({constant.Key.CURRENT_ROUND: 1})
    context.state[constant.MAIN_PARAMS_RECORD] = ArrayRecord()
    started = time.process_time()
    workflow(grid, context)
    seconds = time.process_time() - started - grid.seconds
    return [] if strategy.mean is None else parameters_to_ndarrays(strategy.mean), seconds


def relative_error(
    mean: list[np.ndarray], updates: list[list[np.ndarray]], weights: list[float]
) -> float:
    """The Euclidean distance from the true weighted mean, over that mean's length."""
    error = length = 0.0
    for tensor, parts in zip(mean, zip(*updates, strict=True), strict=True):
        true = sum(w * part.astype(np.float64) for w, part in zip(weights, parts, strict=True))
        true /= sum(weights)
        error += np.square(tensor - true).sum()
        length += np.square(true).sum()
    return float(np.sqrt(error / length))


def measure(
    updates: list[list[np.ndarray]],
    *,
    neighbours: int | None = None,
    dropouts: int = 0,
    weights: list[float] | None = None,
) -> dict:
    """One round's CPU seconds, upload and error. The last `dropouts` clients never upload.

    `neighbours` is Flower's `num_shares`, which counts the client itself; None is all clients. The
    threshold is 70% of it, or the largest with which the round finishes. `client_seconds` and the
    upload are means over the clients that stayed; `total_seconds` counts everyone.
    """
    logging.getLogger("flwr").disabled = True
    TaskIdentity.run_id, TaskIdentity.node_id, TaskIdentity.task_id = _RUN, 0, 1
    weights = [1] * len(updates) if weights is None else np.asarray(weights).tolist()
    shares, staying = neighbours or len(updates), len(updates) - dropouts
    for threshold in range(min(-(-7 * shares // 10), shares - 1, staying), 1, -1):
        grid = _Grid(updates, weights, dropouts)
        workflow = SecAggPlusWorkflow(neighbours or 1.0, threshold, max_weight=float(max(weights)))
        mean, server_seconds = _run_workflow(grid, workflow)
        if mean:
            break
    else:
        raise RuntimeError(f"SecAgg+ cannot finish with {dropouts} dropouts at any threshold")
    parameters = sum(tensor.size for tensor in updates[0])
    upload = sum(grid.upload_bytes[node] for node in grid.survivors) / staying
    return {
        "clients": len(updates),
        "parameters": parameters,
        "neighbours": shares,
        "threshold": threshold,
        "dropouts": dropouts,
        "total_seconds": server_seconds + sum(grid.client_seconds.values()),
        "client_seconds": sum(grid.client_seconds[node] for node in grid.survivors) / staying,
        "server_seconds": server_seconds,
        "upload_bytes_per_parameter": upload / parameters,
        "exchanges": grid.exchanges,
        "relative_error": relative_error(mean, updates[:staying], weights[:staying]),
    }


class _Training(_Strategy):
    """Takes the mean as the next model. As float64 it would double what is sent down."""

    def aggregate_fit(self, server_round, results, failures):
        mean = parameters_to_ndarrays(results[0][1].parameters)
        self.mean = [tensor.astype(np.float32) for tensor in mean]
        return ndarrays_to_parameters(self.mean), {}


def _client(node: int, step: Callable) -> Callable[[Message], Message]:
    context = _context(node)

    def fit(message: Message, _: Context) -> Message:
        model = parameters_to_ndarrays(recorddict_to_fitins(message.content, False).parameters)
        result = FitRes(Status(Code.OK, ""), ndarrays_to_parameters(step(model)), 1, {})
        return Message(fitres_to_recorddict(result, keep_input=False), reply_to=message)

    return lambda message: secaggplus_mod(message, context, fit)


def train(
    make_grid: Callable, model: list[np.ndarray], steps: list[Callable]
) -> Iterator[list[np.ndarray]]:
    """The model after each round. A client applies its step to the model that it is sent.

    `make_grid` gets each node's function from a message to its reply. Nothing is saved to disk,
    and the mean is neither averaged again nor checked by the clients.
    """
    logging.getLogger("flwr").disabled = True
    grid = make_grid({node: _client(node, step) for node, step in enumerate(steps, _FIRST_NODE)})
    threshold = min(-(-7 * len(steps) // 10), len(steps) - 1)
    workflow, strategy = SecAggPlusWorkflow(1.0, threshold, max_weight=1.0), _Training(grid)
    context = LegacyContext(_context(0), strategy=strategy)
    state = context.state
    state[constant.MAIN_PARAMS_RECORD] = parameters_to_arrayrecord(
        ndarrays_to_parameters(model), keep_input=False
    )
    for number in count(1):
        state[constant.MAIN_CONFIGS_RECORD] = ConfigRecord({constant.Key.CURRENT_ROUND: number})
        strategy.mean = None
        workflow(grid, context)
        if strategy.mean is None:
            raise RuntimeError("SecAgg+ halted")
        yield strategy.mean


def run(quick: bool = False) -> list[dict]:
    """Flower alone, at the sizes that the comparisons use."""
    cases = [(10, 1_000_000, None, 0), (20, 1_000_000, None, 6), (100, 100_000, 21, 10)]
    random, rows = np.random.default_rng(0), []
    for clients, parameters, neighbours, dropouts in [(10, 10_000, 5, 1)] if quick else cases:
        updates = [[0.1 * random.standard_normal(parameters, np.float32)] for _ in range(clients)]
        rows.append(measure(updates, neighbours=neighbours, dropouts=dropouts))
    return rows


if __name__ == "__main__":
    for row in run():
        print(row)
