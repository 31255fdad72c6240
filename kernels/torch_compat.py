"""Every private name of torch's that the pack uses. No other module may reach one.

Each is resolved and tried once, so a call pays nothing for it. One that is gone or has changed
gives way to a substitute. Where that costs a feature, `lost_features` says which.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module
from operator import attrgetter
from types import BuiltinFunctionType, CodeType, FrameType, ModuleType
from typing import Any, NamedTuple, TypeVar

import torch
from torch.nn import Module, functional

from ..messages.message import Message, say

Function = TypeVar("Function", bound=Callable[..., Any])
ROUTING, VARLEN = say("feature.routing"), say("feature.varlen")
_AUTOCAST_DEVICES = ("cuda", "cpu", "xpu")
_TINY = torch.ones(1, 1, 2, 8, dtype=torch.float32, device="cpu")


class Name(NamedTuple):
    """One row of the table."""

    fits: bool
    feature: Message | None  # that is off without it; None where the substitute does as well


NAMES: dict[str, Name] = {}  # by the path below `torch`


def lost_features() -> dict[str, Message]:
    """Returns each feature that this torch costs, by the name that does not fit."""
    return {f"torch.{path}": x.feature for path, x in NAMES.items() if x.feature and not x.fits}


def _bind(
    path: str, test: Callable[[Any], object], substitute: Any, feature: Message | None = None
) -> Any:
    """Returns torch's object if it passes the test, and otherwise the substitute."""
    NAMES[path] = Name(False, feature)
    with suppress(Exception):
        if test(found := attrgetter(path)(torch)):
            NAMES[path] = Name(True, feature)
            return found
    return substitute


def _flag(path: str, substitute: Any, feature: Message | None = None) -> Callable[[], bool]:
    """Binds a function that takes nothing and answers yes or no."""
    return _bind(path, lambda read: isinstance(read(), int), substitute, feature)


def _operator(name: str, parameters: str, feature: Message | None = None) -> Any:
    """Binds an operator that only a GPU can run, by its first parameters. It may give None."""

    def fits(operator: Any) -> bool:
        declared, passed = operator.default._schema.arguments, parameters.split()
        others = declared[len(passed) :]
        are_optional = all(each.has_default_value() for each in others)
        return [each.name for each in declared[: len(passed)]] == passed and are_optional

    return _bind(f"ops.aten.{name}", fits, None, feature)


def _always() -> bool:
    return True


# Attention


def _public_sdpa() -> Any:
    public = functional.scaled_dot_product_attention
    is_unpatched = isinstance(public, BuiltinFunctionType)
    return public if is_unpatched else torch.ops.aten.scaled_dot_product_attention.default


def _cannot_choose(*_: Any, **__: Any) -> int:
    raise RuntimeError("torch does not say which kernel it would choose")


# The C binding, which no assignment to torch.nn.functional can replace: calling it cannot recurse.
NATIVE: Callable[..., torch.Tensor] = _bind(
    "_C._nn.scaled_dot_product_attention",
    lambda attend: attend(_TINY, _TINY, _TINY, None, 0.0, False, scale=1.0).shape == _TINY.shape,
    _public_sdpa(),
)
fused_sdp_choice = _bind(
    "_fused_sdp_choice",
    lambda choose: type(choose(_TINY, _TINY, _TINY, None, 0.0, False, scale=None)) is int,
    _cannot_choose,
    ROUTING,
)
sdp_priority_order = _bind("_C._get_sdp_priority_order", lambda read: int(read()[0]) + 1, list)
is_cudnn_on = _flag("_C._get_cudnn_sdp_enabled", torch.backends.cuda.cudnn_sdp_enabled)
is_flash_on = _flag("_C._get_flash_sdp_enabled", torch.backends.cuda.flash_sdp_enabled)
is_math_on = _flag("_C._get_math_sdp_enabled", torch.backends.cuda.math_sdp_enabled)
is_efficient_on = _flag(
    "_C._get_mem_efficient_sdp_enabled", torch.backends.cuda.mem_efficient_sdp_enabled
)
flash_varlen = _operator(
    "_flash_attention_forward",
    "query key value cum_seq_q cum_seq_k max_q max_k dropout_p is_causal return_debug_mask",
    VARLEN,
)
efficient_varlen = _operator(
    "_efficient_attention_forward",
    "query key value bias cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k dropout_p"
    " custom_mask_type compute_log_sumexp",
    VARLEN,
)
efficient_attention = _operator(
    "_scaled_dot_product_efficient_attention", "query key value attn_bias compute_log_sumexp"
)
# If it changes, the cudnn backend fails its self-test, which is reported.
cudnn_attention = _bind("_scaled_dot_product_cudnn_attention", callable, _cannot_choose)


# Autocast and tracing


def _is_autocast_on_a_device() -> bool:
    return any(map(torch.is_autocast_enabled, _AUTOCAST_DEVICES))


@contextmanager
def _autocast_off_on_each_device() -> Iterator[None]:
    with ExitStack() as stack:
        for device in filter(torch.is_autocast_enabled, _AUTOCAST_DEVICES):
            stack.enter_context(torch.autocast(device, enabled=False))
        yield


def _can_be_entered(manager: Any) -> bool:
    with manager():
        return True


