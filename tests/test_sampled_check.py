"""The check of a few rows, apart from the guard that acts on it."""

import math
from types import SimpleNamespace

import pytest
import torch
from attention_router.runtime.guards import sampled_check
from attention_router.runtime.guards.sampled_check import Reading, SampledCheck
from support import calls, described

RIGHT = torch.ones(1, 1, 2, 8)


@pytest.mark.parametrize("value", [math.inf, math.nan])
def test_a_result_that_is_not_finite_reads_as_nan(value):
    assert math.isnan(Reading(RIGHT * value, RIGHT).error())


def test_a_reading_waits_for_its_figures():
    reading, waits = Reading(RIGHT, RIGHT), []
    reading._arrived = SimpleNamespace(query=lambda: waits, synchronize=lambda: waits.append(1))
    assert not reading.has_arrived()
    assert reading.error() == 0 and reading.has_arrived()


def test_causal_rows_are_checked_by_a_kernel_that_expects_their_mask(monkeypatch):
    described.start([])
    call, prepared = calls.make(mask="causal"), []
    monkeypatch.setattr(sampled_check.sdpa, "prepare", prepared.append)
    SampledCheck(calls.signature(call))
    assert [(each.causal, each.mask, each.mask_per_query) for each in prepared] == [
        (False, "bool", True)
    ]


def test_segments_whose_offsets_are_still_on_the_gpu_are_checked_without_reading_them():
    described.start([])
    call = calls.samples.random_varlen(calls.samples.Shape("", 1, 2, 2, 0, 0, 64), [9, 40], "cpu")
    signature = calls.signature(call)
    out = sampled_check.sdpa.prepare(signature)(call)
    call.mask.known = None
    assert SampledCheck(signature).start(out, call, 0).error() < 1e-3
    assert SampledCheck(signature).start(out * 2, call, 0).error() > 0.9
    assert call.mask.known is None
