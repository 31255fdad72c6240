"""Other nodes that patch a model's attention, in a real ComfyUI."""

import pytest
from support import graphs
from support.graphs import link, sampler, script
from support.server import PromptFailed

PATCH = """
import types
result, blocks = value.clone(), value.model.diffusion_model.blocks
def forward({parameters}):
    {body}
layer = blocks[0]{layer}
result.add_object_patch("diffusion_model.blocks.0{layer}.forward", types.MethodType(forward, layer))
result.add_object_patch("diffusion_model.blocks.1.self_attn.q.forward", blocks[1].self_attn.q.forward)
"""  # noqa: E501
AS_IT_WAS = "return type(self).forward(self, *args, **kwargs)"
OVERRIDE = """
from comfy.ldm.modules.attention import attention_pytorch
def override(ours, q, k, *args, **kwargs):
    return (attention_pytorch if {takes} else ours)(q, k, *args, **kwargs)
result = value.clone()
result.model_options["transformer_options"]["optimized_attention_override"] = override
"""
FAILING_FFN = """
def forward(x):
    raise {}
result = value.clone()
result.add_object_patch("diffusion_model.blocks.0.ffn.forward", forward)
"""
FULL = "torch.cuda.OutOfMemoryError('CUDA out of memory')"
BYPASS = "Bypass TestScript"


@pytest.fixture(autouse=True)
def on_gpu(described):
    described.run_code("from support import described; described.start([])")


def patch(body=AS_IT_WAS, parameters="self, *args, **kwargs", layer=".self_attn"):
    return PATCH.format(body=body, parameters=parameters, layer=layer)


def chained(*codes):
    nodes, source = {}, "model"
    for number, code in enumerate(codes):
        nodes[f"p{number}"], source = script(code, value=link(source)), f"p{number}"
    return graphs.wan(**nodes, sampler=sampler(source))


def found(comfy, kind):
    return [each for each in comfy.report()["findings"] if each["kind"] == kind]


def failure(comfy, graph):
    with pytest.raises(PromptFailed):
        comfy.run(graph)
    return found(comfy, "node-failed")[0]


@pytest.mark.parametrize(
    ("code", "says"),
    [
        (patch(parameters="self, x, freqs"), "written for another version"),
        (patch(parameters="self, x", layer=""), "written for another version"),
        (patch("return self.renamed"), "its code raised the error"),
        (patch("raise ValueError('sk-123')"), "code raised the error"),
        (patch("assert 0, 'SM89 kernel is not available'"), "not made for this GPU"),
        (
            patch("F.scaled_dot_product_attention(args[0], args[0][..., :3], args[0])"),
            "does not fit together",
        ),
    ],
    ids=["a new keyword", "on a block", "a lost name", "its own error", "Sage's", "a bad call"],
)
def test_a_patch_that_raises_is_named_also_when_its_node_is_cached(described, code, says):
    graph = chained(code)
    for _ in range(2):
        finding = failure(described, graph)
        assert finding["summary"].startswith("KSampler failed in TestScript: ")
        assert says in finding["summary"] and finding["fix"].startswith(BYPASS)
    assert finding["severity"] == "error" and "sk-123" not in str(finding)


def test_a_patch_is_found_behind_a_guider(described):
    graph = chained(patch("return self.renamed"))
    graph["guider"] = "BasicGuider", {"model": link("p0"), "conditioning": link("text")}
    code = "value.sample(x := torch.zeros(1, 16, 2, 8, 8), x, comfy.samplers.sampler_object('euler'), torch.tensor([1.0, 0.0]))"  # noqa: E501
    graph["sampler"] = script(code, value=link("guider"))
    assert failure(described, graph)["fix"].startswith(f"{BYPASS} #p0")


@pytest.mark.parametrize("layer", ["", ".self_attn"])
def test_an_error_in_another_layer_is_not_laid_on_a_patch_even_one_that_called_it(described, layer):
    finding = failure(described, chained(patch(layer=layer), FAILING_FFN.format("ValueError")))
    assert "Nothing in its error points to" in finding["summary"] and not finding["fix"]


def test_out_of_memory_elsewhere_offers_to_bypass_an_attention_node_and_no_other(described):
    full = FAILING_FFN.format(FULL)
    finding = failure(described, chained(OVERRIDE.format(takes=False), full))
    assert "#p0 may be the cause" in finding["summary"] and finding["fix"].count(BYPASS) == 1
    finding = failure(described, chained(full))
    assert "would not help" in finding["summary"] and BYPASS not in finding["fix"]


@pytest.mark.parametrize(
    ("code", "says"),
    [
        (
            OVERRIDE.format(takes="q.shape == k.shape"),
            "4 of the 8 times that attention ran, and used patch",
        ),
        (OVERRIDE.format(takes=False), "none of the 8 times that attention was seen to run: sdpa"),
        (patch(), "code of its own"),
    ],
    ids=["takes some", "takes none", "replaces a layer"],
)
def test_the_report_says_what_a_patch_did(described, code, says):
    described.run(chained(code))
    (finding,) = found(described, "attention-node")
    assert says in finding["summary"] and finding["severity"] == "info"
    assert "comfy" not in [each["backend"] for each in described.report()["shares"]]


def test_a_patch_that_makes_nan_out_of_the_routers_sight_is_named(described):
    described.run(chained(patch("return args[0] * float('nan')")))
    (finding,) = found(described, "non-finite-output")
    assert "may be the cause" in finding["summary"] and finding["fix"].startswith(BYPASS)


def test_comfy_kitchens_sparse_kernel_is_seen_to_run(described):
    code = """
    import comfy_kitchen
    from support import calls
    comfy_kitchen.sol_attn_chunked = lambda: None  # it came after this release
    calls.api.current().hooks.recheck()
    try:
        comfy_kitchen.sol_attn_chunked()
    finally:
        del comfy_kitchen.sol_attn_chunked
    """
    described.run_code(code)
    assert "ran comfy-kitchen's sparse kernel" in found(described, "unseen")[0]["summary"]


@pytest.mark.parametrize(
    ("call", "says"),
    [
        ("quick_attn(1)", "own attention code raised"),
        ("quick_attn(1, mask=None)", "arguments that it does not take"),
        ("(lambda: 1 / 0)()", "Nothing in its error points to"),
    ],
)
def test_a_packs_attention_that_no_node_put_on_a_model_is_named_by_its_pack(described, call, says):
    code = f"def quick_attn(q):\n    return torch.ones(2) @ torch.ones(3)\n{call}"
    finding = failure(described, {"node": script(code), "out": graphs.inspect("node")})
    assert says in finding["summary"]


def test_an_attention_node_that_fails_itself_is_to_be_bypassed(described):
    graph = graphs.wan(core=("ModelAttentionBackend", {"model": link("wrong")}))
    graph["core"][1]["attention"] = "pytorch attention"
    graph |= {"wrong": script("result = 1"), "sampler": sampler("core")}
    assert failure(described, graph)["fix"].startswith("Bypass Model")
