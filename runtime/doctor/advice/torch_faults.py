"""Checks that torch, the GPU and the driver fit, and chooses the smallest change if they do not."""

from __future__ import annotations

import re
from collections.abc import Iterator

from ...system.findings import Finding
from ..probes.machine import Machine, dotted, numbers
from ..probes.torch_facts import Torch

INDEX = "https://download.pytorch.org/whl"
VC_RUNTIME = "https://aka.ms/vc14/vc_redist.x64.exe"
DRIVER_FOR_CUDA = {12: 525, 13: 580}
# By CUDA, the oldest torch to advise and the newest known. Today's ComfyUI needs 2.7.
BUILDS = {"13.0": ("2.9", "2.14.1"), "12.8": ("2.7", "2.11.0"), "12.6": ("2.7", "2.14.1")}
LAST_TORCHAUDIO = (2, 11, 0)  # it serves every later torch too
OLDEST_ARCH = 50
CLOSE_AND_INSTALL = "Close ComfyUI, then install a torch that fits with this command."
AS_COMFYUI_SAYS = "Install torch for your GPU as ComfyUI's own README describes."


def _has_kernels(torch: Torch, arch: int) -> bool:
    if not torch.kernels_for:  # it did not import, so only its versions are known
        if arch >= 100:
            return numbers(torch.cuda) >= (12, 8)
        return arch >= 75 or numbers(torch.cuda) < (12, 8) or numbers(torch.version) < (2, 8)
    built = [(name.startswith("compute"), numbers(name)[0]) for name in torch.kernels_for]
    return any(
        number <= arch and (portable or number // 10 == arch // 10) for portable, number in built
    )


def _driver_is_old(machine: Machine, torch: Torch) -> bool:
    return bool(machine.driver_cuda and machine.driver_cuda[:1] < numbers(torch.cuda, 1))


def uses_the_gpu(machine: Machine) -> bool:
    return bool(machine.torch.gpus) and _has_kernels(machine.torch, machine.arch)


def _wants_the_cpu(machine: Machine) -> bool:
    return "--cpu" in (machine.launch.running_with or ())


def replacement(machine: Machine) -> Torch | None:
    """The torch to change to, where this one cannot serve the GPU. It keeps its release if it can,
    since Triton and every compiled package are tied to that."""
    torch = machine.torch
    is_recent = numbers(torch.version) >= machine.oldest_torch
    fits = is_recent and torch.cuda and _has_kernels(torch, machine.arch)
    if fits or machine.arch < OLDEST_ARCH or (_wants_the_cpu(machine) and not torch.cuda):
        return None
    if machine.arch < 75:
        choices = ["12.6"]  # later builds dropped the GPUs before Turing
    else:
        choices = ["13.0", "12.8"] if (machine.driver_cuda or (12,)) >= (13,) else ["12.8"]
    own = (torch.version or "").partition("+")[0]
    for cuda in choices if re.fullmatch(r"\d+\.\d+\.\d+", own) else ():
        oldest, newest = BUILDS[cuda]
        if numbers(oldest) <= numbers(own) <= numbers(newest):
            return Torch(f"{own}+cu{cuda.replace('.', '')}", cuda, gpus=machine.gpus)
    cuda = choices[0]
    return Torch(f"{BUILDS[cuda][1]}+cu{cuda.replace('.', '')}", cuda, gpus=machine.gpus)


def _change_to(machine: Machine, torch: Torch) -> str:
    """Exact versions make pip replace these three, and leave numpy and the rest alone."""
    _, minor, patch = release = numbers(torch.version, 3)
    tag = str(torch.version).partition("+")[2]
    return machine.pip(
        "install",
        f"torch=={torch.version}",
        f"torchvision==0.{minor + 15}.{patch}+{tag}",
        f"torchaudio=={dotted(min(release, LAST_TORCHAUDIO))}+{tag}",
        "--index-url",
        f"{INDEX}/{tag}",
    )


def _same_again(machine: Machine) -> str:
    """Empty for a build that PyTorch does not publish, such as a nightly or AMD's for Windows."""
    found = re.fullmatch(
        r"\d+\.\d+\.\d+(?:\+(cu\d+|cpu|xpu|rocm\d+\.\d+))?", machine.torch.version or ""
    )
    if not found or (machine.windows and machine.torch.hip):
        return ""
    index = ["--index-url", f"{INDEX}/{found[1]}"] if found[1] else []
    return machine.pip("install", "--force-reinstall", f"torch=={found[0]}", *index)


def _does_not_import(machine: Machine, change: str) -> Finding:
    torch = machine.torch
    if torch.ran_out:
        summary = "torch ran out of memory or time while loading, so the doctor could check little."
        fix = (
            "Close other programs, let Windows manage the size of its paging file, and try again."
            if machine.windows
            else "Close other programs, lift any limit on memory, and try again."
        )
        return Finding("torch-ran-out", "error", summary, fix, detail=torch.error)
    command, first = change or _same_again(machine), ""
    if not torch.version:
        first = f"Check that {machine.executable} is the Python that ComfyUI uses. If it is, go on."
    elif machine.windows:
        first = f"Install the Visual C++ runtime from {VC_RUNTIME}. If that does not help, go on."
    fix = f"{first} {CLOSE_AND_INSTALL if command else AS_COMFYUI_SAYS}".strip()
    summary = "torch does not import, so ComfyUI cannot start."
    return Finding("torch-broken", "error", summary, fix, command, torch.error)


def _on_nvidia(machine: Machine, change: str) -> Iterator[Finding]:
    torch, best = machine.torch, max(machine.gpus, key=lambda gpu: gpu.arch)
    fix = CLOSE_AND_INSTALL if change else "No torch that ComfyUI accepts supports this GPU."
    if not torch.cuda:
        summary = f"torch {torch.version} is built without CUDA, so the {best.name} goes unused."
        if not _wants_the_cpu(machine):
            yield Finding("torch-cpu-only", "error", summary, fix, change)
        return
    if not torch.gpus and not _driver_is_old(machine, torch):
        summary = f"torch cannot use the {best.name}, so everything runs on the CPU."
        hint = (
            "Check that CUDA_VISIBLE_DEVICES does not hide it, and restart after a driver update."
        )
        yield Finding("gpu-hidden", "warning", summary, hint)
    for gpu in dict.fromkeys(machine.gpus):
        if _has_kernels(torch, gpu.arch):
            continue
        name, built = f"torch-no-kernels:sm{gpu.arch}", ", ".join(torch.kernels_for)
        summary = (
            f"torch {torch.version} has no kernels for the {gpu.name} (sm{gpu.arch}), so every "
            'call on it fails with "no kernel image is available".'
        )
        if gpu.arch == best.arch:
            yield Finding(name, "error", summary, fix, change, built)
        else:
            yield Finding(name, "info", summary, f"Keep ComfyUI on the {best.name}.", detail=built)
    if uses_the_gpu(machine) and not torch.has_flash and best.arch >= 80:
        summary = "This torch has no flash attention, as is usual on Windows, so sdpa is slower."
        fix = "Nothing is needed: auto chooses a faster backend where there is one."
        yield Finding("torch-no-flash", "info", summary, fix)


def _driver(machine: Machine, torch: Torch) -> Iterator[Finding]:
    if machine.arch and machine.driver_cuda and _driver_is_old(machine, torch):
        needed = numbers(torch.cuda)[0]
        summary = (
            f"torch {torch.version} needs CUDA {needed}, but driver {machine.driver} supports "
            f"only {dotted(machine.driver_cuda)}, so the GPU cannot be used."
        )
        fix = "Update the NVIDIA driver."
        if wanted := DRIVER_FOR_CUDA.get(needed):
            fix = f"Update the NVIDIA driver to {wanted} or later."
        yield Finding("driver-old", "error", summary, fix)


def findings(machine: Machine) -> Iterator[Finding]:
    torch, better = machine.torch, replacement(machine)
    change = _change_to(machine, better) if better else ""
    if torch.error:
        yield _does_not_import(machine, change)
    elif numbers(torch.version) < machine.oldest_torch:
        summary = f"torch {torch.version} is too old for this ComfyUI, which needs 2.7 or later."
        if numbers(torch.version) < (2, 4):
            summary = f"torch {torch.version} is older than 2.4, so the router stays off."
        fix = CLOSE_AND_INSTALL if change else AS_COMFYUI_SAYS
        yield Finding("torch-old", "error", summary, fix, change)
    elif machine.other_vendor:
        summary = "This torch is not for an NVIDIA GPU, so attention runs as ComfyUI chooses."
        yield Finding("no-gpu", "info", summary, "Nothing is needed.")
    elif not machine.gpus:
        summary = "No NVIDIA GPU was found, so attention runs as it would without the router."
        yield Finding("no-gpu", "info", summary, "If you have one, install its driver from NVIDIA.")
    else:
        yield from _on_nvidia(machine, change)
    yield from _driver(machine, better or torch)
