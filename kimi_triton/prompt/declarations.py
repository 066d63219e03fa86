"""Kimi-K2.5's function declarations, in the TypeScript style that the model was trained on.

The oddities are Moonshot's and are kept on purpose: Python's spelling of `True` and `None`, enum strings that
are not escaped, and the schemas that count as having no TypeScript form.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

_STEP = "  "
_ROOT_NAME = "parameters"  # of the interface that a `#` reference means
_NUMBER_LIMITS = ("maximum", "minimum")
_LIMITS = {
    "string": ("maxLength", "minLength", "pattern"),
    "number": _NUMBER_LIMITS,
    "integer": _NUMBER_LIMITS,
    "array": ("maxItems", "minItems"),
}
_IN_TYPE_LIST = {name: name for name in ("string", "number", "boolean", "null")} | {
    "integer": "number",
    "object": "{}",
    "array": "Array<any>",
}
_ENUM_CLASSES: dict[str, Any] = {"string": str, "number": int | float, "integer": int, "boolean": bool}


def sort_keys(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: sort_keys(value[key]) for key in sorted(value)}
    return [sort_keys(item) for item in value] if isinstance(value, list | tuple) else value


def declare_functions(tools: Sequence[Mapping[str, Any]]) -> str | None:
    """None if any function has no TypeScript form, which sends all of them to the template's JSON form."""
    functions = [tool["function"] for tool in sort_keys(tools) if tool.get("type") == "function"]
    try:
        body = "".join(_Declaration().write(function) for function in functions)
    except (ValueError, TypeError, LookupError, AttributeError):  # all but the first: a malformed schema
        return None
    return f"# Tools\n\n## functions\nnamespace functions {{\n{body}}}\n" if functions else None


def _description(holder: Mapping[str, Any], indent: str) -> str:
    lines = holder["description"].split("\n") if holder.get("description") else []
    return "".join(f"{indent}// {line}\n" if line else "\n" for line in lines)


def _comments(schema: Any, indent: str) -> str:
    if isinstance(schema, bool):
        return ""
    kind = schema.get("type")
    is_plain = isinstance(kind, str) and not schema.keys() & {"$ref", "anyOf", "enum"}
    limits = [f"{key}: {schema[key]}" for key in _LIMITS.get(kind, ()) if key in schema] if is_plain else []
    return _description(schema, indent) + (f"{indent}// {', '.join(limits)}\n" if limits else "")


def _braces(fields: list[str], indent: str) -> str:
    return "{\n" + ",\n".join(fields) + f"\n{indent}}}" if fields else "{}"


def _enum(schema: Mapping[str, Any]) -> str:
    kind: Any = schema.get("type")
    if isinstance(kind, list):
        if len(kind) != 1 and (len(kind) != 2 or "null" not in kind):
            raise ValueError("an enum of several types")
        kind = kind[-1] if kind[0] == "null" else kind[0]
    wanted = _ENUM_CLASSES.get(kind, object)
    if not all(value is None or isinstance(value, wanted) for value in schema["enum"]):
        raise ValueError("an enum that contradicts its type")
    return " | ".join(f'"{value}"' if isinstance(value, str) else str(value) for value in schema["enum"])


class _Declaration:
    """One function. A reference may name only a `$defs` entry that has been met before it."""

    def __init__(self) -> None:
        self._definitions: dict[str, Any] = {}
        self._cites_root = False

    def write(self, function: Mapping[str, Any]) -> str:
        root = function.get("parameters") or {}
        argument, interfaces = self._object(root, ""), []
        if self._cites_root:
            fields = self._fields(root, _STEP)
            interfaces.append(f"interface {_ROOT_NAME} {_braces([text for _, text in fields], '')}\n")
            argument = _ROOT_NAME
        for name, schema in list(self._definitions.items()):
            interfaces.append(f"{_description(schema, '')}interface {name} {self._type(schema, '')}\n")
        signature = f"type {function['name']} = (_: {argument}) => any;\n"
        return "".join(interfaces) + _description(function, "") + signature

    def _type(self, schema: Any, indent: str) -> str:
        if isinstance(schema, bool) or schema == {}:
            return "null" if schema is False else "any"
        if "$ref" in schema:
            return self._reference(schema["$ref"])
        if "anyOf" in schema:
            return " | ".join(self._type(member, indent) for member in schema["anyOf"])
        if "enum" in schema:
            return _enum(schema)
        match schema["type"]:
            case list(kinds):
                return " | ".join(_IN_TYPE_LIST[kind] for kind in kinds)
            case "object":
                return self._object(schema, indent)
            case "array":
                return self._array(schema.get("items") or {}, indent)
            case kind:
                return "number" if kind == "integer" else str(kind)

    def _reference(self, target: str) -> str:
        if target == "#":
            self._cites_root = True
            return _ROOT_NAME
        name = target.rpartition("/")[2]
        if not target.startswith("#/$defs/") or name not in self._definitions:
            raise ValueError("a reference of another form")
        return name

    def _array(self, item: Any, indent: str) -> str:
        inner = indent + _STEP
        if comments := _comments(item, inner):
            return f"Array<\n{comments}{inner}{self._type(item, inner)}\n{indent}>"
        return f"Array<{self._type(item, indent)}>"

    def _object(self, schema: Mapping[str, Any], indent: str) -> str:
        self._definitions.update(schema.get("$defs") or {})
        inner, last = indent + _STEP, []
        if (others := schema.get("additionalProperties")) is not None:
            last.append(f"{inner}[k: string]: {'never' if others is False else self._type(others, inner)}")
        fields = sorted(self._fields(schema, inner), key=lambda field: field[0])
        return _braces([text for _, text in fields] + last, indent)

    def _fields(self, schema: Mapping[str, Any], indent: str) -> list[tuple[bool, str]]:
        """Whether each is optional, and its text, in the order of their names."""
        if "properties" not in schema:
            return []
        required, fields = set(schema.get("required", ())), []
        for name, member in schema["properties"].items():
            text = _comments(member, indent)
            if not isinstance(member, bool) and (default := member.get("default")) is not None:
                is_number = isinstance(default, int | float)
                text += f"{indent}// Default: {default if is_number else json.dumps(default, ensure_ascii=False)}\n"
            optional = name not in required
            fields.append((optional, f"{text}{indent}{name}{'?' * optional}: {self._type(member, indent)}"))
        return fields
