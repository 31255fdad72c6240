"""Who made a call, why it must stay exact, and which function it would have run without us."""

from __future__ import annotations

from typing import Literal, NamedTuple

from ...kernels.contract import AsCalled
from ...messages.message import Text, say

# "direct" is torch's function, a library or the pack's API. The others are ComfyUI's: its
# diffusion models, `comfy.ops` (VAEs, mostly), and the function that it gives text encoders.
Kind = Literal["direct", "diffusion", "ops", "text encoder"]
Owner = Literal["torch", "comfy", "wrapper", "library", "shim", "watched", "override", "preference"]
Limit = Literal["", "keyword", "upcast", "role", "xformers", "handed back"]

MAY_BE_LOSSY = ("kitchen", "sparse", "other")
STAY_EXACT = say("exact.role")
# Nothing outranks these.
_ASKED_BY_MODEL: dict[Limit, Text] = {
    "keyword": "low_precision_attention=False",
    "upcast": say("exact.upcast"),
}
# A selector that names a kernel outranks these.
_EXACT_BY_DEFAULT: dict[Limit, Text] = {"role": STAY_EXACT, "xformers": say("exact.xformers")}


class Function(NamedTuple):
    """An attention function that is not the router's.

    A "library" is SageAttention or flash-attn where a pack calls it, and the "shim" stands in for
    flash-attn. A "watched" library runs all its own calls, unless it fails.
    """

    owner: Owner
    # The backend that it uses. "exact" is any other exact way, "sparse" is what a checkpoint may
    # have been trained for, and "other" is not known.
    runs: str = "sdpa"
    source: Text = ""  # the pack that wrapped or called it, or the node that set it
    only_because: Text = ""  # why no backend of ours may take the call, if none may
    called: AsCalled | None = None  # how a pack called its library
    has_substitute: bool = False  # its hook can compute such a call exactly, should it fail

    @property
    def name(self) -> Text:
        """Names it for the user."""
        if self.called:
            return self.called.function
        if self.owner == "wrapper":
            return say("who.wrapper", pack=self.source)
        if self.owner == "preference":
            return say("who.preferred_attention")
        return self.source or say("who.comfy")

    @property
    def is_models(self) -> bool:
        """Whether a node or a checkpoint gave it to the model."""
        return self.owner in ("override", "preference")

    @property
    def may_be_lossy(self) -> bool:
        """Whether it is 8-bit, sparse or unknown. A library is judged by its backend instead."""
        return self.runs in MAY_BE_LOSSY


TORCH, COMFYUI = Function("torch"), Function("comfy")


class Caller(NamedTuple):
    """What a hook knows of a call besides its tensors. Equal callers share their plans.

    torch.compile traces the code that makes one, and can read its fields but not its properties.
    """

    kind: Kind = "direct"
    fallback: Function = TORCH  # what would have run without the router
    model_function: Function | None = None  # what the model runs in the fallback's place
    limit: Limit = ""  # why the call must stay exact, or dense
    any_layout: bool = False  # the hook reshapes the result, so its strides do not matter

    @property
    def is_hosted(self) -> bool:
        """Whether the call came through one of ComfyUI's functions."""
        return self.kind != "direct"

    @property
    def is_exact_in_stock(self) -> bool:
        """Whether ComfyUI itself sends it to exact attention, whatever its launch flags."""
        return self.kind in ("ops", "text encoder")

    @property
    def library(self) -> Function | None:
        """The library function that a pack called, if it called one that is routed."""
        return self.fallback if self.fallback.owner in ("library", "shim") else None

    @property
    def override(self) -> Text:
        """The node whose function the model runs, if there is one."""
        function = self.model_function
        return function.source if function and function.owner == "override" else ""

    @property
    def prefers_sparse(self) -> bool:
        """Whether the checkpoint or a LoRA binds a sparse kernel, as one trained for it does."""
        return bool(self.model_function and self.model_function.runs == "sparse")

    @property
    def model_asks_exact(self) -> Text:
        """How the model asked for exact attention, if it did."""
        return _ASKED_BY_MODEL.get(self.limit, "")

    @property
    def exact_because(self) -> Text:
        """Why the call stays exact unless a selector names a kernel, if it does."""
        return _EXACT_BY_DEFAULT.get(self.limit, STAY_EXACT if self.is_exact_in_stock else "")


DIRECT = Caller()
VARLEN = Caller(any_layout=True)
DIFFUSION = Caller("diffusion", COMFYUI)
