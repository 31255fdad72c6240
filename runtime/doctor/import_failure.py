"""Works out who took part in one failed import, and whether it has to do with attention."""

from __future__ import annotations

import os
import re
import sysconfig
from functools import cached_property
from pathlib import Path

from packaging.requirements import Requirement

from . import build_tags, tracebacks
from .dry_run import Startup
from .imports import LIBRARIES
from .inventory import Distribution, module_in, normalize, read_requirements
from .machine import Machine
from .tracebacks import MODULE_LEVEL, PLANTED, Frame, Trace

TORCHES = ("torch", "torchvision", "torchaudio")
GARBLED = re.compile(r"null bytes|bad marshal data|invalid ELF|file too short|not a valid Win32")
NO_LIBRARY = re.compile(r"DLL load failed|WinError 1(26|27|114)\]|undefined symbol|shared object")


class ImportFailure:
    """A trace, read against the packages and packs that are installed."""

    def __init__(self, machine: Machine, startup: Startup, trace: Trace, probed: str = "") -> None:
        self.machine, self.inventory, self.startup = machine, machine.inventory, startup
        self.trace, self.text = trace, trace.error if isinstance(trace.error, str) else ""
        self.probed = probed  # the package, where the import was the doctor's own
        self.is_crash = not isinstance(trace.error, str)
        self.module = trace.module.partition(".")[0]
        is_missing = self.module.isidentifier() and not trace.name
        self.is_absent = is_missing and self.module not in trace.places
        self._frames = [frame for frame in trace.frames if not self._is_pythons(frame.file)]
        while trace.name and self._frames and self._frames[-1].function == "__getattr__":
            self._frames.pop()  # a lazy module raises the error for whoever asked it
        owners = {frame: self.inventory.owner(frame.file) for frame in self._frames}
        inward = [owners[frame] for frame in reversed(self._frames)]
        loading = [owners[f] for f in reversed(self._frames) if f.function == MODULE_LEVEL]
        self.asker = next(iter(inward), None)  # the package that raised; None for a pack or ComfyUI
        self.loader = next(iter(loading), None)  # the package whose own import it was that failed
        self.passed = list(dict.fromkeys(filter(None, inward)))  # the innermost first
        packs = (self.pack_of(frame.file) for frame in reversed(trace.frames))
        self.pack = next(filter(None, packs), self.pack_of(trace.subject))
        self.asker_label = self.asker.label if self.asker else Path(self.pack).name or "ComfyUI"

    def _is_pythons(self, file: str) -> bool:
        """Tells whether a file is of the standard library, which only passes an error on."""
        is_inside = Path(file).is_relative_to(sysconfig.get_path("stdlib"))
        return is_inside and not self.inventory.top_folder(file)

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
        passed = list(map(self._module_of, self._frames))
        loading = [self._module_of(f) for f in self._frames if f.function == MODULE_LEVEL]
        if {self.module, *passed} & set(LIBRARIES) or "torch" in (self.module, *loading):
            return True
        if self.module in TORCHES and (self.is_absent or self.is_hollow(self.module)):
            return True
        if self.loader and (self.loader.name in TORCHES or passed[-1] == "torch"):
            return not self.module or self.module in ("torio", self.loader.name)
        if self.loader and self.is_tied_to_torch(self.loader):
            if self.is_crash or NO_LIBRARY.search(self.text):
                return True
        if GARBLED.search(self.text):  # a file that cannot be read leaves no frame
            return any(name in self.trace.places for name in (*TORCHES, *LIBRARIES))
        if self.text.startswith(("SyntaxError", "IndentationError", "TabError")):
            return False  # its text is only a file's name
        is_planted = any(self.trace.places.get(name) == PLANTED for name in LIBRARIES)
        is_named = not self.module and tracebacks.mentions_attention(self.text)
        return bool(is_planted or is_named or tracebacks.NO_GPU.search(self.text))

    def is_hollow(self, module: str) -> bool:
        """Tells whether Python took a folder with no __init__.py for this module."""
        place = self.trace.places.get(module, "")
        return os.path.isdir(place) and not os.path.isfile(os.path.join(place, "__init__.py"))

    def pack_of(self, path: str) -> str:
        """Returns the folder of the pack that holds a path, or nothing."""
        return next((pack for pack in self.startup.packs if Path(path).is_relative_to(pack)), "")

    @cached_property
    def mentioned(self) -> list[str]:
        """The places of the modules that the error names, but not of its ordinary words."""
        marked = re.findall(
            r"['`\"]([\w-]+)|([\w-]+)(?:\.\w|[<>=])|(?:for|of) ([\w-]+)|(\w+[-_][\w-]+)", self.text
        )
        names = {name.replace("-", "_") for found in marked for name in found} | {self.module}
        places = self.trace.places.items()
        return [place for name, place in places if name in names and place != PLANTED]

    def modules(self) -> dict[str, str]:
        """Returns each top-level module that took part, with where it came from."""
        passed = [Path(frame.file) for frame in self.trace.frames]
        return {
            name: place
            for name, place in self.trace.places.items()
            if place in self.mentioned or any(file.is_relative_to(place) for file in passed)
        }

    def files(self) -> list[str]:
        """Lists the files that the import ran, and those that it was looking for."""
        files = [frame.file for frame in self.trace.frames]
        if place := self.trace.places.get(self.module):
            path = Path(place).joinpath(*self.trace.module.split(".")[1:])
            files += [str(path), f"{path}.py", str(path / "__init__.py")]
        return files

    @cached_property
    def suspects(self) -> list[Distribution]:
        """The packages that the error names or its line imports, and then where it was raised."""
        named = [self.inventory.owner(place) for place in self.mentioned]
        named += self.inventory.providers(self.module)
        if not self.module and GARBLED.search(self.text):
            named += [self.inventory.owner(place) for place in self.trace.places.values()]
        by_name = map(self.inventory.get, re.findall(r"([A-Za-z][\w-]+)[<>=]", self.text))
        return list(dict.fromkeys(filter(None, (*named, *by_name, self.asker, self.loader))))

    @cached_property
    def of_comfyui(self) -> list[Requirement]:
        """What ComfyUI's requirements.txt asks for."""
        return read_requirements(self.machine.comfyui) if self.machine.comfyui else []

    def requirement_for(self, module: str) -> Requirement | None:
        """Returns what ComfyUI or a package asks for under a module's name. None is guessed."""
        packages = (*self.passed, *self.inventory.all)
        declared = (*self.of_comfyui, *(x for package in packages for x in package.requires))
        return next((each for each in declared if each.name == normalize(module)), None)

    def is_tied_to_torch(self, package: Distribution) -> bool:
        """Tells whether a package is compiled against one build of torch."""
        return package.is_compiled and build_tags.is_torch_extension(package.name, package.version)

    def comfyui_needs(self, package: Distribution) -> bool:
        """Tells whether ComfyUI asks for a package, or something that it asks for does."""
        direct = filter(None, (self.inventory.get(x.name) for x in self.of_comfyui))
        declared = [*self.of_comfyui, *(x for found in direct for x in found.requires)]
        return any(each.name == package.name for each in declared)

    def is_needed(self, package: Distribution) -> bool:
        """Tells whether anything asks for a package, or a library loads it only as it is there."""
        is_imported_directly = self.passed[-1:] in ([], [package])
        listed = (x.name for pack in self.startup.packs for x in read_requirements(pack))
        return bool(
            is_imported_directly or self.requirement_for(package.name) or package.name in listed
        )
