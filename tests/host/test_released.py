"""Workflows and programs made for a release, in a real ComfyUI."""

import json

import pytest
from support import graphs
from support.released import RELEASES, run_program
from support.shown import content_of

EACH_RELEASE = pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
BACKENDS = """auto sdpa sage comfy fastest triton kitchen flash xformers cudnn cudnn_fp16 sage3
sage_fp16_cuda sage_fp16_triton sage_fp8 int8 sparse int8_pv_fp16 int8_pv_int8 int8_pv_fp8"""


@EACH_RELEASE
def test_its_workflow_with_all_its_nodes_runs(comfy, release):
    saved = json.loads((release / "prompt.json").read_text())
    outputs = comfy.run({key: (node["class_type"], node["inputs"]) for key, node in saved.items()})
    report, benchmark = (content_of(outputs[key]) for key in "67")
    assert {(call["requested"], call["decided_by"]) for call in report["calls"]} == {
        (saved["4"]["inputs"]["backend"], "selector 4")
    }
    assert len(benchmark["shapes"]) == 2
    assert outputs.keys() >= {
        key for key in saved if saved[key]["class_type"] == "AttentionCompare"
    }


@EACH_RELEASE
def test_its_routes_and_node_inputs(comfy, release):
    run_program(release, "routes", comfy.url)


def test_every_backend_that_was_released_still_runs(comfy):
    graph = graphs.wan(names=("TestList", {"words": BACKENDS}), sampler=graphs.sampler("pick"))
    comfy.run(graph | {"pick": graphs.select(graphs.link("model"), graphs.link("names"))})
    assert {call["requested"] for call in comfy.report()["calls"]} == set(BACKENDS.split())
    inputs = comfy.get("/object_info/AttentionBackendSelect")["AttentionBackendSelect"]["input"]
    assert set(BACKENDS.split()) <= set(inputs["required"]["backend"][1]["options"])
