"""The path of every call: find its plan in one cache, and run it."""

from __future__ import annotations

from functools import partial
from time import perf_counter
from types import FrameType
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, float32

from ...kernels.backends import sdpa
from ...kernels.call import NO_MASK, Bias, Call, Context, OwnFunction
from ...kernels.segments import Segments, packed
from ...kernels.signature import Signature
from ...kernels.torch_compat import NATIVE, is_autocasting, is_cudnn_on
from ..calls.call_site import calling_role, model_frames
from ..calls.caller import DIRECT, Caller
from ..calls.choice import CHOSEN, Choice
from ..calls.describe import (
    ExecutionMode,
    execution_mode_of,
    has_plain_options,
    has_plain_tensors,
    under_autocast,
)
from ..calls.scope import INSIDE_NODE, Scope
from ..guards.outcomes import Passthrough
from . import policy
from .ledger.rows import Count
from .plan import Plan
from .planner import Planner
from .request import Route, request_for
from .state import State

DECODED_TOKENS_PER_PLAN = 256
_PLAIN_MASKS = Tensor, type(None)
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
    caller: Caller


class Preview(NamedTuple):
    """The first route of a call that is yet to be made."""

    route: Route
    is_sure: bool  # no self-test or timing could change it


class Router(State):
    """Routes attention calls. Each hook hands its calls to `attend` or `run`."""

    def run(self, call: Call, caller: Caller) -> Any:
        """Returns a tensor in the call's layout, or a Passthrough where `call.own` ran it."""
        call = under_autocast(call) if is_autocasting() else call
        return self.plan_for(call, caller).run(call)

    def run_varlen(self, call: Call, caller: Caller) -> Any:
        """Runs a call with Segments. A tensor that it returns is (tokens, heads, head_dim)."""
        segments = cast(Segments, call.mask)
        self.offsets.admit(segments)
        if not (segments.count and segments.q.longest and segments.k.longest and call.q.numel()):
            return segments.nan_if_bad(call.q.new_zeros(*packed(call.q).shape[:2], call.v.shape[3]))
        out = self.run(call, caller)
        if type(out) is not Passthrough:
            return segments.nan_if_bad(packed(out).contiguous())
        if isinstance(out.value, tuple):  # a library's result, with its log-sums
            return out._replace(value=(segments.nan_if_bad(out.value[0]), *out.value[1:]))
        return out._replace(value=segments.nan_if_bad(out.value))

    def plan_for(self, call: Call, caller: Caller) -> Plan:
        """Returns the call's plan from the cache, or makes it, and tells a lossy call its place."""
        plans, scope = self.plans, INSIDE_NODE.get() or self.running  # planning may drop the plans
        choice = CHOSEN.get() or scope.choice
        key = _plan_key(call, scope, choice, caller)
        plan: Plan | None = plans.get(key)
        # Asking what is running walks the stack, and an exact plan suits whatever it is.
        if plan and plan.is_exact and not plan.retry_at:
            return plan
        frames = model_frames()
        if (in_role := _with_role(caller, scope, frames)) is not caller:
            caller, key = in_role, key and key._replace(caller=in_role)
            plan = plans.get(key)
        if not (plan and plan.still_serves(call)):
            began, signature = perf_counter(), self.signature_of(call, caller)
            request = request_for(choice, caller, self.host, self.settings)
            planner = Planner(self, scope, signature, request.caller, call)
            is_recorded = not choice or choice.recorded
            record = (
                partial(self.ledger.row, scope, signature) if is_recorded else lambda _: Count()
            )
            plan = planner.plan(request, policy.decide(request, planner), record)
            if plan.route.ran_on in ("sdpa", "comfy"):  # a guard notes any other
                self.health.crashes.note("stock", plan.route.ran_on)
            scope.planning += perf_counter() - began
            if key and has_plain_options(call) and has_plain_tensors(call):
                plans[key] = plan
        if plan.is_lossy:
            call.context = Context(scope.node_id, self.health.layers.at(frames), scope.step)
        return plan

    def attend(
        self,
        caller: Caller,
        own: OwnFunction | None,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Any:
        """Does what `run` does with SDPA's own arguments, behind a fast path.

        Python bounds small calls, and most go to torch as they are. Those skip the plan, and as a
        rule even the making of a Call. Whatever else may differ, torch's result is right for it.
        """
        shortcuts, scope = self.shortcuts, INSIDE_NODE.get() or self.running
        mask, gqa = attn_mask, enable_gqa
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
                    # Alignment needs the strides, and with its size they stand in for K's shape.
                    _decoding_form(k, v, mask)
                    if is_decoding
                    else (_stride(k), _stride(v), k.nbytes),
                    mask is None or is_decoding or (mask.shape, mask.dtype),
                    dtype := q.dtype,
                    q.is_cuda,
                    is_plain or (dropout_p, is_causal, scale, gqa),
                    dtype is float32 and is_autocasting(),
                    scope,
                    CHOSEN.get() or scope.choice,
                    caller,
                )
                # torch's fused kernels load 16 bytes at a time, and do not check that they can.
                known = None if starts & 15 or is_cudnn_on() else shortcuts.get(key)
        except (IndexError, RuntimeError, TypeError, ValueError):  # no plain tensors or options
            key = None
        if known:
            count, run = known
            try:
                if run:
                    call = Call(q, k, v, mask, dropout_p, is_causal, scale=scale, enable_gqa=gqa)
                    out = run(call)
                elif is_plain:
                    out = NATIVE(q, k, v) if mask is None else NATIVE(q, k, v, mask)
                else:
                    out = sdpa.natively(q, k, v, mask, dropout_p, is_causal, scale, gqa)
            except (IndexError, RuntimeError):
                pass  # the plan may know how to run it
            else:
                count.count += 1
                if is_decoding:
                    count.note_keys(k.shape[2])
                return out
        given = Call(q, k, v, mask, dropout_p, is_causal, scale=scale, enable_gqa=gqa)
        given.own = own
        call = under_autocast(given) if is_autocasting() else given
        plan = self.plan_for(call, caller)
        if plan.fast_path_ok and key and call.q.dtype is q.dtype:
            step = plan.steps[0]
            shortcuts[key] = step.count(), None if sdpa.leaves_alone(step.run, given) else step.run
        return plan.run(call)

    def explain(self, call: Call) -> Route:
        """Returns the route that would take this call. Nothing is tested, timed or recorded."""
        call, scope = under_autocast(call), self.scope
        choice, caller = CHOSEN.get() or scope.choice, _with_role(DIRECT, scope, model_frames())
        request = request_for(choice, caller, self.host, self.settings)
        planner = Planner(self, scope, self.signature_of(call, caller), caller)
        return planner.route_taken(policy.decide(request, planner), call)

    def preview(self, signature: Signature, caller: Caller, choice: Choice | None) -> Preview:
        """Says how such a call would be routed under a choice, with no tensor to hand."""
        request = request_for(choice, caller, self.host, self.settings)
        planner = Planner(self, Scope(), signature, request.caller)
        route = policy.decide(request, planner)[0]
        return Preview(route, not (planner.cannot_time or planner.untested))


