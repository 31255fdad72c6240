"""A model's own attention function keeps its precedence, under a guard."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

from torch import Tensor

from ....kernels.call import Call
from ...calls.errors import RestartNeeded, is_out_of_memory, is_sticky
from ...calls.scope import CHOSEN, NESTED, OVERRIDDEN, Origin, Overridden, nested
from ...guards.overrides import OverrideCheck, is_spoilt
from ...guards.safety import NON_FINITE
from ...routing.planner import Plan
from ...routing.policy import UnsupportedAttention
from ...routing.router import Router
from ...system.findings import Finding, brief
from ...system.host import is_cancellation
from ..packs import authors
from .host_call import HostAttention, call_of

OVERRIDE, PREFERENCE = "optimized_attention_override", "preferred_attention"


def override_in(kwargs: dict[str, Any]) -> Any:
    options = kwargs.get("transformer_options")
    if options is not None and OVERRIDE in options:
        return options[OVERRIDE]
    # Newer ComfyUI passes a preference with every call, and most name no function.
    return getattr(kwargs[PREFERENCE], "function", None) if PREFERENCE in kwargs else None


def take_back(call: Overridden, attend: HostAttention, *args: Any, **kwargs: Any) -> Tensor:
    """For an override that hands the call back to the function that it was given."""
    call.recorded_inside = True
    tokens = CHOSEN.set(call.outer_choice), OVERRIDDEN.set(None)
    try:
        return attend(*args, **kwargs)
    finally:
        CHOSEN.reset(tokens[0])
        OVERRIDDEN.reset(tokens[1])


@lru_cache(maxsize=256)  # plans compare origins by identity
def _origin(usual: Origin, label: str) -> Origin:
    return replace(usual, model_choice=f"{label} overrides the model's attention", override=label)


class Overrides:
    def __init__(self, router: Router, usual: Origin, attend: HostAttention) -> None:
        """`attend` is the routed function, which knows nothing of overrides."""
        self._router, self._usual, self._attend = router, usual, attend
        self._check = OverrideCheck(router.safety, router.kernels.get("triton"))

    def _label(self, override: Any, kwargs: dict[str, Any]) -> str:
        with suppress(TypeError):  # it cannot be referred to weakly
            if label := self._router.host.override_nodes.get(override):
                return label
        if OVERRIDE not in (kwargs.get("transformer_options") or ()):
            return f"the model's {PREFERENCE}"
        code = getattr(getattr(override, "func", override), "__code__", None)
        pack = authors.pack_holding(getattr(code, "co_filename", None))
        return f"an {OVERRIDE} from {pack}" if pack else f"an {OVERRIDE}"

    def _note(self, label: str, trouble: str) -> None:
        summary = (
            f"The attention that {label} sets failed, as {trouble}. "
            "The router ran those calls itself, so the result lacks what that node adds."
        )
        fix = "Bypass that node. The router picks a quick kernel without it."
        self._router.ledger.note(Finding(f"override-failed:{label}", "warning", summary, fix))

    def _on_repair(self, label: str, plan: Plan, upstream: bool) -> None:
        if upstream:
            self._router.safety.blame_upstream(plan.signature)
        else:
            self._note(label, NON_FINITE)

    def _is_usable(self, out: Any, call: Call, plan: Plan, label: str) -> bool:
        if type(out) is Tensor:
            on_raised = partial(self._on_repair, label, plan)
            if self._check.started_repair(out, call, plan.signature, label, on_raised):
                self._router.scope.has_fault_flags = True
                return True
        return not is_spoilt(out)

    def run(self, wrapped: HostAttention, override: Any, args: Any, kwargs: Any) -> Tensor:
        router, label = self._router, self._label(override, kwargs)
        try:
            inputs: Any = [x if isinstance(x, Tensor) else x.peek() for x in args[:3]]
            call = call_of(*inputs, *args[3:], **kwargs)
            plan = router.plan_for(call, _origin(self._usual, label))
        except (AttributeError, IndexError, RuntimeError, TypeError):
            return wrapped(*args, **kwargs)  # arguments that only the override understands
        as_asked = partial(self._as_asked, plan, label, wrapped, args, kwargs)
        if not router.settings.guards:
            del inputs, call  # so that the override can free them early
            return as_asked()
        try:
            out = as_asked()
            if self._is_usable(out, call, plan, label):
                return out
            trouble = NON_FINITE
        except Exception as error:
            if self._must_stop(error):
                raise
            trouble = f"it raised {brief(error)}"
        out = None  # type: ignore[assignment]
        rest = {name: value for name, value in kwargs.items() if name != PREFERENCE}
        out = self._attend(*inputs, *args[3:], **rest)
        if trouble == NON_FINITE and is_spoilt(out):
            router.safety.blame_upstream(plan.signature)
        else:
            self._note(label, trouble)
        return out

    def _must_stop(self, error: Exception) -> bool:
        if is_out_of_memory(error):
            return self._router.host.is_recording()  # as in the kernels' guard
        stops = isinstance(error, RestartNeeded | UnsupportedAttention)
        return stops or is_cancellation(error) or is_sticky(error)

    def _as_asked(
        self, plan: Plan, label: str, wrapped: Callable[..., Tensor], args: Any, kwargs: Any
    ) -> Tensor:
        overridden = Overridden(label, CHOSEN.get())
        token = OVERRIDDEN.set(overridden)
        try:
            out: Tensor = nested(NESTED, wrapped, *args, **kwargs)
        finally:
            OVERRIDDEN.reset(token)
        plan.count.count += not overridden.recorded_inside
        return out
