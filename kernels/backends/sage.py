"""SageAttention 1.0.6, 2.x and the Windows fork, Sage 2's single kernels, and Sage 3."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, cast

import torch
from torch import Tensor

from ...messages.message import Text, say
from .. import installed
from ..call import Call, Runner, unrouted
from ..contract import EIGHT_BIT_TOLERANCE, AsCalled, Kernel, Support
from ..layout import aligned, is_tokens_first
from ..segments import Segments, as_one_item, packed
from ..signature import Device, Signature
from ..slicing import MIB, Slicing, in_head_slices

UPSTREAM_ARCHS = (80, 86, 89, 90, 120, 121)
FORK_ARCHS = (75, 80, 86, 87, 89, 90, 100, 120, 121)
# Quantised copies, a transposed V and the output. Under 512 MiB, slices cost too much time.
SLICING = Slicing(1.5, 3.0, from_bytes=int(512 * MIB / 4.5), smallest_budget=124 * MIB)
# A pack's own call had the memory, and is cut only where 32-bit offsets would overflow.
SLICING_AS_CALLED = SLICING._replace(from_bytes=4096 * MIB - 1)
MEAN_SAMPLE = 64  # keys of a segment. Any shift leaves the softmax as it is, so near is enough


@dataclass(frozen=True)
class Build:
    """A build of Sage, told apart by what its module holds, since builds share versions."""

    version: str
    generation: int
    fork: bool = False
    wide_heads: bool = False
    fp16_cuda: bool = False


@cache
def core() -> Any:
    """Imports the module that holds Sage's functions."""
    return importlib.import_module("sageattention.core")


@cache
def installed_build() -> Build:
    """Works out which build is installed."""
    module, version = core(), installed.version("sageattention")
    return Build(
        version,
        generation=2 if hasattr(module, "sageattn_qk_int8_pv_fp16_cuda") else 1,
        fork=hasattr(module, "_cuda_archs") or "torch" in version,
        wide_heads=hasattr(module, "pad_qkv"),
        fp16_cuda=bool(getattr(module, "SM80_ENABLED", False)),
    )


def _attend(
    function: Callable[..., Tensor], call: Call, tokens_first: bool | None = None
) -> Tensor:
    q, k, v = map(aligned, call.qkv)
    options = {"is_causal": call.mask.causal, "sm_scale": call.scale}
    if tokens_first is None:
        tokens_first = is_tokens_first(q)
    if tokens_first:
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    layout = "NHD" if tokens_first else "HND"
    out: Tensor = unrouted(function, q, k, v, tensor_layout=layout, **options)
    return out.transpose(1, 2) if tokens_first else out


