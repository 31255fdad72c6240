"""Works out who took part in one failed import, and whether it has to do with attention."""

from __future__ import annotations

import os
import re
import sysconfig
from pathlib import Path

from . import build_tags, tracebacks
from .dry_run import Startup
from .imports import LIBRARIES
from .inventory import Distribution, module_in
from .machine import Machine
from .tracebacks import MODULE_LEVEL, PLANTED, Frame, Trace

TORCHES = ("torch", "torchvision", "torchaudio")
GARBLED = re.compile(r"null bytes|bad marshal data|invalid ELF|file too short|not a valid Win32")
NO_LIBRARY = re.compile(r"DLL load failed|WinError 1(26|27|114)\]|undefined symbol|shared object")


def is_tied_to_torch(package: Distribution) -> bool:
    """Tells whether a package is compiled against one build of torch."""
    return package.is_compiled and build_tags.is_torch_extension(package.name, package.version)


class ImportFailure:
    """A trace, read against the packages and packs that are installed."""

    def __init__(self, machine: Machine, startup: Startup, trace: Trace, probed: str = "") -> None:
        self.machine, self.inventory, self.startup = machine, machine.inventory, startup
        self.trace, self.text = trace, trace.error if isinstance(trace.error, str) else ""
        self.probed = probed  # the package, where the import was the doctor's own
        self.module = trace.module.partition(".")[0]
        is_missing = self.module.isidentifier() and not trace.name
        self.is_absent = is_missing and self.module not in trace.places
        self._frames = [frame for frame in reversed(trace.frames) if not self._passes_on(frame)]
        owners = [self.inventory.owner(frame.file) for frame in self._frames]
        loading = (self.inventory.owner(f.file) for f in self._frames if f.function == MODULE_LEVEL)
        self.asker = next(iter(owners), None)  # the package that raised; None for a pack or ComfyUI
        self.loader = next(loading, None)  # the package whose own import it was that failed
        self.passed = list(dict.fromkeys(filter(None, owners)))  # the innermost first
        named = [*map(self.inventory.owner, trace.places.values())]
        named += self.inventory.providers(self.module)
        # The packages that the error names or its line imports, and then where it was raised.
        self.suspects = list(dict.fromkeys(filter(None, (*named, self.asker, self.loader))))
        packs = (startup.pack_of(frame.file) for frame in self._frames)
        self.pack = next(filter(None, packs), startup.pack_of(trace.subject))
        self.asker_label = self.asker.label if self.asker else Path(self.pack).name or "ComfyUI"

    def _passes_on(self, frame: Frame) -> bool:
        """Tells whether a frame is Python's own, or a lazy module's that raises for its caller."""
        is_inside = Path(frame.file).is_relative_to(sysconfig.get_path("stdlib"))
        is_lazy = bool(self.trace.name) and frame.function == "__getattr__"
        return is_lazy or (is_inside and not self.inventory.top_folder(frame.file))

    def _module_of(self, frame: Frame) -> str:
        """Names the top-level module that a frame is in, unless it is a pack's or ComfyUI's own."""
        if top := self.inventory.top_folder(frame.file):
            return module_in(top)
        places = self.trace.places.items()
        return next((name for name, place in places if Path(frame.file).is_relative_to(place)), "")

    def is_about_attention(self) -> bool:
        """Tells whether torch, Triton or an attention library took part, or was what it lacked.

        A pack's own mistake in a call of torch does not count, nor does what torchvision imports.
        """
        passed, places = list(map(self._module_of, self._frames)), self.trace.places
        loading = [self._module_of(f) for f in self._frames if f.function == MODULE_LEVEL]
        if {self.module, *passed} & set(LIBRARIES) or "torch" in (self.module, *loading):
            return True
        if self.module in TORCHES and (self.is_absent or self.is_hollow(self.module)):
            return True
        if self.loader and (self.loader.name in TORCHES or passed[0] == "torch"):
            return self.module in ("", "torio", self.loader.name)
        if self.loader and is_tied_to_torch(self.loader):
            if self.trace.is_crash or NO_LIBRARY.search(self.text):
                return True
        if GARBLED.search(self.text):  # a file that cannot be read leaves no frame
            return any(name in places for name in (*TORCHES, *LIBRARIES))
        is_planted = any(places.get(name) == PLANTED for name in LIBRARIES)
        is_named = not self.module and tracebacks.mentions_attention(self.text)
        return bool(is_planted or is_named or tracebacks.NO_GPU.search(self.text))

    def is_hollow(self, module: str) -> bool:
        """Tells whether Python took a folder with no __init__.py for this module."""
        place = self.trace.places.get(module, "")
        return os.path.isdir(place) and not os.path.isfile(os.path.join(place, "__init__.py"))
