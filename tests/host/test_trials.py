"""Find the fastest setting in a real ComfyUI, through its routes."""

import json
import uuid

import pytest
from attention_router.messages.message import say
from support import graphs, trials
from support.graphs import link
from support.trials import ask, post, search, video

LEVELS = "careful", "balanced", "fast"
BACKWARD = graphs.select(link("model"), "sdpa", start_percent=0.9, end_percent=0.1)
MISSING = "UNETLoader", {"unet_name": "gone.sft", "weight_dtype": "default"}
COUNTED = """
import builtins
builtins.runs = getattr(builtins, "runs", []) + [{name!r}]
{more}
result = value
"""


@pytest.fixture
def server(described):
    described.run_code(
        "from support import trials; trials.enlist(); import builtins as b; b.runs=[]"
    )
    yield described
    described.run_code("from support import trials; trials.dismiss()")


def counted(name, source, more=""):
    return graphs.script(COUNTED.format(name=name, more=more), value=link(source))


def runs(server):
    return server.evaluate("import builtins; result = builtins.runs")


def files(server, folder):
    return {path for path in (server.base / folder).rglob("*") if path.is_file()}


def states(found):
    return {name: row["state"] for name, row in found["rows"].items()}


def rendered(found):
    return {name for name, state in states(found).items() if state in ("done", "failed")}


def texts(found):
    return [note["text"] for note in found["notes"]]


def spoilt(code, **nodes):
    """The frames pass through this code, which sees the backends that have just run."""
    ran = "from support import calls\n"
    ran += "ran = {row.route.backend for row in calls.router().ledger.current.rows()}\n"
    script = graphs.script(f"{ran}result = value\n{code}", value=link("decode"))
    return video(spoil=script, out=("PreviewImage", {"images": link("spoil")}), **nodes)


def test_two_chained_samplers_with_sound_behind_a_patch_and_a_selector(server):
    graph = video(
        "pick",
        patch=("TestPatchSageAttention", {"model": link("model")}),
        pick=graphs.select(link("patch"), "sage"),
        given=("TestConditioning", {}),
        text=counted("text", "given"),
        counter=counted("samplers", "second"),
        decode=("TestDecode", {"samples": link("counter")}),
    )
    before = files(server, "output"), server.get("/history").keys(), server.report()
    found = search(server, graph, trials=["again", "now", *LEVELS])
    after = files(server, "output"), server.get("/history").keys(), server.report()
    assert after[:2] == before[:2]
    assert [after[2][key] for key in ("settings", "calls")] == [before[2]["settings"], []]
    assert runs(server).count("text") == 1 and runs(server).count("samplers") >= 6

    rows = found["rows"]
    assert states(found) == dict.fromkeys(rows, "done") | {"fastest": "left out"}
    assert [rows[name]["backends"][0] for name in ("exact", "now", "fast")] == [
        "sdpa",
        "patch",
        "sparse",
    ]
    assert str(say("search.repeats")) in texts(found)
    for figure in ("psnr", "ssim", "audio_snr"):
        careful, balanced, fast = (rows[name]["measure"][figure] for name in LEVELS)
        assert careful > balanced > fast, figure
    edits = rows["fast"]["edits"]
    assert [(x["id"], x["selector"]) for x in edits["samplers"]] == [
        ("sampler", "pick"),
        ("second", "pick"),
    ]
    assert [x["id"] for x in edits["bypass"]] == ["patch"] and rows["now"]["edits"] is None

    shown = rows["fast"]["footage"]["0"]
    assert (shown["frames"], shown["fps"], shown["sample_rate"]) == (12, 12, 8000)
    frame = f"/attention_router/searches/{found['id']}/frames/fast/0/11.png"
    assert server.get(frame)[1:4] == b"PNG" and server.request(frame[:-6] + "12.png")[0] == 404
    kept = files(server, server.home / "searches")
    assert len(kept) == 6 * 13 + 2  # twelve frames and a sound each, the record, and the reference
    assert ask(server, "discard")[1]["search"] is None and not any(x.exists() for x in kept)


