"""Renders reports as Markdown and as plain text."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import Any

from ...messages.message import ENGLISH, in_words, say
from . import privacy

BAR_WIDTH = 20
_MARKUP = re.compile(r"[\\`*\[\]<>|~&$#!]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.|@")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def _line(value: object) -> str:
    return " ".join(_CONTROL.sub(" ", "" if value is None else str(value)).split())


class Markdown:
    def text(self, value: object) -> str:
        """Whatever it holds stays text."""
        return _MARKUP.sub(lambda found: "\\" + found[0], _line(value))

    def heading(self, title: str) -> str:
        return f"### {self.text(title)}"

    def block(self, content: str) -> str:
        fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", content))])
        return f"{fence}\n{content}\n{fence}"

    def table(self, header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
        lines = [
            header,
            ["---"] * len(header),
            *([self.text(cell) for cell in row] for row in rows),
        ]
        return "\n".join(f"| {' | '.join(line)} |" for line in lines)


class Plain(Markdown):
    def text(self, value: object) -> str:
        return _line(value)

    def heading(self, title: str) -> str:
        return _line(title)

    def block(self, content: str) -> str:
        return "\n".join(f"    {_CONTROL.sub(' ', line)}" for line in content.splitlines())

    def table(self, header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
        lines = [list(header), *([_line(cell) for cell in row] for row in rows)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def _finding(style: Markdown, finding: dict[str, Any], language: str = ENGLISH) -> list[str]:
    summary, fix = finding["summary"], finding["fix"]
    line = {
        "error": say("text.problem", summary=summary, fix=fix),
        "warning": say("text.warning", summary=summary, fix=fix),
        "info": say("text.note", summary=summary, fix=fix),
    }[finding["severity"]]
    blocks = [style.block(x) for x in (finding["command"], finding["detail"]) if x]
    return [style.text(line.words(language)), *blocks]


def _shape(call: dict[str, Any]) -> str:
    def size(name: str) -> str:
        return "-".join(map(str, call["ranges"].get(name, [call[name]])))

    heads = (
        call["heads"]
        if call["heads"] == call["kv_heads"]
        else f"{call['heads']}/{call['kv_heads']}"
    )
    mask = f", {call['mask']} mask" if call["mask"] else ""
    tokens = f"{size('q_len')} queries, {size('kv_len')} keys"
    sizes = f"{heads} heads of size {call['head_dim']}, batch {size('batch')}"
    return f"{tokens}, {sizes}, {call['dtype']}{mask}"


def _why(call: dict[str, Any]) -> str:
    return f"{'; '.join(call['reasons'])} ({call['requested']} was asked for)"


def _node(call: dict[str, Any]) -> str:
    node = call["title"] or call["node_type"] if call["node_id"] else "outside any node"
    return f"{node} ({call['pack']})" if call["pack"] else node


def _nodes(style: Markdown, report: dict[str, Any]) -> list[str]:
    rows = [
        (
            node["title"] if node["node_id"] else "outside any node",
            way["backend"],
            f"{way['share']:.0%}",
            " ".join([*["Reused from the cache."] * node["cached"], *node["asked"], way["why"]]),
        )
        for node in report["nodes"]
        for way in node["ran"]
    ]
    table = style.table(("Node", "Backend", "Share", "Why"), rows)
    return [style.heading("What ran"), table] if rows else []


def _vram(style: Markdown, report: dict[str, Any]) -> list[str]:
    rows = [(each["node"], each["size"]) for each in report["vram"]["nodes"]]
    return [style.heading("Peak VRAM"), style.table(("Node", "Peak"), rows)] if rows else []


def _calls(style: Markdown, report: dict[str, Any]) -> list[str]:
    if not report["calls"]:
        return []
    shares = ", ".join(f"{share['backend']} {share['share']:.0%}" for share in report["shares"])
    rows = [
        (
            _node(call),
            _shape(call),
            call["backend"],
            _why(call),
            call["count"],
        )
        for call in report["calls"]
    ]
    table = style.table(("Node", "Shape", "Backend", "Why", "Calls"), rows)
    return [style.heading("Calls"), style.text(f"Share of the work: {shares}"), table]


def _sparse_layers(style: Markdown, report: dict[str, Any]) -> list[str]:
    def error(value: float | None) -> str:
        return "" if value is None else f"{value:.3f}"

    named = {node["node_id"]: node["title"] for node in report["nodes"]}
    rows = [
        (
            named.get(each["node_id"]),
            each["layer"],
            f"{each['share']:.0%}",
            error(each["error"]),
            error(each["worst_error"]),
            each["sparse_calls"],
            each["dense_calls"],
            ", ".join(f"{count:,} {kind}" for kind, count in each["protected"].items()),
        )
        for each in report["sparse_layers"]
    ]
    header = (
        "Node",
        "Layer",
        "Share",
        "Error",
        "Worst",
        "Sparse calls",
        "Dense calls",
        "Protected tokens",
    )
    return [style.heading("Sparse layers"), style.table(header, rows)] if rows else []


def flat(value: object) -> str:
    if isinstance(value, dict):
        return " ".join(flat(inner) for inner in value.values() if inner)
    if isinstance(value, list):
        return ", ".join(map(flat, value)) or "none"
    return "none" if value is None else str(value)


def _toolchain_rows(report: dict[str, Any]) -> list[tuple[str, str]]:
    stages, cudnn = report["environment"]["triton_stages"], report["cudnn"]
    staged = f"passed: {flat(stages['passed'])}; failed: {flat(stages['failed'])}"
    rows = [
        (name, staged if value is stages else flat(value))
        for name, value in report["environment"].items()
    ]
    rows.append(
        (
            "cuDNN attention",
            f"enabled: {cudnn['enabled']}; ComfyUI's list: {flat(cudnn['priority_list'])}",
        )
    )
    for slot in report["ptxas"]:
        rows.append(
            (
                slot["program"],
                f"{slot['path']} (CUDA {slot['version']}, {slot['source']})"
                if slot["path"]
                else "none works",
            )
        )
        rows += [("rejected", f"{r['path']}: {r['reason']}") for r in slot["rejected"]]
    return rows + [(f"setting {name}", str(value)) for name, value in report["settings"].items()]


def report(content: dict[str, Any], style: Markdown) -> str:
    content = in_words(content)
    parts = [style.heading(f"Attention Router: {content['verdict']['summary']}")]
    if content["nodes"] or content["run"]["prompt_id"]:
        whose = ["This is about the run before this one."] * content["run"]["is_earlier"]
        parts.append(style.text(" ".join(whose + content["lead"] + content["small_print"])))
    parts += [part for finding in content["findings"] for part in _finding(style, finding)]
    parts += _nodes(style, content) + _vram(style, content)
    parts += _calls(style, content) + _sparse_layers(style, content)
    for title, key in (("Backends", "backends"), ("Hooks", "hooks")):
        rows = [(row["name"], row["state"], row["detail"]) for row in content[key]]
        parts += [style.heading(title), style.table(("Name", "State", "Detail"), rows)]
    parts += [
        style.heading("Environment"),
        style.table(("Name", "Value"), _toolchain_rows(content)),
    ]
    return "\n\n".join(parts) + "\n"


def short_report(content: dict[str, Any], language: str = ENGLISH) -> str:
    """For the terminal: the verdict, the machine in a line, and the findings."""
    content = in_words(content, language)
    facts, style = content["environment"], Plain()
    names = {"python": "Python", "torch": "torch", "triton": "Triton", "comfyui": "ComfyUI"}
    versions = [f"{label} {facts[key]}" for key, label in names.items() if facts[key]]
    if facts["driver"]:
        versions.append(say("text.driver", version=facts["driver"]).words(language))
    working = [row["name"] for row in content["backends"] if row["state"] == "working"]
    head = [
        f"Attention Router: {content['verdict']['summary']}",
        ", ".join([*map(flat, facts["gpus"]), *versions]),
        say("text.working", backends=working or say("text.none")).words(language),
    ]
    findings = ("\n".join(_finding(style, each, language)) for each in content["findings"])
    return "\n\n".join(["\n".join(head), *findings]) + "\n"


def bug_report(content: dict[str, Any]) -> str:
    """Markdown in English, without the user's name, home folder and titles of nodes."""
    return report(privacy.anonymous(in_words(privacy.removed(content))), Markdown())


def _milliseconds(ms: float) -> str:
    return f"{ms:,.0f}" if ms >= 1000 else f"{ms:.4g}"


def bench_table(results: list[dict[str, Any]], style: Markdown) -> str:
    slowest = max((result["ms"] or 0 for result in results), default=0)
    rows = []
    for result in sorted(results, key=lambda result: (result["ms"] is None, result["ms"])):
        figures = ["", "", "", ""]
        if result["ms"] is not None:
            scratch = "" if result["scratch_mib"] is None else f"{result['scratch_mib']:.0f}"
            bar = "=" * max(1, round(BAR_WIDTH * result["ms"] / slowest))
            figures = [_milliseconds(result["ms"]), bar, f"{result['error']:.1e}", scratch]
        rows.append((result["backend"], *figures, result["note"]))
    return style.table(("Backend", "ms", "Time", "Error", "MiB", "Note"), rows)


def benchmark(content: dict[str, Any], style: Markdown) -> str:
    content = in_words(content)
    parts = [style.heading(f"Attention benchmark on {content['device']}")]
    for shape in content["shapes"]:
        parts += [
            style.text(str(shape["heading"])),
            bench_table(shape["results"], style),
        ]
    return "\n\n".join(parts) + "\n"
