"""Attention libraries that are really broken, and the packages that they break."""

import re

import pytest
from attention_router.runtime.doctor import probes
from attention_router.runtime.doctor.probes import Package
from support import installing, said
from support.machines import advice, linux, windows


def probed(machine, *names):
    return probes.probe([probes.describe(machine, name, name) for name in names])


def test_a_wheel_for_another_torch_is_broken_with_the_mismatch_and_the_way_to_one_that_fits(site):
    version = "2.2.0+cu128torch2.9.0.post3"
    site("sageattention", installing.BROKEN_SAGE, version, {"sageattention/_fused.pyd": ""})
    (sage,) = probed(windows(), "sageattention")
    (finding,) = advice(windows(), sage).values()
    assert sage.state == "broken" and "DLL load failed" in finding.detail
    assert said.by(finding)["wheel.torch"] == {"wanted": "2.9", "own": "2.8.0+cu128"}
    assert finding.offers_script and "doctor --script" in finding.command
    finding = advice(windows(torch={"version": "2.4.1"}), sage)["wheel-broken:sageattention"]
    told = said.by(finding)
    assert told["wheel.look_for"] == {"tags": ("cu128", "torch2.4", "cp312", "win_amd64")}
    assert "wheel.sage_for_windows" in told and "uninstall" in finding.command


def test_a_crash_a_stub_and_a_lack_of_memory_are_told_apart_and_hide_nothing_after_them(site):
    site("natten", "import os; os.abort()", "0.21")
    site("flash_attn", "flash_attn_func = None", "2.8.3")
    site("torchao", "raise OSError('[WinError 1455] The paging file is too small')", "0.9")
    site("hqq", "", "1.0")
    found = probed(windows(), "natten", "flash_attn", "torchao", "hqq")
    assert [package.state for package in found] == ["broken", "stub", "unknown", "working"]
    assert not advice(windows(), *found)["unseen:torchao"].command


def test_packages_that_triton_or_a_backend_breaks_are_found_with_the_culprit(site):
    site("triton", "", "3.4.0")
    site("bitsandbytes", "from triton.ops.matmul_perf_model import x", "0.45.0")
    site("peft", "import bitsandbytes", "0.17")
    site("unheard_of", "import triton; triton.gone", "1.0", requires=["triton>=2"])
    site("unconcerned", "1 / 0", "1.0", requires=['triton; extra == "gpu"'])
    site("xformers", "", "0.0.32", {"xformers/ops.py": "memory_efficient_attention = 1"})
    site("kornia", "from xformers import gone", "0.8")
    listed = probes.candidates(windows())
    assert "unconcerned" not in listed
    names = "bitsandbytes", "peft", "unheard_of", "xformers", "kornia"
    found = advice(windows(), *probes.probe([listed[name] for name in names]))
    assert {name: re.search('pip ([^"]+\\w)', x.command)[1] for name, x in found.items()} == {
        "start:misfit:bitsandbytes": "install --upgrade bitsandbytes",
        "start:misfit:unheard-of": "install --upgrade unheard-of",
        "start:misfit:xformers": "uninstall -y xformers",
    }
    assert "No module named 'triton.ops'" in found["start:misfit:bitsandbytes"].detail


@pytest.mark.parametrize(
    ("machine", "command"),
    [
        (linux(), "mslk --index-url https://download.pytorch.org/whl/cu128"),
        (linux(packages={"mslk": "1.1.0"}), "uninstall -y xformers"),
        (windows(), "uninstall -y xformers"),
    ],
)
def test_xformers_without_mslk_is_told_what_it_lacks(machine, command):
    finding = advice(machine, Package("xformers", "stub", "0.0.36", "xformers"))[
        "wheel-stub:xformers"
    ]
    assert finding.summary.code == "package.lacks_mslk" and finding.command.endswith(command)


def test_a_source_folder_that_hides_the_installed_package(site):
    pytest.importorskip("sageattention")
    folder = site("sageattention", "")
    found = advice(windows(), *probed(windows(), "sageattention"))
    assert str(folder) in found["wheel-shadowed:sageattention"].summary.values["folder"]


def test_a_package_that_finds_no_triton_is_told_to_install_it(site):
    site("hqq", "import sys; sys.path[:] = []; import triton", "1.0")
    machine = windows(packages={})
    hqq = probed(machine, "hqq")
    assert advice(machine, *hqq)["triton-absent"].offers_triton_script
    on_a_gtx_10 = advice(windows(61, {"kernels_for": ("sm_60",)}, packages={}), *hqq)
    assert on_a_gtx_10["start:absent:triton"].command.endswith("uninstall -y hqq")


@pytest.mark.parametrize(
    ("arch", "version", "on_gpu", "fails"),
    [
        (120, "0.0.31", None, True),
        (120, "0.0.31", "", False),
        (120, "0.0.33", None, False),
        (89, "0.0.31", None, False),
        (89, "0.0.35", "NotImplementedError: No operator found", True),
    ],
)
def test_an_xformers_that_cannot_run_on_this_card_is_removed(arch, version, on_gpu, fails):
    xformers = Package("xformers", "working", version, "xformers", on_gpu=on_gpu)
    commands = [each.command for each in advice(windows(arch), xformers).values()]
    assert [command.endswith("uninstall -y xformers") for command in commands] == [True] * fails


def test_an_xformers_that_ends_the_process_is_seen_to(tmp_path, monkeypatch):
    ops = "import os\ndef memory_efficient_attention(*_):\n    print('CUDA error'); os._exit(1)"
    files = {
        "torch/__init__.py": "float16 = ones = lambda *_, **__: 0",
        "xformers/ops.py": ops,
        "xformers/__init__.py": "",
    }
    installing.write(tmp_path, files)
    monkeypatch.syspath_prepend(tmp_path)
    assert said.within(probes.try_xformers())["process.status"] == {"status": 1}
