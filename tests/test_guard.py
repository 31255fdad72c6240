"""Faults injected by backends that really fail: field cases 10, 11 and 18."""

import gc
import logging
import tracemalloc
import weakref

import pytest
import torch
from attention_router.runtime.calls import errors as faults
from attention_router.runtime.guards import demotions, fault_flags
from attention_router.runtime.routing import ledger
from attention_router.runtime.system import plans, settings
from support import calls, faulty, pack


def exact(call):
    return calls.run(call, calls.NATIVE)


def test_a_sound_lossy_kernel_is_used_and_counted(enlist):
    kernel, call = enlist(faulty.Lossy()), calls.make()
    for _ in range(200):
        assert 0.005 < calls.error(calls.run(call), call) < 0.02
    assert calls.counts() == {"sage": 200} and kernel.calls == 200


@pytest.mark.parametrize("kernel", [faulty.Unwritten, faulty.WrongTail])
def test_garbage_on_real_data_is_recomputed_and_only_that_shape_is_demoted(enlist, kernel):
    enlist(kernel())
    call = calls.make(2048)
    assert torch.equal(calls.run(call), exact(call)) and torch.equal(calls.run(call), exact(call))
    assert calls.counts() == {"sdpa": 2}
    assert "error on real data" in demotions.listed()[0].reason
    assert calls.run(calls.make(128), pack.load().explain).backend == "sage"


def test_data_that_turns_bad_later_is_found_by_the_sparse_checks(enlist):
    kernel, call = enlist(faulty.Lossy()), calls.make()
    for _ in range(300):
        calls.run(call)
    kernel.spoil = lambda out, *_: out * 2
    for _ in range(128):
        calls.run(call)
    assert torch.equal(calls.run(call), exact(call))


@pytest.mark.parametrize(
    "on_device", [False, True], ids=["read on the host", "repaired on the device"]
)
class TestNonFinite:
    @pytest.fixture(autouse=True)
    def triton(self, on_device):
        if on_device and torch.cuda.is_available():
            pytest.skip("the repair of CPU tensors needs Triton's interpreter")
        if on_device:
            pytest.importorskip("triton", minversion="3.8")

    def test_a_nan_between_checks_never_reaches_the_caller(self, enlist, on_device):
        enlist(faulty.DividesByChannelPeak(), repairable=on_device)
        call = calls.make()
        for _ in range(5):
            calls.run(call)
        call.v[..., 3] = 0
        assert calls.error(calls.run(call), call) < 0.02
        fault_flags.collect()
        assert "NaN" in demotions.listed()[0].reason

    def test_non_finite_inputs_are_blamed_upstream(self, enlist, on_device):
        enlist(faulty.Lossy(), repairable=on_device)
        call = calls.make()
        call.v[0, 0, 0, 0] = float("nan")
        assert not calls.run(call).isfinite().all()
        fault_flags.collect()
        assert demotions.listed() == [] and "upstream" in calls.notes("non-finite")[0].summary


def test_growing_values_stay_finite_and_move_to_the_safer_kernel(enlist, router):
    overflowing, safer = faulty.SumsInHalf(), faulty.Timed("sage_fp16_cuda")
    overflowing.safer = safer.name
    enlist(overflowing, safer)
    call = calls.make(dtype="bfloat16")
    for size in (1e2, 1e3, 1e4, 1e5, 1e5):
        grown = call._replace(v=call.v * size)
        assert calls.error(calls.run(grown), grown) < 0.02
    assert calls.counts() == {"sage": 3, "sdpa": 1, "sage_fp16_cuda": 1}
    assert [demotion.backend for demotion in demotions.listed()] == ["sage"]


def test_a_kernel_that_raises_is_tried_and_logged_once_until_cleared(enlist, caplog):
    kernel, call = enlist(faulty.Raises()), calls.make()
    with caplog.at_level(logging.WARNING):
        assert all(torch.equal(calls.run(call), exact(call)) for _ in range(5))
    assert kernel.calls == 1 and len(caplog.records) == 1
    demotions.clear()
    calls.run(call)
    assert kernel.calls == 2


