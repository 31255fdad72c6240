"""No trial pays or saves, and Use this changes only what was tried, on ComfyUI's own executor."""

import os
import random
import uuid

import pytest
from attention_router.messages.message import say
from support import graphs
from support.graphs import link
from support.trials import ask, prompt_of, search

PAID = ["TinyFlagged", "TinySignedIn", "TinyPartner", "TinyAsyncPaid"]
SAVERS = ["TinyShowAndHandOn", "TinyQuiet", "TinyNative", "TinyMoving", "TinyForgiving"]
SAVERS += ["TinyAsyncQuiet"]
SEEDS = range(int(os.environ.get("GATE_SEEDS", 10)))


@pytest.fixture(autouse=True)
def tidy(comfy):
    for folder in ("temp", "output"):
        (comfy.base / folder).mkdir(exist_ok=True)
    deeds(comfy)
    yield
    ask(comfy, "discard")


def deeds(comfy):
    """Takes the tags of the nodes that have paid or saved. As a prompt, it may empty the cache."""
    return comfy.evaluate("import builtins; result, builtins.deeds = builtins.deeds, []")


def files(comfy):
    return {path.name for path in (comfy.base / "output").rglob("*") if path.is_file()}


def tagged(graph):
    """A copy that shares nothing with another in ComfyUI's cache, and its tags' beginning."""
    salt = uuid.uuid4().hex[:8]
    return salt, {
        name: (kind, inputs | {"tag": f"{salt}{name}"} if kind.startswith("Tiny") else inputs)
        for name, (kind, inputs) in graph.items()
    }


def chain(before=(), after=(), sampler="TinySampler", **more):
    graph, last = {"model": ("TinyLoader", {}), "image": ("TinyImage", {})}, "image"
    for number, kind in enumerate([*before, sampler, *after]):
        kind, inputs = (kind, {}) if isinstance(kind, str) else kind
        inputs = inputs | ({"model": link("model")} if kind == sampler else {})
        graph[f"n{number}"], last = (kind, {"images": link(last), **inputs}), f"n{number}"
    return tagged(graph | {"out": ("TinyCombine", {"images": link(last)})} | more)[1]


def random_graph(seed):
    rng = random.Random(seed)
    graph = {"model": ("TinyLoader", {}), "image": ("TinyImage", {})}
    models, images = ["model"], ["image"]
    for number in range(rng.randint(1, 3)):
        source = link(rng.choice(models))
        patch = "TinySageAttention", {"model": source}
        graph[f"m{number}"] = patch if rng.random() < 0.3 else graphs.select(source, "flash")
        models.append(f"m{number}")
    for number in range(rng.randint(4, 9)):
        kind = rng.choices(
            ["TinySampler", rng.choice(SAVERS), rng.choice(PAID), "TinyExpand", "TinyLazy"],
            [4, 3, 0.7, 2, 1] if number != 1 else [1, 0, 0, 0, 0],
        )[0]
        inputs = {"images": link(rng.choice(images[-2:]))}
        if kind == "TinySampler":
            inputs["model"] = link(rng.choice(models[-2:]))
        elif kind == "TinyExpand":
            kinds = rng.choices(
                [*SAVERS, *["SaveImage"] * 4, rng.choice(PAID)], k=rng.randint(1, 2)
            )
            inputs["kinds"] = " ".join(kinds)
        elif kind == "TinyLazy":
            inputs["other"] = link(rng.choice(images))
        graph[f"n{number}"] = kind, inputs
        images.append(f"n{number}")
    graph["sound"] = "TinyPaidSound", {"images": link(rng.choice(images))}
    paid = rng.choice([{}, {"audio": link("sound")}, {"frame_rate": link("sound", 1)}])
    graph["out"] = "TinyCombine", {"images": link(rng.choice(images[2:])), **paid}
    graph["preview"] = "PreviewImage", {"images": link("n1")}
    # Its sampler shares a model, and its output is not one that the trials compare.
    graph["aside"] = "TinySampler", {"model": link(models[-1]), "images": link("image")}
    graph["inspected"] = graphs.inspect("noise")
    graph["noise"] = graphs.script("result = 1", value=link("aside"))
    return graph


def outcome(comfy, graph, salt):
    """Runs it as the user does. Gives who paid, what was saved, and each sampler's backend."""
    comfy.run(graph)
    backends = {call["node_id"]: call["requested"] for call in comfy.report()["calls"]}
    saved = {name.removeprefix(salt) for name in files(comfy) if name.startswith(salt)}
    return sorted(tag.removeprefix(salt) for tag in deeds(comfy)), saved, backends