def test_it_works_in_every_release_and_renders_nothing_where_nothing_can_be_gained(comfy):
    graph = video(sampler=graphs.sampler(steps=1))
    found = search(comfy, graph)
    assert (found["state"], found["renders"], found["recommended"]) == ("finished", 0, "now")
    assert all("NVIDIA" in found["rows"][name]["remark"] for name in LEVELS)
    post(comfy, f"searches/{found['id']}/trials", trials=["now", "exact", "again"])
    found = trials.result(comfy)
    assert found["rows"]["exact"]["seconds"] > 0 and str(say("search.repeats")) in texts(found)
    assert found["rows"]["now"]["measure"] and not files(comfy, "output/video")
    ask(comfy, "discard")


def test_the_first_answer_takes_one_render_and_the_chosen_result_is_saved_without_another(server):
    go = server.base / uuid.uuid4().hex
    wait = "import os, time\n"
    wait += f"while ran == {{'sdpa'}} and not os.path.exists({str(go)!r}): time.sleep(0.01)"
    graph = spoilt(wait, seed=("PrimitiveInt", {"value": 5}))
    graph["second"][1]["seed"] = link("seed")
    server.run(graph)
    last = trials.prompt_of(json.loads(json.dumps(graph)))
    graph["sampler"][1]["seed"], graph["seed"][1]["value"] = 77, 78  # as the page does after a run
    plan = ask(server, "plan", graph)[1]
    assert plan["expected"] == ["balanced", "exact", "fast"] and plan["has_result"]

    search_id = post(server, "searches", graph, name="Boat")[1]["id"]
    first = server.wait_until(lambda: (x := trials.read(server, search_id))["first_answer"] and x)
    assert (first["state"], first["renders"], first["recommended"]) == ("running", 1, None)
    now, balanced = (first["rows"][name] for name in ("now", "balanced"))
    assert now["seconds"] == pytest.approx(24, abs=1) and now["footage"] and balanced["edits"]
    saved = f"saves {now['seconds'] - balanced['seconds']:.1f} s"
    assert saved in first["first_answer"]["text"] and first["progress"]["seconds_left"] > 0
    go.touch()
    found = trials.result(server)
    assert found["renders"] == 3 and rendered(found) > {"now", "balanced", "exact"}
    assert found["rows"]["now"]["grade"] and found["name"] == "Boat"
    assert {x: node["inputs"] for x, node in found["rows"]["now"]["prompt"].items()} == {
        x: node["inputs"] for x, node in last.items()
    }

    outputs = server.run(trials.graph_of(found["rows"]["balanced"]["prompt"]))
    report = server.report()
    assert len(outputs["out"]["images"]) == 12 and "sparse" in {
        x["backend"] for x in report["calls"]
    }
    assert {report["run"]["nodes"][x] for x in ("sampler", "second")} == {"cached"}
    edits = ask(server, "use", graph, id=search_id, trial="balanced")[1]
    assert {x["id"]: x["value"] for x in edits["seeds"]} == {
        "seed": 5,
        "sampler": last["sampler"]["inputs"]["seed"],
    }


def test_a_last_result_that_was_made_under_other_settings_is_rendered_again(server):
    server.run(graph := video())
    server.request("/attention_router/settings", {"precision": "exact"})
    found = search(server, graph, trials=["now"])
    assert found["rows"]["now"]["backends"] == ["sdpa"] and found["renders"] == 2


def test_the_estimate_is_per_trial_and_survives_new_words_but_not_a_new_size(server):
    graph = video(text=("TestEncode", {"text": "a boat"}))
    assert ask(server, "plan", graph)[1]["seconds"] is None
    server.run(graph)
    plan = ask(server, "plan", graph | {"text": ("TestEncode", {"text": "a red boat"})})[1]
    times = {each["name"]: each["estimate"] for each in plan["trials"]}
    assert times["now"] == pytest.approx(24, abs=1) and not plan["has_result"]
    assert plan["seconds"] == pytest.approx(sum(times[name] for name in plan["expected"]))
    graph["latent"][1]["width"] = 256
    assert ask(server, "plan", graph)[1]["seconds"] is None


