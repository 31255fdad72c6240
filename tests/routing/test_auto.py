"""`auto` with no setting changed, on described GeForce machines with injected timings."""

from dataclasses import replace

import pytest
import torch
from attention_router.kernels.call import Call
from attention_router.kernels.contract import Support
from attention_router.runtime.calls.caller import DIRECT
from attention_router.runtime.calls.choice import NESTED, Choice
from attention_router.runtime.calls.samples import Shape
from attention_router.runtime.guards import self_test
from attention_router.runtime.routing.autotune import timings, warmup
from attention_router.runtime.system import host as host_module
from support import callers, calls, described, faulty
from support.geforce import (
    FLUX,
    PADDED,
    PORTABLE,
    PREFILL,
    SHAPES,
    TEXT_ENCODER,
    VAE,
    WAN,
    WITH_SAGE,
    WITH_TRITON,
    Machine,
)
from support.reasons import SELECTOR, about, codes, say, values


@pytest.fixture
def machine(monkeypatch):
    return lambda *args, **kwargs: Machine(monkeypatch, *args, **kwargs)


@pytest.mark.parametrize(
    ("card", "installed", "expected"),
    [
        # Wan in fp16, Flux in bf16, a padded prompt, SD 1.5, Wan's cross-attention, masked GQA
        ("RTX 2060", PORTABLE, "kitchen, kitchen, kitchen unmasked, sdpa, sdpa, sdpa"),
        ("RTX 2060", WITH_SAGE, "kitchen, kitchen, kitchen unmasked, sdpa, sdpa, sdpa"),
        ("RTX 3060", PORTABLE, "kitchen, kitchen, kitchen unmasked, cudnn, cudnn, sdpa"),
        ("RTX 3060", WITH_TRITON, "kitchen, kitchen, kitchen unmasked, triton, triton, triton"),
        ("RTX 4090", WITH_SAGE, "sage, sage, sage unmasked, triton, triton, triton"),
        ("RTX 4090", ("cudnn",), "cudnn, cudnn, cudnn, cudnn, cudnn, sdpa"),
        ("RTX 5090", WITH_SAGE, "sage, sage, sage unmasked, cudnn, cudnn, triton"),
    ],
)
def test_what_runs_on_windows(machine, card, installed, expected):
    pc = machine(card, installed)
    shapes = (WAN, FLUX, PADDED, SHAPES["sd15-self"], SHAPES["wan-480p-cross"])
    assert ", ".join([*map(pc.runs, shapes), pc.runs_if_mask_stays(PREFILL)]) == expected


def test_where_stock_has_flash_only_8_bit_and_masked_calls_are_timed(machine):
    pc = machine("RTX 4090", WITH_SAGE, windows=False)
    untimed = [SHAPES[name] for name in ("sd15-self", "vae-1024px", "wan-480p-cross", "clip-text")]
    assert {pc.runs(shape) for shape in untimed} == {"sdpa"} and pc.raced == []
    assert pc.runs(WAN) == "sage" and pc.raced == ["sdpa", "sage", "kitchen"]


@pytest.mark.parametrize(
    ("times", "expected"),
    [
        ({"sage": 6.2}, "sage"),  # within 5% of stock
        ({"sage": 6.4}, "triton"),
        ({"sage": 6.4, "triton": 6.4}, "cudnn"),
        ({"sage": 6.4, "sdpa": 6.25}, "sdpa"),
        ({"sage": 6.2, "sdpa": 6.1, "triton": 9}, "sdpa"),  # too short to pay
        ({"sage": 7, "triton": 2}, "triton"),
    ],
    ids=str,
)
def test_the_rule_gives_way_past_5_percent_and_cudnn_comes_last(machine, times, expected):
    route = machine("RTX 4090", WITH_SAGE, kitchen=9, **times).route(WAN)
    assert route.backend == expected
    assert ("route.slower" in codes(route.reasons)) == (expected != "sage")


