"""A CUDA error that costs the process bans a kernel only where it is surely the cause."""

import json
from unittest.mock import Mock

import pytest
from attention_router.runtime.calls.errors import RestartNeeded
from attention_router.runtime.guards import guard
from attention_router.runtime.routing import router as router_module
from support import calls, described, faulty, gpu_errors
from support.reasons import codes, say

CRASH = gpu_errors.of_torch("IllegalAddress")


@pytest.fixture
def waits(monkeypatch):
    """Each time that a guard waits for the GPU. An error in the list is raised there."""
    seen = []

    def wait_for(device):
        if seen and seen[-1] is CRASH:
            raise seen.pop()
        seen.append(None)

    monkeypatch.setattr(guard, "wait_for", wait_for)
    return seen


def run(times=1, length=64):
    for _ in range(times):
        calls.run(calls.make(length))


def end_node(error=None):
    calls.router().safety.after_node(calls.router().scope, error)


def test_a_crash_on_the_first_call_bans_that_shape_and_build_across_restarts(enlist, waits):
    kernel = enlist(faulty.Lossy())
    kernel.spoil = lambda out, *_: waits.append(CRASH) or out
    with pytest.raises(RestartNeeded, match=r"Restart ComfyUI\. From then on sage"):
        run()
    assert calls.notes("restart-needed")[0].severity == "error"
    del kernel.spoil
    described.restart()
    run(length=70)
    run(length=256)
    assert [row["backend"] for row in calls.rows()] == ["sdpa", "sage"]
    assert "crash.while_it_ran" in codes(calls.rows()) and len(calls.demotions()) == 1
    kernel.load = lambda: "another version"
    described.trust(described.restart(), [kernel])
    run()
    assert calls.counts() == {"sage": 1}


def test_clearing_demotions_lifts_the_ban_for_good(enlist):
    enlist(faulty.Raises(CRASH))
    with pytest.raises(RestartNeeded):
        run()
    calls.router().safety.clear_demotions()
    described.restart()
    assert calls.demotions() == []


def test_a_crash_from_before_the_call_is_not_the_kernels(enlist, waits):
    kernel = enlist(faulty.Lossy())
    waits.append(CRASH)
    with pytest.raises(RuntimeError, match="illegal memory"):
        run()
    assert kernel.calls == 0 and calls.demotions() == []


@pytest.mark.parametrize("ending", [None, CRASH], ids=["ends well", "crashes elsewhere again"])
def test_a_kernel_that_only_ran_before_a_crash_is_watched_and_then_cleared(enlist, waits, ending):
    enlist(faulty.Lossy())
    run(5)
    calls.next_prompt()
    run(5)
    assert len(waits) == 2
    end_node(CRASH)
    assert calls.notes("restart-needed")[0].fix == say("crash.watched", backends=["sage"])
    for expected_waits in (10, 2):
        waits.clear()
        described.restart()
        run(5)
        assert (calls.counts(), calls.demotions()) == ({"sage": 5}, [])
        assert len(waits) == expected_waits
        end_node(ending if expected_waits == 10 else None)
        assert ("crash.elsewhere" in codes([note.summary for note in calls.notes()])) == bool(
            ending and expected_waits == 10
        )


def test_a_watched_kernel_that_crashes_again_is_banned(enlist):
    kernel = enlist(faulty.Lossy())
    for bans in (0, 1):
        kernel.spoil = lambda out, *_: out
        run(3)
        kernel.spoil = faulty.Raises(CRASH).spoil
        with pytest.raises(RestartNeeded) as raised:
            run()
        end_node(raised.value)
        described.restart()
        assert len(calls.demotions()) == bans


def test_outside_comfyui_a_suspect_is_cleared_by_many_sound_calls(enlist, waits, monkeypatch):
    monkeypatch.setattr(guard, "CALLS_TO_ACQUIT", 3)
    enlist(faulty.Lossy())
    run()
    end_node(CRASH)
    described.restart()
    waits.clear()
    run(10)
    assert len(waits) == 6 and calls.router().safety.crashes.store.entries() == {}


