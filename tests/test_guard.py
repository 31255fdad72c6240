"""Faults injected by backends that really fail: field cases 10, 11 and 18."""

import contextlib
import logging
from types import SimpleNamespace

import pytest
import torch
from attention_router.kernels.segments import BadOffsets
from attention_router.runtime.guards import demotions, fault_flags, guard, safety, sampled_check
from attention_router.runtime.routing import router as router_module
from support import calls, described, faulty, pack
from support.calls import exact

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
    assert "error on real data" in calls.demotions()[0].reason
    assert calls.run(calls.make(128), pack.load().explain).backend == "sage"


def test_one_wrong_row_cannot_hide_among_right_ones(enlist):
    kernel, call = enlist(faulty.Lossy()), calls.make(1024)
    kernel.spoil = lambda out, *_: out.index_copy(2, torch.tensor([1023]), out[:, :, -1:] * 1.45)
    assert torch.equal(calls.run(call), exact(call))


def test_the_checked_rows_change_and_cover_the_whole_length():
    turns = [range(4608)[sampled_check.rows_for(4608, turn)] for turn in range(400)]
    assert {len(rows) for rows in turns} == {32} and turns[0][-1] == turns[4][-1] == 4607
    assert len({row for rows in turns for row in rows}) > 4608 * 0.7
    assert [list(range(n)[sampled_check.rows_for(n, 1)]) for n in (1, 3)] == [[0], [0, 1, 2]]


@pytest.mark.parametrize(("bits", "within"), [(8, 5), (16, 509)])
def test_data_that_turns_bad_later_is_found(enlist, public, bits, within):
    kernel, call = enlist(faulty.Timed(bits=bits)), calls.make(16)
    for _ in range(300):
        calls.run(call)
    kernel.spoil = lambda out, *_: out * 2
    for _ in range(within):
        calls.run(call)
    assert all(torch.equal(calls.run(call), exact(call)) for _ in range(5))
    assert len(calls.demotions()) == 1


def test_an_exact_kernel_is_checked_early_and_then_seldom(enlist, monkeypatch):
    kernel, checked = enlist(faulty.Timed(bits=16)), []
    monkeypatch.setattr(
        sampled_check.Reading, "error", lambda *_: checked.append(kernel.calls) or 0
    )
    for _ in range(600):
        calls.run(calls.make(4))
    assert checked == [1, 4, 16, 510]


@pytest.mark.parametrize("change", [lambda out: out[..., :8], lambda out: out.float()])
def test_a_result_of_another_shape_or_dtype_is_refused_on_any_call(enlist, change):
    kernel, call = enlist(faulty.Lossy()), calls.make()
    calls.run(call)
    kernel.spoil = lambda out, *_: change(out)
    assert torch.equal(calls.run(call), exact(call))
    assert "it returned" in calls.demotions()[0].reason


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
        assert "NaN" in calls.live_report()["demotions"][0]["reason"]

    @pytest.mark.parametrize("earlier_calls", [0, 1])
    def test_non_finite_inputs_are_blamed_upstream(self, enlist, on_device, earlier_calls):
        enlist(faulty.Lossy(), repairable=on_device)
        call = calls.make()
        for _ in range(earlier_calls):
            calls.run(call)
        call.v[0, 0, 0, 0] = float("nan")
        assert not calls.run(call).isfinite().all()
        assert calls.live_report()["demotions"] == []
        assert "upstream" in calls.notes("non-finite")[0].summary
        calls.next_prompt()
        assert calls.notes() == []


def test_a_repair_demotes_at_the_next_check_or_as_the_node_ends(enlist):
    needs_the_interpreter()
    enlist(faulty.DividesByChannelPeak(), repairable=True)
    router = calls.router()
    for length, later_calls in ((16, 5), (64, 0)):
        good, bad = calls.make(length), calls.make(length)
        bad.v[..., 3] = 0
        for call in (good, bad, *[good] * later_calls):
            calls.run(call)
        assert len(calls.demotions()) == 1
    router.safety.after_node(router.scope, None)
    assert len(calls.demotions()) == 2


def test_flags_are_reused_once_all_are_taken_but_a_graphs_are_kept(monkeypatch):
    monkeypatch.setattr(fault_flags, "SLOTS", 4)
    table, raised = fault_flags.FaultFlags(), []
    in_graph = table.lease("graph", 0, lambda _: raised.append("graph"), in_graph=True)
    for owner in range(20):
        table.lease(owner, 0, lambda _, owner=owner: raised.append(owner), False)[0] = owner % 2
    in_graph[0] = 1
    table.collect()
    assert raised == [1, 3, 5, 7, 9, 11, 13, 15, 17, "graph", 19]


