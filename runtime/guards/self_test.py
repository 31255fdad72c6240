"""The self-test itself. It runs in a child process, since a bad build may abort or hang."""

from __future__ import annotations

import importlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict, replace
from itertools import product
from typing import Any

import torch
from torch import Tensor

from ...kernels import triton_kernels
from ...kernels.backends.own import Triton
from ...kernels.call import Call
from ...kernels.contract import EIGHT_BIT_TOLERANCE, Kernel, Traits
from ...kernels.torch_compat import defer_dynamo, delay_stream
from ...kernels.triton_kernels import cubins
from ...messages.message import Text, said_by, say
from ..calls.errors import is_out_of_memory, is_sticky
from ..calls.hardware import Hardware
from ..calls.reference import error_against_float64, in_float64
from ..calls.samples import Shape, random_call, random_varlen, with_long_tail
from ..system.process import answer
from .outcomes import misshapen, raised

BASIC = Shape("", 1, 2, 2, 256, 256, 128)
OTHERS = (
    Shape("", 2, 2, 2, 200, 384, 64, "bfloat16"),
    Shape("", 1, 4, 2, 256, 256, 128, mask="causal"),
    Shape("", 1, 2, 2, 256, 256, 128, mask="key_padding"),
    Shape("", 1, 2, 2, 512, 512, 128, mask="causal_additive"),
)
LONG_TAIL = Shape("long tail", 1, 1, 1, 128, 32768, 64)
RAGGED = replace(BASIC, kv_len=77)
UNSHIPPED = Shape("", 1, 1, 1, 16, 16, 64, "float32")
# What popular models run. Sage compiles apart for lengths that 16 divides.
COMMON = [
    Shape("", 1, 2, 2, tokens, tokens, head_dim, dtype)
    for head_dim, dtype in ((128, "bfloat16"), (128, "float16"), (64, "float16"), (64, "bfloat16"))
    for tokens in (1024, 1000)
]
SEGMENTS = (200, 77, 130)
STREAM_DELAY_CYCLES = 100_000_000


class WrongResult(Exception):
    """A kernel's result on a sample was not close enough to exact."""


_signature_of = Hardware().signature_of


def _run(kernel: Kernel, call: Call) -> Tensor:
    return kernel.prepare(_signature_of(call))(call)


def _error(kernel: Kernel, call: Call) -> float:
    out = _run(kernel, call.with_copied_inputs())
    if out.shape != call.q.shape or out.dtype != call.q.dtype:
        raise WrongResult(misshapen(out))
    return error_against_float64(out, call)


def _sample(kernel: Kernel, shape: Shape, device: torch.device, seed: int) -> Call:
    if shape.dtype not in kernel.support.dtypes:
        shape = replace(shape, dtype=kernel.support.dtypes[0])
    call = random_call(shape, device, seed)
    return with_long_tail(call) if shape.name == LONG_TAIL.name else call


def _samples(kernel: Kernel, device: torch.device) -> Iterator[tuple[Text, Call]]:
    for seed, shape in enumerate((BASIC, *OTHERS, LONG_TAIL) if kernel.lossy else (BASIC, *OTHERS)):
        call = _sample(kernel, shape, device, seed)
        if not kernel.refusals(signature := _signature_of(call)):
            yield say("self_test.long_tail") if shape is LONG_TAIL else signature.as_message(), call


def _segmented_samples(device: torch.device) -> Iterator[Call]:
    for shape in replace(BASIC, dtype="bfloat16"), BASIC:
        yield random_varlen(shape, SEGMENTS, device)


def _errors(kernel: Kernel, device: torch.device) -> Iterator[float]:
    for name, call in _samples(kernel, device):
        error = _error(kernel, call)
        if not error <= kernel.tolerance:
            raise WrongResult(
                say("self_test.too_wrong", error=error, sample=name, tolerance=kernel.tolerance)
            )
        yield error


def _keeps_inputs(kernel: Kernel, call: Call) -> bool:
    given = call.with_copied_inputs()
    _run(kernel, given)
    return all(
        torch.equal(after, before) for after, before in zip(given.qkv, call.qkv, strict=True)
    )


def _follows_stream(kernel: Kernel, call: Call) -> bool:
    if not call.q.is_cuda:
        return True
    late = call.replace(q=call.q * 0, k=call.k * 0, v=call.v * 0)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        _run(kernel, late)  # allocating may synchronise, which would hide the race
        torch.cuda.synchronize()
        # The inputs arrive late on this stream: a kernel on another one reads zeros.
        delay_stream(STREAM_DELAY_CYCLES)
        for target, source in zip(late.qkv, call.qkv, strict=True):
            target.copy_(source)
        out = _run(kernel, late)
    torch.cuda.synchronize()
    return error_against_float64(out, call) <= kernel.tolerance


