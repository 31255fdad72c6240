"""Analyses exceptions and crashes, without torch, and runs in a child what may cause them.

`chain` walks an error's causes once, for anyone who must judge it. `analyze` turns a failed import
into plain data, because only the failing process knows where each module came from.
"""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import importlib.machinery
import linecache
import os
import re
import sys
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from ...messages.message import Message, Text
from ..system import process
from ..system.paths import PACK

PLANTED = "(planted)"  # in place of a path, for a module that some code made up
MODULE_LEVEL = "<module>"
MOST_CHARACTERS = 500
# How an error's text speaks of attention, or of the torch that it needs.
ATTENTION_WORDS = re.compile(
    r"\b(triton|sage.?att(n|ention)\d?|flash.?att(n|ention)\d?|xformers|comfy.kitchen)\b(?!\.py)"
    r"|\b(py)?torch ?(>=|==|version)|lib(torch|c10)|symbol: _ZNK?(3c10|2at|5torch)",
    re.IGNORECASE,
)
_IMPORT = re.compile(r"\s*(?:from|import)\s+([\w.]+)")
_NAMES = re.compile(
    r"cannot import name '(?P<name>\w+)' from (?:partially initialized module )?'(?P<module>[^']+)'"
    r"|module '?(?P<owner>[\w.]+)'?(?: from '.*')? has no attribute '?(?P<attribute>\w+)"
)
# A word of an error that is set off as a name: by quotes, a dot, a version or an underscore.
_MARKED = re.compile(r"['`\"]([\w-]+)|([\w-]+)(?:\.\w|[<>=])|(?:for|of) ([\w-]+)|(\w+[-_][\w-]+)")
_PATH = re.compile(r"\S*[\\/]\S*")
_NO_MEMORY = re.compile(
    r"MemoryError|out of memory|cannot allocate memory|bad_alloc|memory allocation"
    r"|CU(BLAS|DNN)_STATUS_\w*ALLOC(ATION)?_FAILED|Allocation on device"
    r"|failed to map segment|cannot map zero-fill|can't start new thread|pthread_create"
    r"|paging file|not enough memory|WinError (8|14|1450|1455)\]|0xC000012D|0xC0000017",
    re.IGNORECASE,
)
_NO_MEMORY_ON_WINDOWS = {0xC000012D, 0xC0000017}
# Under a cap below this, libraries crash in many ways that do not mention memory.
TIGHT_CAP_BYTES = 16 * 2**30
NO_GPU = re.compile(r"not compiled with CUDA|no NVIDIA driver|No (?:CUDA|HIP) GPUs are available")
# How Windows refuses a sound file: by Smart App Control or another policy, or by its virus scanner.
# A DLL's error has only the words, in Windows' own language.
_BLOCKING_ERRORS = (225, 577, 1260, 4551, 4556, 4557, 4558, 4559)
BLOCKED = (
    rf"WinError ({'|'.join(map(str, _BLOCKING_ERRORS))})\]|0xC0E9000\d|Application Control policy"
)
if sys.platform == "win32":
    BLOCKED += "".join(f"|{re.escape(ctypes.FormatError(x)[:40])}" for x in _BLOCKING_ERRORS)


class Frame(NamedTuple):
    """One line of a traceback."""

    file: str
    line: int
    function: str

    @property
    def source(self) -> str:
        """The text of that line, which is empty where the file cannot be read."""
        return linecache.getline(self.file, self.line).strip()


class Link(NamedTuple):
    """One exception in a chain of causes, with what it passed through, the outermost first."""

    error: BaseException
    frames: tuple[Frame, ...]
    modules: tuple[str, ...]  # the dotted name for each frame


@dataclass(frozen=True)
class Trace:
    """A failed import as plain data, which last-start.json stores."""

    subject: str  # the pack or file that ComfyUI was loading; empty where ComfyUI itself ended
    error: Text  # the one that the others in its chain only reword
    frames: tuple[Frame, ...] = ()  # the outermost first
    module: str = ""  # the one that is missing, or that lacks `name`
    name: str = ""
    # Where each module came from that the error mentions, or that its line imports.
    places: Mapping[str, str] = field(default_factory=dict)

    @property
    def is_crash(self) -> bool:
        """Whether the import ended its process, so that the error is in our own words."""
        return not isinstance(self.error, str)

    def involves(self, package: str) -> bool:
        """Tells whether the import asked for this package, or failed inside it."""
        is_inside = any(package in Path(frame.file).parts for frame in self.frames)
        return is_inside or self.module.partition(".")[0] == package

    @classmethod
    def read(cls, data: Mapping[str, Any]) -> Trace:
        """Makes one from its JSON form."""
        error = data["error"] if isinstance(data["error"], Message) else str(data["error"])
        frames = tuple(Frame(str(f), int(line), str(name)) for f, line, name in data["frames"])
        places = {name: str(place) for name, place in data["places"].items()}
        return cls(
            str(data["subject"]), error, frames, str(data["module"]), str(data["name"]), places
        )


