"""The self-test's real child process: field cases 8, 9 and 14."""

import pytest
import torch
from attention_router.runtime.calls import describe as signature
from attention_router.runtime.guards import fingerprint as identity
from attention_router.runtime.guards import verdicts as backends
from support import calls, faulty


def verdict_on(kernel):
    return backends.verdict(kernel, signature.describe_device(torch.device("cpu")), wait=False)


@pytest.mark.parametrize(
    ("kernel", "cause"),
    [
        (faulty.Unwritten, "its error is"),
        (faulty.Aborts, "its process"),
        (faulty.Raises, "no kernel image"),
        (faulty.Hangs, "did not finish within 20 seconds"),
    ],
)
def test_a_bad_build_is_found_and_never_routed_to(enlist, monkeypatch, kernel, cause):
    monkeypatch.setattr(backends, "TIME_LIMIT", 20 if kernel is faulty.Hangs else 120)
    kernel, call = enlist(kernel(), trusted=False), calls.make()
    assert torch.equal(calls.run(call), calls.run(call, calls.NATIVE)) and kernel.calls == 0
    assert verdict_on(kernel).state == "broken" and cause in verdict_on(kernel).detail


def test_the_verdict_is_cached_by_the_identity_of_the_build(
    enlist, restart, monkeypatch, describe_cpu_as
):
    kernel, call = enlist(faulty.Lossy(), trusted=False), calls.make()
    first = calls.run(call)
    restart()
    assert verdict_on(kernel).state == "working" and torch.equal(calls.run(call), first)
    describe_cpu_as(arch=89)
    assert verdict_on(kernel) is None


def test_replacing_a_packages_files_changes_its_identity(tmp_path):
    (tmp_path / "_fused.pyd").write_bytes(b"one build")
    before = identity._files(tmp_path)
    (tmp_path / "_fused.pyd").write_bytes(b"another build")
    identity._files.cache_clear()
    assert identity._files(tmp_path) != before


def test_a_build_that_alters_k_gets_copies(enlist):
    enlist(faulty.CentresKInPlace(), trusted=False)
    call = calls.make()
    before = call.k.clone()
    calls.run(call)
    assert calls.counts() == {"sage": 1} and torch.equal(call.k, before)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU tests run the real Sage instead")
def test_the_real_sage_1_gets_only_calls_that_it_computes_correctly(enlist, router):
    pytest.importorskip("triton", minversion="3.8")
    from support.interpreter import InterpretedSage

    kernel = enlist(InterpretedSage(), trusted=False)
    aliased = calls.make(128)
    cases = [aliased._replace(k=aliased.q.add_(1)), calls.make(64)._replace(scale=0.03)]
    cases += [calls.make(64, keys) for keys in (16, 77, 257)]
    routes = []
    for call in cases:
        before = call.k.clone()
        routes.append(calls.run(call, router.explain).backend)
        assert calls.error(calls.run(call), call) < 0.05 and torch.equal(call.k, before)
    assert routes == ["sage", "sage", "sdpa", "sdpa", "sdpa"] and calls.counts()["sage"] == 2
    assert "weighs key padding" in verdict_on(kernel).detail