@pytest.mark.parametrize(
    ("sage", "expected"), [(2.15, "sage"), (2.25, "kitchen"), (5.5, "kitchen"), (9, "kitchen")]
)
def test_sage_gives_way_to_an_8_bit_kernel_over_a_tenth_quicker(machine, sage, expected):
    pc = machine("RTX 4090", WITH_SAGE, sage=sage, kitchen=2)
    assert (pc.runs(WAN), pc.runs(PADDED)) == (expected, f"{expected} unmasked")
    if expected != "sage":
        slower = {"backend": "sage", "times": pytest.approx(sage / 2), "best": "kitchen"}
        assert values(pc.route(WAN).reasons, "route.slower") == slower
    assert pc.runs(WAN, choice="sage") == "sage"
    calls.configure(never_slower=False)
    assert pc.runs(WAN) == "sage"


def test_the_packs_own_kernel_races_sage_at_once(machine):
    pc = machine("RTX 4090", (*WITH_SAGE, "int8", "int8_pv_fp8"), int8_pv_fp8=1)
    assert pc.runs(WAN) == "int8_pv_fp8"


def test_an_exact_route_says_why_it_is_exact_and_why_it_is_not_sdpa(machine):
    exact, slower = machine("RTX 4090", ("cudnn",)).route(SHAPES["sd15-self"]).reasons
    assert values(exact, "refusal.head_dim")["head_dim"] == 40
    expected = {"backend": "sdpa", "times": pytest.approx(10 / 6), "best": "cudnn"}
    assert values(slower, "route.slower") == expected


def test_native_within_5_percent_of_stock_stays_and_nothing_else_is_timed(machine):
    pc = machine("RTX 3060", WITH_TRITON, sdpa=8.3, triton=1)
    assert pc.runs(SHAPES["sd15-self"]) == "sdpa" and pc.raced == ["sdpa", "cudnn"]


@pytest.mark.parametrize(("triton", "expected"), [(9.6, "sdpa"), (9.4, "triton")])
def test_masked_gqa_and_text_encoders_never_reach_cudnn_nor_time_it(machine, triton, expected):
    pc = machine("RTX 5090", WITH_TRITON, triton=triton)
    assert pc.runs_if_mask_stays(PREFILL) == pc.runs(FLUX, TEXT_ENCODER) == expected
    assert "cudnn" not in pc.raced
    assert pc.runs(FLUX, VAE) == pc.runs(PREFILL, mask=None, caller=VAE) == "cudnn"


def test_growing_lengths_leave_cudnn_but_a_prompt_and_its_negative_do_not(machine):
    pc = machine("RTX 5090", ("cudnn",))
    lengths = (4100, 4110, 4100, 4120, 4130, 4120, 4000)
    ran = []
    for tokens in lengths:
        pc.router.invalidate()
        ran.append(pc.runs(FLUX, q_len=tokens, kv_len=tokens))
    assert ran == ["cudnn"] * 3 + ["sdpa"] * 3 + ["cudnn"]


def test_small_calls_are_not_timed_and_stay_on_torch(machine):
    pc = machine("RTX 4090", WITH_SAGE)
    route = pc.route(Shape("", 1, 2, 2, 1024, 1024, 64))
    assert (route.backend, route.reasons) == (
        "sdpa",
        (about("sage", say("route.too_small")),),
    )
    assert (
        pc.runs(SHAPES["sdxl-cross"]) == "sdpa"
        and pc.runs(SHAPES["sdxl-cross"], choice="comfy") == "comfy"
    )
    assert pc.raced == []


def test_never_slower_false_gives_the_rule_to_the_letter(machine):
    pc = machine("RTX 4090", WITH_SAGE, sage=99)
    calls.configure(never_slower=False)
    assert [pc.runs(s) for s in (WAN, SHAPES["sd15-self"])] == ["sage", "sdpa"] and pc.raced == []


