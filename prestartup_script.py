"""ComfyUI runs this before it loads any pack. Those before ours may ask for flash_attn, or fail."""

import importlib
import importlib.util
import logging
import sys
from pathlib import Path
from typing import Any

NAME = "attention_router"


def _before_any_pack() -> None:
    """Starts the stand-in for flash-attn and the doctor's record, without importing torch."""
    if NAME not in sys.modules:
        file = Path(__file__).with_name("__init__.py")
        spec: Any = importlib.util.spec_from_file_location(NAME, file)
        package = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(package)
        sys.modules[NAME] = package
    flash_import = importlib.import_module(f"{NAME}.runtime.patches.flash_import")
    flash_import.provide_if_asked()
    start_failures = importlib.import_module(f"{NAME}.runtime.doctor.start_failures")
    start_failures.listen(provides_flash=bool(flash_import.current()))


try:
    _before_any_pack()
except Exception as error:  # the pack works without it, and the doctor says what it could not see
    logging.getLogger(NAME).warning("Attention Router skipped its prestartup script: %r", error)
