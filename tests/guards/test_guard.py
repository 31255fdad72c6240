"""Faults injected by backends that really fail."""

import contextlib
import logging
import random
from types import SimpleNamespace

import pytest
import torch
from attention_router.kernels.segments import BadOffsets
from attention_router.runtime.calls.scope import Scope
from attention_router.runtime.guards import guard, health, repair_counters, result_check
from support import calls, described, faulty, pack
from support.calls import exact
from support.reasons import codes, say

FULL = torch.cuda.OutOfMemoryError("CUDA out of memory")


def needs_the_interpreter():
    if torch.cuda.is_available():
        pytest.skip("the repair of CPU tensors needs Triton's interpreter")
    pytest.importorskip("triton", minversion="3.8")


def test_a_sound_lossy_kernel_is_used_and_counted(enlist):
    kernel, call = enlist(faulty.Lossy()), calls.make()
    for _ in range(200):
        assert 0.005 < calls.error(calls.run(call), call) < 0.02
    assert calls.counts() == {"sage": 200} and kernel.calls == 200


@pytest.mark.parametrize("kernel", [faulty.Unwritten, faulty.WrongTail])
@pytest.mark.parametrize("mask", [None, "causal"])
def test_garbage_on_real_data_is_recomputed_and_only_that_shape_is_demoted(enlist, kernel, mask):
    enlist(kernel())
    calls.configure(backend="sage")
    call = calls.make(1024, mask=mask)
    assert torch.equal(calls.run(call), exact(call)) and torch.equal(calls.run(call), exact(call))
    assert calls.counts() == {"sdpa": 2}
    assert calls.demotions()[0].reason.code == "failure.too_wrong"
    assert calls.run(calls.make(128), pack.load().explain).backend == "sage"


def test_one_wrong_row_cannot_hide_among_right_ones(enlist):
    kernel, call = enlist(faulty.Lossy()), calls.make(1024)
    kernel.spoil = lambda out, *_: out.index_copy(2, torch.tensor([1023]), out[:, :, -1:] * 1.45)
    assert torch.equal(calls.run(call), exact(call))


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_whichever_call_head_and_item_goes_wrong_it_is_right_when_it_arrives(
    enlist, on_device, seed
):
    if on_device:
        needs_the_interpreter()
    kernel, pick = enlist(faulty.Lossy(), repairable=on_device), random.Random(seed)
    call, where = calls.make(40, batch=2, heads=3), (pick.randrange(2), pick.randrange(3))
    call.v[where] /= 300  # so that the others would hide it
    for _ in range(pick.randrange(5)):
        calls.run(call)
    factor = torch.ones(2, 3, 1, 1, dtype=call.q.dtype).index_put(
        tuple(map(torch.tensor, where)), torch.tensor(1.09).half()
    )
    kernel.spoil = lambda out, *_: out * factor
    for _ in range(3):
        assert calls.reference.relative_error(calls.run(call)[where], exact(call)[where]) < 0.002
    assert len(calls.live_report()["demotions"]) == 1


def test_an_exact_kernel_that_turns_bad_later_is_found(enlist):
    kernel, call = enlist(faulty.Timed(bits=16)), calls.make(16)
    for _ in range(20):
        calls.run(call)
    kernel.spoil = lambda out, *_: out * 2
    for _ in range(509 - 21):
        calls.run(call)
    assert all(torch.equal(calls.run(call), exact(call)) for _ in range(5))
    assert len(calls.demotions()) == 1


@pytest.fixture
def checks(monkeypatch):
    """The turn of each check in plain torch."""
    turns, measure = [], result_check.SampledCheck.measure
    monkeypatch.setattr(
        result_check.SampledCheck,
        "measure",
        lambda *given: turns.append(given[3]) or measure(*given),
    )
    return turns


def test_an_exact_kernel_is_checked_early_and_then_seldom(enlist, checks):
    enlist(faulty.Timed(bits=16))
    call, checked = calls.make(4), []
    for number in range(1, 600):
        calls.run(call)
        checked += [number] * (len(checks) - len(checked))
    assert checked == [1, 4, 16, 509]


