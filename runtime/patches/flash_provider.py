"""Follows the provide_flash_attn setting, and lets a transformers model ask for flash-attn."""

from __future__ import annotations

import sys
from types import ModuleType

from ...messages.message import Text, say
from ..comfy.host import Misfit
from ..system.findings import Finding
from . import flash_import, other_packs
from .patch import After, Arguments, Hook, ImportWatch, Instead, Patches

FLASH_2 = "flash_attention_2"
MODELS, UTILITIES = "transformers.modeling_utils", "transformers.modeling_flash_attention_utils"
CHECK, OLD_CHECK = "_check_and_adjust_attn_implementation", "_check_and_enable_flash_attn_2"


def _asks_for_flash(given: Arguments) -> bool:
    return any(isinstance(each, str) and each == FLASH_2 for each in given.values())


class FlashProvider(Hook):
    """Installs and removes the stand-in for flash_attn, and says who uses it."""

    name = say("hook.flash")

    def install(self) -> None:
        self._imports = flash_import.current()  # the prestartup script may have installed it
        if self._imports:
            self._provide()
        self.router.apply_settings()
        self.recheck()

    def recheck(self) -> None:
        if not self.router.settings.provide_flash_attn:
            self.patches.undo()
            self._imports = None
        elif self._imports is None:
            self._provide()
        self._describe()

    def _provide(self) -> None:
        self._imports = flash_import.provide()
        self.patches.add(", ".join(self._imports.patches.listed()), self._imports.patches.undo)
        ImportWatch(MODELS.__eq__, self._teach_transformers, self.patches)

    def _describe(self) -> None:
        if self._imports is None:
            self.detail = say("hook.flash_off")
        elif not self._imports.used_by:
            self.detail = say("hook.flash_idle")
        else:
            found = {other_packs.pack_holding(file) for file in list(self._imports.used_by)}
            packs: list[Text] = [*sorted(filter(None, found))]
            if None in found:
                packs.append(say("hook.no_pack"))
            self.detail = say("hook.flash_in_use", packs=packs)
            summary = say("hook.flash_provided", packs=packs)
            self.router.findings.note(Finding("hook-flash-provided", "info", summary))

    def _teach_transformers(self, models: ModuleType) -> None:
        """Serves a model that asks. Everything else in transformers still finds no flash-attn."""
        model, utilities = models.PreTrainedModel, sys.modules.get(UTILITIES)
        if hasattr(utilities, "_lazy_imports") and hasattr(model, CHECK):
            self.patches.watch(utilities, "_lazy_imports", self._import_ours)
            self.patches.watch(model, CHECK, self._accept_flash)
        elif hasattr(model, OLD_CHECK):
            self.patches.watch(model, OLD_CHECK, self._choose_sdpa, ("cls", "config"))
        else:
            raise Misfit(say("hook.name_changed", name=MODELS))

    def _is_needed(self) -> bool:
        return self._imports is not None and not self._imports.real_one_works

    def _import_ours(self, given: Arguments) -> After | None:
        if not (self._imports and _asks_for_flash(given) and self._is_needed()):
            return None
        meanwhile, also_for = Patches(), self._imports.also_for
        meanwhile.replace(
            sys.modules[UTILITIES], "is_flash_attn_2_available", lambda *_, **__: True
        )
        also_for.add(UTILITIES)
        meanwhile.add("", lambda: also_for.discard(UTILITIES))
        return lambda *_: meanwhile.undo()

    def _accept_flash(self, given: Arguments) -> Instead | None:
        model = next(iter(given.values()))
        supports = any(getattr(model, f"_supports_flash_attn{end}", False) for end in ("", "_2"))
        if not (supports and _asks_for_flash(given) and self._is_needed()):
            return None
        sys.modules[UTILITIES].lazy_import_flash_attention(FLASH_2)
        return Instead(FLASH_2)

    def _choose_sdpa(self, given: Arguments) -> Instead | None:
        """Chooses SDPA, since before 4.54 transformers binds flash-attn as it loads."""
        if not (self._is_needed() and given["cls"]._supports_sdpa):
            return None
        given["config"]._attn_implementation = "sdpa"
        return Instead(given["config"])
