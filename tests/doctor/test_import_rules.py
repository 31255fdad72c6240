"""Failed starts of the kinds that users report, rebuilt in small and run in a real child Python."""

import importlib
import json
import os
import shutil
import sys
import time
from dataclasses import asdict
from pathlib import Path

import packaging
import pytest
from attention_router.runtime.doctor import probes, start_failures
from attention_router.runtime.doctor.machine import Torch, probe_torch
from attention_router.runtime.doctor.start_failures import Record
from attention_router.runtime.doctor.tracebacks import Trace
from attention_router.runtime.doctor.triton_probe import Progress
from support import installing, machines, said

PACK, SITE = "ComfyUI/custom_nodes/pack", "site-packages"
MAIN, LIST = "ComfyUI/main.py", "ComfyUI/requirements.txt"


def library(name, version="1.0", source="", requires=(), **more):
    """As pip leaves it, with each file's size on record."""
    files = installing.package(name, version, source, requires=requires)
    files |= {f"{name}/{file.replace('_so', '.so')}": text for file, text in more.items()}
    rows = (f"{path},,{len(text)}\n" for path, text in files.items())
    files[f"{name}-{version}.dist-info/RECORD"] = "".join(rows)
    return {f"{SITE}/{path}": text for path, text in files.items()}


def pack(source, listed=""):
    return {f"{PACK}/__init__.py": source, f"{PACK}/requirements.txt": listed}


def torch(source="", *requires):
    return library("torch", "2.8.0+cu128", source, requires)


def without(files, end):
    return {path: text for path, text in files.items() if not path.endswith(end)}


@pytest.fixture
def doctor(tmp_path, monkeypatch):
    """Gives the findings on an install of these files, by id."""
    installing.write(tmp_path, {MAIN: "", "ComfyUI/comfy/ops.py": "", **torch()})
    shutil.copytree(Path(packaging.__file__).parent, tmp_path / "ours/packaging")
    others = [str(tmp_path / "ours"), *(x for x in sys.path if not x.endswith("-packages"))]

    def examine(files, *probed, evidence=(), **changes):
        installing.write(tmp_path, files)
        machine = machines.windows(comfyui=tmp_path / "ComfyUI", **changes)
        with monkeypatch.context() as patch:
            patch.setattr(sys, "path", [str(tmp_path / SITE), *others])
            importlib.invalidate_caches()
            examine.packages = probes.probe([probes.describe(machine, x, x) for x in probed])
            examine.startup = start_failures.gather(machine.comfyui, on_gpu=False, can_start=True)
            return machines.advice(
                machine, *examine.packages, startup=examine.startup, **dict(evidence)
            )

    return examine


def serious(found):
    return {name: finding for name, finding in found.items() if finding.severity != "info"}