@pytest.mark.parametrize("change", [lambda out: out[..., :8], lambda out: out.float()])
def test_a_result_of_another_shape_or_dtype_is_refused_on_any_call(enlist, change):
    kernel, call = enlist(faulty.Lossy()), calls.make()
    calls.run(call)
    kernel.spoil = lambda out, *_: change(out)
    assert torch.equal(calls.run(call), exact(call))
    assert "failure.misshapen" in codes(calls.demotions()[0].reason)


@pytest.mark.parametrize(
    "on_device", [False, True], ids=["read on the host", "repaired on the device"]
)
class TestNonFinite:
    @pytest.fixture(autouse=True)
    def triton(self, on_device):
        if on_device:
            needs_the_interpreter()

    def test_a_nan_between_checks_never_reaches_the_caller(self, enlist, on_device):
        enlist(faulty.DividesByChannelPeak(), repairable=on_device)
        call = calls.make()
        calls.run(call)
        call.v[..., 3] = 0
        assert calls.error(calls.run(call), call) < 0.02
        assert calls.counts() == ({"sage": 2} if on_device else {"sage": 1, "sdpa": 1})
        assert calls.live_report()["demotions"][0]["reason"] == say("failure.not_finite")

    @pytest.mark.parametrize("earlier_calls", [0, 1])
    def test_non_finite_inputs_are_blamed_upstream(self, enlist, on_device, earlier_calls):
        enlist(faulty.Lossy(), repairable=on_device)
        call = calls.make()
        for _ in range(earlier_calls):
            calls.run(call)
        call.v[0, 0, 0, 0] = float("nan")
        assert not calls.run(call).isfinite().all()
        assert calls.live_report()["demotions"] == []
        assert calls.notes("non-finite")[0].summary.code == "guard.non_finite_inputs"
        calls.next_prompt()
        assert calls.notes() == []


def test_a_repair_demotes_at_the_next_call_or_as_the_node_ends(enlist):
    needs_the_interpreter()
    enlist(faulty.DividesByChannelPeak(), repairable=True)
    router = calls.router()
    for length, later_calls in ((16, 1), (64, 0)):
        good, bad = calls.make(length), calls.make(length)
        bad.v[..., 3] = 0
        for call in (good, bad, *[good] * later_calls):
            calls.run(call)
        assert len(calls.demotions()) == 1
    router.health.after_node(router.scope, None)
    assert len(calls.demotions()) == 2


def test_no_count_is_lost_or_passed_on_when_tallies_are_reused(monkeypatch):
    monkeypatch.setattr(repair_counters, "SLOTS", 4)
    heard = []
    table = repair_counters.RepairCounters(lambda name, *counts: heard.append((name, counts[1])))
    for number in range(12):
        table.slot_of(number, 0)[1] += number % 3
    table.collect()
    assert heard == [(number, number % 3) for number in range(12) if number % 3]


def test_where_the_check_on_the_gpu_raises_the_host_checks_and_no_kernel_is_blamed(
    enlist, monkeypatch, checks
):
    enlist(faulty.Lossy(), repairable=True)
    monkeypatch.setattr(result_check.triton_kernels, "repair", lambda *_: 1 / 0)
    for _ in range(2):
        calls.run(calls.make())
    assert calls.counts() == {"sage": 2} and len(checks) == 2


def test_an_exact_kernels_nan_is_found_by_its_check(enlist):
    kernel, call = enlist(faulty.Timed(bits=16)), calls.make()
    kernel.spoil = lambda out, *_: out * float("nan")
    assert (
        torch.equal(calls.run(call), exact(call))
        and calls.demotions()[0].reason.code == "failure.not_finite"
    )


