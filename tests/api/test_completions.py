"""/v1/completions, /tokenize and /detokenize against mini-kimi."""

import pytest

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # as OpenAI's client calls this route

OPENING = "<|im_user|>user<|im_middle|>{}<|im_end|><|im_assistant|>assistant<|im_middle|><think></think>"
COUNT, SUM = OPENING.format("Count to five."), OPENING.format("What is 3+4?")


def complete(client, prompt, **options):
    return client.completions.create(model="mini", prompt=prompt, **{"temperature": 0} | options)


def tokenize(http, **body):
    answer = http.post("/tokenize", json=body).json()
    assert answer["count"] == len(answer["tokens"])
    return answer["tokens"]


def test_tokenize_and_detokenize(http):
    tokens = tokenize(http, prompt=COUNT)
    assert tokens == tokenize(
        http, messages=[{"role": "user", "content": "Count to five."}], enable_thinking=False
    )
    assert http.post("/detokenize", json={"tokens": tokens}).json() == {"prompt": COUNT}


def test_text_and_token_ids_in_a_batch_with_several_choices(client, http):
    ids = [tokenize(http, prompt=prompt) for prompt in (COUNT, SUM)]
    for prompts in ([COUNT, SUM], ids):
        reply = complete(client, prompts, n=2)
        texts = ["one two three four five"] * 2 + ["7"] * 2
        assert [(choice.index, choice.text) for choice in reply.choices] == list(enumerate(texts))
        assert reply.usage.prompt_tokens == sum(map(len, ids))
    assert complete(client, ids[1]).choices[0].text == "7"


def test_a_streamed_batch_adds_up(client):
    options = {"echo": True, "logprobs": 1, "stop": " four"}
    plain = complete(client, [COUNT, SUM], **options)
    *chunks, last = complete(
        client, [COUNT, SUM], **options, stream=True, stream_options={"include_usage": True}
    )
    assert [choice.text for choice in plain.choices] == [COUNT + "one two three", SUM + "7"]
    for whole in plain.choices:
        pieces = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == whole.index]
        assert "".join(piece.text for piece in pieces) == whole.text
        assert [
            offset for piece in pieces for offset in piece.logprobs.text_offset
        ] == whole.logprobs.text_offset
        assert [piece.finish_reason for piece in pieces if piece.finish_reason] == ["stop"]
    assert last.usage.total_tokens == plain.usage.total_tokens


def test_scoring_a_continuation_as_lm_eval_does(client, http):
    context = tokenize(http, prompt=COUNT)
    made = complete(client, context, logprobs=0, max_tokens=3).choices[0]
    right, wrong = (context + tokenize(http, prompt=text) for text in (made.text, "one two five"))
    good, bad = (
        each.logprobs
        for each in complete(client, [right, wrong], echo=True, logprobs=1, max_tokens=1).choices
    )

    span = slice(len(context), -1)
    assert (good.token_logprobs[0], good.top_logprobs[0], len(good.tokens)) == (None, None, len(right) + 1)
    assert good.token_logprobs[span] == pytest.approx(made.logprobs.token_logprobs, abs=1e-3)

    def greedy(scores):
        return [
            own == max(top.values())
            for own, top in zip(scores.token_logprobs[span], scores.top_logprobs[span], strict=True)
        ]

    assert (greedy(good), greedy(bad)) == ([True] * 3, [True, True, False])

    vllm_style = (
        complete(client, wrong, max_tokens=1, extra_body={"prompt_logprobs": 1}).choices[0].prompt_logprobs
    )
    own = [position[str(token_id)] for position, token_id in zip(vllm_style[1:], wrong[1:], strict=True)]
    assert [each["logprob"] for each in own] == pytest.approx(bad.token_logprobs[1:-1], abs=1e-3)
    assert [each["rank"] for each in own[-2:]] == [1, None]


def test_echo_alone_places_each_token_in_the_text(client):
    reply = complete(client, "Hello🦉 two", echo=True, logprobs=0, max_tokens=0)
    choice = reply.choices[0]
    assert (choice.text, reply.usage.completion_tokens) == ("Hello🦉 two", 0)
    assert choice.logprobs.tokens == ["Hello", *(f"bytes:\\x{byte:x}" for byte in "🦉".encode()), " two"]
    assert choice.logprobs.text_offset == [0, 5, 5, 5, 5, 6]


def test_cached_tokens_are_reported_and_a_salt_keeps_them_apart(client):
    def cached(salt):
        reply = complete(client, [7] * 40, max_tokens=1, extra_body={"cache_salt": salt})
        return reply.usage.prompt_tokens_details.cached_tokens

    assert [cached("one"), cached("one"), cached("another")] == [0, 32, 0]
