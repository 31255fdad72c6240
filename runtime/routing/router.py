"""The path of every call: find its plan in one cache, and run it."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, float32

from ...kernels.backends import sdpa
from ...kernels.backends.sdpa import NATIVE, is_cudnn_on
from ...kernels.bounded import Bounded
from ...kernels.call import NO_MASK, Bias, Call, OwnFunction, Runner
from ...kernels.segments import Segments, packed
from ...kernels.signature import Signature
from ...messages.message import say
from ..calls.choice import CHOSEN, Choice
from ..calls.describe import describe_foreign, has_plain_options, has_plain_tensors, under_autocast
from ..calls.execution_mode import ExecutionMode, execution_mode_of, under
from ..calls.origin import DIRECT, Origin
from ..calls.roles import calling_role
from ..calls.scope import INSIDE_NODE, Scope
from ..guards.outcomes import Verbatim
from ..system.findings import Finding
from . import fixups, planner
from .assembly import Assembly
from .ledger.rows import Count
from .plan import Plan
from .request import STAY_EXACT, Route, request_for
from .state import State

MOST_PLANS = 1024
DECODED_TOKENS_PER_PLAN = 256
_PLAIN_MASKS = Tensor, type(None)
_autocasting = torch._C._is_any_autocast_enabled
_stride, _address = Tensor.stride, Tensor.data_ptr  # looking them up on each tensor takes longer


class PlanKey(NamedTuple):
    """All that a plan depends on, besides the State."""

    q: tuple[int, ...]
    k: tuple[object, ...]
    mask: tuple[object, ...]
    dtype: torch.dtype
    device: torch.device
    options: tuple[object, ...]
    mode: ExecutionMode
    scope: Scope
    choice: Choice | None
    origin: Origin


def _sizes(call: Call) -> tuple[tuple[object, ...], tuple[object, ...]]:
    """Of K and of the mask. In decoding each call has one key more, and many share a plan."""
    q, k, mask = call.q.shape, call.k.shape, call.mask
    if len(q) == len(k) == 4 and q[2] == 1 and k[2] > 1:
        keys = k[0], k[1], k[3], k[2] // DECODED_TOKENS_PER_PLAN, "decoding"
        if mask is NO_MASK:
            return keys, ()
        if type(mask) is Bias and mask.tensor.shape[-1:] == k[2:3]:
            return keys, (mask.tensor.shape[:-1], mask.tensor.dtype)
    return k, mask.key()


def _decoding_form(k: Tensor, v: Tensor, mask: Tensor | None) -> tuple[object, ...]:
    """The same for the shortcut. The strides grow too, so it holds only their alignment."""
    (items, heads, keys, width), (kb, kh, kt, kc), (vb, vh, vt, vc) = (
        k.shape,
        _stride(k),
        _stride(v),
    )
    steps = (kb | kh | kt | vb | vh | vt) & 7, kc, vc
    bias = mask is None or (mask.shape[:-1], mask.shape[-1] == keys, mask.dtype)
    return items, heads, keys // DECODED_TOKENS_PER_PLAN, keys > 1, width, steps, bias


def _with_role(origin: Origin, scope: Scope) -> Origin:
    if origin.host_exact or origin.no_lossy or not calling_role(scope.node_type):
        return origin
    return origin.but(no_lossy=STAY_EXACT)


class Router(State):
    def invalidate(self) -> None:
        self._plans: Bounded[PlanKey, Plan] = Bounded(MOST_PLANS)
        self.shortcuts: Bounded[object, tuple[Count, Runner | None]] = Bounded(MOST_PLANS)

    def attend(
        self,
        origin: Origin,
        own: OwnFunction | None,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        gqa: bool = False,
    ) -> Any:
        """`run` for SDPA's own arguments, behind the shortcut.

        Python bounds small calls, and most go to torch as they are. Those skip the plan, and as a
        rule even the making of a Call. Whatever else may differ, torch's result is right for it.
        """
        shortcuts, scope = self.shortcuts, INSIDE_NODE.get() or self.running
        key = known = None
        try:
            if type(q) is type(k) is type(v) is Tensor and (mask is None or type(mask) is Tensor):
                starts, shape = _address(q) | _address(k) | _address(v), q.shape
                if mask is not None:
                    starts |= _address(mask)
                is_plain = is_causal is gqa is False and scale is None and dropout_p == 0
                is_decoding = shape[2] == 1 and not is_causal
                key = (
                    shape,
                    _stride(q),
                    # Safety needs the strides, and with its size they stand in for K's shape.
                    _decoding_form(k, v, mask)
                    if is_decoding
                    else (_stride(k), _stride(v), k.nbytes),
                    mask is None or is_decoding or (mask.shape, mask.dtype),
                    dtype := q.dtype,
                    q.is_cuda,
                    is_plain or (dropout_p, is_causal, scale, gqa),
                    dtype is float32 and _autocasting(),
                    scope,
                    CHOSEN.get() or scope.choice,
                    origin,
                )
                # torch's fused kernels load 16 bytes at a time, and do not check that they can.
                known = None if starts & 15 or is_cudnn_on() else shortcuts.get(key)
        except (IndexError, RuntimeError, TypeError, ValueError):  # no plain tensors or options
            key = None
        if known:
            count, run = known
            try:
                if run:
                    out = run(
                        Call(q, k, v, mask, dropout_p, is_causal, scale=scale, enable_gqa=gqa)
                    )
                elif is_plain:
                    out = NATIVE(q, k, v) if mask is None else NATIVE(q, k, v, mask)
                else:
                    out = sdpa.natively(q, k, v, mask, dropout_p, is_causal, scale, gqa)
            except (IndexError, RuntimeError):
                pass  # the router may know how to run it
            else:
                count.count += 1
                if is_decoding:
                    count.note_keys(k.shape[2])
                return out
        given = Call(q, k, v, mask, dropout_p, is_causal, scale=scale, enable_gqa=gqa)
        given.own = own
        call = under_autocast(given) if _autocasting() else given
        plan = self.plan_for(call, origin)
        if plan.holds_always and key and call.q.dtype is q.dtype:
            step = plan.steps[0]
            shortcuts[key] = step.count(), None if sdpa.leaves_alone(step.run, given) else step.run
        return self._run(plan, call, origin)

    def run(self, call: Call, origin: Origin) -> Any:
        """A tensor in the call's layout, or a Verbatim where `call.own` ran it."""
        call = under_autocast(call) if _autocasting() else call
        return self._run(self.plan_for(call, origin), call, origin)

    def run_varlen(self, call: Call, origin: Origin) -> Any:
        """The same for a call with Segments. A tensor is (tokens, heads, head_dim)."""
        segments = cast(Segments, call.mask)
        self.safety.offsets.admit(segments)
        if not (segments.count and segments.q.longest and segments.k.longest and call.q.numel()):
            return segments.nan_if_bad(call.q.new_zeros(*packed(call.q).shape[:2], call.v.shape[3]))
        out = self.run(call, origin)
        if type(out) is not Verbatim:
            return segments.nan_if_bad(packed(out).contiguous())
        if isinstance(out.value, tuple):  # a library's result, with its log-sums
            return Verbatim((segments.nan_if_bad(out.value[0]), *out.value[1:]), out.is_recorded)
        return Verbatim(segments.nan_if_bad(out.value), out.is_recorded)

    def _run(self, plan: Plan, call: Call, origin: Origin) -> Any:
        try:
            return plan.run(call)
        except (IndexError, RuntimeError) as error:
            if (mended := fixups.mend(call, plan, error)) is None:
                raise
        with mended.kernels():
            out = self.plan_for(mended.call, mended.origin_from(origin)).run(mended.call)
        faults, scope = mended.faults, self.scope
        summary = say("fixup.finding", node=scope.label, faults=faults)
        self.ledger.note(
            Finding(f"mended:{scope.node_id}:{':'.join(map(str, faults))}", "info", summary)
        )
        return out

    def plan_for(self, call: Call, origin: Origin) -> Plan:
        plans, scope = self._plans, self.scope  # planning may invalidate the plans
        q, bias, choice = call.q, call.mask.tensor, CHOSEN.get() or scope.choice
        key = plan = None
        try:
            if type(q) is type(call.k) is type(call.v) is Tensor and type(bias) in _PLAIN_MASKS:
                (k, mask), found = _sizes(call), execution_mode_of(call, direct=not origin.hosted)
                form = q.shape, k, mask, q.dtype, q.device, (call.dropout_p, call.scale, call.gqa)
                key = PlanKey(*form, found, scope, choice, origin)
                plan = plans.get(key)
        except (RuntimeError, TypeError):  # a nested tensor, or an unhashable option
            key = None
        # Asking what is running walks the stack, and an exact plan suits whatever it is.
        if plan and plan.is_exact and not plan.retry_at:
            return plan
        if (in_role := _with_role(origin, scope)) is not origin:
            origin, key = in_role, key and key._replace(origin=in_role)
            plan = plans.get(key) if key else None
        if plan and plan.still_serves(call):
            return plan
        plan = planner.plan(self._assembly(self._signature_of(call, origin), choice, origin), call)
        if key and has_plain_options(call) and has_plain_tensors(call):
            plans[key] = plan
        return plan

    def _signature_of(self, call: Call, origin: Origin) -> Signature:
        if not has_plain_tensors(call):
            return describe_foreign(call)
        return under(
            self.hardware.signature_of(call), execution_mode_of(call, direct=not origin.hosted)
        )

    def _assembly(self, signature: Signature, choice: Choice | None, origin: Origin) -> Assembly:
        request, scope = request_for(choice, origin, self.host, self.settings), self.scope
        if choice and not choice.recorded:
            return Assembly(self, scope, request, signature, lambda _: Count())
        return Assembly(self, scope, request, signature, partial(self.ledger.row, scope, signature))

    def explain(self, call: Call) -> Route:
        call, scope = under_autocast(call), self.scope
        choice, origin = CHOSEN.get() or scope.choice, _with_role(DIRECT, scope)
        return planner.explain(
            self._assembly(self._signature_of(call, origin), choice, origin), call
        )