def test_an_exact_kernels_nan_is_found_by_its_check(enlist):
    kernel, call = enlist(faulty.Timed(bits=16)), calls.make()
    kernel.spoil = lambda out, *_: out * float("nan")
    assert torch.equal(calls.run(call), exact(call)) and "NaN" in calls.demotions()[0].reason


def test_growing_values_stay_finite_and_move_to_the_safer_kernel(enlist):
    overflowing, safer = faulty.SumsInHalf(), faulty.Timed("sage_fp16_cuda")
    overflowing.safer = safer.name
    enlist(overflowing, safer)
    call = calls.make(dtype="bfloat16")
    for size in (1e2, 1e3, 1e4, 1e5, 1e5):
        grown = call.replace(v=call.v * size)
        assert calls.error(calls.run(grown), grown) < 0.02
    assert calls.counts() == {"sage": 3, "sdpa": 1, "sage_fp16_cuda": 1}
    assert [demotion.backend for demotion in calls.demotions()] == ["sage"]


def test_a_safer_kernel_that_is_the_same_kernel_is_not_tried(enlist):
    kernel, twin = faulty.Unwritten(), faulty.Timed("sage_fp16_cuda")
    kernel.safer, kernel.runs_like = twin.name, lambda *_: True
    enlist(kernel, twin)
    for _ in range(2):
        calls.run(calls.make())
    assert calls.counts() == {"sdpa": 2}


def test_a_kernel_that_raises_is_tried_and_logged_once_until_cleared(enlist, caplog):
    kernel, call = enlist(faulty.Raises()), calls.make()
    with caplog.at_level(logging.WARNING):
        assert all(torch.equal(calls.run(call), exact(call)) for _ in range(5))
    assert kernel.calls == 1 and len(caplog.records) == 1
    calls.router().safety.clear_demotions()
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


def test_under_comfyuis_malloc_graph_only_the_steady_work_is_recorded(enlist, monkeypatch):
    """A failed allocation spoils the recording, so one inside it must not be hidden."""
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
    rows_for = sampled_check.rows_for
    monkeypatch.setattr(sampled_check, "rows_for", lambda *args: spy("check", rows_for(*args)))
    for _ in range(6):
        calls.run(calls.make())
    assert seen == [("kernel", False), ("check", False), *[("kernel", True)] * 5, ("check", False)]
    kernel.spoil = faulty.Raises(FULL).spoil
    with pytest.raises(torch.cuda.OutOfMemoryError):
        calls.run(calls.make())
    calls.next_prompt()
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


def test_the_safer_kernel_does_not_follow_an_exception(enlist):
    kernel = faulty.Raises()
    kernel.safer = "sage_fp16_cuda"
    enlist(kernel, faulty.Timed(kernel.safer))
    for _ in range(2):
        calls.run(calls.make())
    assert calls.counts() == {"sdpa": 2}


def test_only_a_first_or_a_doubted_check_is_waited_for(enlist, monkeypatch):
    kernel, read_at, error = enlist(faulty.Lossy()), [], [0.0]
    monkeypatch.setattr(
        sampled_check.Reading, "error", lambda _: read_at.append(kernel.calls) or error[0]
    )
    for _ in range(7):
        calls.run(calls.make(4))
    assert read_at == [1, 6]  # the second check, of call 6, is read before call 7 runs
    error[0] = 1.0
    for _ in range(8):
        calls.run(calls.make(4))
    assert read_at[2:] == [11, 12, 13] and len(calls.demotions()) == 1


def test_while_a_kernel_lacks_memory_the_next_one_runs_even_under_on_unsupported_error(
    enlist, public
):
    enlist(faulty.Raises(FULL), faulty.Third())
    for _ in range(3):
        calls.run(calls.make())
    assert calls.counts() == {"sdpa": 2, "kitchen": 1}
    with public.use("sage", "error"):
        assert all(torch.equal(calls.run(calls.make()), exact(calls.make())) for _ in range(3))


@pytest.mark.parametrize(
    ("bits", "settings", "found", "repaired"),
    [
        (8, {}, (), True),
        (16, {}, (), False),
        (8, {"guards": False}, (), False),
        (8, {"capture_failures": True}, (), False),
        (8, {"capture_failures": True}, ("capturing",), True),
    ],
)
def test_when_the_repair_kernel_runs(enlist, monkeypatch, bits, settings, found, repaired):
    kernel, repairs = enlist(faulty.Timed(bits=bits), repairable=True), []
    calls.configure(**settings)
    calls.router().safety.note_run(kernel, calls.signature(calls.make()))
    fake = SimpleNamespace(repair=lambda out, *_: repairs.append(out) or out)
    monkeypatch.setattr(guard, "tiled", lambda: fake)
    monkeypatch.setattr(router_module, "circumstances_of", lambda *_, **__: found)
    calls.run(calls.make())
    assert calls.counts() == {"sage": 1} and len(repairs) == repaired