PLANT = """import sys, types
def plant():
    sys.modules['flash_attn'] = types.ModuleType('flash_attn')
plant()
import models
"""
ASKS_FOR_FLASH = "import importlib.util as u\nif u.find_spec('flash_attn'): {}['flash_attn']"
REWORDS = "try:\n    import inner\nexcept Exception as e:\n    raise RuntimeError('Failed') from e"
LAZY = "def __getattr__(x):\n    raise AttributeError(f\"module 'lazy' has no attribute {x!r}\")"
CHECKS = "raise ImportError(\"The 'bars>=4.27' distribution was not found\")"
FINDS_EGG = "import sys; sys.path.append(__path__[0][:-6] + 'built-2.2-py3.12.egg'); import built"
KEPT = '"torch==2.8.0+cu128"'
NO_DLL = "raise ImportError('DLL load failed')"
BLOCKED = (
    "raise ImportError('DLL load failed while importing _C: '"
    "'An Application Control policy has blocked this file.')"
)
OTHER_NUMPY = "raise ValueError('numpy.dtype size changed')"
CASES = {
    "a torchvision for another torch, behind the library that loaded it": (
        {MAIN: "import models"}
        | library("models", source=REWORDS.replace("inner", "torchvision"))
        | library("torchvision", "0.29.1", "raise RuntimeError('operator nms does not exist')"),
        ("companion:torchvision", "start.companion", '"torchvision==0.23.0" --index-url'),
    ),
    "the folder that an uninstall left": (
        {MAIN: "import models", f"{SITE}/triton/__pycache__/a.pyc": ""}
        | library("models", source="import triton; triton.language"),
        ("leftover:triton", "start.leftover", ""),
    ),
    "a planted flash_attn": (
        pack(PLANT) | library("models", source=ASKS_FOR_FLASH),
        ("planted:flash_attn", "start.provide_flash", ""),
    ),
    "a pack that demands flash_attn": (
        pack("from .model import a") | {f"{PACK}/model.py": "import flash_attn"},
        ("absent:flash_attn", "start.provide_flash", ""),
    ),
    "a comfy-kitchen older than ComfyUI asks for": (
        {
            MAIN: "import comfy_kitchen; comfy_kitchen.new()",
            LIST: "comfy-kitchen==0.2.31\ntorch\nabsent>=1",
        }
        | library("comfy_kitchen", "0.2.27"),
        ("requirements", "start.other_version", f'"comfy-kitchen==0.2.31" "absent>=1" {KEPT}'),
    ),
    "an exit for want of comfy-kitchen": (
        {
            MAIN: "try:\n    import comfy_kitchen\nexcept ImportError:\n    exit(-1)",
            LIST: "comfy-kitchen",
        },
        ("requirements", "start.comfyui_lacks", f"install comfy-kitchen {KEPT}"),
    ),
    "a pack's install moved what torch needs": (
        {MAIN: "import torch"}
        | torch("from typed import New", "typed>=4.10")
        | library("typed", "4.5"),
        ("unmet:typed", "start.unmet", f'"typed>=4.10" {KEPT}'),
    ),
    "what torch needs is gone": (
        {MAIN: "import torch"} | torch("import symbols", "symbols>=1"),
        ("absent:symbols", "start.absent", f'"symbols>=1" {KEPT}'),
    ),
    "a NumPy that breaks torch": (
        {MAIN: "import torch"} | torch(OTHER_NUMPY) | library("numpy", "2.4"),
        ("misfit:torch", "start.other_numpy", f'"numpy<2" {KEPT}'),
    ),
    "a NumPy that breaks what xformers loads": (
        pack("import xformers")
        | library("xformers", source="import images")
        | library("images", source=OTHER_NUMPY)
        | library("numpy", "2.4"),
        ("misfit:images", "start.other_numpy", f"--upgrade images {KEPT}"),
    ),
    "a NumPy that has lost files, under torch": (
        {MAIN: "import torch"}
        | torch("from numpy import core")
        | without(library("numpy"), "/core.py"),
        ("damaged:numpy", "start.damaged", '--force-reinstall --no-deps "numpy==1.0"'),
    ),
    "a package that replaces part of Python, under torch": (
        {MAIN: "import torch"}
        | torch("from fractions import Fraction")
        | {f"{SITE}/fractions.py": "", f"{SITE}/fractions-1.dist-info/RECORD": "fractions.py,,0"},
        ("shadow:fractions", "start.shadow", "uninstall -y fractions"),
    ),
    "a library that needs a newer torch is not given it": (
        pack("import models")
        | library("models", source="import torch; torch.later", requires=["torch>=3"]),
        ("misfit:models", "start.unmet", f"--upgrade models {KEPT}"),
    ),
    "a pack for another torch": (
        pack("from torch import later"),
        ("lacks:torch:pack", "start.lacks", ""),
    ),
    "a torch that finds no GPU": (
        {MAIN: "raise AssertionError('Torch not compiled with CUDA enabled')"},
        ("no-gpu", "start.no_gpu", ""),
    ),
    "a torchaudio that is missing": (
        pack("import torchaudio"),
        ("absent:torchaudio", "start.absent", '"torchaudio==2.8.0" --index-url'),
    ),
    "an xformers that a library loads only because it is there": (
        pack("import models")
        | library("models", source=REWORDS.replace("inner", "xformers"))
        | library("xformers", source=NO_DLL),
        ("misfit:xformers", "start.remove", "uninstall -y xformers"),
    ),
    "a flash-attn without its compiled part, behind a library": (
        pack("import models")
        | library("models", source=REWORDS.replace("inner", "flash_attn"))
        | library("flash_attn", source="import flash_attn_2_cuda"),
        ("absent:flash_attn_2_cuda", "start.needs_build", ""),
    ),
    "an extension that was built for another torch": (
        pack("import nunchaku") | library("nunchaku", source=NO_DLL, ops_so=""),
        ("misfit:nunchaku", "start.needs_build", "uninstall -y nunchaku"),
    ),
    "a library that asks a lazy Triton for what it has dropped": (
        pack("import old")
        | library("old", source="import triton; triton.gone", requires=["triton"])
        | library("triton", source=LAZY.replace("lazy", "triton")),
        ("misfit:old", "start.lacks", f"--upgrade old {KEPT}"),
    ),
    "a Sage that setup.py installed is no leftover": (
        pack("import models")
        | library("models", source=FINDS_EGG.replace("built", "sageattention"))
        | {f"{SITE}/sageattention-2.2-py3.12.egg/sageattention/__init__.py": "raise ImportError"},
        ("misfit:sageattention", "start.broken", "uninstall -y sageattention"),
    ),
    "a stray folder named triton beside main.py": (
        {MAIN: "import models", "ComfyUI/triton/notes.txt": ""}
        | library("models", source="import triton; triton.language"),
        ("shadow:triton", "package.move", ""),
    ),
    "Sage's source beside main.py": (
        {MAIN: "import sageattention", "ComfyUI/sageattention/__init__.py": "from . import _fused"}
        | library("sageattention"),
        ("shadow:sageattention", "package.move", ""),
    ),
    "a clone in ComfyUI's folder is no reason to remove the installed xformers": (
        pack("from xformers import gone") | {"ComfyUI/xformers/setup.py": ""} | library("xformers"),
        ("lacks:xformers:pack", "start.lacks", ""),
    ),
    "an xformers that has lost files": (
        pack("from xformers import ops") | without(library("xformers"), "__init__.py"),
        ("damaged:xformers", "start.damaged", '--force-reinstall --no-deps "xformers==1.0"'),
    ),
    "a torchvision that has lost files": (
        pack("from torchvision import ops") | without(library("torchvision"), "__init__.py"),
        ("damaged:torchvision", "start.damaged", '"torchvision==0.23.0" --index-url'),
    ),
    "a torch that has lost its metadata": (
        {MAIN: "raise ValueError('Unable to compare versions for torch>=2: found=None')"}
        | {f"{SITE}/torch-2.8.0+cu128.dist-info/METADATA": ""},
        ("damaged:torch", "start.delete", f"--force-reinstall {KEPT}"),
    ),
    "the record of an earlier xformers": (
        {MAIN: "raise ImportError('xformers>=2 is required, but found xformers==1.0')"}
        | library("xformers", "1.0", "old = 1", gone_so="")
        | library("xformers", "2.0"),
        ("records:xformers", "start.two_records", ""),
    ),
    "a file of an earlier Triton": (
        {MAIN: "import triton", f"{SITE}/triton/part/__init__.py": "1 / 0"}
        | library("triton", source="from . import part", **{"part.py": ""}),
        ("damaged:triton", "start.stray", '"triton==1.0"'),
    ),
    "a file of zeros in Triton": (
        {MAIN: "import triton"} | library("triton", source="\0" * 9),
        ("damaged:triton", "start.garbled", '"triton==1.0"'),
    ),
    "a pack that demands Sage": (
        pack("from sageattention import sageattn"),
        ("absent:sageattention", "wheel.sage_for_windows", ""),
    ),
    "a pack that demands SpargeAttention": (
        pack("import spas_sage_attn"),
        ("absent:spas_sage_attn", "start.needs_build", ""),
    ),
    "a crash in xformers": (
        pack("import models")
        | library("models", source="import xformers")
        | library("xformers", source="import os; os.abort()"),
        ("misfit:xformers", "process.ended", "uninstall -y xformers"),
    ),
    "a torch that Smart App Control blocks": (
        {MAIN: "import torch"} | torch("raise OSError('[WinError 4551] Error loading c10.dll')"),
        ("blocked", "start.unblock", ""),
    ),
    "a Sage that it blocks": (
        pack("import sageattention") | library("sageattention", source=BLOCKED),
        ("blocked", "start.unblock", ""),
    ),
    "a lack of memory for torch": (
        {MAIN: "import torch"} | torch("raise OSError('[WinError 1455] paging file')"),
        ("memory", "start.memory", ""),
    ),
}
UNRELATED = {
    "a package older than ComfyUI asks for": (
        {MAIN: "import kitchen; kitchen.new()", LIST: "kitchen==0.2.31\ntorch\nabsent>=1"}
        | library("kitchen", "0.2.27")
    ),
    "an exit for want of the frontend": (
        {MAIN: "try:\n    import front_end\nexcept ImportError:\n    exit(-1)", LIST: "front-end"}
    ),
    "a pack's install moved a library's own requirement": (
        {MAIN: "import models", LIST: "models"}
        | library("models", source="from hub import new", requires=["hub>=0.34"])
        | library("hub", "0.25")
        | library("other", requires=["hub<2"])
    ),
    "a library that cannot have its way is updated instead": (
        pack("import old")
        | library("old", source="from hub import gone", requires=["hub<0.26"])
        | library("hub", "1.0")
        | library("other", requires=["hub>=1"])
    ),
    "a pack's pin is not followed where it would break ComfyUI": (
        pack("from models import gone", "models==4.30")
        | {LIST: "models>=4.50"}
        | library("models", "5.0")
    ),
    "a library that is loaded only because it is there": (
        pack("import models")
        | library("models", source=REWORDS)
        | library("inner", source="raise ImportError('DLL load failed')")
    ),
    "a library that asks a lazy module for what it has dropped": (
        pack("import old")
        | library("old", source="import lazy; lazy.gone")
        | library("lazy", source=LAZY)
        | {LIST: "lazy"}
    ),
    "a library that checks for its own requirements": (
        {MAIN: "import models"} | library("models", source=CHECKS, requires=["bars>=4.27"])
    ),
    "what setup.py installed is no leftover": (
        pack("import models")
        | library("models", source=FINDS_EGG)
        | {f"{SITE}/built-2.2-py3.12.egg/built/__init__.py": "raise ImportError"}
    ),
    "a library that was built for NumPy 1": (
        pack("import images")
        | library("images", source="raise ValueError('numpy.dtype size changed')")
        | library("numpy", "2.4")
    ),
    "files that another package's uninstall took": (
        pack("from cv2 import resize") | without(library("cv2"), "__init__.py")
    ),
    "a record with no package": (pack("import hollow") | without(library("hollow"), ".py")),
    "a package that has lost its metadata": (
        {MAIN: "raise ValueError('Unable to compare versions for tokens>=1: found=None')"}
        | without(library("tokens"), "METADATA")
    ),
    "the record of an earlier version": (
        {MAIN: "raise ImportError('tokens>=2 is required, but found tokens==1.0')"}
        | library("tokens", "1.0", "old = 1", gone_so="")
        | library("tokens", "2.0")
    ),
    "a file of an earlier version": (
        {MAIN: "import mixed", f"{SITE}/mixed/part/__init__.py": "1 / 0"}
        | library("mixed", source="from . import part", **{"part.py": ""})
    ),
    "a file of zeros": ({MAIN: "import zeroed"} | library("zeroed", source="\0" * 9)),
    "a package with the name of ComfyUI's own folder": (
        {MAIN: "import comfy.ops"} | library("comfy")
    ),
    "a clone in ComfyUI's folder is no reason to remove the installed package": (
        pack("from fast import gone") | {"ComfyUI/fast/setup.py": ""} | library("fast")
    ),
    "a source folder beside main.py": (
        {MAIN: "import fast", "ComfyUI/fast/__init__.py": "from . import _fused"} | library("fast")
    ),
    "a pack's requirements, but none that needs a build": (
        pack("import cv2", "opencv-python-headless\nflash-attn\ntorch==2.1\nmore>=1")
    ),
    "a module that nothing lists is not guessed at": (pack("import unheard_of")),
    "a pack for another ComfyUI": (pack("from comfy.ops import later")),
    "a pack that was unpacked too deep": (
        {f"{PACK}/pack-main/__init__.py": "", f"{PACK}/pack-main/README.md": ""}
    ),
    "what is left of a pack": ({f"{PACK}/models/a.bin": ""}),
    "a pack with a merge conflict": (pack("<<<<<<< HEAD")),
    "a crash in compiled code": (
        pack("import models")
        | library("models", source="import inner")
        | library("inner", source="import os; os.abort()")
    ),
    "a lack of memory": (
        {MAIN: "import big"} | library("big", source="raise OSError('[WinError 1455] paging file')")
    ),
    "a half-done update of ComfyUI": ({MAIN: "from comfy.ops import later"}),
    "a missing libGL": pack("import cv2")
    | library("cv2", source="raise ImportError('libGL.so.1: cannot open shared object file')"),
    "what torchvision imports": pack("import torchvision")
    | library("torchvision", source="import images")
    | library("images", source=NO_DLL),
    "a part that torchvision has dropped": pack("import upscaler")
    | library("upscaler", source="import torchvision.functional_tensor")
    | library("torchvision"),
    "a package with torch in its name": pack("import torchsde"),
    "a syntax error in a file that is named after Sage": pack("from . import sage_attention")
    | {f"{PACK}/sage_attention.py": "def"},
}


