"""The HTTP routes. Those that change anything are POST, and take no path or command."""

from __future__ import annotations

import asyncio
import json
import sys
from collections.abc import Awaitable, Callable
from dataclasses import asdict
from typing import Any

from aiohttp import web

from ..runtime import api
from ..runtime.reporting import rendering

MOST_BODY_BYTES = 4096
Handler = Callable[[web.Request], Awaitable[web.Response]]


def _report() -> dict[str, Any]:
    return api.current().reporter.report(wait_for_gpu=False)  # a prompt may be using the GPU


def _page() -> dict[str, Any]:
    content = _report()
    return {"content": content, "bug_report": rendering.bug_report(content)}


def _settings() -> dict[str, Any]:
    return asdict(api.current().router.settings_file.read())


def _save_settings(changes: dict[str, Any]) -> dict[str, Any]:
    return asdict(api.current().router.settings_file.save(changes))


def _self_test(_body: dict[str, Any]) -> dict[str, Any]:
    api.current().reporter.test_everything_again()
    return _page()


def _clear_demotions(_body: dict[str, Any]) -> dict[str, Any]:
    api.current().router.safety.clear_demotions()
    return _page()


def _get(work: Callable[[], dict[str, Any]]) -> Handler:
    async def handle(_request: web.Request) -> web.Response:
        return web.json_response(await asyncio.to_thread(work))

    return handle


def _refusal(status: int, cause: str) -> web.Response:
    return web.json_response({"error": cause}, status=status)


def _post(work: Callable[[dict[str, Any]], dict[str, Any]]) -> Handler:
    async def handle(request: web.Request) -> web.Response:
        # A form on another site cannot send this type without the browser asking first.
        if request.content_type != "application/json":
            return _refusal(415, "The body must be sent as application/json.")
        raw = b""
        async for chunk in request.content.iter_chunked(MOST_BODY_BYTES):
            raw += chunk
            if len(raw) > MOST_BODY_BYTES:
                return _refusal(413, f"The body is larger than {MOST_BODY_BYTES} bytes.")
        try:
            body = json.loads(raw or "{}")
            if not isinstance(body, dict):
                raise ValueError("The body must be a JSON object.")
            return web.json_response(await asyncio.to_thread(work, body))
        except (ValueError, RecursionError) as error:
            return _refusal(400, str(error))

    return handle


def register() -> None:
    server = getattr(getattr(sys.modules.get("server"), "PromptServer", None), "instance", None)
    if server is None:
        return  # a script is using ComfyUI as a library
    for name, read in (("report", _report), ("page", _page), ("settings", _settings)):
        server.routes.get(f"/attention_router/{name}")(_get(read))
    for name, change in (
        ("settings", _save_settings),
        ("self_test", _self_test),
        ("clear_demotions", _clear_demotions),
    ):
        server.routes.post(f"/attention_router/{name}")(_post(change))
