"""Reads the kernels that the pack ships compiled. scripts/build_kernels.py writes them."""

import hashlib
import io
import json
import lzma
import tarfile
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch

from ...messages.message import Text, say
from . import constants
from .driver import Cubin

FOLDER = Path(__file__).parent
ARCHS = (80, 86, 89, 90, 120)
BUILDS_ON = {89: 86}  # sm89 runs the cubins of sm86, so its archive has only those with FP8
INDEX = "index.json"
TYPES = {
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
    torch.float8_e4m3fn: "fp8e4nv",
    torch.uint8: "u8",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
}


class Variant(NamedTuple):
    """Everything that a kernel is compiled for."""

    kernel: str
    pointers: tuple[str, ...]
    constants: tuple[object, ...]
    warps: int
    stages: int
    registers: int

    @property
    def name(self) -> str:
        """Its file in an archive."""
        parts = [self.kernel], self.pointers, self.constants, self[3:]
        return "-".join(",".join(map(str, part)) for part in parts) + ".cubin"


class Archive(NamedTuple):
    """The cubins for one kind of GPU by name, or why there are none."""

    cubins: dict[str, Cubin]
    problem: Text = ""


def kernel_files() -> list[Path]:
    """Lists the modules that hold kernels."""
    return sorted(FOLDER.rglob("*_kernels.py"), key=Path.as_posix)


def source_digest() -> str:
    """Hashes all that the cubins are made from, so that no edit of a kernel is ever ignored."""
    files = [*kernel_files(), FOLDER / "primitives.py", FOLDER / "compiler.py"]
    numbers = sorted(item for item in vars(constants).items() if item[0].isupper())
    source = [path.read_text("utf-8") for path in files]
    return hashlib.sha256(json.dumps([source, numbers]).encode()).hexdigest()


def path_of(arch: int) -> Path:
    return FOLDER / "compiled" / f"sm{arch}.tar.xz"


def read(path: Path) -> tuple[str, dict[str, Cubin]]:
    """Returns an archive's digest of the source, and its cubins. xz checks every byte."""
    data = lzma.decompress(path.read_bytes(), lzma.FORMAT_XZ)
    with tarfile.open(fileobj=io.BytesIO(data)) as archive:
        files = {x.name: data[x.offset_data : x.offset_data + x.size] for x in archive}
    index = json.loads(files[INDEX])
    return index["source"], {name: Cubin(files[name], *x) for name, x in index["cubins"].items()}


@cache
def shipped(arch: int) -> Archive:
    """Returns the cubins for a GPU, unless they are damaged or older than the source."""
    if arch not in ARCHS:
        return Archive({}, say("refusal.arch_unknown", arch=arch, known=[f"sm{x}" for x in ARCHS]))
    try:
        source, cubins = read(path_of(arch))
        is_fresh = source == source_digest()
    except (OSError, ValueError, KeyError, lzma.LZMAError, tarfile.TarError) as error:
        cause = getattr(error, "strerror", None) or str(error)
        return Archive({}, say("refusal.cubins_damaged", file=path_of(arch).name, cause=cause))
    if not is_fresh:
        return Archive({}, say("refusal.cubins_stale"))
    base = shipped(BUILDS_ON[arch]) if arch in BUILDS_ON else Archive({})
    return base if base.problem else Archive(base.cubins | cubins)
