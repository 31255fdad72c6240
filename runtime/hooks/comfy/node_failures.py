"""When a node fails: whether attention or Triton was the cause, whose code it was, and the fix."""

from __future__ import annotations

import re
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from ...calls.errors import RestartNeeded, UnsupportedAttention, is_out_of_memory
from ...calls.scope import Scope
from ...system.findings import Finding, brief
from ...system.paths import PACK
from ..packs import authors
from .graph import Graph

MOST_NODES_SEARCHED = 200
PATH_OF_A_CALL = ("kernels", "runtime/calls", "runtime/hooks/torch", "runtime/hooks/packs")
# These are given tensors alone, so their errors cannot quote a prompt or a key.
QUOTABLE = re.compile(r"router|triton|xformers|sageatt\w+|flash_attn\w*|spas_sage_attn")


class Cause(NamedTuple):
    # In the error, in the line that raised it, or as <package> of its traceback. What it matches
    # is quoted, so a gap between its words belongs in a lookahead.
    pattern: str
    text: str
    fix: str  # {option} is the pack's own way to choose sdpa
    option: str = "sage|flash|xformers|sparge"  # what that option is now set to


CAUSES = (
    Cause(
        r"stand-in for flash_attn",
        "it needs a part of flash-attn that the router cannot stand in for",
        "{option}, or install flash-attn.",
        "flash",
    ),
    Cause(
        r"has been toggled on|No module named 'flash_attn|FLASH_ATTN_\w*AVAILABLE"
        r"|flash_attn_\d_cuda"
        r"|flash[-_ ]?att\w*( \d)? (is )?not (available|found|installed)|name 'flash_attn"
        r"|requires the following packages(?=.*flash_attn)|metadata was found for flash.attn"
        r"|from flash_attn\S* import|'NoneType' object is not callable(?=[^<]*flash_attn)",
        "it needs flash-attn, and no working one is installed",
        "{option}, or turn on provide_flash_attn in Attention Router's settings and restart: "
        "the router then stands in for flash-attn 2, with nothing to compile.",
        "flash",
    ),
    Cause(
        r"No module named 'triton|Cannot find a working triton",
        "it needs Triton, which is missing or too new for it",
        "{option}, and turn torch.compile off. Or follow this report's findings on Triton.",
    ),
    Cause(
        r"No module named 'sageatt|import SageAttention|from sageatt\w+ import"
        r"|sageatt\w* (is )?not (available|installed|new enough)|attention mode not available",
        "it needs a SageAttention that is not installed, or does not load",
        "{option}. The router then picks a quick kernel that is installed.",
        "sage",
    ),
    Cause(
        r"SM\d+ kernel is not available|Unsupported CUDA architecture"
        r"|no kernel image(?=.*<sageatt)",
        "the installed SageAttention has no kernel for this GPU",
        "{option}, or install a SageAttention build made for this GPU.",
        "sage",
    ),
    Cause(
        r"<triton>|ptxas|cuda_utils|__triton_launcher|Python\.h|Triton(Missing|Error)",
        "Triton could not compile or launch its kernel",
        "Follow this report's findings on Triton. Meanwhile, turn torch.compile off. {option}.",
    ),
    Cause(
        r"No operator found|<xformers>",
        "xformers has no working kernel for this call on this GPU",
        "{option}, or start ComfyUI with --disable-xformers.",
    ),
    Cause(
        r"cuDNN Frontend|No execution plans|No available kernel",
        "it allowed torch only attention kernels that cannot run the call",
        "Report it to that pack, whose sdpa_kernel list should include the math kernel.",
    ),
    Cause(
        r"<(sageatt\w+|flash_attn\w*|spas_sage_attn)>", "its attention library failed", "{option}."
    ),
    Cause(
        r"<router>",
        "it made an attention call that cannot run as given",
        "Check that the model, its text encoder and its LoRAs belong together, or report it to "
        "that pack.",
    ),
)


def _chain(error: BaseException) -> Iterator[BaseException]:
    seen: list[BaseException] = []
    current: BaseException | None = error
    while current is not None and current not in seen:
        seen.append(current)
        yield current
        current = current.__cause__ or current.__context__


def _packages(error: BaseException) -> set[str]:
    """Those that the error passed through below any pack. A folder's name could be the user's."""
    packages: set[str] = set()
    file = ""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        packages.add(str(frame.f_globals.get("__name__")).partition(".")[0])
        if authors.pack_holding(file := frame.f_code.co_filename):
            packages.clear()
    packages.discard("router")
    if any(Path(file).is_relative_to(PACK / folder) for folder in PATH_OF_A_CALL):
        packages.add("router")
    return packages


def _option(graph: Graph, node_id: str, pattern: str) -> str:
    """The widget that chose the library, on this node or one before it."""
    queue = [node_id]
    for each in queue:
        for name, value in graph.inputs(each).items():
            is_option = isinstance(value, str) and re.search("att(n|ention)", name, re.I)
            if is_option and re.search(pattern, value, re.I):
                return f"Set {name} on {graph.label(each)} to sdpa, or to what turns it off"
        if len(queue) < MOST_NODES_SEARCHED:
            queue += [
                source for source in dict.fromkeys(graph.sources(each)) if source not in queue
            ]
    return "Choose sdpa as that pack's attention option, or bypass its attention node"


def explain(scope: Scope, graph: Graph, error: BaseException) -> Finding:
    """A node's own error text is never kept: ComfyUI shows it, and a report gets shared."""
    name = f"node-failed:{scope.node_id}"
    if isinstance(error, UnsupportedAttention):
        return Finding(name, "error", f"A selector stopped {scope.label}. {error}")
    for each in () if isinstance(error, RestartNeeded) else _chain(error):
        if is_out_of_memory(each):
            break
        frames = traceback.extract_tb(each.__traceback__)
        packages = _packages(each)
        line = frames[-1].line if frames else ""
        evidence = f"{type(each).__name__}: {str(each)[:4000]} {line} <{'> <'.join(packages)}>"
        for cause in CAUSES:
            if found := re.search(cause.pattern, evidence, re.I | re.S):
                packs = [authors.pack_holding(frame.filename) for frame in reversed(frames)]
                pack = next(filter(None, packs), scope.pack) or "ComfyUI"
                fix = cause.fix.format(option=_option(graph, str(scope.node_id), cause.option))
                summary = f"{scope.label} failed in {pack}: {cause.text}."
                is_quotable = any(map(QUOTABLE.fullmatch, packages))
                detail = brief(each) if is_quotable else f"{type(each).__name__}: ...{found[0]}..."
                return Finding(name, "error", summary, fix, detail=detail)
    summary = f"{scope.label} failed, and the prompt stopped there."
    if not isinstance(error, RestartNeeded):
        summary += " Nothing in its error points to an attention kernel or to Triton."
    is_quotable = isinstance(error, RestartNeeded | torch.cuda.OutOfMemoryError)
    detail = brief(error) if is_quotable else type(error).__name__
    return Finding(name, "info", summary, detail=detail)
