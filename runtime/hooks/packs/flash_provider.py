"""The provide_flash_attn setting, and transformers' attn_implementation="flash_attention_2"."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType
from typing import Any

from ....messages.message import say
from ...system.findings import Finding
from ..base import Hook, replaced
from . import authors, flash_import
from .import_watch import ImportWatch

FLASH_2 = "flash_attention_2"
MODELS, UTILITIES = "transformers.modeling_utils", "transformers.modeling_flash_attention_utils"
CHECK, OLD_CHECK = "_check_and_adjust_attn_implementation", "_check_and_enable_flash_attn_2"


class FlashProvider(Hook):
    name = say("hook.flash")

    def install(self) -> None:
        self._patches = ExitStack()
        self._imports: flash_import.FlashImports | None = None
        self.router.apply_settings()
        self.recheck()

    def recheck(self) -> None:
        if not self.router.settings.provide_flash_attn:
            self.undo()
        elif self._imports is None:
            self._imports = flash_import.provide()
            watch = ImportWatch(MODELS.__eq__, self._teach_transformers)
            self._patches.callback(watch.stop)
            watch.start()
        self._describe()

    def _describe(self) -> None:
        if self._imports is None:
            self.detail = say("hook.flash_off")
        elif not self._imports.used_by:
            self.detail = say("hook.flash_idle")
        else:
            files = list(self._imports.used_by)
            found = {authors.pack_holding(file) for file in files}
            packs = [*sorted(filter(None, found)), *[say("hook.no_pack")] * (None in found)]
            self.detail = say("hook.flash_in_use", packs=packs)
            summary = say("hook.flash_provided", packs=packs)
            self.router.findings.note(Finding("hook-flash-provided", "info", summary))

    def _teach_transformers(self, models: ModuleType) -> None:
        """Only for a model that asks. Everything else in it still finds no flash-attn."""
        imports, model = self._imports, vars(models).get("PreTrainedModel")
        if imports is None or model is None:
            return
        utilities = sys.modules.get(UTILITIES)
        if hasattr(utilities, "_lazy_imports") and hasattr(model, CHECK):
            self._patch(utilities, "_lazy_imports", _importing_ours, imports, utilities)
            self._patch(model, CHECK, _accepting_flash, imports, utilities)
        elif isinstance(vars(model).get(OLD_CHECK), classmethod):
            check = classmethod(functools.partial(_choosing_sdpa, vars(model)[OLD_CHECK], imports))
            self._patches.enter_context(replaced(model, OLD_CHECK, check))

    def _patch(self, owner: Any, name: str, new: Callable[..., Any], *first: Any) -> None:
        original = vars(owner)[name]

        @functools.wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            return new(original, *first, *args, **kwargs)

        self._patches.enter_context(replaced(owner, name, patched))

    def undo(self) -> None:
        self._patches.close()
        self._imports = None
        flash_import.withdraw()


def _is_needed(imports: flash_import.FlashImports) -> bool:
    """Another pack's wrapper may still call a patch after the stand-in has been withdrawn."""
    return imports.is_active and not imports.real_one_works


def _importing_ours(
    original: Any, imports: Any, utilities: Any, implementation: Any, *args: Any, **kwargs: Any
) -> Any:
    if implementation != FLASH_2 or not _is_needed(imports):
        return original(implementation, *args, **kwargs)
    imports.also_for.add(UTILITIES)
    try:
        with replaced(utilities, "is_flash_attn_2_available", lambda *_, **__: True):
            return original(implementation, *args, **kwargs)
    finally:
        imports.also_for.discard(UTILITIES)


def _accepting_flash(
    original: Any, imports: Any, utilities: Any, model: Any, *args: Any, **kwargs: Any
) -> Any:
    asked = args[0] if args else kwargs.get("attn_implementation")
    supports = any(getattr(model, f"_supports_flash_attn{end}", False) for end in ("", "_2"))
    if asked != FLASH_2 or not supports or not _is_needed(imports):
        return original(model, *args, **kwargs)
    utilities.lazy_import_flash_attention(FLASH_2)
    return FLASH_2


def _choosing_sdpa(original: Any, imports: Any, model: Any, config: Any, **kwargs: Any) -> Any:
    """Before 4.54 transformers binds flash-attn as it loads. Its SDPA path is routed too."""
    if not _is_needed(imports) or not model._supports_sdpa:
        return original.__func__(model, config, **kwargs)
    config._attn_implementation = "sdpa"
    return config
