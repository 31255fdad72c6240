"""What a report for sharing leaves out, and what it must keep."""

import getpass
import json
from pathlib import Path

import pytest
import torch
from attention_router.messages.message import say
from attention_router.runtime import api, cli
from attention_router.runtime.calls.choice import Choice, selector_source
from attention_router.runtime.calls.scope import Scope, node_label
from attention_router.runtime.comfy import failures
from attention_router.runtime.comfy.graph import Graph
from attention_router.runtime.reporting import page, privacy, rendering
from attention_router.runtime.system.findings import Finding
from support import calls, probes

SECRET = "sk-123 a portrait of my neighbour"
NO_INPUTS = Graph({}, {})


@pytest.fixture(autouse=True)
def probed_once(monkeypatch):
    probes.remember(monkeypatch.setattr)


@pytest.fixture
def as_user(monkeypatch):
    def become(name, home=None):
        monkeypatch.setattr(getpass, "getuser", lambda: name)
        monkeypatch.setattr(Path, "home", lambda: Path(home or f"/home/{name}"))
        return lambda text: privacy.anonymous({"text": text})["text"]

    return become


def test_a_bug_report_has_no_user_name_or_home_folder(public, monkeypatch):
    monkeypatch.setattr(getpass, "getuser", lambda: "annlee")
    places = [
        r"C:\Users\Ann Lee\AppData\a",
        r"c:\\users\\ANNLEE~1\\b",
        "/home/ann/c",
        r"D:\annlee\d",
        f"{Path.home()}/e",
    ]
    calls.router().findings.note(Finding("test", "info", "Paths.", detail="\n".join(places)))
    text = rendering.bug_report(public.report())
    assert "~\\AppData\\a\n~\\\\b\n~/c\nD:\\(user)\\d\n~/e" in text and str(Path.home()) not in text


@pytest.mark.parametrize("home", ["/srv/O'Brien", "/home/O'Brien", r"C:\Users\O'Brien"])
@pytest.mark.parametrize("quoted", ["'", "''", "'\"'\"'", "\\'"])
def test_nor_any_part_of_a_name_that_a_shell_has_quoted(monkeypatch, home, quoted):
    monkeypatch.setattr(getpass, "getuser", lambda: "O'Brien")
    command = f"& '{home.replace(chr(39), quoted)}/python' -m pip"
    cleaned = privacy.anonymous({"command": command})["command"]
    assert cleaned in ("& '~/python' -m pip", "& '/srv/(user)/python' -m pip")


@pytest.mark.parametrize(
    ("name", "text", "left"),
    [
        ("alice", "/data/comfy-alice-2/x", "/data/comfy-(user)-2/x"),
        ("alice", "in torchinductor_alice", "in torchinductor_(user)"),
        ("alice", r"D:\my AliceAI 2\aliceai\x", r"D:\my (user)AI 2\(user)ai\x"),
        ("alice", "alice@host has no malice", "(user)@host has no malice"),
        ("张三", r"D:\张三的AI", r"D:\(user)的AI"),
        ("张三", r"'D:\\\u5f20\u4e09' /%E5%BC%A0%E4%B8%89/", r"'D:\\(user)' /(user)/"),
        ("Ann Lee", r"D:\ann_lee\Ann Lee\Ann's\planner", r"D:\(user)\(user)\(user)'s\planner"),
        ("will", "it will fail in /data/will-2", "it will fail in /data/(user)-2"),
        ("will", "torchinductor_will", "torchinductor_(user)"),
        ("mark", "/mark/benchmarks.json", "/(user)/benchmarks.json"),
        ("li", r"D:\li2\Lib\site-packages", r"D:\(user)2\Lib\site-packages"),
        ("4090", r"RTX 4090 in D:\4090\x", r"RTX 4090 in D:\(user)\x"),
    ],
)
def test_a_name_is_found_inside_other_names(as_user, name, text, left):
    assert as_user(name)(text) == left


def test_so_is_the_name_that_a_renamed_account_has_left_on_its_folder(as_user):
    assert as_user("user", "/srv/alice")("/srv/alice/a /data/alice-2") == "~/a /data/(user)-2"


@pytest.mark.parametrize("name", ["bob", "alice"])
@pytest.mark.parametrize(
    ("text", "left"),
    [
        ("cannot write to /home/bob because the disk is full", None),
        ("neither /home/bob nor /tmp/x is read/write", None),
        ("it is in /home/bob. Move it, or /home/bob, then", None),
        (r"C:\Users\bob is read/write, unlike D:\x", r"~ is read/write, unlike D:\x"),
        (r"C:\Users\bob or D:\x", r"~ or D:\x"),
        (r"in 'C:\Users\Carl de Wit\x' and 'C:\Users\Carl Wit'", r"in '~\x' and '~'"),
        ("/mnt/c/Users/Carl Wit/x and /home/bob.smith/x", "/mnt/c~/x and ~/x"),
    ],
)
def test_the_sentence_around_a_home_folder_is_kept(as_user, name, text, left):
    assert as_user(name)(text) == (left or text.replace("/home/bob", "~"))


