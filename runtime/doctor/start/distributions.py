"""What pip believes is installed, against the files that are really there."""

from __future__ import annotations

import importlib.metadata
import os
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from . import requirements

CODE = (".py", ".pyd", ".so", ".dll")


def module_in(entry: Path) -> str:
    """Of an entry of site-packages. `setup.py install` leaves one such as name-1.0-py3.12.egg."""
    return re.split(r"[.-]", entry.name)[0]


class Distribution:
    def __init__(self, info: Path) -> None:
        self.info, self.site = info, info.parent
        self._parts = info.name.rpartition(".")[0].split("-")
        self.name: str = canonicalize_name(self._parts[0])

    def _lines(self, file: str) -> list[str]:
        try:
            folder = self.info / "EGG-INFO" if self.info.suffix == ".egg" else self.info
            return (folder / file).read_text("utf-8", "replace").splitlines()
        except OSError:
            return []

    @cached_property
    def declared_version(self) -> str:
        """Empty where its metadata is gone, which is what libraries that check it stumble on."""
        lines = self._lines("METADATA") or self._lines("PKG-INFO")
        return next((x[8:].strip() for x in lines if x.startswith("Version:")), "")

    @property
    def version(self) -> str:
        return self.declared_version or "".join(self._parts[1:2])

    @property
    def label(self) -> str:
        return f"{self.name} {self.version}".strip()

    @cached_property
    def declared(self) -> list[str]:
        try:
            return importlib.metadata.PathDistribution(self.info).requires or []
        except (OSError, ValueError, TypeError, KeyError):
            return []

    @cached_property
    def requires(self) -> list[Requirement]:
        return requirements.parse(self.declared)

    @cached_property
    def sizes(self) -> dict[str, int | None]:
        """Of its files of code."""
        rows = (line.replace('"', "").rsplit(",", 2) for line in self._lines("RECORD"))
        return {
            row[0].replace("\\", "/"): int(row[2]) if row[2].isdecimal() else None
            for row in rows
            if len(row) == 3 and row[0].endswith(CODE) and not row[0].startswith("..")
        }

    @cached_property
    def modules(self) -> set[str]:
        tops = {file.partition("/")[0].partition(".")[0] for file in self.sizes}
        return tops or {*self._lines("top_level.txt"), self._parts[0]}

    def damage(self, in_use: Iterable[str] | None = None) -> Iterator[str]:
        """Files that are gone, and those in use that are another size. Users patch others."""
        if self.info.suffix == ".dist-info" and not self.declared_version:
            yield str(self.info / "METADATA")
        used = None if in_use is None else set(map(Path, in_use))
        for name, size in self.sizes.items():
            if "test" in name.rpartition("/")[0]:
                continue  # repackers leave these out
            try:
                is_other = (file := self.site / name).stat().st_size != size and size is not None
                if is_other and (used is None or file in used or file.suffix in (".pyd", ".so")):
                    yield str(file)
            except OSError:
                yield str(file)


class Installed:
    def __init__(self) -> None:
        self.by_name: dict[str, list[Distribution]] = defaultdict(list)
        self.set_aside: list[Path] = []  # by a pip that was cut off, or found a file in use
        for site in dict.fromkeys(Path(os.path.abspath(entry)) for entry in sys.path):
            for path in site.glob("*") if os.path.isdir(site) else ():
                if path.name.startswith("~") and site.name.endswith("-packages"):
                    self.set_aside.append(path)
                elif path.suffix in (".dist-info", ".egg-info", ".egg"):
                    self.by_name[(found := Distribution(path)).name].append(found)
        self.all = [each for found in self.by_name.values() for each in found]
        self.sites = {each.site for each in self.all if each.info.suffix == ".dist-info"}

    def get(self, name: str) -> Distribution | None:
        return next(iter(self.by_name.get(canonicalize_name(name), ())), None)

    def meets(self, requirement: Requirement) -> bool:
        found = self.get(requirement.name)
        try:
            return bool(found and requirement.specifier.contains(Version(found.version), True))
        except InvalidVersion:
            return True

    def lags(self, requirement: Requirement) -> bool:
        """Whether it is absent or too old. One that is too new often works."""
        if not (found := self.get(requirement.name)):
            return True
        bounds = (
            each.version.rstrip(".*")
            for each in requirement.specifier
            if each.operator in (">=", ">", "==", "~=")
        )
        return not self.meets(requirement) and any(
            Version(found.version) < Version(x) for x in bounds
        )

    def providers(self, module: str) -> list[Distribution]:
        return [each for each in self.all if module in each.modules]

    def top_folder(self, path: str) -> Path | None:
        """The entry of site-packages that holds this path."""
        file = Path(path)
        return next((each for each in (file, *file.parents) if each.parent in self.sites), None)

    def owner(self, path: str) -> Distribution | None:
        if not (top := self.top_folder(path)):
            return None
        found = [x for x in self.providers(module_in(top)) if x.site == top.parent]
        name = Path(path).relative_to(top.parent).as_posix()
        return next((each for each in found if name in each.sizes), next(iter(found), None))
