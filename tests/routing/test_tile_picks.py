"""Each card's choice among the candidate tiles. The child is real, and the times are set."""

import json

import pytest
import torch
from attention_router.kernels.tile_picks import picks
from attention_router.runtime.routing.autotune import tiles
from support import calls, faulty


@pytest.fixture
def tuner(enlist):
    def with_kernel(kernel):
        enlist(kernel)
        router = calls.router()
        router.self_tests.may_precompile = True
        return tiles.TileTuner(router, router.hardware.main_device())

    yield with_kernel
    picks.clear()


def stored():
    entries = json.loads(calls.router().timings.store.path.read_text())["entries"].values()
    return {entry["tiles_of"]: entry["pick"] for entry in entries}


def test_the_quickest_with_the_same_bits_is_stored_and_a_crash_is_not_tried_again(tuner):
    first = tuner(faulty.Tiled())
    first.time_the_rest()
    assert stored() == {"second": 1, "third, with other bits": 0, "crashing": 0}
    picks.clear()
    assert first.use_stored() == [] and picks["second", 0] == 1


def test_a_prompt_ends_the_timing_and_leaves_it_for_the_next_start(tuner, monkeypatch):
    first, run_job = tuner(faulty.Tiled()), tiles.process.run_job

    def as_a_prompt_starts(*given, **more):
        calls.next_prompt()
        return run_job(*given, **more)

    monkeypatch.setattr(tiles.process, "run_job", as_a_prompt_starts)
    first.time_the_rest()
    assert len(first.use_stored()) == 3 and not picks


@pytest.mark.parametrize("pick", [3, -1, "1", True, None])
def test_a_stored_pick_that_is_no_candidate_is_timed_again(tuner, pick):
    first = tuner(faulty.Tiled())
    calls.router().timings.store.put(first._key("second"), {"pick": pick})
    assert "second" in first.use_stored() and not picks


@pytest.mark.usefixtures("runs_triton")
def test_a_pick_reaches_each_kernel_for_the_calls_that_were_timed_and_no_others(monkeypatch):
    from attention_router.kernels import triton_kernels
    from attention_router.kernels.call import Sparsity
    from attention_router.kernels.triton_kernels import exact, int8, sparse

    used, chip = [], triton_kernels.Chip(86, 28)
    for module in exact, int8, sparse:
        monkeypatch.setattr(module, "bind", lambda _, __, given, *___: used.append(given) or 1 / 0)
    monkeypatch.setattr(
        sparse._Sparse, "_bind_pooling", lambda x, _: sparse.bind(0, 0, x.packer.tiles)
    )
    for module in triton_kernels, triton_kernels.tiles:
        monkeypatch.setattr(module, "chip_of", lambda _: chip)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    runs = {
        "exact": triton_kernels.attend,
        "int8 int8": lambda call: int8.attend(call, "int8"),
        "sparse int8": lambda call: sparse.attend(call, Sparsity(0.5, "int8")),
    }
    for job, run in runs.items():
        monkeypatch.setitem(picks, (job, 0 if device == "cuda" else -1), 2)
        for head_dim in 128, 96:
            with pytest.raises(ZeroDivisionError):
                run(calls.make(200, head_dim=head_dim, device=device))
    assert [each.warps for each in used] == [8, 4] * 3
