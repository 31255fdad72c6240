"""The choice of ptxas, among real ones from PyPI: field cases 23 and 24."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from attention_router.kernels import installed
from attention_router.runtime.doctor import ptxas, toolkits
from attention_router.runtime.system import process
from support import machines, pack, said

TRITON = installed.location("triton") or Path("absent")
REAL = {
    "12.6": TRITON.parent / "nvidia/cuda_nvcc/bin/ptxas",
    "12.9": TRITON / "backends/nvidia/bin/ptxas",
    "13.3": TRITON / "backends/nvidia/bin/ptxas-blackwell",
}
pytestmark = pytest.mark.skipif(
    not all(path.exists() for path in REAL.values())
    or not installed.version("triton").startswith("3.8"),
    reason="it needs Linux, Triton 3.8 and nvidia-cuda-nvcc-cu12 12.6",
)


@pytest.fixture(autouse=True)
def no_other_toolkits(monkeypatch, tmp_path):
    monkeypatch.setattr(toolkits, "UNIX_PARENTS", (tmp_path,))


def place(path, what):
    """A real ptxas by version, or else a shell script."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if what in REAL:
        path.symlink_to(REAL[what])
    else:
        path.write_text(f"#!/bin/sh\n{what}\n")
        path.chmod(0o755)
    return path


def triton_with(tmp_path, bundled):
    return place(tmp_path / "site/triton/backends/nvidia/bin/ptxas", bundled).parents[3]


@pytest.mark.parametrize("spelling", ["{}", ' "{}" ', "'{}'", "{.parent}"])
def test_the_users_own_value_comes_first(spelling):
    machine = machines.linux(environ={ptxas.PLAIN: spelling.format(REAL["12.6"])})
    assert ptxas.variables(ptxas.choose(machine)) == {ptxas.PLAIN: str(REAL["12.6"])}


@pytest.mark.parametrize(
    ("triton", "variable"),
    [
        ("3.3.1", "TRITON_PTXAS-BLACKWELL_PATH"),
        ("3.5.1", "TRITON_PTXAS_PATH"),
        ("3.8.0", "TRITON_PTXAS_BLACKWELL_PATH"),
    ],
)
def test_a_ptxas_that_does_not_know_the_gpu_is_replaced(tmp_path, triton, variable):
    machine = machines.linux(120, triton, environ={ptxas.PLAIN: str(REAL["12.6"])})
    slots = ptxas.choose(machine, triton_with(tmp_path, "12.9"))
    assert Path(ptxas.variables(slots)[variable]).resolve() == REAL["12.9"].resolve()
    (finding,) = ptxas.findings(machine, slots)
    told = said.by(finding)
    assert told["ptxas.replaced"]["rejected"] == str(REAL["12.6"])
    assert told["ptxas.unfit"]["cuda"] == "12.6" and told["ptxas.unknown_gpu"] == {"arch": 120}


@pytest.mark.parametrize(
    ("changes", "version"),
    [({"triton": "3.2.0"}, "12.9"), ({"driver_cuda": (12, 8)}, "12.9"), ({}, "13.3")],
)
def test_cuda_13_is_passed_over_where_triton_or_the_driver_rejects_it(tmp_path, changes, version):
    newest = place(tmp_path / "cuda-13.1/bin/ptxas", "13.3").parent
    place(tmp_path / "cuda-12.8/bin/ptxas", "12.9")
    environ = {"CUDA_PATH": str(newest.parent), "PATH": str(newest)}
    (slot,) = ptxas.choose(
        machines.linux(environ=environ, **changes), triton_with(tmp_path, "exit 66")
    )
    assert slot.version == version
    assert said.within(slot.rejected[0].reason)["process.status"] == {"status": 66}


def test_among_toolkits_torchs_cuda_beats_the_newest(tmp_path):
    for folder, version in (("cuda-13.3", "13.3"), ("cuda-12.9", "12.9"), ("cuda-12.6", "12.6")):
        place(tmp_path / folder / "bin/ptxas", version)
    assert ptxas.choose(machines.linux(), triton_with(tmp_path, "exit 1"))[0].version == "12.9"


def test_pips_cuda_package_comes_before_path(tmp_path):
    place(tmp_path / "site/nvidia/cuda_nvcc/bin/ptxas", "12.6")
    machine = machines.linux(environ={"PATH": str(place(tmp_path / "bin/ptxas", "12.9").parent)})
    assert ptxas.choose(machine, triton_with(tmp_path, "exit 1"))[0].source.code == "ptxas.from_pip"


def test_tritons_own_ptxas_is_not_named_in_letters_that_it_cannot_read(tmp_path):
    (slot,) = slots = ptxas.choose(machines.linux(), triton_with(tmp_path / "工具", "12.9"))
    assert "工具" in slot.path and ptxas.variables(slots) == {}


def test_hanging_silent_and_missing_candidates_are_each_reported(tmp_path, monkeypatch):
    monkeypatch.setattr(ptxas, "TIME_LIMIT", 0.5)
    silent = place(tmp_path / "bin/ptxas", "true").parent
    machine = machines.linux(environ={ptxas.PLAIN: str(tmp_path / "gone"), "PATH": str(silent)})
    slots = ptxas.choose(machine, triton_with(tmp_path, "/bin/sleep 100"))
    assert [list(said.within(rejection.reason)) for rejection in slots[0].rejected] == [
        ["ptxas.missing"],
        ["ptxas.ended", "process.timed_out"],
        ["ptxas.wrong_answer"],
    ]
    assert ptxas.variables(slots) == {} and next(ptxas.findings(machine, slots)).severity == "error"


def test_the_real_triton_fails_on_a_bad_variable_and_compiles_once_installed(tmp_path):
    code = "from support import pack; {}; pack.module('runtime.doctor.triton_probe')._ptxas(86)"
    environment = {
        **os.environ,
        "TRITON_INTERPRET": "0",
        "TRITON_CACHE_DIR": str(tmp_path),
        ptxas.PLAIN: str(tmp_path),
    }
    codes = [
        subprocess.run(
            [sys.executable, "-c", code.format(step)],
            cwd=pack.ROOT / "tests",
            env=environment,
            capture_output=True,
        ).returncode
        for step in ("pass", "import triton; pack.load().install()")
    ]
    assert codes == [1, 0]


@pytest.mark.parametrize("code", [3221225781, -1073741515])
def test_windows_status_codes_are_decoded_signed_or_not(code):
    told = process.describe_exit(code).values
    assert (told["hex"], told["meaning"].code) == ("C0000135", "process.dll_missing")
