"""Errors that CUDA survives, provoked on the GPU, as this torch words them."""

import pytest
import torch
from attention_router.runtime.calls import errors
from support import calls, faulty
from torch.nn.attention import SDPBackend, sdpa_kernel


def allocate_too_much():
    torch.empty(2**42, dtype=torch.uint8, device="cuda")


def launch_too_large_a_grid():
    q = torch.zeros(1, 70_000, 8, 64, dtype=torch.float16, device="cuda")
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        calls.NATIVE(q, q, q)


def pin_too_much():
    torch.empty(2**60, dtype=torch.uint8, pin_memory=True)  # past any address space


def allow_no_kernel():
    q = torch.zeros(1, 2, 8, 64, dtype=torch.float64, device="cuda")
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        calls.NATIVE(q, q, q)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("provoke", "is_memory"),
    [
        (allocate_too_much, True),
        (pin_too_much, True),
        (launch_too_large_a_grid, False),
        (allow_no_kernel, False),
    ],
)
def test_it_is_no_crash_and_a_kernel_that_meets_it_falls_back(enlist, home, provoke, is_memory):
    with pytest.raises(RuntimeError) as caught:
        provoke()
    assert not errors.is_sticky(caught.value), caught.value
    assert errors.is_out_of_memory(caught.value) == is_memory, caught.value
    assert torch.ones(1, device="cuda").item() == 1
    enlist(faulty.Lossy()).spoil = lambda *_: provoke()
    call = calls.make()
    assert calls.error(calls.run(call), call) < 0.01 and calls.counts() == {"sdpa": 1}
    assert calls.notes("restart-needed") == [] and not (home / "crashes.json").exists()
