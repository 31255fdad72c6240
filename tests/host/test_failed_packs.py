"""Packs that fail to load in a real ComfyUI, as the tab and the doctor command tell of them."""

import json
import os
import shutil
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
# This one also notes whether anything is patched while the packs load.
WATCHER = """import json, pathlib, sys, nodes
loaders = nodes.load_custom_node, nodes.init_external_custom_nodes
seen = [pathlib.Path(each.__code__.co_filename).stem for each in loaders]
seen.append(sys.excepthook is sys.__excepthook__)
pathlib.Path(__file__).parents[1].joinpath("seen.json").write_text(json.dumps(seen))
"""
UNRELATED = {
    "buggy/__init__.py": "raise ValueError('sk-123')",
    "vision/__init__.py": "raise ImportError('libGL.so.1: cannot open shared object file')",
    "merged/__init__.py": "<<<<<<< HEAD",
    "no_nodes/__init__.py": WATCHER,
}
LATE = {"late/__init__.py": "def comfy_entrypoint():\n    import spas_sage_attn"}
LOOK = """import importlib, os
doctor = "attention-router.runtime.doctor"
print(importlib.import_module(f"{doctor}.machine")._last_started())
last = importlib.import_module(f"{doctor}.start_failures").stored()
print(*sorted(os.path.basename(x) for x in last.traces if x in last.tried), sep="\\n")
"""


def warnings(report):
    return {each["id"]: each for each in report["findings"] if each["severity"] != "info"}


def test_only_packs_that_attention_stops_are_told_and_the_advice_cures_one(checkout, tmp_path):
    site, base = tmp_path / "site-packages", tmp_path / "base"
    installing.write(site, installing.package("models", "1.0", MODELS))
    installing.write(base / "custom_nodes", {"planter/__init__.py": PLANTER, **UNRELATED, **LATE})
    environment = {"PYTHONPATH": str(site), "ATTENTION_ROUTER_HOME": ""}
    with server.Server(checkout, base, env=environment, warm=True) as comfy:
        report = comfy.report()
    found = warnings(report)
    assert found.keys() == {"start:planted:flash_attn", "start:absent:spas_sage_attn"}
    assert found["start:planted:flash_attn"]["summary"].startswith(
        "Failed to load: planter. planter"
    )
    assert report["verdict"]["severity"] == "warning" and comfy.log().count("IMPORT FAILED)") == 6
    assert "sk-123" not in json.dumps(report) + (comfy.home / "last-start.json").read_text()
    assert json.loads((base / "custom_nodes/seen.json").read_text()) == ["nodes", "nodes", True]

    # ComfyUI's code is elsewhere, as with ComfyUI Desktop, so only the record leads to it.
    (script := base / "look.py").write_text(LOOK)
    variables = os.environ | environment | {"PYTHONPATH": str(base / "custom_nodes")}
    seen = subprocess.check_output([sys.executable, script], env=variables, text=True)
    assert seen.split() == [str(checkout), "buggy", "late", "merged", "planter", "vision"]

    settings = comfy.home / "settings.json"
    assert str(settings) in found["start:planted:flash_attn"]["fix"]
    settings.write_text('{"provide_flash_attn": true}')
    shutil.rmtree(base / "custom_nodes/late")
    with server.Server(checkout, base, env=environment, warm=True) as comfy:
        report = comfy.report()
    assert report["verdict"] == {"severity": "ok", "summary": "All clear."}
    assert not [each for each in report["findings"] if each["id"].startswith("start:")]


def test_a_comfy_kitchen_that_is_too_old_for_comfyui_is_named(newest, tmp_path):
    installing.write(tmp_path / "site-packages", installing.package("comfy_kitchen", "0.2.1", ""))
    environment = {"PYTHONPATH": str(tmp_path / "site-packages")}
    printed = pack.command("doctor", "--json", "--comfyui", newest, env=environment)
    (finding,) = warnings(json.loads(printed.stdout)).values()
    assert printed.returncode == 1 and finding["id"] == "start:requirements"
    assert "pip install comfy-kitchen==" in finding["command"]