def test_what_cannot_differ_is_not_rendered(server):
    careful = trials.pack.module("runtime.trials.trial").every_trial()["careful"].widgets
    graph = video("pick", pick=graphs.select(link("model"), **careful))
    graph["sampler"][1]["steps"], graph["decode"][1]["samples"] = 1, link("sampler")
    server.run(graph)
    left_out = {x["name"]: x["remark"] for x in ask(server, "plan", graph)[1]["trials"]}
    assert left_out["careful"] == str(say("search.would_repeat", other=say("trial.now")))
    server.run(graph := graph | {"pick": graphs.select(link("model"), "auto")})
    left_out = {x["name"]: x["remark"] for x in ask(server, "plan", graph)[1]["trials"]}
    assert left_out["careful"] == str(say("search.too_few_steps"))

    server.request("/attention_router/settings", {"sparse_min_tokens": 64})
    server.run(graph := video())
    found = search(server, graph)
    assert "64" in found["rows"]["fast"]["remark"] and found["recommended"] == "now"
    assert found["renders"] <= 1 and states(found)["exact"] == "left out"


def test_a_workflow_that_is_exact_is_its_own_reference(server):
    found = search(server, video("pick", pick=graphs.select(link("model"), "sdpa")))
    assert found["rows"]["now"]["is_reference"] and states(found)["exact"] == "left out"
    assert found["rows"]["fastest"]["grade"] and found["rows"]["balanced"]["measure"]["psnr"] > 10


def test_loading_and_compiling_are_left_out_of_the_times(server):
    stall = """
    from support import trials
    def stall(apply, given):
        trials.delays.append(0 if len(stalls) not in (0, 6) else 500)
        stalls.append(None)
        return apply(given["input"], given["timestep"], **given["c"])
    stalls, result = [], value.clone()
    result.set_model_unet_function_wrapper(stall)
    """
    found = search(server, video("slow", slow=graphs.script(stall, value=link("model"))))
    now, balanced = (found["rows"][name] for name in ("now", "balanced"))
    assert balanced["seconds"] < now["seconds"] == pytest.approx(24, abs=1)
    assert found["renders"] == len(rendered(found)) + 1  # only the sparse trial ran twice


def test_a_sampler_with_a_cache_of_its_own_gives_no_reference(server):
    code = "result = value.clone()\n"
    code += "result.set_model_unet_function_wrapper(lambda _, given: given['input'] / 2)"
    graph = video("cache", cache=graphs.script(code, value=link("model")))
    found = search(server, graph, trials=["now"])
    assert found["rows"]["exact"]["remark"] == str(say("search.exact_unseen"))
    assert not any(row["grade"] for row in found["rows"].values())
    assert rendered(search(server, graph)) == {"now"}


def test_a_stage_that_is_left_out_keeps_its_own_setting(server):
    graph = video("pick", pick=graphs.select(link("model"), "sdpa"))
    server.run(graph)
    assert [x["id"] for x in ask(server, "plan", graph)[1]["stages"]] == ["sampler", "second"]
    for left_out, searched in (("sampler", "second"), ("second", "sampler")):
        row = search(server, graph, leave_out=[left_out], trials=["fast"])["rows"]["fast"]
        assert [(x["id"], x["selector"]) for x in row["edits"]["samplers"]] == [(searched, None)]
        assert 30 < row["seconds"] < 42  # the stage that stays takes 30
        server.run(trials.graph_of(row["prompt"]))
        asked = {call["node_id"]: call["requested"] for call in server.report()["calls"]}
        assert asked == {left_out: "sdpa", searched: "sparse"}
    patch = "TestPatchSageAttention", {"model": link("model")}
    assert (
        "cannot keep" in ask(server, "plan", video("p", p=patch), leave_out=["second"])[1]["error"]
    )
    own = video(p=patch, second=graphs.sampler("p", latent="sampler"))
    assert not search(server, own, leave_out=["second"], trials=[])["rows"]["exact"]["edits"][
        "bypass"
    ]


def test_the_other_side_of_a_switch_is_not_timed_or_changed_though_it_is_cached(server):
    sides = {"on_true": link("second"), "on_false": link("other"), "switch": False}
    graph = video(other=graphs.sampler(steps=5), switch=("ComfySwitchNode", sides))
    graph["decode"][1]["samples"] = link("switch")
    server.run(graph)
    sides["switch"] = True
    server.run(graph)
    rows = search(server, graph, trials=["now", "fast"])["rows"]
    assert rows["now"]["seconds"] == pytest.approx(24, abs=1)
    assert [each["id"] for each in rows["fast"]["edits"]["samplers"]] == ["sampler", "second"]


