"""The cache of plans: a call is never run on another call's plan, and nothing grows for ever."""

import gc
import os
import threading
import tracemalloc
import weakref
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from attention_router.kernels.call import CAUSAL, Call
from attention_router.kernels.contract import Support
from attention_router.kernels.stock import HAS_GQA
from attention_router.runtime.calls import describe
from attention_router.runtime.calls.caller import DIRECT
from attention_router.runtime.calls.choice import Choice
from attention_router.runtime.calls.scope import INSIDE_NODE, Scope
from attention_router.runtime.guards.outcomes import Passthrough
from attention_router.runtime.patches.sdpa import SdpaProxy
from attention_router.runtime.routing import router as router_module
from attention_router.runtime.routing import state
from attention_router.runtime.routing.ledger import ledger
from attention_router.runtime.system.sync import Lock
from support import callers, calls, described, faulty, pack
from support.reasons import SELECTOR, codes, say
from torch.nn.attention import SDPBackend, sdpa_kernel

BASE = calls.make(heads=4, kv_heads=2)
MASKED = calls.make(mask="key_padding")


def with_grad(name):
    tensor = (MASKED.mask.tensor if name == "mask" else getattr(MASKED, name)).clone()
    tensor.requires_grad_()
    return calls.with_bias(MASKED, tensor) if name == "mask" else MASKED.replace(**{name: tensor})


PAIRS = {
    "q's shape": (BASE, BASE.replace(q=BASE.q[:, :, :8])),
    "k's shape": (BASE, BASE.replace(k=BASE.k[:, :, :8], v=BASE.v[:, :, :8])),
    "v's shape": (BASE, BASE.replace(v=BASE.v[..., :8])),
    "dtype": (BASE, calls.make(heads=4, kv_heads=2, dtype="bfloat16")),
    "k's dtype": (BASE, BASE.replace(k=BASE.k.float())),
    "v's dtype": (BASE, BASE.replace(v=BASE.v.float())),
    "device": (BASE, BASE.replace(q=BASE.q.to("meta"), k=BASE.k.to("meta"), v=BASE.v.to("meta"))),
    "causal": (BASE, BASE.replace(mask=CAUSAL)),
    "a mask": (calls.make(), MASKED),
    "the mask's shape": (MASKED, calls.make(mask="causal_additive")),
    "the mask's dtype": (MASKED, calls.with_bias(MASKED, MASKED.mask.tensor == 0)),
    "dropout": (BASE, BASE.replace(dropout_p=0.5)),
    "scale": (BASE, BASE.replace(scale=1.0)),
    "gqa": (BASE, BASE.replace(gqa=False)),
    "gqa's type": (BASE, BASE.replace(gqa=1)),
    **{f"{name}'s gradient": (MASKED, with_grad(name)) for name in ("q", "k", "v", "mask")},
}


@pytest.mark.parametrize("difference", PAIRS)
@pytest.mark.parametrize("order", [1, -1], ids=["usual first", "usual last"])
def test_calls_that_differ_get_their_own_plans(enlist, difference, order):
    enlist(faulty.Timed(support=Support(masks=True, causal=True, gqa=True, custom_scale=True)))
    calls.configure(backend="sage")
    first, second = PAIRS[difference][::order]
    plans = [calls.router().plan_for(call, DIRECT) for call in (first, second, *PAIRS[difference])]
    assert plans[0] is not plans[1] and plans[2].route.backend == "sage"
    assert plans[2] is plans[0 if order == 1 else 1]


def test_the_node_the_choice_and_the_origin_each_get_their_own_plan(enlist):
    enlist(faulty.Lossy())
    router = calls.router()
    plans = [router.plan_for(BASE, origin) for origin in (DIRECT, callers.VAE)]
    router.scope.choice = Choice("sdpa", SELECTOR)
    plans.append(router.plan_for(BASE, DIRECT))
    router.running = Scope("7")
    plans.append(router.plan_for(BASE, DIRECT))
    assert [plan.route.backend for plan in plans] == ["sage", "sdpa", "sdpa", "sage"]
    assert plans[3].steps[0].count().node[0] == "7"


