"""Answer several questions in one batch, with no server: python examples/generate.py [MODEL]"""

import sys
from pathlib import Path

from kimi_triton import LLM, SamplingParams

model = sys.argv[1] if len(sys.argv) > 1 else Path(__file__).parent / "mini-kimi"
questions = ["What is 3+4?", "Count to five."]

replies = LLM(model).chat(
    [[{"role": "user", "content": question}] for question in questions],
    SamplingParams(temperature=0, max_tokens=64),
    chat_template_kwargs={"thinking": False},
)
for question, reply in zip(questions, replies, strict=True):
    print(question, "->", reply.text)