def _centred(k: Tensor, offsets: Tensor) -> Tensor:
    """Each segment of the packed keys, less the mean of a sample of its own."""
    tokens, segments = len(k), len(offsets) - 1
    count = max(1, min(MEAN_SAMPLE, tokens // segments))
    places = torch.arange(tokens, device=k.device)
    picks = offsets[:-1, None] + offsets.diff()[:, None] * places[:count] // count
    means = k[picks.clamp_max_(tokens - 1)].mean(1)
    shifts = means[torch.searchsorted(offsets[1:-1], places, right=True)]
    return torch.sub(k, shifts, out=shifts)


def _attend_varlen(call: Call, smooth_k: bool = True, **tuning: Any) -> Tensor:
    segments = cast(Segments, call.mask)
    _, k_bounds = segments.bounds()  # Sage waits for the GPU anyway, to size its scales
    q, k, v = (packed(aligned(tensor)) for tensor in call.qkv)
    q_offsets, k_offsets = segments.on(q.device)
    if smooth_k and k_bounds != [0, len(k)]:  # Sage would take one mean of all the tokens
        k, smooth_k = _centred(k, k_offsets), False
    lengths = q_offsets, k_offsets, segments.q.longest, segments.k.longest
    options = {"is_causal": segments.causal, "sm_scale": call.scale, "smooth_k": smooth_k, **tuning}
    out = unrouted(core().sageattn_varlen, q, k, v, *lengths, **options)
    return as_one_item(segments.with_idle_rows_cleared(out))


def _first_generation(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    # Sage 1 centres K in place, which corrupts KV caches, so it gets a centred copy.
    k = k - k.mean(dim=1 if options["tensor_layout"] == "NHD" else 2, keepdim=True)
    return core().sageattn(q, k, v, smooth_k=False, **options)


class Sage(Kernel):
    """SageAttention, on the kernel that suits the build and the GPU."""

    name = "sage"
    about = say("about.sage")
    packages = ("sageattention",)
    support = Support(min_arch=75, causal=True, varlen_up_to=128, gqa=True, custom_scale=True)
    quality = "quantised"
    bits = 8
    tolerance = EIGHT_BIT_TOLERANCE
    compiles = True
    run_on = "H100 (1.0.6 and 2.2)"

    def load(self) -> str:
        return installed_build().version

    def support_on(self, device: Device) -> Support:
        return _support_of(installed_build(), device.arch)

    def function(self, arch: int) -> Callable[..., Tensor]:
        """Returns the library's function for this architecture."""
        build = installed_build()
        if build.generation == 1:
            return _first_generation
        if arch == 86 and build.fp16_cuda:
            # Sage's own choice for sm86 sums in fp16 and overflows on large values.
            return partial(core().sageattn_qk_int8_pv_fp16_cuda, pv_accum_dtype="fp32")
        return core().sageattn

    def prepare(self, signature: Signature) -> Runner:
        attend = partial(_attend, self.function(signature.device.arch))
        return partial(in_head_slices, _attend_varlen if signature.varlen else attend, SLICING)

    def prepare_as_called(self, signature: Signature, called: AsCalled) -> Runner:
        """Keeps the pack's options only for the self-tested function. Others may not fit."""
        function, tuning = partial(self.function(signature.device.arch)), dict(called.tuning)
        if function.func is getattr(core(), called.function, None):
            function = partial(function.func, **tuning)
        attend = partial(_attend, function, tokens_first=called.tokens_first)
        if signature.varlen:
            attend = partial(_attend_varlen, **tuning)
        return partial(in_head_slices, attend, SLICING_AS_CALLED)

    def _varlen_refusals(self, signature: Signature, support: Support) -> Iterator[Text]:
        yield from super()._varlen_refusals(signature, support)
        if signature.capturing:
            yield say("refusal.varlen_in_capture")


@cache
def _support_of(build: Build, arch: int) -> Support:
    if build.generation == 1:
        return replace(Sage.support, head_dims=(64, 96, 128), varlen_up_to=0)
    widest = 256 if build.wide_heads and arch != 90 else 128
    archs = FORK_ARCHS if build.fork else UPSTREAM_ARCHS
    return replace(Sage.support, head_dims=range(1, widest + 1), archs=archs)


class _SingleKernel(Sage):
    """One of Sage 2's kernels, chosen by name."""

    support = replace(Sage.support, varlen_up_to=0)
    run_on = "H100 (2.2)"

    def device_refusals(self, device: Device) -> list[Text]:
        build = installed_build()
        if build.generation == 1:
            return [say("refusal.sage_old", version=build.version)]
        return super().device_refusals(device)

    def support_on(self, device: Device) -> Support:
        return replace(self.support, head_dims=super().support_on(device).head_dims)


class SageFp16Cuda(_SingleKernel):
    """Sage 2's CUDA kernel with V in fp16."""

    name = "sage_fp16_cuda"
    about = say("about.sage_fp16_cuda")
    support = replace(_SingleKernel.support, min_arch=80)

    def device_refusals(self, device: Device) -> list[Text]:
        build = installed_build()
        if build.generation > 1 and not build.fp16_cuda:
            return [say("refusal.sage_built_without", version=build.version)]
        if build.fork and device.arch >= 90:  # code for sm80 runs on sm8x alone
            return [say("refusal.sage_windows_arch", arch=device.arch)]
        return super().device_refusals(device)

    def function(self, arch: int) -> Callable[..., Tensor]:
        return partial(core().sageattn_qk_int8_pv_fp16_cuda, pv_accum_dtype="fp32")


class SageFp16Triton(_SingleKernel):
    """Sage 2's Triton kernel with V in fp16."""

    name = "sage_fp16_triton"
    about = say("about.sage_fp16_triton")

    def function(self, arch: int) -> Callable[..., Tensor]:
        return partial(core().sageattn_qk_int8_pv_fp16_triton)


class SageFp8(_SingleKernel):
    """Sage 2's CUDA kernel with V in fp8."""

    name = "sage_fp8"
    about = say("about.sage_fp8")
    support = replace(_SingleKernel.support, min_arch=89)

    def function(self, arch: int) -> Callable[..., Tensor]:
        if arch == 90:
            return partial(core().sageattn_qk_int8_pv_fp8_cuda_sm90, pv_accum_dtype="fp32+fp32")
        return partial(
            core().sageattn_qk_int8_pv_fp8_cuda,
            pv_accum_dtype="fp32+fp32",
            qk_quant_gran="per_warp" if arch >= 100 else "per_thread",
        )


@cache
def _sage3() -> Any:
    return importlib.import_module("sageattn3").sageattn3_blackwell


def _attend_sage3(call: Call, **tuning: Any) -> Tensor:
    q, v = aligned(call.q.contiguous()), aligned(call.v.contiguous())
    own_k = call.k.clone(memory_format=torch.contiguous_format)  # it centres K in place
    return unrouted(_sage3(), q, own_k, v, is_causal=call.mask.causal, **tuning)


class Sage3(Kernel):
    """SageAttention 3: FP4, for Blackwell cards."""

    name = "sage3"
    about = say("about.sage3")
    packages = ("sageattn3",)
    support = Support(head_dims=(64, 128), archs=(120, 121), causal=True)
    quality = "quantised"
    bits = 4
    tolerance = 0.30
    key_block = 128

    def load(self) -> str:
        _sage3()
        return installed.version("sageattn3")

    def prepare(self, signature: Signature) -> Runner:
        return partial(in_head_slices, _attend_sage3, SLICING)

    def prepare_as_called(self, signature: Signature, called: AsCalled) -> Runner:
        return partial(
            in_head_slices, partial(_attend_sage3, **dict(called.tuning)), SLICING_AS_CALLED
        )
