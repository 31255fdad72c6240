"""The script that installs Triton, with or without Sage. The user runs it, not the pack."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ....messages.message import Text
from ..examination import Examination, examine
from ..probes import machine
from ..triton import stages
from . import bat, planning, sh, words
from .planning import NoScript

__all__ = ["NoScript", "Script", "failure", "for_this_machine", "save"]


@dataclass(frozen=True)
class Script:
    name: str
    content: bytes
    steps: tuple[Text, ...]  # what it would do now, a sentence each. It looks again when it runs


def for_this_machine(examination: Examination | None = None, triton_only: bool = False) -> Script:
    """Raises NoScript with the reason. Examining the machine takes some seconds."""
    examination = examination or examine(replace(machine.in_full(), comfyui=None))  # no trial start
    here = examination.machine
    plan = planning.make(here, examination.evidence, triton_only)
    render = bat.render if here.windows else sh.render
    steps = tuple(planning.told(here, plan))
    return Script(here.script_name(triton_only), render(here, triton_only), steps)


def save(script: Script, wanted: Path) -> Path:
    """Raises ValueError sooner than replace a file that is not an earlier script."""
    path = wanted / script.name if os.path.isdir(wanted) else wanted
    if script.name.endswith(".bat") and path.suffix.lower() not in (".bat", ".cmd"):
        path = path.with_name(f"{path.name}.bat")  # Windows runs nothing else on a double-click
    try:
        if os.path.lexists(path) and not _is_replaceable(path):
            raise ValueError(f"{path} exists already, and was left as it is. Choose another name.")
        path.write_bytes(script.content)
        path.chmod(path.stat().st_mode | 0o100)
    except OSError as error:
        raise ValueError(f"{path} cannot be written: {error.strerror}") from error
    return Path(os.path.abspath(path))


def _is_replaceable(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(200)
    return not start or words.MARK.encode() in start


def failure(
    report: Mapping[str, Any], known: Collection[str], triton_only: bool = False
) -> str | None:
    """Why the script must undo its work. `known` names the problems that were there before it."""
    backends = {backend["name"]: backend for backend in report["backends"]}
    if triton_only:
        if len(report["environment"]["triton_stages"]["passed"]) < len(stages.STAGES):
            return "Triton does not pass its test here."
        if backends["triton"]["state"] == backends["int8"]["state"] == "broken":
            return f"The router's kernels do not work with it: {backends['int8']['detail']}"
    elif (sage := backends["sage"])["state"] != "working":
        return f"SageAttention does not work here: {sage['detail']}"
    for finding in report["findings"]:
        if finding["severity"] == "error" and finding["id"] not in known:
            name = words.subject(triton_only)
            return f"{name} works, but there is a new problem. {finding['summary']}"
    return None
