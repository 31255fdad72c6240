"""What the report opens with: the times, each node in plain words, and the next gain."""

import json

import pytest
import torch
from attention_router.kernels.backends import kitchen
from attention_router.messages.message import say
from attention_router.runtime import api, tools
from attention_router.runtime.calls.choice import Choice, selector_source
from attention_router.runtime.calls.samples import Shape
from attention_router.runtime.calls.scope import Scope, node_label
from attention_router.runtime.reporting import estimates
from attention_router.runtime.reporting.page import Page
from attention_router.runtime.routing.ledger import rows
from attention_router.runtime.routing.ledger.run import Node, Run
from attention_router.runtime.system.findings import Finding
from support import callers, calls, clocked, faulty, machines, said
from support.clocked import Cudnn, Int8, Kitchen, Sage, Sparse

COMFYUI = callers.SAMPLER


@pytest.fixture
def machine(monkeypatch):
    def machine(*kinds, **more):
        router = clocked.start(monkeypatch, *kinds, **more)
        pc, environment = machines.windows(), {"triton_stages": {"passed": [], "failed": None}}
        found = machines.examination.Examination(pc, environment, [], machines.evidence(pc))
        monkeypatch.setattr(api.current().reporter, "examination", lambda: found)
        return router

    return machine


def sample(count=10, backend=None, origin=COMFYUI, fresh=True, **sizes):
    router = calls.router()
    if fresh:
        calls.next_prompt()
    choice = backend and Choice(backend, selector_source("3", "Pick"))
    router.running = Scope("4", "KSampler", "High noise", choice=choice)
    for _ in range(count):
        router.run(calls.make(**sizes), origin)
    router.ledger.current.note_progress()
    return api.report()


def benchmark():
    tools.benchmark(
        calls.router(), [Shape("", 1, 2, 2, 64, 64, 64)], torch.device("cpu"), lambda *_: 0
    )
    return api.report()


def gains(report):
    return {gain["id"]: gain["action"] for gain in report["gains"]}


def test_it_opens_with_the_time_and_what_stock_would_have_taken(machine):
    machine()
    report = sample()
    assert report["lead"] == [
        "Attention took about 20 s of this 30 s run.",
        "Without Attention Router, that part would have taken about 35 s.",
    ]
    assert report["small_print"] == ["These are estimates, from times measured on this computer."]
    assert report["nodes"] == [
        {
            "node_id": "4",
            "title": "High noise",
            "asked": ["The default backend is auto."],
            "ran": [
                {
                    "backend": "sage",
                    "why": "The picture or video is large enough to gain from 8-bit attention.",
                    "share": 1.0,
                    "calls": 10,
                }
            ],
            "ran_sparse": False,
            "seconds": 20.0,
            "cached": False,
        }
    ]


def test_where_stocks_own_kernel_ran_it_claims_no_gain(machine):
    machine(Cudnn)
    assert (
        sample()["lead"][1] == "Without Attention Router, that part would have taken about as long."
    )


def test_with_sages_flag_stock_would_have_run_sage_too(machine):
    host = machine().host
    sample()
    host.launch_flag, host.launch_backend = "--use-sage-attention", "sage"
    report = sample()
    assert report["times"]["stock"] == report["times"]["attention"] == 20
    assert report["nodes"][0]["asked"] == [
        "sage was asked for by launch flag --use-sage-attention."
    ]


KITCHEN_NODE = callers.overridden("kitchen", "Model Attention Backend")
PREFERS = callers.preferring()


@pytest.mark.parametrize(
    ("backend", "origin", "stock"),
    [
        (None, KITCHEN_NODE, 12.5),
        ("sage", KITCHEN_NODE, 12.5),
        (None, callers.preferring("kitchen"), 12.5),
        ("sage", callers.preferring("kitchen"), 12.5),
        ("sage", callers.preferring("sdpa"), 35),
        ("sage", callers.preferring("sparse"), None),
        ("sage", PREFERS, None),
        ("sage", callers.WRAPPER, None),
    ],
)
def test_stock_is_what_the_workflow_runs_without_the_pack(machine, backend, origin, stock):
    machine()
    benchmark()
    times = sample(backend=backend, origin=origin)["times"]
    assert times["attention"] and times["stock"] == pytest.approx(stock)


