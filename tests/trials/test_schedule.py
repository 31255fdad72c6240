"""Which trials are rendered, in what order, and which are left out beforehand."""

import random
from types import SimpleNamespace

import pytest

pytest.importorskip("kornia")
from attention_router.kernels.registry import all_kernels
from attention_router.runtime.trials import judging, schedule
from attention_router.runtime.trials.trial import Measure, every_trial
from support import described

CLOSE, OFF, FAR = Measure(20.0, 0.72), Measure(15.0, 0.62), Measure(10.0, 0.2)
# Seconds, in runs of the workflow as it is, and the quality. None is a trial that fails.
USUAL = {
    "now": (1.0, "8-bit", CLOSE),
    "exact": (2.6, "exact", None),
    "again": (2.6, "exact", Measure(same_picture=True)),
    "fastest": (0.96, "8-bit", Measure(20.2, 0.73)),
    "careful": (0.85, "sparse", CLOSE),
    "balanced": (0.8, "sparse", CLOSE),
    "fast": (0.75, "sparse", OFF),
}


def searched(**changes):
    trials, order, outcomes = every_trial(), [], USUAL | changes
    while trial := schedule.next_trial(trials):
        order.append(trial.name)
        trial.state = "done" if outcomes[trial.name] else "failed"
        if trial.state == "done":
            trial.seconds, trial.quality, _ = outcomes[trial.name]
            trial.governed, trial.backends, trial.footage = ["sampler"], [trial.name], {"0": None}
            trial.is_reference = trial.name == "exact"
        for each in trials.values() if judging.reference(trials) else ():
            if each.state == "done" and not each.is_reference:
                each.measures = {"0": outcomes[each.name][2]}
    return order, trials


def sparse(seconds, measure):
    return seconds, "sparse", measure


@pytest.mark.parametrize(
    ("changes", "order", "best"),
    [
        ({}, "exact fast", "balanced"),
        ({"fast": sparse(0.75, CLOSE)}, "exact fast", "fast"),
        ({"balanced": sparse(0.8, OFF)}, "exact careful", "careful"),
        ({"balanced": sparse(0.8, OFF), "careful": None}, "exact careful fastest", "fastest"),
        ({"balanced": sparse(1.0, CLOSE), "fast": sparse(0.9, CLOSE)}, "fast exact", "fast"),
        ({"balanced": None, "fast": None, "fastest": (1.0, "8-bit", CLOSE)}, "fast fastest", "now"),
        ({"exact": None}, "exact fastest", "fastest"),
        (
            {
                "now": (1.0, "8-bit", FAR),
                "balanced": sparse(0.8, FAR),
                "again": (2.6, "exact", FAR),
            },
            "exact again fastest",
            "fastest",
        ),
    ],
)
def test_only_what_can_change_the_answer_is_rendered(changes, order, best):
    rendered, trials = searched(**changes)
    assert rendered == ["now", "balanced", *order.split()]
    assert judging.recommendation(trials)[0].name == best


def test_whatever_comes_of_the_trials_a_lossy_recommendation_was_measured():
    choose = random.Random(0).choice
    for _ in range(500):
        times, measures = [0.5, 0.9, 1, 2], [CLOSE, OFF, FAR]
        changes = {
            x: choose([None, *[(choose(times), USUAL[x][1], choose(measures))] * 5]) for x in USUAL
        }
        order, trials = searched(**changes)
        best, _ = judging.recommendation(trials) or (None, None)
        assert len(order) == len(set(order)) and not {"careful", "fast", "balanced"} <= {*order}
        if best and best.quality == "sparse":
            assert judging.grade(best, trials).tone == "ok"
            assert best.seconds <= judging.baseline(trials).seconds


@pytest.mark.parametrize(
    ("gpu", "without", "expected"),
    [
        ({"arch": 89}, (), "now balanced exact fast"),
        ({"arch": 89}, ("torch",), "now fastest exact"),  # without the pack's own kernels
        ({"arch": 61}, (), "now fastest exact"),
        ({"kind": "cpu"}, (), ""),
    ],
)
def test_with_no_calls_seen_only_what_cannot_run_is_left_out(gpu, without, expected):
    kernels = [k for k in all_kernels() if not {*k.packages} & {"comfy_kitchen", *without}]
    router, trials = described.start(kernels, **gpu), every_trial()
    workflow = SimpleNamespace(samplers=["a"], choices={"a": None}, trained_sparse=set())
    workflow.in_the_way = ()
    schedule.prune(router, trials, workflow, None)
    assert [each.name for each in schedule.expected(trials)] == expected.split()
    assert not router.self_tests.is_testing()
