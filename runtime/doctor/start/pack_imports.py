"""Reads from a pack's source what it imports as it loads. Running it could start pip."""

from __future__ import annotations

import ast
import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from .trace import MODULE_LEVEL, Frame

PLANTS_FLASH = re.compile(rb"""^[^#\n]*sys\.modules\[.flash_attn.\]\s*=""", re.M)
_SUPPLIES_ITSELF = re.compile(rb"""sys\.(path|modules)|["' ]pip["' ]|addsitedir""")


class Step(NamedTuple):
    frame: Frame
    module: str  # empty where the pack puts an empty flash_attn in place of a missing one
    names: tuple[str, ...] = ()
    may_be_absent: bool = False  # the pack may install it, or have a copy


class _Reader:
    def __init__(self, pack: Path) -> None:
        self._pack, self._seen = pack, set[Path]()
        self._supplies_itself = False

    def _is_bundled(self, name: str) -> bool:
        places = (f"{'*/' * depth}{name}{end}" for depth in range(3) for end in ("", ".py"))
        return self._pack.is_dir() and any(any(self._pack.glob(place)) for place in places)

    def _relative(self, file: Path, node: ast.ImportFrom) -> Iterator[Step]:
        parts = (node.module or "").split(".")
        base = Path(os.path.normpath(file.joinpath(*[".."] * node.level)))
        modules = [base.joinpath(*parts[: n + 1]) for n in range(len(parts))]
        for module in (*modules, *(modules[-1] / alias.name for alias in node.names)):
            for source in (module / "__init__.py", Path(f"{module}.py")):
                if os.path.isfile(source):
                    yield from self.steps(source)

    def steps(self, file: Path) -> Iterator[Step]:
        """Only the imports that nothing guards: any under `try` or `if` may be optional."""
        if file in self._seen:
            return
        self._seen.add(file)
        source = file.read_bytes()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            statements = ast.parse(source, str(file)).body
        self._supplies_itself |= bool(_SUPPLIES_ITSELF.search(source))
        if PLANTS_FLASH.search(source):
            yield Step(Frame(str(file), 0, MODULE_LEVEL), "")
        for node in statements:
            wanted: list[tuple[str, tuple[str, ...]]] = []
            if isinstance(node, ast.Import):
                wanted = [(alias.name, ()) for alias in node.names]
            elif isinstance(node, ast.ImportFrom) and node.level:
                yield from self._relative(file, node)
            elif isinstance(node, ast.ImportFrom):
                wanted = [(str(node.module), tuple(x.name for x in node.names if x.name != "*"))]
            for module, names in wanted:
                if not (self._supplies_itself and self._is_bundled(module.partition(".")[0])):
                    frame = Frame(str(file), node.lineno, MODULE_LEVEL)
                    yield Step(frame, module, names, self._supplies_itself)


def steps(pack: Path) -> Iterator[Step]:
    """Raises as ComfyUI would where a file is missing, or is not Python."""
    return _Reader(pack).steps(pack if pack.is_file() else pack / "__init__.py")
