"""`python -m attention_router`, and `python <pack folder>` with nothing installed."""

import importlib
import importlib.util
import os
import sys


def _load_from_folder() -> None:
    folder = os.path.dirname(os.path.abspath(__file__))
    # On the path, the pack's `nodes` and `kernels` would shadow other people's modules.
    sys.path[:] = [
        entry for entry in sys.path if os.path.realpath(entry) != os.path.realpath(folder)
    ]
    spec = importlib.util.spec_from_file_location(
        "attention_router", os.path.join(folder, "__init__.py")
    )
    assert spec is not None and spec.loader is not None
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])


if __name__ == "__main__":
    if not __package__:
        _load_from_folder()
    sys.exit(importlib.import_module("attention_router.runtime.cli").main())
