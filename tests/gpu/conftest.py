import pytest
import torch
from attention_router.runtime.system.storage import Home, Store
from support import calls, skips


@pytest.fixture(scope="package", autouse=True)
def has_gpu():
    if not torch.cuda.is_available():
        pytest.skip(skips.NO_GPU)


@pytest.fixture
def gpu():
    return calls.router().hardware.main_device()


@pytest.fixture
def shared_verdicts(tmp_path_factory, worker_id):
    """A self-test takes seconds, so its result is shared between tests and their processes."""
    folder = tmp_path_factory.getbasetemp()
    return Store(Home(folder if worker_id == "master" else folder.parent), "self-tests.json")


@pytest.fixture(autouse=True)
def verdicts_from_earlier_tests(home, shared_verdicts):
    own = calls.router().self_tests.store
    for key, entry in shared_verdicts.entries().items():
        own.put(key, entry)
    yield
    for key in own.entries().keys() - shared_verdicts.entries().keys():
        shared_verdicts.put(key, own.entries()[key])


@pytest.fixture
def working(gpu, public):
    def require(name):
        kernel, verdicts = calls.router().kernels[name], calls.router().self_tests
        if kernel.variants:
            return require(kernel.variants[0])
        if not verdicts.is_testable(kernel, gpu):
            pytest.skip(f"{name}: it needs {skips.NO_BACKEND}")
        verdicts.wait_for([kernel], gpu)
        assert verdicts.known(kernel, gpu).state == "working", verdicts.known(kernel, gpu).detail
        return kernel

    return require


@pytest.fixture(params=["sparse", "sparse_kitchen"])
def sparse_kernel(request, working):
    """The name of the one kernel that `sparse` may run on."""
    working(request.param)
    calls.sparse_runs_on(request.param)
    return request.param


@pytest.fixture
def sage(working):
    """And `auto` gives it every call that its rule allows, however small."""
    calls.configure(never_slower=False)
    return working("sage")
