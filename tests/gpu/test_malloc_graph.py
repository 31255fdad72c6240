"""Routed calls while comfy-aimdo records a model's allocations, as newer ComfyUI has it do."""

import json
import subprocess
import sys
from importlib.machinery import PathFinder

import pytest
from support import pack

CALLS = 12  # of three blocks in four recorded steps


def has_malloc_graph():
    """Importing aimdo here would set it up in this process."""
    package = PathFinder.find_spec("comfy_aimdo")
    return package and PathFinder.find_spec("malloc_graph", package.submodule_search_locations)


@pytest.mark.parametrize(
    ("backend", "tolerance"),
    [("sdpa", 0.01), ("triton", 0.01), ("int8", 0.06), ("kitchen", 0.06), ("auto", 0.06)],
)
def test_results_are_right_the_peak_is_true_and_nothing_is_held_twice(working, backend, tolerance):
    if not has_malloc_graph():
        pytest.skip("could not import 'comfy_aimdo.malloc_graph'")
    if backend not in ("sdpa", "auto"):
        working(backend)
    command = [sys.executable, "-m", "support.recorded_model", backend]
    done = subprocess.run(command, cwd=pack.ROOT / "tests", capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    found = json.loads(done.stdout.splitlines()[-1])
    print(found)
    ((ran, count),) = found["counts"].items()
    assert found["was recording"] and count == CALLS and (backend == "auto" or backend in ran)
    assert max(found["errors"]) < tolerance
    (least, most), true = found["reported"], found["true peak"]
    assert found["torch's counter"] < true / 2, "torch now counts the graph's memory itself"
    assert least == most and least == pytest.approx(true, rel=0.15)
    # A second copy of the kernel's memory would hold its result at least, which is as large as Q.
    assert found["reserved"] + found["physical"] < true + found["q"]
