"""Writes the script that installs Triton, with or without Sage, for Windows and for Linux.

The script only downloads: `steps` does the rest.
"""

from __future__ import annotations

import os
import shlex
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ....messages.message import Text
from ...system.paths import PACK
from ...system.process import short_path
from .. import machine, triton_probe
from ..examination import Examination, examine
from ..machine import Machine
from . import planning
from .planning import NoScript as NoScript

MARK = "Attention Router's install script"  # how an earlier one is recognised
NOT_INSTALLED = "Nothing was installed."
MOVED = "This script was made for another ComfyUI, or ComfyUI has moved. Make a new one."
NOT_DOWNLOADED = (
    "The download failed, or a file did not match its published SHA-256: the lines above say which."
    " Check your connection and your free disk space."
)

WORK = "sage-download.tmp"  # in site-packages. It never holds anything of the user's
# In it: what to download, where anything is. Given one hash, pip wants one on each line of a file.
PACKAGES, UNVERIFIED, HEADERS = "packages.txt", "unverified.txt", "headers.txt"
DOWNLOAD = "import sys, urllib.request as r; r.urlretrieve(open(sys.argv[1]).read(), sys.argv[2])"
# --target and --no-deps keep pip away from everything that is installed.
PIP_OPTIONS = "--no-deps --only-binary :all: --no-compile --disable-pip-version-check"


def subject(triton_only: bool) -> str:
    """Names what the script installs."""
    return "Triton" if triton_only else "SageAttention"


def _quoted(text: str) -> str:
    """Quotes for a batch file. No path holds a quote, and within quotes only % is special."""
    return '"' + text.replace("%", "%%") + '"'


def _places(machine: Machine) -> Iterator[str]:
    places = {"PYTHON": machine.executable, "ROUTER": str(PACK), "SITE": machine.site_packages}
    for name, path in places.items():
        yield f"set {_quoted(f'{name}={path}')}"
        # Some consoles misread these letters even after chcp. The short name has none.
        if (not path.isascii() or "%" in path) and (short := short_path(path)) != path:
            yield f'if not exist "%{name}%" set {_quoted(f"{name}={short}")}'


def _batch_file(machine: Machine, name: str, plan: str) -> bytes:
    step = f'"%PYTHON%" {"-s " if machine.portable else ""}"%ROUTER%" install-step'
    failed = "if %errorlevel% neq 0 goto not_downloaded"
    pip = f'"%PIP%" -I -m pip install {PIP_OPTIONS} --target %WORK%\\new -r %WORK%\\'
    lines = [
        "@echo off",
        f"rem {MARK} for {name}",
        "setlocal EnableExtensions DisableDelayedExpansion",
        "chcp 65001 >nul",
        *_places(machine),
        f'set "WORK={WORK}"',
        'set "RESULT=1"',
        'if not exist "%PYTHON%" goto moved',
        'if not exist "%ROUTER%" goto moved',
        'pushd "%SITE%"',
        "if %errorlevel% neq 0 goto moved",
        "",
        "rem Look at what is installed now, list what is needed, and ask.",
        f"{step} {plan}",
        "if %errorlevel% neq 0 goto end",
        "",
        rf"if not exist %WORK%\{PACKAGES} "
        rf"if not exist %WORK%\{UNVERIFIED} goto headers",
        'set "PIP=%PYTHON%"',
        '"%PYTHON%" -I -m pip --version >nul 2>nul',
        "if %errorlevel% equ 0 goto packages",
        r'"%PYTHON%" -I -m venv %WORK%\pip',
        failed,
        r'set "PIP=%WORK%\pip\Scripts\python.exe"',
        ":packages",
        "rem pip refuses a file that lacks the SHA-256 on its line.",
        rf"if not exist %WORK%\{PACKAGES} goto unverified",
        pip + PACKAGES,
        failed,
        ":unverified",
        rf"if not exist %WORK%\{UNVERIFIED} goto headers",
        pip + UNVERIFIED,
        failed,
        ":headers",
        rf"if not exist %WORK%\{HEADERS} goto apply",
        rf'"%PYTHON%" -I -c "{DOWNLOAD}" %WORK%\{HEADERS} %WORK%\headers.zip',
        failed,
        "",
        ":apply",
        "rem Move the old folders to a backup and the new ones in. Check, and undo if that fails.",
        f"{step} apply",
        'if %errorlevel% equ 0 set "RESULT=0"',
        "goto end",
        ":moved",
        f"echo {MOVED} {NOT_INSTALLED}",
        "goto end",
        ":not_downloaded",
        "rmdir /s /q %WORK%",
        f"echo {NOT_DOWNLOADED} {NOT_INSTALLED}",
        ":end",
        "pause",
        "exit /b %RESULT%",
        "",
    ]
    return "\r\n".join(lines).encode()