@pytest.mark.parametrize("case", CASES)
def test_a_failure_that_involves_attention_is_traced_to_its_cause(doctor, case):
    files, (key, code, command) = CASES[case]
    found = serious(doctor(files))
    assert list(found) == [f"start:{key}"]
    finding = found[f"start:{key}"]
    assert finding.severity == ("error" if MAIN in files or "crash" in case else "warning")
    assert code in said.by(finding) and command in finding.command
    assert bool(finding.command) == bool(command)


@pytest.mark.parametrize("case", UNRELATED)
def test_any_other_failure_is_left_unsaid_unless_it_hides_the_rest_of_the_start(doctor, case):
    found = doctor(UNRELATED[case])
    assert doctor.startup.traces
    assert list(found) == (["unseen:start"] if MAIN in UNRELATED[case] else [])
    assert not serious(found) and not any(each.command or each.detail for each in found.values())


def test_no_command_holds_on_to_a_torch_that_another_finding_replaces(doctor):
    files = pack("import xformers") | library(
        "xformers", source="import shapes", requires=["shapes"]
    )
    found = doctor(files, torch={"cuda": None, "gpus": ()})
    assert found["torch-cpu-only"].command
    assert found["start:absent:shapes"].command.endswith("install shapes")


def test_a_pack_that_needs_sage_is_offered_the_script(doctor):
    found = doctor(pack("import sageattention"), packages={"triton-windows": "3.4.0"})
    assert found["start:absent:sageattention"].offers_script


