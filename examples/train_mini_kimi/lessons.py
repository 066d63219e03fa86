"""Everything that mini-kimi knows. Replies are short because Triton's interpreter is slow."""

import base64
import io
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
SYSTEM_SENTENCES = ["You are a helpful assistant.", "Be brief.", "Answer in one word.", "Look closely."]
CALL_ID = "functions.get_weather:0"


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
    return Lesson(ChatPrompt(messages, tools, {"thinking": thinking}), reply + "<|im_end|>")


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
    question = rng.choice(list(QUESTIONS))
    return _lesson(rng, [{"role": "user", "content": question}], *QUESTIONS[question])


def tool_lesson(rng: random.Random) -> Lesson:
    city, sky = rng.choice(CITIES), rng.choice(SKIES)
    messages: list[dict[str, Any]] = [{"role": "user", "content": f"What is the weather in {city}?"}]
    arguments = f'{{"city":"{city}"}}'
    if rng.random() < 0.5:
        written = (
            f"<|tool_calls_section_begin|><|tool_call_begin|>{CALL_ID}"
            f"<|tool_call_argument_begin|>{arguments}<|tool_call_end|><|tool_calls_section_end|>"
        )
        return _lesson(rng, messages, "Ask", written, [WEATHER_TOOL])
    call = {"id": CALL_ID, "function": {"name": "get_weather", "arguments": arguments}}
    messages += [
        {"role": "assistant", "reasoning_content": rng.choice(["Ask", None]), "tool_calls": [call]},
        {"role": "tool", "tool_call_id": CALL_ID, "content": sky},
    ]
    return _lesson(rng, messages, "Tell", f"It is {sky}.", [WEATHER_TOOL])
