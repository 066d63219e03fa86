import inspect
import subprocess
import sys

import pytest
import torch

from kimi_kernels import BackendError, load_backend, plan_decode, reference
from kimi_kernels.tracing import trace_launches
from tests.kernels.support import ints


def test_both_backends_have_the_same_signatures(triton_ops):
    assert triton_ops.__all__ == reference.__all__
    for name in reference.__all__:
        assert inspect.signature(getattr(triton_ops, name)) == inspect.signature(getattr(reference, name))


def test_auto_is_the_twins_on_a_cpu_and_unknown_names_are_refused():
    assert load_backend("auto", "cpu") is reference
    with pytest.raises(BackendError, match="choose auto, triton or torch"):
        load_backend("cuda", "cpu")


def test_the_interpreter_starts_even_after_triton_was_imported(triton_ops, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    program = (
        "import torch, triton.language, kimi_kernels\n"
        "ops = kimi_kernels.load_backend('triton', 'cpu')\n"
        "print(ops.rms_norm(torch.full((1, 2), 3.0), torch.ones(2), 0.0)[0].round().tolist())"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stdout.strip() == "[[1.0, 1.0]]", result.stderr


def test_tracing_catches_a_page_outside_the_cache(triton_ops, device):
    if device.type != "cpu":
        pytest.skip("tracing watches the interpreter")
    plan = plan_decode(ints([[1]]), ints([4]), 16)
    with trace_launches(), pytest.raises(Exception, match="which no argument holds"):
        triton_ops.gqa_decode(torch.ones(1, 1, 16), torch.ones(1, 1, 16, 32), plan, 1.0)
