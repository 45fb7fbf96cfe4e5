"""Arrow gives all of a column's objects the same keys, and fills the missing ones with nulls. This takes them out."""

from collections.abc import Sequence
from typing import Any

from m4.data.readers.tables.table import Record


def without_nulls(value: Any) -> Any:
    """Of a value that was read from Arrow, where a null and a missing key are the same. A file's keys stay."""
    if isinstance(value, list):
        return [without_nulls(entry) for entry in value]
    if isinstance(value, dict) and "bytes" not in value:
        return {key: without_nulls(entry) for key, entry in value.items() if entry is not None}
    return value


def without_padding(schema: Any) -> Any:
    """Of a tool, which may have gone through Arrow on its way to JSON. Only a default or a constant can be null."""
    if isinstance(schema, list):
        return [without_padding(entry) for entry in schema]
    if not isinstance(schema, dict):
        return schema
    kept = {key: value for key, value in schema.items() if value is not None or key in ("default", "const")}
    return {key: value if key in ("default", "const") else without_padding(value) for key, value in kept.items()}


def as_declared(call: Record, tools: Sequence[Record]) -> Record:
    """Without null arguments that its tool does not have."""
    functions = [tool["function"] for tool in tools if isinstance(tool.get("function"), dict)]
    schema = next((each.get("parameters") for each in functions if each.get("name") == call["name"]), None)
    if not (isinstance(schema, dict) and isinstance(call["arguments"], dict)):
        return call
    declared = schema["properties"] if isinstance(schema.get("properties"), dict) else {}
    return call | {"arguments": {k: v for k, v in call["arguments"].items() if v is not None or k in declared}}
