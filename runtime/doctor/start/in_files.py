"""Causes that lie in the files: a folder in the way, a leftover, or a damaged package."""

from __future__ import annotations

import sys
import sysconfig
from pathlib import Path

from ....messages.message import Text, say
from ...system.findings import sentences
from .distributions import Distribution, module_in
from .scene import GARBLED, Cause, Scene


def _hides_comfyuis_own(scene: Scene, place: Path) -> bool:
    """ComfyUI's folders have no __init__.py, so any package of the same name beats them."""
    root = scene.machine.comfyui
    if not root or scene.asker or scene.asking_pack or "." not in scene.wanted:
        return False
    own = root.joinpath(*scene.wanted.split("."))
    return (
        own.is_dir() or own.with_suffix(".py").is_file()
    ) and place.resolve().parent != root.resolve()


def _belongs_elsewhere(scene: Scene, module: str, place: Path) -> bool:
    if module == scene.module and _hides_comfyuis_own(scene, place):
        return True
    if module in sys.stdlib_module_names:
        python = (sys.base_prefix, sys.base_exec_prefix, sysconfig.get_path("stdlib"))
        is_added = scene.installed.top_folder(str(place))
        return place.is_file() and bool(is_added or not any(map(place.is_relative_to, python)))
    if other := scene.pack_of(place):
        if scene.asking_pack and other != scene.asking_pack:
            return True
    proper = [each for each in scene.installed.providers(module) if each.sizes]
    return bool(proper) and place.parent not in {each.site for each in proper}


def shadow(scene: Scene) -> Cause | None:
    for module, place in scene.modules().items():
        if not _belongs_elsewhere(scene, module, path := Path(place)):
            continue
        key, text = f"shadow:{module}", say("start.shadow", place=place, module=module)
        if owner := scene.installed.owner(place):
            command = scene.machine.pip("uninstall", "-y", owner.name)
            return Cause(key, text, say("start.remove", package=owner.label), command, module)
        if pack := scene.pack_of(path):
            return Cause(key, text, say("start.update_planter", pack=Path(pack).name), "", module)
        return Cause(key, text, say("package.move", folder=place), "", module)
    return None


def leftover(scene: Scene) -> Cause | None:
    """Python imports any folder, so one that an uninstall left passes for the package."""
    # A folder that was copied in by hand is not at fault for what it asks of another.
    files = [] if scene.module else [frame.file for frame in scene.trace.frames[-1:]]
    for place in (*files, *scene.mentioned()):
        folder = scene.installed.top_folder(place)
        if folder and not scene.installed.providers(module := module_in(folder)):
            fix, wanted = say("package.move", folder=folder), scene.wanted_as(module)
            command = scene.install(*wanted) if wanted and scene.is_plain(wanted[0]) else ""
            text = say("start.leftover", folder=folder)
            return Cause(
                f"leftover:{module}",
                text,
                sentences(fix, say("start.then_install") if command else ""),
                command,
                module,
            )
    return None


def two_records(scene: Scene) -> Cause | None:
    for each in scene.suspects():
        twins = [x for x in scene.installed.by_name[each.name] if x.site == each.site]
        sound = [x for x in twins if x.sizes and not any(x.damage())]
        if len(twins) > 1 and len(sound) == 1:
            stale = [x.info for x in twins if x is not sound[0]]
            text = say("start.two_records", package=sound[0].label)
            return Cause(
                f"records:{each.name}",
                text,
                say("start.delete", folders=stale),
                "",
                scene.module_of(each),
            )
    return None


def reinstall(scene: Scene, each: Distribution, text: Text, first: Text = "") -> Cause:
    command = scene.reinstall(each)
    fix = say("package.reinstall") if command else say("start.install_same", package=each.label)
    return Cause(
        f"damaged:{each.name}", text, sentences(first, fix), command, scene.module_of(each)
    )


def damaged(scene: Scene) -> Cause | None:
    files = [frame.file for frame in scene.trace.frames] + scene.files_of_module()
    for each in scene.suspects():
        twins = [x.info for x in scene.installed.by_name[each.name] if x.site == each.site]
        clear = (
            say("start.delete", folders=twins)
            if twins[1:] or not each.sizes or not each.declared_version
            else ""
        )
        if damage := list(each.damage(files)):
            text = say("start.damaged", package=each.label, count=len(damage), file=damage[0])
            return reinstall(scene, each, text, clear)
    if not scene.trace.frames:
        return None
    file = scene.trace.frames[-1].file
    if GARBLED.search(scene.text) and (garbled := next(iter(scene.suspects()), None)):
        return reinstall(scene, garbled, say("start.garbled", package=garbled.label))
    if (owner := scene.installed.owner(file)) and owner.sizes and file.endswith(".py"):
        if Path(file).relative_to(owner.site).as_posix() not in owner.sizes:
            move = say("package.move", folder=scene.installed.top_folder(file))
            return reinstall(scene, owner, say("start.stray", package=owner.label, file=file), move)
    return None