def chain(error: BaseException) -> list[Link]:
    """Lists an error and those behind it, the latest first. A chain that loops ends at the loop."""
    links: list[Link] = []
    current: BaseException | None = error
    while current is not None and not any(current is link.error for link in links):
        walked = list(traceback.walk_tb(current.__traceback__))
        frames = (Frame(f.f_code.co_filename, line or 0, f.f_code.co_name) for f, line in walked)
        modules = (str(frame.f_globals.get("__name__")) for frame, _ in walked)
        links.append(Link(current, tuple(frames), tuple(modules)))
        current = current.__cause__ or current.__context__
    return links


def mentions_attention(text: str) -> list[str]:
    """Returns the words of an error that speak of attention. A path does not count."""
    return [found[0] for found in ATTENTION_WORDS.finditer(_PATH.sub("", text))]


def _is_planted(module: object) -> bool:
    facts = getattr(module, "__dict__", None)
    if not isinstance(facts, dict) or isinstance(facts.get("__file__"), str):
        return False
    is_folder = type(facts.get("__path__")).__name__ == "_NamespacePath"
    return not is_folder and getattr(facts.get("__spec__"), "origin", None) is None


def place_of(name: str) -> str | None:
    """Returns the folder or file of a top-level module, without importing anything."""
    if _is_planted(module := sys.modules.get(name)):
        return PLANTED
    spec = getattr(module, "__dict__", {}).get("__spec__")
    with contextlib.suppress(Exception):
        if spec := spec or importlib.machinery.PathFinder.find_spec(name):
            place = str(next(iter(spec.submodule_search_locations or ()), spec.origin))
            return os.path.abspath(place) if os.path.exists(place) else None
    return None


def _rewords(outer: Link, inner: BaseException) -> bool:
    """Tells whether an error only restates the one behind it, as a second try's does not."""
    if outer.error.__cause__:
        return not isinstance(inner, StopIteration)
    is_raised = bool(outer.frames) and outer.frames[-1].source.startswith("raise")
    is_deliberate = is_raised or isinstance(outer.error, SystemExit)
    return is_deliberate and isinstance(inner, ImportError | OSError)


def _root(links: Sequence[Link]) -> tuple[BaseException, list[Frame]]:
    """Returns the error that the later ones only reword, and the frames that lead to it."""
    error, frames = links[0].error, list(links[0].frames)
    for outer, inner in pairwise(links):
        if not _rewords(outer, inner.error):
            break
        error, frames = inner.error, [*frames, *inner.frames]
    # These two name the file at fault, which never got as far as running.
    file = getattr(error, "filename" if isinstance(error, SyntaxError) else "path", None)
    if isinstance(file, str) and (isinstance(error, SyntaxError) or file.endswith((".pyd", ".so"))):
        frames.append(Frame(file, getattr(error, "lineno", None) or 0, MODULE_LEVEL))
    return error, frames


def _is_a_packs_own(frames: Sequence[Frame], subject: str) -> bool:
    """Tells whether the error came of a pack's own statement, and not of an import that it made."""
    pack = subject if os.path.isdir(subject) else "custom_nodes"
    last = max((n for n, frame in enumerate(frames) if pack in frame.file), default=None)
    if last is None or _IMPORT.match(frames[last].source):
        return False
    return not any(frame.function == MODULE_LEVEL for frame in frames[last + 1 :])


