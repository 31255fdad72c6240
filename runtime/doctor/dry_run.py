"""Gathers the failures of ComfyUI's start: from this process, from the record, or by a dry run.

The dry run starts ComfyUI in a child process and a scratch folder, with no pack and no server. It
then tries the imports that it reads in each pack's source, since running a pack could start pip.
"""

from __future__ import annotations

import ast
import contextlib
import faulthandler
import importlib.machinery
import logging
import os
import re
import runpy
import sys
import tempfile
import time
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from ...messages.message import Text
from ..comfy import host
from ..system import process
from ..system.paths import PACK
from ..system.settings import SettingsFile, is_switched_off
from ..system.storage import Home
from . import startup_log, tracebacks
from .startup_log import Record
from .tracebacks import MODULE_LEVEL, Frame, Trace

TIME_LIMIT = 240.0
SECONDS_FOR_PACKS = 60.0
FLAGS = ("--quick-test-for-ci", "--disable-all-custom-nodes", "--database-url=sqlite:///:memory:")
WRONG_FLAGS = 2  # argparse's exit status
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

    def planter_of(self, module: str) -> str | None:
        """Returns the pack that put an empty module in place of a missing one, if it is seen."""
        if module in self.planters or module != FLASH:
            return self.planters.get(module)
        for pack in self.packs:
            for file in (Path(pack), *Path(pack).rglob("*.py")):
                with contextlib.suppress(OSError):
                    if PLANTS_FLASH.search(file.read_bytes()):
                        return pack
        return None


class _Import(NamedTuple):
    """One import that a pack makes as it loads."""

    frame: Frame
    module: str  # empty where the pack puts an empty flash_attn in place of a missing one
    names: tuple[str, ...] = ()
    may_be_absent: bool = False  # the pack may install it, or have a copy


class _SourceReader:
    """Follows a pack's source from file to file, without running it."""

    def __init__(self, pack: Path) -> None:
        self._pack, self._seen = pack, set[Path]()
        self._supplies_itself = False

    def _is_bundled(self, name: str) -> bool:
        places = (f"{'*/' * depth}{name}{end}" for depth in range(3) for end in ("", ".py"))
        return self._pack.is_dir() and any(any(self._pack.glob(place)) for place in places)

    def _relative(self, file: Path, node: ast.ImportFrom) -> Iterator[_Import]:
        parts = (node.module or "").split(".")
        base = Path(os.path.normpath(file.joinpath(*[".."] * node.level)))
        modules = [base.joinpath(*parts[: n + 1]) for n in range(len(parts))]
        for module in (*modules, *(modules[-1] / alias.name for alias in node.names)):
            for source in (module / "__init__.py", Path(f"{module}.py")):
                if os.path.isfile(source):
                    yield from self.read(source)

    def read(self, file: Path) -> Iterator[_Import]:
        """Lists the imports that nothing guards: any under `try` or `if` may be optional."""
        if file in self._seen:
            return
        self._seen.add(file)
        source = file.read_bytes()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            statements = ast.parse(source, str(file)).body
        self._supplies_itself |= bool(_SUPPLIES_ITSELF.search(source))
        if PLANTS_FLASH.search(source):
            yield _Import(Frame(str(file), 0, MODULE_LEVEL), "")
        for node in statements:
            wanted: list[tuple[str, tuple[str, ...]]] = []
            if isinstance(node, ast.Import):
                wanted = [(alias.name, ()) for alias in node.names]
            elif isinstance(node, ast.ImportFrom) and node.level:
                yield from self._relative(file, node)
            elif isinstance(node, ast.ImportFrom):
                wanted = [(str(node.module), tuple(x.name for x in node.names if x.name != "*"))]
            for module, names in wanted:
                if not (self._supplies_itself and self._is_bundled(module.partition(".")[0])):
                    frame = Frame(str(file), node.lineno, MODULE_LEVEL)
                    yield _Import(frame, module, names, self._supplies_itself)


def _start(job: dict[str, Any]) -> bool:
    """Runs ComfyUI's main.py, and tells whether it got as far as starting its server."""
    sys.path.insert(0, job["comfyui"])
    sys.argv[:] = [os.path.join(job["comfyui"], "main.py"), *job["flags"]]
    os.chdir(job["scratch"])
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    except BaseException as error:
        status = error.code if isinstance(error, SystemExit) else 1
        if status and status != WRONG_FLAGS:
            _tell(tracebacks.analyze(error))
        return not status
    return True