def edited(graph, edits):
    """As web/search/use_setting.js does it."""
    graph = {name: (kind, dict(inputs)) for name, (kind, inputs) in graph.items()}
    for each in edits["samplers"]:
        inputs, name = graph[each["id"]][1], each["selector"] or each["new_id"]
        source = graph[name][1]["value"] if each["selector"] else inputs[each["input"]]
        graph[name] = graphs.select(source, **edits["widgets"])
        inputs[each["input"]] = link(name)
    for each in edits["bypass"]:
        source = graph.pop(each["id"])[1]["model"]
        for _, inputs in graph.values():
            inputs |= {name: source for name, x in inputs.items() if x == link(each["id"])}
    return graph


def without_titles(prompt):
    return {x: {key: node[key] for key in ("class_type", "inputs")} for x, node in prompt.items()}


def before(graph, name):
    links = (x[0] for x in graph[name][1].values() if isinstance(x, list))
    return {name}.union(*(before(graph, each) for each in links))


def patches_of(graph, sampler):
    return {x for x in before(graph, graph[sampler][1]["model"][0]) if "Sage" in graph[x][0]}


@pytest.mark.parametrize("seed", SEEDS)
def test_in_a_random_graph_no_trial_pays_or_saves_and_only_what_was_tried_changes(comfy, seed):
    plain = random_graph(seed)
    salt, twin = tagged(plain)
    expected = outcome(comfy, twin, salt)
    salt, graph = tagged(plain)
    saved = files(comfy)
    found = search(comfy, graph, trials=["again"])
    exact = found["rows"]["exact"]
    assert exact["state"] == "done" or "paid service" in exact["remark"]
    assert files(comfy) == saved
    # Any payment in a trial would be counted here too, and a poisoned cache would save less.
    assert outcome(comfy, graph, salt)[:2] == expected[:2]

    if exact["edits"]:
        edits = ask(comfy, "use", graph, id=found["id"], trial="exact")[1]
        changed, tried = edited(plain, edits), {each["id"] for each in edits["samplers"]}
        assert prompt_of(edited(graph, edits)) == without_titles(exact["prompt"])
        salt, graph = tagged(changed)
        assert outcome(comfy, graph, salt)[2] == expected[2] | dict.fromkeys(tried, "sdpa")
        assert "aside" not in tried and patches_of(changed, "aside") == patches_of(plain, "aside")
    elif exact["state"] == "done":
        assert "Tiny" in exact["no_edits"] and "would also change" in exact["no_edits"]


def expanding(*kinds):
    return "TinyExpand", {"kinds": " ".join(kinds)}


def test_every_kind_of_saver_is_passed_over_and_saves_in_the_users_next_run(comfy):
    savers = [*SAVERS, expanding("SaveImage", "TinyQuiet")]
    graph, saved = chain(savers, savers), files(comfy)
    found = search(comfy, graph, trials=["again"])
    assert str(say("search.repeats")) in [note["text"] for note in found["notes"]]
    assert files(comfy) == saved
    comfy.run(graph)
    assert len(files(comfy) - saved) == 2 * (len(SAVERS) + 2) + 1


@pytest.mark.parametrize("paid", [*PAID, expanding("TinyImageCopy", "TinyFlagged")], ids=str)
def test_a_trial_that_needs_a_paid_node_says_so_and_a_cached_result_is_reused(comfy, paid):
    graph = chain([paid])
    rows = search(comfy, graph, trials=["again"])["rows"]
    assert "paid service" in rows["exact"]["remark"] and rows["again"]["state"] == "left out"
    comfy.run(graph)
    assert search(comfy, graph, trials=[])["rows"]["exact"]["state"] == "done"
    comfy.run(graph)
    assert len([tag for tag in deeds(comfy) if "n0" in tag]) == 1


@pytest.mark.parametrize("wire", [{"audio": link("paid")}, {"frame_rate": link("paid", 1)}])
def test_a_picture_is_compared_without_what_a_paid_node_adds_to_it(comfy, wire):
    paid = "TinyPaidSound", {"images": link("n0")}
    graph = chain(paid=paid, out=("TinyCombine", {"images": link("n0"), **wire}))
    assert ask(comfy, "plan", graph)[1]["warnings"] == [
        str(say("search.paid_after", nodes=paid[0]))
    ]
    assert search(comfy, graph, trials=[])["rows"]["exact"]["footage"]["0"]["frames"] == 1
    assert deeds(comfy) == []


@pytest.mark.parametrize("kind", ["TinyQuiet", "TinyFlagged"])
def test_a_copy_in_a_loop_is_gated_and_named_as_its_node_on_the_canvas(comfy, kind):
    loop = "TinyLoop", {"body": "body", "kind": kind}
    found = search(comfy, chain(after=[loop], body=(kind, {"images": link("n0")})), trials=[])
    said = [found["rows"]["exact"]["remark"], *(note["text"] for note in found["notes"])]
    expected = say("search.needs_paid" if kind in PAID else "search.not_saved", nodes=kind)
    assert str(expected) in said and deeds(comfy) == []


