"""Reads a requirements.txt as far as it names packages."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

MOST_BYTES = 2**20


def name_of(requirement: Requirement) -> str:
    return canonicalize_name(requirement.name)


def parse(lines: Iterable[str], with_extras: bool = False) -> list[Requirement]:
    """Those that apply on this machine. A line that pip alone understands is left out."""
    found = []
    for line in lines:
        try:
            each = Requirement(re.split(r"(?:^|\s)(?:#|--)|\\$", line.strip())[0])
            if with_extras or not each.marker or each.marker.evaluate({"extra": ""}):
                each.marker = None
                found.append(each)
        except (ValueError, LookupError):
            continue
    return found


def lines_of(folder: str | Path | None) -> list[str]:
    if not folder:
        return []
    try:
        with Path(folder, "requirements.txt").open("rb") as file:
            data = file.read(MOST_BYTES)
    except (OSError, ValueError):
        return []
    return data.decode(json.detect_encoding(data), "replace").splitlines()


def overlap(first: SpecifierSet, second: SpecifierSet) -> bool:
    """Whether one version could meet both. If any can, one at a bound or just past it can."""
    both = first & second
    bounds = [found[0] for each in both if (found := re.match(r"\d+(\.\d+)*", each.version))]
    tries = ("0", *bounds, *(f"{bound}.0.0.1" for bound in bounds))
    return any(both.contains(version, prereleases=True) for version in tries)
