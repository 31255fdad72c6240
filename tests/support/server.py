"""A real ComfyUI server in a scratch folder, on loopback, driven through /prompt."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path

from . import graphs, hosts, warm_start
from .pack import ROOT, copy_to

START_SECONDS = 240
PROMPT_SECONDS = 400
_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def checkouts():
    named = [Path(entry) for entry in os.environ.get("COMFYUI_PATH", "").split(os.pathsep) if entry]
    cached = sorted(hosts.cache().glob("*"))
    found = [path.resolve() for path in (*named, *cached, ROOT.parent.parent)]
    return list(dict.fromkeys(path for path in found if (path / "comfy" / "ops.py").is_file()))


def with_text_generate():
    return [path for path in checkouts() if (path / "comfy/text_encoders/qwen3vl.py").is_file()]


class PromptFailed(Exception):
    pass


class Server:
    def __init__(
        self,
        checkout,
        base,
        flags=("--cpu",),
        router=True,
        packs=(),
        frontend=False,
        env=None,
        warm=False,
    ):
        self.warm = warm and warm_start.IS_POSSIBLE
        self.checkout, self.base = checkout, Path(base)
        self.home = self.base / "user" / "attention-router"
        nodes = self.base / "custom_nodes"
        if not (nodes / "comfy_nodes").exists():
            for folder in (nodes, self.base / "no-frontend", self.base / "user"):
                folder.mkdir(parents=True, exist_ok=True)
            if router:
                copy_to(nodes / "attention-router")
            for pack in (Path(__file__).with_name("comfy_nodes"), *packs):
                shutil.copytree(pack, nodes / pack.name, ignore=shutil.ignore_patterns(".git"))
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        command = [sys.executable, "main.py", "--listen", "127.0.0.1", "--port", str(port), *flags]
        command += ["--base-directory", str(self.base), "--disable-api-nodes"]
        command += ["--database-url", "sqlite:///:memory:"]
        command += [] if frontend else ["--front-end-root", str(self.base / "no-frontend")]
        environment = {
            **os.environ,
            "ATTENTION_ROUTER_HOME": "",
            "HF_HUB_OFFLINE": "1",
            **(env or {}),
        }
        paths = [str(ROOT / "tests"), environment.get("PYTHONPATH")]
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        self.command, self.environment = command, environment
        self.start()

    def start(self):
        options, path = {"cwd": self.checkout, "env": self.environment}, self.base / "log.txt"
        with path.open("wb") as log:
            if self.warm:
                self.process = warm_start.Fork(self.command, log=path, **options)
            else:
                self.process = subprocess.Popen(self.command, stdout=log, stderr=log, **options)

    def __enter__(self):
        deadline = time.monotonic() + START_SECONDS
        while time.monotonic() < deadline and self.process.poll() is None:
            try:
                self.get("/queue")
                return self
            except OSError:
                time.sleep(0.2)
        self.__exit__()
        raise RuntimeError(f"ComfyUI did not start:\n{self.log()[-4000:]}")

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    def log(self):
        return (self.base / "log.txt").read_text("utf-8", errors="replace")

    def request(self, path, body=None, content_type="application/json"):
        """The status and the answer."""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, {"Content-Type": content_type})
        try:
            response = _OPENER.open(request, timeout=PROMPT_SECONDS)
        except urllib.error.HTTPError as refusal:
            response = refusal
        with response:
            text = response.read()
            return response.status, json.loads(text) if text[:1] in (b"{", b"[") else text

    def get(self, path):
        status, answer = self.request(path)
        assert status == 200, answer
        return answer

    def report(self):
        return self.get("/attention_router/report")

    def queue(self, graph):
        nodes = {
            name: {"class_type": kind, "inputs": inputs} for name, (kind, inputs) in graph.items()
        }
        status, answer = self.request("/prompt", {"prompt": nodes, "client_id": "tests"})
        assert status == 200 and not answer["node_errors"], answer
        return answer["prompt_id"]

    def wait_until(self, look):
        deadline = time.monotonic() + PROMPT_SECONDS
        while not (found := look()):
            assert time.monotonic() < deadline, self.log()[-4000:]
            time.sleep(0.05)
        return found

    def wait(self, prompt_id):
        entry = self.wait_until(lambda: self.get(f"/history/{prompt_id}"))[prompt_id]
        self.events = dict(entry["status"]["messages"])
        if failure := self.events.get("execution_error"):
            raise PromptFailed(failure["exception_message"] + "".join(failure["traceback"][-6:]))
        return entry["outputs"]

    def run_code(self, code):
        self.run({"code": graphs.script(code), "out": graphs.inspect("code")})

    def evaluate(self, code):
        """What the code leaves in `result`."""
        outputs = self.run({"code": graphs.script(code), "out": graphs.inspect("code")})
        return outputs["out"]["seen"][0]["value"]

    def settle(self):
        """For a server of many tests. ComfyUI and its packs often collect all garbage."""
        self.run_code("import gc; from support import probes; probes.remember(); gc.freeze()")

    def run(self, graph):
        """Takes {id: (class, inputs)} and returns each output node's `ui`."""
        return self.wait(self.queue(graph))
