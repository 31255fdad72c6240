"""The report's public shape, and how it is rendered."""

import json
import re

import pytest
from attention_router.messages.message import say
from attention_router.runtime import api, cli
from attention_router.runtime.calls.scope import Scope
from attention_router.runtime.reporting import rendering
from attention_router.runtime.system.findings import Finding
from support import calls, faulty, probes

MARKUP = "<b>x</b> | ![i](https://example.org) `c` **s** _e_ @name\n# heading"


@pytest.fixture(autouse=True)
def probed_once(monkeypatch):
    probes.remember(monkeypatch.setattr)


def test_the_report_has_its_public_keys_and_is_json(enlist, public):
    enlist(faulty.Raises())
    calls.run(calls.make())
    report = json.loads(json.dumps(public.report()))
    assert report["format"] == 1 and report["environment"]["torch"]
    assert {"id", "severity", "summary", "fix"} <= report["findings"][0].keys()
    assert {"name", "state", "detail"} <= report["backends"][0].keys()
    names = "node_id node_type batch heads kv_heads q_len kv_len head_dim dtype mask"
    assert set(f"{names} requested backend reasons count".split()) <= report["calls"][0].keys()
    assert (
        report["demotions"][0]["backend"] == "sage" and report["verdict"]["severity"] == "warning"
    )


def test_users_text_stays_text_in_markdown(public):
    markdown_it = pytest.importorskip("markdown_it")
    calls.router().running = Scope(MARKUP, MARKUP)
    calls.run(calls.make())
    calls.router().findings.note(Finding("test", "info", MARKUP, MARKUP, "```\n<b>x</b>", MARKUP))
    text = rendering.report(public.report(), rendering.Markdown())
    page = markdown_it.MarkdownIt("commonmark").enable("table").render(text)
    assert not [tag for tag in ("<b>", "<img", "<a ", "<em>", "<strong>", "<h1>") if tag in page]
    assert (
        page.count("&lt;b&gt;x&lt;/b&gt; | ![i](https://example.org) `c` **s** _e_ @name # heading")
        == 4
    )


def test_the_doctor_speaks_chinese_on_request(public, monkeypatch, capsys):
    calls.router().findings.note(Finding("x", "warning", say("page.nothing_demoted")))
    report = api.current().reporter.report(wait_for_gpu=True)
    monkeypatch.setattr("attention_router.runtime.reporting.report.from_outside", lambda _: report)
    monkeypatch.setattr(cli.machine, "hide_what_comfyui_does_not_see", bool)
    assert cli.main(["doctor", "--language", "zh"]) == 0
    printed = capsys.readouterr().out
    assert "警告" in printed and not re.search("Working|aside|warning", printed)


def test_the_report_prints_as_text(public):
    calls.run(calls.make())
    printed = str(public.report())
    assert printed.startswith("Attention Router: ") and "The default backend is auto." in printed


def test_an_error_is_never_crowded_out_by_lesser_findings():
    findings = calls.router().findings
    for number in range(150):
        findings.note(Finding(str(number), "warning", ""))
    findings.note(Finding("restart-needed", "error", ""))
    assert len(calls.notes()) == 100 and calls.notes("restart-needed")


def test_of_two_prompts_with_one_id_the_later_is_reported(public):
    for tokens in (16, 32):
        calls.next_prompt()
        calls.run(calls.make(tokens))
    assert [row["q_len"] for row in calls.live_report()["calls"]] == [32]
