"""How `fastest` chooses. Timings are injected, since no test may depend on the clock."""

import contextlib
import json
from dataclasses import replace

import pytest
import torch
from attention_router.kernels import slicing
from attention_router.kernels.contract import Support
from attention_router.runtime import tools
from attention_router.runtime.calls.errors import RestartNeeded
from attention_router.runtime.calls.samples import Shape
from attention_router.runtime.guards import fingerprint
from attention_router.runtime.guards.result_check import SampledCheck
from attention_router.runtime.routing import masks, ranking, steps
from attention_router.runtime.routing.autotune import timer as racing
from support import calls, described
from support.faulty import Raises, Timed, Unwritten
from support.reasons import about, codes, say, values

FULL = torch.cuda.OutOfMemoryError("CUDA out of memory")
MASKS = Support(masks=True, causal=True, gqa=True)


@pytest.fixture
def race(enlist, monkeypatch):
    """Enlists kernels under `fastest`. A timed call takes its kernel's `seconds`, and sdpa's 1."""

    def start(*kernels):
        described.inject_times(monkeypatch)
        enlist(*kernels)
        calls.configure(backend="fastest")
        return kernels

    return start


def winner(**sizes):
    calls.next_prompt()
    call = calls.make(**sizes)
    assert calls.error(calls.run(call), call) < 0.02
    return calls.rows()[0]["backend"]


def stored_times(call=None):
    times = calls.router().timings.of(calls.signature(call or calls.make()))
    return {str(candidate): ms for candidate, ms in times.items()}


def visible_keys(call):
    return masks.MaskReader().visible_keys(call)


def test_the_quickest_wins_within_the_precision_setting(race):
    race(Timed("sage", 0.2), Timed("triton", 0.5, bits=16), Timed("sage3", 0.1, bits=4))
    assert winner() == "sage" and calls.rows()[0]["reasons"] == [say("route.fastest_by", times=5.0)]
    calls.configure(precision="exact")
    assert winner() == "triton"


@pytest.mark.parametrize(
    ("sage", "triton", "expected"), [(0.5, 0.505, "triton"), (0.5, 0.52, "sage"), (2, 0.99, "sdpa")]
)
def test_a_tie_goes_to_the_more_exact_kernel_and_then_to_torch(race, sage, triton, expected):
    race(Timed("sage", sage), Timed("triton", triton, bits=16))
    assert winner() == expected


def test_a_lossy_kernel_is_timed_with_its_check(race, monkeypatch):
    (kernel,), checks = race(Timed("sage", 2)), []
    measure = SampledCheck.measure
    monkeypatch.setattr(SampledCheck, "measure", lambda *given: checks.append(1) or measure(*given))
    assert winner() == "sdpa" and len(checks) == kernel.calls > 0


@pytest.mark.parametrize(("seconds", "expected"), [(1e-3, "triton"), (0.1, "sage")])
def test_a_lossy_kernel_is_charged_for_its_launches_which_tell_on_short_calls(
    race, monkeypatch, seconds, expected
):
    race(Timed("sage", seconds), Timed("triton", seconds * 1.3, bits=16))
    monkeypatch.setattr(described.timing, "launch_seconds", lambda *_: seconds)
    assert winner() == expected


def test_a_quick_but_wrong_kernel_gives_way_to_the_quickest_exact_one_until_cleared(race):
    kernel, *_ = race(Unwritten(), Timed("kitchen", 0.3), Timed("triton", 0.5, bits=16))
    assert (winner(), winner()) == ("sdpa", "triton")
    kernel.spoil = lambda out, *_: out
    calls.router().health.clear_demotions()
    assert winner() == "sage"


@pytest.mark.parametrize(
    "other",
    [
        {"q_len": 256, "kv_len": 64},
        {"kv_len": 256},
        {"batch": 4},
        {"heads": 4, "kv_heads": 2},
        {"kv_heads": 1},
        {"head_dim": 128},
        {"dtype": "bfloat16"},
        {"mask": "causal"},
    ],
    ids=str,
)
def test_the_winner_is_stored_for_its_class_of_shape_alone(race, other):
    _, loser = race(Timed("sage", 0.2), Timed("triton", 0.5, bits=16))
    winner()
    described.restart()
    loser.calls = 0
    assert winner(q_len=70) == "sage" and loser.calls == 0
    assert winner(**other) == "sage" and loser.calls > 0


