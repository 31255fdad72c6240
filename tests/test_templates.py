"""Each template says where its models come from, as ComfyUI's own do."""

import json

import pytest
from support import pack

FILES = sorted((pack.ROOT / "example_workflows").glob("*.json"))


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_every_model_has_its_link_on_its_loader_and_in_the_note(file):
    nodes = json.loads(file.read_bytes())["nodes"]
    (note,) = [node["widgets_values"][0] for node in nodes if node["type"] == "MarkdownNote"]
    for node in nodes:
        chosen = [x for x in node.get("widgets_values") or () if str(x).endswith(".safetensors")]
        models = node["properties"].get("models", [])
        assert [model["name"] for model in models] == chosen
        for model in models:
            name, url = model["name"], model["url"]
            # The frontend offers no download from any other site.
            assert url.startswith("https://huggingface.co/") and url.endswith(f"/{name}")
            assert f"models/{model['directory']}**: [{name}]({url})".lower() in note.lower()