def test_allow_cudnn_false_keeps_it_out_of_every_mode(machine, monkeypatch):
    monkeypatch.setattr("attention_router.kernels.backends.own.can_compile", lambda: True)
    pc = machine("RTX 5090", (*WITH_TRITON, "cudnn_fp16"), cudnn_fp16=1, kitchen=20)
    calls.configure(allow_cudnn=False)
    ran = {pc.runs(FLUX, choice=choice) for choice in (None, "comfy", "fastest", "cudnn")}
    assert ran == {"triton"} and pc.runs(FLUX, choice="fastest", dtype="float32") == "triton"
    assert not [name for name in pc.raced if "cudnn" in name]
    assert "cudnn" not in [kernel.name for kernel in warmup.kernels_in_order_of_need(pc.router)]
    (row,) = [row for row in calls.live_report()["backends"] if row["name"] == "cudnn"]
    assert (row["usable"], row["detail"]) == (
        False,
        say("refusal.switched_off", setting="allow_cudnn"),
    )


def test_comfy_and_the_pytorch_flag_keep_up_but_a_chosen_kernel_runs_as_asked(machine):
    pc = machine("RTX 5090", WITH_SAGE, sage=99)
    assert pc.runs(FLUX, choice="comfy") == pc.runs(FLUX, VAE, NESTED) == "cudnn"
    assert [pc.runs(FLUX, choice=name) for name in ("sdpa", "sage")] == ["sdpa", "sage"]
    assert pc.runs(SHAPES["sd15-self"], choice="sage3") == "cudnn"
    assert pc.runs(FLUX, callers.comfy("other"), "comfy") == "comfy"
    assert pc.runs(FLUX, callers.comfy(only_because=callers.UNKNOWN_KEYWORD)) == "comfy"
    assert pc.runs(FLUX, callers.WRAPPER) == "comfy"
    pc.router.host.launch_flag, pc.router.host.launch_backend = "--use-pytorch", "sdpa"
    assert pc.runs(FLUX) == pc.runs(FLUX, VAE) == "cudnn"


def test_a_text_encoder_is_not_handed_to_a_function_that_would_reach_cudnn(machine):
    pc = machine("RTX 5090", ("cudnn",))
    assert pc.runs(FLUX, TEXT_ENCODER, "comfy") == "sdpa"


def test_a_call_that_must_raise_is_not_timed_first(machine):
    pc = machine("RTX 5090", ("cudnn",))
    with pytest.raises(RuntimeError, match="cannot run here"):
        pc.route(FLUX, choice=Choice("sage", SELECTOR, strict=True))
    assert pc.raced == []


def test_stock_is_xformers_where_comfyui_uses_it_and_torchs_order_for_direct_callers(machine):
    pc = machine("RTX 3060", ("cudnn", "xformers"), xformers=7)
    assert pc.runs(FLUX, callers.comfy("xformers")) == "xformers"
    assert pc.runs(FLUX, DIRECT) == "sdpa"


def test_kitchen_takes_over_where_sage_is_demoted(machine):
    pc = machine("RTX 4090", WITH_SAGE)
    plan = pc.plan(WAN)
    pc.router.health.ban(pc.router.kernels["sage"], plan.signature, "it failed")
    route = pc.route(WAN)
    assert (plan.route.backend, route.backend, route.reasons[0]) == (
        "sage",
        "kitchen",
        about("sage", say("failure.demoted", reason="it failed")),
    )


def test_language_models_and_precision_exact_stay_exact(machine):
    pc = machine("RTX 4090", WITH_SAGE)
    assert pc.runs(FLUX, mask="causal") == "triton"
    assert pc.candidates(FLUX, mask="causal_additive") == ["sage unmasked", "triton", "sdpa"]
    calls.configure(precision="exact")
    assert pc.route(WAN).reasons[0] == about("sage", say("exact.setting"))
    assert pc.runs(WAN) == "triton" and pc.runs(WAN, choice="sage") == "sage"


