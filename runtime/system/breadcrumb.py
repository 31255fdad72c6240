"""Leaves a record of what this process is doing, which outlives an abort or a kill.

The record is mapped memory, which the system keeps when the process dies, so changing it does no
I/O. A close that the user asked for adds to the file's end, and that voids the record.
"""

from __future__ import annotations

import atexit
import ctypes
import faulthandler
import json
import mmap
import os
import signal
import sys
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, BinaryIO

from ...messages.message import as_json, from_json
from .storage import Home

FOLDER, SIZE = "running", 2**16
_NO_FILES = OSError, ValueError, NotImplementedError  # some drives can neither lock nor map


def _lock(record: Path) -> Any:
    """Returns the lock that a record's process holds for as long as it lives."""
    from filelock import FileLock  # the doctor must run without it

    return FileLock(record.with_suffix(".lock"), timeout=0)


def _remove(record: Path) -> None:
    with suppress(OSError):
        record.unlink()
        record.with_suffix(".lock").unlink()


def _void_on_close(file: BinaryIO, undo: ExitStack) -> None:
    """Adds to the file when the window closes or a signal asks for the end. Neither runs atexit."""
    if sys.platform == "win32":

        @ctypes.WINFUNCTYPE(ctypes.c_int, ctypes.c_uint)
        def on_console_event(_event: int) -> int:
            with suppress(*_NO_FILES):
                file.write(b"closed")
            return 0  # the next handler ends the process

        ctypes.windll.kernel32.SetConsoleCtrlHandler(on_console_event, True)
        undo.callback(ctypes.windll.kernel32.SetConsoleCtrlHandler, on_console_event, False)
    else:

        def unregister(number: int, handler: object) -> None:
            if signal.getsignal(number) == handler:  # or someone has replaced ours since
                faulthandler.unregister(number)

        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
            if (handler := signal.getsignal(number)) != signal.SIG_IGN:
                # Unlike a handler in Python, this one cannot keep a hung process from ending.
                faulthandler.register(number, file, all_threads=False, chain=True)
                undo.callback(unregister, number, handler)
        os.register_at_fork(after_in_child=undo.close)


class Breadcrumb:
    """This process's record. It is kept only between `open` and `close`."""

    def __init__(self, home: Home) -> None:
        self._home, self._folder = home, home.folder / FOLDER
        self._memory: mmap.mmap | None = None
        self._undo = ExitStack()

    def open(self) -> None:
        """Makes the file, unless the folder does not allow it."""
        record = self._folder / f"{uuid.uuid4().hex}.record"
        with suppress(*_NO_FILES), ExitStack() as undo:
            self._folder.mkdir(parents=True, exist_ok=True)
            undo.callback(_remove, record)
            undo.enter_context(_lock(record))
            file = undo.enter_context(record.open("xb+", buffering=0))
            file.write(bytes(SIZE))
            self._memory = undo.enter_context(mmap.mmap(file.fileno(), SIZE))
            file.seek(SIZE)
            listeners = undo.enter_context(ExitStack())
            _void_on_close(file, listeners)
            atexit.register(self.close)
            listeners.callback(atexit.unregister, self.close)
            self._undo = undo.pop_all()

    def close(self) -> None:
        """Removes the file."""
        self._undo.close()

    def leave(self, content: Mapping[str, Any]) -> None:
        """Replaces the record. An empty one says that the process is idle."""
        if self._memory is not None:
            text = json.dumps(content, default=as_json).encode() + b"\0"
            with suppress(IndexError, ValueError):  # it is too long, or the process is closing
                self._memory[: len(text)] = text

    def left_by_the_dead(self) -> Iterator[dict[str, Any]]:
        """Yields the records of processes that died at work, and removes all that have ended."""
        for record in self._folder.glob("*.record"):
            try:
                with _lock(record):
                    stored = record.read_bytes()
            except _NO_FILES:
                continue  # another ComfyUI shares the folder, and is running
            if not self._home.read_only:
                _remove(record)
            with suppress(ValueError, RecursionError):
                content = json.loads(stored.partition(b"\0")[0], object_hook=from_json)
                if len(stored) == SIZE and content and isinstance(content, dict):
                    yield content
