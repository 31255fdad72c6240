"""Reads the CUDA and torch that a build is for out of its version, in each builder's spelling."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

from packaging import tags

from ...messages.message import Text, say
from .inventory import dotted, parse_release
from .machine import Machine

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
    """Whether one tag of a build fits this machine, and why."""

    tag: str
    fits: bool | None  # None where it cannot be told
    reason: Text


def is_torch_extension(distribution: str, build: str) -> bool:
    """Tells whether a package's compiled parts, if any, work with only some builds of torch."""
    return bool(_EXTENSIONS.search(distribution.lower()) or _TORCH.search(build.lower()))


def _cuda_of(build: str) -> tuple[int, ...]:
    found = _CUDA.search(build)
    return tuple(int(part) for part in found.groups() if part) if found else ()


def _torch_of(digits: str, cuda: tuple[int, ...]) -> tuple[int, ...]:
    """Reads a torch release, unless it is ambiguous. Some builders drop the dots: 28, 271, 2100."""
    if "." in digits:
        return parse_release(digits)[:2]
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
    """Judges the CUDA that a build is for against torch's and the GPU."""
    cuda, own = dotted(built), machine.torch.cuda
    if machine.arch >= 100 and len(built) == 2 and built < (12, 8):
        return Judgement("GPU", False, say("wheel.cuda_too_old", cuda=cuda))
    if not own:
        return Judgement("CUDA", False, say("wheel.no_cuda", cuda=cuda))
    reason = say("wheel.cuda", cuda=cuda, own=own)
    return Judgement("CUDA", machine.torch.cuda_series[:1] == built[:1], reason)


def judge_torch(machine: Machine, built: tuple[int, ...], or_later: bool = False) -> Judgement:
    """Judges the torch that a build is for against the installed one."""
    wanted, own = dotted(built), machine.torch.version
    if not own:
        return Judgement("torch", False, say("wheel.no_torch", wanted=wanted))
    if or_later:
        reason = say("wheel.torch_or_later", wanted=wanted, own=own)
        return Judgement("torch", machine.torch.series >= built, reason)
    reason = say("wheel.torch", wanted=wanted, own=own)
    return Judgement("torch", machine.torch.series == built, reason)


def _abi(machine: Machine, is_new: bool) -> Judgement:
    own = machine.torch.cxx11_abi
    if machine.windows:
        return Judgement("C++ ABI", True, say("wheel.abi_on_windows"))
    if own is None:
        return Judgement("C++ ABI", None, say("wheel.abi_unknown"))
    reason = say("wheel.abi", wanted=str(is_new).upper(), own=str(own).upper())
    return Judgement("C++ ABI", own == is_new, reason)


def _gpus(machine: Machine, archs: list[int]) -> Judgement:
    named = [f"sm{arch}" for arch in archs]
    if not machine.arch:
        return Judgement("GPU", False, say("wheel.no_gpu", archs=named))
    fits = any(arch // 10 == machine.arch // 10 and arch <= machine.arch for arch in archs)
    return Judgement("GPU", fits, say("wheel.gpu", archs=named, own=machine.arch))


def judge(machine: Machine, build: str) -> Iterator[Judgement]:
    """Judges the tags that a build has, and says nothing of those that it lacks."""
    build = build.lower()
    if cuda := _cuda_of(build):
        yield judge_cuda(machine, cuda)
    elif "rocm" in build and not machine.torch.hip:
        yield Judgement("CUDA", False, say("wheel.rocm"))
    if torch := _TORCH.search(build):
        if built := _torch_of(torch[1], cuda):
            yield judge_torch(machine, built, bool(_OR_LATER.search(build)))
        else:
            yield Judgement("torch", None, say("wheel.ambiguous", tag=torch[0]))
    if abi := re.search(r"cxx11\.?abi\.?(true|false|1|0)", build):
        yield _abi(machine, abi[1] in ("true", "1"))
    if archs := re.findall(r"(?<![a-z])sm\.?(\d{2,3})", build):
        yield _gpus(machine, list(map(int, archs)))


@cache
def runnable(python: tuple[int, ...]) -> frozenset[tuple[str, str]]:
    """Returns the pairs of interpreter and ABI tags that this Python can load."""
    own = "cp" + "".join(map(str, python))
    found = [
        *tags.cpython_tags(python, [own], ["any"]),
        *tags.compatible_tags(python, own, ["any"]),
    ]
    return frozenset((tag.interpreter, tag.abi) for tag in found)
