"""Why a node failed in a Triton that is healthy, in SageAttention 1, or in comfy-kitchen."""

from __future__ import annotations

import math
import re
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...kernels import installed
from ...messages.message import Message, Text, said_by, say
from ..calls.errors import RestartNeeded, UnsupportedAttention, is_out_of_memory, is_sticky
from ..calls.reference import all_finite
from ..calls.scope import Scope
from ..doctor.inventory import parse_release
from ..patches import flash_import, other_packs
from ..routing.ledger.ledger import Ledger
from ..system.findings import Finding, brief
from ..system.paths import PACK
from . import graph
from . import graph as pack_options
from .graph import Graph


class Cause(NamedTuple):
    # In the error, in the line that raised it, or as <package> of its traceback. What it matches
    # is quoted, so a gap between its words belongs in a lookahead.
    pattern: str
    text: Message
    fix: Callable[[Message], Message]  # given how to turn the pack's own attention off
    libraries: str = graph.LIBRARIES  # what the pack's option is now set to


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


PATH_OF_A_CALL = ("kernels", "runtime/calls", "runtime/patches")
# These are given tensors alone, so their errors cannot quote a prompt or a key.
QUOTABLE = re.compile(
    r"router|triton|comfy_kitchen|xformers|sageatt\w+|flash_attn\w*|spas_sage_attn"
)


NO_FLASH = Cause(
    r"has been toggled on|No module named 'flash_attn|FLASH_ATTN_\w*AVAILABLE"
    r"|flash_attn_\d_cuda"
    r"|flash[-_ ]?att\w*( \d)? (is )?not (available|found|installed)|name 'flash_attn"
    r"|requires the following packages(?=.*flash_attn)|metadata was found for flash.attn"
    r"|from flash_attn\S* import|'NoneType' object is not callable(?=[^<]*flash_attn)",
    say("failure.no_flash"),
    lambda option: say("failure.no_flash.fix", option=option),
    "flash",
)
BEYOND_SHIM = NO_FLASH._replace(
    text=say("failure.beyond_shim"),
    fix=lambda option: say("failure.beyond_shim.fix", option=option),
)
OTHER_CAUSES = (
    Cause(
        r"No module named 'triton|Cannot find a working triton",
        say("failure.no_triton"),
        lambda option: say("failure.no_triton.fix", option=option),
    ),
    Cause(
        r"No module named 'sageatt|import SageAttention|from sageatt\w+ import"
        r"|sageatt\w* (is )?not (available|installed|new enough)|attention mode not available",
        say("failure.no_sage"),
        lambda option: say("failure.no_sage.fix", option=option),
        "sage",
    ),
    Cause(
        r"SM\d+ kernel is not available|Unsupported CUDA architecture"
        r"|no kernel image(?=.*<sageatt)",
        say("failure.sage_build"),
        lambda option: say("failure.sage_build.fix", option=option),
        "sage",
    ),
    Cause(
        r"<triton>|ptxas|cuda_utils|__triton_launcher|Python\.h|Triton(Missing|Error)",
        say("failure.triton"),
        lambda option: say("failure.triton.fix", option=option),
    ),
    Cause(
        r"No operator found|<xformers>",
        say("failure.xformers"),
        lambda option: say("failure.xformers.fix", option=option),
    ),
    Cause(
        r"cuDNN Frontend|No execution plans|No available kernel",
        say("failure.no_kernel"),
        lambda _: say("failure.no_kernel.fix"),
    ),
    Cause(
        r"<(sageatt\w+|flash_attn\w*|spas_sage_attn)>",
        say("failure.library"),
        lambda option: option,
    ),
    Cause(r"<router>", say("failure.bad_call"), lambda _: say("failure.bad_call.fix")),
)


def _chain(error: BaseException) -> Iterator[BaseException]:
    seen: list[BaseException] = []
    current: BaseException | None = error
    while current is not None and current not in seen:
        seen.append(current)
        yield current
        current = current.__cause__ or current.__context__


def lack_of_memory(error: BaseException, finding: Finding) -> BaseException | None:
    """The error behind this one, where `explain` found no other cause."""
    is_open = isinstance(finding.summary, Message) and finding.summary.code == "failure.unrelated"
    return next(filter(is_out_of_memory, _chain(error)), None) if is_open else None


def _packages(error: BaseException) -> set[str]:
    """Those that the error passed through below any pack. A folder's name could be the user's."""
    packages: set[str] = set()
    file = ""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        packages.add(str(frame.f_globals.get("__name__")).partition(".")[0])
        if other_packs.pack_holding(file := frame.f_code.co_filename):
            packages.clear()
    packages.discard("router")
    if any(Path(file).is_relative_to(PACK / folder) for folder in PATH_OF_A_CALL):
        packages.add("router")
    return packages


