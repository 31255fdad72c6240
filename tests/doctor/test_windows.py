"""Windows Python, triton-windows and ptxas.exe and the install script under Wine."""

import json
import os
import shutil
import subprocess
import zipfile
from pathlib import Path

import filelock
import pytest
from support import installing, machines, pack, skips

BINARIES = Path.home() / ".cache" / "attention-router" / "windows"
BUNDLED = "Lib/site-packages/triton/backends/nvidia/bin/ptxas.exe"
pytestmark = pytest.mark.skipif(
    not (shutil.which("wine") and (BINARIES / "complete").exists()),
    reason=skips.NO_WINE,
)
LOAD = """
import importlib.util, sys
spec = importlib.util.spec_from_file_location("attention_router", sys.argv[1] + "/__init__.py")
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules[spec.name])
"""
LOOK = f"""{LOAD}
from attention_router.runtime.doctor import machine, triton_probe
here = machine.Machine("win_amd64", (3, 12), "D:/工具/python_embeded/python.exe")
print("awkward-path:Python" in [each.id for each in triton_probe.by_stage(here)["C helper"]])
"""
COMPILE = f"""{LOAD}
import triton.compiler
if sys.argv[2] == "with the pack":
    from attention_router.runtime.patches.ptxas_variables import PtxasVariables
    PtxasVariables(None).install()
from attention_router.runtime.doctor import triton_probe
triton_probe._ptxas(86)
print("compiled")
"""


def windows_path(path):
    return "Z:" + str(path).replace("/", "\\")


class Portable:
    """A python_embeded folder of links, so that a test can break it."""

    def __init__(self, folder, triton, prefix):
        self.folder, self.home, self.prefix = folder, folder / "python_embeded", prefix
        packages = self.home / "Lib" / "site-packages"
        shutil.copytree(BINARIES / "python", self.home, copy_function=os.symlink)
        if triton:
            shutil.copytree(
                BINARIES / triton, packages, copy_function=os.symlink, dirs_exist_ok=True
            )
        # As in the portable build, this file puts Python in isolated mode.
        (self.home / "python312._pth").write_text("Lib\nDLLs\n.\nimport site\n")
        # Wine 8 crashes in _wmi, and sets ProgramFiles itself.
        (packages / "sitecustomize.py").write_text(
            "import os, sys\nsys.modules['_wmi'] = None\n"
            f"os.environ['PROGRAMFILES'] = {windows_path(folder)!r}\n"
        )
        self.variables = {"TRITON_CACHE_DIR": "C:\\" + folder.name[-12:], "PROMPT": "$P$G"}

    def wine(self, program, *words, typed=""):
        basics = {"HOME": str(self.folder), "PATH": os.environ["PATH"], "LANG": "C.UTF-8"}
        environment = {
            **basics,
            "WINEPREFIX": str(self.prefix),
            "WINEDEBUG": "-all",
            **self.variables,
        }
        options = {"input": typed, "capture_output": True, "errors": "replace", "cwd": self.folder}
        return subprocess.run(["wine", str(program), *words], env=environment, **options)

    def python(self, *words):
        return self.wine(self.home / "python.exe", "-B", *words)

    def doctor(self):
        printed = self.python(windows_path(pack.ROOT), "doctor", "--json")
        assert printed.stdout.startswith("{"), printed.stderr
        report = json.loads(printed.stdout)
        return report, {finding["id"]: finding for finding in report["findings"]}

    def break_bundled_ptxas(self):
        (self.folder / "dies.c").write_text("int main(void) { return (int)0xC0000142; }")
        self.wine(
            self.home / "Lib/site-packages/triton/runtime/tcc/tcc.exe", "dies.c", "-o", "dies.exe"
        )
        (self.home / BUNDLED).unlink()
        shutil.copy(self.folder / "dies.exe", self.home / BUNDLED)

    def install_toolkits(self):
        """Each pair of folders holds one real ptxas: CUDA 12.8's, or 13.1's."""
        twelve = BINARIES / "triton-3.6" / BUNDLED.removeprefix("Lib/site-packages/")
        thirteen = next((BINARIES / "cuda-13").rglob("ptxas.exe"))
        for version, program in {
            "12.8": twelve,
            "12.9": twelve,
            "13.0": thirteen,
            "13.1": thirteen,
        }.items():
            tools = self.folder / "NVIDIA GPU Computing Toolkit" / "CUDA" / f"v{version}" / "bin"
            tools.mkdir(parents=True)
            (tools / "ptxas.exe").symlink_to(program)
        self.variables |= {"WINEPATH": windows_path(tools), "CUDA_PATH": windows_path(tools.parent)}


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """Wine's services are started here, or they would hold a test's pipes open."""
    folder = tmp_path_factory.mktemp("wine")
    environment = {**os.environ, "WINEPREFIX": str(folder), "WINEDEBUG": "-all", "LANG": "C.UTF-8"}
    silent = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    for command in (["wineserver", "--persistent"], ["wine", "wineboot"]):
        subprocess.run(command, env=environment, check=True, **silent)
    yield folder
    subprocess.run(["wineserver", "--kill"], env=environment, **silent)


