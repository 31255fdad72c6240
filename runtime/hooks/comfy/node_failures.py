"""When a node fails: whether attention or Triton was the cause, whose code it was, and the fix."""

from __future__ import annotations

import re
import traceback
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path

import torch

from ....messages.message import Message, said_by, say
from ...calls.errors import RestartNeeded, UnsupportedAttention, is_out_of_memory, is_sticky
from ...calls.scope import Scope
from ...system.findings import Finding, brief
from ...system.paths import PACK
from ..packs import authors, flash_import
from . import library_causes, pack_options
from .graph import Graph
from .library_causes import Cause

PATH_OF_A_CALL = ("kernels", "runtime/calls", "runtime/hooks/torch", "runtime/hooks/packs")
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
        if authors.pack_holding(file := frame.f_code.co_filename):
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
    narrower = library_causes.among(list(_chain(error)))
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
                packs = [authors.pack_holding(frame.filename) for frame in reversed(frames)]
                pack = next(filter(None, packs), scope.pack) or "ComfyUI"
                option = pack_options.how_to_turn_off(graph, str(scope.node_id), cause.libraries)
                summary = say("failure.explained", node=node, pack=pack, cause=cause.text)
                is_quotable = any(map(QUOTABLE.fullmatch, packages))
                detail = brief(each) if is_quotable else f"{type(each).__name__}: ...{found[0]}..."
                return Finding(name, "error", summary, cause.fix(option), detail=detail)
    is_quotable = isinstance(error, torch.cuda.OutOfMemoryError)
    detail = brief(error) if is_quotable else type(error).__name__
    return Finding(name, "info", say("failure.unrelated", node=node), detail=detail)
