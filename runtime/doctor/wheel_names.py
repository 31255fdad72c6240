"""Says whether a wheel fits this machine, from its name. pip checks neither CUDA nor torch."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from urllib.parse import unquote

from packaging import tags
from packaging.utils import parse_wheel_filename

from .machine import Machine, dotted, numbers
from .versions import paired_triton

MOST_CHARACTERS = 2000
PUBLISHERS = {
    ("sageattention", True): "the GitHub releases of woct0rdho/SageAttention",
    ("sageattention", False): "PyPI for 1.0.6; version 2 is compiled from thu-ml/SageAttention",
    ("flash_attn", True): "the GitHub releases of community builders such as kingbri1 and mjun0812",
    ("flash_attn", False): "the GitHub releases of Dao-AILab/flash-attention",
    ("xformers", True): "PyTorch's package index; use --no-deps, or it may replace torch",
    ("xformers", False): "PyTorch's package index; use --no-deps, or it may replace torch",
}


@dataclass(frozen=True)
class Judgement:
    tag: str
    fits: bool
    reason: str


def file_name(pasted: str) -> str:
    """The wheel's name, out of a path, a link or a browser's copy."""
    if len(pasted) > MOST_CHARACTERS:
        raise ValueError(f"The name is longer than {MOST_CHARACTERS} characters.")
    text = unquote(pasted.strip().strip("\"'`<>\u201c\u201d\u2018\u2019").strip())
    text = re.sub(r"(?i)(\.whl)[?#].*", r"\1", text)
    name = re.sub(r"(?i)\s*\(\d+\)(?=\.whl$|$)", "", re.split(r"[\\/]", text)[-1])
    # Downloads turn the plus into a space or a dot.
    name = re.sub(r"^([^-]+-[^-+]*?\d)[ .](?=cu\d)", r"\1+", name)
    return re.sub(r"(?i)(\.whl)?$", "", name, count=1) + ".whl"


def _standard_tags(machine: Machine, offered: frozenset[tags.Tag]) -> Iterator[Judgement]:
    python = machine.python[:2]
    own = "cp" + "".join(map(str, python))
    runnable = [
        *tags.cpython_tags(python, [own], ["any"]),
        *tags.compatible_tags(python, own, ["any"]),
    ]
    fits = bool(
        {(t.interpreter, t.abi) for t in offered} & {(t.interpreter, t.abi) for t in runnable}
    )
    named = ", ".join(sorted({f"{tag.interpreter}-{tag.abi}" for tag in offered}))
    yield Judgement("Python", fits, f"it is for {named}; this is Python {dotted(python)} ({own})")
    here = list(tags.platform_tags())
    platforms = {"any", machine.platform, *(here if machine.platform in here else ())}
    built = sorted({tag.platform for tag in offered})
    reason = f"it is for {', '.join(built)}; this is {machine.platform}"
    yield Judgement("platform", not platforms.isdisjoint(built), reason)


def _cuda(machine: Machine, digits: str) -> Judgement:
    built = (int(digits),) if len(digits) == 2 else (int(digits[:-1]), int(digits[-1]))
    start, arch = f"it is for CUDA {dotted(built)}", max((g.arch for g in machine.gpus), default=0)
    if arch >= 100 and len(built) == 2 and built < (12, 8):
        return Judgement("CUDA", False, f"{start}; sm{arch} needs 12.8 or later")
    has = f"is built with {machine.torch.cuda}" if machine.torch.cuda else "has no CUDA"
    fits = numbers(machine.torch.cuda)[:1] == built[:1]
    return Judgement("CUDA", fits, f"{start}; this torch {has}")


def build_tags(machine: Machine, version: str) -> Iterator[Judgement]:
    """Judges the tags after the plus, in a wheel's name or an installed version."""
    local, torch = version.partition("+")[2].lower(), machine.torch
    if cuda := re.search(r"cu(\d{2,3})(?!\d)", local):
        yield _cuda(machine, cuda[1])
    if wanted := re.search(r"torch(\d+\.\d+)(?:\.\d+)?(andhigher)?", local):
        built, has = numbers(wanted[1]), numbers(torch.version)
        reason = f"it is for torch {wanted[1]}{' and higher' if wanted[2] else ' only'}"
        fits = has >= built if wanted[2] else has == built
        yield Judgement("torch", fits, f"{reason}; this is torch {torch.version or 'none'}")
    if abi := re.search(r"cxx11abi(true|false)", local):
        if machine.windows:
            yield Judgement("C++ ABI", True, "the tag means nothing on Windows")
        elif torch.cxx11_abi is not None:
            reason = (
                f"it is for cxx11abi{abi[1].upper()}; this torch is {str(torch.cxx11_abi).upper()}"
            )
            yield Judgement("C++ ABI", torch.cxx11_abi == (abi[1] == "true"), reason)


def judge(machine: Machine, pasted: str) -> tuple[str, list[Judgement]]:
    """The distribution's name, and a judgement of each tag. Raises ValueError for other text."""
    name = file_name(pasted)
    try:
        distribution, version, _, offered = parse_wheel_filename(name)
    except ValueError:
        form = "name-version-python-abi-platform.whl"
        raise ValueError(
            f"{pasted!r:.200} is not the name of a wheel, which reads {form}."
        ) from None
    found = [*_standard_tags(machine, offered), *build_tags(machine, str(version))]
    if distribution in ("triton", "triton-windows") and (pair := paired_triton(machine)):
        reason = f"it is Triton {version}; torch {machine.torch.version} needs {dotted(pair)}"
        found.append(Judgement("torch", version.release[:2] == pair, reason))
    return distribution.replace("-", "_"), found


def what_to_look_for(machine: Machine, package: str) -> str:
    python, torch = "".join(map(str, machine.python[:2])), dotted(numbers(machine.torch.version))
    if not machine.torch.cuda:
        return "Install a CUDA build of torch first: these wheels need one."
    cuda = machine.torch.cuda.replace(".", "")
    wanted = [
        f"cu{cuda} (or another cu{cuda[:2]})",
        f"torch{torch} (or an older one marked andhigher)",
        f"cp{python} (or abi3)",
        machine.platform,
    ]
    if package == "flash_attn" and not machine.windows and machine.torch.cxx11_abi is not None:
        wanted.insert(2, f"cxx11abi{str(machine.torch.cxx11_abi).upper()}")
    where = PUBLISHERS.get((package, machine.windows))
    return f"Look for a wheel tagged {', '.join(wanted)}." + (f" See {where}." if where else "")
