"""Names what is really at fault in each failed import that has to do with attention.

The package that raised is often not the one to change. The first of RULES that applies decides.
"""

from __future__ import annotations

import contextlib
import os
import re
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from packaging.requirements import Requirement

from ...messages.message import Text, say
from ..system.findings import sentences
from ..system.storage import Home
from . import builds, library_checks, torch_checks, tracebacks, wheels
from .inventory import Distribution, module_in, normalize, parse_release
from .machine import Machine
from .probes import ENTRIES, KITCHEN, LIBRARIES, SAGE
from .start_failures import Startup
from .tracebacks import MODULE_LEVEL, PLANTED, Frame, Trace

TORCHES = ("torch", "torchvision", "torchaudio")
GARBLED = re.compile(r"null bytes|bad marshal data|invalid ELF|file too short|not a valid Win32")
NO_LIBRARY = re.compile(r"DLL load failed|WinError 1(26|27|114)\]|undefined symbol|shared object")


def is_tied_to_torch(package: Distribution) -> bool:
    """Tells whether a package is compiled against one build of torch."""
    return package.is_compiled and builds.is_torch_extension(package.name, package.version)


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


# `pip install` would compile these, or fetch one that is made for another torch.
_NEEDS_A_BUILD = re.compile(
    r"torch(vision|audio)?(?![\w-])|triton|xformers|flash.att|sageatt|spas.sage|nunchaku|natten"
    r"|mslk|deepspeed|block.sparse"
)
_OTHER_NUMPY = re.compile(
    r"dtype size changed|_ARRAY_API|multiarray failed|using NumPy 1|in the NumPy 2"
)
_OF_SAGE_2 = re.compile(r"qk_int8_pv|_qattn|_fused|sm\d\d_compile|sageattention\.(quant|triton)\b")


class Cause(NamedTuple):
    """Why an import failed, and the fix."""

    key: str  # the finding's id after "start:". Failures with one cause share it
    text: Text
    fix: Text
    command: str = ""
    module: str = ""  # the one at fault. If its own check has a finding, that holds the fix
    overrules: bool = False  # that check would be misled, so this cause takes its place


