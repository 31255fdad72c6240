"""Runs one captured call on every backend, unguarded, so that a fault shows itself."""

from __future__ import annotations

from ...kernels.backends import sdpa
from ...kernels.call import Call, Runner
from ...kernels.contract import EXACT_TOLERANCE
from ..calls import reference
from ..calls.caller import DIRECT
from ..calls.scope import Scope
from ..routing.planner import Planner
from ..routing.request import Candidate
from ..routing.router import Router
from ..system.findings import brief

ROWS = 512


def _outcome(run: Runner, call: Call, tolerance: float) -> tuple[str, str]:
    try:
        out = run(call.with_copied_inputs())
        if not out.isfinite().all():
            if all(tensor.isfinite().all() for tensor in call.qkv):
                return "", "WRONG: the result holds NaN or infinity"
            return "", "not judged: the inputs already hold NaN or infinity"
        error = reference.error_against_float64(out, call, ROWS)
    except Exception as failure:
        return "", f"WRONG: it raised {brief(failure)}"
    verdict = "right" if error <= tolerance else f"WRONG: over its tolerance of {tolerance}"
    return f"{error:.1e}", verdict


def on_every_backend(router: Router, call: Call) -> list[tuple[str, str, str]]:
    """Name, error and result of each."""
    signature = router.hardware.signature_of(call)
    router.self_tests.wait_for(router.allowed_kernels(), signature.device)
    planner = Planner(router, Scope(), signature, DIRECT)
    rows = [("sdpa", *_outcome(sdpa.prepare(signature), call, EXACT_TOLERANCE))]
    for name, kernel in router.kernels.items():
        if reasons := planner.known_refusals(Candidate(name)):
            rows.append((name, "", f"not run: {'; '.join(map(str, reasons))}"))
        else:
            rows.append((name, *_outcome(kernel.prepare(signature), call, kernel.tolerance)))
    return rows
