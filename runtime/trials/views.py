"""Describes a search: for the page, for programs, and as Markdown to be shared."""

from __future__ import annotations

from dataclasses import asdict
from time import perf_counter
from typing import Any

from ...messages.message import Message, in_words, replaced, said_by, say
from ..comfy import host
from ..reporting import privacy
from ..reporting.estimates import seconds_text
from ..reporting.rendering import Markdown
from ..routing.router import Router
from ..system.findings import sentences
from . import judging, rewriting, schedule
from .runner import Runner
from .search import Search
from .trial import AGAIN, NOW, Trial

Payload = dict[str, Any]
SIGNS = {"exact": "", "at least": "≥ ", "at most": "≤ "}
HEADER = "Setting", "Ran", "Run, s", "Attention, s", "Peak VRAM, GiB"
HEADER_OF_METRICS = "PSNR", "SSIM", "Sharpness", "Sound", ""
_FIGURES = "seconds", "attention_seconds", "peak_vram", "peak_vram_bound", "backends", "is_oom"


def listed(trial: Trial) -> Payload:
    """Gives what is known of a trial before it runs."""
    keys = "name", "title", "about", "state", "remark", "estimate"
    return {key: getattr(trial, key) for key in keys}


def _measure(trial: Trial, grade: judging.Grade | None) -> Payload | None:
    """Gives the figures of the output that the words are about, with any that it lacks."""
    if not (grade and grade.output):
        return None  # figures of a picture with NaN would only mislead
    own, everything = trial.measures[grade.output], trial.measures.values()
    pictures = own if own.ssim is not None else next(iter(everything))
    sound = own if own.has_sound else next((each for each in everything if each.has_sound), own)
    return asdict(pictures) | {"has_sound": sound.has_sound, "audio_snr": sound.audio_snr}


def _offers(search: Search, trial: Trial) -> Payload:
    """Says what Use this and Remember would do, or why they cannot."""
    workflow, found = search.workflow, dict.fromkeys(("edits", "no_edits", "models", "no_models"))
    if trial.can_be_used and trial.name != AGAIN:
        try:
            found["edits"] = rewriting.edits_for(workflow, trial, workflow)
        except ValueError as error:
            found["no_edits"] = said_by(error)
        try:
            found["models"] = list(rewriting.entries_for(workflow, trial))
        except ValueError as error:
            found["no_models"] = said_by(error)
    return found


def _row(search: Search, trial: Trial) -> Payload:
    grade, base = judging.grade(trial, search.trials), judging.baseline(search.trials)
    has_frames = trial.state == "done" and (search.frames.shown / trial.name).exists()
    is_timed = trial.is_rough and trial.state == "done"
    return {
        **listed(trial),
        **{key: getattr(trial, key) for key in _FIGURES},
        "remark": sentences(trial.remark, say("search.cold") if is_timed else ""),
        "speed": base.seconds / trial.seconds if base and base.seconds and trial.seconds else None,
        "is_reference": trial.is_reference,
        "measure": _measure(trial, grade),
        "worst_frames": {number: each.worst_frame for number, each in trial.measures.items()},
        "grade": grade and {"tone": grade.tone, "words": grade.words},
        "footage": {x: asdict(trial.footage[x]) for x in sorted(trial.footage) if has_frames},
        **_offers(search, trial),
    }


def _notes(search: Search) -> list[Payload]:
    trials, notes = search.trials, dict(search.notes)
    done = [each for each in trials.values() if each.state == "done"]
    reference, repeats = judging.reference(trials), judging.repeats(trials)
    if any(each.is_reference and each.non_finite for each in done):
        notes[say("search.ruined_reference")] = "warning"
    elif search.is_over and not reference and any(judging.gains(x, trials) for x in done):
        notes[say("search.no_reference")] = "warning"
    if repeats is False:
        notes[say("search.does_not_repeat")] = "warning"
    elif repeats and judging.is_identical(trials[AGAIN]):
        notes[say("search.repeats")] = "info"
    thinning = max((x.thinning for each in done for x in each.footage.values()), default=1)
    if reference and thinning > 1:
        notes[say("search.thinned", thinning=thinning)] = "info"
    if search.is_over and done and trials[NOW].state == "left out":
        notes[say("search.now_unknown")] = "info"
    if search.is_over and reference and any(each.quality == "sparse" for each in done):
        if not all(judging.yardstick(trials, output) for output in reference.footage):
            notes[say("search.no_yardstick")] = "info"
    if done and not search.frames.shown.exists():
        notes[say("search.frames_gone")] = "info"
    in_order = sorted(notes.items(), key=lambda note: note[1] != "warning")
    return [{"severity": severity, "text": text} for text, severity in in_order]


