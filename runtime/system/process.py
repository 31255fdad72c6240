"""Runs tools and child Pythons so that none can hang, crash or open a dialog over the caller."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import faulthandler
import gc
import importlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ...messages.message import Message, as_json, from_json, say
from .paths import PACK

JOB_FLAG = "--job"
OUTPUT_BYTES = 16 * 1024
# The module whose main() does each job.
_JOBS = {
    "self-test": "..guards.self_test",
    "tiles": "..routing.autotune.tiles",
    "backends": "..reporting.live_report",
    "probe": "..doctor.tracebacks",
}
WINDOWS_STATUS = {
    0xC0000005: say("process.access_violation"),
    0xC000001D: say("process.illegal_instruction"),
    0xC0000022: say("process.access_denied"),
    0xC000007B: say("process.bad_image"),
    0xC00000FD: say("process.stack_overflow"),
    0xC0000135: say("process.dll_missing"),
    0xC0000139: say("process.dll_version"),
    0xC0000142: say("process.dll_failed"),
    0xC0000374: say("process.heap_corruption"),
    0xC0000409: say("process.aborted"),
}
_NO_ERROR_DIALOGS = 0x8003
POLL_SECONDS = 0.05
ALLOCATIONS_BETWEEN_COLLECTIONS = 200_000


@dataclass(frozen=True)
class Outcome:
    """How a child process ended, with the end of its output and a job's answers."""

    ok: bool
    ending: Message  # completes "the process ..."
    output: str = ""
    answers: list[dict[str, Any]] = field(default_factory=list)
    timed_out: bool = False
    status: int | None = None

    @property
    def killed(self) -> bool:
        """Whether it was ended from outside, as when the system runs out of memory."""
        return self.status in (-9, -15)

    def said_of(self, program: str) -> Message:
        """Says how the program of this name ended."""
        return say("process.ended", program=program, ending=self.ending)


def describe_exit(code: int) -> Message:
    """Explains an exit status, a signal or one of Windows' error codes."""
    status = code & 0xFFFFFFFF
    if -signal.NSIG < code < 0:
        return say("process.signal", number=-code, name=signal.strsignal(-code))
    if status >= 0xC0000000:
        meaning = WINDOWS_STATUS.get(status, say("process.windows_error"))
        return say("process.windows_status", status=status, hex=f"{status:08X}", meaning=meaning)
    return say("process.status", status=code)


def short_path(path: str) -> str:
    """Returns Windows' 8.3 spelling of an existing path, where the disk keeps one."""
    if sys.platform != "win32":
        return path
    short = ctypes.create_unicode_buffer(32768)
    ctypes.windll.kernel32.GetShortPathNameW(path, short, len(short))
    return short.value or path


def for_a_variable(path: str) -> str:
    """Spells a path in ASCII if it can: from 3.5, Triton on Windows fails on other letters."""
    return path if path.isascii() else short_path(path)


@contextlib.contextmanager
def _quiet_start() -> Iterator[dict[str, Any]]:
    """A program with a missing DLL would otherwise wait behind a message box."""
    if sys.platform == "win32":
        before = ctypes.windll.kernel32.SetErrorMode(_NO_ERROR_DIALOGS)
        try:
            yield {"creationflags": subprocess.CREATE_NO_WINDOW}
        finally:
            ctypes.windll.kernel32.SetErrorMode(before)
    else:
        yield {"start_new_session": True}


