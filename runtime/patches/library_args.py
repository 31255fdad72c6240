"""Reads the arguments of SageAttention, flash-attn and comfy-kitchen, whatever their release.

torch.compile traces this, so it keeps to plain Python.
"""

from __future__ import annotations

import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor

KV_CACHE, LSE = "a cache of keys", "the log-sum-exp"  # no option can have these names
LENGTHS = ("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k")
TUNING = (
    "pv_accum_dtype",
    "qk_quant_gran",
    "quantization_backend",
    "smooth_k",
    "smooth_v",
    "per_block_mean",
)
UNDERSTOOD = (
    *LENGTHS,
    *TUNING,
    *("cu_seqlens", "max_seqlen", "tensor_layout", "attn_mask"),
    *("is_causal", "causal", "sm_scale", "softmax_scale"),
    # These change nothing in the result of a forward pass.
    *("deterministic", "num_splits", "pack_gqa", "sm_margin"),
)


class Asked(NamedTuple):
    """One call of a library, in that library's layout."""

    q: Any
    k: Any
    v: Any
    mask: Any
    lengths: tuple[Any, Any, Any, Any] | None  # as in LENGTHS
    causal: bool
    scale: float | None
    tokens_first: bool
    tuning: tuple[tuple[str, Any], ...]
    passes: str  # what only the library can honour, if anything: an option, KV_CACHE or LSE


def _differs(value: Any, usual: Any) -> bool:
    if isinstance(value, Tensor):
        return True
    given, default = [tuple(each) if isinstance(each, list) else each for each in (value, usual)]
    return bool(given != default)


class Dialect:
    """Reads and writes the arguments of one function of a library."""

    def __init__(self, function: str, signature: inspect.Signature, backend: str) -> None:
        is_flash = backend == "flash"
        self.scale = {"flash": "softmax_scale", "kitchen": "scale"}.get(backend, "sm_scale")
        parameters = signature.parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self.names = tuple(p.name for p in named if p.kind is not p.KEYWORD_ONLY) or tuple("qkv")
        self.declared = tuple(p.name for p in named)
        self.takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self.is_flash, self.is_varlen = is_flash, "varlen" in function
        count = 1 if "qkvpacked" in function else 2 if "kvpacked" in function else 3
        self.inputs = self.names[:count]
        others = [p for p in named if p.name not in (*self.inputs, self.scale, *UNDERSTOOD)]
        self.usual: tuple[tuple[str, Any], ...] = tuple(
            {"return_lse": False, **{p.name: p.default for p in others}}.items()
        )
        self.always_passes = ""
        if "kvcache" in function:
            self.always_passes = KV_CACHE
        elif is_flash and named and not {"dropout_p", "return_attn_probs"} & set(self.declared):
            if "num_splits" in self.declared:
                self.always_passes = LSE

    def given(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any] | None:
        """Returns the arguments by name, or None where they do not fit the function."""
        if len(args) > len(self.names):
            return None
        given = {self.names[index]: args[index] for index in range(len(args))}
        for name in kwargs:
            if name in given or not (self.takes_any or name in self.declared):
                return None
            given[name] = kwargs[name]
        return given

    def without_defaults(self, given: dict[str, Any]) -> dict[str, Any]:
        """Drops the options left at their defaults, which another release may lack."""
        idle = [name for name, usual in self.usual if not _differs(given.get(name, usual), usual)]
        idle += ["num_splits", "pack_gqa", "sm_margin"]
        return {name: value for name, value in given.items() if name not in idle}

    def written(self, asked: Asked) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Undoes `read`, for a call that has been through a compiled graph."""
        apart = len(self.inputs) - 1
        inputs = asked[:3] if apart == 2 else (*asked[:apart], torch.stack(asked[:3][apart:], -3))
        options = {"attn_mask": asked.mask, **dict(asked.tuning)}
        if self.is_flash:
            options |= {"causal": asked.causal, "softmax_scale": asked.scale}
        else:
            options |= {"is_causal": asked.causal, self.scale: asked.scale}
            if "tensor_layout" in self.declared or asked.tokens_first:
                options["tensor_layout"] = "NHD" if asked.tokens_first else "HND"
        for name, value in zip(LENGTHS, asked.lengths or (), strict=False):
            options[name[:-2] if name[:-2] in self.declared else name] = value
        known = (name for name in options if self.takes_any or name in self.declared)
        return tuple(inputs), {name: options[name] for name in known if options[name] is not None}

    def _passes(self, given: dict[str, Any]) -> str:
        for name, usual in self.usual:
            if name in given and _differs(given[name], usual):
                return self.always_passes or name
        return self.always_passes

    def read(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Asked | None:
        """Reads a call. It gives None where the arguments do not fit: the library says why."""
        given = self.given(args, kwargs)
        if given is None:
            return None
        inputs = [given.get(name) for name in self.inputs]
        for tensor in inputs:
            if type(tensor) is not Tensor or tensor.ndim < 3:
                return None
        if len(inputs) < 3:
            inputs = inputs[:-1] + list(inputs[-1].unbind(-3))  # type: ignore[union-attr]
        layout = given.get("tensor_layout", "NHD" if self.is_flash else "HND")
        if len(inputs) != 3 or not isinstance(layout, str) or layout not in ("NHD", "HND"):
            return None
        lengths: Any = None
        if self.is_varlen:
            lengths = tuple([given.get(name, given.get(name[:-2])) for name in LENGTHS])
        causal = bool(given.get("causal", given.get("is_causal", False)))
        scale = given.get("softmax_scale", given.get("sm_scale", given.get(self.scale)))
        tuning = tuple([(name, given[name]) for name in TUNING if name in given])
        q, k, v = inputs
        mask, passes = given.get("attn_mask"), self._passes(given)
        return Asked(q, k, v, mask, lengths, causal, scale, layout == "NHD", tuning, passes)
