"""The self-test's real child process."""

import json
import sys

import pytest
import torch
from attention_router.runtime import api
from attention_router.runtime.guards import self_test_cache
from attention_router.runtime.system import process
from support import calls, described, faulty
from support.reasons import codes

pytestmark = pytest.mark.slow


def verdict_on(kernel):
    router = calls.router()
    return router.self_tests.known(kernel, router.hardware.main_device())


def finish_retries():
    for thread, _ in list(calls.router().self_tests._awaited.values()):
        thread.join()


@pytest.fixture
def children(monkeypatch):
    """The names of the kernels that each child process was given."""
    started, run_job = [], process.run_job

    def spy(name, job, *args, **kwargs):
        started.append([adapter for _, adapter in job["kernels"]])
        return run_job(name, job, *args, **kwargs)

    monkeypatch.setattr(process, "run_job", spy)
    return started


@pytest.mark.parametrize(
    ("kernel", "cause", "lasts"),
    [
        (faulty.Unwritten, "self_test.too_wrong", True),
        (faulty.Aborts, "self_test.process", True),
        (faulty.Raises, "failure.raised", False),
    ],
)
def test_a_bad_build_is_found_and_never_routed_to(enlist, kernel, cause, lasts):
    kernel, call = enlist(kernel(), trusted=False), calls.make()
    assert torch.equal(calls.run(call), calls.exact(call)) and kernel.calls == 0
    assert verdict_on(kernel).state == "broken" and verdict_on(kernel).detail.code == cause
    assert calls.live_report()["findings"][0]["id"] == "self-test:sage"
    described.restart()
    assert (verdict_on(kernel) is not None) == lasts


def test_the_verdict_is_kept_for_this_gpu_and_build(enlist, children):
    kernel, call = enlist(faulty.CentresKInPlace(), trusted=False), calls.make()
    first = calls.run(call)
    described.restart()
    assert torch.equal(calls.run(call), first) and len(children) == 1
    assert calls.counts() == {"sage": 1} and not verdict_on(kernel).traits.keeps_inputs
    described.start([kernel], arch=89)
    assert verdict_on(kernel) is None


def test_backends_share_a_child_and_a_crash_is_laid_on_the_one_that_crashes_alone(enlist, children):
    aborts = faulty.Aborts()
    aborts.name = "flash"
    kernels = (faulty.Poisons(), faulty.Second(), aborts, faulty.Third())
    enlist(*kernels, trusted=False)
    api.current().reporter.self_test_all()
    assert [verdict_on(k).state for k in kernels] == ["working", "working", "broken", "working"]
    assert [names[0] for names in children] == ["Poisons", "Second", "Aborts", "Third"]
    assert len(children[0]) == 4


def test_out_of_memory_is_reported_and_retried_in_the_background(
    enlist, monkeypatch, tmp_path, pass_time, children
):
    monkeypatch.setenv("FULL_GPU", str(flag := tmp_path / "full"))
    flag.touch()
    enlist(faulty.StarvedWhileFlagged(), trusted=False)
    calls.run(calls.make())
    report = calls.live_report()
    assert (report["backends"][1]["state"], report["backends"][1]["usable"]) == (
        "unverified",
        False,
    )
    assert report["findings"][0]["id"] == "self-test:sage"
    flag.unlink()
    calls.next_prompt()
    calls.run(calls.make())
    assert len(children) == 1
    pass_time(61)
    calls.run(calls.make())
    finish_retries()
    calls.run(calls.make())
    assert calls.counts() == {"sdpa": 2, "sage": 1} and calls.live_report()["findings"] == []


def test_a_time_out_is_retried_and_after_two_no_prompt_waits_for_it(enlist, monkeypatch):
    monkeypatch.setattr(self_test_cache, "TIME_LIMIT", 0.1)
    kernel = enlist(faulty.Lossy(), trusted=False)
    for waits_again in (True, False):
        calls.run(calls.make())
        assert "did not finish within" in str(verdict_on(kernel).detail)
        described.restart()
        assert (verdict_on(kernel) is None) == waits_again
    monkeypatch.setattr(self_test_cache, "TIME_LIMIT", 120)
    calls.run(calls.make())
    finish_retries()
    calls.run(calls.make())
    assert calls.counts() == {"sdpa": 1, "sage": 1}


def test_a_kernel_that_hangs_is_ended(enlist, monkeypatch):
    run_job = process.run_job

    def impatient_once_started(name, job, limit, listener):
        def listen(answers):
            if answers:
                raise TimeoutError

        return run_job(
            name, job, limit, listener=lambda answers: (listener(answers), listen(answers))
        )

    monkeypatch.setattr(process, "run_job", impatient_once_started)
    kernel = enlist(faulty.Hangs(), trusted=False)
    calls.run(calls.make())
    assert verdict_on(kernel).state == "unverified" and calls.counts() == {"sdpa": 1}


@pytest.mark.parametrize("tested_before", [True, False])
def test_a_backend_reinstalled_under_a_running_process_asks_for_a_restart(
    enlist, tmp_path, monkeypatch, home, tested_before
):
    (tmp_path / "site").mkdir()
    (library := tmp_path / "site" / "some_kernels.py").write_text("# one build")
    monkeypatch.setattr(sys, "path", [str(library.parent), *sys.path])
    kernel = faulty.Lossy()
    kernel.packages = ("some_kernels",)
    enlist(kernel, trusted=tested_before)
    calls.live_report()
    library.write_text("# another build")
    if tested_before:
        api.current().reporter.test_everything_again()
    calls.run(calls.make())
    assert kernel.calls == 0 and calls.notes("restart-to-load")[0].fix.code == "guard.replaced.fix"
    stored = home / "self-tests.json"
    assert not stored.exists() or json.loads(stored.read_text())["entries"] == {}
    described.restart()
    assert verdict_on(kernel) is None


def test_explain_starts_nothing_and_writes_nothing(enlist, public, children, home):
    enlist(faulty.Lossy(), trusted=False)
    before = sorted(home.iterdir())
    route = calls.run(calls.make(), public.explain)
    assert route.backend == "sage" and "yet to pass its self-test" in route.reasons[-1]
    assert children == [] and sorted(home.iterdir()) == before and calls.rows() == []


@pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU tests run the real Sage instead")
def test_the_real_sage_1_gets_only_calls_that_it_computes_correctly(enlist):
    pytest.importorskip("triton", minversion="3.8")
    from support.interpreter import InterpretedSage

    kernel = enlist(InterpretedSage(), trusted=False)
    aliased = calls.make(128)
    cases = [aliased.replace(k=aliased.q.add_(1)), calls.make(64).replace(scale=0.03)]
    cases += [calls.make(64, keys) for keys in (16, 77, 257)]
    for call in cases:
        before = call.k.clone()
        assert calls.error(calls.run(call), call) < 0.05 and torch.equal(call.k, before)
    assert calls.counts() == {"sage": 2, "sdpa": 3}
    assert "self_test.weighs_padding" in codes(verdict_on(kernel).detail)