def test_sages_flag_makes_nothing_lossy_that_stock_and_auto_both_keep_exact(machine):
    pc = machine("RTX 4090", WITH_SAGE, windows=False)
    pc.router.host.launch_flag, pc.router.host.launch_backend = "--use-sage-attention", "sage"
    decoding = replace(SHAPES["qwen3-vl-decode"], mask=None)
    short = SHAPES["sdxl-cross"]
    assert {pc.runs(decoding, origin) for origin in (DIRECT, TEXT_ENCODER, VAE)} == {"sdpa"}
    assert pc.route(decoding, DIRECT).decided_by.code == "who.setting"
    assert pc.runs(FLUX, DIRECT, mask="causal") == pc.runs(short, mask="key_padding") == "sdpa"
    assert (pc.runs(short), pc.runs(PADDED)) == ("sage", "sage unmasked")
    assert pc.runs(short, mask="key_padding", choice="sage") == "sage unmasked"


def test_a_stored_route_stays_when_the_times_would_now_differ(machine):
    assert machine("RTX 4090", WITH_SAGE).runs(WAN) == "sage"
    later = machine("RTX 4090", WITH_SAGE, sage=99)
    assert later.runs(WAN) == "sage" and later.raced == []


@pytest.mark.parametrize("found", ["capturing", say("irregular.gradients")])
def test_where_nothing_can_be_timed_the_rule_stands(machine, monkeypatch, found):
    pc = machine("RTX 4090", WITH_TRITON)
    described.in_mode(monkeypatch, found)
    assert pc.runs(SHAPES["sd15-self"]) == "sdpa" and pc.raced == []


@pytest.mark.parametrize("name", ["sage", "kitchen"])
@pytest.mark.parametrize("rows", [1, 64], ids=["a row for all", "a row for each query"])
def test_masks_that_hide_whole_keys_or_nothing_reach_the_8_bit_kernel(enlist, name, rows):
    enlist(faulty.Timed(name, support=Support(masks=name == "kitchen")))
    call, hidden = calls.make(batch=2), torch.zeros(2, 1, rows, 64, dtype=torch.float16)
    padded = hidden.index_fill(3, torch.arange(40, 64), float("-inf"))
    for mask, expected in (
        (hidden, name),
        (padded, name),
        (hidden + torch.randn(64).half(), "sdpa"),
    ):
        calls.next_prompt()
        masked = calls.with_bias(call, mask)
        assert calls.error(calls.run(masked), masked) < 1e-3 and calls.counts() == {expected: 1}


def test_the_whole_path_from_timing_to_a_guarded_cudnn_call(enlist, monkeypatch):
    monkeypatch.setattr(timings, "SMALLEST_TIMED_FLOPS", 0)
    described.inject_times(monkeypatch)
    cudnn = enlist(faulty.Timed("cudnn", 0.5, bits=16), gpu={"prefers_cudnn": True})
    calls.configure(never_slower=True)
    calls.router().host.had_cudnn, call = True, calls.make()
    calls.run(call)
    cudnn.spoil = faulty.Raises(RuntimeError("No valid execution plans built")).spoil
    assert all(torch.equal(calls.run(call), calls.exact(call)) for _ in range(2))
    assert calls.counts() == {"cudnn": 1, "sdpa": 2}


INT8 = "int8_pv_fp16 int8_pv_int8 int8_pv_fp8"


@pytest.mark.parametrize(
    ("settings", "flag", "expected"),
    [
        ({}, None, f"sage kitchen {INT8} cudnn triton"),
        ({"precision": "exact"}, None, "cudnn triton"),
        ({"never_slower": False}, None, f"sage kitchen {INT8}"),
        ({"backend": "sdpa"}, None, ""),
        ({"backend": "sdpa"}, "flash", "flash cudnn triton"),
        ({"backend": "fastest", "precision": "exact"}, None, "cudnn triton flash xformers"),
    ],
    ids=str,
)
def test_start_up_tests_what_the_first_prompt_will_need(monkeypatch, settings, flag, expected):
    described.start()
    calls.configure(**settings)
    calls.router().host.launch_backend = flag
    monkeypatch.setattr(calls.router().self_tests, "is_testable", lambda *_: True)
    assert [k.name for k in warmup.kernels_in_order_of_need(calls.router())] == expected.split()


