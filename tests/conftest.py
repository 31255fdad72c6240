import gc
import os

# Tests run in several processes, whose threads would only fight over the cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")
gc.set_threshold(200_000)  # each full collection walks all of torch

import pytest
import torch
from support import pack

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
for variable in ("ATTENTION_ROUTER", "ATTENTION_ROUTER_BACKEND"):
    os.environ.pop(variable, None)
pack.load()

from attention_router.runtime import api
from attention_router.runtime.routing.router import Router
from attention_router.runtime.system import sync
from support import calls, described

pytest_plugins = ["support.skips"]
SERVER_FIXTURES = ("comfy", "site", "described", "beside", "prefix")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share a ComfyUI or Wine server go to one process, so that it starts only once.

    Slow tests go first, so that no process is left to finish alone.
    """
    for item in items:
        if server := next((name for name in SERVER_FIXTURES if name in item.fixturenames), None):
            item.add_marker(pytest.mark.xdist_group(f"{item.path.parent.name}-{server}"))
    items.sort(key=lambda item: not item.get_closest_marker("slow"))


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """Each test has a new router, and a new folder for it."""
    monkeypatch.setenv("ATTENTION_ROUTER_HOME", str(tmp_path / "home"))
    api.start_over(Router())
    yield tmp_path / "home"
    api.current().router.self_tests.may_precompile = False
    api.uninstall()


@pytest.fixture
def public():
    """The package, installed."""
    api.install()
    return pack.load()


@pytest.fixture
def enlist():
    """Makes these the only backends. With `trusted`, they count as having passed the self-test.

    `auto` then follows its rule to the letter, on calls of any length.
    """

    def enlist(*kernels, trusted=True, gpu=None, **traits):
        router = described.start(kernels, **(gpu or {}))
        described.trust(router, kernels if trusted else (), **traits)
        calls.configure(sage_min_tokens=0, never_slower=False)
        return kernels[0]

    return enlist


@pytest.fixture
def pass_time(monkeypatch):
    """Moves the clock that retries go by."""
    now = [1000.0]
    monkeypatch.setattr(sync, "monotonic", lambda: now[0])
    return lambda seconds: now.__setitem__(0, now[0] + seconds)


@pytest.fixture
def runs_triton(monkeypatch):
    """On the GPU where there is one, else in Triton's interpreter."""
    if not torch.cuda.is_available():
        pytest.importorskip("triton", minversion="3.8")
        from support import interpreter

        interpreter.prepare(monkeypatch)
