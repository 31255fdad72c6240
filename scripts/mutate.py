"""Breaks the source in one small way at a time, and lists the breaks that no test notices.

Usage: python scripts/mutate.py FILE... -- TEST_FILE...   (with .venv's Python; it needs fork)

A break switches off one `if` or one operand of `and` or `or`, or drops one part of a key. Only
the tests that reach the line are run, and the files on disk are never changed.
"""

from __future__ import annotations

import ast
import importlib
import importlib.machinery
import json
import multiprocessing
import os
import signal
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import pytest

ROOT = Path(__file__).resolve().parents[1]
KEY_NAMES = {"key", "keys", "known_by", "who", "owner"}
KEY_FUNCTIONS = {"key", "family", "shape_class", "pairing", "_shape", "_sizes", "_decoding_key"}
SECONDS_PER_BREAK = 120
OPTIONS = ["-q", "-p", "no:cacheprovider", "-m", "not slow", "--assert=plain"]


class Break(NamedTuple):
    file: str
    line: int
    what: str
    source: str


def _keys(tree: ast.AST) -> Iterator[list[ast.expr]]:
    """The parts of each cache key and fingerprint."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and ast.unparse(node.func).endswith("digest"):
            yield node.args
        values: list[ast.expr | None] = []
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) in KEY_NAMES:
            values = [node.value]
        if isinstance(node, ast.FunctionDef) and node.name in KEY_FUNCTIONS:
            values = [inner.value for inner in ast.walk(node) if isinstance(inner, ast.Return)]
        yield from (value.elts for value in values if isinstance(value, ast.Tuple))


def breaks(path: Path) -> Iterator[Break]:
    tree = ast.parse(path.read_bytes())

    def replacing(parts: list[ast.expr], index: int, value: object) -> Break:
        original = parts[index]
        parts[index] = ast.Constant(value)  # type: ignore[arg-type]
        source, parts[index] = ast.unparse(tree), original
        return Break(str(path), original.lineno, f"{ast.unparse(original)} -> {value}", source)

    for node in list(ast.walk(tree)):
        if isinstance(node, ast.BoolOp):
            neutral = isinstance(node.op, ast.And)
            yield from (replacing(node.values, n, neutral) for n in range(len(node.values)))
        elif isinstance(node, ast.If) and not isinstance(node.test, ast.BoolOp):
            if (test := node.test) and ast.unparse(test) != "TYPE_CHECKING":
                node.test = ast.BoolOp(ast.And(), [test, ast.Constant(False)])
                source, node.test = ast.unparse(tree), test
                yield Break(str(path), test.lineno, f"if {ast.unparse(test)} -> never", source)
    for parts in list(_keys(tree)):
        yield from (replacing(parts, n, None) for n in range(len(parts)))


class Coverage:
    """A pytest plugin: which tests reach each line, the quickest first."""

    def __init__(self, files: set[str]) -> None:
        self.files, self.seconds, self.test = files, dict[str, float](), ""
        self.tests: dict[str, set[str]] = defaultdict(set)

    def _trace(self, frame: FrameType, _event: str, _argument: object) -> Any:
        if frame.f_code.co_filename in self.files:
            self.tests[f"{frame.f_code.co_filename}:{frame.f_lineno}"].add(self.test)
            return self._trace
        return None

    def pytest_runtest_setup(self, item: Any) -> None:
        self.test = item.nodeid
        sys.settrace(self._trace)

    def pytest_runtest_logreport(self, report: Any) -> None:
        self.seconds[report.nodeid] = self.seconds.get(report.nodeid, 0) + report.duration

    def by_line(self) -> dict[str, list[str]]:
        return {
            line: sorted(tests, key=self.seconds.__getitem__) for line, tests in self.tests.items()
        }


def _silence() -> None:
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)


def _cover(files: set[str], tests: list[str]) -> dict[str, list[str]]:
    coverage = Coverage(files)
    if pytest.main([*OPTIONS, *tests], plugins=[coverage]):
        raise RuntimeError("The tests must pass before anything is broken.")
    sys.settrace(None)
    return coverage.by_line()


def _is_noticed(task: tuple[Break, list[str]]) -> tuple[Break, bool]:
    broken, tests = task
    if not tests:
        return broken, False
    if child := os.fork():
        return broken, os.waitpid(child, 0)[1] != 0
    loader: Any = importlib.machinery.SourceFileLoader
    usual = loader.get_code
    loader.get_code = lambda self, name: (
        self.source_to_code(broken.source, self.path)
        if self.path == broken.file
        else usual(self, name)
    )
    _silence()
    signal.alarm(SECONDS_PER_BREAK)
    with tempfile.TemporaryDirectory() as folder:
        status = pytest.main(
            [*OPTIONS, "-x", "--tb=no", "-p", "no:timeout", f"--basetemp={folder}", *tests]
        )
    os._exit(status)


def main(words: list[str]) -> int:
    os.chdir(ROOT)
    files, tests = words[: words.index("--")], words[words.index("--") + 1 :]
    paths = [Path(file).resolve() for file in files]
    os.environ["TRITON_INTERPRET"] = "1"
    for module in ("torch", "torch._dynamo", "torch.nn.attention.bias"):  # once, for every fork
        importlib.import_module(module)
    forking = multiprocessing.get_context("fork")
    with forking.Pool(1) as pool:
        reaching = pool.apply(_cover, (set(map(str, paths)), tests))
    tasks = [(b, reaching.get(f"{b.file}:{b.line}", [])) for path in paths for b in breaks(path)]
    unnoticed = 0
    with forking.Pool() as pool:
        for broken, noticed in pool.imap(_is_noticed, tasks):
            if not noticed:
                unnoticed += 1
                print(f"{os.path.relpath(broken.file)}:{broken.line}: {broken.what}", flush=True)
    print(json.dumps({"breaks": len(tasks), "unnoticed": unnoticed}))
    return int(unnoticed > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