def _with_role(caller: Caller, scope: Scope, frames: list[FrameType]) -> Caller:
    """Keeps a VAE or a text encoder exact, whichever function it calls."""
    if caller.kind in ("direct", "diffusion") and caller.limit in ("", "handed back"):
        return caller._replace(limit="role") if calling_role(scope.node_type, frames) else caller
    return caller


def _plan_key(call: Call, scope: Scope, choice: Choice | None, caller: Caller) -> PlanKey | None:
    """Returns None for a call whose plan is not kept: odd tensors, or an unhashable option."""
    q, mask = call.q, call.mask
    are_plain = type(q) is type(call.k) is type(call.v) is Tensor
    if not (are_plain and type(mask.tensor) in _PLAIN_MASKS):
        return None
    try:
        hash(options := (call.dropout_p, call.scale, call.gqa))
        inputs = q.shape, *_sizes(call), q.dtype, q.device
        return PlanKey(*inputs, options, execution_mode_of(call, caller), scope, choice, caller)
    except (RuntimeError, TypeError):  # a nested tensor has no shape
        return None


def _sizes(call: Call) -> tuple[tuple[object, ...], tuple[object, ...]]:
    """Returns K's and the mask's. In decoding each call has one key more, and many share a plan."""
    q, k, mask = call.q.shape, call.k.shape, call.mask
    if len(q) == len(k) == 4 and q[2] == 1 and k[2] > 1:
        keys = k[0], k[1], k[3], k[2] // DECODED_TOKENS_PER_PLAN, "decoding"
        if mask is NO_MASK:
            return keys, ()
        if type(mask) is Bias and mask.tensor.shape[-1:] == k[2:3]:
            return keys, (mask.tensor.shape[:-1], mask.tensor.dtype)
    return k, () if mask is NO_MASK else mask.key()


def _decoding_form(k: Tensor, v: Tensor, mask: Tensor | None) -> tuple[object, ...]:
    """Returns the same for the fast path, with only the alignment of the growing strides."""
    items, heads, keys, width = k.shape
    (kb, kh, kt, kc), (vb, vh, vt, vc) = _stride(k), _stride(v)
    steps = (kb | kh | kt | vb | vh | vt) & 7, kc, vc
    bias = mask is None or (mask.shape[:-1], mask.shape[-1] == keys, mask.dtype)
    return items, heads, keys // DECODED_TOKENS_PER_PLAN, keys > 1, width, steps, bias
