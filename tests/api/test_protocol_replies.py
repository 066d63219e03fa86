"""Replies and events, checked against the official clients' types."""

import json

import pytest
from anthropic.types import Message, RawMessageStreamEvent
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.api.protocols import (
    ARGUMENTS,
    BUSY_REPLY,
    CHAT,
    MESSAGES,
    RESPONSES,
    plain,
    streamed,
)
from tests.support.replies import kimi_calls

several_tokens_a_step = pytest.mark.parametrize("per_step", [1, 5, 1000])


@several_tokens_a_step
def test_chat_completions_fit_the_official_types(scripted, per_step):
    scripted.recite(BUSY_REPLY, per_step, cached=16)
    whole = ChatCompletion.model_validate(plain(scripted, *CHAT))
    message = whole.choices[0].message
    assert (message.reasoning, message.content, whole.choices[0].finish_reason) == (
        "Hmm",
        "On it.",
        "tool_calls",
    )
    assert [call.function.arguments for call in message.tool_calls] == ARGUMENTS
    assert whole.usage.prompt_tokens_details.cached_tokens == 16
    assert whole.usage.completion_tokens == len(scripted.token_ids)
    assert whole.usage.completion_tokens_details.reasoning_tokens == len(
        scripted.tokenizer.encode("Hmm</think>")
    )

    chunks = list(map(ChatCompletionChunk.model_validate, streamed(scripted, *CHAT)))
    calls = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ()]
    assert [(call.index, call.id) for call in calls if call.id] == [
        (n, c.id) for n, c in enumerate(message.tool_calls)
    ]
    assert [
        "".join(call.function.arguments for call in calls if call.index == n) for n in (0, 1)
    ] == ARGUMENTS


@several_tokens_a_step
def test_messages_fit_the_official_types(scripted, per_step):
    scripted.recite(BUSY_REPLY, per_step, cached=16)
    whole = Message.model_validate(plain(scripted, *MESSAGES))
    thought, text, *calls = whole.content
    assert (thought.thinking, text.text, whole.stop_reason) == ("Hmm", "On it.", "tool_use")
    assert [call.input for call in calls] == list(map(json.loads, ARGUMENTS))
    assert len({call.id for call in calls}) == 2 and all(call.id.isidentifier() for call in calls)
    prompt_length = len(scripted.requests[0][0].token_ids)
    assert (whole.usage.input_tokens, whole.usage.cache_read_input_tokens) == (prompt_length - 16, 16)

    events = TypeAdapter(list[RawMessageStreamEvent]).validate_python(streamed(scripted, *MESSAGES))
    outline = [
        (event.type, getattr(event, "index", None)) for event in events if event.type != "content_block_delta"
    ]
    blocks = [(f"content_block_{edge}", index) for index in range(4) for edge in ("start", "stop")]
    assert outline == [("message_start", None), *blocks, ("message_delta", None), ("message_stop", None)]
    deltas = [event for event in events if event.type == "content_block_delta"]
    assert [
        "".join(each.delta.partial_json for each in deltas if each.index == n) for n in (2, 3)
    ] == ARGUMENTS
    assert events[0].message.usage.input_tokens == whole.usage.input_tokens
    assert (events[-2].delta.stop_reason, events[-2].usage.output_tokens) == (
        "tool_use",
        len(scripted.token_ids),
    )


@several_tokens_a_step
def test_responses_fit_the_official_types(scripted, per_step):
    scripted.recite(BUSY_REPLY, per_step, cached=16)
    events = TypeAdapter(list[ResponseStreamEvent]).validate_python(streamed(scripted, *RESPONSES))
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[0].type, events[-1].type) == ("response.created", "response.completed")
    assert [event.item for event in events if event.type == "response.output_item.done"] == events[
        -1
    ].response.output
    texts = [
        "".join(e.delta for e in events if e.type.endswith(".delta") and e.output_index == n)
        for n in range(4)
    ]
    assert texts == ["Hmm", "On it.", *ARGUMENTS]
    for response in (events[-1].response, Response.model_validate(plain(scripted, *RESPONSES))):
        thought, _, *calls = response.output
        assert [thought.content[0].text, response.output_text, *(call.arguments for call in calls)] == texts
        assert response.usage.input_tokens_details.cached_tokens == 16


def test_a_call_that_is_cut_off_is_kept_and_the_limit_is_told(scripted):
    scripted.recite(BUSY_REPLY)
    count = len(scripted.token_ids) - 5
    chat = plain(scripted, *CHAT, max_tokens=count)["choices"][0]
    half = chat["message"]["tool_calls"][1]["function"]["arguments"]
    assert (
        chat["finish_reason"] == "length" and half and half != ARGUMENTS[1] and ARGUMENTS[1].startswith(half)
    )
    message = plain(scripted, *MESSAGES, max_tokens=count)
    assert (message["stop_reason"], message["content"][-1]["input"]) == ("max_tokens", {"INVALID_JSON": half})
    last = streamed(scripted, *RESPONSES, max_output_tokens=count)[-1]
    assert (last["type"], last["response"]["incomplete_details"]) == (
        "response.incomplete",
        {"reason": "max_output_tokens"},
    )
    assert [item["status"] for item in last["response"]["output"][-2:]] == ["completed", "incomplete"]


@pytest.mark.parametrize("per_step", range(2, 9))
def test_text_in_the_step_that_ends_a_call_takes_none_of_its_arguments(scripted, per_step):
    scripted.recite("Hmm</think>" + kimi_calls(("read", ARGUMENTS[1])) + "one two", per_step)
    with scripted.anthropic.messages.stream(model="mini", **MESSAGES[1]) as stream:
        _, call, text = stream.get_final_message().content
    assert (call.input, text.text) == ({"path": "b"}, "one two")
    _, call, text = streamed(scripted, *RESPONSES)[-1]["response"]["output"]
    assert (call["arguments"], text["content"][0]["text"]) == (ARGUMENTS[1], "one two")


def test_a_failure_in_mid_stream_is_an_event_of_each_protocol(scripted):
    scripted.recite("Hmm</think>So", error="The logits are not finite.")
    assert streamed(scripted, *CHAT, n=2)[-1]["error"]["message"] == scripted.error
    assert streamed(scripted, *MESSAGES)[-1]["error"] == {"type": "api_error", "message": scripted.error}
    assert streamed(scripted, *RESPONSES)[-1]["response"]["error"]["message"] == scripted.error
    for path, body in (CHAT, MESSAGES, RESPONSES):
        response = scripted.http.post(path, json=body)
        assert (response.status_code, response.json()["error"]["message"]) == (500, scripted.error)


def test_a_stop_sequence_is_named_and_ends_a_step_early(scripted):
    scripted.recite("Hmm</think>one two three four", per_step=100)
    message = plain(scripted, *MESSAGES, stop_sequences=["four", " two"])
    assert (message["stop_reason"], message["stop_sequence"]) == ("stop_sequence", " two")
    assert message["content"][-1]["text"] == "one"
    assert message["usage"]["output_tokens"] == len(scripted.tokenizer.encode("Hmm</think>one two"))
