"""Checks that the driver, the GPU, torch, Triton, Python and ComfyUI fit one another."""

from __future__ import annotations

from collections.abc import Iterator

from ..system.findings import Finding
from .machine import Machine, dotted, numbers

# The Triton minor that each torch 2.x minor is built against.
TRITON_FOR_TORCH = {4: 0, 5: 1, 6: 2, 7: 3, 8: 4, 9: 5, 10: 6, 11: 6, 12: 7, 13: 7, 14: 8}
DRIVER_FOR_CUDA = {12: 525, 13: 580}
OLDEST_COMFYUI = (0, 3, 64)


def paired_triton(machine: Machine) -> tuple[int, int] | None:
    torch = numbers(machine.torch.version)
    minor = TRITON_FOR_TORCH.get(torch[1]) if torch[:1] == (2,) else None
    if minor is None:
        return None
    return 3, max(minor, 1) if machine.windows else minor  # triton-windows starts at 3.1


def triton_install(machine: Machine, *options: str) -> str:
    name, pair = "triton-windows" if machine.windows else "triton", paired_triton(machine)
    bounds = f">=3.{pair[1]},<3.{pair[1] + 1}" if pair else ""
    return machine.pip("install", *options, name + bounds)


def torch_install(machine: Machine) -> str:
    archs = [gpu.arch for gpu in machine.gpus]
    if min(archs, default=75) < 75:
        tag = "cu126"  # later builds dropped the GPUs before Turing
    elif (machine.driver_cuda or (12,))[0] >= 13:
        tag = "cu130"
    else:
        tag = "cu128"
    index = f"https://download.pytorch.org/whl/{tag}"
    packages = ("torch", "torchvision", "torchaudio")
    return machine.pip("install", "--force-reinstall", *packages, "--index-url", index)


def _has_kernels(kernels_for: tuple[str, ...], arch: int) -> bool:
    built = [(name.startswith("compute"), numbers(name)[0]) for name in kernels_for]
    return any(
        number <= arch and (portable or number // 10 == arch // 10) for portable, number in built
    )


def _torch(machine: Machine) -> Iterator[Finding]:
    torch, reinstall = machine.torch, torch_install(machine)
    fix = "Close ComfyUI, then install a torch that fits with this command."
    name, cuda = f"torch {torch.version}", numbers(torch.cuda)
    if torch.error:
        summary = "torch does not import, so ComfyUI cannot start."
        if machine.windows and torch.version:
            fix = f"Install the latest Visual C++ Redistributable (x64). If it still fails: {fix}"
        yield Finding("torch-broken", "error", summary, fix, reinstall, torch.error)
    elif numbers(torch.version) < (2, 4):
        summary = f"{name} is older than 2.4, so the router stays off."
        yield Finding("torch-old", "error", summary, fix, reinstall)
    elif not machine.gpus:
        summary = "No NVIDIA GPU was found, so attention runs as it would without the router."
        yield Finding("no-gpu", "info", summary, "If you have one, install its driver from NVIDIA.")
    elif not cuda:
        summary = f"{name} is built without CUDA, so the {machine.gpus[0].name} goes unused."
        yield Finding("torch-cpu-only", "error", summary, fix, reinstall)
    elif machine.driver_cuda and machine.driver_cuda[0] < cuda[0]:
        summary = (
            f"{name} needs CUDA {cuda[0]}, but driver {machine.driver} supports only "
            f"{dotted(machine.driver_cuda)}, so the GPU cannot be used."
        )
        wanted = DRIVER_FOR_CUDA.get(cuda[0])
        fix = f"Update the NVIDIA driver to {f'{wanted} or later' if wanted else 'the latest'}."
        yield Finding("driver-old", "error", summary, fix)
    elif not torch.gpus:
        summary = f"{name} cannot use the {machine.gpus[0].name}, so everything runs on the CPU."
        fix = "Check that CUDA_VISIBLE_DEVICES does not hide it, and restart after a driver update."
        yield Finding("gpu-hidden", "warning", summary, fix)
    else:
        yield from _kernels(machine, fix, reinstall)


def _kernels(machine: Machine, fix: str, reinstall: str) -> Iterator[Finding]:
    torch = machine.torch
    for gpu in dict.fromkeys(torch.gpus):
        if torch.kernels_for and not _has_kernels(torch.kernels_for, gpu.arch):
            summary = (
                f"torch {torch.version} has no kernels for the {gpu.name} (sm{gpu.arch}), so every "
                'GPU call fails with "no kernel image is available".'
            )
            built = f"Built for {', '.join(torch.kernels_for)}"
            yield Finding(f"torch-no-kernels:sm{gpu.arch}", "error", summary, fix, reinstall, built)
    if not torch.has_flash and max(gpu.arch for gpu in torch.gpus) >= 80:
        summary = "This torch has no flash attention, as is usual on Windows, so sdpa is slower."
        yield Finding(
            "torch-no-flash", "info", summary, "Use the fastest backend, or install Sage."
        )


def _triton(machine: Machine) -> Iterator[Finding]:
    triton, pair = numbers(machine.triton), paired_triton(machine)
    if machine.windows and "triton" in machine.packages:
        summary = (
            "The package triton is installed. Windows needs triton-windows alone: the two share "
            "a folder and damage each other's files."
        )
        fix = f"Remove both with the command below, then run: {triton_install(machine)}"
        command = machine.pip("uninstall", "-y", "triton", "triton-windows")
        yield Finding("triton-wrong-package", "error", summary, fix, command)
    if not machine.gpus or not machine.torch.cuda:
        return
    archs = [gpu.arch for gpu in machine.gpus]
    if max(archs) < 75:
        return  # neither Triton nor Sage runs there
    if not triton:
        summary = "Triton is not installed. SageAttention and the triton backend need it."
        fix = "Install the release that fits your torch."
        yield Finding("triton-absent", "info", summary, fix, triton_install(machine))
    elif max(archs) == 75:
        if triton > (3, 2):
            summary = f"Triton {machine.triton} has dropped Turing GPUs (sm75), so Sage cannot run."
            fix = (
                "Use Triton 3.2 with torch 2.6, or choose the kitchen backend, which needs neither."
            )
            yield Finding("triton-turing", "warning", summary, fix)
    elif pair and triton != pair:
        summary = (
            f"Triton {machine.triton} does not pair with torch {machine.torch.version}, which "
            f"needs {dotted(pair)}. torch.compile fails, and ComfyUI may not start."
        )
        fix = "Install the release that fits."
        yield Finding("triton-mismatch", "warning", summary, fix, triton_install(machine))
    elif max(archs) >= 100 and triton < (3, 3):
        summary = f"Triton {machine.triton} does not know sm{max(archs)}, so Sage cannot run."
        fix = "Update torch to 2.7 or later, then run the doctor again for the Triton that fits."
        yield Finding("triton-blackwell", "error", summary, fix, torch_install(machine))


def findings(machine: Machine) -> Iterator[Finding]:
    yield from _torch(machine)
    yield from _triton(machine)
    comfyui = machine.comfyui_version()
    if comfyui and numbers(comfyui, 3) < OLDEST_COMFYUI:
        summary = (
            f"ComfyUI {comfyui} is older than 0.3.64, so the nodes and some hooks are missing."
        )
        yield Finding("comfyui-old", "warning", summary, "Update ComfyUI.")
