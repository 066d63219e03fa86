"""Requests as Claude Code and Codex shape them, and replies checked against the official clients' types."""

import json

import anthropic
import openai
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.support.scripted import written_calls
from tests.support.server import colour_question

HELLO = [{"role": "user", "content": "Hello"}]
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
CHAT_TOOLS = [
    {"type": "function", "function": {"name": "read", "description": "Reads.", "parameters": SCHEMA}}
]
CLAUDE_TOOLS = [{"name": "read", "description": "Reads.", "input_schema": SCHEMA}]
CODEX_TOOLS = [{"type": "function", "strict": False, **CHAT_TOOLS[0]["function"]}]
ARGUMENTS = ['{"path": "🦉"}', '{"path": "b"}']
BUSY_REPLY = "Hmm</think>On it." + written_calls(*(("read", each) for each in ARGUMENTS))

CHAT = ("/v1/chat/completions", {"messages": HELLO, "tools": CHAT_TOOLS})
MESSAGES = (
    "/v1/messages",
    {"messages": HELLO, "tools": CLAUDE_TOOLS, "max_tokens": 900, "thinking": {"type": "adaptive"}},
)
RESPONSES = ("/v1/responses", {"input": "Hello", "tools": CODEX_TOOLS})


def plain(engine, path, body, **changes):
    response = engine.http.post(path, json=body | changes)
    assert response.status_code == 200, response.text
    return response.json()


def streamed(engine, path, body, **changes):
    response = engine.http.post(path, json=body | changes | {"stream": True})
    assert response.headers["content-type"].startswith("text/event-stream"), response.text
    events = []
    for block in response.text.removesuffix("data: [DONE]\n\n").split("\n\n")[:-1]:
        fields = dict(line.split(": ", 1) for line in block.split("\n"))
        events.append(json.loads(fields["data"]))
        assert fields.get("event") == events[-1].get("type")
    return events


def chat_prompt(engine, messages, **fields):
    tokens = plain(engine, "/tokenize", {"messages": messages, **fields})["tokens"]
    return engine.tokenizer.decode(tokens)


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


def test_claude_code_gets_the_prompt_of_the_same_chat(scripted):
    cached = {"cache_control": {"type": "ephemeral"}}
    body = {
        "max_tokens": 64_000,
        "metadata": {"user_id": "someone"},
        "thinking": {"type": "adaptive"},
        "output_config": {"effort": "high"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "system": [
            {"type": "text", "text": "x-anthropic-billing-header: cc_version=2.1.0; cch=0a1b2;"},
            {"type": "text", "text": "You code.", **cached},
            {"type": "text", "text": "Be brief."},
        ],
        "tools": [CLAUDE_TOOLS[0] | cached],
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "Read a", **cached}]},
            {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hmm", "signature": "x"}]},
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": "t1", "name": "read", "input": {"path": "é"}}],
            },
            {
                "role": "user",
                "content": [
                    {"type": "text", "text": "Go on"},
                    {"type": "tool_result", "tool_use_id": "t1", "content": "No file", "is_error": True},
                ],
            },
            {"role": "system", "content": "Plan first."},
        ],
    }
    plain(scripted, "/v1/messages?beta=true", body)
    call = {"id": "c", "function": {"name": "read", "arguments": '{"path": "é"}'}}
    same = [
        {"role": "system", "content": "You code.\n\nBe brief."},
        {"role": "user", "content": "Read a"},
        {"role": "assistant", "reasoning": "Hmm", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": "Error: No file"},
        {"role": "user", "content": "Go on"},
        {"role": "system", "content": "Plan first."},
    ]
    assert scripted.prompt_text == chat_prompt(scripted, same, tools=CHAT_TOOLS, thinking={"keep": "all"})
    prompt, params = scripted.requests[0]
    assert len(prompt.token_ids) + params.max_tokens == 4096


def test_messages_think_only_when_asked_and_continue_a_last_assistant_turn(scripted):
    body = {"messages": HELLO, "max_tokens": 9}
    plain(scripted, "/v1/messages", body)
    assert scripted.prompt_text.endswith("<think></think>")
    plain(scripted, "/v1/messages", body, thinking={"type": "enabled", "budget_tokens": 7})
    assert scripted.prompt_text.endswith("<think>") and scripted.requests[-1][1].thinking_budget == 7
    plain(scripted, "/v1/messages", body, messages=[*HELLO, {"role": "assistant", "content": "Well,"}])
    assert scripted.prompt_text.endswith("</think>Well,")


def test_reasoning_survives_in_the_opaque_fields(scripted):
    scripted.recite(BUSY_REPLY)
    thinking = {"type": "adaptive", "display": "omitted"}
    with scripted.anthropic.messages.stream(model="mini", **MESSAGES[1] | {"thinking": thinking}) as stream:
        content = [block.model_dump() for block in stream.get_final_message().content]
    assert (
        content[0] == plain(scripted, *MESSAGES, thinking=thinking)["content"][0]
        and not content[0]["thinking"]
    )
    plain(scripted, *MESSAGES, messages=[*HELLO, {"role": "assistant", "content": content}])
    assert "<think>Hmm</think>On it." in scripted.prompt_text

    thought, *others = plain(scripted, *RESPONSES, include=["reasoning.encrypted_content"])["output"]
    plain(scripted, *RESPONSES, input=[*HELLO, thought | {"content": None}, *others])
    assert "<think>Hmm</think>On it." in scripted.prompt_text


def test_codex_gets_its_custom_and_namespaced_calls_back(scripted):
    patch = '*** Begin Patch\n+"é"\n'
    scripted.recite(
        "Hmm</think>" + written_calls(("patch", json.dumps({"input": patch})), ("mcp__fs__read", "{}"))
    )
    body = {
        "instructions": "You code.",
        "input": [
            {
                "type": "message",
                "role": "developer",
                "content": [{"type": "input_text", "text": "Be brief."}],
            },
            {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Hello"}]},
        ],
        "tools": [
            {
                "type": "custom",
                "name": "patch",
                "format": {"type": "grammar", "syntax": "lark", "definition": "a: B"},
            },
            {"type": "namespace", "name": "mcp__fs__", "description": "Files.", "tools": CODEX_TOOLS},
            {"type": "web_search", "external_web_access": False},
        ],
        "tool_choice": "auto",
        "parallel_tool_calls": True,
        "reasoning": {"effort": "medium", "summary": "auto"},
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "thread",
        "client_metadata": {"x-codex-installation-id": "a"},
    }
    events = streamed(scripted, "/v1/responses", body)
    TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
    _, custom, spaced = output = events[-1]["response"]["output"]
    assert (custom["type"], custom["name"], custom["input"]) == ("custom_tool_call", "patch", patch)
    assert (spaced["type"], spaced["namespace"], spaced["name"]) == ("function_call", "mcp__fs__", "read")
    assert [tool["type"] for tool in events[-1]["response"]["tools"]] == ["custom", "namespace"]
    assert "a: B" in scripted.prompt_text and "web_search" not in scripted.prompt_text

    results = [
        {"type": "function_call_output", "call_id": spaced["call_id"], "output": "text"},
        {"type": "custom_tool_call_output", "call_id": custom["call_id"], "output": "done"},
    ]
    plain(scripted, "/v1/responses", body, input=body["input"] + output + results)
    calls = written_calls(
        ("patch", json.dumps({"input": patch}, ensure_ascii=False)), ("mcp__fs__read", "{}")
    )
    assert f"<think>Hmm</think>{calls}<|im_end|>" in scripted.prompt_text
    assert (
        "functions.mcp__fs__read:1\ntext" in scripted.prompt_text
        and "functions.patch:0\ndone" in scripted.prompt_text
    )


def test_each_protocol_asks_for_the_same_grammar(scripted):
    def grammar(route, **changes):
        plain(scripted, *route, **changes)
        return scripted.requests[-1][1].grammar

    schema = {"type": "json_schema", "schema": SCHEMA}
    cases = [
        ({"tool_choice": "required"}, {"tool_choice": {"type": "any"}}, {"tool_choice": "required"}),
        ({"tool_choice": "none"}, {"tool_choice": {"type": "none"}}, {"tool_choice": "none"}),
        (
            {"tool_choice": {"type": "function", "function": {"name": "read"}}},
            {"tool_choice": {"type": "tool", "name": "read"}},
            {"tool_choice": {"type": "function", "name": "read"}},
        ),
        (
            {"parallel_tool_calls": False},
            {"tool_choice": {"type": "auto", "disable_parallel_tool_use": True}},
            {"parallel_tool_calls": False},
        ),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}},
            {"output_config": {"format": schema}},
            {"text": {"format": schema | {"name": "a"}}},
        ),
    ]
    for chat, messages, responses in cases:
        assert (
            grammar(CHAT)
            != grammar(CHAT, **chat)
            == grammar(MESSAGES, **messages)
            == grammar(RESPONSES, **responses)
        )


