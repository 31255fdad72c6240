"""Lists what pip has installed, what each package requires, and which of its files are there.

`packaging` is imported late, so that the command starts without it and says how to install it.
"""

from __future__ import annotations

import contextlib
import importlib.metadata
import os
import re
import sys
from collections.abc import Iterable, Iterator
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ..system.storage import read_text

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


def _parse_requirements(lines: Iterable[str]) -> list[Requirement]:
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


def read_requirements(folder: str | Path) -> list[Requirement]:
    """Reads the requirements.txt in a folder, if there is one."""
    return _parse_requirements(read_text(Path(folder, "requirements.txt")).splitlines())


class RecordedFile(NamedTuple):
    """What pip noted of a file as it installed it."""

    hash: str  # as in sha256=...
    size: int | None


class Distribution:
    """One installed package, as its record in site-packages tells of it, however damaged."""

    def __init__(self, info: Path) -> None:
        self.info, self.site = info, info.parent
        self._folder = info / "EGG-INFO" if info.suffix == ".egg" else info
        self._parts = info.name.rpartition(".")[0].split("-")
        self.name = normalize(self._parts[0])

    def _lines(self, file: str) -> list[str]:
        try:
            return (self._folder / file).read_text("utf-8", "replace").splitlines()
        except OSError:
            return []

    @cached_property
    def declared_version(self) -> str:
        """The version in its metadata. Where that is gone, libraries that check it stumble."""
        lines = self._lines("METADATA") or self._lines("PKG-INFO")
        return next((x[8:].strip() for x in lines if x.startswith("Version:")), "")

    @property
    def version(self) -> str:
        """The version in its metadata, or else in its folder's name."""
        return self.declared_version or "".join(self._parts[1:2])

    @property
    def label(self) -> str:
        """Its name and version, for the user."""
        return f"{self.name} {self.version}".strip()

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
        return _parse_requirements(self.declared)

    @cached_property
    def files(self) -> dict[str, RecordedFile]:
        """Its files of code as pip recorded them, by their path in site-packages."""
        rows = (line.replace('"', "").rsplit(",", 2) for line in self._lines("RECORD"))
        return {
            row[0].replace("\\", "/"): RecordedFile(
                row[1], int(row[2]) if row[2].isdecimal() else None
            )
            for row in rows
            if len(row) == 3 and row[0].endswith(CODE) and not row[0].startswith("..")
        }

    @cached_property
    def is_compiled(self) -> bool:
        """Whether it has compiled modules. `setup.py install` lists them in other files."""
        names = self.files or [*self._lines("installed-files.txt"), *self._lines("native_libs.txt")]
        return any(name.endswith(COMPILED) for name in names)

    @cached_property
    def modules(self) -> set[str]:
        """The top-level modules that it provides."""
        tops = {file.partition("/")[0].partition(".")[0] for file in self.files}
        return tops or {*self._lines("top_level.txt"), self._parts[0]}

    @property
    def module(self) -> str:
        """The name that it is imported by, or the likeliest of several."""
        own = self.name.replace("-", "_")
        is_package = {name: f"{name}/__init__.py" in self.files for name in self.modules}
        return min(
            is_package, key=lambda x: (x != own, x not in own, x == "tests", not is_package[x], x)
        )

    def damage(self, in_use: Iterable[str] | None = None) -> Iterator[str]:
        """Lists files that are gone, and those in use that are another size. Users patch others."""
        if self.info.suffix == ".dist-info" and not self.declared_version:
            yield str(self.info / "METADATA")
        used = None if in_use is None else set(map(Path, in_use))
        for name, recorded in self.files.items():
            if "test" in name.rpartition("/")[0]:
                continue  # repackers leave these out
            file = self.site / name
            try:
                is_other = recorded.size not in (file.stat().st_size, None)
            except OSError:
                yield str(file)
                continue
            if is_other and (used is None or file in used or file.suffix in COMPILED):
                yield str(file)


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

    def top_folder(self, path: str) -> Path | None:
        """Returns the entry of site-packages that holds this path."""
        file = Path(path)
        return next((each for each in (file, *file.parents) if each.parent in self._sites), None)

    def owner(self, path: str) -> Distribution | None:
        """Returns the package that a file or folder belongs to."""
        if not (top := self.top_folder(path)):
            return None
        found = [x for x in self.providers(module_in(top)) if x.site == top.parent]
        name = Path(path).relative_to(top.parent).as_posix()
        return next((each for each in found if name in each.files), next(iter(found), None))
