"""Routes over a grid of calls and described GPUs, with the real SageAttention's declarations."""

from dataclasses import replace

import pytest
import torch
from attention_router.kernels.backends import sage
from attention_router.kernels.base import Traits
from attention_router.kernels.registry import KERNELS
from attention_router.kernels.signature import Device, Signature
from attention_router.runtime.guards import verdicts as backends
from attention_router.runtime.system import names, settings
from attention_router.runtime.system.host import HOST
from support import calls

FIRST = sage.Build("1.0.6", 1)
SECOND = sage.Build("2.2.0", 2)
FORK = sage.Build("2.2.0+cu128torch2.9.0andhigher.post6", 2, fork=True, wide_heads=True)
CALL = Signature(Device("nvidia", 0, "", 86, True), 1, 8, 8, 2048, 2048, 128, "float16")


@pytest.fixture
def installed(monkeypatch, describe_cpu_as):
    def install(build, traits=None, **device):
        monkeypatch.setattr(sage, "installed_build", lambda: build)
        verdict = backends.Verdict("working", "", traits or Traits())
        monkeypatch.setattr(backends, "load_problem", lambda kernel: None)
        monkeypatch.setattr(backends, "verdict", lambda *_, **__: verdict)
        describe_cpu_as(**device)

    return install


def explain(router, backend=None, change=None, **sizes):
    call = calls.make(**{"q_len": 1024, **sizes})._replace(**(change or {}))
    if backend is None:
        return calls.run(call, router.explain)
    with router.use(backend):
        return calls.run(call, router.explain)


@pytest.mark.parametrize("build", [FIRST, SECOND, FORK], ids=lambda build: build.version)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_auto_takes_sage_only_for_half_precision_and_three_head_dims(
    router, installed, build, dtype
):
    installed(build)
    widths = (32, 40, 64, 72, 96, 128, 160, 256, 384, 512)
    on_sage = [
        width for width in widths if explain(router, head_dim=width, dtype=dtype).backend == "sage"
    ]
    assert on_sage == ([] if dtype == "float32" else [64, 96, 128])
    assert calls.rows() == []


@pytest.mark.parametrize(
    ("build", "widths"), [(FIRST, [64]), (SECOND, [40, 64]), (FORK, [40, 64, 256])]
)
def test_choosing_sage_lifts_the_floor_and_takes_the_builds_head_dims(
    router, installed, build, widths
):
    installed(build)
    routes = {
        width: explain(router, "sage", q_len=64, head_dim=width) for width in (40, 64, 256, 512)
    }
    assert [width for width, route in routes.items() if route.backend == "sage"] == widths


@pytest.mark.parametrize(
    ("sizes", "change", "reason"),
    [
        ({"head_dim": 512}, {}, "head_dim 512 is not one of 64, 96, 128"),
        ({"dtype": "float32"}, {}, "dtype float32 is not one of float16, bfloat16"),
        ({"kv_len": 1023}, {}, "kv_len 1023 is under sage_min_tokens (1024)"),
        ({"q_len": 16, "kv_len": 1024}, {}, "q_len 16 is under sage_min_tokens (1024)"),
        ({"mask": "key_padding"}, {}, "the additive mask would be ignored"),
        (
            {"mask": "causal", "kv_len": 2048},
            {},
            "is_causal needs equal lengths, not 1024 and 2048",
        ),
        ({}, {"dropout_p": 0.1}, "dropout_p 0.1 would be ignored"),
        ({}, {"scale": 1.0}, "scale 1 is 8.0 times the default and magnifies rounding"),
        (
            {"heads": 4, "kv_heads": 2},
            {"gqa": False},
            "heads differs between query (4) and key (2)",
        ),
    ],
)
def test_each_refusal_has_one_reason_with_its_values(router, installed, sizes, change, reason):
    installed(SECOND)
    route = explain(router, None, change, **sizes)
    assert (route.backend, route.reasons) == ("sdpa", (f"sage: {reason}",))


def test_all_reasons_are_given_together(router, installed):
    installed(SECOND)
    assert (
        len(explain(router, q_len=16, head_dim=512, dtype="float32", mask="key_padding").reasons)
        == 5
    )


def test_a_build_that_weighs_key_padding_gets_only_lengths_where_that_is_negligible(
    router, installed
):
    installed(FIRST, Traits(masks_key_tail=False))
    lengths = (16, 64, 77, 257, 1024, 1025, 32760)
    assert [n for n in lengths if explain(router, "sage", kv_len=n).backend == "sage"] == [
        64,
        1024,
        32760,
    ]


@pytest.mark.parametrize(
    ("device", "dtype", "reason"),
    [
        ({"kind": "rocm"}, "float16", "device rocm is not an NVIDIA GPU"),
        ({"kind": "mps"}, "float16", "device mps is not an NVIDIA GPU"),
        ({"kind": "xpu"}, "float16", "device xpu is not an NVIDIA GPU"),
        ({"arch": 75}, "bfloat16", "bfloat16 needs sm80 or newer, and this GPU is sm75"),
        ({"arch": 61}, "float16", "GPU sm61 is not one of"),
    ],
)
def test_auto_never_takes_sage_on_unsuited_hardware(router, installed, device, dtype, reason):
    installed(FORK, **device)
    route = explain(router, dtype=dtype)
    assert route.backend == "sdpa" and reason in route.reasons[0]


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
    assert refusals == [[], ["sm90 needs Triton 3.3 or later, not 3.2.0.post19"]]


def test_sizes_over_the_launch_grid_are_refused(installed):
    installed(SECOND)
    assert KERNELS["sage"].refusals(replace(CALL, batch=65536)) == [
        "batch 65536 is over CUDA's grid limit of 65535"
    ]


def test_use_beats_the_launch_flag_which_beats_the_setting(router, installed):
    installed(SECOND)
    settings.save({"backend": "sdpa"})
    routes = [explain(router)]
    HOST.launch_flag, HOST.launch_backend = "--use-sage-attention", "sage"
    routes += [explain(router), explain(router, "sdpa")]
    assert [(route.backend, route.decided_by) for route in routes] == [
        ("sdpa", "setting"),
        ("sage", "launch flag --use-sage-attention"),
        ("sdpa", "use()"),
    ]


def test_gradients_and_a_callers_own_kernel_choice_stay_with_torch(router, installed):
    installed(SECOND)
    call = calls.make(1024)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        assert "sdpa_kernel" in calls.run(call, router.explain).reasons[0]
    call.q.requires_grad_()
    assert calls.run(call, router.explain).reasons == ("sage: an input requires gradients",)


def test_a_missing_or_broken_sage_is_named_in_the_reason(router, describe_cpu_as, monkeypatch):
    describe_cpu_as()

    def fail():
        raise ImportError("DLL load failed while importing _fused")

    monkeypatch.setattr(sage, "installed_build", fail)
    monkeypatch.setattr(backends, "is_installed", lambda kernel: True)
    assert "does not load (ImportError: DLL load failed" in explain(router).reasons[0]


def test_an_unknown_backend_is_refused_with_the_choices(router):
    with (
        pytest.raises(ValueError, match="'quick', but must be one of auto, sdpa"),
        router.use("quick"),
    ):
        pass


def test_every_kernel_can_be_chosen():
    assert set(names.BACKENDS) == {"auto", "sdpa", "comfy", "fastest", *KERNELS}