def test_a_graph_capture_reads_no_check_and_saves_no_failure(enlist, monkeypatch, home):
    kernel = enlist(faulty.Timed(), repairable=True)
    calls.configure(capture_failures=True)
    for _ in range(6):  # the last leaves its check unread
        calls.run(calls.make())
    monkeypatch.setattr(sampled_check.Reading, "error", lambda _: pytest.fail("it waited"))
    monkeypatch.setattr(router_module, "circumstances_of", lambda *_, **__: ("capturing",))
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
    known, kernel = calls.router().safety.demotions, faulty.Lossy()
    signature = calls.signature(calls.make())
    for layer, expected in (("a", ("a",)), ("a", ("a",)), (None, ()), ("b", ()), (None, ())):
        known.add(kernel, signature, "it failed", layer=layer)
        assert [demotion.layers for demotion in known.listed()] == [expected]


def test_what_the_guards_remember_is_bounded(enlist, monkeypatch):
    monkeypatch.setattr(safety, "MOST_WATCHES", 3)
    monkeypatch.setattr(guard, "MOST_GUARDS_PER_SCOPE", 3)
    monkeypatch.setattr(demotions, "MOST_DEMOTIONS", 3)
    enlist(faulty.Raises())
    for heads in range(1, 9):
        calls.run(calls.make(4, heads=heads))
    known = calls.router().safety
    kept = known.pairings_run, known._watches, calls.router().scope.guards, calls.demotions()
    assert max(map(len, kept)) == 3


@pytest.mark.parametrize(
    ("wait", "capturing", "waits"), [(True, False, 1), (True, True, 0), (False, False, 0)]
)
def test_flags_wait_for_the_gpu_only_when_asked_and_never_in_a_capture(
    monkeypatch, wait, capturing, waits
):
    table, seen = fault_flags.FaultFlags(), []
    table.lease("owner", 0, print, in_graph=False)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: capturing)
    monkeypatch.setattr(torch.cuda, "synchronize", seen.append)
    table.collect(wait)
    assert seen == [0] * waits and table.find("owner") is not None
    table.lease("another", 0, print, in_graph=False)
    assert len(seen) == waits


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


def test_a_safer_kernel_that_is_not_installed_is_not_offered(enlist):
    absent = faulty.Timed("triton", packages=("no_such_package",))
    enlist(faulty.Timed(safer="triton", spoil=lambda out, *_: out * 2), absent)
    for _ in range(2):
        calls.run(calls.make())
    assert not any("triton" in reason for row in calls.rows() for reason in row["reasons"])


def test_a_second_failure_keeps_the_first_reason():
    known, signature = calls.router().safety.demotions, calls.signature(calls.make())
    for reason in "first", "second":
        known.add(faulty.Lossy(), signature, reason)
    assert [demotion.reason for demotion in known.listed()] == ["first"]


def test_bad_offsets_that_a_kernel_meets_are_the_callers_fault(enlist):
    enlist(faulty.Raises(BadOffsets("they fall")))
    with pytest.raises(BadOffsets, match="they fall"):
        calls.run(calls.make())
    assert calls.demotions() == []


def test_a_graph_capture_never_waits_even_for_a_kernels_first_call(enlist, monkeypatch):
    enlist(faulty.Timed(bits=16))
    calls.configure(backend="sage")
    monkeypatch.setattr(router_module, "circumstances_of", lambda *_, **__: ("capturing",))
    monkeypatch.setattr(calls.router().safety, "has_run", lambda *_: True)
    monkeypatch.setattr(guard, "wait_for", lambda _: pytest.fail("it waited"))
    calls.router().host.unrecorded = lambda: pytest.fail("it paused the host's recording")
    calls.run(calls.make())
    assert calls.counts() == {"sage": 1}


def test_only_a_suspect_is_acquitted(enlist, monkeypatch):
    enlist(faulty.Lossy())
    monkeypatch.setattr(guard, "CALLS_TO_ACQUIT", 1)
    monkeypatch.setattr(calls.router().safety.crashes, "acquit", lambda *_: pytest.fail("it was"))
    for _ in range(3):
        calls.run(calls.make())
    assert calls.counts() == {"sage": 3}


@pytest.mark.parametrize(
    ("compiles", "repairable", "notices"), [(False, False, 0), (True, False, 1), (False, True, 1)]
)
def test_only_a_call_that_may_compile_explains_a_delay(enlist, compiles, repairable, notices):
    enlist(faulty.Timed(bits=16, compiles=compiles), repairable=repairable)
    texts = []
    calls.router().host.explaining_delay = lambda text: contextlib.nullcontext(texts.append(text))
    for _ in range(2):
        calls.run(calls.make())
        calls.router().invalidate()
    assert calls.counts() == {"sage": 2} and len(texts) == notices
