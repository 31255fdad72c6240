"""Which trials are left out before anything is rendered."""

from types import SimpleNamespace

import pytest

pytest.importorskip("kornia")
from attention_router.kernels.registry import all_kernels
from attention_router.runtime.trials import pruning
from attention_router.runtime.trials.trial import every_trial
from support import described


@pytest.mark.parametrize(
    ("gpu", "without", "can_run"),
    [
        ({"arch": 89}, (), True),
        ({"arch": 89}, ("triton",), False),
        ({"arch": 61}, (), False),
        ({"kind": "cpu"}, (), False),
    ],
)
@pytest.mark.parametrize("calls", [None, []])
def test_with_no_calls_seen_only_what_cannot_run_is_left_out(gpu, without, can_run, calls):
    pytest.importorskip("triton")
    kernels = [k for k in all_kernels() if not {*k.packages} & {"comfy_kitchen", *without}]
    router, trials = described.start(kernels, **gpu), every_trial()
    workflow = SimpleNamespace(samplers=["sampler"], trained_sparse=set())
    pruning.prune_trials(router, trials.values(), workflow, calls)
    left_out = {name: each.remark.code for name, each in trials.items() if each.remark}
    levels = () if can_run else ("careful", "balanced", "fast")
    assert left_out == dict.fromkeys(levels, "search.cannot_run")
    assert not router.self_tests.is_testing()
