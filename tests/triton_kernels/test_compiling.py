"""The pack's kernels, through Triton's real compiler, for GPUs that are not there."""

import json
import os
import subprocess
import sys
from ctypes.util import find_library

import pytest
from support import pack

SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 120: 99}


def with_quicker_allocator(environment):
    """The compilers take a fifth less time with it."""
    if sys.platform == "linux" and (library := find_library("tcmalloc_minimal")):
        return {"LD_PRELOAD": library, **environment}
    return environment


@pytest.mark.slow
@pytest.mark.parametrize("arch", SHARED_KIB)
def test_they_fit_each_gpus_shared_memory_and_compile_once_for_all_lengths(arch):
    pytest.importorskip("triton", minversion="3.3" if arch >= 90 else None)  # as the backends ask
    variables = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_DISABLE_LINE_INFO": "1"}
    done = subprocess.run(
        [sys.executable, "-m", "support.compile_kernels", str(arch)],
        cwd=pack.ROOT / "tests",
        env=with_quicker_allocator(variables),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    found = json.loads(done.stdout.splitlines()[-1])
    assert {n: size for n, size in found["shared"].items() if size > SHARED_KIB[arch] * 1024} == {}
    assert found["variants"] == 1
    assert found["late"] == [], "precompiling must leave nothing to compile"
