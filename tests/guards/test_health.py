"""Every layer is checked, and a difficult one is demoted alone."""

import gc
import weakref

import pytest
import torch
from attention_router.runtime.calls.scope import Scope
from support import calls, described, faulty
from support.reasons import say, values

from .test_guard import needs_the_interpreter

WRONG, NOT_FINITE = 7, 9  # the marks of WrongOnMarkedData


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.call = calls.make(8, head_dim=16 * 4)

    def mark(self, mark):
        self.call.v[0, 0, 0, 0] = mark

    def forward(self):
        return calls.run(self.call)


class Model(torch.nn.Module):
    """In `one forward`, as when compiled, no block is called as a module."""

    def __init__(self, depth, style="blocks"):
        super().__init__()
        self.blocks, self.style = torch.nn.ModuleList(Block() for _ in range(depth)), style

    def forward(self):
        return [block() if self.style == "blocks" else block.forward() for block in self.blocks]

    def wrong_layers(self):
        outputs = self.forward() if self.style == "no module" else self()
        errors = (calls.error(out, b.call) for out, b in zip(outputs, self.blocks, strict=True))
        return [index for index, error in enumerate(errors) if not error < 0.02]


@pytest.mark.parametrize("style", ["blocks", "one forward"])
@pytest.mark.parametrize("depth", [32, 40, 60])
def test_a_layer_that_is_wrong_from_the_start_never_reaches_the_result(enlist, depth, style):
    kernel, model = enlist(faulty.WrongOnMarkedData()), Model(depth, style)
    for index in (0, 13):
        model.blocks[index].mark(WRONG)
    assert [model.wrong_layers() for _ in range(3)] == [[]] * 3
    assert calls.counts() == {"sage": 3 * (depth - 2), "sdpa": 3 * 2}
    assert kernel.calls == 3 * (depth - 2) + 2
    names = (
        ("blocks.0", "blocks.13")
        if style == "blocks"
        else ("Model", say("who.layer", name="Model", call=14))
    )
    assert [demotion.layers for demotion in calls.demotions()] == [names]
    assert "; ".join(map(str, names)) in str(calls.live_report()["findings"][0]["summary"])


@pytest.mark.parametrize(
    ("style", "depth"), [("blocks", 10), *(("no module", depth) for depth in (4, 10, 32))]
)
def test_no_call_of_a_layer_that_turns_wrong_reaches_the_result(enlist, style, depth):
    for index in {1, 2, depth // 2 + 1, depth - 1}:
        enlist(faulty.WrongOnMarkedData())
        model = Model(depth, style)
        for _ in range(index):
            model.wrong_layers()
        model.blocks[index].mark(WRONG)
        calls.next_prompt()
        assert [model.wrong_layers() for _ in range(4)] == [[]] * 4
        assert calls.counts() == {"sage": 4 * (depth - 1), "sdpa": 4}


@pytest.mark.parametrize("on_device", [False, True])
def test_a_nan_demotes_its_own_layer_until_demotions_are_cleared(enlist, on_device):
    if on_device:
        needs_the_interpreter()
    enlist(faulty.WrongOnMarkedData(), repairable=on_device)
    model = Model(3)
    model()
    model.blocks[1].mark(NOT_FINITE)
    assert model.wrong_layers() == []
    assert calls.live_report()["demotions"][0]["layers"] == ["blocks.1"]
    model.blocks[1].mark(0)
    for expected in ({"sage": 2, "sdpa": 1}, {"sage": 3}):
        calls.next_prompt()
        model()
        assert calls.counts() == expected
        calls.router().health.clear_demotions()


@pytest.mark.parametrize("backend", ["auto", "fastest"])
def test_a_layer_that_keeps_failing_goes_exact_and_tries_no_other_lossy_kernel(
    enlist, monkeypatch, backend
):
    kernel, other, model = faulty.WrongOnMarkedData(), faulty.Timed("kitchen", 0.5), Model(3)
    enlist(kernel, other)
    described.inject_times(monkeypatch)
    calls.configure(backend=backend)
    for _ in range(4):
        model()
    model.blocks[1].mark(WRONG)
    kernel.calls = other.calls = 0
    assert [model.wrong_layers() for _ in range(6)] == [[]] * 6
    assert (kernel.calls, other.calls) == (6 * 2 + 2, 0)
    assert calls.counts() == {"sage": 12 + 12, "sdpa": 6}


@pytest.mark.parametrize("on_device", [False, True])
def test_a_layer_that_is_wrong_on_one_call_alone_is_repaired_and_reported(enlist, on_device):
    if on_device:
        needs_the_interpreter()
    enlist(faulty.WrongOnMarkedData(), repairable=on_device)
    router, model = calls.router(), Model(1)
    node = router.running = Scope("7", "KSampler")
    for number in range(1, 7):
        model.blocks[0].mark(WRONG * (number == 6))
        assert model.wrong_layers() == []
    router.running = router.outside_nodes
    router.health.after_node(node, None)
    report = calls.api.current().reporter.live_part(wait_for_gpu=False)
    (repair,), (finding,) = report["repairs"], report["findings"]
    assert (repair["backend"], repair["layer"], repair["calls"]) == ("sage", "blocks.0", 1)
    assert repair["node_id"] == "7"
    assert finding["severity"] == "warning" and values(repair, "failure.too_wrong")[
        "error"
    ] == pytest.approx(4, abs=0.1)
    assert report["demotions"] == []


def test_an_exception_demotes_every_layer_even_after_one_was_demoted_alone(enlist):
    kernel, model = enlist(faulty.WrongOnMarkedData()), Model(3)
    model.blocks[1].mark(WRONG)
    model()
    kernel.spoil = faulty.Raises().spoil
    model()
    assert kernel.calls == 4 and [demotion.layers for demotion in calls.demotions()] == [()]


def test_a_kernel_is_told_the_layer_and_no_model_is_kept_alive(enlist):
    kernel, model = enlist(faulty.Lossy()), Model(2)
    model()
    first, alive = kernel.context.layer, weakref.ref(model.blocks[1])
    model()
    assert kernel.context.layer is first and first.name == "blocks.1"
    del model
    gc.collect()
    assert alive() is None and list(calls.router().health.layers) == []


def test_under_on_unsupported_error_a_demoted_layer_stops_the_run(enlist, public):
    enlist(faulty.WrongOnMarkedData())
    model = Model(2)
    model.blocks[1].mark(WRONG)
    with public.use("sage", "error"):
        model()
        with pytest.raises(public.UnsupportedAttention, match="set aside: in some layers"):
            model()