def test_another_error_in_the_node_makes_no_suspect(enlist):
    enlist(faulty.Lossy())
    run()
    end_node(ValueError("a bad prompt"))
    assert calls.notes() == [] and calls.router().safety.crashes.store.entries() == {}


def test_a_suspect_is_watched_from_the_first_call_of_every_prompt(enlist, waits):
    enlist(faulty.Lossy())
    run()
    end_node(CRASH)
    waits.clear()
    run()
    assert len(waits) == 2


def test_during_graph_capture_not_even_a_suspect_is_waited_for(enlist, waits, monkeypatch):
    enlist(faulty.Timed(bits=16))
    run()
    end_node(CRASH)
    waits.clear()
    monkeypatch.setattr(router_module, "execution_mode_of", lambda *_, **__: ("capturing",))
    run(3)
    assert waits == [] and calls.counts() == {"sage": 4}


def test_a_node_that_ran_no_kernel_of_ours_blames_none(enlist):
    enlist(faulty.Lossy())
    end_node(CRASH)
    assert calls.notes() == []


def test_a_proven_crash_is_not_weakened_to_a_suspicion_as_its_node_ends(enlist):
    enlist(faulty.Raises(CRASH))
    with pytest.raises(RestartNeeded) as raised:
        run()
    end_node(RestartNeeded(f"{raised.value} {CRASH}"))
    assert len(calls.demotions()) == 1


@pytest.mark.parametrize("error", [None, ValueError("a later error, caused by the crash")])
def test_a_crash_that_surfaces_only_as_the_node_ends_is_noted(enlist, monkeypatch, error):
    enlist(faulty.Lossy())
    run()
    monkeypatch.setattr(calls.router().safety.tallies, "collect", Mock(side_effect=CRASH))
    end_node(error)
    assert calls.notes("restart-needed")[0].fix == say("crash.watched", backends=["sage"])


def test_a_spoilt_record_of_crashes_bans_nothing(enlist):
    enlist(faulty.Lossy())
    calls.router().safety.crashes.store.put("key", "text")
    run()
    assert calls.counts() == {"sage": 1} and calls.demotions() == []


CRASHED = {"batch": 1, "heads": 4, "kv_heads": 2, "q_len": 1100, "kv_len": 77}


@pytest.mark.parametrize(
    ("change", "backend"),
    [
        ({}, "sdpa"),
        ({"q_len": 1120}, "sdpa"),
        ({"q_len": 870, "kv_len": 100}, "sdpa"),
        ({"q_len": 1220}, "sage"),
        ({"kv_len": 70}, "sage"),
        ({"batch": 2}, "sage"),
        ({"heads": 2}, "sage"),
        ({"kv_heads": 4}, "sage"),
        ({"head_dim": 128}, "sage"),
        ({"dtype": "bfloat16"}, "sage"),
        ({"q_len": 70, "kv_len": 70, "kv_heads": 4, "mask": "causal"}, "sdpa"),
        ({"q_len": 70, "kv_len": 70, "kv_heads": 4}, "sage"),
    ],
    ids=str,
)
def test_a_crash_that_the_first_release_stored_bans_its_whole_class(enlist, home, change, backend):
    call = "1 x 4/2 heads of 64, 1100 x 77 tokens, float16"
    entries = [
        {"backend": "sage", "call": call, "reason": "it ran last before CUDA crashed"},
        {"backend": "sage", "call": "1 x 4 heads of 64, 64 x 64 tokens, float16, causal mask"},
        {"backend": "kitchen", "call": call.replace("1100", "1220")},
        {"backend": "sage", "call": "spoilt"},
        {"backend": "sage"},
    ]
    home.mkdir()
    (home / "crashes.json").write_text(json.dumps({"entries": dict(enumerate(entries))}))
    enlist(faulty.Lossy())
    with calls.api.use("sage"):
        calls.run(calls.make(**CRASHED | change))
    assert calls.counts() == {backend: 1}
    assert calls.demotions()[0].call == calls.signature(calls.make(**CRASHED)).as_message()


