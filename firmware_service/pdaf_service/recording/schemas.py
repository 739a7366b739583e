"""JSON schemas of the topics, in the subset that Foxglove reads.

Foxglove rejects references, unions, nested arrays, and objects without `properties`. Optional
values are omitted from a message instead of being null, so no union is needed.
"""

from functools import cache
from typing import Any

from pdaf_service.recording.messages import MESSAGE_TYPES

Schema = dict[str, Any]

COPIED_KEYWORDS = ("type", "description", "unit", "enum", "contentEncoding", "required")


def get_schema_name(topic: str) -> str:
    """Return the schema's name. Foxglove's image panel selects its topics by it."""
    return "foxglove.CompressedImage" if topic == "thumbnail" else f"pdaf.{topic}"


@cache
def build_schema(topic: str) -> Schema:
    """Return the schema of the messages of `topic`."""
    schema = MESSAGE_TYPES[topic].model_json_schema()
    return _simplify_schema(schema, schema.get("$defs", {}))


def _simplify_schema(schema: Schema, definitions: dict[str, Schema]) -> Schema:
    if "anyOf" in schema:
        schema = schema["anyOf"][0] | schema
    if "$ref" in schema:
        schema = definitions[schema["$ref"].rpartition("/")[2]] | schema
    simple = {keyword: schema[keyword] for keyword in COPIED_KEYWORDS if keyword in schema}
    if schema.get("type") == "array":
        items = schema.get("items") or schema["prefixItems"][0]
        simple["items"] = _simplify_schema(items, definitions)
    if schema.get("type") == "object":
        fields = (
            (key, _simplify_schema(field, definitions))
            for key, field in schema.get("properties", {}).items()
        )
        simple["properties"] = {key: field for key, field in fields if _is_supported(field)}
    return simple


def _is_supported(schema: Schema) -> bool:
    return "type" in schema and schema.get("items", {}).get("type") != "array"
