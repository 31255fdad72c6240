"""Callers as the hooks describe them."""

from . import pack

_caller, AsCalled = pack.module("runtime.calls.caller"), pack.module("kernels.contract").AsCalled
Caller, Function, DIRECT = _caller.Caller, _caller.Function, _caller.DIRECT
SAMPLER, VAE = _caller.DIFFUSION, Caller("ops", _caller.COMFYUI)
TEXT_ENCODER = Caller("text encoder", _caller.COMFYUI)
WRAPPER = Caller(fallback=Function("wrapper", source="speedy"))
UNKNOWN_KEYWORD = pack.module("messages.message").say("route.unknown_keyword")


def comfy(runs="sdpa", kind="diffusion", limit="", only_because="", owner="comfy"):
    """A call of one of ComfyUI's functions. A compiled graph leaves it to the `owner` torch."""
    return Caller(kind, Function(owner, runs, only_because=only_because), limit=limit)


def overridden(runs="other", node="a node"):
    return SAMPLER._replace(model_function=Function("override", runs, node))


def preferring(runs="other", limit=""):
    return SAMPLER._replace(model_function=Function("preference", runs), limit=limit)


def library(backend="sage", owner="library", only_because="", function="attend"):
    called = AsCalled(backend, function, False)
    return Caller(fallback=Function(owner, backend, "", only_because, called), any_layout=True)