@dataclass(frozen=True)
class Advisor:
    """Makes the fixes, so that none undoes the doctor's other advice."""

    machine: Machine
    no_script: Text | None  # why the script cannot install Sage, if it cannot
    torch_changes: bool  # another finding replaces torch

    def _pip_install(self, *wanted: str) -> str:
        """Returns a pip command that names torch's own version, so that pip cannot replace it."""
        torch = self.machine.inventory.get("torch")
        kept = [f"torch=={torch.version}"] if torch and not self.torch_changes else []
        return self.machine.pip("install", *dict.fromkeys(wanted), *kept)

    def install(self, key: str, text: Text, *wanted: str) -> Cause:
        """Advises installing what a library needs, which is then not at fault itself."""
        return Cause(key, text, say("start.install"), self._pip_install(*wanted), overrules=True)

    def sage(self, key: str, text: Text, needs_2: bool) -> Cause:
        """Advises the install script, or else says how to come by SageAttention."""
        if needs_2 and not self.machine.windows:
            return Cause(key, text, say("package.compile_sage_2"))
        if self.no_script:
            by_hand = wheels.what_to_look_for(self.machine, SAGE) if self.machine.arch else ""
            return Cause(key, text, sentences(self.no_script, by_hand), module=SAGE)
        return Cause(key, text, library_checks.BY_SCRIPT, self.machine.script_command(), SAGE)

    def remove(self, key: str, text: Text, package: Distribution) -> Cause:
        """Advises doing without an optional package, or the script where that replaces it."""
        name = package.module
        fix, command = library_checks.removal(self.machine, name, package.name, not self.no_script)
        return Cause(key, text, fix, command, name)

    def matching(self, key: str, text: Text, name: str) -> Cause:
        """Advises the torchvision or torchaudio that is made for this torch, or torch again."""
        if self.torch_changes:  # that command brings all three
            return Cause(key, text, say("torch.install_by_readme"), module="torch")
        command = torch_checks.install_matching(self.machine, name)
        fix = say("start.install") if command else say("torch.install_by_readme")
        return Cause(key, text, fix, command, name)

    def reinstall(self, package: Distribution, text: Text, first: Text = "") -> Cause:
        """Advises the same version of a damaged package again, after `first`."""
        key = f"damaged:{package.name}"
        if package.name in TORCHES:
            cause = self.matching(key, text, package.name)
        elif "+" in package.version or (package.info / "direct_url.json").exists():
            fix = say("start.install_same", package=package.label)  # no index has that build
            cause = Cause(key, text, fix, module=package.module)
        else:
            anew = "--force-reinstall" if package.files else "--ignore-installed"
            wanted = f"{package.name}=={package.version}" if package.version else package.name
            command = self.machine.pip("install", anew, "--no-deps", wanted)
            cause = Cause(key, text, say("package.reinstall"), command, package.module)
        return cause._replace(fix=sentences(first, cause.fix))

    def change(self, package: Distribution, text: Text) -> Cause:
        """Advises an update or a removal of a package that is whole, and does not fit the rest."""
        key, listed = f"misfit:{package.name}", self.machine.requirements.get(package.name)
        if package.name in TORCHES:
            return self.matching(key, text, package.name)
        if package.module == "triton":  # torch decides its version, which its own check judges
            return Cause(key, text, say("start.update_pack"), module="triton")
        if not listed and (package.module in ENTRIES or is_tied_to_torch(package)):
            return self.remove(key, text, package)
        fix = say("package.update") if listed else say("package.update_or_remove")
        command = self._pip_install("--upgrade", str(listed or package.name))
        return Cause(key, text, fix, command, package.module)

    def requirements(self, culprit: Requirement) -> Cause:
        """Advises what ComfyUI asks for, with all else that lags, so that one command is enough."""
        inventory, listed = self.machine.inventory, self.machine.requirements.values()
        lagging = [each for each in listed if each.name not in TORCHES and inventory.lags(each)]
        text = say("start.comfyui_lacks", packages=[str(culprit)])
        if found := inventory.get(culprit.name):
            text = say("start.other_version", wanted=culprit, found=found.version)
        return self.install("requirements", text, *map(str, (culprit, *lagging)))


def _provide_flash() -> Text:
    return say("start.provide_flash", path=Home(read_only=True).folder / "settings.json")


def _lacks_a_resource(failure: ImportFailure, _advisor: Advisor) -> Cause | None:
    """No package is at fault: Windows blocks a file, memory ran out, or torch finds no GPU."""
    if tracebacks.is_blocked(failure.trace.error):
        module = failure.loader.module if failure.loader else ""
        return Cause(
            "blocked", say("start.blocked"), say("start.unblock"), module=module, overrules=True
        )
    if tracebacks.mentions_oom(failure.text):
        return Cause("memory", say("start.memory"), torch_checks.memory_advice(failure.machine))
    if tracebacks.NO_GPU.search(failure.text):
        text = say("start.no_gpu", torch=failure.machine.torch.version)
        return Cause("no-gpu", text, say("start.no_gpu.fix"), module="torch")
    return None


def _planted(failure: ImportFailure, _advisor: Advisor) -> Cause | None:
    """A pack put an empty module in sys.modules, which a library took for the real one."""
    module = next((name for name, place in failure.trace.places.items() if place == PLANTED), None)
    if module is None:
        return None
    who = Path(failure.startup.planter_of(module)).name or say("hook.other_code")
    fix: Text = say("start.update_planter", pack=who)
    if module == "flash_attn" and not failure.startup.provides_flash:
        fix = sentences(_provide_flash(), say("start.if_it_stays", fix=fix))
    return Cause(f"planted:{module}", say("start.planted", pack=who, module=module), fix)


