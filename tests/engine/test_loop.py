"""Every way of running a request must match one plain run: alone, in one prefill, on a roomy cache."""

import dataclasses
import json
import logging

import numpy as np
import pytest
import torch

from kimi_triton.engine.loop import Engine
from kimi_triton.engine.messages import Media, Prompt
from kimi_triton.engine.params import SamplingParams
from kimi_triton.errors import RequestError
from kimi_triton.settings import Settings
from tests.support.checkpoints import MEDIA_TOKEN_ID, tiny_kimi, tiny_llama, tiny_qwen3_moe, write_checkpoint
from tests.support.reference_models import load_reference, reference_logprobs

GREEDY = SamplingParams(max_tokens=6, temperature=0, logprobs=3, ignore_eos=True)
POISONED_TOKEN = 499


def start(folder, **settings):
    settings = {"dtype": "float32", "kernels": "torch", "block_size": 16} | settings
    engine = Engine(Settings(model=str(folder), **{"num_gpu_blocks_override": 64} | settings))
    for cache in engine.runner.caches:
        cache.fill_(torch.nan)
    return engine


def drain(engine):
    """Each request's deltas."""
    deltas = {}
    while engine.busy:
        for delta in engine.step():
            deltas.setdefault(delta.request_id, []).append(delta)
    assert engine.scheduler.pool.num_free == engine.limits.num_pages
    return deltas


def run(engine, *requests):
    for request_id, request in enumerate(requests):
        engine.add(request_id, *request)
    deltas = drain(engine)
    return [deltas[request_id] for request_id in range(len(requests))]


def tokens(deltas):
    return [token for delta in deltas for token in delta.token_ids]


def assert_same(deltas, plain):
    def scores(deltas):
        asked = [each for delta in deltas for each in delta.logprobs or ()]
        return [score for each in asked for score in (each.logprob, *dict(each.top).values())]

    assert tokens(deltas) == tokens(plain)
    assert [delta.finish_reason for delta in deltas] == [delta.finish_reason for delta in plain]
    assert scores(deltas) == pytest.approx(scores(plain), abs=1e-3)


def make_prompt(seed, *parts):
    """A part is a number of text tokens, or an image's (rows, columns) in tokens."""
    rng, token_ids, media = np.random.default_rng(seed), [], []
    for part in parts:
        if isinstance(part, int):
            token_ids += rng.integers(0, POISONED_TOKEN, part).tolist()
        else:
            frames = rng.integers(0, 256, (1, part[0] * 28 - 3, part[1] * 28, 3), np.uint8)
            media.append(Media(frames, len(token_ids), part[0] * part[1]))
            token_ids += [MEDIA_TOKEN_ID] * media[-1].num_tokens
    return Prompt(token_ids, tuple(media))


@pytest.fixture(scope="module", params=[tiny_kimi, tiny_qwen3_moe])
def traffic(request, tmp_path_factory):
    """(checkpoint, requests, each one's plain run)"""
    folder = write_checkpoint(tmp_path_factory.mktemp("model"), request.param())
    pictured = (2, (3, 4), 1, (1, 2), 3) if request.param is tiny_kimi else (20,)
    long = dataclasses.replace(GREEDY, max_tokens=30)
    requests = [
        (make_prompt(0, 15), long),
        (make_prompt(1, 1), dataclasses.replace(long, temperature=0.8, top_p=0.9, seed=-5, logprobs=0)),
        (make_prompt(2, *pictured), dataclasses.replace(long, temperature=1, seed=6, logprobs=None)),
        (make_prompt(3, 64), GREEDY),
        (make_prompt(4, 17), dataclasses.replace(GREEDY, max_tokens=1)),
    ]
    engine = start(folder)
    return folder, requests, [run(engine, each)[0] for each in requests]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("llama"), tiny_llama())


def test_the_plain_run_matches_transformers(traffic):
    folder, requests, _ = traffic
    prompt = requests[2][0]
    (deltas,) = run(start(folder), (prompt, GREEDY))
    clips = [media.frames for media in prompt.media]
    model = load_reference(folder, torch.float32)
    best = reference_logprobs(model, prompt.token_ids + tokens(deltas)[:-1], clips)[-len(deltas) :].max(-1)
    assert tokens(deltas) == best.indices.tolist()
    assert [delta.logprobs[0].logprob for delta in deltas] == pytest.approx(best.values.tolist(), abs=1e-3)


@pytest.mark.parametrize(
    ("settings", "preempts"),
    [
        pytest.param({}, False, id="batched"),
        pytest.param({"max_num_batched_tokens": 5, "block_size": 48}, False, id="chunked"),
        pytest.param({"max_num_seqs": 2}, False, id="queued"),
        pytest.param({"num_gpu_blocks_override": 6, "max_num_batched_tokens": 11}, True, id="preempted"),
    ],
)
def test_runs_match_the_plain_run(traffic, settings, preempts):
    folder, requests, plain = traffic
    engine = start(folder, **settings)
    for deltas, expected in zip(run(engine, *requests), plain, strict=True):
        assert_same(deltas, expected)
    assert bool(engine.scheduler.num_preemptions) == preempts


def test_chunked_batches_on_triton_match_the_plain_run(traffic, triton_ops):
    folder, requests, _ = traffic
    requests = [(prompt, dataclasses.replace(params, max_tokens=3)) for prompt, params in requests[1:3]]
    plain = start(folder)
    engine = start(folder, kernels="triton", max_num_batched_tokens=9)
    for deltas, request in zip(run(engine, *requests), requests, strict=True):
        assert_same(deltas, run(plain, request)[0])


