"""Let a running server's model call a function until it can answer: python examples/tool_loop.py

Needs `pip install openai`. OPENAI_BASE_URL names another server than the default one.
"""

import json
import os

from openai import OpenAI


def get_weather(city: str) -> str:
    return {"Oslo": "rainy"}.get(city, "sunny")


parameters = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
tools = [{"type": "function", "function": {"name": "get_weather", "parameters": parameters}}]
client = OpenAI(
    base_url=os.environ.get("OPENAI_BASE_URL", "http://127.0.0.1:8000/v1"),
    api_key=os.environ.get("OPENAI_API_KEY", "none"),
)
model = client.models.list().data[0].id
messages = [{"role": "user", "content": "What is the weather in Oslo?"}]

while True:
    reply = client.chat.completions.create(model=model, messages=messages, tools=tools, temperature=0)
    message = reply.choices[0].message
    if not message.tool_calls:
        break
    messages.append(message.model_dump(exclude_none=True))  # its reasoning goes back too, as Kimi expects
    for call in message.tool_calls:
        result = get_weather(**json.loads(call.function.arguments))
        print(f"{call.function.name}({call.function.arguments}) -> {result}")
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
print(message.content)
