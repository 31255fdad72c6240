"""The contract of a backend: what it takes, why it refuses, how it is called."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from torch import Tensor

from .signature import Device, Signature

HALF = ("float16", "bfloat16")
GRID_LIMIT = 65535  # CUDA's bound on grid axes y and z
EXACT_TOLERANCE = 0.01  # bf16 rounding alone gives 0.002
EIGHT_BIT_TOLERANCE = 0.10
# Rounding errors in the scores grow with the scale, and softmax magnifies them.
LOSSY_SCALE_LIMIT = 2.0


@dataclass(frozen=True)
class Support:
    """Optional features default to unsupported."""

    dtypes: tuple[str, ...] = HALF
    head_dims: Collection[int] = range(1, 129)
    min_arch: int = 80
    archs: tuple[int, ...] = ()  # when given, only these
    masks: bool = False
    causal: bool = False
    causal_unequal: bool = False  # causal from the top left where q_len != kv_len
    gqa: bool = False
    custom_scale: bool = False
    min_q_len: int = 1


@dataclass(frozen=True)
class Traits:
    """What the self-test saw the installed build do."""

    masks_key_tail: bool = True
    follows_stream: bool = True
    keeps_inputs: bool = True
    repairable: bool = False  # the on-device repair of non-finite output works beside it


def describe_values(values: Collection[int]) -> str:
    if not isinstance(values, range):
        return "one of " + ", ".join(map(str, values))
    bounds = f"from {values[0]} to {values[-1]}"
    return bounds if values.step == 1 else f"a multiple of {values.step} {bounds}"


class Kernel:
    name: str
    packages: tuple[str, ...] = ()  # import names; any one of them provides the kernel
    support = Support()
    bits = 16  # precision class: 16 is exact, 8 and 4 are lossy
    tolerance = EXACT_TOLERANCE  # relative error against exact attention
    safer: str | None = None  # the backend to try once this one is demoted
    plans_per_shape = False  # each new length costs a slow planning step
    key_block = 64  # keys are read in blocks of this many
    run_on: str = ""  # real hardware that the project's tests have run it on

    @property
    def lossy(self) -> bool:
        return self.bits < 16

    def load(self) -> str:
        """Import the library and return its version. Raises where that fails."""
        raise NotImplementedError

    def run(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None,
        causal: bool,
        scale: float | None,
    ) -> Tensor:
        """Attention on (batch, heads, tokens, head_dim) tensors, which it must leave unchanged."""
        raise NotImplementedError

    def support_on(self, device: Device) -> Support:
        """What the installed build takes on this device."""
        return self.support

    def device_refusals(self, device: Device) -> list[str]:
        if not device.is_nvidia:
            return [f"device {device.kind} is not an NVIDIA GPU"]
        support = self.support_on(device)
        if support.archs and device.arch not in support.archs:
            known = ", ".join(f"sm{arch}" for arch in support.archs)
            return [f"GPU sm{device.arch} is not one of {known}"]
        if not support.archs and device.arch < support.min_arch:
            return [f"GPU sm{device.arch} is older than sm{support.min_arch}"]
        return []

    def refusals(self, call: Signature, traits: Traits | None = None) -> list[str]:
        """Every reason not to run this call. Supported means that the list is empty."""
        reasons = [*self.device_refusals(call.device), *call.irregular]
        if not call.irregular:
            reasons += self._shape_refusals(call) + self._feature_refusals(call)
            reasons += self._trait_refusals(call, traits or Traits())
        return reasons

    def _shape_refusals(self, call: Signature) -> list[str]:
        support, reasons = self.support_on(call.device), []
        if call.dtype not in support.dtypes:
            reasons.append(f"dtype {call.dtype} is not one of {', '.join(support.dtypes)}")
        elif call.dtype == "bfloat16" and call.device.is_nvidia and call.device.arch < 80:
            reasons.append(f"bfloat16 needs sm80 or newer, and this GPU is sm{call.device.arch}")
        if call.head_dim not in support.head_dims:
            reasons.append(f"head_dim {call.head_dim} is not {describe_values(support.head_dims)}")
        if call.q_len < support.min_q_len:
            reasons.append(f"q_len {call.q_len} is under {support.min_q_len}")
        for axis, size in (("batch", call.batch), ("heads", call.heads)):
            if size > GRID_LIMIT:
                reasons.append(f"{axis} {size} is over CUDA's grid limit of {GRID_LIMIT}")
        return reasons

    def _feature_refusals(self, call: Signature) -> list[str]:
        support, reasons = self.support_on(call.device), []
        if call.mask and not support.masks:
            reasons.append(f"the {call.mask} mask would be ignored")
        if call.causal and not support.causal:
            reasons.append("is_causal=True would be ignored")
        elif call.causal and call.q_len != call.kv_len and not support.causal_unequal:
            reasons.append(f"is_causal needs equal lengths, not {call.q_len} and {call.kv_len}")
        if call.heads != call.kv_heads and not support.gqa:
            reasons.append(f"{call.heads} query heads cannot share {call.kv_heads} key heads")
        if call.dropout:
            reasons.append(f"dropout_p {call.dropout:g} would be ignored")
        return [*reasons, *self._scale_refusals(call, support)]

    def _scale_refusals(self, call: Signature, support: Support) -> Iterator[str]:
        if call.scale is None:
            return
        relative = call.scale * call.head_dim**0.5
        if not relative > 0:
            yield f"scale {call.scale:g} is not positive"
        elif not support.custom_scale and abs(relative - 1) > 1e-6:
            yield f"scale {call.scale:g} would be ignored"
        elif self.lossy and relative > LOSSY_SCALE_LIMIT:
            yield f"scale {call.scale:g} is {relative:.1f} times the default and magnifies rounding"

    def _trait_refusals(self, call: Signature, traits: Traits) -> Iterator[str]:
        if (call.side_stream or call.capturing) and not traits.follows_stream:
            yield "this build ignores the current stream, and the call is not on the default one"
        # Keys are centred, so the padding takes at most its own share of the softmax weight.
        padding = -call.kv_len % self.key_block
        if not traits.masks_key_tail and not call.causal and padding > call.kv_len / 100:
            yield (
                f"kv_len {call.kv_len} is not a multiple of {self.key_block}, "
                "and this build gives weight to the padding"
            )
