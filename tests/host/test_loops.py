"""A node in a loop runs under another id each turn, and is known by its own."""

import pytest
from support import graphs, trials
from support.graphs import link, sampler, script, select
from support.server import PromptFailed

TURNS, CALLS_PER_TURN = 3, 8


def looped(model="model", initial="latent", last="sampler", **nodes):
    return (
        graphs.wan(
            start=("TestStartLoop", {"initial": link(initial), "turns": TURNS, "end": "end"}),
            sampler=sampler(model, latent="start"),
            end=("TestEndLoop", {"result": link("start", 1), "next": link(last)}),
            out=graphs.inspect("end"),
        )
        | nodes
    )


def deciders(report):
    return {(row["node_id"], row["requested"], row["decided_by"]) for row in report["calls"]}


def test_all_turns_count_for_the_sampler_and_its_selector(comfy):
    comfy.run(looped("pick", pick=select(link("model"), "sdpa")))
    report = comfy.report()
    assert deciders(report) == {("sampler", "sdpa", "selector pick")}
    assert sum(row["count"] for row in report["calls"]) == TURNS * CALLS_PER_TURN
    assert [node["node_id"] for node in report["nodes"]] == ["sampler"]
    assert report["run"]["nodes"]["sampler"] == "ran"
    code = "from support import calls; nodes = calls.router().ledger.current.nodes\n"
    timed = script(code + "result = [x.seconds for x in nodes.values()]", value=link("end"))
    graph = looped(timed=timed, out=graphs.inspect("timed"))
    seconds = dict(zip(graph, comfy.run(graph)["out"]["seen"][0]["value"], strict=True))
    assert seconds["sampler"] > seconds["start"] > 0


def test_a_selector_inside_the_loop_is_credited_and_one_before_it_does_not_leak(comfy):
    inside = looped(pick=select(link("start"), "sdpa"), sampler=sampler(latent="pick"))
    comfy.run(inside)
    report = comfy.report()
    assert deciders(report) == {("sampler", "sdpa", "selector pick")}
    assert [(x["node_id"], x["requested"]) for x in report["selectors"]] == [("pick", ["sdpa"])]
    between = script("result = dict(value)", value=link("start"))
    nodes = {"pick": select(link("latent"), "sdpa"), "between": between}
    comfy.run(looped(initial="pick", sampler=sampler(latent="between"), **nodes))
    assert deciders(comfy.report()) == {("sampler", "auto", "setting")}


def test_a_failure_is_laid_on_the_node_in_the_body(comfy):
    with pytest.raises(PromptFailed):
        comfy.run(looped(last="fails", fails=script("1 / 0", value=link("sampler"))))
    report = comfy.report()
    assert "TestScript" in report["lead"][0] and "node-failed:fails" in report["run"]["findings"]


def test_the_search_tells_the_trials_of_a_looped_sampler_apart(described):
    decode = "TestDecode", {"samples": link("end")}
    graph = looped(decode=decode, out=("PreviewImage", {"images": link("decode")}))
    described.run_code("from support import trials; trials.enlist()")
    try:
        rows = trials.search(described, graph, trials=["now", "fast"])["rows"]
    finally:
        described.run_code("from support import trials; trials.dismiss()")
    assert [rows[x]["state"] for x in ("exact", "now", "fast")] == ["done"] * 3
    assert "sdpa" in rows["exact"]["backends"] and "sparse" in rows["fast"]["backends"]
    assert rows["fast"]["measure"] and rows["fast"]["edits"] and rows["fast"]["seconds"] > 0
