"""Kinds of token, the dense opening and core's sparse node, in a real ComfyUI."""

import pytest
from support import graphs
from support.graphs import advanced, link, sampler, script, select

TEXT = ["text", 0, 7]
# What Model Sparse Attention leaves in a model, from a file of its name.
CORES_NODE = """
source = '''
def override(func, *args, **kwargs):
    return func(*args, **kwargs)
def block_patch(args, extra):
    return extra["original_block"](args)
'''
made = {}
exec(compile(source, "comfy_extras/nodes_sparse_attention.py", "exec"), made)
result = value.clone()
options = result.model_options["transformer_options"]
options["optimized_attention_override"] = made["override"]
"""


def spans(comfy, arguments, before=""):
    code = f"from support.joint_models import *\n{before}\nresult = spans({arguments})"
    return comfy.evaluate(code)


@pytest.fixture(autouse=True)
def spied_on(request):
    comfy = request.getfixturevalue("comfy" if "comfy" in request.fixturenames else "described")
    comfy.run_code("from support import joint_models; joint_models.start()")
    yield
    comfy.run_code("from support import joint_models; joint_models.stop()")


def test_the_text_and_references_of_flux_and_qwen_image(comfy):
    assert spans(comfy, "flux()") == [[[TEXT]] * 2] * 2
    both = [TEXT, ["reference", 27, 37]]
    two = "ref_latents=[noise(1, 4, 4, 4), noise(1, 4, 3, 6)]"
    assert spans(comfy, f"flux(), {two}") == [[both] * 2] * 2
    one = "ref_latents=[noise(1, 16, 1, 4, 10)]"
    assert spans(comfy, f"qwen(), {one}") == [[both] * 2] * 2


def test_qwen_image_21s_references_lie_inside_its_text(described):
    assert spans(described, "qwen_21()") == [[[], [TEXT]]]
    two = "ref_latents=[noise(1, 64, 2, 3), noise(1, 64, 2, 2)], image_slots=[3]"
    keys = [["text", 0, 3], ["reference", 3, 9], ["text", 9, 13], ["reference", 13, 17]]
    of_references = [[[["reference", 0, 6]], keys[:2]], [[["reference", 0, 4]], keys]]
    assert spans(described, f"qwen_21(), {two}") == [*of_references, [[], keys]]


@pytest.mark.parametrize(
    ("model", "is_unknown"),
    [("flux()", False), ("wan()", False), ("unknown()", True)],
)
def test_a_joint_model_that_is_not_known_is_reported(described, model, is_unknown):
    described.run_code(f"from support.joint_models import *\nspans({model})")
    found = [x["severity"] for x in described.report()["findings"] if "unknown-model" in x["id"]]
    assert found == (["warning"] if is_unknown else [])


def test_hunyuans_two_texts_and_its_reference_on_either_side(comfy):
    more = "txt_byt5=noise(1, 3, 1472), ref_latent=noise(1, 4, 1, 4, 10)"
    expected = [["text", 0, 10], ["reference", 10, 20]]
    if "flipped_img_txt" in (comfy.checkout / "comfy/ldm/flux/layers.py").read_text("utf-8"):
        expected = [["reference", 0, 10], ["text", 30, 40]]
    assert spans(comfy, f"hunyuan(), {more}") == [[expected] * 2] * 2


def test_key_spans_follow_where_hunyuans_padding_is_dropped(described):
    more = (
        "attention_mask=torch.tensor([[1, 1, 1, 1, 0, 0, 0]]), guiding_frame_index=torch.zeros(1)"
    )
    queries, keys = [TEXT, ["reference", 7, 17]], [["text", 0, 4], ["reference", 4, 14]]
    assert spans(described, f"hunyuan(), {more}") == [[queries, keys]] * 2
    first = "attention_mask=torch.tensor([[0, 0, 1, 1, 1, 1, 1]])"
    assert spans(described, f"hunyuan(), {first}") == [[[TEXT], [["text", 0, 5]]]] * 2


def test_h3s_text_reference_and_sound_by_its_payload_or_its_published_layout(described):
    expected = [[[TEXT, ["reference", 7, 11], ["audio", 11, 17]]] * 2] * 2
    assert spans(described, "h3()") == expected
    take = "made = h3(); said = {'minimax_h3_layout': made[2]['minimax_payload'].pop('layout')}"
    assert spans(described, "made, transformer_options=said", take) == expected
    assert spans(described, "made", take) == [[[], []]] * 2
    report = described.report()
    assert {str(layer["protected"]) for layer in report["sparse_layers"]} == {"{}"}


