"""Causes among whole packages: one is absent, or does not fit another."""

from __future__ import annotations

import re
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from ....messages.message import Text, say
from ...system.findings import sentences
from ..advice.torch_faults import VC_RUNTIME
from ..probes.releases import dotted
from ..wheels import build_tags
from . import in_files, requirements
from .distributions import Distribution
from .requirements import name_of
from .scene import TORCHES, Cause, Scene

# Import names that differ from the package's. No other name is guessed: anyone can publish one.
PACKAGE_OF_MODULE = {
    "cv2": "opencv-python",
    "PIL": "pillow",
    "yaml": "pyyaml",
    "skimage": "scikit-image",
    "sklearn": "scikit-learn",
    "git": "gitpython",
    "OpenGL": "pyopengl",
    "google": "protobuf",
    "dotenv": "python-dotenv",
    "distutils": "setuptools",
    "pkg_resources": "setuptools<81",
}
GONE_FROM_PYTHON = ("imp", "imghdr", "cgi", "audioop", "aifc", "chunk", "sndhdr", "pipes")
_OTHER_NUMPY = re.compile(
    r"dtype size changed|_ARRAY_API|multiarray failed|using NumPy 1|in the NumPy 2"
)
_NO_GPU = re.compile(r"not compiled with CUDA|no NVIDIA driver|No (CUDA|HIP) GPUs are available")
_NO_LIBRARY = re.compile(r"DLL load failed|WinError 1(26|27|114)\]|undefined symbol|shared object")


def torch_companion(scene: Scene) -> Cause | None:
    each = scene.loader
    if not each or each.name not in ("torchvision", "torchaudio"):
        return None
    if scene.module and scene.module not in (*TORCHES, "torio"):
        return None
    command = scene.companion(each.name)
    text = say("start.companion", package=each.label, torch=scene.machine.torch.version)
    if scene.torch_changes:  # that command brings this one too
        return Cause(f"companion:{each.name}", text, "", "", "torch", is_sure=False)
    fix = say("start.install") if command else say("torch.install_by_readme")
    return Cause(f"companion:{each.name}", text, fix, command, each.name)


def of_comfyui(scene: Scene) -> Cause | None:
    suspects = {each.name for each in scene.suspects()}
    passed = {each.name for each in scene.passed_through()}
    absent = scene.names_for(scene.module) if scene.is_absent else set()
    for each in scene.of_comfyui:
        name = name_of(each)
        if name in TORCHES or scene.installed.meets(each):
            continue
        if name in suspects | absent or (name in passed and scene.installed.lags(each)):
            return scene.unmet_by_comfyui(each)
    return None


def _unmet(scene: Scene, needer: Distribution | None, wanted: Requirement) -> Cause:
    found = scene.installed.get(wanted.name)
    who = needer.label if needer else Path(scene.asking_pack).name
    text: Text = say("start.unmet", who=who, wanted=wanted, found=found.label if found else "")
    others = [(each.label, each.requires) for each in scene.installed.all if each is not needer]
    bounds, objectors = SpecifierSet(str(wanted.specifier)), []
    for label, declared in [("ComfyUI", scene.of_comfyui), *others]:
        for each in declared:
            if name_of(each) == name_of(wanted) and scene.installed.meets(each):
                if requirements.overlap(bounds, each.specifier):
                    bounds &= each.specifier
                else:
                    objectors.append(label)
    key = f"unmet:{name_of(wanted)}"
    if not objectors and name_of(wanted) not in TORCHES:
        # pip takes the newest that it may, so the others' lower bounds would only add noise.
        shown = sorted(str(x) for x in bounds if x in set(wanted.specifier) or x.operator[0] != ">")
        return Cause(key, text, say("start.install"), scene.install(wanted.name + ",".join(shown)))
    text = sentences(
        text, say("start.objectors", package=wanted.name, others=objectors[:3] or ["ComfyUI"])
    )
    if needer:
        return _change(scene, needer, text)
    return Cause(f"{key}:{who}", text, say("start.update_pack"))


def declared(scene: Scene) -> Cause | None:
    """The package that raised is rarely the one that a later install changed under it."""
    suspects = {each.name for each in scene.suspects()}
    needers: list[tuple[Distribution | None, list[Requirement]]]
    needers = [(each, each.requires) for each in scene.passed_through()]
    for needer, declared in [*needers, (None, scene.of_pack)]:
        for each in declared:
            if needer and f"'{each.name}" in scene.text and not scene.installed.get(each.name):
                if not scene.is_absent and scene.is_plain(each.name):  # it checks its own list
                    text = say("start.absent", who=needer.label, module=each.name)
                    return Cause(
                        f"absent:{each.name}", text, say("start.install"), scene.install(str(each))
                    )
            if name_of(each) in suspects and not scene.installed.meets(each):
                if needer or (name_of(each) not in TORCHES and scene.is_asked_by_pack(each)):
                    return _unmet(scene, needer, each)
    return None


def _attention_library(scene: Scene) -> Cause | None:
    machine, module = scene.machine, scene.module
    text = say("start.absent", who=scene.asker_label, module=module)
    if module == "flash_attn" and not scene.asker and not scene.start.provides_flash:
        return Cause("absent:flash_attn", text, scene.provide_flash())
    if module not in ("triton", "sageattention"):
        return None
    alone = module == "triton"
    if reason := scene.no_script(alone):
        return Cause(
            f"absent:{module}", text, sentences(reason, say("start.do_without")), "", module
        )
    command = machine.script_command(alone)
    return Cause(f"absent:{module}", text, say("package.by_script"), command, module, script=module)


