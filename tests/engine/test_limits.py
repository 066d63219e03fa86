"""What is refused before it reaches the scheduler."""

import dataclasses

import numpy as np
import pytest

from kimi_triton.config import VisionConfig
from kimi_triton.engine.limits import Limits
from kimi_triton.errors import RequestError
from kimi_triton.records.media import Media
from kimi_triton.records.messages import Prompt
from kimi_triton.records.params import SamplingParams

VISION = VisionConfig(144, 1, 2, 80, 14, 2, (8, 8), 4, 1e-5, (0.5,) * 3, (0.5,) * 3)
LIMITS = Limits(max_model_len=10, vocab_size=100, num_pages=1, page_size=16, vision=VISION, media_token_id=7)


def pictured(*starts, shape=(1, 28, 29, 3), dtype=np.uint8, num_tokens=2):
    return Prompt([1, 7, 7, 7, 7, 2], tuple(Media(np.zeros(shape, dtype), at, num_tokens) for at in starts))


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        (Prompt([]), "empty"),
        (Prompt([1] * 10), "10 tokens leave no room.* 10 tokens"),
        (Prompt([1, 100]), "token id 100.* 0 to 99"),
        (Prompt([-1, 1]), "token id -1"),
        (Prompt([1, 2.0]), "a float"),
        (Prompt([[1]]), "a list"),
        (pictured(1, dtype=np.float32), "uint8"),
        (pictured(1, shape=(28, 29, 3)), "uint8"),
        (pictured(1, shape=(1, 0, 29, 3)), "non-empty"),
        (pictured(1, shape=(5, 28, 29, 3)), "5 frames.* at most 4"),
        (pictured(1, num_tokens=3), "makes 2 tokens, not 3"),
        (pictured(4), "Image 0 needs 2 placeholder"),
        (pictured(-3), "Image 0 needs 2 placeholder"),
        (pictured(1, 2), "Image 1 needs 2 placeholder"),
    ],
)
def test_a_bad_prompt_is_refused(prompt, message):
    with pytest.raises(RequestError, match=message) as caught:
        LIMITS.check(prompt, SamplingParams())
    assert caught.value.param == "prompt"


def test_the_limits_are_exact():
    prompt = pictured(1, 3)
    LIMITS.check(prompt, SamplingParams(max_tokens=4, stop_token_ids=[0, 99]))
    for name, value in (("max_tokens", 5), ("stop_token_ids", [100])):
        with pytest.raises(RequestError) as caught:
            LIMITS.check(prompt, SamplingParams(**{name: value}))
        assert caught.value.param == name
    with pytest.raises(RequestError, match="only text"):
        dataclasses.replace(LIMITS, vision=None).check(prompt, SamplingParams())


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("max_tokens", [0, -1, 1.5, True, "3"]),
        ("temperature", [-0.1, float("nan"), float("inf"), "1"]),
        ("top_p", [0, 1.01, float("nan")]),
        ("seed", [2**64, -(2**63) - 1, 0.5]),
        ("logprobs", [-1, 21, True]),
        ("stop", ["", ["a", ""], [1], 3]),
        ("stop_token_ids", [[-1], ["a"], 3]),
    ],
)
def test_a_bad_parameter_is_refused_by_name(name, values):
    for value in values:
        with pytest.raises(RequestError, match=name) as caught:
            SamplingParams(**{name: value})
        assert caught.value.param == name


def test_one_stop_string_is_not_split_into_letters():
    assert SamplingParams(stop="end").stop == SamplingParams(stop=["end"]).stop == ("end",)