@pytest.mark.parametrize(
    ("source", "has_first"),
    [
        ("from sageattention import sageattn_qk_int8_pv_fp8_cuda", False),
        ("from sageattention.core import per_warp_int8", True),
        ("import sageattention._fused", True),
        ("raise ImportError('This pack needs SageAttention 2.2')", True),
    ],
)
@pytest.mark.parametrize(
    ("changes", "fix"),
    [
        ({}, "package.by_script"),
        ({"torch": {"version": "2.4.1"}}, "wheel.sage_for_windows"),
        ({"platform": "linux_x86_64"}, "package.compile_sage_2"),
    ],
    ids=["the script", "no known wheel", "Linux"],
)
def test_a_pack_that_needs_sage_2_is_told_how_to_get_it(
    doctor, home, tmp_path, source, has_first, changes, fix
):
    files = pack(source) | (library("sageattention", "1.0.6") if has_first else {})
    if source.startswith("raise"):  # only a real start meets this
        installing.write(tmp_path, files)
        folder, files = str(tmp_path / PACK), {}
        failure = Trace(folder, "ImportError: This pack needs SageAttention 2.2")
        Record(tried=[folder], traces={folder: failure}).save(home)
    packages = {"triton-windows": "3.4.0"} | ({"sageattention": "1.0.6"} if has_first else {})
    told = said.by(doctor(files, packages=packages, **changes)["start:lacks:sageattention:pack"])
    assert {"start.needs_sage_2", fix} <= told.keys()