def test_of_an_error_that_a_node_wrapped_only_cudas_words_are_kept(enlist, home):
    enlist(faulty.Lossy())
    run()
    end_node(RuntimeError(f"while drawing 'my secret prompt': {CRASH}"))
    kept = str(calls.notes()) + (home / "crashes.json").read_text()
    assert "illegal memory access" in kept and "secret" not in kept


@pytest.mark.parametrize("name", ["MemoryAllocation", *gpu_errors.ORDINARY])
@pytest.mark.parametrize("api", ["CUDA", "HIP"])
def test_an_error_that_cuda_survives_falls_back_and_is_not_stored(enlist, home, name, api):
    enlist(faulty.Raises(error := gpu_errors.of_torch(name, api=api)))
    call = calls.make()
    assert calls.error(calls.run(call), call) < 0.01 and calls.counts() == {"sdpa": 1}
    end_node(error)
    assert calls.notes("restart-needed") == [] and not (home / "crashes.json").exists()


def test_a_crash_that_cublas_reports_in_its_own_words_is_still_the_kernels(enlist, waits):
    def crash(*_):
        waits.append(CRASH)
        raise RuntimeError(gpu_errors.CUBLAS_AFTER_A_CRASH)

    enlist(faulty.Lossy()).spoil = crash
    with pytest.raises(RestartNeeded):
        run()
    assert len(calls.router().safety.crashes.listed()) == 1


def stored_by(release, error):
    """Each release's entry for a crash of `run()`."""
    call = "1 x 2 heads of 64, 64 x 64 tokens, float16"
    if release == "fecad5f":
        reason = say("crash.while_it_ran", error=error)
    else:
        reason = f"CUDA crashed while it ran (RuntimeError: CUDA error: {error})"
    entry = {"backend": "sage", "call": call, "reason": reason}
    return entry if release == "9f8a404" else entry | {"proven": True}


def restart_with(kernel, entry):
    crashes = calls.router().safety.crashes
    key = crashes._key(kernel, calls.signature(calls.make())) if "proven" in entry else "old"
    crashes.store.put(key, entry)
    described.restart()


MISTAKEN = [
    ("fecad5f", "device-side assert"),
    ("622a17c", "out of memory"),
    ("9f8a404", gpu_errors.ORDINARY["NoKernelImageForDevice"]),
]


@pytest.mark.parametrize("stored", MISTAKEN)
def test_a_ban_for_torchs_closing_line_is_watched_and_then_lifted(enlist, waits, home, stored):
    restart_with(enlist(faulty.Lossy()), stored_by(*stored))
    run(3)
    assert (calls.counts(), calls.demotions(), len(waits)) == ({"sage": 3}, [], 6)
    end_node()
    assert json.loads((home / "crashes.json").read_text()) == {"format": 1, "entries": {}}


@pytest.mark.parametrize("stored", MISTAKEN)
def test_such_a_ban_returns_for_good_after_a_true_assert(enlist, stored):
    restart_with(kernel := enlist(faulty.Lossy()), stored_by(*stored))
    run(3)
    kernel.spoil = faulty.Raises(gpu_errors.of_torch("Assert")).spoil
    with pytest.raises(RestartNeeded):
        run()
    described.restart()
    run()
    end_node()
    assert calls.counts() == {"sdpa": 1} and len(calls.demotions()) == 1


@pytest.mark.parametrize(
    "stored",
    [
        ("fecad5f", "illegal memory access"),
        ("622a17c", "device-side assert triggered"),
        ("9f8a404", "misaligned address"),
    ],
)
def test_a_releases_ban_for_a_true_crash_stays(enlist, stored):
    restart_with(enlist(faulty.Lossy()), stored_by(*stored))
    run()
    assert calls.counts() == {"sdpa": 1} and len(calls.demotions()) == 1