@pytest.mark.parametrize(
    ("found", "traits", "warm", "reason"),
    [
        ("side stream", {"follows_stream": False}, True, "refusal.stream"),
        ("capturing", {"follows_stream": False}, True, "refusal.stream"),
        ("capturing", {"repairable": True}, False, "refusal.new_in_capture"),
        ("capturing", {}, True, "refusal.unchecked_in_capture"),
        ("capturing", {"trusted": False}, False, "refusal.untested_in_capture"),
        ("capturing", {"repairable": True}, True, "route.suits_sage"),
        ("capturing", {"guards": False}, True, "route.suits_sage"),
        ("side stream", {}, False, "route.suits_sage"),
    ],
)
def test_streams_and_graph_capture(enlist, monkeypatch, found, traits, warm, reason):
    traits = dict(traits)
    guards = traits.pop("guards", True)
    kernel = enlist(faulty.Lossy(), **traits)
    calls.configure(guards=guards)
    if warm:
        calls.router().health.record(kernel, calls.signature(BASE)).has_run = True
        calls.router().health.counters.slot_of("an earlier call", 0)
    described.in_mode(monkeypatch, found)
    (given,) = calls.router().plan_for(BASE, DIRECT).route.reasons
    assert reason in codes(given)


def test_during_graph_capture_nothing_waits_for_the_gpu(enlist, monkeypatch):
    kernel = enlist(faulty.Timed(bits=16))
    call = calls.make()
    calls.run(call)
    kernel.spoil = lambda out, *_: out * 2  # a check would find this
    described.in_mode(monkeypatch, describe.CAPTURING)
    assert all(torch.equal(calls.run(call), calls.exact(call) * 2) for _ in range(5))


@pytest.mark.parametrize("mask", [None, "key_padding"])
@pytest.mark.parametrize("kv_heads", [2, 4])
def test_decoding_shares_one_row_and_few_plans(mask, kv_heads):
    router, plans = described.start(has_flash=False), []
    for keys in range(200, 300):
        call = calls.make(1, keys, heads=4, kv_heads=kv_heads, mask=mask)
        assert calls.error(calls.run(call), call) < 1e-3
        plans.append(router.plan_for(call, DIRECT))
    (row,) = calls.rows()
    assert (row["count"], row["kv_len"], row["ranges"]) == (100, 299, {"kv_len": [200, 299]})
    assert len(set(map(id, plans))) == 2


def test_in_decoding_only_the_number_of_keys_may_differ():
    router, usual = (
        described.start(),
        calls.make(1, 9, batch=2, heads=4, kv_heads=2, mask="key_padding"),
    )
    bias = usual.mask.tensor
    others = [
        usual.replace(q=usual.q[:, :2]),
        *(usual.replace(k=usual.k[cut], v=usual.v[cut]) for cut in (slice(1), (..., slice(8)))),
        usual.replace(k=usual.k[:, :1], v=usual.v[:, :1]),
        usual.replace(scale=1.0),
        *(calls.with_bias(usual, other) for other in (bias[:1], bias == 0, bias[..., :5])),
        calls.make(1, 1, batch=2, heads=4, kv_heads=2, mask="key_padding"),
    ]
    plans = [router.plan_for(call, DIRECT) for call in (usual, *others)]
    assert len(set(map(id, plans))) == len(plans)


def test_a_lossy_or_causal_route_is_not_carried_over_to_the_next_token(enlist, public):
    enlist(faulty.Lossy(), faulty.Timed("flash", bits=16), masks_key_tail=False)
    for backend, mask, lengths in (("flash", "causal", (1, 2)), ("sage", None, (64, 65))):
        calls.next_prompt()
        with public.use(backend):
            for keys in lengths:
                calls.run(calls.make(1, keys, mask=mask))
        assert calls.counts() == {backend: 1, "sdpa": 1}


def test_no_tensor_is_kept(enlist):
    enlist(faulty.Unwritten())
    call = calls.make(mask="causal")
    alive = [weakref.ref(tensor) for tensor in (*call.qkv, calls.run(call))]
    del call
    gc.collect()
    assert [ref() for ref in alive] == [None] * 4


