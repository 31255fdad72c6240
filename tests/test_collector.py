"""Garbage is collected less often in the pack's own processes, and as ever in anyone else's."""

import gc

import pytest
from attention_router.runtime import api
from attention_router.runtime.system import collector


@pytest.fixture
def usual_threshold():
    before = gc.get_threshold()
    gc.set_threshold(700)
    yield
    gc.set_threshold(*before)


def test_it_is_spared_only_inside_even_after_an_error(usual_threshold):
    with pytest.raises(KeyError), collector.spared():
        assert gc.get_threshold()[0] == collector.ALLOCATIONS_BETWEEN_COLLECTIONS
        raise KeyError
    assert gc.get_threshold()[0] == 700


def test_installing_leaves_the_hosts_collector_alone(usual_threshold):
    api.install()
    assert gc.get_threshold()[0] == 700 and gc.isenabled()
