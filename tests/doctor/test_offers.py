"""Advice to install Sage says what it would add on the machine in hand."""

import pytest
from attention_router.runtime.doctor.examination import Examination
from attention_router.runtime.reporting import report
from support import said
from support.machines import advice, evidence, windows

KITCHEN, TRITON = {"comfy_kitchen": "0.2.44"}, {"triton-windows": "3.4.0"}


def worth(summary):
    return {code.removeprefix("worth.") for code in said.within(summary) if "worth." in code}


@pytest.mark.parametrize(
    ("machine", "expected"),
    [
        (windows(86, packages=KITCHEN), "sage_same"),
        (windows(86, packages=TRITON), "sage_same"),
        (windows(89, packages=KITCHEN), "sage_fp8"),
        (windows(120, packages=TRITON | {"sageattention": "1.0.6"}), "sage_fp8"),
        (windows(89, packages={}), "sage_fp8"),
        (windows(75, packages=KITCHEN, driver_cuda=(12, 8)), "sage_first"),
    ],
)
def test_what_sage_would_add(machine, expected):
    assert worth(advice(machine)["sage-2-absent"].summary) == {expected}


@pytest.mark.parametrize("arch", [75, 86, 89, 120])
def test_triton_is_offered_to_nobody_who_has_no_use_for_it(arch):
    machine = windows(arch, {"version": "2.6.0+cu126", "has_flash": False}, packages=KITCHEN)
    assert advice(machine).keys() <= {"sage-2-absent", "torch-no-flash"}


@pytest.mark.parametrize(("attention", "expected"), [(60, "most"), (5, "little"), (None, None)])
def test_after_a_run_it_says_how_much_of_it_was_attention(attention, expected):
    machine = windows(packages=KITCHEN)
    examined = Examination(machine, {}, list(advice(machine).values()), evidence(machine))
    live = {"findings": [], "times": {"attention": attention, "run": 100}, "run": {"status": None}}
    found = {each["id"]: each["summary"] for each in report.assemble(examined, live)["findings"]}
    assert worth(found["sage-2-absent"]) & {"most", "little"} == {expected} - {None}