def explain(scope: Scope, graph: Graph, error: BaseException) -> Finding:
    """A node's own error text is never kept: ComfyUI shows it, and a report gets shared."""
    name, node = f"node-failed:{scope.node_id}", scope.label
    if isinstance(error, UnsupportedAttention):
        return Finding(name, "error", say("failure.stopped", node=node, reason=said_by(error)))
    if isinstance(error, RestartNeeded):
        return Finding(name, "info", say("failure.crashed", node=node), detail=brief(error))
    narrower = among(list(_chain(error)))
    causes = (BEYOND_SHIM if flash_import.current() else NO_FLASH, *narrower, *OTHER_CAUSES)
    for each in takewhile(lambda each: not is_out_of_memory(each), _chain(error)):
        frames = traceback.extract_tb(each.__traceback__)
        packages = _packages(each)
        if is_sticky(each):  # it surfaces at the next launch, whoever makes that
            packages -= {"triton", "router"}
        text = "" if isinstance(said_by(each), Message) else str(each)[:4000]  # others' words only
        line = frames[-1].line if frames else ""
        evidence = f"{type(each).__name__}: {text} {line} <{'> <'.join(packages)}>"
        for cause in causes:
            if found := re.search(cause.pattern, evidence, re.I | re.S):
                packs = [other_packs.pack_holding(frame.filename) for frame in reversed(frames)]
                pack = next(filter(None, packs), scope.pack) or "ComfyUI"
                option = pack_options.how_to_turn_off(graph, str(scope.node_id), cause.libraries)
                summary = say("failure.explained", node=node, pack=pack, cause=cause.text)
                is_quotable = any(map(QUOTABLE.fullmatch, packages))
                detail = brief(each) if is_quotable else f"{type(each).__name__}: ...{found[0]}..."
                return Finding(name, "error", summary, cause.fix(option), detail=detail)
    is_quotable = isinstance(error, torch.cuda.OutOfMemoryError)
    detail = brief(error) if is_quotable else type(error).__name__
    return Finding(name, "info", say("failure.unrelated", node=node), detail=detail)


PREFIX = "non-finite-output:"
MOST_VALUES = 2**18  # of an image. Black frames are black throughout, so some rows will do.
_LATENT, _IMAGE = say("nan.latent"), say("nan.image")


class Attention(NamedTuple):
    """In the node that just ran."""

    was_given_nan: bool
    unchecked: Mapping[Text, Tensor | None]


def _samples(value: Any) -> Iterator[tuple[Text, Tensor]]:
    if isinstance(value, dict) and (samples := value.get("samples")) is not None:
        parts = [samples] if type(samples) is Tensor else getattr(samples, "tensors", ())
        yield from ((_LATENT, part) for part in parts if type(part) is Tensor)
    elif type(value) is Tensor and value.ndim == 4 and value.shape[3] in (1, 3, 4):
        yield _IMAGE, value[:, :: -(-value.numel() // MOST_VALUES) or 1]


def spoilt_among(values: Sequence[Any], passed_on: Collection[int] = ()) -> Text:
    """What holds a NaN or an infinity, if anything does."""
    for value in values:
        for what, tensor in () if id(value) in passed_on else _samples(value):
            is_readable = tensor.layout == torch.strided and not tensor.is_meta
            if is_readable and tensor.is_floating_point() and tensor.element_size() > 1:
                if not all_finite(tensor.detach()):
                    return what
    return ""


def _cause(attention: Attention, has_run: bool, graph: Graph, node_id: str) -> tuple[Text, Text]:
    """With its fix."""
    sums, elsewhere = attention.unchecked.items(), say("nan.elsewhere.fix")
    if guilty := [name for name, total in sums if total is not None and not math.isfinite(total)]:
        return say("nan.likely", what=guilty[0]), pack_options.how_to_turn_off(graph, node_id)
    if unknown := [name for name, total in sums if total is None]:
        return say("nan.unchecked", what=unknown), say("nan.unchecked.fix")
    if attention.was_given_nan:
        return say("nan.inputs"), elsewhere
    return say("nan.checked") if has_run else say("nan.no_attention"), elsewhere


def report(
    ledger: Ledger,
    graph: Graph,
    node_id: str,
    inputs: Mapping[str, Sequence[Any]],
    outputs: Sequence[Sequence[Any]],
    attention: Attention,
) -> None:
    given = {id(value) for values in inputs.values() for value in values}
    if not (what := spoilt_among([value for values in outputs for value in values], given)):
        return
    source = next(
        (name for name in graph.links(node_id) if spoilt_among(inputs.get(name, ()))), None
    )
    if source is None:
        cause, fix = _cause(attention, ledger.current.has_calls_in(node_id), graph, node_id)
        summary = say("nan.first", node=graph.label(node_id), what=what, cause=cause)
        ledger.note(Finding(f"{PREFIX}{node_id}", "error", summary, fix))
    elif not any(each.id.startswith(PREFIX) for each in ledger.current.findings.listed()):
        earlier = graph.links(node_id)[source][0]
        summary = say("nan.given", node=graph.label(node_id), earlier=graph.label(earlier))
        ledger.note(Finding(f"{PREFIX}{earlier}", "error", summary, say("nan.given.fix")))
