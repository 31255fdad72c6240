"""Loads the checkout as `attention_router` without putting its root on sys.path."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def load():
    # On the path, the pack's `nodes` and `kernels` would shadow ComfyUI's and transformers'.
    sys.path[:] = [entry for entry in sys.path if Path(entry or ".").resolve() != ROOT]
    if "attention_router" not in sys.modules:
        spec = importlib.util.spec_from_file_location("attention_router", ROOT / "__init__.py")
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[spec.name])
    return sys.modules["attention_router"]


def module(name):
    """One of the pack's modules, also inside ComfyUI, which names the pack after its path."""
    pack = sys.modules.get("attention_router") or load()
    return importlib.import_module(f"{pack.__name__}.{name}")


def command(*words, env=None, python=sys.executable, folder=ROOT):
    """Runs `python <pack folder> ...`."""
    return subprocess.run(
        [python, str(folder), *map(str, words)],
        env={**os.environ, **(env or {})},
        capture_output=True,
        text=True,
    )


def copy_to(folder):
    """The pack as a user would unpack it."""
    leave = shutil.ignore_patterns(".*", "tests", "node_modules", "build", "*.egg-info")
    return Path(shutil.copytree(ROOT, folder, ignore=leave))