def absent(scene: Scene) -> Cause | None:
    if not scene.is_absent or scene.module.startswith("comfy_api"):
        return None
    if cause := _attention_library(scene):
        return cause
    module, who = scene.module, scene.asker_label
    key, text = f"absent:{module}", say("start.absent", who=who, module=module)
    if module in GONE_FROM_PYTHON:
        text = say(
            "start.gone_from_python",
            who=who,
            module=module,
            python=dotted(scene.machine.python[:2]),
        )
        return (
            _change(scene, scene.asker, text)
            if scene.asker
            else Cause(key, text, say("start.update_pack"))
        )
    if module in TORCHES:
        command = scene.companion(module)
        return Cause(
            key,
            text,
            say("start.install") if command else say("torch.install_by_readme"),
            command,
            module,
        )
    known = PACKAGE_OF_MODULE.get(module)
    wanted = scene.wanted_as(module, known) or ([known] if known else scene.vouched_for(module))
    if not scene.is_plain(module):
        return Cause(key, text, say("start.needs_build"), "", module)
    # The pack's others too, or they would fail one start after another.
    listed = [
        str(each)
        for each in scene.of_pack
        if not scene.installed.get(each.name) and scene.is_plain(each.name)
    ]
    if wanted or (not scene.asker and (listed := listed + scene.links_of_pack())):
        return Cause(key, text, say("start.install"), scene.install(*wanted, *listed))
    return Cause(key, text, say("start.see_readme"))


def _change(scene: Scene, each: Distribution, text: Text, then: Text = "") -> Cause:
    """For a package that is whole, and does not fit the others."""
    key, module = f"misfit:{each.name}", scene.module_of(each)
    is_compiled = any(not file.endswith(".py") for file in each.sizes)
    is_tied = is_compiled and build_tags.is_torch_extension(each.name, each.version)
    if each.name in TORCHES:
        command = scene.reinstall(each)
        fix: Text = say("package.reinstall") if command else say("torch.install_by_readme")
    elif not scene.is_needed(each) or (is_tied and not scene.comfyui_needs(each)):
        why = say("start.needs_build") if scene.is_needed(each) else say("start.unneeded")
        fix = sentences(say("start.remove", package=each.label), why)
        command = scene.machine.pip("uninstall", "-y", each.name)
    else:
        is_optional = not (then or scene.comfyui_needs(each))
        update = say("package.update_or_remove") if is_optional else say("package.update")
        fix, command = sentences(update, then), scene.upgrade(each)
    return Cause(key, text, fix, command, module, is_sure=False)


def drift(scene: Scene) -> Cause | None:
    """One asks the other for a name that it has since dropped, or does not have yet."""
    asked = scene.installed.owner(scene.trace.places.get(scene.module, ""))
    if not asked or asked is scene.asker:
        return None
    text = say("start.lacks", who=scene.asker_label, package=asked.label, wanted=scene.wanted)
    if scene.trace.module == "torchvision.transforms.functional_tensor":  # basicsr gets no updates
        file, line, _ = scene.trace.frames[-1]
        return Cause("functional-tensor", text, say("start.rename", file=file, line=line))
    if scene.asker:
        if scene.asker.name == "torch" or not scene.is_needed(asked):
            return _change(scene, asked, text)
        return _change(scene, scene.asker, text, say("start.else_update", package=asked.name))
    key = f"lacks:{asked.name}:{scene.asker_label}"
    if not scene.asking_pack:
        return _change(scene, asked, text)
    if asked.name in (*TORCHES, "numpy") or not scene.is_plain(asked.name):
        return Cause(key, text, say("start.update_pack"))
    return Cause(key, text, say("start.update_pack_or", package=asked.name), scene.upgrade(asked))


def of_the_loader(scene: Scene) -> Cause | None:
    if _NO_GPU.search(scene.text):
        text = say("start.no_gpu", torch=scene.machine.torch.version)
        return Cause("no-gpu", text, say("start.no_gpu.fix"), "", "torch", is_sure=False)
    if not (each := scene.loader):
        return None
    if scene.asker and not scene.is_needed(scene.asker):
        each = scene.asker
    if _OTHER_NUMPY.search(scene.text):
        numpy = scene.installed.get("numpy")
        each = next((x for x in scene.passed_through() if x is not numpy), each)
        text = say("start.other_numpy", package=each.label, numpy=numpy.version if numpy else "")
        return Cause(
            f"misfit:{each.name}",
            text,
            say("package.update"),
            scene.upgrade(each),
            scene.module_of(each),
        )
    for wanted in each.requires:
        if scene.installed.get(wanted.name) and not scene.installed.meets(wanted):
            return _unmet(scene, each, wanted)
    text = say("start.broken", package=each.label)
    if "libGL.so" in scene.text:
        return Cause("libgl", text, say("start.install_libgl"))
    cause = _change(scene, each, text)
    if _NO_LIBRARY.search(scene.text) and scene.comfyui_needs(each):
        runtime = say("torch.try_runtime", url=VC_RUNTIME) if scene.machine.windows else ""
        return in_files.reinstall(scene, each, text, runtime)._replace(is_sure=False)
    return cause
