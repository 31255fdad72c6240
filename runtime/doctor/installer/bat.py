"""Writes the install script for Windows. It only downloads: `steps` does the rest."""

from __future__ import annotations

from collections.abc import Iterator

from ...system.paths import PACK
from ...system.process import short_path
from ..probes.machine import Machine
from . import words


def _quoted(text: str) -> str:
    """No Windows path holds a quote, and within quotes only a percent sign is special."""
    return '"' + text.replace("%", "%%") + '"'


def _places(machine: Machine) -> Iterator[str]:
    places = {"PYTHON": machine.executable, "ROUTER": str(PACK), "SITE": machine.site_packages}
    for name, path in places.items():
        yield f"set {_quoted(f'{name}={path}')}"
        # Some consoles misread these letters even after chcp. The short name has none.
        if (not path.isascii() or "%" in path) and (short := short_path(path)) != path:
            yield f'if not exist "%{name}%" set {_quoted(f"{name}={short}")}'


def render(machine: Machine, triton_only: bool) -> bytes:
    step = f'"%PYTHON%" {"-s " if machine.portable else ""}"%ROUTER%" install-step'
    failed = "if %errorlevel% neq 0 goto not_downloaded"
    pip = f'"%PIP%" -I -m pip install {words.PIP_OPTIONS} --target %WORK%\\new -r %WORK%\\'
    lines = [
        "@echo off",
        f"rem {words.MARK} for {words.subject(triton_only)}",
        "setlocal EnableExtensions DisableDelayedExpansion",
        "chcp 65001 >nul",
        *_places(machine),
        f'set "WORK={words.WORK}"',
        'set "RESULT=1"',
        'if not exist "%PYTHON%" goto moved',
        'if not exist "%ROUTER%" goto moved',
        'pushd "%SITE%"',
        "if %errorlevel% neq 0 goto moved",
        "",
        "rem Look at what is installed now, list what is needed, and ask.",
        f"{step} plan{' --triton-only' * triton_only}",
        "if %errorlevel% neq 0 goto end",
        "",
        rf"if not exist %WORK%\{words.PACKAGES} "
        rf"if not exist %WORK%\{words.UNVERIFIED} goto headers",
        'set "PIP=%PYTHON%"',
        '"%PYTHON%" -I -m pip --version >nul 2>nul',
        "if %errorlevel% equ 0 goto packages",
        r'"%PYTHON%" -I -m venv %WORK%\pip',
        failed,
        r'set "PIP=%WORK%\pip\Scripts\python.exe"',
        ":packages",
        "rem pip refuses a file that lacks the SHA-256 on its line.",
        rf"if not exist %WORK%\{words.PACKAGES} goto unverified",
        pip + words.PACKAGES,
        failed,
        ":unverified",
        rf"if not exist %WORK%\{words.UNVERIFIED} goto headers",
        pip + words.UNVERIFIED,
        failed,
        ":headers",
        rf"if not exist %WORK%\{words.HEADERS} goto apply",
        rf'"%PYTHON%" -I -c "{words.DOWNLOAD}" %WORK%\{words.HEADERS} %WORK%\headers.zip',
        failed,
        "",
        ":apply",
        "rem Move the old folders to a backup and the new ones in. Check, and undo if that fails.",
        f"{step} apply",
        'if %errorlevel% equ 0 set "RESULT=0"',
        "goto end",
        ":moved",
        f"echo {words.MOVED} {words.NOT_INSTALLED}",
        "goto end",
        ":not_downloaded",
        "rmdir /s /q %WORK%",
        f"echo {words.NOT_DOWNLOADED} {words.NOT_INSTALLED}",
        ":end",
        "pause",
        "exit /b %RESULT%",
        "",
    ]
    return "\r\n".join(lines).encode()
