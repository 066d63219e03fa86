"""Other people's ways to do an operation's job, for `bench` to time beside ours."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from torch import Tensor

from kimi_kernels.calls import Call


@dataclass(frozen=True)
class Baseline:
    name: str
    prepare: Callable[[], Callable[[], Tensor]]


def baselines(call: Call) -> Iterator[Baseline]:
    yield from ()
