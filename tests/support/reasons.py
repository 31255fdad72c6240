"""Builds and takes apart messages, so that no test depends on their words."""

from . import pack

_message = pack.module("messages.message")
say, about = _message.say, pack.module("runtime.routing.request").about
SELECTOR = pack.module("runtime.calls.choice").selector_source("3", "Quick")


def within(content):
    """Every message in it, outermost first."""
    if isinstance(content, _message.Message):
        yield content
        content = content.values
    if isinstance(content, dict | list | tuple):
        for each in content.values() if isinstance(content, dict) else content:
            yield from within(each)


def codes(content):
    return [message.code for message in within(content)]


def values(content, code):
    """Of the one message in it that has this code."""
    (found,) = (message for message in within(content) if message.code == code)
    return found.values