def test_sage_3_is_not_taken_for_sage_2(doctor):
    found = doctor(pack("import sageattn3") | library("sageattention", "1.0.6"))
    assert list(serious(found)) == ["start:absent:sageattn3"]


def test_nothing_that_windows_blocks_is_to_be_installed_again(doctor):
    error = "OSError: [WinError 4551] An Application Control policy has blocked this file"
    for found in (
        doctor({}, torch={"error": error}),
        doctor(library("xformers", source=BLOCKED), "xformers"),
        doctor({}, evidence={"triton": Progress(("import",), "C helper", error)}),
    ):
        (finding,) = serious(found).values()
        assert "Smart App Control" in str(finding.summary) and not finding.command


def test_a_pack_that_needs_triton_is_offered_the_script_for_it(doctor):
    found = doctor(pack("import triton"), packages={})
    assert "start.follow" in said.by(found["start:absent:triton"])
    finding = found["triton-absent"]
    assert finding.offers_triton_script and finding.command.endswith("--triton-only")


def test_a_pack_is_never_run_and_what_it_guards_or_supplies_is_not_held_against_it(
    doctor, tmp_path
):
    source = f"""open({str(tmp_path / "ran")!r}, "w")
try:
    import triton
except ImportError:
    import subprocess; subprocess.run(["pip", "install", "xformers"])
import xformers"""
    found = doctor(pack(source))
    assert list(found) == ["unseen:packs"] and not (tmp_path / "ran").exists()