def _repairable(call: Call) -> bool:
    """Says whether the GPU repairs a slightly wrong head and then a NaN, and nothing else."""
    try:
        if Triton().refusals(_signature_of(call)):
            return False
        tally = torch.zeros(4, dtype=torch.int32, pin_memory=call.q.is_cuda)
        out = in_float64(call, torch.arange(call.q.shape[2], device=call.q.device)).to(call.q.dtype)
        for turn, factor in enumerate((1.0, 1.1, float("nan"))):
            out[:, 1] *= factor
            out = triton_kernels.repair(out, call, tally, turn, EIGHT_BIT_TOLERANCE)
        is_right = error_against_float64(out, call) <= Triton.tolerance
        return is_right and tally[:3].tolist() == [1, 1, 0]
    except Exception:
        return False


def _passes_apart(kernel: Kernel, calls: Iterable[Call]) -> bool:
    """Tests the first call that it takes, where a failure is to leave its other calls in use."""
    call = next((each for each in calls if not kernel.refusals(_signature_of(each))), None)
    try:
        return call is None or _error(kernel, call) <= kernel.tolerance
    except Exception as error:
        if is_out_of_memory(error) or is_sticky(error):
            raise
        return False


def examine(kernel: Kernel, device: torch.device) -> tuple[Text, Traits]:
    """Tests one backend, and finds its traits."""
    errors = list(_errors(kernel, device))
    if not errors:
        raise RuntimeError(say("self_test.takes_none"))
    call = _sample(kernel, BASIC, device, seed=10)
    traits = Traits(
        masks_key_tail=_error(kernel, _sample(kernel, RAGGED, device, seed=11)) <= kernel.tolerance,
        keeps_inputs=_keeps_inputs(kernel, call),
        follows_stream=_follows_stream(kernel, call),
        repairable=kernel.lossy and _repairable(call),
        varlen=_passes_apart(kernel, _segmented_samples(device)),
        compiles=not kernel.is_own or _passes_apart(kernel, [random_call(UNSHIPPED, device)]),
    )
    limits = {
        say("self_test.weighs_padding"): traits.masks_key_tail,
        say("self_test.alters_inputs"): traits.keeps_inputs,
        say("self_test.default_stream"): traits.follows_stream,
        say("self_test.no_varlen"): traits.varlen,
        say("refusal.triton_failed"): traits.compiles,
    }
    notes: list[Text] = [text for text, fine in limits.items() if not fine]
    if kernel.is_own and (problem := cubins.shipped(_signature_of(call).device.arch).problem):
        notes.append(problem)  # so Triton compiles it
    return say(
        "self_test.clauses", clauses=[say("self_test.passed", error=max(errors)), *notes]
    ), traits


def _verdict(kernel: Kernel, device: torch.device) -> dict[str, Any]:
    state, traits, lasting = "broken", Traits(), True
    try:
        detail, traits = examine(kernel, device)
        state = "working"
    except WrongResult as error:
        detail = said_by(error)
    except Exception as error:
        # The cause may be the toolchain or a full GPU, which no fingerprint sees: ask again later.
        detail, lasting = raised(error), False
        state = "unverified" if is_out_of_memory(error) else "broken"
    verdict = {"state": state, "detail": detail, "traits": asdict(traits)}
    return {"verdict": verdict, "lasting": lasting}


def _is_sound(device: torch.device) -> bool:
    try:
        return bool(torch.ones(1, device=device))
    except RuntimeError:
        return False


def fill_tritons_cache(kernels: list[Kernel], device: torch.device) -> None:
    """Runs the common shapes on libraries that compile, so that no prompt waits for that."""
    for shape, kernel in product(COMMON, kernels):
        with suppress(Exception):  # the guard will meet it again, and report it
            if not kernel.refusals(_signature_of(call := random_call(shape, device))):
                _run(kernel, call)
        answer({"compiled": True})


@torch.inference_mode()
def main(job: dict[str, Any]) -> None:
    """Runs the child's job, and answers with each backend's verdict as it comes."""
    defer_dynamo()
    device = torch.device(job["device"])
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.zeros(1, device=device)
    compiling = []
    for place, (module, adapter) in enumerate(job["kernels"]):
        kernel = getattr(importlib.import_module(module), adapter)()
        answer({"started": kernel.name})
        found = _verdict(kernel, device)
        is_sound = _is_sound(device)
        if is_sound or not place:
            answer(found)
        if not is_sound:
            return  # the parent starts another process for the rest
        if found["verdict"]["state"] == "working" and kernel.compiles:
            compiling.append(kernel)
    if job["precompile"] and device.type == "cuda":
        fill_tritons_cache(compiling, device)
