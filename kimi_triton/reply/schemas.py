"""From a JSON schema to rules in llguidance's Lark dialect."""

import hashlib
import json
import logging
import re
from collections.abc import Mapping, Sized
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from kimi_triton.errors import RequestError
from kimi_triton.prompt.tokenizer import require_unicode

logger = logging.getLogger(__name__)

# Parts are properties, objects, arrays and untyped subschemas. llguidance numbers a grammar's symbols in 16 bits.
MAX_PARTS = 6000
# llguidance follows references by recursion, and a chain of a thousand overflows the stack and ends the process.
MAX_REFERENCE_DEPTH = 500

# Bounded, or a model that is refused the token it wants can write blanks until its token limit.
_BLANK, _MAX_BLANKS = r"[ \t\r\n]", 40
TERMINALS = rf"""
BLANKS: /{_BLANK}{{1,{_MAX_BLANKS}}}/
OPEN_OBJECT: "{{" BLANKS?
CLOSE_OBJECT: BLANKS? "}}"
OPEN_ARRAY: "[" BLANKS?
CLOSE_ARRAY: BLANKS? "]"
COMMA: "," BLANKS?
COLON: ":" BLANKS?
PLAIN_KEY: /"[^"\\\x00-\x1F]*"/
"""
_OPTIONS = {"whitespace_pattern": f"{_BLANK}{{1,{_MAX_BLANKS}}}", "json_allow_general_unicode_escapes": True}
_NOTES = {"title", "description", "default", "examples", "deprecated", "$comment"}
_DEFINITIONS = ("$defs", "definitions")
_SCHEMAS_BY_NAME = ("properties", "patternProperties", *_DEFINITIONS)
_MAX_FREE_KEYS = 64  # a rule's parameter has one bit for each key that is already written
# Every part that has a reference needs its own copy of the definitions. Past these, keys keep the schema's order.
_MAX_COPIED_PARTS, _MAX_COPIED_CHARS = 2000, 1 << 20
# A reference that means something else once a part of the schema stands alone.
_BOUND_TO_ROOT = re.compile(r'"\$(id|anchor|dynamicRef|recursiveRef)":|"\$ref": "(?!#/(\$defs|definitions)/)')


@dataclass(frozen=True)
class Rules:
    """Rules are named by a hash of their meaning, so that those of several schemas can be merged."""

    root: str
    bodies: Mapping[str, str]


def write_rules(bodies: Mapping[str, str]) -> str:
    return "".join(f"{name} : {body}\n" for name, body in bodies.items()) + TERMINALS


def literal(text: str) -> str:
    return json.dumps(text)


class SchemaRules:
    """Makes the rules for one request's schemas, which share one grammar and so one limit on size."""

    def __init__(self) -> None:
        self._room, self._room_for_copies = MAX_PARTS, _MAX_COPIED_PARTS

    def make(self, schema: Mapping[str, Any], where: str, *, strict: bool, any_order: bool) -> Rules:
        """With `any_order`, an object's keys need not come in the schema's order."""
        try:
            schema = _without_nulls(schema)
            text = json.dumps(schema, ensure_ascii=False, allow_nan=False)
            require_unicode(text)
            num_parts, reference_depth = _measure(schema)
        except (ValueError, TypeError, RecursionError) as error:
            raise RequestError(f"{where} is not valid JSON: {str(error).rstrip('.')}.", where) from None

        definitions = [schema[key] for key in _DEFINITIONS if key in schema]
        num_references = text.count('"$ref"')
        num_copied = num_references * _measure(definitions)[0]
        is_cheap = (
            num_copied <= self._room_for_copies
            and num_references * len(str(definitions)) <= _MAX_COPIED_CHARS
        )
        any_order = any_order and is_cheap and not _BOUND_TO_ROOT.search(text)

        found: Rules | str
        if num_parts > self._room:
            found = f"the request's schemas have over {MAX_PARTS} parts"
        elif reference_depth > MAX_REFERENCE_DEPTH:
            found = f"the depths of its references add up to over {MAX_REFERENCE_DEPTH}"
        elif isinstance(found := _rules_or_fault(text, strict, any_order), Rules):
            self._room -= num_parts
            self._room_for_copies -= num_copied if any_order else 0
            return found
        if strict:
            raise RequestError(f"{where} cannot be enforced: {found.rstrip('.')}.", where)
        logger.warning("%s is not strict and cannot be enforced, so it is held only to valid JSON.", where)
        return _Writer(_OPTIONS).write_whole({"type": "object"} if schema.get("type") == "object" else {})


def _without_nulls(schema: Any) -> Any:
    """Clients in typed languages write null for each keyword that they leave unset."""
    if isinstance(schema, list | tuple):
        return [_without_nulls(each) for each in schema]
    if not isinstance(schema, Mapping):
        return schema
    kept = {}
    for key, value in schema.items():
        if key in _SCHEMAS_BY_NAME and isinstance(value, Mapping):
            kept[key] = {name: _without_nulls(each) for name, each in value.items()}
        elif value is not None or key == "const":
            kept[key] = value if key in ("const", "enum") else _without_nulls(value)
    return kept


def _measure(schema: Any) -> tuple[int, int]:
    """How many parts a schema has, and a bound on how deep following its references can lead."""
    num_parts, depths = 0, dict[str, int]()
    pending: list[tuple[Any, int]] = [(schema, 1)]
    while pending:
        value, depth = pending.pop()
        if isinstance(value, Mapping):
            required, properties = value.get("required"), value.get("properties")
            num_parts += max(
                (len(each) for each in (required, properties) if isinstance(each, Sized)), default=0
            )
            num_parts += "type" not in value or value["type"] in ("object", "array")
            if isinstance(target := value.get("$ref"), str):
                depths[target] = max(depth, depths.get(target, 0))
            value = list(value.values())
        if isinstance(value, list | tuple):
            pending += ((item, depth + 1) for item in value)
    return num_parts, sum(depths.values())


