"""What the page is sent, and what its buttons do."""

from __future__ import annotations

import base64
from collections.abc import Callable, Mapping
from dataclasses import asdict
from typing import Any

from ...messages.catalogue import languages
from ...messages.message import replaced
from ..doctor.installer import install_script
from ..routing.router import Router
from ..system.settings import backend_variable, is_switched_off
from . import backend_states, gains, rendering
from .live_report import Reporter

Payload = dict[str, Any]


def in_every_language(payload: Payload) -> Payload:
    """The page chooses among them, since a node's result may be read in any."""
    shown: Payload = replaced(
        payload, lambda message: {"words": {name: message.words(name) for name in languages()}}
    )
    return shown


def of_report(content: dict[str, Any], prompt: Mapping[str, Any], **more: Any) -> Payload:
    shown = {"content": content, "choices": backend_states.choices(content["backends"]), **more}
    return {**in_every_language(shown), "bug_report": rendering.bug_report(content, prompt)}


def _outranking(router: Router) -> list[str]:
    notes = []
    if is_switched_off():
        notes.append("ATTENTION_ROUTER is set to off, so no setting has any effect.")
    if chosen := backend_variable():
        notes.append(f"ATTENTION_ROUTER_BACKEND is set to {chosen}, and outranks the backend here.")
    if flag := router.host.launch_flag:
        notes.append(f"The launch flag {flag} outranks the backend here, for most models.")
    return notes


class Page:
    def __init__(self, reporter: Reporter, router: Router) -> None:
        self._reporter, self._router = reporter, router

    def report(self, result: str = "") -> Payload:
        """`result` is what a button did."""
        content = self._reporter.report(wait_for_gpu=False)  # a prompt may be using the GPU
        prompt = self._router.host.prompt()
        return of_report(content, prompt, outranking=_outranking(self._router), result=result)

    def settings(self) -> Payload:
        return asdict(self._router.settings_file.read())

    def save_settings(self, changes: dict[str, Any]) -> Payload:
        return asdict(self._router.settings_file.save(changes))

    def repair_settings(self) -> Payload:
        backup = self._router.settings_file.repair()
        return {"settings": self.settings(), "backup": backup and backup.name}

    def self_test(self, show_progress: Callable[[Payload], None]) -> Payload:
        passed = self._reporter.test_everything_again(
            lambda text: show_progress(in_every_language({"text": text}))
        )
        if failed := [name for name, is_working in passed.items() if not is_working]:
            return self.report(f"The self-test is done. These did not pass: {', '.join(failed)}.")
        if passed:
            return self.report(f"The self-test is done. All passed: {', '.join(passed)}.")
        return self.report("The install was checked again. There is no GPU backend to test here.")

    def clear_demotions(self) -> Payload:
        demoted = ", ".join({each.backend: None for each in self._router.safety.listed_demotions()})
        self._router.safety.clear_demotions()
        if not demoted:
            return self.report("There was nothing to clear.")
        return self.report(f"Cleared. These will be tried again: {demoted}.")

    def answer_offer(self, answer: dict[str, Any]) -> Payload:
        name, is_taken = answer.get("id"), answer.get("accept")
        if name not in gains.OFFERS or not isinstance(is_taken, bool):
            names = ", ".join(gains.OFFERS)
            raise ValueError(f"The answer needs an id, one of {names}, and accept: true or false.")
        result = "That will not be suggested again."
        if is_taken and name == gains.FASTEST:
            self._router.settings_file.save({"backend": "fastest"})
            result = "The default backend is now fastest. It applies from your next run."
        self._router.offers.put(str(name), "accepted" if is_taken else "declined")
        return self.report(result)

    def script(self) -> Payload:
        try:
            script = install_script.for_this_machine(self._reporter.examination())
        except install_script.NoScript as reason:
            raise ValueError(*reason.args) from reason
        if script.name.endswith(".bat"):
            result = f"Close ComfyUI, then double-click {script.name} among your downloads."
        else:
            result = f"Close ComfyUI, then run sh {script.name} in your downloads folder."
        shown = in_every_language({"result": result, "steps": list(script.steps)})
        return {**shown, "name": script.name, "base64": base64.b64encode(script.content).decode()}
