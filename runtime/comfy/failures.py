"""Explains a node that failed or gave NaN: whether attention was the cause, whose, and the fix."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...kernels import installed
from ...messages.message import Message, Text, said_by, say
from ..calls.choice import selector_source
from ..calls.errors import (
    RestartNeeded,
    UnsupportedAttention,
    crash_in,
    is_out_of_memory,
    is_sticky,
)
from ..calls.reference import all_finite
from ..calls.scope import Scope
from ..doctor.inventory import parse_release
from ..doctor.tracebacks import BLOCKED, Link, chain
from ..patches import flash_import, other_packs
from ..routing.ledger.ledger import Ledger
from ..routing.router import Router
from ..system.findings import Finding, brief, sentences
from ..system.paths import PACK
from ..system.settings import SELECTOR_ID
from . import attention_nodes, host, memory
from .attention_nodes import ATTENTION, AttentionNode
from .graph import LIBRARIES, Graph, how_to_turn_off, output_types


class Cause(NamedTuple):
    """One reason why a node can fail."""

    # In the error, in the line that raised it, or as <package> of its traceback. What it matches
    # is quoted, so a gap between its words belongs in a lookahead.
    pattern: str
    text: Message
    fix: Callable[[Message], Message]  # given how to turn the pack's own attention off
    libraries: str = LIBRARIES  # what the pack's option is now set to

    @classmethod
    def of(cls, code: str, pattern: str, libraries: str = LIBRARIES, **values: str) -> Cause:
        """Makes a cause whose text is the message `code`, and whose fix is `code`.fix."""
        text = Message(code, values)
        return cls(pattern, text, lambda x: Message(f"{code}.fix", {"option": x}), libraries)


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
    Cause.of(
        "library.kitchen_version",
        r"(module|from|named) 'comfy_kitchen[\w.]*'"
        rf"|(incompatible function arguments|unexpected keyword argument){IN_KITCHEN}",
    ),
    Cause.of("library.kitchen_driver", rf"driver version is insufficient{IN_KITCHEN}"),
    Cause.of(
        "library.kitchen_no_kernel",
        rf"attention requires the comfy-kitchen|no kernel image{IN_KITCHEN}"
        rf"|(NoCapableBackend|BackendNotFound|BackendNotImplemented)Error{IN_KITCHEN}",
    ),
)


def _of_triton(links: Sequence[Link], modules: set[str]) -> Iterator[Cause]:
    """Yields Triton's refusal, which it wraps in an error for each function of the kernel."""
    told = " ".join(f"{type(each.error).__name__}: {each.error}" for each in links)
    if not (pattern := next((each for each in REFUSALS if re.search(each, told)), None)):
        return
    is_attention = any(re.match("sageatt|spas_sage|flash_attn|xformers", x) for x in modules)

    def fix(option: Message) -> Message:
        if pattern == FP8 and not is_attention:
            return say("library.no_fp8.fix")
        remedy = option if is_attention else say("library.no_kernel", option=option)
        if "torch._inductor" in " ".join(modules):
            remedy = say("library.no_compiling")
        elif any(each.startswith("comfy_kitchen") for each in modules):
            remedy = say("library.no_triton_backend")
        return say("library.refused.fix", remedy=remedy)

    if any(each.startswith(("triton", "torch._inductor")) for each in modules) or pattern == FP8:
        yield Cause(f"{pattern}|<triton>|InductorError", REFUSALS[pattern], fix)


def _narrow_causes(links: Sequence[Link]) -> Iterator[Cause]:
    """Yields the causes in a healthy Triton, in SageAttention 1 and in comfy-kitchen."""
    modules = {module for link in links for module in link.modules}
    yield from _of_triton(links, modules)
    if () < parse_release(version := installed.version("sageattention")) < (2,):
        yield Cause.of("library.needs_sage_2", NEEDS_SAGE_2, "sage", version=version)
    yield Cause.of("library.needs_sage_3", r"No module named 'sageattn3", "sage")
    yield from KITCHEN
    if not any(each.startswith("triton") for each in modules):
        is_attention = any(re.match(r"comfy_kitchen\.\w*att", each) for each in modules)
        fix = say("library.kitchen_attention.fix") if is_attention else say("library.kitchen.fix")
        yield Cause("<comfy_kitchen>", say("library.kitchen"), lambda _: fix)


UPDATE = say("patch.update")
PATH_OF_A_CALL = ("kernels", "runtime/calls", "runtime/patches")
# These are given tensors alone, so their errors cannot quote a prompt or a key.
QUOTABLE = re.compile(
    r"router|triton|comfy_kitchen|xformers|sageatt\w+|flash_attn\w*|spas_sage_attn"
)

