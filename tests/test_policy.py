"""Routes over a grid of calls and described GPUs, with the real SageAttention's declarations."""

from collections import defaultdict
from contextlib import nullcontext
from dataclasses import asdict, replace

import pytest
import torch
from attention_router.kernels.backends import sage
from attention_router.kernels.contract import HALF, AsCalled, Kernel, Traits
from attention_router.kernels.registry import ADAPTERS, all_kernels
from attention_router.kernels.signature import Device, Signature
from attention_router.runtime.calls.choice import NESTED, WRAPPED, Choice
from attention_router.runtime.calls.origin import DIRECT, Library, Origin
from attention_router.runtime.routing.policy import rules
from attention_router.runtime.routing.policy.facts import (
    Eligibility,
    Facts,
    NeedsSelfTest,
    NeedsTiming,
)
from attention_router.runtime.routing.request import (
    BY_MODEL,
    BY_SETTING,
    SDPA,
    Candidate,
    request_for,
)
from attention_router.runtime.system.host import Host
from attention_router.runtime.system.settings import Settings
from support import calls, described, faulty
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


def test_triton_refuses_releases_whose_compiler_aborts_for_sm90(monkeypatch):
    monkeypatch.setattr("attention_router.kernels.installed.version", lambda _: "3.2.0.post19")
    refusals = [
        KERNELS["triton"].device_refusals(replace(CALL.device, arch=arch)) for arch in (89, 90)
    ]
    assert refusals == [[], [say("refusal.triton_old_for_arch", arch=90, version="3.2.0.post19")]]


def test_sizes_over_the_launch_grid_are_refused(installed):
    installed(SECOND)
    assert KERNELS["sage"].refusals(replace(CALL, batch=65536)) == [
        say("refusal.grid", axis="batch", size=65536, most=65535)
    ]


def test_a_selector_beats_the_launch_flag_which_beats_the_setting():
    flag, settings = Host("--use-sage-attention", "sage"), Settings(backend="sdpa")
    cases = ((None, Host()), (None, flag), (Choice("comfy", say("who.use")), flag))
    requests = [request_for(choice, Origin(hosted=True), host, settings) for choice, host in cases]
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


LOSSY = Eligibility(lossy=True, bits=8)
ON_AMD = replace(CALL, device=Device("rocm"))
HOSTED = Origin(hosted=True)
SAGE, REFUSED = Candidate("sage"), Eligibility(refusals=("no",), takes_masks=False)


def answer_to(backend=None, origin=DIRECT, call=CALL, host=None, strict=False, **given):
    """The policy alone, on facts that are all given here. `dropping` is for every mask dropped."""
    choice = Choice(backend, SELECTOR, strict) if isinstance(backend, str) else backend
    settings = given.pop("settings", Settings(never_slower=False))
    request, dropping = (
        request_for(choice, origin, host or Host(), settings),
        given.pop("dropping", LOSSY),
    )
    kernels = {"sage": LOSSY, "kitchen": REFUSED, **given}
    eligibility = defaultdict(
        Eligibility, {Candidate(name): each for name, each in kernels.items()}
    )
    eligibility |= {Candidate("sage", True): dropping, Candidate("kitchen", True): REFUSED}
    answer = rules.decide(call, request, Facts(settings, list(kernels), eligibility))
    if strict:
        rules.enforce(call, request, answer[0])
    return answer


def decide(*args, **kwargs):
    answer = answer_to(*args, **kwargs)
    return answer[0].backend if isinstance(answer, tuple) else answer


def candidates(*args, **kwargs):
    return ", ".join(str(route.candidate) for route in answer_to(*args, **kwargs))


def test_the_policy_asks_for_what_it_lacks_and_only_where_that_could_matter():
    untested = replace(LOSSY, is_tested=False)
    assert decide(sage=untested) == NeedsSelfTest((SAGE,))
    assert decide(sage=replace(untested, refusals=("no",))) == "sdpa"
    assert decide("fastest", sage=untested, triton=untested) == NeedsSelfTest(
        (SAGE, Candidate("triton"))
    )
    assert decide("fastest") == NeedsTiming((SDPA, SAGE))
    assert decide("fastest", sage=replace(LOSSY, obstacle="not now")) == "sdpa"


