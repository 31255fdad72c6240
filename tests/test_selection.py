"""Which selector governs a node, on graphs that the host tests' tiny models cannot form."""

import pytest
import torch
from attention_router.runtime.hooks.comfy.sampling_steps import SamplerStep
from attention_router.runtime.hooks.comfy.selection import Graph
from support.graphs import link, select

OUTPUTS = {
    "Checkpoint": ["MODEL", "CLIP", "VAE"],
    "Lora": ["MODEL", "CLIP"],
    "Guider": ["GUIDER"],
    "Encode": ["CONDITIONING"],
    "ComfySwitchNode": ["COMFY_MATCHTYPE_V3"],
    "AttentionBackendSelect": ["*"],
}


class Queued(dict):
    has_node = dict.__contains__

    def get_node(self, name):
        return {"class_type": self[name][0], "inputs": self[name][1]}

    def get_parent_node_id(self, name):
        return None


def backend_of(name, **nodes):
    queued = Queued(
        load=("Checkpoint", {}),
        model=select(link("load", 0), "sage"),
        clip=select(link("load", 1), "triton"),
        **nodes,
    )
    choice = Graph(queued, lambda kind: OUTPUTS.get(kind, []), {}).choice_for(name)
    return choice and choice.backend


def test_a_lora_loader_keeps_the_models_and_the_clips_choices_apart():
    nodes = {
        "lora": ("Lora", {"model": link("load", 0), "clip": link("clip")}),
        "encode": ("Encode", {"clip": link("lora", 1)}),
        "sampler": ("Sampler", {"model": link("lora", 0), "positive": link("encode")}),
    }
    assert [backend_of(name, **nodes) for name in ("encode", "sampler")] == ["triton", None]


def test_a_guider_carries_its_models_choice():
    guider = ("Guider", {"model": link("model")})
    assert (
        backend_of("sampler", guider=guider, sampler=("Sampler", {"guider": link("guider")}))
        == "sage"
    )


@pytest.mark.parametrize(("switch", "backend"), [(True, "sage"), (False, None)])
def test_only_the_taken_side_of_a_switch_counts(switch, backend):
    either = (
        "ComfySwitchNode",
        {"switch": switch, "on_true": link("model"), "on_false": link("load")},
    )
    assert (
        backend_of("sampler", either=either, sampler=("Sampler", {"model": link("either")}))
        == backend
    )


def test_the_models_selector_beats_one_on_another_socket():
    nodes = {"encode": ("Encode", {}), "text": select(link("encode"), "sdpa")}
    sampler = ("Sampler", {"positive": link("text"), "model": link("model")})
    assert backend_of("sampler", **nodes, sampler=sampler) == "sage"


def test_evaluations_inside_a_step_belong_to_that_step():
    sigmas = torch.tensor([8.0, 4.0, 2.0, 1.0, 0.0])
    steps = [SamplerStep(torch.tensor([sigma]), sigmas) for sigma in (8.0, 6.0, 4.0, 1.0, 0.0)]
    assert [step.index for step in steps] == [0, 0, 1, 3, 3] and steps[0].count == 4