def test_only_nodes_that_sample_are_stages(server):
    talk = {"model": link("model"), "text": link("text"), "latent": link("latent")}
    depth = "TestDepth", {"model": link("model"), "images": link("decode")}
    graph = video("talk", talk=("TestTalkToVideo", talk), depth=depth)
    graph["video"][1]["images"] = link("depth")
    assert [x["id"] for x in ask(server, "plan", graph)[1]["stages"]] == ["sampler", "second"]


def test_searches_take_turns_and_their_results_survive_a_restart(server):
    ids = [post(server, "searches", video(), name=x, trials=["fast"])[1]["id"] for x in "abc"]
    assert trials.read(server, ids[1])["state"] == "queued"
    assert post(server, f"searches/{ids[1]}/cancel")[1]["state"] == "cancelled"
    before = [trials.result(server, each) for each in ids]
    assert [(x["state"], x["renders"] > 0) for x in before] == [
        *(("finished", True), ("cancelled", False), ("finished", True))
    ]
    record = server.home / "searches" / ids[2] / "search.json"
    record.write_text(record.read_text("utf-8").replace('"finished"', '"running"'), "utf-8")
    (server.home / "searches" / ids[1] / "search.json").write_text("{")
    server.run_code("from support import described; described.restart()")
    assert trials.read(server, ids[0]) == before[0] and before[0]["out_of_date"] is None
    died = trials.read(server, ids[2])
    assert (died["state"], died["progress"]) == ("failed", None) and "ComfyUI stopped" in texts(
        died
    )[0]
    assert server.request(f"/attention_router/searches/{ids[1]}")[0] == 404
    post(server, f"searches/{ids[0]}/trials", trials=["now"])
    assert trials.result(server, ids[0])["rows"]["now"]["measure"]["psnr"] > 10
    server.request("/attention_router/settings", {"precision": "exact"})
    assert "precision" in trials.read(server, ids[0])["out_of_date"]
    assert post(server, f"searches/{ids[0]}/trials", trials=["careful"])[0] == 400


def test_a_remembered_row_applies_with_no_node_and_not_to_a_stage_that_was_left_out(server):
    graph = video() | {"model": ("TestUnetLoader", {"unet_name": "wan.safetensors"})}
    found = search(server, graph, leave_out=["second"], trials=["fast"])
    assert "same model file" in ask(server, "remember", id=found["id"], trial="fast")[1]["error"]
    found = search(server, graph, trials=["balanced"])
    assert ask(server, "remember", id=found["id"], trial="balanced")[1]["tone"] == "ok"
    entry = {"wan.safetensors": {"backend": "sparse", "error_budget": 0.08}}
    assert json.loads((server.home / "models.json").read_bytes()) == {"format": 1, "models": entry}
    assert ask(server, "check", graph, id=found["id"])[1] == {"changed": None, "in_use": "balanced"}
    assert ask(server, "plan", graph)[1]["expected"][:2] == ["now", "fast"]
    selected = (
        graph | video("pick", pick=graphs.select(link("model"), "auto")) | {"model": graph["model"]}
    )
    assert (
        "wins over it"
        in ask(server, "remember", selected, id=found["id"], trial="balanced")[1]["done"]
    )
    assert "names a model file" in search(server, video(), trials=[])["rows"]["exact"]["no_models"]


