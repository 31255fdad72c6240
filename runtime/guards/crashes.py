"""CUDA errors and deaths that cost the process, remembered across restarts.

They surface late, often in another layer. So a kernel is blamed only where the GPU was sound just
before its launch and not just after. One that merely ran earlier is a suspect: on the next start
each of its calls is bracketed by such waits, until it is either caught or cleared. A death raises
nothing, so the next start learns of it from the breadcrumb.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, Literal

from ...kernels.contract import Kernel
from ...kernels.signature import Device, Signature
from ...messages.message import Message, Text, say
from ..calls.errors import crash_in
from ..system.breadcrumb import Breadcrumb
from ..system.findings import Finding, sentences
from ..system.storage import Home, Store
from . import fingerprint
from .fingerprint import Builds
from .outcomes import Demotion

DIED = "process-died"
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
    """Returns the class of shape of a first release's entry, whose key cannot be computed."""
    call = None if "proven" in entry else _released_call(entry, device)
    return call.shape_class if call else None


def _is_ban(entry: dict[str, Any]) -> bool:
    """Says whether an entry is a ban. One that may rest on torch's closing line is a suspect."""
    reason = entry.get("reason")
    if isinstance(reason, Message):  # a true one is stored as "device-side assert triggered"
        is_doubtful = reason.values.get("error") == "device-side assert"
    else:  # the first two releases stored the error's first line, in brackets
        error = str(reason).partition(" (")[2]
        is_doubtful = bool(error) and not crash_in(error)
    return bool(entry.get("proven", True)) and not is_doubtful


def _text(stored: object) -> Text:
    return stored if isinstance(stored, Message) else str(stored)


def _as_demotion(entry: dict[str, Any]) -> Demotion:
    released = _released_call(entry, Device("unknown"))
    call = released.as_message() if released else _text(entry.get("call"))
    return Demotion(str(entry.get("backend")), call, _text(entry.get("reason")))


