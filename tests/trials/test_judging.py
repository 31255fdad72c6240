"""The words for a trial, and the recommendation."""

import random

import pytest

pytest.importorskip("kornia")
from attention_router.runtime.trials import judging
from attention_router.runtime.trials.trial import Measure, every_trial

SAME = Measure(ssim=1.0, same_picture=True)
# Seconds, quality, PSNR and SSIM. The 8-bit figures are those published for Sage 2 on Wan 2.2.
WAN = {
    "exact": (100, "exact", SAME),
    "again": (100, "exact", SAME),
    "now": (70, "8-bit", Measure(20.1, 0.72)),
    "fastest": (65, "8-bit", Measure(20.3, 0.73)),
    "careful": (55, "sparse", Measure(19.5, 0.70)),
    "balanced": (45, "sparse", Measure(16.5, 0.62)),
    "fast": (38, "sparse", Measure(13.9, 0.51)),
}


def tried(**changes):
    trials = every_trial()
    for name, figures in (WAN | changes).items():
        trial = trials[name]
        trial.state = "done" if figures else "left out"
        if figures:
            trial.seconds, trial.quality, trial.measures["0"] = figures
            trial.governed, trial.footage = ["sampler"], {"0": figures[2]}
    trials["exact"].is_reference = True
    return trials


def test_each_trial_is_put_into_words_against_the_8_bit_one():
    trials = tried()
    assert [judging.grade(each, trials).words.code for each in trials.values()] == [
        *("grade.yardstick", "grade.reference", "grade.identical", "grade.like_8_bit"),
        *("grade.like_8_bit", "grade.further", "grade.much_further"),
    ]


def sparse(seconds, *measure):
    return seconds, "sparse", Measure(*measure)


BLACK = 30, "8-bit", Measure(6.0, 0.01)
WITH_SOUND = 65, "8-bit", Measure(20.3, 0.73, 0, 18.0, True)


@pytest.mark.parametrize(
    ("changes", "best", "code"),
    [
        ({}, "careful", "advice.quicker"),
        ({"careful": sparse(64, 19.5, 0.7)}, "fastest", "advice.quicker"),
        ({"careful": None, "now": (66, *WAN["now"][1:])}, "now", "advice.keep"),
        ({"careful": None, "now": (90, *WAN["fastest"][1:])}, "now", "advice.keep"),
        ({"careful": None, "now": sparse(80, 12.0, 0.4)}, "fastest", "advice.closer"),
        ({"careful": None, "now": sparse(30, 12.0, 0.4)}, None, "advice.only_slower"),
        ({"fastest": BLACK}, "careful", "advice.quicker"),
        ({"fastest": BLACK, "now": None}, "exact", "advice.exact"),
        ({"fastest": None, "now": None, "fast": sparse(38, 29.0, 0.9)}, "fast", "advice.quicker"),
        ({"again": (100, "exact", Measure(21.0, 0.75))}, "fastest", "advice.unjudged"),
        ({"again": (100, "exact", Measure(55.0, 0.999))}, "careful", "advice.quicker"),
        (
            {"now": None, "fastest": WITH_SOUND, "careful": sparse(55, 25.0, 0.85, 0, 4.0, True)},
            "fastest",
            "advice.quicker",
        ),
    ],
)
def test_the_quickest_that_stays_close_is_recommended(changes, best, code):
    trial, reason = judging.recommendation(tried(**changes))
    reason = reason.values.get("advice", reason)
    assert (trial and trial.name, reason.code) == (best, code)


def test_a_quicker_row_that_was_passed_over_is_named():
    _, reason = judging.recommendation(tried())
    assert str(reason).endswith("not close enough: sparse, balanced; sparse, fast.")


@pytest.mark.parametrize(
    ("psnr", "sharpness", "tone", "code"),
    [
        (13.9, 0.98, "info", "grade.another_take"),
        (13.9, 0.67, "error", "grade.softer"),
        (19.5, 0.67, "warning", "grade.softer"),
        (13.9, 1.6, "error", "grade.much_further"),
        (9.0, 1.0, "error", "grade.far"),
        (17.06, 0.85, "ok", "grade.like_8_bit"),  # it is shown as 17.1, which is 3 below
    ],
)
def test_sharpness_tells_another_take_from_a_worse_one(psnr, sharpness, tone, code):
    trials = tried(fast=(38, "sparse", Measure(psnr, 0.5, sharpness=sharpness)))
    found = judging.grade(trials["fast"], trials)
    assert (found.tone, found.words.code) == (tone, code)


def test_the_worst_output_speaks_for_a_trial():
    trials = tried()
    trials["careful"].measures["1"] = Measure(11.0, 0.3)
    assert judging.recommendation(trials)[0].name == "fastest"


def test_each_output_is_judged_against_the_same_output():
    trials, mask = tried(), Measure(18.0, 0.9)
    trials["now"].measures = {"0": Measure(45.0, 0.99), "1": mask}
    trials["careful"].measures = {"0": Measure(20.0, 0.72), "1": mask}
    assert judging.grade(trials["careful"], trials).words.code == "grade.much_further"


def test_whatever_the_figures_nothing_slower_or_ruined_is_recommended():
    choose, recommended = random.Random(0).choice, 0
    measures = [SAME, BLACK[2], WITH_SOUND[2], *(each[2] for each in WAN.values())]
    for _ in range(2000):
        times = [10, 50, 99, 100, 101, 102, 200]
        trials = tried(**{x: (choose(times), WAN[x][1], choose(measures)) for x in WAN})
        trials[choose(list(WAN))].non_finite = "NaN"
        if best := judging.recommendation(trials)[0]:
            recommended += 1
            assert best.seconds <= trials["now"].seconds and not best.non_finite
    assert 500 < recommended < 2000
