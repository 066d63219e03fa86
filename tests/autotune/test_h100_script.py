"""What `benchmarks/h100.py --rehearse` cannot try: the GPU's own command lines, and its time limits."""

import os
import runpy
from types import SimpleNamespace

import pytest

from kimi_autotune.__main__ import build_parser
from tests.autotune.support import ROOT, run_module

script = SimpleNamespace(**runpy.run_path(str(ROOT / "benchmarks" / "h100.py")))


def test_the_gpus_commands_parse_and_end_within_ten_minutes(tmp_path):
    spare = (
        script.TOTAL_SECONDS - 2 * script.TEST_SECONDS - script.BENCH_SECONDS
    )  # if the tests take their all
    steps = {name: script.plan(name, tmp_path, False, spare) for name in script.STEPS}
    assert sum(step.seconds for step in steps.values()) < 600
    tune, bench = (build_parser().parse_args(steps[name].commands[0][1:]) for name in ("tune", "bench"))
    assert tune.budget > 120 and tune.json != bench.json
    assert (ROOT / tune.model / "config.json").is_file() and bench.tensor_parallel_size == 8


@pytest.mark.parametrize(
    ("statement", "seconds", "outcome"),
    [("pass", 60, "passed"), ("1 / 0", 60, "failed"), ("import time; time.sleep(60)", 0.5, "out of time")],
)
def test_a_step_ends_in_one_of_three_ways(statement, seconds, outcome, tmp_path):
    with (tmp_path / "log").open("a") as log:
        assert (
            script.run(script.Step([["timeit", "-n1", statement]], seconds), dict(os.environ), log) == outcome
        )
    assert ("ZeroDivisionError" in (tmp_path / "log").read_text()) == (outcome == "failed")


def test_it_refuses_to_pass_a_cpu_off_as_a_gpu(tmp_path):
    result = run_module("benchmarks.h100", tmp_path / "out", CUDA_VISIBLE_DEVICES="")
    assert result.returncode == 2 and "sees no GPU" in result.stderr and not (tmp_path / "out").exists()
