"""The part of the report that needs torch: backends, hooks and what ran."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import torch

from ...kernels.contract import Kernel
from ...kernels.signature import Device
from ..doctor import machine
from ..doctor.examination import Examination, examine
from ..hooks.lifecycle import Hooks
from ..hooks.packs import authors
from ..hooks.torch import cudnn
from ..routing.ledger import Row
from ..routing.router import Router
from ..system.findings import Finding
from ..system.locks import Lock
from ..tools import bench
from .report import assemble

NAMED_LAYERS = 4
ROUGH_ERROR = 0.25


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


def _backend(router: Router, kernel: Kernel, device: Device) -> dict[str, Any]:
    if kernel.variants and kernel.variants[0] in router.kernels:  # only they are ever tested
        rows = [_backend(router, router.kernels[name], device) for name in kernel.variants]
        best = next((row for row in rows if row["usable"]), rows[0])
        return {**best, "name": kernel.name}
    build, usable = router.safety.builds.of(kernel), False
    if build.problem:
        state, detail = "broken" if build.is_installed else "absent", build.problem
    elif kernel not in router.allowed_kernels():
        state, detail = "absent", f"the setting {kernel.switch} is off"
    elif not device.is_nvidia:
        state, detail = "unverified", "installed, but there is no NVIDIA GPU"
    elif reasons := router.safety.builds.device_refusals(kernel, device):
        state, detail = "absent", "; ".join(reasons)
    elif verdict := router.safety.verdicts.known(kernel, device):
        state, detail = verdict.state, f"{build.version}; {verdict.detail}"
        usable = state == "working"
    else:
        state, detail = "unverified", f"{build.version}; it is self-tested before its first use"
        usable = True
    return {"name": kernel.name, "state": state, "detail": detail, "usable": usable}


def _self_test_findings(router: Router, device: Device) -> Iterator[Finding]:
    """A package that does not import has its finding from the doctor."""
    verdicts = router.safety.verdicts
    for name, kernel in router.kernels.items():
        verdict = verdicts.known(kernel, device) if verdicts.is_testable(kernel, device) else None
        if verdict is None or verdict.state == "working":
            continue
        if verdict.state == "broken":
            summary = f"{name} failed its self-test, so no call is routed to it."
            fix = "Install another build of it, then run the self-test again."
        else:
            summary = f"The self-test of {name} could not finish, so it is not used for now."
            fix = "It is tried again by itself. If the GPU is full, unloading models helps."
        yield Finding(f"self-test:{name}", "warning", summary, fix, detail=verdict.detail)


def _demotion_findings(router: Router) -> Iterator[Finding]:
    for demotion in router.safety.listed_demotions():
        layers, where = demotion.layers, demotion.call
        if layers:
            more = f" and {len(layers) - NAMED_LAYERS} more" if len(layers) > NAMED_LAYERS else ""
            where += f", only in {'; '.join(layers[:NAMED_LAYERS])}{more}"
        summary = f"{demotion.backend} was demoted for {where}: {demotion.reason}."
        fix = "A safer backend runs such calls now. Clear the demotions to try it again."
        yield Finding(f"demoted:{demotion.backend}:{demotion.call}", "warning", summary, fix)


def _route_findings(rows: list[Row]) -> Iterator[Finding]:
    for row in rows:
        route, node = row.route, f"{row.node[1]} #{row.node[0]}" if row.node[0] else "the program"
        library, override = route.origin.library, route.origin.override
        if route.lost:
            summary = f"In {node}, {route.lost} had no effect on some calls: {route.reasons[0]}."
            if override:
                summary = f"{override} overrides {route.lost}, in {node}."
            fix = "Bypass that node to let the selector decide." if override else ""
            yield Finding(f"selector-lost:{route.lost}:{row.node[0]}", "warning", summary, fix)
        if route.untouched and library and not library.is_provided:
            function, pack = library.called.function, library.pack or row.pack or "its caller"
            summary = f"In {node}, {pack} called {function} with no guard: {route.reasons[0]}."
            fix = "If results are black, switch that pack's attention option to sdpa."
            yield Finding(f"unseen:{row.node[0]}:{function}", "info", summary, fix)


def _sparse_findings(layers: list[dict[str, Any]]) -> Iterator[Finding]:
    rough = [each["worst_error"] for each in layers if not each["error_budget"]]
    if rough := [error for error in rough if error and error > ROUGH_ERROR]:
        summary = f"At a fixed keep, the error of sparse reached {max(rough):.2f} in {len(rough)}"
        summary += f" of {len(layers)} layers. Expect a visible loss."
        fix = "Raise keep, or set it to 0 so that error_budget decides."
        yield Finding("sparse:rough", "warning", summary, fix)
    if layers and not any(each["sparse_calls"] for each in layers):
        summary = "sparse saved no time: no layer met the error budget with a share that pays."
        yield Finding("sparse:dense", "info", summary, "Raise error_budget, or choose auto.")


def _host_findings(router: Router, is_earlier: bool) -> Iterator[Finding]:
    host = router.host
    if host.launch_flag:
        summary = f"The launch flag {host.launch_flag} sets the backend to {host.launch_backend}"
        summary += " for the calls that it governs in stock ComfyUI."
        yield Finding("launch-flag", "info", summary, "Remove the flag to let the setting decide.")
    if is_earlier:
        summary = "No attention has run in this prompt: its nodes were cached, or come later."
        fix = (
            "Any calls shown are from an earlier prompt. Wire the after input, and change the seed."
        )
        yield Finding("nothing-ran", "info", summary, fix)


class Reporter:
    def __init__(self, hooks: Hooks) -> None:
        self._hooks, self._router, self._lock = hooks, hooks.router, Lock()
        self._examination: Examination | None = None

    def report(self, wait_for_gpu: bool) -> dict[str, Any]:
        """The toolchain is examined once, which takes some seconds."""
        with self._lock:
            examination = self._examination or examine(machine.in_full(), self._hooks.ptxas.slots)
            self._examination = examination
        return assemble(examination, self.live_part(wait_for_gpu))

    def self_test_all(self) -> None:
        router = self._router
        kernels = [kernel for kernel in router.allowed_kernels() if not kernel.variants]
        router.safety.verdicts.wait_for(kernels, router.hardware.main_device())

    def test_everything_again(self) -> None:
        self._router.safety.verdicts.forget(self._router.kernels.values())
        self._examination = None
        self.self_test_all()

    def live_part(self, wait_for_gpu: bool) -> dict[str, Any]:
        router = self._router
        if wait_for_gpu:
            router.safety.fault_flags.collect()
            router.ledger.latest().collect()
        if not self._hooks.nodes.active:  # in ComfyUI, settings apply from the next prompt
            router.apply_settings()
        settings, device = router.settings_file.read(), router.hardware.main_device()
        run, prompt_id = router.ledger.latest(), router.host.prompt_id()
        rows = run.rows()
        is_earlier = prompt_id is not None and (run.prompt_id != prompt_id or run.is_empty())
        sparse_layers = [layer.as_dict() for layer in list(run.sparse_layers.values())]
        found = [
            *_self_test_findings(router, device),
            *_demotion_findings(router),
            *run.findings.listed(),
            *{finding.id: finding for finding in _route_findings(rows)}.values(),
            *_sparse_findings(sparse_layers),
            *_host_findings(router, is_earlier),
            *bench.advice(router, rows),
            *authors.planted_stubs(),
            *router.findings.listed(),
        ]
        native = {"name": "sdpa", "state": "working", "detail": f"torch {torch.__version__}"}
        kernels = [_backend(router, kernel, device) for kernel in list(router.kernels.values())]
        demotions = router.safety.listed_demotions()
        return {
            "findings": [asdict(finding) for finding in found],
            "backends": [{**native, "usable": True}, *kernels],
            "calls": [row.as_dict() for row in rows],
            "shares": _shares(rows),
            "sparse_layers": sparse_layers,
            "run": {
                "prompt_id": run.prompt_id,
                "is_earlier": is_earlier,
                "dropped_calls": run.dropped_calls,
            },
            "demotions": [{**asdict(each), "layers": list(each.layers)} for each in demotions],
            "hooks": self._hooks.states(),
            "cudnn": cudnn.status(),
            "settings": asdict(settings),
        }
