"""The record that outlives its process, in real processes."""

import subprocess
import sys

import pytest
from attention_router.runtime.system.breadcrumb import Breadcrumb
from attention_router.runtime.system.storage import Home
from support import pack

AT_WORK = """
import multiprocessing, os, signal, sys
from support import pack
home = pack.module("runtime.system.storage").Home()
crumb = pack.module("runtime.system.breadcrumb").Breadcrumb(home)
crumb.open()
crumb.leave({"node": "a longer name"})
crumb.leave({"node": "A"})
"""
pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="it needs Linux")


def run(ending, **options):
    command = [sys.executable, "-c", AT_WORK + ending]
    return subprocess.Popen(command, cwd=pack.ROOT / "tests", **options)


def left(**options):
    return list(Breadcrumb(Home(**options)).left_by_the_dead())


@pytest.mark.parametrize(
    ("ending", "status", "is_death"),
    [
        ("os.abort()", -6, True),
        ("os._exit(1)", 1, True),
        ("os.kill(os.getpid(), 9)", -9, True),
        (
            "with multiprocessing.get_context('fork').Pool(1) as x: x.apply(int)\nos.abort()",
            -6,
            True,
        ),
        ("crumb.leave({'node': 'x' * 2**17}); os.abort()", -6, True),
        ("crumb.leave({}); os.abort()", -6, False),
        ("os.kill(os.getpid(), signal.SIGTERM)", -15, False),
        ("sys.exit(3)", 3, False),
    ],
)
def test_only_a_death_at_work_is_told_and_only_once(home, ending, status, is_death):
    assert run(ending).wait() == status
    assert left(read_only=True) == left() == ([{"node": "A"}] if is_death else [])
    assert list((home / "running").iterdir()) == []


def test_a_process_that_shares_the_folder_and_still_runs_is_not_dead():
    with run("print(flush=True); input()", stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        assert left() == []
        child.kill()
    assert left() == [{"node": "A"}]


def test_a_folder_that_cannot_be_written_costs_only_the_record(tmp_path):
    (tmp_path / "file").touch()
    crumb = Breadcrumb(Home(tmp_path / "file"))
    crumb.open()
    crumb.leave({"node": "A"})
    assert list(crumb.left_by_the_dead()) == []
