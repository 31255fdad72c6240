"""The hook on the attention functions that packs call without going through ComfyUI or torch."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from types import FunctionType, ModuleType

from ....messages.message import Text, say
from ...routing import operators
from ...system.findings import Finding, brief
from ..base import Hook
from . import unseen, window_loop, xformers_calls
from .dialects import Dialect
from .flash_import import FLASH_SHIM
from .import_watch import ImportWatch
from .in_place import Handler, Redirection
from .library_calls import LibraryFunction, library_of

_SAGE = {
    "sageattn": "sage",
    "sageattn_varlen": "sage",
    "sageattn_qk_int8_pv_fp16_cuda": "sage_fp16_cuda",
    "sageattn_qk_int8_pv_fp16_triton": "sage_fp16_triton",
    "sageattn_qk_int8_pv_fp8_cuda": "sage_fp8",
    "sageattn_qk_int8_pv_fp8_cuda_sm90": "sage_fp8",
}
_FLASH = {
    **{
        f"flash_attn{varlen}{packed}_func": "flash"
        for varlen in ("", "_varlen")
        for packed in ("", "_qkvpacked", "_kvpacked")
    },
    "flash_attn_with_kvcache": "flash",
}
_SHIM = f"{FLASH_SHIM}.flash_attn_interface"
# The backend that each function asks for. A module comes before the package that re-exports it.
BACKENDS = {
    **dict.fromkeys(("sageattention.core", "sageattention"), _SAGE),
    **dict.fromkeys(("sageattn3.api", "sageattn3"), {"sageattn3_blackwell": "sage3"}),  # noqa: RUF024
    **dict.fromkeys(("flash_attn.flash_attn_interface", "flash_attn", _SHIM), _FLASH),
    **dict.fromkeys(("flash_attn_3.flash_attn_interface", "flash_attn_interface"), _FLASH),
}
_NAMES = tuple({**BACKENDS, **unseen.BY_MODULE})


def _is_wanted(name: str) -> bool:
    return name in _NAMES or name.endswith(window_loop.MODULES)


class Libraries(Hook):
    name = say("hook.libraries")

    def install(self) -> None:
        self._redirections: dict[FunctionType, Redirection] = {}
        self._packages: dict[Text, None] = {}
        self._module_count = 0
        self._watch = ImportWatch(_is_wanted, self._take_over)
        self.recheck()
        self._watch.start()

    def _library_function(self, module: str, name: str, redirection: Redirection) -> Handler:
        backend = BACKENDS[module][name]
        library = library_of(backend, module, name, is_shim=module == _SHIM)
        dialect = Dialect(name, redirection.signature, is_flash=backend == "flash")
        function = LibraryFunction(self, library, dialect, redirection.original)
        operators.serve_library(function.name, function.attend_compiled)
        self._packages[say("hook.flash_shim") if library.is_shim else module.split(".")[0]] = None
        self.detail = say("hook.libraries_routing", packages=list(self._packages))
        return function

    def _handlers(self, module: str) -> Iterator[tuple[str, Callable[[Redirection], Handler]]]:
        for name in BACKENDS.get(module, ()):
            yield name, partial(self._library_function, module, name)
        if kind := unseen.BY_MODULE.get(module):
            for name in kind.functions:
                yield name, partial(self._watcher, kind)
        if module.endswith(window_loop.MODULES):
            yield (
                window_loop.NAME,
                lambda each: window_loop.WindowLoop(self, each.signature, each.original),
            )

    def _watcher(self, kind: unseen.Unseen, redirection: Redirection) -> Handler:
        if redirection.original.__name__ in xformers_calls.FUNCTIONS:
            return xformers_calls.XformersFunction(self, kind, redirection.original)
        return unseen.UnseenFunction(self, kind, redirection.original)

    def _redirect(
        self, function: FunctionType, handler_for: Callable[[Redirection], Handler]
    ) -> None:
        if function not in self._redirections:
            redirection = Redirection(function)
            redirection.to(handler_for(redirection))
            self._redirections[function] = redirection

    def _take_over(self, module: ModuleType) -> None:
        """It runs inside other people's imports, so it must not raise."""
        for name, handler_for in self._handlers(module.__name__):
            function = vars(module).get(name)
            try:
                if type(function) is FunctionType:
                    self._redirect(function, handler_for)
                elif callable(function):
                    raise TypeError(say("hook.not_python", kind=type(function).__name__))
            except Exception as error:
                summary = say("hook.function_unseen", module=module.__name__, function=name)
                finding = Finding(f"unseen:{module.__name__}.{name}", "info", summary)
                self.router.findings.note(replace(finding, detail=brief(error)))

    def recheck(self) -> None:
        """Packs also plant modules, and replace functions in them."""
        for name in _NAMES:
            if type(module := sys.modules.get(name)) is ModuleType and module.__name__ == name:
                self._take_over(module)
        if "sageattention" in sys.modules and self._module_count != len(sys.modules):
            self._module_count = len(sys.modules)  # going through them all takes milliseconds
            for function in unseen.callers_of_sages_extensions():
                self._redirect(function, partial(self._watcher, unseen.PRIVATE_SAGE))

    def undo(self) -> None:
        self._watch.stop()
        self.detail = ""
        while self._redirections:
            self._redirections.popitem()[1].undo()
