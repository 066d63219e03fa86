"""One request in each chat protocol, and ways to send it to the scripted engine."""

import json

from tests.support.replies import kimi_calls

HELLO = [{"role": "user", "content": "Hello"}]
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
CHAT_TOOLS = [
    {"type": "function", "function": {"name": "read", "description": "Reads.", "parameters": SCHEMA}}
]
CLAUDE_TOOLS = [{"name": "read", "description": "Reads.", "input_schema": SCHEMA}]
CODEX_TOOLS = [{"type": "function", "strict": False, **CHAT_TOOLS[0]["function"]}]
ARGUMENTS = ['{"path": "🦉"}', '{"path": "b"}']
BUSY_REPLY = "Hmm</think>On it." + kimi_calls(*(("read", each) for each in ARGUMENTS))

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