def test_an_image_that_spans_chunks_is_encoded_once_and_then_let_go(tmp_path, monkeypatch):
    engine = start(write_checkpoint(tmp_path, tiny_kimi()), max_num_batched_tokens=4)
    encoded, encode = [], engine.runner.model.encode_media
    monkeypatch.setattr(
        engine.runner.model, "encode_media", lambda clips: encoded.extend(clips) or encode(clips)
    )
    prompt = make_prompt(0, 1, (3, 4), 1)
    engine.add(9, prompt, GREEDY)
    engine.step()
    engine.abort(9)
    run(engine, (prompt, GREEDY))
    assert len(encoded) == 2
    assert not engine.runner._unfinished_media


def test_the_next_step_is_launched_before_a_token_is_read(llama):
    engine = start(llama)
    engine.add(0, make_prompt(0, 5), GREEDY)
    assert engine.step() == []
    assert len(tokens(engine.step())) == 1
    assert engine.scheduler.requests[0].num_computed == 6


def test_stop_tokens_and_the_context_end_a_reply(llama):
    prompt, unbounded = make_prompt(0, 5), SamplingParams(seed=0, ignore_eos=True)
    (plain,) = run(start(llama, max_model_len=12), (prompt, unbounded))
    reply = tokens(plain)
    assert (len(reply), plain[-1].finish_reason) == (7, "length")

    engine = start(llama, max_model_len=12, hf_overrides={"eos_token_id": reply[1]})
    variants = [{"ignore_eos": False}, {"stop_token_ids": [reply[3]]}, {}]
    results = run(engine, *((prompt, dataclasses.replace(unbounded, **each)) for each in variants))
    ends = [(tokens(each), each[-1].finish_reason) for each in results]
    assert ends == [(reply[:2], "stop"), (reply[:4], "stop"), (reply, "length")]


def test_an_abort_frees_pages_at_once_and_disturbs_nobody(llama):
    engine = start(llama, max_num_seqs=2)
    kept, late = (make_prompt(0, 9), GREEDY), (make_prompt(1, 20), GREEDY)
    plain = [run(engine, each)[0] for each in (kept, late)]
    for request_id, request in enumerate([kept, (make_prompt(2, 40), GREEDY), late]):
        engine.add(request_id, *request)
    engine.step()
    engine.abort(1)
    assert engine.scheduler.pool.num_free == 63
    deltas = drain(engine)
    assert deltas.keys() == {0, 2}
    assert_same(deltas[0], plain[0])
    assert_same(deltas[2], plain[1])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, in Triton's interpreter
@pytest.mark.parametrize("kernels", ["torch", "triton"])
def test_non_finite_logits_fail_one_request_and_its_pages_harm_no_later_one(request, traffic, kernels):
    if kernels == "triton":
        request.getfixturevalue("triton_ops")
    folder = traffic[0]
    healthy = (make_prompt(0, 2), dataclasses.replace(GREEDY, max_tokens=2))
    (plain,) = run(start(folder), healthy)
    engine = start(folder, kernels=kernels, num_gpu_blocks_override=3)
    with torch.inference_mode():
        engine.runner.model.embed_tokens.weight[POISONED_TOKEN] = torch.nan
    poisoned = (Prompt([1, POISONED_TOKEN, 1, 1, 1]), SamplingParams(max_tokens=4, top_p=0.9, logprobs=1))
    (failed,), beside, later = run(engine, poisoned, healthy, healthy)
    assert (failed.finish_reason, failed.token_ids) == ("error", [])
    assert "not finite" in failed.error
    assert_same(beside, plain)
    assert_same(later, plain)


def test_unseeded_requests_differ_and_follow_the_engines_seed(llama):
    request = (make_prompt(0, 5), SamplingParams(max_tokens=8))
    first, again, other = (
        [*map(tokens, run(start(llama, seed=seed), request, request))] for seed in (1, 1, 2)
    )
    assert first == again != other
    assert first[0] != first[1]


@pytest.mark.parametrize("defaults", [{"temperature": 0}, {"top_p": 1e-6}])
def test_the_checkpoints_defaults_apply_unless_the_request_has_its_own(tmp_path, defaults, caplog):
    folder = write_checkpoint(tmp_path, tiny_llama())
    (folder / "generation_config.json").write_text(json.dumps(defaults | {"top_k": 20}))
    with caplog.at_level(logging.WARNING):
        engine = start(folder)
    assert "top_k to 20, which is not applied" in caplog.text
    variants = [GREEDY, SamplingParams(max_tokens=6), SamplingParams(max_tokens=6, temperature=1, top_p=1)]
    greedy, default, own = map(tokens, run(engine, *((make_prompt(0, 5), each) for each in variants)))
    assert greedy == default != own


def test_a_request_can_fill_the_whole_cache_and_no_more(llama):
    engine = start(llama, num_gpu_blocks_override=2)
    with pytest.raises(RequestError, match=r"27 tokens and max_tokens of 6 make 33, .* is 32 tokens"):
        engine.add(0, make_prompt(0, 27), GREEDY)
    assert len(tokens(run(engine, (make_prompt(0, 26), GREEDY))[0])) == 6
