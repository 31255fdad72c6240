"""Programs written against a release, and the files that it stored, keep working."""

import json
import shutil

import pytest
from support import pack
from support.released import RELEASES, run_program


@pytest.fixture(params=RELEASES, ids=lambda release: release.name)
def release(request, home):
    shutil.copytree(request.param / "home", home)
    return request.param


def test_its_functions(release):
    run_program(release, "functions")


def test_its_commands_which_leave_its_files_whole(release, home):
    run_program(release, "commands", pack.ROOT, next(home.glob("captures/*")))
    for file in (release / "home").glob("*.json"):
        before, after = (json.loads(path.read_text()) for path in (file, home / file.name))
        assert before.get("entries", before).items() <= after.get("entries", after).items()