def test_a_long_prompt_is_refused_in_the_words_that_agents_look_for(scripted):
    long = [{"role": "user", "content": "~" * 5000}]
    with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: \d+ tokens > 4095 maximum"):
        scripted.anthropic.messages.create(model="mini", messages=long, max_tokens=1)
    with pytest.raises(openai.BadRequestError, match="maximum context length is 4096") as caught:
        scripted.openai.chat.completions.create(model="mini", messages=long)
    failed = streamed(scripted, *RESPONSES, input=long)[-1]
    assert caught.value.code == failed["response"]["error"]["code"] == "context_length_exceeded"
    assert scripted.anthropic.messages.count_tokens(model="mini", messages=long).input_tokens > 5000
    with pytest.raises(openai.BadRequestError, match="prompt is too long") as caught:
        scripted.openai.chat.completions.create(model="mini", messages=long + colour_question("red"))
    assert caught.value.code == "context_length_exceeded"


@pytest.mark.parametrize(
    ("fields", "thinks"),
    [
        ({}, True),
        ({"chat_template_kwargs": {"thinking": False}}, False),
        ({"chat_template_kwargs": {"enable_thinking": False}}, False),
        ({"enable_thinking": False}, False),
        ({"thinking": {"type": "disabled"}}, False),
        ({"reasoning_effort": "none"}, False),
        ({"reasoning_effort": "low"}, True),
        ({"reasoning_effort": "high", "enable_thinking": False}, False),
    ],
)
def test_one_thinking_switch(scripted, fields, thinks):
    plain(scripted, *CHAT, **fields)
    assert scripted.prompt_text.endswith("<think>" if thinks else "<think></think>")


def test_every_sampling_field_reaches_the_engine_on_every_route(scripted):
    rules = {"temperature": 0.5, "top_p": 0.9, "top_k": 7, "min_p": 0.1, "seed": 3, "min_tokens": 1}
    rules |= {
        "presence_penalty": 0.2,
        "frequency_penalty": 0.3,
        "repetition_penalty": 1.1,
        "ignore_eos": True,
    }
    for path, body in (CHAT, MESSAGES, RESPONSES, ("/v1/completions", {"prompt": "Hello"})):
        plain(scripted, path, body, **rules, logit_bias={"5": -2}, stop_token_ids=[9], cache_salt="team")
        prompt, params = scripted.requests[-1]
        assert {name: getattr(params, name) for name in rules} == rules
        assert (params.logit_bias, params.stop_token_ids, prompt.cache_salt) == ({5: -2}, (9,), "team")
