"""Describes this machine: its Python, torch, GPUs and shell, and how it starts ComfyUI.

The checks judge only these facts, so a test describes a machine that we lack by filling them in.
"""

from __future__ import annotations

import importlib.machinery
import json
import os
import re
import shlex
import site
import sys
import sysconfig
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...kernels import installed
from ...messages.message import Text
from ..comfy import host
from ..system import driver, paths
from ..system.driver import Gpu
from ..system.findings import progress
from ..system.paths import PACK
from ..system.storage import read_text
from . import start_failures, tracebacks
from .inventory import Inventory, Release, parse_release, parse_requirements
from .tracebacks import Trace

# With each of these, ComfyUI exits at its start unless the package works.
PACKAGE_OF_FLAG = {
    "--use-sage-attention": "sageattention",
    "--use-flash-attention": "flash_attn",
    "--use-ck-attention": "comfy_kitchen",
}
SCRIPT_SUFFIXES = (".bat", ".cmd", ".ps1", ".sh")
DESKTOP_SETTINGS = Path("user", "default", "comfy.settings.json")
_NOT_RUN = re.compile(r"\s*@?(rem\b|::|#|echo\b)", re.IGNORECASE)


@dataclass(frozen=True)
class Launcher:
    """A script or settings file that starts ComfyUI, with the attention flags in it."""

    path: str
    flags: tuple[str, ...] = ()
    desktop: bool = False  # the file is ComfyUI Desktop's settings


@dataclass(frozen=True)
class Launch:
    """All that is known of how ComfyUI is started."""

    running_with: tuple[str, ...] | None = None  # None outside ComfyUI
    launchers: tuple[Launcher, ...] = ()
    is_installed: bool = False  # a ComfyUI lies around the pack


def _scripts(folder: Path) -> Iterator[Launcher]:
    try:
        files = sorted(
            p for p in folder.iterdir() if p.suffix.lower() in SCRIPT_SUFFIXES and p.is_file()
        )
    except OSError:
        return
    for path in files:
        lines = [line for line in read_text(path).splitlines() if not _NOT_RUN.match(line)]
        code = "\n".join(re.split(r"\s#", line)[0] for line in lines)
        if "main.py" in code:
            yield Launcher(str(path), tuple(flag for flag in PACKAGE_OF_FLAG if flag in code))


def _desktop(base: Path) -> Iterator[Launcher]:
    try:
        given = dict(json.loads(read_text(base / DESKTOP_SETTINGS))["Comfy.Server.LaunchArgs"])
    except (ValueError, LookupError, TypeError, RecursionError):
        return
    flags = tuple(flag for flag in PACKAGE_OF_FLAG if flag.removeprefix("--") in given)
    yield Launcher(str(base / DESKTOP_SETTINGS), flags, desktop=True)


def _running_with() -> tuple[str, ...] | None:
    if host.ARGUMENTS.find() is None:
        return None
    flags = (*PACKAGE_OF_FLAG, "--cpu")
    return tuple(flag for flag in flags if host.flag(flag[2:].replace("-", "_")))


def find_launch(comfyui: Path | None, executable: Path, pack: Path = PACK) -> Launch:
    """Reads the flags from this process, and from the files that start ComfyUI."""
    # ComfyUI Desktop keeps custom_nodes and .venv in a base folder, apart from ComfyUI's code.
    base = pack.parents[1] if pack.parent.name == "custom_nodes" else None
    folders = [comfyui] if comfyui else []
    if executable.parent.name.lower().startswith("python_embed"):
        folders += [executable.parents[1], executable.parents[1] / "advanced"]
    found = [launcher for folder in dict.fromkeys(folders) for launcher in _scripts(folder)]
    if base and not (base / "main.py").is_file():
        found += _desktop(base)
    return Launch(_running_with(), tuple(found), bool(comfyui or base))


if TYPE_CHECKING:
    from packaging.requirements import Requirement

TIME_LIMIT = 120.0
TRITONS = installed.DISTRIBUTIONS["triton"]
_PLAIN = re.compile(r"[\w.:\\/-]+")


@dataclass(frozen=True)
class Torch:
    """The installed torch, or the one that the doctor advises in its place."""

    version: str | None = None
    cuda: str | None = None
    hip: str | None = None
    cudnn: int | None = None
    kernels_for: Sequence[str] = ()  # such as "sm_86" and "compute_90"
    has_flash: bool = False
    cxx11_abi: bool | None = None
    gpus: tuple[Gpu, ...] = ()  # the NVIDIA GPUs that it can use
    error: Text = ""  # why it does not import
    ran_out: bool = False  # of memory or time, so the error says nothing about the install
    triton: Release = ()  # the release that its metadata asks for
    trace: Trace | None = None

    @property
    def series(self) -> Release:
        """The major and minor version, which is what compiled packages are tied to."""
        return parse_release(self.version)[:2]

    @property
    def cuda_series(self) -> Release:
        """The major and minor version of the CUDA that it is built with."""
        return parse_release(self.cuda)[:2]