NO_FLASH = (
    r"has been toggled on|No module named 'flash_attn|FLASH_ATTN_\w*AVAILABLE"
    r"|flash_attn_\d_cuda"
    r"|flash[-_ ]?att\w*( \d)? (is )?not (available|found|installed)|name 'flash_attn"
    r"|requires the following packages(?=.*flash_attn)|metadata was found for flash.attn"
    r"|from flash_attn\S* import|'NoneType' object is not callable(?=[^<]*flash_attn)"
)
NO_TRITON = Cause.of("failure.no_triton", r"No module named 'triton|Cannot find a working triton")
OTHER_CAUSES = (
    Cause(BLOCKED, say("failure.blocked"), lambda _: say("start.unblock")),
    NO_TRITON,
    Cause.of(
        "failure.no_sage",
        r"No module named 'sageatt|import SageAttention|from sageatt\w+ import"
        r"|sageatt\w* (is )?not (available|installed|new enough)|attention mode not available",
        "sage",
    ),
    Cause.of(
        "failure.sage_build",
        r"SM\d+ kernel is not available|Unsupported CUDA architecture"
        r"|no kernel image(?=.*<sageatt)",
        "sage",
    ),
    Cause.of(
        "failure.triton",
        r"<triton>|ptxas|cuda_utils|__triton_launcher|Python\.h|Triton(Missing|Error)",
    ),
    Cause.of("failure.xformers", r"No operator found|<xformers>"),
    Cause.of("failure.no_kernel", r"cuDNN Frontend|No execution plans|No available kernel"),
    Cause(r"<(sageatt\w+|flash_attn\w*|spas_sage_attn)>", say("failure.library"), lambda x: x),
    Cause.of("failure.bad_call", r"<router>"),
    Cause.of(
        "failure.miscalled",
        r"(?<=^TypeError: )[\w.<>]*att(n|ention)[\w.<>]*\(\) (got|takes|missing)",
    ),
    Cause.of("failure.own_attention", r"<own attention>"),
)


def _packages(link: Link) -> set[str]:
    """Returns those that the error passed through below any pack."""
    packages: set[str] = set()
    file = ""
    for frame, module in zip(link.frames, link.modules, strict=True):
        packages.add(module.partition(".")[0])
        if other_packs.pack_holding(file := frame.file):
            packages.clear()
    packages.discard("router")
    if other_packs.pack_holding(attention_nodes.file_of_attention(link.error)):
        packages.add("own attention")
    if any(Path(file).is_relative_to(PACK / folder) for folder in PATH_OF_A_CALL):
        packages.add("router")
    return packages


def _known_cause(links: Sequence[Link]) -> tuple[Cause, Link, Text] | None:
    """Returns the first cause that fits an error in the chain, that error, and what to quote."""
    of_flash = Cause.of("failure.no_flash", NO_FLASH, "flash")
    if flash_import.current():
        of_flash = Cause.of("failure.beyond_shim", NO_FLASH, "flash")
    causes = (of_flash, *_narrow_causes(links), *OTHER_CAUSES)
    for link in takewhile(lambda link: not is_out_of_memory(link.error), links):
        each, frames, packages = link.error, link.frames, _packages(link)
        if is_sticky(each):  # it surfaces at the next launch, whoever makes that
            packages -= {"triton", "router", "own attention"}
        text = "" if isinstance(said_by(each), Message) else str(each)[:4000]  # others' words only
        line = frames[-1].source if frames else ""
        evidence = f"{type(each).__name__}: {text} {line} <{'> <'.join(packages)}>"
        for cause in causes:
            if found := re.search(cause.pattern, evidence, re.I | re.S):
                is_quotable = any(map(QUOTABLE.fullmatch, packages))
                detail = brief(each) if is_quotable else f"{type(each).__name__}: ...{found[0]}..."
                return cause, link, detail
    return None


def explain(
    router: Router,
    scope: Scope,
    graph: Graph,
    error: BaseException,
    patches: Sequence[AttentionNode] = (),
) -> Finding:
    """Says why a node failed. Its own error text is never kept, since a report gets shared.

    `patches` are the attention nodes on its model.
    """
    failed, node = partial(Finding, "node-failed", subject=scope.node_id), scope.label
    links, detail = chain(error), type(error).__name__
    errors = [link.error for link in links]
    if isinstance(error, UnsupportedAttention):
        return failed("error", say("failure.stopped", node=node, reason=said_by(error)))
    if scope.node_type == SELECTOR_ID and isinstance(reason := said_by(error), Message):
        selector = selector_source(str(scope.node_id), scope.title)
        return failed("error", say("failure.bad_selector", selector=selector, reason=reason))
    if patches and (isinstance(error, RestartNeeded) or is_sticky(error)):
        summary = say("patch.crashed", node=node, patches=[each.label for each in patches])
        ways = [each.way_round for each in patches]
        return failed("error", summary, say("died.try", ways=ways), detail=crash_in(error))
    if isinstance(error, RestartNeeded):
        return failed("info", say("failure.crashed", node=node), detail=brief(error))
    if any(host.GRAPH_ERROR in str(each) for each in errors):
        return memory.explain_graph_error(scope, graph, patches)
    known, oom = _known_cause(links), next(filter(is_out_of_memory, errors), None)
    if oom and not known:
        quoted = brief(error) if isinstance(error, torch.cuda.OutOfMemoryError) else detail
        return memory.explain_oom(router, scope, graph, oom, quoted, patches)
    if patch := attention_nodes.culprit(patches, links):
        cause, quoted = (known[0].text, known[2]) if known else (say("patch.raised"), detail)
        if patch.was_miscalled(error):  # Python's words, which hold only names
            cause, quoted = say("patch.outdated"), brief(error)
        summary = say("failure.explained", node=node, pack=patch.label, cause=cause)
        return failed("error", summary, sentences(patch.way_round, UPDATE), detail=quoted)
    if known:
        found, link, quoted = known
        packs = [other_packs.pack_holding(frame.file) for frame in reversed(link.frames)]
        pack = next(filter(None, packs), scope.pack) or "ComfyUI"
        option = how_to_turn_off(graph, str(scope.node_id), found.libraries)
        summary = say("failure.explained", node=node, pack=pack, cause=found.text)
        finding = failed("error", summary, found.fix(option), detail=quoted)
        return replace(finding, offers_triton_script=found is NO_TRITON)
    kind = str(scope.node_type)
    if ATTENTION.search(kind) and kind != SELECTOR_ID and "MODEL" in output_types(kind):
        fix = sentences(AttentionNode(graph.label(str(scope.node_id))).way_round, UPDATE)
        return failed("error", say("patch.failed", node=node), fix, detail=detail)
    return failed("info", say("failure.unrelated", node=node), detail=detail)


