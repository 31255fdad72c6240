"""Learns from ComfyUI's log which packs fail to load, and stores that in last-start.json.

ComfyUI logs a pack's error from inside its `except` block, so a filter on the log can still see the
exception. Nothing of ComfyUI's is patched, and the doctor never has to run a pack itself.
"""

from __future__ import annotations

import contextlib
import json
import logging
import os
import re
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path

from ...messages.message import as_json
from ..comfy import host
from ..system import paths, storage
from ..system.settings import is_switched_off
from ..system.storage import Home
from . import tracebacks
from .tracebacks import Trace

FILE, MOST_BYTES = "last-start.json", 4 * 2**20
_FAILED = re.compile(host.FAILED_PACK_LINE)
# After the last pack, ComfyUI logs a heading, a row for each pack and an empty line.
_ROW = re.compile(r" *[\d.]+ seconds(?: \(.+?\))?: (.+)")


@dataclass
class Record:
    """What one start of ComfyUI showed."""

    comfyui: str = ""
    prefix: str = sys.prefix
    executable: str = sys.executable
    provides_flash: bool = False
    own_frontend: bool = False  # it was given a folder of one, and so needs no package
    time: float = 0.0
    loading: str = ""  # in older records, the pack that it never finished, and so is tried anew
    tried: list[str] = field(default_factory=list)  # the packs that it got through
    traces: dict[str, Trace] = field(default_factory=dict)  # by subject
    planters: dict[str, str] = field(default_factory=dict)  # the pack that planted each module

    def save(self, folder: Path) -> None:
        """Writes the file without a lock or a flush, since a damaged one is only ignored."""
        self.time = time.time()
        content = json.dumps({"format": storage.FORMAT, **asdict(self)}, default=as_json)
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            (folder / FILE).write_text(content)

    def is_of_this_python(self) -> bool:
        """Tells whether ComfyUI was started with the packages that this process sees."""
        ours, its = (os.path.normcase(os.path.realpath(x)) for x in (sys.prefix, self.prefix))
        return ours == its


class Listener(logging.Filter):
    """Fills a record from ComfyUI's log. It lets every line through as it is, and never raises."""

    def __init__(self, record: Record, on_change: Callable[[], object]) -> None:
        super().__init__()
        self.record, self._on_change = record, on_change
        self._is_in_table = False
        self.is_over = False  # a log that is quiet or reworded never gets there

    def filter(self, record: logging.LogRecord) -> bool:
        """Reads one line of the log, until the packs have loaded."""
        if not self.is_over:
            with contextlib.suppress(Exception):
                self._read(record.getMessage())
        return True

    def _read(self, line: str) -> None:
        if (failed := _FAILED.match(line)) and (error := sys.exc_info()[1]):
            subject = os.path.abspath(next(filter(None, failed.groups())))
            self.record.traces[subject] = tracebacks.analyze(error, subject)
            self._on_change()
        elif line.lstrip().startswith(host.PACK_TABLE_HEADING):
            self._is_in_table = True
        elif self._is_in_table and (row := _ROW.fullmatch(line)):
            self.record.tried.append(os.path.abspath(row[1]))
        elif self._is_in_table and not line:
            self.is_over = True
            self._on_change()


def current() -> Listener | None:
    """Returns the listener of this process, if it is a ComfyUI."""
    return next((each for each in logging.root.filters if isinstance(each, Listener)), None)


def listen(provides_flash: bool) -> None:
    """Starts the record of this start. It must be called before ComfyUI loads any pack."""
    if not (comfyui := paths.comfyui_root()) or is_switched_off() or current():
        return
    own_frontend = bool(host.flag(host.OWN_FRONTEND))
    record = Record(str(comfyui), provides_flash=provides_flash, own_frontend=own_frontend)
    save = partial(record.save, Home().folder)
    logging.root.addFilter(Listener(record, save))
    save()


def stored() -> Record | None:
    """Reads the record of ComfyUI's last start, unless there is none or it is damaged."""
    try:
        data = storage.read_object(Home(read_only=True).folder / FILE, MOST_BYTES)
        data.setdefault("own_frontend", False)
        last = Record(**{name: type(usual)(data[name]) for name, usual in vars(Record()).items()})
        last.tried = list(map(str, last.tried))
        last.traces = {subject: Trace.read(each) for subject, each in data["traces"].items()}
        return last
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError):
        return None
