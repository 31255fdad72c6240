"""Settings that are remembered for a model's file, in a real ComfyUI."""

import json

import pytest
from support import graphs
from support.graphs import link

EXACT, SPARSE = {"backend": "sdpa"}, {"backend": "sparse", "error_budget": 0.04}


def loader(name):
    return "TestUnetLoader", {"unet_name": name}


def write(server, models):
    server.home.mkdir(exist_ok=True)
    (server.home / "models.json").write_text(json.dumps({"format": 1, "models": models}))


def asked(server, graph):
    server.run(graph)
    return {call["node_id"]: call["requested"] for call in server.report()["calls"]}


@pytest.fixture
def server(described):
    described.run_code("from support import trials; trials.enlist()")
    yield described
    described.run_code("from support import trials; trials.dismiss()")


def test_it_applies_to_its_own_model_and_no_result_is_reused_across_a_change(comfy):
    second = graphs.sampler("other", steps=1, latent="sampler")
    graph = graphs.wan(other=loader("b.gguf"), second=second, out=graphs.inspect("second"))
    graph |= {"model": loader("wan\\a.safetensors"), "sampler": graphs.sampler("lora", steps=1)}
    graph["lora"] = "ModelSamplingSD3", {"model": link("model"), "shift": 3}
    try:
        assert asked(comfy, graph) == {"sampler": "auto", "second": "auto"}
        write(comfy, {"Wan/a.safetensors": EXACT})
        assert asked(comfy, graph) == {"sampler": "sdpa", "second": "auto"}
        report = comfy.report()
        assert [report["run"]["nodes"][x] for x in ("model", "sampler")] == ["cached", "ran"]
        assert report["remembered"] == [
            {"model": "Wan/a.safetensors", "setting": "sdpa", "ran": True}
        ]
        assert "remembered for Wan/a.safetensors" in report["nodes"][0]["asked"][0]
        assert "a.safetensors" not in comfy.get("/attention_router/page")["bug_report"]
        assert comfy.request("/attention_router/forget", {"model": "Wan/a.safetensors"})[0] == 200
        assert asked(comfy, graph) == {"sampler": "auto", "second": "auto"}
    finally:
        (comfy.home / "models.json").unlink()


def test_a_selector_and_exact_precision_outrank_it_and_a_mistake_runs_exact(server):
    def backends(graph):
        server.run(graph)
        return {call["backend"] for call in server.report()["calls"]}

    graph = graphs.wan() | {"model": loader("a.sft")}
    write(server, {"a.sft": SPARSE})
    assert "sparse" in backends(graph)
    picked = {"pick": graphs.select(link("model"), "auto"), "sampler": graphs.sampler("pick")}
    assert backends(graph | picked) == {"sage"} and not server.report()["remembered"][0]["ran"]
    merge = "ModelMergeSimple", {"model1": link("model"), "model2": link("other"), "ratio": 0.5}
    merged = {"other": loader("b.sft"), "merge": merge, "sampler": graphs.sampler("merge")}
    assert backends(graph | merged) == {"sage"}
    write(server, {"a.sft": {"backend": "sparse", "eror_budget": 0.01}})
    assert backends(graph) == {"sdpa"}
    assert "eror_budget" in {x["id"]: x["summary"] for x in server.report()["findings"]}["models:1"]
    write(server, {"a.sft": SPARSE})
    server.request("/attention_router/settings", {"precision": "exact"})
    assert backends(graph) == {"sdpa"}
    assert not [x for x in server.report()["findings"] if x["kind"] == "models"]
