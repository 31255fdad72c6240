"""Starts ComfyUI as a fork of a Python that has imported its libraries, in a third of the time.

Not for a test of the order of imports, or on a GPU: there, torch must load after ComfyUI.
"""

import contextlib
import functools
import gc
import importlib
import json
import os
import runpy
import signal
import subprocess
import sys
import time
from pathlib import Path

IS_POSSIBLE = sys.platform == "linux"
LIBRARIES = """torch torch._dynamo torchaudio torchsde torchvision aiohttp.web alembic.command av
einops kornia pydantic_settings scipy.ndimage scipy.stats spandrel sqlalchemy.orm transformers
transformers.tokenization_utils_base""".split()


class Fork:
    """As much of Popen as a Server uses."""

    def __init__(self, command, cwd, env, log):
        parent = _parent()
        order = {"argv": command[1:], "cwd": str(cwd), "env": env, "log": str(log)}
        print(json.dumps(order), file=parent.stdin, flush=True)
        self.pid = int(parent.stdout.readline())

    def poll(self):
        return None if Path(f"/proc/{self.pid}").exists() else 1

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            os.kill(self.pid, signal.SIGKILL)

    def wait(self):
        while self.poll() is None:
            time.sleep(0.02)


@functools.cache
def _parent():
    """It ends when this process does, which closes its input."""
    return subprocess.Popen(
        [sys.executable, "-m", __name__],
        cwd=Path(__file__).parents[1],
        env={**os.environ, "HF_HUB_OFFLINE": "1"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def _become(argv, cwd, env, log):
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    with open(log, "wb") as output, open(os.devnull) as nothing:
        for number, file in enumerate((nothing, output, output)):
            os.dup2(file.fileno(), number)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    sys.argv[:], sys.path[:1] = argv, [cwd, *env["PYTHONPATH"].split(os.pathsep)]
    runpy.run_path(argv[0], run_name="__main__")


def _serve():
    gc.disable()
    with contextlib.redirect_stdout(sys.stderr):
        for name in LIBRARIES:
            importlib.import_module(name)
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that a killed fork leaves /proc
    for line in sys.stdin:
        if not (pid := os.fork()):
            return _become(**json.loads(line))
        print(pid, flush=True)


if __name__ == "__main__":
    _serve()