@pytest.mark.parametrize("shape", [(1, 1, 64, 64), (1, 2, 1, 64)])
def test_each_form_of_mask_is_timed_apart(race, shape):
    (kernel,) = race(Timed("triton", 2, bits=16, support=MASKS))
    winner(mask="key_padding")
    kernel.calls = 0
    calls.run(calls.with_bias(calls.make(), torch.zeros(shape, dtype=torch.float16)))
    assert kernel.calls > 0


@pytest.mark.parametrize("change", ["name", "arch", "driver", "torch", "version", "files"])
def test_another_gpu_or_build_is_timed_again(race, monkeypatch, change):
    (kernel,) = race(Timed("sage", 0.2))
    winner()
    kernel.seconds = 2
    if change == "version":
        kernel.load = lambda: "2.3"
    elif change == "files":
        monkeypatch.setattr(fingerprint, "library", lambda _: "replaced")
    elif change == "driver":
        monkeypatch.setattr(fingerprint.driver, "version", lambda: "999.1")
    elif change == "torch":
        monkeypatch.setattr(torch, "__version__", type(torch.__version__)("9.9"))
    gpu = {"name": {"name": "Another GPU"}, "arch": {"arch": 89}}.get(change, {})
    described.trust(described.start([kernel], **gpu), [kernel])
    assert winner() == "sdpa"


def test_a_new_contender_is_scaled_in_and_changes_no_stored_time(race, monkeypatch):
    sage, triton = race(Timed("sage", 0.2), Timed("triton", 0.21, bits=16))
    assert winner() == "sage"
    described.inject_times(monkeypatch, sdpa_seconds=3)  # everything is slower today
    sage.seconds, triton.seconds, triton.calls, flash = 0.6, 0.1, 0, Timed("flash", 0.3, bits=16)
    described.trust(described.start([sage, triton, flash]), [flash])
    assert winner() == "flash" and triton.calls == 0
    times = stored_times()
    assert times == pytest.approx({"sdpa": 1000, "sage": 200, "triton": 210, "flash": 100})


def test_a_nan_in_the_first_call_costs_no_kernel_its_place(race):
    race(Timed("sage", 0.2))
    call = calls.make()
    call.v[0, 0, 0, 0] = float("nan")
    calls.run(call)
    assert winner() == "sage"


@pytest.mark.parametrize("spoilt", [None, -1.0, float("nan"), 0, "quick", True, [1]])
@pytest.mark.parametrize("name", ["sage", "sdpa"])
def test_a_spoilt_time_in_the_file_is_measured_again(race, home, spoilt, name):
    race(Timed("sage", 0.2))
    winner()
    content = json.loads((home / "tuning.json").read_text())
    next(iter(content["entries"].values()))["ms"][name] = spoilt
    (home / "tuning.json").write_text(json.dumps(content))
    described.restart()
    assert winner() == "sage" and values(calls.rows(), "route.fastest_by")[
        "times"
    ] == pytest.approx(5)


@pytest.mark.parametrize("sound_calls", [0, 1, 3], ids=["at once", "after warming", "in a round"])
def test_an_error_while_timing_demotes_that_kernel_and_never_reaches_the_user(race, sound_calls):
    kernel, _ = race(Timed("sage", 0.5), Timed("triton", 0.55, bits=16))
    kernel.spoil = lambda out, *_: out if kernel.calls <= sound_calls else 1 / 0
    assert (
        winner() == "triton" and "ZeroDivisionError" in calls.demotions()[0].reason.values["error"]
    )
    del kernel.spoil
    calls.router().health.clear_demotions()
    assert winner() == "sage"


def test_an_error_from_a_backends_look_at_the_gpu_never_reaches_the_user(race):
    kernel, _ = race(Timed("sage", 0.2), Timed("triton", 0.5, bits=16))
    kernel.device_refusals = lambda device: 1 / 0
    assert winner() == "triton"
    assert "ZeroDivisionError" in str(calls.live_report()["backends"][1]["detail"])


