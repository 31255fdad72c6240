"""The path of every call: look up the cached plan, count it, run it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ...kernels.backends.sdpa import plain
from ...kernels.registry import KERNELS
from ..calls import scope
from ..calls.describe import (
    Arguments,
    autocast_inputs,
    circumstances,
    describe,
    describe_foreign,
    has_plain_options,
)
from ..calls.scope import CHOSEN, DIRECT, Choice, Origin
from ..system import plans
from ..system.plans import PLANS
from . import compiled, policy
from .planner import Plan, Planner
from .policy import Route

REPLAN_EVERY = 256  # decoded tokens
_autocasting = torch._C._is_any_autocast_enabled


def _planner(
    given: Arguments, origin: Origin, foreign: bool, found: tuple[str, ...] = ()
) -> Planner:
    where = scope.locate()
    choice = CHOSEN.get() or where.choice
    shape = describe_foreign(*given[:4]) if foreign else describe(given)
    return Planner(
        where,
        policy.request_for(choice, origin),
        shape,
        found,
        recorded=not choice or choice.recorded,
    )


def _is_foreign(given: Arguments) -> bool:
    inputs = given[:3] if given.mask is None else given[:4]
    return any(type(x) is not Tensor or x.is_nested or x.layout != torch.strided for x in inputs)


def _next_token(key: tuple[Any, ...]) -> Plan | dict[Any, Plan] | None:
    """In decoding each call has one key more than the last, and its exact route still holds."""
    q, k, v, mask = key[:4]
    if not len(q) == len(k) == 4 or q[2] != 1 or k != v or not k[2] % REPLAN_EVERY:
        return None
    shorter = (k[0], k[1], k[2] - 1, k[3])
    if mask:
        if mask[0][-1:] != k[2:3]:
            return None
        mask = ((*mask[0][:-1], shorter[2]), mask[1])
    entry: Plan | dict[Any, Plan] | None = PLANS.pop((q, shorter, shorter, mask, *key[4:]), None)
    if entry is None:
        return None
    for plan in entry.values() if isinstance(entry, dict) else (entry,):
        if plan.route.backend in KERNELS and KERNELS[plan.route.backend].lossy:
            return None
        plan.row.grow(k[2])
    PLANS[key] = entry
    return entry


def _first_plan(
    key: tuple[Any, ...] | None, given: Arguments, origin: Origin
) -> Plan | dict[Any, Plan]:
    """A plan, or an empty table of plans by circumstances where those could change the route."""
    foreign = key is None or _is_foreign(given)
    planner = _planner(given, origin, foreign)
    open_question = policy.may_use_kernel(planner.call, planner.request)
    entry: Plan | dict[Any, Plan] = {} if open_question else planner.plan(None)
    if key is not None and not foreign and has_plain_options(given):
        if len(PLANS) >= plans.MOST_PLANS:
            plans.forget()
        PLANS[key] = entry
    return entry


def lookup(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    causal: bool,
    scale: float | None,
    gqa: bool,
    origin: Origin,
) -> Plan:
    key = entry = None
    if type(q) is type(k) is type(v) is Tensor and (mask is None or type(mask) is Tensor):
        where = scope.locate()
        try:
            key = (
                q.shape,
                k.shape,
                v.shape,
                mask is not None and (mask.shape, mask.dtype),
                where,
                CHOSEN.get() or where.choice,
                origin,
                q.dtype,
                k.dtype,
                v.dtype,
                q.device,
                dropout_p,
                causal,
                scale,
                gqa,
            )
            entry = PLANS.get(key) or (None if causal else _next_token(key))
        except (RuntimeError, TypeError):  # nested tensors have no shape; an option is unhashable
            key = None
    if entry is None:
        entry = _first_plan(key, Arguments(q, k, v, mask, dropout_p, causal, scale, gqa), origin)
    if isinstance(entry, Plan):
        return entry
    found = circumstances(q, k, v, mask, causal, not origin.hosted)
    plan = entry.get(found)
    if plan is None:
        given = Arguments(q, k, v, mask, dropout_p, causal, scale, gqa)
        plan = entry[found] = _planner(given, origin, False, found).plan(given)
    return plan


def dispatch(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    causal: bool,
    scale: float | None,
    gqa: bool,
    origin: Origin,
) -> Tensor | None:
    """The result, or None where the caller is to run the host's own function."""
    if is_dynamo_compiling():
        return compiled.trace(q, k, v, mask, dropout_p, causal, scale, gqa, origin)
    if _autocasting() and not _is_foreign(Arguments(q, k, v, mask)):
        q, k, v, mask = autocast_inputs(q, k, v, mask)
    plan = lookup(q, k, v, mask, dropout_p, causal, scale, gqa, origin)
    plan.row.count += 1
    run = plan.run
    return run and run(q, k, v, mask, dropout_p, causal, scale, gqa)


def nested(marker: Choice, function: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
    """Run someone else's attention function. Hooks below it neither reroute nor record the call."""
    if is_dynamo_compiling():
        return function(*args, **kwargs)
    token = CHOSEN.set(marker)
    try:
        return function(*args, **kwargs)
    finally:
        CHOSEN.reset(token)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """torch's scaled_dot_product_attention, on the backend that is right for the call."""
    out = dispatch(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa, DIRECT)
    if out is None:
        return plain(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    return out


def explain(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Route:
    """The route that attention() would take. Nothing is computed, timed or recorded."""
    given = Arguments(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    if _is_foreign(given):
        return _planner(given, DIRECT, True).explain()
    inputs = autocast_inputs(query, key, value, attn_mask)
    found = circumstances(*inputs, is_causal, True)
    return _planner(Arguments(*inputs, *given[4:]), DIRECT, False, found).explain()


compiled.register(dispatch)
