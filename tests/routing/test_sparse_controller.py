"""How `sparse` finds and follows each layer's share, on a kernel whose error a test sets."""

import math
from types import SimpleNamespace

import pytest
import torch
from attention_router.kernels.call import Span
from attention_router.runtime.calls.choice import LEVELS, Choice, selector_source
from attention_router.runtime.calls.scope import INSIDE_NODE, Scope
from attention_router.runtime.routing.sparse import controller
from support import calls, faulty
from support.faulty import uniform_shares
from support.reasons import codes

SELECTOR = selector_source("3")


def share_of(call):
    return uniform_shares(call, call.context.sparsity)[0]


class Sparse(faulty.Lossy):
    """Its error is the layer's difficulty times -log(share), in all rows or only in the last."""

    name, quality, rows = "sparse", "sparse", slice(None)

    def __init__(self):
        self.shares = []

    def run(self, call):
        out = calls.exact(call)
        for item, keep in enumerate(uniform_shares(call, call.context.sparsity)):
            out[item, :, self.rows] *= 1 - float(call.v[item, 0, 0, 0]) * math.log(keep)
            self.shares.append(keep)
        return out


class Layer(torch.nn.Module):
    def __init__(self, difficulty):
        super().__init__()
        self.difficulty = difficulty

    def forward(self, seed):
        call = calls.make(256, seed=seed)
        call.v[0, 0, 0, 0] = self.difficulty
        return calls.error(calls.run(call), call)


@pytest.fixture
def kernel(enlist):
    kernel = enlist(Sparse(), faulty.Timed("int8", values="fp16"), faulty.Timed("sage"))
    calls.configure(sparse_min_tokens=0)
    return kernel


def sample(public, layers, steps=10, on_step=None, first_step=0, **options):
    """One run of a sampler node. Gives each step's true errors."""
    calls.next_prompt()
    scope, errors = Scope("7", "KSampler"), []
    token = INSIDE_NODE.set(scope)
    with public.use("sparse", **options):
        for index in range(steps):
            scope.move_to(SimpleNamespace(index=index + first_step * steps, count=steps))
            on_step and on_step(index)
            errors.append([layer(index) for layer in layers])
    INSIDE_NODE.reset(token)
    return errors


def layers_in_report():
    return calls.live_report()["sparse_layers"]


def findings():
    return [f["id"] for f in calls.live_report()["findings"] if f["id"].startswith("sparse")]


@pytest.mark.parametrize("budget", [0.04, 0.08])
def test_each_layer_gets_its_own_share_and_no_step_exceeds_the_budget(kernel, public, budget):
    errors = sample(
        public, [Layer(0.015), Layer(0.08), Layer(5)], 8, first_step=1, error_budget=budget
    )
    easy, harder, hopeless = layers_in_report()
    assert max(map(max, errors)) <= budget * 1.02
    assert easy["share"] < harder["share"] / 2 and harder["error"] > budget * 0.75
    assert errors[-1][1] == pytest.approx(harder["error"], rel=0.1)
    assert (easy["sparse_calls"], hopeless["sparse_calls"], hopeless["dense_calls"]) == (8, 0, 8)
    assert calls.counts() == {"sage": 8, "sparse": 16} and calls.demotions() == []


def test_the_share_follows_a_layer_both_ways_and_seldom_runs_twice(kernel, public):
    layer = Layer(0)

    def harden_then_ease(index):
        layer.difficulty = 0.04 + 0.008 * min(index, 30 - index)

    errors = sample(public, [layer], 30, harden_then_ease)
    assert max(map(max, errors)) <= 0.082
    assert kernel.shares[-1] < max(kernel.shares) * 0.6 and len(kernel.shares) < 24 + 8


def test_a_hopeless_layer_is_tried_again_ever_more_seldom_and_can_come_back(kernel, public):
    layer = Layer(5)
    sample(public, [layer], 40, lambda index: setattr(layer, "difficulty", 5 * (index < 20)))
    (row,) = layers_in_report()
    assert row["repeated_calls"] <= 4 and row["sparse_calls"] >= 10


