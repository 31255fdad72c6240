"""Who decides a call's backend, and the routes that come of that request."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ...kernels.registry import ADAPTERS
from ...kernels.signature import Signature
from ...messages.message import Message, Text, say
from ..calls.caller import DIRECT, Caller, Function
from ..calls.choice import USUAL_OPTIONS, WRAPPED, Choice, SparseOptions
from ..calls.errors import UnsupportedAttention
from ..guards.outcomes import Fault
from ..system.host import Host
from ..system.settings import Settings

EXACT_FLAGS = ("sdpa", "comfy", "flash")  # by the backend that each means
BY_MODEL, BY_SETTING = say("who.model"), say("who.setting")


def about(backend: Text, reason: Text) -> Message:
    """Makes a reason that concerns one backend."""
    return say("route.about", backend=backend, reason=reason)


def split(reason: Text) -> tuple[Text, Text]:
    """Undoes `about`, for display. The backend is empty for any other reason."""
    if isinstance(reason, Message) and reason.code == "route.about":
        return reason.values["backend"], reason.values["reason"]
    return "", reason


def chosen(backend: str) -> Message:
    """Makes the reason for a backend that was asked for by name."""
    return say("route.chosen", backend=backend)


class Candidate(NamedTuple):
    """A way to run a call: a backend, with the mask or without."""

    kernel: str  # a backend's name
    drops_mask: bool = False  # the keys that the mask hides are dropped, and the mask with them

    def as_text(self) -> Text:
        """Names it for the user."""
        return say("route.unmasked", backend=self.kernel) if self.drops_mask else self.kernel

    def __str__(self) -> str:
        """Names it as tuning.json does."""
        return f"{self.kernel} unmasked" if self.drops_mask else self.kernel


SDPA, COMFY = Candidate("sdpa"), Candidate("comfy")


class SparseRoute(NamedTuple):
    """What the policy worked out for a call that goes to `sparse`."""

    variant: str  # the dense kernel whose arithmetic it uses
    most_that_pays: float  # as a share of the blocks
    usual_keep: float  # the share at which its error is about the default budget


@dataclass(frozen=True)
class Route:
    """A candidate, with who asked for what, and why it is this one."""

    backend: str
    reasons: tuple[Text, ...]
    requested: str
    decided_by: Message
    caller: Caller = field(default=DIRECT, compare=False, repr=False)
    exact: bool = False  # lossy kernels were ruled out
    drops_mask: bool = False
    untouched: bool = False  # the library that a pack called runs it, and nothing checks it
    by_model: bool = False  # the model's own function decided
    lost: Text = ""  # the selector that something outranked
    allowed_by: Text = ""  # who let the checkpoint's preference hold
    is_as_asked: bool = False  # another backend is what the requested name means for this call
    is_untimed: bool = False  # `fastest` had no times to choose by
    sparse: SparseRoute | None = None
    replaces: Function | None = None  # whose calls it takes where that fails
    retries: Fault | None = None  # it runs only after torch has raised for this

    @property
    def candidate(self) -> Candidate:
        """Its backend and what becomes of the mask."""
        return Candidate(self.backend, self.drops_mask)

    @property
    def function(self) -> Function | None:
        """The function that runs the call, where that is not one of the router's backends."""
        if self.backend != "comfy" and not self.untouched:
            return None
        return self.caller.model_function if self.by_model else self.caller.fallback

    @property
    def ran_on(self) -> str:
        """Its backend as the report names it. A node's or a pack's function is not ComfyUI's."""
        is_patch = self.by_model or self.caller.fallback.owner == "wrapper"
        return "patch" if is_patch and self.backend == "comfy" else self.backend

    def after(self, *reasons: Text) -> Route:
        """Puts the reasons why earlier candidates did not run before its own."""
        return replace(self, reasons=(*reasons, *self.reasons))


@dataclass(frozen=True)
class Request:
    """The backend that a call is to get, who asked for it, and on what terms."""

    backend: str
    decided_by: Message
    caller: Caller = DIRECT
    strict: bool = False  # on_unsupported is "error"
    exact_because: Text = ""  # why lossy kernels are ruled out, if they are
    explicit: bool = False  # from a selector or use()
    by_flag: bool = False
    lost: Text = ""
    sparse: SparseOptions = USUAL_OPTIONS
    without_model: Request | None = None  # where the model's own function decides: were it absent

    @property
    def names_a_kernel(self) -> bool:
        """Whether it asks for one backend, and not for a rule such as `auto`."""
        return self.backend in ADAPTERS

    @property
    def must_run_as_asked(self) -> bool:
        """Whether a fallback is an error. Steps outside a selector's window are exact by wish."""
        return self.strict and self.names_a_kernel and not self.exact_because

    def route(self, candidate: Candidate, *reasons: Text) -> Route:
        """Makes the route that answers it with this candidate."""
        plain = self.without_model
        return Route(
            candidate.kernel,
            reasons,
            self.backend,
            self.decided_by,
            self.caller,
            exact=bool(self.exact_because),
            drops_mask=candidate.drops_mask,
            by_model=plain is not None,
            lost=self.lost,
            allowed_by=plain.decided_by if plain and not self.caller.override else "",
        )

    def as_dense(self, settings: Settings) -> Request:
        """Makes the request for the calls that `sparse` does not take."""
        return _kept_exact(replace(self, backend="auto", strict=False), settings)

    def unsupported(self, signature: Signature, *reasons: Text) -> UnsupportedAttention:
        """Makes the error for a call that cannot run as asked."""
        backend, who, call = self.backend, self.decided_by, signature.as_message()
        return UnsupportedAttention(
            say("route.unsupported", backend=backend, who=who, call=call, reasons=reasons)
        )


