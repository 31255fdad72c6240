"""Assembles the one report behind the node, the sidebar, the route and the command."""

from __future__ import annotations

import tempfile
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from ...messages.message import Text, say
from ..doctor import machine, ptxas
from ..doctor.examination import OFFERS, Examination, examine
from ..system import process
from ..system.findings import SEVERITIES, Finding, progress, sentences
from ..system.settings import BACKENDS, SettingsFile
from ..system.storage import Home
from . import rendering

FORMAT = 1
SURVEY_TIME_LIMIT = 900.0
NOTICEABLE = 0.15  # of a run. Halving less than this saves under a tenth of it


class Report(dict[str, Any]):
    """A dict that prints as text."""

    def __str__(self) -> str:
        return rendering.report(self, rendering.Plain())


def _empty() -> dict[str, Any]:
    """Gives the keys of a report in which nothing has run."""
    of_run = "lead", "small_print", "gains", "nodes", "selectors", "calls", "shares"
    run = {"prompt_id": None, "workflow_id": None, "status": None, "is_earlier": False}
    return {
        **{key: [] for key in (*of_run, "sparse_layers", "demotions", "repairs", "hooks")},
        "remembered": [],
        "times": {"run": None, "attention": None, "stock": None, "untimed_calls": 0},
        "vram": {"summary": "", "total": None, "nodes": []},
        "run": {**run, "nodes": {}, "findings": [], "dropped_calls": 0, "selectors": []},
        "cudnn": {"enabled": None, "priority_list": None},
    }


def verdict(listed: list[dict[str, Any]], status: str | None = None) -> dict[str, Text]:
    """Sums a run and these findings up. Findings that read the same count once."""
    distinct = {(each["kind"], each["summary"]): each["severity"] for each in listed}
    errors, warnings = (list(distinct.values()).count(kind) for kind in SEVERITIES[:2])
    said = [say("verdict.switched_off") for each in listed if each["kind"] == "switched-off"]
    if errors:
        said.append(say("verdict.problems", count=errors))
    elif status in ("failed", "stopped"):
        said.append(say("verdict.failed") if status == "failed" else say("verdict.stopped"))
    if warnings:
        said.append(say("verdict.warnings", count=warnings))
    if said:
        severity = "error" if errors or status == "failed" else "warning"
        return {"severity": severity, "summary": sentences(*said)}
    if status == "running":
        return {"severity": "ok", "summary": say("verdict.so_far")}
    if any(each["is_unseen"] for each in listed):
        return {"severity": "ok", "summary": say("verdict.none_seen")}
    return {"severity": "ok", "summary": say("verdict.all_clear")}


def _with_most_saved(finding: Finding, times: dict[str, Any]) -> Finding:
    """What is not installed cannot be timed, but the run shows what there is to gain."""
    if finding.kind not in OFFERS or not (times["attention"] and times["run"]):
        return finding
    share = min(1.0, times["attention"] / times["run"])
    most = say("worth.most", share=share)
    if share < NOTICEABLE:
        most = say("worth.little", share=share)
    return replace(finding, summary=sentences(finding.summary, most))


def assemble(examination: Examination, live: dict[str, Any]) -> Report:
    """Joins the doctor's findings and the part that needs torch into one report."""
    live = {**_empty(), **live}
    examined = (_with_most_saved(finding, live["times"]) for finding in examination.findings)
    listed = [*map(Finding.as_dict, examined), *live["findings"]]
    listed.sort(key=lambda finding: SEVERITIES.index(finding["severity"]))
    head = {"format": FORMAT, "verdict": verdict(listed, live["run"]["status"])}
    body = {**live, "findings": listed, "ptxas": list(map(asdict, examination.evidence.slots))}
    return Report(head, environment=examination.environment, **body)


def _without_torch(cause: Text, found: list[Finding]) -> dict[str, Any]:
    home = Home(read_only=True)
    chosen = SettingsFile(home).read()
    names = (name for name in BACKENDS if name not in ("auto", "comfy", "fastest"))
    state = {"about": "", "state": "unverified", "detail": cause, "usable": False}
    return {
        "findings": [finding.as_dict() for finding in (*found, *home.findings.listed())],
        "backends": [{"name": name, **state} for name in names],
        "settings": asdict(chosen),
    }


def _show_progress(answers: list[dict[str, Any]]) -> None:
    for answer in answers:
        if "progress" in answer:
            progress.debug("%s", answer["progress"])


def from_outside(comfyui: Path | None = None) -> dict[str, Any]:
    """Makes the report with all of torch in child processes, so that it survives a broken one."""
    examination = examine(machine.in_full(comfyui))
    torch = examination.machine.torch
    if torch.error or torch.series < (2, 4):
        return assemble(examination, _without_torch(say("survey.needs_torch"), []))
    progress.debug("Testing each backend. This can take a minute.")
    with tempfile.TemporaryDirectory(prefix="ar", ignore_cleanup_errors=True) as cache:
        environment = {**ptxas.variables(examination.evidence.slots), "TRITON_CACHE_DIR": cache}
        outcome = process.run_job("backends", {}, SURVEY_TIME_LIMIT, environment, _show_progress)
    if outcome.answers and "backends" in outcome.answers[-1]:
        return assemble(examination, outcome.answers[-1])
    summary, fix = say("survey.crash", ending=outcome.ending), say("survey.crash.fix")
    crash = Finding("backends-crash", "error", summary, fix, detail=outcome.output[-1500:])
    return assemble(examination, _without_torch(say("survey.crashed"), [crash]))
