"""The doctor command, as a user runs it."""

import json
import subprocess
import sys

import pytest
from attention_router.kernels import installed
from attention_router.runtime.calls.scope import node_label
from support import pack


def test_the_command_gives_a_short_all_clear_and_writes_nothing(home, tmp_path):
    copy = pack.copy_to(tmp_path / "Attention Router 1.0")
    printed = pack.command("doctor", folder=copy, env={"TRITON_CACHE_DIR": str(home)})
    assert printed.returncode == 0 and printed.stdout.startswith("Attention Router: All clear.")
    assert not home.exists()
    assert printed.stderr.startswith("Loading torch.") and "Testing each backend" in printed.stderr


def test_the_command_tells_of_a_death_and_leaves_it_for_the_next_start(home):
    router = pack.module("runtime.routing.router").Router()
    router.health.crashes.breadcrumb.open()
    router.health.crashes.enter_node(node_label("3", "KSampler", None), {})
    (record,) = home.glob("running/*.record")
    (left := record.with_stem("dead")).write_bytes(record.read_bytes())
    router.health.crashes.breadcrumb.close()
    assert "while KSampler was running" in pack.command("doctor").stdout and left.exists()


@pytest.mark.parametrize(
    "source", ["raise OSError('Error loading c10.dll')", "import os; os.abort()"]
)
def test_the_command_works_when_torch_does_not_import(site, source):
    broken = {"PYTHONPATH": str(site("torch", source))}
    printed = pack.command("doctor", env=broken)
    assert printed.returncode == 1 and "torch does not load" in printed.stdout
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
