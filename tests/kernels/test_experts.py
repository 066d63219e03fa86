import pytest
import torch

from kimi_kernels import ExpertWeights, SharedExpert, reference
from tests.kernels.support import assert_matches, view_of_wider


def random_experts(layouts, experts, rows, columns, dtype, unused=()):
    """The same weights in each layout. Experts in `unused` are NaN."""
    stacks = [
        ExpertWeights.empty(layout, experts, rows, columns, dtype, torch.empty(0).device)
        for layout in layouts
    ]
    for expert in range(experts):
        size = torch.nan if expert in unused else columns**-0.5
        dense = torch.randn(rows, columns) * size
        words = torch.randint(-(2**31), 2**31, (rows, columns // 8), dtype=torch.int32)
        scales = ((torch.rand(rows, columns // 32) + 0.5) * size / 4).to(dtype)
        for stack in stacks:
            stack.write_values(expert, dense if stack.scales is None else words)
            if stack.scales is not None:
                stack.write_scales(expert, scales)
    return stacks


def assert_moe_matches(ops, dtype, int4, tokens, experts, top_k, hidden, width, shared_width):
    x = view_of_wider(tokens, hidden, dtype=dtype)
    layouts = (ops.int4_layout("int4", x.device), "int4") if int4 else ("dense", "dense")
    gate_up = random_experts(layouts, experts, 2 * width, hidden, dtype, unused=[0])
    down = random_experts(layouts, experts, hidden, width, dtype, unused=[0])
    ids = (torch.rand(tokens, experts - 1).argsort(dim=1)[:, :top_k] + 1).int()
    ids[-1, -1] = -1
    weights = torch.rand(tokens, top_k)
    shared = None
    if shared_width:
        shared = SharedExpert(
            torch.randn(2 * shared_width, hidden, dtype=dtype) * hidden**-0.5,
            torch.randn(hidden, shared_width, dtype=dtype) * shared_width**-0.5,
        )
    expected = reference.moe(x, ids, weights, gate_up[1], down[1], shared)
    assert_matches(ops.moe(x, ids, weights, gate_up[0], down[0], shared), expected)


@pytest.mark.parametrize("int4", [False, True], ids=["dense", "int4"])
@pytest.mark.parametrize(
    ("tokens", "experts", "top_k", "hidden", "width", "shared_width"),
    [(1, 6, 3, 640, 64, 64), (7, 5, 2, 96, 288, 40), (70, 3, 2, 128, 32, 0)],
    ids=["split", "odd sizes", "several tiles each"],
)
def test_moe(ops, dtype, int4, tokens, experts, top_k, hidden, width, shared_width):
    assert_moe_matches(ops, dtype, int4, tokens, experts, top_k, hidden, width, shared_width)


def test_moe_with_the_shared_expert_apart_and_the_batch_in_parts(ops, dtype, monkeypatch):
    monkeypatch.setattr(ops.experts, "MOST_FUSED_TOKENS", 4)
    monkeypatch.setattr(ops.experts, "MOST_PAIRS", 12)
    assert_moe_matches(ops, dtype, True, tokens=9, experts=3, top_k=2, hidden=64, width=32, shared_width=32)


@pytest.mark.slow
def test_moe_at_the_width_of_one_kimi_rank(ops, dtype):
    assert_moe_matches(
        ops, dtype, True, tokens=1, experts=3, top_k=2, hidden=7168, width=256, shared_width=256
    )


def test_the_twin_reads_the_published_code():
    weights = ExpertWeights.empty("int4", 1, 1, 32, torch.float32, "cpu")
    weights.write_values(0, torch.full((1, 4), 0xFEA98710 - 2**32, dtype=torch.int32))
    weights.write_scales(0, torch.tensor([[0.5]]))
    assert (weights.expanded(0, torch.float32) * 2).tolist() == [[-8, -7, -1, 0, 1, 2, 6, 7] * 4]


@pytest.mark.parametrize("layout", ["int4-gpu", "int4-npu"])
def test_packing_has_an_inverse_and_takes_half_a_byte(layout):
    packed, published = random_experts([layout, "int4"], 2, 6, 160, torch.bfloat16)
    for actual, expected in zip(packed.read(1), published.read(1), strict=True):
        assert torch.equal(actual, expected)
    assert (
        ExpertWeights.empty(layout, 384, 512, 7168, torch.bfloat16, "meta").values.nbytes
        == 384 * 512 * 7168 // 2
    )


def test_another_devices_packing_is_refused(triton_ops, device):
    gate_up, down = (ExpertWeights.empty("int4", 2, rows, 32, torch.float32, device) for rows in (64, 32))
    x, ids = torch.ones(1, 32, device=device), torch.zeros(1, 1, dtype=torch.int32, device=device)
    with pytest.raises(ValueError, match="on this device, not 'int4'"):
        triton_ops.moe(x, ids, ids.float(), gate_up, down)
