"""A failed import as plain data. Only the failing process knows where each module came from."""

from __future__ import annotations

import contextlib
import importlib.machinery
import linecache
import logging
import os
import re
import sys
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

from ....messages.message import Message, Text
from ...system.paths import PACK

PLANTED = "(planted)"  # in place of a path, for a module that some code made up
MODULE_LEVEL = "<module>"
MOST_CHARACTERS = 500
# ComfyUI's functions that catch a pack's error, and their names for the pack.
_LOADERS = {"load_custom_node": "module_path", "execute_script": "script_path"}
_IMPORT = re.compile(r"\s*(?:from|import)\s+([\w.]+)")
_NAMES = re.compile(
    r"cannot import name '(?P<name>\w+)' from (?:partially initialized module )?'(?P<module>[^']+)'"
    r"|module '?(?P<owner>[\w.]+)'?(?: from '.*')? has no attribute '?(?P<attribute>\w+)"
)
_PATH = re.compile(r"\S*[\\/]\S*")


class Frame(NamedTuple):
    file: str
    line: int
    function: str


@dataclass(frozen=True)
class Trace:
    subject: str  # the pack or file that ComfyUI was loading; empty where ComfyUI itself ended
    error: Text  # the first in a chain of errors
    frames: tuple[Frame, ...] = ()  # the outermost first
    module: str = ""  # the one that is missing, or that lacks `name`
    name: str = ""
    # Where each module came from that the error mentions, or that its line imports.
    places: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def read(cls, data: Mapping[str, Any]) -> Trace:
        error = data["error"] if isinstance(data["error"], Message) else str(data["error"])
        frames = tuple(Frame(str(f), int(line), str(name)) for f, line, name in data["frames"])
        places = {name: str(place) for name, place in data["places"].items()}
        return cls(
            str(data["subject"]), error, frames, str(data["module"]), str(data["name"]), places
        )


def is_planted(module: object) -> bool:
    facts = getattr(module, "__dict__", None)
    if not isinstance(facts, dict) or isinstance(facts.get("__file__"), str):
        return False
    is_folder = type(facts.get("__path__")).__name__ == "_NamespacePath"
    return not is_folder and getattr(facts.get("__spec__"), "origin", None) is None


def place_of(name: str) -> str | None:
    """The folder or file of a top-level module, found without importing anything."""
    if is_planted(module := sys.modules.get(name)):
        return PLANTED
    spec = getattr(module, "__dict__", {}).get("__spec__")
    with contextlib.suppress(Exception):
        if spec := spec or importlib.machinery.PathFinder.find_spec(name):
            place = str(next(iter(spec.submodule_search_locations or ()), spec.origin))
            return os.path.abspath(place) if os.path.exists(place) else None
    return None


def _source(frame: Frame) -> str:
    return linecache.getline(frame.file, frame.line).strip()


def _frames(error: BaseException) -> list[Frame]:
    walked = ((frame.f_code, line) for frame, line in traceback.walk_tb(error.__traceback__))
    return [Frame(code.co_filename, line or 0, code.co_name) for code, line in walked]


def _origin(error: BaseException) -> tuple[BaseException, list[Frame]]:
    """Past the errors that only reword another. A failed second try at an import is its own."""
    frames = _frames(error)
    for _ in range(10):  # a chain of causes can be a loop
        inner = error.__cause__
        rewords = isinstance(error, SystemExit) or (frames and _source(frames[-1])[:5] == "raise")
        if not inner and rewords and isinstance(error.__context__, ImportError | OSError):
            inner = error.__context__
        if inner is None or isinstance(inner, StopIteration):
            break
        error, frames = inner, frames + _frames(inner)
    # These two name the file at fault, which never got as far as running.
    file = getattr(error, "filename" if isinstance(error, SyntaxError) else "path", None)
    if isinstance(file, str) and (isinstance(error, SyntaxError) or file.endswith((".pyd", ".so"))):
        frames.append(Frame(file, getattr(error, "lineno", None) or 0, MODULE_LEVEL))
    return error, frames


def of(error: BaseException, subject: str = "", before: tuple[Frame, ...] = ()) -> Trace:
    error, frames = _origin(error)
    frames = [
        frame._replace(file=os.path.abspath(frame.file))
        for frame in (*before, *frames)
        if os.path.isfile(frame.file) and not Path(frame.file).is_relative_to(PACK)
    ]
    text, module, name = " ".join(str(error).split())[:MOST_CHARACTERS], "", ""
    if found := _NAMES.search(text):
        module, name = found["module"] or found["owner"], found["name"] or found["attribute"]
    elif isinstance(error, ModuleNotFoundError):
        module = error.name or ""
    statement = _IMPORT.match(_source(frames[-1])) if frames else None
    words = re.findall(r"(?<![\w.])[A-Za-z_][\w-]*", _PATH.sub("", text))
    tops = [module, *words, statement[1] if statement else ""]
    found_at = (
        (top, place_of(top)) for top in (x.partition(".")[0].replace("-", "_") for x in tops)
    )
    places = {top: place for top, place in found_at if top and place}
    # What a pack's own code raises may hold a key, and a report gets shared.
    pack = subject if os.path.isdir(subject) else "custom_nodes"
    last = max((n for n, frame in enumerate(frames) if pack in frame.file), default=None)
    if last is not None and not (module or isinstance(error, ImportError | SyntaxError)):
        is_import = any(frame.function == MODULE_LEVEL for frame in frames[last + 1 :])
        text = text if is_import or _IMPORT.match(_source(frames[last])) else ""
    said = f"{type(error).__name__}: {text}" if text else type(error).__name__
    return Trace(subject, said, tuple(frames), module, name, places)


def of_crash(subject: str, ending: Text, output: str) -> Trace:
    """From the stack that faulthandler prints, which has the innermost frame first."""
    stack = output.rpartition("(most recent call first):")[2].partition("\n\n")[0]
    found = re.findall(r'^ *File "([^<].*)", line (\d+) in (\S+)', stack, re.M)
    # It writes letters outside ASCII as escapes.
    escape = re.compile(r"\\(?:x(?=[89a-f])[0-9a-f]{2}|u[0-9a-f]{4})")
    frames = (
        Frame(escape.sub(lambda m: chr(int(m[0][2:], 16)), file), int(line), function)
        for file, line, function in reversed(found)
    )
    return Trace(subject, ending, tuple(f for f in frames if not Path(f.file).is_relative_to(PACK)))


class Listener(logging.Filter):
    """ComfyUI logs a pack's error and drops it. As a filter of that log, this sees it first."""

    def __init__(self, on_failure: Callable[[Trace], None]) -> None:
        super().__init__()
        self._on_failure = on_failure

    def filter(self, record: logging.LogRecord) -> bool:
        if record.funcName in _LOADERS and record.levelno >= logging.WARNING:
            with contextlib.suppress(Exception):  # nothing here may stop the log, or the start
                self._hear(record.funcName)
        return True

    def _hear(self, loader: str) -> None:
        frame: FrameType | None = sys._getframe()
        while frame and frame.f_code.co_name != loader:
            frame = frame.f_back
        if frame and (error := sys.exc_info()[1]):
            subject = os.path.abspath(frame.f_locals[_LOADERS[loader]])
            self._on_failure(of(error, subject))