def test_references_that_fluxs_kv_cache_keeps_are_keys_alone(described):
    before = """
from comfy_extras.nodes_flux import KV_Attn_Input
made, cache = flux(), KV_Attn_Input()
given = {"ref_latents": [noise(1, 4, 4, 4)]}
spans(made, **given, transformer_options={"patches": {"attn1_patch": [cache]}})
drop = lambda inputs: inputs | {"img": inputs["img"][:, :-4]}
given["transformer_options"] = {"patches": {"attn1_patch": [cache], "post_input": [drop]}}
"""
    assert (
        spans(described, "made, **given", before) == [[[TEXT], [TEXT, ["reference", 27, 31]]]] * 2
    )


@pytest.mark.slow
def test_a_compiled_model_keeps_its_spans_and_what_its_override_hands_back_stays_dense(described):
    given = "flux(), compiled=True, ref_latents=[noise(1, 4, 4, 4)]"
    assert spans(described, given) == [[[TEXT, ["reference", 27, 31]]] * 2] * 2
    back = "options = {'optimized_attention_override': lambda ours, *a, **k: ours(*a, **k)}"
    assert spans(described, f"{given}, transformer_options=options", back) == []
    assert {call["backend"] for call in described.report()["calls"]} == {"sage"}


def test_the_report_and_the_selector_name_the_protected_tokens(described):
    graph = graphs.wan(pick=select(link("model"), "sparse"), sampler=sampler("pick"))
    graph["model"] = "TestFlux", {"hidden": 128, "double": 1, "single": 1}
    graph["latent"] = "EmptySD3LatentImage", {"width": 256, "height": 256, "batch_size": 1}
    described.run(graph)
    report = described.report()
    assert [layer["protected"] for layer in report["sparse_layers"]] == [{"text": 16}] * 2
    assert report["selectors"][0]["summary"].endswith("Never skipped: the prompt.")


def dense_steps(comfy):
    """By node. The model makes four calls a step."""
    early = {}
    for call in comfy.report()["calls"]:
        steps = call["count"] // 2 if call["backend"] != "sparse" else 0
        early[call["node_id"]] = early.get(call["node_id"], 0) + steps / 2
    return early


@pytest.mark.parametrize(
    ("steps", "split", "share", "expected"),
    [(4, 2, 0.2, (1, 0)), (15, 5, 0.2, (3, 0)), (8, 2, 0.5, (2, 2))],
)
def test_the_dense_opening_is_a_share_of_both_samplers_steps(
    described, steps, split, share, expected
):
    graph = graphs.wan(
        pick=select(link("model"), "sparse", dense_percent=share),
        high=advanced(steps, 0, split, "latent"),
        sampler=advanced(steps, split, 10000, "high"),
    )
    described.run(graph)
    assert dense_steps(described) == dict(zip(("high", "sampler"), expected, strict=True))


def test_one_sampler_goes_by_its_steps_on_any_schedule_and_by_its_noise_if_partial(described):
    for changes, expected in (({"scheduler": "karras"}, 2), ({"denoise": 0.5}, 0)):
        kind, inputs = sampler("pick", steps=10)
        pick = select(link("model"), "sparse", dense_percent=0.2)
        described.run(graphs.wan(pick=pick, sampler=(kind, inputs | changes)))
        assert dense_steps(described) == {"sampler": expected}


@pytest.mark.parametrize(
    ("share", "keep", "told"), [(0.2, 0, ["warning"]), (0, 0, ["info"]), (0, 0.5, [])]
)
def test_a_node_that_shows_no_steps_is_told_that_it_had_no_opening(described, share, keep, told):
    code = "from support import calls; calls.run(calls.make(64))"
    pick = select(link("text"), "sparse", dense_percent=share, keep=keep)
    graph = {"text": ("TestText", {"text": ""}), "pick": pick, "out": graphs.inspect("run")}
    described.run(graph | {"run": script(code, value=link("pick"))})
    report = described.report()
    assert [call["backend"] for call in report["calls"]] == ["sparse"]
    assert [x["severity"] for x in report["findings"] if x["id"] == "sparse:no-steps:run"] == told


@pytest.mark.parametrize(
    "way_past",
    [
        "",
        "options['chunked_attention_override'] = made['override']",
        "result.set_model_patch_replace(made['block_patch'], 'dit', 'double_block', 0)",
    ],
)
def test_cores_sparse_node_keeps_its_dense_calls_and_is_reported_where_it_runs_past_us(
    described, way_past
):
    core, pick = script(CORES_NODE + way_past, value=link("model")), select(link("core"), "sparse")
    described.run(graphs.wan(core=core, pick=pick, sampler=sampler("pick", steps=3)))
    report = described.report()
    assert {call["backend"] for call in report["calls"]} == {"sage"}
    assert ("unseen:sampler:core-sparse" in report["run"]["findings"]) == bool(way_past)
