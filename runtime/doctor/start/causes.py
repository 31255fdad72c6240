"""Names what is really at fault in a failed import. The first rule that applies decides."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from ....messages.message import Text, say
from ...system.findings import sentences
from ..probes import shortage
from . import in_files, in_packages
from .scene import Cause, Scene, Setting
from .trace import PLANTED, Trace


def _memory(scene: Scene) -> Cause | None:
    if shortage.is_said_by(scene.text):
        fix = (
            say("torch.free_memory_windows") if scene.machine.windows else say("torch.free_memory")
        )
        return Cause("memory", say("start.memory"), fix)
    return None


def _planted(scene: Scene) -> Cause | None:
    module = next((name for name, place in scene.trace.places.items() if place == PLANTED), None)
    if module is None:
        return None
    planter = scene.start.planters.get(module)
    who = Path(planter).name if planter else say("hook.other_code")
    fix: Text = say("start.update_planter", pack=who)
    if module == "flash_attn" and not scene.start.provides_flash:
        fix = sentences(scene.provide_flash(), say("start.if_it_stays", fix=fix))
    return Cause(f"planted:{module}", say("start.planted", pack=who, module=module), fix)


def _of_the_packs_making(scene: Scene) -> Cause | None:
    """It is not all there, or it asks ComfyUI for what this release lacks."""
    pack, root = scene.asking_pack, scene.machine.comfyui
    if os.path.isdir(subject := scene.trace.subject) and not Path(subject, "__init__.py").exists():
        key = f"no-pack:{Path(subject).name}"
        if inner := next(Path(subject).glob("*/__init__.py"), None):
            if any(inner.with_name(name).exists() for name in ("requirements.txt", "README.md")):
                return Cause(key, say("start.nested"), say("start.nested.fix", folder=inner.parent))
        return Cause(key, say("start.no_pack"), say("start.no_pack.fix", folder=subject))
    place = Path(scene.trace.places.get(scene.module, ""))
    own = (root.resolve(), root.resolve() / "comfy") if root and place.name else ()
    is_comfyuis = scene.module.startswith("comfy_api") or place.resolve().parent in own
    if pack and not scene.asker and is_comfyuis:
        text = say(
            "start.other_comfyui", wanted=scene.wanted, comfyui=scene.machine.comfyui_version()
        )
        return Cause(f"comfyui:{scene.wanted}", text, say("start.update_both"))
    return None


def _in_own_code(scene: Scene) -> Cause:
    file, line, _ = scene.trace.frames[-1] if scene.trace.frames else ("", 0, "")
    if pack := scene.asking_pack:
        if not file:
            return Cause("unheard", say("start.unheard"), say("start.read_console"))
        text = say("start.own_code", pack=Path(pack).name, file=file, line=line)
        return Cause(f"own:{Path(pack).name}", text, say("start.reinstall_pack"))
    if scene.machine.comfyui and any(map(scene.installed.lags, scene.essential)):
        return scene.unmet_by_comfyui()
    if any(frame.file.endswith("extra_config.py") for frame in scene.trace.frames):
        return Cause("model-paths", say("start.model_paths"), say("start.model_paths.fix"))
    text = say("start.comfyui_code", file=file, line=line) if file else say("start.unheard")
    return Cause("comfyui", text, say("start.restore_comfyui"), is_sure=False)


RULES = (
    _memory,
    _planted,
    in_files.shadow,
    in_files.leftover,
    in_files.two_records,
    _of_the_packs_making,
    in_packages.of_comfyui,
    in_files.damaged,
    in_packages.torch_companion,
    in_packages.declared,
    in_packages.absent,
    in_packages.drift,
    in_packages.of_the_loader,
)


def of(setting: Setting, trace: Trace) -> Cause:
    scene = Scene(setting, trace)
    for rule in RULES:
        with contextlib.suppress(OSError):  # a folder that cannot be read rules nothing out
            if cause := rule(scene):
                return cause
    return _in_own_code(scene)
