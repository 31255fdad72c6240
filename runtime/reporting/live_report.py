"""The part of the report that needs torch: backends, hooks and what ran."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import torch

from ...kernels import installed
from ...kernels.contract import Kernel
from ...kernels.signature import Device
from ...messages.message import Message, Text, say
from ..calls.scope import INSIDE_NODE
from ..doctor import machine
from ..doctor.examination import Examination, examine
from ..guards.fingerprint import Build
from ..lifecycle import Hooks
from ..patches import cudnn, other_packs
from ..routing.ledger.rows import Row
from ..routing.ledger.run import Run, Status, Work
from ..routing.router import Router
from ..system.findings import Finding
from ..system.process import answer
from ..system.storage import Home
from ..system.sync import Lock
from . import by_node, run_findings
from .estimates import Estimates, lead, small_print
from .report import Report, assemble


def _shares(rows: list[Row]) -> list[dict[str, Any]]:
    """By arithmetic done, since one video call can outweigh a thousand small ones."""
    calls: Counter[str] = Counter()
    work: Counter[str] = Counter()
    for row in rows:
        calls[row.route.backend] += row.count
        work[row.route.backend] += row.count * max(row.signature.flops, 1)
    total = work.total()
    return [
        {"backend": name, "calls": calls[name], "share": done / total}
        for name, done in work.most_common()
    ]


class Reporter:
    def __init__(self, hooks: Hooks) -> None:
        self._hooks, self._router, self._lock = hooks, hooks.router, Lock()
        self._examination: Examination | None = None

    def report(self, wait_for_gpu: bool, prompt_id: str | None = None) -> Report:
        """It holds messages, which whoever shows it puts into words."""
        return assemble(self.examination(), self.live_part(wait_for_gpu, prompt_id))

    def examination(self) -> Examination:
        """The toolchain is examined once, which takes some seconds."""
        with self._lock:
            examination = self._examination or examine(machine.in_full(), self._hooks.ptxas.slots)
            self._examination = examination
        return examination

    def self_test_all(self, show: Callable[[Message], object] = bool) -> dict[str, bool]:
        """Whether each backend that this machine has passed."""
        verdicts, device = self._router.self_tests, self._router.hardware.main_device()
        allowed = self._router.allowed_kernels()
        kernels = [k for k in allowed if not k.variants and verdicts.is_testable(k, device)]
        verdicts.start(kernels, device)
        for number, kernel in enumerate(kernels, 1):
            show(say("page.self_testing", backend=kernel.name, number=number, count=len(kernels)))
            verdicts.wait_for([kernel], device)
        found = {kernel.name: verdicts.known(kernel, device) for kernel in kernels}
        return {name: bool(each and each.state == "working") for name, each in found.items()}

    def test_everything_again(self, show: Callable[[Message], object] = bool) -> dict[str, bool]:
        self._router.self_tests.forget(self._router.kernels.values())
        self._examination = None
        passed = self.self_test_all(show)
        show(say("page.checking"))
        return passed

    def _findings_of(self, run: Run, work: Work, status: Status | None) -> list[Finding]:
        """Those that are about this run, and not about the machine."""
        router = self._router
        prompt = router.host.prompt() if run is router.ledger.current else {}
        found = [
            *run_findings.of_repairs(work.repairs, router.health.demotions()),
            *work.findings,
            *run_findings.of_routes(work.rows),
            *run_findings.of_precision(router, work.rows),
            *run_findings.of_sparse([layer.as_dict() for layer in work.sparse_layers]),
            *(run_findings.nothing_ran(run, prompt) if status in (None, "finished") else ()),
        ]
        return list({finding.id: finding for finding in found}.values())

    def live_part(self, wait_for_gpu: bool, prompt_id: str | None = None) -> dict[str, Any]:
        router = self._router
        run = router.ledger.to_report(prompt_id)
        if wait_for_gpu:
            router.health.counters.collect()
            run.collect(wait=True)
        if not self._hooks.nodes.active:  # in ComfyUI, settings apply from the next prompt
            router.apply_settings()
        settings, device = router.settings_file.read(), router.hardware.main_device()
        # A node that asks is where the run ends, as far as its own result can tell.
        status = "finished" if run.status == "running" and INSIDE_NODE.get() else run.status
        made, work, backends = run.rows(), run.including_cached(), states(router)
        estimates, demotions = (
            Estimates(router, made, run.seconds),
            router.health.demotions(),
        )
        is_whole = status in (None, "finished")  # a part of a run would give wrong shares
        open_gains = list(run_findings.open_to_user(router, estimates)) if is_whole else []
        of_run = self._findings_of(run, work, status)
        of_run += (Finding(gain.id, "info", gain.summary, gain.fix) for gain in open_gains)
        found = [
            *run_findings.of_self_tests(router, device),
            *run_findings.of_demotions(demotions),
            *of_run,
            *run_findings.of_choices(router, settings.backend, work.rows, backends),
            *run_findings.of_guards(settings.guards),
            *run_findings.of_launch_flag(router.host),
            *other_packs.planted_stubs(),
            *router.findings.listed(),
        ]
        times, findings, fresh = estimates.times(), list(map(asdict, found)), set(made)
        cached = {row.node[0] for row in work.rows if row not in fresh}
        selectors = by_node.selectors(run, status, findings)
        return {
            "lead": lead(run, status, times),
            "small_print": small_print(status, times),
            "times": asdict(times),
            "gains": [{"id": gain.id, "action": gain.action} for gain in open_gains],
            "nodes": [
                {**node, "cached": node["node_id"] in cached} for node in by_node.nodes(work.rows)
            ],
            "vram": by_node.of_run(run, device),
            "selectors": selectors,
            "findings": findings,
            "backends": backends,
            "calls": [{**row.as_dict(), "cached": row not in fresh} for row in work.rows],
            "shares": _shares(work.rows),
            "sparse_layers": [layer.as_dict() for layer in work.sparse_layers],
            "run": {
                "prompt_id": run.prompt_id,
                "workflow_id": run.workflow_id,
                "status": status,
                "is_earlier": run is not router.ledger.current,
                "nodes": {node_id: node.state for node_id, node in run.nodes.items()},
                "findings": [finding.id for finding in of_run],
                "dropped_calls": run.dropped_calls,
                "selectors": [each["node_id"] for each in selectors],
            },
            "demotions": [{**each._asdict(), "layers": list(each.layers)} for each in demotions],
            "repairs": [repair.as_dict() for repair in work.repairs],
            "hooks": self._hooks.states(),
            "cudnn": cudnn.status(),
            "settings": asdict(settings),
        }


ABOUT_MODES = {
    "auto": say("about.auto"),
    "fastest": say("about.fastest"),
    "sdpa": say("about.sdpa"),
    "comfy": say("about.comfy"),
}


def _of_build(build: Build, detail: Text) -> Message:
    version = say("about.no_version") if build.version == installed.UNKNOWN else build.version
    return say("about.build", version=version, detail=detail)


def _state(router: Router, kernel: Kernel, device: Device) -> dict[str, Any]:
    named = {"name": kernel.name, "about": kernel.about}
    if variants := [router.kernels[name] for name in kernel.variants if name in router.kernels]:
        rows = [_state(router, each, device) for each in variants]  # only they are ever tested
        return next((row for row in rows if row["usable"]), rows[0]) | named
    build, usable = router.builds.of(kernel), False
    if build.problem:
        state, detail = "broken" if build.is_installed else "absent", build.problem
    elif kernel not in router.allowed_kernels():
        state, detail = "absent", say("refusal.switched_off", setting=kernel.switch)
    elif not device.is_gpu:
        state, detail = "unverified", say("about.no_gpu")
    elif reasons := router.builds.device_refusals(kernel, device):
        state, detail = "absent", say("route.clauses", reasons=reasons)
    elif verdict := router.self_tests.known(kernel, device):
        state, detail = verdict.state, _of_build(build, verdict.detail)
        usable = state == "working"
    else:
        state, detail = "unverified", _of_build(build, say("about.tested_later"))
        usable = True
    return {**named, "state": state, "detail": detail, "usable": usable}


def states(router: Router) -> list[dict[str, Any]]:
    native = {"name": "sdpa", "about": ABOUT_MODES["sdpa"], "state": "working"}
    device = router.hardware.main_device()
    kernels = (_state(router, kernel, device) for kernel in list(router.kernels.values()))
    return [{**native, "detail": f"torch {torch.__version__}", "usable": True}, *kernels]


def choices(backends: list[dict[str, Any]]) -> list[dict[str, Text]]:
    """`lacking` says why this machine cannot run one."""
    found: dict[str, dict[str, Text]] = {
        name: {"about": about, "lacking": ""} for name, about in ABOUT_MODES.items()
    }
    for row in backends:
        found[row["name"]] = {
            "about": row["about"],
            "lacking": "" if row["usable"] else row["detail"],
        }
    return [{"name": name, **each} for name, each in found.items()]


def main(_job: dict[str, Any]) -> None:
    reporter = Reporter(Hooks(Router(Home(read_only=True))))
    reporter.self_test_all(lambda text: answer({"progress": text}))
    answer(reporter.live_part(wait_for_gpu=False))