def test_a_crash_while_timing_bans_that_kernel(race):
    race(Raises(RuntimeError("CUDA error: misaligned address")), Timed("triton", 0.5, bits=16))
    with pytest.raises(RestartNeeded):
        winner()
    described.restart()
    assert winner() == "triton"


def test_out_of_memory_shrinks_the_sample_whose_times_are_then_not_stored(race):
    (kernel,) = race(Timed("sage", 0.2))
    kernel.spoil = lambda out, q, *_: Raises(FULL).spoil(*[q] * 4) if q.shape[1] > 2 else out
    calls.run(calls.make(heads=8))
    assert stored_times(calls.make(heads=8)).keys() == {"sdpa", "sage"}
    described.restart()
    assert stored_times(calls.make(heads=8)) == {}


def test_lasting_lack_of_memory_is_reported_and_retried_later(race, pass_time):
    kernel, _ = race(Raises(FULL), Timed("triton", 0.5, bits=16))
    assert winner() == "triton" and calls.demotions() == []
    assert "timing.out_of_memory" in codes(calls.notes("not-timed")[0].summary)
    assert calls.rows()[0]["reasons"][1] == about(
        "sage", say("timing.failed", cause=say("timing.out_of_memory"))
    )
    kernel.spoil, kernel.calls = (lambda out, *_: out), 0
    assert winner() == "triton" and kernel.calls == 0
    pass_time(6)
    calls.run(calls.make())
    assert calls.counts() == {"triton": 1, "sage": 1} and calls.notes() == []


def test_timing_is_unrecorded_shows_progress_and_can_be_cancelled(race):
    race(Timed("sage", 0.2))
    host, shown = calls.router().host, []
    cancel = type("InterruptProcessingException", (Exception,), {})

    def cancel_after_progress():
        if len(shown) > 1:
            raise cancel

    host.show_progress, host.raise_if_cancelled = shown.append, cancel_after_progress
    host.unrecorded = lambda: contextlib.nullcontext(shown.append("paused"))
    with pytest.raises(cancel):
        winner()
    assert shown[0] == "paused" and shown[-1] == ""
    assert values(shown, "progress.timing").items() >= {("backend", "sdpa"), ("total", 2)}
    assert calls.router().timings.store.entries() == {} and calls.demotions() == []


def test_explain_and_graph_capture_time_nothing(race, public, monkeypatch):
    (kernel,) = race(Timed("triton", 0.2, bits=16))
    route = calls.run(calls.make(), public.explain)
    assert route.backend == "fastest" and "not been timed" in route.reasons[0]
    calls.router().health.record(kernel, calls.signature(calls.make())).has_run = True
    described.in_mode(monkeypatch, "capturing")
    assert winner() == "sdpa" and kernel.calls == 0


def test_a_kernel_that_is_slow_on_new_lengths_gets_a_few_and_earns_more(race):
    race(Timed("cudnn", 0.2, bits=16, slow_on_new_lengths=True))
    for keys in range(100, 110):
        calls.run(calls.make(8, keys))
    assert calls.counts() == {"cudnn": steps.FREE_LENGTHS, "sdpa": 10 - steps.FREE_LENGTHS}
    calls.router().invalidate()
    for keys in [100] * steps.CALLS_PER_LENGTH + [110, 111]:
        calls.run(calls.make(8, keys))
    assert calls.counts()["sdpa"] == 11 - steps.FREE_LENGTHS


