"""Routes over a grid of calls and described GPUs, with the real SageAttention's declarations."""

from contextlib import nullcontext
from dataclasses import asdict, replace

import pytest
import torch
from attention_router.kernels.backends import sage
from attention_router.kernels.contract import HALF, Kernel, Traits
from attention_router.kernels.registry import ADAPTERS, all_kernels
from attention_router.kernels.signature import Device, Signature
from attention_router.runtime.calls.caller import DIRECT
from attention_router.runtime.calls.choice import NESTED, WRAPPED, Choice
from attention_router.runtime.calls.errors import UnsupportedAttention
from attention_router.runtime.routing.request import (
    BY_MODEL,
    BY_SETTING,
    request_for,
)
from attention_router.runtime.system.host import Host
from attention_router.runtime.system.settings import Settings
from support import callers, calls, described, faulty, geforce
from support.reasons import SELECTOR, about, codes, say, values

KERNELS = {kernel.name: kernel for kernel in all_kernels()}
FIRST = sage.Build("1.0.6", 1)
SECOND = sage.Build("2.2.0", 2)
FORK = sage.Build("2.2.0+cu128torch2.9.0andhigher.post6", 2, fork=True, wide_heads=True)
CALL = Signature(Device("nvidia", 0, "", 86, True), 1, 8, 8, 2048, 2048, 128, "float16")


@pytest.fixture
def installed(monkeypatch):
    def install(build, traits=None, **gpu):
        monkeypatch.setattr(sage, "installed_build", lambda: build)
        router = described.start([KERNELS["sage"]], **gpu)
        calls.configure(never_slower=False)
        described.trust(router, [KERNELS["sage"]], **vars(traits or Traits()))

    return install


def explain(public, backend=None, change=None, **sizes):
    """As public.explain, but with the reasons still as messages."""
    call = calls.make(**{"q_len": 1024, **sizes}).replace(**(change or {}))
    with public.use(backend) if backend else nullcontext():
        return calls.router().explain(call)


@pytest.mark.parametrize("build", [FIRST, SECOND, FORK], ids=lambda build: build.version)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_auto_takes_sage_only_for_half_precision_and_three_head_dims(
    public, installed, build, dtype
):
    installed(build)
    widths = (32, 40, 64, 72, 96, 128, 160, 256, 384, 512)
    on_sage = [
        width for width in widths if explain(public, head_dim=width, dtype=dtype).backend == "sage"
    ]
    assert on_sage == ([] if dtype == "float32" else [64, 96, 128])
    assert calls.rows() == []


@pytest.mark.parametrize(
    ("build", "widths"), [(FIRST, [64]), (SECOND, [40, 64]), (FORK, [40, 64, 256])]
)
def test_choosing_sage_lifts_the_floor_and_takes_the_builds_head_dims(
    public, installed, build, widths
):
    installed(build)
    routes = {
        width: explain(public, "sage", q_len=64, head_dim=width) for width in (40, 64, 256, 512)
    }
    assert [width for width, route in routes.items() if route.backend == "sage"] == widths


@pytest.mark.parametrize(
    ("sizes", "change", "reason"),
    [
        (
            {"head_dim": 512},
            {},
            say(
                "refusal.head_dim",
                head_dim=512,
                allowed=say("refusal.one_of", values=(64, 96, 128)),
            ),
        ),
        ({"dtype": "float32"}, {}, say("refusal.dtype", dtype="float32", allowed=HALF)),
        ({"kv_len": 1023}, {}, say("route.under_sage_min", axis="kv_len", length=1023, least=1024)),
        (
            {"q_len": 16, "kv_len": 1024},
            {},
            say("route.under_sage_min", axis="q_len", length=16, least=1024),
        ),
        ({"mask": "causal_additive"}, {}, say("refusal.mask_stays", mask=say("shape.additive"))),
        (
            {"mask": "causal", "kv_len": 2048},
            {},
            say("exact.causal"),
        ),
        ({}, {"dropout_p": 0.1}, say("refusal.dropout", dropout=0.1)),
        ({}, {"scale": 1.0}, say("refusal.scale_large", scale=1.0, times=8.0)),
        (
            {"heads": 4, "kv_heads": 2},
            {"gqa": False},
            say("irregular.axis", axis="heads", query=4, key=2),
        ),
    ],
)
def test_each_refusal_has_one_reason_with_its_values(public, installed, sizes, change, reason):
    installed(SECOND)
    route = explain(public, None, change, **sizes)
    assert (route.backend, route.reasons) == ("sdpa", (about("sage", reason),))


