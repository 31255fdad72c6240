"""Overrides, failed nodes and NaN in a real ComfyUI: none of them is ever "All clear"."""

import pytest
from attention_router.messages.message import say
from support import graphs
from support.graphs import link, sampler, script, select
from support.server import PromptFailed

OVERRIDE = """
def override(ours, q, k, v, *args, **kwargs):
    {}
result = value.clone()
result.model_options["transformer_options"]["optimized_attention_override"] = override
"""
UNSEEN = "result = value.clone(); result.set_model_unet_function_wrapper(lambda _, a: a['input'])"
USUAL = {"never_slower": False, "guards": True, "precision": "balanced", "sage_min_tokens": 1024}
SPOIL = "result = {'samples': value['samples'] * float('nan')}"


@pytest.fixture(autouse=True)
def described_gpu(described):
    start(described, "faulty.Lossy()")


def start(comfy, kernels, **settings):
    code = f"""
from support import calls, described, faulty, pack
kernels = [{kernels}]
described.trust(described.start(kernels), kernels)
calls.configure(**{USUAL | settings})
"""
    comfy.run_code(code)


def only(comfy, prefix):
    report = comfy.report()
    (finding,) = [each for each in report["findings"] if each["id"].startswith(prefix)]
    assert report["verdict"]["summary"] != "All clear."
    return finding


def overridden(body):
    patch = script(OVERRIDE.format(body), value=link("model"))
    return graphs.wan(patch=patch, sampler=sampler("patch", seed=1))


@pytest.mark.parametrize(
    ("body", "trouble"),
    [
        ("raise RuntimeError('SM89 kernel is not available')", "it raised RuntimeError: SM89"),
        ("return q * float('nan')", "it made a NaN"),
        ("return ours(q, k, v, *args, **kwargs) * float('inf')", "it made a NaN"),
    ],
)
def test_a_failing_override_falls_back_and_its_node_is_named(described, body, trouble):
    plain = described.run(graphs.wan(sampler=sampler(seed=1)))["out"]["seen"][0]
    assert described.run(overridden(body))["out"]["seen"][0]["digest"] == plain["digest"]
    summary = only(described, "override-failed")["summary"]
    assert summary.startswith(f"The attention that TestScript sets failed, as {trouble}")


def test_with_triton_an_overrides_nan_is_mended_without_waiting(described):
    start(described, "pack.module('kernels.backends.own').Triton()")
    graph = overridden("return q * float('nan')") | {"model": ("TestWan", {"dtype": "float16"})}
    assert described.run(graph)["out"]["seen"][0]["finite"]
    assert "it made a NaN" in only(described, "override-failed")["summary"]
    assert {call["backend"] for call in described.report()["calls"]} == {"patch"}


def test_an_override_may_change_the_picture(described):
    plain = described.run(graphs.wan(sampler=sampler(seed=1)))["out"]["seen"][0]
    assert described.run(overridden("return q"))["out"]["seen"][0]["digest"] != plain["digest"]
    assert described.report()["verdict"]["summary"] == "All clear."


def test_under_precision_exact_a_node_that_wins_is_named_unless_it_is_exact(described):
    start(described, "faulty.Lossy()", precision="exact")
    described.run(overridden("return q"))
    assert "but TestScript comes first" in only(described, "not-exact")["summary"]
    core = ("ModelAttentionBackend", {"model": link("model"), "attention": "pytorch attention"})
    described.run(graphs.wan(core=core, sampler=sampler("core")))
    assert described.report()["verdict"]["summary"] == "All clear."


def test_cores_node_for_comfy_kitchen_gets_the_checked_kernel(described):
    start(described, "faulty.Timed('kitchen', spoil=lambda out, *_: out * 2)")
    plain = described.run(graphs.wan(sampler=sampler(seed=1)))["out"]["seen"][0]
    described.request("/attention_router/clear_demotions", {})
    code = """
    result = value.clone()
    result.set_model_optimized_attention(comfy.ldm.modules.attention.attention_comfy_kitchen_int8)
    """
    graph = graphs.wan(core=script(code, value=link("model")), sampler=sampler("core", seed=1))
    assert described.run(graph)["out"]["seen"][0]["digest"] == plain["digest"]
    report = described.report()
    assert {(call["decided_by"], call["backend"]) for call in report["calls"]} == {
        ("model", "sdpa")
    }
    assert {repair["backend"] for repair in report["repairs"]} == {"kitchen"}


