"""The hook that a call came through, and what its caller asked for."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Literal

from ...kernels.contract import AsCalled
from ...messages.message import Text, say

# What someone else's function uses. "exact" is any other exact way, and "other" is not known.
# "sparse" is the sparse attention that a checkpoint or LoRA asks for, and may be trained for.
Runs = Literal["sdpa", "xformers", "exact", "kitchen", "sparse", "other"]
MAY_BE_LOSSY = ("kitchen", "sparse", "other")
# How the model asked for exact attention, if it did. A compiled graph records only that it did.
AsksExact = Literal["", "keyword", "upcast", "compiled"]
PREFERRED = say("who.preferred_attention")


@dataclass(frozen=True)
class Library:
    """A pack's own call of SageAttention or flash-attn."""

    backend: str
    called: AsCalled
    pack: str = ""
    passes: Text = ""  # why only the library's own function can run it, if so
    is_shim: bool = False  # the library is the router's stand-in for flash-attn


@dataclass(frozen=True, eq=False)
class Origin:
    """Compared by identity, which keeps the router's cache key quick.

    What torch.compile reads of it, in routing/compiled.py and operators.py, must be no message.
    """

    hosted: bool = False  # ComfyUI has a function of its own for the call
    host_runs: Runs = "sdpa"  # what that function uses
    host_exact: bool = False  # ComfyUI deliberately sends the call to exact attention
    text_encoder: bool = False
    any_layout: bool = False  # the hook reshapes the result, so its strides do not matter
    routed_only: bool = False  # the host's function cannot be called, as from a compiled graph
    model_exact: AsksExact = ""
    has_unknown_keyword: bool = False  # so only the host's function may run the call
    wrapper: str = ""  # the pack whose wrapper was on SDPA before the router
    override: Text = ""  # the node whose function the model runs in place of ComfyUI's
    has_preference: bool = False  # the checkpoint names a function of its own
    model_runs: Runs = "other"  # what the override uses, or else the preference
    library: Library | None = None
    mended: tuple[Text, ...] = ()  # what torch had refused the call for
    no_lossy: Text = ""  # why the caller must get exact attention, if it must
    is_handed_back: bool = False  # by an override, which may do so because it must stay dense
    replaces_models_function: bool = False  # which failed, and which stock would have run

    @lru_cache(maxsize=1024)  # noqa: B019
    def but(self, **changes: Any) -> Origin:
        """The same object each time, so that it finds its plans."""
        return replace(self, **changes)

    def without_models_function(self) -> Origin:
        return self.but(
            override="", has_preference=False, model_runs="other", replaces_models_function=True
        )

    @property
    def dense_because(self) -> Text:
        """Why `sparse` is ruled out, if it is."""
        return say("sparse.handed_back") if self.is_handed_back else ""

    @property
    def owner_of_function(self) -> Text:
        """Names the function that the caller would have run without the router."""
        if self.library:
            return self.library.called.function
        if self.wrapper:
            return say("who.wrapper", pack=self.wrapper)
        return say("who.comfy")


DIRECT = Origin()
VARLEN = Origin(any_layout=True)