def test_out_of_memory_is_no_verdict(enlist):
    kernel, call = (
        enlist(faulty.Raises(torch.cuda.OutOfMemoryError("CUDA out of memory"))),
        calls.make(),
    )
    assert torch.equal(calls.run(call), exact(call)) and torch.equal(calls.run(call), exact(call))
    assert kernel.calls == 2 and demotions.listed() == []


def test_the_host_sees_its_own_out_of_memory_error(enlist, monkeypatch):
    enlist(faulty.Lossy())
    full = torch.cuda.OutOfMemoryError("CUDA out of memory")

    def starved(*_, **__):
        raise full

    monkeypatch.setattr(faulty.sdpa, "NATIVE", starved)
    with pytest.raises(torch.cuda.OutOfMemoryError) as raised:
        calls.run(calls.make())
    assert raised.value is full and demotions.listed() == []


@pytest.mark.parametrize(
    "kind", [KeyboardInterrupt, type("InterruptProcessingException", (Exception,), {})]
)
def test_cancel_still_cancels(enlist, kind):
    enlist(faulty.Raises(kind()))
    with pytest.raises(kind):
        calls.run(calls.make())
    assert demotions.listed() == []


def test_a_sticky_error_asks_for_a_restart_and_is_remembered(enlist, restart):
    kernel = enlist(
        faulty.Raises(RuntimeError("CUDA error: an illegal memory access was encountered"))
    )
    with pytest.raises(faults.RestartNeeded, match="Restart ComfyUI"):
        calls.run(calls.make())
    restart()
    calls.run(calls.make())
    assert kernel.calls == 1 and "CUDA crashed" in calls.rows()[0]["reasons"][0]


def test_gradients_equal_natives(enlist):
    enlist(faulty.Lossy())
    call = calls.make()
    calls.run(call)
    call.q.requires_grad_()
    ours, theirs = (
        torch.autograd.grad(out.sum(), call.q)[0] for out in (calls.run(call), exact(call))
    )
    assert torch.equal(ours, theirs)


def test_with_guards_off_nothing_is_checked(enlist):
    enlist(faulty.Unwritten())
    settings.save({"guards": False})
    assert calls.run(calls.make()).unique().tolist() == [pytest.approx(0.37, abs=1e-3)]


@pytest.mark.parametrize("mask", [None, "key_padding"])
def test_decoding_shares_one_row_and_one_plan(router, describe_cpu_as, mask):
    describe_cpu_as()
    for keys in range(200, 300):
        call = calls.make(1, keys, heads=4, kv_heads=2, mask=mask)
        assert calls.error(calls.run(call), call) < 1e-3
    (row,) = calls.rows()
    assert (row["count"], row["kv_len"], row["ranges"]) == (100, 299, {"kv_len": [200, 299]})
    assert len(plans.PLANS) == 2


def test_no_tensor_is_kept(enlist):
    enlist(faulty.Unwritten())
    call = calls.make(mask="causal")
    alive = [weakref.ref(tensor) for tensor in (*call[:3], calls.run(call))]
    del call
    gc.collect()
    assert [ref() for ref in alive] == [None] * 4


def test_a_hundred_thousand_calls_of_varying_shape_leave_memory_flat(enlist, monkeypatch):
    enlist(faulty.Lossy())
    settings.save({"sage_min_tokens": 7})
    monkeypatch.setattr(plans, "MOST_PLANS", 256)
    pool = torch.ones(3, 5, 400, 64, dtype=torch.float16)
    attend = torch.nn.functional.scaled_dot_product_attention

    def objects_after(start, stop):
        for index in range(start, stop):
            step = index // 2
            keys = pool[: 1 + step % 3, : 1 + step // 3 % 5, : 1 + step // 15 % 97]
            attend(pool[: len(keys), : keys.shape[1], : 1 + step // 1000 % 8], keys, keys)
        plans.forget()
        gc.collect()
        return len(gc.get_objects())

    settled = objects_after(0, 90_000)
    tracemalloc.start()
    grown = objects_after(90_000, 100_000) - settled
    kept = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert grown < 1000 and kept < 300_000
    assert sum(calls.counts().values()) + ledger.current().dropped_calls == 100_000
    assert len(calls.rows()) <= ledger.MOST_GROUPS * ledger.ROWS_PER_GROUP
