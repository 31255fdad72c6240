"""install(), uninstall() and living with other code that patches SDPA: field cases 1, 2 and 4."""

import logging
import os
import subprocess
import sys
import types

import pytest
import torch
import torch.nn.functional as F
from attention_router.runtime.hooks import lifecycle
from support import calls, pack
from support.calls import NATIVE

CRASHERS = ({"head_dim": 512}, {"dtype": "float32"})


def assert_crash_cases_are_right():
    for sizes in CRASHERS:
        call = calls.make(16, **sizes)
        assert torch.equal(calls.run(call), calls.run(call, NATIVE))


def test_importing_patches_nothing_and_needs_no_torch():
    code = "from support import pack; import sys; pack.load(); print('torch' in sys.modules)"
    printed = subprocess.run(
        [sys.executable, "-c", code], cwd=pack.ROOT / "tests", capture_output=True, text=True
    )
    assert printed.stdout.strip() == "False"


def test_install_twice_is_harmless_and_uninstall_restores_everything():
    def state():
        return (
            F.scaled_dot_product_attention,
            torch.backends.cuda.cudnn_sdp_enabled(),
            {name: value for name, value in os.environ.items() if "TRITON" in name},
        )

    before = state()
    lifecycle.install()
    once = state()
    lifecycle.install()
    assert state() == once and once[0] is not NATIVE and once[1] is False
    calls.run(calls.make())
    assert calls.counts() == {"sdpa": 1}
    lifecycle.uninstall()
    assert state() == before


def test_the_variable_switches_it_off(monkeypatch):
    monkeypatch.setenv("ATTENTION_ROUTER", " OFF ")
    lifecycle.install()
    assert F.scaled_dot_product_attention is NATIVE


def test_refused_calls_log_nothing(router, describe_cpu_as, caplog):
    describe_cpu_as()
    with caplog.at_level(logging.INFO):
        for _ in range(20):
            assert_crash_cases_are_right()
    assert caplog.records == [] and [row["count"] for row in calls.rows()] == [20, 20]


@pytest.fixture
def other_pack(tmp_path, monkeypatch):
    """Runs source as a loaded custom node pack."""

    def load(source):
        path = tmp_path / "custom_nodes" / "speedy" / "__init__.py"
        path.parent.mkdir(parents=True)
        path.write_text(f"import torch.nn.functional as F\n{source}")
        module = types.ModuleType("speedy")
        module.__file__ = str(path)
        monkeypatch.setitem(sys.modules, "speedy", module)
        exec(compile(path.read_text(), str(path), "exec"), vars(module))
        return module

    yield load
    lifecycle.uninstall()
    F.scaled_dot_product_attention = NATIVE


RAW = "from sageattention import sageattn\nF.scaled_dot_product_attention = sageattn"
NAIVE_FALLBACK = """
def patched(*args, **kwargs):
    return F.scaled_dot_product_attention(*args, **kwargs)
F.scaled_dot_product_attention = patched
"""
DROPS_MASK = """
original = F.scaled_dot_product_attention
F.scaled_dot_product_attention = lambda q, k, v, *args, **kwargs: original(q, k, v)
"""
WRAPPER = """
original, seen = F.scaled_dot_product_attention, []
def patched(*args, **kwargs):
    seen.append(args[0].shape[2])
    return original(*args, **kwargs)
F.scaled_dot_product_attention = patched
"""


@pytest.mark.parametrize("we_are_first", [False, True])
@pytest.mark.parametrize(
    "source", [RAW, NAIVE_FALLBACK, DROPS_MASK], ids=["raw", "recursive", "drops the mask"]
)
def test_a_harmful_replacement_is_taken_back_and_its_pack_named(other_pack, source, we_are_first):
    if source is RAW:
        pytest.importorskip("sageattention")
    if we_are_first:
        lifecycle.install()
    other_pack(source)
    lifecycle.install()
    assert_crash_cases_are_right()
    assert calls.notes("hook-taken-back")[0].summary.startswith("speedy")
    assert sum(calls.counts().values()) == 2


@pytest.mark.parametrize("we_are_first", [False, True])
def test_a_sound_wrapper_keeps_seeing_calls_also_after_uninstall(other_pack, we_are_first):
    if we_are_first:
        lifecycle.install()
    module = other_pack(WRAPPER)
    lifecycle.install()
    assert_crash_cases_are_right()
    assert module.seen.count(16) == 2 and sum(calls.counts().values()) == 2
    assert calls.notes("hook-wrapped")[0].summary.startswith("speedy wraps")
    lifecycle.uninstall()
    assert_crash_cases_are_right()
    assert F.scaled_dot_product_attention is module.patched and sum(calls.counts().values()) == 2


def test_cudnn_is_turned_off_again_but_not_inside_a_callers_own_choice(other_pack):
    lifecycle.install()
    other_pack("import torch\ntorch.backends.cuda.enable_cudnn_sdp(True)")
    lifecycle.recheck()
    assert not torch.backends.cuda.cudnn_sdp_enabled()
    assert calls.notes("cudnn")[0].summary.startswith("speedy turned")
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.CUDNN_ATTENTION):
        lifecycle.recheck()
        assert torch.backends.cuda.cudnn_sdp_enabled()


def test_a_planted_flash_attn_is_never_routed_to(router, describe_cpu_as, monkeypatch):
    from attention_router.runtime.hooks.packs import trial as other_packs

    stub = types.ModuleType("flash_attn")
    stub.flash_attn_func = None
    monkeypatch.setitem(sys.modules, "flash_attn", stub)
    describe_cpu_as()
    with router.use("flash"):
        assert calls.run(calls.make(), router.explain).reasons == (
            "flash: flash_attn is not installed",
        )
    assert [finding.id for finding in other_packs.planted_stubs()] == ["stub-planted:flash_attn"]
