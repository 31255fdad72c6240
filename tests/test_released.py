"""Programs written against a release, and the files that it stored, keep working."""

import json
import shutil
from dataclasses import asdict, replace
from types import SimpleNamespace

import pytest
from attention_router.runtime.doctor import start_failures
from attention_router.runtime.guards import fingerprint
from support import calls, clocked, described, pack
from support.faulty import Raises, Timed
from support.released import RELEASES, run_program


def only(*names):
    """For what only some releases stored."""
    chosen = [release for release in RELEASES if release.name in names]
    return pytest.mark.parametrize("release", chosen, ids=lambda each: each.name, indirect=True)


@pytest.fixture(params=RELEASES, ids=lambda release: release.name)
def release(request, home):
    shutil.copytree(request.param / "home", home)
    return request.param


@pytest.mark.slow
def test_its_functions(release):
    run_program(release, "functions")


@pytest.mark.slow
def test_its_commands_which_leave_its_files_whole(release, home):
    run_program(release, "commands", pack.ROOT, next(home.glob("captures/*")))
    for file in (release / "home").glob("*.json"):
        before, after = (json.loads(path.read_text()) for path in (file, home / file.name))
        assert before.get("entries", before).items() <= after.get("entries", after).items()


@pytest.fixture
def upgraded(release, monkeypatch):
    """The machine and the backends that the release's files were written on."""
    monkeypatch.setattr(fingerprint.driver, "version", lambda: "581.15")
    monkeypatch.setattr(fingerprint.installed, "version", lambda _: "3.4.0")
    monkeypatch.setattr(fingerprint, "files", lambda *_: "absent")
    monkeypatch.setattr(fingerprint, "sys", SimpleNamespace(version_info=(3, 12, 10)))
    built = SimpleNamespace(
        __version__="2.8.0+cu128", version=SimpleNamespace(git_version="a1cb3cc")
    )
    monkeypatch.setattr(fingerprint, "torch", built)
    kernels = Timed("sage", 0.9), Timed("triton", 0.1, bits=16)  # the files say the opposite
    described.inject_times(monkeypatch)
    router = described.start(kernels)
    described.trust(router, kernels)
    return router


def test_its_settings_shapes_and_verdicts_open_without_a_finding(upgraded, release):
    settings, verdicts = (
        json.loads((release / "home" / name).read_text())
        for name in ("settings.json", "self-tests.json")
    )
    assert {"format": 1, **asdict(upgraded.settings)}.items() >= settings.items()
    assert [shape.q_len for shape in upgraded.last_run.shapes()] == [256, 64]
    assert upgraded.self_tests.store.entries().keys() >= verdicts["entries"].keys()
    assert calls.notes() == []


def test_its_record_of_a_crash_still_counts(upgraded):
    calls.configure(backend="sage")
    calls.run(calls.make(512))
    assert "CUDA crashed" in str(calls.rows()[0]["reasons"][0])


@only("622a17c", "fecad5f")
@pytest.mark.parametrize(("length", "bans"), [(128, 2), (256, 1)], ids=["suspect", "other"])
def test_its_suspect_still_runs_and_is_banned_if_it_crashes_again(upgraded, length, bans):
    calls.configure(backend="sage")
    for _ in range(3):
        calls.run(calls.make(length))
    assert calls.counts() == {"sage": 3}
    error = RuntimeError("CUDA error: an illegal memory access was encountered")
    upgraded.kernels["sage"].spoil = Raises(error).spoil
    with pytest.raises(RuntimeError, match="CUDA crashed"):
        calls.run(calls.make(length))
    described.restart()
    assert len(calls.demotions()) == bans


@only("622a17c", "fecad5f")
def test_an_offer_that_was_declined_in_it_is_not_made_again(release, home, monkeypatch):
    def offered():
        clocked.start(monkeypatch, clocked.Sage, clocked.Sparse, clocked.Int8)
        calls.configure(backend="auto", sparse_min_tokens=64, never_slower=False)
        calls.next_prompt()
        for _ in range(5):
            calls.run(calls.make(64))
        calls.router().ledger.current.note_progress()
        return [gain["id"] for gain in calls.live_report()["gains"]]

    assert offered() == []
    (home / "offers.json").unlink()
    assert offered() == ["try-sparse"]


