"""Describes machines that we lack, for the doctor's checks."""

from dataclasses import replace

from attention_router.runtime.doctor import examination
from attention_router.runtime.doctor.machine import Machine, Torch
from attention_router.runtime.doctor.probes import ENTRIES, NEIGHBOURS, Evidence, Package
from attention_router.runtime.doctor.ptxas import Slot
from attention_router.runtime.doctor.triton_probe import STAGES, Progress
from attention_router.runtime.system.driver import Gpu

PYTHON = r"C:\ComfyUI_windows_portable\python_embeded\python.exe"
SAGE = "2.2.0+cu128torch2.8.0.post3"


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
        {"triton-windows": "3.4.0.post21", "sageattention": SAGE},
        {"PROMPT": "$P$G"},
        portable=True,
        site_packages=PYTHON.replace("python.exe", r"Lib\site-packages"),
    )
    return replace(healthy, **changes)


def linux(arch=89, triton="3.8.0", **changes):
    return windows(
        arch,
        **{
            "platform": "linux_x86_64",
            "executable": "python",
            "portable": False,
            "packages": {"triton": triton},
            **changes,
        },
    )


def evidence(machine, *packages, **changes):
    """All that the machine has works, but for the packages given and the changes."""
    found = {}
    for name in (*ENTRIES, *NEIGHBOURS):
        version = machine.packages.get(name, "")
        build = version.partition("+")[2]
        state = "working" if version else "absent"
        found[name] = Package(name, state, version, name, build, bool(build))
    healthy = Evidence(found | {package.name: package for package in packages})
    if machine.triton:
        healthy = replace(healthy, triton=Progress(STAGES), slots=[Slot("ptxas", (), (), "ptxas")])
    return replace(healthy, **changes)


def advice(machine, *packages, **changes):
    return by_id(examination.advise(machine, evidence(machine, *packages, **changes)))


def by_id(findings):
    return {finding.id: finding for finding in findings}


def serious(found):
    return [name for name, finding in found.items() if finding.severity != "info"]