def _is_impostor(failure: ImportFailure, module: str, place: Path) -> bool:
    is_installed = failure.inventory.top_folder(place)
    if module in sys.stdlib_module_names:
        python = (sys.base_prefix, sys.base_exec_prefix, sysconfig.get_path("stdlib"))
        return place.is_file() and bool(is_installed or not any(map(place.is_relative_to, python)))
    if proper := [each for each in failure.inventory.providers(module) if each.files]:
        return place.parent not in {each.site for each in proper}
    # A pack may bring its own copy, and an editable install lies anywhere.
    is_anothers = failure.pack and failure.startup.pack_of(place) not in ("", failure.pack)
    is_stray = place.parent == failure.machine.comfyui or failure.is_hollow(module) or is_anothers
    return module in LIBRARIES and not is_installed and bool(is_stray)


def _shadowed(failure: ImportFailure, _advisor: Advisor) -> Cause | None:
    """Python found another file or folder of the module's name first."""
    for module, place in failure.trace.places.items():
        if _is_impostor(failure, module, Path(place)):
            fix, command = say("package.move", folder=place), ""
            if owner := failure.inventory.owner(place):
                fix = say("start.remove", package=owner.label)
                command = failure.machine.pip("uninstall", "-y", owner.name)
            elif pack := failure.startup.pack_of(place):
                fix = say("start.update_planter", pack=Path(pack).name)
            text = say("start.shadow", place=place, module=module)
            is_seen = module == failure.probed != "torch"  # its own check looks for this too
            return Cause(f"shadow:{module}", text, fix, command, module, overrules=not is_seen)
    return None


def _leftover(failure: ImportFailure, _advisor: Advisor) -> Cause | None:
    """Python imports any folder, so one that an uninstall left passes for the package."""
    # A folder that was copied in by hand is not at fault for what it asks of another.
    files = [] if failure.module else [frame.file for frame in failure.trace.frames[-1:]]
    for folder in map(failure.inventory.top_folder, (*files, *failure.trace.places.values())):
        if folder and not failure.inventory.providers(module := module_in(folder)):
            text, fix = say("start.leftover", folder=folder), say("package.move", folder=folder)
            return Cause(f"leftover:{module}", text, fix, module=module, overrules=True)
    return None


def _stale_record(failure: ImportFailure, _advisor: Advisor) -> Cause | None:
    """An earlier version left its record, from which other packages read the wrong version."""
    for each in failure.suspects:
        records = failure.inventory.records_of(each)
        sound = [x for x in records if len(records) > 1 and x.files and not any(x.damage())]
        if len(sound) == 1:
            text = say("start.two_records", package=sound[0].label)
            fix = say("start.delete", folders=[x.info for x in records if x is not sound[0]])
            return Cause(f"records:{each.name}", text, fix, module=each.module, overrules=True)
    return None


def _comfyui_requirement(failure: ImportFailure, advisor: Advisor) -> Cause | None:
    """ComfyUI was updated, and comfy-kitchen or another package in its list was not."""
    suspects = {normalize(failure.module), *(each.name for each in failure.suspects)}
    passed = {each.name for each in failure.passed}
    for name, each in failure.machine.requirements.items():
        if name not in TORCHES and not failure.inventory.meets(each):
            if name in suspects or (name in passed and failure.inventory.lags(each)):
                return advisor.requirements(each)
    return None


