"""Who took part in a failed import, what each of them declares, and the commands that mend it."""

from __future__ import annotations

import re
import sysconfig
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from ....messages.message import Text, say
from ...system.findings import sentences
from ...system.home import Home
from ..advice import torch_faults
from ..probes.machine import Machine
from . import requirements
from .distributions import Distribution, Installed
from .requirements import name_of
from .survey import Start
from .trace import MODULE_LEVEL, PLANTED, Trace

TORCHES = ("torch", "torchvision", "torchaudio")
REQUIREMENTS = "requirements"  # the key of the cause that ComfyUI's own are unmet
# `pip install` would compile these, or fetch one that is made for another torch.
_NEEDS_A_BUILD = re.compile(
    r"torch(vision|audio)?(?![\w-])|triton|xformers|flash.att|sageatt|spas.sage|nunchaku|natten"
    r"|deepspeed|pytorch3d|nvdiffrast|block.sparse|apex|mmcv"
)
GARBLED = re.compile(r"null bytes|bad marshal data|invalid ELF|file too short|not a valid Win32")


class Cause(NamedTuple):
    key: str  # failures with one cause share it
    text: Text
    fix: Text
    command: str = ""
    module: str = ""  # the one at fault, on which the doctor may have a finding already
    is_sure: bool = True  # else the failure only surfaced in that module
    script: str = ""  # the module that the install script would add


@dataclass(frozen=True)
class Setting:
    """What all the failures on one machine share."""

    machine: Machine
    start: Start
    no_script: Callable[[bool], Text | None]  # given whether it is for Triton alone
    torch_changes: bool = False  # another finding replaces it, and no command here may undo that

    @cached_property
    def installed(self) -> Installed:
        return Installed()

    @cached_property
    def of_comfyui(self) -> list[Requirement]:
        return requirements.parse(requirements.lines_of(self.machine.comfyui))

    def install(self, *wanted: str) -> str:
        """With torch named at its own version, pip cannot replace it to suit another package."""
        torch = self.installed.get("torch")
        kept = [f"torch=={torch.version}"] if torch and not self.torch_changes else []
        return self.machine.pip("install", *dict.fromkeys(wanted), *kept)

    def unmet_by_comfyui(self, culprit: Requirement | None = None) -> Cause:
        """With all else that is absent or too old, so that one command is enough."""
        lagging = [
            x for x in self.of_comfyui if name_of(x) not in TORCHES and self.installed.lags(x)
        ]
        wanted = list(dict.fromkeys([*filter(None, [culprit]), *lagging]))
        found = [(each, self.installed.get(each.name)) for each in wanted]
        other = [
            say("start.other_version", wanted=each, found=own.version) for each, own in found if own
        ]
        absent = [str(each) for each, own in found if not own]
        lacks = say("start.comfyui_lacks", packages=absent) if absent else ""
        is_absent = culprit and not self.installed.get(culprit.name)
        text = sentences(lacks, *other) if is_absent else sentences(*other, lacks)
        return Cause(REQUIREMENTS, text, say("start.install"), self.install(*map(str, wanted)))