@dataclass(frozen=True)
class Machine:
    """The facts about one Python on one computer, and the commands that act on it."""

    platform: str  # as in wheel names: "win_amd64", "linux_x86_64"
    python: tuple[int, ...]
    executable: str
    torch: Torch = field(default_factory=Torch)
    gpus: tuple[Gpu, ...] = ()
    driver: str | None = None
    driver_cuda: tuple[int, ...] | None = None
    packages: Mapping[str, str] = field(default_factory=dict)  # versions, by pip's name
    environ: Mapping[str, str] = field(default_factory=dict)
    comfyui: Path | None = None
    portable: bool = False  # an embedded Python, as in ComfyUI's portable build
    site_packages: str = ""
    has_pip: bool = True
    launch: Launch = field(default_factory=Launch)
    inventory: Inventory = field(default_factory=Inventory, compare=False)
    oldest_torch: tuple[int, ...] = (2, 4)  # the router's, unless ComfyUI is seen to need more

    @property
    def windows(self) -> bool:
        """Whether this is Windows."""
        return self.platform.startswith("win")

    @property
    def triton(self) -> str | None:
        """The version of the installed Triton, under whichever name pip knows it."""
        return next(filter(None, map(self.packages.get, TRITONS)), None)

    @cached_property
    def triton_series(self) -> Release:
        """Triton's major and minor version, which is empty where there is none."""
        return parse_release(self.triton)[:2]

    def release_of(self, distribution: str) -> Release:
        """Returns the release of a package, which is empty where it is absent."""
        return parse_release(self.packages.get(distribution))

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
        """The architecture of the newest NVIDIA GPU, which the advice is for, or 0."""
        return 0 if self.other_vendor else max((gpu.arch for gpu in self.gpus), default=0)

    @property
    def python_words(self) -> list[str]:
        """The words that start this Python as ComfyUI does."""
        # The portable build starts with -s, so it never sees packages in the user's own folder.
        return [self.executable, "-s"] if self.portable else [self.executable]

    def variable(self, name: str) -> str:
        """Returns an environment variable without the quotes that users put around it."""
        return paths.unquoted(self.environ.get(name, ""))

    @property
    def shell(self) -> str:
        """The name of the shell that commands are quoted for."""
        if not self.windows:
            return "sh"
        # cmd.exe sets PROMPT, also for the .bat file that starts the portable build.
        return "cmd" if "PROMPT" in self.environ else "PowerShell"

    def command(self, *words: str) -> str:
        """Returns a command line that is ready to paste into the user's shell."""
        if self.shell == "sh":
            return shlex.join(words)
        quote = _for_cmd if self.shell == "cmd" else _for_powershell
        line = " ".join(word if _PLAIN.fullmatch(word) else quote(word) for word in words)
        return f"& {line}" if line.startswith("'") else line

    def python_command(self, *arguments: str) -> str:
        """Returns the command line that runs this Python with these arguments."""
        return self.command(*self.python_words, *arguments)

    def pip(self, *arguments: str) -> str:
        """Returns the command line for pip, after one that installs pip if there is none."""
        command = self.python_command("-m", "pip", *arguments)
        return command if self.has_pip else f"{self.python_command('-m', 'ensurepip')}\n{command}"

    def script_name(self, triton_only: bool = False) -> str:
        """Returns the usual file name of the install script."""
        return f"install-{'triton' if triton_only else 'sage'}.{'bat' if self.windows else 'sh'}"

    def script_command(self, triton_only: bool = False) -> str:
        """Returns the command line that writes the install script."""
        words = ["doctor", "--script", self.script_name(triton_only)]
        if triton_only:
            words.append("--triton-only")
        return self.python_command(str(paths.PACK), *words)

    @cached_property
    def requirements(self) -> dict[str, Requirement]:
        """What ComfyUI's requirements.txt asks for, by pip's name."""
        text = read_text(self.comfyui / "requirements.txt") if self.comfyui else ""
        return {each.name: each for each in parse_requirements(text.splitlines())}

    def comfyui_version(self) -> str | None:
        """Reads ComfyUI's version from its files."""
        text = read_text(self.comfyui / "comfyui_version.py") if self.comfyui else ""
        found = re.search(r'__version__ = "(.+)"', text)
        return found[1] if found else None


def _for_cmd(word: str) -> str:
    # Quotes do not stop %NAME% from expanding, and a caret works only outside them.
    # A backslash before a quote would escape it, so those are doubled.
    return "^%".join('"' + re.sub(r"(\\+)$", r"\1\1", part) + '"' for part in word.split("%"))


def _for_powershell(word: str) -> str:
    return "'" + re.sub("(['\u2018-\u201b])", r"\1\1", word) + "'"


