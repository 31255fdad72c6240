"""What every hook has, and the rebinding that several of them do."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from ..system.findings import Finding, note


class Hook:
    name: str
    needs: str = ""  # a module of ComfyUI's; without it loaded there is nothing to hook
    active = False  # someone's wrapper may keep calling a hook that has been undone
    detail = ""
    on_trial = False  # another pack's function is being tried out
    reached = False  # and it called this hook

    def install(self) -> None:
        """Raises where the host does not fit."""
        raise NotImplementedError

    def undo(self) -> None:
        raise NotImplementedError

    def recheck(self) -> None:
        """Called before each node and each step."""

    def report_takeover(self, pack: str) -> None:
        summary = f"{pack} replaced {self.name} with a function that fails on some calls."
        fix = "The router took it back, so nothing is needed. You can turn that pack's patch off."
        note(Finding(f"hook-taken-back:{self.name}:{pack}", "info", summary, fix))

    def report_wrapper(self, pack: str, reaches_router: bool) -> None:
        effect = (
            "passes calls on to the router" if reaches_router else "decides what runs its calls"
        )
        summary = f"{pack} wraps {self.name}. Its wrapper is left in place, and {effect}."
        note(Finding(f"hook-wrapped:{self.name}:{pack}", "info", summary))


def namespaces() -> Iterator[dict[str, Any]]:
    """Of every loaded module, whatever its name, without waking lazy ones."""
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            yield object.__getattribute__(module, "__dict__")


def rebind(name: str, old: object, new: object) -> None:
    """In every module that holds `old` under this name."""
    for namespace in namespaces():
        if namespace.get(name) is old:
            namespace[name] = new
