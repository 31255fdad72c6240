"""Start Loop and End Loop, which came after ComfyUI 0.33.

As there, the first expands into a copy of the body for each turn, shown as the original nodes, and
the originals never run.
"""

from comfy_execution.graph_utils import GraphBuilder, is_link


def _body(prompt, start, last):
    """The nodes that lie between the two."""
    sources = [x[0] for x in prompt.get_node(last)["inputs"].values() if is_link(x)]
    inner = {node for each in sources if each != start for node in _body(prompt, start, each)}
    return inner | {last} if inner or start in sources else set()


class TestStartLoop:
    RETURN_TYPES, FUNCTION, CATEGORY = ("LATENT", "LATENT"), "run", "tests"

    @classmethod
    def INPUT_TYPES(cls):
        return {
            "required": {"initial": ("LATENT",), "turns": ("INT",), "end": ("STRING",)},
            "hidden": {"prompt": "DYNPROMPT", "start": "UNIQUE_ID"},
        }

    @classmethod
    def IS_CHANGED(cls, **_):
        return float("nan")

    def run(self, initial, turns, end, prompt, start):
        last, graph = prompt.get_node(end)["inputs"]["next"][0], GraphBuilder()
        carried, body = prompt.get_node(start)["inputs"]["initial"], _body(prompt, start, last)
        for turn in range(turns):
            copies = {x: graph.node(prompt.get_node(x)["class_type"], f"{turn}_{x}") for x in body}
            for original, copy in copies.items():
                copy.set_override_display_id(original)
                for name, value in prompt.get_node(original)["inputs"].items():
                    if is_link(value) and value[0] in copies:
                        value = copies[value[0]].out(value[1])
                    copy.set_input(name, carried if value == [start, 0] else value)
            carried = copies[last].out(0)
        return {"result": (None, carried), "expand": graph.finalize()}


class TestEndLoop:
    RETURN_TYPES, FUNCTION, CATEGORY = ("LATENT",), "run", "tests"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"result": ("LATENT",), "next": ("LATENT", {"lazy": True})}}

    def check_lazy_status(self, **_):
        return []

    def run(self, result, next):
        return (result,)