def test_the_library_that_a_failure_only_surfaced_in_is_not_blamed(doctor):
    files = library("xformers", source="from hub import new", requires=["hub>=1"])
    found = doctor(files | library("hub", "0.2"), "xformers")
    assert list(found) == ["start:unmet:hub"]
    assert said.by(found["start:unmet:hub"])["start.packages_fail"] == {"packages": ("xformers",)}


@pytest.mark.parametrize(
    ("source", "cause"),
    [("from hub import new", "cannot import"), ("import os; os.abort()", "signal")],
)
def test_a_package_that_triton_could_break_may_fail_for_other_reasons(doctor, source, cause):
    assert doctor(library("hqq", source=source) | library("hub", "0.2"), "hqq") == {}
    assert doctor.packages[0].state == "broken" and cause in str(doctor.packages[0].cause)


def test_a_triton_that_fails_for_a_stray_folder_is_not_to_be_reinstalled(doctor):
    files = pack("import triton.language") | {f"{SITE}/triton/__init__.py": ""}
    found = doctor(files, evidence={"triton": Progress((), "import")})
    assert list(found) == ["start:leftover:triton"]


def test_nor_is_torch_reinstalled_for_a_package_under_it(doctor, tmp_path, monkeypatch):
    files = torch("from typed import New", "typed>=4.10")
    installing.write(tmp_path, files | library("typed", "4.5"))
    with monkeypatch.context() as patch:
        patch.syspath_prepend(tmp_path / SITE)
        patch.delitem(sys.modules, "torch")
        broken = probe_torch(Torch())
    found = serious(doctor({}, torch={"error": broken.error, "trace": broken.trace}))
    assert list(found) == ["start:unmet:typed"] and found["start:unmet:typed"].severity == "error"


def test_a_pack_that_a_broken_library_stops_shares_its_one_finding(doctor):
    files = pack("import models") | library("models", source="import xformers")
    files |= library("xformers", "0.0.29", "raise ImportError('DLL load failed')")
    found = doctor(files, "xformers")
    (finding,) = serious(found).values()
    assert "start.packs_may_fail" in said.by(finding) and finding.command.endswith("-y xformers")


@pytest.mark.parametrize(
    ("name", "version", "severities"),
    [
        ("comfy_kitchen", "1.0", ["warning"]),
        ("comfy_kitchen", "2.0", []),
        ("comfy_kitchen", "3.0", []),
        ("frontend", "1.0", []),
    ],
)
def test_a_requirement_that_stops_nothing_matters_only_for_a_comfy_kitchen_that_is_too_old(
    doctor, name, version, severities
):
    found = doctor({LIST: f"{name}==2.0"} | library(name, version))
    assert [finding.severity for finding in found.values()] == severities


