"""Puts each trial's closeness into words, and recommends one.

Sampling magnifies any rounding, so a bare PSNR says little. Published figures for Wan 2.2 are
20 dB and an SSIM of 0.73 for Sage 2, which users accept, and 14 dB and 0.51 for Sage 3, which many
do not. So a trial is held against this workflow's own 8-bit trial.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Literal, NamedTuple

from ...messages.message import Message, Text, say
from .trial import AGAIN, EXACT, FASTEST, NOW, Measure, Trial

INVISIBLE_DB = 40.0
ALIKE_DB = 3.0  # what compiling one side and not the other costs by itself
GOOD_SSIM, POOR_SSIM = 0.8, 0.6  # where there is no yardstick
GOOD_SNR, POOR_SNR = 15.0, 6.0
RUINED_PSNR, RUINED_SSIM = 12.0, 0.3  # the latter in any one frame
NOISE = 1.03  # between the times of two runs
Tone = Literal["ok", "warning", "error"]
TONES: tuple[Tone, ...] = ("ok", "warning", "error")


class Grade(NamedTuple):
    """A trial's closeness in words, with their colour."""

    tone: Tone
    words: Text


def _db(ratio: float | None) -> float:
    return math.inf if ratio is None else ratio


def _is_invisible(measure: Measure) -> bool:
    is_near = min(_db(measure.psnr), _db(measure.audio_snr)) >= INVISIBLE_DB
    return is_near and measure.least_ssim >= GOOD_SSIM


def _is_ruined(measure: Measure) -> bool:
    return _db(measure.psnr) < RUINED_PSNR or measure.least_ssim < RUINED_SSIM


def _by_itself(measure: Measure) -> tuple[int, int]:
    """Counts the marks that the picture falls short by, and the sound."""
    ssim = 1.0 if measure.ssim is None else measure.ssim
    snr = _db(measure.audio_snr)
    picture = 2 if _is_ruined(measure) else (ssim < GOOD_SSIM) + (ssim < POOR_SSIM)
    return picture, (snr < GOOD_SNR) + (snr < POOR_SNR)


def _against(mark: float | None, ratio: float | None) -> int:
    shortfall = min(_db(mark), INVISIBLE_DB) - _db(ratio)
    return (shortfall > ALIKE_DB) + (shortfall > 2 * ALIKE_DB)


def has_reference(trials: Mapping[str, Trial]) -> bool:
    """Says whether the exact trial gave a result that others can be held against."""
    return trials[EXACT].state == "done" and not trials[EXACT].non_finite


def yardstick(trials: Mapping[str, Trial], output: int) -> Trial | None:
    """Finds the 8-bit trial that others are held against in this output. It must be sound there."""
    for trial in (trials[FASTEST], trials[NOW]):
        measure = trial.measures.get(output) if trial.state == "done" else None
        if trial.quality == "8-bit" and measure and not trial.non_finite:
            if max(_by_itself(measure)) < 2:
                return trial
    return None


def _grade_of_output(trial: Trial, trials: Mapping[str, Trial], output: int) -> tuple[int, Grade]:
    """Grades one output. The number puts the worse of two grades last."""
    measure, mark = trial.measures[output], yardstick(trials, output)
    if measure.is_identical:
        return 0, Grade("ok", say("grade.identical"))
    if trial is mark:
        return 2, Grade("ok", say("grade.yardstick"))
    if _is_invisible(measure):
        return 1, Grade("ok", say("grade.invisible"))
    picture, sound = _by_itself(measure)
    scale = say("grade.close"), say("grade.differs"), say("grade.far")
    if mark and not _is_ruined(measure):
        picture = _against(mark.measures[output].psnr, measure.psnr)
        sound = _against(mark.measures[output].audio_snr, measure.audio_snr)
        scale = say("grade.like_8_bit"), say("grade.further"), say("grade.much_further")
    words = say("grade.of_sound", grade=scale[sound]) if sound > picture else scale[picture]
    return 2 + max(picture, sound), Grade(TONES[max(picture, sound)], words)


def grade(trial: Trial, trials: Mapping[str, Trial]) -> Grade | None:
    """Puts a trial's closeness into words: those of its worst output."""
    if trial.state == "done" and trial.non_finite:
        return Grade("error", trial.non_finite)
    if trial.measure is None or not has_reference(trials):
        return None
    if trial.name == EXACT:
        return Grade("ok", say("grade.reference"))
    grades = (_grade_of_output(trial, trials, output) for output in trial.measures)
    return max(grades, key=lambda each: each[0])[1]


def is_identical(trial: Trial) -> bool:
    measures = trial.measures.values()
    return bool(measures) and all(each.is_identical for each in measures) and not trial.non_finite


def repeats(trials: Mapping[str, Trial]) -> bool | None:
    """Says whether exact gave the same result twice, or as good as. None if that is not known."""
    again = trials[AGAIN]
    if again.state != "done" or not has_reference(trials):
        return None
    measures = again.measures.values()
    return bool(measures) and not again.non_finite and all(map(_is_invisible, measures))


def baseline(trials: Mapping[str, Trial]) -> Trial | None:
    """Returns the trial that a gain is measured from: the workflow as it is, or else exact."""
    return next((each for each in (trials[NOW], trials[EXACT]) if each.state == "done"), None)


def recommendation(trials: Mapping[str, Trial]) -> tuple[Trial | None, Message] | None:
    """Picks the quickest trial that stays close, and says why. It is never a slower one."""
    is_judged = repeats(trials) is not False and has_reference(trials)

    def holds(trial: Trial) -> bool:
        if trial.non_finite:
            return False
        if not is_judged:
            return trial.quality != "sparse"
        found = grade(trial, trials)
        return found is not None and found.tone == "ok"

    def is_a_change(trial: Trial) -> bool:
        """Where the same kernels gave the same pixels, any gap in time is chance."""
        is_same = now.measure and (trial.backends, trial.measures) == (now.backends, now.measures)
        return bool(trial.governed) and not is_same

    def is_in_use(trial: Trial) -> bool:
        return trial.name in (NOW, now.same_as)

    now = trials[NOW]
    done = [each for each in trials.values() if each.state == "done" and each.name != AGAIN]
    times = {each.name: max(each.seconds or 0.0, 1e-3) for each in done}
    fit = [each for each in done if holds(each) and (is_in_use(each) or is_a_change(each))]
    if len(done) < 2:
        return None
    if not fit:
        return None, say("advice.none")
    base = baseline(trials) or done[0]
    if not (quick := [each for each in fit if times[each.name] <= times[base.name]]):
        closest = min(fit, key=lambda each: times[each.name])
        return None, say("advice.only_slower", trial=closest.title, base=base.title)
    fit = quick
    least = min(times[each.name] for each in fit)
    # Of those that are as quick, no change is best, and then the earlier, which is the more exact.
    tied = [each for each in fit if times[each.name] <= least * NOISE]
    best = next((each for each in tied if is_in_use(each)), tied[0])
    speed = times[base.name] / times[best.name]
    if is_in_use(best):
        return best, say("advice.keep") if is_judged else say("advice.keep_unjudged")
    if not is_judged:
        return best, say("advice.unjudged", trial=best.title)
    if not holds(base):
        return best, say("advice.closer", trial=best.title)
    if speed <= NOISE:
        return best, say("advice.exact")
    return best, say("advice.quicker", trial=best.title, times=speed, base=base.title)
