"""One setting that a workflow is rendered with, and what came of it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

from ...messages.message import Message, Text, say
from ..calls.choice import LEVELS
from ..comfy.selectors import WIDGETS

EXACT, AGAIN, NOW, FASTEST = "exact", "again", "now", "fastest"
State = Literal["waiting", "running", "done", "failed", "left out"]
Quality = Literal["exact", "8-bit", "sparse", "unknown"]


@dataclass(frozen=True)
class Measure:
    """How close one output is to the same output of the exact trial."""

    psnr: float | None = None  # None where a saved picture would show no difference
    ssim: float | None = None  # None where there is only sound
    worst_frame: int = 0
    audio_snr: float | None = None  # None where the sounds are equal
    has_sound: bool = False
    same_picture: bool = False  # every value of every frame is equal
    least_ssim: float = 1.0  # of any frame
    thinning: int = 1  # the figures are of one of this many strips of each frame

    @property
    def is_identical(self) -> bool:
        return (self.same_picture or self.ssim is None) and self.audio_snr is None


@dataclass
class Trial:
    name: str
    title: Message
    about: Message
    widgets: dict[str, Any] | None  # of its selector; None for the workflow as it is
    state: State = "waiting"
    remark: Text = ""  # why it failed or was left out, or what qualifies its figures
    is_oom: bool = False  # it failed for lack of memory
    same_as: str = ""  # the trial that it would have repeated
    seconds: float | None = None
    attention_seconds: float | None = None
    peak_vram: int | None = None
    peak_vram_bound: str = "exact"  # or "at least", or "at most"
    backends: list[str] = field(default_factory=list)  # that which did most comes first
    quality: Quality = "unknown"
    governed: set[str] = field(default_factory=set)  # the tried samplers that obeyed its selector
    tried: set[str] = field(default_factory=set)  # the nodes that its captured outputs came from
    non_finite: Text = ""  # where it has NaN or infinity, if it has
    measures: dict[int, Measure] = field(default_factory=dict)  # by output

    @property
    def measure(self) -> Measure | None:
        """The worst of each figure among the outputs, for the table. No grade rests on it."""

        def least(name: str) -> Any:
            values = (getattr(each, name) for each in all_)
            return min((value for value in values if value is not None), default=None)

        if self.state != "done" or not (all_ := list(self.measures.values())):
            return None
        return Measure(
            least("psnr"),
            least("ssim"),
            audio_snr=least("audio_snr"),
            has_sound=any(each.has_sound for each in all_),
            same_picture=all(each.same_picture or each.ssim is None for each in all_),
            thinning=max(each.thinning for each in all_),
        )

    def leave_out(self, reason: Text) -> None:
        self.state, self.remark = "left out", reason


def _selector(backend: str, **more: float) -> dict[str, Any]:
    return {**WIDGETS, "backend": backend, **more}


def every_trial() -> dict[str, Trial]:
    """In the order that they run in. The first also warms the models up."""
    titles = say("trial.careful"), say("trial.balanced"), say("trial.fast")
    sparse = (
        Trial(
            name,
            title,
            say("trial.sparse.about", budget=x.error_budget),
            _selector("sparse", **x._asdict()),
        )
        for (name, x), title in zip(LEVELS.items(), titles, strict=True)
    )
    trials = (
        Trial(EXACT, say("trial.exact"), say("trial.exact.about"), _selector("sdpa")),
        Trial(AGAIN, say("trial.again"), say("trial.again.about"), _selector("sdpa")),
        Trial(NOW, say("trial.now"), say("trial.now.about"), None),
        Trial(FASTEST, say("trial.fastest"), say("trial.fastest.about"), _selector("fastest")),
        *sparse,
    )
    return {trial.name: trial for trial in trials}
