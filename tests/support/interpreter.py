"""Runs Triton kernels on the CPU, in Triton's own interpreter."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import triton.language as tl
from triton.runtime import interpreter

from . import pack

sage = pack.module("kernels.backends.sage")


def _to_float(handle):
    if handle.dtype.scalar == tl.float8e4nv:
        values = torch.from_numpy(np.array(handle.data)).view(torch.float8_e4m3fn).float()
        return interpreter.TensorHandle(values.numpy(), tl.float32)
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    values = (handle.data.astype(np.uint32) << 16).view(np.float32)
    return interpreter.TensorHandle(values, tl.float32)


def _to_bfloat(values):
    rounded = torch.from_numpy(np.array(values, dtype=np.float32)).bfloat16()
    return interpreter.TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)


def _to_fp8(values):
    rounded = torch.from_numpy(np.array(values)).clamp(-448, 448).to(torch.float8_e4m3fn)
    return interpreter.TensorHandle(rounded.view(torch.uint8).numpy(), tl.float8e4nv)


def teach_narrow_floats(monkeypatch):
    """The interpreter stores bf16 and FP8 as integers, and computes on them or rounds wrongly."""
    builder = interpreter.InterpreterBuilder
    cast, dot, binary = builder.cast_impl, builder.create_dot, builder.binary_op

    def cast_impl(self, source, kind):
        source = _to_float(source)
        if kind.scalar == tl.float8e4nv:
            return _to_fp8(source.data)
        return _to_bfloat(source.data) if kind.scalar == tl.bfloat16 else cast(self, source, kind)

    def binary_op(self, left, right, *rest):
        out = binary(self, _to_float(left), _to_float(right), *rest)
        is_bfloat = left.dtype.scalar == tl.bfloat16 and out.data.dtype == np.float32
        return _to_bfloat(out.data) if is_bfloat else out

    monkeypatch.setattr(builder, "cast_impl", cast_impl)
    monkeypatch.setattr(builder, "create_fp_to_fp", lambda *given: cast_impl(*given[:3]))
    monkeypatch.setattr(builder, "binary_op", binary_op)
    monkeypatch.setattr(
        builder,
        "create_dot",
        lambda self, a, b, *rest: dot(self, _to_float(a), _to_float(b), *rest),
    )


def skip_idle_work(monkeypatch):
    """Half of the interpreter's time goes on these two, and neither changes a result."""
    patch, patched = interpreter._patch_lang, set()
    launch = interpreter.GridExecutor.__call__

    def patch_once(function):  # it is asked at each call of a device function
        if (module := id(function.__globals__)) not in patched:
            patched.add(module)
            return patch(function)

    def launch_anew(*args, **kwargs):
        patched.clear()
        return launch(*args, **kwargs)

    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_anew)
    builder = interpreter.interpreter_builder
    if not builder.options.debug:  # only then is an overflow that it finds reported
        monkeypatch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))


def prepare(monkeypatch):
    teach_narrow_floats(monkeypatch)
    skip_idle_work(monkeypatch)


class _OnGpu(torch.Tensor):
    is_cuda = True


class InterpretedSage(sage.Sage):
    """The real SageAttention 1.0.6, which only needs telling that its tensors are on a GPU."""

    def device_refusals(self, device):
        return []

    def prepare(self, signature):
        def attend(call):
            q, k, v = (tensor.as_subclass(_OnGpu) for tensor in call.qkv)
            with pytest.MonkeyPatch.context() as patch:  # the self-test has no fixtures
                skip_idle_work(patch)
                out = sage._attend(self.function(86), call.replace(q=q, k=k, v=v))
            return out.as_subclass(torch.Tensor)

        return attend
