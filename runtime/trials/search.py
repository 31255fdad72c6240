"""One search of one workflow, and the folder in which the last few are kept."""

from __future__ import annotations

import platform
import shutil
import time
import uuid
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, Literal

import torch

from ...kernels import installed
from ...messages.message import Text, said_by, say
from ..comfy import host
from ..routing.router import Router
from ..system import storage
from ..system.findings import log
from ..system.settings import VERSION
from .frame_store import FrameStore
from .trial import Trial, Trials
from .workflow import Workflow

MOST_KEPT, MOST_BYTES = 20, 2 * 2**30  # of all searches together
MOST_RECORD_BYTES = 16 * 2**20
PACKAGES = "triton", "sageattention", "comfy_kitchen"
State = Literal["queued", "running", "finished", "cancelled", "failed"]
_STORED = "name", "started", "state", "renders", "machine", "settings", "saved"


def machine_of(router: Router) -> str:
    """Names the card and the software, on which every time depends."""
    card, comfyui = router.hardware.main_device(), f"ComfyUI {host.VERSION.find('?')}"
    parts = [card.name or card.kind, platform.system(), f"Attention Router {VERSION}", comfyui]
    packages = (f"{x} {installed.version(x)}" for x in PACKAGES if installed.location(x))
    return "; ".join([*parts, f"torch {torch.__version__}", *packages])


@dataclass(eq=False)
class Search:
    """A workflow with its trials, as far as they have come."""

    folder: Path  # empty until it is queued
    workflow: Workflow
    trials: Trials
    name: str
    machine: str
    settings: dict[str, Any]
    saved: dict[str, Any]  # the workflow as the page has it, which some nodes read
    outputs: list[Text]  # their labels
    notes: dict[Text, str]  # each with its severity
    started: float = field(default_factory=time.time)
    state: State = "queued"
    renders: int = 0  # prompts in which a sampler ran
    by_hand: list[str] = field(default_factory=list)  # the trials that were asked for, still to do
    is_automatic: bool = False
    is_cancelled: bool = False

    @property
    def id(self) -> str:
        return self.folder.name

    @property
    def is_over(self) -> bool:
        return self.state not in ("queued", "running")

    @property
    def frames(self) -> FrameStore:
        return FrameStore(self.folder, len(self.outputs))

    def end(self, state: State, reason: Text) -> None:
        """Leaves out the trials that have not been rendered."""
        for trial in self.trials.values():
            if trial.state in ("waiting", "running"):
                trial.leave_out(reason)
        self.by_hand, self.is_automatic, self.state = [], False, state

    def out_of_date(self, router: Router) -> Text:
        """Says why its times no longer hold on this machine, if they do not."""
        if self.machine != machine_of(router):
            return say("search.other_machine", machine=self.machine)
        now = asdict(router.settings_file.peek())
        changed = [name for name, value in self.settings.items() if now.get(name) != value]
        return say("search.other_settings", settings=changed) if changed else ""

    def save(self) -> None:
        """Writes the record, or notes why it will not survive a restart."""
        record = {name: getattr(self, name) for name in _STORED} | {
            "workflow": self.workflow.stored(),
            "trials": [asdict(each) for each in self.trials.values()],
            "outputs": self.outputs,
            "notes": list(self.notes.items()),
        }
        try:
            storage.write_object(self.folder / "search.json", record, MOST_RECORD_BYTES)
        except (OSError, storage.UnreadableFile) as error:
            cause = storage.cause(error) if isinstance(error, OSError) else said_by(error)
            self.notes[say("search.not_kept", cause=cause)] = "warning"

    @classmethod
    def load(cls, folder: Path) -> Search:
        """Reads a record. One that had not ended has failed."""
        record = storage.read_object(folder / "search.json", MOST_RECORD_BYTES)
        search = cls(
            folder,
            Workflow.from_stored(record["workflow"]),
            {each["name"]: Trial.from_stored(each) for each in record["trials"]},
            outputs=record["outputs"],
            notes=dict(record["notes"]),
            **{name: record[name] for name in _STORED},
        )
        if not search.is_over:
            search.notes[say("search.interrupted")] = "warning"
            search.end("failed", say("search.not_reached"))
        return search


def _size(folder: Path) -> int:
    total = 0
    for path in folder.rglob("*"):
        with suppress(OSError):  # another ComfyUI may be removing it
            total += path.stat().st_size if path.is_file() else 0
    return total


class Results:
    """The searches of this ComfyUI, and those that it found on disk, the oldest first."""

    def __init__(self, folder: Path) -> None:
        self._folder, self.searches = folder, list[Search]()
        for each in self._folders():
            try:
                self.searches.append(Search.load(each))
            except Exception as error:  # it may have been damaged in any way
                log.info("Attention Router: the result in %s cannot be read: %r", each, error)

    def _folders(self) -> list[Path]:
        """Lists every search's folder, the oldest first. A name begins with its time."""
        return sorted(self._folder.glob("????????T??????????-????????"))

    def new_folder(self) -> Path:
        """Makes the folder of a new search. Raises ValueError with the cause."""
        if sum(not each.is_over for each in self.searches) >= MOST_KEPT:
            raise ValueError(say("search.too_many", most=MOST_KEPT))
        moment = f"{datetime.now(timezone.utc):%Y%m%dT%H%M%S%f}"[:-2]
        folder = self._folder / f"{moment}-{uuid.uuid4().hex[:8]}"
        try:
            folder.mkdir(parents=True)
        except OSError as error:
            cause = storage.cause(error)
            raise ValueError(say("search.no_folder", folder=self._folder, cause=cause)) from error
        return folder

    def remove(self, folder: Path) -> None:
        """Forgets a search, and removes its files."""
        self.searches = [each for each in self.searches if each.folder != folder]
        shutil.rmtree(folder, ignore_errors=True)

    def trim(self) -> None:
        """Keeps to the bounds. The oldest lose their frames first, and keep their tables."""
        busy = {each.folder for each in self.searches if not each.is_over}
        for folder in set(self._folders()[:-MOST_KEPT]) - busy:
            self.remove(folder)
        excess = _size(self._folder) - MOST_BYTES
        for store in (FrameStore(each, 0) for each in self._folders() if each not in busy):
            for part in (store.lossless, store.shown):
                if excess > 0:
                    excess -= _size(part)
                    shutil.rmtree(part, ignore_errors=True)
