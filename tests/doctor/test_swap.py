"""The install script's swap of folders: cut off at every move, and with others' changes since."""

import errno
import os
import shutil
from pathlib import Path

import pytest
from attention_router.runtime.doctor.installer.steps import Place, Swap
from support import installing

PATTERNS = ["sageattention", "sageattention-*", "triton", "include"]
MOVES = 7  # three old folders, and four new ones


class Killed(BaseException):
    pass


@pytest.fixture
def place(tmp_path):
    made = Place(tmp_path / "python/site", tmp_path / "python")
    installing.write(made.site, installing.package("sageattention", "2.1.0", "old"))
    installing.write(made.python, {"include/a.h": "old"})
    new = installing.package("sageattention", "1.0.6", "new")
    installing.write(tmp_path / "new", new | {"triton/a.py": "new", "include/a.h": "newer"})
    return made


def move_in(place):
    source = place.python.with_name("new")
    Swap.begin(place, PATTERNS, source).move_in(source)


def undo(place):
    (swap,) = Swap.unfinished(place)
    assert swap.changed_by_others() == []
    assert swap.undo(place.python.with_name("trash")) and not swap.end()


def killed_after(moves, action, place):
    rename, allowed = Path.rename, iter(range(moves))

    def counted(source, target):
        if next(allowed, None) is None:
            raise Killed
        return rename(source, target)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):
        patch.setattr(Path, "rename", counted)
        action(place)


@pytest.mark.parametrize("moves", range(MOVES))
@pytest.mark.parametrize("cut_off", [move_in, undo])
def test_a_swap_or_its_undo_that_is_killed_at_any_move_can_be_undone(place, cut_off, moves):
    before = installing.snapshot(place.python)
    if cut_off is undo:
        move_in(place)
    killed_after(moves, cut_off, place)
    undo(place)
    assert installing.snapshot(place.python) == before


def test_folders_that_cannot_be_renamed_as_in_docker_are_copied(place, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    before = installing.snapshot(place.python)
    monkeypatch.setattr(Path, "rename", refuse)
    monkeypatch.setattr(os, "rename", refuse)
    move_in(place)
    assert (place.site / "triton/a.py").exists()
    undo(place)
    assert installing.snapshot(place.python) == before


def test_importing_the_new_packages_does_not_make_them_someone_elses(place):
    move_in(place)
    installing.write(place.site, {"triton/__pycache__/a.pyc": ""})
    undo(place)
    assert not (place.site / "triton").exists()


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda site: installing.build_by_hand(site), "sageattention"),
        (lambda site: (site / "triton/a.py").write_text("patched by hand"), "triton"),
        (lambda site: os.utime(site / "triton/a.py", (1e9, 1e9)), "triton"),
        (lambda site: (site.parent / "include/mine.h").touch(), "include"),
        (lambda site: shutil.rmtree(next(site.glob("sage-backup-*/include"))), "include"),
    ],
    ids=["built", "patched", "reinstalled", "a header added", "the backup deleted"],
)
def test_what_others_have_changed_since_is_known(place, change, named):
    move_in(place)
    change(place.site)
    (swap,) = Swap.unfinished(place)
    assert named in swap.changed_by_others()


def test_an_undo_does_not_claim_success_where_the_backup_was_altered(place):
    move_in(place)
    (swap,) = Swap.unfinished(place)
    (swap.backup / "sageattention/core.py").unlink()
    assert not swap.undo(place.python.with_name("trash"))
