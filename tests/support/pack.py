"""Loads the checkout as `attention_router` without putting its root on sys.path."""

import importlib.util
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
