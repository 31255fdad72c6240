"""Launch flags that stop ComfyUI from starting."""

import json
import os
from dataclasses import replace

from attention_router.runtime.doctor import machine
from attention_router.runtime.doctor.machine import Launch
from support import installing, said
from support.machines import advice, serious, windows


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
    launch = replace(machine.find_launch(None, python, router), running_with=None)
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