def test_a_flag_says_nothing_of_stock_where_the_model_asks_for_precision(machine):
    host = machine().host
    benchmark()
    host.launch_flag, host.launch_backend = "--use-sage-attention", "sage"
    times = sample(origin=callers.comfy(limit="keyword"))["times"]
    assert times["attention"] and times["stock"] is None


def test_stock_is_left_unsaid_once_another_packs_patch_has_been_displaced(machine):
    machine()
    assert sample()["times"]["stock"]
    torch.nn.functional.scaled_dot_product_attention = lambda q, *_, **__: q
    try:
        api.install()
        times = sample()["times"]
    finally:
        api.uninstall()
        torch.nn.functional.scaled_dot_product_attention = calls.NATIVE
    assert times["attention"] and times["stock"] is None


def test_a_choice_that_is_slower_than_stock_is_shown_as_slower(machine, monkeypatch):
    monkeypatch.setattr(Kitchen, "seconds", 7.0)
    machine()
    benchmark()
    assert sample(backend="kitchen")["times"] == {
        "run": 105,
        "attention": 70,
        "stock": pytest.approx(35),
        "untimed_calls": 0,
    }


def test_with_no_measurement_there_is_no_figure(machine, monkeypatch):
    machine()
    assert api.report()["lead"] == ["No attention has run yet."]
    unraced = sample(backend="sage")
    assert unraced["lead"] == ["Attention took about 20 s of this 30 s run."]
    assert "was not measured" in unraced["small_print"][0]
    monkeypatch.setattr(clocked.timings, "SMALLEST_TIMED_FLOPS", 1e6)
    sample(1)
    assert sample(3, fresh=False, q_len=8)["times"]["untimed_calls"] == 3
    assert sample(40, fresh=False, q_len=8)["times"]["attention"] is None


def test_a_first_call_that_waited_for_a_compiler_is_not_multiplied(machine):
    kernel = machine().kernels["sage"]
    sample()
    kernel.seconds = 50
    sample(1)
    kernel.seconds = 2
    calls.router().invalidate()
    assert sample(99, fresh=False)["times"]["attention"] == 50 + 99 * 2


def test_a_call_that_another_kernel_took_over_is_not_timed_twice(machine):
    kernel = machine().kernels["sage"]
    sample()
    kernel.spoil = faulty.Raises().spoil
    report = sample()
    assert report["times"]["attention"] == 9 * Kitchen.seconds
    assert report["nodes"][0]["ran"][0]["why"].startswith("The usual backend went wrong")


def test_only_a_sample_of_short_calls_is_timed(machine, monkeypatch):
    machine()
    marks, mark = [], rows._mark
    monkeypatch.setattr(rows, "_mark", lambda tensor: marks.append(1) or mark(tensor))
    assert sample(50)["times"]["attention"] == 100 and len(marks) == 8


def test_after_a_benchmark_it_offers_to_switch_and_only_once(machine):
    page = Page(router=machine(), reporter=api.current().reporter)
    assert gains(sample()) == {}
    report = benchmark()
    (finding,) = [each for each in report["findings"] if each["id"] == "fastest-is-quicker"]
    assert gains(report) == {"fastest-is-quicker": "switch"} and "7.5 s" in finding["summary"]
    page.answer_offer({"id": "fastest-is-quicker", "accept": True})
    assert sample()["nodes"][0]["ran"][0]["backend"] == "kitchen"
    calls.configure(backend="auto")
    assert gains(sample()) == {}
    with pytest.raises(ValueError, match="needs an id, one of fastest-is-quicker"):
        page.answer_offer({"id": ["x"], "accept": True})