def test_growing_values_stay_finite(enlist):
    enlist(faulty.SumsInHalf(), faulty.Third())
    call = calls.make(dtype="bfloat16")
    for size in (1e2, 1e3, 1e4, 1e5, 1e5):
        grown = call.replace(v=call.v * size)
        assert calls.error(calls.run(grown), grown) < 0.02
    assert calls.counts() == {"sage": 3, "sdpa": 2}
    assert [demotion.backend for demotion in calls.demotions()] == ["sage"]


def test_a_kernel_that_raises_is_tried_and_logged_once_until_cleared(enlist, caplog):
    kernel, call = enlist(faulty.Raises()), calls.make()
    with caplog.at_level(logging.WARNING):
        assert all(torch.equal(calls.run(call), exact(call)) for _ in range(5))
    assert kernel.calls == 1 and len(caplog.records) == 1
    calls.router().health.clear_demotions()
    calls.run(call)
    assert kernel.calls == 2


def test_out_of_memory_is_no_verdict_and_is_retried_less_and_less_often(enlist):
    kernel, call, tried = enlist(faulty.Raises(FULL)), calls.make(8), []
    for number in range(210):
        before = kernel.calls
        assert torch.equal(calls.run(call), exact(call))
        tried += [number] * (kernel.calls - before)
    assert tried == [0, 1, 3, 7, 15, 31, 63, 127, 192] and calls.demotions() == []
    assert calls.counts() == {"sdpa": 210} and calls.notes("out-of-memory")
    kernel.spoil = lambda out, *_: out
    calls.next_prompt()
    calls.run(call)
    assert calls.counts() == {"sage": 1} and calls.notes() == []


def test_the_host_sees_its_own_out_of_memory_error(enlist, monkeypatch):
    enlist(faulty.Lossy())

    def starved(*_, **__):
        raise FULL

    monkeypatch.setattr(faulty.sdpa, "NATIVE", starved)
    with pytest.raises(torch.cuda.OutOfMemoryError) as raised:
        calls.run(calls.make())
    assert raised.value is FULL and calls.demotions() == []


def test_under_comfyuis_malloc_graph_every_call_of_a_kernel_is_recorded(enlist):
    """A pause would hold its memory twice, and a failed allocation spoils the recording."""
    kernel, host, pauses, seen = enlist(faulty.Lossy()), calls.router().host, [], []

    @contextlib.contextmanager
    def unrecorded():
        pauses.append(None)
        try:
            yield
        finally:
            pauses.pop()

    def spy(what, result):
        seen.append((what, host.is_recording()))
        return result

    host.unrecorded, host.is_recording = unrecorded, lambda: not pauses
    kernel.spoil = lambda out, *_: spy("kernel", out)
    for _ in range(3):
        calls.run(calls.make())
    assert seen == [("kernel", True)] * 3
    kernel.spoil = faulty.Raises(FULL).spoil
    with pytest.raises(torch.cuda.OutOfMemoryError):
        calls.run(calls.make())
    with unrecorded():
        assert torch.equal(calls.run(calls.make()), exact(calls.make()))


@pytest.mark.parametrize(
    "kind", [KeyboardInterrupt, type("InterruptProcessingException", (Exception,), {})]
)
def test_cancel_still_cancels(enlist, kind):
    enlist(faulty.Raises(kind()))
    with pytest.raises(kind):
        calls.run(calls.make())
    assert calls.demotions() == []


def test_gradients_equal_natives(enlist):
    enlist(faulty.Lossy())
    call = calls.make()
    calls.run(call)
    call.q.requires_grad_()
    ours, theirs = (
        torch.autograd.grad(out.sum(), call.q)[0] for out in (calls.run(call), exact(call))
    )
    assert torch.equal(ours, theirs)


@pytest.mark.parametrize("value", [0.375, float("inf")])
def test_with_guards_off_nothing_is_checked(enlist, value):
    enlist(faulty.Lossy()).spoil = lambda out, *_: out.fill_(value)
    calls.configure(guards=False)
    assert calls.run(calls.make()).unique().tolist() == [value]


