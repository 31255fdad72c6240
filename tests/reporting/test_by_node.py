"""Each route has one true reason, which the report chooses by its code."""

import pytest
import torch
from attention_router.kernels.registry import all_kernels
from attention_router.kernels.signature import Device, Signature
from attention_router.messages import message
from attention_router.runtime.calls.choice import Choice
from attention_router.runtime.calls.scope import Scope
from attention_router.runtime.guards.outcomes import Passthrough
from attention_router.runtime.reporting import by_node
from support import callers, calls, described, faulty
from support.reasons import SELECTOR, say


def node():
    (found,) = by_node.nodes(calls.router().ledger.current.rows(), set())
    return found


def explained():
    return [way["why"].code for way in node()["ran"]]


def start_with_sparse(**gpu):
    sparse = next(kernel for kernel in all_kernels() if kernel.name == "sparse")
    return described.start([sparse], **gpu), sparse


def test_every_code_that_a_plain_sentence_stands_for_exists():
    listed = {code for codes in by_node.PLAINLY.values() for code in codes}
    assert listed - message.templates("en").keys() == set()


@pytest.mark.parametrize(
    ("gpu", "expected"),
    [({"kind": "cpu"}, "plainly.no_gpu"), ({"arch": 75}, "plainly.cannot_run")],
    ids=["no GPU", "an old GPU"],
)
def test_where_sparse_cannot_run_at_all_that_is_the_reason_and_an_error(public, gpu, expected):
    pytest.importorskip("triton")
    start_with_sparse(**gpu)
    calls.configure(sparse_min_tokens=128)
    with public.use("sparse"):
        for tokens in (16, 128):
            calls.run(calls.make(tokens))
    assert explained() == [expected] and not node()["ran_sparse"]
    with public.use("sparse", "error"), pytest.raises(public.UnsupportedAttention):
        calls.run(calls.make(16))


def test_short_calls_pass_a_strict_sparse_for_their_length_alone(public, monkeypatch):
    router, sparse = start_with_sparse()
    monkeypatch.setattr(router.builds, "device_refusals", lambda *_: [])
    with public.use("sparse", "error"):
        calls.run(calls.make(16))
        calls.run(calls.make(16, head_dim=40, mask="causal"))
    assert explained() == ["plainly.short_for_sparse"] and not node()["ran_sparse"]
    verdicts, broken = router.self_tests, {"state": "broken", "detail": "", "traits": {}}
    verdicts.store.put(verdicts.key(sparse, router.hardware.main_device()), broken)
    calls.next_prompt()
    with public.use("sparse", "error"), pytest.raises(public.UnsupportedAttention):
        calls.run(calls.make(16))


@pytest.mark.parametrize(
    ("setting", "hosted", "expected"),
    [
        ("sdpa", False, ("sdpa", "plainly.chosen")),
        ("sdpa", True, ("comfy", "plainly.left_as_it_was")),
        ("comfy", True, ("comfy", "plainly.chosen")),
        ("auto", True, ("comfy", "plainly.no_gpu")),
    ],
)
def test_on_the_cpu_only_what_needs_a_gpu_is_said_to(setting, hosted, expected):
    router, call = described.start([], kind="cpu"), calls.make()
    calls.configure(backend=setting)
    call.own = lambda call, _: Passthrough(call.q)
    router.run(call, callers.SAMPLER if hosted else callers.DIRECT)
    assert (node()["ran"][0]["backend"], *explained()) == expected


def test_people_get_a_selectors_title_and_programs_its_number(public):
    calls.router().running = Scope("7", "KSampler", "Refiner", choice=Choice("sdpa", SELECTOR))
    calls.run(calls.make(), public.attention)
    assert str(node()["asked"][0]) == "sdpa was asked for by the selector “Quick”."
    assert str(calls.router().scope.label) == node()["title"] == "Refiner"
    assert str(calls.rows()[0]["decided_by"]) == "selector 3"
    route = calls.run(calls.make(), public.explain)
    assert route == ("sdpa", ("sdpa was chosen",), "sdpa", "selector 3")


def test_reasons_that_differ_only_in_figures_share_a_row(enlist):
    enlist(faulty.Lossy())
    calls.configure(sage_min_tokens=1024)
    for keys in range(64, 70):
        calls.run(calls.make(2, keys))
    assert [row["count"] for row in calls.rows()] == [6]


@pytest.mark.parametrize("backend", ["sage", "sdpa"])
def test_a_cached_call_makes_no_message(public, enlist, monkeypatch, backend):
    enlist(faulty.Lossy())
    calls.router().running, call = Scope("7", "KSampler"), calls.make()
    with public.use(backend):
        first = calls.run(call)
        made = []
        monkeypatch.setattr(message.Message, "__init__", lambda *args: made.append(args))
        assert torch.equal(calls.run(call), first) and not made
    assert [row.count for row in calls.router().ledger.current.rows()] == [2]


def test_a_shape_reads_plainly():
    usual = Signature(Device("cpu"), 1, 2, 2, 4096, 4096, 128, "float16")
    assert str(usual) == "4,096 tokens, 2 heads of size 128, float16"
    other = Signature(Device("cpu"), 2, 8, 1, 1, 77, 64, "float32", mask="bool")
    assert other.as_message().values["parts"] == (
        say("shape.tokens_apart", count=1, keys=77),
        say("shape.heads", count=8, head_dim=64),
        say("shape.key_heads", count=1),
        say("shape.batch", batch=2),
        "float32",
        say("shape.bool_mask"),
    )