@pytest.mark.slow
def test_after_getting_ready_a_prompt_starts_no_process_and_ends_compiling_ahead(
    enlist, monkeypatch
):
    enlist(faulty.Lossy(), faulty.Third(), trusted=False)
    warmup.get_ready(calls.router())
    verdicts = calls.router().self_tests
    assert verdicts.may_precompile and len(verdicts.store.entries()) == 2
    monkeypatch.delattr("attention_router.runtime.system.process.run_job")
    calls.next_prompt()
    calls.run(calls.make())
    assert calls.counts() == {"sage": 1} and not verdicts.may_precompile


def test_compiling_ahead_runs_each_common_shape_and_survives_errors(monkeypatch):
    answers, kernels = [], [faulty.Raises(), faulty.Lossy()]
    monkeypatch.setattr(self_test, "answer", answers.append)
    self_test.fill_tritons_cache(kernels, torch.device("cpu"))
    assert [kernel.calls for kernel in kernels] == [len(self_test.COMMON)] * 2
    assert len(answers) == 2 * len(self_test.COMMON)  # each renews the child's time limit


def test_a_wait_for_the_compiler_is_explained_only_once_it_is_noticeable(enlist, monkeypatch):
    kernel, shown = enlist(faulty.Timed(compiles=True)), []
    calls.router().host.show_progress = shown.append
    calls.run(calls.make(8))
    assert shown == []
    monkeypatch.setattr(host_module, "NOTICEABLE_SECONDS", 0)

    def wait_until_shown(out, *_):
        while not shown:
            pass
        return out

    kernel.spoil = wait_until_shown
    calls.run(calls.make(64))
    assert values(shown, "progress.compiling")["backend"] == "sage" and shown[1:] == [""]


def test_never_slower_leaves_alone_what_it_cannot_time(machine):
    pc = machine("RTX 5090", WITH_TRITON)
    q = torch.empty(1, 24, 4096, 128, dtype=torch.float16, device="meta")
    assert pc.router.plan_for(Call(q, q, q, dropout_p=0.1), VAE).route.backend == "sdpa"
    amd = described.start(pc.router.kernels.values(), kind="rocm")
    assert amd.plan_for(Call(q, q, q), callers.comfy("xformers", owner="torch")).route.reasons == (
        say("route.hosts_choice", device="rocm"),
    )
    assert pc.raced == []


def test_only_cudnn_is_kept_from_masked_gqa(machine):
    pc = machine("RTX 3060", ("xformers",), xformers=7)
    assert pc.runs(PREFILL, callers.comfy("xformers")) == "xformers"


def test_a_mask_with_a_row_for_each_query_is_removed_for_kitchen_too(machine):
    pc = machine("RTX 4090", PORTABLE)
    assert pc.runs(FLUX, mask="causal_additive") == "kitchen unmasked"


@pytest.mark.parametrize("size", ["batch", "q_len", "kv_len"])
def test_any_size_that_keeps_changing_takes_cudnn_away_but_no_other_kernel(machine, size):
    pc = machine("RTX 5090", ("cudnn", "triton"))
    start = 20 if size == "batch" else 5000
    sizes = [{size: start - n} for n in range(8)]
    assert [pc.runs(FLUX, choice="cudnn", **each) for each in sizes] == ["cudnn"] * 6 + [
        "triton"
    ] * 2
    assert {pc.runs(FLUX, choice="triton", **each) for each in sizes} == {"triton"}