def _progress(search: Search, runner: Runner | None) -> Payload:
    if not (runner and runner.search is search and (attempt := runner.attempt)):
        return {"text": say("search.behind_others"), "share": 0, "seconds_left": None}
    coming = [attempt.trial.name, *search.by_hand]
    if search.is_automatic:
        coming += [each.name for each in schedule.expected(search.trials)]
    trials = [search.trials[name] for name in dict.fromkeys(coming)]
    done = sum(each.state in ("done", "failed") for each in search.trials.values())
    where, spent = say("search.queued"), 0.0
    if run := attempt.run:
        is_users, spent = run.at in search.workflow.nodes, perf_counter() - run.started
        where = run.label_of(run.at or "") if is_users else say("search.measuring")
    if steps := host.steps_done(attempt.prompt_id):
        where = say("search.step", node=where, step=steps[0], steps=steps[1])
    times = [each.estimate or 0.0 for each in trials]
    number, count, title = done + 1, done + len(trials), attempt.trial.title
    return {
        "text": say("search.progress", number=number, count=count, trial=title, where=where),
        "share": done / count,
        "seconds_left": sum(times) - min(spent, times[0]) or None,
    }


def _advice(search: Search) -> tuple[Trial | None, Message | None]:
    trials = search.trials
    if advice := judging.recommendation(trials):
        return advice
    is_sound = all(x.state != "failed" and not x.non_finite for x in trials.values())
    others = [each for each in trials.values() if each.widgets and each.state == "done"]
    if search.state == "finished" and is_sound and not others:
        return trials[NOW], say("advice.nothing_to_gain")
    return None, None


def summary(search: Search) -> Payload:
    """Gives a search's line in the list of them."""
    return {key: getattr(search, key) for key in ("id", "name", "started", "state", "renders")}


def of_search(search: Search, router: Router, runner: Runner | None) -> Payload:
    """Gives all that the page shows of a search."""
    shown, trials = summary(search), search.trials  # first, since its thread may change it
    is_over = shown["state"] not in ("queued", "running")
    best, reason = _advice(search) if is_over else (None, None)
    first = None if is_over or judging.reference(trials) else judging.first_answer(trials)
    shown |= {
        "out_of_date": search.out_of_date(router) or None,
        "progress": None if is_over else _progress(search, runner),
        "first_answer": first and {"trial": first[0].name, "text": first[1]},
        "rows": [_row(search, each) for each in list(trials.values())],
        "outputs": search.outputs,
        "recommended": best and best.name,
        "reason": reason,
        "notes": _notes(search),
    }
    return shown | {"markdown": _markdown(shown, search.machine) if is_over else None}


def with_prompts(shown: Payload, search: Search) -> Payload:
    """Gives the same for a program: in English, and with each row's edited prompt."""
    found: Payload = in_words(shown)
    for row in found["rows"]:
        trial = search.trials[row["name"]]
        is_refused = row["state"] == "done" and trial.name not in (NOW, AGAIN) and not row["edits"]
        row["prompt"] = None if is_refused else rewriting.edited_prompt(search.workflow, trial)
    return found


def _cells(row: Payload) -> list[Any]:
    def figure(value: float | None, form: str) -> str:
        return "" if value is None else form.format(value)

    measure, remark, peak = row["measure"] or {}, row["remark"], row["peak_vram"]
    if row["state"] == "failed" and not row["is_oom"]:
        remark = say("search.it_failed")  # a node's error may quote the prompt
    return [
        row["title"],
        ", ".join(row["backends"]),
        *(seconds_text(x) if x else "" for x in (row["seconds"], row["attention_seconds"])),
        figure(peak and peak / 2**30, SIGNS[row["peak_vram_bound"]] + "{:.1f}"),
        figure(measure.get("psnr"), "{:.1f} dB"),
        figure(measure.get("ssim"), "{:.3f}"),
        figure(measure.get("sharpness"), "{:.0%}"),
        figure(measure.get("audio_snr"), "{:.1f} dB"),
        sentences((row["grade"] or {}).get("words", ""), remark),
    ]


def _markdown(shown: Payload, machine: str) -> str:
    """Writes the table in English, with no prompt, title of a node, or name of the user."""
    content = {
        "rows": [_cells(row) for row in shown["rows"]],
        "lines": [shown["reason"], *(note["text"] for note in shown["notes"]), machine],
    }
    content, style = privacy.anonymous(in_words(replaced(content, privacy.untitled))), Markdown()
    table = style.table((*HEADER, *HEADER_OF_METRICS), content["rows"])
    lines = (style.text(each) for each in content["lines"] if each)
    return "\n\n".join([style.heading(str(say("search.heading"))), table, *lines]) + "\n"
