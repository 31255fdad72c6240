"""Says where a launch flag stops ComfyUI from starting, now or after the other advice."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping

from ...system.findings import Finding, Severity
from ..probes.imports import Package
from ..probes.launchers import PACKAGE_OF_FLAG, Launch, Launcher


def _removal(flag: str, launcher: Launcher) -> str:
    if launcher.desktop:
        return (
            f"Close ComfyUI, open {launcher.path} in a text editor, and remove the entry "
            f"{flag[2:]} under Comfy.Server.LaunchArgs, with its comma."
        )
    return f"Open {launcher.path} in a text editor, and remove {flag} from it."


def _finding(launch: Launch, flag: str, package: str, works_now: bool) -> Finding | None:
    holders = [launcher for launcher in launch.launchers if flag in launcher.flags]
    in_use = flag in (launch.running_with or ())
    if not holders and not in_use:
        return None
    steps = [_removal(flag, launcher) for launcher in holders] or [
        f"Remove {flag} from the command or shortcut that starts ComfyUI."
    ]
    fix = " ".join([*steps, "The router chooses a fast backend without it."])
    if works_now:
        summary = f"With {flag}, ComfyUI will not start once {package} is removed."
    else:
        summary = f"With {flag}, ComfyUI cannot start, because {package} does not work here."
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
            "The doctor cannot see how you start ComfyUI.",
            f"ComfyUI will not start with any of these flags, so remove them: {', '.join(risky)}",
        )
