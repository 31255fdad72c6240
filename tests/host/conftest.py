import pytest
from support import browser
from support import server as servers
from support.skips import NO_HOST


def _params(paths):
    found = [pytest.param(path, id=path.name) for path in paths]
    return found or [pytest.param(None, marks=pytest.mark.skip(reason=NO_HOST))]


@pytest.fixture(scope="package", params=_params(servers.checkouts()))
def checkout(request):
    return request.param


@pytest.fixture(scope="package", params=_params(servers.with_text_generate()[-1:]))
def newest(request):
    return request.param


@pytest.fixture(scope="package")
def comfy(checkout, tmp_path_factory):
    with servers.Server(checkout, tmp_path_factory.mktemp("comfy")) as running:
        running.run_code("import gc; gc.freeze()")  # or each prompt ends in a long collection
        yield running


@pytest.fixture(scope="package")
def described(newest, tmp_path_factory):
    """For tests that give its router a described GPU."""
    with servers.Server(newest, tmp_path_factory.mktemp("described"), warm=True) as running:
        running.settle()
        yield running


@pytest.fixture(scope="package")
def site(newest, tmp_path_factory):
    """With the real frontend."""
    folder = tmp_path_factory.mktemp("site")
    with servers.Server(newest, folder, frontend=True, warm=True) as running:
        running.settle()
        yield running


@pytest.fixture
def page(site, request):
    """SCREENSHOTS may name a folder for a picture of how each test left it."""
    with browser.opened(site, **getattr(request, "param", {})) as opened:
        try:
            yield opened
        finally:
            browser.photograph(opened, request.node.name)
        assert opened.errors == []
