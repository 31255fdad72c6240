"""The helper that makes every patch, and the hook: one feature with its patches."""

from __future__ import annotations

import functools
import inspect
import operator
import sys
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from functools import partial
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import CodeType, FunctionType, ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

from ...messages.message import Text, say
from ..system.findings import Finding, Findings, brief
from ..system.host import is_cancellation

if TYPE_CHECKING:  # the ptxas hook and the flash_attn stand-in load without torch
    from ..routing.router import Router

Arguments = dict[str, Any]  # of one call, by parameter name
After = Callable[[Any, BaseException | None], object]  # gets the call's result and its error
_ABSENT = object()


class Instead(NamedTuple):
    """What a watcher returns to answer a call itself."""

    value: Any


Watcher = Callable[[Arguments], After | Instead | None]


def namespaces() -> Iterator[dict[str, Any]]:
    """Yields the globals of every loaded module, without waking lazy ones."""
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            yield object.__getattribute__(module, "__dict__")


def rebind(name: str, old: object, new: object) -> None:
    """Assigns `new` in every module that holds `old` under this name."""
    for namespace in namespaces():
        if namespace.get(name) is old:
            namespace[name] = new


def parameters_of(function: Any) -> list[str]:
    """Returns the names that take positional arguments. A bare wrapper has none."""
    parameters = inspect.signature(function).parameters.values()
    return [x.name for x in parameters if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)]


def _read(owner: Any, name: str) -> Any:
    return (owner if isinstance(owner, MutableMapping) else vars(owner)).get(name, _ABSENT)


def _write(owner: Any, name: str, value: Any) -> None:
    is_mapping = isinstance(owner, MutableMapping)
    if value is _ABSENT:
        (operator.delitem if is_mapping else delattr)(owner, name)
    else:
        (operator.setitem if is_mapping else setattr)(owner, name, value)


def _label(owner: Any, name: str) -> str:
    if isinstance(owner, MutableMapping):
        return f"{owner['__name__']}.{name}" if "__name__" in owner else name
    if isinstance(owner, ModuleType):
        return f"{owner.__name__}.{name}"
    return f"{owner.__module__}.{owner.__qualname__}.{name}" if isinstance(owner, type) else ""


