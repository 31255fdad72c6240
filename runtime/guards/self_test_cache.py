"""Starts self-tests in child processes, and keeps their verdicts."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

import torch

from ...kernels.contract import Kernel, Traits
from ...kernels.signature import Device
from ...messages.message import Message, Text, say
from ..system import process, sync
from ..system.findings import brief, log
from ..system.host import Host
from ..system.storage import Home, Store
from ..system.sync import Lock
from . import fingerprint
from .fingerprint import Builds

TIME_LIMIT = 180.0  # for each backend: a first Triton compile under a virus scanner takes minutes
FIRST_RETRY_SECONDS = 30.0  # doubled by the first failure


@dataclass(frozen=True)
class Verdict:
    """The result of a backend's self-test."""

    state: str  # "working", "broken", or "unverified" after trouble that may pass
    detail: Text
    traits: Traits = field(default_factory=Traits)
    ended_its_process: bool = False  # so a call of it would end ComfyUI too


def _parsed(entry: Any) -> Verdict | None:
    try:
        detail = entry["detail"] if isinstance(entry["detail"], Message) else str(entry["detail"])
        is_fatal = entry.get("ended_its_process") is True
        return Verdict(str(entry["state"]), detail, Traits(**entry["traits"]), is_fatal)
    except (KeyError, TypeError):
        return None


