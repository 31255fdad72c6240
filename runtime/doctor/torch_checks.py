"""Checks that torch, the GPU and the driver fit, and chooses the smallest change if they do not."""

from __future__ import annotations

import re
from collections.abc import Iterator

from ...messages.message import Text, say
from ..system.findings import Finding, sentences
from .inventory import dotted, parse_release
from .machine import Machine, Torch

INDEX = "https://download.pytorch.org/whl"
VC_RUNTIME = "https://aka.ms/vc14/vc_redist.x64.exe"
DRIVER_FOR_CUDA = {12: 525, 13: 580}
# By CUDA, the oldest torch to advise and the newest known. Today's ComfyUI needs 2.7.
BUILDS = {"13.0": ((2, 9), (2, 14, 1)), "12.8": ((2, 7), (2, 11, 0)), "12.6": ((2, 7), (2, 14, 1))}
LAST_TORCHAUDIO = (2, 11, 0)  # it serves every later torch too
OLDEST_ARCH = 50
CLOSE_AND_INSTALL = say("torch.install")
AS_COMFYUI_SAYS = say("torch.install_by_readme")


def _has_kernels(torch: Torch, arch: int) -> bool:
    if not torch.kernels_for:  # it did not import, so only its versions are known
        if arch >= 100:
            return torch.cuda_series >= (12, 8)
        return arch >= 75 or torch.cuda_series < (12, 8) or torch.series < (2, 8)
    built = [
        (name.startswith("compute"), int(re.sub(r"\D", "", name))) for name in torch.kernels_for
    ]
    return any(
        number <= arch and (portable or number // 10 == arch // 10) for portable, number in built
    )


def _driver_is_old(machine: Machine, torch: Torch) -> bool:
    return bool(machine.driver_cuda and machine.driver_cuda[:1] < torch.cuda_series[:1])


def uses_the_gpu(machine: Machine) -> bool:
    """Tells whether torch sees the GPU and has kernels for it."""
    return bool(machine.torch.gpus) and _has_kernels(machine.torch, machine.arch)


def _wants_the_cpu(machine: Machine) -> bool:
    return "--cpu" in (machine.launch.running_with or ())


def replacement(machine: Machine) -> Torch | None:
    """Returns the torch to change to, where this one cannot serve the GPU.

    It keeps its release if it can, since Triton and every compiled package are tied to that.
    """
    torch = machine.torch
    is_recent = torch.series >= machine.oldest_torch
    fits = is_recent and torch.cuda and _has_kernels(torch, machine.arch)
    if fits or machine.arch < OLDEST_ARCH or (_wants_the_cpu(machine) and not torch.cuda):
        return None
    if machine.arch < 75:
        choices = ["12.6"]  # later builds dropped the GPUs before Turing
    else:
        choices = ["13.0", "12.8"] if (machine.driver_cuda or (12,)) >= (13,) else ["12.8"]
    own = (torch.version or "").partition("+")[0]
    keeping = [cuda for cuda in choices if BUILDS[cuda][0] <= torch.series <= BUILDS[cuda][1][:2]]
    if keeping and re.fullmatch(r"\d+\.\d+\.\d+", own):
        version, cuda = own, keeping[0]
    else:
        version, cuda = dotted(BUILDS[choices[0]][1]), choices[0]
    return Torch(f"{version}+cu{cuda.replace('.', '')}", cuda, gpus=machine.gpus)


def _companions(torch: Torch) -> dict[str, str]:
    release = (*parse_release(torch.version), 0, 0, 0)[:3]
    audio = dotted(min(release, LAST_TORCHAUDIO))
    return {"torchvision": f"0.{release[1] + 15}.{release[2]}", "torchaudio": audio}


def _change_to(machine: Machine, torch: Torch) -> str:
    """Returns a command whose exact versions make pip leave numpy and the rest alone."""
    tag = str(torch.version).partition("+")[2]
    companions = (f"{name}=={version}+{tag}" for name, version in _companions(torch).items())
    wanted = (f"torch=={torch.version}", *companions)
    return machine.pip("install", *wanted, "--index-url", f"{INDEX}/{tag}")


def _reinstall(machine: Machine, *wanted: str) -> str:
    """Returns a command for PyTorch's index, or none for a nightly or AMD's torch for Windows."""
    found = re.fullmatch(
        r"\d+\.\d+\.\d+(?:\+(cu\d+|cpu|xpu|rocm\d+\.\d+))?", machine.torch.version or ""
    )
    if not found or (machine.windows and machine.torch.hip):
        return ""
    index = ["--index-url", f"{INDEX}/{found[1]}"] if found[1] else []
    # PyPI's torch for Linux has such a tag too, though its own version there does not.
    is_from_pypi = "+" not in machine.packages.get("torch", "+")
    return machine.pip("install", "--force-reinstall", *wanted, *([] if is_from_pypi else index))


def install_matching(machine: Machine, name: str) -> str:
    """Returns the command that installs this torch again, or its torchvision or torchaudio."""
    if name == "torch":
        return _reinstall(machine, f"torch=={machine.packages.get('torch', machine.torch.version)}")
    return _reinstall(machine, "--no-deps", f"{name}=={_companions(machine.torch)[name]}")


def memory_advice(machine: Machine) -> Text:
    """Says how to make room for an import that ran out of memory."""
    return say("torch.free_memory_windows") if machine.windows else say("torch.free_memory")


def try_runtime(machine: Machine) -> Text:
    """Says what to try before a reinstall, where a DLL does not load."""
    return say("torch.try_runtime", url=VC_RUNTIME) if machine.windows else ""


def _does_not_import(machine: Machine, change: str) -> Finding:
    torch = machine.torch
    if torch.ran_out:
        fix = memory_advice(machine)
        return Finding.of("torch.ran_out", "error", "torch-ran-out", fix=fix, detail=torch.error)
    command, first = change or install_matching(machine, "torch"), try_runtime(machine)
    if not torch.version:
        first = say("torch.check_python", executable=machine.executable)
    steps = sentences(first, CLOSE_AND_INSTALL if command else AS_COMFYUI_SAYS)
    summary = say("torch.broken")
    return Finding("torch-broken", "error", summary, steps, command, torch.error)


def _on_nvidia(machine: Machine, change: str) -> Iterator[Finding]:
    torch, best = machine.torch, max(machine.gpus, key=lambda gpu: gpu.arch)
    fix = CLOSE_AND_INSTALL if change else say("torch.none_fits")
    if not torch.cuda:
        summary = say("torch.cpu_only", torch=torch.version, gpu=best.name)
        if not _wants_the_cpu(machine):
            yield Finding("torch-cpu-only", "error", summary, fix, change)
        return
    if not torch.gpus and not _driver_is_old(machine, torch):
        yield Finding.of("torch.gpu_hidden", "warning", "gpu-hidden", gpu=best.name)
    for gpu in dict.fromkeys(machine.gpus):
        if _has_kernels(torch, gpu.arch):
            continue
        arch, built = f"sm{gpu.arch}", ", ".join(torch.kernels_for)
        summary = say("torch.no_kernels", torch=torch.version, gpu=gpu.name, arch=gpu.arch)
        if gpu.arch == best.arch:
            yield Finding("torch-no-kernels", "error", summary, fix, change, built, arch)
        else:
            keep = say("torch.keep_gpu", gpu=best.name)
            yield Finding("torch-no-kernels", "info", summary, keep, detail=built, subject=arch)
    if uses_the_gpu(machine) and not torch.has_flash and best.arch >= 80:
        yield Finding.of("torch.no_flash", "info", "torch-no-flash")


def _driver(machine: Machine, torch: Torch) -> Iterator[Finding]:
    if machine.arch and machine.driver_cuda and _driver_is_old(machine, torch):
        needed = torch.cuda_series[0]
        summary = say(
            "torch.driver_old",
            torch=torch.version,
            needed=needed,
            driver=machine.driver,
            supported=dotted(machine.driver_cuda),
        )
        fix = say("torch.update_driver")
        if wanted := DRIVER_FOR_CUDA.get(needed):
            fix = say("torch.update_driver_to", version=wanted)
        yield Finding("driver-old", "error", summary, fix)


def findings(machine: Machine, is_explained: bool = False) -> Iterator[Finding]:
    """Reports what keeps torch from serving the GPU.

    `is_explained` says that its failed import was traced to something else.
    """
    torch, better = machine.torch, replacement(machine)
    change = _change_to(machine, better) if better else ""
    if torch.error:
        if not is_explained:
            yield _does_not_import(machine, change)
    elif torch.series < machine.oldest_torch:
        summary = say("torch.old_for_comfyui", torch=torch.version)
        if torch.series < (2, 4):
            summary = say("torch.old_for_router", torch=torch.version)
        fix = CLOSE_AND_INSTALL if change else AS_COMFYUI_SAYS
        yield Finding("torch-old", "error", summary, fix, change)
    elif machine.other_vendor:
        kitchen = say("torch.kitchen_on_amd") if torch.hip else ""
        told = sentences(say("torch.other_vendor"), kitchen)
        yield Finding("no-gpu", "info", told, say("doctor.nothing_needed"))
    elif not machine.gpus:
        yield Finding.of("torch.no_gpu", "info", "no-gpu")
    else:
        yield from _on_nvidia(machine, change)
    yield from _driver(machine, better or torch)