def _damaged(failure: ImportFailure, advisor: Advisor) -> Cause | None:
    """A package has lost files, has corrupt ones, or is mixed with another version."""
    files = [Path(frame.file) for frame in failure.trace.frames]
    for each in failure.suspects:
        if damage := list(each.damage(files)):
            text = say("start.damaged", package=each.label, count=len(damage), file=damage[0])
            records = [x.info for x in failure.inventory.records_of(each)]
            stops_pip = records[1:] or not each.files or not each.has_metadata
            first = say("start.delete", folders=records) if stops_pip else ""
            return advisor.reinstall(each, text, first)
    if GARBLED.search(failure.text) and failure.suspects:
        garbled = failure.suspects[0]
        return advisor.reinstall(garbled, say("start.garbled", package=garbled.label))
    for file in files[-1:]:
        owner = failure.inventory.owner(file) if file.suffix == ".py" else None
        if owner and owner.files and file.relative_to(owner.site).as_posix() not in owner.files:
            text = say("start.stray", package=owner.label, file=file)
            move = say("package.move", folder=failure.inventory.top_folder(file))
            return advisor.reinstall(owner, text, move)
    return None


def _companion(failure: ImportFailure, advisor: Advisor) -> Cause | None:
    """torchvision or torchaudio is made for another torch."""
    each = failure.loader
    if not each or each.name not in TORCHES[1:] or failure.module not in ("", "torio", *TORCHES):
        return None
    text = say("start.companion", package=each.label, torch=failure.machine.torch.version)
    return advisor.matching(f"companion:{each.name}", text, each.name)


def _other_numpy(failure: ImportFailure, advisor: Advisor) -> Cause | None:
    """torch, or something that a library loads, was built for another NumPy."""
    numpy = failure.inventory.get("numpy")
    each = next((x for x in failure.passed if x is not numpy), None)
    if not (numpy and each and _OTHER_NUMPY.search(failure.text)):
        return None
    text = say("start.other_numpy", package=each.label, numpy=numpy.version)
    wanted = ["--upgrade", each.name]
    if _NEEDS_A_BUILD.match(each.name):  # it cannot simply be updated, so NumPy gives way
        wanted = ["numpy<2" if parse_release(numpy.version) >= (2,) else "numpy>=2"]
    return advisor.install(f"misfit:{each.name}", text, *wanted)


def _unmet_requirement(failure: ImportFailure, advisor: Advisor) -> Cause | None:
    """A later install moved a package out of the range that a library needs."""
    for needer in failure.passed:
        says_no_more = needer is failure.loader and not failure.module
        for wanted in needer.requires:
            found = failure.inventory.get(wanted.name)
            is_involved = says_no_more or found in failure.suspects
            if found and is_involved and not failure.inventory.meets(wanted):
                text = say("start.unmet", who=needer.label, wanted=wanted, found=found.label)
                if not _NEEDS_A_BUILD.match(wanted.name):
                    return advisor.install(f"unmet:{wanted.name}", text, str(wanted))
                if needer.name != "torch":  # whose Triton is for Triton's own check to judge
                    return advisor.change(needer, text)
    return None


def _needs_sage_2(failure: ImportFailure, advisor: Advisor) -> Cause | None:
    """A pack asks for what only SageAttention 2 has, or turns down version 1 in its own words."""
    sage, frames = failure.inventory.get(SAGE), failure.trace.frames
    if sage in failure.passed or (sage and parse_release(sage.version) >= (2,)):
        return None
    words = tracebacks.mentions_attention(failure.text) if failure.module in ("", SAGE) else ()
    is_named = any("sage" in each.lower() and not each.endswith("3") for each in words)
    asks_for_2 = failure.module == SAGE and frames and _OF_SAGE_2.search(frames[-1].source)
    if not (is_named if sage else asks_for_2):
        return None
    has = say("package.sage_1") if sage else say("package.no_sage")
    text = sentences(say("start.needs_sage_2", who=failure.asker_label), has)
    return advisor.sage(f"lacks:{SAGE}:{failure.asker_label}", text, needs_2=True)