@lru_cache(maxsize=1024)  # an agent sends the same tools with every turn
def _rules_or_fault(text: str, strict: bool, any_order: bool) -> Rules | str:
    schema, options = json.loads(text), _OPTIONS
    if fault := _find_fault(whole := _Writer(options).write_whole(schema)):
        options = _OPTIONS | {"lenient": True}
        if strict or _find_fault(whole := _Writer(options).write_whole(schema)):
            return fault
        logger.warning("A schema that is not strict has keywords that cannot be enforced; its others are.")
    if not any_order:
        return whole
    definitions = {key: schema.pop(key) for key in _DEFINITIONS if key in schema}
    schema.pop("$schema", None)
    in_parts = _Writer(options, definitions).write_parts(schema)
    # A part can fail alone, as one that nothing satisfies.
    return whole if _find_fault(in_parts) else in_parts


def _find_fault(rules: Rules) -> str:
    from llguidance import LLMatcher

    message = LLMatcher.validate_grammar(f"start: {rules.root}\n{write_rules(rules.bodies)}")  # frees the GIL
    summary = re.split(r"\n\s*\d+ \|", message)[0]  # the rest quotes the grammar
    return " ".join(re.sub(r"^at \S+: (failed to compile JSON schema: )?", "", summary).split())[:300]


class _Writer:
    """llguidance fixes the order of an object's keys, so a model that begins with a later key loses the optional
    ones before it. Kimi is never shown that order: its declarations are sorted. So plain objects get rules of
    their own here, and only the values in them are left to llguidance.
    """

    def __init__(self, options: Mapping[str, Any], definitions: Mapping[str, Any] | None = None) -> None:
        self._options, self._definitions = options, definitions or {}
        self._bodies: dict[str, str] = {}

    def write_whole(self, schema: Mapping[str, Any]) -> Rules:
        return Rules(self._leaf(schema), self._bodies)

    def write_parts(self, schema: Mapping[str, Any]) -> Rules:
        return Rules(self._value(schema), self._bodies)

    def _add(self, body: str) -> str:
        name = f"r{hashlib.sha256(body.encode()).hexdigest()[:16]}"
        self._bodies[name] = body
        return name

    def _leaf(self, schema: Any) -> str:
        schema = {"allOf": [schema]} if isinstance(schema, bool) else schema
        kept = {key: value for key, value in schema.items() if key not in _NOTES}
        if '"$ref"' in json.dumps(kept):
            kept |= self._definitions
        return self._add(f"%json {json.dumps(kept | {'x-guidance': self._options})}")

    def _value(self, schema: Any) -> str:
        if _is_plain_object(schema):
            return self._object(schema)
        if _has_only(schema, "array", "items") and _is_plain_object(schema.get("items")):
            item = self._object(schema["items"])
            return self._add(f"OPEN_ARRAY ({item} (COMMA {item})*)? CLOSE_ARRAY")
        return self._leaf(schema)

    def _object(self, schema: Mapping[str, Any]) -> str:
        properties, required = schema["properties"], set(schema.get("required", ()))
        # The required keys get the low bits.
        names = sorted(properties, key=lambda name: name not in required)
        keys = [literal(json.dumps(name, ensure_ascii=False)) for name in names]
        members = [
            f"{key} COLON {self._value(properties[name])}" for key, name in zip(keys, names, strict=True)
        ]
        is_open = schema.get("additionalProperties", True)
        stem = f"r{hashlib.sha256(repr((members, len(required), is_open)).encode()).hexdigest()[:16]}"
        once_complete = f" %if is_ones([0:{len(required)}])" if required else ""

        first = [f"{member} {stem}_rest::{1 << bit:#x}" for bit, member in enumerate(members)]
        rest = [f'""{once_complete}'] + [
            f"COMMA {member} {stem}_rest::set_bit({bit}) %if bit_clear({bit})"
            for bit, member in enumerate(members)
        ]
        if is_open:  # undeclared keys wait for the required ones, so that they cannot go on in their place
            self._bodies[f"{stem.upper()}_OTHER"] = f"PLAIN_KEY & ~({' | '.join(keys)})"
            other = f"{stem.upper()}_OTHER COLON {self._leaf({})}"
            rest.append(f"COMMA {other} {stem}_rest::_{once_complete}")
            first += [] if required else [f"{other} {stem}_rest::0x0"]
        self._bodies[f"{stem}_rest::_"] = " | ".join(rest)
        self._bodies[f"{stem}_first"] = " | ".join(first)
        return self._add(f"OPEN_OBJECT {stem}_first{'' if required else '?'} CLOSE_OBJECT")


def _has_only(schema: Any, kind: str, *keywords: str) -> bool:
    return (
        isinstance(schema, dict)
        and schema.get("type") == kind
        and schema.keys() <= {"type", *keywords, *_NOTES}
    )


def _is_plain_object(schema: Any) -> bool:
    return (
        _has_only(schema, "object", "properties", "required", "additionalProperties")
        and 0 < len(schema.get("properties", ())) <= _MAX_FREE_KEYS
        and all(name in schema["properties"] for name in schema.get("required", ()))
        and schema.get("additionalProperties", True) in (True, False)
    )
