"""Packs that fail to load in a real ComfyUI, as the tab and the doctor command tell of them."""

import json
import os
import subprocess
import sys

from support import installing, pack, server

# As SeedVR2 does, and transformers, which takes a flash_attn that it finds for an installed one.
PLANTER = """import importlib.machinery, sys, types
try:
    import flash_attn
except ImportError:
    sys.modules["flash_attn"] = stub = types.ModuleType("flash_attn")
    stub.__spec__ = importlib.machinery.ModuleSpec("flash_attn", None)
import models
NODE_CLASS_MAPPINGS = {}
"""
MODELS = "import importlib.util\nif importlib.util.find_spec('flash_attn'): {}['flash_attn']"
LOOK = """import importlib, os
doctor = "attention-router.runtime.doctor"
print(importlib.import_module(f"{doctor}.probes.machine")._last_started())
last = importlib.import_module(f"{doctor}.start.record").stored()
print(*sorted(os.path.basename(x) for x in last.traces if x in last.tried), sep="\\n")
"""


def warnings(report):
    return {each["id"]: each for each in report["findings"] if each["severity"] != "info"}


def test_a_failed_pack_is_never_all_clear_and_the_advice_cures_it(newest, tmp_path):
    site, base = tmp_path / "site-packages", tmp_path / "base"
    installing.write(site, installing.package("models", "1.0", MODELS))
    packs = {"planter/__init__.py": PLANTER, "buggy/__init__.py": "raise ValueError('sk-123')"}
    installing.write(base / "custom_nodes", packs)
    environment = {"PYTHONPATH": str(site), "ATTENTION_ROUTER_HOME": ""}
    with server.Server(newest, base, env=environment, warm=True) as comfy:
        report = comfy.report()
        code = "import nodes; result = nodes.load_custom_node.__module__"
        assert comfy.evaluate(code) == "nodes"
    found = warnings(report)
    assert found.keys() == {"start:planted:flash_attn", "start:own:buggy"}
    assert report["verdict"]["severity"] == "warning"
    assert "sk-123" not in json.dumps(report) + (comfy.home / "last-start.json").read_text()

    # ComfyUI's code is elsewhere, as with ComfyUI Desktop, so only the record leads to it.
    (script := base / "look.py").write_text(LOOK)
    variables = os.environ | environment | {"PYTHONPATH": str(base / "custom_nodes")}
    seen = subprocess.check_output([sys.executable, script], env=variables, text=True)
    assert seen.splitlines() == [str(newest), "buggy", "planter"]

    settings = comfy.home / "settings.json"
    assert str(settings) in found["start:planted:flash_attn"]["fix"]
    settings.write_text('{"provide_flash_attn": true}')
    with server.Server(newest, base, env=environment, warm=True) as comfy:
        assert warnings(comfy.report()).keys() == {"start:own:buggy"}


def test_a_comfy_kitchen_that_is_too_old_for_comfyui_is_named(newest, tmp_path):
    installing.write(tmp_path / "site-packages", installing.package("comfy_kitchen", "0.2.1", ""))
    environment = {"PYTHONPATH": str(tmp_path / "site-packages")}
    printed = pack.command("doctor", "--json", "--comfyui", newest, env=environment)
    (finding,) = warnings(json.loads(printed.stdout)).values()
    assert printed.returncode == 1 and finding["id"] == "start:requirements"
    assert "pip install comfy-kitchen==" in finding["command"]
