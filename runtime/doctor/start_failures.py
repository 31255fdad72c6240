"""Gathers the failures of ComfyUI's start: from its log, from last-start.json, or by a dry run.

ComfyUI logs a pack's error from inside its `except` block, so a filter on the log can still see the
exception, and nothing of ComfyUI's is patched.

The dry run starts ComfyUI in a child process and a scratch folder, with no pack and no server. It
then tries the imports that it reads in each pack's source, since running a pack could start pip.
"""

from __future__ import annotations

import ast
import contextlib
import importlib.machinery
import json
import logging
import os
import re
import runpy
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from ...messages.message import Text, as_json
from ..comfy import host
from ..system import paths, storage
from ..system.findings import progress
from ..system.paths import PACK
from ..system.settings import SettingsFile, is_switched_off
from ..system.storage import Home
from . import tracebacks
from .tracebacks import MODULE_LEVEL, Frame, Trace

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


TIME_LIMIT = 240.0
SECONDS_TO_BEGIN_A_PACK = 120.0  # from the start, after which the rest go untried
FLAGS = ("--quick-test-for-ci", "--disable-all-custom-nodes", "--database-url=sqlite:///:memory:")
WRONG_FLAGS = "SystemExit: 2"  # how argparse ends
FLASH = "flash_attn"
PRESTARTUP = "prestartup_script.py"
PLANTS_FLASH = re.compile(
    rb"""^[^#\n]*sys\.modules(\[|\.setdefault\().flash_attn.(\]\s*=|,)""", re.M
)
_SUPPLIES_ITSELF = re.compile(rb"""sys\.(path|modules)|["' ]pip["' ]|addsitedir""")


@dataclass(frozen=True)
class Startup:
    """All that is known of how ComfyUI and its packs load."""

    traces: tuple[Trace, ...] = ()
    packs: tuple[str, ...] = ()
    planters: Mapping[str, str] = field(default_factory=dict)
    provides_flash: bool = False
    foreseen: tuple[str, ...] = ()  # packs that are judged by their imports, and were not run
    other_python: str = ""  # the one that last started ComfyUI, if not this one
    cut_short: Text = ""  # why the dry run says nothing
    starts_alone: bool = False  # in the dry run, with no pack and none of the user's flags
    is_unheard: bool = False  # ComfyUI is running, and its log did not tell of the packs

    def pack_of(self, path: str | Path) -> str:
        """Returns the folder of the pack that holds a path, or nothing."""
        return next((pack for pack in self.packs if Path(path).is_relative_to(pack)), "")

    def planter_of(self, module: str) -> str:
        """Returns the pack that put an empty module in place of a missing one, if it is seen."""
        if module in self.planters or module != FLASH:
            return str(self.planters.get(module, ""))
        for pack in self.packs:
            for file in (Path(pack), *Path(pack).rglob("*.py")):
                with contextlib.suppress(OSError):
                    if PLANTS_FLASH.search(file.read_bytes()):
                        return pack
        return ""


