"""Finds the English that can reach the page, and compares it with the Chinese catalogue.

`python tests/support/sentences.py` prints what is missing or dead, as lines for the catalogue.
"""

import ast
import itertools
import json
import re
import sys
from functools import cache
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SOURCES = ("kernels/**/*.py", "runtime/**/*.py", "nodes/routes.py")
# By the start of a path, or as file::name for one function, class or constant.
NEVER_SHOWN = {
    "the terminal, and the install script's own text": (
        "runtime/cli.py",
        "runtime/tools/check.py",
        "runtime/tools/replay.py",
        "runtime/doctor/script_",
        "runtime/doctor/install_script.py::save",
        "runtime/doctor/install_script.py::failure",
        "runtime/doctor/wheel_contents.py",
        "runtime/guards/failure_dump.py::load",
        "runtime/guards/failure_dump.py::_segments",
        "runtime/hooks/comfy/startup.py",
        "runtime/system/process.py::_SLOW_JOBS",
        *(
            f"runtime/doctor/wheel_names.py::{name}"
            for name in "file_name judge _standard_tags _by_release _by_contents _untold".split()
        ),
    ),
    "the Markdown report, which is the bug report too": tuple(
        f"runtime/reporting/rendering.py::{name}"
        for name in (
            "shape_text _why _node _nodes _calls _sparse_layers _toolchain_rows report benchmark"
        ).split()
    ),
    "exceptions, which are shown as raw error text": (
        "kernels/flash_shim/",
        "runtime/calls/inputs.py",
        "runtime/calls/sparse_options.py",
        "runtime/calls/scope.py::use",
        "runtime/hooks/comfy/widgets.py",
        "runtime/hooks/packs/flash_import.py",
    ),
    "code, and patterns for other programs' text": (
        "kernels/triton_kernels/",
        "runtime/calls/errors.py",
        "runtime/doctor/shortage.py",
        "runtime/doctor/toolkits.py",
        "runtime/doctor/ptxas.py::_EMPTY_KERNEL",
        "runtime/doctor/triton_stages.py::_HELPER",
        "runtime/hooks/packs/in_place.py",
        "runtime/hooks/torch/sdpa_proxy.py",
        "runtime/reporting/chinese",
    ),
}
NOT_FOR_THE_PAGE = {
    # Names that the code uses within itself.
    *("like the query", "tokens first", "heads first", "side stream"),
    *("The temporary folder", "Triton's cache", "in {0}"),
    # torch's errors, a piece of a log line, a table in the docs, and an assertion.
    *("No available kernel", "No viable backend", "{0} in {1}"),
    *("H100 (1.0.6 and 2.2)", "answer() is for child processes"),
}
# Strings that are shown within a longer one, which the catalogue holds whole.
PART_OF = {
    ", {0} times sdpa's speed": "measured fastest, {0} times sdpa's speed",
    "{0} was {1}": "{0} was called",
    "unmasked": "{0} unmasked",
    "it returned {0} of shape {1}": "it raised TypeError: it returned {0} of shape {1}",
    "{0} already holds {1} captures": "A failing call was not saved: ValueError: {0}.",
}
PRODUCTS = {"Attention", "Router", "Python", "Triton", "torch", "cuDNN", "CUDA", "ABI"}
SEARCHES = re.compile(r"(log|progress|re)\.\w+|.*\.(startswith|endswith|removeprefix)")
PROGRAMMERS_ERRORS = {"TypeError", "RuntimeError", "ImportError", "AttributeError"}
HOLE = re.compile(r"\{(\w+)(?::\w+)?\}")


def _template(node):
    parts = node.values if isinstance(node, ast.JoinedStr) else [node]
    text = "".join(part.value if isinstance(part, ast.Constant) else "{0}" for part in parts)
    numbers = itertools.count()
    return HOLE.sub(lambda _: f"{{{next(numbers)}}}", text).strip()


def _is_text(node):
    return isinstance(node, ast.JoinedStr) or isinstance(getattr(node, "value", None), str)


def _shown_children(node):
    """Leaves out docstrings, log lines, what is searched for, and programmers' errors."""
    if isinstance(node, ast.Expr) and _is_text(node.value):
        return []
    if isinstance(node, ast.Compare):
        return [side for side in (node.left, *node.comparators) if not _is_text(side)]
    if isinstance(node, ast.Call):
        called = ast.unparse(node.func)
        if SEARCHES.fullmatch(called) or called in PROGRAMMERS_ERRORS:
            return []
        if called == "Cause":  # it starts with its pattern
            return node.args[1:3]
    if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "PLAINLY":
        return [pair.elts[1] for pair in node.value.elts]
    if isinstance(node, ast.Constant):
        return []
    if isinstance(node, ast.JoinedStr):
        return [part.value for part in node.values if isinstance(part, ast.FormattedValue)]
    return ast.iter_child_nodes(node)


def templates_in(node):
    if _is_text(node):
        yield _template(node), node
    for child in _shown_children(node):
        yield from templates_in(child)


def _name(statement):
    if isinstance(statement, ast.Assign):
        return ast.unparse(statement.targets[0])
    return getattr(statement, "name", "")


@cache
def statements():
    """Each top-level statement of the source, with its file::name."""
    paths = sorted(path for pattern in SOURCES for path in ROOT.glob(pattern))
    return [
        (f"{path.relative_to(ROOT).as_posix()}::{_name(statement)}", statement)
        for path in paths
        for statement in ast.parse(path.read_bytes()).body
    ]


def exemptions():
    return list(itertools.chain(*NEVER_SHOWN.values()))


def covers(exemption, place):
    return place == exemption if "::" in exemption else place.startswith(exemption)


@cache
def in_source():
    """Every string that could be shown, with {0}, {1} and so on for its values, and its place."""
    exempt = exemptions()
    return {
        template: f"{place.partition('::')[0]}:{node.lineno}"
        for place, statement in statements()
        if not any(covers(exemption, place) for exemption in exempt)
        for template, node in templates_in(statement)
    }


def is_prose(template):
    words = set(re.findall(r"[A-Za-z]{2,}", template)) - PRODUCTS
    is_code = template.endswith("-> Tensor") or template.startswith("#define")
    return " " in template and bool(words) and template not in NOT_FOR_THE_PAGE and not is_code


def catalogue():
    files = sorted((ROOT / "locales" / "zh").glob("messages*.json"))
    return [entry for file in files for entry in json.loads(file.read_bytes()).items()]


def missing():
    known = dict(catalogue())
    return {
        text: place
        for text, place in in_source().items()
        if is_prose(text) and text not in known and PART_OF.get(text) not in known
    }


def dead():
    alive = {*in_source(), *map(PART_OF.get, in_source())}
    return [english for english, _ in catalogue() if english not in alive]


if __name__ == "__main__":
    for english, place in missing().items():
        print(f'{place}\n  {json.dumps(english)}: "",')
    for english in dead():
        print(f"no longer in the source\n  {json.dumps(english)}")
    sys.exit(bool(missing() or dead()))