def test_all_reasons_are_given_together(public, installed):
    installed(SECOND)
    assert len(explain(public, q_len=16, head_dim=512, dtype="float32").reasons) == 4


def test_a_build_that_weighs_key_padding_gets_only_lengths_where_that_is_negligible(
    public, installed
):
    installed(FIRST, Traits(masks_key_tail=False))
    lengths = (16, 64, 77, 257, 1024, 1025, 32760)
    assert [n for n in lengths if explain(public, "sage", kv_len=n).backend == "sage"] == [
        64,
        1024,
        32760,
    ]


@pytest.mark.parametrize(
    ("device", "dtype", "reason"),
    [
        ({"kind": "rocm"}, "float16", say("route.hosts_choice", device="rocm")),
        ({"kind": "mps"}, "float16", say("route.hosts_choice", device="mps")),
        ({"kind": "xpu"}, "float16", say("route.hosts_choice", device="xpu")),
        ({"arch": 75}, "bfloat16", say("refusal.bfloat16", arch=75)),
        (
            {"arch": 61},
            "float16",
            say("refusal.arch_unknown", arch=61, known=[f"sm{n}" for n in sage.FORK_ARCHS]),
        ),
    ],
)
def test_auto_never_takes_sage_on_unsuited_hardware(public, installed, device, dtype, reason):
    installed(FORK, **device)
    route = explain(public, dtype=dtype)
    assert route.backend == "sdpa" and values(route.reasons[0], reason.code) == reason.values


def test_the_tensors_own_gpu_decides(installed):
    installed(SECOND)
    on = {
        arch: replace(CALL, device=replace(CALL.device, arch=arch)) for arch in (75, 86, 100, 120)
    }
    assert [arch for arch, call in on.items() if not KERNELS["sage"].refusals(call)] == [86, 120]


def test_sizes_over_the_launch_grid_are_refused(installed):
    installed(SECOND)
    assert KERNELS["sage"].refusals(replace(CALL, batch=65536)) == [
        say("refusal.grid", axis="batch", size=65536, most=65535)
    ]


def test_a_selector_beats_the_launch_flag_which_beats_the_setting():
    flag, settings = Host("--use-sage-attention", "sage"), Settings(backend="sdpa")
    cases = ((None, Host()), (None, flag), (Choice("comfy", say("who.use")), flag))
    requests = [request_for(choice, callers.SAMPLER, host, settings) for choice, host in cases]
    assert [(request.backend, request.decided_by) for request in requests] == [
        ("sdpa", BY_SETTING),
        ("sage", say("who.flag", flag="--use-sage-attention")),
        ("comfy", say("who.use")),
    ]


def test_gradients_and_a_callers_own_kernel_choice_stay_with_torch(public, installed):
    installed(SECOND)
    call = calls.make(1024)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        assert "irregular.kernels_chosen" in codes(calls.router().explain(call).reasons)
    call.q.requires_grad_()
    assert calls.run(call, public.explain).reasons == ("sage: an input requires gradients",)


def test_a_missing_or_broken_sage_is_named_in_the_reason(public, monkeypatch):
    described.start([sage.Sage()])

    def fail():
        raise ImportError("DLL load failed while importing _fused")

    monkeypatch.setattr(sage, "installed_build", fail)
    error = values(explain(public).reasons, "refusal.does_not_load")["error"]
    assert error == "ImportError: DLL load failed while importing _fused"


def test_an_unknown_backend_is_refused_with_the_choices(public):
    with (
        pytest.raises(ValueError, match="'quick', but must be one of auto, sdpa"),
        public.use("quick"),
    ):
        pass


def test_each_adapter_is_listed_under_its_own_name():
    assert list(KERNELS) == list(ADAPTERS)


