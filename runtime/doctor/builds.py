"""Judges a build by the tags in its version, and knows the published Tritons and Sages."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from urllib.parse import quote, unquote

from packaging import tags
from packaging.requirements import Requirement
from packaging.utils import parse_wheel_filename

from ...messages.message import Message, Text, say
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


# The Triton minor that each torch 2.x minor is built against.
TRITON_FOR_TORCH = {4: 0, 5: 1, 6: 2, 7: 3, 8: 4, 9: 5, 10: 6, 11: 6, 12: 7, 13: 7, 14: 8}
NEWEST_FOR_WINDOWS = (3, 8)  # of triton-windows, which follows Triton by weeks or months
TURING = 75
LAST_TRITON_FOR_TURING = (3, 2)
# Older releases import triton.ops wherever they find a Triton, and newer Tritons lack it.
OLDEST_BITSANDBYTES = (0, 45, 1)
BITSANDBYTES = f"bitsandbytes>={dotted(OLDEST_BITSANDBYTES)}"
WINDOWS_RELEASES = "https://github.com/woct0rdho/SageAttention/releases"
# Newest first. post6 is the first that gives no NaN on ragged lengths.
WINDOWS_WHEELS = (
    ("post6", "cu130torch2.10.0andhigher", "cp310"),
    ("post6", "cu128torch2.10.0andhigher", "cp310"),
    ("post6", "cu130torch2.9.1", "cp310"),
    ("post6", "cu128torch2.9.1", "cp310"),
    ("post3", "cu128torch2.8.0", "cp39"),
    ("post3", "cu128torch2.7.1", "cp39"),
    ("post3", "cu126torch2.6.0", "cp39"),
    ("post3", "cu124torch2.5.1", "cp39"),
)
WINDOWS_ARCHS = (75, 80, 86, 87, 89, 90, 120)
# Its makers publish no wheel of version 2 for Linux.
LINUX_REQUIREMENT = "sageattention==1.0.6"
HEADERS = "https://github.com/woct0rdho/triton-windows/releases/download/v3.0.0-windows.post1"
HEADER_VERSIONS = {(3, 10): "3.10.11", (3, 11): "3.11.9", (3, 12): "3.12.7", (3, 13): "3.13.2"}


def paired_triton(machine: Machine) -> tuple[int, ...] | None:
    """Returns the Triton release that this torch is built against, if that is known."""
    torch = machine.torch.series
    minor = TRITON_FOR_TORCH.get(torch[1]) if len(torch) == 2 and torch[0] == 2 else None
    if minor is None:
        return machine.torch.triton or None
    return 3, max(minor, 1) if machine.windows else minor  # triton-windows starts at 3.1


def triton_pairs(machine: Machine) -> bool:
    """Tells whether the installed Triton is the one that torch is built against."""
    return machine.triton_series == paired_triton(machine)


def serves_the_gpu(machine: Machine, triton: tuple[int, ...]) -> bool:
    """Tells whether attention kernels compile for the GPU with that Triton."""
    return machine.arch > TURING or (machine.arch == TURING and triton <= LAST_TRITON_FOR_TURING)


def published_pair(machine: Machine) -> tuple[int, ...] | None:
    """Returns the Triton that goes with this torch, if it is known to exist for this system."""
    pair = paired_triton(machine)
    return None if pair and machine.windows and pair > NEWEST_FOR_WINDOWS else pair


def without_triton(machine: Machine) -> Message:
    """Says why no Triton is advised for a torch newer than the table."""
    torch, pair = machine.torch.version, paired_triton(machine)
    if pair:
        return say("install.triton_awaited", torch=torch, release=dotted(pair))
    return say("install.triton_unknown", torch=torch)


def triton_worth_adding(machine: Machine) -> tuple[int, ...] | None:
    """Returns the Triton to install, if one is published that serves this torch and GPU."""
    pair = published_pair(machine)
    return pair if pair and machine.torch.cuda and serves_the_gpu(machine, pair) else None


def triton_requirement(machine: Machine, release: tuple[int, ...]) -> str:
    """Returns the requirement that gives pip this release of Triton."""
    major, minor = release
    name = "triton-windows" if machine.windows else "triton"
    return f"{name}>={major}.{minor},<{major}.{minor + 1}"


def has_old_bitsandbytes(machine: Machine) -> bool:
    """Tells whether the installed bitsandbytes would fail beside a working Triton."""
    return () < machine.release_of("bitsandbytes") < OLDEST_BITSANDBYTES


def windows_wheel(machine: Machine) -> str | None:
    """Returns the link to the newest SageAttention wheel for Windows that fits."""
    if machine.platform != "win_amd64" or machine.arch not in WINDOWS_ARCHS:
        return None
    for post, build, python in WINDOWS_WHEELS:  # each serves every Python that the pack runs on
        name = f"sageattention-2.2.0+{build}.{post}-{python}-abi3-win_amd64.whl"
        if all(judgement.fits for judgement in judge(machine, build)):
            return f"{WINDOWS_RELEASES}/download/v2.2.0-windows.{post}/{quote(name)}"
    return None


def headers_for(machine: Machine) -> str | None:
    """Returns the link to a zip of the folders include and libs for this Python's series."""
    version = HEADER_VERSIONS.get((machine.python[0], machine.python[1]))
    return version and f"{HEADERS}/python_{version}_include_libs.zip"


@cache
def _by_file() -> dict[str, str]:
    lines = Path(__file__).with_name("SHA256SUMS.txt").read_text().splitlines()
    return {line.split()[1]: line.split()[0] for line in lines if not line.startswith("#")}


def checksum_of(url: str) -> str | None:
    """Returns the published SHA-256 of a download, if the pack holds it."""
    return _by_file().get(unquote(url).rpartition("/")[2])


def pinned(machine: Machine, requirement: str) -> str | None:
    """Returns a requirement with which pip takes only a listed file, if one suits the machine."""
    if "://" in requirement:
        digest = checksum_of(requirement)
        return digest and f"{requirement} --hash=sha256:{digest}"
    wanted, pythons = Requirement(requirement), runnable(machine.python[:2])
    platforms = ("any", machine.platform.removeprefix("linux"))  # the rest of manylinux_2_28_x86_64
    for file, digest in _by_file().items():
        if not file.startswith(f"{wanted.name.replace('-', '_')}-"):
            continue
        _, version, _, tags = parse_wheel_filename(file)
        suits = any(
            (t.interpreter, t.abi) in pythons and t.platform.endswith(platforms) for t in tags
        )
        if suits and version in wanted.specifier:
            return f"{wanted.name}=={version} --hash=sha256:{digest}"
    return None
