"""Find the fastest setting in a real ComfyUI, through its routes."""

import pytest
from attention_router.messages.message import say
from support import graphs, trials
from support.graphs import link
from support.trials import ask, search, video

LEVELS = "careful", "balanced", "fast"
BACKWARD = graphs.select(link("model"), "sdpa", start_percent=0.9, end_percent=0.1)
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
    assert states(found) == dict.fromkeys(("exact", "now", *LEVELS), "done") | {
        "fastest": "left out"
    }
    assert [rows[name]["backends"][0] for name in ("exact", "now", "fast")] == [
        "sdpa",
        "comfy",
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
    assert (shown["frames"], shown["fps"], shown["has_sound"]) == (12, 12, True)
    kept = files(server, f"temp/attention-router-{found['id']}")
    assert len(kept) == 5 * 13  # twelve frames and a sound each, and no reference
    assert ask(server, "discard") == (200, {"search": None}) and not any(x.exists() for x in kept)


def test_it_works_in_every_release_and_says_why_a_machine_cannot_run_a_trial(comfy):
    graph = video(sampler=graphs.sampler(seed=1, steps=1))
    planned = {each["name"]: each for each in ask(comfy, "plan", graph)[1]["trials"]}
    assert all("NVIDIA" in planned[name]["remark"] for name in LEVELS)
    found = search(comfy, graph)
    assert found["rows"]["exact"]["seconds"] > 0 and str(say("search.repeats")) in texts(found)
    assert found["rows"]["fastest"]["state"] == "left out" and not files(comfy, "output/video")
    ask(comfy, "discard")


def test_an_earlier_run_gives_the_time_and_shows_what_is_futile_until_the_size_changes(server):
    server.request("/attention_router/settings", {"sparse_min_tokens": 64})
    graph = spoilt("")
    assert ask(server, "plan", graph)[1]["seconds"] is None
    server.run(graph | {"sampler": graphs.sampler(steps=3)})
    plan = ask(server, "plan", graph)[1]
    left_out = {x["name"]: x["remark"] for x in plan["trials"] if x["state"] == "left out"}
    assert plan["seconds"] > 0 and left_out.keys() == {*LEVELS} and "64" in left_out["fast"]
    graph["latent"][1]["width"] = 256
    assert {x["state"] for x in ask(server, "plan", graph)[1]["trials"]} == {"waiting"}


def test_a_trial_that_would_repeat_another_is_left_out_and_one_that_was_timed_runs_twice(server):
    slow = """
    import time
    from support import described
    timed = described.timing.seconds_per_call
    described.timing.seconds_per_call = lambda *x: time.sleep(0.01) or timed(*x)
    """
    server.run_code(slow)
    graph = video(
        counter=counted("run", "second"), decode=("TestDecode", {"samples": link("counter")})
    )
    found = search(server, graph, trials=["fastest"])
    assert found["rows"]["fastest"]["backends"] == ["sage"] and len(runs(server)) == 3
    assert found["rows"]["exact"]["remark"] == str(say("search.cold"))
    found = search(server, graph, trials=["now", "fastest"])
    assert found["rows"]["fastest"]["remark"] == str(
        say("search.would_repeat", other=say("trial.now"))
    )
    assert found["rows"]["now"]["grade"]["words"] == str(say("grade.yardstick"))


def test_a_trial_that_had_to_load_its_model_anew_runs_twice(server):
    slow_once = """
    import builtins, time
    usual = comfy.model_management.load_models_gpu
    def load_models_gpu(*args, **kwargs):
        if len(builtins.runs) == 2:
            comfy.model_management.load_models_gpu = usual
            time.sleep(1.5)
        return usual(*args, **kwargs)
    comfy.model_management.load_models_gpu = load_models_gpu
    """
    server.run_code(slow_once)
    decode = ("TestDecode", {"samples": link("counter")})
    search(server, video(counter=counted("run", "second"), decode=decode), trials=["again", "now"])
    assert len(runs(server)) == 4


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
    assert found["outputs"] == ["Save Image", "Preview Image", "Preview Audio"]
    assert [(x["frames"], x["has_sound"]) for x in now["footage"].values()] == [
        *[(2, False)] * 2,
        (0, True),
    ]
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
    assert found["rows"]["fast"]["remark"] == str(say("search.no_reference"))
    assert found["recommended"] == "now"


def test_a_workflow_that_does_not_repeat_itself_is_told_so_and_gets_no_sparse(server):
    code = "import time; torch.manual_seed(time.time_ns()); result = torch.rand_like(value)"
    found = search(server, spoilt(code), trials=["again", "fast"])
    assert str(say("search.does_not_repeat")) in texts(found) and found["recommended"] == "exact"
    assert found["rows"]["again"]["measure"]["psnr"] < 40


def test_a_loaders_option_is_switched_off_and_an_unknown_patch_is_named(server):
    graph = video() | {"model": ("TestLoaderWithSage", {"sage_attention": "auto"})}
    found = search(server, graph, trials=["now"])
    assert [found["rows"][name]["backends"] for name in ("exact", "now")] == [["sdpa"], ["comfy"]]
    (option,) = found["rows"]["exact"]["edits"]["options"]
    assert (option["id"], option["widget"], option["value"]) == (
        "model",
        "sage_attention",
        "disabled",
    )
    found = search(server, video("patch", patch=("TestUnknownPatch", {"model": link("model")})))
    assert str(say("search.outranked", node="KSampler", who="TestUnknownPatch")) in texts(found)
    assert {states(found)[name] for name in ("fastest", *LEVELS)} == {"left out"}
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
    assert (warning in texts(found)) == ("comfy" in rows["exact"]["backends"]) == is_trained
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
        found = search(server, graph)
        server.run(graph)
        plan = ask(server, "plan", graph)[1]
    finally:
        server.run_code(
            "from comfy.ldm.modules import attention as a; a.wrap_attn = a.wrap_attn.older"
        )
    done = [row for row in found["rows"].values() if row["state"] == "done"]
    assert {(*row["backends"], row["edits"]) for row in done} == {("comfy", None)}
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
    ask(server, "start", graph, trials=list(LEVELS))
    server.wait_until(
        lambda: "careful (TestScript" in (trials.state(server)["progress"] or {}).get("text", "")
    )
    assert ask(server, "start", graph)[0] == ask(server, "discard")[0] == 400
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
        (graphs.wan(), {}, str(say("search.nothing_to_try"))),
        (video(text=("NoSuchNode", {})), {}, "NoSuchNode"),
        (video(decode=("TestDecode", {"samples": link("gone")})), {}, "ComfyUI cannot run"),
        (video("pick", pick=BACKWARD), {}, str(say("widget.backward", start=0.9, end=0.1))),
        (video(), {"trials": [{}]}, "careful, balanced, fast"),
    ],
)
def test_what_cannot_be_tried_is_refused_with_the_cause(described, graph, body, words):
    status, answer = ask(described, "start", graph, **body)
    assert status == 400 and words in answer["error"] and trials.state(described) is None