class SelfTestCache:
    """Runs each backend's self-test once for its build and machine."""

    def __init__(self, home: Home, host: Host, builds: Builds, changed: Callable[[], None]) -> None:
        self.store = Store(home, "self-tests.json")
        self._host, self._builds, self._changed = host, builds, changed
        self._unstored: dict[str, Verdict] = {}  # those that a restart might change
        self._failures: dict[tuple[Kernel, Device], Verdict | None] = {}  # asked for on each call
        self._awaited: dict[str, tuple[threading.Thread, threading.Event]] = {}
        self._retries = sync.Retries(FIRST_RETRY_SECONDS)
        self._lock = Lock()
        self.may_precompile = False

    @cached_property
    def _test_code(self) -> str:
        return fingerprint.own_code("kernels", "runtime/guards/self_test.py")

    def key(self, kernel: Kernel, device: Device) -> str:
        """Returns the key of its verdict in self-tests.json."""
        return fingerprint.digest(self._builds.fingerprint(kernel, device), self._test_code)

    def known(self, kernel: Kernel, device: Device) -> Verdict | None:
        """Returns its verdict, or None if it is yet to be tested."""
        key = self.key(kernel, device)
        entry = self.store.entries().get(key)
        # One time-out may be a busy disk. After two, prompts stop waiting for the next try.
        timed_out_once = isinstance(entry, dict) and entry.get("timeouts") == 1
        return self._unstored.get(key) or (None if timed_out_once else _parsed(entry))

    def failure(self, kernel: Kernel, device: Device) -> Verdict | None:
        """Returns its verdict if that is "broken". It waits, except in a graph capture."""
        if (key := (kernel, device)) not in self._failures:
            verdict = None
            if self.is_testable(kernel, device):
                is_capturing = device.is_cuda and torch.cuda.is_current_stream_capturing()
                if is_capturing and self.known(kernel, device) is None:
                    return None
                self.wait_for([kernel], device)
                verdict = self.known(kernel, device)
            self._failures[key] = verdict if verdict and verdict.state == "broken" else None
        return self._failures.get(key)

    def retry_at(self, kernel: Kernel, device: Device) -> float:
        """Returns when a test that could not finish is due again."""
        return self._retries.due_at(self.key(kernel, device))

    def is_testable(self, kernel: Kernel, device: Device) -> bool:
        """Says whether its build could run on the device at all."""
        return not self._builds.device_refusals(kernel, device)

    def is_testing(self) -> bool:
        """Says whether a child is using the GPU."""
        return any(thread.is_alive() for thread, _ in list(self._awaited.values()))

    def _is_due(self, kernel: Kernel, device: Device) -> bool:
        thread, _ = self._awaited.get(self.key(kernel, device), (None, None))
        if thread and thread.is_alive():
            return False
        verdict = self.known(kernel, device)
        if verdict is None:
            return True
        return verdict.state == "unverified" and sync.has_come(self.retry_at(kernel, device))

    def start(self, kernels: Iterable[Kernel], device: Device) -> threading.Thread | None:
        """Tests those that are due, in this order, in the background."""
        testable = [kernel for kernel in kernels if self.is_testable(kernel, device)]
        with self._lock:
            if due := [kernel for kernel in testable if self._is_due(kernel, device)]:
                thread = threading.Thread(target=self._test, args=(due, device), daemon=True)
                for kernel in due:
                    self._awaited[self.key(kernel, device)] = thread, threading.Event()
                    self._retries.postpone(self.key(kernel, device))
                thread.start()
                return thread
        return None

    def wait_for(self, kernels: Iterable[Kernel], device: Device) -> None:
        """Tests those that have no verdict, and waits for them.

        Waiting, rather than routing elsewhere meanwhile, gives the same pixels each time.
        """
        self.store.read_again()
        testable = (kernel for kernel in kernels if self.is_testable(kernel, device))
        if not (untested := [k for k in testable if self.known(k, device) is None]):
            return
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()  # the child needs room on the same GPU
        self.start(untested, device)
        try:
            for kernel in untested:
                self._host.show_progress(say("progress.self_testing", backend=kernel.name))
                self.wait_quietly(kernel, device, self._host.raise_if_cancelled)
        finally:
            self._host.show_progress("")

    def wait_quietly(
        self, kernel: Kernel, device: Device, poll: Callable[[], object] = bool
    ) -> None:
        """Waits for a test that is under way, if one is."""
        if awaited := self._awaited.get(self.key(kernel, device)):
            while awaited[0].is_alive() and not awaited[1].wait(0.05):
                poll()

    def forget(self, kernels: Iterable[Kernel]) -> None:
        """Drops every verdict, so that each backend is tested again."""
        self.store.clear()
        self._unstored.clear()
        self._failures.clear()
        self._retries.clear()
        self._builds.forget_failures()
        for kernel in kernels:
            self._builds.is_outdated(kernel)
        self._changed()

    def _record(self, kernel: Kernel, device: Device, verdict: Verdict, lasting: bool) -> None:
        key, is_retry = self.key(kernel, device), self.known(kernel, device) is not None
        if self._builds.is_outdated(kernel):
            verdict, lasting = Verdict("unverified", self._builds.of(kernel).problem), False
        if lasting:
            self.store.put(key, asdict(verdict))
            self._unstored.pop(key, None)
        else:
            self._unstored[key] = verdict
        self._failures.clear()
        if verdict.state == "unverified":
            self._retries.failed(key)
        if verdict.state != "working" and not is_retry:
            log.warning("Attention Router: %s is not used: %s", kernel.name, verdict.detail)
        if is_retry:
            self._changed()
        with self._lock:
            if awaited := self._awaited.pop(key, None):
                awaited[1].set()

    def _count_timeout(self, kernel: Kernel, device: Device, verdict: Verdict) -> None:
        key = self.key(kernel, device)
        self.store.put(key, {**asdict(verdict), "timeouts": 1 + (key in self.store.entries())})

    def _test(self, queue: list[Kernel], device: Device) -> None:
        try:
            while queue:
                self._run_child(queue, device)
        except Exception as error:
            for kernel in queue:
                self._record(kernel, device, Verdict("unverified", brief(error)), lasting=False)

    def _run_child(self, queue: list[Kernel], device: Device) -> None:
        """Runs one child, and takes from the queue each kernel that gets a verdict."""
        first, started = queue[0], []

        def listen(answers: list[dict[str, Any]]) -> None:
            for answer in answers:
                if "started" in answer:
                    started.append(answer["started"])
                elif (verdict := _parsed(answer.get("verdict"))) is not None:
                    self._record(queue.pop(0), device, verdict, answer["lasting"])
            if not queue and not self.may_precompile:
                raise process.Stop

        job = {
            "kernels": [(type(kernel).__module__, type(kernel).__name__) for kernel in queue],
            "precompile": self.may_precompile,
            "device": f"cuda:{device.index}" if torch.cuda.is_available() else "cpu",
        }
        outcome = process.run_job("self-test", job, TIME_LIMIT, listener=listen)
        # What follows another kernel in one process may have died of that kernel's damage,
        # so it is blamed only once it has come first in a process of its own.
        if not queue or queue[0] is not first:
            return
        crashed = bool(started) and not (outcome.timed_out or outcome.killed)
        detail = say("self_test.process", ending=outcome.ending)
        verdict = Verdict("broken" if crashed else "unverified", detail, ended_its_process=crashed)
        if outcome.timed_out:
            self._count_timeout(first, device, verdict)
        self._record(queue.pop(0), device, verdict, lasting=crashed)
