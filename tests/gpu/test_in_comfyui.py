"""A real ComfyUI with no launch flag, on the GPU."""

import pytest
import torch
from attention_router.kernels.backends import own
from support import graphs, server, skips
from support.graphs import advanced, link, sampler, select


@pytest.fixture(scope="module")
def comfy(has_gpu, tmp_path_factory):
    checkouts = server.with_text_generate()
    if not checkouts:
        pytest.skip(skips.NO_HOST)
    with server.Server(
        checkouts[-1], tmp_path_factory.mktemp("comfy"), ["--disable-dynamic-vram"]
    ) as running:
        running.request(
            "/attention_router/settings", {"never_slower": False, "sparse_min_tokens": 4096}
        )
        yield running


def sample(comfy, backend=None, **model):
    nodes = {"sampler": sampler("pick" if backend else "model", seed=1)}
    if backend:
        nodes["pick"] = select(link("model"), backend)
    return comfy.run(graphs.wan(512, 512, 5, model, **nodes))["out"]["seen"][0]


def test_wan_runs_on_sage_with_cudnn_out_of_the_list(sage, comfy):
    assert sample(comfy)["finite"]
    report = comfy.report()
    assert 0 < report["vram"]["nodes"][0]["peak"] < report["vram"]["total"]
    assert [(call["kv_len"], call["backend"]) for call in report["calls"]] == [
        (2048, "sage"),
        (16, "sdpa"),
    ]
    assert report["cudnn"] == {
        "enabled": False,
        "priority_list": ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "MATH"],
    }


def test_a_channel_of_zeros_gives_no_black_image(sage, comfy):
    exact, guarded = (sample(comfy, backend, dead_channel=True) for backend in ("sdpa", "sage"))
    assert guarded["finite"] and guarded["digest"] != exact["digest"]
    torch.testing.assert_close(guarded["sample"], exact["sample"], atol=0.15, rtol=0.05)


def test_flux_under_two_samplers_opens_dense_protects_its_text_and_repeats(working, comfy):
    working("sparse")
    graph = graphs.wan(
        pick=select(link("model"), "sparse", keep=0.3, dense_percent=0.25),
        high=advanced(4, 0, 2, "latent"),
        sampler=advanced(4, 2, 10000, "high"),
    )
    graph["model"] = "TestFlux", {"hidden": 256, "double": 1, "single": 1}
    graph["latent"] = "EmptySD3LatentImage", {"width": 1024, "height": 1024, "batch_size": 1}
    first, report = comfy.run(graph)["out"]["seen"][0], comfy.report()
    layers = [(x["node_id"], x["sparse_calls"], x["protected"]) for x in report["sparse_layers"]]
    assert layers == [("high", 1, {"text": 16})] * 2 + [("sampler", 2, {"text": 16})] * 2
    graph["high"][1]["end_at_step"] = 3  # so that ComfyUI's cache does not answer the next
    comfy.run(graph)
    graph["high"][1]["end_at_step"] = 2
    assert first["finite"] and comfy.run(graph)["out"]["seen"][0]["digest"] == first["digest"]
    assert len(comfy.report()["sparse_layers"]) == 4


def test_text_generate_stays_exact_under_auto_and_follows_its_selector(comfy):
    seen = comfy.run(graphs.with_decoding_shortcuts(graphs.text_generate()))["out"]["seen"][0]
    assert seen["value"] == [10] * torch.backends.cuda.is_flash_attention_available()
    assert {call["backend"] for call in comfy.report()["calls"]} == {"sdpa"}
    comfy.run(graphs.text_generate("pick", pick=select(link("clip"), "triton")))
    for call in comfy.report()["calls"]:
        is_taken = own.can_compile() or call["dtype"] != "float32"
        assert call["backend"] == ("triton" if is_taken else "sdpa")
    assert comfy.report()["calls"]


def test_optimized_attention_compiles_whole_and_still_reaches_sage(sage, comfy):
    code = """
    import comfy.ldm.wan.model as wan
    x = torch.randn(1, 2048, 256, device="cuda", dtype=torch.float16)
    attend = lambda x: wan.optimized_attention(x, x, x, 2, transformer_options={})
    result = torch.equal(torch.compile(attend, backend="aot_eager", fullgraph=True)(x), attend(x))
    """
    outputs = comfy.run({"code": graphs.script(code), "out": graphs.inspect("code")})
    assert outputs["out"]["seen"][0]["value"] is True
    assert [(call["backend"], call["count"]) for call in comfy.report()["calls"]] == [("sage", 2)]


def test_the_benchmark_node_times_the_shapes_that_ran(sage, comfy):
    outputs = comfy.run(
        graphs.wan(512, 512, 5, out=("AttentionBenchmark", {"after": link("sampler")}))
    )
    shapes = outputs["out"]["attention_router"][0]["content"]["shapes"]
    assert {"sdpa", "sage", "triton", "fastest"} <= {
        r["backend"] for r in shapes[0]["results"] if r["ms"]
    }


def test_with_kitchens_flag_the_peak_memory_is_no_more_than_stocks(working, comfy):
    working("kitchen")
    code = """
    import attention_router, comfy.ldm.modules.attention as attention, comfy.ldm.wan.model as wan
    def peak(attend):
        before = torch.cuda.memory_allocated()
        make = lambda: torch.randn(1, 16384, 40 * 128, device="cuda", dtype=torch.bfloat16)
        held = [attention.AttentionTensorContainer(make()) for _ in range(3)]
        torch.cuda.reset_peak_memory_stats()
        attend(*held, 40)
        return torch.cuda.max_memory_allocated() - before
    with attention_router.use("kitchen", "error"):
        result = peak(wan.optimized_attention) / peak(attention.attention_comfy_kitchen_int8)
    """
    outputs = comfy.run({"code": graphs.script(code), "out": graphs.inspect("code")})
    assert outputs["out"]["seen"][0]["value"] <= 1.01