@pytest.fixture(params=["triton-3.2", "triton-3.6"])
def portable(request, tmp_path, prefix):
    return Portable(tmp_path, request.param, prefix)


def test_with_a_broken_ptxas_triton_fails_alone_and_compiles_with_the_pack(portable):
    portable.break_bundled_ptxas()
    portable.install_toolkits()
    (portable.folder / "compile.py").write_text(COMPILE)
    alone, helped = (
        portable.python("compile.py", windows_path(pack.ROOT), how)
        for how in ("alone", "with the pack")
    )
    assert alone.returncode != 0 and "ptxas" in alone.stderr
    assert "compiled" in helped.stdout, helped.stderr

    report, findings = portable.doctor()
    (slot,) = report["ptxas"]
    assert slot["version"] == (
        "12.8" if report["environment"]["triton"].startswith("3.2") else "13.1"
    )
    assert (
        "3221225794 (0xC0000142: a DLL failed to initialise)"
        in findings["ptxas-replaced:ptxas"]["detail"]
    )
    assert report["environment"]["triton_stages"] == {
        "passed": ["import", "C helper", "ptxas"],
        "failed": None,
    }
    assert len(report["environment"]["toolkits"]) == 4 and "toolkit-no-cudart:v12.8" in findings


def test_missing_headers_a_bad_cc_and_a_long_cache_path_all_show_at_once_with_no_torch(portable):
    shutil.rmtree(portable.home / "include")
    shutil.rmtree(portable.home / "libs")
    portable.variables |= {"CC": "C:\\windows", "TRITON_CACHE_DIR": "C:\\" + "long\\" * 45}
    report, findings = portable.doctor()
    cause = findings["python-headers"]
    assert all(name in cause["summary"] for name in ("Python.h", "pyconfig.h", "python312.lib"))
    assert "python_embeded" in cause["fix"] and "python_3.12.7_include_libs.zip" in cause["fix"]
    assert "a folder" in findings["bad-cc"]["detail"] and "long-cache-path" in findings
    assert "python.exe is the Python that ComfyUI uses" in findings["torch-broken"]["fix"]
    assert report["environment"]["triton_stages"]["failed"] == "C helper"
    assert report["verdict"]["severity"] == "error" and "triton-fails" not in findings


def test_a_command_runs_in_cmd_from_an_awkward_folder(tmp_path, prefix):
    (folder := tmp_path / "My AI & (x86)").mkdir()
    portable = Portable(folder, None, prefix)
    words = [
        windows_path(portable.home / "python.exe"),
        "-c",
        "import sys; print(sys.argv[1])",
        "a>=3.2,<3.3",
    ]
    (folder / "fix.bat").write_text("@" + machines.windows().command(*words))
    assert portable.wine("cmd", "/c", "fix.bat").stdout.strip() == "a>=3.2,<3.3"


def test_letters_that_tritons_compiler_cannot_read_depend_on_the_language(tmp_path, prefix):
    portable = Portable(tmp_path, None, prefix)
    (tmp_path / "look.py").write_text(LOOK, "utf-8")
    english = portable.python("look.py", windows_path(pack.ROOT))
    portable.variables |= chinese(tmp_path)
    in_chinese = portable.python("look.py", windows_path(pack.ROOT))
    assert (english.stdout.strip(), in_chinese.stdout.strip()) == ("True", "False"), english


def test_the_version_of_a_real_runtime_dll_is_read():
    from attention_router.runtime.doctor.triton_probe import dll_version

    assert (14, 20) < dll_version(BINARIES / "python" / "vcruntime140.dll") < (15, 0)


AT_WORK = f"""{LOAD}
import ctypes, os, pathlib
from attention_router.runtime.system import breadcrumb, storage
crumb = breadcrumb.Breadcrumb(storage.Home(pathlib.Path("home")))
print(list(crumb.left_by_the_dead()), flush=True)
crumb.open()
crumb.leave({{"node": sys.argv[2]}})
assert not list(crumb.left_by_the_dead())
if sys.argv[2] == "close":  # Windows runs this in a new thread, with CTRL_CLOSE_EVENT
    ctypes.windll.kernelbase.CtrlRoutine(2)
ctypes.windll.kernel32.TerminateProcess(ctypes.c_void_p(-1), 9)
"""


