"""What every hook has, and the rebinding that several of them do."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import TYPE_CHECKING, Any

from ...messages.message import Text

if TYPE_CHECKING:  # the ptxas hook needs no torch, and is tested under Wine without it
    from ..routing.router import Router


class Hook:
    name: Text
    needs: str = ""  # a module of ComfyUI's; without it loaded there is nothing to hook
    detail: Text = ""

    def __init__(self, router: Router) -> None:
        self.router = router
        self.active = False  # someone's wrapper may keep calling a hook that has been undone
        self.is_routing = False  # active, with no trial under way: the one test on a call's path
        self._calls_in_trial: list[None] | None = None
        self._times_undone = 0

    def set_active(self, active: bool) -> None:
        self.active = self.is_routing = active
        if not active:
            self._times_undone += 1

    def until_undone(self) -> Callable[[], bool]:
        """Gives a test of whether this installation is still in force.

        A patch that is left under another pack's wrapper must not wake at the next install.
        """
        times = self._times_undone
        return lambda: self.active and self._times_undone == times

    @contextmanager
    def on_trial(self) -> Iterator[list[None]]:
        """While another pack's function is tried out. The list fills if it calls this hook."""
        self._calls_in_trial, self.is_routing = [], False
        self.router.invalidate()  # a shortcut would hide a call
        try:
            yield self._calls_in_trial
        finally:
            self._calls_in_trial, self.is_routing = None, self.active

    def note_call(self) -> bool:
        """For a call while `is_routing` is false. Returns whether to route it all the same."""
        if self._calls_in_trial is not None:
            self._calls_in_trial.append(None)
        return self.active

    def install(self) -> None:
        """Raises where the host does not fit."""
        raise NotImplementedError

    def undo(self) -> None:
        raise NotImplementedError

    def recheck(self) -> None:
        """Called before each node and each step."""


def namespaces() -> Iterator[dict[str, Any]]:
    """Of every loaded module, whatever its name, without waking lazy ones."""
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            yield object.__getattribute__(module, "__dict__")


def restore(owner: Any, name: str, ours: object, old: object) -> None:
    """Puts the old value back, unless another pack has since put its own in place of ours."""
    if vars(owner).get(name) is ours:
        setattr(owner, name, old)


@contextmanager
def replaced(owner: Any, name: str, new: object) -> Iterator[None]:
    old = vars(owner)[name]
    setattr(owner, name, new)
    try:
        yield
    finally:
        restore(owner, name, new, old)


def rebind(name: str, old: object, new: object) -> None:
    """In every module that holds `old` under this name."""
    for namespace in namespaces():
        if namespace.get(name) is old:
            namespace[name] = new
