"""Says whether a wheel fits this machine. pip checks neither CUDA nor torch."""

from __future__ import annotations

import os
import re
import zipfile
import zlib
from collections.abc import Iterator
from urllib.parse import unquote

from packaging import tags
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import parse_wheel_filename
from packaging.version import Version

from ...messages.message import Text, say
from ..system.findings import sentences
from . import builds
from .builds import Judgement
from .inventory import dotted
from .machine import Machine

CHUNK_BYTES = 2**22
_LIBRARY = re.compile(rb"cudart64_(1\d)\d?\.dll|libcudart\.so\.(1\d)|(c10\.dll|libc10\.so)")
MOST_CHARACTERS = 2000
_QUOTES = "\"'`<>\u201c\u201d\u2018\u2019"
PUBLISHERS = {
    ("sageattention", True): say("wheel.sage_for_windows"),
    ("sageattention", False): say("wheel.sage_for_linux"),
    ("flash_attn", True): say("wheel.flash_for_windows"),
    ("flash_attn", False): say("wheel.flash_for_linux"),
    ("xformers", True): say("wheel.xformers"),
    ("xformers", False): say("wheel.xformers"),
}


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


def file_name(pasted: str) -> str:
    """Picks the wheel's name out of a path, a link or a browser's copy."""
    if len(pasted) > MOST_CHARACTERS:
        raise ValueError(f"The name is longer than {MOST_CHARACTERS} characters.")
    text = unquote(pasted.strip().strip(_QUOTES).strip())
    text = re.sub(r"(?i)(\.whl)[?#].*", r"\1", text)
    name = re.sub(r"(?i)\s*\(\d+\)(?=\.whl$|$)", "", re.split(r"[\\/]", text)[-1])
    # Downloads turn the plus into a space or a dot.
    name = re.sub(r"^([^-]+-[^-+]*?\d)[ .](?=cu\d|torch\d|d?20\d{6})", r"\1+", name)
    return re.sub(r"(?i)(\.whl)?$", "", name, count=1) + ".whl"


def _standard_tags(machine: Machine, offered: frozenset[tags.Tag]) -> Iterator[Judgement]:
    python, pairs = machine.python[:2], {(tag.interpreter, tag.abi) for tag in offered}
    named = ", ".join(sorted(map("-".join, pairs)))
    reason = f"It is for {named}, and this is Python {dotted(python)}."
    yield Judgement("Python", not builds.runnable(python).isdisjoint(pairs), reason)
    built = sorted({tag.platform for tag in offered})
    reason = f"It is for {', '.join(built)}, and this is {machine.platform}."
    here = set(tags.platform_tags())
    accepted = {"any", machine.platform, *(here if machine.platform in here else ())}
    yield Judgement("platform", not accepted.isdisjoint(built), reason)


def _by_release(machine: Machine, package: str, version: Version) -> Iterator[Judgement]:
    """Judges the packages that are tied to a torch by their own version."""
    release = (*version.release, 0, 0)[:3]
    if package in ("triton", "triton_windows"):
        torch = machine.torch.version
        if pair := builds.paired_triton(machine):
            reason = f"It is Triton {version}, and torch {torch} needs {dotted(pair)}."
            yield Judgement("torch", release[:2] == pair, reason)
        else:
            yield Judgement("torch", None, "It is not known which Triton this torch needs.")
    elif package == "torchvision" and release >= (0, 15):
        yield builds.judge_torch(machine, (2, release[1] - 15))
    elif package == "torchaudio":
        yield builds.judge_torch(machine, release[:2], or_later=release >= (2, 11))
    elif package == "xformers" and release >= (0, 0, 36):
        yield builds.judge_torch(machine, (2, 10), or_later=True)
        if not any(machine.release_of("mslk")):
            reason = "Its attention is in the package mslk, which is not installed here."
            yield Judgement("mslk", None, reason)


def _by_contents(machine: Machine, path: str) -> tuple[list[Judgement], bool]:
    """Judges what a wheel's file says, and tells whether it is compiled against torch."""
    try:
        with zipfile.ZipFile(path) as wheel:
            libraries, torch = list(_libraries(wheel)), _torch_requirement(wheel)
    except (OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"{path} cannot be read as a wheel. Download it again.") from error
    cudas = {int(windows or linux) for windows, linux, c10 in libraries if not c10}
    found = [builds.judge_cuda(machine, tuple(cudas))] if len(cudas) == 1 else []
    if torch and (own := machine.torch.version):
        fits = torch.contains(own, prereleases=True)
        # A range does not say which torch it was compiled against.
        if not fits or any(each.operator == "==" for each in torch):
            reason = f"It asks for torch{torch}, and this is torch {own}."
            found.append(Judgement("torch", fits, reason))
    return found, any(c10 for _, _, c10 in libraries)


def _untold(machine: Machine, build: str, told: set[str]) -> Iterator[Judgement]:
    if not told & {"CUDA", "GPU"} and "cpu" not in build:
        if machine.torch.hip and "rocm" in build:
            yield Judgement(
                "CUDA", None, "It is for AMD's ROCm, whose tags the doctor cannot judge."
            )
        else:
            yield Judgement("CUDA", None, "Its name does not say which CUDA it was built for.")
    if "torch" not in told:
        yield Judgement("torch", None, "Its name does not say which torch it was built for.")


def judge(machine: Machine, pasted: str) -> tuple[str, list[Judgement]]:
    """Returns a wheel's package and a judgement of each tag. Raises ValueError for other text."""
    name = file_name(pasted)
    try:
        distribution, version, number, offered = parse_wheel_filename(name)
    except ValueError:
        form = "name-version-python-abi-platform.whl"
        raise ValueError(
            f"{pasted!r:.200} is not the name of a wheel, which reads {form}."
        ) from None
    package, path = distribution.replace("-", "_"), pasted.strip().strip(_QUOTES)
    inside, links_torch = _by_contents(machine, path) if os.path.isfile(path) else ([], False)
    build = f"{version.local or ''}.{number[1] if number else ''}".replace("_", ".").lower()
    found = [*_standard_tags(machine, offered), *builds.judge(machine, build)]
    for more in (_by_release(machine, package, version), inside):
        told = {judgement.tag for judgement in found}
        found += [each for each in more if each.tag not in told or each.fits is False]
    is_compiled = any(tag.platform != "any" for tag in offered)
    if is_compiled and (links_torch or builds.is_torch_extension(package, build)):
        found += _untold(machine, build, {judgement.tag for judgement in found})
    return package, found


def overall(judgements: list[Judgement]) -> bool | None:
    """Tells whether the wheel fits, or returns None where a tag cannot be judged."""
    answers = {judgement.fits for judgement in judgements}
    return False if False in answers else None if None in answers else True


def what_to_look_for(machine: Machine, package: str) -> Text:
    """Says which tags a fitting wheel of this package has, and who publishes it."""
    if machine.other_vendor:
        return say("wheel.other_vendor")
    if not machine.torch.cuda:
        return say("wheel.needs_cuda")
    python, torch = "".join(map(str, machine.python[:2])), dotted(machine.torch.series)
    wanted = [f"cu{machine.torch.cuda.replace('.', '')}", f"torch{torch}", f"cp{python}"]
    if package == "flash_attn" and not machine.windows and machine.torch.cxx11_abi is not None:
        wanted.append(f"cxx11abi{str(machine.torch.cxx11_abi).upper()}")
    wanted.append(machine.platform)
    tagged = say("wheel.look_for", tags=wanted)
    return sentences(tagged, PUBLISHERS.get((package, machine.windows), ""))
