"""What the installed torch is. Where it is not loaded yet, a child process does the importing."""

from __future__ import annotations

import contextlib
import importlib.metadata
import re
import sys
from dataclasses import asdict, dataclass, replace
from typing import Any

from ....kernels import installed
from ....messages.message import Text
from ...system import process
from ...system.driver import Gpu
from ...system.findings import brief
from ..start import trace
from ..start.trace import Trace
from . import releases, shortage
from .releases import Release

TIME_LIMIT = 120.0


@dataclass(frozen=True)
class Torch:
    version: str | None = None
    cuda: str | None = None
    hip: str | None = None
    cudnn: int | None = None
    kernels_for: tuple[str, ...] = ()  # such as "sm_86" and "compute_90"
    has_flash: bool = False
    cxx11_abi: bool | None = None
    gpus: tuple[Gpu, ...] = ()  # the NVIDIA GPUs that it can use
    error: Text = ""  # why it does not import
    ran_out: bool = False  # of memory or time, so the error says nothing about the install
    triton: Release = ()  # the release that its metadata asks for
    trace: Trace | None = None

    @property
    def series(self) -> Release:
        """Its major and minor version, which is what compiled packages are tied to."""
        return releases.parse(self.version)[:2]

    @property
    def cuda_series(self) -> Release:
        return releases.parse(self.cuda)[:2]


def declared_triton() -> Release:
    """torch asks for it on Linux alone, but its wheels for Windows can carry the line too."""
    try:
        declared = "\n".join(importlib.metadata.requires("torch") or ())
    except importlib.metadata.PackageNotFoundError:
        return ()
    found = re.search(r"^(?:pytorch[-_])?triton *\(?[=~]= *(\d+)\.(\d+)", declared, re.M)
    return tuple(map(int, found.groups())) if found else ()


def on_disk() -> Torch:
    """The versions, read without an import."""
    folder = installed.location("torch")
    try:
        text = (folder / "version.py").read_text(errors="replace") if folder else ""
    except OSError:
        text = ""
    found = dict(re.findall(r"^(__version__|cuda|hip)\b[^=\n]*= *['\"](.+)['\"]", text, re.M))
    version = found.get("__version__")
    if folder and not version:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            version = importlib.metadata.version("torch")
    return Torch(version, found.get("cuda"), found.get("hip"))


def usable_gpus() -> tuple[Gpu, ...]:
    import torch

    if torch.version.hip or not torch.cuda.is_available():
        return ()
    cards = [torch.cuda.get_device_properties(i) for i in range(torch.cuda.device_count())]
    return tuple(Gpu(card.name, card.major * 10 + card.minor) for card in cards)


def _by_import() -> Torch:
    import torch

    try:
        cudnn = torch.backends.cudnn.version()
    except RuntimeError:  # another cuDNN was found first
        cudnn = None
    return Torch(
        str(torch.__version__),
        torch.version.cuda,
        torch.version.hip,
        cudnn,
        tuple((getattr(torch._C, "_cuda_getArchFlags", str)() or "").split()),
        getattr(torch.backends.cuda, "is_flash_attention_available", lambda: False)(),
        torch.compiled_with_cxx11_abi(),
        usable_gpus(),
    )


def main(_job: dict[str, Any]) -> None:
    try:
        process.answer(asdict(_by_import()))
    except Exception as error:
        process.answer({"error": brief(error), "trace": asdict(trace.of(error))})


def gather() -> Torch:
    if "torch" in sys.modules:
        return _by_import()
    outcome = process.run_job("torch", {}, TIME_LIMIT)
    found: dict[str, Any] = (
        outcome.answers[0] if outcome.answers else {"error": outcome.said_of("Python")}
    )
    if found["error"]:
        ran_out = shortage.explains(outcome, found["error"])
        traced = Trace.read(found["trace"]) if "trace" in found else None
        return replace(on_disk(), error=found["error"], ran_out=ran_out, trace=traced)
    gpus = tuple(Gpu(**gpu) for gpu in found["gpus"])
    return replace(Torch(**found), gpus=gpus, kernels_for=tuple(found["kernels_for"]))
