"""Lets node packs, and no library, import the stand-in for flash_attn. It needs no torch.

A module in sys.modules is there for everyone: xformers and diffusers then look for flash-attn's
compiled parts, and fail. So the stand-in never goes there under that name. Each import is answered
by who makes it.
"""

from __future__ import annotations

import builtins
import importlib
import importlib.metadata
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

from ...kernels import installed
from ..comfy import host
from ..system.settings import SettingsFile, is_switched_off
from ..system.storage import Home
from .patch import Patches

FLASH_SHIM = f"{installed.__package__}.flash_shim"
PACKAGE, EXTENSION = "flash_attn", "flash_attn_2_cuda"
# Wherever they lie, as in an editable install.
_NOT_PACKS = (
    FLASH_SHIM.partition(".")[0],
    *host.PACKAGES,
    *("torch", "xformers", "diffusers", "transformers"),
)


def _version() -> str:
    return str(importlib.import_module(FLASH_SHIM).__version__)


def _is_at_least(library_version: str) -> bool:
    from packaging.version import InvalidVersion, Version

    try:
        return Version(_version()) >= Version(library_version)
    except InvalidVersion:
        return False


_PROBES: dict[str, Callable[..., bool]] = {
    "is_flash_attn_available": lambda: True,
    "is_flash_attn_2_available": lambda *_, **__: True,
    "is_flash_attn_greater_or_equal": _is_at_least,
    "is_flash_attn_greater_or_equal_2_10": lambda: _is_at_least("2.1.0"),
}


def _is_a_packs(namespace: Mapping[str, Any]) -> bool:
    """Says whether a module is a pack's or the user's own: one that pip did not install."""
    parts = Path(str(namespace.get("__file__"))).parts
    if str(namespace.get("__name__")).partition(".")[0] in _NOT_PACKS:
        return False
    is_standard = str(namespace.get("__file__")).startswith(os.path.dirname(os.__file__) + os.sep)
    return not (is_standard or "site-packages" in parts or "dist-packages" in parts)


def _asker(frame: FrameType | None) -> Mapping[str, Any]:
    """Returns the globals of whoever called into the import system."""
    while frame and str(frame.f_globals.get("__name__")).startswith(
        ("importlib", "_frozen_importlib", __name__)
    ):
        frame = frame.f_back
    return frame.f_globals if frame else {"__name__": _NOT_PACKS[0]}


class _Distribution(importlib.metadata.Distribution):
    def read_text(self, filename: str) -> str | None:
        text = f"Metadata-Version: 2.1\nName: {PACKAGE}\nVersion: {_version()}\n"
        return text if filename == "METADATA" else None

    def locate_file(self, path: Any) -> Any:
        return Path(path)


class _SeenByPacks:
    """Makes transformers' helpers answer a pack as they would with flash-attn installed."""

    def __init__(self, module: ModuleType) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return _PROBES.get(name, getattr(self._module, name))


class FlashImports:
    """Stands in front of `import`, importlib.import_module, find_spec and the metadata."""

    def __init__(self) -> None:
        self._import, self._import_module = builtins.__import__, importlib.import_module
        self.patches = Patches()
        self.also_for: set[str] = set()  # modules of libraries that were asked for flash-attn
        self.used_by: set[str] = set()  # files

    @cached_property
    def real_one_works(self) -> bool:
        """Whether a real flash-attn imports, which then comes first."""
        try:
            interface = f"{PACKAGE}.flash_attn_interface"
            return bool(installed.location(PACKAGE) and self._import_module(interface))
        except Exception:
            return False

    def _serves(self, name: str, namespace: Mapping[str, Any]) -> bool:
        if self not in sys.meta_path or name.partition(".")[0] not in (PACKAGE, EXTENSION):
            return False
        is_wanted = namespace.get("__name__") in self.also_for or _is_a_packs(namespace)
        return is_wanted and not self.real_one_works

    def _stand_in(self, name: str, namespace: Mapping[str, Any]) -> ModuleType:
        self.used_by.add(str(namespace.get("__file__")))
        if name == EXTENSION:  # packs import it only to see that it is there
            return ModuleType(EXTENSION)
        try:
            return self._import_module(FLASH_SHIM + name.removeprefix(PACKAGE))
        except ModuleNotFoundError:
            text = f"No module named {name!r}: Attention Router's stand-in for flash_attn lacks it"
            raise ModuleNotFoundError(text, name=name) from None

    def __call__(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        if level or not name.startswith((PACKAGE, "transformers")):
            return self._import(name, globals, locals, fromlist, level)
        namespace = globals or _asker(sys._getframe(1))
        if self._serves(name, namespace):
            module = self._stand_in(name, namespace)
            return module if fromlist else self._stand_in(name.partition(".")[0], namespace)
        module = self._import(name, globals, locals, fromlist, level)
        asks = any(wanted in _PROBES for wanted in fromlist or ())
        return _SeenByPacks(module) if asks and self._serves(PACKAGE, namespace) else module

    def import_module(self, name: str, package: str | None = None) -> ModuleType:
        """Takes the place of importlib.import_module."""
        if name.startswith(PACKAGE) and self._serves(name, namespace := _asker(sys._getframe(1))):
            return self._stand_in(name, namespace)
        return self._import_module(name, package)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        """Answers importlib.util.find_spec alone, since an import would put it in sys.modules."""
        if name not in (PACKAGE, EXTENSION):
            return None
        frame: FrameType | None = sys._getframe(1)
        while frame and frame.f_code.co_name in ("find_spec", "_find_spec"):
            frame = frame.f_back
        if frame and self._serves(name, frame.f_globals) and frame.f_globals is _asker(frame):
            return ModuleSpec(name, None, is_package=name == PACKAGE)
        return None

    def find_distributions(self, context: Any = None) -> Iterator[_Distribution]:
        """Answers importlib.metadata."""
        name = str(getattr(context, "name", "")).lower().replace("-", "_")
        is_served = name == PACKAGE and self._serves(name, _asker(sys._getframe(1)))
        return iter([_Distribution()] if is_served else [])


def current() -> FlashImports | None:
    """Returns the stand-in's importer, if it is installed."""
    return next((each for each in sys.meta_path if isinstance(each, FlashImports)), None)


def provide() -> FlashImports:
    """Installs the stand-in's importer, once."""
    if (imports := current()) is None:
        imports = FlashImports()
        sys.meta_path.insert(0, imports)
        imports.patches.add("sys.meta_path", partial(sys.meta_path.remove, imports))
        imports.patches.replace(builtins, "__import__", imports)
        imports.patches.replace(importlib, "import_module", imports.import_module)
    return imports


def provide_if_asked() -> None:
    """Installs it before any pack loads, if the setting is on."""
    if not is_switched_off() and SettingsFile(Home(read_only=True)).peek().provide_flash_attn:
        provide()
