"""Nodes that pay or save in each of the ways that packs do, and a sampler that takes no time.

Each notes its `tag` in `builtins.deeds` once it has paid or saved.
"""

import asyncio
import builtins
import os
import tempfile
from pathlib import Path
from types import SimpleNamespace

import folder_paths
import torch
from comfy.ldm.modules import attention
from comfy_api.latest import io
from comfy_execution.graph_utils import GraphBuilder

OUTPUT = Path(folder_paths.get_output_directory())
builtins.deeds = []


def done(tag, result):
    builtins.deeds.append(tag)
    return result


def v3(name, execute, **flags):
    inputs = [io.Image.Input("images"), io.String.Input("tag")]

    def define_schema(cls):
        return io.Schema(node_id=name, inputs=inputs, outputs=[io.Image.Output()], **flags)

    methods = {"define_schema": classmethod(define_schema), "execute": classmethod(execute)}
    return type(name, (io.ComfyNode,), methods)


def register(node, classes):
    filters = node(("IMAGE",), images="IMAGE", tag="STRING")

    @node(("TINY_MODEL",), tag="STRING")
    def TinyLoader(tag):
        return (tag,)

    @node(("TINY_MODEL",), model="TINY_MODEL")
    def TinySageAttention(model):
        return (model + " patched",)

    @node(("IMAGE",), tag="STRING")
    def TinyImage(tag):
        return (torch.linspace(0, 1, 768).view(1, 16, 16, 3),)

    @node(("IMAGE",), model="TINY_MODEL", images="IMAGE", tag="STRING")
    def TinySampler(model, images, tag):
        return (torch.nn.functional.scaled_dot_product_attention(images, images, images),)

    @node(("IMAGE",), model="TINY_MODEL", images="IMAGE", tag="STRING")
    def TinySamplerThatKeepsSteps(model, images, tag):
        (OUTPUT / tag).write_text("a step")
        return done(tag, (images,))

    @node(("IMAGE",), model="TINY_MODEL", images="IMAGE", tag="STRING")
    def TinySamplerTrainedSparse(model, images, tag):
        """Its checkpoint binds a sparse kernel, in the way of ComfyUI after 0.33."""
        bound = SimpleNamespace(function=lambda q, *_, **__: q, method="comfy_kitchen_sol")
        x = images[0]
        return (attention.optimized_attention(x, x, x, 1, preferred_attention=bound)[None],)

    @node(("IMAGE",), images="IMAGE", other="IMAGE", tag="STRING")
    def TinyLazy(images, other, tag):
        return (images,)

    lazy = {"required": {"images": ("IMAGE", {"lazy": True}), "other": ("IMAGE", {"lazy": True})}}
    lazy["required"]["tag"] = ("STRING", {})
    classes["TinyLazy"].INPUT_TYPES = classmethod(lambda cls: lazy)
    classes["TinyLazy"].check_lazy_status = lambda self, **given: ["images"]

    @node(("IMAGE",), images="IMAGE", tag="STRING", kinds="STRING")
    def TinyExpand(images, tag, kinds):
        """Into the first of `kinds`, by way of itself if there are more."""
        graph, (kind, _, rest) = GraphBuilder(), kinds.partition(" ")
        if rest:
            images = graph.node("TinyExpand", images=images, tag=f"{tag}+", kinds=rest).out(0)
        if kind == "SaveImage":  # of a picture of its own, which any prompt would find cached
            own = graph.node("TinyImage", tag=tag).out(0)
            graph.node(kind, images=own, filename_prefix=tag)
            kind = "TinyImageCopy"
        result = graph.node(kind, images=images, tag=tag).out(0)
        return {"result": (result,), "expand": graph.finalize()}

    @node(("IMAGE",), images="IMAGE", tag="STRING", body="STRING", kind="STRING")
    def TinyLoop(images, tag, body, kind):
        """As Start Loop does, it runs copies that are shown as the node `body`."""
        graph = GraphBuilder()
        for turn in range(2):
            copy = graph.node(kind, f"{turn}_{body}", images=images, tag=f"{tag}{turn}")
            copy.set_override_display_id(body)
            images = copy.out(0)
        return {"result": (images,), "expand": graph.finalize()}

    @filters
    def TinyImageCopy(images, tag):
        return (images.clone(),)

    @filters
    def TinyFlagged(images, tag, **hidden):
        return done(tag, (images / 2,))

    @node(("AUDIO", "FLOAT"), images="IMAGE", tag="STRING")
    def TinyPaidSound(images, tag):
        return done(tag, ({"waveform": torch.ones(1, 1, 80), "sample_rate": 80}, 12.0))

    async def pays(cls, images, tag):
        await asyncio.sleep(0.001)
        return done(tag, io.NodeOutput(images / 2))

    plain = classes["TinyFlagged"]
    signed_in = plain.INPUT_TYPES() | {"hidden": {"token": "AUTH_TOKEN_COMFY_ORG"}}
    for name, more in {
        "TinyFlagged": {"API_NODE": True},
        "TinySignedIn": {"INPUT_TYPES": classmethod(lambda cls: signed_in)},
        "TinyPartner": {"__module__": "comfy_api_nodes.nodes_tiny"},
    }.items():
        classes[name] = type(name, (plain,), more)
    classes["TinyPaidSound"].API_NODE = True
    classes["TinyAsyncPaid"] = v3("TinyAsyncPaid", pays, is_api_node=True)

    @node(("IMAGE",), output=True, images="IMAGE", tag="STRING")
    def TinyShowAndHandOn(images, tag):
        (OUTPUT / tag).write_text("a picture")
        return done(tag, (images,))

    @filters
    def TinyQuiet(images, tag):
        with open(OUTPUT / tag, "w") as file:
            file.write("a picture")
        return done(tag, (images,))

    @filters
    def TinyNative(images, tag):
        torch.save(images, os.path.join(folder_paths.get_output_directory(), tag))
        return done(tag, (images,))

    @filters
    def TinyMoving(images, tag):
        with tempfile.NamedTemporaryFile(dir=folder_paths.get_temp_directory(), delete=False) as x:
            x.write(b"a picture")
        os.replace(x.name, OUTPUT / tag)
        return done(tag, (images,))

    @filters
    def TinyForgiving(images, tag):
        try:
            (OUTPUT / tag).touch()
        except OSError:
            return (images,)
        return done(tag, (images,))

    async def saves(cls, images, tag):
        await asyncio.sleep(0.001)
        await asyncio.to_thread((OUTPUT / tag).write_text, "a picture")
        return done(tag, io.NodeOutput(images))

    classes["TinyAsyncQuiet"] = v3("TinyAsyncQuiet", saves)

    @node((), output=True, images="IMAGE", audio="AUDIO", frame_rate="FLOAT", tag="STRING")
    def TinyCombine(images, tag, audio=None, frame_rate=8.0):
        (OUTPUT / tag).write_text("a video")
        return done(tag, ())
