"""Failed starts of the kinds that users report, rebuilt in small and run in a real child Python."""

import importlib
import json
import os
import sys
import time

import pytest
from attention_router.runtime.doctor.probes import imports, inventory, torch_facts, xformers_call
from attention_router.runtime.doctor.start import record, requirements, survey
from attention_router.runtime.doctor.start.record import Record
from attention_router.runtime.doctor.start.trace import Trace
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


def without(files, end):
    return {path: text for path, text in files.items() if not path.endswith(end)}


@pytest.fixture
def doctor(tmp_path, monkeypatch):
    """Gives the findings on an install of these files, by id."""
    torch = library("torch", "2.8.0+cu128")
    installing.write(tmp_path, {MAIN: "", "ComfyUI/comfy/ops.py": "", **torch})
    others = [entry for entry in sys.path if not entry.endswith("-packages")]

    def examine(files, *probed, **changes):
        installing.write(tmp_path, files)
        machine = machines.windows(comfyui=tmp_path / "ComfyUI", **changes)
        with monkeypatch.context() as patch:
            patch.setattr(sys, "path", [str(tmp_path / SITE), *others])
            importlib.invalidate_caches()
            packages = imports.probe([inventory.describe(machine, name, name) for name in probed])
            start = survey.take(machine.comfyui, on_gpu=False, can_start=True)
            return machines.advice(machine, *packages, start=start)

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
CASES = {
    "a package older than ComfyUI asks for": (
        {MAIN: "import kitchen; kitchen.new()", LIST: "kitchen==0.2.31\ntorch\nabsent>=1"}
        | library("kitchen", "0.2.27"),
        ("requirements", "start.other_version", f'"kitchen==0.2.31" "absent>=1" {KEPT}'),
    ),
    "an exit for want of the frontend": (
        {MAIN: "try:\n    import front_end\nexcept ImportError:\n    exit(-1)", LIST: "front-end"},
        ("requirements", "start.comfyui_lacks", f"install front-end {KEPT}"),
    ),
    "a pack's install moved a library's own requirement": (
        {MAIN: "import models", LIST: "models"}
        | library("models", source="from hub import new", requires=["hub>=0.34"])
        | library("hub", "0.25")
        | library("other", requires=["hub<2"]),
        ("unmet:hub", "start.unmet", f'"hub<2,>=0.34" {KEPT}'),
    ),
    "a library that cannot have its way is updated instead": (
        pack("import old")
        | library("old", source="from hub import gone", requires=["hub<0.26"])
        | library("hub", "1.0")
        | library("other", requires=["hub>=1"]),
        ("misfit:old", "start.objectors", f"--upgrade old {KEPT}"),
    ),
    "a pack's pin is not followed where it would break ComfyUI": (
        pack("from models import gone", "models==4.30")
        | {LIST: "models>=4.50"}
        | library("models", "5.0"),
        ("unmet:models:pack", "start.objectors", ""),
    ),
    "a torchvision for another torch, behind the library that loaded it": (
        {MAIN: "import models"}
        | library("models", source=REWORDS.replace("inner", "torchvision"))
        | library("torchvision", "0.29.1", "raise RuntimeError('operator nms does not exist')"),
        ("companion:torchvision", "start.companion", '"torchvision==0.23.0" --index-url'),
    ),
    "a library that is loaded only because it is there": (
        pack("import models")
        | library("models", source=REWORDS)
        | library("inner", source="raise ImportError('DLL load failed')"),
        ("misfit:inner", "start.unneeded", "uninstall -y inner"),
    ),
    "a library that asks a lazy module for what it has dropped": (
        pack("import old")
        | library("old", source="import lazy; lazy.gone")
        | library("lazy", source=LAZY)
        | {LIST: "lazy"},
        ("misfit:old", "start.lacks", f"--upgrade old {KEPT}"),
    ),
    "a library that checks for its own requirements": (
        {MAIN: "import models"} | library("models", source=CHECKS, requires=["bars>=4.27"]),
        ("absent:bars", "start.absent", f'"bars>=4.27" {KEPT}'),
    ),
    "what setup.py installed is no leftover": (
        pack("import models")
        | library("models", source=FINDS_EGG)
        | {f"{SITE}/built-2.2-py3.12.egg/built/__init__.py": "raise ImportError"},
        ("misfit:built", "start.broken", "uninstall -y built"),
    ),
    "a library that was built for NumPy 1": (
        pack("import images")
        | library("images", source="raise ValueError('numpy.dtype size changed')")
        | library("numpy", "2.4"),
        ("misfit:images", "start.other_numpy", f"--upgrade images {KEPT}"),
    ),
    "the folder that an uninstall left": (
        {MAIN: "import models", f"{SITE}/triton/__pycache__/a.pyc": ""}
        | library("models", source="import triton; triton.language"),
        ("leftover:triton", "start.leftover", ""),
    ),
    "files that another package's uninstall took": (
        pack("from cv2 import resize") | without(library("cv2"), "__init__.py"),
        ("damaged:cv2", "start.damaged", '--force-reinstall --no-deps "cv2==1.0"'),
    ),
    "a record with no package": (
        pack("import hollow") | without(library("hollow"), ".py"),
        ("damaged:hollow", "start.damaged", '"hollow==1.0"'),
    ),
    "a package that has lost its metadata": (
        {MAIN: "raise ValueError('Unable to compare versions for tokens>=1: found=None')"}
        | without(library("tokens"), "METADATA"),
        ("damaged:tokens", "start.delete", '"tokens==1.0"'),
    ),
    "the record of an earlier version": (
        {MAIN: "raise ImportError('tokens>=2 is required, but found tokens==1.0')"}
        | library("tokens", "1.0", "old = 1", gone_so="")
        | library("tokens", "2.0"),
        ("records:tokens", "start.two_records", ""),
    ),
    "a file of an earlier version": (
        {MAIN: "import mixed", f"{SITE}/mixed/part/__init__.py": "1 / 0"}
        | library("mixed", source="from . import part", **{"part.py": ""}),
        ("damaged:mixed", "start.stray", '"mixed==1.0"'),
    ),
    "a file of zeros": (
        {MAIN: "import zeroed"} | library("zeroed", source="\0" * 9),
        ("damaged:zeroed", "start.garbled", '"zeroed==1.0"'),
    ),
    "a package with the name of ComfyUI's own folder": (
        {MAIN: "import comfy.ops"} | library("comfy"),
        ("shadow:comfy", "start.shadow", "uninstall -y comfy"),
    ),
    "a clone in ComfyUI's folder is no reason to remove the installed package": (
        pack("from fast import gone") | {"ComfyUI/fast/setup.py": ""} | library("fast"),
        ("lacks:fast:pack", "start.lacks", f"--upgrade fast {KEPT}"),
    ),
    "a source folder beside main.py": (
        {MAIN: "import fast", "ComfyUI/fast/__init__.py": "from . import _fused"} | library("fast"),
        ("shadow:fast", "package.move", ""),
    ),
    "a planted flash_attn": (
        pack(PLANT) | library("models", source=ASKS_FOR_FLASH),
        ("planted:flash_attn", "start.provide_flash", ""),
    ),
    "a pack that demands flash_attn": (
        pack("from .model import a") | {f"{PACK}/model.py": "import flash_attn"},
        ("absent:flash_attn", "start.provide_flash", ""),
    ),
    "a pack's requirements, but none that needs a build": (
        pack("import cv2", "opencv-python-headless\nflash-attn\ntorch==2.1\nmore>=1"),
        ("absent:cv2", "start.install", f'install opencv-python-headless "more>=1" {KEPT}'),
    ),
    "a module that nothing lists is not guessed at": (
        pack("import unheard_of"),
        ("absent:unheard_of", "start.see_readme", ""),
    ),
    "a pack for another ComfyUI": (
        pack("from comfy.ops import later"),
        ("comfyui:comfy.ops.later", "start.other_comfyui", ""),
    ),
    "a pack that was unpacked too deep": (
        {f"{PACK}/pack-main/__init__.py": "", f"{PACK}/pack-main/README.md": ""},
        ("no-pack:pack", "start.nested", ""),
    ),
    "what is left of a pack": ({f"{PACK}/models/a.bin": ""}, ("no-pack:pack", "start.no_pack", "")),
    "a pack with a merge conflict": (pack("<<<<<<< HEAD"), ("own:pack", "start.own_code", "")),
    "a crash in compiled code": (
        pack("import models")
        | library("models", source="import inner")
        | library("inner", source="import os; os.abort()"),
        ("misfit:inner", "process.ended", "uninstall -y inner"),
    ),
    "a lack of memory": (
        {MAIN: "import big"}
        | library("big", source="raise OSError('[WinError 1455] paging file')"),
        ("memory", "start.memory", ""),
    ),
    "a half-done update of ComfyUI": (
        {MAIN: "from comfy.ops import later"},
        ("comfyui", "start.comfyui_code", ""),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_failure_is_traced_to_its_cause(doctor, case):
    files, (key, code, command) = CASES[case]
    found = serious(doctor(files))
    assert list(found) == [f"start:{key}"]
    finding = found[f"start:{key}"]
    assert finding.severity == ("error" if MAIN in files or "crash" in case else "warning")
    assert code in said.by(finding) and command in finding.command
    assert bool(finding.command) == bool(command)


def test_no_command_holds_on_to_a_torch_that_another_finding_replaces(doctor):
    found = doctor(pack("import cv2"), torch={"cuda": None, "gpus": ()})
    assert found["torch-cpu-only"].command
    assert found["start:absent:cv2"].command.endswith("install opencv-python")


def test_a_pack_that_needs_triton_is_offered_the_script_for_it(doctor):
    finding = doctor(pack("import triton"), packages={})["start:absent:triton"]
    assert finding.offers_triton_script and finding.command.endswith("--triton-only")


def test_a_pack_is_never_run_and_what_it_guards_or_supplies_is_not_held_against_it(
    doctor, tmp_path
):
    source = f"""open({str(tmp_path / "ran")!r}, "w")
try:
    import optional
except ImportError:
    import subprocess; subprocess.run(["pip", "install", "fetched"])
import fetched"""
    found = doctor(pack(source))
    assert list(found) == ["unseen:packs"] and not (tmp_path / "ran").exists()


def test_the_package_that_a_failure_only_surfaced_in_is_not_blamed(doctor):
    files = library("hqq", source="from hub import new", requires=["hub>=1"]) | library(
        "hub", "0.2"
    )
    found = doctor(files, "hqq")
    assert list(found) == ["start:unmet:hub"]
    assert said.by(found["start:unmet:hub"])["start.packages_fail"] == {"packages": ("hqq",)}


def test_nor_is_torch_reinstalled_for_a_package_under_it(doctor, tmp_path, monkeypatch):
    files = library("torch", "2.8.0+cu128", "from typed import New", ["typed>=4.10"])
    installing.write(tmp_path, files | library("typed", "4.5"))
    with monkeypatch.context() as patch:
        patch.syspath_prepend(tmp_path / SITE)
        patch.delitem(sys.modules, "torch")
        torch = torch_facts.gather()
    found = serious(doctor({}, torch={"error": torch.error, "trace": torch.trace}))
    assert list(found) == ["start:unmet:typed"] and found["start:unmet:typed"].severity == "error"


def test_a_pack_that_a_broken_library_stops_points_to_its_one_finding(doctor):
    files = pack("import models") | library("models", source="import xformers")
    files |= library("xformers", "0.0.29", "raise ImportError('DLL load failed')")
    found = doctor(files, "xformers")
    assert list(serious(found)) == ["start:misfit:xformers", "wheel-broken:xformers"]
    assert [bool(finding.command) for finding in serious(found).values()] == [False, True]


@pytest.mark.parametrize(
    ("version", "severity"), [("1.0", "warning"), ("2.0", None), ("3.0", None)]
)
def test_a_requirement_that_stops_nothing_matters_only_where_it_is_too_old(
    doctor, version, severity
):
    found = doctor({LIST: "kitchen==2.0"} | library("kitchen", version))
    assert [finding.severity for finding in found.values()] == [severity] * bool(severity)


def test_the_last_start_speaks_for_a_pack_until_something_changes(doctor, tmp_path, home):
    folder = str(tmp_path / PACK)
    installing.write(tmp_path, pack("raise ValueError"))
    failure = Trace(folder, "ValueError", ((f"{folder}/__init__.py", 1, "<module>"),))
    Record(tried=[folder], traces={folder: failure}).save(home)
    assert "start.packs_failed" in said.by(doctor({})["start:own:pack"])
    os.utime(tmp_path / SITE, (later := time.time() + 5, later))
    assert list(doctor({})) == ["unseen:packs"]


def test_a_start_that_never_got_past_a_pack_or_used_another_python_is_told(doctor, tmp_path, home):
    installing.write(tmp_path, pack(""))
    Record(loading=str(tmp_path / PACK)).save(home)
    assert list(serious(doctor({}))) == ["start:ended"]
    Record(loading=str(tmp_path / PACK), prefix=str(tmp_path)).save(home)
    assert list(serious(doctor({}))) == ["other-python"]


@pytest.mark.parametrize("damage", [{"traces": {"": {}}}, {"time": "soon"}, {"planters": 1}])
def test_a_damaged_record_is_ignored(home, damage):
    Record().save(home)
    assert record.stored()
    (home / record.FILE).write_text(
        json.dumps(json.loads((home / record.FILE).read_text()) | damage)
    )
    assert record.stored() is None


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "gbk"])
def test_requirements_are_read_as_pip_reads_them(tmp_path, encoding):
    text = (
        "av>=16  # 视频\r\n\r\n-r more.txt\r\nold; python_version<'3'\r\n yarl==1 \\\r\n --hash=a"
    )
    (tmp_path / "requirements.txt").write_bytes(text.encode(encoding))
    found = requirements.parse(requirements.lines_of(tmp_path))
    assert list(map(str, found)) == ["av>=16", "yarl==1"]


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
    xformers = imports.Package("xformers", "working", version, "xformers", on_gpu=on_gpu)
    commands = [each.command for each in machines.advice(machines.windows(arch), xformers).values()]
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
    assert said.within(xformers_call.run())["process.status"] == {"status": 1}
