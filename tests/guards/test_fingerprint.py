"""What makes a stored verdict or timing out of date, and what does not."""

import os
import sys

import pytest
from attention_router.runtime.guards import fingerprint
from support import faulty


def test_a_librarys_code_counts_by_name_size_and_time_and_nothing_else_does(tmp_path, monkeypatch):
    (package := tmp_path / "some_kernels").mkdir()
    (package / "__init__.py").touch()
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    kernel, binary, seen = faulty.Lossy(), package / "_fused.pyd", []
    kernel.packages = ("absent_kernels", "some_kernels")
    for name, content, time in (("a", b"1", 0), ("b", b"1", 0), ("b", b"22", 0), ("b", b"22", 9)):
        binary.unlink(missing_ok=True)
        (binary := package / f"{name}.pyd").write_bytes(content)
        os.utime(binary, (time, time))
        seen.append(fingerprint.library(kernel))
    (package / "cache.pyc").touch()
    (package / "folder.so").mkdir()
    assert len(set(seen)) == 4 and fingerprint.library(kernel) == seen[-1]


@pytest.mark.parametrize(("content", "same"), [(b"x = 1\r\n", True), (b"x = 2\n", False)])
def test_our_own_kernels_count_by_their_text(tmp_path, monkeypatch, content, same):
    monkeypatch.setattr(fingerprint, "PACK", tmp_path)
    (source := tmp_path / "kernels" / "triton_kernels" / "exact.py").parent.mkdir(parents=True)
    kernel, seen = faulty.Timed(is_own=True), []
    for text in (b"x = 1\n", content):
        source.write_bytes(text)
        seen.append(fingerprint.library(kernel))
    assert (seen[0] == seen[1]) == same
