"""Puts a conversation through the template, the tokenizer and the image rule."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from kimi_triton.engine.messages import Media, Prompt
from kimi_triton.errors import RequestError
from kimi_triton.prompt.chat import ChatPrompt, ImagePart, MediaPart, tidy_messages
from kimi_triton.prompt.conversation import write_conversation
from kimi_triton.prompt.images import ImageFile, ImageRule, load_image_rule
from kimi_triton.prompt.markers import MarkerGuard
from kimi_triton.prompt.template import ChatTemplate, load_template
from kimi_triton.prompt.tokenizer import Tokenizer, load_tokenizer

if TYPE_CHECKING:
    from kimi_triton.config import ModelConfig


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
        if self.template is None:
            raise RequestError("This checkpoint has no chat template.", "messages")
        messages, parts = tidy_messages(chat.messages)
        images = [self._open_image(part) for part in parts]
        try:
            text = write_conversation(chat, messages, self.template, self.tokenizer, self._guard)
        except RecursionError:
            raise RequestError("The request is nested too deeply.") from None
        token_ids = self._guard.encode(text)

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

    def _open_image(self, part: MediaPart) -> ImageFile:
        if not isinstance(part, ImagePart):
            raise RequestError(f"{part.where} is a video, which is not supported.", part.where)
        if self.media_token_id is None:
            raise RequestError(f"{part.where} is an image, and this model takes only text.", part.where)
        if self.image_rule is None:
            message = "Images need media_proc_cfg in preprocessor_config.json, which this checkpoint lacks."
            raise RequestError(message, part.where)
        return ImageFile(part, self.image_rule)


def load_renderer(folder: Path, config: ModelConfig) -> Renderer:
    tokenizer, template = load_tokenizer(folder), load_template(folder)
    if config.vision is None:
        return Renderer(tokenizer, template)
    return Renderer(tokenizer, template, load_image_rule(folder), config.media_token_id)
