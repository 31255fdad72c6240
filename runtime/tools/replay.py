"""Runs one captured call on every backend, unguarded, so that a fault shows itself."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from torch import Tensor

from ...kernels.backends.sdpa import native_for
from ...kernels.base import EXACT_TOLERANCE
from ...kernels.registry import KERNELS
from ..calls import reference
from ..calls.describe import Arguments, describe
from ..calls.scope import DIRECT, Choice
from ..guards import verdicts as backends
from ..routing import policy
from ..system.findings import brief


def _outcome(run: Callable[[], Tensor], call: Arguments, tolerance: float) -> tuple[str, str]:
    try:
        out = run()
        if not out.isfinite().all():
            return "", "WRONG: the result holds NaN or infinity"
        error = reference.error_against_float64(out, call, count=512)
    except Exception as failure:
        return "", f"WRONG: it raised {brief(failure)}"
    return (
        f"{error:.1e}",
        "right" if error <= tolerance else f"WRONG: over its tolerance of {tolerance}",
    )


def on_every_backend(call: Arguments) -> list[tuple[str, str, str]]:
    """Name, error and result of each."""
    signature = describe(call)
    backends.start_self_tests(KERNELS.values(), signature.device)
    rows = [("sdpa", *_outcome(partial(native_for(signature), *call), call, EXACT_TOLERANCE))]
    for name, kernel in KERNELS.items():
        request = policy.request_for(Choice(name, "replay"), DIRECT)
        if reasons := policy.verified_refusals(kernel, signature, request):
            rows.append((name, "", f"not run: {'; '.join(reasons)}"))
            continue
        q, k, v = (tensor.clone() for tensor in call[:3])
        run = partial(kernel.run, q, k, v, call.mask, call.causal, call.scale)
        rows.append((name, *_outcome(run, call, kernel.tolerance)))
    return rows
