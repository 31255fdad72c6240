"""ComfyUI runs this before it loads any pack, and those before ours may ask for flash_attn."""

import importlib
import importlib.util
import sys
from pathlib import Path
from typing import Any


def _provide_flash_attn_if_asked(name: str = "attention_router") -> None:
    """It imports no torch, and with the setting off it patches nothing."""
    if name not in sys.modules:
        file = Path(__file__).with_name("__init__.py")
        spec: Any = importlib.util.spec_from_file_location(name, file)
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    importlib.import_module(f"{name}.runtime.hooks.packs.flash_import").provide_if_asked()


_provide_flash_attn_if_asked()
