"""Puts a conversation through the template, the tokenizer and the image rule."""

from __future__ import annotations

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kimi_triton.engine.messages import Media, Prompt
from kimi_triton.errors import RequestError
from kimi_triton.prompt.chat import ChatPrompt, ImagePart, check_tools, tidy_messages
from kimi_triton.prompt.images import ImageFile, ImageRule, load_image_rule
from kimi_triton.prompt.markers import MarkerGuard
from kimi_triton.prompt.template import ChatTemplate, load_template
from kimi_triton.prompt.tokenizer import KimiTokenizer, Tokenizer, load_tokenizer

if TYPE_CHECKING:
    from kimi_triton.config import ModelConfig

# One switch, as Kimi's templates and Qwen3's spell it.
_THINKING_SWITCHES = ("thinking", "enable_thinking")


@dataclass(frozen=True)
class Renderer:
    """Safe to call from several threads."""

    tokenizer: Tokenizer
    template: ChatTemplate | None
    image_rule: ImageRule | None = None
    media_token_id: int | None = None  # None for a text model

    @cached_property
    def _guard(self) -> MarkerGuard:
        return MarkerGuard(self.tokenizer)

    def render(self, chat: ChatPrompt, max_model_len: int | None = None) -> Prompt:
        """Images that would take the prompt past `max_model_len` are refused before they are decoded."""
        messages, parts = tidy_messages(chat.messages)
        images = [self._open_image(part) for part in parts]
        try:
            token_ids = self._guard.encode(self._run_template(messages, chat))
        except RecursionError:
            raise RequestError("The request is nested too deeply.") from None

        slots = [index for index, token in enumerate(token_ids) if token == self.media_token_id]
        if len(slots) != len(images):
            raise RequestError(f"The chat template placed {len(slots)} of {len(images)} images.", "messages")
        length = len(token_ids) + sum(image.num_tokens - 1 for image in images)
        if images and max_model_len is not None and length > max_model_len:
            message = f"The prompt has {length} tokens with its images, and the limit is {max_model_len}."
            raise RequestError(message, "messages")

        expanded, media, copied = [], [], 0
        for slot, image in zip(slots, images, strict=True):
            expanded += token_ids[copied:slot]
            media.append(Media(image.decode(), len(expanded), image.num_tokens))
            expanded += [token_ids[slot]] * image.num_tokens
            copied = slot + 1
        return Prompt(expanded + token_ids[copied:], tuple(media))

    def _open_image(self, part: ImagePart) -> ImageFile:
        if self.media_token_id is None:
            raise RequestError(f"{part.where} is an image, and this model takes only text.", part.where)
        if self.image_rule is None:
            message = "Images need media_proc_cfg in preprocessor_config.json, which this checkpoint lacks."
            raise RequestError(message, part.where)
        return ImageFile(part, self.image_rule)

    def _run_template(self, messages: list[dict[str, Any]], chat: ChatPrompt) -> str:
        if self.template is None:
            raise RequestError("This checkpoint has no chat template.", "messages")
        tools = chat.tools or None
        if tools:
            check_tools(tools)
            if not self.template.takes_tools:
                raise RequestError("This model's chat template has no place for tools.", "tools")
            if isinstance(self.tokenizer, KimiTokenizer):  # Moonshot sorts the keys outside the template
                tools = json.loads(json.dumps(tools, sort_keys=True))
        options = dict(chat.template_kwargs)
        if switches := [options[name] for name in _THINKING_SWITCHES if options.get(name) is not None]:
            if not all(isinstance(switch, bool) and switch == switches[0] for switch in switches):
                message = "thinking and enable_thinking are one switch, which must be true or false."
                raise RequestError(message, "chat_template_kwargs")
            options |= dict.fromkeys(_THINKING_SWITCHES, switches[0])
        return self.template.render(*self._guard.protect([messages, tools, options]))


def load_renderer(folder: Path, config: ModelConfig) -> Renderer:
    tokenizer, template = load_tokenizer(folder), load_template(folder)
    if config.vision is None:
        return Renderer(tokenizer, template)
    return Renderer(tokenizer, template, load_image_rule(folder), config.media_token_id)