@pytest.mark.parametrize(
    ("seconds", "settings", "backend", "expected"),
    [
        (1.65, {}, None, "switch"),
        (1.75, {}, None, None),  # under a tenth of the run
        (1.0, {"precision": "exact"}, None, None),
        (1.0, {}, "sage", ""),  # the setting would change nothing
    ],
    ids=str,
)
def test_the_switch_is_offered_only_where_it_would_help(
    machine, monkeypatch, seconds, settings, backend, expected
):
    monkeypatch.setattr(Kitchen, "seconds", seconds)
    machine()
    calls.configure(**settings)
    benchmark()
    assert gains(sample(backend=backend)).get("fastest-is-quicker") == expected


def test_sparse_is_suggested_only_where_long_calls_dominate(machine, monkeypatch):
    machine(Sage, Cudnn, Sparse, Int8)
    calls.configure(never_slower=False)  # or it would find that 64 tokens cannot gain
    assert "try-sparse" not in gains(sample())
    calls.configure(sparse_min_tokens=64)
    assert "try-sparse" in gains(sample())
    assert "try-sparse" not in gains(sample(origin=callers.VAE))
    monkeypatch.setattr(clocked, "REST_OF_THE_RUN", 3)
    assert "try-sparse" not in gains(sample())


@pytest.mark.parametrize(
    ("version", "arch", "expected"),
    [
        ("0.2.44", 75, {"gain.sparse.search", "gain.sparse.fix"}),
        ("0.2.31", 61, set()),
    ],
)
def test_without_triton_sparse_is_offered_where_comfy_kitchen_has_it(
    machine, monkeypatch, version, arch, expected
):
    monkeypatch.setattr(kitchen, "_has", lambda *_: True)
    monkeypatch.setattr(kitchen.SparseKitchen, "load", lambda _: version)
    monkeypatch.setattr(kitchen.SparseKitchen, "packages", ("torch",))
    machine(Kitchen, kitchen.SparseKitchen, arch=arch)
    calls.configure(sparse_min_tokens=64, never_slower=False)
    sample()
    assert fix_of("try-sparse") == expected


def under_a_node(node_type):
    override = callers.Function("override", "other", node_label("2", node_type, "Patch"))
    return callers.library(function="sageattn")._replace(model_function=override)


def fix_of(name):
    found = [each["fix"] for each in calls.live_report()["findings"] if each["id"] == name]
    return set(said.within(found)) - {"system.sentences", "who.node"}


@pytest.mark.parametrize(
    ("node_type", "first"),
    [("PathchSageAttentionKJ", "offer.bypass"), ("DiffusionModelLoaderKJ", "offer.turn_off")],
)
def test_offers_reach_a_patched_model_and_name_the_node(machine, node_type, first):
    machine(Sage, Kitchen, Sparse, Int8)
    calls.configure(sparse_min_tokens=64, never_slower=False)
    assert gains(sample(origin=under_a_node(node_type))) == {"try-sparse": ""}
    assert gains(benchmark())["fastest-is-quicker"] == ""  # the setting would change nothing
    assert fix_of("fastest-is-quicker") == {first, "offer.choose_fastest"}
    assert fix_of("try-sparse") == {first, "gain.sparse.search", "gain.sparse.fix"}


