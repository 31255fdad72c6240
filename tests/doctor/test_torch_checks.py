"""Whether torch, Triton, the GPU and the driver fit, on described machines."""

import pytest
from attention_router.runtime.doctor.machine import Launch
from attention_router.runtime.system.driver import Gpu
from support import said
from support.machines import advice, serious, windows


def test_a_healthy_machine_has_no_finding():
    assert advice(windows()) == {}


@pytest.mark.parametrize(
    ("machine", "finding", "says"),
    [
        (windows(torch={"cuda": None, "gpus": ()}), "torch-cpu-only", "torch==2.8.0+cu128"),
        (
            windows(torch={"cuda": "13.0", "gpus": ()}, driver_cuda=(12, 6)),
            "driver-old",
            "torch.update_driver_to",
        ),
        (
            windows(120, {"kernels_for": ("sm_80", "sm_90")}),
            "torch-no-kernels:sm120",
            "torch.no_kernels",
        ),
        (windows(61), "torch-no-kernels:sm61", "whl/cu126"),
        (windows(torch={"version": "2.3.1"}), "torch-old", "torch.old_for_router"),
        (windows(torch={"gpus": ()}), "gpu-hidden", "torch.gpu_hidden.fix"),
        (windows(torch={"has_flash": False}), "torch-no-flash", "torch.no_flash"),
        (windows(torch={"error": "OSError: c10.dll"}), "torch-broken", "torch.try_runtime"),
        (
            windows(packages={"triton-windows": "3.6.0"}),
            "triton-mismatch",
            "triton-windows>=3.4,<3.5",
        ),
        (windows(75), "triton-turing", "triton.turing.fix"),
        (windows(torch={"error": "OSError: c10.dll"}), "torch-broken", "torch==2.8.0+cu128"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_misfit_of_versions_gets_its_cause_and_fix(machine, finding, says):
    found = advice(machine)[finding]
    assert (says in said.by(found) or says in found.command) and found.fix


@pytest.mark.parametrize(
    "machine",
    [
        windows(torch={"version": "2.9.1+rocm7.2", "cuda": None, "hip": "7.2"}, packages={}),
        windows(torch={"version": "2.9.1+xpu", "cuda": None}, packages={"triton": "3.5.0"}),
        windows(torch={"version": "2.4.1", "cuda": None}, packages={"torch-directml": "0.2"}),
        windows(gpus=(Gpu("Radeon RX 6800 [ZLUDA]", 88),), packages={"triton": "3.3.0"}),
        windows(torch={"cuda": None}, packages={}, launch=Launch(("--cpu",))),
        windows(gpus=(Gpu("GT 1030", 61), Gpu("RTX 5090", 120))),
        windows(packages={"triton": "3.4.0", "sageattention": "2.2.0"}),
        windows(75, packages={"triton-windows": "3.2.0", "sageattention": "2.2.0"}),
    ],
    ids=["ROCm", "XPU", "DirectML", "ZLUDA", "--cpu", "old 2nd card", "early wheel", "RTX 20"],
)
def test_an_unusual_set_up_that_works_is_left_alone(machine):
    found = advice(machine)
    assert serious(found) == [] and not any(finding.command for finding in found.values())


def test_a_nightly_torch_with_its_own_triton_has_no_finding():
    packages = {"triton-windows": "3.4.0a0.post20+git1a2b", "sageattention": "2.2.0"}
    assert advice(windows(torch={"version": "2.8.0a0+git1a2b"}, packages=packages)) == {}
