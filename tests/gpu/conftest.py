import shutil

import pytest
import torch
from attention_router.kernels.registry import KERNELS
from attention_router.runtime.calls import describe as signature
from attention_router.runtime.guards import verdicts as backends


@pytest.fixture(scope="package", autouse=True)
def gpu():
    if not torch.cuda.is_available():
        pytest.skip("there is no NVIDIA GPU")
    return signature.describe_device(torch.device("cuda", 0))


@pytest.fixture(autouse=True)
def verdicts_from_earlier_tests(home, tmp_path_factory):
    """A self-test takes seconds, so its result is carried from test to test."""
    kept = tmp_path_factory.getbasetemp() / "self-tests.json"
    home.mkdir(exist_ok=True)
    if kept.exists():
        shutil.copy(kept, backends.VERDICTS.path)
    yield
    if backends.VERDICTS.path.exists():
        shutil.copy(backends.VERDICTS.path, kept)


@pytest.fixture
def working(gpu, router):
    def require(name):
        if not backends.testable(KERNELS[name], gpu):
            pytest.skip(f"{name} is not installed, or not for this GPU")
        verdict = backends.verdict(KERNELS[name], gpu, wait=True)
        assert verdict.state == "working", verdict.detail
        return KERNELS[name]

    return require


@pytest.fixture
def sage(working):
    return working("sage")