@pytest.mark.parametrize(
    ("mask", "share", "expected"),
    [
        ("key_padding", 1, (2, 8, 4, 64)),
        ("key_padding", 1 / 4, (1, 4, 2, 64)),
        ("causal_additive", 1 / 16, (1, 2, 1, 32)),
        ("causal", 1 / 16, (1, 2, 1, 64)),
    ],
)
def test_a_large_call_is_timed_on_a_part_of_it(race, monkeypatch, mask, share, expected):
    (kernel,) = race(Timed("triton", 2, bits=16, support=MASKS))
    call, seen = calls.make(batch=2, heads=8, kv_heads=4, mask=mask), set()
    monkeypatch.setattr(racing, "FEWEST_ROWS", 1)
    monkeypatch.setattr(racing, "FLOPS_PER_PROCESSOR", calls.signature(call).flops * share / 28)
    kernel.spoil = lambda out, q, k, v: seen.add((*q.shape[:2], k.shape[1], q.shape[2])) or out
    calls.run(call)
    assert seen == {expected} and calls.demotions() == []


def test_a_key_mask_is_removed_for_a_quicker_kernel_and_read_anew_on_each_call(race, monkeypatch):
    race(Timed("sage", 0.2, support=Support()), Timed("triton", 0.5, bits=16, support=MASKS))
    assert winner(q_len=64, kv_len=256, batch=2, mask="key_padding") == "triton"  # too small
    monkeypatch.setattr(ranking, "UNMASK_FROM_FLOPS", 0)
    calls.next_prompt()
    call = calls.make(64, 256, batch=2, mask="key_padding")
    for edit in (
        lambda m: m,
        lambda m: m[1, ..., 5:9].fill_(float("-inf")),
        torch.Tensor.zero_,
        torch.Tensor.normal_,
    ):
        edit(call.mask.tensor)
        assert calls.error(calls.run(call), call) < 1e-3
    assert calls.counts() == {"sage": 3, "triton": 1}


def test_cudnn_is_also_timed_without_the_mask(race, monkeypatch):
    race(Timed("cudnn", 0.5, bits=16, support=MASKS))
    monkeypatch.setattr(ranking, "UNMASK_FROM_FLOPS", 0)
    call = calls.make(64, 256, mask="key_padding")
    calls.run(call)
    assert {"cudnn", "cudnn unmasked"} <= stored_times(call).keys()


def test_the_last_masks_keys_serve_only_while_it_stays_the_same_and_holds_no_gpu_memory():
    call, last = calls.make(6, mask="key_padding"), masks.MaskReader()
    first = last.visible_keys(call)
    assert first == [slice(0, 3)] and last.visible_keys(call) is first
    call.mask.tensor[..., 3] = 0
    assert last.visible_keys(call) == [slice(0, 4)]
    call.mask.tensor[..., 1] = float("-inf")
    assert last.visible_keys(call)[0].tolist() == [0, 2, 3]
    assert last._last[1].kept == [slice(0, 4)]


@pytest.mark.parametrize(
    ("mask", "kept"),
    [
        (torch.ones(4, 6, dtype=torch.bool), [slice(0, 6)]),
        (torch.tensor([[0, 0, 0, 0, -1e9, float("-inf")]]), [slice(0, 4)]),
        (torch.ones(6, 6, dtype=torch.bool).tril(), None),
        (torch.tensor([[0, 0, 0, 0, 0, -5.0]]), None),
        (torch.zeros(1, 6, dtype=torch.bool), None),
    ],
)
def test_only_masks_that_hide_whole_keys_are_removed(mask, kept):
    assert visible_keys(calls.with_bias(calls.make(6), mask)) == kept


@pytest.mark.parametrize("shape", [(1, 3, 1, 3), (1, 1, 3, 3)], ids=["head", "row"])
def test_a_mask_stays_if_it_hides_a_key_from_a_middle_head_or_row_alone(shape):
    mask = torch.ones(3, 3, dtype=torch.bool)
    mask[1, 2] = False
    assert visible_keys(calls.with_bias(calls.make(3, heads=3), mask.view(shape))) is None


def test_a_large_batch_loses_its_mask_only_if_all_its_items_hide_the_same_keys():
    batch = masks.MOST_ITEMS + 1
    mask = (torch.arange(6) < 4).repeat(batch, 1, 1, 1)
    call = calls.with_bias(calls.make(6, batch=batch), mask)
    assert visible_keys(call) == [slice(0, 4)]
    mask[1, ..., 3] = False
    assert visible_keys(call) is None


