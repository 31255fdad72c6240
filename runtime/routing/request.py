"""Who decides a call's backend, and the route that comes of it."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ...kernels.registry import ADAPTERS
from ..calls.scope import DIRECT, WRAPPED, Choice, Origin
from ..calls.sparse_options import USUAL_OPTIONS, SparseOptions
from ..system.host import Host
from ..system.settings import Settings


class SparseRoute(NamedTuple):
    variant: str  # the dense kernel whose arithmetic it uses
    most_that_pays: float  # as a share of the blocks


@dataclass(frozen=True)
class Route:
    backend: str
    reasons: tuple[str, ...]
    requested: str
    decided_by: str
    exact: bool = False  # lossy kernels were ruled out
    unmasked: bool = False  # the keys that the mask hides are dropped, and the mask with them
    untouched: bool = False  # the library that a pack called runs it, with no guard
    lost: str = ""  # the selector that something outranked
    origin: Origin = field(default=DIRECT, compare=False, repr=False)
    is_as_asked: bool = False  # another backend is what the requested name means for this call
    sparse: SparseRoute | None = None

    @property
    def contender(self) -> str:
        return self.backend + UNMASKED * self.unmasked


@dataclass(frozen=True)
class Request:
    backend: str
    decided_by: str
    origin: Origin = DIRECT
    strict: bool = False
    exact_because: str = ""  # why lossy kernels are ruled out, if they are
    explicit: bool = False  # from a selector or use()
    by_flag: bool = False
    lost: str = ""
    sparse: SparseOptions = USUAL_OPTIONS
    dense_because: str = ""  # why `sparse` is ruled out, if it is

    @property
    def names_a_kernel(self) -> bool:
        return self.backend in ADAPTERS

    @property
    def must_run_as_asked(self) -> bool:
        """Steps outside a selector's window are exact by the user's own wish."""
        return self.strict and self.names_a_kernel and not self.exact_because

    def route(self, contender: str, *reasons: str) -> Route:
        backend, unmasked = split_contender(contender)
        route = Route(backend, reasons, self.backend, self.decided_by, bool(self.exact_because))
        return replace(route, unmasked=unmasked, lost=self.lost, origin=self.origin)


# A contender is a way to run a call: a backend's name, alone or with this ending.
UNMASKED = " unmasked"


def split_contender(contender: str) -> tuple[str, bool]:
    return contender.removesuffix(UNMASKED), contender.endswith(UNMASKED)


def flag_governs(backend: str, origin: Origin) -> bool:
    """As in stock ComfyUI: never torch's own function, and only the exact flags reach text
    encoders and VAEs."""
    return origin.hosted and (backend in ("sdpa", "comfy") or not origin.host_exact)


def request_for(choice: Choice | None, origin: Origin, host: Host, settings: Settings) -> Request:
    """First the model, then a selector or use(), the library called, a flag, and the setting."""
    if choice is WRAPPED and origin.wrapper:
        origin = DIRECT
    library = origin.library
    if origin.model_choice or origin.override:
        backend = library.backend if library else "comfy"
        lost = choice.source if choice and choice.backend not in (backend, "comfy") else ""
        return Request(backend, "model", origin, lost=lost)
    if library and (choice is None or choice.backend == "comfy"):
        caller = f" in {library.pack}" if library.pack else ""
        return Request(library.backend, f"{library.called.function}{caller}", origin)
    if choice:
        request = Request(
            choice.backend, choice.source, origin, choice.strict, choice.exact_because, True
        )
        request = replace(request, sparse=choice.sparse)
    elif host.launch_backend and flag_governs(host.launch_backend, origin):
        flag = f"launch flag {host.launch_flag}"
        request = Request(host.launch_backend, flag, origin, by_flag=True)
    else:
        request = Request(settings.backend, "setting", origin)
    if origin.model_exact:
        because = f"the model asks for exact attention ({origin.model_exact})"
        return replace(request, decided_by="model", strict=False, exact_because=because)
    return _kept_exact(request, settings)


def as_dense(request: Request, settings: Settings) -> Request:
    return _kept_exact(replace(request, backend="auto", strict=False), settings)


def _kept_exact(request: Request, settings: Settings) -> Request:
    origin = request.origin
    if origin.no_lossy and not (request.explicit and request.names_a_kernel):
        return replace(request, exact_because=origin.no_lossy)
    if origin.host_exact and not (request.explicit and request.names_a_kernel):
        because = "ComfyUI keeps text encoders and VAEs on exact attention"
        return replace(request, exact_because=because)
    if request.backend in ("auto", "fastest") and settings.precision == "exact":
        return replace(request, exact_because="the precision setting is exact")
    return request
