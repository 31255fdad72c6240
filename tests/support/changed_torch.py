"""Loads the pack on a torch that lacks one private name, or has changed it, in a fork for each.

torch's own Python needs many of them, so the change is seen only by the pack's code.
"""

import json
import os
import sys
import tempfile
import traceback
from operator import attrgetter

import torch
import torch.nn.attention.bias
import torch.nn.functional as F

from . import pack

NATIVE = F.scaled_dot_product_attention


def is_the_pack_asking():
    return sys._getframe(2).f_globals["__name__"].startswith("attention_router.")


def change(path, how):
    inside, _, name = f"torch.{path}".removesuffix(".__code__").rpartition(".")
    owner = attrgetter(inside)(sys.modules[__name__])
    old = getattr(owner, name)

    def changed():
        if how == "removed":
            raise AttributeError(name)
        if inside.endswith("aten"):
            return torch.ops.aten.add
        return (lambda one, two, three, *, required: None) if callable(old) else "another type"

    if isinstance(owner, type):

        def get(_, instance, kind):
            return changed() if instance is None else old.__get__(instance)

        setattr(owner, name, type("Hidden", (), {"__get__": get})())
        return

    def look_up(self, asked):
        if asked == name and is_the_pack_asking():
            return changed()
        return base.__getattribute__(self, asked)

    def look_further(self, asked):
        if asked == name or not hasattr(base, "__getattr__"):
            raise AttributeError(asked)
        return base.__getattr__(self, asked)

    base = type(owner)
    members = {"__getattribute__": look_up, "__getattr__": look_further}
    owner.__class__ = type(base.__name__, (base,), members)


class Model(torch.nn.Module):
    def forward(self, q, mask):
        return F.scaled_dot_product_attention(q, q, q, mask)


def outcome(path):
    router = pack.load()
    router.install()
    from . import calls, described

    q, mask = torch.randn(1, 2, 16, 64), torch.randn(16, 16)
    for on_gpu in (False, True):
        if on_gpu:
            described.start([])
        for autocast in (False, True):
            with torch.autocast("cpu", enabled=autocast):
                expected = NATIVE(q, q, q, mask)
                assert torch.equal(Model()(q, mask), expected)
        was_routed = bool(calls.rows())
        assert torch.equal(router.attention(q, q, q), NATIVE(q, q, q))
    offsets, packed = torch.tensor([0, 16]), q[0].transpose(0, 1)
    out = router.attention_varlen(packed, packed, packed, offsets, offsets, 16, 16)
    assert torch.allclose(out.transpose(0, 1), NATIVE(q, q, q)[0], atol=1e-5)
    noticed = not pack.module("kernels.torch_compat").NAMES[path].fits
    warnings = [each.id for each in calls.notes("hook-skipped")]
    return {"routed": was_routed, "warnings": warnings, "noticed": noticed}


def main(how, *paths):
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["ATTENTION_ROUTER_HOME"] = folder
        sys.pycache_prefix, sys.dont_write_bytecode = folder, False
        for path in paths:
            if not (child := os.fork()):
                try:
                    change(path, how)
                    print(json.dumps([path, outcome(path)]), flush=True)
                except BaseException:
                    traceback.print_exc()
                os._exit(0)
            os.waitpid(child, 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
