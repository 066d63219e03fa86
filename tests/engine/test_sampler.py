import pytest
import torch

from kimi_triton.engine.request import Request
from kimi_triton.engine.sampler import Draws, Sampled, choose_tokens
from kimi_triton.engine.scheduler import NON_FINITE

COUNT = 40_000
CHI_SQUARE_LIMIT = 29.59  # exceeded one time in a thousand at 10 degrees of freedom, and more rarely at fewer
PROBABILITIES = torch.tensor([0.02, 0.3, 0.05, 0.01, 0.2, 0.03, 0.15, 0.04, 0.06, 0.1, 0.04])


def draws_for(logits, temperature=1.0, top_p=None, seeds=None, positions=0):
    def column(values, dtype):
        return torch.as_tensor(values, dtype=dtype, device=logits.device).expand(len(logits))

    return Draws(
        column(temperature, torch.float32),
        column(range(len(logits)) if seeds is None else seeds, torch.int64),
        column(positions, torch.int32),
        None if top_p is None else column(top_p, torch.float32),
    )


def chi_square(token_ids, weights):
    counts = torch.bincount(token_ids.cpu(), minlength=len(weights))
    expected = len(token_ids) * weights / weights.sum()
    assert not counts[weights == 0].any()
    return ((counts - expected) ** 2 / expected)[weights > 0].sum()


def random_logits(device, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device)


@pytest.mark.parametrize("varied", [{}, {"seeds": 7, "positions": range(COUNT)}], ids=["seeds", "positions"])
@pytest.mark.parametrize("temperature", [1.0, 0.6, 2.0])
def test_draws_follow_the_tempered_distribution(device, temperature, varied):
    logits = PROBABILITIES.log().expand(COUNT, -1).to(device)
    token_ids = choose_tokens(logits, draws_for(logits, temperature, **varied))
    assert chi_square(token_ids, PROBABILITIES ** (1 / temperature)) < CHI_SQUARE_LIMIT
    assert chi_square(token_ids, PROBABILITIES ** (1.1 / temperature)) > CHI_SQUARE_LIMIT


@pytest.mark.parametrize(
    ("top_p", "kept"), [(1e-300, [1]), (0.49, [1, 4]), (0.7, [1, 4, 6, 9]), (1.0, list(range(11)))]
)
def test_top_p_keeps_the_fewest_tokens_that_reach_it(device, top_p, kept):
    logits = PROBABILITIES.log().expand(COUNT, -1).to(device)
    weights = torch.zeros(11)
    weights[kept] = PROBABILITIES[kept]
    assert chi_square(choose_tokens(logits, draws_for(logits, top_p=top_p)), weights) < CHI_SQUARE_LIMIT


def test_a_row_draws_the_same_alone_and_in_a_mixed_batch(device):
    logits = random_logits(device, 6, 163_840)
    rows = [(0, 1, 1), (1, 1, -(2**63)), (0.7, 0.9, 2**63 - 1), (1e-30, 1, 4), (1, 0.5, 5), (1e6, 1, 6)]
    together = choose_tokens(logits, draws_for(logits, *zip(*rows, strict=True))).tolist()
    for row, (temperature, top_p, seed), token_id in zip(logits[:, None], rows, together, strict=True):
        draws = draws_for(row, temperature, top_p if top_p < 1 else None, seed) if temperature else None
        assert choose_tokens(row, draws).item() == token_id
    assert [together[0], together[3]] == logits[[0, 3]].argmax(-1).tolist()


@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("greedy", [True, False])
def test_a_non_finite_logit_marks_its_row_only(device, poison, greedy):
    logits = random_logits(device, 3, 50)
    draws = None if greedy else draws_for(logits, top_p=0.9)
    first, _, last = choose_tokens(logits, draws).tolist()
    logits[1, 17] = poison
    assert choose_tokens(logits, draws).tolist() == [first, NON_FINITE, last]


def test_each_request_gets_the_log_probabilities_that_it_asked_for(device):
    requests = [Request(0, [1], 2, num_logprobs=count) for count in (None, 0, 2, 20)]
    logits = (PROBABILITIES.log() + 3).expand(4, -1).to(device)
    token_ids, scores = Sampled(requests, logits, torch.tensor([0, 2, 3, 4], device=device)).read()
    assert token_ids == [0, 2, 3, 4]
    assert scores[0] is None
    assert [each.logprob for each in scores[1:]] == pytest.approx(PROBABILITIES[2:5].log().tolist(), abs=1e-5)
    assert [len(each.top) for each in scores[1:]] == [0, 2, 11]
    assert dict(scores[2].top) == pytest.approx({1: -1.203973, 4: -1.609438}, abs=1e-5)