class _PackImports:
    """Makes the imports that it reads in a pack's source, without running the pack."""

    def __init__(self, pack: Path, provides_flash: bool) -> None:
        self._pack, self._provides_flash, self._seen = pack, provides_flash, set[Path]()
        self._supplies_itself = False  # it may install a package, or have a copy
        self.statement: list[Frame] = []  # the latest, with which a failure's trace starts

    def follow(self, file: Path) -> None:
        """Makes the imports that nothing guards: any under `try` or `if` may be optional."""
        if file in self._seen:
            return
        self._seen.add(file)
        source = file.read_bytes()
        self._supplies_itself |= bool(_SUPPLIES_ITSELF.search(source))
        if PLANTS_FLASH.search(source) and not self._provides_flash:
            _plant_flash()
        for node in ast.parse(source, str(file)).body:
            self.statement = [Frame(str(file), node.lineno, MODULE_LEVEL)]
            if isinstance(node, ast.Import):
                for alias in node.names:
                    self._import(alias.name, [])
            elif isinstance(node, ast.ImportFrom) and node.level:
                self._follow_relative(file, node)
            elif isinstance(node, ast.ImportFrom):
                self._import(str(node.module), [x.name for x in node.names if x.name != "*"])

    def _follow_relative(self, file: Path, node: ast.ImportFrom) -> None:
        parts = (node.module or "").split(".")
        base = Path(os.path.normpath(file.joinpath(*[".."] * node.level)))
        modules = [base.joinpath(*parts[: n + 1]) for n in range(len(parts))]
        for module in (*modules, *(modules[-1] / alias.name for alias in node.names)):
            for source in (module / "__init__.py", Path(f"{module}.py")):
                if os.path.isfile(source):
                    self.follow(source)

    def _is_supplied(self, top: str) -> bool:
        """Tells whether a real start may get this module from a pack, the router's included."""
        place = tracebacks.place_of(top)  # an editable install may lead into a pack
        if "custom_nodes" in Path(place or top).parts or (top == FLASH and self._provides_flash):
            return True
        patterns = (f"{'*/' * depth}{top}{end}" for depth in range(3) for end in ("", ".py"))
        copies = (copy for pattern in patterns for copy in self._pack.glob(pattern))
        return self._supplies_itself and (place is None or any(copies))

    def _import(self, module: str, names: list[str]) -> None:
        if self._is_supplied(module.partition(".")[0]):
            return
        imported = __import__(module, fromlist=names)
        for name in names:
            if not hasattr(imported, name) and f"{module}.{name}" not in sys.modules:
                raise ImportError(f"cannot import name {name!r} from {module!r}")


def _start(comfyui: str, scratch: str, flags: list[str]) -> list[dict[str, Any]]:
    """Runs ComfyUI's main.py as far as its server, and gives the failures of its own nodes."""
    logging.root.addFilter(Listener(own_nodes := Record(), bool))
    sys.path.insert(0, comfyui)
    sys.argv[:] = [os.path.join(comfyui, "main.py"), *FLAGS, "--base-directory", scratch, *flags]
    os.chdir(scratch)
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    except SystemExit as ending:
        if ending.code:
            raise
    sys.path.insert(0, os.path.join(comfyui, "comfy"))  # as it does for packs
    return list(map(asdict, own_nodes.traces.values()))


def _plant_flash() -> None:
    try:
        __import__(FLASH)
    except (ImportError, OSError):
        sys.modules[FLASH] = stub = ModuleType(FLASH)
        functions = dict.fromkeys(("flash_attn_func", "flash_attn_varlen_func"))
        vars(stub).update(functions, __spec__=importlib.machinery.ModuleSpec(FLASH, None))


def _try_imports(pack: str, provides_flash: bool, deadline: float) -> list[dict[str, Any]]:
    """Gives the failure of a pack's imports, if there is time to try them and one fails."""
    imports = _PackImports(path := Path(pack), provides_flash)
    try:
        if time.time() < deadline:
            imports.follow(path if path.is_file() else path / "__init__.py")
    except (Exception, SystemExit) as error:
        return [asdict(tracebacks.analyze(error, pack, imports.statement))]
    return []


def _dry_run(comfyui: Path, planned: Startup, on_gpu: bool, own_frontend: bool) -> Startup:
    progress.debug("Starting ComfyUI without its packs, in a scratch folder.")
    deadline = time.time() + SECONDS_TO_BEGIN_A_PACK
    packs = [partial(_try_imports, x, planned.provides_flash, deadline) for x in planned.foreseen]
    with tempfile.TemporaryDirectory(prefix="ar", ignore_cleanup_errors=True) as scratch:
        for name in ("custom_nodes", "user"):
            os.mkdir(os.path.join(scratch, name))
        flags = [] if on_gpu else ["--cpu"]
        if own_frontend:
            flags += ["--front-end-root", scratch]
        start = partial(_start, str(comfyui), scratch, flags)
        done = tracebacks.attempt([start, *packs], TIME_LIMIT, {"HF_HUB_OFFLINE": "1"})
    traces = [*planned.traces, *(Trace.read(each) for value in done.values for each in value)]
    cut_short: Text = ""
    if last := done.trace:
        if last.error != WRONG_FLAGS and not (last.is_crash and done.ran_out):
            traces.append(replace(last, subject=("", *planned.foreseen)[len(done.values)]))
        elif not done.values:
            cut_short = last.error if last.is_crash else done.printed[-500:]
    latest = tuple({each.subject: each for each in traces}.values())
    return replace(planned, traces=latest, cut_short=cut_short, starts_alone=bool(done.values))