@pytest.mark.parametrize("sizes", [{"heads": 12}, {"heads": 8, "kv_heads": 4, "batch": 3}])
def test_head_slices_give_the_whole_result(sizes):
    call, seen = calls.make(dtype="float32", **sizes), []
    call = calls.with_bias(call, torch.randn(*call.q.shape[:2], 1, 64))

    def attend(part):
        seen.append(part.q.numel())
        return calls.reference.in_float64(part, torch.arange(64)).float()

    assert (
        calls.error(slicing.in_head_slices(attend, slicing.Slicing(1.5, 3.0, 0, 0), call), call)
        < 1e-6
    )
    assert max(seen[1:]) <= call.q.numel() / 9 and sum(seen) == call.q.numel()


def test_the_report_says_when_fastest_would_be_clearly_quicker(race):
    race(Timed("sage", 0.5), Timed("triton", 0.25, bits=16))
    calls.configure(backend="sage")
    calls.run(calls.make())
    router, ticks, shape = calls.router(), [], Shape("", 1, 2, 2, 64, 64, 64)
    assert calls.live_report()["findings"] == []
    content = tools.benchmark(
        router, [shape], torch.device("cpu"), lambda *tick: ticks.append(tick)
    )
    assert [result["ms"] for result in content["shapes"][0]["results"]] == [1000, 500, 250, 250]
    assert ticks[-1] == (4, 4) and calls.counts() == {"sage": 1}
    assert "2.0 times as fast" in str(calls.live_report()["findings"][0]["summary"])
    huge = replace(shape, q_len=10**6, kv_len=10**6)
    (shrunk,) = tools.benchmark(router, [huge], torch.device("cpu"), lambda *_: None)["shapes"]
    assert values(shrunk["call"], "shape.tokens") == {"count": 256}
    assert [each["heading"].code for each in (shrunk, *content["shapes"])] == [
        "timing.heading_on_cpu",
        "timing.heading",
    ]


def test_two_gpus_keep_their_own_timings_side_by_side(race):
    (kernel,) = race(Timed("sage", 0.2))
    winner()
    described.trust(described.start([kernel], name="Another GPU"), [kernel])
    winner()
    described.start([kernel])
    kernel.seconds = 2
    assert winner() == "sage"


@pytest.mark.parametrize(
    ("seconds", "limit", "runs"), [(0.95, 3.0, 7), (0.2, 3.0, 5), (0.95, -1, 5)]
)
def test_a_race_ends_early_once_it_is_decided_or_out_of_time(
    race, monkeypatch, seconds, limit, runs
):
    (kernel,) = race(Timed("triton", seconds, bits=16))
    monkeypatch.setattr(racing, "TIME_LIMIT", limit)
    assert winner() == "triton" and kernel.calls == runs + 1


def test_the_first_run_which_may_compile_is_not_counted(race):
    (kernel,) = race(Timed("triton", 0.2, bits=16))
    kernel.spoil = lambda out, *_: (
        setattr(kernel, "seconds", 0.2 if kernel.calls > 2 else 1.2) or out
    )
    winner()
    assert stored_times()["triton"] == 200


def test_a_contender_without_its_mask_is_timed_without_it(race, monkeypatch):
    monkeypatch.setattr(ranking, "UNMASK_FROM_FLOPS", 0)
    (kernel,), keys = race(Timed("sage", 2)), set()
    kernel.spoil = lambda out, q, k, v: keys.add(k.shape[2]) or out
    assert winner(mask="key_padding") == "sdpa" and keys == {32}


def test_a_nan_on_the_sample_or_an_error_from_torch_is_passing_trouble(race, monkeypatch):
    (kernel,) = race(Timed("sage", 0.2))
    kernel.spoil = lambda out, *_: out * float("nan")
    assert winner() == "sdpa" and calls.demotions() == [] and calls.notes("not-timed")
    monkeypatch.setattr(racing, "_with_random_inputs", lambda call: 1 / 0)
    assert winner(q_len=256) == "sdpa" and calls.demotions() == []
    assert "ZeroDivisionError" in calls.notes("not-timed")[1].summary.values["cause"]