@pytest.mark.parametrize(
    ("name", "changes", "reason"),
    [
        ("flash", {"mask": "bool"}, say("refusal.mask", mask="bool")),
        (
            "flash",
            {"causal": True, "q_len": 8},
            say("refusal.causal_unequal", q_len=8, kv_len=2048),
        ),
        ("kitchen", {"causal": True}, say("refusal.causal")),
        ("sage3", {"kv_heads": 2}, say("refusal.grouped", heads=8, kv_heads=2)),
        ("sage3", {"scale": 0.1}, say("refusal.scale", scale=0.1)),
        ("triton", {"scale": -0.1}, say("refusal.scale_not_positive", scale=-0.1)),
        (
            "triton",
            {"dtype": "float64"},
            say("refusal.dtype", dtype="float64", allowed=(*HALF, "float32")),
        ),
        (
            "triton",
            {"heads": 65536, "kv_heads": 65536},
            say("refusal.grid", axis="heads", size=65536, most=65535),
        ),
        (
            "triton",
            {"device": Device("nvidia", arch=75)},
            say("refusal.arch_old", arch=75, least=80),
        ),
        ("triton", {"device": Device("rocm")}, say("refusal.not_nvidia", device="rocm")),
        ("triton", {"irregular": ("it is odd",)}, "it is odd"),
        (
            "flash",
            {"head_dim": 36},
            say(
                "refusal.head_dim",
                head_dim=36,
                allowed=say("refusal.multiples", step=8, least=8, most=256),
            ),
        ),
        ("cudnn", {"q_len": 1}, say("refusal.q_len", q_len=1, least=16)),
        ("cudnn", {"kv_len": 1}, say("refusal.one_key")),
    ],
)
def test_what_a_backend_does_not_declare_is_refused(monkeypatch, name, changes, reason):
    kernel = KERNELS[name]
    call = replace(CALL, device=replace(CALL.device, arch=120 if name == "sage3" else 86))
    if name in ("kitchen", "cudnn"):  # their builds here cannot run at all
        monkeypatch.setattr(kernel, "device_refusals", lambda device: [])
    assert kernel.refusals(call) == [] and kernel.refusals(replace(call, **changes)) == [reason]


HOSTED, ON_AMD = callers.SAMPLER, {"kind": "rocm"}
SHAPE = replace(geforce.FLUX, q_len=2048, kv_len=2048, dtype="float16")


@pytest.fixture
def plan(monkeypatch):
    """On an RTX 3060 with Sage, or with the backends that are `installed`."""

    def plan(backend=None, caller=DIRECT, shape=SHAPE, strict=False, **machine):
        installed, kind = machine.pop("installed", ["sage"]), machine.pop("kind", "nvidia")
        pc = geforce.Machine(monkeypatch, "RTX 3060", installed, windows=False, kind=kind)
        pc.refuse(*machine.pop("refused", ()))
        pc.router.host = machine.pop("host", Host())
        pc.router.settings = machine.pop("settings", Settings(never_slower=False))
        choice = Choice(backend, SELECTOR, strict) if isinstance(backend, str) else backend
        routes = (step.route for step in pc.plan(shape, caller, choice, **machine).steps)
        return [route for route in routes if not route.retries]

    return plan


@pytest.fixture
def decide(plan):
    return lambda *args, **kwargs: plan(*args, **kwargs)[0].backend


@pytest.fixture
def candidates(plan):
    return lambda *args, **kwargs: ", ".join(str(x.candidate) for x in plan(*args, **kwargs))


def test_the_policy_asks_for_self_tests_and_times_only_where_they_could_matter(monkeypatch):
    def asked(backend, refused=()):
        pc, tested = geforce.Machine(monkeypatch, "RTX 3060", ["sage", "triton"]), []

        def self_test(kernels, _device):
            tested.append({kernel.name for kernel in kernels})
            described.trust(pc.router, kernels)

        pc.router.settings, pc.router.self_tests.wait_for = Settings(never_slower=False), self_test
        pc.router.self_tests.store.clear()
        pc.router.timings.store.clear()
        pc.refuse(*refused)
        pc.plan(SHAPE, DIRECT, backend)
        return tested, set(pc.raced)

    assert asked("auto") == ([{"sage"}], set())
    assert asked("auto", refused=["sage"]) == ([], set())
    assert asked("fastest") == ([{"sage", "triton"}], {"sdpa", "sage", "triton"})


@pytest.mark.parametrize(
    ("backend", "caller", "more", "expected"),
    [
        ("sage", callers.comfy(only_because=callers.UNKNOWN_KEYWORD), {}, "comfy"),
        ("sage", callers.comfy(limit="upcast"), {}, "sdpa"),
        (None, callers.VAE, {}, "sdpa"),
        ("auto", callers.VAE, {}, "sdpa"),
        ("sage", callers.VAE, {}, "sage"),
        (None, callers.WRAPPER, {}, "comfy"),
        (NESTED, callers.WRAPPER, {}, "comfy"),
        (WRAPPED, callers.WRAPPER, {}, "sdpa"),
        ("sage", callers.WRAPPER, {}, "sage"),
        ("fastest", callers.WRAPPER, {}, "sage"),
        (WRAPPED, HOSTED, {}, "comfy"),
        ("comfy", HOSTED, {}, "comfy"),
        ("comfy", DIRECT, {}, "sdpa"),
        ("comfy", callers.comfy(owner="torch"), {}, "sdpa"),
        ("sdpa", HOSTED, {}, "sdpa"),
        (None, HOSTED, ON_AMD, "comfy"),
        ("sdpa", HOSTED, ON_AMD, "sdpa"),
    ],
)
def test_who_decides(decide, backend, caller, more, expected):
    assert decide(backend, caller, **more) == expected


