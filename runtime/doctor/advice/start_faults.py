"""One finding for each cause of a failed start, with all that it stops."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ....messages.message import Text, say
from ...system.findings import Finding, Severity, lines, sentences
from ...system.paths import PACK
from ..probes.evidence import Evidence
from ..probes.imports import SUSPECTS
from ..probes.machine import Machine
from ..start import causes
from ..start.scene import REQUIREMENTS, Cause, Setting
from ..start.trace import Trace

# The findings that may already hold the cure for a module, by how their ids begin.
_ON_MODULE = {
    "torch": ("torch-", "driver-old", "gpu-hidden"),
    "triton": ("triton-", "vc-runtime"),
    "comfy_kitchen": ("torch-old",),
}
_VAGUE = ("wheel-", "torch-broken", "triton-fails")  # a cause that is sure takes their place
NEEDS_OPENGL = "nodes_glsl.py"  # ComfyUI counts it as not essential, and a server often lacks it


def _effects(setting: Setting, failed: list[Trace], packages: list[str]) -> tuple[Text, Severity]:
    start, subjects = setting.start, [trace.subject for trace in failed]
    early = [os.path.dirname(x) for x in subjects if x.endswith("prestartup_script.py")]
    packs = [x for x in subjects if x in start.packs]
    names = {
        kind: list(dict.fromkeys(Path(x).name for x in found))
        for kind, found in {
            "failed": [x for x in packs if x not in start.foreseen],
            "foreseen": [x for x in packs if x in start.foreseen],
            "early": early,
            "own": [
                x for x in subjects if x and x not in packs and os.path.dirname(x) not in early
            ],
        }.items()
    }
    has_crashed = any(not isinstance(trace.error, str) for trace in failed)  # and left no error
    is_fatal = "" in subjects or "torch" in packages or has_crashed
    was_once = "" in subjects and start.starts_alone
    text = sentences(
        (say("start.last_failed") if was_once else say("start.comfyui_fails")) if is_fatal else "",
        say("start.packs_failed", packs=names["failed"]) if names["failed"] else "",
        say("start.packs_may_fail", packs=names["foreseen"]) if names["foreseen"] else "",
        say("start.scripts_failed", packs=names["early"]) if names["early"] else "",
        say("start.nodes_failed", files=names["own"]) if names["own"] else "",
        say("start.packages_fail", packages=packages) if packages and not failed else "",
    )
    is_minor = not packages and all(x.endswith(NEEDS_OPENGL) for x in subjects)
    return text, "error" if is_fatal else "info" if is_minor else "warning"


def _own_finding(cause: Cause, found: list[Finding]) -> Finding | None:
    starts = _ON_MODULE.get(cause.module, ())
    serious = (each for each in found if each.severity != "info")
    own = (f for f in serious if f.id.startswith(starts) or f.id.endswith(f":{cause.module}"))
    return next(own, None) if cause.module else None


def _is_better_told_elsewhere(name: str, cause: Cause) -> bool:
    """Whether the finding on this package, or on an attention library, has the fitter advice."""
    kind = cause.key.partition(":")[0]
    if kind in ("leftover", "records", "unmet", REQUIREMENTS):
        return False
    return kind in ("comfyui", "memory") or cause.module in (name, "torch", *SUSPECTS)


def _unseen(setting: Setting, traced: list[str]) -> Iterator[Finding]:
    start = setting.start
    if start.other_python:
        summary = say("start.other_python", python=start.other_python)
        theirs = replace(setting.machine, executable=start.other_python)
        command = theirs.python_command(str(PACK), "doctor")
        yield Finding("other-python", "warning", summary, say("start.other_python.fix"), command)
    if start.cut_short:
        summary, fix = say("start.cut_short"), say("package.free_memory")
        yield Finding("unseen:start", "info", summary, fix, detail=start.cut_short)
    if start.ended_in and start.ended_in not in traced:
        summary = say("start.ended_in", pack=Path(start.ended_in).name)
        yield Finding(
            "start:ended", "warning", summary, say("start.ended_in.fix", folder=start.ended_in)
        )
    unrun = [pack for pack in start.foreseen if os.path.isdir(pack) and pack not in traced]
    if unrun and "" not in traced:
        summary = say("start.packs_unseen", count=len(unrun))
        yield Finding("unseen:packs", "info", summary, say("start.packs_unseen.fix"))


def _of_the_install(setting: Setting, told: set[str]) -> Iterator[Finding]:
    """What has stopped nothing so far."""
    installed = setting.installed
    if REQUIREMENTS not in told and (cause := setting.unmet_by_comfyui()).text:
        is_old = any(installed.get(x.name) and installed.lags(x) for x in setting.of_comfyui)
        severity: Severity = "warning" if is_old else "info"
        yield Finding(f"start:{REQUIREMENTS}", severity, cause.text, cause.fix, cause.command)
    if installed.set_aside:
        summary, fix = say("start.set_aside"), say("start.set_aside.fix")
        detail = lines(*map(str, sorted(installed.set_aside)))
        yield Finding("pip-leftovers", "info", summary, fix, detail=detail)


def amend(setting: Setting, evidence: Evidence, found: list[Finding]) -> list[Finding]:
    """Adds to the other findings, and drops each that blames a package for another's fault."""
    machine: Machine = setting.machine
    broken = {
        p.name: p.trace for p in evidence.packages.values() if p.trace and p.state == "broken"
    }
    if machine.torch.trace and not machine.torch.ran_out:
        broken["torch"] = machine.torch.trace
    by_key: dict[str, Cause] = {}
    failed, packages = defaultdict[str, list[Trace]](list), defaultdict[str, list[str]](list)
    details: dict[str, Text] = {}
    for name, trace in [*(("", each) for each in setting.start.traces), *broken.items()]:
        cause = causes.of(setting, trace)
        if name and _is_better_told_elsewhere(name, cause):
            continue
        if cause.key not in by_key or not (name or trace.subject):
            by_key[cause.key], details[cause.key] = cause, trace.error
        packages[cause.key].append(name) if name else failed[cause.key].append(trace)
    blameless = {f"wheel-broken:{name}" for names in packages.values() for name in names}
    blameless |= {"torch-broken"} if "wheel-broken:torch" in blameless else set()
    found = [each for each in found if each.id not in blameless]
    added = []
    for key, cause in by_key.items():
        effects, severity = _effects(setting, failed[key], packages[key])
        if key == REQUIREMENTS and severity == "info":
            severity = next(_of_the_install(setting, set())).severity
        finding = Finding(
            f"start:{key}",
            severity,
            sentences(effects, cause.text),
            cause.fix,
            cause.command,
            details[key],
            offers_script=cause.script == "sageattention",
            offers_triton_script=cause.script == "triton",
        )
        if own := _own_finding(cause, found):
            is_vague = own.id.startswith(_VAGUE) and not own.offers_script
            if cause.is_sure and is_vague and not key.startswith("absent"):
                found.remove(own)
            else:
                finding = Finding(
                    finding.id,
                    severity,
                    finding.summary,
                    say("start.follow", problem=own.summary),
                    detail=finding.detail,
                )
        added.append(finding)
    added += _unseen(setting, [trace.subject for trace in setting.start.traces])
    if machine.comfyui:
        added += _of_the_install(setting, set(by_key))
    return added + found
