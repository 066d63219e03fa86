"""The process that owns the device during `tune`: it shares the time among a model's problems."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from kimi_autotune.output import describe_tiles
from kimi_autotune.search import Rig, Search
from kimi_autotune.steps import build_model, cases_of, decode_step, image_step, launches_of, prefill_step
from kimi_autotune.timing import Timer
from kimi_autotune.workload import Step, Workload
from kimi_kernels import load_backend
from kimi_kernels.calls import Call
from kimi_kernels.target import target_of
from kimi_kernels.tiles import LAST_BUCKET, Problem, record_launches
from kimi_kernels.tuning import read_table, save_entries, user_table
from kimi_triton.device import select_device
from kimi_triton.model import Model
from kimi_triton.model.rehearsal import buckets

CONTEXT = 4096  # tokens behind each decode, and behind a prefill that has a prefix
LEAST_BATCH = 8  # candidates to a round; a round also has one for each compiler
# A server runs a decode step for every token, and a prefill or an image once for many.
DECODE_WEIGHT, OTHER_WEIGHT = 1.0, 0.25


@dataclass(frozen=True)
class Options:
    device: str
    workers: int
    deadline: float  # on time.monotonic()
    retune: bool


@dataclass
class Task:
    call: Call
    operation: str
    weight: float  # its share of the time of the steps that it is part of
    spent: float = 0.0

    @property
    def problem(self) -> Problem:
        """Asked anew each time, because the gate/up's tiles are part of the down's problem."""
        return next(
            each.problem for each in launches_of(self.call) if each.problem.operation == self.operation
        )


def tuning_steps(workload: Workload, interpreted: bool) -> Iterator[Step]:
    context, patches = (workload.page_size, 4) if interpreted else (CONTEXT, LAST_BUCKET)
    most_tokens = min(workload.max_tokens, LAST_BUCKET)
    yield from (
        decode_step(requests, context) for requests in buckets(min(workload.max_requests, most_tokens))
    )
    for tokens in buckets(most_tokens):
        # MLA attends to a prefix in a launch of its own, so one step holds both of its problems.
        yield prefill_step(tokens, context if workload.config.is_mla or tokens < 512 else 0)
    if vision := workload.config.vision:
        yield from map(image_step, buckets(patches, least=min(patches, 64 * vision.merge**2)))


def plan_tasks(model: Model, workload: Workload, timer: Timer) -> list[Task]:
    """Time every launch of every step once, to learn where the model spends its time."""
    tasks: dict[Problem, Task] = {}
    for step in tuning_steps(workload, interpreted=model.device.type == "cpu"):
        timed = []
        for case in cases_of(model, workload, step):
            with record_launches(run=True) as launches:
                case.call()
            timed += [(case.call, each, case.repeats * timer(each.run)) for each in launches]
        scale = (DECODE_WEIGHT if step.decodes else OTHER_WEIGHT) / sum(seconds for _, _, seconds in timed)
        for call, launch, seconds in timed:
            if workload.wants(launch):
                task = tasks.setdefault(launch.problem, Task(call, launch.problem.operation, 0.0))
                task.weight += seconds * scale
    return list(tasks.values())


@torch.inference_mode()
def run_tuner(
    workload: Workload, options: Options, crashed: dict[str, str], tell: Callable[..., None]
) -> None:
    """Search until the spaces or the time run out, saving after every round. `tell(kind, value)` reports."""
    device = select_device(options.device)
    ops, target = load_backend("triton", device), target_of(device)
    if (device.type == "cpu") != (target.vendor == "interpreter"):
        raise ValueError(f"Timings from {device} must not reach the table of {target.arch}.")
    stored = read_table(user_table(target), target)
    tell("table", user_table(target))
    rig = Rig(target, Timer(device), options.workers, lambda name: tell("running", name), crashed)
    planned = workload.launches(ops, target)
    if rig.can_compile_ahead:
        rig.compile_ahead(planned)
    tasks = plan_tasks(build_model(workload, ops, device), workload, rig.timer)
    searches: dict[Problem, Search] = {}

    def out_of_time() -> bool:
        return time.monotonic() > options.deadline

    total = len(tasks)
    while tasks and not out_of_time():
        # Each problem's part of the time follows its weight. A round is taken to cost a second before it is run.
        task = max(tasks, key=lambda each: each.weight / (1 + each.spent))
        problem, start = task.problem, time.monotonic()
        if problem not in searches:
            searches[problem] = Search(
                task.call, problem, None if options.retune else stored.get(problem.key), rig
            )
        search = searches[problem]
        if search.untried():
            if entry := search.advance(max(LEAST_BATCH, options.workers), out_of_time):
                save_entries([entry], target)
            tell("row", _row(search))
        task.spent += time.monotonic() - start
        if not search.untried():
            tasks.remove(task)
        tell("progress", (total - len(tasks), total))
    tell("done", len(tasks))


def _row(search: Search) -> dict[str, Any]:
    def microseconds(seconds: float | None) -> float | None:
        return (
            None if seconds is None or search.rig.target.vendor == "interpreter" else round(seconds * 1e6, 2)
        )

    operation, dtype, _ = search.problem.key
    return {
        "operation": operation,
        "dtype": dtype,
        "shape": dict(search.problem.shape),
        "tiles": describe_tiles(search.best) if search.seconds else None,
        "microseconds": microseconds(search.seconds.get(search.best)),
        "heuristic_microseconds": microseconds(search.seconds.get(search.heuristic)),
        "tried": len(search.tried),
        "untried": len(search.untried()),
        "dropped": {describe_tiles(tiles): reason for tiles, reason in search.dropped.items()},
    }
