"""The doctor's checks, on described machines and on really broken packages: field cases 25, 26."""

import json
import shutil
import struct
import sys

import pytest
from attention_router.kernels import installed
from attention_router.runtime.doctor import (
    building,
    hand_patches,
    imports,
    shell,
    toolkits,
    triton_causes,
    versions,
    wheel_names,
    wheels,
)
from attention_router.runtime.doctor.triton_stages import Progress
from support import pack, server
from support.machines import PYTHON, linux, windows


def by_id(findings):
    return {finding.id: finding for finding in findings}


def test_a_healthy_machine_has_no_finding():
    machine = windows()
    assert [
        *versions.findings(machine),
        *wheels.findings(machine, {"sageattention": ("working", "")}),
    ] == []


@pytest.mark.parametrize(
    ("machine", "finding", "says"),
    [
        (windows(torch={"cuda": None, "gpus": ()}), "torch-cpu-only", "whl/cu130"),
        (windows(torch={"cuda": "13.0", "gpus": ()}, driver_cuda=(12, 6)), "driver-old", "580"),
        (
            windows(120, {"kernels_for": ("sm_80", "sm_90")}),
            "torch-no-kernels:sm120",
            "no kernel image",
        ),
        (windows(61), "torch-no-kernels:sm61", "whl/cu126"),
        (windows(torch={"version": "2.3.1"}), "torch-old", "2.4"),
        (windows(torch={"gpus": ()}), "gpu-hidden", "CUDA_VISIBLE_DEVICES"),
        (windows(torch={"has_flash": False}), "torch-no-flash", "slower"),
        (windows(torch={"error": "OSError: c10.dll"}), "torch-broken", "Visual C++"),
        (
            windows(packages={}),
            "triton-absent",
            f'{PYTHON} -m pip install "triton-windows>=3.4,<3.5"',
        ),
        (windows(packages={"triton-windows": "3.6.0"}), "triton-mismatch", "needs 3.4"),
        (windows(packages={"triton": "3.4.0"}), "triton-wrong-package", "uninstall -y triton"),
        (windows(75), "triton-turing", "3.2"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_misfit_of_versions_gets_its_cause_and_fix(machine, finding, says):
    found = by_id(versions.findings(machine))[finding]
    assert says in f"{found.summary} {found.fix} {found.command}" and found.fix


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


SAGE = "sageattention-2.2.0+cu128torch2.8.0.post3-cp39-abi3-win_amd64.whl"
FLASH = "flash_attn-2.8.3+cu12torch2.8cxx11abi{}-cp312-cp312-linux_x86_64.whl"


def misfits(machine, name):
    return [
        judgement.tag for judgement in wheel_names.judge(machine, name)[1] if not judgement.fits
    ]


@pytest.mark.parametrize(
    "pasted",
    [
        SAGE,
        f' "C:\\Users\\Ann Lee\\Downloads\\{SAGE}" ',
        f"https://example.org/v2.2.0/{SAGE.replace('+', '%2B')}?download=true",
        SAGE.replace(".whl", " (1).whl"),
        SAGE.replace("+", " "),
        SAGE.removesuffix(".whl"),
    ],
)
def test_names_are_taken_as_people_paste_them(pasted):
    assert wheel_names.file_name(pasted) == SAGE and misfits(windows(), pasted) == []


@pytest.mark.parametrize(
    ("machine", "name", "expected"),
    [
        (windows(), SAGE.replace("2.8.0", "2.9.0"), ["torch"]),
        (windows(), SAGE.replace("2.8.0", "2.7.1andhigher"), []),
        (windows(), SAGE.replace("2.8.0", "2.10.0andhigher"), ["torch"]),
        (windows(), SAGE.replace("cu128", "cu126"), []),
        (windows(120), SAGE.replace("cu128", "cu126"), ["CUDA"]),
        (windows(), SAGE.replace("cu128", "cu130").replace("cp39", "cp313"), ["Python", "CUDA"]),
        (windows(), SAGE.replace("cp39-abi3", "cp311-cp311"), ["Python"]),
        (windows(), FLASH.format("TRUE"), ["platform"]),
        (linux(), FLASH.format("TRUE"), ["C++ ABI"]),
        (linux(), FLASH.format("FALSE"), []),
        (windows(), "sageattention-1.0.6-py3-none-any.whl", []),
        (windows(), "triton_windows-3.6.0.post26-cp312-cp312-win_amd64.whl", ["torch"]),
    ],
)
def test_each_tag_is_judged(machine, name, expected):
    assert misfits(machine, name) == expected


@pytest.mark.parametrize(
    ("name", "code", "says"),
    [
        ("six-1.0-py3-none-any.whl", 0, "fits"),
        ("six-1.0-cp27-cp27m-win32.whl", 1, "does not fit"),
        ("notes.txt", 2, "not the name"),
    ],
)
def test_the_wheel_commands_exit_code(name, code, says):
    printed = pack.command("wheel", name)
    assert printed.returncode == code and says in printed.stdout + printed.stderr


@pytest.fixture
def site(tmp_path, monkeypatch):
    """Installs a package with the given source, ahead of the real ones."""

    def install(name, source, version=None):
        (tmp_path / "site" / name).mkdir(parents=True)
        (tmp_path / "site" / name / "__init__.py").write_text(source)
        if version:
            (info := tmp_path / "site" / f"{name}-{version}.dist-info").mkdir()
            (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
        monkeypatch.syspath_prepend(tmp_path / "site")
        return tmp_path / "site"

    return install


def test_a_wheel_for_another_torch_is_broken_with_the_mismatch_and_the_wheel_that_fits(site):
    version = "2.2.0+cu128torch2.9.0.post3"
    site("sageattention", "raise ImportError('DLL load failed while importing _fused')", version)
    states = {"sageattention": imports.probe("sageattention")}
    (finding,) = wheels.findings(windows(packages={"sageattention": version}), states)
    assert states["sageattention"][0] == "broken" and "DLL load failed" in finding.detail
    assert "it is for torch 2.9 only; this is torch 2.8.0" in finding.summary
    assert all(
        tag in finding.fix for tag in ("cu128", "torch2.8", "cp312", "win_amd64", "woct0rdho")
    )


@pytest.mark.parametrize(
    ("source", "state"), [("import os; os.abort()", "broken"), ("flash_attn_func = None", "stub")]
)
def test_an_aborting_package_and_a_stub_are_told_apart(site, source, state):
    site("flash_attn", source, "2.8.3")
    assert imports.probe("flash_attn")[0] == state


def test_a_source_folder_that_hides_the_installed_package(site):
    pytest.importorskip("sageattention")
    folder = site("sageattention", "")
    found = by_id(wheels.findings(windows(), {"sageattention": ("stub", "")}))
    assert str(folder) in found["wheel-shadowed:sageattention"].summary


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
    assert "hand-patch:ops" in by_id(hand_patches.findings(windows(comfyui=tmp_path)))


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
    tools = {"setuptools": "74.0", "wheel": "0.43.0", "packaging": "23.2"}

    def machine_using(kit, packages):
        environ = {"PROGRAMFILES": str(tmp_path), "CUDA_PATH": str(kit), "PATH": str(kit / "bin")}
        return windows(environ=environ, packages=packages)

    machine = machine_using(newest, {**tools, "setuptools": "80.9"})
    kits = toolkits.find(machine)
    nvcc, compiler, cap = building.obstacles(machine, kits)
    assert "would use CUDA 13.1" in nvcc and f"CUDA_PATH to {fitting}" in nvcc
    assert "cl.exe" in compiler and "setuptools>=62,<75" in cap
    assert list(by_id(building.toolkit_findings(machine, kits))) == ["toolkit-no-cudart:v12.8"]
    assert building.obstacles(machine_using(fitting, tools), kits) == []


def test_an_old_vc_runtime_beside_python_is_named(tmp_path):
    for name, minor in (("msvcp140.dll", 29), ("vcruntime140.dll", 44), ("vcruntime140_1.dll", 44)):
        (tmp_path / name).write_bytes(b"MZ" + struct.pack("<IIHH", 0xFEEF04BD, 0x10000, minor, 14))
    machine = windows(executable=str(tmp_path / "python.exe"))
    (finding,) = triton_causes.findings(machine, Progress((), "import", "DLL load failed"))
    assert (
        "msvcp140.dll is version 14.29" in finding.summary and finding.detail == "DLL load failed"
    )


def test_awkward_paths_are_suspected_only_when_triton_fails():
    machine = windows(executable="D:\\AI 工具\\python.exe", environ={"TEMP": "C:\\My Temp"})
    assert triton_causes.findings(machine, Progress(("import",))) == []
    found = triton_causes.findings(machine, Progress(("import",), "ptxas", "Internal error"))
    assert ["outside ASCII" in f.summary for f in found] == [
        False,
        True,
        False,
    ] and "a space" in found[2].summary


def test_the_command_gives_a_short_all_clear_and_writes_nothing(home, tmp_path):
    copy = pack.copy_to(tmp_path / "Attention Router 1.0")
    printed = pack.command("doctor", folder=copy, env={"TRITON_CACHE_DIR": str(home)})
    assert printed.returncode == 0 and printed.stdout.startswith("Attention Router: All clear.")
    assert not home.exists()


@pytest.mark.parametrize(
    "source", ["raise OSError('Error loading c10.dll')", "import os; os.abort()"]
)
def test_the_command_works_when_torch_does_not_import(site, source):
    broken = {"PYTHONPATH": str(site("torch", source))}
    printed = pack.command("doctor", env=broken)
    assert printed.returncode == 1 and "torch does not import" in printed.stdout
    assert sys.executable in printed.stdout and printed.stderr == ""


@pytest.mark.skipif(not installed.location("triton"), reason="Triton is not installed")
def test_the_real_triton_with_cc_naming_a_folder(tmp_path):
    report = json.loads(pack.command("doctor", "--json", env={"CC": str(tmp_path)}).stdout)
    assert report["environment"]["triton_stages"] == {"passed": ["import"], "failed": "C helper"}
    assert "bad-cc" in [finding["id"] for finding in report["findings"]]
