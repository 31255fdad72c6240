"""Garbage is collected less often in the pack's own processes, and as ever in anyone else's."""

import gc

import pytest
from attention_router.runtime import api
from attention_router.runtime.system import process


@pytest.fixture
def usual_threshold():
    before = gc.get_threshold()
    gc.set_threshold(700)
    yield
    gc.set_threshold(*before)


def collections_while_allocating():
    seen = []
    gc.collect()
    gc.callbacks.append(lambda phase, _: seen.append(phase))
    try:
        _kept = [[] for _ in range(50_000)]
    finally:
        gc.callbacks.pop()
    return seen.count("start")


def test_it_is_spared_only_inside_even_after_an_error(usual_threshold):
    with pytest.raises(KeyError), process.reduced_gc():
        inside = collections_while_allocating()
        raise KeyError
    assert inside == 0 and collections_while_allocating() > 10


def test_installing_leaves_the_hosts_collector_alone(usual_threshold):
    api.install()
    assert collections_while_allocating() > 10
