"""Puts each trial's closeness into words, and recommends one.

Sampling magnifies any rounding, so a bare PSNR says little. Published figures for Wan 2.2 are
20 dB and an SSIM of 0.73 for Sage 2, which users accept, and 14 dB and 0.51 for Sage 3, which many
do not. So a trial is held against this workflow's own 8-bit trial. PSNR cannot tell another take
from a worse one either, and sharpness can.
"""

from __future__ import annotations

import math
from typing import Literal, NamedTuple

from ...messages.message import Message, Text, say
from ..reporting.estimates import seconds_text
from .metrics import Measure
from .trial import AGAIN, DENSE, NOW, Trial, Trials

INVISIBLE_DB = 40.0
ALIKE_DB = 3.0  # what compiling one side and not the other costs by itself
GOOD_SSIM, POOR_SSIM = 0.8, 0.6  # where there is no yardstick
GOOD_SNR, POOR_SNR = 15.0, 6.0
RUINED_PSNR, RUINED_SSIM = 12.0, 0.3  # the latter in any one frame
SOFT, AS_SHARP = 0.8, (0.9, 1.15)  # shares of the reference's sharpness
NOISE = 1.03  # between the times of two runs
Tone = Literal["ok", "info", "warning", "error"]
TONES: tuple[Tone, ...] = ("ok", "info", "warning", "error")


class Grade(NamedTuple):
    """A trial's closeness in words, with their colour. Only "ok" can be recommended."""

    tone: Tone
    words: Text
    output: str = ""  # the one that it is about


def _db(ratio: float | None) -> float:
    """Rounds as the table does, so that equal figures get equal words."""
    return math.inf if ratio is None else round(ratio, 1)


def _is_invisible(measure: Measure) -> bool:
    is_near = min(_db(measure.psnr), _db(measure.audio_snr)) >= INVISIBLE_DB
    return is_near and measure.least_ssim >= GOOD_SSIM


def _is_ruined(measure: Measure) -> bool:
    return _db(measure.psnr) < RUINED_PSNR or measure.least_ssim < RUINED_SSIM


def _by_itself(measure: Measure) -> tuple[int, int]:
    """Counts the marks that the picture falls short by, and the sound."""
    ssim = 1.0 if measure.ssim is None else round(measure.ssim, 3)
    snr = _db(measure.audio_snr)
    picture = 2 if _is_ruined(measure) else (ssim < GOOD_SSIM) + (ssim < POOR_SSIM)
    return picture, (snr < GOOD_SNR) + (snr < POOR_SNR)


def is_far(measure: Measure) -> bool:
    """Says whether an output is far from the reference by any standard."""
    return max(_by_itself(measure)) == 2


def _against(mark: float | None, ratio: float | None) -> int:
    shortfall = round(min(_db(mark), INVISIBLE_DB) - min(_db(ratio), INVISIBLE_DB), 1)
    return (shortfall > ALIKE_DB) + (shortfall > 2 * ALIKE_DB)


def reference(trials: Trials) -> Trial | None:
    """Finds the exact result that the others can be held against."""
    found = (each for each in trials.values() if each.is_reference and each.state == "done")
    return next((each for each in found if not each.non_finite), None)


def yardstick(trials: Trials, output: str) -> Trial | None:
    """Finds the 8-bit trial that others are held against in this output. It must be sound there."""
    for trial in (trials[NOW], trials[DENSE]):
        measure = trial.measures.get(output) if trial.state == "done" else None
        if trial.quality == "8-bit" and measure and not (trial.non_finite or is_far(measure)):
            return trial
    return None


def _grade_of_output(trial: Trial, trials: Trials, output: str) -> tuple[int, Grade]:
    """Grades one output. The number puts the worse of two grades last."""
    measure, mark = trial.measures[output], yardstick(trials, output)
    if measure.is_identical:
        return -2, Grade("ok", say("grade.identical"), output)
    if _is_invisible(measure):
        return -1, Grade("ok", say("grade.invisible"), output)
    picture, sound = _by_itself(measure)
    scale = say("grade.close"), say("grade.differs"), say("grade.far")
    if mark and not _is_ruined(measure):
        picture = _against(mark.measures[output].psnr, measure.psnr)
        sound = _against(mark.measures[output].audio_snr, measure.audio_snr)
        scale = say("grade.like_8_bit"), say("grade.further"), say("grade.much_further")
    tone: Tone = ("ok", "warning", "error")[max(picture, sound)]
    words = say("grade.of_sound", grade=scale[sound]) if sound > picture else scale[picture]
    sharpness = math.nan if measure.sharpness is None else round(measure.sharpness, 2)
    if _is_ruined(measure):
        words = say("grade.far") if _db(measure.psnr) < RUINED_PSNR else say("grade.far_frame")
    elif sharpness < SOFT and sound < 2:
        tone, words = "error" if picture == 2 else "warning", say("grade.softer")
    elif picture and not sound and AS_SHARP[0] <= sharpness <= AS_SHARP[1]:
        tone, words = "info", say("grade.another_take")
    elif trial is mark:
        words = say("grade.yardstick")
    return TONES.index(tone), Grade(tone, words, output)


