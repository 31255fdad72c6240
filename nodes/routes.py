"""The HTTP routes. Those that change anything are POST, and take no path or command."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Awaitable, Callable, Mapping
from functools import partial

from aiohttp import web

from ..messages.message import Text, in_every_language, in_words, said_by, say
from ..runtime import api
from ..runtime.comfy import host
from ..runtime.reporting.page import Page, Payload

MOST_BODY_BYTES, MOST_WORKFLOW_BYTES = 4096, 64 * 2**20
Handler = Callable[[web.Request], Awaitable[web.Response]]


def _page() -> Page:
    return Page(api.current().reporter, api.current().router)


def _refusal(status: int, cause: Text) -> web.Response:
    """`error` is for programs, and `cause` for the page."""
    answer = {"error": str(cause), "cause": in_every_language(cause)}
    return web.json_response(answer, status=status)


def _get(work: Callable[[Mapping[str, str]], Payload]) -> Handler:
    async def handle(request: web.Request) -> web.Response:
        try:
            return web.json_response(await asyncio.to_thread(work, request.query))
        except ValueError as error:
            return _refusal(409, said_by(error))

    return handle


def _post(
    work: Callable[[Payload], Payload],
    tell_every_tab: Callable[[], object],
    most: int = MOST_BODY_BYTES,
) -> Handler:
    async def handle(request: web.Request) -> web.Response:
        # A form on another site cannot send this type without the browser asking first.
        if request.content_type != "application/json":
            return _refusal(415, say("page.not_json"))
        raw = bytearray()
        async for chunk in request.content.iter_chunked(MOST_BODY_BYTES):
            raw += chunk
            if len(raw) > most:
                return _refusal(413, say("page.too_large", most=most))
        try:
            body = json.loads(raw or "{}")
            if not isinstance(body, dict):
                raise ValueError(say("page.not_an_object"))
            answer = await asyncio.to_thread(work, body)
        except (ValueError, RecursionError) as error:
            return _refusal(400, said_by(error))
        tell_every_tab()
        return web.json_response(answer)

    return handle


def register() -> None:
    """Adds the routes to ComfyUI's server."""
    routes = host.ROUTES.get()
    changed = partial(host.send, "attention_router.changed", {})
    progress = partial(host.send, "attention_router.progress")
    reads: dict[str, Callable[[Mapping[str, str]], Payload]] = {
        "report": lambda _: in_words(api.current().reporter.report(wait_for_gpu=False)),
        "page": lambda query: _page().report(query.get("prompt_id")),
        "settings": lambda _: _page().settings(),
        "script": lambda query: _page().script("triton_only" in query),
        "trials": lambda _: api.current().finder.state(),
    }
    changes: dict[str, Callable[[Payload], Payload]] = {
        "settings": lambda body: _page().save_settings(body),
        "repair_settings": lambda _: _page().repair_settings(),
        "self_test": lambda _: _page().self_test(progress),
        "clear_demotions": lambda _: _page().clear_demotions(),
        "offer": lambda body: _page().answer_offer(body),
    }
    of_trials: dict[str, Callable[[Payload], Payload]] = {
        "plan": lambda body: api.current().finder.plan(body),
        "start": lambda body: api.current().finder.start(body),
        "use": lambda body: api.current().finder.use(body),
        "cancel": lambda _: api.current().finder.cancel(),
        "discard": lambda _: api.current().finder.discard(),
    }
    searched = partial(host.send, "attention_router.trials", {})
    for name, work in of_trials.items():
        handler = _post(work, searched, MOST_WORKFLOW_BYTES)
        routes.post(f"/attention_router/trials/{name}")(handler)
    for name, read in reads.items():
        routes.get(f"/attention_router/{name}")(_get(read))
    for name, change in changes.items():
        routes.post(f"/attention_router/{name}")(_post(change, changed))
