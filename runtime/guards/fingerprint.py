"""Fingerprints of everything that a stored result depends on."""

from __future__ import annotations

import hashlib
import sys
from pathlib import Path

import torch

from ...kernels import installed
from ...kernels.contract import Kernel
from ...kernels.signature import Device
from ..system import driver
from ..system.paths import PACK

CODE_SUFFIXES = (".py", ".so", ".pyd", ".dll")


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:20]


def _code_in(place: Path, pattern: str) -> list[Path]:
    paths = sorted(place.glob(pattern)) if place.is_dir() else [place]
    return [path for path in paths if path.suffix in CODE_SUFFIXES and path.is_file()]


def files(place: Path | None, pattern: str = "**/*") -> str:
    """Builds that differ often share a version number, so their files are what counts."""
    if place is None:
        return "absent"
    found = _code_in(place, pattern)
    return digest(*((path.name, (info := path.stat()).st_size, info.st_mtime_ns) for path in found))


def own_code(*places: str) -> str:
    """By content, so that an update which leaves these files alone keeps the stored results."""
    found = [path for place in places for path in _code_in(PACK / place, "**/*")]
    return digest(*(path.read_bytes().replace(b"\r\n", b"\n") for path in found))


def machine(device: Device) -> str:
    """Stored timings are found by this, so its parts and their order cannot change."""
    return digest(
        device.name,
        device.arch,
        driver.version(),
        sys.version_info[:2],
        str(torch.__version__),
        torch.version.git_version,
        installed.version("triton"),
        files(installed.location("triton"), "_C/*"),
    )


def library(kernel: Kernel) -> str:
    """Of the files that do the kernel's work. torch and Triton count as part of the machine."""
    if "triton" in kernel.packages:
        return own_code("kernels/triton_kernels")
    names = [name for name in kernel.packages if name != "torch"]
    return digest(*(files(installed.location(name)) for name in names))