@pytest.mark.parametrize(
    ("backend", "origin", "call", "expected"),
    [
        ("sage", Origin(hosted=True, has_unknown_keyword=True), CALL, "comfy"),
        ("sage", Origin(hosted=True, model_exact="upcast"), CALL, "sdpa"),
        (None, Origin(hosted=True, host_exact=True), CALL, "sdpa"),
        ("auto", Origin(hosted=True, host_exact=True), CALL, "sdpa"),
        ("sage", Origin(hosted=True, host_exact=True), CALL, "sage"),
        (None, Origin(wrapper="speedy"), CALL, "comfy"),
        (NESTED, Origin(wrapper="speedy"), CALL, "comfy"),
        (WRAPPED, Origin(wrapper="speedy"), CALL, "sdpa"),
        ("sage", Origin(wrapper="speedy"), CALL, "sage"),
        ("fastest", Origin(wrapper="speedy"), CALL, NeedsTiming((SDPA, SAGE))),
        (WRAPPED, HOSTED, CALL, "comfy"),
        ("comfy", HOSTED, CALL, "comfy"),
        ("comfy", DIRECT, CALL, "sdpa"),
        ("comfy", Origin(hosted=True, routed_only=True), CALL, "sdpa"),
        ("sdpa", HOSTED, CALL, "sdpa"),
        (None, HOSTED, ON_AMD, "comfy"),
        ("sdpa", HOSTED, ON_AMD, "sdpa"),
    ],
)
def test_who_decides(backend, origin, call, expected):
    assert decide(backend, origin, call) == expected


def test_on_other_vendors_the_hosts_function_stands_in_for_a_refused_kernel():
    origin, refused = Origin(hosted=True, host_runs="other"), replace(LOSSY, refusals=("no",))
    assert decide("sage", origin, ON_AMD, sage=refused) == "comfy"
    assert decide("sage", HOSTED, ON_AMD, sage=refused) == "sdpa"
    assert decide("fastest", HOSTED, ON_AMD, sage=refused) == "comfy"
    assert decide("sage", origin, CALL, sage=refused) == "sdpa"
    assert decide(None, HOSTED, ON_AMD, Host("--use-pytorch-cross-attention", "sdpa")) == "comfy"


PREFERS = Origin(hosted=True, has_preference=True)
OVERRIDDEN, ON_KITCHEN = HOSTED.but(override="a node"), HOSTED.but(host_runs="kitchen")
EXACT = Settings(precision="exact", never_slower=False)


@pytest.mark.parametrize(
    ("backend", "origin", "more", "expected"),
    [
        (None, HOSTED, {"kitchen": LOSSY}, "sage, sdpa"),  # never a second lossy kernel
        ("sdpa", HOSTED, {}, "sdpa"),
        ("triton", HOSTED, {"triton": Eligibility()}, "triton, sdpa"),
        (None, HOSTED, {"call": replace(CALL, mask="bool")}, "sage unmasked, sdpa"),
        (None, OVERRIDDEN, {}, "comfy, sage, sdpa"),
        ("sdpa", OVERRIDDEN, {}, "comfy, sdpa"),
        (None, OVERRIDDEN, {"settings": Settings(guards=False)}, "comfy"),
        (None, OVERRIDDEN.but(model_runs="kitchen"), {"kitchen": LOSSY}, "kitchen, sdpa"),
        (None, OVERRIDDEN.but(model_runs="kitchen"), {}, "comfy, sage, sdpa"),
        ("comfy", HOSTED, {}, "comfy"),  # torch would only fail again
        ("comfy", ON_KITCHEN, {"kitchen": LOSSY}, "kitchen, sdpa"),
        (None, ON_KITCHEN, {"call": ON_AMD}, "comfy, sdpa"),
        (None, ON_KITCHEN.but(has_unknown_keyword=True), {"kitchen": LOSSY}, "comfy"),
        (None, Origin(wrapper="speedy"), {}, "comfy, sdpa"),
    ],
)
def test_the_order_of_the_candidates(backend, origin, more, expected):
    assert candidates(backend, origin, **more) == expected


