"""Reports each cause of a failed import once, with all that it stops, and what went unseen."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from ...messages.message import Text, say
from ..system.findings import Finding, Severity, lines, sentences
from ..system.paths import PACK
from . import import_rules
from .evidence import Evidence
from .import_failure import TORCHES, ImportFailure
from .import_rules import Advisor, Cause
from .imports import COMPILER, KITCHEN, LIBRARIES, Package
from .inventory import module_in, normalize


class Diagnosis:
    """The causes of every failed import: of ComfyUI, of its packs, and of the doctor's probes."""

    def __init__(self, advisor: Advisor, evidence: Evidence) -> None:
        self._advisor, self._machine, self._startup = advisor, advisor.machine, evidence.startup
        self._by_key: dict[str, list[tuple[ImportFailure, Cause]]] = defaultdict(list)
        self._is_stopped_by_other = False
        # Modules whose own check must not blame them, since the fault is elsewhere or none of ours.
        self.explained: set[str] = set()
        for trace in self._startup.traces:
            failure = ImportFailure(self._machine, self._startup, trace)
            if failure.is_about_attention():
                self._add(failure, import_rules.cause_of(failure, advisor))
            elif not trace.subject and not self._startup.starts_alone:
                self._is_stopped_by_other = True
        torch = self._machine.torch
        of_torch = Package("torch", "broken", trace=None if torch.ran_out else torch.trace)
        packages = [x for x in (*evidence.packages.values(), of_torch) if x.state != "absent"]
        checked = {*LIBRARIES, *(package.name for package in packages)}
        for package in packages:
            if package.state == "broken":
                self._judge_probe(package, checked)

    def _add(self, failure: ImportFailure, cause: Cause) -> None:
        self._by_key[cause.key].append((failure, cause))
        self.explained.add(failure.probed)
        if cause.overrules:
            self.explained.add(cause.module)

    def _judge_probe(self, package: Package, checked: set[str]) -> None:
        """Takes a package's failed import from its own check, unless that has the fitter advice."""
        is_ours = bool({package.name, *package.through} & {"torch", COMPILER, *LIBRARIES})
        if package.trace:
            failure = ImportFailure(self._machine, self._startup, package.trace, package.name)
            cause = import_rules.cause_of(failure, self._advisor)
            is_ours = is_ours or failure.is_about_attention()
            if is_ours and (cause.overrules or cause.module not in ("", *checked)):
                self._add(failure, cause)
        if not (is_ours or (package.links_torch and not package.trace)):
            self.explained.add(package.name)

    def _effects(self, failures: list[ImportFailure]) -> tuple[Text, Severity]:
        """Says what these failures stop."""
        startup, told = self._startup, list[Text]()
        subjects = [each.trace.subject for each in failures if not each.probed]
        is_fatal = "" in subjects or any(x.is_crash or x.probed == "torch" for x in failures)
        if "" in subjects and startup.starts_alone:  # only older records tell of this
            told.append(say("start.last_failed"))
        elif is_fatal:
            told.append(say("start.comfyui_fails"))
        failed = [Path(x) for x in subjects if x and x not in startup.foreseen]
        # A pack's prestartup script goes by the pack's folder and its own name.
        if names := [x.relative_to(Path(startup.pack_of(x) or x).parent) for x in failed]:
            told.append(say("start.packs_failed", packs=names))
        if likely := [Path(x).name for x in subjects if x in startup.foreseen]:
            told.append(say("start.packs_may_fail", packs=likely))
        if not subjects:
            told.append(say("start.packages_fail", packages=[each.probed for each in failures]))
        return sentences(*told), "error" if is_fatal else "warning"

    def _finding(self, cause: Cause, severity: Severity) -> Finding:
        return Finding(
            "start",
            severity,
            cause.text,
            cause.fix,
            cause.command,
            subject=cause.key,
            offers_script=cause.command == self._machine.script_command(),
            offers_triton_script=cause.command == self._machine.script_command(triton_only=True),
        )

    def findings(self, problems: Mapping[str, Finding]) -> Iterator[Finding]:
        """Reports each cause. `problems` are what the modules' own checks found, by module."""
        for key, found in self._by_key.items():
            # What stops ComfyUI itself is the one to quote.
            failure, cause = min(found, key=lambda x: bool(x[0].trace.subject or x[0].probed))
            effects, severity = self._effects([failure for failure, _ in found])
            if not cause.overrules and (problem := problems.get(cause.module)):
                cause = Cause(key, cause.text, say("start.follow", problem=problem.summary))
            told = cause._replace(text=sentences(effects, cause.text))
            yield replace(self._finding(told, severity), detail=failure.trace.error)
        yield from self._unseen()
        if self._machine.comfyui:
            yield from self._latent()

    def _unseen(self) -> Iterator[Finding]:
        startup = self._startup
        if python := startup.other_python:
            command = replace(self._machine, executable=python).python_command(str(PACK), "doctor")
            finding = Finding.of("start.other_python", "warning", "other-python", python=python)
            yield replace(finding, command=command)
        if startup.cut_short:
            summary, fix = say("start.cut_short"), say("package.free_memory")
            yield Finding("unseen", "info", summary, fix, detail=startup.cut_short, subject="start")
        elif self._is_stopped_by_other:
            yield Finding.of("start.stopped_by_other", "info", "unseen", "start")
        traced = [trace.subject for trace in startup.traces]
        unrun = [pack for pack in startup.foreseen if os.path.isdir(pack) and pack not in traced]
        if startup.is_unheard:
            yield Finding.of("start.unheard", "info", "unseen", "packs")
        elif unrun and "" not in traced:
            yield Finding.of("start.packs_unseen", "info", "unseen", "packs", count=len(unrun))

    def _latent(self) -> Iterator[Finding]:
        """Reports what has stopped nothing so far."""
        inventory = self._machine.inventory
        kitchen = self._machine.requirements.get(normalize(KITCHEN))
        if kitchen and inventory.lags(kitchen) and "requirements" not in self._by_key:
            severity: Severity = "warning" if inventory.get(KITCHEN) else "info"
            yield self._finding(self._advisor.requirements(kitchen), severity)
        # pip sets a folder aside by writing ~ over its first letter.
        names = {name[1:] for name in (*TORCHES, *LIBRARIES, "triton_windows")}
        aside = [x for x in inventory.entries if x.name[0] == "~" and module_in(x)[1:] in names]
        if aside:
            detail = lines(*map(str, sorted(aside)))
            yield Finding.of("start.set_aside", "info", "pip-leftovers", detail=detail)
