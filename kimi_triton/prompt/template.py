"""The checkpoint's own chat template, in a Jinja sandbox set up as template authors expect."""

import json
import re
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.meta
import jinja2.nodes
import jinja2.parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from kimi_triton.errors import RequestError, StartupError
from kimi_triton.prompt.files import read_settings
from kimi_triton.prompt.history import CUT
from kimi_triton.prompt.markers import GUARD


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys."""
    text = json.dumps(value, ensure_ascii=False, **options)
    if not ensure_ascii:
        return text
    return "".join(
        char if char.isascii() or char in (GUARD, CUT) else json.dumps(char)[1:-1] for char in text
    )


def _refuse(reason: str) -> NoReturn:
    raise jinja2.TemplateError(reason)


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the text that a trainer scores. It changes nothing in a prompt."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class ChatTemplate:
    def __init__(self, source: str, named_tokens: Mapping[str, str]) -> None:
        """`named_tokens` are the variables `bos_token`, `eos_token` and their like."""
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(
            named_tokens, raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form)
        )
        try:
            self._template = environment.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise StartupError(f"The chat template fails at line {error.lineno}: {error.message}") from error
        variables = jinja2.meta.find_undeclared_variables(environment.parse(source))
        self.takes_messages, self.takes_tools = "messages" in variables, "tools" in variables
        self.takes_typescript = "tools_ts_str" in variables
        self.lifts_reasoning = bool(re.search(r"""split\(\s*['"]</think>""", source))
        self.writes_xml_calls = "<function=" in source  # as Qwen3-Coder does, between Qwen3's own markers
        self._reserved = {"messages", "tools", "add_generation_prompt", *environment.globals}

    def render(self, options: Mapping[str, Any], **variables: Any) -> str:
        """`options` are the request's own variables."""
        if taken := sorted(self._reserved & options.keys()):
            raise RequestError(f"chat_template_kwargs cannot set {taken[0]}.", "chat_template_kwargs")
        try:
            return self._template.render({**variables, **options})
        except Exception as error:  # a template is a program: odd messages can make it raise anything
            reason = str(error).replace(GUARD, "").replace(CUT, "")
            raise RequestError(f"The chat template refused these messages: {reason}", "messages") from error


def load_template(folder: Path) -> ChatTemplate | None:
    """None for a base model."""
    settings = read_settings(folder / "tokenizer_config.json")
    path = folder / "chat_template.jinja"
    try:
        # An editor's byte-order mark would otherwise open every prompt.
        source = path.read_text(encoding="utf-8-sig") if path.is_file() else settings.get("chat_template")
    except (OSError, ValueError) as error:
        raise StartupError(f"{path} is not readable UTF-8 text: {error}.") from None
    if source is None:
        return None
    if isinstance(source, list):
        entries = (entry for entry in source if isinstance(entry, dict))
        source = next((entry.get("template") for entry in entries if entry.get("name") == "default"), None)
    if not isinstance(source, str):
        raise StartupError(
            f"chat_template in {folder / 'tokenizer_config.json'} must be a string, "
            'or a list with a template named "default".'
        )
    named_tokens = {}
    for name, token in (read_settings(folder / "special_tokens_map.json") | settings).items():
        spelling = token.get("content") if isinstance(token, dict) else token
        if name.endswith("_token") and isinstance(spelling, str):
            named_tokens[name] = spelling
    template = ChatTemplate(source, named_tokens)
    if not template.takes_messages:  # an empty file, or a pointer or an error page saved in its place
        origin = path if path.is_file() else folder / "tokenizer_config.json"
        raise StartupError(f"The chat template in {origin} never reads the messages: download it again.")
    return template