is_autocasting = _flag("_C._is_any_autocast_enabled", _is_autocast_on_a_device)
without_autocast = _bind("_C._DisableAutocast", _can_be_entered, _autocast_off_on_each_device)
is_jit_tracing = _flag("_C._is_tracing", torch.jit.is_tracing)
# Where torch cannot say, each call counts as traced, and so goes to torch as it is.
has_dispatch_mode = _flag("_C._len_torch_dispatch_stack", _always, ROUTING)
has_pre_dispatch_mode = _flag("_ops._len_torch_dispatch_stack_pre_dispatch", _always, ROUTING)
_is_in_functorch = _flag("_C._are_functorch_transforms_active", _always, ROUTING)
_dual_level = _bind("autograd.forward_ad._current_level", lambda x: type(x) is int, None, ROUTING)
_forward_ad: Any = None if _dual_level is None else torch.autograd.forward_ad


def is_transformed() -> bool:
    """Says whether vmap or a derivative is being taken."""
    return _is_in_functorch() or _forward_ad is None or _forward_ad._current_level >= 0


# The compilers

_has_export_flag = _bind("compiler._is_exporting_flag", lambda x: type(x) is bool, None) is not None
# As torch.compiler.disable, without a second of importing the compiler.
outside_graphs = _bind("_disable_dynamo", lambda wrap: callable(wrap(_always)), None)
outside_graphs = outside_graphs or torch.compiler.disable
# Without it TorchScript cannot compile a function that calls our SDPA, so that hook stays off.
register_script_builtin = _bind(
    "jit._builtins._register_builtin", lambda x: inspect.signature(x).bind(None, ""), None
)


def is_exporting() -> bool:
    """Says whether the compiler is tracing for an export. It must itself not be traced."""
    if _has_export_flag:  # up to torch 2.11, the public function is true under any compile
        return bool(torch.compiler._is_exporting_flag)
    if public := getattr(torch.compiler, "is_exporting", None):
        return bool(public())
    with suppress(AttributeError):  # before torch 2.7
        return bool(torch._dynamo.symbolic_convert.InstructionTranslator.current_tx().export)
    return False


def constant_when_compiled(function: Function) -> Function:
    """Has the compiler call a function once, while it traces, and keep the result."""
    if "torch._dynamo" in sys.modules:
        torch.compiler.assume_constant_result(function)
    else:  # importing it takes a second
        vars(function)["_dynamo_marked_constant"] = True
    return function


# Modules


class _Probe(Module):
    def forward(self, *_: object, **__: object) -> list[FrameType]:
        frames = [sys._getframe()]
        while frames[-1].f_back and frames[-1].f_code is not _frame_shows_the_call.__code__:
            frames.append(frames[-1].f_back)
        return frames


def _frame_shows_the_call(code: CodeType) -> bool:
    """Says whether a frame of this code holds a running module and its inputs."""
    module = _Probe()
    (names,) = [each.f_locals for each in module(1, two=2) if each.f_code is code]
    return names["self"] is module and names["args"] == (1,) and names["kwargs"] == {"two": 2}


def _named_children(module: Module) -> dict[str, Module]:
    return dict(module.named_children())


# A frame of this code has the locals `self`, `args` and `kwargs`. VAEs are known by it.
MODULE_CALL: CodeType | None = _bind(
    "nn.Module._call_impl.__code__", _frame_shows_the_call, None
) or _bind("nn.Module.__call__.__code__", _frame_shows_the_call, None, ROUTING)
children = attrgetter("_modules") if hasattr(Module(), "_modules") else _named_children


def uncompiled(module: Module) -> Any:
    """Returns the module that torch.compile wrapped, or else the module itself."""
    return children(module).get("_orig_mod", module)


# CUDA. These cannot be tried without starting the GPU, so they begin as their substitutes.


def _public_raw_stream(index: int) -> int:
    return int(torch.cuda.current_stream(index).cuda_stream)


raw_stream: Callable[[int], int] = _public_raw_stream
current_device: Callable[[], int] = torch.cuda.current_device


def bind_cuda(index: int) -> None:
    """Takes up the quicker private functions, where they agree with the public ones."""
    global raw_stream, current_device
    stream, device = _public_raw_stream, torch.cuda.current_device
    raw_stream = _bind("_C._cuda_getCurrentRawStream", lambda x: x(index) == stream(index), stream)
    current_device = _bind("_C._cuda_getDevice", lambda x: x() == device(), device)


def defer_dynamo() -> None:
    """Puts off importing torch's compiler, in a child of ours that will compile nothing.

    comfy-kitchen and every custom operator import it only to opt out of it, which takes longer than
    all the self-tests. Any other use of it loads the real one.
    """

    def from_the_real_one(name: str) -> Any:
        if name.startswith("__") and name != "__path__":
            raise AttributeError(name)
        if sys.modules.get(stub.__name__) is stub:
            del sys.modules[stub.__name__], vars(torch)["_dynamo"]
        return getattr(import_module(stub.__name__), name)

    def disable(fn: Any = None, *_: Any, **__: Any) -> Any:
        return disable if fn is None else fn

    stub = ModuleType("torch._dynamo")
    vars(stub).update(__getattr__=from_the_real_one, disable=disable)
    vars(torch)["_dynamo"] = sys.modules.setdefault(stub.__name__, stub)


def _multiply_for(cycles: int) -> None:
    square = torch.zeros(2048, 2048, device="cuda")
    for _ in range(cycles // 200_000):
        square @ square


# Keeps the current stream busy for about so many cycles.
delay_stream = _bind("cuda._sleep", lambda x: inspect.signature(x).bind(1), _multiply_for)
# The public get_arch_list is empty where no GPU is usable, which is when the doctor needs it.
_arch_flags = _bind("_C._cuda_getArchFlags", lambda x: isinstance(x() or "", str), None)


def built_architectures() -> list[str]:
    """Returns the GPU architectures that this torch was compiled for."""
    return (_arch_flags() or "").split() if _arch_flags else list(torch.cuda.get_arch_list())