class Scene:
    def __init__(self, setting: Setting, trace: Trace) -> None:
        self.machine, self.start, self.installed = setting.machine, setting.start, setting.installed
        self.of_comfyui, self.no_script = setting.of_comfyui, setting.no_script
        self.install, self.unmet_by_comfyui = setting.install, setting.unmet_by_comfyui
        self.torch_changes = setting.torch_changes
        self.trace, self.text = trace, trace.error if isinstance(trace.error, str) else ""
        self.module = trace.module.partition(".")[0]
        self.wanted = ".".join(filter(None, (trace.module, trace.name)))
        is_missing = self.module.isidentifier() and not trace.name
        self.is_absent = is_missing and self.module not in trace.places
        self._frames = [frame for frame in trace.frames if self._is_someones(frame.file)]
        while trace.name and self._frames and self._frames[-1].function == "__getattr__":
            self._frames.pop()  # a lazy module raises the error for whoever asked it
        self._owners = [self.installed.owner(frame.file) for frame in self._frames]
        loading = [
            o for f, o in zip(self._frames, self._owners, strict=True) if f.function == MODULE_LEVEL
        ]
        self.asker = self._owners[-1] if self._owners else None  # None for a pack or ComfyUI
        self.loader = loading[-1] if loading else None  # whose own import it was that failed
        packs = filter(None, (self.pack_of(Path(frame.file)) for frame in reversed(trace.frames)))
        self.asking_pack = next(packs, self.pack_of(Path(trace.subject)))
        self._pack_lines = requirements.lines_of(self.asking_pack)
        self.of_pack = requirements.parse(self._pack_lines)

    def _is_someones(self, file: str) -> bool:
        """Python's own files only pass an error on."""
        is_pythons = Path(file).is_relative_to(sysconfig.get_path("stdlib"))
        return bool(self.installed.top_folder(file)) or not is_pythons

    def pack_of(self, path: Path) -> str:
        return next((pack for pack in self.start.packs if path.is_relative_to(pack)), "")

    @property
    def asker_label(self) -> str:
        return self.asker.label if self.asker else Path(self.asking_pack).name or "ComfyUI"

    @property
    def essential(self) -> list[Requirement]:
        """ComfyUI starts without its templates and manual, and what its list marks as such."""
        lines = takewhile(
            lambda x: "non essential" not in x, requirements.lines_of(self.machine.comfyui)
        )
        return [x for x in requirements.parse(lines) if not re.search("templates|docs", x.name)]

    def mentioned(self) -> list[str]:
        """Where the modules are that the error names, but not those that are only words of it."""
        marked = re.findall(
            r"['`\"]([\w-]+)|([\w-]+)(?:\.\w|[<>=])|(?:for|of) ([\w-]+)|(\w+[-_][\w-]+)", self.text
        )
        names = {name.replace("-", "_") for found in marked for name in found} | {self.module}
        return [
            place for name, place in self.trace.places.items() if name in names and place != PLANTED
        ]

    def modules(self) -> dict[str, str]:
        """Each top-level module that took part, with where it came from."""
        passed = {frame.file for frame in self.trace.frames}
        return {
            name: place
            for name, place in self.trace.places.items()
            if place in self.mentioned() or any(Path(file).is_relative_to(place) for file in passed)
        }

    def files_of_module(self) -> list[str]:
        if not (place := self.trace.places.get(self.module)):
            return []
        path = Path(place).joinpath(*self.trace.module.split(".")[1:])
        return [str(path), f"{path}.py", str(path / "__init__.py")]

    def passed_through(self) -> list[Distribution]:
        """The innermost first."""
        return list(dict.fromkeys(filter(None, reversed(self._owners))))

    def suspects(self) -> list[Distribution]:
        """What the error names or its line imports, and then where it was raised."""
        named = [self.installed.owner(place) for place in self.mentioned()]
        named += self.installed.providers(self.module)  # OpenCV's several overwrite each other
        if not self.module and GARBLED.search(self.text):
            named += [self.installed.owner(place) for place in self.trace.places.values()]
        by_name = map(self.installed.get, re.findall(r"([A-Za-z][\w-]+)[<>=]", self.text))
        return list(dict.fromkeys(filter(None, (*named, *by_name, self.asker, self.loader))))

    def module_of(self, each: Distribution) -> str:
        own = each.name.replace("-", "_")
        return own if own in each.modules else min(each.modules, key=lambda name: name not in own)

    def names_for(self, module: str, known: str | None = None) -> set[str]:
        names = [module, *([Requirement(known).name] if known else [])]
        return {canonicalize_name(name) for name in names}

    def wanted_as(self, module: str, known: str | None = None) -> list[str]:
        """The requirement for this module that ComfyUI, the pack or the asker declares."""
        names = self.names_for(module, known)
        declared = (*self.of_comfyui, *self.of_pack, *(self.asker.requires if self.asker else ()))
        if module == "pkg_resources":  # setuptools is there, and has dropped it
            return []
        return [str(x) for x in declared if name_of(x).removesuffix("-headless") in names][:1]

    def vouched_for(self, module: str) -> list[str]:
        """Its own name, where any installed package or pack lists a package of that name."""
        lines = [line for each in self.installed.all for line in each.declared]
        lines += [line for pack in self.start.packs for line in requirements.lines_of(pack)]
        start = re.compile(rf"{re.escape(module).replace('_', '[-_]')}(?![\w.-])", re.I)
        return [module] if any(map(start.match, lines)) else []

    def links_of_pack(self) -> list[str]:
        words = (line.split("#")[0].strip() for line in self._pack_lines)
        return [word for word in words if re.fullmatch(r"git\+https://[\w./@-]+", word)]

    def is_plain(self, name: str) -> bool:
        return not _NEEDS_A_BUILD.match(name.lower())

    def is_asked_by_pack(self, wanted: Requirement) -> bool:
        """Its pin on a package that the error only passed through proves nothing."""
        first = next(filter(None, self._owners), None) or self.installed.owner(
            self.trace.places.get(self.module, "")
        )
        return bool(first and first.name == name_of(wanted))

    def comfyui_needs(self, each: Distribution) -> bool:
        direct = filter(None, (self.installed.get(x.name) for x in self.of_comfyui))
        declared = [*self.of_comfyui, *(x for found in direct for x in found.requires)]
        return each.name in map(name_of, declared)

    def is_needed(self, each: Distribution) -> bool:
        """False for one that a library loads only because it finds it."""
        first = next(filter(None, self._owners), None)
        lines = [line for pack in self.start.packs for line in requirements.lines_of(pack)]
        declared = [*self.of_comfyui, *requirements.parse(lines)]
        declared += [x for other in self.installed.all for x in other.requires]
        return first in (each, None) or each.name in map(name_of, declared)

    def provide_flash(self) -> Text:
        return say("start.provide_flash", path=Home(read_only=True).folder / "settings.json")

    def upgrade(self, each: Distribution) -> str:
        wanted = next((str(x) for x in self.of_comfyui if name_of(x) == each.name), each.name)
        return self.install("--upgrade", wanted)

    def companion(self, name: str) -> str:
        """Installs the torchvision or torchaudio that is made for this torch."""
        return torch_faults.companion(self.machine, name) if name != "torch" else ""

    def reinstall(self, each: Distribution) -> str:
        """Empty for a build that no index has."""
        if each.name in TORCHES:
            return self.companion(each.name) or torch_faults.same_again(self.machine) * (
                each.name == "torch"
            )
        if "+" in each.version or (each.info / "direct_url.json").exists():
            return ""
        anew = "--force-reinstall" if each.sizes else "--ignore-installed"
        wanted = f"{each.name}=={each.version}" if each.version else each.name
        return self.machine.pip("install", anew, "--no-deps", wanted)