def test_a_kernel_that_alters_its_inputs_gets_copies(enlist):
    enlist(faulty.CentresKInPlace(), keeps_inputs=False)
    call = calls.make()
    before = call.k.clone()
    calls.run(call)
    assert calls.counts() == {"sage": 1} and torch.equal(call.k, before)


def test_a_demotion_ends_with_the_process(enlist):
    kernel = enlist(faulty.Unwritten())
    calls.run(calls.make())
    described.restart()
    calls.run(calls.make())
    assert kernel.calls == 2


def test_every_lossy_call_is_checked_on_new_rows_which_a_second_run_of_the_node_repeats(
    enlist, checks
):
    enlist(faulty.Lossy())
    for _ in range(2):
        calls.router().running = Scope("7")
        for _ in range(6):
            calls.run(calls.make(4))
    assert checks[:6] == checks[6:] and len(set(checks)) == 6


def test_while_a_kernel_lacks_memory_the_next_one_runs_even_under_on_unsupported_error(
    enlist, public
):
    enlist(faulty.Raises(FULL), faulty.Third())
    for _ in range(3):
        calls.run(calls.make())
    assert calls.counts() == {"sdpa": 3}
    with public.use("sage", "error"):
        assert all(torch.equal(calls.run(calls.make()), exact(calls.make())) for _ in range(3))


@pytest.mark.parametrize(
    ("settings", "found", "repaired"),
    [
        ({}, (), True),
        ({"guards": False}, (), False),
        ({"capture_failures": True}, (), False),
        ({"capture_failures": True}, ("capturing",), True),
    ],
)
def test_when_the_repair_kernel_runs(enlist, monkeypatch, settings, found, repaired):
    kernel, repairs = enlist(faulty.Timed(bits=8), repairable=True), []
    calls.configure(**settings)
    calls.router().health.record(kernel, calls.signature(calls.make())).has_run = True
    calls.router().health.counters.slot_of("an earlier call", 0)
    fake = SimpleNamespace(repair=lambda out, *_: repairs.append(out) or out)
    monkeypatch.setattr(result_check, "triton_kernels", fake)
    described.in_mode(monkeypatch, *found)
    calls.run(calls.make())
    assert calls.counts() == {"sage": 1} and len(repairs) == repaired


def test_a_graph_capture_saves_no_failure(enlist, monkeypatch, home):
    needs_the_interpreter()
    kernel = enlist(faulty.Timed(), repairable=True)
    calls.run(calls.make())
    calls.configure(capture_failures=True)
    described.in_mode(monkeypatch, "capturing")
    kernel.spoil = faulty.Raises().spoil
    calls.run(calls.make())
    assert len(calls.demotions()) == 1 and not (home / "captures").exists()


def test_a_kernel_that_raises_is_demoted_even_on_inputs_that_hold_nan(enlist):
    enlist(faulty.Raises())
    call = calls.make()
    call.v[0, 0, 0, 0] = float("nan")
    calls.run(call)
    assert len(calls.demotions()) == 1


def test_a_demotion_of_every_layer_is_not_narrowed_and_a_layer_is_listed_once():
    known, kernel = calls.router().health, faulty.Lossy()
    signature = calls.signature(calls.make())
    for name, expected in (("a", ("a",)), ("a", ("a",)), (None, ()), ("b", ()), (None, ())):
        if name:
            known.demote(health.Record(kernel, signature, SimpleNamespace(name=name)), "why")
        else:
            known.ban(kernel, signature, "")
        assert [demotion.layers for demotion in known.demotions()] == [expected]


def test_what_the_guards_remember_is_bounded(enlist, monkeypatch):
    monkeypatch.setattr(health, "MOST_RECORDS", 3)
    enlist(faulty.Raises())
    for heads in range(1, 9):
        calls.run(calls.make(4, heads=heads))
    assert len(calls.router().health._records) == len(calls.demotions()) == 3


