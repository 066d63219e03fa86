"""Launches that a check must judge in a known way: `python -m tests.autotune.probes TARGET` prints reports."""

import json
import sys
from dataclasses import asdict

import torch
import triton
import triton.language as tl

from kimi_autotune.compilers import compile_launches
from kimi_autotune.output import describe_tiles
from kimi_autotune.search import Rig, prune
from kimi_kernels import ops
from kimi_kernels.target import TARGETS, use_target
from kimi_kernels.tiles import Launch, Tiles, record_launches, use_tiles


@triton.jit
def careless_kernel(x):
    square = x + tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
    tl.store(square, tl.dot(tl.load(square), tl.load(square), input_precision="tf32"))


@triton.jit
def broken_kernel(x):
    tl.static_assert(False)


@triton.jit
def gate_up_kernel(x, indices):
    """Named after a kernel that may not gather single elements."""
    tl.store(x + tl.arange(0, 64), tl.load(x + tl.load(indices + tl.arange(0, 64))))


def flash_call():
    query, starts = torch.empty(256, 2, 128, dtype=torch.bfloat16), torch.empty(2, dtype=torch.int32)
    ops.flash_attention(query, query, query, starts, starts, 1.0, False)


def flash_launch(target, **tiles):
    with use_target(target), use_tiles(**tiles), record_launches(run=False) as launches:
        flash_call()
    return launches[0]


def pruned():
    """`python -m tests.autotune.probes prune` prints what the tuner would not run on Hopper."""
    candidates = [Tiles(128, 64, warps=8, stages=3), Tiles(128, 128, warps=8, stages=5)]
    dropped = prune(flash_call, "flash", candidates, Rig(TARGETS["sm_90"], None, 2, None, {}))
    print(json.dumps({describe_tiles(tiles): reason for tiles, reason in dropped.items()}))


def main():
    target, x = TARGETS[sys.argv[1]], torch.empty(1024)
    warps = 0 if target.is_ascend else 8
    launches = {
        "chosen": flash_launch(target),
        "oversized": flash_launch(
            target, flash=Tiles(128, 256 if target.is_ascend else 128, warps=warps, stages=5)
        ),
        "broken": Launch(broken_kernel, 1, (x,), Tiles()),
    }
    if target.is_ascend:
        launches["gather"] = Launch(gate_up_kernel, 1, (x, x.int()), Tiles())
    if target.arch == "sm_90":
        launches["tf32"] = Launch(careless_kernel, 1, (x,), Tiles())
        launches["spill"] = flash_launch(target, flash=Tiles(128, 64, warps=4, stages=2, registers=128))
    names, reports = list(launches), compile_launches(list(launches.values()), target, 1)
    print(json.dumps({names[index]: asdict(report) for index, report in reports}))


if __name__ == "__main__":
    pruned() if sys.argv[1] == "prune" else main()
