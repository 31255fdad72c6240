"""The contract of a backend: what it takes, why it refuses, how it is called."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from ..messages.message import Message, Text, say
from .call import Runner
from .signature import Device, Signature

Quality = Literal["exact", "quantised", "sparse"]
HALF = ("float16", "bfloat16")
GRID_LIMIT = 65535  # CUDA's bound on grid axes y and z
EXACT_TOLERANCE = 0.01  # bf16 rounding alone gives 0.002
# Sound kernels reach 0.03 on trained activations and 0.04 on random ones; see docs/routing.md.
EIGHT_BIT_TOLERANCE = 0.06
# Rounding errors in the scores grow with the scale, and softmax magnifies them.
LOSSY_SCALE_LIMIT = 2.0


@dataclass(frozen=True)
class Support:
    """The calls that a kernel takes. Optional features default to unsupported."""

    vendors: tuple[str, ...] = ("nvidia",)
    dtypes: tuple[str, ...] = HALF
    head_dims: Collection[int] = range(1, 129)
    min_arch: int = 80  # this and the next two are of NVIDIA's GPUs
    bfloat16_from: int = 80
    archs: tuple[int, ...] = ()  # when given, only these
    masks: bool = False
    dense_masks: bool = True  # if it takes masks: also those that differ by query or head
    causal: bool = False
    causal_unequal: bool = False  # causal from the top left where q_len != kv_len
    causal_from_end: bool = False  # the same from the bottom right, for variable lengths
    varlen_up_to: int = 0  # the widest head that it takes with variable lengths
    gqa: bool = False
    custom_scale: bool = False
    min_q_len: int = 1


@dataclass(frozen=True)
class Traits:
    """What the self-test saw the installed build do."""

    masks_key_tail: bool = True
    follows_stream: bool = True
    keeps_inputs: bool = True
    repairable: bool = False  # the check and the repair on the GPU work beside it
    varlen: bool = True  # its kernel for variable lengths works too, if it has one
    compiles: bool = True  # Triton compiles the calls that the pack ships no cubin for


class AsCalled(NamedTuple):
    """How a pack called the kernel's library itself."""

    module: str
    function: str
    tokens_first: bool
    tuning: tuple[tuple[str, Any], ...] = ()  # options that trade speed against rounding


def describe_values(values: Collection[int]) -> Message:
    """Puts a set or a range of sizes into words."""
    if not isinstance(values, range):
        return say("refusal.one_of", values=tuple(values))
    if values.step == 1:
        return say("refusal.range", least=values[0], most=values[-1])
    return say("refusal.multiples", step=values.step, least=values[0], most=values[-1])


