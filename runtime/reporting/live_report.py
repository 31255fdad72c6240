"""The part of the report that needs torch: backends, hooks and what ran."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from ...kernels.registry import KERNELS
from ..calls.describe import describe_device, main_device
from ..guards import demotions, fault_flags
from ..guards import verdicts as backends
from ..hooks import lifecycle
from ..hooks.packs import trial as other_packs
from ..hooks.torch import cudnn
from ..routing import ledger
from ..system import findings, settings
from ..system.findings import Finding
from ..system.host import HOST
from ..tools import bench


def _shares(rows: list[ledger.Row]) -> list[dict[str, Any]]:
    """By arithmetic done, since one video call can outweigh a thousand small ones."""
    calls: Counter[str] = Counter()
    work: Counter[str] = Counter()
    for row in rows:
        calls[row.route.backend] += row.count
        work[row.route.backend] += row.count * max(row.call.flops, 1)
    total = work.total()
    return [
        {"backend": name, "calls": calls[name], "share": done / total}
        for name, done in work.most_common()
    ]


def _findings(states: list[dict[str, Any]], is_earlier: bool) -> Iterator[Finding]:
    for state in states:
        # A package that does not import has its finding from the doctor.
        if state["state"] == "broken" and not backends.load_problem(KERNELS[state["name"]]):
            summary = f"{state['name']} failed its self-test, so no call is routed to it."
            fix = "Install another build of it, then run the self-test again."
            yield Finding(
                f"self-test:{state['name']}", "warning", summary, fix, detail=state["detail"]
            )
    for demotion in demotions.listed():
        summary = f"{demotion.backend} was demoted for {demotion.call}: {demotion.reason}."
        fix = "A safer backend runs such calls now. Clear the demotions to try it again."
        yield Finding(f"demoted:{demotion.backend}:{demotion.call}", "warning", summary, fix)
    if HOST.launch_flag:
        summary = f"The launch flag {HOST.launch_flag} sets the backend to {HOST.launch_backend}."
        yield Finding("launch-flag", "info", summary, "Remove the flag to let the setting decide.")
    if is_earlier:
        summary = "No attention has run in this prompt: its nodes were cached, or come later."
        fix = (
            "Any calls shown are from an earlier prompt. Wire the after input, and change the seed."
        )
        yield Finding("nothing-ran", "info", summary, fix)


def collect(wait_for_gpu: bool) -> dict[str, Any]:
    if wait_for_gpu:
        fault_flags.collect()
    chosen, run = settings.refresh(), ledger.latest()
    rows, states = run.rows(), backends.states(describe_device(main_device()))
    prompt_id = HOST.prompt_id()
    is_earlier = prompt_id is not None and (run.prompt_id != prompt_id or not rows)
    found = [
        *_findings(states, is_earlier),
        *bench.advice(rows),
        *other_packs.planted_stubs(),
        *findings.noted(),
    ]
    return {
        "findings": [asdict(finding) for finding in found],
        "backends": states,
        "calls": [row.as_dict() for row in rows],
        "shares": _shares(rows),
        "run": {
            "prompt_id": run.prompt_id,
            "is_earlier": is_earlier,
            "dropped_calls": run.dropped_calls,
        },
        "demotions": [asdict(demotion) for demotion in demotions.listed()],
        "hooks": lifecycle.hook_states(),
        "cudnn": cudnn.status(),
        "settings": asdict(chosen),
    }
