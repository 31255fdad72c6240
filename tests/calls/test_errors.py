"""Each matcher of error text, on whole messages."""

import pytest
import torch
from attention_router.runtime.calls import errors
from attention_router.runtime.calls.scope import Scope
from attention_router.runtime.comfy import failures
from attention_router.runtime.comfy.graph import Graph
from attention_router.runtime.doctor import tracebacks
from attention_router.runtime.guards import self_test
from support import calls, described, faulty, gpu_errors, said

NO_INPUTS = Graph({}, {})


def kinds(error):
    tests = {
        "crash": errors.is_sticky,
        "memory": errors.is_out_of_memory,
        "RAM": errors.is_out_of_ram,
    }
    return {kind for kind, test in tests.items() if test(error)}


def explained(error, module):
    with pytest.raises(type(error)):
        exec("raise error", {"__name__": module, "error": error})  # noqa: S102
    return said.by(failures.explain(calls.router(), Scope("3", "Node"), NO_INPUTS, error))


@pytest.mark.parametrize("name", gpu_errors.DESCRIPTIONS)
def test_each_form_of_an_error_is_of_one_kind(name):
    is_memory = name == "MemoryAllocation"
    expected = {"crash"} if name in gpu_errors.FATAL else {"memory"} if is_memory else set()
    for error in gpu_errors.every_form(name):
        assert kinds(error) == expected, error
        assert tracebacks.mentions_oom(str(error)) == is_memory, error


@pytest.mark.parametrize("text", gpu_errors.OUT_OF_VRAM, ids=lambda text: text[:40])
def test_allocators_and_libraries_that_lack_vram(text):
    assert kinds(RuntimeError(text)) == kinds(ValueError(f"It failed: {text}")) == {"memory"}
    assert tracebacks.mentions_oom(text)


def test_torchs_own_lack_of_ram():
    with pytest.raises(RuntimeError) as caught:
        torch.empty(2**60, dtype=torch.uint8)
    assert kinds(caught.value) == {"memory", "RAM"} and tracebacks.mentions_oom(str(caught.value))


@pytest.mark.parametrize(
    "text",
    [
        gpu_errors.CUBLAS_AFTER_A_CRASH,
        gpu_errors.NO_SDPA_KERNEL,
        "ptxas died of an illegal instruction",
        "No such file or directory: 'out of memory.png'",
        "cannot draw 'a letter with a misaligned address'",
        f"{gpu_errors.of_torch('InvalidValue', '2.14')}\n"
        "The CUDA driver logged these messages, which may provide useful details:\n"
        "Returning 2 (CUDA_ERROR_OUT_OF_MEMORY) from cuMemAlloc",
    ],
    ids=lambda text: text[:40],
)
def test_words_that_only_look_like_a_crash_or_a_lack_of_memory(text):
    assert kinds(RuntimeError(text)) == set()


@pytest.mark.parametrize(
    ("name", "module", "code"),
    [
        ("NoKernelImageForDevice", "sageattention.core", "failure.sage_build"),
        ("NoKernelImageForDevice", "comfy_kitchen.backends.cuda", "library.kitchen_no_kernel"),
        ("NoKernelImageForDevice", "some_pack", "failure.unrelated"),
        ("MemoryAllocation", "triton.runtime.jit", "memory.out_of_vram"),
        ("IllegalAddress", "sageattention.core", "failure.library"),
        ("IllegalAddress", "triton.runtime.jit", "failure.unrelated"),
    ],
)
def test_a_failed_node_gets_one_cause_whatever_the_form(name, module, code):
    for error in gpu_errors.every_form(name):
        assert code in explained(error, module), error


@pytest.mark.parametrize(
    ("name", "state"), [("MemoryAllocation", "unverified"), ("NoKernelImageForDevice", "broken")]
)
def test_a_self_test_that_raises_is_not_stored(monkeypatch, name, state):
    monkeypatch.setattr(self_test, "_signature_of", described.DescribedGpu().signature_of)
    for error in gpu_errors.every_form(name):
        found = self_test._verdict(faulty.Raises(error), torch.device("cpu"))
        assert (found["verdict"]["state"], found["lasting"]) == (state, False)


@pytest.mark.parametrize("version", gpu_errors.CLOSING_LINES)
def test_on_amd_a_fused_kernel_that_is_missing_gives_way_to_math(monkeypatch, version):
    def native(*args, **kwargs):
        if torch.backends.cuda.flash_sdp_enabled():
            raise gpu_errors.of_torch("InvalidDeviceFunction", version, "HIP")
        return calls.NATIVE(*args, **kwargs)

    described.start([], kind="rocm")
    monkeypatch.setattr(faulty.sdpa, "NATIVE", native)
    call = calls.make()
    assert calls.error(calls.run(call), call) < 0.01
