"""uninstall() takes away only what is still ours, and what it must leave does nothing."""

import builtins
import importlib
import os
import sys
import types

import pytest
import torch
import torch.nn.functional as F
from attention_router.runtime import api
from attention_router.runtime.doctor import ptxas
from attention_router.runtime.patches import flash_provider
from support import calls, libraries
from torch.nn.attention.bias import CausalBias, causal_lower_right

Q = torch.randn(1, 2, 8, 64, generator=torch.Generator().manual_seed(0)).half()


def wrap(owner, name, seen):
    """As another pack would."""
    inner = getattr(owner, name)

    def wrapper(*args, **kwargs):
        seen.append(name)
        return inner(*args, **kwargs)

    setattr(owner, name, wrapper)
    return wrapper


@pytest.fixture
def keep(monkeypatch):
    """Puts an attribute back after the test."""
    return lambda owner, name: monkeypatch.setattr(owner, name, vars(owner)[name])


def test_wrappers_of_sdpa_from_before_and_after_us_both_keep_their_calls(keep):
    name, earlier, later = "scaled_dot_product_attention", [], []
    keep(F, name)
    wrap(F, name, earlier)
    api.install()
    theirs = wrap(F, name, later)
    api.uninstall()
    earlier.clear()
    assert torch.equal(F.scaled_dot_product_attention(Q, Q, Q), calls.NATIVE(Q, Q, Q))
    assert getattr(F, name) is theirs and earlier == later == [name] and calls.rows() == []


def test_a_wrapper_of_causal_bias_stays(keep):
    keep(CausalBias, "__torch_function__")
    api.install()
    ours = vars(CausalBias)["__torch_function__"].__func__
    theirs = CausalBias.__torch_function__ = classmethod(lambda *args, **more: ours(*args, **more))
    api.uninstall()
    assert vars(CausalBias)["__torch_function__"] is theirs
    out = F.scaled_dot_product_attention(Q, Q, Q, causal_lower_right(8, 8))
    assert torch.equal(out, calls.NATIVE(Q, Q, Q, is_causal=True))


def test_cudnn_that_another_pack_turned_on_stays_on():
    torch.backends.cuda.enable_cudnn_sdp(False)
    api.install()
    torch.backends.cuda.enable_cudnn_sdp(True)
    api.uninstall()
    assert torch.backends.cuda.cudnn_sdp_enabled()


def test_a_ptxas_variable_that_another_pack_set_stays(monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(ptxas, "variables", lambda _: {"LEFT": "ours", "CHANGED": "ours"})
    api.install()
    os.environ["CHANGED"] = "theirs"
    api.uninstall()
    assert os.environ["CHANGED"] == "theirs" and "LEFT" not in os.environ


def test_a_library_function_that_another_pack_redirected_too_keeps_its_code():
    with libraries.standing_in():
        from sageattention import sageattn

        original, expected = sageattn.__code__, sageattn(Q, Q, Q)
        api.install()
        copy = types.FunctionType(
            sageattn.__code__, sageattn.__globals__, None, sageattn.__defaults__
        )
        copy.__kwdefaults__ = sageattn.__kwdefaults__
        theirs = sageattn.__code__ = sageattn.__code__.replace(co_name="theirs")
        api.uninstall()
        try:
            assert sageattn.__code__ is theirs
            assert all(torch.equal(each(Q, Q, Q), expected) for each in (sageattn, copy))
            assert calls.rows() == []
        finally:
            sageattn.__code__ = original


def test_wrappers_of_the_flash_provider_stay_and_get_no_flash_attn(keep, monkeypatch):
    models, utilities = map(types.ModuleType, (flash_provider.MODELS, flash_provider.UTILITIES))
    members = {flash_provider.CHECK: lambda *_: "original", "_supports_flash_attn": True}
    model = models.PreTrainedModel = type("PreTrainedModel", (), members)
    utilities._lazy_imports = lambda _: "original"
    for module in (models, utilities):
        monkeypatch.setitem(sys.modules, module.__name__, module)
    places = [(builtins, "__import__"), (importlib, "import_module")]
    places += [(model, flash_provider.CHECK), (utilities, "_lazy_imports")]
    for place in places:
        keep(*place)
    calls.configure(provide_flash_attn=True)
    api.install()
    theirs = [wrap(*place, []) for place in places]
    api.uninstall()
    assert [getattr(*place) for place in places] == theirs
    assert getattr(model(), flash_provider.CHECK)("flash_attention_2") == "original"
    assert utilities._lazy_imports("flash_attention_2") == "original"
    if not importlib.util.find_spec("flash_attn"):
        with pytest.raises(ImportError):
            import flash_attn  # noqa: F401