def _shell_script(machine: Machine, name: str, plan: str) -> bytes:
    lines = [
        "#!/bin/sh",
        f"# {MARK} for {name}",
        f"PYTHON={shlex.quote(machine.executable)}",
        f"ROUTER={shlex.quote(str(PACK))}",
        f"SITE={shlex.quote(machine.site_packages)}",
        f"WORK={WORK}",
        "",
        f'give_up() {{ echo "$1 {NOT_INSTALLED}"; exit 1; }}',
        f'not_downloaded() {{ rm -rf $WORK; give_up "{NOT_DOWNLOADED}"; }}',
        f'[ -x "$PYTHON" ] && [ -d "$ROUTER" ] && cd "$SITE" || give_up "{MOVED}"',
        "",
        "# Look at what is installed now, list what is needed, and ask.",
        f'"$PYTHON" "$ROUTER" install-step {plan} || exit 1',
        "",
        "PIP=$PYTHON",
        'if ! "$PYTHON" -I -m pip --version >/dev/null 2>&1; then',
        '  "$PYTHON" -I -m venv $WORK/pip || not_downloaded',
        "  PIP=$WORK/pip/bin/python",
        "fi",
        "# pip refuses a file that lacks the SHA-256 on its line.",
        f"for LIST in $WORK/{PACKAGES} $WORK/{UNVERIFIED}; do",
        f'  [ ! -e $LIST ] || "$PIP" -I -m pip install {PIP_OPTIONS} \\',
        "    --target $WORK/new -r $LIST || not_downloaded",
        "done",
        "",
        "# Move the old folders to a backup and the new ones in. Check, and undo if that fails.",
        'exec "$PYTHON" "$ROUTER" install-step apply',
        "",
    ]
    return os.fsencode("\n".join(lines))


@dataclass(frozen=True)
class Script:
    """An install script that is ready to save."""

    name: str
    content: bytes
    steps: tuple[Text, ...]  # what it would do now, a sentence each. It looks again when it runs


def for_this_machine(examination: Examination | None = None, triton_only: bool = False) -> Script:
    """Makes the script, or raises NoScript with the reason. Examining takes some seconds."""
    examination = examination or examine(replace(machine.in_full(), comfyui=None))  # no dry run
    here = examination.machine
    plan = planning.make(here, examination.evidence, triton_only)
    render = _batch_file if here.windows else _shell_script
    content = render(here, subject(triton_only), "plan --triton-only" if triton_only else "plan")
    return Script(here.script_name(triton_only), content, tuple(planning.describe(here, plan)))


def save(script: Script, wanted: Path) -> Path:
    """Writes the script, and raises ValueError sooner than replace any other kind of file."""
    path = wanted / script.name if os.path.isdir(wanted) else wanted
    if script.name.endswith(".bat") and path.suffix.lower() not in (".bat", ".cmd"):
        path = path.with_name(f"{path.name}.bat")  # Windows runs nothing else on a double-click
    try:
        if os.path.lexists(path) and not _is_replaceable(path):
            raise ValueError(f"{path} exists already, and was left as it is. Choose another name.")
        path.write_bytes(script.content)
        path.chmod(path.stat().st_mode | 0o100)
    except OSError as error:
        raise ValueError(f"{path} cannot be written: {error.strerror}") from error
    return Path(os.path.abspath(path))


def _is_replaceable(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(200)
    return not start or MARK.encode() in start


def failure(
    report: Mapping[str, Any], known: Collection[str], triton_only: bool = False
) -> str | None:
    """Says why the script must undo its work. `known` names the problems from before it."""
    backends = {backend["name"]: backend for backend in report["backends"]}
    if triton_only:
        if len(report["environment"]["triton_stages"]["passed"]) < len(triton_probe.STAGES):
            return "Triton does not pass its test here."
    elif (sage := backends["sage"])["state"] != "working":
        return f"SageAttention does not work here: {sage['detail']}"
    for finding in report["findings"]:
        if finding["severity"] == "error" and finding["id"] not in known:
            name = subject(triton_only)
            return f"{name} works, but there is a new problem. {finding['summary']}"
    return None
