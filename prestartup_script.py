"""ComfyUI runs this before it loads any pack. Those before ours may ask for flash_attn, or fail."""

import importlib
import importlib.util
import sys
from pathlib import Path
from typing import Any


def _before_any_pack(name: str = "attention_router") -> None:
    """It imports no torch."""
    if name not in sys.modules:
        file = Path(__file__).with_name("__init__.py")
        spec: Any = importlib.util.spec_from_file_location(name, file)
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    importlib.import_module(f"{name}.runtime.patches.flash_import").provide_if_asked()
    importlib.import_module(f"{name}.runtime.comfy.start_witness").begin()


_before_any_pack()
