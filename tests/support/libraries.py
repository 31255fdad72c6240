"""Puts the stand-ins in site/ in place of SageAttention and flash-attn."""

import sys
from contextlib import contextmanager
from pathlib import Path

from . import described, pack

SITE = Path(__file__).with_name("site")
PACKAGES = ("sageattention", "sageattn3", "flash_attn", "xformers")
sage, flash = (pack.module(f"kernels.backends.{x}") for x in ("sage", "flash"))


class AnyXformers(pack.module("kernels.backends.xformers").Xformers):
    """The self-test's process has no described GPU."""

    def device_refusals(self, device):
        return []


def _unload():
    for cached in (sage.core, sage.installed_build, sage._sage3, flash._entry):
        cached.cache_clear()
    names = [name for name in sys.modules if name.partition(".")[0] in PACKAGES]
    return {name: sys.modules.pop(name) for name in names}


def put_in_place():
    sys.path.insert(0, str(SITE))
    return _unload()


@contextmanager
def standing_in():
    real = put_in_place()
    try:
        yield
    finally:
        sys.path.remove(str(SITE))
        _unload()
        sys.modules.update(real)


def start(arch=89, **traits):
    """A router on a described GPU whose only backends are those libraries."""
    kernels = [sage.Sage(), sage.SageFp8(), sage.SageFp16Cuda(), sage.Sage3(), flash.Flash()]
    router = described.start(kernels, arch=arch)
    described.trust(router, kernels, **traits)
    return router
