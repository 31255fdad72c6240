"""The one report behind the node, the sidebar, the route and the command."""

from __future__ import annotations

import tempfile
from dataclasses import asdict
from typing import Any

from ..doctor.examination import Examination, examine
from ..doctor.probes import machine
from ..doctor.triton import ptxas
from ..system import process
from ..system.findings import SEVERITIES, Finding, progress
from ..system.home import Home
from ..system.names import BACKENDS
from ..system.settings import SettingsFile
from . import rendering

FORMAT = 1
SURVEY_TIME_LIMIT = 900.0
NOT_SEEN = ("unseen:", "node-failed:")


class Report(dict[str, Any]):
    """A dict that prints as text."""

    def __str__(self) -> str:
        return rendering.report(self, rendering.Plain())


def _verdict(listed: list[dict[str, Any]]) -> dict[str, str]:
    errors, warnings = (sum(f["severity"] == kind for f in listed) for kind in SEVERITIES[:2])
    names, counted = [finding["id"] for finding in listed], []
    if errors:
        counted.append(f"{errors} problems to fix." if errors > 1 else "1 problem to fix.")
    if warnings:
        counted.append(
            f"{warnings} warnings to look at." if warnings > 1 else "1 warning to look at."
        )
    if "switched-off" in names:
        counted.insert(0, "The router is switched off.")
    if counted:
        return {"severity": "error" if errors else "warning", "summary": " ".join(counted)}
    if any(name.startswith(NOT_SEEN) for name in names):
        return {"severity": "ok", "summary": "No problem found in what the router can see."}
    return {"severity": "ok", "summary": "All clear."}


def assemble(examination: Examination, live: dict[str, Any]) -> Report:
    listed = [*map(asdict, examination.findings), *live["findings"]]
    listed.sort(key=lambda finding: SEVERITIES.index(finding["severity"]))
    return Report(
        {
            "format": FORMAT,
            "verdict": _verdict(listed),
            "environment": examination.environment,
            **live,
            "findings": listed,
            "ptxas": ptxas.status(examination.ptxas),
        }
    )


def _without_torch(cause: str, found: list[Finding]) -> dict[str, Any]:
    home = Home(read_only=True)
    chosen = SettingsFile(home).read()
    kernels = [name for name in BACKENDS if name not in ("auto", "comfy", "fastest")]
    return {
        "lead": [],
        "small_print": [],
        "times": {"run": None, "attention": None, "stock": None, "untimed_calls": 0},
        "gains": [],
        "nodes": [],
        "findings": [asdict(finding) for finding in (*found, *home.findings.listed())],
        "backends": [
            {"name": name, "about": "", "state": "unverified", "detail": cause, "usable": False}
            for name in kernels
        ],
        "calls": [],
        "shares": [],
        "sparse_layers": [],
        "run": {"prompt_id": None, "is_earlier": False, "dropped_calls": 0, "selectors": []},
        "demotions": [],
        "repairs": [],
        "hooks": [],
        "cudnn": {"enabled": None, "priority_list": None},
        "settings": asdict(chosen),
    }


def _show_progress(answers: list[dict[str, Any]]) -> None:
    for answer in answers:
        if "progress" in answer:
            progress.debug("%s", answer["progress"])


def from_outside() -> dict[str, Any]:
    """The same report with all of torch in child processes, so that it survives a broken one."""
    examination = examine(machine.in_full())
    torch = examination.machine.torch
    if torch.error or torch.series < (2, 4):
        return assemble(examination, _without_torch("it needs a working torch 2.4 or later", []))
    with tempfile.TemporaryDirectory(prefix="ar", ignore_cleanup_errors=True) as cache:
        environment = {**ptxas.variables(examination.ptxas), "TRITON_CACHE_DIR": cache}
        outcome = process.run_job("backends", {}, SURVEY_TIME_LIMIT, environment, _show_progress)
    if outcome.answers and "backends" in outcome.answers[-1]:
        return assemble(examination, outcome.answers[-1])
    summary = (
        f"While loading the attention backends, Python {outcome.ending}. ComfyUI may do the same."
    )
    fix = "Fix the other findings first, or remove the attention package that you installed last."
    crash = Finding("backends-crash", "error", summary, fix, detail=outcome.output[-1500:])
    return assemble(examination, _without_torch("loading the backends crashed", [crash]))