@pytest.mark.parametrize(
    ("backend", "origin", "more", "expected"),
    [
        (None, PREFERS, {}, ("comfy", BY_MODEL)),
        (None, PREFERS, {"host": Host("--use-sage-attention", "sage")}, ("comfy", BY_MODEL)),
        (None, PREFERS.but(model_runs="kitchen"), {"kitchen": LOSSY}, ("kitchen", BY_MODEL)),
        ("sdpa", PREFERS, {"strict": True}, ("sdpa", SELECTOR)),
        ("auto", PREFERS, {}, ("sage", SELECTOR)),
        ("comfy", PREFERS, {}, ("comfy", BY_MODEL)),
        ("auto", PREFERS.but(model_runs="sparse"), {}, ("comfy", BY_MODEL)),
        ("sage", PREFERS.but(model_runs="sparse"), {}, ("sage", SELECTOR)),
        (None, PREFERS.but(model_runs="sparse", model_exact="keyword"), {}, ("comfy", BY_MODEL)),
        (None, PREFERS, {"settings": EXACT}, ("sdpa", BY_SETTING)),
        (None, PREFERS.but(model_runs="sdpa"), {"settings": EXACT}, ("comfy", BY_MODEL)),
        (None, PREFERS.but(model_exact="upcast"), {}, ("sdpa", BY_MODEL)),
        ("sdpa", PREFERS.but(override="a node"), {"settings": EXACT}, ("comfy", BY_MODEL)),
    ],
)
def test_a_checkpoints_preference_ranks_below_a_selector_and_precision_exact(
    backend, origin, more, expected
):
    route = answer_to(backend, origin, **more)[0]
    assert (route.backend, route.decided_by) == expected
    assert bool(route.lost) == bool(origin.override)


@pytest.mark.parametrize(
    ("flag", "setting", "expected"),
    [
        *((flag, "auto", "sdpa") for flag in ("sdpa", "comfy", "flash")),
        ("sage", "auto", "sage"),
        ("sdpa", "sage", "sage"),
    ],
)
def test_under_an_exact_launch_flag_auto_makes_no_direct_call_lossy(flag, setting, expected):
    settings = Settings(setting, never_slower=False)
    assert decide(host=Host("--a-flag", flag), settings=settings) == expected


@pytest.mark.parametrize(
    ("origin", "expected"),
    [
        (Origin(hosted=True, host_runs="other"), "sdpa"),  # such as Sage, by its launch flag
        (HOSTED, "comfy"),
        (Origin(hosted=True, host_runs="other", host_exact=True), "comfy"),
        (Origin(hosted=True, host_runs="other", model_exact="upcast"), "comfy"),
    ],
)
def test_comfy_is_exact_outside_its_selectors_steps(origin, expected):
    assert decide(Choice("comfy", SELECTOR, exact_because="an early step"), origin) == expected


def test_on_unsupported_error_raises_only_where_the_users_own_choice_is_refused():
    refused = replace(LOSSY, refusals=("head_dim 512 is too wide",))
    with pytest.raises(
        rules.UnsupportedAttention, match=r"selector “Quick”.*head_dim 512 is too wide"
    ):
        decide("sage", strict=True, sage=refused)
    outside_window = Choice("sage", SELECTOR, True, exact_because="an early step")
    assert decide("sage", strict=True) == "sage"
    assert (
        decide("auto", strict=True, sage=refused) == decide(outside_window, strict=True) == "sdpa"
    )
    assert decide("sage", Origin(model_exact="upcast"), strict=True) == "sdpa"


SAGE_FLAG = Host("--use-sage-attention", "sage")


