"""Makes this process behave as each install that users have. It also runs inside ComfyUI."""

from __future__ import annotations

import importlib
import tempfile
from dataclasses import asdict, dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import torch

pack: Any = importlib.import_module("support.pack")
api, Hardware = pack.module("runtime.api"), pack.module("runtime.calls.hardware").Hardware
Router = pack.module("runtime.routing.router").Router
Home = pack.module("runtime.system.storage").Home
WithoutFlash = importlib.import_module("support.described").WithoutFlash
COMFYUI_ORDER = ("flash", "cudnn", "efficient", "math")
_set_flash = torch._C._set_sdp_use_flash
_folder = tempfile.TemporaryDirectory()


@dataclass(frozen=True)
class Install:
    windows: bool
    lacks: tuple[str, ...] = ()  # packages
    has_own_kernels: bool = True  # RTX 20 and AMD cards have not

    @property
    def stock(self) -> str:
        return "stock, as Windows" if self.windows else "stock, Linux"


INSTALLS = {
    "Linux, Sage": Install(False),
    "Linux, no Sage": Install(False, ("sageattention",)),
    "as Windows, Sage": Install(True),
    "as Windows, no Sage": Install(True, ("sageattention",)),
    "as Windows, no Sage or Triton": Install(True, ("sageattention", "triton")),
    "as Windows, comfy-kitchen's kernels": Install(True, ("sageattention", "triton"), False),
}
STOCKS = {install.stock: Install(install.windows) for install in INSTALLS.values()}


def set_platform(windows: bool) -> None:
    """torch on Windows has no flash kernel, though its flag is on and can be set."""
    _set_flash(not windows)
    torch._C._set_sdp_use_flash = bool if windows else _set_flash  # type: ignore[assignment]
    torch._C._get_flash_sdp_enabled = lambda: True


def new_router(install: Install, folder: Path) -> Any:
    kernels = pack.module("kernels.registry").all_kernels()
    present = [kernel for kernel in kernels if not set(kernel.packages) & set(install.lacks)]
    if not install.has_own_kernels:
        present = [kernel for kernel in present if not kernel.is_own]
    router = Router(Home(folder), WithoutFlash() if install.windows else Hardware(), present)
    router.host.sdpa_order = COMFYUI_ORDER
    return router


@cache
def _tested() -> Any:
    router = new_router(Install(False), pack.ROOT / "build" / "benchmark-self-tests")
    kernels = [kernel for kernel in router.kernels.values() if not kernel.variants]
    router.self_tests.wait_for(kernels, router.hardware.main_device())
    return router


@cache
def router_for(name: str, **settings: object) -> Any:
    """With timings of its own, and the verdicts of one shared self-test."""
    install = INSTALLS[name]
    router = new_router(install, Path(tempfile.mkdtemp(dir=_folder.name)))
    router.settings_file.save(settings)
    router.apply_settings()
    verdicts, device = router.self_tests, router.hardware.main_device()
    for kernel in router.kernels.values():
        if verdict := _tested().self_tests.known(_tested().kernels[kernel.name], device):
            if "triton" in install.lacks:
                verdict = replace(verdict, traits=replace(verdict.traits, compiles=False))
            if not install.has_own_kernels:
                verdict = replace(verdict, traits=replace(verdict.traits, repairable=False))
            verdicts.store.put(verdicts.key(kernel, device), asdict(verdict))
    return router


def switch_to(name: str, **settings: object) -> None:
    api.uninstall()
    set_platform({**INSTALLS, **STOCKS}[name].windows)
    if name in INSTALLS:
        api.start_over(router_for(name, **settings)).hooks.install()
