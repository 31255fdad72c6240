"""Reading, saving and repairing settings.json."""

import json
from pathlib import Path

import pytest
from attention_router.runtime.system.settings import Settings, SettingsFile
from attention_router.runtime.system.storage import Home
from support import calls, clocked, described

CLEAN = (
    '{\n  "format": 1,\n  "backend": "fastest",\n  "sage_min_tokens": 2048,\n  "guards": false\n}\n'
)
EXPECTED = Settings(backend="fastest", sage_min_tokens=2048, guards=False)


def written(home, content):
    home.mkdir(exist_ok=True)
    (home / "settings.json").write_bytes(content)
    return calls.router().settings_file.read()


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


def test_many_unknown_settings_give_few_findings(home):
    written(home, json.dumps({f"key {number}": 1 for number in range(150)}).encode())
    assert len(calls.notes()) == 11 and calls.notes()[-1].summary.values["count"] == 140