def test_what_an_override_hands_back_is_never_made_sparse(described):
    start(
        described, "faulty.Lossy(), faulty.Timed('sparse', quality='sparse')", sparse_min_tokens=0
    )
    patch = script(OVERRIDE.format("return ours(q, k, v, *args, **kwargs)"), value=link("model"))
    described.run(
        graphs.wan(patch=patch, pick=select(link("patch"), "sparse"), sampler=sampler("pick"))
    )
    reasons = {call["reasons"][0] for call in described.report()["calls"]}
    assert reasons == {"sparse: another attention node decides what is skipped"}


def test_a_selector_under_cores_node_says_that_it_lost(described):
    core = ("ModelAttentionBackend", {"model": link("model"), "attention": "pytorch attention"})
    described.run(graphs.wan(core=core, pick=select(link("core"), "sage"), sampler=sampler("pick")))
    assert "overrides the selector" in only(described, "selector-lost")["summary"]
    calls = described.report()["calls"]
    assert {(call["requested"], call["lost"]) for call in calls} == {("comfy", "selector pick")}


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("import flash_attn", "no_flash"),
        ("raise ImportError('FlashAttention2 has been toggled on')", "no_flash"),
        ("assert 0, 'SM89 kernel is not available'", "sage_build"),
        ("import triton; triton.compile(None)", "triton"),
        ("import sageattention as s; s.sageattn(1, 2, 3)", "library"),
        (
            "x = torch.ones(1, 2, 8, 8); F.scaled_dot_product_attention(x, x[..., :4], x)",
            "bad_call",
        ),
    ],
)
def test_a_failed_node_gets_its_pack_cause_and_fix(described, code, cause):
    with pytest.raises(PromptFailed):
        described.run({"node": script(code), "out": graphs.inspect("node")})
    finding = only(described, "node-failed")
    option = say("pack_option.not_found")
    fix = option if cause == "library" else say(f"failure.{cause}.fix", option=option)
    because = say(f"failure.{cause}")
    summary = say("failure.explained", node="TestScript", pack="comfy_nodes", cause=because)
    assert (finding["summary"], finding["fix"]) == (str(summary), str(fix))
    assert finding["severity"] == "error"


def test_a_part_that_the_flash_shim_lacks_is_not_answered_with_the_shim(described):
    code = """
from support import pack
imports = pack.module("runtime.patches.flash_import")
"""
    try:
        with pytest.raises(PromptFailed):
            node = script(f"{code}imports.provide(); import flash_attn.no_such_part")
            described.run({"node": node, "out": graphs.inspect("node")})
        assert str(say("failure.beyond_shim")) in only(described, "node-failed")["summary"]
    finally:
        described.run_code(f"{code}imports.current().patches.undo()")


def test_the_fix_names_the_option_that_chose_flash_attn(described):
    loader = ("TestText", {"text": "", "attention_mode": "flash_attn_2"})
    graph = {"load": loader, "node": script("import flash_attn", value=link("load"))}
    with pytest.raises(PromptFailed):
        described.run(graph | {"out": graphs.inspect("node")})
    option = say("pack_option.turn_off", name="attention_mode", node="TestText")
    assert only(described, "node-failed")["fix"].startswith(str(option))


def test_another_failure_is_not_blamed_on_attention_and_a_good_run_clears_it(described):
    with pytest.raises(PromptFailed):
        described.run({"node": script("open('/no such file')"), "out": graphs.inspect("node")})
    assert only(described, "node-failed")["severity"] == "info"
    assert described.report()["verdict"]["severity"] == "error"
    assert "no such file" not in str(described.report())
    described.run(graphs.wan())
    assert described.report()["verdict"]["summary"] == "All clear."


def test_a_selector_that_stops_the_run_is_a_problem(described):
    graph = graphs.wan(pick=select(link("model"), "flash", "error"), sampler=sampler("pick"))
    with pytest.raises(PromptFailed):
        described.run(graph)
    assert only(described, "node-failed")["summary"].startswith("A selector stopped KSampler")


def test_a_selector_that_refuses_its_inputs_says_which(described):
    pick = select(link("model"), "auto", start_percent=0.8, end_percent=0.2)
    with pytest.raises(PromptFailed):
        described.run(graphs.wan(pick=pick, sampler=sampler("pick")))
    finding, (selector,) = only(described, "node-failed"), described.report()["selectors"]
    assert finding["severity"] == selector["severity"] == "error"
    assert "start_percent" in finding["summary"] and selector["findings"] == [finding["id"]]


