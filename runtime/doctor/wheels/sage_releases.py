"""What the makers of SageAttention and triton-windows publish, and which of it fits a machine."""

from __future__ import annotations

from urllib.parse import quote

from ..probes.machine import Machine
from . import build_tags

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


def windows_wheel(machine: Machine) -> str | None:
    """The link to the newest one that fits."""
    if machine.platform != "win_amd64" or machine.arch not in WINDOWS_ARCHS:
        return None
    for post, build, python in WINDOWS_WHEELS:  # each serves every Python that the pack runs on
        name = f"sageattention-2.2.0+{build}.{post}-{python}-abi3-win_amd64.whl"
        if all(judgement.fits for judgement in build_tags.judge(machine, build)):
            return f"{WINDOWS_RELEASES}/download/v2.2.0-windows.{post}/{quote(name)}"
    return None


def headers_for(machine: Machine) -> str | None:
    """The link to a zip of the folders include and libs. Any patch release of Python can use it."""
    version = HEADER_VERSIONS.get((machine.python[0], machine.python[1]))
    return version and f"{HEADERS}/python_{version}_include_libs.zip"
