"""Refactors a copy of ComfyUI as its maintainers might, with every caller kept working."""

import ast
import os
import re
import shutil
from pathlib import Path

from . import pack
from .server import Server

LEFT_OUT = ("tests", "tests-unit", "comfy_api_nodes", "blueprints", "models", ".*")
# Each file of nodes takes time to load, and ComfyUI starts without the others.
KEPT_EXTRAS = ("nodes_hunyuan.py", "nodes_model_advanced.py")
EXTRA = "added_by_the_maintainers"


# It keeps bytecode for later copies, and can call a function that was made async.
PRELUDE = """
import builtins, sys
sys.dont_write_bytecode = False
def finish(coroutine):
    try:
        coroutine.send(None)
    except StopIteration as stop:
        return stop.value
builtins.finish_coroutine = finish
"""


def _left_out(folder, names):
    if Path(folder).name == "comfy_extras":
        return [x for x in names if x.startswith("nodes_") and x not in KEPT_EXTRAS]
    return shutil.ignore_patterns(*LEFT_OUT)(folder, names) if "main.py" in names else []


class Copy:
    """A checkout, and the test nodes, which call it too. The router's pack is never changed."""

    def __init__(self, original, folder):
        """`original` is a checkout, or an unchanged Copy that has run, and so has its bytecode."""
        self.root, self.base = folder / "ComfyUI", folder / "base"
        packs = self.base / "custom_nodes"
        if isinstance(original, Copy):
            shutil.copytree(original.root, self.root, copy_function=os.link)
            shutil.copytree(original.base / "custom_nodes", packs, copy_function=os.link)
        else:
            shutil.copytree(original, self.root, ignore=_left_out)
            shutil.copytree(Path(__file__).with_name("comfy_nodes"), packs / "comfy_nodes")
            pack.copy_to(packs / "attention-router")
            (main := self.root / "main.py").write_text(PRELUDE + main.read_text("utf-8"), "utf-8")
        files = [*self.root.rglob("*.py"), *(packs / "comfy_nodes").glob("*.py")]
        self.sources = {file: file.read_text("utf-8") for file in files}
        self._as_copied = dict(self.sources)

    def edit(self, pattern, replacement, only="", must=True, holding=""):
        """Replaces a pattern in every file whose path ends with `only`. `holding` saves time."""
        count = 0
        for file, text in self.sources.items():
            if holding in text and file.as_posix().endswith(only):
                self.sources[file], found = re.subn(pattern, replacement, text)
                count += found
        assert count or not must, f"nothing matches {pattern}"
        return count

    def move(self, old, new):
        """Moves a module, by its dotted names."""
        source, target = (self.root / f"{x.replace('.', '/')}.py" for x in (old, new))
        self.sources[target] = self.sources.pop(source)
        source.unlink()

    def change_signature(self, module, name, callers, how):
        """`callers` is a pattern for the called expression. It says whether there was a `def`."""
        home = self.root / f"{module.replace('.', '/')}.py"
        plain = r"def" if how == "async" else r"(async )?def"
        if not re.search(rf"(?m)^ *{plain} {name}\(", self.sources.get(home, "")):
            return False
        for file, text in self.sources.items():
            if f"{name}(" in text:
                change = _Change(name, file == home, callers, how)
                self.sources[file] = ast.unparse(change.visit(ast.parse(text)))
        return True

    def server(self, router=True):
        for file, text in self.sources.items():
            if text != self._as_copied.get(file):
                file.unlink(missing_ok=True)  # it is a link to the original's
                file.write_text(text, "utf-8")
        for folder in ("no-frontend", "user"):
            (self.base / folder).mkdir()
        if not router:
            shutil.rmtree(self.base / "custom_nodes" / "attention-router")
        return Server(self.root, self.base, warm=True)


class _Change(ast.NodeTransformer):
    def __init__(self, name, is_home, callers, how):
        self.name, self.is_home, self.callers, self.how = name, is_home, callers, how

    def visit_FunctionDef(self, node):
        self.generic_visit(node)
        if not (self.is_home and node.name == self.name):
            return node
        parameters = node.args
        if self.how == "leading":
            is_method = bool(parameters.args) and parameters.args[0].arg == "self"
            parameters.args.insert(is_method, ast.arg(EXTRA))
        elif self.how == "keyword":
            parameters.kwonlyargs.append(ast.arg(EXTRA))
            parameters.kw_defaults.append(None)
        else:
            return ast.AsyncFunctionDef(**vars(node))
        return node

    visit_AsyncFunctionDef = visit_FunctionDef

    def visit_Call(self, node):
        self.generic_visit(node)
        called = getattr(node.func, "attr", getattr(node.func, "id", ""))
        if called != self.name or not re.search(self.callers, ast.unparse(node.func)):
            return node
        if self.how == "leading":
            node.args.insert(0, ast.Constant(None))
        elif self.how == "keyword":
            node.keywords.append(ast.keyword(EXTRA, ast.Constant(None)))
        else:
            return ast.Call(ast.Name("finish_coroutine"), [node], [])
        return node
