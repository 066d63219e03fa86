"""Ask about a video file, with no server: python examples/video.py VIDEO [QUESTION [MODEL]]

The default model, mini-kimi, has seen only still pictures: it shows the path, and its answer means little.
"""

import sys
from pathlib import Path

from kimi_triton import LLM, SamplingParams

video = Path(sys.argv[1]).resolve()
question = sys.argv[2] if len(sys.argv) > 2 else "What colour is this?"
model = sys.argv[3] if len(sys.argv) > 3 else Path(__file__).parent / "mini-kimi"

llm = LLM(model, allowed_local_media_path=str(video.parent))
content = [
    {"type": "video_url", "video_url": {"url": video.as_uri(), "fps": 2}},
    {"type": "text", "text": question},
]
(reply,) = llm.chat([{"role": "user", "content": content}], SamplingParams(temperature=0, max_tokens=256))
print(f"The prompt has {len(reply.prompt_token_ids)} tokens.")
print(reply.text)
