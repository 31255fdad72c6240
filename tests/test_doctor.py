"""The doctor's checks, on described machines and on really broken packages: field cases 25, 26."""

import json
import os
import shutil
import struct
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
from attention_router.kernels import installed
from attention_router.runtime.doctor.advice import building, hand_patches
from attention_router.runtime.doctor.probes import (
    imports,
    inventory,
    launchers,
    releases,
    shell,
    shortage,
    toolkits,
)
from attention_router.runtime.doctor.probes import machine as machine_module
from attention_router.runtime.doctor.probes.imports import Package
from attention_router.runtime.doctor.probes.launchers import Launch
from attention_router.runtime.doctor.triton import cache, prerequisites
from attention_router.runtime.doctor.triton.stages import Progress
from attention_router.runtime.system import process
from attention_router.runtime.system.driver import Gpu
from support import installing, pack, said, server
from support.machines import PYTHON, advice, linux, windows


def by_id(findings):
    return {finding.id: finding for finding in findings}


def serious(found):
    return [name for name, finding in found.items() if finding.severity != "info"]


def test_a_healthy_machine_has_no_finding():
    assert advice(windows()) == {}


@pytest.mark.parametrize(
    ("machine", "finding", "says"),
    [
        (windows(torch={"cuda": None, "gpus": ()}), "torch-cpu-only", "torch==2.8.0+cu128"),
        (
            windows(torch={"cuda": "13.0", "gpus": ()}, driver_cuda=(12, 6)),
            "driver-old",
            "torch.update_driver_to",
        ),
        (
            windows(120, {"kernels_for": ("sm_80", "sm_90")}),
            "torch-no-kernels:sm120",
            "torch.no_kernels",
        ),
        (windows(61), "torch-no-kernels:sm61", "whl/cu126"),
        (windows(torch={"version": "2.3.1"}), "torch-old", "torch.old_for_router"),
        (windows(torch={"gpus": ()}), "gpu-hidden", "torch.unhide_gpu"),
        (windows(torch={"has_flash": False}), "torch-no-flash", "torch.no_flash"),
        (windows(torch={"error": "OSError: c10.dll"}), "torch-broken", "torch.try_runtime"),
        (
            windows(torch={"version": "2.4.1"}, packages={}),
            "triton-absent",
            "doctor --script install-triton.bat --triton-only",
        ),
        (
            windows(75, {"version": "2.4.1"}, packages={}),
            "triton-absent",
            f'{PYTHON} -s -m pip install "triton-windows>=3.1,<3.2"',
        ),
        (
            windows(packages={"triton-windows": "3.6.0"}),
            "triton-mismatch",
            "triton-windows>=3.4,<3.5",
        ),
        (windows(75), "triton-turing", "triton.turing_fix"),
        (windows(torch={"error": "OSError: c10.dll"}), "torch-broken", "torch==2.8.0+cu128"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_misfit_of_versions_gets_its_cause_and_fix(machine, finding, says):
    found = advice(machine)[finding]
    assert (says in said.by(found) or says in found.command) and found.fix


@pytest.mark.parametrize(
    ("on_windows", "environ", "expected"),
    [
        (True, {"PROMPT": ""}, '"D:\\Ann\'s 100"^%"\\python.exe" -m "a<2"'),
        (True, {}, "& 'D:\\Ann''s 100%\\python.exe' -m 'a<2'"),
        (False, {}, "'D:\\Ann'\"'\"'s 100%\\python.exe' -m 'a<2'"),
    ],
)
def test_commands_are_quoted_for_the_users_shell(on_windows, environ, expected):
    assert (
        shell.command(["D:\\Ann's 100%\\python.exe", "-m", "a<2"], on_windows, environ) == expected
    )


@pytest.mark.parametrize(
    ("machine", "name", "label"),
    [
        (windows(packages={}), "cmd", "paste.cmd"),
        (windows(packages={}, environ={}), "PowerShell", "paste.powershell"),
        (linux(), "sh", "paste.sh"),
    ],
)
def test_a_command_is_labelled_with_its_shell(machine, name, label):
    finding = advice(machine)["sage-2-absent"]
    assert finding.offers_script and finding.shell == name and label in said.by(finding)


@pytest.mark.parametrize(
    "machine",
    [
        windows(torch={"version": "2.9.1+rocm7.2", "cuda": None, "hip": "7.2"}, packages={}),
        windows(torch={"version": "2.9.1+xpu", "cuda": None}, packages={"triton": "3.5.0"}),
        windows(torch={"version": "2.4.1", "cuda": None}, packages={"torch-directml": "0.2"}),
        windows(gpus=(Gpu("Radeon RX 6800 [ZLUDA]", 88),), packages={"triton": "3.3.0"}),
        windows(torch={"cuda": None}, packages={}, launch=Launch(("--cpu",))),
        windows(gpus=(Gpu("GT 1030", 61), Gpu("RTX 5090", 120))),
        windows(packages={"triton": "3.4.0", "sageattention": "2.2.0"}),
        windows(75, packages={"triton-windows": "3.2.0", "sageattention": "2.2.0"}),
    ],
    ids=["ROCm", "XPU", "DirectML", "ZLUDA", "--cpu", "old 2nd card", "early wheel", "RTX 20"],
)
def test_an_unusual_set_up_that_works_is_left_alone(machine):
    found = advice(machine)
    assert serious(found) == [] and not any(finding.command for finding in found.values())


def test_a_triton_from_the_wrong_package_is_replaced_where_it_fails():
    found = advice(windows(packages={"triton": "3.4.0"}), triton=Progress((), "import"))
    remove, install = found["triton-wrong-package"].command.splitlines()
    assert remove.endswith("uninstall -y triton triton-windows") and "windows>=3.4" in install


def test_a_full_gpu_is_no_reason_to_reinstall_triton():
    full = Progress(("import", "C helper", "ptxas"), "launch", "out of memory", ran_out=True)
    assert list(advice(windows(), triton=full)) == ["unseen:triton"]


def test_flags_are_read_from_the_files_that_start_comfyui(tmp_path):
    start = ".\\python_embeded\\python.exe -s ComfyUI\\main.py"
    desktop = {"Comfy.Server.LaunchArgs": {"use-flash-attention": "", "port": "8000"}}
    files = {
        "run_nvidia_gpu.bat": f"{start} ^\n  --use-sage-attention\npause",
        "run_cpu.bat": f"REM {start} --use-sage-attention\n{start} --cpu",
        "notes.bat": "pip install sageattention & echo --use-sage-attention",
        "base/user/default/comfy.settings.json": json.dumps(desktop),
    }
    installing.write(tmp_path, files)
    (tmp_path / "start.ps1").write_text(f"{start} --use-ck-attention", "utf-16")
    python, router = tmp_path / "python_embeded/python.exe", tmp_path / "base/custom_nodes/router"
    launch = replace(launchers.find(None, python, router), running_with=None)
    assert {os.path.basename(each.path): each.flags for each in launch.launchers} == {
        "run_cpu.bat": (),
        "run_nvidia_gpu.bat": ("--use-sage-attention",),
        "start.ps1": ("--use-ck-attention",),
        "comfy.settings.json": ("--use-flash-attention",),
    }
    found = advice(windows(launch=launch))  # its Sage works
    assert serious(found) == [f"flag-blocks-start:--use-{x}-attention" for x in ("flash", "ck")]
    assert "launch.remove_in_desktop" in said.by(found["flag-blocks-start:--use-flash-attention"])


def test_where_it_cannot_see_the_flags_it_says_so():
    found = advice(windows(packages={}, launch=Launch(is_installed=True)))
    assert "--use-sage-attention" in found["unseen:launch-flags"].fix.values["flags"]


@pytest.fixture
def site(tmp_path, monkeypatch):
    """Installs a package ahead of the real ones. The child that imports it gets an empty torch."""
    installing.write(tmp_path / "site", {"torch/__init__.py": ""})
    monkeypatch.syspath_prepend(tmp_path / "site")

    def install(name, source, version=None, more=(), requires=()):
        files = {f"{name}/__init__.py": source, **dict(more)}
        if version:
            files = installing.package(name, version, source, requires=requires) | files
            files[f"{name}-{version}.dist-info/RECORD"] = "".join(f"{f},,\n" for f in files)
        installing.write(tmp_path / "site", files)
        monkeypatch.syspath_prepend(tmp_path / "site")  # which also clears Python's caches
        return tmp_path / "site"

    return install


def probed(machine, *names):
    return imports.probe([inventory.describe(machine, name, name) for name in names])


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
    assert told["package.remove_flag"] == {"flag": "--use-sage-attention"}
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
    site("triton", "")
    site("bitsandbytes", "from triton.ops.matmul_perf_model import x", "0.45.0")
    site("peft", "import bitsandbytes", "0.17")
    site("unheard_of", "import triton; triton.gone", "1.0", requires=["triton>=2"])
    site("unconcerned", "1 / 0", "1.0", requires=['triton; extra == "gpu"'])
    site("xformers", "", "0.0.32", {"xformers/ops.py": "memory_efficient_attention = 1"})
    site("kornia", "from xformers import gone", "0.8")
    listed = inventory.take(windows())
    assert "unconcerned" not in listed
    names = "bitsandbytes", "peft", "unheard_of", "xformers", "kornia"
    found = advice(windows(), *imports.probe([listed[name] for name in names]))
    assert {name: finding.command.partition("pip ")[2] for name, finding in found.items()} == {
        "wheel-broken:bitsandbytes": "install --no-deps --upgrade bitsandbytes",
        "wheel-broken:unheard_of": "install --no-deps --upgrade unheard_of",
        "wheel-broken:kornia": "uninstall -y xformers",
    }
    assert "No module named 'triton.ops'" in found["wheel-broken:bitsandbytes"].detail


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


def test_an_edited_sage_core_is_found(tmp_path, monkeypatch):
    pytest.importorskip("sageattention")
    for path in installed.location("sageattention").parent.glob("sageattention*"):
        shutil.copytree(path, tmp_path / path.name)
    monkeypatch.syspath_prepend(tmp_path)
    assert list(hand_patches.findings(windows())) == []
    with (tmp_path / "sageattention" / "core.py").open("a") as core:
        core.write("# a fallback from a forum\n")
    assert list(by_id(hand_patches.findings(windows()))) == ["hand-patch:sage"]


@pytest.mark.parametrize("checkout", server.checkouts(), ids=lambda path: path.name)
def test_an_edited_ops_file_is_found_and_a_stock_one_is_not(checkout, tmp_path):
    lines = (checkout / "comfy/ops.py").read_text("utf-8").splitlines(keepends=True)
    (tmp_path / "comfy").mkdir()
    (tmp_path / "comfy/ops.py").write_text(
        "".join("#" * ("CUDNN_ATT" in line) + line for line in lines), "utf-8"
    )
    assert "hand-patch:ops" not in by_id(hand_patches.findings(windows(comfyui=checkout)))
    assert not by_id(hand_patches.findings(windows(comfyui=tmp_path)))["hand-patch:ops"].command
    installing.write(tmp_path, {".git/HEAD": "", "bin/git.exe": ""})
    with_git = windows(comfyui=tmp_path, environ={"PATH": str(tmp_path / "bin")})
    assert "checkout" in by_id(hand_patches.findings(with_git))["hand-patch:ops"].command


def toolkit(base, version, *files):
    folder = base / "NVIDIA GPU Computing Toolkit" / "CUDA" / f"v{version}"
    (folder / "bin" / "x64").mkdir(parents=True)
    (folder / "version.json").write_text(json.dumps({"cuda": {"version": f"{version}.0"}}))
    for name in ("nvcc.exe", *files):
        (folder / "bin" / name).touch()
    return folder


def test_toolkits_and_readiness_to_compile(tmp_path):
    fitting, newest = (
        toolkit(tmp_path, "12.8", "cl.exe"),
        toolkit(tmp_path, "13.1", "x64/cudart64_13.dll"),
    )
    tools = {"setuptools": "80.9"}

    def machine_using(kit, packages):
        environ = {"PROGRAMFILES": str(tmp_path), "CUDA_PATH": str(kit), "PATH": str(kit / "bin")}
        return windows(environ=environ, packages=packages)

    machine = machine_using(newest, {"setuptools": "65.5"})
    kits = toolkits.find(machine)
    nvcc, compiler, lack = building.obstacles(machine, kits)
    assert nvcc.values["used"] == "13.1" and nvcc.values["remedy"].values == {
        "folder": str(fitting)
    }
    assert (compiler.code, lack.code) == ("build.no_cl", "build.no_wheel")
    assert list(by_id(building.toolkit_findings(machine, kits))) == ["toolkit-no-cudart:v12.8"]
    assert building.obstacles(machine_using(fitting, tools), kits) == []


def test_an_old_vc_runtime_beside_python_is_named(tmp_path):
    for name, minor in (("msvcp140.dll", 29), ("vcruntime140.dll", 44), ("vcruntime140_1.dll", 44)):
        (tmp_path / name).write_bytes(b"MZ" + struct.pack("<IIHH", 0xFEEF04BD, 0x10000, minor, 14))
    machine = windows(executable=str(tmp_path / "python.exe"))
    failed = Progress((), "import", "DLL load failed")
    found = advice(machine, triton=failed, needs=prerequisites.look(machine))
    finding = found["vc-runtime:msvcp140.dll"]
    assert said.by(finding)["triton.dll_old"]["version"] == "14.29"
    assert finding.detail == "DLL load failed"
    assert serious(found) == [finding.id, "python-headers"]
    assert said.by(finding)["triton.copy_dll"]["older"] == str(tmp_path / "msvcp140.dll")


def test_awkward_paths_are_suspected_only_when_triton_fails():
    machine = windows(executable="D:\\AI 工具\\python.exe", environ={"TEMP": "C:\\My Temp"})
    assert advice(machine) == {}
    failed = Progress(("import", "C helper"), "ptxas", "Internal error")
    reinstall, python, temp = advice(machine, triton=failed).values()
    assert reinstall.command and (python.summary.code, temp.summary.code) == (
        "triton.not_ascii",
        "triton.space",
    )
    quoted = advice(linux(executable='/srv/"new"/python'), triton=failed)
    assert serious(quoted) == ["awkward-path:Python"]


@pytest.mark.skipif(not shutil.which("gcc"), reason="it needs gcc")
@pytest.mark.parametrize(
    ("cc", "is_bad"), [("/bin/false", True), ("/bin/true", True), ("/", True), ("gcc", False)]
)
def test_cc_is_tried_and_not_only_found(cc, is_bad):
    machine = linux(environ={"CC": cc, "PATH": os.environ["PATH"]})
    assert bool(prerequisites.look(machine).cc_fails) is is_bad


def test_a_stale_cache_is_found_where_the_variable_puts_it(tmp_path):
    folder = tmp_path / "cache"

    def found(triton):
        machine = linux(triton=triton, environ={"TRITON_CACHE_DIR": str(folder)})
        return by_id(cache.findings(machine))

    entries = {f"{'A' * 52}/k.json": "{}", f"{'B' * 52}/cuda_utils.pyd": "MZ python312.dll"}
    installing.write(folder, entries)
    assert found("3.2.0") == {}
    installing.write(folder, {f"{'C' * 52}/__triton_launcher.pyd": "MZ python311.dll"})
    assert found("3.6.0") == {} and found("3.2.0")["stale-cache"].fix.values == {
        "folder": str(folder)
    }
    installing.write(folder, {f"{'D' * 52}/k.json": "\0\0", "my models/a.json": ""})
    finding = found("3.6.0")["stale-cache"]
    assert finding.fix.code == "triton_cache.delete_listed" and finding.detail == str(
        folder / ("D" * 52)
    )


def test_a_cache_that_triton_cannot_use(tmp_path):
    (tmp_path / "file").touch()
    machine = windows(
        packages={"triton-windows": "3.6.0"}, environ={"TRITON_HOME": f"{tmp_path}/file/缓存"}
    )
    assert {"cache-unwritable", "cache-unreadable-name"} <= set(by_id(cache.findings(machine)))


def test_the_command_gives_a_short_all_clear_and_writes_nothing(home, tmp_path):
    copy = pack.copy_to(tmp_path / "Attention Router 1.0")
    printed = pack.command("doctor", folder=copy, env={"TRITON_CACHE_DIR": str(home)})
    assert printed.returncode == 0 and printed.stdout.startswith("Attention Router: All clear.")
    assert not home.exists()
    assert printed.stderr.startswith("Loading torch.") and "Testing each backend" in printed.stderr


@pytest.mark.parametrize(
    "source", ["raise OSError('Error loading c10.dll')", "import os; os.abort()"]
)
def test_the_command_works_when_torch_does_not_import(site, source):
    broken = {"PYTHONPATH": str(site("torch", source))}
    printed = pack.command("doctor", env=broken)
    assert printed.returncode == 1 and "torch does not import" in printed.stdout
    assert sys.executable in printed.stdout and "Traceback" not in printed.stderr


def test_the_command_speaks_chinese_even_of_a_child_that_crashed(site):
    broken = {"PYTHONPATH": str(site("torch", "import os; os._exit(7)")), "PYTHONUTF8": "1"}
    printed = pack.command("doctor", "--language", "zh", env=broken).stdout
    assert "torch 无法导入" in printed and "Python 已退出" in printed
    assert "Paste" not in printed and "exited" not in printed


def test_without_packaging_the_command_says_how_to_install_it(site):
    lacking = site("packaging", "raise ModuleNotFoundError('absent', name='packaging')")
    printed = pack.command("doctor", env={"PYTHONPATH": str(lacking)})
    assert printed.returncode == 2 and printed.stderr.strip().endswith("pip install packaging")


@pytest.mark.parametrize(
    ("version", "release"),
    [
        ("2.9.0a0+git1a2b3c", (2, 9, 0)),
        ("2.10.0.dev20251101+cu130", (2, 10, 0)),
        ("3.2.0.post19", (3, 2, 0)),
        ("2.5.1-my build", (2, 5, 1)),
        ("12.8, V12.8.93", (12, 8)),
        ("unknown", ()),
        (None, ()),
    ],
)
def test_a_build_counts_as_its_release(version, release):
    assert releases.parse(version) == release


def test_a_nightly_torch_with_its_own_triton_has_no_finding():
    packages = {"triton-windows": "3.4.0a0.post20+git1a2b", "sageattention": "2.2.0"}
    assert advice(windows(torch={"version": "2.8.0a0+git1a2b"}, packages=packages)) == {}


@pytest.mark.parametrize(
    ("status", "ran_out"), [(0xC000012D, True), (-1073741801, True), (0xC0000135, False)]
)
def test_a_windows_status_tells_a_lack_of_memory(status, ran_out):
    crashed = process.Outcome(False, process.describe_exit(status), status=status)
    assert shortage.explains(crashed, crashed.said_of("Python")) is ran_out
    assert shortage.explains(process.Outcome(True, process.describe_exit(0)), "", status) is ran_out


def test_a_package_that_finds_no_triton_is_told_to_install_it(site):
    site("hqq", "import sys; sys.path[:] = []; import triton", "1.0")
    machine = windows(packages={})
    finding = advice(machine, *probed(machine, "hqq"))["wheel-broken:hqq"]
    assert "package.install_triton" in said.by(finding) and "triton-windows" in finding.command


@pytest.mark.skipif(sys.platform != "linux", reason="it needs Linux")
def test_the_real_torch_under_a_memory_cap_is_not_to_be_reinstalled():
    capped = ["sh", "-c", 'ulimit -v 600000 && "$@"', "sh", sys.executable, pack.ROOT]
    printed = subprocess.run([*capped, "doctor", "--json"], capture_output=True, text=True)
    findings = json.loads(printed.stdout)["findings"]
    assert findings[0]["id"] == "torch-ran-out" and printed.stderr == ""
    assert not any(finding["command"] for finding in findings)


@pytest.mark.skipif(not installed.location("triton"), reason="it needs Triton")
def test_the_real_triton_with_a_cc_that_is_no_compiler(site):
    environment = {"CC": "/bin/false", "PYTHONPATH": str(site("torch", "raise OSError"))}
    report = json.loads(pack.command("doctor", "--json", env=environment).stdout)
    assert report["environment"]["triton_stages"] == {"passed": ["import"], "failed": "C helper"}
    found = [finding["id"] for finding in report["findings"]]
    assert "bad-cc" in found and "triton-fails" not in found


@pytest.mark.parametrize(
    "text",
    [
        *("toggled on", "SM89 kernel is not available", "No available kernel", "triton.ops"),
        *("cuda_utils", "__triton_launcher", "must be installed first", "No operator found"),
    ],
)
def test_searching_the_troubleshooting_page_finds_a_common_error(text):
    assert text in (pack.ROOT / "docs/troubleshooting.md").read_text("utf-8")


def test_looking_for_pip_asks_no_finder_that_would_act_on_it(monkeypatch):
    asked = []
    spy = SimpleNamespace(find_spec=lambda name, *_: asked.append(name))
    monkeypatch.setattr(sys, "meta_path", [spy, *sys.meta_path])
    monkeypatch.delitem(sys.modules, "pip", raising=False)
    assert machine_module.at_a_glance().has_pip and "pip" not in asked
