"""How `fastest` chooses. Timings are injected, since no test may depend on the clock."""

import pytest
import torch
from attention_router.kernels import slicing
from attention_router.kernels.base import Support
from attention_router.runtime.calls import timing
from attention_router.runtime.calls.samples import Shape
from attention_router.runtime.guards import demotions
from attention_router.runtime.routing import ledger, planner, tuner
from attention_router.runtime.routing import unmasking as masks
from attention_router.runtime.system import settings
from attention_router.runtime.system.host import HOST
from attention_router.runtime.tools import bench
from support import calls
from support.faulty import Timed, Unwritten


@pytest.fixture
def race(enlist, monkeypatch):
    """Enlists kernels under `fastest`. A timed call takes its kernel's `seconds`, and sdpa's 1."""

    def start(*kernels):
        def seconds_per_call(run, device, repeats):
            before = [kernel.calls for kernel in kernels]
            run()
            ran = [k for k, count in zip(kernels, before, strict=True) if k.calls > count]
            return getattr(ran[0], "seconds", 1e-6) if ran else 1.0

        monkeypatch.setattr(timing, "seconds_per_call", seconds_per_call)
        enlist(*kernels)
        settings.save({"backend": "fastest"})
        return kernels

    return start


def winner(**sizes):
    ledger.clear()
    call = calls.make(**sizes)
    assert calls.error(calls.run(call), call) < 0.02
    return calls.rows()[0]["backend"]


def test_the_quickest_wins_within_the_precision_setting(race):
    race(Timed("sage", 0.2), Timed("triton", 0.5, bits=16), Timed("sage3", 0.1, bits=4))
    assert winner() == "sage"
    settings.save({"precision": "exact"})
    assert winner() == "triton"


def test_a_tie_goes_to_the_more_exact_kernel(race):
    race(Timed("sage", 0.5), Timed("triton", 0.505, bits=16))
    assert winner() == "triton"


def test_a_quick_but_wrong_kernel_is_rejected(race):
    race(Unwritten(), Timed("triton", 0.5, bits=16))
    assert winner() == "triton"


def test_the_winner_is_stored_for_the_class_of_shape_and_the_gpu(race, restart, describe_cpu_as):
    _, loser = race(Timed("sage", 0.2), Timed("triton", 0.5, bits=16))
    winner()
    restart()
    loser.calls = 0
    assert winner(q_len=70) == "sage" and loser.calls == 0
    assert winner(q_len=256) == "sage" and loser.calls > 0


def test_a_demoted_winner_gives_way_to_the_runner_up(race):
    quick, _ = race(Timed("sage", 0.2), Timed("triton", 0.5, bits=16))
    winner()
    demotions.demote(quick, ledger.current().rows()[0].call, "it failed", by_data=True)
    assert winner() == "triton"


def test_tuning_shows_progress_and_can_be_cancelled(race):
    race(Timed("sage", 0.2))
    shown = []

    def cancel_after_progress():
        if shown:
            raise KeyboardInterrupt

    HOST.show_progress, HOST.raise_if_cancelled = shown.append, cancel_after_progress
    with pytest.raises(KeyboardInterrupt):
        winner()
    assert shown[0].startswith("Timing sdpa (1 of 2)") and tuner.TIMINGS.entries() == {}


def test_explain_times_nothing(race, router):
    (kernel,) = race(Timed("sage", 0.2))
    assert (
        "not been timed" in calls.run(calls.make(), router.explain).reasons[0] and kernel.calls == 0
    )


def test_a_kernel_that_plans_per_shape_is_dropped_when_lengths_keep_changing(race):
    race(Timed("cudnn", 0.2, bits=16, plans_per_shape=True))
    for keys in range(1000, 1030):
        calls.run(calls.make(64, keys))
    assert calls.counts() == {"cudnn": planner.FREE_PLANS, "sdpa": 30 - planner.FREE_PLANS}


def test_a_large_call_is_timed_on_a_part_of_it(monkeypatch):
    from attention_router.runtime.calls.describe import describe

    call = calls.make(batch=2, heads=8, kv_heads=4, mask="key_padding")
    monkeypatch.setattr(tuner, "MOST_FLOPS", describe(call).flops / 4)
    part = describe(tuner.bounded(call, describe(call)))
    assert (part.batch, part.heads, part.kv_heads, part.irregular) == (1, 4, 2, ())


def test_a_key_mask_is_removed_for_a_quicker_kernel_and_read_anew_on_each_call(race, monkeypatch):
    monkeypatch.setattr(planner, "UNMASK_FROM_FLOPS", 0)
    race(
        Timed("sage", 0.2, support=Support()),
        Timed("triton", 0.5, bits=16, support=Support(masks=True)),
    )
    call = calls.make(64, 256, batch=2, mask="key_padding")
    for edit in (
        lambda m: m,
        lambda m: m[1, ..., 5:9].fill_(float("-inf")),
        torch.Tensor.zero_,
        torch.Tensor.normal_,
    ):
        edit(call.mask)
        assert calls.error(calls.run(call), call) < 1e-3
    assert calls.counts() == {"sage": 3, "triton": 1}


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
    assert masks.visible_keys(mask, 6) == kept


@pytest.mark.parametrize("sizes", [{"heads": 12}, {"heads": 8, "kv_heads": 4, "batch": 3}])
def test_head_slices_give_the_whole_result(monkeypatch, sizes):
    monkeypatch.setattr(slicing, "UNSLICED_LIMIT", 0)
    monkeypatch.setattr(slicing, "SMALLEST_BUDGET", 0)
    call, seen = calls.make(dtype="float32", **sizes), []

    def attend(q, k, v):
        seen.append(q.numel())
        return calls.reference.in_float64(call._replace(q=q, k=k, v=v), torch.arange(64)).float()

    assert calls.error(slicing.in_head_slices(attend, *call[:3]), call) < 1e-6
    assert max(seen) <= call.q.numel() / 9 and sum(seen) == call.q.numel()


def test_the_report_says_when_fastest_would_be_clearly_quicker(race, monkeypatch):
    race(Timed("sage", 0.5), Timed("triton", 0.25, bits=16))
    settings.save({"backend": "auto"})
    calls.run(calls.make())
    assert list(bench.advice(ledger.current().rows())) == []
    monkeypatch.setattr(bench, "contestants", lambda device: ["sdpa", "sage", "triton"])
    ticks = []
    content = bench.run(
        [Shape("", 1, 2, 2, 64, 64, 64)], torch.device("cpu"), lambda *tick: ticks.append(tick)
    )
    assert [result["ms"] for result in content["shapes"][0]["results"]] == [1000, 500, 250, 250]
    assert ticks[-1] == (4, 4) and calls.counts() == {"sage": 1}
    assert "2.0 times as fast" in next(bench.advice(ledger.current().rows())).summary
