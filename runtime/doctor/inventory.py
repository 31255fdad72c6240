"""Lists what pip has installed, what each package requires, and which of its files are there.

`packaging` is imported late, so that the command starts without it and says how to install it.
"""

from __future__ import annotations

import contextlib
import importlib.metadata
import os
import re
import sys
from base64 import urlsafe_b64encode
from collections.abc import Collection, Iterable, Iterator
from functools import cache, cached_property
from hashlib import sha256
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from packaging.requirements import Requirement

Release = tuple[int, ...]
COMPILED = (".pyd", ".so")
CODE = (".py", ".dll", *COMPILED)


@cache
def parse_release(version: str | None) -> Release:
    """Reads a version's numbers, if any. A nightly such as 2.9.0a0+git counts as its release.

    What follows the version is ignored: a build from source can add anything.
    """
    from packaging.version import VERSION_PATTERN, Version

    found = re.match(VERSION_PATTERN, (version or "").strip(), re.VERBOSE | re.IGNORECASE)
    return Version(found[0]).release if found else ()


def dotted(release: Release) -> str:
    """Writes a release as text."""
    return ".".join(map(str, release))


def normalize(name: str) -> str:
    """Spells a package's name as pip compares it."""
    return re.sub(r"[-_.]+", "-", name).lower()


def module_in(entry: Path) -> str:
    """Names the module in an entry of site-packages, which may read name-1.0-py3.12.egg."""
    return re.split(r"[.-]", entry.name)[0]


def parse_requirements(lines: Iterable[str]) -> list[Requirement]:
    """Returns those that apply on this machine, without the lines that pip alone understands."""
    from packaging.requirements import Requirement

    found = []
    for line in lines:
        with contextlib.suppress(ValueError, LookupError):
            each = Requirement(re.split(r"(?:^|\s)(?:#|--)|\\$", line.strip())[0])
            if not each.marker or each.marker.evaluate({"extra": ""}):
                each.name, each.marker = normalize(each.name), None
                found.append(each)
    return found


class Distribution:
    """One installed package, as its record in site-packages tells of it, however damaged."""

    def __init__(self, info: Path) -> None:
        self.info, self.site = info, info.parent
        self._folder = info / "EGG-INFO" if info.suffix == ".egg" else info
        self._spelt, version, *_ = (*info.stem.split("-"), "")
        self.name = normalize(self._spelt)
        # Only a link to a source folder, from `setup.py develop`, has no version in its name.
        declared = (x[8:].strip() for x in self._lines("PKG-INFO") if x.startswith("Version:"))
        self.version = version or next(declared, "")
        self.label = f"{self.name} {self.version}".strip()

    def _lines(self, file: str) -> Iterator[str]:
        with contextlib.suppress(OSError):
            yield from (self._folder / file).read_text("utf-8", "replace").splitlines()

    @property
    def has_metadata(self) -> bool:
        """Whether its version can be read from its record, as other libraries and pip do."""
        lines = self._lines("METADATA")
        return self.info.suffix != ".dist-info" or any(x.startswith("Version:") for x in lines)

    @cached_property
    def declared(self) -> list[str]:
        """Its requirements as they are written, with those for extras and other systems."""
        try:
            return importlib.metadata.PathDistribution(self._folder).requires or []
        except (OSError, ValueError, TypeError, KeyError):
            return []

    @cached_property
    def requires(self) -> list[Requirement]:
        """Its requirements on this machine."""
        return parse_requirements(self.declared)

    @cached_property
    def files(self) -> dict[str, str]:
        """The size that pip recorded for each file of code, by its path."""
        rows = (line.replace('"', "").rsplit(",", 2) for line in self._lines("RECORD"))
        sizes = {row[0].replace("\\", "/"): row[2] for row in rows if len(row) == 3}
        return {x: size for x, size in sizes.items() if x.endswith(CODE) and not x.startswith("..")}

    @cached_property
    def is_compiled(self) -> bool:
        """Whether it has compiled modules. `setup.py install` lists them in other files."""
        names = self.files or [*self._lines("installed-files.txt"), *self._lines("native_libs.txt")]
        return any(name.endswith(COMPILED) for name in names)

    @cached_property
    def modules(self) -> set[str]:
        """The top-level modules that it provides."""
        tops = {file.partition("/")[0].partition(".")[0] for file in self.files}
        return tops or {*self._lines("top_level.txt"), self._spelt}

    @property
    def module(self) -> str:
        """The name that it is imported by, or the likeliest of several."""
        own = self.name.replace("-", "_")
        is_package = {name: f"{name}/__init__.py" in self.files for name in self.modules}
        return min(
            is_package, key=lambda x: (x != own, x not in own, x == "tests", not is_package[x], x)
        )

    def is_edited(self, name: str) -> bool:
        """Says whether a file differs from pip's hash. A user's fix often keeps its size."""
        digest = urlsafe_b64encode(sha256((self.site / name).read_bytes()).digest()).decode()
        rows = [line for line in self._lines("RECORD") if line.startswith(f"{name},sha256=")]
        return any(digest.rstrip("=") not in row for row in rows)

    def damage(self, in_use: Collection[Path] | None = None) -> Iterator[Path]:
        """Lists files that are gone or emptied, and those in use that changed. Users patch some."""
        if not self.has_metadata:
            yield self.info / "METADATA"
        for name, recorded in self.files.items():
            if "test" in name.rpartition("/")[0]:
                continue  # repackers leave these out
            file = self.site / name
            size = os.path.getsize(file) if os.path.isfile(file) else None
            matters = not size or in_use is None or file in in_use or file.suffix in COMPILED
            if size is None or (matters and recorded not in ("", str(size))):
                yield file


