"""What each release stored and offered. tests/released/ has a folder for each, never edited."""

import os
import subprocess
import sys

from .pack import ROOT

RELEASES = sorted((ROOT / "tests" / "released").iterdir())
_WITH_THE_PACK = """
import runpy, sys
from support import pack
pack.load()
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def run_program(release, *words):
    done = subprocess.run(
        [sys.executable, "-c", _WITH_THE_PACK, release / "program.py", *map(str, words)],
        cwd=ROOT / "tests",
        env={**os.environ, "ATTENTION_ROUTER_BACKEND": "auto"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
