"""The doctor's advice, followed on a grid of described machines until ComfyUI works."""

import itertools

import pytest
from support import said
from support.simulated import AMD, LAYOUTS, NEEDS_OF_FLAG, TRITON_OF_TORCH, Install, minor

GPUS = {"GTX 10": 61, "RTX 20": 75, "RTX 30": 86, "RTX 40": 89, "RTX 50": 120, "AMD": AMD}
TORCHES = ("2.6.0+cu124", "2.7.1+cu128", "2.8.0+cu128", "2.9.1+cu130", "2.14.1+cu130", "2.10.0+cpu")
FLAGS = (None, *NEEDS_OF_FLAG)  # the other attention flags need no package


def triton(install, release=None):
    install.packages[install.triton_name] = (
        f"3.{release or TRITON_OF_TORCH[minor(install.torch)]}.0"
    )


def tags(install, later=0):
    """Those of a wheel that is made for its torch, or for a later one."""
    major, lesser = install.cuda or (13, 0)
    return f"+cu{major}{lesser}torch2.{minor(install.torch) + later}.0"


def with_sage(install):
    triton(install)
    install.packages["sageattention"] = f"2.2.0{tags(install)}"
    install.has_headers = True


def windows_triton(release):
    return lambda install: install.windows and install.arch and triton(install, release)


def adding(name, version):
    return lambda install: install.packages.update({name: version.format(tags(install, 1))})


def setting(**fields):
    return lambda install: vars(install).update(fields)


def damaging(name):
    return lambda install: install.damaged.add(name)


OLD_BITSANDBYTES = adding("bitsandbytes", "0.45.0")
STATES = {
    "stock": (),
    "Sage": (with_sage,),
    "Sage 1 alone": (adding("sageattention", "1.0.6"),),
    "Sage for another torch": (with_sage, adding("sageattention", "2.2.0{}")),
    "damaged Sage": (with_sage, damaging("sageattention")),
    "damaged Triton": (with_sage, damaging("triton")),
    "damaged torch": (with_sage, damaging("torch")),
    "Triton 3.2": (with_sage, windows_triton(2)),
    "newest Triton": (windows_triton(8),),
    "old bitsandbytes": (OLD_BITSANDBYTES,),
    "old driver": (with_sage, setting(driver_cuda=12)),
    "newer ComfyUI": (with_sage, setting(is_new_comfyui=True)),
    "bad CC": (setting(cc="/bin/false"),),
    "everything at once": (
        triton,
        OLD_BITSANDBYTES,
        adding("sageattention", "2.2.0{}"),
        adding("flash_attn", "2.8.3{}"),
        lambda install: vars(install).update(
            cc="/bin/false", old_runtime=install.windows, has_pip=install.layout == "portable"
        ),
    ),
}


def hides_behind_torch(install):
    """These two show only by an import, which needs the torch that is still to be fixed."""
    if "torch" in install.damaged:
        return install.flag == "--use-ck-attention"
    return "sageattention" in install.damaged and "cpu" in install.torch


def serious(findings):
    return [finding for finding in findings if finding.severity != "info"]


def fix_every_problem(install):
    """Returns the findings that remain."""
    found = install.findings()
    for _look in range(1 + hides_behind_torch(install)):
        assert bool(serious(found)) == bool(install.troubles()), (install.troubles(), found)
        if advice := serious(found):
            followed = [install.follow(finding) for finding in advice]
            assert any(followed), advice
            found = install.findings()
    assert (install.troubles(), serious(found)) == ([], []), advice
    return found


def follow_every_note(install, notes):
    """They are optional, and must do no harm either. One may clear the way for the script."""
    torch = install.torch
    for _look in range(2):
        if sum(map(install.follow, notes)):
            notes = install.findings()
            assert (install.troubles(), serious(notes), install.torch) == ([], [], torch)
    assert not any(note.command for note in notes)
    assert install.runs_sage() or install.arch < 80


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("gpu", GPUS)
def test_one_look_at_the_doctor_leads_to_a_working_comfyui(gpu, layout):
    torches = ("2.10.0+rocm7.2",) if gpu == "AMD" else TORCHES
    outcomes = set()
    for torch, flag, state in itertools.product(torches, FLAGS, STATES):
        if (gpu, state) == ("AMD", "damaged torch") and layout != "linux":
            continue  # only ComfyUI's README knows AMD's torch for Windows
        install = Install(GPUS[gpu], layout, torch, flag)
        for change in STATES[state]:
            change(install)
        outcomes.add(bool(install.troubles()))
        try:
            notes = fix_every_problem(install)
            if flag is None:  # a flag that remains works, and the notes do not depend on it
                follow_every_note(install, notes)
        except AssertionError as error:
            raise AssertionError(f"{state}, torch {torch}, flag {flag}: {error}") from error
    assert outcomes == {True, False}


def ids(install):
    return {finding.id: finding for finding in install.findings()}


def test_an_rtx_20_is_offered_no_triton_and_keeps_its_torch():
    found = ids(Install(75, "portable", "2.9.1+cu130"))
    assert not any(finding.command for finding in found.values())
    assert found["sage-2-absent"].fix.code == "install.turing"


def test_from_stock_portable_to_sage_is_one_step_and_triton_alone_is_not_offered():
    install = Install(89, "portable", "2.14.1+cu130")
    (step,) = [finding for finding in install.findings() if finding.command]
    assert step.offers_script and "paste.cmd" in said.by(step)
    install.follow(step)
    assert install.runs_sage() and install.packages["triton-windows"] == "3.8.0"


def test_a_sage_that_lacks_triton_gets_triton_alone_in_one_step():
    install = Install(86, "portable", "2.10.0+cu130")
    install.packages["sageattention"] = version = "2.2.0+cu130torch2.10.0"
    (step,) = serious(install.findings())
    assert step.offers_triton_script and install.follow(step)
    assert install.runs_sage() and install.packages["sageattention"] == version


@pytest.mark.parametrize("harm", [damaging("triton"), setting(cc="/bin/false"), setting()])
def test_a_broken_triton_is_only_a_note_until_something_needs_it(harm):
    install = Install(89, "portable", "2.10.0+cu130")  # which also lacks Python's headers
    triton(install)
    harm(install)
    notes = [each for each in install.findings() if "triton.unneeded" in said.by(each)]
    assert notes and serious(install.findings()) == []
    install.packages["sageattention"] = "2.2.0+cu130torch2.10.0"
    assert {each.id for each in notes} <= {each.id for each in serious(install.findings())}


def test_a_cpu_torch_is_replaced_by_the_same_release_so_that_sage_stays():
    install = Install(89, "portable", "2.10.0+cpu")
    with_sage(install)
    (step,) = serious(install.findings())
    assert step.id == "torch-cpu-only" and install.follow(step)
    assert install.torch == "2.10.0+cu130" and install.runs_sage()


def test_removing_a_broken_sage_is_not_all_clear_while_the_flag_remains():
    install = Install(86, "portable", "2.9.1+cu130", "--use-sage-attention")
    (step,) = serious(install.findings())
    assert step.severity == "error" and said.by(step)["launch.remove_in_file"] == {
        "path": LAYOUTS["portable"][1],
        "flag": "--use-sage-attention",
    }