def _absent(failure: ImportFailure, advisor: Advisor) -> Cause | None:
    """A library is not installed, or a package that it needs is not."""
    if not failure.is_absent:
        return None
    module, key = failure.module, f"absent:{failure.module}"
    text = say("start.absent", who=failure.asker_label, module=module)
    if module == "flash_attn" and not failure.asker and not failure.startup.provides_flash:
        return Cause(key, text, _provide_flash())
    if module == SAGE:
        return advisor.sage(key, text, needs_2=False)
    if module == "triton":  # its own check has the fix, unless no Triton serves this machine
        if failure.asker and not builds.triton_worth_adding(advisor.machine):
            return advisor.remove(key, text, failure.asker)
        return Cause(key, text, say("start.no_triton_fits"), module=module)
    if module in TORCHES:
        return advisor.matching(key, text, module)
    if _NEEDS_A_BUILD.match(module):
        culprit = failure.asker.module if failure.asker else module  # it may lack its compiled part
        return Cause(key, text, say("start.needs_build"), module=culprit)
    # A name that no package asks for is not guessed at: on PyPI it could be anyone's.
    declared = (x for each in (*failure.passed, *failure.inventory.all) for x in each.requires)
    named = (str(x) for x in declared if x.name == normalize(module))
    wanted = "setuptools" if module == "distutils" else next(named, None)
    return advisor.install(key, text, wanted) if wanted else None


def _lacks_a_name(failure: ImportFailure, advisor: Advisor) -> Cause | None:
    """One asks the other for a name that it has since dropped, or does not have yet."""
    asked = failure.inventory.owner(failure.trace.places.get(failure.module, ""))
    asker = failure.asker
    if not asked or asked is asker:
        return None
    wanted = ".".join(filter(None, (failure.trace.module, failure.trace.name)))
    text = say("start.lacks", who=failure.asker_label, package=asked.label, wanted=wanted)
    if asker and asker.name != "torch" and asked.module not in ENTRIES:  # those are optional
        return advisor.change(asker, text)
    if asker or not failure.pack:
        return advisor.change(asked, text)
    return Cause(f"lacks:{asked.name}:{failure.asker_label}", text, say("start.update_pack"))


def _whoever_raised(failure: ImportFailure, advisor: Advisor) -> Cause:
    """Nothing is seen to be at fault but the package, pack or ComfyUI whose import it was."""
    asker = failure.asker
    if each := failure.loader or next(iter(failure.inventory.providers(failure.probed)), None):
        each = asker if asker and asker.module in ENTRIES else each  # it is optional
        text = say("start.broken", package=each.label)
        is_needed = each.name in failure.machine.requirements or each.name == "torch"
        if each.module == KITCHEN or (is_needed and NO_LIBRARY.search(failure.text)):
            return advisor.reinstall(each, text, torch_checks.try_runtime(failure.machine))
        return advisor.change(each, text)
    if name := failure.probed:  # pip does not know it
        fix = say("package.move", folder=tracebacks.place_of(name))
        return Cause(f"misfit:{name}", say("start.broken", package=name), fix, module=name)
    own = [f for f in failure.trace.frames if not failure.inventory.top_folder(f.file)]
    file, line, _ = own[-1] if own else (failure.trace.subject, 0, "")
    module = asker.module if asker else ""
    if not (pack := Path(failure.pack).name):
        text = say("start.comfyui_code", file=file, line=line)
        return Cause("comfyui", text, say("start.restore_comfyui"), module=module)
    text = say("start.own_code", pack=pack, file=file, line=line)
    return Cause(f"own:{pack}", text, say("start.see_console"), module=module)


RULES = (
    _lacks_a_resource,
    _planted,
    _shadowed,
    _leftover,
    _stale_record,
    _comfyui_requirement,
    _damaged,
    _companion,
    _other_numpy,
    _needs_sage_2,
    _unmet_requirement,
    _absent,
    _lacks_a_name,
)


def cause_of(failure: ImportFailure, advisor: Advisor) -> Cause:
    """Returns what the first rule that applies says of a failure."""
    for rule in RULES:
        with contextlib.suppress(OSError):  # a folder that cannot be read rules nothing out
            if cause := rule(failure, advisor):
                return cause
    return _whoever_raised(failure, advisor)