def test_only_what_pip_left_of_torch_or_a_library_is_listed(doctor, tmp_path):
    found = doctor({f"{SITE}/{name}/a.py": "" for name in ("~orch", "~umpy")})
    assert found["pip-leftovers"].detail == str(tmp_path / SITE / "~orch")


def test_the_last_start_speaks_for_a_pack_until_something_changes(doctor, tmp_path, home):
    folder = str(tmp_path / PACK)
    installing.write(tmp_path, pack("raise ImportError('Triton is required')"))
    frames = ((f"{folder}/__init__.py", 1, "<module>"),)
    failure = Trace(folder, "ImportError: Triton is required", frames)
    Record(tried=[folder], traces={folder: failure}).save(home)
    assert "start.packs_failed" in said.by(doctor({})["start:own:pack"])
    os.utime(tmp_path / SITE, (later := time.time() + 5, later))
    assert list(doctor({})) == ["unseen:packs"]


def test_a_recorded_end_of_comfyui_and_a_prestartup_script_are_told_by_their_cause(
    doctor, tmp_path, home
):
    installing.write(tmp_path, pack("") | {f"{PACK}/prestartup_script.py": ""})
    subjects = "", str(tmp_path / PACK / "prestartup_script.py")
    Record(traces={x: Trace(x, "No Triton", module="triton") for x in subjects}).save(home)
    told = said.by(doctor({})["start:absent:triton"])
    assert told["start.packs_failed"] == {"packs": (os.path.join("pack", "prestartup_script.py"),)}
    assert "start.last_failed" in told


def test_a_comfyui_that_refuses_the_dry_runs_flags_is_unchecked_and_not_blamed(doctor):
    found = doctor({MAIN: "import argparse; argparse.ArgumentParser().parse_args()"})
    assert list(found) == ["unseen:start"] and not doctor.startup.traces
    assert "unrecognized arguments" in found["unseen:start"].detail


def test_a_crash_in_one_packs_imports_is_laid_on_that_pack(doctor, tmp_path):
    sound = {f"ComfyUI/custom_nodes/{name}/__init__.py": "import json" for name in "az"}
    doctor(sound | pack("import xformers") | library("xformers", source="import os; os.abort()"))
    assert [each.subject for each in doctor.startup.traces] == [str(tmp_path / PACK)]


def test_a_start_with_another_python_is_told(doctor, tmp_path, home):
    Record(prefix=str(tmp_path)).save(home)
    assert list(serious(doctor({}))) == ["other-python"]


def test_the_record_of_release_fecad5f_still_tells_its_causes(doctor, tmp_path, home):
    """That release wrote it in a real ComfyUI 0.33. Only its paths and its time are changed."""
    text = Path(__file__).with_name("last-start-fecad5f.json").read_text()
    old = json.loads(text.replace("/srv", tmp_path.as_posix()))
    files = [frame[0] for trace in old["traces"].values() for frame in trace["frames"]]
    installing.write(
        tmp_path, dict.fromkeys([*files, *(f"{x}/__init__.py" for x in old["tried"])], "")
    )
    old |= {"prefix": sys.prefix, "time": time.time() + 60}
    installing.write(home, {start_failures.FILE: json.dumps(old)})
    assert json.loads(json.dumps(asdict(start_failures.stored()))) | {"format": 1} == old
    found = doctor(library("models"))
    assert list(found) == ["start:absent:spas_sage_attn", "start:planted:flash_attn"]
    assert said.by(found["start:planted:flash_attn"])["start.planted"]["pack"] == "planter"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "gbk"])
def test_requirements_are_read_as_pip_reads_them(tmp_path, encoding):
    text = (
        "av>=16  # 视频\r\n\r\n-r more.txt\r\nold; python_version<'3'\r\n yarl==1 \\\r\n --hash=a"
    )
    (tmp_path / "requirements.txt").write_bytes(text.encode(encoding))
    found = machines.windows(comfyui=tmp_path).requirements.values()
    assert list(map(str, found)) == ["av>=16", "yarl==1"]
