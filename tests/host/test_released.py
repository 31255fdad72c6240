"""Workflows and programs made for a release, in a real ComfyUI."""

import json

import pytest
from support.released import RELEASES, run_program

pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)


def test_its_workflow_with_all_three_nodes_runs(comfy, release):
    saved = json.loads((release / "prompt.json").read_text())
    outputs = comfy.run({key: (node["class_type"], node["inputs"]) for key, node in saved.items()})
    report, benchmark = (outputs[key]["attention_router"][0]["content"] for key in "67")
    assert {(call["requested"], call["decided_by"]) for call in report["calls"]} == {
        (saved["4"]["inputs"]["backend"], "selector 4")
    }
    assert len(benchmark["shapes"]) == 2


def test_its_routes_and_node_inputs(comfy, release):
    run_program(release, "routes", comfy.url)