def grade(trial: Trial, trials: Trials) -> Grade | None:
    """Puts a trial's closeness into words: those of its worst output."""
    if trial.state != "done":
        return None
    if trial.non_finite:
        return Grade("error", trial.non_finite)
    if trial.is_reference:
        return Grade("ok", say("grade.reference"))
    if not (trial.measures and reference(trials)):
        return None
    grades = (_grade_of_output(trial, trials, output) for output in trial.measures)
    return max(grades, key=lambda each: each[0])[1]


def is_identical(trial: Trial) -> bool:
    """Says whether every value of every output equals the reference's."""
    measures = trial.measures.values()
    return bool(measures) and all(each.is_identical for each in measures) and not trial.non_finite


def repeats(trials: Trials) -> bool | None:
    """Says whether exact gave the same result twice, or as good as. None if that is not known."""
    again = trials[AGAIN]
    if again.state != "done" or not reference(trials):
        return None
    measures = again.measures.values()
    return bool(measures) and not again.non_finite and all(map(_is_invisible, measures))


def can_judge(trials: Trials) -> bool:
    """Says whether the figures for closeness mean anything."""
    return bool(reference(trials)) and repeats(trials) is not False


def holds(trial: Trial, trials: Trials) -> bool:
    """Says whether a trial stays close or, where that cannot be judged, skips nothing."""
    if not can_judge(trials):
        return trial.state == "done" and not trial.non_finite and trial.quality != "sparse"
    found = grade(trial, trials)
    return found is not None and found.tone == "ok"


def baseline(trials: Trials) -> Trial | None:
    """Returns the trial that a gain is measured from: the workflow as it is, or else exact."""
    return trials[NOW] if trials[NOW].state == "done" else reference(trials)


def _seconds(trial: Trial) -> float:
    return max(trial.seconds or 0.0, 1e-3)


def _is_a_change(trial: Trial, now: Trial) -> bool:
    """Where the same kernels gave the same pixels, any gap in time is chance."""
    is_same = now.state == "done" and (trial.backends, trial.footage) == (now.backends, now.footage)
    return trial.state == "done" and trial.name != AGAIN and bool(trial.governed) and not is_same


def gains(trial: Trial, trials: Trials) -> bool:
    """Says whether a trial can be applied, has no NaN, and was clearly quicker."""
    now = trials[NOW]
    is_quicker = now.state != "done" or now.non_finite or _seconds(trial) * NOISE < _seconds(now)
    return bool(is_quicker) and _is_a_change(trial, now) and not trial.non_finite


def first_answer(trials: Trials) -> tuple[Trial, Message] | None:
    """Gives the quickest trial so far with the time that it saves, before any is judged."""
    now, quicker = trials[NOW], [each for each in trials.values() if gains(each, trials)]
    if not quicker or now.state != "done" or now.non_finite:
        return None
    best = min(quicker, key=_seconds)
    took, before = (seconds_text(_seconds(each)) for each in (best, now))
    saved = seconds_text(_seconds(now) - _seconds(best))
    return best, say("advice.first", trial=best.title, took=took, before=before, saved=saved)


def _choose(trials: Trials) -> tuple[Trial | None, Message]:
    now, done = trials[NOW], [each for each in trials.values() if each.state == "done"]
    base, is_judged = baseline(trials) or done[0], can_judge(trials)
    if now.state == "done" and not now.non_finite and not reference(trials):
        if not any(gains(each, trials) for each in done):
            return now, say("advice.nothing_quicker")
    fit = [x for x in done if holds(x, trials) and (x is now or _is_a_change(x, now))]
    if not fit:
        return None, say("advice.none")
    quickest = min(fit, key=_seconds)
    if _seconds(quickest) > _seconds(base):
        return None, say("advice.only_slower", trial=quickest.title, base=base.title)
    # Of those that are as quick, the first is best: no change, and then the more exact.
    best = next(x for x in fit if _seconds(x) <= min(_seconds(quickest) * NOISE, _seconds(base)))
    speed = _seconds(base) / _seconds(best)
    if best is now:
        return best, say("advice.keep") if is_judged else say("advice.keep_unjudged")
    if not is_judged:
        return best, say("advice.unjudged", trial=best.title)
    if not holds(base, trials):
        return best, say("advice.closer", trial=best.title)
    if best is base:
        return best, say("advice.exact")
    return best, say("advice.quicker", trial=best.title, times=speed, base=base.title)


def recommendation(trials: Trials) -> tuple[Trial | None, Message] | None:
    """Picks the quickest trial that stays close, and says why. It is never a slower one."""
    done = [each for each in trials.values() if each.state == "done" and each.name != AGAIN]
    if len(done) < 2:
        return None
    best, reason = _choose(trials)
    quicker = [x for x in done if best and _seconds(x) * NOISE < _seconds(best)]
    if passed_over := [x.title for x in quicker if gains(x, trials) and can_judge(trials)]:
        reason = say("advice.passed_over", advice=reason, trials=passed_over)
    return best, reason
