"""Measures a node's peak VRAM, follows the malloc graph, and explains running out of memory."""

from __future__ import annotations

import math
import re
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from ...messages.message import Message, Text, say
from ..calls.errors import OomInfo, is_out_of_ram, oom_info_of
from ..calls.hardware import Hardware
from ..calls.scope import Scope
from ..doctor.tracebacks import chain
from ..patches import other_packs
from ..routing.router import Router
from ..system.findings import Finding, sentences, size_text
from ..system.paths import PACK
from . import host
from .attention_nodes import AttentionNode, file_of_attention
from .graph import Graph, how_to_turn_off


def _malloc_graph() -> Any:
    """Returns newer ComfyUI's record of this thread's allocations, if it has one."""
    graphs = host.MALLOC_GRAPHS.find()
    return graphs.get(threading.get_ident()) if isinstance(graphs, Mapping) else None


class MallocGraph(threading.local):
    """Pauses the malloc graph. ComfyUI's own pauses do not nest, so ours must."""

    _is_paused = False

    def __init__(self, safely: Callable[..., Any]) -> None:
        self._safely = safely

    def is_recording(self) -> bool:
        """Says whether what is allocated now goes into the graph."""
        return not self._is_paused and bool(getattr(_malloc_graph(), host.IS_RECORDING, False))

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leaves what the block allocates to torch."""
        with ExitStack() as stack:
            if not self._is_paused and (pause := host.PAUSE_GRAPH.find()):
                self._safely(lambda: stack.enter_context(pause()))
                self._is_paused = True
                stack.callback(setattr, self, "_is_paused", False)
            yield


class PeakVram:
    """Gives bounds on a node's peak from torch's counter, which is never reset: packs read it too.

    Where the counter rises, it holds the peak. Where it stays, the peak was no higher. Where it
    falls, a pack has reset it, and the peak may have come and gone between two readings.
    """

    def __init__(self, hardware: Hardware) -> None:
        self._hardware = hardware
        self._latest = hardware.peak_vram() or 0
        self._was_reset = False
        self.least = 0

    def read(self) -> None:
        """Takes a reading. torch's counter misses all that the malloc graph holds."""
        now = self._hardware.peak_vram() or 0
        if now != self._latest:
            self._was_reset |= now < self._latest
            self._latest, self.least = now, max(self.least, now)
        with suppress(Exception):  # this runs inside attention calls
            if in_graph := getattr(_malloc_graph(), host.GRAPH_PEAK, 0):
                self.least = max(self.least, self._hardware.allocated_vram() + in_graph)

    @property
    def most(self) -> float:
        """The most bytes that the peak can have been."""
        return math.inf if self._was_reset else max(self._latest, self.least)


MOST_REMEDIES = 5
MUCH_OUTSIDE = 0.2  # of the card. A desktop alone takes less
FRAMES = ("length", "num_frames", "frames", "video_frames", "frame_load_cap")
TILED = {"VAEDecode": "VAE Decode (Tiled)", "VAEEncode": "VAE Encode (Tiled)"}
OUR_ATTENTION = ("kernels", "runtime/guards", "runtime/routing")
LIBRARY = re.compile(r"sageatt|flash_attn|xformers|spas_sage_attn|comfy_kitchen\.\w*att(n|ention)")
Patches = Sequence[AttentionNode]  # those on the node's model
NARROW_WEIGHTS = re.compile(r"fp8|fp4|int8|int4|nf4|gguf", re.I)


def _other_attention(error: BaseException) -> Message | None:
    """Names the attention that raised the error, by its last frames."""
    link = chain(error)[0]
    places = zip(link.frames[::-1], link.modules[::-1], strict=True)
    files = [frame.file for frame, module in places if not module.startswith(("torch.", "einops"))]
    owner = next(filter(None, map(other_packs.pack_holding, files)), "ComfyUI")
    if any(map(LIBRARY.match, link.modules)):
        return say("memory.cause.library", pack=owner)
    if files and any(Path(files[0]).is_relative_to(PACK / folder) for folder in OUR_ATTENTION):
        return say("memory.cause.attention")
    return say("memory.cause.own_attention", pack=owner) if file_of_attention(error) else None


def _cause(call: OomInfo | None, other: Message | None, patches: Patches) -> Message:
    if call and call.was_sliced:
        return say("memory.cause.sliced", call=call.signature.as_message())
    if call:
        return say("memory.cause.whole", call=call.signature.as_message())
    if patches and not other:
        return say("memory.cause.patched", patches=[each.label for each in patches])
    return other or say("memory.cause.elsewhere")


def _widgets(graph: Graph, node_id: str) -> Iterator[tuple[Message, str, Any]]:
    """Yields the values on the node and on those before it, the nearest first."""
    for each in graph.upstream(node_id):
        for name, value in graph.inputs(each).items():
            if isinstance(value, str | int | float):
                yield graph.label(each), name, value


