"""The facts that the checks judge. Tests describe machines that we lack by filling these in."""

from __future__ import annotations

import importlib.machinery
import importlib.metadata
import os
import re
import site
import sys
import sysconfig
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from ...system import driver, paths
from ...system.driver import Gpu
from ..start import record
from . import launchers, releases, shell, torch_facts
from .launchers import Launch
from .releases import Release
from .torch_facts import Torch

TRITONS = ("triton-windows", "triton", "pytorch-triton")
DISTRIBUTIONS = (
    *TRITONS,
    "torch",
    "torch-directml",
    "bitsandbytes",
    "mslk",
    "sageattention",
    "flash_attn",
    "xformers",
    "comfy-kitchen",
    "setuptools",
    "wheel",
)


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
    portable: bool = False  # an embedded Python, as in ComfyUI's portable build
    site_packages: str = ""
    has_pip: bool = True
    launch: Launch = field(default_factory=Launch)
    oldest_torch: tuple[int, ...] = (2, 4)  # the router's, unless ComfyUI is seen to need more

    @property
    def windows(self) -> bool:
        return self.platform.startswith("win")

    @property
    def triton(self) -> str | None:
        return next(filter(None, map(self.packages.get, TRITONS)), None)

    @cached_property
    def triton_series(self) -> Release:
        return releases.parse(self.triton)[:2]

    def release_of(self, distribution: str) -> Release:
        return releases.parse(self.packages.get(distribution))

    @cached_property
    def other_vendor(self) -> bool:
        """Whether torch is set up for AMD, Intel or Apple, where NVIDIA's advice does harm."""
        return bool(
            self.torch.hip
            or re.search(r"\+(rocm|xpu|cxx11\.abi)", self.torch.version or "")
            or "torch-directml" in self.packages
            or self.platform.startswith("macosx")
            or any("ZLUDA" in gpu.name for gpu in self.gpus)
        )

    @cached_property
    def arch(self) -> int:
        """That of the newest NVIDIA GPU, which the advice is for. 0 where there is none."""
        return 0 if self.other_vendor else max((gpu.arch for gpu in self.gpus), default=0)

    @property
    def python_words(self) -> list[str]:
        # The portable build starts with -s, so it never sees packages in the user's own folder.
        return [self.executable, "-s"] if self.portable else [self.executable]

    def variable(self, name: str) -> str:
        return paths.unquoted(self.environ.get(name, ""))

    def python_command(self, *arguments: str) -> str:
        return shell.command([*self.python_words, *arguments], self.windows, self.environ)

    def pip(self, *arguments: str) -> str:
        command = self.python_command("-m", "pip", *arguments)
        return command if self.has_pip else f"{self.python_command('-m', 'ensurepip')}\n{command}"

    def script_name(self, triton_only: bool = False) -> str:
        return f"install-{'triton' if triton_only else 'sage'}.{'bat' if self.windows else 'sh'}"

    def script_command(self, triton_only: bool = False) -> str:
        words = ["doctor", "--script", self.script_name(triton_only)]
        return self.python_command(str(paths.PACK), *words, *["--triton-only"] * triton_only)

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


def _is_portable() -> bool:
    return any(Path(sys.executable).parent.glob("python*._pth"))


def hide_what_comfyui_does_not_see() -> None:
    """For a command that was started without the -s that the portable ComfyUI has."""
    if _is_portable() and site.ENABLE_USER_SITE:
        own = site.getusersitepackages()
        sys.path[:] = [entry for entry in sys.path if not entry.startswith(own)]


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
        _is_portable(),
        sysconfig.get_paths()["platlib"],
        # setuptools' own finder, if asked for pip, drops the distutils that torch.compile needs.
        importlib.machinery.PathFinder.find_spec("pip") is not None,
    )


def at_a_glance() -> Machine:
    """Enough to choose a ptxas, and quick enough for ComfyUI's start."""
    gpus = torch_facts.usable_gpus() if "torch" in sys.modules else driver.gpus()
    return _this(torch_facts.on_disk(), gpus, None, (*TRITONS, "torch-directml"))


def _last_started() -> Path | None:
    """Where ComfyUI's code is apart from its packs, only its last start tells where."""
    last = record.stored() if paths.PACK.parent.name == "custom_nodes" else None
    return Path(last.comfyui) if last and paths.is_comfyui(Path(last.comfyui)) else None


def in_full(comfyui: Path | None = None) -> Machine:
    torch = replace(torch_facts.gather(), triton=torch_facts.declared_triton())
    here = _this(torch, torch.gpus or driver.gpus(), driver.version(), DISTRIBUTIONS)
    comfyui = comfyui or here.comfyui or _last_started()
    return replace(here, comfyui=comfyui, launch=launchers.find(comfyui, Path(sys.executable)))
