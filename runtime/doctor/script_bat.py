"""Writes the install script for Windows.

The work folder's subfolders record how far a run came, so the next run can undo one that was cut
off: `new` holds the downloads, `moving` some of the old files, and `old` all of them.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ..system.paths import PACK
from ..system.process import short_path
from . import script_words as say
from .install_plan import Plan
from .machine import Machine

HEADERS = r"..\..\include ..\..\libs"  # from site-packages, in the portable build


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


def _downloads(machine: Machine, plan: Plan) -> Iterator[str]:
    failed, python = "if %errorlevel% neq 0 goto not_downloaded", '"%PYTHON%"'
    if plan.installs:
        if not machine.has_pip:
            yield from (r'"%PYTHON%" -I -m venv %WORK%\pip', failed)
            python = r"%WORK%\pip\Scripts\python.exe"
        wanted = " ".join(_quoted(install.requirement) for install in plan.installs)
        yield rf"{python} -I -m pip install {say.PIP_OPTIONS} --target %WORK%\new {wanted}"
        yield failed
    if plan.headers:
        yield rf'"%PYTHON%" -I -c "{say.DOWNLOAD}" {_quoted(plan.headers)} %WORK%\headers.zip'
        yield failed
        yield "rem Headers that are there already are kept beside the new ones."
        for name in ("include", "libs"):
            yield rf"if exist ..\..\{name} xcopy /e /h /i /q ..\..\{name} %WORK%\new\{name} >nul"
            yield failed
        yield r'"%PYTHON%" -I -m zipfile -e %WORK%\headers.zip %WORK%\new'
        yield failed


def _move_in(plan: Plan, folder: str, otherwise: str) -> Iterator[str]:
    yield rf"cd %WORK%\{folder}"
    if plan.installs:
        yield r'for /d %%F in (%PACKAGES%) do if exist "%%F" move "%%F" ..\.. >nul'
    if plan.headers:
        yield r"for %%F in (include libs) do if exist %%F move %%F ..\..\..\.. >nul"
    left = "%PACKAGES% include libs" if plan.headers else "%PACKAGES%"
    yield f'for /d %%F in ({left}) do if exist "%%F" goto {otherwise}'
    yield 'pushd "%SITE%"'


def render(machine: Machine, plan: Plan, work: str, check: Sequence[str]) -> bytes:
    packages = " ".join(plan.folders)
    replaced = f"%PACKAGES% {HEADERS}" if plan.headers else "%PACKAGES%"
    isolation = "-s " if machine.portable else ""
    lines = [
        "@echo off",
        f"rem {say.MARK}",
        "setlocal EnableExtensions DisableDelayedExpansion",
        "chcp 65001 >nul",
        *_places(machine),
        f'set "PACKAGES={packages}"',
        f'set "WORK={work}"',
        'set "RESULT=1"',
        'set "ANSWER=n"',
        "",
        f"echo {say.FOR_WHOM}",
        'echo   "%PYTHON%"',
        *(f"echo   - {step}" for step in plan.steps),
        *(f"echo {promise}" for promise in say.PROMISES),
        f'set /p "ANSWER={say.QUESTION}"',
        'if /i not "%ANSWER:~0,1%"=="y" goto unchanged',
        'if not exist "%PYTHON%" goto moved',
        'if not exist "%ROUTER%" goto moved',
        'pushd "%SITE%"',
        "if %errorlevel% neq 0 goto moved",
        r"if exist %WORK%\old goto interrupted",
        r"if exist %WORK%\moving goto interrupted",
        "if exist %WORK% rmdir /s /q %WORK%",
        r"mkdir %WORK%\new",
        r"if not exist %WORK%\new goto read_only",
        "",
        f"echo {say.DOWNLOADING}",
        *_downloads(machine, plan),
        "",
        "rem Set the old folders aside, and move the new ones in.",
        r"mkdir %WORK%\moving",
        rf'for /d %%F in ({replaced}) do if exist "%%F" move "%%F" %WORK%\moving >nul',
        f'for /d %%F in ({replaced}) do if exist "%%F" goto in_use',
        r"ren %WORK%\moving old",
        r"if not exist %WORK%\old goto in_use",
        *_move_in(plan, "new", "undo"),
        "",
        f"echo {say.CHECKING}",
        f'"%PYTHON%" {isolation}"%ROUTER%" doctor {" ".join(map(_quoted, check))}',
        "if %errorlevel% neq 0 goto undo",
        r"ren %WORK%\old replaced",
        "rmdir /s /q %WORK%",
        f"echo {say.DONE}",
        'set "RESULT=0"',
        "goto end",
        "",
        ":interrupted",
        f"echo {say.INTERRUPTED}",
        r"if exist %WORK%\moving goto put_back",
        ":undo",
        'pushd "%SITE%"',
        "if %errorlevel% neq 0 goto stuck",
        f'for /d %%F in ({replaced}) do if exist "%%F" rmdir /s /q "%%F"',
        f'for /d %%F in ({replaced}) do if exist "%%F" goto stuck',
        r"ren %WORK%\old moving",
        "goto put_back",
        ":in_use",
        f"echo {say.IN_USE}",
        ":put_back",
        r"if not exist %WORK%\moving goto stuck",
        *_move_in(plan, "moving", "stuck"),
        r"rmdir %WORK%\moving",
        r"if exist %WORK%\moving goto stuck",
        "rmdir /s /q %WORK%",
        f"echo {say.PUT_BACK}",
        "goto end",
        ":stuck",
        f"echo {say.STUCK}",
        "goto end",
        ":moved",
        f"echo {say.MOVED}",
        "goto unchanged",
        ":read_only",
        f"echo {say.READ_ONLY}",
        "goto unchanged",
        ":not_downloaded",
        f"echo {say.NOT_DOWNLOADED}",
        "rmdir /s /q %WORK%",
        ":unchanged",
        f"echo {say.UNCHANGED}",
        ":end",
        "pause",
        "exit /b %RESULT%",
        "",
    ]
    return "\r\n".join(lines).encode()