class Kernel:
    """A backend: what it takes, why it refuses a call, and how it runs one."""

    name: str
    about: Text = ""  # for users who do not know the name
    packages: tuple[str, ...] = ()  # import names; any one of them provides the kernel
    support = Support()
    quality: Quality = "exact"
    bits = 16  # of its narrowest operands; in a tie on time, more bits win
    tolerance = EXACT_TOLERANCE  # relative error against exact attention
    variants: tuple[str, ...] = ()  # if any, its name stands for the quickest of these backends
    slow_on_new_lengths = False  # each new length costs it a slow set-up
    switch: str | None = None  # a setting that must be on for it to run at all
    compiles = False  # its first call of each dtype and head_dim waits for Triton's compiler
    is_own = False  # its code is in triton_kernels/
    key_block = 64  # keys are read in blocks of this many
    run_on: str = ""  # real hardware that the project's tests have run it on

    @property
    def lossy(self) -> bool:
        return self.quality != "exact"

    @property
    def is_timed(self) -> bool:
        """Whether it can be timed. Random inputs have nothing to skip; an alias is no kernel."""
        return self.quality != "sparse" and not self.variants

    def load(self) -> str:
        """Imports the library and returns its version. Raises where that fails."""
        raise NotImplementedError

    def prepare(self, signature: Signature) -> Runner:
        """Returns a function that runs calls of this signature, and leaves their inputs alone.

        It serves one run of one node, and may hold state for it, but no tensor of a call. In
        decoding, the calls may have more keys than the signature says.
        """
        raise NotImplementedError

    def prepare_as_called(self, signature: Signature, called: AsCalled) -> Runner:
        """Prepares it as close to the pack's own call as is safe, so that it loses no speed."""
        return self.prepare(signature)

    def tile_jobs(self, device: Device) -> dict[str, Runner]:
        """Lists its Triton kernels that have candidate tiles, by their names in tile_picks.py."""
        return {}

    def support_on(self, device: Device) -> Support:
        """Says what the installed build takes on this device."""
        return self.support

    def device_refusals(self, device: Device) -> list[Text]:
        """Lists every reason why it runs no call on this device."""
        if device.kind not in self.support.vendors:
            if "rocm" in self.support.vendors:
                return [say("refusal.not_nvidia_or_amd", device=device.kind)]
            return [say("refusal.not_nvidia", device=device.kind)]
        if not device.is_nvidia:
            return []
        support = self.support_on(device)
        if support.archs and device.arch not in support.archs:
            known = [f"sm{arch}" for arch in support.archs]
            return [say("refusal.arch_unknown", arch=device.arch, known=known)]
        if not support.archs and device.arch < support.min_arch:
            return [say("refusal.arch_old", arch=device.arch, least=support.min_arch)]
        return []

    def refusals(self, signature: Signature, traits: Traits | None = None) -> list[Text]:
        """Lists every reason not to run this call. Supported means that the list is empty."""
        reasons = [*self.device_refusals(signature.device), *signature.irregular]
        if not signature.irregular:
            support = self.support_on(signature.device)
            reasons += self._shape_refusals(signature, support)
            reasons += self._feature_refusals(signature, support)
            reasons += self._scale_refusals(signature, support)
            reasons += self._trait_refusals(signature, traits or Traits())
        return reasons

    def _shape_refusals(self, signature: Signature, support: Support) -> Iterator[Text]:
        device, dtype = signature.device, signature.dtype
        if dtype not in support.dtypes:
            yield say("refusal.dtype", dtype=dtype, allowed=support.dtypes)
        elif dtype == "bfloat16" and device.is_nvidia and device.arch < support.bfloat16_from:
            yield say("refusal.bfloat16", arch=device.arch)
        if signature.head_dim not in support.head_dims:
            allowed = describe_values(support.head_dims)
            yield say("refusal.head_dim", head_dim=signature.head_dim, allowed=allowed)
        if signature.q_len < support.min_q_len:
            yield say("refusal.q_len", q_len=signature.q_len, least=support.min_q_len)
        for axis, size in (("batch", signature.batch), ("heads", signature.heads)):
            if size > GRID_LIMIT:
                yield say("refusal.grid", axis=axis, size=size, most=GRID_LIMIT)

    def _feature_refusals(self, signature: Signature, support: Support) -> Iterator[Text]:
        q_len, kv_len = signature.q_len, signature.kv_len
        if signature.mask and not support.masks:
            yield say("refusal.mask", mask=signature.mask_kind)
        elif (signature.mask_per_query or signature.mask_per_head) and not support.dense_masks:
            yield say("refusal.dense_mask", mask=signature.mask_kind)
        if signature.causal and not support.causal:
            yield say("refusal.causal")
        elif signature.varlen:
            yield from self._varlen_refusals(signature, support)
        elif signature.causal and q_len != kv_len and not support.causal_unequal:
            yield say("refusal.causal_unequal", q_len=q_len, kv_len=kv_len)
        if signature.heads != signature.kv_heads and not support.gqa:
            yield say("refusal.grouped", heads=signature.heads, kv_heads=signature.kv_heads)
        if signature.dropout:
            yield say("refusal.dropout", dropout=signature.dropout)

    def _varlen_refusals(self, signature: Signature, support: Support) -> Iterator[Text]:
        aligns = support.causal_from_end if signature.from_end else support.causal_unequal
        if not support.varlen_up_to:
            yield say("refusal.varlen")
        elif signature.head_dim > support.varlen_up_to:
            yield say("refusal.varlen_head_dim", most=support.varlen_up_to)
        elif signature.causal and not (signature.shares_offsets or aligns):
            yield say("refusal.varlen_causal")

    def _scale_refusals(self, signature: Signature, support: Support) -> Iterator[Text]:
        if signature.scale is None:
            return
        relative = signature.scale * signature.head_dim**0.5
        if not relative > 0:
            yield say("refusal.scale_not_positive", scale=signature.scale)
        elif not support.custom_scale and abs(relative - 1) > 1e-6:
            yield say("refusal.scale", scale=signature.scale)
        elif self.lossy and relative > LOSSY_SCALE_LIMIT:
            yield say("refusal.scale_large", scale=signature.scale, times=relative)

    def _trait_refusals(self, signature: Signature, traits: Traits) -> Iterator[Text]:
        if (signature.side_stream or signature.capturing) and not traits.follows_stream:
            yield say("refusal.stream")
        if signature.varlen and not (traits.varlen and traits.masks_key_tail):
            yield say("refusal.varlen_failed")
        # Keys are centred, so the padding takes at most its own share of the softmax weight.
        padding = -signature.kv_len % self.key_block
        if not traits.masks_key_tail and not signature.causal and padding > signature.kv_len / 100:
            yield say("refusal.key_padding", kv_len=signature.kv_len, block=self.key_block)