NON_FINITE = "non-finite-output"
MOST_VALUES = 2**18  # of an image. Black frames are black throughout, so some rows will do.
_LATENT, _IMAGE = say("nan.latent"), say("nan.image")


class Attention(NamedTuple):
    """What is known of attention in the node that just ran."""

    was_given_nan: bool
    unchecked: Mapping[Text, Tensor | None]
    patches: Sequence[AttentionNode]


def _samples(value: Any) -> Iterator[tuple[Text, Tensor]]:
    if isinstance(value, dict) and (samples := value.get("samples")) is not None:
        parts = [samples] if type(samples) is Tensor else getattr(samples, "tensors", ())
        yield from ((_LATENT, part) for part in parts if type(part) is Tensor)
    elif type(value) is Tensor and value.ndim == 4 and value.shape[3] in (1, 3, 4):
        yield _IMAGE, value[:, :: -(-value.numel() // MOST_VALUES) or 1]


def non_finite_among(values: Sequence[Any], passed_on: Collection[int] = ()) -> Text:
    """Names what holds a NaN or an infinity, if anything does."""
    for value in values:
        for what, tensor in () if id(value) in passed_on else _samples(value):
            is_readable = tensor.layout == torch.strided and not tensor.is_meta
            if is_readable and tensor.is_floating_point() and tensor.element_size() > 1:
                if not all_finite(tensor.detach()):
                    return what
    return ""


def _cause(attention: Attention, has_run: bool, graph: Graph, node_id: str) -> tuple[Text, Text]:
    """Says what attention had to do with a NaN, and gives the fix."""
    sums, elsewhere = attention.unchecked.items(), say("nan.elsewhere.fix")
    if guilty := [name for name, total in sums if total is not None and not math.isfinite(total)]:
        return say("nan.likely", what=guilty[0]), how_to_turn_off(graph, node_id)
    if patches := [each for each in attention.patches if each.has_own_code]:
        fix = sentences(*(each.way_round for each in patches), say("patch.if_not", fix=elsewhere))
        return say("nan.unchecked", what=[each.label for each in patches]), fix
    if unknown := [name for name, total in sums if total is None]:
        return say("nan.unchecked", what=unknown), say("nan.unchecked.fix")
    if attention.was_given_nan:
        return say("nan.inputs"), elsewhere
    return say("nan.checked") if has_run else say("nan.no_attention"), elsewhere


def report_nan(
    ledger: Ledger,
    graph: Graph,
    node_id: str,
    inputs: Mapping[str, Sequence[Any]],
    outputs: Sequence[Sequence[Any]],
    attention: Attention,
) -> None:
    """Reports the node that first made a latent or an image NaN."""
    given = {id(value) for values in inputs.values() for value in values}
    if not (what := non_finite_among([value for values in outputs for value in values], given)):
        return
    source = next(
        (name for name in graph.links(node_id) if non_finite_among(inputs.get(name, ()))), None
    )
    if source is None:
        shown = graph.display_id(node_id)
        cause, fix = _cause(attention, ledger.current.has_calls_in(shown), graph, node_id)
        summary = say("nan.first", node=graph.label(node_id), what=what, cause=cause)
        ledger.note(Finding(NON_FINITE, "error", summary, fix, subject=shown))
    elif not any(each.kind == NON_FINITE for each in ledger.current.findings.listed()):
        earlier = graph.display_id(graph.links(node_id)[source][0])
        summary = say("nan.given", node=graph.label(node_id), earlier=graph.label(earlier))
        ledger.note(Finding(NON_FINITE, "error", summary, say("nan.given.fix"), subject=earlier))
