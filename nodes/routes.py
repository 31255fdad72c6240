"""The HTTP routes. Those that change anything are POST, and take no path or command."""

from __future__ import annotations

import asyncio
import json
import threading
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Any

from aiohttp import web

from ..messages.message import Text, in_every_language, in_words, said_by, say
from ..runtime import api
from ..runtime.comfy import host
from ..runtime.reporting.page import Page, Payload

MOST_BODY_BYTES, MOST_WORKFLOW_BYTES = 4096, 64 * 2**20
_FINDER_LOCK = threading.Lock()
Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]
# The only names that the folder of a search's frames holds.
_FRAME = r"{trial:[a-z]+}/{output:[0-9]}/{file:[0-9]+\.png|[0-9]+\.jpg|sound\.wav}"


def _finder() -> Any:
    with _FINDER_LOCK:  # it is made on first use, and there must be only one
        return api.current().finder


def _page() -> Page:
    return Page(api.current().reporter, api.current().router)


def _refusal(status: int, cause: Text) -> web.Response:
    """`error` is for programs, and `cause` for the page."""
    answer = {"error": str(cause), "cause": in_every_language(cause)}
    return web.json_response(answer, status=status)


def _handler(
    work: Callable[[Payload], Payload | Path], event: str = "", most: int = MOST_BODY_BYTES
) -> Handler:
    """Makes a route's handler. One that changes anything has an `event`, which every tab gets."""

    async def handle(request: web.Request) -> web.StreamResponse:
        # A form on another site cannot send this type without the browser asking first.
        if event and request.content_type != "application/json":
            return _refusal(415, say("page.not_json"))
        raw = bytearray()
        async for chunk in request.content.iter_chunked(MOST_BODY_BYTES):
            raw += chunk
            if len(raw) > most:
                return _refusal(413, say("page.too_large", most=most))
        try:
            given = json.loads(raw or "{}") if event else dict(request.query)
            if not isinstance(given, dict):
                raise ValueError(say("page.not_an_object"))
            answer = await asyncio.to_thread(work, {**given, **request.match_info})
        except (ValueError, RecursionError) as error:
            status = 404 if isinstance(error, LookupError) else 400 if event else 409
            return _refusal(status, said_by(error))
        if event:
            host.send(event, {})
        return web.FileResponse(answer) if isinstance(answer, Path) else web.json_response(answer)

    return handle


def register() -> None:
    """Adds the routes to ComfyUI's server."""
    routes = host.ROUTES.get()
    progress = partial(host.send, "attention_router.progress")
    reads: dict[str, Callable[[Payload], Payload | Path]] = {
        "report": lambda _: in_words(api.current().reporter.report(wait_for_gpu=False)),
        "page": lambda query: _page().report(query.get("prompt_id")),
        "settings": lambda _: _page().settings(),
        "script": lambda query: _page().script("triton_only" in query),
        "trials": lambda query: _finder().state(query),
        "searches": lambda _: {"searches": _finder().listed()},
        "searches/{id}": lambda query: _finder().read(query),
        f"searches/{{id}}/frames/{_FRAME}": lambda query: _finder().file(query),
    }
    changes: dict[str, Callable[[Payload], Payload]] = {
        "settings": lambda body: _page().save_settings(body),
        "repair_settings": lambda _: _page().repair_settings(),
        "self_test": lambda _: _page().self_test(progress),
        "clear_demotions": lambda _: _page().clear_demotions(),
        "offer": lambda body: _page().answer_offer(body),
        "forget": lambda body: _page().forget_model(body),
    }
    of_trials: dict[str, Callable[[Payload], Payload]] = {
        "searches": lambda body: _finder().start(body),
        "searches/{id}/trials": lambda body: _finder().add_trials(body),
        "searches/{id}/cancel": lambda body: _finder().read(_finder().cancel(body)),
        "searches/{id}/discard": lambda body: _finder().discard(body),
        "trials/plan": lambda body: _finder().plan(body),
        "trials/start": lambda body: _finder().state(_finder().start(body)),
        "trials/check": lambda body: _finder().check(body),
        "trials/use": lambda body: _finder().use(body),
        "trials/remember": lambda body: _finder().remember(body),
        "trials/cancel": lambda body: _finder().state(_finder().cancel(body)),
        "trials/discard": lambda body: _finder().state(_finder().discard(body)),
    }
    for name, work in of_trials.items():
        handler = _handler(work, "attention_router.trials", MOST_WORKFLOW_BYTES)
        routes.post(f"/attention_router/{name}")(handler)
    for name, read in reads.items():
        routes.get(f"/attention_router/{name}")(_handler(read))
    for name, change in changes.items():
        routes.post(f"/attention_router/{name}")(_handler(change, "attention_router.changed"))
