"""Reads versions as pip does, for comparing releases."""

from __future__ import annotations

import re
from functools import cache

Release = tuple[int, ...]


@cache
def parse(version: str | None) -> Release:
    """Empty where there is none. A nightly, such as 2.9.0a0+git, counts as the release it leads to.

    What follows the version is ignored: a build from source can add anything.
    """
    # Imported late, so that the command still starts without it, and says how to install it.
    from packaging.version import VERSION_PATTERN, Version

    found = re.match(VERSION_PATTERN, (version or "").strip(), re.VERBOSE | re.IGNORECASE)
    return Version(found[0]).release if found else ()


def dotted(release: Release) -> str:
    return ".".join(map(str, release))
