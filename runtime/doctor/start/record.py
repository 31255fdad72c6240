"""What ComfyUI's last start left on record, since the doctor never runs a pack itself."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import sys
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path

from ....messages.message import as_json
from ...system import storage
from ...system.home import Home
from .trace import Listener, Trace

FILE, MOST_BYTES = "last-start.json", 4 * 2**20


@dataclass
class Record:
    comfyui: str = ""
    prefix: str = sys.prefix
    executable: str = sys.executable
    provides_flash: bool = False
    own_frontend: bool = False  # it was given a folder of one, and so needs no package
    time: float = 0.0
    loading: str = ""  # the pack that it had begun, and not finished
    tried: list[str] = field(default_factory=list)  # the packs that it got through
    traces: dict[str, Trace] = field(default_factory=dict)  # by subject
    planters: dict[str, str] = field(default_factory=dict)  # the pack that planted each module

    def save(self, folder: Path) -> None:
        """Before each pack, so it is not flushed to the disk: a damaged one is only ignored."""
        self.time = time.time()
        content = json.dumps({"format": storage.FORMAT, **asdict(self)}, default=as_json)
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            (folder / FILE).write_text(content)

    def is_of_this_python(self) -> bool:
        ours, its = (os.path.normcase(os.path.realpath(x)) for x in (sys.prefix, self.prefix))
        return ours == its


class Recorder(Listener):
    def __init__(self, record: Record) -> None:
        super().__init__(lambda trace: record.traces.update({trace.subject: trace}))
        self.record = record


def of_this_process() -> Record | None:
    return next((each.record for each in logging.root.filters if isinstance(each, Recorder)), None)


def stored() -> Record | None:
    try:
        data = storage.read_object(Home(read_only=True).folder / FILE, MOST_BYTES)
        return Record(
            comfyui=str(data["comfyui"]),
            prefix=str(data["prefix"]),
            executable=str(data["executable"]),
            provides_flash=bool(data["provides_flash"]),
            own_frontend=bool(data.get("own_frontend")),
            time=float(data["time"]),
            loading=str(data["loading"]),
            tried=list(map(str, data["tried"])),
            traces={subject: Trace.read(each) for subject, each in data["traces"].items()},
            planters={name: str(pack) for name, pack in data["planters"].items()},
        )
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError):
        return None
