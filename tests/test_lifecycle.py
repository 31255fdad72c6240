"""install(), uninstall() and living with other code that patches SDPA: field cases 1, 2 and 4."""

import importlib.util
import logging
import os
import subprocess
import sys
import types

import pytest
import torch
import torch.nn.functional as F
from attention_router.runtime import api
from attention_router.runtime.patches import other_packs
from support import calls, described, pack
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
            id(F.scaled_dot_product_attention),
            torch.backends.cuda.cudnn_sdp_enabled(),
            {name: value for name, value in os.environ.items() if "TRITON" in name},
        )

    before = state()
    api.install()
    once = state()
    api.install()
    assert state() == once and once[0] != id(NATIVE) and once[1] is False
    calls.run(calls.make())
    assert calls.counts() == {"sdpa": 1}
    api.uninstall()
    assert state() == before


def test_the_variable_switches_it_off(monkeypatch):
    monkeypatch.setenv("ATTENTION_ROUTER", " OFF ")
    api.install()
    assert F.scaled_dot_product_attention is NATIVE


def test_refused_calls_log_nothing(public, caplog):
    described.start()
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
        spec = importlib.util.spec_from_file_location("speedy", path)
        module = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, "speedy", module)
        spec.loader.exec_module(module)
        return module

    yield load
    api.uninstall()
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
HALF_ONLY = """
from sageattention import sageattn
original = F.scaled_dot_product_attention
def patched(q, k, v, attn_mask=None, **options):
    if q.element_size() == 2 and attn_mask is None:
        return sageattn(q, k, v)
    return original(q, k, v, attn_mask, **options)
F.scaled_dot_product_attention = patched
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
    "source",
    [RAW, NAIVE_FALLBACK, DROPS_MASK, HALF_ONLY],
    ids=["raw", "recursive", "drops the mask", "half only"],
)
def test_a_harmful_replacement_is_taken_back_and_its_pack_named(other_pack, source, we_are_first):
    if source in (RAW, HALF_ONLY):
        pytest.importorskip("sageattention")
    if we_are_first:
        api.install()
    other_pack(source)
    api.install()
    assert_crash_cases_are_right()
    assert calls.notes("hook-taken-back")[0].summary.values["pack"].startswith("speedy")
    assert sum(calls.counts().values()) == 2


@pytest.mark.parametrize("we_are_first", [False, True])
def test_a_sound_wrapper_keeps_seeing_calls_also_after_uninstall(other_pack, we_are_first):
    if we_are_first:
        api.install()
    module = other_pack(WRAPPER)
    api.install()
    module.seen.clear()
    assert_crash_cases_are_right()
    assert module.seen == [16, 16] and sum(calls.counts().values()) == 2
    assert calls.notes("hook-wrapped")[0].summary.values["pack"] == "speedy"
    api.uninstall()
    assert_crash_cases_are_right()
    assert F.scaled_dot_product_attention is module.patched and sum(calls.counts().values()) == 2


def test_cudnn_is_turned_off_again_but_not_inside_a_callers_own_choice(other_pack):
    api.install()
    other_pack("import torch\ntorch.backends.cuda.enable_cudnn_sdp(True)")
    api.current().hooks.recheck()
    assert not torch.backends.cuda.cudnn_sdp_enabled()
    assert [each.kind for each in calls.notes("cudnn")] == ["cudnn-re-enabled"]
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.CUDNN_ATTENTION):
        api.current().hooks.recheck()
        assert torch.backends.cuda.cudnn_sdp_enabled()


def test_a_planted_flash_attn_is_never_routed_to(public, monkeypatch):
    stub = types.ModuleType("flash_attn")
    stub.flash_attn_func = None
    monkeypatch.setitem(sys.modules, "flash_attn", stub)
    described.start()
    with public.use("flash"):
        assert calls.run(calls.make(), public.explain).reasons == (
            "flash: flash_attn is not installed",
        )
    assert [finding.id for finding in other_packs.planted_stubs()] == ["stub-planted:flash_attn"]


IMPORTS_BY_NAME = """
from torch.nn.functional import scaled_dot_product_attention
from torch.nn.functional import scaled_dot_product_attention as attend
kept_on_purpose = F.scaled_dot_product_attention
"""


@pytest.mark.parametrize("we_are_first", [False, True])
def test_sdpa_imported_by_name_is_routed_and_given_back(other_pack, we_are_first):
    if we_are_first:
        api.install()
    module = other_pack(IMPORTS_BY_NAME)
    api.install()
    for function in (module.scaled_dot_product_attention, module.attend, module.kept_on_purpose):
        calls.run(calls.make(), function)
    assert calls.counts() == {"sdpa": 2 + we_are_first}
    api.uninstall()
    assert module.scaled_dot_product_attention is NATIVE and module.attend is NATIVE


def test_a_program_may_move_its_home_between_installs(public, monkeypatch, tmp_path):
    (tmp_path / "settings.json").write_text('{"backend": "sdpa"}')
    monkeypatch.setenv("ATTENTION_ROUTER_HOME", str(tmp_path))
    public.install()
    calls.run(calls.make())
    assert calls.rows()[0]["requested"] == "sdpa"
