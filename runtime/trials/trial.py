"""One setting that a workflow is rendered with, and what came of it."""

from __future__ import annotations

from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal

from ...messages.message import Message, Text, say
from ..calls.choice import LEVELS
from ..comfy.selectors import WIDGETS
from .metrics import Measure

NOW, EXACT, AGAIN, DENSE = "now", "exact", "again", "fastest"
CAREFUL, BALANCED, FAST = LEVELS
NAMES = NOW, EXACT, AGAIN, DENSE, *LEVELS
State = Literal["waiting", "running", "done", "failed", "left out"]
Quality = Literal["exact", "8-bit", "sparse", "unknown"]


@dataclass(frozen=True)
class Footage:
    """Describes the files of one output of one trial."""

    frames: int
    step: int  # the viewer has only every such frame
    extension: str
    fps: float
    sample_rate: int | None
    thinning: int  # the metrics are of one of this many strips of each frame
    shapes: str  # a hash of every frame's shape
    values: str  # a hash of every value, since the files have only 8 bits


@dataclass
class Trial:
    """A setting, and its row in the table."""

    name: str
    title: Message
    about: Message
    widgets: dict[str, Any] | None  # of its selector; None for the workflow as it is
    state: State = "waiting"
    remark: Text = ""  # why it failed or was left out, or what qualifies its figures
    is_oom: bool = False  # it failed for lack of memory
    may_gain: bool = True  # it could be quicker than the workflow as it is
    estimate: float | None = None  # of its seconds
    is_reference: bool = False  # its attention was exact, and the others are held against it
    seconds: float | None = None
    is_rough: bool = False  # those may include loading or compiling
    attention_seconds: float | None = None
    peak_vram: int | None = None
    peak_vram_bound: str = "exact"  # or "at least", or "at most"
    backends: list[str] = field(default_factory=list)  # that which did most comes first
    quality: Quality = "unknown"
    governed: list[str] = field(default_factory=list)  # the samplers that obeyed its selector
    skipping: list[str] = field(default_factory=list)  # the samplers in which `sparse` ran
    tried: list[str] = field(default_factory=list)  # the nodes that its outputs came from
    non_finite: Text = ""  # where it has NaN or infinity, if it has
    footage: dict[str, Footage] = field(default_factory=dict)  # by the output's number
    measures: dict[str, Measure] = field(default_factory=dict)  # likewise

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> Trial:
        """Undoes `asdict`."""
        footage = {number: Footage(**each) for number, each in stored["footage"].items()}
        measures = {number: Measure(**each) for number, each in stored["measures"].items()}
        known = {each.name: stored[each.name] for each in fields(cls)}
        return replace(cls(**known), footage=footage, measures=measures)

    @property
    def is_sparse(self) -> bool:
        """Whether it asks for `sparse`. Its `quality` says what ran."""
        return self.name in LEVELS

    @property
    def can_be_used(self) -> bool:
        """Whether it has a setting, which a sampler has been seen to obey."""
        return self.state == "done" and bool(self.widgets and self.governed)

    def leave_out(self, reason: Text) -> None:
        self.state, self.remark = "left out", reason


Trials = dict[str, Trial]


def every_trial() -> Trials:
    """Returns the trials in the table's order."""
    exact, dense = WIDGETS | {"backend": "sdpa"}, WIDGETS | {"backend": "fastest"}
    trials = [
        Trial(NOW, say("trial.now"), say("trial.now.about"), None),
        Trial(EXACT, say("trial.exact"), say("trial.exact.about"), exact),
        Trial(AGAIN, say("trial.again"), say("trial.again.about"), exact),
        Trial(DENSE, say("trial.dense"), say("trial.dense.about"), dense),
    ]
    titles = say("trial.careful"), say("trial.balanced"), say("trial.fast")
    for (name, level), title in zip(LEVELS.items(), titles, strict=True):
        about = say("trial.sparse.about", budget=level.error_budget)
        trials.append(Trial(name, title, about, WIDGETS | {"backend": "sparse", **level._asdict()}))
    return {trial.name: trial for trial in trials}
