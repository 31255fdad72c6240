"""Lists the installed packages that do attention, or that Triton or one of those can break."""

from __future__ import annotations

import contextlib
import importlib.machinery
import importlib.metadata
import json
import re
from collections.abc import Iterator
from pathlib import Path

from ....kernels import installed
from ..triton import versions
from ..wheels import build_tags
from . import releases
from .imports import ENTRIES, Package
from .machine import Machine

COMPILER = "torch._dynamo"  # ComfyUI imports it at its start, and it imports Triton
# By import name, with the distribution. They load Triton or a kernel without declaring it.
NEIGHBOURS = {
    "comfy_kitchen": "comfy-kitchen",
    "bitsandbytes": "bitsandbytes",
    "torchao": "torchao",
    "sageattn3": "sageattn3",
    "flash_attn_interface": "flash_attn_3",
    "spas_sage_attn": "spas_sage_attn",
    "block_sparse_attn": "block_sparse_attn",
    "natten": "natten",
    "nunchaku": "nunchaku",
    "sdnq": "sdnq",
    "hqq": "hqq",
    "deepspeed": "deepspeed",
}
# These load an attention package wherever they find one. They are slow, so only then are tried.
USERS = ("diffusers", "transformers", "kornia", "peft")
_NEEDS_A_SUSPECT = re.compile(
    r"(triton([-_]windows)?|flash[-_]attn|xformers|sageattention|bitsandbytes)(?![\w.-])(?!.*extra)",
    re.IGNORECASE,
)


def _dependents() -> Iterator[tuple[str, str]]:
    """The import name and distribution of whatever declares that it needs one of them."""
    for found in importlib.metadata.distributions():
        with contextlib.suppress(OSError, ValueError, TypeError, KeyError):  # damaged metadata
            if any(map(_NEEDS_A_SUSPECT.match, found.requires or ())):
                tops = [f.parts[0] for f in found.files or () if f.parts[1:] == ("__init__.py",)]
                distribution = found.metadata["Name"]
                own = distribution.lower().replace("-", "_")
                name = own if own in tops else next((t for t in tops if t != "tests"), None)
                if name and name != "torch":
                    yield name, distribution


def _shadow(machine: Machine, name: str, proper: Path) -> str | None:
    """A source folder that Python finds before the installed package."""
    if not (proper / "__init__.py").is_file():
        return None  # an editable install lives in its source folder
    beside_main = machine.comfyui / name if machine.comfyui else None
    if beside_main and (beside_main / "__init__.py").is_file():
        return str(beside_main)
    found = installed.location(name)
    return str(found) if found and found.resolve() != proper.resolve() else None


def _xformers_build(folder: Path, version: str) -> str:
    try:
        built = json.loads((folder / "cpp_lib.json").read_bytes())["version"]["torch"]
    except (OSError, ValueError, LookupError, TypeError):
        return ""
    torch, _, cuda = str(built).partition("+")
    stable_abi = releases.parse(version) >= (0, 0, 35)
    return f"{cuda}torch{torch}{'andhigher' if stable_abi else ''}"


def describe(machine: Machine, name: str, distribution: str) -> Package:
    """Without an import, so an installed package's state is unknown."""
    if (folder := installed.location(name)) is None:
        return Package(name, distribution=distribution)
    try:
        found = importlib.metadata.distribution(distribution)
        version, files = found.version or "", found.files or []
    except (importlib.metadata.PackageNotFoundError, OSError, ValueError, TypeError, KeyError):
        return Package(name, "unknown", shadow=str(folder))  # pip does not know it
    build = version.partition("+")[2]
    if name == "xformers":
        build = _xformers_build(folder, version) or build
    compiled = any(file.suffix in (".pyd", ".so") for file in files)
    links_torch = compiled and build_tags.is_torch_extension(distribution, build)
    shadow = _shadow(machine, name, Path(str(found.locate_file(name))))
    return Package(name, "unknown", version, distribution, build, links_torch, shadow)


def take(machine: Machine) -> dict[str, Package]:
    names = {name: name for name in ENTRIES} | NEIGHBOURS
    names = {**names, **dict(_dependents()), **names}
    # Unlike `installed.location`, it also finds the bare folder that an uninstall can leave.
    finds = importlib.machinery.PathFinder.find_spec
    if any(installed.location(x) or finds(x) for x in ("flash_attn", "xformers", "bitsandbytes")):
        names |= {name: name for name in USERS}
    packages = {name: describe(machine, name, known_as) for name, known_as in names.items()}
    if (machine.triton or finds("triton")) and not versions.triton_pairs(machine):
        packages[COMPILER] = Package(COMPILER, "unknown")
    return packages
