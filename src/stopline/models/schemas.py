"""Output schemas, cut down to what providers can enforce. Whatever they enforce, we validate the whole."""

from collections.abc import Collection, Mapping
from typing import Any

from stopline.runs.values import encode

_STRUCTURE = frozenset(("type", "enum", "const", "required", "description", "title", "$ref"))


class _Open(Exception):
    """The schema allows values that a closed one could not."""


def closed(schema: Mapping[str, Any], constraints: Collection[str], *, all_required: bool) -> dict[str, Any] | None:
    """The schema with no room for other keys, or `None` if that would change its meaning.

    A keyword that is not among `constraints` moves into the description, where the model can still read it.
    """

    def close(node: Mapping[str, Any]) -> dict[str, Any]:
        if not node.keys() & {"type", "enum", "const", "$ref", "anyOf", "oneOf"} or "prefixItems" in node:
            raise _Open
        result: dict[str, Any] = {}
        rest: dict[str, Any] = {}
        for keyword, value in node.items():
            if keyword in ("properties", "$defs"):
                result[keyword] = {name: close(member) for name, member in value.items()}
            elif keyword in ("anyOf", "oneOf"):
                result["anyOf"] = [close(member) for member in value]
            elif keyword == "items":
                result[keyword] = close(value)
            elif keyword in _STRUCTURE or keyword in constraints:
                result[keyword] = value
            elif keyword not in ("additionalProperties", "discriminator"):
                rest[keyword] = value
        if node.get("type") == "object":
            if "properties" not in node or node.get("additionalProperties", False) is not False:
                raise _Open
            if all_required and set(node.get("required", ())) != set(node["properties"]):
                raise _Open
            result |= {"additionalProperties": False, "required": node.get("required", [])}
        if "$ref" in node and "$defs" not in node:
            return {"$ref": node["$ref"]}  # providers refuse anything beside a reference
        if rest:
            result["description"] = f"{node.get('description', '')} {encode(rest).decode()}".strip()
        return result

    try:
        return close(schema)
    except _Open:
        return None


def strict_or_whole(schema: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of an OpenAI output format: strict where the schema allows that."""
    strict = closed(schema, ("pattern", "minimum", "maximum", "minItems", "maxItems"), all_required=True)
    return {"name": "output", "schema": strict or schema, "strict": strict is not None}


def is_recursive(schema: Mapping[str, Any]) -> bool:
    definitions = {name: encode(member) for name, member in schema.get("$defs", {}).items()}
    while definitions:
        leaves = [
            name
            for name, json in definitions.items()
            if not any(b'/%b"' % other.encode() in json for other in definitions)
        ]
        if not leaves:
            return True
        for name in leaves:
            del definitions[name]
    return False


def in_words(instructions: str, schema: Mapping[str, Any]) -> str:
    """For when the request has no place for the schema."""
    demand = "Your final answer must be JSON, and nothing else, that fits this schema:"
    return f"{instructions}\n\n{demand}\n{encode(schema).decode()}"
