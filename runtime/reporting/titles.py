"""Names each node of a report by its type and id, since a title is the user's own text."""

from __future__ import annotations

from typing import Any

from ...messages.message import Message, replaced
from ..system.names import SELECTOR_ID


def untitled(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(untitled, value))
    if not isinstance(value, Message):
        return value
    values = {name: untitled(inner) for name, inner in value.values.items()}
    if "title" in values:
        values["title"] = f"{values.get('node_type', SELECTOR_ID)} #{values.get('node_id')}"
    return Message(value.code, values)


def removed(content: dict[str, Any]) -> dict[str, Any]:
    """From a report that still holds its messages."""
    names = {x["node_id"]: f"{x['node_type']} #{x['node_id']}" for x in content["calls"]}
    found: dict[str, Any] = replaced(content, untitled)
    for each in (*found["nodes"], *found["calls"]):
        each["title"] = names.get(each["node_id"])
    return found