def declared_triton(inventory: Inventory) -> Release:
    """Returns the Triton that torch's metadata asks for, as even its wheels for Windows can."""
    torch = inventory.get("torch")
    declared = "\n".join(torch.declared if torch else ())
    found = re.search(r"^(?:pytorch[-_])?triton *\(?[=~]= *(\d+)\.(\d+)", declared, re.M)
    return tuple(map(int, found.groups())) if found else ()


def _torch_on_disk(inventory: Inventory) -> Torch:
    """Reads torch's versions without importing it."""
    folder = installed.location("torch")
    text = read_text(folder / "version.py") if folder else ""
    found = dict(re.findall(r"^(__version__|cuda|hip)\b[^=\n]*= *['\"](.+)['\"]", text, re.M))
    version = found.get("__version__")
    if folder and not version and (recorded := inventory.get("torch")):
        version = recorded.version
    return Torch(version, found.get("cuda"), found.get("hip"))


def _usable_gpus() -> tuple[Gpu, ...]:
    import torch

    if torch.version.hip or not torch.cuda.is_available():
        return ()
    cards = [torch.cuda.get_device_properties(i) for i in range(torch.cuda.device_count())]
    return tuple(Gpu(card.name, card.major * 10 + card.minor) for card in cards)


def _built_architectures() -> tuple[str, ...]:
    try:
        from ...kernels.torch_compat import built_architectures
    except (ImportError, AttributeError):  # a torch far too old for the router
        return ()
    return tuple(built_architectures())


def _torch_facts() -> dict[str, Any]:
    import torch

    try:
        cudnn = torch.backends.cudnn.version()
    except RuntimeError:  # another cuDNN was found first
        cudnn = None
    return {
        "version": str(torch.__version__),
        "cuda": torch.version.cuda,
        "hip": torch.version.hip,
        "cudnn": cudnn,
        "kernels_for": _built_architectures(),
        "has_flash": getattr(torch.backends.cuda, "is_flash_attention_available", bool)(),
        "cxx11_abi": torch.compiled_with_cxx11_abi(),
        "gpus": _usable_gpus(),
    }


def probe_torch(on_disk: Torch) -> Torch:
    """Returns torch's facts. Where it is not loaded yet, a child process imports it."""
    if "torch" in sys.modules:
        return Torch(**_torch_facts())
    progress.debug("Loading torch.")
    done = tracebacks.attempt([partial(_torch_facts)], TIME_LIMIT)
    if done.trace:
        return replace(on_disk, error=done.trace.error, ran_out=done.ran_out, trace=done.trace)
    found = Torch(**done.values[0])
    return replace(found, gpus=tuple(map(Gpu._make, found.gpus)))


def _is_portable() -> bool:
    return any(Path(sys.executable).parent.glob("python*._pth"))


def hide_what_comfyui_does_not_see() -> None:
    """Drops the user's own packages from the path, as the portable ComfyUI's -s does."""
    if _is_portable() and site.ENABLE_USER_SITE:
        own = site.getusersitepackages()
        sys.path[:] = [entry for entry in sys.path if not entry.startswith(own)]


def at_a_glance() -> Machine:
    """Describes this machine well enough to choose a ptxas, and quickly enough for a start."""
    inventory = Inventory()
    return Machine(
        re.sub(r"[-.]", "_", sysconfig.get_platform()),
        tuple(sys.version_info[:3]),
        sys.executable,
        _torch_on_disk(inventory),
        _usable_gpus() if "torch" in sys.modules else driver.gpus(),
        driver_cuda=driver.newest_cuda(),
        packages={each.name: each.version for each in reversed(inventory.all)},  # the first wins
        environ=dict(os.environ),
        comfyui=paths.comfyui_root(),
        portable=_is_portable(),
        site_packages=sysconfig.get_paths()["platlib"],
        # setuptools' own finder, if asked for pip, drops the distutils that torch.compile needs.
        has_pip=importlib.machinery.PathFinder.find_spec("pip") is not None,
        inventory=inventory,
    )


def _last_started() -> Path | None:
    """Returns the ComfyUI on record, for installs that keep its code apart from the packs."""
    last = start_failures.stored() if paths.PACK.parent.name == "custom_nodes" else None
    return Path(last.comfyui) if last and paths.is_comfyui(Path(last.comfyui)) else None


def in_full(comfyui: Path | None = None) -> Machine:
    """Describes this machine in full, which can take an import of torch."""
    here = at_a_glance()
    torch = replace(probe_torch(here.torch), triton=declared_triton(here.inventory))
    gpus, comfyui = torch.gpus or driver.gpus(), comfyui or here.comfyui or _last_started()
    launch = find_launch(comfyui, Path(sys.executable))
    facts = replace(here, torch=torch, gpus=gpus, driver=driver.version())
    return replace(facts, comfyui=comfyui, launch=launch)
