"""Hardware that we lack: CPU tensors count as lying on it. And clocks that tests set."""

from dataclasses import asdict, replace

from . import pack

Device = pack.module("kernels.signature").Device
Traits = pack.module("kernels.contract").Traits
Verdict = pack.module("runtime.guards.self_test_cache").Verdict
Router = pack.module("runtime.routing.router").Router
api, timing = pack.module("runtime.api"), pack.module("runtime.calls.timing")


class DescribedGpu(pack.module("runtime.calls.hardware").Hardware):
    def __init__(self, kind="nvidia", arch=86, has_flash=True, name="Described GPU", **more):
        super().__init__()
        self.described = Device(kind, 0, name, arch, has_flash, **{"processors": 28, **more})

    def _examine(self, device):
        return self.described


class WithoutFlash(pack.module("runtime.calls.hardware").Hardware):
    """The real GPU, as the router sees it on Windows."""

    def _examine(self, device):
        return replace(super()._examine(device), has_flash=False)


def start_without_flash():
    api.start_over(Router(hardware=WithoutFlash())).hooks.install()


def trust(router, kernels, **traits):
    """They count as having passed the self-test."""
    verdicts, device = router.self_tests, router.hardware.main_device()
    for kernel in kernels:
        verdict = Verdict("working", "trusted", Traits(**traits))
        verdicts.store.put(verdicts.key(kernel, device), asdict(verdict))


def start(kernels=None, **gpu):
    """A new router on a described GPU, installed. `kernels` become its only backends."""
    runtime = api.start_over(Router(hardware=DescribedGpu(**gpu), kernels=kernels))
    runtime.hooks.install()
    return runtime.router


def restart():
    """A new router on the same files, GPU and backends."""
    old = api.current().router
    return api.start_over(Router(hardware=old.hardware, kernels=old.kernels.values())).router


def in_mode(monkeypatch, *mode):
    """Calls count as made in this execution mode, such as "capturing"."""
    for module in ("router", "state"):
        owner = pack.module(f"runtime.routing.{module}")
        monkeypatch.setattr(owner, "execution_mode_of", lambda *_: mode)


def has_run(monkeypatch):
    """Every kernel counts as having run each shape before."""
    always = property(lambda _: True, lambda *_: None)
    monkeypatch.setattr(pack.module("runtime.guards.health").Record, "has_run", always)


def inject_times(monkeypatch, sdpa_seconds=1.0):
    """A timed call takes its kernel's `seconds`."""

    def seconds_per_call(run, device, repeats):
        kernels = list(api.current().router.kernels.values())
        before = [kernel.calls for kernel in kernels]
        run()
        ran = [k for k, count in zip(kernels, before, strict=True) if k.calls > count]
        if ran:
            return getattr(ran[0], "seconds", 1e-6)
        return sdpa_seconds

    monkeypatch.setattr(timing, "seconds_per_call", seconds_per_call)
