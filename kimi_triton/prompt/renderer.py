"""Puts a conversation through the template, the tokenizer and the media loader."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from kimi_triton.config import ModelConfig
from kimi_triton.errors import RequestError
from kimi_triton.prompt.chat import ChatPrompt, tidy_messages
from kimi_triton.prompt.conversation import write_conversation
from kimi_triton.prompt.markers import MarkerGuard
from kimi_triton.prompt.media import MediaLoader, MediaOptions, load_media_loader, place_media, write_clips
from kimi_triton.prompt.template import ChatTemplate, load_template
from kimi_triton.prompt.tokenizer import Tokenizer, load_tokenizer
from kimi_triton.records.messages import Prompt
from kimi_triton.settings import Settings


@dataclass(frozen=True)
class Renderer:
    """Safe to call from several threads."""

    tokenizer: Tokenizer
    template: ChatTemplate | None
    media: MediaLoader | None = None  # None for a text model

    @cached_property
    def _guard(self) -> MarkerGuard:
        return MarkerGuard(self.tokenizer)

    def render(self, chat: ChatPrompt, max_model_len: int | None = None) -> Prompt:
        """Media that would take the prompt past `max_model_len` is refused before it is decoded."""
        if self.template is None:
            raise RequestError("This checkpoint has no chat template.", "messages")
        messages, parts = tidy_messages(chat.messages)
        if parts and self.media is None:
            raise parts[0].error(f"has type {parts[0].type}, and this model takes only text")
        try:
            text = write_conversation(chat, messages, self.template, self.tokenizer, self._guard)
        except RecursionError:
            raise RequestError("The request is nested too deeply.") from None
        if self.media is None:
            return Prompt(self._guard.encode(text))
        opened = self.media.open(parts, max_model_len, chat.media_io_kwargs)
        return place_media(self._guard.encode(write_clips(text, opened)), opened, self.media, max_model_len)


def load_renderer(folder: Path, config: ModelConfig, settings: Settings | None = None) -> Renderer:
    """`settings` give the sources and limits of media."""
    media = load_media_loader(folder, config, MediaOptions.from_settings(settings or Settings()))
    return Renderer(load_tokenizer(folder), load_template(folder), media)