def analyze(error: BaseException, subject: str = "", before: Sequence[Frame] = ()) -> Trace:
    """Describes an import that has just failed. `before` are frames that lead up to its own."""
    error, frames = _root(chain(error))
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
    statement = _IMPORT.match(frames[-1].source) if frames else None
    marked = map("".join, _MARKED.findall(_PATH.sub("", text)))
    mentioned = [module, *marked, *mentions_attention(text), statement[1] if statement else ""]
    tops = dict.fromkeys(each.partition(".")[0].replace("-", "_") for each in mentioned if each)
    places = {top: place for top in tops if (place := place_of(top))}
    # What a pack's own code raises may hold a key, and a report gets shared.
    is_quotable = module or isinstance(error, ImportError | SyntaxError)
    if not is_quotable and _is_a_packs_own(frames, subject):
        kept = [*mentions_attention(text), *NO_GPU.findall(text)]
        text = " ".join(f"...{words}..." for words in kept)
    said = f"{type(error).__name__}: {text}" if text else type(error).__name__
    return Trace(subject, said, tuple(frames), module, name, places)


def _analyze_crash(outcome: process.Outcome) -> Trace:
    """Describes an import that ended its process, from the stack that faulthandler printed."""
    stack = outcome.output.rpartition("(most recent call first):")[2].partition("\n\n")[0]
    found = re.findall(r'^ *File "([^<].*)", line (\d+) in (\S+)', stack, re.M)
    # It writes letters outside ASCII as escapes.
    escape = re.compile(r"\\(?:x(?=[89a-f])[0-9a-f]{2}|u[0-9a-f]{4})")
    frames = (
        Frame(escape.sub(lambda m: chr(int(m[0][2:], 16)), file), int(line), function)
        for file, line, function in reversed(found)
    )
    others = tuple(frame for frame in frames if not Path(frame.file).is_relative_to(PACK))
    return Trace("", outcome.said_of("Python"), others)


def _memory_is_capped() -> bool:
    if sys.platform == "win32":
        return False
    import resource

    limits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    return any(0 <= limit < TIGHT_CAP_BYTES for limit in limits)


def mentions_oom(text: str) -> bool:
    """Tells whether an error or a tool's output speaks of a lack of memory."""
    return bool(_NO_MEMORY.search(text))


def is_blocked(error: Text) -> bool:
    """Tells whether Windows refused to load or start a file."""
    return bool(re.search(BLOCKED, str(error)))


def ran_out(outcome: process.Outcome, error: Text, tool_status: int | None = None) -> bool:
    """Tells whether a child process, or a tool that it ran, failed for want of memory or time."""
    printed = error if isinstance(error, str) else ""  # our own messages say nothing of memory
    statuses = {status & 0xFFFFFFFF for status in (outcome.status, tool_status) if status}
    return bool(
        outcome.timed_out
        or outcome.killed
        or statuses & _NO_MEMORY_ON_WINDOWS
        or mentions_oom(f"{printed}\n{outcome.output}")
        or (not outcome.ok and _memory_is_capped())
    )


class Attempt(NamedTuple):
    """What came of running some steps in a child process."""

    values: list[Any]  # of the steps that passed
    trace: Trace | None = None  # of the next, which raised or ended the process
    ran_out: bool = False  # of memory or time, so the failure says nothing about the install
    printed: str = ""
    tool_status: int | None = None  # where a tool's failure was what it raised


def attempt(
    steps: Sequence[partial[Any]], time_limit: float, environment: Mapping[str, str] | None = None
) -> Attempt:
    """Runs functions of the doctor's in a child, until one fails. A bad DLL ends only the child."""
    named = [(x.func.__module__.rpartition(".")[2], x.func.__name__, x.args) for x in steps]
    outcome = process.run_job("probe", {"steps": named}, time_limit, environment)
    values = [answer["value"] for answer in outcome.answers if "value" in answer]
    if len(values) == len(steps):
        return Attempt(values)
    failure = next(iter(outcome.answers[len(values) :]), {})
    trace = Trace.read(failure["trace"]) if failure else _analyze_crash(outcome)
    printed, status = outcome.output.partition("Fatal Python error")[0], failure.get("status")
    return Attempt(values, trace, ran_out(outcome, trace.error, status), printed.strip(), status)


def main(job: dict[str, Any]) -> None:
    """Runs the steps of `attempt` in the child, and answers for each."""
    faulthandler.enable(all_threads=False)
    for module, name, arguments in job["steps"]:
        try:
            value: Any = getattr(importlib.import_module(f".{module}", __package__), name)(
                *arguments
            )
        except (Exception, SystemExit) as error:
            status = getattr(error, "returncode", None)
            process.answer({"trace": asdict(analyze(error)), "status": status})
            break  # what a failed import leaves behind would mislead about the next
        process.answer({"value": value})
    print(end="", flush=True)
    os._exit(0)  # the threads that libraries started would hold it up
