"""Reports each cause of a failed import once, with all that it stops, and what went unseen."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from ...messages.message import Text, say
from ..system.findings import Finding, Severity, lines, sentences
from ..system.paths import PACK
from . import import_rules
from .evidence import Evidence
from .import_failure import TORCHES, ImportFailure
from .import_rules import Advisor, Cause
from .imports import COMPILER, KITCHEN, LIBRARIES
from .inventory import module_in, normalize
from .tracebacks import Trace


class Diagnosis:
    """The causes of every failed import: of ComfyUI, of its packs, and of the doctor's probes."""

    def __init__(self, advisor: Advisor, evidence: Evidence) -> None:
        self._advisor, self._machine, self._startup = advisor, advisor.machine, evidence.startup
        self._by_key: dict[str, list[tuple[ImportFailure, Cause]]] = defaultdict(list)
        self._is_stopped_by_other = False
        self.explained: set[str] = set()  # modules that their own checks must not blame
        for trace in self._startup.traces:
            failure = ImportFailure(self._machine, self._startup, trace)
            if failure.is_about_attention():
                self._add(failure)
            elif not trace.subject and not self._startup.starts_alone:
                self._is_stopped_by_other = True
        torch = self._machine.torch
        probes = {x.name: x.trace for x in evidence.packages.values() if x.state == "broken"}
        probes.pop(COMPILER, None)  # Triton's own check tells of that
        if torch.error and not torch.ran_out:
            probes["torch"] = torch.trace or Trace("", torch.error)
        for name, found in probes.items():
            failure = ImportFailure(self._machine, self._startup, found or Trace("", ""), name)
            if name in ("torch", *LIBRARIES) or failure.is_about_attention():
                self._add(failure)

    def _add(self, failure: ImportFailure) -> None:
        cause = import_rules.cause_of(failure, self._advisor)
        self._by_key[cause.key].append((failure, cause))
        if cause.overrules:
            self.explained |= {cause.module, failure.probed}
        elif failure.probed == "torch" and cause.module not in ("", "torch"):
            self.explained.add("torch")

    def blames(self, module: str) -> bool:
        """Tells whether some import fails for want of this module, or inside it."""
        return any(cause.module == module for each in self._by_key.values() for _, cause in each)

    def _effects(self, failures: list[ImportFailure]) -> tuple[Text, Severity]:
        """Says what these failures stop."""
        startup, told = self._startup, list[Text]()
        subjects = [each.trace.subject for each in failures if not each.probed]
        is_fatal = "" in subjects or any(
            x.probed == "torch" if x.probed else x.trace.is_crash for x in failures
        )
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
        is_a_library = not subjects and any(each.probed in LIBRARIES for each in failures)
        return sentences(*told), "error" if is_fatal or is_a_library else "warning"

    def findings(self, cures: Mapping[str, Finding], faulty: Collection[str]) -> Iterator[Finding]:
        """Reports each cause.

        `cures` are other findings, by the module that each mends. `faulty` have one of their own.
        """
        for found in self._by_key.values():
            # What stops ComfyUI itself is the one to quote.
            failure, cause = min(found, key=lambda x: (bool(x[0].probed), bool(x[0].trace.subject)))
            effects, severity = self._effects([failure for failure, _ in found])
            cure = None if cause.overrules else cures.get(cause.module)
            if failure.probed and not cause.overrules and (cure or failure.probed in faulty):
                continue  # that finding says it all
            if cure:
                cause = cause._replace(fix=say("start.follow", problem=cure.summary), command="")
            summary, detail = sentences(effects, cause.text), failure.trace.error
            yield Finding("start", severity, summary, cause.fix, cause.command, detail, cause.key)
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
            cause = self._advisor.requirements(kitchen)
            yield Finding(
                "start", severity, cause.text, cause.fix, cause.command, subject=cause.key
            )
        # pip sets a folder aside by writing ~ over its first letter.
        names = {name[1:] for name in (*TORCHES, *LIBRARIES, "triton_windows")}
        aside = [x for x in inventory.entries if x.name[0] == "~" and module_in(x)[1:] in names]
        if aside:
            detail = lines(*map(str, sorted(aside)))
            yield Finding.of("start.set_aside", "info", "pip-leftovers", detail=detail)