def test_on_other_vendors_the_hosts_function_stands_in_for_a_refused_kernel(decide):
    caller = callers.comfy("other")
    assert decide("sage", caller, **ON_AMD, refused=["sage"]) == "comfy"
    assert decide("sage", HOSTED, **ON_AMD, refused=["sage"]) == "sdpa"
    assert decide("fastest", HOSTED, **ON_AMD, refused=["sage"]) == "comfy"
    assert decide("sage", caller, refused=["sage"]) == "sdpa"
    assert (
        decide(None, HOSTED, **ON_AMD, host=Host("--use-pytorch-cross-attention", "sdpa"))
        == "comfy"
    )


PREFERS = callers.preferring()
OVERRIDDEN, ON_KITCHEN = callers.overridden(), callers.comfy("kitchen")
WITH_KITCHEN = {"installed": ["sage", "kitchen"]}
EXACT = Settings(precision="exact", never_slower=False)


@pytest.mark.parametrize(
    ("backend", "caller", "more", "expected"),
    [
        (None, HOSTED, WITH_KITCHEN, "sage, sdpa"),  # never a second lossy kernel
        ("sdpa", HOSTED, {}, "sdpa"),
        ("triton", HOSTED, {"installed": ["triton"]}, "triton, sdpa"),
        (None, HOSTED, {"mask": "key_padding"}, "sage unmasked, sdpa"),
        (None, OVERRIDDEN, {}, "comfy, sage, sdpa"),
        ("sdpa", OVERRIDDEN, {}, "comfy, sdpa"),
        (None, OVERRIDDEN, {"settings": Settings(guards=False)}, "comfy"),
        (None, callers.overridden("kitchen"), WITH_KITCHEN, "kitchen, sdpa"),
        (None, callers.overridden("kitchen"), {}, "comfy, sage, sdpa"),
        ("comfy", HOSTED, {}, "comfy"),  # torch would only fail again
        ("comfy", ON_KITCHEN, WITH_KITCHEN, "kitchen, sdpa"),
        (None, ON_KITCHEN, ON_AMD, "comfy, sdpa"),
        (
            None,
            callers.comfy("kitchen", only_because=callers.UNKNOWN_KEYWORD),
            WITH_KITCHEN,
            "comfy",
        ),
        (None, callers.WRAPPER, {}, "comfy, sdpa"),
    ],
)
def test_the_order_of_the_candidates(candidates, backend, caller, more, expected):
    assert candidates(backend, caller, **more) == expected


@pytest.mark.parametrize(
    ("backend", "caller", "more", "expected"),
    [
        (None, PREFERS, {}, ("comfy", BY_MODEL)),
        (None, PREFERS, {"host": Host("--use-sage-attention", "sage")}, ("comfy", BY_MODEL)),
        (None, callers.preferring("kitchen"), WITH_KITCHEN, ("kitchen", BY_MODEL)),
        ("sdpa", PREFERS, {"strict": True}, ("sdpa", SELECTOR)),
        ("auto", PREFERS, {}, ("sage", SELECTOR)),
        ("comfy", PREFERS, {}, ("comfy", BY_MODEL)),
        ("auto", callers.preferring("sparse"), {}, ("comfy", BY_MODEL)),
        ("sage", callers.preferring("sparse"), {}, ("sage", SELECTOR)),
        (None, callers.preferring("sparse", "keyword"), {}, ("comfy", BY_MODEL)),
        (None, PREFERS, {"settings": EXACT}, ("sdpa", BY_SETTING)),
        (None, callers.preferring("sdpa"), {"settings": EXACT}, ("comfy", BY_MODEL)),
        (None, callers.preferring(limit="upcast"), {}, ("sdpa", BY_MODEL)),
        ("sdpa", OVERRIDDEN, {"settings": EXACT}, ("comfy", BY_MODEL)),
    ],
)
def test_a_checkpoints_preference_ranks_below_a_selector_and_precision_exact(
    plan, backend, caller, more, expected
):
    route = plan(backend, caller, **more)[0]
    assert (route.backend, route.decided_by) == expected
    assert bool(route.lost) == bool(caller.override)


