"""ComfyUI's optimized_attention, in every module that imported it by name."""

from __future__ import annotations

import sys
from collections import Counter
from functools import partial
from typing import Any

from ....messages.message import say
from ...calls.origin import Origin
from ..base import Hook, namespaces, rebind
from ..packs import trial
from .host_call import HOST_RUNS
from .routed_attention import from_graphs, routed

NAMES = ("optimized_attention", "optimized_attention_masked")
CHOOSER = "optimized_attention_for_device"


class OptimizedAttention(Hook):
    name = "optimized_attention"
    needs = "comfy.ldm.modules.attention"

    def _is_the_hosts(self, function: Any) -> bool:
        name = getattr(function, "__name__", "")
        return name.startswith("attention") and getattr(self.module, name, None) is function

    def _hosts_default(self) -> Any:
        """By majority, since a pack that loaded earlier may have replaced it in some modules."""
        held = [space.get(name) for space in self._holders() for name in NAMES]
        return Counter(filter(self._is_the_hosts, held)).most_common(1)[0][0]

    def install(self) -> None:
        module: Any = sys.modules[self.needs]
        self.module, self.module_count = module, 0
        self.default = self._hosts_default()
        self.ours = self._routed(self.default)
        runs = HOST_RUNS.get(self.default.__name__, "other")
        self.router.host.attention = runs, partial(from_graphs, module, self.default)
        self.displaced: dict[tuple[int, str], tuple[dict[str, Any], Any]] = {}
        self.verdicts: dict[int, tuple[Any, bool]] = {}
        self.chooser, self.our_chooser = getattr(module, CHOOSER), self._routed_chooser(module)
        rebind(CHOOSER, self.chooser, self.our_chooser)
        self.recheck()

    def _routed(self, function: Any, host_exact: bool = False) -> Any:
        runs = HOST_RUNS.get(function.__name__, "other")
        origin = Origin(hosted=True, host_runs=runs, host_exact=host_exact, text_encoder=host_exact)
        return routed(self.module, function, self, origin)

    def _routed_chooser(self, module: Any) -> Any:
        original = getattr(module, CHOOSER)
        exact = (module.attention_pytorch, module.attention_basic, module.attention_sub_quad)
        pairs = tuple((function, self._routed(function, host_exact=True)) for function in exact)

        def optimized_attention_for_device(*args: Any, **kwargs: Any) -> Any:
            chosen = original(*args, **kwargs)
            for function, stand_in in pairs:
                if chosen is function and self.active:
                    return stand_in
            return chosen

        return optimized_attention_for_device

    def _judge(self, found: Any) -> bool:
        """Whether to take the place back from it."""
        known = None
        if self._is_the_hosts(found):
            known = trial.Behaviour("sage" not in found.__name__, False)

        def attend(q: Any, k: Any, v: Any, attn_mask: Any) -> Any:
            return found(q[0], k[0], v[0], 1, mask=attn_mask if attn_mask is None else attn_mask[0])

        return not trial.judge(self, found, NAMES[0], attend, known).right

    def _is_ours_to_take(self, found: Any, namespace: dict[str, Any]) -> bool:
        if found is self.default:
            return True
        # A pack's own module may use the name for a function of its own.
        if not callable(found) or not str(namespace.get("__name__")).startswith("comfy."):
            return False
        if id(found) not in self.verdicts:
            self.verdicts[id(found)] = found, self._judge(found)
        return self.verdicts[id(found)][1]

    def _holders(self) -> list[dict[str, Any]]:
        if self.module_count != len(sys.modules):  # going through them all takes milliseconds
            self.module_count = len(sys.modules)
            self.holders = [
                space for space in namespaces() if NAMES[0] in space or NAMES[1] in space
            ]
        return self.holders

    def recheck(self) -> None:
        for namespace in self._holders():
            for name in NAMES:
                found = namespace.get(name, self.ours)
                if found is not self.ours and self._is_ours_to_take(found, namespace):
                    self.displaced[id(namespace), name] = namespace, found
                    namespace[name] = self.ours
        self.detail = say(
            "hook.optimized_attention", function=self.default.__name__, modules=len(self.holders)
        )

    def undo(self) -> None:
        self.router.host.attention = None
        for (_, name), (namespace, found) in self.displaced.items():
            if namespace.get(name) is self.ours:
                namespace[name] = found
        for name in NAMES:  # modules imported since
            rebind(name, self.ours, self.default)
        rebind(CHOOSER, self.our_chooser, self.chooser)
