"""What the install script runs against: a loopback server, and a GPU that we lack.

The shell, pip, Triton's compiler and the doctor are real. Only torch and the launch of a kernel
are described, and SageAttention is a stand-in that can be made to fail.
"""

import hashlib
import io
import shutil
import threading
import zipfile
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

AWKWARD = "AI 工具 (x86) [1] O'Brien & 100%PATH% $HOME!"
WORKING_SAGE = "import triton\nfrom .core import sageattn\n"
BROKEN_SAGE = "raise ImportError('DLL load failed while importing _fused')\n"
_TORCH = """
from types import SimpleNamespace as Fields
from .version import __version__, cuda as _cuda

version = Fields(cuda=_cuda, hip=None)
cuda = Fields(
    is_available=lambda: True,
    device_count=lambda: 1,
    get_device_properties=lambda _: Fields(name="GeForce RTX 4090", major=8, minor=9),
)
backends = Fields(cudnn=Fields(version=lambda: 91002), cuda=None)
_C = Fields(_cuda_getArchFlags=lambda: "sm_75 sm_86 sm_120")
compiled_with_cxx11_abi, int32 = bool, None

def zeros(count, **_):
    import triton
    triton.JITFunction.run = lambda *_, **__: None
    return Fields(tolist=lambda: list(range(count)))
"""
# In place of the backends' self-tests, which need the GPU.
SELF_TEST = """
import sys, types

def self_test(_job):
    from attention_router.runtime.reporting import report
    from attention_router.runtime.system import process
    live = report._without_torch("there is no GPU", [])
    sage = next(row for row in live["backends"] if row["name"] == "sage")
    try:
        import sageattention
        sage["state"] = "working" if sageattention.sageattn() else "broken"
    except ImportError as error:
        sage.update(state="broken", detail=str(error))
    process.answer(live)

survey = types.ModuleType("attention_router.runtime.reporting.live_report")
survey.main = self_test
sys.modules[survey.__name__] = survey
"""


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def describe_torch(site, version, cuda):
    numbers = f"__version__ = {version!r}\ncuda = {cuda!r}\n"
    write(site, {"torch/__init__.py": _TORCH, "torch/version.py": numbers})


def package(name, version, source, tag="py3-none-any", requires=()):
    """The files of a package, as a wheel holds them and as pip installs them."""
    info = f"{name}-{version}.dist-info"
    needs = "".join(f"Requires-Dist: {each}\n" for each in requires)
    files = {
        f"{name}/__init__.py": source,
        f"{name}/core.py": "def sageattn():\n    return True\n",
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{needs}",
        f"{info}/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n",
    }
    return files | {f"{info}/RECORD": "".join(f"{path},,\n" for path in files)}


def build_by_hand(site):
    """A working Sage, in place of any other."""
    for folder in site.glob("sageattention*"):
        shutil.rmtree(folder)
    write(site, package("sageattention", "2.2.1", f"{WORKING_SAGE}# my own build"))


def zipped(files):
    """Each value is a text, bytes or the path of a file."""
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content.read_bytes() if isinstance(content, Path) else content)
    return buffer.getvalue()


def files_in(folder, *names):
    found = (path for name in names for path in folder.glob(f"{name}/**/*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path for path in found}


def snapshot(folder):
    """Every name under it, with the link's target or the file's hash."""
    return {
        str(path.relative_to(folder)).lower(): path.readlink()
        if path.is_symlink()
        else path.is_file() and hashlib.md5(path.read_bytes()).hexdigest()
        for path in folder.rglob("*")
        if "__pycache__" not in path.parts
    }


class Server(ThreadingHTTPServer):
    """Serves `files` by path, and is a package index of the wheels among them."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.files, self.asked = {}, []
        self.url = f"http://127.0.0.1:{self.server_port}"

    def pip_variables(self, nowhere):
        """`nowhere` is the null device, which as the configuration switches off every other."""
        index = f"{self.url}/simple"
        return {"PIP_CONFIG_FILE": nowhere, "PIP_INDEX_URL": index, "PIP_NO_CACHE_DIR": "1"}

    def publish(self, router):
        """Makes the files that it now serves the only ones that a copy of the pack can verify."""
        sums = {
            Path(name).name: hashlib.sha256(body).hexdigest() for name, body in self.files.items()
        }
        lines = (f"{digest}  {name}\n" for name, digest in sums.items())
        (router / "runtime/doctor/SHA256SUMS.txt").write_text("".join(lines))

    def redirect(self, router):
        """Points a copy of the pack's links here."""
        links = router / "runtime/doctor/builds.py"
        content = links.read_bytes().replace(b"https://github.com", self.url.encode())
        assert b"https:" not in content
        links.write_bytes(content)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(path := unquote(self.path))
        body, kind = self.server.files.get(path), "application/octet-stream"
        if path.startswith("/simple/"):
            links = (f'<a href="{name}">{name}</a>' for name in self.server.files if ".whl" in name)
            body, kind = "".join(links).encode(), "text/html"
        if body is None:
            return self.send_error(404)
        self.send_response(200)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def serving():
    with Server() as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()
