"""A search as the page gets it, and as Markdown to be shared."""

from __future__ import annotations

import platform
from dataclasses import asdict
from functools import cache
from typing import Any

import torch

from ...kernels import installed
from ...kernels.signature import Device
from ...messages.message import Text, in_words, replaced, said_by, say
from ..comfy import host
from ..reporting import privacy
from ..reporting.estimates import seconds_text
from ..reporting.rendering import Markdown
from ..system.settings import VERSION
from . import comfy_queue, judging, rewriting
from .search import Search
from .trial import AGAIN, EXACT, NOW, Trial

PACKAGES = "triton", "sageattention", "comfy_kitchen"
SIGNS = {"exact": "", "at least": "≥ ", "at most": "≤ "}
HEADER = "Setting", "Ran", "Run, s", "Attention, s", "Peak VRAM, GiB", "PSNR", "SSIM", "Sound", ""


def listed(trial: Trial) -> dict[str, Any]:
    return {key: getattr(trial, key) for key in ("name", "title", "about", "state", "remark")}


def _row(search: Search, trial: Trial) -> dict[str, Any]:
    grade, measure = judging.grade(trial, search.trials), trial.measure
    base, is_done = judging.baseline(search.trials), trial.state == "done"
    is_a_change = is_done and trial.name not in (AGAIN, search.trials[NOW].same_as)
    edits, no_edits = None, None
    if is_a_change and trial.widgets and trial.governed:
        try:
            edits = rewriting.edits_for(search.workflow, trial, search.workflow)
        except ValueError as error:
            no_edits = said_by(error)
    if trial.non_finite or not judging.has_reference(search.trials):
        measure = None  # figures of such a picture would only mislead
    figures = ("seconds", "attention_seconds", "peak_vram", "peak_vram_bound", "backends", "is_oom")
    return {
        **listed(trial),
        **{key: getattr(trial, key) for key in figures},
        "speed": base.seconds / trial.seconds if base and base.seconds and trial.seconds else None,
        "measure": measure and asdict(measure),
        "worst_frames": {number: each.worst_frame for number, each in trial.measures.items()},
        "grade": grade and grade._asdict(),
        "footage": search.frames.listed(trial.name) if is_done else {},
        "edits": edits,
        "no_edits": no_edits,
    }


def _notes(search: Search) -> list[dict[str, Any]]:
    trials, warnings, remarks = search.trials, list(search.notes), list[Text]()
    warnings += search.workflow.warnings()
    skipped, known = list(search.gate.skipped.items()), search.workflow.paid
    if paid := [each.label for x, each in skipped if each.is_paid and x not in known]:
        warnings.append(say("search.paid_after", nodes=paid))
    if savers := [each.label for _, each in skipped if not each.is_paid]:
        remarks.append(say("search.not_saved", nodes=savers))
    if trials[EXACT].non_finite:
        warnings.insert(0, say("search.ruined_reference"))
    if (thinning := max((x.measure.thinning for x in trials.values() if x.measure), default=1)) > 1:
        remarks.append(say("search.thinned", thinning=thinning))
    if search.state != "running" and trials[NOW].state == "left out" and not trials[NOW].same_as:
        remarks.append(say("search.now_unknown"))
    if (repeats := judging.repeats(trials)) is False:
        warnings.insert(0, say("search.does_not_repeat"))
    elif repeats and judging.is_identical(trials[AGAIN]):
        remarks.append(say("search.repeats"))
    elif search.state != "running" and not repeats and judging.has_reference(trials):
        remarks.append(say("search.repeat_unknown"))
    is_lossy = any(each.quality == "sparse" for each in trials.values())
    if is_lossy and not all(judging.yardstick(trials, x) for x in trials[EXACT].measures):
        remarks.append(say("search.no_yardstick"))
    return [
        *({"severity": "warning", "text": text} for text in warnings),
        *({"severity": "info", "text": text} for text in remarks),
    ]


