"""From what a request asks of its reply to the grammar that enforces it and the parser that reads it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kimi_triton.errors import RequestError
from kimi_triton.prompt import ChatPrompt, Renderer, Tokenizer
from kimi_triton.prompt.chat import is_continued
from kimi_triton.prompt.thinking import thinking_after
from kimi_triton.records.messages import Prompt
from kimi_triton.reply.calls import Calling, find_call_format
from kimi_triton.reply.grammar import ReplyShape, write_grammar
from kimi_triton.reply.parser import ReplyParser
from kimi_triton.reply.schemas import Rules, SchemaRules

_NO_PARAMETERS = {"type": "object", "additionalProperties": False}


@dataclass(frozen=True)
class ReplyRules:
    """In the shapes of OpenAI's chat completions."""

    tool_choice: str | Mapping[str, Any] | None = None  # None is "auto"
    parallel_tool_calls: bool | None = True  # None is True
    response_format: Mapping[str, Any] | None = None
    constrain_auto: bool = True  # False leaves calls free unless the request itself asks for a constraint


@dataclass(frozen=True)
class ReplyPlan:
    grammar: str | None  # for SamplingParams.grammar
    tokenizer: Tokenizer
    prompt_ids: Sequence[int]
    calling: Calling | None = None

    def parser(self, stop: Sequence[str] = (), min_tokens: int = 0) -> ReplyParser:
        """A fresh parser, for one choice."""
        return ReplyParser(self.tokenizer, self.prompt_ids, stop, min_tokens, self.calling)


@dataclass(frozen=True)
class _Choice:
    names: Collection[str]  # of the functions that may be called
    must_call: bool = False
    many_calls: bool = True


def plan_reply(renderer: Renderer, chat: ChatPrompt, prompt: Prompt, rules: ReplyRules) -> ReplyPlan:
    """`prompt` is `renderer.render(chat)`. Raises RequestError. Slow for large schemas: use a worker thread."""
    tokenizer, functions = renderer.tokenizer, [tool["function"] for tool in chat.tools or ()]
    declared = {function["name"] for function in functions}
    choice = _read_choice(rules.tool_choice, declared)
    many_calls = choice.many_calls and rules.parallel_tool_calls is not False
    schemas = SchemaRules()
    answer = _read_format(schemas, rules.response_format)
    if answer and is_continued(chat) and chat.messages[-1].get("content"):
        raise RequestError(
            "response_format cannot apply to an answer that is already begun.", "response_format"
        )

    is_strict = any(function.get("strict") for function in functions)
    limits_calls = bool(functions) and (is_strict or choice != _Choice(declared) or not many_calls)
    call_format, calling = find_call_format(renderer) if functions else None, None
    if call_format:
        num_earlier = sum(len(message.get("tool_calls") or ()) for message in chat.messages)
        calling = Calling(call_format, declared, num_earlier)
    elif limits_calls and choice.names:
        message = (
            "This model writes calls in neither Kimi's format nor Qwen3's, so they cannot be constrained."
        )
        raise RequestError(message, "tools" if is_strict else "tool_choice")
    if not (answer or (call_format and (limits_calls or rules.constrain_auto))):
        return ReplyPlan(None, tokenizer, prompt.token_ids, calling)

    # The strict ones first, so that they are the last to lack room.
    by_need = sorted(enumerate(functions), key=lambda pair: not pair[1].get("strict"))
    callable_functions = [
        (function["name"], _argument_rules(schemas, function, f"tools[{index}].function.parameters"))
        for index, function in by_need
        if call_format and function["name"] in choice.names
    ]
    thinking = thinking_after(tokenizer, prompt.token_ids)
    shape = ReplyShape(thinking, call_format, callable_functions, choice.must_call, many_calls, answer)
    return ReplyPlan(write_grammar(shape, tokenizer.markers), tokenizer, prompt.token_ids, calling)


def _argument_rules(schemas: SchemaRules, function: Mapping[str, Any], where: str) -> Rules:
    """Arguments are an object, even where the schema calls it "dict" or "OBJECT"."""
    schema = _NO_PARAMETERS if function.get("parameters") is None else function["parameters"]
    kind, strict = schema.get("type") or "object", bool(function.get("strict"))
    if not (isinstance(kind, list) and "object" in kind):
        if strict and kind != "object":
            raise RequestError(f'{where}.type must be "object".', where)
        schema = {**schema, "type": "object"}
    return schemas.make(schema, where, strict=strict, any_order=True)


def _read_choice(choice: Any, declared: Collection[str]) -> _Choice:
    match choice:
        case None | "auto":
            return _Choice(declared)
        case "none":
            return _Choice(set())
        case "required":
            found = _Choice(declared, must_call=True)
        case {"type": "function"}:
            found = _Choice({_chosen_name(choice, declared)}, must_call=True, many_calls=False)
        case {
            "type": "allowed_tools",
            "allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(tools)},
        }:
            found = _Choice({_chosen_name(tool, declared) for tool in tools}, must_call=mode == "required")
        case _:
            message = 'tool_choice must be "auto", "none", "required", a named function or allowed_tools.'
            raise RequestError(message, "tool_choice")
    if found.must_call and not found.names:
        raise RequestError("tool_choice requires a call, and there are no tools to call.", "tool_choice")
    return found


def _chosen_name(tool: Any, declared: Collection[str]) -> str:
    match tool:
        case {"function": {"name": str(name)}} if name in declared:
            return name
        case {"function": {"name": str(name)}}:
            raise RequestError(f"tool_choice names {name!r}, which is not among the tools.", "tool_choice")
    raise RequestError("tool_choice must name each function in function.name.", "tool_choice")


def _read_format(schemas: SchemaRules, response_format: Any) -> Rules | None:
    """Keys keep the schema's order here, because callers use it to make the model reason before it concludes."""
    match response_format:
        case None | {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return schemas.make({"type": "object"}, "response_format", strict=True, any_order=False)
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)} as given}:
            if not isinstance(strict := given.get("strict"), bool | None):
                where = "response_format.json_schema.strict"
                raise RequestError(f"{where} must be true or false.", where)
            return schemas.make(
                schema, "response_format.json_schema.schema", strict=bool(strict), any_order=False
            )
        case {"type": "json_schema"}:
            where = "response_format.json_schema.schema"
            raise RequestError(f"{where} must be an object.", where)
    raise RequestError("response_format.type must be text, json_object or json_schema.", "response_format")
