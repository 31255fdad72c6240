"""What packs get for `import flash_attn` when provide_flash_attn is on and none is installed."""

import sys
from types import ModuleType

from . import bert_padding, rotary  # noqa: F401
from .flash_attn_interface import (  # noqa: F401
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
    flash_attn_with_kvcache,
)

__version__ = "2.8.3"  # the release whose interface this has


def _serve(module: ModuleType, path: str) -> None:
    """Makes a module importable where flash-attn has it, and makes the packages on the way."""
    parent, names = sys.modules[__name__], path.split(".")
    for name in names:
        child = module if name == names[-1] else ModuleType(f"{parent.__name__}.{name}")
        sys.modules[f"{parent.__name__}.{name}"] = child
        vars(parent).setdefault("__path__", [])
        setattr(parent, name, child)
        parent = child


_serve(rotary, "layers.rotary")
_serve(rotary, "ops.triton.rotary")
