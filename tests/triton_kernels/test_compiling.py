"""The calls that have no shipped cubin, through the newest Triton, for GPUs that are not there."""

import os
import subprocess
import sys

import pytest
from support import pack

COMPILE = """
import sys, torch, build_kernels as build
Shape, arch = build.samples.Shape, int(sys.argv[1])
shapes = (
    Shape("", 1, 2, 2, 640, 640, 256, "bfloat16", "causal_additive"),
    Shape("", 1, 2, 2, 600, 600, 64, "float32"),
    Shape("", 1, 2, 1, 600, 600, 128, "float32"),  # in halves
    Shape("", 1, 2, 2, 640, 640, 128, "float32", "causal_additive"),
    Shape("", 1, 2, 2, 100, 100, 256, "float32"),
    Shape("", 1, 1, 1, 600, 600, 512, "bfloat16"),
    Shape("", 1, 1, 1, 600, 600, 384, "float32", "causal_additive"),
)
with build.recording(arch) as seen:
    for shape in shapes:
        build.exact.attend(build.samples.random_call(shape, "cpu"))
print(len([build.compiled(arch, variant) for variant in seen]))
"""


@pytest.mark.slow
@pytest.mark.parametrize("arch", [80, 86, 90, 120])
def test_they_compile_with_no_gpu_or_c_compiler_and_fit_its_shared_memory(arch):
    pytest.importorskip("triton", minversion="3.3")
    variables = {**os.environ, "TRITON_INTERPRET": "0", "CC": "absent"}
    command = [sys.executable, "-c", COMPILE, str(arch)]
    done = subprocess.run(
        command, cwd=pack.ROOT / "scripts", env=variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    assert int(done.stdout) >= 9
