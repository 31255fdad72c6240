"""Builds the part of the report that needs torch: backends, hooks and what ran."""

from __future__ import annotations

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
from ..patches import other_packs, sdpa
from ..routing.router import Router
from ..system.process import answer
from ..system.storage import Home
from ..system.sync import Lock
from . import by_node, run_findings
from .estimates import Estimates, lead
from .report import Report, assemble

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


def _backend_states(router: Router) -> list[dict[str, Any]]:
    native = {"name": "sdpa", "about": ABOUT_MODES["sdpa"], "state": "working"}
    device = router.hardware.main_device()
    kernels = (_state(router, kernel, device) for kernel in list(router.kernels.values()))
    return [{**native, "detail": f"torch {torch.__version__}", "usable": True}, *kernels]


def choices(backends: list[dict[str, Any]]) -> list[dict[str, Text]]:
    """Lists what the user can choose. `lacking` says why this machine cannot run one."""
    modes = {name: {"about": about, "usable": True} for name, about in ABOUT_MODES.items()}
    rows: dict[str, Any] = modes | {row["name"]: row for row in backends}
    return [
        {"name": name, "about": row["about"], "lacking": "" if row["usable"] else row["detail"]}
        for name, row in rows.items()
    ]


class Reporter:
    """Makes the reports of one router, and runs the tests that they rest on."""

    def __init__(self, hooks: Hooks) -> None:
        self._hooks, self._router, self._lock = hooks, hooks.router, Lock()
        self._examination: Examination | None = None
        self.models_file = hooks.nodes.models_file

    def report(self, wait_for_gpu: bool, prompt_id: str | None = None) -> Report:
        """Makes the whole report. It holds messages, which whoever shows it puts into words."""
        return assemble(self.examination(), self.live_part(wait_for_gpu, prompt_id))

    def examination(self) -> Examination:
        """Returns the doctor's examination, which takes some seconds and so is made once."""
        with self._lock:
            examination = self._examination or examine(machine.in_full(), self._hooks.ptxas.slots)
            self._examination = examination
        return examination

    def self_test_all(self, show: Callable[[Message], object] = bool) -> dict[str, bool]:
        """Tests each backend that this machine has, and says which passed."""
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
        """Forgets the self-tests and the examination, and runs the tests anew."""
        self._router.self_tests.forget(self._router.kernels.values())
        self._examination = None
        passed = self.self_test_all(show)
        show(say("page.checking"))
        return passed

    def live_part(self, wait_for_gpu: bool, prompt_id: str | None = None) -> dict[str, Any]:
        """Reports a prompt's run, by default the latest, and the router's state."""
        router = self._router
        run = router.ledger.to_report(prompt_id)
        if wait_for_gpu:
            router.health.counters.collect()
            run.collect(wait=True)
        if not self._hooks.nodes.active:  # in ComfyUI, settings apply from the next prompt
            router.apply_settings()
        settings, device = router.settings_file.read(), router.hardware.main_device()
        remembered = self.models_file.read()
        # A node that asks is where the run ends, as far as its own result can tell.
        status = "finished" if run.status == "running" and INSIDE_NODE.get() else run.status
        made, work, backends = run.rows(), run.including_cached(), _backend_states(router)
        estimates, demotions = Estimates(router, made, run.seconds), router.health.demotions()
        is_whole = status in (None, "finished")  # a part of a run would give wrong shares
        open_gains = list(run_findings.gains(router, estimates)) if is_whole else []
        of_run = run_findings.of_work(router, work)
        of_run += (gain.finding for gain in open_gains)
        found = [
            *run_findings.of_backends(router, device),
            *of_run,
            *run_findings.of_choices(router, settings, work.rows, backends),
            *other_packs.planted_stubs(),
            *router.findings.listed(),
        ]
        selectors = by_node.selectors(run, status, found)
        lacking = {each["name"] for each in backends if not each["usable"]}
        idle = list(run_findings.of_selectors(run, selectors, lacking))
        times, fresh = estimates.times(), set(made)
        return {
            **lead(run, status, times),
            "times": asdict(times),
            "gains": [{"id": finding.id, "action": action} for finding, action in open_gains],
            "nodes": by_node.nodes(work.rows, fresh),
            "vram": by_node.vram(run, device),
            "selectors": selectors,
            "findings": [finding.as_dict() for finding in found + idle],
            "backends": backends,
            "calls": [{**row.as_dict(), "cached": row not in fresh} for row in work.rows],
            "shares": by_node.shares(work.rows),
            "sparse_layers": [layer.as_dict() for layer in work.sparse_layers],
            "run": {
                "prompt_id": run.prompt_id,
                "workflow_id": run.workflow_id,
                "status": status,
                "is_earlier": run is not router.ledger.current,
                "nodes": {node_id: node.state for node_id, node in run.nodes.items()},
                "findings": [finding.id for finding in of_run + idle],
                "dropped_calls": run.dropped_calls,
                "selectors": [each["node_id"] for each in selectors],
            },
            "demotions": [{**each._asdict(), "layers": list(each.layers)} for each in demotions],
            "repairs": [repair.as_dict() for repair in work.repairs],
            "hooks": self._hooks.states(),
            "cudnn": sdpa.cudnn_status(),
            "settings": asdict(settings),
            "remembered": remembered.listed({row.route.decided_by for row in work.rows}),
        }


def main(_job: dict[str, Any]) -> None:
    """Self-tests every backend in a child process, for the doctor command, which has no torch."""
    router = Router(Home(read_only=True))
    router.health.crashes.recall_deaths()
    reporter = Reporter(Hooks(router))
    reporter.self_test_all(lambda text: answer({"progress": text}))
    answer(reporter.live_part(wait_for_gpu=False))