def test_each_output_is_compared_once_and_large_calls_give_a_time_for_attention(server):
    graph = graphs.wan(
        512,
        512,
        sampler=graphs.sampler(steps=1),
        decode=("TestDecode", {"samples": link("sampler"), "frames": 2}),
        inverted=("ImageInvert", {"image": link("decode")}),
        early=("PreviewImage", {"images": link("inverted")}),
        twice=("PreviewImage", {"images": link("decode")}),
        sound=("PreviewAudio", {"audio": link("decode", 1)}),
        out=("SaveImage", {"images": link("decode"), "filename_prefix": "a"}),
    )
    found = search(server, graph, trials=["now"])
    now = found["rows"]["now"]
    assert found["outputs"] == ["Save Image", "Preview Image #early", "Preview Audio"]
    assert [(x["frames"], bool(x["sample_rate"])) for x in now["footage"].values()] == [
        *[(2, False)] * 2,
        (0, True),
    ]
    server.run(graph)
    times = {x["name"]: x["estimate"] for x in ask(server, "plan", graph)[1]["trials"]}
    assert times["fast"] < times["careful"] < times["now"] < times["exact"]
    assert 0 < now["attention_seconds"] <= now["seconds"] and now["measure"]["audio_snr"] > 10


def test_a_failure_is_a_row_and_the_rest_go_on(server):
    code = """
if "sage" in ran and "sparse" not in ran:
    raise torch.cuda.OutOfMemoryError("CUDA out of memory")
budgets = {layer.budget for layer in calls.router().ledger.current.sparse_layers.values()}
if budgets == {0.04}:
    raise ValueError("my secret prompt")
if budgets == {0.08}:
    result = value[:3]
"""
    found = search(server, spoilt(code), trials=["now", *LEVELS])
    rows = found["rows"]
    assert [states(found)[x] for x in ("now", *LEVELS)] == ["failed", "failed", "done", "done"]
    assert rows["now"]["remark"] == str(say("search.out_of_memory", node="TestScript"))
    assert rows["balanced"]["remark"] == str(say("search.other_length"))
    assert rows["balanced"]["measure"] is None and rows["fast"]["measure"]["psnr"] > 10
    assert "my secret prompt" in rows["careful"]["remark"] and "secret" not in found["markdown"]
    assert "Described GPU" in found["markdown"] and "ComfyUI 0." in found["markdown"]


def test_without_an_exact_result_the_others_still_give_their_times(server):
    found = search(server, spoilt("assert ran != {'sdpa'}"), trials=["again", "now", "fast"])
    assert [states(found)[x] for x in ("exact", "now", "fast")] == ["failed", "done", "done"]
    assert str(say("search.no_reference")) in texts(found) and not found["rows"]["fast"]["grade"]
    assert found["recommended"] == "now"


def test_a_workflow_that_does_not_repeat_itself_is_told_so_and_gets_no_sparse(server):
    code = "import time; torch.manual_seed(time.time_ns()); result = torch.rand_like(value)"
    found = search(server, spoilt(code))
    assert rendered(found) == {"now", "balanced", "exact", "again"}
    assert str(say("search.does_not_repeat")) in texts(found) and found["recommended"] == "now"
    assert found["rows"]["again"]["measure"]["psnr"] < 40


def test_a_loaders_option_is_switched_off_and_an_unknown_patch_is_named(server):
    graph = video() | {"model": ("TestLoaderWithSage", {"sage_attention": "auto"})}
    found = search(server, graph, trials=["now"])
    assert [found["rows"][name]["backends"] for name in ("exact", "now")] == [["sdpa"], ["patch"]]
    (option,) = found["rows"]["exact"]["edits"]["options"]
    assert (option["id"], option["widget"], option["value"]) == (
        "model",
        "sage_attention",
        "disabled",
    )
    found = search(server, video("patch", patch=("TestUnknownPatch", {"model": link("model")})))
    outranked = say("search.outranked", node="KSampler #sampler", who="TestUnknownPatch")
    assert str(outranked) in texts(found)
    assert rendered(found) == {"now"}
    assert not any(row["edits"] for row in found["rows"].values())


def test_paid_nodes_and_savers_on_the_way_never_run_and_the_user_is_told_first(server):
    graph = video(
        saver=("TestSaveAndHandOn", {"images": link("decode"), "filename_prefix": "a"}),
        paid=("TestPaid", {"images": link("saver")}),
        out=("PreviewImage", {"images": link("paid")}),
        latents=("SaveLatent", {"samples": link("sampler"), "filename_prefix": "b"}),
    )
    warnings = ask(server, "plan", graph)[1]["warnings"]
    assert warnings[0] == str(say("search.paid_after", nodes="TestPaid")) and len(warnings) == 2
    assert "Latent" in warnings[1] and not files(server, "output/latents")
    found = search(server, graph, trials=[])
    assert states(found)["exact"] == "done" and {*warnings} < {*texts(found)}


