"""The selector in a real ComfyUI, and what each kind of link governs."""

import pytest
from support import graphs
from support.graphs import link, sampler, script, select
from support.server import PromptFailed

CALL_SDPA = "x = torch.ones(1, 2, 8, 16); F.scaled_dot_product_attention(x, x, x)"


def requested(comfy):
    found = {}
    for call in comfy.report()["calls"]:
        found.setdefault(call["node_id"], set()).add(call["requested"])
    return found


def selected(backend="sdpa", **options):
    return graphs.wan(pick=select(link("model"), backend, **options), sampler=sampler("pick"))


def test_each_call_is_recorded_once_under_its_node_and_selector(comfy):
    comfy.run(selected())
    calls = comfy.report()["calls"]
    assert {(c["node_id"], c["node_type"], c["backend"], c["decided_by"]) for c in calls} == {
        ("sampler", "KSampler", "sdpa", "selector pick")
    }
    assert sorted((c["q_len"], c["kv_len"], c["count"]) for c in calls) == [
        (32, 16, 4),
        (32, 32, 4),
    ]


def test_choice_holds_when_cached_and_ends_with_the_selector(comfy):
    comfy.run(selected())
    comfy.run(selected())
    assert "pick" in comfy.events["execution_cached"]["nodes"]
    assert requested(comfy) == {"sampler": {"sdpa"}}
    comfy.run(graphs.wan())
    assert requested(comfy) == {"sampler": {"auto"}}


def test_an_identical_prompt_reruns_nothing_and_the_report_says_so(comfy):
    graph = {**selected(), "report": graphs.diagnostics("sampler")}
    first = comfy.run(graph)["report"]["attention_router"][0]["content"]
    second = comfy.run(graph)["report"]["attention_router"][0]["content"]
    assert {"pick", "sampler"} <= set(comfy.events["execution_cached"]["nodes"])
    assert ["such as the seed" in str(x["small_print"]) for x in (first, second)] == [False, True]


def test_choice_reaches_neither_siblings_nor_what_takes_the_latent(comfy):
    more = {"sibling": sampler(), "second": sampler(latent="sampler"), "vae": ("TestVae", {})}
    more |= {"out": graphs.inspect("sibling"), "out2": graphs.inspect("second")}
    comfy.run(selected() | more)
    assert requested(comfy) == {"sampler": {"sdpa"}, "sibling": {"auto"}, "second": {"auto"}}


def test_choice_follows_the_model_through_other_nodes_and_the_nearest_wins(comfy):
    graph = graphs.wan(
        far=select(link("model"), "sage"),
        near=select(link("far"), "comfy"),
        shifted=("ModelSamplingSD3", {"model": link("near"), "shift": 3.0}),
        sampler=sampler("shifted"),
    )
    comfy.run(graph)
    assert requested(comfy) == {"sampler": {"comfy"}}


@pytest.mark.parametrize("caller", ["TestScript", "TestExpand"])
def test_a_node_that_calls_torch_itself_is_governed(comfy, caller):
    graph = {
        "dit": ("TestDitSettings", {}),
        "pick": select(link("dit"), "sage"),
        "upscale": (caller, script(CALL_SDPA, value=link("pick"))[1]),
        "out": graphs.inspect("upscale"),
    }
    comfy.run(graph)
    (call,) = comfy.report()["calls"]
    assert (call["requested"], call["backend"], call["count"]) == ("sage", "sdpa", 1)
    assert call["reasons"] == ["sage: device cpu is not an NVIDIA GPU"]


def test_threads_that_a_node_starts_are_governed(comfy):
    code = f"import threading\ndef work(): {CALL_SDPA}\n"
    code += "t = threading.Thread(target=work); t.start(); t.join()"
    graph = {"dit": ("TestDitSettings", {}), "pick": select(link("dit"), "sdpa")}
    comfy.run(graph | {"node": script(code, value=link("pick")), "out": graphs.inspect("node")})
    assert requested(comfy) == {"node": {"sdpa"}}


def test_a_linked_backend_holds_when_cached(comfy):
    for backend in ("sdpa", "comfy", "comfy"):
        comfy.run(selected(link("name")) | {"name": ("TestText", {"text": backend})})
        assert requested(comfy) == {"sampler": {backend}}
    assert "pick" in comfy.events["execution_cached"]["nodes"]


def test_on_unsupported_error_raises_with_the_reasons(comfy):
    with pytest.raises(
        PromptFailed,
        match=r"sage cannot run here.*selector .Attention Backend Select.*cpu is not an NVIDIA GPU",
    ):
        comfy.run(selected("sage", on_unsupported="error"))


