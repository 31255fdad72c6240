"""A real ComfyUI that aborts, is killed or is closed, and what its next start says."""

import os
import signal

import pytest
from support import graphs, server
from support.graphs import link, sampler, script

START = """
import os
from support import calls, described, faulty
def spoil(out, *_):
    if kernel.calls == {dies_at}:
        os.abort()
    return out
kernel = faulty.Timed(spoil=spoil)
router = calls.router()
router.hardware, router.kernels = described.DescribedGpu(), {{"sage": kernel}}
described.trust(router, [kernel])
calls.configure(never_slower=False, sage_min_tokens=0)
"""
PATCH = """
import os
result = value.clone()
result.add_object_patch("diffusion_model.blocks.1.self_attn.forward", lambda *_, **__: os.abort())
"""


@pytest.fixture
def start(newest, tmp_path):
    return lambda: server.Server(newest, tmp_path, warm=True)


def deaths(comfy):
    return [each for each in comfy.report()["findings"] if each["kind"] == "process-died"]


def die_in(comfy, graph):
    try:
        comfy.queue(graph)
    except OSError:  # it may be gone before it answers
        pass
    comfy.process.wait()
    assert "Fatal Python error: Aborted" in comfy.log()


def backends(comfy):
    return {call["backend"] for call in comfy.report()["calls"]}


def test_a_backend_that_aborts_is_named_and_watched_and_then_set_aside(start):
    with start() as comfy:
        comfy.run_code(START.format(dies_at=4))
        die_in(comfy, graphs.wan())
    with start() as comfy:
        (death,) = deaths(comfy)
        assert "while KSampler was running. Its attention had run on sage." in death["summary"]
        assert "now watches sage" in death["fix"] and not comfy.report()["demotions"]
        assert comfy.report()["verdict"]["severity"] == "warning"
        comfy.run_code(START.format(dies_at=4))
        patch = script(PATCH, value=link("model"))
        die_in(comfy, graphs.wan(patch=patch, sampler=sampler("patch")))
    with start() as comfy:
        (death,) = deaths(comfy)
        assert "did not end there" in death["fix"] and "Bypass TestScript" in death["fix"]
        assert not comfy.report()["demotions"]
        comfy.run_code(START.format(dies_at=3))
        die_in(comfy, graphs.wan())
    with start() as comfy:
        assert "It ended inside sage" in deaths(comfy)[0]["fix"]
        comfy.run_code(START.format(dies_at=0))
        comfy.run(graphs.wan())
        assert backends(comfy) == {"sage", "sdpa"}  # cross-attention is another class of shape
        assert [each["backend"] for each in comfy.report()["demotions"]] == ["sage"]
        assert deaths(comfy) == []
        code = "import os; F.scaled_dot_product_attention(*torch.ones(3, 1, 1, 8, 8)); os.abort()"
        die_in(comfy, {"node": script(code), "out": graphs.inspect("node")})
    with start() as comfy:
        (death,) = deaths(comfy)
        assert "had run on sdpa" in death["summary"] and "No quick backend" in death["fix"]


def test_a_kill_while_idle_and_a_close_during_a_node_raise_no_alarm(start, tmp_path):
    with start() as comfy:
        comfy.run(graphs.wan())
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        with start() as comfy:
            assert "ended suddenly" not in comfy.log()
            began = tmp_path / number.name
            code = f"import time; open({str(began)!r}, 'w'); time.sleep(99)"
            comfy.queue({"slow": script(code), "out": graphs.inspect("slow")})
            comfy.wait_until(began.exists)
            os.kill(comfy.process.pid, number)
            comfy.wait_until(lambda: comfy.process.poll() is not None)
    with start() as comfy:
        assert deaths(comfy) == [] and len(list(comfy.home.glob("running/*.record"))) == 1
