"""The test command brings its own ComfyUI."""

import runpy
import subprocess

import pytest
from support import hosts, pack, server


@pytest.fixture(autouse=True)
def new_machine(tmp_path, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path / "me"))
    monkeypatch.delenv("COMFYUI_PATH", raising=False)
    monkeypatch.setenv("COMFYUI_URL", str(tmp_path / "its repository"))
    monkeypatch.setattr(server, "ROOT", tmp_path / "not" / "in" / "comfyui")


@pytest.fixture
def pinned(tmp_path, monkeypatch):
    """A repository that has moved on since the pinned commit."""
    folder = tmp_path / "its repository"
    (folder / "comfy").mkdir(parents=True)

    def git(*words):
        who = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
        return subprocess.check_output(["git", *who, *words], cwd=folder, text=True).strip()

    git("init", "--quiet")
    for text in ("pinned", "later"):
        (folder / "comfy" / "ops.py").write_text(text)
        git("add", ".")
        git("commit", "--quiet", "--message", text)
    monkeypatch.setattr(hosts, "COMMIT", git("rev-parse", "HEAD~"))


@pytest.fixture
def job(monkeypatch):
    """The test job up to pytest, with pip left out. Gives what it would have installed."""
    test = runpy.run_path(str(pack.ROOT / "scripts" / "run.py"))["test"]
    asked = []
    test.__globals__.update(
        newest=lambda *what: asked.extend(what), install=lambda *_: None, pytest=lambda *_: None
    )
    monkeypatch.syspath_prepend(pack.ROOT / "tests")

    def run():
        asked.clear()
        test([])
        return asked

    return run


def test_a_new_machine_gets_the_pinned_commit_and_its_packages(pinned, job):
    assert "tests/requirements-host.txt" in job()
    [checkout] = server.checkouts()
    assert (checkout / "comfy" / "ops.py").read_text() == "pinned"


def test_a_checkout_that_is_there_is_not_cloned_again(pinned, job, capsys):
    job()
    assert "Cloning" in capsys.readouterr().out
    assert "tests/requirements-host.txt" in job()
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize("trouble", ["no repository", "no such commit", "no git"])
def test_it_says_why_it_cannot_and_leaves_nothing(trouble, job, request, monkeypatch, capsys):
    if trouble != "no repository":
        request.getfixturevalue("pinned")
    if trouble == "no such commit":
        monkeypatch.setattr(hosts, "COMMIT", "1" * 40)
    if trouble == "no git":
        monkeypatch.setenv("PATH", "")
    assert "tests/requirements-host.txt" not in job()
    said = capsys.readouterr().out
    cause = {"no repository": "its repository", "no such commit": "1" * 40, "no git": "git"}
    assert cause[trouble] in said.partition("The cause: ")[2] and "COMFYUI_URL" in said
    assert list(hosts.cache().parent.rglob("*")) == [hosts.cache()]