@pytest.mark.parametrize("method", ["vsa", "sla", "sol-attn"])
def test_sparse_attention_that_a_model_is_trained_for_stays_in_every_trial(server, method):
    patch = "TestBlockSparseAttention", {"model": link("model"), "selection": method}
    found = search(server, video("patch", patch=patch), trials=["now", "fast"])
    rows, is_trained = found["rows"], method != "sol-attn"
    warning = str(say("search.trained_sparse", nodes="TestBlockSparseAttention"))
    assert (warning in texts(found)) == ("patch" in rows["exact"]["backends"]) == is_trained
    assert (rows["fast"]["remark"] == str(say("search.already_sparse"))) == is_trained
    assert [x["id"] for x in rows["exact"]["edits"]["bypass"]] == ([] if is_trained else ["patch"])
    assert not any("turn that off" in text for text in texts(found))


HONOUR_PREFERENCES = """
import functools, attention_router
from comfy.ldm.modules import attention
from support import trials
def wrap_attn(function):
    inner = wrap_attn.older(function)
    @functools.wraps(inner)
    def wrapper(*args, preferred_attention=None, **kwargs):
        is_open = preferred_attention and "_inside_attn_wrapper" not in kwargs
        return (preferred_attention.function if is_open else inner)(*args, **kwargs)
    return wrapper
attention_router.uninstall()
wrap_attn.older, attention.wrap_attn = attention.wrap_attn, wrap_attn
trials.enlist()
"""


def test_no_trial_takes_a_checkpoints_sparse_attention_from_it(server):
    kind, tag = "TinySamplerTrainedSparse", {"tag": ""}
    graph = {
        "model": ("TinyLoader", tag),
        "image": ("TinyImage", tag),
        "sampler": (kind, {"model": link("model"), "images": link("image"), **tag}),
        "out": ("PreviewImage", {"images": link("sampler")}),
    }
    server.run_code(HONOUR_PREFERENCES)
    try:
        found = search(server, graph, trials=["now", "fastest", "fast"])
        server.run(graph)
        plan = ask(server, "plan", graph)[1]
    finally:
        server.run_code(
            "from comfy.ldm.modules import attention as a; a.wrap_attn = a.wrap_attn.older"
        )
    done = [row for row in found["rows"].values() if row["state"] == "done"]
    assert {(*row["backends"], row["edits"]) for row in done} == {("patch", None)}
    assert found["rows"]["fast"]["remark"] == str(say("search.already_sparse"))
    assert plan["warnings"] == texts(found)[:1] == [str(say("search.trained_sparse", nodes=kind))]


@pytest.mark.parametrize(
    ("ruin", "words"),
    [
        ("images[::3] = torch.nan", "4 of 12 frames have NaN"),
        ("images[::3] = 0", "Far from exact"),
        ("sound['waveform'][..., 7] = torch.inf", "the sound has NaN"),
        ("sound['waveform'].normal_()", "The sound: Far"),
    ],
)
def test_a_ruined_8_bit_trial_is_red_and_is_no_yardstick(server, ruin, words):
    code = f"""
if "sage" in ran and "sparse" not in ran:
    parts = value.get_components()
    images, sound = parts.images, parts.audio
    {ruin}
"""
    graph = spoilt(code)
    graph["spoil"][1]["value"], graph["out"] = link("video"), video()["out"]
    graph["out"][1]["video"] = link("spoil")
    found = search(server, graph, trials=["now", "fast"])
    grade = found["rows"]["now"]["grade"]
    assert grade["tone"] == "error" and words in grade["words"] and found["recommended"] != "now"
    assert "8-bit" not in found["rows"]["fast"]["grade"]["words"]


def test_an_exact_result_with_nan_is_no_reference(server):
    found = search(server, spoilt("result = value * torch.nan"), trials=["again", "now"])
    assert {row["grade"]["tone"] for row in found["rows"].values() if row["grade"]} == {"error"}
    assert str(say("search.ruined_reference")) in texts(found) and found["recommended"] is None
    assert "dentical" not in found["markdown"]