def test_a_backward_window_fails_in_the_selector(comfy):
    with pytest.raises(PromptFailed, match=r"start_percent is 0\.8 and end_percent is 0\.2"):
        comfy.run(selected(start_percent=0.8, end_percent=0.2))
    assert comfy.events["execution_error"]["node_id"] == "pick"


def test_a_vae_is_governed_by_its_own_selector(comfy):
    decode = ("VAEDecode", {"samples": link("sampler"), "vae": link("pick")})
    graph = graphs.wan(32, 32, 1, vae=("TestVae", {}), decode=decode, out=graphs.inspect("decode"))
    # On the CPU, ComfyUI's VAEs use SDPA only when told to.
    told = "import comfy.model_management as m; m.ENABLE_PYTORCH_ATTENTION = {}"
    comfy.run({"set": script(told.format(True)), "out": graphs.inspect("set")})
    try:
        comfy.run(graph | {"pick": select(link("vae"), "sdpa")})
    finally:
        found = comfy.report()["calls"]
        comfy.run({"set": script(told.format(False)), "out": graphs.inspect("set")})
    assert [(c["head_dim"], c["requested"]) for c in found if c["node_id"] == "decode"] == [
        (384, "sdpa")
    ]


def test_text_generate_is_governed_and_its_growing_lengths_share_a_row(comfy):
    if not (comfy.checkout / "comfy/text_encoders/qwen3vl.py").exists():
        pytest.skip(f"ComfyUI {comfy.checkout.name} has no Qwen3-VL")
    picture = ("EmptyImage", {"width": 64, "height": 64, "batch_size": 1, "color": 0})
    graph = graphs.text_generate("pick", pick=select(link("clip"), "sdpa"), picture=picture)
    graph["generate"][1]["image"] = link("picture")
    shortcuts = comfy.run(graphs.with_decoding_shortcuts(graph))["out"]["seen"][0]["value"]
    assert shortcuts == [10]
    calls = comfy.report()["calls"]
    assert {(c["node_type"], c["backend"], c["requested"]) for c in calls} == {
        ("TextGenerate", "sdpa", "sdpa")
    }
    seen = [(c["heads"], c["kv_heads"], c["mask"], c["q_len"] == 1, c["count"]) for c in calls]
    assert seen == [
        (16, 16, None, False, 2),
        (32, 8, "additive", False, 2),
        (32, 8, None, True, 10),
    ]


def test_a_linked_switch_takes_its_own_sides_selector_also_when_cached(comfy):
    if not comfy.get("/object_info/ComfySwitchNode"):
        pytest.skip(f"ComfyUI {comfy.checkout.name} has no Switch")
    sides = {"on_true": link("yes"), "on_false": link("no")}
    for taken, expected in ((True, "sdpa"), (True, "sdpa"), (False, "sage"), (True, "sdpa")):
        graph = graphs.wan(
            flag=("TestScript", {"code": f"result = {taken}"}),
            yes=select(link("model"), "sdpa"),
            no=select(link("model"), "sage", "error" if taken else "fallback"),
            either=("ComfySwitchNode", {"switch": link("flag"), **sides}),
            sampler=sampler("either"),
        )
        comfy.run(graph)
        assert requested(comfy) == {"sampler": {expected}}


def test_each_item_of_a_list_of_backends_gets_its_own(comfy):
    for _ in range(2):  # the second time, the selector is cached
        comfy.run(selected(link("names")) | {"names": ("TestList", {"words": "sdpa triton sage"})})
        calls = comfy.report()["calls"]
        assert sorted((c["requested"], c["count"]) for c in calls) == [
            (name, 4) for name in ("sage", "sdpa", "triton") for _ in range(2)
        ]


def test_a_selector_that_an_expansion_returns_holds_also_when_cached(comfy):
    for _ in range(2):
        made = ("TestExpandToSelector", {"model": link("model"), "backend": "sdpa"})
        comfy.run(graphs.wan(made=made, sampler=sampler("made")))
        assert requested(comfy) == {"sampler": {"sdpa"}}
    assert "made" in comfy.events["execution_cached"]["nodes"]


def test_a_linked_percent_that_is_no_number_is_named(comfy):
    with pytest.raises(PromptFailed, match="start_percent is 'abc', but must be a number"):
        comfy.run(selected(start_percent=link("bad")) | {"bad": ("TestText", {"text": "abc"})})