@pytest.mark.slow
def test_a_hundred_thousand_calls_of_varying_shape_leave_memory_flat(enlist, monkeypatch):
    monkeypatch.setattr(state, "MOST_PLANS", 256)
    enlist(faulty.Timed(bits=16))
    calls.configure(sage_min_tokens=7)
    pool = torch.ones(3, 5, 400, 64, dtype=torch.float16)
    attend = torch.nn.functional.scaled_dot_product_attention

    def objects_after(start, stop):
        for index in range(start, stop, 4):
            step = index // 4
            keys = pool[: 1 + step % 3, : 1 + step // 3 % 5, : 1 + step // 15 % 97]
            queries = pool[: len(keys), : keys.shape[1], : 1 + step // 500 % 8]
            for _ in range(4):
                attend(queries, keys, keys)
        assert len(calls.router().plans) <= 256
        calls.router().invalidate()
        gc.collect()
        return len(gc.get_objects())

    settled = objects_after(0, 96_000)
    tracemalloc.start()
    grown = objects_after(96_000, 100_000) - settled
    kept = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert grown < 1000 and kept < 600_000
    assert sum(calls.counts().values()) + calls.router().ledger.current.dropped_calls == 100_000
    assert len(calls.rows()) <= ledger.MOST_GROUPS * ledger.ROWS_PER_GROUP


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_does_not_inherit_another_threads_lock():
    lock, held, done = Lock(), threading.Event(), threading.Event()

    def hold():
        with lock:
            held.set()
            done.wait()

    threading.Thread(target=hold).start()
    held.wait()
    if not (child := os.fork()):
        os._exit(0 if lock._inner.acquire(blocking=False) else 1)
    done.set()
    assert os.waitpid(child, 0)[1] == 0


VARIANTS = {
    **{name: pair for name, pair in PAIRS.items() if "gradient" not in name and "gqa" not in name},
    "the batch": (BASE, calls.make(batch=2, heads=4, kv_heads=2)),
}


@pytest.mark.parametrize(
    "difference", sorted(VARIANTS.keys() - {"device", "k's dtype", "v's dtype", "v's shape"})
)
def test_a_shortcut_serves_only_calls_like_its_own(difference):
    router = described.start([])
    first, second = (call.replace(q=call.q[:, :2], gqa=False) for call in VARIANTS[difference])
    for _ in range(3):
        assert calls.error(calls.run(first), first) < 1e-3
    assert len(router.shortcuts) == 1
    for _ in range(3):
        outputs = []
        for function in (None, calls.NATIVE):
            torch.manual_seed(0)
            outputs.append(calls.run(second, function))
        assert torch.equal(*outputs)
    assert len(router.shortcuts) == 2 and calls.counts() == {"sdpa": 6}


def test_a_shortcut_ends_with_its_node_choice_and_hook(enlist, public):
    enlist(faulty.Lossy())
    calls.configure(backend="sdpa")
    for _ in range(3):
        calls.run(MASKED)
    with public.use("sage"):
        calls.run(MASKED)
    calls.router().running = Scope("7")
    calls.run(MASKED)
    ours = torch.nn.functional.scaled_dot_product_attention
    public.uninstall()
    calls.run(MASKED, ours)
    seen = [(row["node_id"], row["backend"], row["count"]) for row in calls.rows()]
    assert seen == [(None, "sdpa", 3), (None, "sage", 1), ("7", "sdpa", 1)]


def test_a_shortcut_ends_when_the_selectors_choice_changes_within_a_node(enlist):
    enlist(faulty.Lossy())
    scope = calls.router().running = Scope("7")
    for backend in ("sdpa", "sage"):
        scope.choice = Choice(backend, SELECTOR)
        for _ in range(3):
            calls.run(calls.make())
    assert calls.counts() == {"sdpa": 3, "sage": 3}


def test_a_shortcut_of_torchs_function_does_not_bypass_another_packs_wrapper(public):
    hook, wrapped = torch.nn.functional.scaled_dot_product_attention._hook, []
    over_a_wrapper = SdpaProxy(hook, callers.WRAPPER, lambda *_, **__: wrapped.append(1))
    for _ in range(3):
        calls.run(MASKED)
    assert len(calls.router().shortcuts) == 1
    calls.run(MASKED, over_a_wrapper)
    assert wrapped == [1]


@pytest.mark.parametrize("usual", [{}, {"scale": 0.5}], ids=["plain", "scaled"])
def test_calls_that_differ_only_in_an_option_have_shortcuts_of_their_own(public, usual):
    for call in (calls.make().replace(**usual), calls.make().replace(mask=CAUSAL)):
        for _ in range(3):
            calls.run(call)
    assert [row["count"] for row in calls.rows()] == [3, 3]


@pytest.mark.skipif(not HAS_GQA, reason="this torch has no enable_gqa")
def test_a_shortcut_passes_enable_gqa_on(monkeypatch):
    router = described.start([])
    call = BASE.replace(gqa=True)
    for _ in range(3):
        calls.run(call)
    monkeypatch.setattr(router, "plan_for", None)
    assert torch.equal(calls.run(call), calls.exact(call))


def test_under_autocast_fp32_inputs_take_no_shortcut_past_the_kernel(enlist):
    enlist(faulty.Lossy())
    for _ in range(3):
        calls.run(calls.make(dtype="float32"))
    with torch.autocast("cpu", torch.bfloat16):
        calls.run(calls.make(dtype="float32"))
    assert calls.counts() == {"sdpa": 3, "sage": 1}


def test_the_thread_of_a_node_is_counted_under_that_node(public):
    token = INSIDE_NODE.set(Scope("7"))
    try:
        for _ in range(3):
            calls.run(MASKED)
        assert calls.router().scope.node_id == "7"
    finally:
        INSIDE_NODE.reset(token)
    calls.run(MASKED)
    assert [(row["node_id"], row["count"]) for row in calls.rows()] == [("7", 3), (None, 1)]


def test_plans_and_shortcuts_are_bounded(public, monkeypatch):
    monkeypatch.setattr(state, "MOST_PLANS", 4)
    router, wide = calls.router(), torch.ones(1, 1, 2, 512)
    router.invalidate()
    for length in range(2, 12):
        calls.run(calls.make(length))
        assert len(router.plans) <= 4
    for width in range(8, 100, 8):  # one shape, with many strides
        x = wide.as_strided((1, 1, 2, 8), (0, 0, width, 1))
        torch.nn.functional.scaled_dot_product_attention(x, x, x)
    assert len(router.shortcuts) == 4


def test_no_plan_for_an_odd_call_serves_a_plain_one(enlist, public):
    enlist(faulty.Timed(support=Support(masks=True)))
    calls.configure(backend="sage")
    tagged = MASKED.mask.tensor.as_subclass(type("Tagged", (torch.Tensor,), {}))
    odd = [calls.with_bias(MASKED, tagged), MASKED.replace(dropout_p=False)]
    odd.append(MASKED.replace(v=MASKED.v.to_sparse()))
    for calls_in_order in ([*odd, MASKED], [MASKED, odd[0]]):
        calls.next_prompt()
        routes = [calls.router().plan_for(call, DIRECT).route.backend for call in calls_in_order]
        assert routes == ["sage" if call is MASKED else "sdpa" for call in calls_in_order]


def test_a_lossy_plan_in_decoding_serves_its_own_length_again(enlist):
    enlist(faulty.Lossy())
    first, again = (calls.router().plan_for(calls.make(1, 64), DIRECT) for _ in range(2))
    assert first is again and first.route.backend == "sage"


def test_a_call_of_three_dimensions_is_no_decoding(public):
    x = torch.ones(2, 4, 1)
    assert torch.equal(torch.nn.functional.scaled_dot_product_attention(x, x, x), x)


@pytest.mark.parametrize("name", ["k", "v", "mask"])
def test_inputs_on_different_devices_are_left_to_torch(name):
    def tensor(part):
        return SimpleNamespace(
            shape=(), dtype=None, requires_grad=False, get_device=lambda: -1 - (part == name)
        )

    call = Call(*map(tensor, ("q", "k", "v", "mask")))
    assert describe.execution_mode_of(call, DIRECT) == (say("irregular.devices"),)


@pytest.mark.parametrize("left_out", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "MATH"])
def test_any_list_of_kernels_that_a_direct_caller_narrows_is_its_own_choice(left_out):
    names = {"FLASH_ATTENTION", "EFFICIENT_ATTENTION", "MATH"} - {left_out}
    with sdpa_kernel([getattr(SDPBackend, name) for name in names]):
        direct, hosted = (
            describe.execution_mode_of(BASE, each) for each in (DIRECT, callers.SAMPLER)
        )
    assert direct == (say("irregular.kernels_chosen"),) and hosted == ()


def test_explain_follows_the_nodes_selector_and_leaves_no_trace(enlist, public):
    enlist(faulty.Lossy(), trusted=False)
    router = calls.router()
    router.running = Scope("7", "KSampler", choice=Choice("sage", SELECTOR))
    route = calls.run(calls.make(4096, heads=8), public.explain)
    assert (route.decided_by, route.reasons[-1]) == (
        "selector 3",
        "it has yet to pass its self-test",
    )
    assert not router.running.lengths and not router.self_tests.store.entries()


def test_a_plan_that_removes_a_mask_is_not_used_where_gradients_are_needed(enlist):
    kernel, call = enlist(faulty.Lossy()), calls.make(mask="key_padding")
    calls.run(call)
    assert calls.run(call.replace(q=call.q.clone().requires_grad_())).requires_grad
    assert kernel.calls == 1


def test_a_mask_that_does_more_than_hide_keys_is_read_only_once(enlist, monkeypatch):
    enlist(faulty.Lossy())
    call, unmasking = calls.make(mask="key_padding"), pack.module("runtime.routing.masks")
    calls.run(call)
    reads, read = [], unmasking._read
    monkeypatch.setattr(unmasking, "_read", lambda *given: reads.append(1) or read(*given))
    graded = calls.with_bias(call, torch.rand_like(call.mask.tensor))
    assert all(torch.equal(calls.run(graded), calls.exact(graded)) for _ in range(3))
    assert len(reads) == 1


def test_a_shortcut_is_not_made_from_a_call_that_autocast_changed(public):
    with torch.autocast("cpu", torch.bfloat16):
        for _ in range(4):
            calls.run(calls.make(dtype="float32"))
    assert not calls.router().shortcuts


@pytest.mark.parametrize("tokens_first", [True, False])
def test_a_call_takes_a_shortcut_only_if_torch_gives_the_strides_that_cudnn_would(tokens_first):
    router, call = described.start([], prefers_cudnn=True), calls.make(mask="key_padding")
    router.host.had_cudnn = True
    call = call if tokens_first else call.replace(q=call.q.contiguous())
    assert [calls.run(call).stride() for _ in range(4)] == [call.q.stride()] * 4
    assert [run is None for _, run in router.shortcuts.values()] == [tokens_first]


def test_running_a_plan_never_plans_and_counts_each_call_once(enlist, monkeypatch):
    kernel, call = enlist(faulty.Lossy()), calls.make()
    plan = calls.router().plan_for(call, DIRECT)
    monkeypatch.delattr(router_module.policy, "decide")
    for spoil in (kernel.spoil, faulty.Raises(MemoryError()).spoil, faulty.Unwritten().spoil):
        kernel.spoil = spoil
        for _ in range(4):
            assert calls.error(plan.run(call.replace()), call) < 0.02
    assert calls.counts() == {"sage": 4, "sdpa": 8}


@pytest.mark.parametrize("fault", ["mask", "kernel list", "memory"])
def test_a_retry_on_torch_is_a_step_of_the_plan(monkeypatch, fault):
    router, native, call = described.start([]), faulty.sdpa.NATIVE, calls.make(mask="key_padding")
    given = calls.with_bias(call, call.mask.tensor[None]) if fault == "mask" else call

    def full(q, *args, **kwargs):
        if q.shape == call.q.shape:
            raise torch.cuda.OutOfMemoryError("CUDA out of memory")
        return native(q, *args, **kwargs)

    if fault == "memory":
        monkeypatch.setattr(faulty.sdpa, "NATIVE", full)
    lacking = [torch.nn.attention.SDPBackend.EFFICIENT_ATTENTION]
    with torch.nn.attention.sdpa_kernel(lacking) if fault == "kernel list" else nullcontext():
        plan = router.plan_for(given, DIRECT)
        monkeypatch.delattr(router_module.policy, "decide")
        out = plan.run(given)
    (row,) = router.ledger.current.rows()
    assert calls.error(out, call) < 0.01 and row.route.retries and row.count == 1


@pytest.mark.parametrize("kind", ["nvidia", "rocm"])
def test_the_hosts_own_function_is_a_candidate_under_the_guard(public, kind):
    router, call = described.start([], kind=kind), calls.make()
    calls.configure(backend="comfy")

    def attend(error):
        own = faulty.Raises(error).run if error else lambda *_: Passthrough("its own")
        return router.attend(callers.comfy("other"), lambda call, _: own(call), *call.qkv)

    assert attend(None) == Passthrough("its own")
    assert torch.equal(attend(RuntimeError("no kernel image")), calls.exact(call))
    assert calls.counts() == {"comfy": 1, "sdpa": 1}
    assert calls.live_report()["repairs"][0]["backend"] == say("who.comfy")
    assert torch.equal(attend(torch.cuda.OutOfMemoryError("CUDA out of memory")), calls.exact(call))
