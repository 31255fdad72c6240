"""Facts about installed packages that need no import of them."""

from __future__ import annotations

import importlib.machinery
import importlib.metadata
import importlib.util
from functools import cache
from pathlib import Path

UNKNOWN = "unknown version"  # stored results are found by it, so it cannot change
DISTRIBUTIONS = {
    "triton": ("triton-windows", "triton", "pytorch-triton"),
    "flash_attn_interface": ("flash_attn_3",),
}


def location(package: str) -> Path | None:
    """Finds a package's folder or file. A stub planted in sys.modules has none."""
    spec = importlib.machinery.PathFinder.find_spec(package)
    if spec is None or spec.origin is None:
        try:
            spec = importlib.util.find_spec(package)  # editable installs have their own finders
        except (ValueError, ImportError, AttributeError):
            return None
    if spec is None or not isinstance(spec.origin, str) or not Path(spec.origin).is_file():
        return None
    origin = Path(spec.origin)
    return origin.parent if origin.stem == "__init__" else origin


@cache
def version(package: str) -> str:
    """Returns the version that pip recorded for an import name."""
    for distribution in DISTRIBUTIONS.get(package, (package,)):
        try:
            return importlib.metadata.version(distribution)
        except importlib.metadata.PackageNotFoundError:
            continue
    return UNKNOWN