def _kill(child: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(OSError):
        if sys.platform == "win32":
            child.kill()
        else:
            os.killpg(child.pid, signal.SIGKILL)
    with contextlib.suppress(subprocess.TimeoutExpired):
        child.wait(5)


class Stop(Exception):
    """Raised by a job's listener to end the job."""


def _wait(child: subprocess.Popen[bytes], time_limit: float, progressed: Callable[[], bool]) -> int:
    deadline = time.monotonic() + time_limit
    while True:
        with contextlib.suppress(subprocess.TimeoutExpired):
            return child.wait(POLL_SECONDS)
        if progressed():
            deadline = time.monotonic() + time_limit
        elif time.monotonic() > deadline:
            raise TimeoutError


def run_tool(
    command: Sequence[str | Path],
    time_limit: float,
    extra_env: Mapping[str, str] | None = None,
    progressed: Callable[[], bool] = bool,
) -> Outcome:
    """Runs a program, under a time limit that starts anew whenever `progressed` says yes."""
    # A file, not a pipe: a grandchild that keeps a pipe open would outlast the time limit.
    with tempfile.TemporaryFile() as output:
        try:
            with _quiet_start() as options:
                child = subprocess.Popen(
                    command,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=subprocess.STDOUT,
                    env={**os.environ, **(extra_env or {})},
                    **options,
                )
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", error)
            return Outcome(False, say("process.not_started", cause=cause))
        code, timed_out = None, False
        try:
            ending = describe_exit(code := _wait(child, time_limit, progressed))
        except TimeoutError:
            ending, timed_out = say("process.timed_out", seconds=f"{time_limit:g}"), True
        except Stop:
            ending = say("process.stopped")
        finally:
            if child.poll() is None:
                _kill(child)
        output.seek(max(0, output.seek(0, os.SEEK_END) - OUTPUT_BYTES))
        text = output.read().decode(errors="replace").replace("\r\n", "\n").strip()
    return Outcome(code == 0, ending, text, timed_out=timed_out, status=code)


def run_job(
    name: str,
    job: Mapping[str, Any],
    time_limit: float,
    extra_env: Mapping[str, str] | None = None,
    listener: Callable[[list[dict[str, Any]]], object] = len,
) -> Outcome:
    """Runs one of the pack's jobs in a Python that imports what this one would.

    The time limit is for each answer. `listener` is given the new answers, if any, as it runs.
    """
    answers: list[dict[str, Any]] = []
    with tempfile.TemporaryDirectory(prefix="ar", ignore_cleanup_errors=True) as folder:
        order = Path(folder, "order.json")

        def read_answers() -> bool:
            fresh = []
            with contextlib.suppress(OSError, ValueError):
                lines = order.with_name("answers").read_text().split("\n")[len(answers) : -1]
                fresh = [json.loads(line, object_hook=from_json) for line in lines]
            answers.extend(fresh)
            listener(fresh)
            return bool(fresh)

        paths = [os.path.abspath(entry) for entry in sys.path]
        content = {"name": name, "job": job, "path": paths, "limit": time_limit}
        order.write_text(json.dumps(content, default=as_json))
        environment = {"ATTENTION_ROUTER": "off", "PYTHONIOENCODING": "utf-8"}
        environment |= {key: for_a_variable(value) for key, value in (extra_env or {}).items()}
        python = [sys.executable, "-s"] if sys.flags.no_user_site else [sys.executable]
        command: list[str | Path] = [*python, PACK, JOB_FLAG, order]
        outcome = run_tool(command, time_limit, environment, read_answers)
        with contextlib.suppress(Stop):
            read_answers()
    return replace(outcome, answers=answers)


_serving: tuple[Path, float] | None = None  # in a child: its file of answers, and its time limit


def _end_if_hung(time_limit: float) -> None:
    """Should the parent be killed, a hung job must not keep the GPU for ever."""
    faulthandler.dump_traceback_later(time_limit + 10, exit=True)


def answer(content: Mapping[str, Any]) -> None:
    """Sends a job's answer to the parent, which gets it even if the job then crashes."""
    assert _serving is not None, "answer() is for child processes"
    with _serving[0].open("a") as file:
        file.write(json.dumps(content, default=as_json) + "\n")
    _end_if_hung(_serving[1])


def serve_job(order_file: str) -> None:
    """Runs the job that a parent has ordered. It is the child's entry point."""
    global _serving
    order = json.loads(Path(order_file).read_text(), object_hook=from_json)
    _serving = Path(order_file).with_name("answers"), order["limit"]
    sys.path[:] = order["path"]
    _end_if_hung(order["limit"])
    with reduced_gc():
        importlib.import_module(_JOBS[order["name"]], __package__).main(order["job"])


@contextlib.contextmanager
def reduced_gc() -> Iterator[None]:
    """Collects garbage less often, which saves a third of a short process's time with torch.

    It is for the pack's own processes only: ComfyUI counts on its collections to free models.
    """
    before = gc.get_threshold()
    gc.set_threshold(ALLOCATIONS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)  # which skips the collections at exit
    try:
        yield
    finally:
        gc.set_threshold(*before)
