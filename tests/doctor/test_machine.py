"""The facts about a machine, and commands that are quoted for its shell."""

import sys
from types import SimpleNamespace

import pytest
from attention_router.runtime.doctor.inventory import parse_release
from attention_router.runtime.doctor.machine import at_a_glance
from support import said
from support.machines import advice, linux, windows


@pytest.mark.parametrize(
    ("on_windows", "environ", "expected"),
    [
        (True, {"PROMPT": ""}, '"D:\\Ann\'s 100"^%"\\python.exe" -m "a<2"'),
        (True, {}, "& 'D:\\Ann''s 100%\\python.exe' -m 'a<2'"),
        (False, {}, "'D:\\Ann'\"'\"'s 100%\\python.exe' -m 'a<2'"),
    ],
)
def test_commands_are_quoted_for_the_users_shell(on_windows, environ, expected):
    machine = (windows if on_windows else linux)(environ=environ)
    assert machine.command("D:\\Ann's 100%\\python.exe", "-m", "a<2") == expected


@pytest.mark.parametrize(
    ("machine", "name", "label"),
    [
        (windows(packages={}), "cmd", "paste.cmd"),
        (windows(packages={}, environ={}), "PowerShell", "paste.powershell"),
        (linux(), "sh", "paste.sh"),
    ],
)
def test_a_command_is_labelled_with_its_shell(machine, name, label):
    finding = advice(machine)["sage-2-absent"]
    assert finding.offers_script and finding.shell == name and label in said.by(finding)


@pytest.mark.parametrize(
    ("version", "release"),
    [
        ("2.9.0a0+git1a2b3c", (2, 9, 0)),
        ("2.10.0.dev20251101+cu130", (2, 10, 0)),
        ("3.2.0.post19", (3, 2, 0)),
        ("2.5.1-my build", (2, 5, 1)),
        ("12.8, V12.8.93", (12, 8)),
        ("unknown", ()),
        (None, ()),
    ],
)
def test_a_build_counts_as_its_release(version, release):
    assert parse_release(version) == release


def test_looking_for_pip_asks_no_finder_that_would_act_on_it(monkeypatch):
    asked = []
    spy = SimpleNamespace(find_spec=lambda name, *_: asked.append(name))
    monkeypatch.setattr(sys, "meta_path", [spy, *sys.meta_path])
    monkeypatch.delitem(sys.modules, "pip", raising=False)
    assert at_a_glance().has_pip and "pip" not in asked
