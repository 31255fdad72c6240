"""settings.json, the caches and captured calls."""

import json
import os
import subprocess
import sys
import threading
import tracemalloc
from pathlib import Path

import pytest
import torch
from attention_router.messages.message import say
from attention_router.runtime.guards import capture
from attention_router.runtime.system import storage
from attention_router.runtime.system.settings import Settings, SettingsFile
from attention_router.runtime.system.storage import Home, Store
from attention_router.runtime.tools import check
from safetensors.torch import save
from support import calls, clocked, described, faulty, pack

CLEAN = (
    '{\n  "format": 1,\n  "backend": "fastest",\n  "sage_min_tokens": 2048,\n  "guards": false\n}\n'
)
EXPECTED = Settings(backend="fastest", sage_min_tokens=2048, guards=False)


def written(home, content):
    home.mkdir(exist_ok=True)
    (home / "settings.json").write_bytes(content)
    return calls.router().settings_file.read()


def store():
    return Store(calls.router().home, "example.json")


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
    ("content", "named", "precision"),
    [
        (b'{"sage_min_tokens": -1}', "sage_min_tokens", "balanced"),
        (b'{"sage_min_tokens": true}', "sage_min_tokens", "balanced"),
        (b'{"comment": "mine"}', "'comment'", "balanced"),
        (b'{"backend": "sdap"}', "backend", "exact"),
        (b'{"bakend": "triton"}', "'bakend'", "exact"),
        (b'{"precision": "exatc"}', "precision", "exact"),
        (b'{"precision": null}', "precision", "exact"),
        (b'{"presicion": "high"}', "'presicion'", "exact"),
        (b'{"quality": "Exact"}', "'quality'", "exact"),
        (b'{"settings": {"backend": "sdpa"}}', "'settings'", "exact"),
        (b'{"precison": "exact", "precision": "balanced"}', "'precison'", "balanced"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_entry_is_named_and_keeps_exact_if_it_may_mean_that(home, content, named, precision):
    assert written(home, content) == Settings(precision=precision)
    (note,) = calls.notes("settings")
    assert note.summary.values["mistake"].values["name"] == named
    assert (note.summary.code == "setting.entry_ignored_exact") == (precision == "exact")
    assert (home / "settings.json").read_bytes() == content
    written(home, b"{}")
    assert calls.notes() == []


def holding(content):
    return lambda file: file.write_bytes(content)


DAMAGE = {
    "trailing comma": (holding(b'{"precision": "exact",}'), "file.not_json"),
    "cut short": (holding(b'{"precision": "ex'), "file.not_json"),
    "Chinese quotes": (holding('{"precision": “exact”}'.encode()), "file.not_json"),
    "zeros": (holding(bytes(64)), "file.not_json"),
    "nested": (holding(b"[" * 60000), "file.not_json"),
    "blank": (holding(b""), "file.not_object"),
    "list": (holding(b'["exact"]'), "file.not_object"),
    "no text": (holding(b"\x80\x81\x82\x83"), "file.not_text"),
    "newer": (holding(b'{"format": 2, "backend": "sage"}'), "file.newer_format"),
    "large": (holding(b" " * 70000), "file.too_large"),
    "will not open": (Path.mkdir, "file.cannot_open"),
    "broken link": (lambda file: file.symlink_to(file.with_name("gone")), "file.cannot_open"),
}


@pytest.mark.parametrize(("spoil", "named"), DAMAGE.values(), ids=DAMAGE)
def test_an_unreadable_file_never_turns_exact_into_8_bit(home, monkeypatch, spoil, named):
    def next_run():
        calls.next_prompt()
        calls.run(calls.make(1024))
        return calls.counts()

    clocked.start(monkeypatch, clocked.Sage)
    calls.configure(precision="exact", capture_max_mb=7)
    good, file = calls.router().settings, home / "settings.json"
    file.unlink(), spoil(file)
    assert next_run() == {"sdpa": 1} and calls.router().settings == good
    (note,) = calls.notes()
    assert (note.summary.code, note.summary.values["cause"].code) == ("setting.file_ignored", named)
    described.restart()
    assert next_run() == {"sdpa": 1} and calls.router().settings == Settings(precision="exact")
    assert calls.notes()[0].summary.code == "setting.file_ignored_exact"
    file.rmdir() if file.is_dir() else file.unlink()
    assert next_run() == {"sage": 1} and calls.notes() == []


def test_the_last_good_settings_may_be_lossy_but_having_none_is_not_one(home):
    assert written(home, b'{"format": 1}') == Settings()
    assert written(home, b'{"precision": "exact",}') == Settings(precision="exact")
    assert written(home, CLEAN.encode()) == written(home, b"{oops") == EXPECTED


def test_the_dialog_mends_a_blank_file_and_a_misspelt_precision(home):
    for content in (b"", b'{"Precision": "exatc"}'):
        assert written(home, content).precision == "exact"
        calls.configure(precision="balanced")
        assert calls.router().settings == Settings() and calls.notes() == []


def test_saving_keeps_other_entries_and_never_overwrites_a_corrupt_file(home):
    written(home, b'{"Backend": "sage", "from_the_future": 1}')
    calls.configure(backend="sdpa")
    assert json.loads((home / "settings.json").read_text()) == {
        "format": 1,
        "from_the_future": 1,
        "backend": "sdpa",
    }
    written(home, b"{oops")
    with pytest.raises(ValueError, match="left as it is"):
        calls.configure(backend="sdpa")
    assert (home / "settings.json").read_bytes() == b"{oops"


def test_an_unknown_setting_is_told_the_real_ones(home):
    written(home, b'{"comment": 1}')
    assert calls.notes()[0].summary.values["mistake"].values["settings"] == tuple(vars(Settings()))


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("was_read", [False, True])
def test_a_damaged_file_is_set_aside_whole_and_what_applied_still_does(home, damage, was_read):
    file, settings = home / "settings.json", SettingsFile(Home())
    settings.save({"capture_max_mb": 7})
    settings = settings if was_read else SettingsFile(Home())
    file.unlink(), DAMAGE[damage][0](file)

    def state(path):
        return path.is_file() and path.read_bytes(), path.is_dir(), path.is_symlink()

    before, applied = state(file), settings.read()
    assert state(settings.repair()) == before and settings.repair() is None
    later = Home()
    assert SettingsFile(later).read() == applied and later.findings.listed() == []


@pytest.mark.parametrize(
    ("entry", "precision"),
    [
        ('"backend": "sage2"', "balanced"),
        ('"precision": "exatc"', "exact"),
        ('"mode": "sdpa"', "exact"),
    ],
)
def test_a_repair_drops_only_bad_entries_and_keeps_a_wish_for_exact(home, entry, precision):
    written(home, content := f'{{{entry}, "guards": false}}'.encode())
    settings = calls.router().settings_file
    assert settings.repair().read_bytes() == content and calls.notes() == []
    assert settings.read() == Settings(precision=precision, guards=False)


def test_a_second_repair_keeps_the_first_backup_and_a_link_stays_a_link(home, tmp_path):
    home.mkdir(exist_ok=True)
    (home / "settings.json").symlink_to(tmp_path / "shared.json")
    for content in (b"{first", b"{second"):
        written(home, content)
        calls.router().settings_file.repair()
    assert {path.read_bytes() for path in home.glob("settings-backup-*")} == {b"{first", b"{second"}
    assert (home / "settings.json").is_symlink() and calls.notes() == []


def test_choosing_a_backend_replaces_a_bad_one(home):
    written(home, b'{"backend": "sage2"}')
    calls.configure(backend="auto")
    assert calls.router().settings == Settings() and calls.notes() == []


def test_a_stored_message_is_a_message_again(home):
    message = say("process.ended", program="Python", ending=say("process.status", status=3))
    store().put("key", {"why": message})
    assert store().entries() == {"key": {"why": message}}


def test_the_variable_beats_the_file(home, monkeypatch):
    monkeypatch.setenv("ATTENTION_ROUTER_BACKEND", ' "SDPA" ')
    assert written(home, CLEAN.encode()).backend == "sdpa"


def test_a_choice_that_the_variable_outranks_is_refused_and_not_written(home, monkeypatch):
    monkeypatch.setenv("ATTENTION_ROUTER_BACKEND", "sdpa")
    with pytest.raises(ValueError, match="is set to sdpa, and outranks this setting"):
        calls.configure(backend="sage", guards=False)
    assert not (home / "settings.json").exists()
    calls.configure(guards=False)
    assert not calls.router().settings.guards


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
    calls.configure(capture_failures=True, capture_max_mb=1)
    calls.run(call)
    (file,) = (home / "captures").iterdir()
    loaded, _ = capture.load(file, torch.device("cpu"))
    assert file.stat().st_size <= 2**20 and torch.equal(loaded.v, call.v[:, -1:])
    results = {name: result for name, _, result in check.on_every_backend(calls.router(), loaded)}
    assert results == {"sdpa": "right", "sage": "WRONG: the result holds NaN or infinity"}
    printed = pack.command("replay", file)
    assert printed.returncode == 0 and "Captured reason: it made a NaN" in printed.stdout


@pytest.mark.parametrize("content", [None, b"", b"not a tensor file", "weights"])
def test_replay_names_the_cause_for_other_files(tmp_path, content):
    file = tmp_path / "call.safetensors"
    if content is not None:
        file.write_bytes(save({"weight": torch.ones(1)}) if content == "weights" else content)
    with pytest.raises(ValueError, match=r"call\.safetensors cannot be replayed: ."):
        capture.load(file, torch.device("cpu"))


@pytest.mark.parametrize("options", ["[" * 100_000, "[]", '{"causal": [], "scale": {}}'], ids=len)
def test_replay_names_the_cause_for_spoilt_options(tmp_path, options):
    tensors = {name: torch.ones(1, 1, 2, 8) for name in "qkv"}
    (file := tmp_path / "call").write_bytes(save(tensors, {"format": "1", "options": options}))
    with pytest.raises(ValueError, match=r"cannot be replayed: ."):
        capture.load(file, torch.device("cpu"))


def test_replay_does_not_call_a_backend_wrong_for_inputs_that_hold_nan(enlist):
    enlist(faulty.Lossy())
    call = calls.make()
    call.v[0, 0, 0, 0] = float("nan")
    assert {row[2][:10] for row in check.on_every_backend(calls.router(), call)} == {"not judged"}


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


def test_many_unknown_settings_give_few_findings(home):
    written(home, json.dumps({f"key {number}": 1 for number in range(150)}).encode())
    assert len(calls.notes()) == 11 and calls.notes()[-1].summary.values["count"] == 140


@pytest.mark.skipif(sys.platform == "win32", reason="Windows does not look the user up")
def test_a_home_under_an_unknown_user_gives_a_finding(monkeypatch, tmp_path):
    monkeypatch.setenv("ATTENTION_ROUTER_HOME", "~nosuchuser/x")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    home = Home()
    assert "~" not in str(home.folder) and home.findings.listed()[0].id == "home-unknown"


@pytest.mark.parametrize(
    "change",
    [{"batch": "x"}, {"heads": -2}, {"kv_heads": 3}, {"dtype": "load"}, {"mask": 1}, {"more": 1}],
    ids=str,
)
def test_a_spoilt_shape_of_the_last_run_is_left_out(public, home, change):
    calls.run(calls.make())
    calls.router().last_run.save()
    content = json.loads((home / "last-run.json").read_text())
    (shape,) = content["entries"]["shapes"]
    content["entries"]["shapes"] = [shape | change, shape, 5]
    (home / "last-run.json").write_text(json.dumps(content))
    assert [vars(each) for each in described.restart().last_run.shapes()] == [shape]


def test_a_call_that_torch_refused_is_not_benchmarked(public):
    x = torch.zeros(1, 1, 8, 8, dtype=torch.float8_e4m3fn)
    with pytest.raises(RuntimeError):
        torch.nn.functional.scaled_dot_product_attention(x, x, x)
    assert calls.rows() == calls.router().last_run.shapes() == []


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
