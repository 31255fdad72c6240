"""Why Triton fails, and what is wrong with its cache."""

import os
import shutil
import struct

import pytest
from attention_router.runtime.doctor.triton_probe import Progress, by_stage, cache_findings
from support import installing, said
from support.machines import advice, by_id, linux, serious, windows


def test_a_triton_from_the_wrong_package_is_replaced_where_it_fails():
    found = advice(windows(packages={"triton": "3.4.0"}), triton=Progress((), "import"))
    remove, install = found["triton-fails"].command.splitlines()
    assert remove.endswith("uninstall -y triton triton-windows") and "windows>=3.4" in install


def test_a_full_gpu_is_no_reason_to_reinstall_triton():
    full = Progress(("import", "C helper", "ptxas"), "launch", "out of memory", ran_out=True)
    assert list(advice(windows(), triton=full)) == ["unseen:triton"]


def test_an_old_vc_runtime_beside_python_is_named(tmp_path):
    for name, minor in (("msvcp140.dll", 29), ("vcruntime140.dll", 44), ("vcruntime140_1.dll", 44)):
        (tmp_path / name).write_bytes(b"MZ" + struct.pack("<IIHH", 0xFEEF04BD, 0x10000, minor, 14))
    machine = windows(executable=str(tmp_path / "python.exe"))
    failed = Progress((), "import", "DLL load failed")
    found = advice(machine, triton=failed, needs=by_stage(machine))
    finding = found["vc-runtime:msvcp140.dll"]
    assert said.by(finding)["triton.dll_old"]["version"] == "14.29"
    assert finding.detail == "DLL load failed"
    assert serious(found) == [finding.id, "python-headers"]
    assert said.by(finding)["triton.copy_dll"]["older"] == str(tmp_path / "msvcp140.dll")


def test_awkward_paths_are_suspected_only_when_triton_fails():
    machine = windows(executable="D:\\AI 工具\\python.exe", environ={"TEMP": "C:\\My Temp"})
    assert advice(machine) == {}
    failed = Progress(("import", "C helper"), "ptxas", "Internal error")
    (reinstall,) = advice(machine, triton=failed).values()
    places = said.by(reinstall)["triton.else_move"]["places"]
    assert reinstall.command and places == (machine.executable, "C:\\My Temp")
    quoted = advice(linux(executable='/srv/"new"/python'), triton=failed)
    assert "triton.quote" in said.by(quoted["awkward-path:Python"])


@pytest.mark.skipif(not shutil.which("gcc"), reason="it needs gcc")
@pytest.mark.parametrize(
    ("cc", "is_bad"), [("/bin/false", True), ("/bin/true", True), ("/", True), ("gcc", False)]
)
def test_cc_is_tried_and_not_only_found(cc, is_bad):
    machine = linux(environ={"CC": cc, "PATH": os.environ["PATH"]})
    assert ("bad-cc" in by_id(by_stage(machine)["C helper"])) is is_bad


def test_a_stale_cache_is_found_where_the_variable_puts_it(tmp_path):
    folder = tmp_path / "cache"

    def found(triton):
        machine = linux(triton=triton, environ={"TRITON_CACHE_DIR": str(folder)})
        return by_id(cache_findings(machine))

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
    assert {"cache-unwritable", "cache-unreadable-name"} <= set(by_id(cache_findings(machine)))