def test_a_death_is_remembered_and_the_consoles_close_button_is_not(tmp_path, prefix):
    portable = Portable(tmp_path, None, prefix)
    (portable.home / "Lib/site-packages/filelock").symlink_to(Path(filelock.__file__).parent)
    (tmp_path / "work.py").write_text(AT_WORK)
    ran = [portable.python("work.py", windows_path(pack.ROOT), x) for x in ("die", "close", "die")]
    assert [each.stdout.strip() for each in ran] == ["[]", "[{'node': 'die'}]", "[]"], ran
    assert [each.returncode == 9 for each in ran] == [True, False, True], ran


SAGE = "2.2.0+cu130torch2.10.0andhigher.post6"
SAGE_PATH = (
    "/woct0rdho/SageAttention/releases/download/v2.2.0-windows.post6/"
    f"sageattention-{SAGE}-cp310-abi3-win_amd64.whl"
)
HEADERS_PATH = (
    "/woct0rdho/triton-windows/releases/download/v3.0.0-windows.post1/"
    "python_3.12.7_include_libs.zip"
)
TRITON_PATH = "/triton_windows-3.6.0.post26-cp312-cp312-win_amd64.whl"
MISHAPS = """
if "apply" in sys.argv and "CLOSE_THE_WINDOW" in os.environ:
    sys.addaudithook(lambda event, _: event == "subprocess.Popen" and os._exit(1))
if "apply" in sys.argv and "HOLD_A_FILE" in os.environ:
    def refuse(event, paths):  # as Windows does where a DLL is loaded; Wine does not
        if event == "os.rename" and str(paths[0]).endswith("1.0.6.dist-info"):
            raise PermissionError(13, "Access is denied")
    sys.addaudithook(refuse)
"""


def stock_portable(folder, prefix):
    """No Triton and no headers, but another package's header and a Sage that cannot import."""
    folder.mkdir()
    portable = Portable(folder, None, prefix)
    site = portable.home / "Lib/site-packages"
    for name in ("include", "libs"):
        shutil.rmtree(portable.home / name)
    installing.write(portable.home, {"Include/greenlet/greenlet.h": "another package's"})
    installing.write(site, installing.package("sageattention", "1.0.6", installing.WORKING_SAGE))
    installing.describe_torch(site, "2.10.0+cu130", "13.0")
    with (site / "sitecustomize.py").open("a") as file:
        file.write(installing.SELF_TEST)
    with zipfile.ZipFile(next(portable.home.glob("Lib/ensurepip/_bundled/pip-*"))) as pip:
        pip.extractall(site)
    return portable


def chinese(folder):
    """The variables that make Wine a Chinese Windows. It goes by the name of the locale alone."""
    (folder / "locales").mkdir()
    (folder / "locales/zh_CN.UTF-8").symlink_to("/usr/lib/locale/C.utf8")
    return {"LOCPATH": str(folder / "locales"), "LANG": "zh_CN.UTF-8"}