@only("9f8a404", "622a17c")
def test_its_timings_serve_until_they_are_measured_again_which_is_once(upgraded, public):
    """It may have stored one stalled batch, and its times lack the check of every call."""
    assert calls.run(calls.make(64), public.explain).backend == "sage"
    calls.run(calls.make(64))
    assert calls.counts() == {"triton": 1}
    upgraded.kernels["sage"].calls = 0
    described.restart()
    calls.run(calls.make(64))
    assert calls.counts() == {"triton": 1} and upgraded.kernels["sage"].calls == 0


@only("9f8a404")
def test_timings_that_a_nan_spoilt_in_it_recover(upgraded):
    calls.run(calls.make(256))
    assert calls.counts() == {"triton": 1}


def test_its_benchmark_still_counts(upgraded):
    calls.configure(backend="sdpa")
    calls.run(calls.make(64))
    assert calls.live_report()["findings"][-1]["summary"].values["times"] == pytest.approx(5)


@only("fecad5f")
@pytest.mark.parametrize("length", [64, 256], ids=["benchmarked", "timed in a run"])
def test_its_timings_are_not_measured_again(upgraded, length):
    calls.run(calls.make(length))
    assert calls.counts() == {"sage": 1} and upgraded.kernels["triton"].calls == 0


@only("fecad5f")
def test_its_record_of_the_last_start_opens_whole(release, home):
    stored = json.loads((home / "last-start.json").read_text())
    assert {"format": 1, **json.loads(json.dumps(asdict(start_failures.stored())))} == stored


@only("fecad5f")
def test_the_keys_of_stored_entries_keep_their_form(upgraded, release):
    """They are digests of reprs, so a renamed class or a reordered part would lose every entry."""

    def stored(name):
        return json.loads((release / "home" / name).read_text())["entries"]

    call = calls.signature(calls.make(512))
    assert repr(call.shape_class) == "(0, 2, 2, 64, 'float16', None, 0, 18, 18)"
    kinds = {"mask": "bool"}, {"mask": "additive"}, {"causal": True}, {"varlen": True}
    kinds += ({"causal": True, "varlen": True},)
    labels = [repr(replace(call, **kind).shape_class[5]) for kind in kinds]
    assert labels == ["'bool'", "'additive'", "'causal'", "'varlen'", "'causal varlen'"]
    assert fingerprint.digest("a", (1, None)) == "28b56149a95e1c17fae4"

    parts = "Described GPU", 86, "581.15", (3, 12), "2.8.0+cu128", "a1cb3cc", "3.4.0", "absent"
    machine = fingerprint.digest(*parts)
    assert fingerprint.machine(call.device) == machine == "716e2d6d3688c5586c4d"
    sage = upgraded.kernels["sage"]
    build = fingerprint.digest(machine, "sage", "Timed", fingerprint.digest())
    assert upgraded.builds.fingerprint(sage, call.device) == build == "05333e6effb66b92e23f"

    crash = fingerprint.digest(build, (0, 2, 2, 64, "float16", None, 0, 18, 18))
    assert crash == "6f6f85ebfde9a8f4d26a" and crash in stored("crashes.json")
    assert upgraded.health.crashes.find(sage, call)
    timing = fingerprint.digest(machine, (2, 2, 64, "float16", None, 0, 16, 16, False, False))
    assert timing == "480a4b94677ad199ffbb" and timing in stored("tuning.json")
    assert upgraded.timings.of(calls.signature(calls.make(256)))
    # The second part is a digest of the kernels' code, so that new code is tested again.
    assert fingerprint.digest(build, "642292601f4edce61897") in stored("self-tests.json")
    code = fingerprint.own_code("kernels", "runtime/guards/self_test.py")
    assert upgraded.self_tests.key(sage, call.device) == fingerprint.digest(build, code)
