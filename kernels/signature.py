"""What a kernel needs to know about a call, with no tensor in it."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from ..messages.message import Message, Text, say


@dataclass(frozen=True)
class Device:
    """The facts about a device that a route depends on."""

    kind: str  # "nvidia", "rocm", or torch's device type: "cpu", "mps", "xpu"...
    index: int = 0
    name: str = ""
    arch: int = 0  # compute capability without the dot: 86, 120
    has_flash: bool = False  # whether torch's own flash kernel runs on it
    prefers_cudnn: bool = False  # whether torch itself puts cuDNN first on it
    processors: int = 1
    is_cuda: bool = False  # torch's CUDA operators run on it
    driver_cuda: int | None = None  # the major version of the newest CUDA that its driver runs
    memory: int = 0  # in bytes, where it is known

    @property
    def is_nvidia(self) -> bool:
        return self.kind == "nvidia"

    @property
    def is_gpu(self) -> bool:
        return self.kind not in ("cpu", "meta", "unknown")


@dataclass(frozen=True)
class Signature:
    """A call's device, sizes and options."""

    device: Device
    batch: int
    heads: int
    kv_heads: int
    q_len: int
    kv_len: int
    head_dim: int
    dtype: str
    value_dim: int | None = None  # where it differs from head_dim
    grouped: bool = False  # several query heads validly share each key head
    mask: str | None = None  # "bool" or "additive"
    mask_needs_cast: bool = False  # an fp32 mask on half-precision inputs
    mask_per_query: bool = False
    mask_per_head: bool = False
    causal: bool = False
    varlen: bool = False  # the batch counts segments, and the lengths are those of the longest
    shares_offsets: bool = False  # each segment has as many keys as queries
    from_end: bool = False  # the causal mask of each segment ends at its bottom right
    scale: float | None = None
    dropout: float = 0.0
    side_stream: bool = False
    capturing: bool = False
    malformed: bool = False  # only torch's math kernel could take it, if any
    # Whatever leaves the call to torch alone: odd ranks, gradients, the caller's own mistakes.
    irregular: tuple[Text, ...] = ()

    @property
    def mask_label(self) -> str | None:
        """Its kind of mask, as reports and stored keys spell it."""
        if self.varlen:
            return "causal varlen" if self.causal else "varlen"
        return self.mask or ("causal" if self.causal else None)

    @property
    def mask_kind(self) -> Text:
        """The kind of its mask's tensor, for a message."""
        return say("shape.additive") if self.mask == "additive" else "bool"

    @property
    def family(self) -> tuple[object, ...]:
        """Everything but the lengths and the batch: what stays the same within one model."""
        sizes = self.heads, self.kv_heads, self.head_dim
        return self.device.index, *sizes, self.dtype, self.mask_label

    @property
    def shape_class(self) -> tuple[object, ...]:
        """What calls that are tuned and demoted together share: sizes within half an octave."""
        return (*self.family, *(round(2 * math.log2(max(size, 1))) for size in self.sizes))

    @property
    def scores(self) -> int:
        return self.batch * self.heads * self.q_len * self.kv_len

    @property
    def flops(self) -> int:
        return 4 * self.scores * self.head_dim

    @property
    def sizes(self) -> tuple[int, int, int]:
        return self.batch, self.q_len, self.kv_len

    def without_mask(self) -> Signature:
        """Describes the same call with no mask's tensor."""
        return replace(
            self, mask=None, mask_needs_cast=False, mask_per_query=False, mask_per_head=False
        )

    def as_one_segment(self) -> Signature:
        """Describes one of its segments, with no mask, and a key head for each query head."""
        return replace(
            self, batch=1, kv_heads=self.heads, grouped=False, causal=False, varlen=False
        )

    def as_message(self) -> Message:
        """Describes the call for the user."""
        tokens = say("shape.tokens", count=self.q_len)
        if self.q_len != self.kv_len:
            tokens = say("shape.tokens_apart", count=self.q_len, keys=self.kv_len)
        heads = say("shape.heads", count=self.heads, head_dim=self.head_dim)
        parts: list[Text] = [tokens, heads]
        if self.heads != self.kv_heads:
            parts.append(say("shape.key_heads", count=self.kv_heads))
        if self.varlen:
            parts.append(say("shape.segments", count=self.batch))
        elif self.batch != 1:
            parts.append(say("shape.batch", batch=self.batch))
        parts.append(self.dtype)
        if self.mask:
            parts.append(say("shape.bool_mask") if self.mask == "bool" else say("shape.bias"))
        if self.causal:
            parts.append(say("shape.causal"))
        return say("shape.call", parts=parts)

    def __str__(self) -> str:
        return str(self.as_message())
