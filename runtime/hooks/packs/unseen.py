"""Kernels that cannot be routed. The router only notices that they ran, and says so."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from functools import lru_cache
from types import FrameType, FunctionType
from typing import Any, NamedTuple

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ....kernels.unrouted import UNROUTED
from ....messages.message import Text, say
from ...calls.choice import CHOSEN, OVERRIDDEN
from ...guards.self_test_cache import Verdict
from ...system.findings import Finding
from ..base import Hook, namespaces
from . import authors, broken


class Unseen(NamedTuple):
    what: Text
    is_lossy: bool
    functions: tuple[str, ...]
    backend: str = ""  # whose self-test speaks for these too


_QUANTISERS = (
    "per_thread_int8_triton",
    "per_warp_int8_cuda",
    "per_block_int8_triton",
    "per_channel_fp8",
)
_SPARGE = (
    "spas_sage_attn_meansim_cuda",
    "spas_sage2_attn_meansim_cuda",
    "block_sparse_sage2_attn_cuda",
)
# The kernels themselves are compiled code, but few callers quantise without these.
PRIVATE_SAGE = Unseen(say("who.private_sage"), True, _QUANTISERS, "sage")
_XFORMERS_ENDINGS = ("", "_forward", "_forward_requires_grad", "_partial")
XFORMERS = Unseen(
    "xformers",
    False,
    tuple(f"memory_efficient_attention{ending}" for ending in _XFORMERS_ENDINGS),
    "xformers",
)
_SAGE_EXTENSIONS = frozenset(("_qattn_sm80", "_qattn_sm89", "_qattn_sm90"))
BY_MODULE = {
    "sageattention.core": PRIVATE_SAGE,
    "sageattention": Unseen(say("who.early_sage3"), True, ("sageattn_blackwell",)),
    "sageattn": Unseen(say("who.early_sage3"), True, ("sageattn_blackwell",)),
    "spas_sage_attn.core": Unseen("SpargeAttention", True, _SPARGE),
    "sparse_sageattn.core": Unseen("Sparse SageAttention", True, ("sparse_sageattn",)),
    "xformers.ops.fmha": XFORMERS,
    "comfy.ldm.modules.diffusionmodules.model": Unseen(
        say("who.split_attention"), False, ("slice_attention",)
    ),
}


def callers_of_sages_extensions() -> Iterator[FunctionType]:
    """Such as KJNodes' memory-efficient patches, which bring their own quantisers."""
    for namespace in namespaces():
        holds_one = any(name in namespace for name in _SAGE_EXTENSIONS)
        if holds_one and authors.pack_holding(namespace.get("__file__")):
            for value in list(namespace.values()):
                if type(value) is FunctionType and _SAGE_EXTENSIONS & {*value.__code__.co_names}:
                    yield value


@lru_cache(maxsize=256)
def _name_of(what: Text, pack: str) -> Text:
    return say("who.from_pack", what=what, pack=pack) if pack else what


class UnseenFunction:
    def __init__(self, hook: Hook, kind: Unseen, original: Callable[..., Any]) -> None:
        self._router, self._kind, self._original = hook.router, kind, original

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not is_dynamo_compiling() and not UNROUTED.get():
            broken.refuse_if_fatal(self._failure(args), self._kind.backend, self._kind.what)
            self._notice(sys._getframe(2))
        return self._original(*args, **kwargs)

    def _failure(self, args: tuple[Any, ...]) -> Verdict | None:
        if not (args and isinstance(args[0], Tensor)):
            return None
        return self._router.failed_self_test(self._kind.backend, args[0].device)

    def _notice(self, caller: FrameType) -> None:
        choice = CHOSEN.get()
        if OVERRIDDEN.get() or (choice and not choice.recorded):
            return  # an outer call stands for this one
        scope, (what, is_lossy, *_) = self._router.scope, self._kind
        pack = authors.pack_running(caller)
        if (name := _name_of(what, pack)) in scope.unchecked:
            return
        scope.unchecked[name] = None
        summary = say("hook.unseen", node=scope.label, what=what)
        if pack:
            summary = say("hook.unseen_in_pack", node=scope.label, pack=pack, what=what)
        fix = say("hook.unseen_fix") if is_lossy else ""
        severity: Any = "warning" if is_lossy else "info"
        self._router.ledger.note(Finding(f"unseen:{scope.node_id}:{name}", severity, summary, fix))