@pytest.mark.parametrize(
    ("origin", "host", "settings", "expected"),
    [
        (Origin(hosted=True, host_exact=True), SAGE_FLAG, Settings(), (BY_SETTING, True)),
        (
            Origin(hosted=True, host_exact=True),
            Host("--quad", "comfy"),
            Settings(),
            (say("who.flag", flag="--quad"), True),
        ),
        (Origin(hosted=True, host_exact=True), Host(), Settings("sage"), (BY_SETTING, True)),
        (Origin(hosted=True, has_unknown_keyword=True), Host(), Settings(), (BY_MODEL, False)),
        (HOSTED, Host(), Settings("sage", "exact"), (BY_SETTING, False)),
    ],
)
def test_who_is_named_as_deciding_and_whether_the_call_stays_exact(
    origin, host, settings, expected
):
    request = request_for(None, origin, host, settings)
    assert (request.decided_by, bool(request.exact_because)) == expected


def test_only_a_selector_takes_a_call_from_another_packs_wrapper():
    assert decide(None, Origin(hosted=True, wrapper="speedy"), host=SAGE_FLAG) == "comfy"


def test_a_step_outside_the_window_keeps_its_kernel_if_that_is_exact():
    early, origin = (
        Choice("triton", SELECTOR, exact_because="early"),
        Origin(hosted=True, host_runs="other"),
    )
    assert decide(early, origin, triton=Eligibility()) == "triton"


@pytest.mark.parametrize("backend", ["auto", "sage"])
def test_a_mask_is_dropped_only_where_that_could_help(backend):
    masked = replace(CALL, batch=8, mask="bool")
    assert candidates(backend, call=masked, sage=REFUSED) == "sage unmasked, sdpa"
    assert candidates(backend, call=masked, sage=REFUSED, dropping=REFUSED) == "sdpa"
    assert candidates("sage", call=masked) == "sage, sdpa"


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
        key = router.safety.verdicts.key(kernel, router.hardware.main_device())
        router.safety.verdicts.store.put(key, asdict(verdict))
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


def route_for(origin, backend=None, call=CALL):
    return answer_to(backend, origin, call, flash=Eligibility())[0]


def calling(backend="sage", **more):
    return Origin(library=Library(backend, AsCalled(backend, "attend", False), **more))


def test_a_models_own_choice_is_the_reason_and_outranks_the_device():
    origin = Origin(hosted=True, routed_only=True, has_unknown_keyword=True)
    for call in CALL, ON_AMD:
        route = route_for(origin, "sage", call)
        assert (route.backend, route.reasons) == ("comfy", (say("route.unknown_keyword"),))


@pytest.mark.parametrize(
    ("origin", "backend", "call", "untouched"),
    [
        (calling(), None, replace(CALL, malformed=True, irregular=("odd",)), False),
        (calling(), None, ON_AMD, True),
        (calling(), "auto", ON_AMD, True),
        (calling(), "fastest", ON_AMD, True),
        (calling(), "sdpa", ON_AMD, False),
        (calling(), None, replace(ON_AMD, mask="bool"), False),
        (calling("flash", is_shim=True), None, ON_AMD, False),
    ],
)
def test_which_calls_of_a_library_are_left_to_it(origin, backend, call, untouched):
    assert route_for(origin, backend, call).untouched == untouched


def test_an_option_that_only_the_library_knows_is_the_reason_before_an_odd_mask():
    call = replace(CALL, mask="bool", malformed=True, irregular=("odd",))
    assert route_for(calling(passes="it is private"), call=call).reasons == ("it is private",)


def test_only_a_selector_that_asked_for_another_backend_loses_to_a_library():
    own, shim = calling(passes="private"), calling("flash", passes="odd", is_shim=True)
    asked = (own, "sdpa"), (own, "sage"), (shim, None)
    assert [route_for(*each).lost for each in asked] == [SELECTOR, "", ""]


def test_a_selector_takes_a_call_of_the_flash_attn_shim_to_another_kernel():
    shim = calling("flash", is_shim=True)
    assert [route_for(shim, name).backend for name in ("flash", "sage")] == ["sdpa", "sage"]


def test_a_kernel_is_said_to_be_called_only_where_a_pack_called_it_unasked():
    assert answer_to(settings=Settings(backend="sage"))[0].reasons == (
        say("route.chosen", backend="sage"),
    )
    assert route_for(calling(), "sage").reasons == (say("route.chosen", backend="sage"),)
    assert route_for(calling()).reasons == (say("route.called", backend="sage"),)
