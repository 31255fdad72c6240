"""Which selector governs a node, on graphs that the host tests' tiny models cannot form."""

import sys
from collections import UserDict
from types import SimpleNamespace

import pytest
import torch
from attention_router.runtime.calls.choice import selector_source
from attention_router.runtime.comfy.graph import Graph, how_to_turn_off
from attention_router.runtime.comfy.selectors import Selectors
from attention_router.runtime.comfy.steps import SamplerStep
from support.graphs import link, select

OUTPUTS = {
    "Checkpoint": ["MODEL", "CLIP", "VAE"],
    "Lora": ["MODEL", "CLIP"],
    "Guider": ["GUIDER"],
    "Encode": ["CONDITIONING"],
    "ComfySwitchNode": ["COMFY_MATCHTYPE_V3"],
    "AttentionBackendSelect": ["*"],
}


class Queued(UserDict):
    has_node = UserDict.__contains__

    def get_original_prompt(self):
        return self.data

    def get_display_node_id(self, name):
        return name

    def get_node(self, name):
        return {"class_type": self[name][0], "inputs": self[name][1]}

    def get_parent_node_id(self, name):
        return None


def selectors(queued, remembered=None):
    graph = queued if isinstance(queued, Graph) else Graph(queued, remembered or {})
    return Selectors(graph, lambda kind: OUTPUTS.get(kind, []))


def backend_of(name, **nodes):
    queued = Queued(
        load=("Checkpoint", {}),
        model=select(link("load", 0), "sage"),
        clip=select(link("load", 1), "triton"),
        **nodes,
    )
    choice = selectors(queued).of(name).main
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
    steps = [
        SamplerStep(torch.tensor([sigma]), sigmas, None) for sigma in (8.0, 6.0, 4.0, 1.0, 0.0)
    ]
    assert [step.index for step in steps] == [0, 0, 1, 3, 3] and steps[0].count == 4


def test_a_linked_switch_whose_side_is_unknown_applies_neither_and_says_why():
    either = {"switch": link("flag"), "on_true": link("model"), "on_false": link("load")}
    queued = Queued(
        load=("Checkpoint", {}),
        model=select(link("load"), "sage"),
        either=("ComfySwitchNode", either),
        sampler=("Sampler", {"model": link("either")}),
    )
    selection = selectors(queued).of("sampler")
    assert selection.main is None
    (doubt,) = selection.doubts
    assert doubt.code == "selection.unknown_side"
    assert doubt.values["switch"].values["node_id"] == "either"


def test_any_packs_switch_is_followed_by_what_it_returns_also_once_cached():
    queued = Queued(
        load=("Checkpoint", {}),
        other=("Checkpoint", {"name": "other"}),
        first=select(link("load"), "sage"),
        second=select(link("other"), "sdpa"),
        either=("Lora", {"a": link("first"), "b": link("second")}),
        sampler=("Sampler", {"model": link("either")}),
    )
    remembered, models = {}, [object(), object()]
    inputs = {"a": models[:1], "b": models[1:]}
    Graph(queued, remembered).note_outputs("either", inputs, [models[::-1]])
    later = selectors(Graph(queued, remembered))
    assert [later.of("sampler", place).main.backend for place in (0, 1)] == ["sdpa", "sage"]


def test_a_selector_that_a_nearer_one_replaces_has_lost():
    queued = Queued(
        load=("Checkpoint", {}),
        far=select(link("load"), "sage"),
        near=select(link("far"), "sdpa"),
        sampler=("Sampler", {"model": link("near")}),
    )
    ((loser, winner),) = selectors(queued).of("sampler").lost.items()
    named = (selector_source(x, f"AttentionBackendSelect #{x}") for x in ("far", "near"))
    assert (loser.source, winner.source) == tuple(named)


@pytest.mark.parametrize("kind", ["Lora", "ComfySwitchNode"])
def test_resolving_every_node_of_a_long_chain_reads_each_a_few_times(kind):
    def reads(length):
        class Counting(Queued):
            count = 0

            def get_node(self, name):
                self.count += 1
                return super().get_node(name)

        queued = Counting(load=("Checkpoint", {}), **{"0": select(link("load"), "sage")})
        for n in range(length):
            queued[str(n + 1)] = (kind, {"switch": True, "on_true": link(str(n))})
        found = selectors(queued, {"something": "remembered"})
        assert all(found.of(str(n)).main.backend == "sage" for n in range(length, 0, -1))
        return queued.count

    assert reads(3000) <= 2.01 * reads(1500)


@pytest.mark.parametrize(
    ("name", "value", "declared", "off"),
    [
        ("sage_attention", "auto", (["disabled", "auto", "sageattn3"], {}), "disabled"),
        ("attention_mode", "sageattn", (["comfy", "sdpa", "sageattn"],), "sdpa"),
        ("attn", "sage", ("COMBO", {"options": ["sage", "PyTorch"]}), "PyTorch"),
        ("attention", "sage", (["sage", "flash"],), None),
        ("attention", "sage", ("STRING", {}), None),
    ],
)
def test_the_advice_names_a_value_that_the_packs_node_offers(
    monkeypatch, name, value, declared, off
):
    patch = SimpleNamespace(INPUT_TYPES=lambda: {"required": {name: declared}})
    nodes = SimpleNamespace(
        NODE_CLASS_MAPPINGS={"Patch": patch}, NODE_DISPLAY_NAME_MAPPINGS={"Patch": "Patch Sage"}
    )
    monkeypatch.setitem(sys.modules, "nodes", nodes)
    queued = Queued(
        patch=("Patch", {name: value}),
        already_off=("Other", {"sage_attention": "disabled", "model": link("patch")}),
        sampler=("Sampler", {"model": link("already_off")}),
    )
    advice = how_to_turn_off(Graph(queued, {}), "sampler")
    assert advice.code == ("pack_option.set" if off else "pack_option.turn_off")
    assert (advice.values["name"], advice.values.get("value")) == (name, off)
    assert str(advice.values["node"]) == "Patch Sage"
