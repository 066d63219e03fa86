import pytest
import torch

from kimi_kernels import reference
from tests.kernels.support import assert_matches, view_of_wider


@pytest.mark.parametrize(("tokens", "width"), [(3, 7168), (19, 96)])
@pytest.mark.parametrize("with_residual", [False, True])
def test_rms_norm(ops, dtype, tokens, width, with_residual):
    x, weight = view_of_wider(tokens, width, dtype=dtype), torch.randn(width, dtype=dtype)
    x[0] *= 1e-3  # where epsilon matters
    residual = torch.randn(tokens, width, dtype=dtype) if with_residual else None
    out, total = ops.rms_norm(x, weight, 1e-5, residual)
    expected, expected_total = reference.rms_norm(x, weight, 1e-5, residual)
    assert_matches(out, expected)
    assert torch.equal(total, expected_total)


@pytest.mark.parametrize("with_residual", [False, True])
def test_layer_norm(ops, dtype, with_residual):
    x, (weight, bias) = torch.randn(5, 1152, dtype=dtype) + 3, torch.randn(2, 1152, dtype=dtype)
    arguments = x, weight, bias, 1e-5, view_of_wider(5, 1152, dtype=dtype) if with_residual else None
    for actual, expected in zip(ops.layer_norm(*arguments), reference.layer_norm(*arguments), strict=True):
        assert_matches(actual, expected)


@pytest.mark.parametrize(("tokens", "width"), [(2, 2304), (21, 88)])
def test_swiglu(ops, dtype, tokens, width):
    gate_up = view_of_wider(tokens, 2 * width, dtype=dtype)
    gate_up[0, :2] = torch.tensor([-200.0, 20.0])
    assert_matches(ops.swiglu(gate_up), reference.swiglu(gate_up))


def test_a_strided_last_axis_is_refused(triton_ops, device):
    x = torch.ones(8, 4, device=device).T
    with pytest.raises(ValueError, match="last axis must be contiguous"):
        triton_ops.rms_norm(x, torch.ones(8, device=device), 1e-5)


@pytest.mark.parametrize(
    ("make_weight", "message"),
    [
        (lambda ones: ones[::2], "weight must be contiguous"),
        (lambda ones: ones[:7], r"must have shape \[8\]"),
    ],
)
def test_a_weight_that_would_be_misread_is_refused(triton_ops, device, make_weight, message):
    with pytest.raises(ValueError, match=message):
        triton_ops.rms_norm(torch.ones(2, 8, device=device), make_weight(torch.ones(16, device=device)), 1e-5)
