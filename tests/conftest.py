import os
from dataclasses import asdict

import pytest
import torch
from support import pack

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
for variable in ("ATTENTION_ROUTER", "ATTENTION_ROUTER_BACKEND"):
    os.environ.pop(variable, None)
pack.load()

from attention_router.kernels.base import Traits
from attention_router.kernels.registry import KERNELS
from attention_router.kernels.signature import Device
from attention_router.runtime.calls import describe as signature
from attention_router.runtime.calls import scope
from attention_router.runtime.guards import demotions, fault_flags
from attention_router.runtime.guards import fingerprint as identity
from attention_router.runtime.guards import verdicts as backends
from attention_router.runtime.hooks import lifecycle
from attention_router.runtime.routing import last_run, ledger, tuner
from attention_router.runtime.system import findings, host, settings
from attention_router.runtime.tools import bench

CACHES = (backends.VERDICTS, demotions.CRASHES, tuner.TIMINGS, bench.RESULTS, last_run.STORED)


def _restart():
    """Forgets all that a restart of the process would."""
    fault_flags.collect()
    for cache in CACHES:
        cache.reload()
    for state in (
        demotions._demoted,
        fault_flags._slots,
        scope.PROCESS.watches,
        scope.PROCESS.planned,
    ):
        state.clear()
    backends.load_problem.cache_clear()
    findings.withdraw("")
    ledger.clear()
    settings.refresh()


@pytest.fixture
def restart():
    return _restart


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("ATTENTION_ROUTER_HOME", str(tmp_path / "home"))
    _restart()
    yield tmp_path / "home"
    lifecycle.uninstall()
    host.reset()


@pytest.fixture
def router():
    lifecycle.install()
    return pack.load()


@pytest.fixture
def describe_cpu_as(monkeypatch):
    """Describes hardware that we lack: CPU tensors then count as lying on that device."""

    def describe(kind="nvidia", arch=86, has_flash=True):
        device = Device(kind, 0, "Described GPU", arch, has_flash)
        monkeypatch.setattr(signature, "describe_device", lambda _: device)
        ledger.clear()
        return device

    return describe


@pytest.fixture
def enlist(monkeypatch, describe_cpu_as, router):
    """Makes these the only backends. With `trusted`, they count as having passed the self-test."""

    def enlist(*kernels, trusted=True, has_flash=True, **traits):
        device = describe_cpu_as(has_flash=has_flash)
        for name in list(KERNELS):
            monkeypatch.delitem(KERNELS, name)
        for kernel in kernels:
            monkeypatch.setitem(KERNELS, kernel.name, kernel)
            if trusted:
                verdict = backends.Verdict("working", "trusted", Traits(**traits))
                backends.VERDICTS.put(identity.of(kernel, device), asdict(verdict))
        settings.save({"sage_min_tokens": 0})
        return kernels[0]

    return enlist
