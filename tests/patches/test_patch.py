"""The patch helper: it passes anything through, and no error of ours reaches the host."""

import asyncio
import inspect
import sys
import types

import pytest
import torch
import torch.nn.functional as F
from attention_router.runtime import api
from attention_router.runtime.patches import sdpa
from attention_router.runtime.patches.patch import Instead, Patches
from support import calls

SOURCE = """
def function(first, second=2, *more, last=3, **others):
    return first, second, more, last, others
async def coroutine(first):
    if first is None:
        raise KeyError("the host's own")
    return first
class Base:
    def inherited(self, first):
        return first
class Thing(Base):
    @classmethod
    def of_class(cls, first):
        return cls, first
    @staticmethod
    def static(first):
        return first
"""


@pytest.fixture
def module(monkeypatch):
    host, importer = types.ModuleType("some_host"), types.ModuleType("its_importer")
    exec(SOURCE, vars(host))  # noqa: S102
    importer.function, host.importer = host.function, importer
    for each in (host, importer):
        monkeypatch.setitem(sys.modules, each.__name__, each)
    return host


@pytest.fixture
def errors():
    return []


@pytest.fixture
def patches(errors):
    return Patches(errors.append)


def recording(seen):
    return lambda given: lambda result, error: seen.append((given, result, type(error)))


def test_any_arguments_pass_through_by_name_also_where_it_was_imported(module, patches):
    seen, original = [], module.function
    patches.watch(module, "function", recording(seen))
    out = module.importer.function(1, 5, 6, last=7, original=8)
    assert out == (1, 5, (6,), 7, {"original": 8})
    assert seen == [({"first": 1, "second": 5, "2": 6, "last": 7, "original": 8}, out, type(None))]
    assert patches.listed() == ["some_host.function"]
    patches.undo()
    assert module.function is module.importer.function is original and patches.listed() == []


@pytest.mark.parametrize("is_hidden", [False, True], ids=["plain", "under a bare wrapper"])
def test_a_coroutine_is_watched_to_its_end(module, patches, is_hidden):
    seen, inner = [], module.coroutine
    if is_hidden:
        module.coroutine = lambda *args: inner(*args)
    patches.watch(module, "coroutine", recording(seen), ["first"])
    assert inspect.iscoroutinefunction(module.coroutine) != is_hidden
    assert asyncio.run(module.coroutine(4)) == 4
    with pytest.raises(KeyError, match="the host's own"):
        asyncio.run(module.coroutine(None))
    assert seen == [({"first": 4}, 4, type(None)), ({"first": None}, None, KeyError)]


def test_every_kind_of_method_keeps_its_binding_and_is_put_back(module, patches):
    seen, thing, before = [], module.Thing(), dict(vars(module.Thing))
    for name in ("inherited", "of_class", "static"):
        patches.watch(module.Thing, name, recording(seen))
    assert (thing.inherited(1), thing.of_class(2), thing.static(3)) == (1, (module.Thing, 2), 3)
    assert [given["first"] for given, *_ in seen] == [1, 2, 3]
    patches.undo()
    assert dict(vars(module.Thing)) == before


@pytest.mark.parametrize(
    "watcher", [lambda given: given["renamed"], lambda _: lambda result, _: result.renamed]
)
def test_an_error_of_ours_is_reported_and_the_call_goes_on(module, patches, errors, watcher):
    patches.watch(module, "function", watcher)
    assert module.function(1)[0] == 1 and "renamed" in str(*errors)


def test_a_cancel_that_our_code_meets_gets_through(module, patches):
    cancel = type("InterruptProcessingException", (Exception,), {})

    def watcher(_):
        raise cancel

    patches.watch(module, "function", watcher)
    with pytest.raises(cancel):
        module.function(1)


def test_a_patch_left_under_anothers_wrapper_never_wakes_again(module, patches):
    patches.watch(module.Thing, "static", lambda _: Instead("ours"))
    ours = module.Thing.static
    theirs = module.Thing.static = lambda first: ours(first)
    assert theirs(1) == "ours"
    patches.undo()
    patches.watch(module, "function", lambda _: None)
    assert module.Thing.static is theirs and theirs(1) == 1


def test_a_hook_whose_test_call_is_wrong_is_undone(monkeypatch):
    monkeypatch.setattr(calls.router(), "attend", lambda caller, own, q, *_: q)
    api.install()
    assert F.scaled_dot_product_attention is calls.NATIVE
    assert [each.severity for each in calls.notes("hook-skipped")] == ["warning"]


def test_trying_the_hooks_counts_nothing_and_draws_no_random_number():
    state = torch.get_rng_state()
    api.install()
    assert calls.rows() == [] and torch.equal(state, torch.get_rng_state())
    assert "torch.nn.functional.scaled_dot_product_attention" in str(api.current().hooks.patched())


@pytest.mark.parametrize(("more", "options"), [((), {"window": 3}), ((3,), {"scale": 2.0})])
def test_a_new_argument_of_sdpa_goes_to_torch_untouched(public, more, options):
    hook, q = F.scaled_dot_product_attention._hook, torch.ones(1, 1, 2, 8)
    newer = sdpa.SdpaProxy(hook, sdpa.DIRECT, lambda *args, **kwargs: (args[3:], kwargs))
    assert newer(q, q, q, None, 0.0, True, *more, **options) == ((None, 0.0, True, *more), options)
    (finding,) = calls.live_report()["findings"][:1]
    assert (finding["id"], finding["severity"]) == ("unreadable:None", "warning")
