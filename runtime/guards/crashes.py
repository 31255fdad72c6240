"""CUDA errors that cost the process, remembered across restarts.

They surface late, often in another layer. So a kernel is blamed only where the GPU was sound just
before its launch and not just after. One that merely ran earlier is a suspect: on the next start
each of its calls is bracketed by such waits, until it is either caught or cleared.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from ...kernels.contract import Kernel
from ...kernels.signature import Device, Signature
from ...messages.message import Message, Text, say
from ..calls.errors import crash_in
from ..system.findings import Finding
from ..system.home import Home, Store
from . import fingerprint
from .builds import Builds
from .demotions import Demotion

# Both releases stored a call as this text.
_RELEASED_CALL = re.compile(
    r"(\d{1,9}) x (\d{1,9})(?:/(\d{1,9}))? heads of (\d{1,9}), (\d{1,9}) x (\d{1,9}) tokens, "
    r"(\w+)(?:, (bool|additive|causal|varlen|causal varlen) mask)?"
)


def _released_call(entry: dict[str, Any], device: Device) -> Signature | None:
    text = entry.get("call")
    if not isinstance(text, str) or not (found := _RELEASED_CALL.fullmatch(text)):
        return None
    *sizes, dtype, mask = found.groups("")
    batch, heads, kv_heads, head_dim, q_len, kv_len = (int(size or sizes[1]) for size in sizes)
    call = Signature(device, batch, heads, kv_heads, q_len, kv_len, head_dim, dtype)
    tensor = mask if mask in ("bool", "additive") else None
    return replace(call, mask=tensor, causal="causal" in mask, varlen="varlen" in mask)


def _class_named(entry: dict[str, Any], device: Device) -> tuple[object, ...] | None:
    """The first release wrote no `proven`, under a key that no later release can compute."""
    call = None if "proven" in entry else _released_call(entry, device)
    return call.shape_class if call else None


def _text(stored: object) -> Text:
    return stored if isinstance(stored, Message) else str(stored)


def _as_demotion(entry: dict[str, Any]) -> Demotion:
    released = _released_call(entry, Device("unknown"))
    call = released.as_message() if released else _text(entry.get("call"))
    return Demotion(str(entry.get("backend")), call, _text(entry.get("reason")))


class Crashes:
    def __init__(self, home: Home, builds: Builds, changed: Callable[[], None]) -> None:
        self.store = Store(home, "crashes.json")
        self._findings, self._builds, self._changed = home.findings, builds, changed

    def _key(self, kernel: Kernel, signature: Signature) -> str:
        build = self._builds.fingerprint(kernel, signature.device)
        return fingerprint.digest(build, signature.shape_class)

    def _entry(self, kernel: Kernel, signature: Signature) -> dict[str, Any]:
        entries = self.store.entries()
        entry = entries.get(self._key(kernel, signature)) if entries else None
        return entry if isinstance(entry, dict) else {}

    def _bans(self) -> list[dict[str, Any]]:
        entries = self.store.entries().values()
        return [entry for entry in entries if isinstance(entry, dict) and entry.get("proven", True)]

    def find(self, kernel: Kernel, signature: Signature) -> Demotion | None:
        if (entry := self._entry(kernel, signature)).get("proven"):
            return _as_demotion(entry)
        for entry in self._bans():
            named = entry.get("backend"), _class_named(entry, signature.device)
            if named == (kernel.name, signature.shape_class):
                return _as_demotion(entry)
        return None

    def is_suspect(self, kernel: Kernel, signature: Signature) -> bool:
        return self._entry(kernel, signature).get("proven") is False

    def _put(self, kernel: Kernel, signature: Signature, reason: Message, proven: bool) -> None:
        call = signature.as_message()
        entry = {"backend": kernel.name, "call": call, "reason": reason, "proven": proven}
        self.store.put(self._key(kernel, signature), entry)

    def _ask_for_restart(self, summary: Message, fix: Message, error: BaseException) -> Message:
        self._findings.note(
            Finding("restart-needed", "error", summary, fix, detail=crash_in(error))
        )
        self._changed()
        return say("crash.told", summary=summary, fix=fix)

    def blame(self, kernel: Kernel, signature: Signature, error: BaseException) -> Message:
        """Returns what to tell the user."""
        self._put(kernel, signature, say("crash.while_it_ran", error=crash_in(error)), proven=True)
        summary = say("crash.in_kernel", backend=kernel.name, call=signature.as_message())
        return self._ask_for_restart(summary, say("crash.barred", backend=kernel.name), error)

    def suspect(self, earlier: Iterable[tuple[Kernel, Signature]], error: BaseException) -> Message:
        """Returns what to tell the user."""
        names: dict[str, None] = {}
        for kernel, signature in earlier:
            reason = say("crash.after_it_ran", error=crash_in(error))
            self._put(kernel, signature, reason, proven=False)
            names[kernel.name] = None
        if not names:
            return self._ask_for_restart(say("crash.elsewhere"), say("crash.restart"), error)
        fix = say("crash.watched", backends=list(names))
        return self._ask_for_restart(say("crash.unexplained"), fix, error)

    def acquit(self, kernel: Kernel, signature: Signature) -> None:
        self.store.remove(self._key(kernel, signature))

    def listed(self) -> list[Demotion]:
        return list(map(_as_demotion, self._bans()))
