"""Who gets `int8` and `sparse`, on described GeForce machines with injected timings."""

import pytest
from attention_router.runtime.calls.choice import Choice, SparseOptions
from support import calls
from support.geforce import FLUX, PADDED, SHAPES, VAE, WAN, WITH_SAGE, WITH_TRITON, Machine
from support.reasons import SELECTOR, about, say, values

OWN = ("int8", "int8_pv_fp16", "int8_pv_int8", "int8_pv_fp8", "sparse")
TIMES = {"int8_pv_fp16": 3.3, "int8_pv_int8": 2.8, "int8_pv_fp8": 2.4}


@pytest.fixture
def machine(monkeypatch):
    def machine(card="RTX 4090", others=WITH_TRITON, **times):
        return Machine(monkeypatch, card, (*others, *OWN), **TIMES | times)

    return machine


@pytest.mark.parametrize(
    ("card", "times", "expected"),
    [
        ("RTX 2060", {}, "kitchen"),
        ("RTX 3060", {}, "int8_pv_int8"),  # it has no FP8
        ("RTX 4090", {}, "int8_pv_fp8"),
        ("RTX 4090", {"int8_pv_fp16": 2.42}, "int8_pv_fp16"),  # a tie goes to the more exact
        ("RTX 5090", {"kitchen": 2}, "kitchen"),
    ],
    ids=str,
)
def test_without_sage_auto_takes_the_quickest_8_bit_kernel(machine, card, times, expected):
    assert machine(card, **times).runs(WAN) == expected


def test_auto_keeps_a_sage_that_is_nearly_as_quick_and_fastest_does_not(machine):
    pc = machine(others=WITH_SAGE, sage=2.6)
    assert pc.runs(WAN) == "sage"
    assert pc.runs(WAN, choice="fastest") == "int8_pv_fp8"
    assert set(pc.raced) & set(OWN) == set(TIMES)


def test_the_name_int8_means_its_quickest_variant_and_is_no_fallback(machine):
    pc, strictly = machine(), Choice("int8", SELECTOR, strict=True)
    assert pc.runs(PADDED, choice=strictly) == pc.runs(WAN, choice=strictly) == "int8_pv_fp8"
    with pytest.raises(RuntimeError, match="head_dim 512 is not from 1 to 128"):
        pc.route(SHAPES["vae-1024px"], choice=strictly)


def test_other_cards_are_refused_with_the_reason(machine):
    pc = machine("RTX 2060")
    for name in "int8", "sparse":
        assert values(pc.route(WAN, choice=name).reasons[0], "refusal.arch_unknown")["arch"] == 75


def test_sparse_runs_only_where_it_is_chosen(machine):
    pc = machine(sparse=0.001)
    assert "sparse" not in {pc.runs(WAN), pc.runs(WAN, choice="fastest"), *pc.raced}
    route = pc.route(WAN, choice="sparse")
    assert (route.backend, route.sparse.variant) == ("sparse", "int8_pv_fp8")


def test_short_calls_run_as_under_auto_even_where_a_refusal_is_an_error(machine):
    pc, strictly = machine(others=WITH_SAGE, sage=2.6), Choice("sparse", SELECTOR, strict=True)
    route = pc.route(FLUX, choice=strictly)
    assert route.backend == "sage"
    assert route.reasons[0] == about(
        "sparse", say("sparse.too_short", axis="q_len", length=4608, least=12288)
    )
    assert pc.runs(SHAPES["wan-480p-cross"], choice=strictly) == "triton"
    with pytest.raises(RuntimeError, match="is_causal=True would be ignored"):
        pc.route(WAN, choice=strictly, mask="causal")


def test_as_the_setting_it_leaves_vaes_exact(machine):
    pc = machine()
    calls.configure(backend="sparse")
    assert (pc.runs(WAN), pc.runs(WAN, VAE)) == ("sparse", "triton")


def test_padded_keys_are_dropped_for_it(machine):
    assert machine().runs(WAN, choice="sparse", mask="key_padding") == "sparse unmasked"


def test_on_a_call_of_a_millisecond_its_fixed_cost_keeps_it_away(machine):
    pc, small = machine(others=WITH_SAGE, sage=1, int8_pv_fp8=1), {"heads": 1, "kv_heads": 1}
    assert (pc.runs(WAN, choice="sparse", **small), pc.runs(WAN, choice="sparse")) == (
        "sage",
        "sparse",
    )


def test_the_quicker_the_dense_route_the_smaller_the_share_that_pays(machine):
    pc = machine(others=WITH_SAGE, sage=1.2)
    assert 0.1 < pc.route(WAN, choice="sparse").sparse.most_that_pays < 0.25
    pc.times["sage"] = 0.5
    route = pc.route(WAN, choice="sparse", heads=12, kv_heads=12)
    assert route.backend == "sage" and route.reasons[0] == about("sparse", say("sparse.no_gain"))
    fixed = Choice("sparse", SELECTOR, sparse=SparseOptions(keep=0.9))
    assert pc.runs(WAN, choice=fixed, heads=12, kv_heads=12) == "sparse"
