"""Notes what fails while ComfyUI starts, for the tab and the doctor. It needs no torch."""

from __future__ import annotations

import contextlib
import functools
import inspect
import logging
import os
import sys
from types import ModuleType
from typing import Any

from ..doctor.start import record, trace
from ..doctor.start.record import Record, Recorder
from ..patches import flash_import
from ..patches.redirect import ImportWatch
from ..system import paths
from ..system.home import Home
from ..system.settings import is_switched_off

LOAD_ALL, LOAD_ONE = "init_external_custom_nodes", "load_custom_node"


class _Witness:
    def __init__(self) -> None:
        self._folder = Home().folder
        self._record = Record(
            str(paths.comfyui_root()), provides_flash=bool(flash_import.current())
        )
        arguments = getattr(sys.modules.get("comfy.cli_args"), "args", None)
        self._record.own_frontend = bool(getattr(arguments, "front_end_root", None))
        self._watch, self._excepthook = ImportWatch("nodes".__eq__, self._follow), sys.excepthook
        self._modules: set[str] = set()
        self._is_over = False

    def begin(self) -> None:
        logging.root.addFilter(Recorder(self._record))
        sys.excepthook = self._on_fatal
        self._watch.start()
        self._record.save(self._folder)

    def _note_fatal(self, error: BaseException) -> None:
        with contextlib.suppress(Exception):
            if isinstance(error, KeyboardInterrupt):
                self._record.loading = ""
            elif not self._is_over:
                self._record.traces[""] = trace.of(error)
            self._record.save(self._folder)

    def _on_fatal(self, kind: Any, error: BaseException, traceback: Any) -> None:
        self._note_fatal(error)
        self._excepthook(kind, error, traceback)

    def _note_end_of(self, pack: str, has_loaded: object) -> None:
        with contextlib.suppress(Exception):
            fresh = set(sys.modules) - self._modules
            self._modules |= fresh
            planted = (x for x in fresh if "." not in x and trace.is_planted(sys.modules.get(x)))
            self._record.planters.update(dict.fromkeys(planted, pack))
        self._record.loading = ""
        self._record.tried.append(pack)
        if has_loaded is False:
            self._record.traces.setdefault(pack, trace.Trace(pack, ""))
        else:  # it logs errors that it gets past, too
            self._record.traces.pop(pack, None)

    def _follow(self, nodes: ModuleType) -> None:
        load_all = vars(nodes).get(LOAD_ALL)
        if not (load_all and inspect.iscoroutinefunction(load_all)):
            return
        self._watch.stop()

        @functools.wraps(load_all)
        async def with_witness(*args: Any, **kwargs: Any) -> Any:
            self._modules, load_one = set(sys.modules), getattr(nodes, LOAD_ONE)
            setattr(nodes, LOAD_ONE, ours := functools.partial(self._load, load_one))
            try:
                return await load_all(*args, **kwargs)
            finally:
                self._is_over = True
                self._record.save(self._folder)
                for owner, name, new, old in (
                    (nodes, LOAD_ONE, ours, load_one),
                    (nodes, LOAD_ALL, with_witness, load_all),
                    (sys, "excepthook", self._on_fatal, self._excepthook),
                ):
                    if getattr(owner, name) == new:  # else a pack's wrapper still calls ours
                        setattr(owner, name, old)

        setattr(nodes, LOAD_ALL, with_witness)

    async def _load(self, load_one: Any, module_path: str, *args: Any, **kwargs: Any) -> Any:
        if self._is_over or self._record.loading:  # a pack is loading something of its own
            return await load_one(module_path, *args, **kwargs)
        # On record beforehand, since a crash in compiled code leaves no time to.
        self._record.loading = pack = os.path.abspath(module_path)
        self._record.save(self._folder)
        try:
            has_loaded = await load_one(module_path, *args, **kwargs)
        except BaseException as error:
            self._note_fatal(error)
            raise
        self._note_end_of(pack, has_loaded)
        return has_loaded


def begin() -> None:
    if paths.comfyui_root() and not is_switched_off() and not record.of_this_process():
        _Witness().begin()