def test_a_route_to_torch_that_trouble_forced_is_also_planned_again(race, pass_time):
    (kernel,) = race(Raises(FULL))
    assert winner() == "sdpa"
    kernel.spoil = lambda out, *_: out
    pass_time(6)
    calls.run(calls.make())
    assert calls.counts() == {"sdpa": 1, "sage": 1}


def test_segments_are_timed_on_all_their_rows(monkeypatch):
    described.start([])
    monkeypatch.setattr(racing, "FEWEST_ROWS", 1)
    call = calls.samples.random_varlen(Shape("", 1, 2, 2, 0, 0, 64), [9, 40], "cpu")
    assert racing.part_for_timing(call, calls.signature(call), 0.01).q.shape == (1, 1, 49, 64)


def stalling(kernel, stalls):
    """On these of its runs, by number, it takes that many seconds more."""
    usual = kernel.seconds
    kernel.spoil = lambda out, *_: setattr(kernel, "seconds", usual + stalls(kernel.calls)) or out


@pytest.mark.parametrize("first", range(1, 7))
@pytest.mark.parametrize("length", [1, 2])
def test_no_stall_costs_the_quickest_its_place(race, first, length):
    kitchen, _ = race(Timed("kitchen", 0.35), Timed("cudnn", 0.6, bits=16))
    stalling(kitchen, lambda run: 0.9 * (first <= run < first + length))
    assert winner() == "kitchen"
    described.restart()
    assert stored_times()["kitchen"] == 350


def test_times_that_never_settle_serve_until_a_restart_and_are_not_stored(race):
    kitchen, _ = race(Timed("kitchen", 0.35), Timed("cudnn", 0.6, bits=16))
    stalling(kitchen, lambda run: 1.2**run)
    assert winner() == winner() == "cudnn" and kitchen.calls == 1 + racing.MOST_BATCHES
    del kitchen.spoil
    kitchen.seconds = 0.35
    described.restart()
    assert winner() == "kitchen"


def test_times_beside_a_running_self_test_are_not_stored(race, monkeypatch):
    race(Timed("sage", 0.2))
    monkeypatch.setattr(calls.router().self_tests, "is_testing", lambda: True)
    assert winner() == "sage" and calls.router().timings.store.entries() == {}


@pytest.mark.parametrize("has_dynamic_vram", [True, False])
def test_on_a_full_card_the_sample_still_fills_it_and_is_stored_only_if_vram_is_dynamic(
    race, monkeypatch, has_dynamic_vram
):
    (kernel,), heads = race(Timed("triton", 2, bits=16)), set()
    monkeypatch.setattr(racing, "_free_bytes", lambda _: 0)
    calls.router().host.makes_room = lambda: has_dynamic_vram
    kernel.spoil = lambda out, q, *_: heads.add(q.shape[1]) or out
    winner(heads=24)
    assert heads == {24} and len(calls.router().timings.store.entries()) == has_dynamic_vram


@pytest.mark.parametrize("has_dynamic_vram", [False, True])
def test_the_sample_of_a_long_video_is_within_the_calls_own_peak(
    race, monkeypatch, has_dynamic_vram
):
    (kernel,), heads = race(Timed("triton", 2, bits=16)), set()
    monkeypatch.setattr(racing, "AMPLE_MEMORY", 1)
    calls.router().host.makes_room = lambda: has_dynamic_vram
    kernel.spoil = lambda out, q, *_: heads.add(q.shape[1]) or out
    winner(heads=40)
    assert heads == {6}


def test_the_benchmark_replaces_stored_times_and_serves_either_kind_of_mask(race, home):
    (kernel,) = race(Timed("triton", 2, bits=16, support=MASKS))
    call = calls.with_bias(calls.make(), (torch.arange(64) < 40)[None])
    calls.run(call)
    kernel.seconds, shape = 0.5, Shape("", 1, 2, 2, 64, 64, 64, mask="key_padding")
    tools.benchmark(calls.router(), [shape], torch.device("cpu"), lambda *_: None)
    calls.run(call)
    assert calls.counts() == {"sdpa": 1, "triton": 1} and not (home / "benchmarks.json").exists()
