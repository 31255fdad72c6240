"""Which kernel `sparse` runs on, on described machines."""

import pytest
from attention_router.kernels.backends.kitchen import SparseKitchen
from attention_router.runtime.system.settings import BACKENDS
from support import geforce
from support.geforce import WAN
from support.reasons import codes

WITH_KITCHEN = ("kitchen", "cudnn", "sparse_kitchen")
WITH_BOTH = (*WITH_KITCHEN, "sparse", "int8", "int8_pv_int8")


@pytest.fixture
def machine(monkeypatch):
    monkeypatch.setattr(SparseKitchen, "support_on", lambda kernel, _: kernel.support)
    return lambda *given, **times: geforce.Machine(monkeypatch, *given, **times)


@pytest.mark.parametrize(
    ("card", "installed", "int8_ms", "expected"),
    [
        ("RTX 4090", WITH_KITCHEN, 0, "sparse_kitchen"),
        ("RTX 2060", WITH_BOTH, 1, "sparse_kitchen"),
        ("RTX 4090", WITH_BOTH, 4, "sparse"),
        ("RTX 4090", WITH_BOTH, 9, "sparse_kitchen"),
    ],
)
def test_it_takes_comfy_kitchens_kernel_where_ours_cannot_run_or_is_slower(
    machine, card, installed, int8_ms, expected
):
    pc = machine(card, installed, int8_pv_int8=int8_ms)
    route = pc.route(WAN, choice="sparse")
    assert route.backend == expected and 0.25 < route.sparse.most_that_pays <= 0.75
    assert pc.candidates(WAN, choice="sparse")[1:] == pc.candidates(WAN)


@pytest.mark.parametrize("tokens", [32760, 75600, 200_000])
def test_ours_needs_fewer_blocks_so_it_runs_where_its_twin_is_a_little_slower(machine, tokens):
    pc = machine("RTX 4090", WITH_BOTH, kitchen=4, int8_pv_int8=4.8)
    assert pc.route(WAN, choice="sparse", q_len=tokens, kv_len=tokens).backend == "sparse"


def test_a_call_that_the_present_kernel_refuses_gets_that_reason_and_not_the_absent_ones(machine):
    route = machine("RTX 2060", WITH_BOTH).route(WAN, choice="sparse", kv_heads=8)
    assert not route.sparse and "refusal.grouped" in codes(route.reasons)
    assert "refusal.arch_unknown" not in codes(route.reasons)


def test_with_an_old_comfy_kitchen_and_no_kernel_of_ours_it_says_to_update_comfyui(machine):
    pc = machine("RTX 2060", WITH_BOTH)
    old = pc.router.kernels["sparse_kitchen"]
    old.load, old.device_refusals = lambda: "0.2.31", old.library_refusals
    route = pc.route(WAN, choice="sparse")
    assert route.backend == "kitchen" and "refusal.kitchen_no_sparse" in codes(route.reasons[0])


def test_users_name_only_sparse():
    assert "sparse" in BACKENDS and "sparse_kitchen" not in BACKENDS
