"""torch.nn.functional.scaled_dot_product_attention: SeedVR2, transformers, diffusers."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

import torch.nn.functional as functional

from ....kernels.backends.sdpa import NATIVE
from ....messages.message import say
from ...calls.caller import DIRECT, Caller, Function
from ..base import Hook, namespaces
from ..packs import authors, trial
from .sdpa_proxy import NAME, SdpaProxy


def _imports_of(function: object) -> Iterator[tuple[dict[str, Any], str]]:
    """Where modules imported it by name. One that they assigned is kept on purpose, and left."""
    for namespace in namespaces():
        if str(namespace.get("__name__")).partition(".")[0] == "torch":
            continue
        for name in [name for name, value in namespace.copy().items() if value is function]:
            alias = rf"{NAME}\s+as\s+{re.escape(str(name))}\b"
            if name == NAME or authors.source_holds(str(namespace.get("__file__")), NAME, alias):
                yield namespace, name


class TorchSdpa(Hook):
    name = say("hook.sdpa")
    displaced: Any = NATIVE
    accepted: Any = None

    def install(self) -> None:
        self.accepted = None
        self.direct = SdpaProxy(self, DIRECT, NATIVE)
        for namespace, name in _imports_of(NATIVE):
            namespace[name] = self.direct
        self.recheck()

    def recheck(self) -> None:
        found = getattr(functional, NAME)
        if found is self.accepted:
            return
        self.accepted, ours = found, self.direct
        if isinstance(found, SdpaProxy) and found._hook is self:
            return
        if found is not NATIVE and not isinstance(found, SdpaProxy):
            behaviour = trial.judge(self, found, NAME)
            if behaviour.right and behaviour.reaches_router:
                return
            if behaviour.right:
                wrapper = Function("wrapper", source=authors.culprit(found, NAME))
                ours = SdpaProxy(self, Caller(fallback=wrapper), found)
        self.displaced, self.accepted = found, ours
        setattr(functional, NAME, ours)

    def undo(self) -> None:
        if isinstance(getattr(functional, NAME), SdpaProxy):
            setattr(functional, NAME, self.displaced)
        for namespace, name in _imports_of(self.direct):
            namespace[name] = NATIVE