def _of_workflow(graph: Graph, node_id: str) -> Iterator[Message]:
    kind, widgets = graph.class_of(node_id), list(_widgets(graph, node_id))

    def over(least: int, *names: str) -> list[tuple[Message, str, Any]]:
        numbers = (each for each in widgets if type(each[2]) is int)
        return [each for each in numbers if each[1] in names and each[2] > least][:1]

    is_vae = "VAE" in kind.upper()
    if kind in TILED:
        yield say("memory.fix.tiled", node=graph.label(node_id), tiled=TILED[kind])
    for name, value in graph.inputs(node_id).items():
        if re.search("tile_?size|temporal_size", name) and type(value) is int:
            yield say("memory.fix.lower", name=name, node=graph.label(node_id), value=value)
        elif re.search("til(ed|ing)$", name) and value is False:
            yield say("memory.fix.turn_on", name=name, node=graph.label(node_id))
    sizes = over(1, "batch_size") + over(1, *FRAMES) + over(256, "width", "resolution")
    for node, name, value in sizes:
        if name == "width":
            yield say("memory.fix.smaller", node=node, value=value)
        else:
            yield say("memory.fix.lower", name=name, node=node, value=value)
    if not sizes:
        yield say("memory.fix.less")
    for node, name, value in [] if is_vae else over(-1, "blocks_to_swap"):
        yield say("memory.fix.raise", name=name, node=node, value=value)
    files = [x for x in widgets if x[1] in ("unet_name", "weight_dtype")]
    if files and not is_vae and not any(NARROW_WEIGHTS.search(str(x[2])) for x in files):
        yield say("memory.fix.weights", node=files[0][0])


def _of_machine(router: Router) -> Iterator[Message]:
    for flag in filter(host.flag, host.GREEDY_FLAGS):
        yield say("memory.fix.flag", flag=f"--{flag.replace('_', '-')}")
    vram = None if router.host.makes_room() else router.hardware.vram()
    if vram and vram.outside_torch > MUCH_OUTSIDE * vram.total:
        yield say("memory.fix.other_programs", size=size_text(vram.outside_torch))


def _remedies(router: Router, scope: Scope, graph: Graph, is_others: bool) -> Iterator[Message]:
    node_id = str(scope.node_id)
    if is_others:
        option = how_to_turn_off(graph, node_id, ".")
        if option.code != "pack_option.not_found":
            yield option
    for function, size in scope.held_inputs.items():
        yield say("memory.fix.held", function=function, size=size_text(size))
    yield from _of_machine(router)
    yield from _of_workflow(graph, node_id)


def _peak(router: Router, scope: Scope) -> Text:
    peak, bound = router.ledger.current.peak_vram([str(scope.node_id)])
    total = router.hardware.main_device().memory
    if not (peak and total) or bound != "exact":
        return ""
    return say("memory.peak_was", peak=size_text(peak), total=size_text(total))


def explain_oom(
    router: Router, scope: Scope, graph: Graph, error: BaseException, detail: Text, patches: Patches
) -> Finding:
    """Says whether attention was the cause of an OOM, and what would help in this run."""
    call, patches = oom_info_of(error), [each for each in patches if not each.saves_memory]
    other, without = None if call else _other_attention(error), [x.way_round for x in patches]
    if call:  # they say that another backend ran instead
        router.findings.withdraw("out-of-memory")
    if is_out_of_ram(error):
        summary = say("memory.out_of_ram", node=scope.label, cause=_cause(call, other, patches))
        of_workflow = list(_of_workflow(graph, str(scope.node_id)))[: MOST_REMEDIES - 1]
        fix = sentences(*without, *of_workflow, say("memory.fix.ram"))
    else:
        summary = say("memory.out_of_vram", node=scope.label, cause=_cause(call, other, patches))
        remedies = list(_remedies(router, scope, graph, is_others=bool(other)))
        fix = sentences(*without, *remedies[:MOST_REMEDIES], _reserve_more())
        detail = sentences(_peak(router, scope), detail)
    return Finding("node-failed", "error", summary, fix, detail=detail, subject=scope.node_id)


def _reserve_more() -> Text:
    # With those flags, ComfyUI unloads nothing to keep a reserve.
    return "" if any(map(host.flag, host.GREEDY_FLAGS)) else say("memory.fix.reserve")


def explain_graph_error(scope: Scope, graph: Graph, patches: Patches) -> Finding:
    """Explains the error that the malloc graph raises, some time after an allocation failed."""
    remedies = list(_of_workflow(graph, str(scope.node_id)))[: MOST_REMEDIES - 1]
    summary = say("memory.graph_failed", node=scope.label)
    without = (each.way_round for each in patches if not each.saves_memory)
    fix = sentences(say("memory.fix.no_compiler"), *without, *remedies)
    detail = host.GRAPH_ERROR
    return Finding("node-failed", "error", summary, fix, detail=detail, subject=scope.node_id)
