"""The owner of all that is remembered, and the path of every call: find its plan, count, run."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, cast

import torch
from torch import Tensor

from ...kernels.backends import sdpa
from ...kernels.call import NO_MASK, Call
from ...kernels.contract import Kernel
from ...kernels.registry import all_kernels
from ...kernels.segments import Segments, packed
from ...kernels.signature import Signature
from ..calls.circumstances import circumstances_of, under
from ..calls.describe import describe_foreign, has_plain_options, has_plain_tensors, under_autocast
from ..calls.hardware import Hardware
from ..calls.scope import CHOSEN, DIRECT, INSIDE_NODE, Choice, Origin, Scope
from ..guards.safety import Safety
from ..system import retries
from ..system.findings import Finding
from ..system.home import Home, Store
from ..system.host import Host
from ..system.locks import Lock
from ..system.settings import Settings, SettingsFile
from . import technicalities
from .last_run import LastRun
from .ledger import Count, Ledger
from .planner import Plan, Planner
from .request import Route, request_for
from .timings import Timings

MOST_PLANS = 1024
DECODED_TOKENS_PER_PLAN = 256
FIRST_TIMING_RETRY_SECONDS = 5.0
Key = tuple[Any, ...]
_autocasting = torch._C._is_any_autocast_enabled


def _decoding_key(key: Key) -> Key | None:
    """In decoding each call has one key more than the last, and its exact route still holds."""
    q, k, mask, *rest = key
    if not len(q) == len(k) == 4 or q[2] != 1 or (mask and mask[0][-1:] != k[2:3]):
        return None
    keys = (k[0], k[1], k[3], k[2] // DECODED_TOKENS_PER_PLAN, k[2] > 1, "decoding")
    return q, keys, mask and (mask[0][:-1], *mask[1:]), *rest


@lru_cache(maxsize=64)  # plans compare origins by identity
def _as_mended(origin: Origin, faults: tuple[str, ...]) -> Origin:
    """Only the router has the mended call, so neither ComfyUI nor a wrapper can run it."""
    no_lossy = "the caller asked for exact kernels" * (technicalities.KERNEL_LIST in faults)
    mended = (*origin.mended, *faults)
    return replace(
        origin, mended=mended, no_lossy=no_lossy or origin.no_lossy, wrapper="", routed_only=True
    )


class Router:
    def __init__(
        self,
        home: Home | None = None,
        hardware: Hardware | None = None,
        kernels: Iterable[Kernel] | None = None,
    ) -> None:
        self.home, self.hardware, self.host = home or Home(), hardware or Hardware(), Host()
        self.findings = self.home.findings
        self.kernels = {k.name: k for k in (all_kernels() if kernels is None else kernels)}
        self.settings_file = SettingsFile(self.home)
        self.settings: Settings = self.settings_file.read()
        self.safety = Safety(self.home, self.host, self.invalidate)
        self.timings = Timings(self.home, self.safety.builds, self.kernels)
        self.timing_retries, self.timing_lock = retries.Retries(FIRST_TIMING_RETRY_SECONDS), Lock()
        self.benchmarks = Store(self.home, "benchmarks.json")
        self.offers = Store(self.home, "offers.json")  # those that the user has answered
        self.ledger = Ledger(self.invalidate)
        self.last_run = LastRun(self.home, self.ledger)
        self.outside_nodes = Scope()
        self.running = self.outside_nodes  # for threads, which do not inherit their node's context
        self.invalidate()

    def invalidate(self) -> None:
        """Drop every plan. Whatever may change a route calls this, and nothing else."""
        self.shortcuts: dict[Key, Count] = {}
        self.decoding_shortcuts: dict[Key, Count | None] = {}
        self._plans: dict[Key, Plan] = {}  # those that hold under any circumstances
        self._conditional_plans: dict[Key, Plan] = {}  # by key and circumstances

    def apply_settings(self) -> None:
        if (fresh := self.settings_file.read()) != self.settings:
            self.settings = fresh
            self.invalidate()

    def allowed_kernels(self) -> list[Kernel]:
        kernels = self.kernels.values()
        return [k for k in kernels if k.switch is None or getattr(self.settings, k.switch)]

    def begin_prompt(self, prompt_id: str) -> None:
        self.safety.verdicts.may_compile_ahead = False  # its process takes GPU memory
        self.findings.withdraw("non-finite-inputs")
        self.findings.withdraw("out-of-memory:")
        self.apply_settings()
        self.ledger.begin(prompt_id)

    @property
    def scope(self) -> Scope:
        return INSIDE_NODE.get() or self.running

    def run(self, given: Call, origin: Origin, shortcut: Key | None = None) -> Tensor | None:
        """The result, or None where the caller is to run the host's own function.

        If the call goes to torch untouched, `shortcuts` gets its count under the caller's key.
        """
        shortcuts = self.shortcuts  # planning may invalidate them
        call = under_autocast(given) if _autocasting() else given
        plan = self.plan_for(call, origin)
        plan.count.count += 1
        run = plan.run
        if shortcut and run and plan.is_reused and len(shortcuts) < MOST_PLANS:
            if sdpa.leaves_alone(run, given) and given.q.dtype is call.q.dtype:
                shortcuts[shortcut] = plan.count
        try:
            return run and run(call)
        except (IndexError, RuntimeError) as error:
            if (mended := technicalities.mend(call, error)) is None:
                raise
        plan.count.count -= 1
        return self._run_mended(mended, origin)

    def decoding_shortcut(self, call: Call, origin: Origin, key: Key) -> Count | None:
        """Its count, if such calls go to torch untouched for as long as they share a plan."""
        shortcuts = self.decoding_shortcuts  # planning may invalidate them
        if len(shortcuts) >= MOST_PLANS:
            return None
        plan = self.plan_for(call, origin)
        is_open = plan.holds_always and plan.run and sdpa.leaves_alone(plan.run, call)
        count = shortcuts[key] = plan.count if is_open else None
        return count

    def _run_mended(self, mended: technicalities.Mended, origin: Origin) -> Tensor | None:
        with mended.kernels():
            out = self.run(mended.call, _as_mended(origin, mended.faults))
        faults, label = " and ".join(mended.faults), self.scope.label
        summary = f"torch refused an attention call of {label}, as {faults}. The router ran it."
        self.ledger.note(Finding(f"mended:{label}:{faults}", "info", summary))
        return out

    def run_varlen(self, call: Call, origin: Origin) -> Tensor | None:
        """The same for a call with Segments. The result is (tokens, heads, head_dim)."""
        segments = cast(Segments, call.mask)
        self.safety.offsets.admit(segments)
        if not (segments.count and segments.q.longest and segments.k.longest and call.q.numel()):
            return call.q.new_zeros(*packed(call.q).shape[:2], call.v.shape[3])
        out = self.run(call, origin)
        return None if out is None else packed(out).contiguous()

    def plan_for(self, call: Call, origin: Origin) -> Plan:
        q, k, mask = call.q, call.k, call.mask
        scope = INSIDE_NODE.get() or self.running
        choice = CHOSEN.get() or scope.choice
        if type(q) is type(k) is type(call.v) is Tensor:
            try:
                key = (
                    q.shape,
                    k.shape,
                    mask is not NO_MASK and mask.key(),
                    q.dtype,
                    q.device,
                    call.dropout_p,
                    call.scale,
                    call.gqa,
                    scope,
                    choice,
                    origin,
                )
                plan = self._plans.get(key)
            except (AttributeError, RuntimeError, TypeError):
                pass  # a mask that is no tensor, a nested tensor, or an unhashable option
            else:
                if plan is None:
                    return self._conditional_plan(call, key)
                plan.is_reused = True
                return plan
        return self._planner(describe_foreign(call), scope, choice, origin).plan(call)

    def _conditional_plan(self, call: Call, key: Key) -> Plan:
        plans, conditional = self._plans, self._conditional_plans  # planning may invalidate them
        bias, decoding = call.mask.tensor, _decoding_key(key)
        if decoding and (plan := plans.get(decoding)):
            plan.count.note_keys(key[1][2])
            return plan
        *_, scope, choice, origin = key
        if (bias is not None and type(bias) is not Tensor) or call.v.is_nested:
            return self._planner(describe_foreign(call), scope, choice, origin).plan(call)
        found = circumstances_of(call, direct=not origin.hosted)
        plan = conditional.get((decoding or key, found)) or (
            conditional.get((key, found)) if decoding else None
        )
        if plan and not (plan.retry_at and retries.has_come(plan.retry_at)):
            if decoding:
                plan.count.note_keys(key[1][2])
            return plan
        signature = under(self._describe(call), found)
        plan = self._planner(signature, scope, choice, origin).plan(call)
        if len(plans) + len(conditional) >= MOST_PLANS:
            self.invalidate()
        elif has_plain_options(call) and has_plain_tensors(call):
            kernel = self.kernels.get(plan.route.backend)
            shared = decoding if decoding and not (kernel and kernel.lossy) else key
            if found or not _holds_always(plan, signature):
                conditional[shared, found] = plan
            else:
                plans[shared], plan.holds_always = plan, True
        return plan

    def _describe(self, call: Call) -> Signature:
        if has_plain_tensors(call):
            return self.hardware.signature_of(call)
        return describe_foreign(call)

    def _planner(
        self, signature: Signature, scope: Scope, choice: Choice | None, origin: Origin
    ) -> Planner:
        request = request_for(choice, origin, self.host, self.settings)
        if choice and not choice.recorded:
            return Planner(self, scope, request, signature, lambda _: Count())
        return Planner(self, scope, request, signature, partial(self.ledger.row, scope, signature))

    def explain(self, call: Call) -> Route:
        call, scope = under_autocast(call), self.scope
        found = circumstances_of(call, direct=True) if has_plain_tensors(call) else ()
        signature = under(self._describe(call), found)
        return self._planner(signature, scope, CHOSEN.get() or scope.choice, DIRECT).explain(call)


def _holds_always(plan: Plan, signature: Signature) -> bool:
    """Circumstances only ever take a call away from a kernel, and torch takes it under any."""
    if plan.retry_at or plan.route.unmasked or plan.route.backend not in ("sdpa", "comfy"):
        return False
    return plan.run is None or not sdpa.reshapes(signature)
