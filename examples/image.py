"""Ask a running server about a picture: python examples/image.py PICTURE [QUESTION]

Needs `pip install openai`. OPENAI_BASE_URL names another server than the default one.
"""

import base64
import os
import sys
from pathlib import Path

from openai import OpenAI

client = OpenAI(
    base_url=os.environ.get("OPENAI_BASE_URL", "http://127.0.0.1:8000/v1"),
    api_key=os.environ.get("OPENAI_API_KEY", "none"),
)
url = "data:image/png;base64," + base64.b64encode(Path(sys.argv[1]).read_bytes()).decode()
question = sys.argv[2] if len(sys.argv) > 2 else "What colour is this?"

content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question}]
reply = client.chat.completions.create(
    model=client.models.list().data[0].id, messages=[{"role": "user", "content": content}], temperature=0
)
print(reply.choices[0].message.content)