def test_where_every_layer_ran_dense_the_report_says_so(kernel, public):
    sample(public, [Layer(5)])
    assert findings() == ["sparse:dense"]


def test_a_few_rows_at_the_end_are_not_sacrificed_to_the_average(kernel, public):
    kernel.rows = slice(-2, None)
    sample(public, [Layer(0.3)])
    assert 0.3 * -math.log(kernel.shares[-1]) < 6.3 * 0.08


def test_rows_that_are_uneven_as_a_trained_models_cost_no_repeat(kernel, public):
    def run(call):
        out, _ = calls.exact(call), share_of(call)
        out[:, :, call.context.step.index % 10 * 25 :][:, :, :4] *= 1.2
        out[:, :, -1] *= 1.4 if call.context.step.index % 2 else 1
        return out * 1.03

    kernel.run = run
    sample(public, [Layer(0)], first_step=1, error_budget=0.1)
    assert [(x["sparse_calls"], x["repeated_calls"]) for x in layers_in_report()] == [(10, 0)]


def test_a_share_does_not_fall_past_the_budget_where_the_error_is_steep(kernel, public):
    kernel.run = lambda x: calls.exact(x) * (1 + 0.011 * math.log(share_of(x)) ** 2)
    errors = sample(public, [Layer(0)], first_step=1)
    assert layers_in_report()[0]["repeated_calls"] == 0 and errors[-1][0] > 0.06


@pytest.mark.parametrize("part", [(0, 1), (1,)], ids=["head", "item"])
def test_a_quiet_head_or_item_is_not_sacrificed_to_loud_ones(kernel, public, part):
    def run(call):
        out, shares = calls.exact(call), uniform_shares(call, call.context.sparsity)
        out[part] *= 1 - 0.3 * math.log(shares[part[0]])
        return out

    kernel.run, call = run, calls.make(256, batch=2)
    call.v[part] /= 300
    with public.use("sparse"):
        error = calls.reference.relative_error(calls.run(call)[part], calls.exact(call)[part])
    assert error < 0.082 * (3 if len(part) == 2 else 1)


def test_a_second_run_of_the_node_repeats_the_first(kernel, public):
    layers = [Layer(0.03), Layer(0.1)]
    assert sample(public, layers) == sample(public, layers)


def test_outside_comfyui_the_same_inputs_get_the_same_share(kernel, public):
    layer = Layer(0.02)
    with public.use("sparse"):
        first, *_, later, again = (layer(seed) for seed in (0, 1, 2, 3, 0))
    assert first == again and first <= 0.08 and 0.05 < later <= 0.08


def test_a_fixed_share_is_kept_whatever_the_error_which_is_reported(kernel, public):
    sample(public, [Layer(0.3)], keep=0.25)
    (row,) = layers_in_report()
    assert kernel.shares == [0.25] * 10 and (row["share"], row["error_budget"]) == (0.25, None)
    assert row["error"] == pytest.approx(0.3 * math.log(4), rel=0.05)
    assert findings() == ["sparse:rough"]


def test_a_kernel_that_raises_is_demoted_and_the_run_goes_on_dense(kernel, public):
    kernel.run = faulty.Raises().run
    assert max(map(max, sample(public, [Layer(0.02)]))) < 0.01
    assert "sparse" not in calls.counts() and sum(calls.counts().values()) == 10
    assert calls.demotions()[0].backend == "sparse"


@pytest.mark.parametrize(
    ("backend", "options", "message"),
    [
        ("sparse", {"error_budget": 8}, "error_budget is 8, but must be a number from 0.01 to 1"),
        ("sparse", {"keep": float("nan")}, "keep is nan"),
        ("sparse", {"keep": "a lot"}, "keep is 'a lot'"),
        ("sparse", {"keep": 0.2, "error_budget": 0.1}, "not both"),
        ("sage", {"keep": 0.2}, "are for sparse, and the backend is sage"),
    ],
)
def test_bad_options_are_named(public, backend, options, message):
    with pytest.raises(ValueError, match=message), public.use(backend, **options):
        pass