class Patches:
    """A set of patches that can be listed and undone. `report` hears of our own errors."""

    def __init__(self, report: Callable[[Exception], object] = bool) -> None:
        self._report = report
        self._made: dict[object, tuple[str, Callable[[], object]]] = {}
        self._times_undone = 0

    def listed(self) -> list[str]:
        """Returns the name of everything that is patched."""
        return [label for label, _ in self._made.values() if label]

    def add(self, label: str, undo: Callable[[], object]) -> None:
        """Records a change that is no assignment, with the way to undo it. It may lack a label."""
        self._made[undo] = label, undo

    def undo(self) -> None:
        """Puts back whatever is still ours. A wrapper that has to stay only passes calls on."""
        self._times_undone += 1
        while self._made:
            self.safely(self._made.popitem()[1][1])

    def safely(self, action: Callable[..., Any], *arguments: Any) -> Any:
        """Runs our own code. An error is reported and gives None; only a cancel gets through."""
        try:
            return action(*arguments)
        except Exception as error:
            if is_cancellation(error):
                raise
            self._report(error)
            return None

    def replace(self, owner: Any, name: str, new: Any) -> None:
        """Sets an attribute, or an item of a mapping such as a module's globals."""
        old = _read(owner, name)
        _write(owner, name, new)

        def undo() -> None:
            now = _read(owner, name)
            if now is new or (type(now) is str and now == new):  # os.environ gives copies
                _write(owner, name, old)

        place = id(vars(owner) if isinstance(owner, ModuleType) else owner), name
        self._made[place] = _label(owner, name), undo

    def replace_everywhere(self, owner: Any, name: str, new: Any) -> None:
        """Replaces a module's function there and in every module that imports it by name."""
        old = getattr(owner, name)
        rebind(name, old, new)
        self.add(_label(owner, name), lambda: rebind(name, new, old))

    def wrap(self, owner: Any, name: str, around: Callable[..., Any], lasts: bool = False) -> None:
        """Sends a function's or a method's calls to `around(original, *args, **kwargs)`.

        One that `lasts` also gets the calls of those who still hold it after `undo`.
        """
        held, times_undone = inspect.getattr_static(owner, name), self._times_undone
        is_bound = isinstance(held, classmethod | staticmethod)
        original = held.__func__ if is_bound else held

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if self._times_undone != times_undone and not lasts:
                return original(*args, **kwargs)
            return around(original, *args, **kwargs)

        async def async_wrapper(*args: Any, **kwargs: Any) -> Any:
            result = wrapper(*args, **kwargs)
            return await result if inspect.isawaitable(result) else result

        is_async = inspect.iscoroutinefunction(original)
        ours: Any = async_wrapper if is_async else wrapper
        if inspect.isbuiltin(original):  # which does not bind as a method
            ours = functools.partial(ours)
        functools.update_wrapper(ours, original)
        if isinstance(owner, ModuleType) and inspect.isfunction(original):
            self.replace_everywhere(owner, name, ours)
        else:
            self.replace(owner, name, type(held)(ours) if is_bound else ours)

    def watch(
        self, owner: Any, name: str, before: Watcher, usual: Sequence[str] = (), lasts: bool = False
    ) -> None:
        """Runs our bookkeeping around each call, so that no error of ours reaches the caller.

        `before` gets the arguments by name, and may return a function to run afterwards. `usual`
        names the positional ones where another pack's wrapper hides the parameters.
        """
        held = inspect.getattr_static(owner, name)
        names = parameters_of(getattr(held, "__func__", held))
        if names == list(usual[: len(names)]):
            names = list(usual)

        async def awaited(pending: Any, after: After) -> Any:
            try:
                result = await pending
            except BaseException as error:
                self.safely(after, None, error)
                raise
            self.safely(after, result, None)
            return result

        def around(original: Any, /, *args: Any, **kwargs: Any) -> Any:
            keys = (*names, *map(str, range(len(names), len(args))))
            after = self.safely(before, dict(zip(keys, args, strict=False)) | kwargs)
            if after is None:
                return original(*args, **kwargs)
            if isinstance(after, Instead):
                return after.value
            try:
                result = original(*args, **kwargs)
            except BaseException as error:
                self.safely(after, None, error)
                raise
            if inspect.iscoroutine(result):
                return awaited(result, after)
            self.safely(after, result, None)
            return result

        self.wrap(owner, name, around, lasts)


def note_misfit(findings: Findings, feature: Text, error: BaseException) -> None:
    """Tells the user that a feature is off, because its host is not as we expect."""
    summary, fix = say("hook.misfit", hook=feature), say("hook.misfit_fix")
    finding = Finding("hook-skipped", "warning", summary, fix, detail=brief(error), subject=feature)
    findings.note(finding)


class Hook:
    """One feature that needs patches. It is installed, and switched off, as a whole."""

    name: Text
    detail: Text = ""
    kind = "direct"  # of the Caller that it makes, if it routes calls
    is_comfyuis = False  # without ComfyUI there is nothing to hook
    needs: tuple[Text, ...] = ()  # the features in the two tables of names that it cannot lack

    def __init__(self, router: Router) -> None:
        self.router, self.patches = router, Patches(self.note_misfit)
        self.active = False  # someone's wrapper may keep calling a hook that has been undone

    def install(self) -> None:
        """Makes its patches, and raises where the host does not fit."""
        raise NotImplementedError

    def try_out(self) -> None:
        """Makes a tiny call through the installed hook, and raises if the result is wrong."""

    def recheck(self) -> None:
        """Looks for other packs' changes. It is called before each node and each step."""

    def note_misfit(self, error: BaseException) -> None:
        """Tells the user that this hook does not fit its host."""
        note_misfit(self.router.findings, self.name, error)

    def note_unreadable_call(self) -> None:
        """Tells the user of a call that went to the original, since we cannot read it."""
        scope, fix = self.router.scope, say("hook.misfit_fix")
        summary = say("hook.unreadable", node=scope.label)
        finding = Finding("unreadable", "warning", summary, fix, subject=scope.node_id)
        self.router.ledger.note(finding)


