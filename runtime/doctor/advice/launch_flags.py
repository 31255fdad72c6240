"""Says where a launch flag stops ComfyUI from starting, now or after the other advice."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping

from ....messages.message import Text, say
from ...system.findings import Finding, Severity, sentences
from ..probes.imports import Package
from ..probes.launchers import PACKAGE_OF_FLAG, Launch, Launcher


def _removal(flag: str, launcher: Launcher) -> Text:
    if launcher.desktop:
        return say("launch.remove_in_desktop", path=launcher.path, entry=flag[2:])
    return say("launch.remove_in_file", path=launcher.path, flag=flag)


def _finding(launch: Launch, flag: str, package: str, works_now: bool) -> Finding | None:
    holders = [launcher for launcher in launch.launchers if flag in launcher.flags]
    in_use = flag in (launch.running_with or ())
    if not holders and not in_use:
        return None
    steps = [_removal(flag, launcher) for launcher in holders] or [say("launch.remove", flag=flag)]
    fix = sentences(*steps, say("launch.needless"))
    if works_now:
        summary = say("launch.will_block", flag=flag, package=package)
    else:
        summary = say("launch.blocks", flag=flag, package=package)
    # A ComfyUI that is running without the flag was started some other way.
    severity: Severity = "error" if in_use or launch.running_with is None else "warning"
    return Finding(f"flag-blocks-start:{flag}", severity, summary, fix)


def findings(
    launch: Launch, packages: Mapping[str, Package], to_be_removed: Collection[str]
) -> Iterator[Finding]:
    risky = []
    for flag, name in PACKAGE_OF_FLAG.items():
        works_now = packages[name].state in ("working", "unknown")
        if not works_now or name in to_be_removed:
            risky.append(flag)
            if finding := _finding(launch, flag, name, works_now):
                yield finding
    if risky and launch.is_installed and launch.running_with is None and not launch.launchers:
        yield Finding(
            "unseen:launch-flags",
            "info",
            say("launch.unseen"),
            say("launch.risky", flags=risky),
        )
