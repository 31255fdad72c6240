"""Who decides a call's backend, and the route that comes of it."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ...kernels.registry import ADAPTERS
from ...messages.message import Message, Text, say
from ..calls.choice import WRAPPED, Choice
from ..calls.origin import DIRECT, MAY_BE_LOSSY, Origin
from ..calls.sparse_options import USUAL_OPTIONS, SparseOptions
from ..system.host import Host
from ..system.settings import Settings

EXACT_FLAGS = ("sdpa", "comfy", "flash")  # by the backend that each means
BY_MODEL, BY_SETTING = say("who.model"), say("who.setting")
STAY_EXACT = say("exact.role")


HOW_MODELS_ASK: dict[str, Text] = {
    "keyword": "low_precision_attention=False",
    "upcast": say("exact.upcast"),
    "compiled": say("exact.compiled"),
}


def about(backend: Text, reason: Text) -> Message:
    """A reason that concerns one backend."""
    return say("route.about", backend=backend, reason=reason)


def chosen(backend: str) -> Message:
    return say("route.chosen", backend=backend)


def split(reason: Text) -> tuple[Text, Text]:
    """Undoes `about`. The backend is empty for any other reason."""
    if isinstance(reason, Message) and reason.code == "route.about":
        return reason.values["backend"], reason.values["reason"]
    return "", reason


class Candidate(NamedTuple):
    """A way to run a call."""

    kernel: str  # a backend's name
    drops_mask: bool = False  # the keys that the mask hides are dropped, and the mask with them

    def as_text(self) -> Text:
        return say("route.unmasked", backend=self.kernel) if self.drops_mask else self.kernel

    def __str__(self) -> str:
        """As tuning.json names it."""
        return f"{self.kernel} unmasked" if self.drops_mask else self.kernel


SDPA, COMFY = Candidate("sdpa"), Candidate("comfy")


class SparseRoute(NamedTuple):
    variant: str  # the dense kernel whose arithmetic it uses
    most_that_pays: float  # as a share of the blocks
    grouping: float  # the share of the blocks that takes as long as ordering the tokens


@dataclass(frozen=True)
class Route:
    """A candidate, with who asked for what, and why it is this one."""

    backend: str
    reasons: tuple[Text, ...]
    requested: str
    decided_by: Message
    exact: bool = False  # lossy kernels were ruled out
    drops_mask: bool = False
    untouched: bool = False  # the library that a pack called runs it, and nothing checks it
    by_model: bool = False  # the model's own function decided
    lost: Text = ""  # the selector that something outranked
    allowed_by: Text = ""  # who let the checkpoint's preference hold
    origin: Origin = field(default=DIRECT, compare=False, repr=False)
    is_as_asked: bool = False  # another backend is what the requested name means for this call
    is_untimed: bool = False  # `fastest` had no times to choose by
    sparse: SparseRoute | None = None

    @property
    def candidate(self) -> Candidate:
        return Candidate(self.backend, self.drops_mask)

    @property
    def is_callers_own(self) -> bool:
        """The function that the caller would have run without the router runs it."""
        return self.backend == "comfy" or self.untouched

    def after(self, *reasons: Text) -> Route:
        return replace(self, reasons=(*reasons, *self.reasons))


@dataclass(frozen=True)
class Request:
    backend: str
    decided_by: Message
    origin: Origin = DIRECT
    strict: bool = False
    exact_because: Text = ""  # why lossy kernels are ruled out, if they are
    explicit: bool = False  # from a selector or use()
    by_flag: bool = False
    lost: Text = ""
    sparse: SparseOptions = USUAL_OPTIONS
    without_model: Request | None = None  # where the model's own function decides: were it absent

    @property
    def names_a_kernel(self) -> bool:
        return self.backend in ADAPTERS

    @property
    def by_model(self) -> bool:
        return self.without_model is not None

    @property
    def must_run_as_asked(self) -> bool:
        """Steps outside a selector's window are exact by the user's own wish."""
        return self.strict and self.names_a_kernel and not self.exact_because

    def route(self, candidate: Candidate, *reasons: Text) -> Route:
        plain = self.without_model
        return Route(
            candidate.kernel,
            reasons,
            self.backend,
            self.decided_by,
            exact=bool(self.exact_because),
            drops_mask=candidate.drops_mask,
            by_model=self.by_model,
            lost=self.lost,
            allowed_by=plain.decided_by if plain and self.origin.has_preference else "",
            origin=self.origin,
        )


def flag_governs(backend: str, origin: Origin) -> bool:
    """As in stock ComfyUI: never torch's own function, and only the exact flags reach text
    encoders and VAEs."""
    return origin.hosted and (backend in ("sdpa", "comfy") or not origin.host_exact)


def _preference_holds(choice: Choice | None, origin: Origin, settings: Settings) -> bool:
    wants_exact = settings.precision == "exact" or (choice and choice.exact_because)
    if origin.model_runs == "sparse":  # only a choice that rules it out takes it from the model
        return not wants_exact and (not choice or choice.backend in ("comfy", "auto", "fastest"))
    if not origin.has_preference or (choice and choice.backend != "comfy"):
        return False
    return origin.model_runs not in MAY_BE_LOSSY or not (wants_exact or origin.model_exact)


def request_for(choice: Choice | None, origin: Origin, host: Host, settings: Settings) -> Request:
    """First what the model needs or a node gave it, then a selector or use(), the checkpoint's
    preference, the library called, a launch flag, and the setting."""
    if choice is WRAPPED and origin.wrapper:
        origin = DIRECT
    library = origin.library
    backend = library.backend if library else "comfy"
    is_lost = choice and choice.backend not in (backend, origin.model_runs, "comfy")
    lost = choice.source if choice and is_lost else ""
    if not library and (origin.override or _preference_holds(choice, origin, settings)):
        plain = request_for(choice, origin.without_models_function(), host, settings)
        lost = lost if origin.override else ""  # a preference holds only by the selector's leave
        return Request("comfy", BY_MODEL, origin, lost=lost, without_model=plain)
    if origin.has_unknown_keyword or origin.override:
        return Request(backend, BY_MODEL, origin, lost=lost)
    if library and (choice is None or choice.backend == "comfy"):
        caller = library.called.function
        named = say("who.in_pack", function=caller, pack=library.pack) if library.pack else caller
        return Request(library.backend, say("who.library", caller=named), origin)
    request = _by_the_user(choice, origin, host, settings)
    if origin.model_exact:
        because = say("exact.model", how=HOW_MODELS_ASK[origin.model_exact])
        return replace(request, decided_by=BY_MODEL, strict=False, exact_because=because)
    return _kept_exact(request, settings)


def _by_the_user(choice: Choice | None, origin: Origin, host: Host, settings: Settings) -> Request:
    if choice:
        request = Request(
            choice.backend, choice.source, origin, choice.strict, choice.exact_because, True
        )
        return replace(request, sparse=choice.sparse)
    flag = say("who.flag", flag=host.launch_flag)
    if host.launch_backend and flag_governs(host.launch_backend, origin):
        return Request(host.launch_backend, flag, origin, by_flag=True)
    if host.launch_backend in EXACT_FLAGS and settings.backend == "auto":
        because = say("exact.flag", flag=host.launch_flag)
        return Request("auto", BY_SETTING, origin, exact_because=because)
    return Request(settings.backend, BY_SETTING, origin)


def as_dense(request: Request, settings: Settings) -> Request:
    return _kept_exact(replace(request, backend="auto", strict=False), settings)


def _kept_exact(request: Request, settings: Settings) -> Request:
    because = request.origin.no_lossy or (STAY_EXACT if request.origin.host_exact else "")
    if because and not (request.explicit and request.names_a_kernel):
        return replace(request, exact_because=because)
    if request.backend in ("auto", "fastest") and settings.precision == "exact":
        return replace(request, exact_because=say("exact.setting"))
    return request
