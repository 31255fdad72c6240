"""Models that call comfy-kitchen themselves. The real one is in gpu/test_direct.py."""

import sys
import types

import pytest
import torch
from attention_router.kernels.backends import kitchen
from support import by_hand, calls, described
from support.by_hand import error

Q, K, V = by_hand.randn(3, 1, 2, 40, 64)
EXACT = calls.NATIVE(Q.double(), K.double(), V.double())
SOURCE = """
def int8_attention(q, k, v, *, scale=None, attn_mask=None):
    return NATIVE(q, k, v, attn_mask, scale=scale) * factor
int8_attention_is_available = lambda device: True
factor = 1.01
"""


@pytest.fixture
def library(monkeypatch):
    pytest.importorskip("comfy_kitchen")  # a backend counts only if its package is installed
    module = types.ModuleType("comfy_kitchen")
    module.NATIVE = calls.NATIVE
    exec(SOURCE, vars(module))  # noqa: S102
    monkeypatch.setitem(sys.modules, "comfy_kitchen", module)
    monkeypatch.setattr(kitchen, "_library", lambda: module)
    monkeypatch.setattr(kitchen.Kitchen, "load", lambda _: "0.2.44")
    kernels = [kitchen.Kitchen()]
    described.trust(described.start(kernels), kernels)
    calls.configure(never_slower=False)
    return module


class VideoVAE(torch.nn.Module):
    def forward(self, attend):
        return attend(Q, K, V)


def test_a_call_keeps_its_kernel_and_scale_and_is_reported_also_when_compiled(library):
    attend = lambda: library.int8_attention(Q, K, V, scale=0.05)  # noqa: E731
    expected = calls.NATIVE(Q.double(), K.double(), V.double(), scale=0.05)
    for run in (attend, torch.compile(attend, backend="eager", fullgraph=True)):
        assert 0.008 < error(run(), expected) < 0.012
    assert calls.counts() == {"kitchen": 2}
    assert {(row["function"], row["guarded"]) for row in calls.rows()} == {("int8_attention", True)}


def test_a_result_that_is_not_finite_is_replaced(library):
    library.factor = float("nan")
    assert error(library.int8_attention(Q, K, V), EXACT) < 1e-3


def test_it_runs_as_called_even_in_a_vae_until_precision_is_exact(library):
    assert error(VideoVAE()(library.int8_attention), EXACT) > 0.008
    calls.configure(precision="exact")
    assert error(library.int8_attention(Q, K, V), EXACT) < 1e-3
    assert calls.counts() == {"kitchen": 1, "sdpa": 1}
    with calls.api.use("kitchen"):
        assert error(VideoVAE()(library.int8_attention), EXACT) > 0.008
