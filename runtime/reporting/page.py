"""Makes what the page is sent, and does what its buttons ask."""

from __future__ import annotations

import base64
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from ...messages.message import Message, in_every_language, said_by, say
from ..doctor.installer import install_script
from ..routing.router import Router
from ..system.settings import backend_variable, is_switched_off
from . import live_report, rendering, run_findings
from .live_report import Reporter

Payload = dict[str, Any]


class Page:
    """Answers each of the page's routes. A ValueError is a refusal, with its cause."""

    def __init__(self, reporter: Reporter, router: Router) -> None:
        self._reporter, self._router = reporter, router

    def report(self, prompt_id: str | None = None) -> Payload:
        """Gives the report in every language, with what the page shows beside it."""
        content = self._reporter.report(False, prompt_id)  # a prompt may be using the GPU
        flag, backend = self._router.host.launch_flag, backend_variable()
        outranking = (
            is_switched_off() and say("page.switched_off"),
            backend and say("page.variable_outranks", backend=backend),
            flag and say("page.flag_outranks", flag=flag),
        )
        shown = {
            "content": content,
            "choices": live_report.choices(content["backends"]),
            "bug_report": rendering.bug_report(content),
            "outranking": list(filter(None, outranking)),
        }
        return dict(in_every_language(shown))

    def forget_model(self, body: dict[str, Any]) -> Payload:
        """Removes the setting that is remembered for one model."""
        if not isinstance(model := body.get("model"), str):
            raise ValueError(say("search.bad_field", name="model", expected=say("search.a_text")))
        self._reporter.models_file.save({model: None})
        return self._after(say("page.forgotten", model_file=model))

    def _after(self, text: Message, kind: str = "ok") -> Payload:
        """Gives the report, with what a button did."""
        return {**self.report(), "result": in_every_language({"kind": kind, "text": text})}

    def settings(self) -> Payload:
        return asdict(self._router.settings_file.read())

    def save_settings(self, changes: dict[str, Any]) -> Payload:
        return asdict(self._router.settings_file.save(changes))

    def repair_settings(self) -> Payload:
        """Rewrites a faulty settings file, and names its backup."""
        backup = self._router.settings_file.repair()
        return {"settings": self.settings(), "backup": backup and backup.name}

    def self_test(self, show_progress: Callable[[Payload], None]) -> Payload:
        """Tests everything again, and says how it went."""
        passed = self._reporter.test_everything_again(
            lambda text: show_progress(in_every_language({"text": text}))
        )
        if failed := [name for name, is_working in passed.items() if not is_working]:
            return self._after(say("page.self_test_failed", backends=failed), "warning")
        if passed:
            return self._after(say("page.self_test_passed", backends=list(passed)))
        return self._after(say("page.nothing_to_test"), "info")

    def clear_demotions(self) -> Payload:
        """Lets every demoted backend be tried again."""
        demoted = list({each.backend: None for each in self._router.health.demotions()})
        if not demoted:
            return self._after(say("page.nothing_demoted"), "info")
        self._router.health.clear_demotions()
        return self._after(say("page.tried_again", backends=demoted))

    def answer_offer(self, answer: dict[str, Any]) -> Payload:
        """Takes or declines an offer of more speed, which is then not made again."""
        name, is_taken = answer.get("id"), answer.get("accept")
        if name not in run_findings.OFFERS or not isinstance(is_taken, bool):
            raise ValueError(say("page.bad_answer", offers=run_findings.OFFERS))
        result = say("page.declined")
        if is_taken and name == run_findings.FASTEST:
            self._router.settings_file.save({"backend": "fastest"})
            result = say("page.now_fastest")
        self._router.offers.put(str(name), "accepted" if is_taken else "declined")
        return self._after(result)

    def script(self, triton_only: bool = False) -> Payload:
        """Gives the install script, for the page to download."""
        try:
            script = install_script.for_this_machine(self._reporter.examination(), triton_only)
        except install_script.NoScript as reason:
            raise ValueError(said_by(reason)) from reason
        text = say("page.run_sh", name=script.name)
        if script.name.endswith(".bat"):
            text = say("page.run_bat", name=script.name)
        shown = in_every_language({"result": {"kind": "ok", "text": text}, "steps": script.steps})
        return {**shown, "name": script.name, "base64": base64.b64encode(script.content).decode()}