class Inventory:
    """Every package on this Python's path. The folders are read once, when first asked about."""

    @cached_property
    def entries(self) -> list[Path]:
        """All that the folders on the path hold."""
        folders = dict.fromkeys(Path(os.path.abspath(entry)) for entry in sys.path)
        return [path for folder in filter(os.path.isdir, folders) for path in folder.glob("*")]

    @cached_property
    def all(self) -> list[Distribution]:
        """Every record, in the order in which Python would meet them."""
        kinds = (".dist-info", ".egg-info", ".egg")
        found = (path for path in self.entries if path.suffix in kinds and path.name[0] != "~")
        return list(map(Distribution, found))

    @cached_property
    def _sites(self) -> set[Path]:
        return {each.site for each in self.all if each.info.suffix == ".dist-info"}

    def get(self, name: str) -> Distribution | None:
        """Returns the package that pip knows by this name."""
        name = normalize(name)
        return next((each for each in self.all if each.name == name), None)

    def records_of(self, package: Distribution) -> list[Distribution]:
        """Lists a package's records in its own folder, of which there should be one."""
        return [x for x in self.all if (x.name, x.site) == (package.name, package.site)]

    def meets(self, requirement: Requirement) -> bool:
        """Tells whether a package is installed in a version that the requirement allows."""
        from packaging.version import InvalidVersion, Version

        found = self.get(requirement.name)
        try:
            return bool(found and requirement.specifier.contains(Version(found.version), True))
        except InvalidVersion:
            return True

    def lags(self, requirement: Requirement) -> bool:
        """Tells whether a package is absent or too old. One that is too new often works."""
        if not (found := self.get(requirement.name)):
            return True
        floors = (x.version for x in requirement.specifier if x.operator in (">=", ">", "==", "~="))
        is_older = any(parse_release(found.version) < parse_release(floor) for floor in floors)
        return is_older and not self.meets(requirement)

    def providers(self, module: str) -> list[Distribution]:
        """Lists the packages that provide a top-level module."""
        return [each for each in self.all if module in each.modules]

    def top_folder(self, path: str | Path) -> Path | None:
        """Returns the entry of site-packages that holds this path."""
        file = Path(path)
        return next((each for each in (file, *file.parents) if each.parent in self._sites), None)

    def owner(self, path: str | Path) -> Distribution | None:
        """Returns the package that a file or folder belongs to."""
        if not (top := self.top_folder(path)):
            return None
        found = [x for x in self.providers(module_in(top)) if x.site == top.parent]
        name = Path(path).relative_to(top.parent).as_posix()
        return next((each for each in found if name in each.files), next(iter(found), None))
