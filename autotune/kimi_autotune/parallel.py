"""Runs each job in a forked process, so that a compiler that aborts or hangs loses only that job."""

import gc
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

import torch

Item = TypeVar("Item")
Result = TypeVar("Result")

JOB_SECONDS = 300


@dataclass(frozen=True)
class Crash:
    reason: str


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def run_forked(
    job: Callable[[Item], Result], items: Sequence[Item], workers: int, seconds: float = JOB_SECONDS
) -> Iterator[tuple[int, Result | Crash]]:
    """Yield (index, result) as jobs end. Items are inherited, not pickled; a job must not touch the device."""
    context = multiprocessing.get_context("fork")
    waiting = list(enumerate(items))[::-1]
    running: dict[Any, tuple[int, Any, float]] = {}
    try:
        while waiting or running:
            while waiting and len(running) < workers:
                index, item = waiting.pop()
                receiver, sender = context.Pipe(duplex=False)
                process = context.Process(target=_work, args=(job, item, sender))
                process.start()
                sender.close()
                running[receiver] = index, process, time.monotonic() + seconds
            ready = wait(list(running), timeout=1)
            for receiver, (index, process, deadline) in list(running.items()):
                if receiver in ready or time.monotonic() > deadline:
                    del running[receiver]
                    yield index, _collect(receiver, process, receiver in ready, seconds)
    finally:
        for _, process, _ in running.values():
            process.kill()
            process.join()


def settle_after_fork() -> None:
    gc.freeze()  # collecting the parent's garbage could call into a device context that is not ours
    torch.set_num_threads(1)  # OpenMP would wait for ever for the parent's threads


def _work(job: Callable[[Any], Any], item: Any, sender: Connection) -> None:
    settle_after_fork()
    try:
        sender.send(job(item))
    except KeyboardInterrupt:
        pass  # the parent got it too
    except Exception as error:
        sender.send(Crash(describe(error)))


def _collect(receiver: Connection, process: Any, ready: bool, seconds: float) -> Any:
    try:
        return receiver.recv() if ready else Crash(f"no result after {seconds:g} s")
    except EOFError:
        process.join()
        return Crash(f"the process died with status {process.exitcode}")
    finally:
        process.kill()
        process.join()
        receiver.close()


def describe(error: BaseException) -> str:
    """One line on the root cause. Triton wraps errors once for each nested function, source excerpt first."""
    while error.__cause__ is not None:
        error = error.__cause__
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return f"{type(error).__name__}: {lines[-1] if lines else ''}"[:300]