@pytest.mark.parametrize(
    ("backend", "inputs", "why", "kind"),
    [
        ("sage", {"start_percent": 0.5, "end_percent": 0.5}, "range", "selector-idle"),
        ("auto", {"start_percent": 0.5, "end_percent": 0.5}, "range", None),
        ("flash", {}, "flash could not be used here: there is no such backend", "selector-idle"),
    ],
)
def test_a_selector_says_why_its_backend_did_not_run(described, backend, inputs, why, kind):
    pick = select(link("model"), backend, **inputs)
    described.run(graphs.wan(pick=pick, sampler=sampler("pick")))
    report = described.report()
    assert why in report["selectors"][0]["why"]
    assert report["selectors"][0]["severity"] == (kind and "warning")
    warnings = [each["kind"] for each in report["findings"] if each["severity"] == "warning"]
    assert warnings == ([kind] if kind else [])


@pytest.mark.parametrize(
    ("before", "after"), [({}, {"precision": "exact"}), ({"guards": False}, {"guards": True})]
)
def test_a_cached_result_is_judged_by_the_settings_that_made_it(described, before, after):
    start(described, "faulty.Lossy()", sage_min_tokens=0, **before)
    graph = graphs.wan(pick=select(link("model"), "auto"), sampler=sampler("pick"))
    described.run(graph)
    assert "sage" in {call["backend"] for call in described.report()["calls"]}
    described.request("/attention_router/settings", after)
    for again in (graph, {"report": ("AttentionDiagnostics", {})}):
        described.run(again)
        found = described.report()["findings"]
        assert [x["id"] for x in found if x["severity"] != "info"] == ["earlier-settings:sampler"]


def test_nodes_with_one_title_are_told_apart_and_keep_their_places(described):
    graph = graphs.wan(own=script(UNSEEN, value=link("model")), c=sampler("own"))
    described.run(graph | {"out": graphs.inspect("c"), "sampler": graphs.inspect("c")})
    graph |= {"b": sampler(latent="c"), "sampler": sampler(latent="b")}
    for _ in range(2):  # the second time, only the last is not cached
        described.run(graph | {"sampler": sampler(latent="b")})
        assert [x["title"] for x in described.report()["nodes"]] == [
            "KSampler #b",
            "KSampler #sampler",
        ]
        assert only(described, "unseen")["summary"].startswith("KSampler #c ")


def test_the_node_that_first_made_a_nan_is_named_also_when_it_is_cached(described):
    graph = graphs.wan(spoil=script(SPOIL, value=link("latent")), sampler=sampler(latent="spoil"))
    described.run(graph)
    summary = only(described, "non-finite-output")["summary"]
    what, cause = say("nan.latent"), say("nan.no_attention")
    assert summary == str(say("nan.first", node="TestScript", what=what, cause=cause))
    described.run(graph | {"sampler": sampler(latent="spoil")})
    assert only(described, "non-finite-output")["summary"] == summary


def test_one_black_frame_of_a_long_video_is_found(described):
    code = "result = torch.zeros(40, 256, 256, 3); result[33] = float('nan')"
    described.run({"video": script(code), "out": graphs.inspect("video")})
    assert "first to make an image" in only(described, "non-finite-output")["summary"]


def test_whether_attention_made_the_nan(described):
    def cause(**nodes):
        model = ("TestWan", {"dead_channel": True})
        described.run(graphs.wan(pick=select(link("model"), "sage")) | {"model": model, **nodes})
        return only(described, "non-finite-output")["summary"].partition("noise. ")[2]

    text = script("result = [[value[0][0] * float('nan'), value[0][1]]]", value=link("good"))
    spoilt = {"good": ("TestConditioning", {}), "text": text}
    assert cause(**spoilt, sampler=sampler("pick")) == str(say("nan.inputs"))
    assert cause(**spoilt) == str(say("nan.checked"))
    start(described, "faulty.DividesByChannelPeak()", guards=False)
    assert cause(sampler=sampler("pick")) == (
        "Attention may be the cause: nothing checked sage, with the guards off."
    )


def test_a_nan_from_a_call_that_passed_through_is_traced_to_it(described):
    code = """
from support import libraries
with libraries.standing_in():
    import sageattention
    sageattention.core.FAULT.append("nan")
    x = torch.ones(1, 2, 8, 64).half()
    result = {"samples": sageattention.sageattn(x, x, x, return_lse=True)[0]}
"""
    described.run({"node": script(code), "out": graphs.inspect("node")})
    assert "the likely cause: sageattn, called" in only(described, "non-finite-output")["summary"]


def test_a_model_whose_attention_never_reaches_the_router_is_named(described):
    described.run(graphs.wan(own=script(UNSEEN, value=link("model")), sampler=sampler("own")))
    assert "KSampler sampled a model whose" in only(described, "unseen")["summary"]
