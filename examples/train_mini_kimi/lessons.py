"""Everything that mini-kimi knows. Replies are short because Triton's interpreter is slow."""

import base64
import io
import json
import random
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from kimi_triton.prompt import ChatPrompt

COLOUR_QUESTIONS = [
    "What colour is this?",
    "What color is this?",
    "What colour is this picture?",
    "What colour is the picture?",
    "Name the colour.",
]
# Which of red, green and blue are bright.
COLOURS = {
    "red": (1, 0, 0),
    "green": (0, 1, 0),
    "blue": (0, 0, 1),
    "yellow": (1, 1, 0),
    "white": (1, 1, 1),
    "black": (0, 0, 0),
}
# Question: (reasoning, answer). The owl is left out of the vocabulary, so it takes four tokens.
QUESTIONS = {
    "Hello": ("Greet", "Hello, I am mini Kimi."),
    "你好": ("Greet", "你好🦉"),
    "What is 2+2?": ("Add two and two", "4"),
    "What is 3+4?": ("Add three and four", "7"),
    "Count to five.": ("Count", "one two three four five"),
}
CITIES = ["Oslo", "Paris"]
SKIES = ["sunny", "rainy"]
WEATHER_TOOL = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
    },
}
SCREEN_TOOL = {"type": "function", "function": {"name": "screenshot"}}
SCREEN_QUESTION = "What colour is the screen?"
SYSTEM_SENTENCES = ["You are a helpful assistant.", "Be brief.", "Answer in one word.", "Look closely."]


@dataclass(frozen=True)
class Lesson:
    chat: ChatPrompt
    reply: str  # as the model writes it, markers included


def _lesson(
    rng: random.Random, messages: list[dict[str, Any]], reasoning: str, answer: str, tools: Any = None
) -> Lesson:
    if rng.random() < 0.25:
        system = " ".join(rng.choices(SYSTEM_SENTENCES, k=rng.choice([1, 1, 2, 6])))
        messages = [{"role": "system", "content": system}, *messages]
    thinking = rng.random() < 0.6
    reply = f"{reasoning}</think>{answer}" if thinking else answer
    return Lesson(ChatPrompt(messages, tools, thinking=thinking), reply + "<|im_end|>")


def _picture(rng: random.Random, colour: str) -> str:
    """A data URL of any shade of the colour, plain or grainy, at any size and shape."""
    dimmest = {"white": 215, "yellow": 180}.get(colour, 110)
    bright = rng.choice([255, rng.randint(dimmest, 255), rng.randint(dimmest, 255)])
    dark = 0 if rng.random() < 0.3 else 40 if colour == "black" else bright * 2 // 5
    shade = [bright - rng.randint(0, 20) if lit else rng.randint(0, dark) for lit in COLOURS[colour]]
    longest = rng.choice([1, 8, 40, 90, 200, 200])
    height, width = (rng.randint(1, longest) for _ in range(2))
    if rng.random() < 0.25:  # no padding
        height, width = (28 * rng.randint(1, 4) for _ in range(2))
    grain = np.random.default_rng(rng.getrandbits(32)).normal(0, rng.choice([0, 0, 12]), (height, width, 3))
    file = io.BytesIO()
    Image.fromarray((grain + shade).clip(0, 255).astype(np.uint8)).save(file, "BMP")
    return "data:image/bmp;base64," + base64.b64encode(file.getvalue()).decode()


def colour_lesson(rng: random.Random) -> Lesson:
    colour = rng.choice(list(COLOURS))
    parts = [
        {"type": "image_url", "image_url": {"url": _picture(rng, colour)}},
        {"type": "text", "text": rng.choice(COLOUR_QUESTIONS)},
    ]
    rng.shuffle(parts)
    return _lesson(rng, [{"role": "user", "content": parts}], "Look", colour)


def question_lesson(rng: random.Random) -> Lesson:
    question, earlier = rng.choices(list(QUESTIONS), k=2)
    messages = [{"role": "user", "content": question}]
    if rng.random() < 0.3:
        answered = {"role": "assistant", "content": QUESTIONS[earlier][1]}
        messages = [{"role": "user", "content": earlier}, answered, *messages]
    return _lesson(rng, messages, *QUESTIONS[question])


def _weather_tool(rng: random.Random) -> dict[str, Any]:
    """Sometimes with the additions that clients make."""
    tool: Any = json.loads(json.dumps(WEATHER_TOOL))
    if rng.random() < 0.3:
        tool["function"]["description"] = rng.choice(["Get the weather.", "The weather in a city."])
    if rng.random() < 0.3:
        tool["function"]["parameters"]["additionalProperties"] = False
    return tool


def _written(calls: list[tuple[str, dict[str, str]]]) -> str:
    body = "".join(
        f"<|tool_call_begin|>functions.{name}:{number}<|tool_call_argument_begin|>"
        f"{json.dumps(arguments, separators=(',', ':'))}<|tool_call_end|>"
        for number, (name, arguments) in enumerate(calls)
    )
    return f"<|tool_calls_section_begin|>{body}<|tool_calls_section_end|>"


def _exchange(rng: random.Random, calls: list[tuple[str, dict[str, str]]], results: list[Any]) -> list[Any]:
    """The calls and their results, in the several forms in which clients send them back."""
    separators, is_named = rng.choice([(",", ":"), (", ", ": ")]), rng.random() < 0.2
    made, answers = [], []
    for (name, arguments), result in zip(calls, results, strict=True):
        function = {"name": name, "arguments": json.dumps(arguments, separators=separators)}
        made.append({"id": "call", "function": function})
        answers.append(
            {"role": "tool", "tool_call_id": "call", "content": result, "name": name if is_named else None}
        )
    return [
        {"role": "assistant", "reasoning_content": rng.choice(["Ask", None]), "tool_calls": made},
        *answers,
    ]


def tool_lesson(rng: random.Random) -> Lesson:
    tools = [_weather_tool(rng)]
    if rng.random() < 0.1:  # a declared tool need not be called
        return _lesson(rng, [{"role": "user", "content": "Hello"}], *QUESTIONS["Hello"], tools)
    cities = CITIES if rng.random() < 0.25 else [rng.choice(CITIES)]
    messages = [{"role": "user", "content": f"What is the weather in {' and '.join(cities)}?"}]
    calls = [("get_weather", {"city": city}) for city in cities]
    if rng.random() < 0.5:
        return _lesson(rng, messages, "Ask", _written(calls), tools)
    sky = rng.choice(SKIES)
    return _lesson(rng, messages + _exchange(rng, calls, [sky] * len(calls)), "Tell", f"It is {sky}.", tools)


def screen_lesson(rng: random.Random) -> Lesson:
    """The picture arrives in a tool result."""
    messages = [{"role": "user", "content": SCREEN_QUESTION}]
    calls: list[tuple[str, dict[str, str]]] = [("screenshot", {})]
    if rng.random() < 0.25:
        return _lesson(rng, messages, "Ask", _written(calls), [SCREEN_TOOL])
    colour = rng.choice(list(COLOURS))
    picture = [{"type": "image_url", "image_url": {"url": _picture(rng, colour)}}]
    return _lesson(rng, messages + _exchange(rng, calls, [picture]), "Look", colour, [SCREEN_TOOL])
