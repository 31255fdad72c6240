"""Fingerprints of everything that a stored result depends on."""

from __future__ import annotations

import hashlib
import sys
from functools import cache
from pathlib import Path

import torch

from ...kernels import installed
from ...kernels.base import Kernel
from ...kernels.signature import Device
from ..system import driver
from ..system.paths import PACK

CODE_SUFFIXES = (".py", ".so", ".pyd", ".dll")


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:20]


@cache
def _files(place: Path | None, pattern: str = "**/*") -> str:
    """Builds that differ often share a version number, so their files are what counts."""
    if place is None:
        return "absent"
    paths = sorted(place.glob(pattern)) if place.is_dir() else [place]
    code = [path for path in paths if path.suffix in CODE_SUFFIXES and path.is_file()]
    return digest(*((path.name, (info := path.stat()).st_size, info.st_mtime_ns) for path in code))


@cache
def machine(device: Device) -> str:
    return digest(
        device.name,
        device.arch,
        driver.version(),
        sys.version_info[:2],
        str(torch.__version__),
        torch.version.git_version,
        installed.version("triton"),
        _files(installed.location("triton"), "_C/*"),
    )


@cache
def of(kernel: Kernel, device: Device) -> str:
    libraries = [
        _files(installed.location(name))
        for name in kernel.packages
        if name not in ("torch", "triton")
    ]
    own_code = _files(PACK / "kernels"), _files(Path(__file__).with_name("self_test.py"))
    return digest(machine(device), kernel.name, kernel.load(), *own_code, *libraries)
