import copy
import json

import httpx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.server import colour_question, image_part

HELLO = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}


@pytest.fixture(scope="module")
def http(server):
    with httpx.Client(base_url=server.url, timeout=60) as opened:
        yield opened


def post(http, body):
    return http.post("/v1/chat/completions", content=body if isinstance(body, bytes) else json.dumps(body))


def said(content):
    return {"messages": [{"role": "user", "content": content}]}


def assert_refused(response, status, cause):
    error = response.json()["error"]
    assert (response.status_code, error["type"]) == (status, "invalid_request_error")
    assert error.keys() == {"message", "type", "param", "code"}
    assert cause in error["message"]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"messages": None}, "messages is invalid"),
        ({"messages": []}, "at least one message"),
        ({"messages": [{"role": "robot"}]}, "messages[0].role"),
        ({"messages": [{"role": "assistant", "content": "a", "partial": True}]}, "partial is not supported"),
        (said(5), "messages[0].content"),
        (said("\ud83d"), "lone surrogate"),
        (said("~" * 5000), "4096"),
        (said([{"type": "input_audio"}]), "input_audio"),
        (said([image_part("data:image/png;base64,aGVsbG8=")]), "messages[0].content[0] is not an image"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": "hot"}, "temperature"),
        ({"temperature": float("nan")}, "NaN"),
        ({"top_p": 0}, "top_p"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": 10**30}, "4096"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        ({"stop": [""]}, "stop"),
        ({"stop": "a" * 2000}, "1024"),
        ({"n": 2}, "n is supported only as 1"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": [{"type": "function"}]}, "tools[0].function"),
        ({"tools": [{"type": "function", "function": {"name": "f", "strict": True}}]}, "strict"),
        ({"best_of": 3}, "best_of is not supported"),
        ({"chat_template_kwargs": {"messages": []}}, "cannot set messages"),
        ({"chat_template_kwargs": {"thinking": "false"}}, "true or false"),
    ],
)
def test_a_bad_field_is_named_before_any_stream_starts(http, change, cause):
    assert_refused(post(http, HELLO | change | {"stream": True}), 400, cause)


def test_bad_bodies_routes_and_models(http):
    assert_refused(post(http, b"{"), 400, "not valid JSON")
    assert_refused(post(http, b'"\xff"'), 400, "not valid JSON")
    assert_refused(post(http, b"[]"), 400, "JSON object")
    for depth in (900, 100_000):
        nested = json.dumps(HELLO | {"chat_template_kwargs": {"a": "@"}}).replace(
            '"@"', "[" * depth + "]" * depth
        )
        assert post(http, nested.encode()).status_code in (200, 400)
    assert_refused(post(http, HELLO | {"model": "other"}), 404, "'mini'")
    assert_refused(http.get("/v1/nothing"), 404, "/v1/nothing")
    assert_refused(http.get("/v1/chat/completions"), 405, "GET")
    assert post(http, HELLO).status_code == 200


CALL = {"id": "a", "type": "function", "function": {"name": "f", "arguments": "{}"}}
FULL = {
    "model": "mini",
    "messages": [
        *colour_question("red", (8, 8)),
        {"role": "assistant", "content": "", "name": "n", "reasoning": "r", "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "a", "content": "b"},
    ],
    "tools": [{"type": "function", "function": {"name": "f", "parameters": {}}}],
    "chat_template_kwargs": {"thinking": True},
    "stream_options": {"include_usage": True},
    "temperature": 1,
    "top_p": 1,
    "seed": 1,
    "stop": ["a"],
    "stop_token_ids": [1],
    "logprobs": True,
    "top_logprobs": 1,
    "n": 1,
}
ODD_VALUES = [
    None,
    True,
    -1,
    10**400,
    1e308,
    5e-324,
    "",
    "\ud800",
    "<|media_pad|>",
    [],
    [[]],
    {},
    {"\ud800": 1},
]


def paths(value):
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    return [(key, *rest) for key in keys for rest in [(), *paths(value[key])]]


@settings(max_examples=200)
@given(st.sampled_from(paths(FULL)), st.sampled_from(ODD_VALUES))
def test_an_odd_value_anywhere_is_never_a_server_error(http, path, value):
    body = parent = copy.deepcopy(FULL)
    for key in path[:-1]:
        parent = parent[key]
    parent[path[-1]] = value
    response = post(http, body | {"max_tokens": 1})
    assert response.status_code in (200, 400, 404), response.text
