"""Names each node of a report by its type, since a title is the user's own text."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from .privacy import each_text

_UP_TO_A_NUMBER = re.compile(r"(.*?) #(\d[\d:.]*(?<![:.]))(?![\w\\/])", re.S)


def _known(content: dict[str, Any], prompt: Mapping[str, Any]) -> set[tuple[str, str, str]]:
    """Each node's id, type and title. A node that has no title is called by its type."""
    found = [(call["node_id"], call["node_type"], call["title"]) for call in content["calls"]]
    for node_id, node in prompt.items():
        meta = node.get("_meta")
        title = meta.get("title") if isinstance(meta, dict) else None
        found.append((node_id, node.get("class_type"), title))
    return {
        (node_id, str(kind), title[:100] if title and isinstance(title, str) else str(kind))
        for node_id, kind, title in found
        if node_id
    }


def removed(content: dict[str, Any], prompt: Mapping[str, Any]) -> dict[str, Any]:
    """`prompt` is the latest, and the report may be from an earlier one."""
    known = sorted(_known(content, prompt), key=lambda node: -len(node[2]))
    types = {f"{kind} #{node_id}" for node_id, kind, _ in known}

    def if_known(found: re.Match[str]) -> str:
        # Nothing shows where an unknown title starts, so all that is before its number goes.
        is_safe = found[1] == "Selector" or found[0].endswith(tuple(types))
        return found[0] if is_safe else f"{' ' * bool(found.start())}... #{found[2]}"

    def clean(text: str) -> str:
        if " #" not in text:
            return text
        for node_id, kind, title in known:
            if (label := f"{title} #{node_id}") in text:
                text = text.replace(label, f"{kind} #{node_id}")
        return _UP_TO_A_NUMBER.sub(if_known, text)

    called = {call["node_id"]: call["node_type"] for call in content["calls"]}
    return {
        **content,
        "findings": [
            {**finding, "summary": clean(finding["summary"]), "fix": clean(finding["fix"])}
            for finding in content["findings"]
        ],
        "nodes": [
            {**each_text(clean, node), "title": called.get(node["node_id"])}
            for node in content["nodes"]
        ],
        "calls": [{**each_text(clean, call), "title": None} for call in content["calls"]],
    }