def flag_governs(backend: str, caller: Caller) -> bool:
    """Says whether a launch flag reaches a call in stock ComfyUI.

    None reaches torch's own function, and only the exact flags reach text encoders and VAEs.
    """
    return caller.is_hosted and (backend in ("sdpa", "comfy") or not caller.is_exact_in_stock)


def request_for(choice: Choice | None, caller: Caller, host: Host, settings: Settings) -> Request:
    """Finds who decides a call.

    First comes what the model needs or a node gave it, then a selector or use(), the setting
    remembered for the model, the checkpoint's preference, the library called, a launch flag, and
    the setting.
    """
    if choice is WRAPPED and caller.fallback.owner == "wrapper":
        caller = DIRECT
    fallback, own, library = caller.fallback, caller.model_function, caller.library
    if fallback.owner == "watched":
        return Request(fallback.runs, BY_MODEL, caller)
    backend = library.runs if library else "comfy"
    is_lost = choice and choice.backend not in (backend, own and own.runs, "comfy")
    lost = choice.source if choice and is_lost else ""
    if (
        own
        and not library
        and (caller.override or _preference_holds(own, choice, caller, settings))
    ):
        plain = request_for(choice, caller._replace(model_function=None), host, settings)
        lost = lost if caller.override else ""  # a preference holds only by the selector's leave
        return Request("comfy", BY_MODEL, caller, lost=lost, without_model=plain)
    if caller.override or (fallback.only_because and not library):
        return Request(backend, BY_MODEL, caller, lost=lost)
    if library and (choice is None or choice.backend == "comfy"):
        who = library.name
        if library.source:
            who = say("who.in_pack", function=who, pack=library.source)
        request = Request(backend, say("who.library", caller=who), caller)
        # Sage runs because the user picked it in a pack, but ComfyUI's models call kitchen unasked.
        if backend == "kitchen" and choice is None and settings.precision == "exact":
            return replace(request, exact_because=say("exact.setting"))
        return request
    request = _by_the_user(choice, caller, host, settings)
    if how := caller.model_asks_exact:
        because = say("exact.model", how=how)
        return replace(request, decided_by=BY_MODEL, strict=False, exact_because=because)
    return _kept_exact(request, settings)


def _preference_holds(
    preferred: Function, choice: Choice | None, caller: Caller, settings: Settings
) -> bool:
    wants_exact = settings.precision == "exact" or (choice and choice.exact_because)
    if preferred.runs == "sparse":  # only a choice that rules it out takes it from the model
        if choice and choice.is_remembered and choice.backend != "sdpa":
            choice = None  # it may have been tried without the LoRA that brings this preference
        return not wants_exact and (not choice or choice.backend in ("comfy", "auto", "fastest"))
    if choice and choice.backend != "comfy":
        return False
    return not (preferred.may_be_lossy and (wants_exact or caller.model_asks_exact))


def _by_the_user(choice: Choice | None, caller: Caller, host: Host, settings: Settings) -> Request:
    if choice:
        because = choice.exact_because
        if choice.is_remembered:
            by_setting = say("exact.setting") if settings.precision == "exact" else ""
            because = because or caller.exact_because or by_setting
        terms = choice.strict, because
        return Request(
            choice.backend, choice.source, caller, *terms, explicit=True, sparse=choice.sparse
        )
    if host.launch_backend and flag_governs(host.launch_backend, caller):
        flag = say("who.flag", flag=host.launch_flag)
        return Request(host.launch_backend, flag, caller, by_flag=True)
    if host.launch_backend in EXACT_FLAGS and settings.backend == "auto":
        because = say("exact.flag", flag=host.launch_flag)
        return Request("auto", BY_SETTING, caller, exact_because=because)
    return Request(settings.backend, BY_SETTING, caller)


def _kept_exact(request: Request, settings: Settings) -> Request:
    because = request.caller.exact_because
    if because and not (request.explicit and request.names_a_kernel):
        return replace(request, exact_because=because)
    if request.backend in ("auto", "fastest") and settings.precision == "exact":
        return replace(request, exact_because=say("exact.setting"))
    return request