def test_explain_gives_the_rules_route_until_there_are_times_and_then_theirs(
    enlist, public, monkeypatch
):
    monkeypatch.setattr(timings, "SMALLEST_TIMED_FLOPS", 0)
    described.inject_times(monkeypatch)
    enlist(faulty.Timed("sage", 2))
    calls.configure(never_slower=True)
    before = calls.run(calls.make(), public.explain)
    calls.run(calls.make())
    after = calls.run(calls.make(), public.explain)
    assert (before.backend, after.backend) == ("sage", "sdpa")
    assert "not been timed" in before.reasons[-1] and "not been timed" not in str(after.reasons)
    calls.configure(backend="fastest")
    assert calls.run(calls.make(), public.explain).backend == "sdpa"


def test_a_mask_is_not_read_during_graph_capture(machine, monkeypatch):
    pc = machine("RTX 4090", WITH_SAGE)
    assert pc.runs(PADDED, choice="sage") == "sage unmasked"
    calls.configure(guards=False)
    described.has_run(monkeypatch)
    described.in_mode(monkeypatch, "capturing")
    assert "unmasked" not in pc.runs(PADDED, choice="sage")


@pytest.mark.parametrize("name", ["sage", "kitchen"])
@pytest.mark.parametrize("in_place", [False, True])
def test_no_mask_changes_what_runs_a_later_one(enlist, name, in_place):
    enlist(
        faulty.Timed(name, support=Support(masks=name == "kitchen"), spoil=lambda x, *_: x * 1.01)
    )
    call, hidden = calls.make(), torch.arange(64) >= 40
    mask = torch.zeros(1, 1, 1, 64, dtype=torch.float16)
    for bias in (float("-inf"), -3.0, float("-inf"), -3.0):
        mask = (mask if in_place else mask.clone()).masked_fill_(hidden, bias)
        masked = calls.with_bias(call, mask)
        assert torch.equal(calls.run(masked), calls.exact(masked)) == (bias == -3)
    assert calls.counts() == {name: 2, "sdpa": 2}
    assert calls.rows()[1]["reasons"] == [
        about(name, say("refusal.mask_stays", mask=say("shape.additive")))
    ]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(("size", "backend"), [(1, "sage"), (60, "sdpa")])
def test_a_key_is_dropped_only_if_no_score_makes_up_for_its_bias(enlist, dtype, size, backend):
    enlist(faulty.Timed())
    call = calls.make(256, dtype=dtype)
    call.q[:, :, 101] = call.k[:, :, 200] = size  # a score of 28,800, in a row that is not sampled
    masked = calls.with_bias(call, (torch.arange(256) >= 200).to(call.q.dtype)[None] * -1e4)
    # torch 2.4's own kernel for the CPU overflows on that score in fp16.
    torch.testing.assert_close(
        calls.run(masked), calls.exact(masked), rtol=0, atol=0.01, equal_nan=backend == "sdpa"
    )
    assert calls.counts() == {backend: 1}


def test_what_is_left_of_a_masked_call_must_suit_the_kernel_too(enlist):
    enlist(faulty.Timed(), masks_key_tail=False)
    for shown in (128, 77):
        calls.run(calls.with_bias(calls.make(256), (torch.arange(256) < shown)[None]))
    assert (
        calls.counts() == {"sage": 1, "sdpa": 1}
        and values(calls.rows(), "refusal.key_padding")["kv_len"] == 77
    )


def test_a_layer_that_its_data_demoted_gets_the_exact_kernel_that_keeps_up_with_stock(machine):
    pc = machine("RTX 5090", WITH_SAGE)
    plan = pc.plan(WAN)
    assert pc.candidates(WAN) == ["sage", "sdpa"] and "triton" not in pc.raced
    health = pc.router.health
    health.demote(health.record(pc.router.kernels["sage"], plan.signature), "why")
    assert pc.candidates(WAN) == ["sage", "cudnn", "sdpa"]
