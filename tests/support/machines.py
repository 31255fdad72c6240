"""Describes machines that we lack, for the doctor's checks."""

from dataclasses import replace

from attention_router.runtime.doctor.machine import Machine
from attention_router.runtime.doctor.torch_facts import Torch
from attention_router.runtime.system.driver import Gpu

PYTHON = r"C:\ComfyUI_windows_portable\python_embeded\python.exe"


def windows(arch=89, torch=None, **changes):
    """A healthy portable ComfyUI, but for the changes."""
    gpus = (Gpu("GeForce RTX", arch),)
    kernels = ("sm_75", "sm_80", "sm_86", "sm_90", "sm_120")
    facts = Torch("2.8.0+cu128", "12.8", None, 91002, kernels, True, False, gpus)
    healthy = Machine(
        "win_amd64",
        (3, 12, 10),
        PYTHON,
        replace(facts, **(torch or {})),
        gpus,
        "581.15",
        (13, 0),
        {"triton-windows": "3.4.0.post21", "sageattention": "2.2.0+cu128torch2.8.0.post3"},
        {"PROMPT": "$P$G"},
    )
    return replace(healthy, **changes)


def linux(arch=89, triton="3.8.0", **changes):
    return windows(
        arch,
        **{
            "platform": "linux_x86_64",
            "executable": "python",
            "packages": {"triton": triton},
            **changes,
        },
    )
