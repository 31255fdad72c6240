"""The report's public shape, and how it is rendered."""

import getpass
import json
from pathlib import Path

import pytest
from attention_router.runtime.calls import scope
from attention_router.runtime.reporting import rendering
from attention_router.runtime.system import findings
from attention_router.runtime.system.findings import Finding
from attention_router.runtime.tools import check as known_cases
from support import calls, faulty, pack

MARKUP = "<b>x</b> | ![i](https://example.org) `c` **s** _e_ @name\n# heading"


def test_the_report_has_its_public_keys_and_is_json(enlist, router):
    enlist(faulty.Raises())
    calls.run(calls.make())
    report = json.loads(json.dumps(router.report()))
    assert report["format"] == 1 and report["environment"]["torch"]
    assert {"id", "severity", "summary", "fix"} <= report["findings"][0].keys()
    assert {"name", "state", "detail"} <= report["backends"][0].keys()
    names = "node_id node_type batch heads kv_heads q_len kv_len head_dim dtype mask"
    assert set(f"{names} requested backend reasons count".split()) <= report["calls"][0].keys()
    assert (
        report["demotions"][0]["backend"] == "sage" and report["verdict"]["severity"] == "warning"
    )


def test_users_text_stays_text_in_markdown(router, monkeypatch):
    markdown_it = pytest.importorskip("markdown_it")
    monkeypatch.setattr(scope, "PROCESS", scope.Scope(MARKUP, MARKUP))
    calls.run(calls.make())
    findings.note(Finding("test", "info", MARKUP, MARKUP, "```\n<b>x</b>", MARKUP))
    text = rendering.report(router.report(), rendering.Markdown())
    page = markdown_it.MarkdownIt("commonmark").enable("table").render(text)
    assert not [tag for tag in ("<b>", "<img", "<a ", "<em>", "<strong>", "<h1>") if tag in page]
    assert (
        page.count("&lt;b&gt;x&lt;/b&gt; | ![i](https://example.org) `c` **s** _e_ @name # heading")
        == 4
    )


def test_a_bug_report_has_no_user_name_or_home_folder(router, monkeypatch):
    monkeypatch.setattr(getpass, "getuser", lambda: "annlee")
    places = [
        r"C:\Users\Ann Lee\AppData\a",
        r"c:\\users\\ANNLEE~1\\b",
        "/home/ann/c",
        r"D:\annlee\d",
        f"{Path.home()}/e",
    ]
    findings.note(Finding("test", "info", "Paths.", detail="\n".join(places)))
    text = rendering.bug_report(router.report())
    assert "~\\AppData\\a\n~\\\\b\n~/c\nD:\\(user)\\d\n~/e" in text and str(Path.home()) not in text


def test_check_passes_here():
    printed = pack.command("check")
    assert printed.returncode == 0 and printed.stdout.count(" right ") == len(known_cases.CASES) + 1


def test_check_fails_on_a_wrong_result(enlist, capsys):
    from attention_router.runtime import cli
    from attention_router.runtime.system import settings

    enlist(faulty.Unwritten())
    settings.save({"guards": False})
    assert cli.main(["check"]) == 1 and "WRONG: the error is over" in capsys.readouterr().out
