"""Looks inside messages, so that a test need not know their words."""

from attention_router.messages.message import Message


def within(*texts):
    """The values of every message in these, however deeply nested, by its code."""
    found = {}
    for text in texts:
        if isinstance(text, Message):
            found |= {text.code: text.values} | within(*text.values.values())
        elif isinstance(text, tuple | list):
            found |= within(*text)
    return found


def by(finding):
    return within(finding.summary, finding.fix, finding.detail)