@pytest.mark.parametrize(
    "origin",
    [under_a_node("BlockSparseAttention"), callers.comfy(limit="handed back")],
    ids=["to Sage", "to the router"],
)
def test_what_a_sparse_node_left_dense_is_not_offered_sparse(machine, origin):
    machine(Sage, Kitchen, Sparse, Int8)
    calls.configure(sparse_min_tokens=64, never_slower=False)
    assert "try-sparse" not in gains(sample(origin=origin))


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ({"origin": callers.VAE}, "Text encoders and VAEs stay exact"),
        ({"mask": "causal"}, "Language models stay exact"),
        ({"head_dim": 40}, "It measured quicker on your GPU"),
        ({"head_dim": 160}, "8-bit attention does not suit this part"),
        ({"backend": "sage"}, "It was asked for"),
        ({"backend": "sage", "head_dim": 160}, "sage could not be used here: it does not fit"),
        ({"backend": "fastest"}, "It measured quickest on your GPU"),
    ],
    ids=str,
)
def test_each_reason_has_a_plain_sentence(machine, call, expected):
    machine()
    assert sample(1, **call)["nodes"][0]["ran"][0]["why"].startswith(expected)


def test_comfy_outside_its_step_range_is_not_said_to_be_sdpa(machine):
    router = machine(Sage)
    router.running = Scope(
        "4",
        choice=Choice(
            "comfy",
            selector_source("3", "Pick"),
            exact_because=say("exact.window", start=0.5, end=1),
        ),
    )
    router.attend(COMFYUI, lambda call, _: calls.exact(call), *calls.make().qkv)
    assert api.report()["nodes"][0]["asked"] == ["comfy was asked for by the selector “Pick”."]
    assert "sdpa was chosen" not in json.dumps(api.report()["calls"])


def test_it_is_not_all_clear_while_the_chosen_backend_is_lacking_or_the_router_is_off(
    machine, monkeypatch
):
    machine()
    calls.configure(allow_cudnn=False)
    assert sample()["verdict"]["summary"] == "All clear."
    assert sample(backend="cudnn")["verdict"]["summary"] == "1 warning to look at."
    sample()
    monkeypatch.setenv("ATTENTION_ROUTER", "off")
    api.install()
    assert api.report()["verdict"] == {
        "severity": "warning",
        "summary": "Attention Router is switched off.",
    }


@pytest.mark.parametrize(("status", "severity"), [("stopped", "warning"), ("failed", "error")])
def test_a_run_that_did_not_finish_is_never_green(machine, status, severity):
    router = machine()
    sample()
    router.ledger.current.status = status
    assert api.report()["verdict"]["severity"] == severity


def test_the_verdict_counts_problems_and_warnings(machine):
    findings = machine().findings
    for number, severity in enumerate(["error", "warning", "warning", "info"]):
        findings.note(Finding(str(number), severity, "Text."))
    findings.note(Finding("1", "warning", "Text.", subject="which reads the same"))
    assert api.report()["verdict"]["summary"] == "1 problem to fix. 2 warnings to look at."


@pytest.mark.parametrize(
    ("other", "expected"),
    [
        (None, ["lead.run_your_own"]),
        ("not run", ["lead.wire_after"]),
        ("cached", ["lead.change_an_input"]),
        ("ran", []),  # a new seed would bring no attention either
    ],
)
def test_where_nothing_ran_the_advice_fits_the_workflow(machine, other, expected):
    router = machine()
    sample(1)
    run = Run("next", None, "running", {"1": Node("AttentionDiagnostics", state="ran")})
    if other:
        run.nodes["2"] = Node("Other", state=other)
    if other == "cached":
        run.reuse("2", router.ledger.current.work_of("4"))
    opening = estimates.lead(run, "finished", estimates.Times(None, None, None, 0))
    assert [each.code for each in opening["small_print"]] == expected


def test_with_the_guards_off_it_is_never_all_clear(machine):
    machine()
    calls.configure(guards=False)
    report = sample()
    assert report["verdict"]["severity"] == "warning"
    assert "guards-off" in [finding["id"] for finding in report["findings"]]


def test_with_no_backend_set_aside_trying_again_removes_no_warning(machine):
    router = machine()
    router.health.blame_upstream(calls.signature(calls.make()))
    answer = Page(api.current().reporter, router).clear_demotions()
    assert answer["result"]["kind"] == "info"
    assert answer["content"]["verdict"]["severity"] == "warning"
