"""Every layer is checked, and a difficult one is demoted alone."""

import gc
import weakref

import pytest
import torch
from support import calls, faulty
from test_guard import needs_the_interpreter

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
    names = ("blocks.0", "blocks.13") if style == "blocks" else ("Model", "Model, call 14")
    assert [demotion.layers for demotion in calls.demotions()] == [names]
    assert f"these layers: {'; '.join(names)}." in calls.live_report()["findings"][0]["summary"]


@pytest.mark.parametrize(
    ("style", "depth", "within"),
    [("blocks", 10, 5), *(("no module", depth, 11) for depth in (4, 10, 32)), ("no module", 11, 5)],
)
def test_any_layer_that_turns_wrong_is_found_within_a_few_steps(enlist, style, depth, within):
    for index in {1, 2, depth // 2 + 1, depth - 1}:
        enlist(faulty.WrongOnMarkedData())
        model = Model(depth, style)
        for _ in range(index):
            model.wrong_layers()
        model.blocks[index].mark(WRONG)
        for _ in range(within):
            model.wrong_layers()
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
        calls.router().safety.clear_demotions()


def test_a_demoted_layer_moves_to_the_safer_kernel(enlist):
    kernel, model = faulty.WrongOnMarkedData(), Model(3)
    kernel.safer = "sage_fp16_cuda"
    enlist(kernel, faulty.Timed(kernel.safer))
    model.blocks[1].mark(WRONG)
    assert [model.wrong_layers() for _ in range(3)] == [[]] * 3
    assert calls.counts() == {"sage": 6, "sdpa": 1, "sage_fp16_cuda": 2}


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
    assert alive() is None and list(calls.router().safety.layers) == []


def test_under_on_unsupported_error_a_demoted_layer_stops_the_run(enlist, public):
    enlist(faulty.WrongOnMarkedData())
    model = Model(2)
    model.blocks[1].mark(WRONG)
    with public.use("sage", "error"):
        model()
        with pytest.raises(public.UnsupportedAttention, match="demoted: in some layers"):
            model()