def with_spans(monkeypatch, *spans):
    monkeypatch.setattr(controller, "spans_of_call", lambda *_: (spans, spans))


def test_a_few_rows_of_sound_between_text_and_video_have_a_budget_of_their_own(
    kernel, public, monkeypatch
):
    kernel.rows = slice(40, 52)
    sample(public, [Layer(0.2)])
    assert 0.2 * -math.log(kernel.shares[-1]) > 0.12
    with_spans(monkeypatch, Span("text", 0, 40), Span("audio", 40, 52))
    sample(public, [Layer(0.08)])
    assert 0.06 < 0.08 * -math.log(kernel.shares[-1]) <= 0.082


def test_marked_tokens_count_towards_the_share_and_too_many_leave_the_call_dense(
    kernel, public, monkeypatch
):
    with_spans(monkeypatch, Span("reference", 128, 256))
    sample(public, [Layer(0.02)], keep=0.2)
    assert layers_in_report()[0]["share"] == pytest.approx(0.6)
    with_spans(monkeypatch, Span("reference", 20, 256))
    sample(public, [Layer(0.02)])
    assert calls.counts() == {"sage": 10}


def test_the_first_steps_run_under_a_tighter_budget_and_none_is_dense(kernel, public):
    errors = [each for (each,) in sample(public, [Layer(0.015)], 20)]
    limits = [0.02, 0.0264, 0.0349, 0.046, 0.0607] + [0.08] * 15
    assert all(0.4 * most < each <= most for each, most in zip(errors, limits, strict=True))
    assert calls.counts() == {"sparse": 20}


def test_dense_percent_still_keeps_its_steps_dense(kernel, public):
    scope = Scope("7", "KSampler", choice=Choice("sparse", SELECTOR, sparse=LEVELS["careful"]))
    token, layer = INSIDE_NODE.set(scope), Layer(0.01)
    for index in range(10):
        scope.move_to(SimpleNamespace(index=index, count=10))
        layer(index)
    INSIDE_NODE.reset(token)
    assert calls.counts() == {"sage": 2, "sparse": 8}


def test_an_opening_step_that_cannot_gain_runs_dense_and_the_next_is_sparse(kernel, public):
    sample(public, [Layer(0.1)], 4)
    assert calls.counts() == {"sage": 1, "sparse": 3}
    rows = calls.router().ledger.current.rows()
    assert any("sparse.tight_opening" in codes(row.route.reasons) for row in rows)
    kernel.shares.clear()
    sample(public, [Layer(0.01)], 4, error_budget=0.03)  # a quarter is under 8 bits' rounding
    assert calls.counts() == {"sage": 1, "sparse": 3} and len(kernel.shares) == 3


def test_a_layer_starts_from_what_the_layers_before_it_measured(kernel, public):
    sample(public, [Layer(0.09) for _ in range(6)], 1, first_step=1)
    first, *later = (layer["repeated_calls"] for layer in layers_in_report())
    assert first > 0 and sum(later) <= first and later[-1] == 0


@pytest.mark.parametrize("masked", [False, True])
def test_each_item_has_its_own_share_whatever_another_needs(kernel, public, masked):
    def first_item(other):
        call = calls.make(256, batch=2)
        call.v[:, 0, 0, 0] = torch.tensor([0.03, other])
        if masked:  # each item then reaches the kernel alone
            seen = torch.arange(256) < torch.tensor([200, 256])[:, None, None, None]
            call = calls.with_bias(call, seen)
        results = sample(public, [lambda _: calls.run(call)], 4, first_step=1)
        assert calls.counts() == {"sparse": 4}
        return torch.stack([out[0] for (out,) in results]), layers_in_report()[0]["repeated_calls"]

    (easy, no_repeats), (hard, repeats) = first_item(0.03), first_item(0.1)
    assert torch.equal(easy, hard) and repeats > no_repeats
