"""Reads from a wheel's own file what its name leaves out."""

from __future__ import annotations

import re
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

CHUNK_BYTES = 2**22
_LIBRARY = re.compile(rb"cudart64_(1\d)\d?\.dll|libcudart\.so\.(1\d)|(c10\.dll|libc10\.so)")


@dataclass(frozen=True)
class Contents:
    torch: SpecifierSet | None = None  # what its metadata asks for
    cuda: int | None = None  # the major version of the CUDA runtime that it loads
    links_torch: bool = False


def _libraries(wheel: zipfile.ZipFile) -> Iterator[tuple[bytes, ...]]:
    for name in wheel.namelist():
        if name.endswith((".pyd", ".so")):
            with wheel.open(name) as binary:
                tail = b""
                while chunk := binary.read(CHUNK_BYTES):
                    if b"cudart" in (data := tail + chunk) or b"c10." in data:
                        yield from _LIBRARY.findall(data)
                    tail = chunk[-32:]


def _torch_requirement(wheel: zipfile.ZipFile) -> SpecifierSet | None:
    for name in wheel.namelist():
        if name.endswith(".dist-info/METADATA"):
            text = wheel.read(name).decode(errors="replace")
            if found := re.search(r"^Requires-Dist: *(torch *[(<>=~][^;\r\n]*)\r?$", text, re.M):
                return Requirement(found[1]).specifier
    return None


def read(path: Path) -> Contents:
    """Raises ValueError where the file is no wheel."""
    try:
        with zipfile.ZipFile(path) as wheel:
            found, torch = list(_libraries(wheel)), _torch_requirement(wheel)
    except (OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"{path} cannot be read as a wheel. Download it again.") from error
    cudas = {int(windows or linux) for windows, linux, c10 in found if not c10}
    links_torch = any(c10 for _, _, c10 in found)
    return Contents(torch, cudas.pop() if len(cudas) == 1 else None, links_torch)
