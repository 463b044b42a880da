"""A member's own idea of what to sum next, and its update for it.

With a `Worker` the server names the job. With a `Trainer` the member does, from its ledger: the
task's questions, then training, then one evaluation.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from msgspec.structs import replace

from veilsum.arrays import Array
from veilsum.encoding.job import MAX_METRICS, Job
from veilsum.encoding.layout import Layout, TensorSpec
from veilsum.encoding.numbers import HEAVIEST, LIGHTEST
from veilsum.encoding.tensors import flatten
from veilsum.errors import Behind, InputError
from veilsum.federation.policy import Policy
from veilsum.roles.ledger import KeptModel, Ledger
from veilsum.roles.work import Contribution, Progress, Trainer, Worker
from veilsum.wire.blob import Blob

MAX_ANSWERS = 1 << 20
_WORKER = ("base", "contribute")
_TRAINER = ("metrics", "question", "answer", "initial_model", "train", "evaluate")


class WorkerAgenda:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker

    def begin(self, ledger: Ledger) -> Ledger:
        return ledger

    def next_job(self, ledger: Ledger) -> Job | None:
        return None

    def check(self, ledger: Ledger, job: Job) -> None:
        if job.kind == "statistics":
            raise Behind("this member has no task that asks questions")

    def base(self, ledger: Ledger, job: Job) -> list[Array] | None:
        base = self._worker.base(job) if job.kind == "mean" else None
        return None if base is None else flatten(base).arranged(job.layout)

    def contribute(self, ledger: Ledger, job: Job, progress: Progress) -> Contribution:
        return self._worker.contribute(job, progress.round)

    def keep(self, layout: Layout, tensors: list[Array]) -> Blob:
        return layout.blob(tensors)


class TrainerAgenda:
    def __init__(self, trainer: Trainer, policy: Policy) -> None:
        self._trainer, self._policy = trainer, policy
        self._metrics = () if policy.private else tuple(trainer.metrics)
        if len(self._metrics) > MAX_METRICS:
            raise InputError(f"a task may have at most {MAX_METRICS} metrics")

    def begin(self, ledger: Ledger) -> Ledger:
        """Make the initial model, once the last question is answered."""
        if ledger.model is not None or self._question(ledger) is not None:
            return ledger
        initial = flatten(self._trainer.initial_model(ledger.facts))
        weights = Blob(*(tensor.copy() for tensor in initial.arrays))
        return replace(ledger, model=KeptModel(initial.layout, weights))

    def next_job(self, ledger: Ledger) -> Job | None:
        if ledger.model is None:
            return self._question(ledger)
        if not ledger.training_is_over(self._policy):
            return Job("mean", ledger.model.layout, self._metrics)
        if self._metrics and not ledger.evaluated:
            return Job("evaluation", metrics=self._metrics)
        return None

    def check(self, ledger: Ledger, job: Job) -> None:
        if job != self.next_job(ledger):
            raise Behind("the server asks for another sum than this member's task has next")

    def base(self, ledger: Ledger, job: Job) -> list[Array] | None:
        if ledger.model is None or job.kind != "mean":
            return None
        return ledger.model.layout.arrays(ledger.model.weights)

    def contribute(self, ledger: Ledger, job: Job, progress: Progress) -> Contribution:
        trained = ledger.trained()
        if trained is None:
            answer = np.asarray(self._trainer.answer(ledger.facts))
            if answer.dtype.kind not in "iub":
                raise InputError(f"the answer to a question is {answer.dtype}, not integers")
            return Contribution(answer.astype(np.int64))
        if job.kind == "evaluation":
            return Contribution(metrics=self._trainer.evaluate(trained.model, trained.facts))
        return self._trainer.train(trained.model, trained.facts, progress)

    def keep(self, layout: Layout, tensors: list[Array]) -> Blob:
        """A copy: the tensors may be a network's own, which other members' trainers share."""
        size = sum(tensor.nbytes for tensor in tensors)
        return Blob.collect(size, (run.join(tensors) for run in layout.runs))

    def _question(self, ledger: Ledger) -> Job | None:
        question = None if self._policy.private else self._trainer.question(ledger.facts)
        if question is None:
            return None
        if question.length + sum(map(len, ledger.facts)) > MAX_ANSWERS:
            raise InputError(
                f"a task's questions are past the limit of {MAX_ANSWERS} values in all"
            )
        layout = Layout((TensorSpec("", (question.length,), "int64"),))
        return Job("statistics", layout, max_value=question.max_value, weighted=False)


def agenda_for(work: Worker | Trainer, policy: Policy) -> WorkerAgenda | TrainerAgenda:
    if isinstance(work, Trainer):
        return TrainerAgenda(work, policy)
    wanted = _WORKER if hasattr(work, "contribute") else _TRAINER
    if missing := [name for name in wanted if not hasattr(work, name)]:
        raise InputError(f"{type(work).__name__} lacks {', '.join(missing)}")
    return WorkerAgenda(work)


def check_weight(weight: Any) -> float:
    weight = _number(weight, "a weight")
    if weight < 0:
        raise InputError("a weight is negative")
    if weight and not LIGHTEST <= weight <= HEAVIEST:
        raise InputError(f"a weight must be 0, or from {LIGHTEST} to {HEAVIEST}")
    return float(weight)


def weight_for(policy: Policy, job: Job, claimed: Any) -> float:
    """The weight that a member uploads with, where the roster does not fix it."""
    if policy.private or not job.weighted:
        return 1.0
    weight = check_weight(claimed)
    if policy.max_weight is not None and weight > policy.max_weight:
        raise InputError(f"the weight is past max_weight={policy.max_weight}: raise that")
    return weight


def metrics_for(job: Job, metrics: Mapping[str, Any]) -> tuple[float, ...]:
    """The job's metrics, and no others."""
    values = tuple(_number(metrics.get(name, 0.0), f"metric {name!r}") for name in job.metrics)
    for name, value in zip(job.metrics, values, strict=True):
        if abs(value) > HEAVIEST:
            raise InputError(f"metric {name!r} is past the limit of {HEAVIEST}")
    return values


def _number(value: Any, what: str) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        raise InputError(f"{what} is not a number") from None
    if not math.isfinite(number):
        raise InputError(f"{what} is NaN or infinite")
    return number
