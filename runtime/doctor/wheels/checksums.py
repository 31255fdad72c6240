"""The published SHA-256 of each file that the install script downloads."""

from __future__ import annotations

from functools import cache
from pathlib import Path
from urllib.parse import unquote

from packaging.requirements import Requirement
from packaging.utils import parse_wheel_filename

from ..probes.machine import Machine
from .filenames import runnable


@cache
def _by_file() -> dict[str, str]:
    lines = Path(__file__).with_name("SHA256SUMS.txt").read_text().splitlines()
    return {line.split()[1]: line.split()[0] for line in lines if not line.startswith("#")}


def of_link(url: str) -> str | None:
    return _by_file().get(unquote(url).rpartition("/")[2])


def pinned(machine: Machine, requirement: str) -> str | None:
    """A line with which pip takes only a listed file. None where none suits the machine."""
    if "://" in requirement:
        digest = of_link(requirement)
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
