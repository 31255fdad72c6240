"""One run of a workflow: how it stands, and what each of its nodes did."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from time import perf_counter
from typing import Any, Literal, NamedTuple

from ....kernels.bounded import Bounded
from ....messages.message import Message
from ...calls.scope import node_label
from ...system.findings import Finding, Findings, with_values
from ...system.settings import CAPTURE_ID, REPORTING_IDS, SELECTOR_ID, Settings
from .rows import Repair, Row
from .sparse_layers import SparseLayer

MOST_SPARSE_LAYERS = MOST_REPAIRS = 512
# Stopped is on purpose: by Cancel, or by a selector whose on_unsupported is error.
Status = Literal["running", "finished", "stopped", "failed"]
NodeState = Literal["not run", "ran", "cached", "bypassed"]
Bound = Literal["exact", "at least", "at most"]


@dataclass
class Node:
    """What one node of the prompt did."""

    kind: str
    title: str | None = None
    state: NodeState = "not run"
    seconds: float = 0.0
    planning: float = 0.0  # of those seconds, with self-tests and autotuning
    before_steps: float = 0.0  # of those seconds, in which a sampler loads its model
    steps: list[float] = field(default_factory=list)  # each evaluation of the model, in seconds
    denoised: float | None = None  # the share that was done as its last step began
    unused: frozenset[str] = frozenset()  # lazy inputs that it did not ask for
    is_looped: bool = False  # it ran as copies, whose results do not come by its own wires
    is_cold: bool = False  # its prompt also ran a model's loader
    settings: Settings | None = None  # that it ran under
    earlier: Node | None = None  # its last run on these inputs and settings, unless it ran now
    # The most bytes in torch's tensors while it ran lie between these two.
    least_peak: int = 0
    most_peak: float = 0


class Work(NamedTuple):
    """What attention did in one node. It holds for as long as ComfyUI reuses that node's result."""

    rows: list[Row]
    sparse_layers: list[SparseLayer]
    repairs: list[Repair]
    findings: list[Finding]


@dataclass
class Run:
    """One prompt in ComfyUI; elsewhere, the whole process."""

    prompt_id: str | None = None
    workflow_id: str | None = None  # as the frontend saves it, so copies of a workflow share it
    status: Status | None = None  # None where no server is running
    nodes: dict[str, Node] = field(default_factory=dict)
    at: str | None = None  # the node that runs, or ran last
    stopped_by: Message | None = None  # a selector
    groups: dict[tuple[object, ...], list[Row]] = field(default_factory=dict)
    dropped_calls: int = 0
    findings: Findings = field(default_factory=Findings)  # those that are about this run alone
    sparse_layers: Bounded[object, SparseLayer] = field(
        default_factory=lambda: Bounded(MOST_SPARSE_LAYERS)
    )
    repairs: Bounded[object, Repair] = field(default_factory=lambda: Bounded(MOST_REPAIRS))
    reused: list[Work] = field(default_factory=list)  # of its cached nodes
    started: float = field(default_factory=perf_counter)
    seconds: float | None = None  # until its latest node began or ended
    _noted_in: dict[str, str] = field(default_factory=dict)  # the node, by a finding's id

    def note_progress(self) -> None:
        """Brings the run's time up to now."""
        self.seconds = perf_counter() - self.started

    def enter(self, node_id: str) -> None:
        """Notes that a node has begun."""
        self.at = node_id
        if node := self.nodes.get(node_id):
            node.state = "ran"

    def note_peak_vram(self, node_id: str | None, least: int, most: float) -> None:
        if node := self.nodes.get(node_id or ""):
            node.least_peak, node.most_peak = max(node.least_peak, least), max(node.most_peak, most)

    def peak_vram(self, node_ids: Iterable[str]) -> tuple[int | None, Bound]:
        """Gives the highest peak among those nodes, in bytes, and how well that is known."""
        nodes = [self.nodes[each] for each in node_ids if each in self.nodes]
        least = max((node.least_peak for node in nodes), default=0)
        most = max((node.most_peak for node in nodes), default=0)
        if most == math.inf:
            return least or None, "at least"
        return int(most) or None, "exact" if least == most else "at most"

    def note(self, finding: Finding) -> None:
        """Adds a finding, which belongs to the running node."""
        self.findings.note(finding)
        if self.at:
            self._noted_in[finding.id] = self.at

    def as_made(self, node_id: str) -> Node:
        """Returns a node's record from whichever run made its result."""
        node = self.nodes.get(node_id) or Node("?")
        return node.earlier or node

    def label_of(self, node_id: str) -> Message:
        node = self.nodes.get(node_id) or Node("?")
        return node_label(node_id, node.kind, node.title)

    def work_of(self, node_id: str) -> Work:
        """Returns what attention did in one node."""
        return Work(
            [row for row in self.rows() if row.node[0] == node_id],
            [each for each in self.sparse_layers.values() if each.node_id == node_id],
            [each for each in self.repairs.values() if each.node_id == node_id],
            [each for each in self.findings.listed() if self._noted_in.get(each.id) == node_id],
        )

    def _present_title(self, values: dict[str, Any]) -> dict[str, Any]:
        node = self.nodes.get(values.get("node_id", "")) or Node("?")
        is_same = node.title and node.kind == values.get("node_type", SELECTOR_ID)
        return {"title": node.title} if is_same else {}

    def reuse(self, node_id: str, work: Work) -> None:
        """Adds a cached node's work. It may have had another id or title when it ran."""
        node, now = self.nodes[node_id], partial(with_values, change=self._present_title)
        rows = [replace(row, node=(node_id, node.kind), title=node.title) for row in work.rows]
        layers = [replace(layer, node_id=node_id) for layer in work.sparse_layers]
        repairs = [replace(x, node_id=node_id, node=self.label_of(node_id)) for x in work.repairs]
        findings = [replace(x, summary=now(x.summary), fix=now(x.fix)) for x in work.findings]
        self.reused.append(Work(rows, layers, repairs, findings))

    def including_cached(self) -> Work:
        """Returns all that ran now, and all that had run in its cached nodes, in their order."""
        layers, repairs = list(self.sparse_layers.values()), list(self.repairs.values())
        works = [Work(self.rows(), layers, repairs, self.findings.listed()), *self.reused]
        whole = Work(*(list(chain(*parts)) for parts in zip(*works, strict=True)))
        places = {node_id: place for place, node_id in enumerate(self.nodes)}
        whole.rows.sort(key=lambda row: places.get(row.node[0] or "", len(places)))
        return whole

    def collect(self, wait: bool = False) -> None:
        """Takes in the times and errors that have arrived from the GPU."""
        for row in self.rows():
            row.meter.collect(wait)
        for layer in list(self.sparse_layers.values()):
            layer.collect()

    def has_calls_in(self, node_id: str | None) -> bool:
        return any(row.node[0] == node_id for row in self.rows())

    def is_trial(self) -> bool:
        """Says whether it is a search's prompt, which the report leaves out."""
        return any(node.kind == CAPTURE_ID for node in self.nodes.values())

    def only_asks(self) -> bool:
        """Says whether it has only Diagnostics or Benchmark, and so asks about the run before."""
        kinds = {node.kind for node in self.nodes.values() if node.state != "bypassed"}
        return bool(kinds) and kinds <= set(REPORTING_IDS) and not any(self.including_cached())

    def rows(self) -> list[Row]:
        """Returns the rows of the calls that it made itself."""
        groups = list(self.groups.values())  # the prompt's thread may be adding to them
        return [row for group in groups for row in list(group) if row.count > 0]