def test_use_this_holds_only_for_the_workflow_that_was_tried(server):
    graph = video("pick", pick=graphs.select(link("model"), "auto"))
    found = search(server, graph, trials=[])

    def use(**changes):
        return ask(server, "use", graph | changes, id=found["id"], trial="exact")

    def selectors(**changes):
        return [each["selector"] for each in use(**changes)[1]["samplers"]]

    assert selectors(sampler=graphs.sampler("pick", 99, 3)) == ["pick", "pick"]
    assert selectors(other=graphs.sampler("pick"), seen=graphs.inspect("other")) == [None, None]
    wider = graph["latent"][0], graph["latent"][1] | {"width": 128}
    patched = {
        "patch": ("TestPatchSageAttention", {"model": link("model")}),
        "pick": graphs.select(link("patch"), "auto"),
    }
    for changes, culprit in (({"latent": wider}, "Empty"), (patched, "TestPatchSage")):
        status, answer = use(**changes)
        assert status == 400 and "differs" in answer["error"] and culprit in answer["error"]


@pytest.mark.parametrize("path", ["/attention_router/trials/cancel", "/interrupt"])
def test_cancel_ends_it_and_a_prompt_queued_meanwhile_keeps_its_own_setting(server, path):
    wait = """
import time
while "sparse" in ran:
    comfy.model_management.throw_exception_if_processing_interrupted()
    time.sleep(0.01)
"""
    graph = spoilt(wait)
    ask(server, "start", graph, trials=list(LEVELS), keep_seeds=True)
    server.wait_until(
        lambda: "careful (TestScript" in (trials.state(server)["progress"] or {}).get("text", "")
    )
    assert ask(server, "discard")[0] == 400
    other = server.queue(graphs.wan())
    server.request(path, {})
    found = trials.result(server)
    assert found["state"] == "cancelled" and states(found)["exact"] == "done"
    assert {found["rows"][name]["remark"] for name in LEVELS} == {str(say("search.cancelled"))}
    server.wait(other)
    assert {call["requested"] for call in server.report()["calls"]} == {"auto"}


@pytest.mark.parametrize(
    ("graph", "body", "words"),
    [
        (None, {}, str(say("search.no_prompt"))),
        (None, {"prompt": {"1": {"class_type": [], "inputs": {}}}}, str(say("search.no_prompt"))),
        (graphs.wan(), {}, str(say("search.no_output"))),
        (graphs.text_generate(), {}, str(say("search.no_sampler"))),
        (video(text=("NoSuchNode", {})), {}, "NoSuchNode"),
        (video() | {"model": MISSING, "seen": graphs.inspect("text")}, {}, "gone.sft"),
        (video(decode=("TestDecode", {"samples": link("gone")})), {}, "ComfyUI cannot run"),
        (video("pick", pick=BACKWARD), {}, str(say("widget.backward", start=0.9, end=0.1))),
        (video(), {"trials": [{}]}, "careful, balanced, fast"),
        (video(), {"leave_out": "second"}, "leave_out must be a list of some of these: sampler"),
        (video(), {"leave_out": ["sampler", "second"]}, str(say("search.all_left_out"))),
        (video(), {"leaveout": ["second"]}, "no field leaveout"),
        (video(), {"keep_seeds": "no"}, "keep_seeds must be"),
        (None, {"prompt": {"1": {"inputs": {}, "_meta": {"title": "Mine"}}}}, "Mine"),
        (video(odd=("TestDecode", {"samples": ["text", 1e999]})), {}, str(say("search.no_prompt"))),
        (video(), {"name": 5}, "name must be a string"),
    ],
)
def test_what_cannot_be_tried_is_refused_with_the_cause(described, graph, body, words):
    before = described.get("/attention_router/searches")
    status, answer = post(described, "searches", graph, **body)
    assert status == 400 and words in answer["error"]
    assert described.get("/attention_router/searches") == before


def test_a_broken_output_beside_a_sound_one_is_named(described):
    graph = video(preview=("PreviewImage", {"images": link("decode")}))
    graph["video"][1]["fps"] = -1
    assert "CreateVideo" in ask(described, "plan", graph)[1]["warnings"][0]