@pytest.mark.parametrize(
    ("wait", "capturing", "waits"), [(True, False, 1), (True, True, 0), (False, False, 0)]
)
def test_tallies_wait_for_the_gpu_only_when_asked_and_never_in_a_capture(
    monkeypatch, wait, capturing, waits
):
    table, seen = repair_counters.RepairCounters(print), []
    table.slot_of("one", 0)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: capturing)
    monkeypatch.setattr(torch.cuda, "synchronize", seen.append)
    table.collect(wait)
    assert seen == [0] * waits


def test_no_failure_is_saved_unless_the_user_asked(enlist, home):
    enlist(faulty.Unwritten())
    calls.run(calls.make())
    assert calls.demotions() and not (home / "captures").exists()


def test_a_layer_demoted_under_fallback_does_not_stop_the_run(enlist, public):
    enlist(faulty.Unwritten())
    layer = type("Layer", (torch.nn.Module,), {"forward": lambda _, call: calls.run(call)})()
    with public.use("sage"):
        outputs = [layer(calls.make()) for _ in range(2)]
    assert torch.equal(outputs[1], exact(calls.make())) and calls.demotions()[0].layers


def test_a_second_failure_keeps_the_first_reason():
    known, signature = calls.router().health, calls.signature(calls.make())
    for reason in "first", "second":
        known.ban(faulty.Lossy(), signature, reason)
    assert [demotion.reason for demotion in known.demotions()] == ["first"]


def test_bad_offsets_that_a_kernel_meets_are_the_callers_fault(enlist):
    enlist(faulty.Raises(BadOffsets("they fall")))
    with pytest.raises(BadOffsets, match="they fall"):
        calls.run(calls.make())
    assert calls.demotions() == []


def test_a_graph_capture_never_waits_even_for_a_kernels_first_call(enlist, monkeypatch):
    enlist(faulty.Timed(bits=16))
    calls.configure(backend="sage")
    described.in_mode(monkeypatch, "capturing")
    described.has_run(monkeypatch)
    monkeypatch.setattr(guard, "wait_for", lambda _: pytest.fail("it waited"))
    calls.router().host.unrecorded = lambda: pytest.fail("it paused the host's recording")
    calls.run(calls.make())
    assert calls.counts() == {"sage": 1}


def test_only_a_suspect_is_acquitted(enlist, monkeypatch):
    enlist(faulty.Lossy())
    monkeypatch.setattr(guard, "CALLS_TO_CLEAR_SUSPECT", 1)
    monkeypatch.setattr(
        calls.router().health.crashes, "clear_suspect", lambda *_: pytest.fail("it was")
    )
    for _ in range(3):
        calls.run(calls.make())
    assert calls.counts() == {"sage": 3}


@pytest.mark.parametrize(
    ("compiles", "repairable", "notices"), [(False, False, 0), (True, False, 1), (False, True, 0)]
)
def test_only_a_call_that_may_compile_explains_a_delay(enlist, compiles, repairable, notices):
    enlist(faulty.Timed(bits=16, compiles=compiles), repairable=repairable)
    texts = []
    calls.router().host.explaining_delay = lambda text: contextlib.nullcontext(texts.append(text))
    for _ in range(2):
        calls.run(calls.make())
        calls.router().invalidate()
    assert calls.counts() == {"sage": 2} and len(texts) == notices


@pytest.mark.parametrize("hidden", [False, torch.finfo(torch.bfloat16).min], ids=["bool", "least"])
@pytest.mark.parametrize(("wrong_rows", "backend"), [(2, "sage"), (3, "sdpa")])
def test_an_exact_kernel_is_not_judged_on_rows_of_padding(enlist, hidden, wrong_rows, backend):
    kernel = enlist(faulty.Timed(bits=16, support=faulty.contract.Support(masks=True)))
    kernel.spoil = lambda out, *_: out.index_fill(2, torch.arange(wrong_rows), 0.5)
    calls.configure(backend="sage")
    call = calls.make(dtype="bfloat16")
    mask = torch.ones(64, 64, dtype=torch.bool) if hidden is False else call.q.new_zeros(64, 64)
    mask[:2] = hidden
    calls.run(calls.with_bias(call, mask))
    assert calls.counts() == {backend: 1}