@pytest.mark.parametrize("name", ["user", "sage", "admin", "a", "triton", "error", "info", "auto"])
def test_a_name_that_is_a_common_word_garbles_nothing(public, as_user, name):
    calls.run(calls.make())
    paths = r"D:\ComfyUI\user\a.json, Lib/sageattention/core.py, triton/a, install-sage.bat"
    for severity in ("error", "info"):
        summary = f"sage is a backend that a user or an admin chose, by error: {paths}"
        calls.router().findings.note(Finding(severity, severity, summary))
    content = {**public.report(), "ptxas": []}
    content["environment"] = {"triton_stages": content["environment"]["triton_stages"]}
    as_user(name)
    assert rendering.bug_report(content) == rendering.report(content, rendering.Markdown())


def test_the_doctor_prints_a_bug_report_on_request(public, as_user, monkeypatch, capsys):
    calls.router().findings.note(Finding("x", "warning", "It is in /data/comfy-alice-2."))
    monkeypatch.setattr(
        "attention_router.runtime.reporting.report.from_outside", lambda _: public.report()
    )
    monkeypatch.setattr(cli.machine, "hide_what_comfyui_does_not_see", bool)
    as_user("alice")
    cli.main(["doctor", "--bug-report"])
    assert "It is in /data/comfy-(user)-2." in capsys.readouterr().out


def failure_of(source, file="/ComfyUI/custom_nodes/pack/nodes.py", module="pack.nodes"):
    try:
        exec(compile(source, file, "exec"), {"__name__": module, "SECRET": SECRET, "torch": torch})  # noqa: S102
    except Exception as error:
        error.__traceback__ = error.__traceback__.tb_next
        return failures.explain(calls.router(), Scope("3", "Node"), NO_INPUTS, error)


@pytest.mark.parametrize(
    ("source", "detail"),
    [
        ("raise ValueError(SECRET)", "ValueError"),
        ("raise ValueError(f'out of memory on {SECRET}')", "ValueError"),
        ("raise torch.cuda.OutOfMemoryError('2 GiB')", "OutOfMemoryError: 2 GiB"),
        (
            "raise OSError(f'{SECRET}: SM89 kernel is not available')",
            "OSError: ...SM89 kernel is not available...",
        ),
        (
            "raise ImportError(f'requires the following packages for {SECRET}: flash_attn')",
            "ImportError: ...requires the following packages...",
        ),
        (
            "raise ValueError(SECRET) from ImportError('Cannot find a working triton')",
            "ImportError: ...Cannot find a working triton...",
        ),
    ],
)
def test_of_a_nodes_own_error_only_the_words_about_attention_are_kept(source, detail):
    finding = failure_of(source)
    assert finding.detail == detail and "sk-123" not in repr(finding)


def test_an_attention_librarys_error_is_kept_but_not_one_from_a_folder_of_its_name():
    inside = failure_of("raise ValueError('no tile fits')", "/lib/triton/a.py", "triton.a")
    assert inside.detail == "ValueError: no tile fits" and inside.severity == "error"
    beside = failure_of("raise ValueError(SECRET)", "/home/triton/ComfyUI/nodes.py", "nodes")
    assert beside.detail == "ValueError" and beside.severity == "info"


@pytest.mark.parametrize("title", [SECRET, f"Take #2\n{SECRET}"])
def test_a_bug_report_names_nodes_by_type_and_the_page_by_title(public, title):
    selector, patch = selector_source("5", title), node_label("7:12", "Patch", title)
    scope = calls.router().running = Scope("3", "KSampler", title, choice=Choice("sdpa", selector))
    calls.run(calls.make())
    summary = say("run.overridden", by=patch, selector=selector, node=scope.label)
    nested = say("system.sentences", parts=[summary])
    calls.router().findings.note(Finding("x", "warning", summary, nested, detail=nested))
    shown = page.Page(api.current().reporter, calls.router()).report()
    copied = shown["bug_report"].replace("\\", "")
    assert "sk-123" not in copied and "neighbour" not in copied and "Take" not in copied
    assert "| KSampler #3 |" in copied and "Warning: Patch #7:12 overrides" in copied
    assert "AttentionBackendSelect #5" in copied and SECRET in json.dumps(shown["content"]["nodes"])