def _progress(search: Search) -> dict[str, Any] | None:
    if (attempt := search.attempt) is None:
        return None
    trials = [each for each in search.trials.values() if each.state != "left out"]
    done = sum(each.state in ("done", "failed") for each in trials)
    run, steps = search.router.ledger.current, comfy_queue.steps_done(attempt.prompt_id)
    where: Text = say("search.queued")
    if run.prompt_id == attempt.prompt_id:
        is_users = run.at in search.workflow.nodes
        where = run.label_of(run.at or "") if is_users else say("search.measuring")
    if steps:
        where = say("search.step", node=where, step=int(steps[0]), steps=int(steps[1]))
    title = attempt.trial.title
    if attempt.is_repeat:
        title = say("search.once_more", trial=title)
    times = [each.seconds for each in trials if each.seconds and each.state == "done"]
    number = min(done + 1, len(trials))
    return {
        "text": say("search.progress", number=number, count=len(trials), trial=title, where=where),
        "share": done / max(len(trials), 1),
        "seconds_left": times[-1] * (len(trials) - done) if times else None,
    }


def of_search(search: Search) -> dict[str, Any]:
    state, trials = search.state, search.trials  # the search's own thread may change it
    is_running = state == "running"
    advice = None if is_running else judging.recommendation(trials)
    # The second exact run gives the first its time, and needs a row only if it differs.
    again = trials[AGAIN]
    is_merged = judging.is_identical(again) or again.state == "left out"
    shown: dict[str, Any] = {
        "id": search.id,
        "state": state,
        "workflow_id": search.saved.get("id"),
        "progress": _progress(search) if is_running else None,
        "rows": [_row(search, x) for x in trials.values() if not (x is again and is_merged)],
        "outputs": [search.workflow.graph.label(each.node) for each in search.workflow.outputs],
        "recommended": advice[0].name if advice and advice[0] else None,
        "reason": advice and advice[1],
        "notes": _notes(search),
    }
    card = search.router.hardware.main_device()
    return shown | {"markdown": None if is_running else _markdown(shown, card)}


def _cells(row: dict[str, Any]) -> list[Any]:
    def figure(value: float | None, form: str) -> str:
        return "" if value is None else form.format(value)

    measure, remark = row["measure"] or {}, row["remark"]
    if row["state"] == "failed":  # a node's error may quote the prompt
        remark = remark if row["is_oom"] else say("search.it_failed")
    return [
        row["title"],
        ", ".join(row["backends"]),
        *(seconds_text(x) if x else "" for x in (row["seconds"], row["attention_seconds"])),
        figure(
            row["peak_vram"] and row["peak_vram"] / 2**30, SIGNS[row["peak_vram_bound"]] + "{:.1f}"
        ),
        figure(measure.get("psnr"), "{:.1f} dB"),
        figure(measure.get("ssim"), "{:.3f}"),
        figure(measure.get("audio_snr"), "{:.1f} dB"),
        say(
            "system.sentences", parts=[x for x in ((row["grade"] or {}).get("words"), remark) if x]
        ),
    ]


@cache
def _versions() -> list[str]:
    comfyui = host.VERSION.find("?")
    found = [platform.system(), f"Attention Router {VERSION}", f"ComfyUI {comfyui}"]
    found.append(f"torch {torch.__version__}")
    return found + [f"{x} {installed.version(x)}" for x in PACKAGES if installed.location(x)]


def _markdown(shown: dict[str, Any], card: Device) -> str:
    """In English, and with no prompt, title of a node, or name of the user."""
    content = {
        "rows": [_cells(row) for row in shown["rows"]],
        "lines": [shown["reason"], *(note["text"] for note in shown["notes"])],
        "machine": "; ".join([card.name or card.kind, *_versions()]),
    }
    content, style = privacy.anonymous(in_words(replaced(content, privacy.untitled))), Markdown()
    lines = (style.text(each) for each in (*content["lines"], content["machine"]) if each)
    heading = style.heading(str(say("search.heading")))
    return "\n\n".join([heading, style.table(HEADER, content["rows"]), *lines]) + "\n"