class ImportWatch:
    """Acts on a module as soon as it has loaded, before its importer can call anything in it."""

    def __init__(self, wants: Callable[[str], bool], on_load: Any, patches: Patches) -> None:
        """It watches until the patches are undone, beginning with the modules already loaded."""
        self._wants, self._on_load = wants, partial(patches.safely, on_load)
        sys.meta_path.insert(0, self)
        patches.add("sys.meta_path", self._stop)
        for name, module in list(sys.modules.items()):
            if self._wants(name) and isinstance(module, ModuleType):
                self._on_load(module)

    def _stop(self) -> None:
        sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not self]

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        """Finds a wanted module as the later finders do, and follows its loading."""
        if not self._wants(name) or self not in sys.meta_path:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (each.find_spec(name, path, target) for each in later if hasattr(each, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec is not None and isinstance(spec.loader, SourceFileLoader):  # one for each module
            load = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                load(module)
                if self in sys.meta_path:
                    self._on_load(module)

            vars(spec.loader)["exec_module"] = exec_module
        return spec


Handler = Callable[[tuple[Any, ...], dict[str, Any]], Any]
HandlerFactory = Callable[[FunctionType], Handler]  # is given a copy of the original
HANDLERS: dict[int, Handler] = {}  # never emptied, since another pack may have copied our code


def _forwarding_code(function: FunctionType, key: int) -> CodeType:
    code = function.__code__
    # Of the code alone, with no defaults or annotations, and not of what a decorator wraps.
    signature = inspect.signature(FunctionType(code, {}, closure=function.__closure__))
    args = kwargs = ""
    for name, parameter in signature.parameters.items():
        if parameter.kind is parameter.KEYWORD_ONLY:
            kwargs += f"{name!r}: {name}, "
        elif parameter.kind is parameter.VAR_KEYWORD:
            kwargs += str(parameter)
        else:
            args += f"{parameter}, "
    cells = "".join(f"{name}, " for name in code.co_freevars)
    # The code runs in its library's globals, so it imports the table. Python accepts it only with
    # as many free variables as the function has cells.
    source = f"""
def outer({cells}):
    def redirected{signature}:
        if False: ({cells})
        from {__name__} import HANDLERS as _attention_router
        return _attention_router[{key}](({args}), {{{kwargs}}})
"""
    forwarding = compile(source, __file__, "exec")
    for _ in ("outer", "redirected"):
        forwarding = next(inner for inner in forwarding.co_consts if isinstance(inner, CodeType))
    return forwarding.replace(co_name=code.co_name)


def copy_of(function: FunctionType) -> FunctionType:
    """Returns a copy that goes on running the function's present code."""
    parts = function.__globals__, function.__name__, function.__defaults__, function.__closure__
    copy = FunctionType(function.__code__, *parts)
    copy.__kwdefaults__ = function.__kwdefaults__
    vars(copy)["__signature__"] = inspect.signature(function)  # that of what a decorator wraps
    return copy


def redirect(function: FunctionType, handler_for: HandlerFactory, patches: Patches) -> None:
    """Sends a function's calls to a handler, with every parameter, by position where it can.

    Packs hold Sage's functions under aliases, in closures and inside custom operators, often from
    before the router loaded. No search of modules finds all of those, but all share one function.
    Only its code changes. Its parameters must not, since torch.compile remembers them for good.
    """
    original = copy_of(function)
    code = _forwarding_code(function, key := id(original))
    HANDLERS[key], function.__code__ = handler_for(original), code

    def undo() -> None:
        HANDLERS[key] = lambda args, kwargs: original(*args, **kwargs)  # so its id is not reused
        if function.__code__ is code:
            function.__code__ = original.__code__

    patches.add(f"{function.__module__}.{function.__qualname__}", undo)
