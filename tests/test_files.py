"""settings.json, the caches and captured calls."""

import json
import threading

import pytest
import torch
from attention_router.runtime.guards import failure_dump as capture
from attention_router.runtime.system import settings, storage
from attention_router.runtime.system.settings import Settings
from attention_router.runtime.tools import replay
from support import calls, faulty, pack

CLEAN = (
    '{\n  "format": 1,\n  "backend": "fastest",\n  "sage_min_tokens": 2048,\n  "guards": false\n}\n'
)
EXPECTED = Settings(backend="fastest", sage_min_tokens=2048, guards=False)


def written(home, content):
    home.mkdir(exist_ok=True)
    (home / "settings.json").write_bytes(content)
    return settings.refresh()


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("utf-16-be"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.upper().encode(),
        CLEAN.replace("2048", '" 2048 "').replace("false", '"Off"').encode(),
    ],
)
def test_other_spellings_read_as_the_clean_file(home, content):
    assert written(home, content) == EXPECTED and calls.notes() == []


@pytest.mark.parametrize(
    ("content", "named"),
    [
        (b'{"backend": "quick"}', "backend is 'quick'"),
        (b'{"sage_min_tokens": -1}', "sage_min_tokens is -1"),
        (b'{"sage_min_tokens": true}', "sage_min_tokens is True"),
        (b'{"bakend": "sage"}', "'bakend' is not a setting"),
        (b'{"backend": "sage",', "not valid JSON"),
        (b"\x80\x81\x82\x83", "neither UTF-8 nor UTF-16"),
        (b"[" * 60000, "not valid JSON"),
        (b'{"format": 2, "backend": "sage"}', "its format is 2"),
        (b" " * 70000, "larger than the limit of 64 KiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_and_left_untouched(home, content, named):
    assert written(home, content) == Settings()
    assert named in calls.notes("settings")[0].summary
    assert (home / "settings.json").read_bytes() == content
    written(home, b"{}")
    assert calls.notes() == []


def test_saving_keeps_other_entries_and_never_overwrites_a_corrupt_file(home):
    written(home, b'{"Backend": "sage", "from_the_future": 1}')
    settings.save({"backend": "sdpa"})
    assert json.loads(settings.path().read_text()) == {
        "format": 1,
        "from_the_future": 1,
        "backend": "sdpa",
    }
    written(home, b"{oops")
    with pytest.raises(ValueError, match="left as it is"):
        settings.save({"backend": "sdpa"})
    assert settings.path().read_bytes() == b"{oops"


def test_the_variable_beats_the_file(home, monkeypatch):
    monkeypatch.setenv("ATTENTION_ROUTER_BACKEND", ' "SDPA" ')
    assert written(home, CLEAN.encode()).backend == "sdpa"


def test_a_folder_that_cannot_be_written_keeps_results_in_memory(home):
    home.write_text("a file where the folder should be")
    cache = storage.Cache("example.json")
    cache.put("key", 1)
    assert cache.entries() == {"key": 1} and calls.notes("home-read-only")
    with pytest.raises(ValueError, match="cannot be written"):
        settings.save({"guards": False})


def test_two_instances_share_a_folder(home):
    first, second = storage.Cache("example.json"), storage.Cache("example.json")
    assert first.entries() == second.entries() == {}
    first.put("a", 1)
    second.put("b", 2)
    assert storage.Cache("example.json").entries() == {"a": 1, "b": 2}
    writer = threading.Thread(target=lambda: [first.put(str(n), "x" * 1000) for n in range(50)])
    writer.start()
    while writer.is_alive():
        assert storage.Cache("example.json").entries()["a"] == 1
    assert [path.name for path in home.iterdir()] == ["example.json"]


def test_a_newer_releases_cache_is_left_whole(home):
    home.mkdir()
    (home / "example.json").write_text('{"format": 2, "entries": {"a": 1}}')
    storage.Cache("example.json").put("b", 2)
    assert json.loads((home / "example.json").read_text())["entries"] == {"a": 1}


def failing_call(enlist, **sizes):
    enlist(faulty.DividesByChannelPeak())
    call = calls.make(**sizes)
    call.v[0, -1, :, 3] = 0
    return call


def test_nothing_is_captured_unless_asked(enlist, home):
    calls.run(failing_call(enlist))
    assert not (home / "captures").exists()


def test_a_capture_keeps_the_failing_head_within_its_cap_and_replays(enlist, home):
    call = failing_call(enlist, q_len=1024, heads=8)
    settings.save({"capture_failures": True, "capture_max_mb": 1})
    calls.run(call)
    (file,) = (home / "captures").iterdir()
    loaded, _ = capture.load(file, torch.device("cpu"))
    assert file.stat().st_size <= 2**20 and torch.equal(loaded.v, call.v[:, -1:])
    results = {name: result for name, _, result in replay.on_every_backend(loaded)}
    assert results == {"sdpa": "right", "sage": "WRONG: the result holds NaN or infinity"}
    printed = pack.command("replay", file)
    assert printed.returncode == 0 and "Captured reason: it made a NaN" in printed.stdout


@pytest.mark.parametrize("content", [None, b"", b"not a tensor file", "weights"])
def test_replay_names_the_cause_for_other_files(tmp_path, content):
    from safetensors.torch import save

    file = tmp_path / "call.safetensors"
    if content is not None:
        file.write_bytes(save({"weight": torch.ones(1)}) if content == "weights" else content)
    with pytest.raises(ValueError, match=r"call\.safetensors cannot be replayed: ."):
        capture.load(file, torch.device("cpu"))