def _packs(comfyui: Path, last: Record) -> list[str]:
    """Lists the packs in ComfyUI's order, which decides who meets a planted module."""
    own = [PACK.parent] if PACK.parent.name == "custom_nodes" else [comfyui / "custom_nodes"]
    spelt = [*own, *(Path(pack).parent for pack in last.tried)]  # the record's spelling wins
    folders = {folder.resolve(): folder for folder in spelt}.values()
    found = (path for folder in folders if folder.is_dir() for path in folder.iterdir())
    return [
        str(path)
        for path in found
        if (path.is_dir() or path.suffix == ".py")
        and not path.name.endswith((".disabled", "__pycache__"))
        and path.resolve() != PACK.resolve()
    ]


def _has_changed(paths: Iterable[str | Path], last: Record) -> bool:
    try:
        return any(os.stat(path).st_mtime > last.time for path in paths)
    except (OSError, ValueError):
        return True


def _still_holds(subject: str, last: Record) -> bool:
    failure = last.traces.get(subject, Trace(subject, ""))
    files = [frame.file for frame in failure.frames if os.path.isabs(frame.file)]
    places = [place for place in failure.places.values() if os.path.isabs(place)]
    own = [*Path(subject).glob("*.py")] if subject else []
    return not _has_changed([*files, *own], last) and all(map(os.path.exists, places))


def _from_outside(comfyui: Path, on_gpu: bool) -> Startup:
    """Takes from the record what nothing has changed since, and leaves the rest to a dry run."""
    last, other_python = stored() or Record(), ""
    if not last.is_of_this_python():
        last, other_python = Record(), last.executable if os.path.isfile(last.executable) else ""
    provides_flash = SettingsFile(Home(read_only=True)).peek().provide_flash_attn
    packs, own_frontend = _packs(comfyui, last), last.own_frontend
    # A folder's time changes whenever pip adds to it or takes from it.
    around = [entry for entry in sys.path if entry.endswith("-packages") and os.path.isdir(entry)]
    around += [str(path) for path in comfyui.glob("*.py")]
    is_current = last.provides_flash == provides_flash and not _has_changed(around, last)
    if not is_current or not all(map(os.path.exists, last.tried)):
        last = Record()
    heard = {*last.tried, *last.traces}
    known = [pack for pack in packs if pack in heard and _still_holds(pack, last)]
    others = (subject for subject in last.traces if not subject or subject.endswith(PRESTARTUP))
    held = [*known, *(subject for subject in others if _still_holds(subject, last))]
    traces = tuple(failure for subject, failure in last.traces.items() if subject in held)
    foreseen = tuple(pack for pack in packs if pack not in known)
    planned = Startup(traces, tuple(packs), last.planters, provides_flash, foreseen, other_python)
    return _dry_run(comfyui, planned, on_gpu, own_frontend)


def gather(comfyui: Path | None, on_gpu: bool, can_start: bool) -> Startup:
    """Returns what this ComfyUI's log said or, outside ComfyUI, what a start would meet now."""
    if listener := current():
        own = listener.record
        packs = own.tried or (_packs(comfyui, own) if comfyui else [])
        return Startup(
            tuple(own.traces.values()),
            tuple(packs),
            provides_flash=own.provides_flash,
            is_unheard=not listener.is_over,
        )
    if not (comfyui and can_start):
        return Startup()
    if host.ARGUMENTS.find():
        return Startup(is_unheard=not is_switched_off())
    return _from_outside(comfyui, on_gpu)