def test_the_install_script_from_stock_to_sage_past_each_failure(tmp_path, prefix):
    portable = stock_portable(tmp_path / installing.AWKWARD, prefix)
    router = pack.copy_to(portable.folder / "ComfyUI/custom_nodes/attention-router")
    portable.variables |= chinese(tmp_path)
    with (portable.home / "Lib/site-packages/sitecustomize.py").open("a") as file:
        # A Chinese user name puts such letters in the temporary folder's path too.
        file.write(f"import tempfile; tempfile.tempdir = {windows_path(portable.folder)!a}")
    written = portable.wine(
        portable.home / "python.exe", windows_path(router), "doctor", "--script", "安装"
    )
    assert written.returncode == 0 and "double-click" in written.stdout, written
    script = portable.folder / "安装.bat"

    def run(answer, publish=True):
        if publish:
            server.publish(router)
        return portable.wine("cmd", "/c", script.name, typed=f"{answer}\r\n")

    def sage(source):
        tag = "cp310-abi3-win_amd64"
        return installing.zipped(installing.package("sageattention", SAGE, source, tag))

    with installing.serving() as server:
        server.redirect(router)
        portable.variables |= server.pip_variables("nul")
        before = installing.snapshot(portable.home)

        declined = run("no", publish=False)
        assert declined.returncode == 1 and server.asked == []
        assert all(word in declined.stdout for word in ("Triton 3.6", SAGE, "Python headers"))

        hollow = installing.package("triton_windows", "3.6.0.post26", "")
        server.files[TRITON_PATH] = installing.zipped(hollow | {"triton/__init__.py": ""})
        server.files[SAGE_PATH] = sage(installing.BROKEN_SAGE)
        failed = run("y")
        assert failed.returncode == 1 and "The download failed" in failed.stdout, failed
        assert server.asked[-1] == HEADERS_PATH and installing.snapshot(portable.home) == before

        server.files[HEADERS_PATH] = installing.zipped({"include/Python.h": "", "libs/a.lib": ""})
        server.publish(router)
        published = server.files[HEADERS_PATH]
        server.files[HEADERS_PATH] = installing.zipped({"include/Python.h": "not the maker's"})
        assert "is not the published file" in run("y", publish=False).stdout
        assert installing.snapshot(portable.home) == before

        server.files[HEADERS_PATH] = published
        undone = run("y")
        assert undone.returncode == 1 and "importing _fused" in undone.stdout, undone
        assert "back as they were" in undone.stdout and installing.snapshot(portable.home) == before

        site = portable.home / "Lib/site-packages"
        with (site / "sitecustomize.py").open("a") as file:
            file.write(MISHAPS)

        def run_with(variable, answer):
            portable.variables[variable] = "1"
            outcome = run(answer)
            del portable.variables[variable]
            return outcome.stdout

        before = installing.snapshot(portable.home)
        said = run_with("HOLD_A_FILE", "y")
        assert "could not be moved" in said and installing.snapshot(portable.home) == before, said
        run_with("CLOSE_THE_WINDOW", "y")
        assert (site / "triton").exists() and (portable.home / "libs").exists()
        assert "was cut off" in run("y\r\nn").stdout
        assert installing.snapshot(portable.home) == before

        triton = installing.files_in(BINARIES / "triton-3.6", "triton", "triton_windows-*")
        headers = installing.files_in(BINARIES / "python", "include", "libs")
        server.files[TRITON_PATH] = installing.zipped(triton)
        server.files[HEADERS_PATH] = installing.zipped(headers)
        server.files[SAGE_PATH] = sage(installing.WORKING_SAGE)
        done = run("Y")
        assert done.returncode == 0 and "installed and works" in done.stdout, done
        after = installing.snapshot(portable.home)
        changed = {name for name in before if before[name] != after.get(name)}
        assert changed and all("sageattention" in name for name in changed)
        assert {"include/python.h", "libs/python312.lib"} <= after.keys()
        backup, *sages = sorted(site.glob("sage*"))
        assert [path.name for path in sages] == ["sageattention", f"sageattention-{SAGE}.dist-info"]
        assert {path.name for path in backup.iterdir()} == {
            "Include",
            "sageattention",
            "sageattention-1.0.6.dist-info",
        }

        installing.build_by_hand(site)
        built = installing.snapshot(portable.home)
        assert "2.2.1 is installed already" in run("y").stdout
        assert installing.snapshot(portable.home) == built


LAUNCH = """
import runpy, sys, types
driver = types.SimpleNamespace(**runpy.run_path(sys.argv[1]))
cubin = driver.Cubin(b"\\x7fELF\\0whole", "PPifq", 8, 70000)
streams = iter((0x7FF0_0000_0010, 0, 0))
function = driver.Function("some_kernel", cubin, 1)
launch = function.launcher((2**31 - 1, 65535, 3), (0.25, 2**40 + 8), lambda: next(streams))
tensors = [types.SimpleNamespace(data_ptr=lambda n=n: 0x7F00_0000_0000 + n) for n in (16, 32)]
launch(*tensors, changing=(-7,))
launch(*tensors[::-1], changing=(5,))
function.launcher((0, 1, 1), (0.25, 8), int)(*tensors, changing=(1,))
large = cubin._replace(shared=101377)
for fails in lambda: launch(*tensors, changing=(2,)), lambda: driver.Function("it", large, 1):
    try:
        fails()
    except RuntimeError as error:
        print(type(error).__name__, error, flush=True)
"""


def test_the_launcher_gives_the_windows_driver_every_argument_whole(tmp_path, prefix):
    pc = Portable(tmp_path, "triton-3.6", prefix)
    source = windows_path(pack.ROOT / "tests" / "triton_kernels" / "recording_driver.c")
    compiler = pc.home / "Lib/site-packages/triton/runtime/tcc/tcc.exe"
    built = pc.wine(compiler, "-shared", source, "-o", "python_embeded/nvcuda.dll")
    assert built.returncode == 0, built.stderr
    done = pc.python("-c", LAUNCH, windows_path(pack.ROOT / "kernels/triton_kernels/driver.py"))
    push, launch = "push c000000029", "launch f000000002 2147483647,65535,3 256,1,1 70000"
    assert done.stdout.splitlines() == [
        *(push, "load ELF whole", "find a000000001 some_kernel", "set f000000002 8 70000", "pop"),
        push,
        f"{launch} 7ff000000010 0: 7f0000000010 7f0000000020 -7 0.25 10000000008 0 0",
        *("pop", push),
        f"{launch} 0 0: 7f0000000020 7f0000000010 5 0.25 10000000008 0 0",
        *("pop", push),
        f"{launch} 0 0: 7f0000000010 7f0000000020 2 0.25 10000000008 0 0",
        "pop",
        "RuntimeError CUDA driver error 2: out of memory",
        "TooLarge it needs 101377 bytes of shared memory, of 101376",
    ], done.stderr