@pytest.mark.parametrize(
    ("flag", "setting", "expected"),
    [
        *((flag, "auto", "sdpa") for flag in ("sdpa", "comfy", "flash")),
        ("sage", "auto", "sage"),
        ("sdpa", "sage", "sage"),
    ],
)
def test_under_an_exact_launch_flag_auto_makes_no_direct_call_lossy(
    decide, flag, setting, expected
):
    settings = Settings(setting, never_slower=False)
    assert decide(host=Host("--a-flag", flag), settings=settings) == expected


@pytest.mark.parametrize(
    ("caller", "expected"),
    [
        (callers.comfy("other"), "sdpa"),  # such as Sage, by its launch flag
        (HOSTED, "comfy"),
        (callers.comfy("other", "ops"), "comfy"),
        (callers.comfy("other", limit="upcast"), "comfy"),
    ],
)
def test_comfy_is_exact_outside_its_selectors_steps(decide, caller, expected):
    assert decide(Choice("comfy", SELECTOR, exact_because="an early step"), caller) == expected


def test_on_unsupported_error_raises_only_where_the_users_own_choice_is_refused(decide):
    with pytest.raises(UnsupportedAttention, match=r"selector “Quick”.*head_dim.* 512"):
        decide("sage", strict=True, head_dim=512)
    outside_window = Choice("sage", SELECTOR, True, exact_because="an early step")
    assert decide("sage", strict=True) == "sage"
    assert (
        decide("auto", strict=True, head_dim=512) == decide(outside_window, strict=True) == "sdpa"
    )
    assert decide("sage", callers.Caller(limit="upcast"), strict=True) == "sdpa"


SAGE_FLAG = Host("--use-sage-attention", "sage")


@pytest.mark.parametrize(
    ("caller", "host", "settings", "expected"),
    [
        (callers.VAE, SAGE_FLAG, Settings(), (BY_SETTING, True)),
        (
            callers.VAE,
            Host("--quad", "comfy"),
            Settings(),
            (say("who.flag", flag="--quad"), True),
        ),
        (callers.VAE, Host(), Settings("sage"), (BY_SETTING, True)),
        (
            callers.comfy(only_because=callers.UNKNOWN_KEYWORD),
            Host(),
            Settings(),
            (BY_MODEL, False),
        ),
        (HOSTED, Host(), Settings("sage", "exact"), (BY_SETTING, False)),
    ],
)
def test_who_is_named_as_deciding_and_whether_the_call_stays_exact(
    caller, host, settings, expected
):
    request = request_for(None, caller, host, settings)
    assert (request.decided_by, bool(request.exact_because)) == expected


def test_only_a_selector_takes_a_call_from_another_packs_wrapper(decide):
    assert decide(None, callers.WRAPPER, host=SAGE_FLAG) == "comfy"


def test_a_step_outside_the_window_keeps_its_kernel_if_that_is_exact(decide):
    early, caller = (
        Choice("triton", SELECTOR, exact_because="early"),
        callers.comfy("other"),
    )
    assert decide(early, caller, installed=["triton"]) == "triton"


@pytest.mark.parametrize("backend", ["auto", "sage"])
def test_a_mask_is_dropped_only_where_that_could_help(candidates, backend):
    masked = replace(SHAPE, batch=8, mask="key_padding")
    assert candidates(backend, shape=masked) == "sage unmasked, sdpa"
    assert candidates(backend, shape=masked, refused=["sage"]) == "sdpa"
    assert candidates("triton", shape=masked, installed=["triton"]) == "triton, sdpa"


def test_fastest_says_why_an_irregular_call_stays_on_torch(public, installed):
    installed(SECOND)
    route = explain(public, "fastest", {"gqa": False}, heads=4, kv_heads=2)
    assert route.reasons == (say("irregular.axis", axis="heads", query=4, key=2),)


