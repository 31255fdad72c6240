"""Renders reports as Markdown and as plain text."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ...messages.message import ENGLISH, in_words, say
from . import privacy

Row = dict[str, object]  # of a table, by the heading of each column
BAR_WIDTH = 20
_MARKUP = re.compile(r"[\\`*\[\]<>|~&$#!]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.|@")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def _line(value: object) -> str:
    return " ".join(_CONTROL.sub(" ", "" if value is None else str(value)).split())


class Markdown:
    """Writes the parts of a report as Markdown."""

    def text(self, value: object) -> str:
        """Escapes a value, so that whatever it holds stays text."""
        return _MARKUP.sub(lambda found: "\\" + found[0], _line(value))

    def heading(self, title: str) -> str:
        return f"### {self.text(title)}"

    def block(self, content: str) -> str:
        """Fences content as code, whatever backticks it holds."""
        fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", content))])
        return f"{fence}\n{content}\n{fence}"

    def table(self, header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
        lines = [header, ["---"] * len(header), *(list(map(self.text, row)) for row in rows)]
        return "\n".join(f"| {' | '.join(line)} |" for line in lines)


class Plain(Markdown):
    """Writes the same parts for a terminal."""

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

    heads = "/".join(map(str, dict.fromkeys((call["heads"], call["kv_heads"]))))
    mask = f", {call['mask']} mask" if call["mask"] else ""
    tokens = f"{size('q_len')} queries, {size('kv_len')} keys"
    sizes = f"{heads} heads of size {call['head_dim']}, batch {size('batch')}"
    return f"{tokens}, {sizes}, {call['dtype']}{mask}"


def _nodes(report: dict[str, Any]) -> Iterator[Row]:
    for node in report["nodes"]:
        cached = ["Reused from the cache."] if node["cached"] else []
        for way in node["ran"]:
            yield {
                "Node": node["title"] if node["node_id"] else "outside any node",
                "Backend": way["backend"],
                "Share": f"{way['share']:.0%}",
                "Why": " ".join([*cached, *node["asked"], way["why"]]),
            }


def _call(call: dict[str, Any]) -> Row:
    node = call["title"] or call["node_type"] if call["node_id"] else "outside any node"
    return {
        "Node": f"{node} ({call['pack']})" if call["pack"] else node,
        "Shape": _shape(call),
        "Backend": call["backend"],
        "Why": f"{'; '.join(call['reasons'])} ({call['requested']} was asked for)",
        "Calls": call["count"],
    }


def _sparse_layers(report: dict[str, Any]) -> Iterator[Row]:
    titles = {node["node_id"]: node["title"] for node in report["nodes"]}
    for each in report["sparse_layers"]:
        error, worst = (
            "" if x is None else f"{x:.3f}" for x in (each["error"], each["worst_error"])
        )
        yield {
            "Node": titles.get(each["node_id"]),
            "Layer": each["layer"],
            "Share": f"{each['share']:.0%}",
            "Error": error,
            "Worst": worst,
            "Sparse calls": each["sparse_calls"],
            "Dense calls": each["dense_calls"],
            "Protected tokens": ", ".join(f"{n:,} {kind}" for kind, n in each["protected"].items()),
        }


def _section(style: Markdown, title: str, rows: Iterable[Row], *notes: str) -> list[str]:
    """Gives a heading, any notes and a table, or nothing where there are no rows."""
    if not (listed := list(rows)):
        return []
    table = style.table(list(listed[0]), (list(row.values()) for row in listed))
    return [style.heading(title), *map(style.text, notes), table]


def _flat(value: object) -> str:
    if isinstance(value, dict):
        return " ".join(_flat(inner) for inner in value.values() if inner)
    if isinstance(value, list):
        return ", ".join(map(_flat, value)) or "none"
    return "none" if value is None else str(value)


def _toolchain(report: dict[str, Any]) -> Iterator[tuple[str, str]]:
    for name, value in report["environment"].items():
        if name == "triton_stages":
            value = f"passed: {_flat(value['passed'])}; failed: {_flat(value['failed'])}"
        yield name, _flat(value)
    enabled, listed = report["cudnn"]["enabled"], _flat(report["cudnn"]["priority_list"])
    yield "cuDNN attention", f"enabled: {enabled}; ComfyUI's list: {listed}"
    for slot in report["ptxas"]:
        chosen = f"{slot['path']} (CUDA {slot['version']}, {slot['source']})"
        yield slot["program"], chosen if slot["path"] else "none works"
        yield from (("rejected", f"{r['path']}: {r['reason']}") for r in slot["rejected"])
    yield from ((f"setting {name}", str(value)) for name, value in report["settings"].items())


def report(content: dict[str, Any], style: Markdown) -> str:
    """Renders the whole report, in English."""
    content = in_words(content)
    parts = [style.heading(f"Attention Router: {content['verdict']['summary']}")]
    if content["nodes"] or content["run"]["prompt_id"]:
        whose = ["This is about the run before this one."] if content["run"]["is_earlier"] else []
        parts.append(style.text(" ".join(whose + content["lead"] + content["small_print"])))
    parts += [part for finding in content["findings"] for part in _finding(style, finding)]
    peaks = ({"Node": each["node"], "Peak": each["size"]} for each in content["vram"]["nodes"])
    shares = ", ".join(f"{share['backend']} {share['share']:.0%}" for share in content["shares"])
    parts += _section(style, "What ran", _nodes(content)) + _section(style, "Peak VRAM", peaks)
    parts += _section(style, "Calls", map(_call, content["calls"]), f"Share of the work: {shares}")
    parts += _section(style, "Sparse layers", _sparse_layers(content))
    for title, key in (("Backends", "backends"), ("Hooks", "hooks")):
        rows = [(row["name"], row["state"], row["detail"]) for row in content[key]]
        parts += [style.heading(title), style.table(("Name", "State", "Detail"), rows)]
    parts += [style.heading("Environment"), style.table(("Name", "Value"), _toolchain(content))]
    return "\n\n".join(parts) + "\n"


def short_report(content: dict[str, Any], language: str = ENGLISH) -> str:
    """Renders the verdict, the machine in a line, and the findings, for the terminal."""
    content = in_words(content, language)
    facts, style = content["environment"], Plain()
    names = {"python": "Python", "torch": "torch", "triton": "Triton", "comfyui": "ComfyUI"}
    versions = [f"{label} {facts[key]}" for key, label in names.items() if facts[key]]
    if facts["driver"]:
        versions.append(say("text.driver", version=facts["driver"]).words(language))
    working = [row["name"] for row in content["backends"] if row["state"] == "working"]
    head = [
        f"Attention Router: {content['verdict']['summary']}",
        ", ".join([*map(_flat, facts["gpus"]), *versions]),
        say("text.working", backends=working or say("text.none")).words(language),
    ]
    findings = ("\n".join(_finding(style, each, language)) for each in content["findings"])
    return "\n\n".join(["\n".join(head), *findings]) + "\n"


def bug_report(content: dict[str, Any]) -> str:
    """Renders Markdown in English, without the user's name, home folder and titles of nodes."""
    return report(privacy.anonymous(in_words(privacy.without_titles(content))), Markdown())


def _milliseconds(ms: float) -> str:
    return f"{ms:,.0f}" if ms >= 1000 else f"{ms:.4g}"


def _bench_table(results: list[dict[str, Any]], style: Markdown) -> str:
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
    """Renders the benchmark's results as a table for each shape."""
    content = in_words(content)
    parts = [style.heading(f"Attention benchmark on {content['device']}")]
    for shape in content["shapes"]:
        parts += [style.text(shape["heading"]), _bench_table(shape["results"], style)]
    return "\n\n".join(parts) + "\n"