def test_a_sampler_that_must_save_is_named(comfy):
    kind = "TinySamplerThatKeepsSteps"
    remark = search(comfy, chain(sampler=kind), trials=[])["rows"]["exact"]["remark"]
    assert remark == str(say("search.needs_saver", nodes=kind)) and deeds(comfy) == []


def test_the_users_prompt_between_trials_pays_and_saves_as_ever(comfy):
    wait = graphs.script("import time; time.sleep(0.5); result = value", value=link("n0"))
    ask(
        comfy,
        "start",
        chain(wait=wait, out=("TinyCombine", {"images": link("wait")})),
        trials=["now", "again"],
    )
    comfy.run(chain(["TinyFlagged"], ["TinyQuiet"]))
    comfy.wait_until(lambda: ask(comfy, "discard")[0] == 200)
    assert len(deeds(comfy)) == 3
    assert comfy.evaluate("import io; result = type(open).__name__ + type(io.open).__name__") == (
        "builtin_function_or_method" * 2
    )


KEEP = "import builtins, execution, types; builtins.kept = dict(vars(execution))\n"
FAULTS = {
    # Only from outside, since ComfyUI needs the name to run any prompt.
    "renamed": """
def gone(module):
    raise AttributeError
execution.__class__ = type("Renamed", (types.ModuleType,), {"get_output_data": property(gone)})
""",
    # As by a pack with an executor of its own, which never looks at ComfyUI's module again.
    "passed by": "execution.execute = types.FunctionType(execution.execute.__code__, kept)",
    "removed by a node": "",
}


@pytest.mark.parametrize("fault", FAULTS)
def test_no_trial_runs_without_the_gate(comfy, fault):
    code = "import execution; result = value; execution.get_output_data = kept['get_output_data']"
    graph = chain(after=["TinyQuiet"], undo=graphs.script(code, value=link("n0")))
    if fault == "removed by a node":
        graph["n1"][1]["images"] = link("undo")
    comfy.run_code(KEEP + FAULTS[fault])
    try:
        if fault == "renamed":
            words = ask(comfy, "start", graph)[1]["error"]
        else:
            words = search(comfy, graph, trials=[])["rows"]["exact"]["remark"]
    finally:
        comfy.run_code(
            "import builtins, execution, types; execution.__class__ = types.ModuleType\n"
            "execution.execute = builtins.kept['execute']"
        )
    assert str(say("search.no_gate")) in words and deeds(comfy) == []


SERVER = "import server; instance = server.PromptServer.instance\n"


def test_a_trial_is_queued_as_the_users_prompts_are_and_what_a_pack_adds_is_gated(comfy):
    handler = """
def handler(body):
    for node in body["prompt"].values():
        if node["class_type"] == "TinyImageCopy":
            node["class_type"] = "TinyQuiet"
    return body
instance.add_on_prompt_handler(handler)
"""
    comfy.run_code(SERVER + handler)
    try:
        found = search(comfy, chain(after=["TinyImageCopy"]), trials=[])
    finally:
        comfy.run_code(SERVER + "instance.on_prompt_handlers.pop()")
    assert str(say("search.not_saved", nodes="TinyQuiet")) in [x["text"] for x in found["notes"]]
    assert found["rows"]["exact"]["state"] == "done" and deeds(comfy) == []


def test_a_retired_node_is_replaced_as_in_the_users_prompts(described):
    replace = """
from comfy_api.latest import io
inputs = [{"new_id": name, "old_id": name} for name in ("model", "images", "tag")]
instance.node_replace_manager.register(io.NodeReplace("TinySampler", "TinyOld", None, inputs))
"""
    described.run_code(SERVER + replace)
    edits = search(described, chain(sampler="TinyOld"), trials=[])["rows"]["exact"]["edits"]
    assert [each["type"] for each in edits["samplers"]] == ["TinySampler"]
    ask(described, "discard")


def test_where_the_queue_does_not_fit_the_search_is_refused_and_comfyui_goes_on(comfy):
    rename = "kind = type(instance.prompt_queue); kind.{} = kind.{}; del kind.{}"
    old, new = "delete_queue_item", "delete_item"
    comfy.run_code(SERVER + rename.format(new, old, old))
    status, answer = ask(comfy, "start", chain())
    comfy.run_code(SERVER + rename.format(old, new, new))
    assert status == 400 and "cannot queue" in answer["error"] and old in answer["error"]