def _tell(*failures: Trace) -> None:
    for failure in failures:
        process.answer({"trace": asdict(failure)})


def _plant_flash() -> None:
    try:
        __import__(FLASH)
    except (ImportError, OSError):
        sys.modules[FLASH] = stub = ModuleType(FLASH)
        functions = dict.fromkeys(("flash_attn_func", "flash_attn_varlen_func"))
        vars(stub).update(functions, __spec__=importlib.machinery.ModuleSpec(FLASH, None))


def _take(step: _Import) -> None:
    top = step.module.partition(".")[0]
    place = tracebacks.place_of(top)
    # An editable install may lead into a pack.
    if (place is None and step.may_be_absent) or "custom_nodes" in Path(place or top).parts:
        return
    module = __import__(step.module, fromlist=step.names)
    for name in step.names:
        if not hasattr(module, name) and f"{step.module}.{name}" not in sys.modules:
            raise ImportError(f"cannot import name {name!r} from {step.module!r}")


def _try_imports(pack: Path, provides_flash: bool) -> None:
    before: list[Frame] = []
    try:
        for step in _SourceReader(pack).read(pack if pack.is_file() else pack / "__init__.py"):
            before = [step.frame]
            if provides_flash and step.module.partition(".")[0] in ("", FLASH):
                continue
            if step.module:
                _take(step)
            else:
                _plant_flash()
    except (Exception, SystemExit) as error:
        _tell(tracebacks.analyze(error, str(pack), before))


def main(job: dict[str, Any]) -> None:
    """Makes the dry run in a child process, and answers with each failure as it comes."""
    faulthandler.enable(all_threads=False)
    own_nodes = Record()
    logging.root.addFilter(
        startup_log.Listener(own_nodes, lambda: _tell(*own_nodes.traces.values()))
    )
    if _start(job):
        process.answer({"started": True})
        sys.path.insert(0, os.path.join(job["comfyui"], "comfy"))  # as it does for packs
        deadline = time.monotonic() + SECONDS_FOR_PACKS
        for pack in job["packs"]:
            if time.monotonic() < deadline:
                process.answer({"loading": pack})
                _try_imports(Path(pack), job["provides_flash"])
    process.answer({"ended": True})
    os._exit(0)  # the threads that libraries started would hold it up


def _dry_run(comfyui: Path, planned: Startup, on_gpu: bool, own_frontend: bool) -> Startup:
    with tempfile.TemporaryDirectory(prefix="ar", ignore_cleanup_errors=True) as scratch:
        for name in ("custom_nodes", "user"):
            os.mkdir(os.path.join(scratch, name))
        flags = [*FLAGS, "--base-directory", scratch]
        if not on_gpu:
            flags.append("--cpu")
        if own_frontend:
            flags += ["--front-end-root", scratch]
        job = {
            "comfyui": str(comfyui),
            "flags": flags,
            "scratch": scratch,
            "packs": planned.foreseen,
            "provides_flash": planned.provides_flash,
        }
        outcome = process.run_job("start", job, TIME_LIMIT, {"HF_HUB_OFFLINE": "1"})

    def told(key: str) -> list[Any]:
        return [answer[key] for answer in outcome.answers if key in answer]

    traces = {each.subject: each for each in (*planned.traces, *map(Trace.read, told("trace")))}
    has_started, cut_short = bool(told("started")), planned.cut_short
    if not told("ended") and not tracebacks.ran_out(outcome, ""):
        pack = "".join(told("loading")[-1:])
        traces[pack] = tracebacks.analyze_crash(pack, outcome.said_of("Python"), outcome.output)
    elif not (has_started or "" in traces):
        cut_short = outcome.output[-500:] if outcome.ok else outcome.said_of("Python")
    return replace(
        planned, traces=tuple(traces.values()), cut_short=cut_short, starts_alone=has_started
    )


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
    last, other_python = startup_log.stored() or Record(), ""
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
    traces = tuple(
        failure
        for subject, failure in last.traces.items()
        if subject in known or not subject or subject.endswith(PRESTARTUP)
        if _still_holds(subject, last)
    )
    foreseen = tuple(pack for pack in packs if pack not in known)
    planned = Startup(traces, tuple(packs), last.planters, provides_flash, foreseen, other_python)
    return _dry_run(comfyui, planned, on_gpu, own_frontend)


def gather(comfyui: Path | None, on_gpu: bool, can_start: bool) -> Startup:
    """Returns what this ComfyUI's log said or, outside ComfyUI, what a start would meet now."""
    if listener := startup_log.current():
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
