import pytest
import torch

from kimi_kernels import reference

RULES = [(0, 1.0), (1, 1.0), (20, 1.0), (0, 0.9), (0, 1e-30), (300, 0.5), (0, 0.999)]


def sorted_cutoff(row, top_k, top_p):
    ranked = row.double().sort(descending=True).values
    if top_k:
        ranked = ranked[ranked >= ranked[top_k - 1]]
    if top_p < 1:
        ranked = ranked[ranked.cumsum(0) - ranked < top_p * ranked.sum()]
    return float(ranked[-1]) if top_k or top_p < 1 else 0.0


@pytest.mark.parametrize(("vocabulary", "rules"), [(4099, RULES), (163_840, RULES[3:4])], ids=["odd", "kimi"])
def test_the_cutoff_is_that_of_a_sort(ops, dtype, vocabulary, rules):
    logits = 4 * torch.randn(len(rules), vocabulary)
    logits = logits.to(dtype).float()  # in 16 bits there are many ties
    weights = (logits - logits.amax(1, keepdim=True)).exp()
    top_ks, top_ps = (torch.tensor(each) for each in zip(*rules, strict=True))
    expected = [sorted_cutoff(row, *rule) for row, rule in zip(weights, rules, strict=True)]
    for backend in (ops, reference):
        assert backend.sampling_cutoff(weights, top_ks.int(), top_ps).tolist() == expected


def test_a_top_k_beyond_the_allowed_tokens_keeps_them_all(ops, device):
    weights = torch.tensor([[0, 1, 0, 0.25, 0]], device=device)
    top_ks, top_ps = torch.tensor([4], dtype=torch.int32, device=device), torch.ones(1, device=device)
    assert ops.sampling_cutoff(weights, top_ks, top_ps).tolist() == [0]
