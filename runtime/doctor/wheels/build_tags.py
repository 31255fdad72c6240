"""Reads the CUDA and torch that a build is for out of its version, in each builder's spelling."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

from ..probes.machine import Machine, dotted, numbers

_EXTENSIONS = re.compile(
    r"attn|attention|torch.|.torch|cuda|xformers|mslk|natten|nunchaku|deepspeed|mamba|causal.conv"
    r"|flashinfer|vllm|mmcv|apex|gsplat|kaolin|nvdiffrast|detectron|raster|exllama|gptq|awq|kernel"
)
_CUDA = re.compile(r"cu(?:da)?\.?(\d\d)\.?(\d)?(?!\d)")
_TORCH = re.compile(r"(?:torch|pt)\.?(\d+(?:\.\d+){0,2})")
_OR_LATER = re.compile(r"and\.?higher|or\.?higher|or\.?later")
# The CUDA tag tells 2.1.0 from 2.10, where both are spelt torch210.
_FIRST_CUDA_OF_TORCH_2_10 = (12, 6)


@dataclass(frozen=True)
class Judgement:
    tag: str
    fits: bool | None  # None where it cannot be told
    reason: str


def is_torch_extension(distribution: str, build: str) -> bool:
    """Whether its compiled parts, if it has any, work with only some builds of torch."""
    return bool(_EXTENSIONS.search(distribution.lower()) or _TORCH.search(build.lower()))


def cuda_of(build: str) -> tuple[int, ...]:
    found = _CUDA.search(build)
    return tuple(int(part) for part in found.groups() if part) if found else ()


def _torch_of(digits: str, cuda: tuple[int, ...]) -> tuple[int, ...]:
    """Empty where it is ambiguous. Some builders leave out the dots: 28, 271, 2100."""
    if "." in digits:
        return numbers(digits)
    if len(digits) == 1:
        return ()
    if len(digits) == 4 or (len(digits) == 3 and digits[:2] == "11"):
        return int(digits[0]), int(digits[1:3])
    if len(digits) == 3 and digits[:2] == "21":
        if len(cuda) < 2 and cuda != (13,):
            return ()
        return (2, int(digits[1:])) if cuda >= _FIRST_CUDA_OF_TORCH_2_10 else (2, 1)
    return int(digits[0]), int(digits[1])


def judge_cuda(machine: Machine, built: tuple[int, ...]) -> Judgement:
    cuda, own = dotted(built), machine.torch.cuda
    if machine.arch >= 100 and len(built) == 2 and built < (12, 8):
        return Judgement("GPU", False, f"It is for CUDA {cuda}, and this GPU needs 12.8 or later.")
    if not own:
        return Judgement("CUDA", False, f"It is for CUDA {cuda}, and this torch has no CUDA.")
    reason = f"It is for CUDA {cuda}, and this torch is built with {own}."
    return Judgement("CUDA", numbers(own)[:1] == built[:1], reason)


def judge_torch(machine: Machine, built: tuple[int, ...], or_later: bool = False) -> Judgement:
    wanted, own = dotted(built), machine.torch.version
    if not own:
        return Judgement("torch", False, f"It is for torch {wanted}, and this Python has no torch.")
    if or_later:
        reason = f"It is for torch {wanted} and higher, and this is torch {own}."
        return Judgement("torch", numbers(own) >= built, reason)
    reason = f"It is for torch {wanted} only, and this is torch {own}."
    return Judgement("torch", numbers(own) == built, reason)


def _abi(machine: Machine, is_new: bool) -> Judgement:
    own = machine.torch.cxx11_abi
    if machine.windows:
        return Judgement("C++ ABI", True, "This tag means nothing on Windows.")
    if own is None:
        return Judgement("C++ ABI", None, "The C++ ABI of this torch is not known.")
    reason = f"It is for cxx11abi{str(is_new).upper()}, and this torch is {str(own).upper()}."
    return Judgement("C++ ABI", own == is_new, reason)


def _gpus(machine: Machine, archs: list[int]) -> Judgement:
    named = ", ".join(f"sm{arch}" for arch in archs)
    if not machine.arch:
        return Judgement("GPU", False, f"It is for {named}, and no NVIDIA GPU was found.")
    fits = any(arch // 10 == machine.arch // 10 and arch <= machine.arch for arch in archs)
    return Judgement("GPU", fits, f"It is for {named}, and this GPU is sm{machine.arch}.")


def judge(machine: Machine, build: str) -> Iterator[Judgement]:
    """Judges the tags that it has, and says nothing of those that it lacks."""
    build = build.lower()
    if cuda := cuda_of(build):
        yield judge_cuda(machine, cuda)
    elif "rocm" in build and not machine.torch.hip:
        yield Judgement("CUDA", False, "It is for AMD's ROCm, and this torch is not.")
    if torch := _TORCH.search(build):
        if built := _torch_of(torch[1], cuda):
            yield judge_torch(machine, built, bool(_OR_LATER.search(build)))
        else:
            yield Judgement("torch", None, f"The tag {torch[0]} can mean more than one torch.")
    if abi := re.search(r"cxx11\.?abi\.?(true|false|1|0)", build):
        yield _abi(machine, abi[1] in ("true", "1"))
    if archs := re.findall(r"(?<![a-z])sm\.?(\d{2,3})", build):
        yield _gpus(machine, list(map(int, archs)))
