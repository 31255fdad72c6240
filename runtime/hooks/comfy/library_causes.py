"""Why a node failed in a Triton that is healthy, in SageAttention 1, or in comfy-kitchen."""

from __future__ import annotations

import re
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ....kernels import installed
from ....messages.message import Message, say
from ...doctor.inventory import parse_release
from . import pack_options


class Cause(NamedTuple):
    # In the error, in the line that raised it, or as <package> of its traceback. What it matches
    # is quoted, so a gap between its words belongs in a lookahead.
    pattern: str
    text: Message
    fix: Callable[[Message], Message]  # given how to turn the pack's own attention off
    libraries: str = pack_options.LIBRARIES  # what the pack's option is now set to


FP8 = r"fp8e4\w* (data type is )?not supported|Conversion from/to f8e4m3\w* is only supported"
REFUSALS = {
    FP8: say("library.no_fp8"),
    r"out of resource: \w+": say("library.kernel_too_large"),
    r"requires \.target sm_\d+": say("library.kernel_too_new"),
    r"CompilationError|CompileTimeAssertionFailure|UnsupportedLanguageConstruct"
    r"|PassManager::run failed": say("library.kernel_refused"),
}
NEEDS_SAGE_2 = (
    r"cannot import name '\w+' from 'sageattention|'sageattention[\w.]*' has no attribute"
    r"|No module named 'sageattention\.|sageatt\w* is not new enough"
)
IN_KITCHEN = r"(?=.*<comfy_kitchen>)"
KITCHEN = (
    Cause(
        r"(module|from|named) 'comfy_kitchen[\w.]*'"
        rf"|(incompatible function arguments|unexpected keyword argument){IN_KITCHEN}",
        say("library.kitchen_version"),
        lambda _: say("library.kitchen_version.fix"),
    ),
    Cause(
        rf"driver version is insufficient{IN_KITCHEN}",
        say("library.kitchen_driver"),
        lambda _: say("library.kitchen_driver.fix"),
    ),
    Cause(
        rf"attention requires the comfy-kitchen|no kernel image{IN_KITCHEN}"
        rf"|(NoCapableBackend|BackendNotFound|BackendNotImplemented)Error{IN_KITCHEN}",
        say("library.kitchen_no_kernel"),
        lambda _: say("library.kitchen_no_kernel.fix"),
    ),
)


def _modules(errors: Sequence[BaseException]) -> set[str]:
    frames = (frame for each in errors for frame, _ in traceback.walk_tb(each.__traceback__))
    return {str(frame.f_globals.get("__name__")) for frame in frames}


def _of_triton(errors: Sequence[BaseException], modules: set[str]) -> Iterator[Cause]:
    """Triton wraps the error that says why in one for each function of the kernel."""
    told = " ".join(f"{type(each).__name__}: {each}" for each in errors)
    if not (pattern := next((each for each in REFUSALS if re.search(each, told)), None)):
        return
    is_attention = any(re.match("sageatt|spas_sage|flash_attn|xformers", x) for x in modules)

    def fix(option: Message) -> Message:
        if pattern == FP8 and not is_attention:
            return say("library.no_fp8.fix")
        if "torch._inductor" in " ".join(modules):
            return say("library.refused.fix", remedy=say("library.no_compiling"))
        if any(each.startswith("comfy_kitchen") for each in modules):
            return say("library.refused.fix", remedy=say("library.no_triton_backend"))
        return say(
            "library.refused.fix",
            remedy=option if is_attention else say("library.no_kernel", option=option),
        )

    if any(each.startswith(("triton", "torch._inductor")) for each in modules) or pattern == FP8:
        yield Cause(f"{pattern}|<triton>|InductorError", REFUSALS[pattern], fix)


def among(errors: Sequence[BaseException]) -> Iterator[Cause]:
    """To be tried before the broader causes, on one error's chain."""
    modules = _modules(errors)
    yield from _of_triton(errors, modules)
    if () < parse_release(version := installed.version("sageattention")) < (2,):
        text = say("library.needs_sage_2", version=version)
        yield Cause(NEEDS_SAGE_2, text, lambda x: say("library.needs_sage_2.fix", option=x), "sage")
    text = say("library.needs_sage_3")
    pattern = r"No module named 'sageattn3"
    yield Cause(pattern, text, lambda x: say("library.needs_sage_3.fix", option=x), "sage")
    yield from KITCHEN
    if not any(each.startswith("triton") for each in modules):
        is_attention = any(re.match(r"comfy_kitchen\.\w*att", each) for each in modules)
        fix = say("library.kitchen_attention.fix") if is_attention else say("library.kitchen.fix")
        yield Cause("<comfy_kitchen>", say("library.kitchen"), lambda _: fix)
