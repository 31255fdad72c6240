"""Fixtures for the doctor's tests."""

import pytest
from support import installing


@pytest.fixture
def site(tmp_path, monkeypatch):
    """Installs a package ahead of the real ones. The child that imports it gets an empty torch."""
    installing.write(tmp_path / "site", {"torch/__init__.py": ""})
    monkeypatch.syspath_prepend(tmp_path / "site")

    def install(name, source, version=None, more=(), requires=()):
        files = {f"{name}/__init__.py": source, **dict(more)}
        if version:
            files = installing.package(name, version, source, requires=requires) | files
            files[f"{name}-{version}.dist-info/RECORD"] = "".join(f"{f},,\n" for f in files)
        installing.write(tmp_path / "site", files)
        monkeypatch.syspath_prepend(tmp_path / "site")  # which also clears Python's caches
        return tmp_path / "site"

    return install
