"""A faulty backend inside a real KSampler, steps, and cancel."""

import asyncio

import pytest
import torch
from support import graphs
from support.graphs import link, sampler, script, select

aiohttp = pytest.importorskip("aiohttp")
ENLIST = """
from support import described, faulty
described.start([faulty.{}()]).settings_file.save({{"never_slower": False, "guards": True}})
"""


def enlist(comfy, kernel):
    comfy.run_code(ENLIST.format(kernel))


def sample(comfy, backend, seed, steps=2, model=None, **options):
    nodes = {
        "pick": select(link("model"), backend, **options),
        "sampler": sampler("pick", seed, steps),
    }
    return comfy.run(graphs.wan(model=model, **nodes))["out"]["seen"][0]


def counts(comfy):
    totals = {}
    for call in comfy.report()["calls"]:
        totals[call["backend"]] = totals.get(call["backend"], 0) + call["count"]
    return totals


def test_a_nan_from_a_channel_of_zeros_never_reaches_the_latent(described):
    enlist(described, "DividesByChannelPeak")
    exact = sample(described, "sdpa", 1, model={"dead_channel": True})
    guarded = sample(described, "sage", 1, model={"dead_channel": True})
    (demotion,) = described.report()["demotions"]
    assert guarded["finite"] and "NaN" in demotion["reason"]
    assert demotion["layers"] == ["blocks.1.self_attn"] and counts(described) == {
        "sage": 6,
        "sdpa": 2,
    }
    torch.testing.assert_close(guarded["sample"], exact["sample"], atol=0.1, rtol=0.05)
    assert (
        described.request("/attention_router/clear_demotions", {})[1]["content"]["demotions"] == []
    )


def test_a_build_that_aborts_never_runs_and_comfyui_lives(described):
    enlist(described, "Aborts")
    assert sample(described, "sage", 2)["finite"] and counts(described) == {"sdpa": 8}
    assert "failed its self-test" in described.report()["calls"][0]["reasons"][0]


def test_pixels_are_the_same_whether_or_not_the_verdict_was_cached(described):
    enlist(described, "Lossy")
    first = sample(described, "sage", 3)
    assert counts(described) == {"sage": 8}
    again = sample(described, "sage", 3, on_unsupported="error")
    assert first["digest"] == again["digest"] != sample(described, "sdpa", 3)["digest"]


def test_steps_outside_the_window_are_exact(described):
    enlist(described, "Lossy")
    sample(
        described, "sage", 4, steps=10, start_percent=0.2, end_percent=0.9, on_unsupported="error"
    )
    assert counts(described) == {"sdpa": 3 * 4, "sage": 7 * 4}


def test_calls_that_the_model_or_the_host_wants_exact_stay_exact(described):
    enlist(described, "Lossy")
    code = """
import comfy.ldm.wan.model as wan
x = torch.randn(1, 1024, 128, dtype=torch.bfloat16)
exact = torch._C._nn.scaled_dot_product_attention(x[None], x[None], x[None])[0]
outputs = [
    wan.optimized_attention(x, x, x, 1),
    wan.optimized_attention(x, x, x, 1, low_precision_attention=False),
    wan.optimized_attention(x, x, x, 1, attn_precision=torch.float32),
    comfy.ops.scaled_dot_product_attention(x[None], x[None], x[None])[0],
]
result = [torch.equal(out, exact) for out in outputs]
"""
    seen = described.run({"code": script(code), "out": graphs.inspect("code")})["out"]["seen"][0]
    assert seen["value"] == [False, True, True, True]


def test_a_vae_that_calls_the_models_function_stays_exact(described):
    enlist(described, "Lossy")
    code = """
from comfy.ldm.minimax import vae
from support import calls
layer = vae.Attention(2, 64, operations=torch.nn).half()
layer(torch.randn(1, 1797, 128).half())
result = [(row["backend"], list(map(str, row["reasons"]))) for row in calls.rows()]
"""
    assert described.evaluate(code) == [["sdpa", ["sage: text encoders and VAEs stay exact"]]]


def test_a_wait_for_a_self_test_is_shown_on_the_node_and_can_be_cancelled(described):
    enlist(described, "Hangs")
    limit = 'from support import pack; pack.module("runtime.guards.self_test_cache").TIME_LIMIT = 8'
    described.run_code(limit)
    graph = graphs.wan(pick=select(link("model"), "sage"), sampler=sampler("pick"))

    async def queue_and_listen():
        async with (
            aiohttp.ClientSession() as session,
            session.ws_connect(f"{described.url}/ws?clientId=tests") as socket,
        ):
            prompt = described.queue(graph)
            async for message in socket:
                if message.json()["type"] == "attention_router.wait":
                    return prompt, message.json()["data"]

    prompt, shown = asyncio.run(asyncio.wait_for(queue_and_listen(), 60))
    assert (shown["prompt_id"], shown["node_id"]) == (prompt, "sampler")
    assert shown["text"]["words"]["en"] == "Self-testing sage (once for this install)"
    described.request("/interrupt", {})
    described.wait(prompt)
    assert described.events["execution_interrupted"]["node_id"] == "sampler"
    assert described.report()["demotions"] == []


def test_a_kernel_is_told_its_node_layer_and_step(described):
    enlist(described, "Lossy")
    sample(described, "sage", 5, steps=3)
    code = """
from support import calls
node, layer, step, *_ = calls.router().kernels["sage"].context
result = [node, layer.name, step.index, step.count]
"""
    seen = described.run({"code": script(code), "out": graphs.inspect("code")})["out"]["seen"][0]
    assert seen["value"] == ["sampler", "blocks.1.cross_attn", 2, 3]