@pytest.mark.parametrize(
    ("verdict", "backend", "reason"),
    [
        (None, "sage", say("refusal.untested")),
        (
            described.Verdict("broken", "garbage"),
            "sdpa",
            about("sage", say("refusal.self_test_failed", detail="garbage")),
        ),
        (
            described.Verdict("unverified", "full"),
            "sdpa",
            about("sage", say("refusal.self_test_unfinished", detail="full")),
        ),
    ],
)
def test_the_verdict_decides(public, enlist, verdict, backend, reason):
    kernel, router = enlist(faulty.Lossy(), trusted=False), calls.router()
    if verdict:
        key = router.self_tests.key(kernel, router.hardware.main_device())
        router.self_tests.store.put(key, asdict(verdict))
    route = explain(public)
    assert (route.backend, route.reasons[-1]) == (backend, reason)
    assert explain(public, "sage", head_dim=512).reasons == (
        about(
            "sage",
            say("refusal.head_dim", head_dim=512, allowed=say("refusal.range", least=1, most=128)),
        ),
    )


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("triton", {"causal": True, "q_len": 8}),
        ("triton", {"scale": 1.0}),
        ("sage", {"scale": 0.17}),
        ("sage3", {"scale": 128**-0.5, "device": Device("nvidia", arch=120)}),
        ("sage", {"device": Device("nvidia", arch=75)}),
    ],
)
def test_what_a_backend_declares_is_taken(monkeypatch, name, changes):
    monkeypatch.setattr(sage, "installed_build", lambda: FORK)
    assert KERNELS[name].refusals(replace(CALL, **changes), Traits(follows_stream=False)) == []


def test_the_kind_of_mask_is_part_of_the_class_of_shape():
    kinds = ({}, {"causal": True}, {"mask": "bool"}, {"mask": "additive"})
    others = (*kinds, {"device": Device("nvidia", 1)}, {"heads": 16}, {"kv_heads": 2})
    assert len({replace(CALL, **changes).shape_class for changes in others}) == len(others)


def test_a_list_of_gpus_outranks_the_least_and_bfloat16_is_judged_on_nvidia_alone():
    kernel = faulty.Lossy()
    kernel.support = replace(kernel.support, min_arch=80, archs=(75,), vendors=("nvidia", "rocm"))
    assert Kernel.device_refusals(kernel, Device("nvidia", arch=75)) == []
    amd = replace(calls.signature(calls.make(dtype="bfloat16")), device=Device("rocm"))
    assert kernel.refusals(amd) == []


@pytest.fixture
def route_for(plan):
    return lambda caller, backend=None, **more: plan(backend, caller, **more)[0]


calling = callers.library
MALFORMED = {"heads": 3, "kv_heads": 2}


def test_a_models_own_choice_is_the_reason_and_outranks_the_device(route_for):
    caller = callers.comfy(only_because=callers.UNKNOWN_KEYWORD)
    for machine in {}, ON_AMD:
        route = route_for(caller, "sage", **machine)
        assert (route.backend, route.reasons) == ("comfy", (say("route.unknown_keyword"),))


@pytest.mark.parametrize(
    ("caller", "backend", "call", "untouched"),
    [
        (calling(), None, MALFORMED, False),
        (calling(), None, ON_AMD, True),
        (calling(), "auto", ON_AMD, True),
        (calling(), "fastest", ON_AMD, True),
        (calling(), "sdpa", ON_AMD, False),
        (calling(), None, {**ON_AMD, "mask": "key_padding"}, False),
        (calling("flash", owner="shim"), None, ON_AMD, False),
    ],
)
def test_which_calls_of_a_library_are_left_to_it(route_for, caller, backend, call, untouched):
    assert route_for(caller, backend, **call).untouched == untouched


def test_an_option_that_only_the_library_knows_is_the_reason_before_an_odd_mask(route_for):
    call = {**MALFORMED, "mask": "key_padding"}
    assert route_for(calling(only_because="it is private"), **call).reasons == ("it is private",)


def test_only_a_selector_that_asked_for_another_backend_loses_to_a_library(route_for):
    own, shim = calling(only_because="private"), calling("flash", only_because="odd", owner="shim")
    asked = (own, "sdpa"), (own, "sage"), (shim, None)
    assert [route_for(*each).lost for each in asked] == [SELECTOR, "", ""]


def test_a_selector_takes_a_call_of_the_flash_attn_shim_to_another_kernel(route_for):
    shim = calling("flash", owner="shim")
    assert [route_for(shim, name).backend for name in ("flash", "sage")] == ["sdpa", "sage"]


def test_a_kernel_is_said_to_be_called_only_where_a_pack_called_it_unasked(plan, route_for):
    assert plan(settings=Settings(backend="sage"))[0].reasons == (
        say("route.chosen", backend="sage"),
    )
    assert route_for(calling(), "sage").reasons == (say("route.chosen", backend="sage"),)
    assert route_for(calling()).reasons == (say("route.called", backend="sage"),)
