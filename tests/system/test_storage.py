"""The user's folder, and the files of results in it."""

import json
import os
import subprocess
import sys
import threading
import tracemalloc
from pathlib import Path

import pytest
from attention_router.messages.message import say
from attention_router.runtime.system import storage
from attention_router.runtime.system.settings import Settings
from attention_router.runtime.system.storage import Home, Store
from support import calls, pack


def written(home, content):
    home.mkdir(exist_ok=True)
    (home / "settings.json").write_bytes(content)
    return calls.router().settings_file.read()


def store():
    return Store(calls.router().home, "example.json")


def test_a_stored_message_is_a_message_again(home):
    message = say("process.ended", program="Python", ending=say("process.status", status=3))
    store().put("key", {"why": message})
    assert store().entries() == {"key": {"why": message}}


def test_a_folder_that_cannot_be_written_keeps_results_in_memory(home):
    home.write_text("a file where the folder should be")
    cache = store()
    cache.put("key", 1)
    assert cache.entries() == {"key": 1} and calls.notes("home-read-only")
    with pytest.raises(ValueError, match="cannot be written"):
        calls.configure(guards=False)


def test_two_instances_share_a_folder(home):
    first, second = store(), store()
    assert first.entries() == second.entries() == {}
    first.put("a", 1)
    second.put("b", 2)
    assert store().entries() == {"a": 1, "b": 2}
    writer = threading.Thread(target=lambda: [first.put(str(n), "x" * 1000) for n in range(50)])
    writer.start()
    while writer.is_alive():
        assert store().entries()["a"] == 1
    assert [path.name for path in home.glob("*.json*")] == ["example.json"]


def test_a_newer_releases_cache_is_left_whole(home):
    home.mkdir()
    (home / "example.json").write_text('{"format": 2, "entries": {"a": 1}}')
    store().put("b", 2)
    assert json.loads((home / "example.json").read_text())["entries"] == {"a": 1}


WRITER = """
import sys
from support import pack
home = pack.module("runtime.system.storage")
settings = pack.module("runtime.system.settings").SettingsFile(home.Home())
store, name = home.Store(home.Home(), "example.json"), sys.argv[1]
print(flush=True), input()
for number in range(1, 101):
    store.put(f"{name} {number}", number)
    settings.save({name: number})
    assert getattr(settings.read(), name) == number
"""


def test_two_processes_on_one_folder_lose_no_write():
    options = {"cwd": pack.ROOT / "tests", "stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    names = ("sage_min_tokens", "capture_max_mb")
    writers = [subprocess.Popen([sys.executable, "-c", WRITER, name], **options) for name in names]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        writer.stdin.write(b"\n")
        writer.stdin.close()
    assert [writer.wait() for writer in writers] == [0, 0] and len(store().entries()) == 200


def test_a_file_that_cannot_be_opened_now_is_not_overwritten(home, monkeypatch):
    store().put("a", 1)
    opening = Path.open

    def refuse(path, mode="r", *args, **kwargs):
        if path.name == "example.json":
            raise OSError(5, "Input/output error")
        return opening(path, mode, *args, **kwargs)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", refuse)
        store().put("b", 2)
    assert store().entries() == {"a": 1}


def test_a_damaged_file_is_set_aside_and_a_new_one_begun(home):
    home.mkdir()
    (home / "example.json").write_text('{"entries": {"a": 1,')
    store().put("b", 2)
    assert (home / "example.damaged").read_text() == '{"entries": {"a": 1,'
    assert store().entries() == {"b": 2} and calls.notes("cache-unreadable")


def test_saving_keeps_a_link_and_clears_away_drafts_left_by_a_kill(home, tmp_path):
    home.mkdir()
    (shared := tmp_path / "shared.json").write_text("{}")
    (home / "settings.json").symlink_to(shared)
    old, fresh = (home / f".tuning.json.{digit * 8}" for digit in "01")
    old.touch(), fresh.touch(), os.utime(old, (0, 0))
    calls.configure(guards=False)
    store().put("a", 1)
    assert (home / "settings.json").is_symlink() and "guards" in shared.read_text()
    assert (old.exists(), fresh.exists()) == (False, True)


def test_saving_never_writes_a_file_too_large_to_read_back(home):
    written(home, b'{"backend": "sdpa", "deep": ' + b"[" * 300 + b"]" * 300 + b"}")
    calls.configure(guards=False)
    assert calls.router().settings == Settings(backend="sdpa", guards=False)
    written(home, content := b'{"long":"' + b"x" * 65520 + b'"}')
    with pytest.raises(ValueError, match="would grow past"):
        calls.configure(guards=False)
    assert (home / "settings.json").read_bytes() == content


@pytest.mark.skipif(sys.platform == "win32", reason="Windows does not look the user up")
def test_a_home_under_an_unknown_user_gives_a_finding(monkeypatch, tmp_path):
    monkeypatch.setenv("ATTENTION_ROUTER_HOME", "~nosuchuser/x")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    home = Home()
    assert "~" not in str(home.folder) and home.findings.listed()[0].id == "home-unknown"


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda own: own.put("verdict", "passed"), {"verdict": "passed"}),
        (lambda own: own.remove("verdict"), {}),
        (lambda own: own.clear(), {}),
    ],
)
def test_a_change_that_a_full_disk_refused_outranks_the_file_and_is_saved_later(
    monkeypatch, change, expected
):
    def refuse(*_):
        raise OSError(28, "No space left on device")

    own = store()
    own.put("verdict", "failed")
    with monkeypatch.context() as full:
        full.setattr(storage, "write_atomically", refuse)
        change(own)
        own.read_again()
        assert own.entries() == expected
    own.put("other", 1)
    assert store().entries() == {**expected, "other": 1}


@pytest.mark.parametrize("size", [storage.LONGEST_MENDED - 20, 4 * 2**20 - 20])
@pytest.mark.parametrize("filler", ["a", "\\\\"])
def test_an_unterminated_string_costs_a_few_times_its_size(home, size, filler):
    home.mkdir(exist_ok=True)
    (home / "example.json").write_text('{"entries": "' + filler * (size // len(filler)))
    tracemalloc.start()
    entries, peak = store().entries(), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert entries == {} and calls.notes("cache-unreadable") and peak < 20 * 2**20
