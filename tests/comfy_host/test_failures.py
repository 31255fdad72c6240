"""Errors of the real Triton, SageAttention 1 and comfy-kitchen, as a failed node explains them."""

import os
import subprocess
import sys

import pytest
import torch
from attention_router.kernels import installed
from attention_router.runtime.calls.scope import Scope
from attention_router.runtime.comfy import failures
from attention_router.runtime.comfy.graph import Graph
from support import calls, pack, said

NO_INPUTS = Graph({}, {})
KERNELS = """
import triton, triton.language as tl
from triton.backends.compiler import GPUTarget

@triton.jit
def narrow(x):
    return x.to(tl.float8e4nv)

@triton.jit
def in_fp8(out):
    tl.store(out, narrow(tl.load(out)).to(tl.float32))

@triton.jit
def for_another_triton(out):
    tl.store(out + tl.arange(0, 3), 1.0)

from support import pack
pack.load()
from comfy_host.test_failures import explained
for kernel in (in_fp8, for_another_triton):
    source = triton.compiler.ASTSource(kernel, {"out": "*fp32"}, {})
    told = explained(lambda: triton.compile(source, target=GPUTarget("cuda", 86, 32)))
    print(*(code for code in told if code.startswith("library.")))
"""


def explained(work):
    with pytest.raises(Exception) as caught:
        work()
    return said.by(failures.explain(calls.router(), Scope("3", "Node"), NO_INPUTS, caught.value))


def raising(module, source):
    return lambda: exec(source, {"__name__": module})  # noqa: S102


def test_a_healthy_triton_that_refuses_one_kernel_on_an_rtx_30(tmp_path):
    """In a child, since here Triton is set to interpret."""
    pytest.importorskip("triton")
    (tmp_path / "kernels_of_a_pack.py").write_text(KERNELS)
    variables = {
        "TRITON_INTERPRET": "0",
        "TRITON_CACHE_DIR": str(tmp_path),
        "PYTHONPATH": str(pack.ROOT / "tests"),
    }
    command = [sys.executable, tmp_path / "kernels_of_a_pack.py"]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert [line.split() for line in done.stdout.splitlines()] == [
        ["library.no_fp8", "library.no_fp8.fix"],
        ["library.kernel_refused", "library.refused.fix", "library.no_kernel"],
    ], done.stderr


def test_a_kernel_that_is_too_large_under_torch_compile_is_not_a_lack_of_vram():
    pytest.importorskip("triton")
    code = "import triton; raise triton.OutOfResources(131072, 101376, 'shared memory')"
    told = explained(raising("torch._inductor.runtime", code))
    assert {"library.kernel_too_large", "library.no_compiling"} <= told.keys()


def test_a_mode_that_needs_sage_2_is_told_apart_from_a_missing_sage():
    if installed.version("sageattention") != "1.0.6":
        pytest.skip("it needs SageAttention 1.0.6")
    told = explained(raising("kj", "from sageattention import sageattn_qk_int8_pv_fp8_cuda"))
    assert told["library.needs_sage_2"] == {"version": "1.0.6"}
    assert "library.needs_sage_3" in explained(
        raising("kj", "raise ImportError(\"No module named 'sageattn3'\")")
    )


def test_comfy_kitchens_errors_get_their_own_causes():
    kitchen, x = pytest.importorskip("comfy_kitchen"), torch.ones(1, 2, 8, 64)
    driver = "raise RuntimeError('CUDA driver version is insufficient for CUDA runtime version')"
    for work, code in (
        (lambda: kitchen.not_yet_there, "library.kitchen_version"),
        (lambda: kitchen.int8_attention(x[0], x, x), "library.kitchen_attention.fix"),
        (lambda: kitchen.registry.get_implementation("none"), "library.kitchen_no_kernel"),
        (raising("comfy_kitchen.backends.cuda", driver), "library.kitchen_driver"),
    ):
        assert code in explained(work)
    assert "failure.unrelated" in explained(raising("some_pack", driver))


def test_a_node_that_lacks_triton_is_offered_the_script_and_a_blocked_file_is_named():
    error = ModuleNotFoundError("No module named 'triton'")
    finding = failures.explain(calls.router(), Scope("3", "Node"), NO_INPUTS, error)
    assert finding.offers_triton_script
    blocked = "raise OSError('[WinError 4551] An Application Control policy has blocked this file')"
    assert "start.unblock" in explained(raising("triton.runtime.build", blocked))
