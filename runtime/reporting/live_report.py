"""The part of the report that needs torch: backends, hooks and what ran."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from ..doctor.examination import Examination, examine
from ..doctor.probes import machine
from ..hooks.lifecycle import Hooks
from ..hooks.packs import authors
from ..hooks.torch import cudnn
from ..routing.ledger.rows import Row
from ..system.findings import Finding
from ..system.locks import Lock
from . import backend_states, by_node, gains, lead, run_findings
from .estimates import Estimates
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

    def report(self, wait_for_gpu: bool) -> Report:
        return assemble(self.examination(), self.live_part(wait_for_gpu))

    def examination(self) -> Examination:
        """The toolchain is examined once, which takes some seconds."""
        with self._lock:
            examination = self._examination or examine(machine.in_full(), self._hooks.ptxas.slots)
            self._examination = examination
        return examination

    def self_test_all(self, show: Callable[[str], object] = bool) -> dict[str, bool]:
        """Whether each backend that this machine has passed."""
        verdicts, device = self._router.safety.verdicts, self._router.hardware.main_device()
        allowed = self._router.allowed_kernels()
        kernels = [k for k in allowed if not k.variants and verdicts.is_testable(k, device)]
        verdicts.start(kernels, device)
        for number, kernel in enumerate(kernels, 1):
            show(f"Self-testing {kernel.name} ({number} of {len(kernels)})")
            verdicts.wait_for([kernel], device)
        found = {kernel.name: verdicts.known(kernel, device) for kernel in kernels}
        return {name: bool(each and each.state == "working") for name, each in found.items()}

    def test_everything_again(self, show: Callable[[str], object] = bool) -> dict[str, bool]:
        self._router.safety.verdicts.forget(self._router.kernels.values())
        self._examination = None
        passed = self.self_test_all(show)
        show("Checking the install")
        return passed

    def live_part(self, wait_for_gpu: bool) -> dict[str, Any]:
        router = self._router
        if wait_for_gpu:
            router.safety.tallies.collect()
            router.ledger.latest().collect(wait=True)
        if not self._hooks.nodes.active:  # in ComfyUI, settings apply from the next prompt
            router.apply_settings()
        settings, device = router.settings_file.read(), router.hardware.main_device()
        run, prompt_id = router.ledger.latest(), router.host.prompt_id()
        rows, backends = run.rows(), backend_states.states(router)
        is_earlier = prompt_id is not None and (run.prompt_id != prompt_id or run.is_empty())
        sparse_layers = [layer.as_dict() for layer in list(run.sparse_layers.values())]
        estimates = Estimates(router, rows, run.seconds)
        times, open_gains = estimates.times(), list(gains.open_to_user(router, estimates))
        demotions, repairs = router.safety.listed_demotions(), list(run.repairs.values())
        found = [
            *run_findings.of_self_tests(router, device),
            *run_findings.of_demotions(demotions),
            *run_findings.of_repairs(repairs, demotions),
            *run.findings.listed(),
            *{finding.id: finding for finding in run_findings.of_routes(rows)}.values(),
            *run_findings.of_precision(router, rows),
            *run_findings.of_choices(router, settings.backend, rows, backends),
            *run_findings.of_sparse(sparse_layers),
            *run_findings.of_launch_flag(router.host),
            *(
                run_findings.nothing_ran(router.host.prompt(), not run.is_empty())
                if is_earlier
                else ()
            ),
            *(Finding(gain.id, "info", gain.summary, gain.fix) for gain in open_gains),
            *authors.planted_stubs(),
            *router.findings.listed(),
        ]
        return {
            "lead": lead.sentences(times, bool(rows)),
            "small_print": lead.small_print(times),
            "times": asdict(times),
            "gains": [{"id": gain.id, "action": gain.action} for gain in open_gains],
            "nodes": by_node.nodes(rows),
            "findings": [asdict(finding) for finding in found],
            "backends": backends,
            "calls": [row.as_dict() for row in rows],
            "shares": _shares(rows),
            "sparse_layers": sparse_layers,
            "run": {
                "prompt_id": run.prompt_id,
                "is_earlier": is_earlier,
                "dropped_calls": run.dropped_calls,
                "selectors": list(run.selectors),
            },
            "demotions": [{**asdict(each), "layers": list(each.layers)} for each in demotions],
            "repairs": [repair.as_dict() for repair in repairs],
            "hooks": self._hooks.states(),
            "cudnn": cudnn.status(),
            "settings": asdict(settings),
        }
