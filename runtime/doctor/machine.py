"""The facts that the checks judge. Tests describe machines that we lack by filling these in."""

from __future__ import annotations

import importlib.metadata
import os
import re
import sys
import sysconfig
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ..system import driver, paths
from ..system.driver import Gpu
from . import shell, torch_facts
from .torch_facts import Torch

DISTRIBUTIONS = (
    "triton",
    "triton-windows",
    "sageattention",
    "flash_attn",
    "xformers",
    "comfy-kitchen",
    "setuptools",
    "wheel",
    "packaging",
)


def numbers(version: str | None, count: int = 2) -> tuple[int, ...]:
    """The leading numbers of a version; empty where there is none."""
    found = re.match(r"\D*(\d+(?:\.\d+)*)", version or "")
    return tuple(map(int, found[1].split(".")))[:count] if found else ()


def dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))


@dataclass(frozen=True)
class Machine:
    platform: str  # as in wheel names: "win_amd64", "linux_x86_64"
    python: tuple[int, ...]
    executable: str
    torch: Torch = field(default_factory=Torch)
    gpus: tuple[Gpu, ...] = ()
    driver: str | None = None
    driver_cuda: tuple[int, ...] | None = None
    packages: Mapping[str, str] = field(default_factory=dict)  # versions, by distribution
    environ: Mapping[str, str] = field(default_factory=dict)
    comfyui: Path | None = None

    @property
    def windows(self) -> bool:
        return self.platform.startswith("win")

    @property
    def triton(self) -> str | None:
        return self.packages.get("triton-windows") or self.packages.get("triton")

    def variable(self, name: str) -> str:
        return paths.unquoted(self.environ.get(name, ""))

    def pip(self, *arguments: str) -> str:
        return shell.command([self.executable, "-m", "pip", *arguments], self.windows, self.environ)

    def comfyui_version(self) -> str | None:
        try:
            text = (self.comfyui / "comfyui_version.py").read_text() if self.comfyui else ""
        except (OSError, ValueError):
            return None
        found = re.search(r'__version__ = "(.+)"', text)
        return found[1] if found else None


def _packages(names: tuple[str, ...]) -> dict[str, str]:
    versions = {}
    for name in names:
        try:
            versions[name] = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            continue
    return versions


def _this(
    torch: Torch, gpus: tuple[Gpu, ...], version: str | None, names: tuple[str, ...]
) -> Machine:
    return Machine(
        re.sub(r"[-.]", "_", sysconfig.get_platform()),
        tuple(sys.version_info[:3]),
        sys.executable,
        torch,
        gpus,
        version,
        driver.newest_cuda(),
        _packages(names),
        dict(os.environ),
        paths.comfyui_root(),
    )


def at_a_glance() -> Machine:
    """Enough to choose a ptxas, and quick enough for ComfyUI's start."""
    gpus = torch_facts.usable_gpus() if "torch" in sys.modules else driver.gpus()
    return _this(torch_facts.on_disk(), gpus, None, DISTRIBUTIONS[:2])


def in_full() -> Machine:
    torch = torch_facts.gather()
    return _this(torch, torch.gpus or driver.gpus(), driver.version(), DISTRIBUTIONS)