class Crashes:
    """The bans and suspects in crashes.json."""

    def __init__(self, home: Home, builds: Builds, changed: Callable[[], None]) -> None:
        self.store = Store(home, "crashes.json")
        self._findings, self._builds, self._changed = home.findings, builds, changed
        self.breadcrumb = Breadcrumb(home)
        self._running: dict[str, Any] = {}  # what the breadcrumb holds

    def _key(self, kernel: Kernel, signature: Signature) -> str:
        build = self._builds.fingerprint(kernel, signature.device)
        return fingerprint.digest(build, signature.shape_class)

    def _all(self) -> dict[str, dict[str, Any]]:
        return {key: each for key, each in self.store.entries().items() if isinstance(each, dict)}

    def _about(self, kernel: Kernel, signature: Signature) -> dict[str, dict[str, Any]]:
        if not (entries := self._all()):
            return {}
        own_key, named = self._key(kernel, signature), (kernel.name, signature.shape_class)
        return {
            key: entry
            for key, entry in entries.items()
            if key == own_key
            or (entry.get("backend"), _class_named(entry, signature.device)) == named
        }

    def find(self, kernel: Kernel, signature: Signature) -> Demotion | None:
        """Returns the kernel's ban for this class of shape, if it has one."""
        bans = filter(_is_ban, self._about(kernel, signature).values())
        return next(map(_as_demotion, bans), None)

    def is_suspect(self, kernel: Kernel, signature: Signature) -> bool:
        """Says whether it ran shortly before a crash that was not explained."""
        return not all(map(_is_ban, self._about(kernel, signature).values()))

    def _put(self, kernel: Kernel, signature: Signature, reason: Message, proven: bool) -> None:
        call = signature.as_message()
        entry = {"backend": kernel.name, "call": call, "reason": reason, "proven": proven}
        self.store.put(self._key(kernel, signature), entry)

    def _ask_for_restart(self, summary: Message, fix: Message, error: BaseException) -> Message:
        finding = Finding("restart-needed", "error", summary, fix, detail=crash_in(error))
        self._findings.note(finding)
        self._changed()
        return say("crash.told", summary=summary, fix=fix)

    def blame(self, kernel: Kernel, signature: Signature, error: BaseException) -> Message:
        """Bans a kernel that was seen to crash, and returns what to tell the user."""
        self._put(kernel, signature, say("crash.while_it_ran", error=crash_in(error)), proven=True)
        summary = say("crash.in_kernel", backend=kernel.name, call=signature.as_message())
        return self._ask_for_restart(summary, say("crash.barred", backend=kernel.name), error)

    def suspect(self, earlier: Iterable[tuple[Kernel, Signature]], error: BaseException) -> Message:
        """Notes the kernels that ran before a crash, and returns what to tell the user."""
        names: dict[str, None] = {}
        for kernel, signature in earlier:
            reason = say("crash.after_it_ran", error=crash_in(error))
            self._put(kernel, signature, reason, proven=False)
            names[kernel.name] = None
        if not names:
            return self._ask_for_restart(say("crash.elsewhere"), say("crash.restart"), error)
        fix = say("crash.watched", backends=list(names))
        return self._ask_for_restart(say("crash.unexplained"), fix, error)

    def clear_suspect(self, kernel: Kernel, signature: Signature) -> None:
        """Forgets a suspicion, but never a ban."""
        for key, entry in self._about(kernel, signature).items():
            if not _is_ban(entry):
                self.store.remove(key)

    def listed(self) -> list[Demotion]:
        """Returns every ban."""
        return [_as_demotion(entry) for entry in self._all().values() if _is_ban(entry)]

    # A death with no exception

    def enter_node(self, node: Message | None, ways_round: Mapping[Message, Text]) -> None:
        """Notes the running node, or that none runs, with the attention nodes on its model."""
        patches = list(ways_round.items())
        self._running = {"node": node, "patches": patches, "kernels": {}} if node else {}
        self.breadcrumb.leave(self._running)

    def note_kernel(self, kernel: Kernel, signature: Signature) -> None:
        """Notes a backend that is about to run in the node."""
        if running := self._running:
            entry = {"backend": kernel.name, "call": signature.as_message()}
            running["kernels"][self._key(kernel, signature)] = entry
            self.breadcrumb.leave(running)

    def note(self, kind: Literal["stock", "others"], name: Text) -> None:
        """Notes torch's or ComfyUI's attention, or anyone else's, as it is about to run."""
        if (running := self._running) and name not in running.setdefault(kind, []):
            running[kind].append(name)
            self.breadcrumb.leave(running)

    @contextmanager
    def watching(self, kernel: Kernel, signature: Signature) -> Iterator[None]:
        """Lays a death during the block on this suspect."""
        if running := self._running:
            self.breadcrumb.leave(running | {"inside": self._key(kernel, signature)})
        try:
            yield
        finally:
            self.breadcrumb.leave(self._running)

    def recall_deaths(self) -> None:
        """Reports each process that died in a node, and suspects or bans what it was running."""
        for record in self.breadcrumb.left_by_the_dead():
            with suppress(AttributeError, LookupError, TypeError, ValueError):  # it is damaged
                self._findings.note(self._judge_death(record))

    def forget_death(self, node: Text) -> None:
        """Withdraws the finding once its node has run to the end."""
        self._findings.withdraw(DIED, subject=node)

    def _judge_death(self, record: dict[str, Any]) -> Finding:
        node, kernels, patches = record["node"], record["kernels"], dict(record["patches"])
        backends = list(dict.fromkeys(each["backend"] for each in kernels.values()))
        others = [name for name in record.get("others", ()) if name not in patches]
        were_watched = kernels.keys() <= self._all().keys()
        for key in kernels.keys() - self._all().keys():
            self.store.put(key, kernels[key] | {"reason": say("died.after"), "proven": False})
        told: list[Text] = [say("died.while", node=node)]
        if ran := [*backends, *others, *record.get("stock", ())]:
            told.append(say("died.ran", backends=ran))
        if patches:
            told.append(say("died.patches", patches=list(patches)))
        steps: list[Text] = []
        if caught := kernels.get(record.get("inside")):
            self.store.put(record["inside"], caught | {"reason": say("died.in"), "proven": True})
            steps.append(say("died.set_aside", backend=caught["backend"]))
        else:
            if backends and were_watched:
                steps.append(say("died.not_in", backends=backends))
            elif backends:
                steps.append(say("died.watched", backends=backends))
            if ways := [*patches.values(), *(say("died.turn_off", name=x) for x in others)]:
                steps.append(say("died.try", ways=ways))
            elif were_watched:
                steps.append(say("died.elsewhere"))
        fix = sentences(*steps, say("died.by_you"))
        return Finding(DIED, "warning", sentences(*told), fix, subject=node)
