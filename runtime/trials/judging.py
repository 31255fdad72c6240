"""Puts each trial's closeness into words, and recommends one.

Sampling magnifies any rounding, so a bare PSNR says little. Published figures for Wan 2.2 are
20 dB and an SSIM of 0.73 for Sage 2, which users accept, and 14 dB and 0.51 for Sage 3, which many
do not. So a trial is held against this workflow's own 8-bit trial.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Literal, NamedTuple

from ...messages.message import Message, say
from .trial import AGAIN, EXACT, FASTEST, NOW, Measure, Trial

INVISIBLE_DB = 40.0
ALIKE_DB = 3.0  # what compiling one side and not the other costs by itself
GOOD_SSIM, POOR_SSIM = 0.8, 0.6  # where there is no yardstick
GOOD_SNR, POOR_SNR = 15.0, 6.0
NOISE = 1.03  # between the times of two runs
Tone = Literal["ok", "warning", "error"]
TONES: tuple[Tone, ...] = ("ok", "warning", "error")


class Grade(NamedTuple):
    tone: Tone
    words: Message


def _db(ratio: float | None) -> float:
    return math.inf if ratio is None else ratio


def _is_invisible(measure: Measure) -> bool:
    return min(_db(measure.psnr), _db(measure.audio_snr)) >= INVISIBLE_DB


def _by_itself(measure: Measure) -> tuple[int, int]:
    """How many marks the picture falls short by, and the sound."""
    ssim = 1.0 if measure.ssim is None else measure.ssim
    snr = _db(measure.audio_snr)
    return (ssim < GOOD_SSIM) + (ssim < POOR_SSIM), (snr < GOOD_SNR) + (snr < POOR_SNR)


def _against(mark: float | None, ratio: float | None) -> int:
    shortfall = min(_db(mark), INVISIBLE_DB) - _db(ratio)
    return (shortfall > ALIKE_DB) + (shortfall > 2 * ALIKE_DB)


def yardstick(trials: Mapping[str, Trial]) -> Trial | None:
    """An 8-bit trial whose picture is in ruins is no measure for the others."""
    for trial in (trials[FASTEST], trials[NOW]):
        if trial.quality == "8-bit" and trial.measure and _by_itself(trial.measure)[0] < 2:
            return trial
    return None


def grade(trial: Trial, trials: Mapping[str, Trial]) -> Grade | None:
    measure, mark = trial.measure, yardstick(trials)
    if measure is None:
        return None
    if trial.name == EXACT:
        return Grade("ok", say("grade.reference"))
    if measure.psnr is None and measure.audio_snr is None:
        return Grade("ok", say("grade.identical"))
    if trial is mark:
        return Grade("ok", say("grade.yardstick"))
    if _is_invisible(measure):
        return Grade("ok", say("grade.invisible"))
    picture, sound = _by_itself(measure)
    scale = say("grade.close"), say("grade.differs"), say("grade.far")
    if mark and mark.measure:
        picture = _against(mark.measure.psnr, measure.psnr)
        sound = _against(mark.measure.audio_snr, measure.audio_snr)
        scale = say("grade.like_8_bit"), say("grade.further"), say("grade.much_further")
    words = say("grade.of_sound", grade=scale[sound]) if sound > picture else scale[picture]
    return Grade(TONES[max(picture, sound)], words)


def repeats(trials: Mapping[str, Trial]) -> bool | None:
    """Whether exact attention gave the same result twice, or as good as. None if not tried."""
    again = trials[AGAIN]
    return bool(again.measure and _is_invisible(again.measure)) if again.state == "done" else None


def baseline(trials: Mapping[str, Trial]) -> Trial | None:
    """What a gain is measured from: the workflow as it is, or else exact."""
    return next((each for each in (trials[NOW], trials[EXACT]) if each.state == "done"), None)


def recommendation(trials: Mapping[str, Trial]) -> tuple[Trial, Message] | None:
    is_judged = repeats(trials) is not False and trials[EXACT].state == "done"

    def holds(trial: Trial) -> bool:
        if not is_judged:
            return trial.quality != "sparse"
        found = grade(trial, trials)
        return found is not None and found.tone == "ok"

    def is_a_change(trial: Trial) -> bool:
        """Where the same kernels gave the same pixels, any gap in time is chance."""
        is_same = now.measure and (trial.backends, trial.measures) == (now.backends, now.measures)
        return bool(trial.governed) and not is_same

    now = trials[NOW]
    done = [each for each in trials.values() if each.state == "done" and each.name != AGAIN]
    times = {each.name: max(each.seconds or 0.0, 1e-3) for each in done}
    fit = [each for each in done if holds(each) and (each is now or is_a_change(each))]
    if not fit or len(done) < 2:
        return None
    least = min(times[each.name] for each in fit)
    # Of those that are as quick, no change is best, and then the earlier, which is the more exact.
    tied = [each for each in fit if times[each.name] <= least * NOISE]
    best = next((each for each in tied if each.name == NOW), tied[0])
    base = baseline(trials) or best
    speed = times[base.name] / times[best.name]
    if best.name in (NOW, now.same_as):
        return best, say("advice.keep") if is_judged else say("advice.keep_unjudged")
    if not is_judged:
        return best, say("advice.unjudged", trial=best.title)
    if not holds(base):
        return best, say("advice.closer", trial=best.title)
    if speed <= NOISE:
        return best, say("advice.exact")
    return best, say("advice.quicker", trial=best.title, times=speed, base=base.title)
