"""Attention Compare in a real ComfyUI."""

import json

import pytest
from support import graphs
from support.server import PromptFailed


def flat(color, width=32):
    return "EmptyImage", {"width": width, "height": 32, "batch_size": 2, "color": color}


def test_it_measures_two_batches_and_refuses_two_sizes(comfy):
    graph = {
        "first": flat(0x000000),
        "second": flat(0x333333),
        "compare": ("AttentionCompare", {"reference": ["first", 0], "candidate": ["second", 0]}),
        "json": ("TestInspect", {"value": graphs.link("compare", 2)}),
        "sheet": ("PreviewImage", {"images": graphs.link("compare")}),
    }
    outputs = comfy.run(graph)
    found = json.loads(outputs["json"]["seen"][0]["value"])
    assert found["psnr"] == pytest.approx(13.979, abs=1e-3)  # 20 log10(1 / 0.2)
    assert len(outputs["sheet"]["images"]) == 2 and "14.0" in outputs["compare"]["text"][0]
    with pytest.raises(PromptFailed, match=r"32 x 32.*48 x 32"):
        comfy.run(graph | {"second": flat(0, width=48)})
