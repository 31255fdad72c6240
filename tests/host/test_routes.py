import json

import pytest
from support import graphs, pack
from support.server import PromptFailed, Server
from support.shown import content_of

SETTINGS = "/attention_router/settings"


def test_a_setting_applies_without_a_restart(comfy):
    assert comfy.request(SETTINGS, {"backend": "SDPA"})[1]["backend"] == "sdpa"
    comfy.run(graphs.wan())
    requested = {call["requested"] for call in comfy.report()["calls"]}
    stored = json.loads((comfy.home / "settings.json").read_text())
    comfy.request(SETTINGS, {"backend": "auto"})
    assert requested == {"sdpa"} and (stored["format"], stored["backend"]) == (1, "sdpa")


@pytest.mark.parametrize(
    ("body", "content_type", "status", "cause"),
    [
        ({"backend": "quick"}, "application/json", 400, "backend is 'quick'"),
        ({"path": "settings.json"}, "application/json", 400, "is not a setting"),
        ([], "application/json", 400, "JSON object"),
        (b"{", "application/json", 400, "Expecting"),
        ({"backend": "x" * 5000}, "application/json", 413, "4096 bytes"),
        ({"backend": "sdpa"}, "text/plain", 415, "application/json"),
    ],
)
def test_bad_bodies_are_refused_with_the_cause(comfy, body, content_type, status, cause):
    answer = comfy.request(SETTINGS, body, content_type)
    assert answer[0] == status and cause in answer[1]["error"]
    assert comfy.get(SETTINGS)["backend"] == "auto"


@pytest.mark.parametrize("name", ["self_test", "clear_demotions"])
def test_routes_that_change_state_do_not_answer_get(comfy, name):
    assert comfy.request(f"/attention_router/{name}")[0] in (404, 405)


def test_node_and_command_benchmark_the_shapes_that_ran(comfy):
    ui = comfy.run(graphs.wan(out=("AttentionBenchmark", {"after": graphs.link("sampler")})))["out"]
    shapes = content_of(ui)["shapes"]
    expected = [
        f"32 tokens{keys}, 2 heads of size 128, bfloat16" for keys in ("", " attending to 16")
    ]
    assert [shape["call"] for shape in shapes] == expected
    assert all(0 < shape["results"][0]["error"] < 0.01 for shape in shapes)

    def saved():  # a second after a node ends
        file = comfy.home / "last-run.json"
        entries = json.loads(file.read_text())["entries"] if file.exists() else {}
        return [(shape["q_len"], shape["kv_len"]) for shape in entries.get("shapes", ())]

    comfy.wait_until(lambda: saved() == [(32, 32), (32, 16)])
    printed = pack.command("bench", "--json", env={"ATTENTION_ROUTER_HOME": str(comfy.home)})
    assert [shape["call"] for shape in json.loads(printed.stdout)["shapes"]] == expected


def test_with_an_lru_cache_a_reused_run_is_not_taken_for_the_stop_before_it(newest, tmp_path):
    def through(backend):
        pick = graphs.select(graphs.link("model"), backend, "error")
        return graphs.wan(pick=pick, sampler=graphs.sampler("pick", seed=1))

    with Server(newest, tmp_path, ("--cpu", "--cache-lru", "32"), warm=True) as comfy:
        comfy.settle()
        comfy.run(through("sdpa"))
        stopped = comfy.queue(through("flash"))
        with pytest.raises(PromptFailed):
            comfy.wait(stopped)
        comfy.run(through("sdpa"))
        report = comfy.report()
        before = comfy.get(f"/attention_router/page?prompt_id={stopped}")["content"]
    assert (report["run"]["status"], report["run"]["nodes"]["sampler"]) == ("finished", "cached")
    assert {(call["requested"], call["cached"]) for call in report["calls"]} == {("sdpa", True)}
    assert "error" not in {finding["severity"] for finding in report["findings"]}
    assert before["run"]["status"] == "stopped" and before["verdict"]["severity"] == "error"
