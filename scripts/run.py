"""Sets up a virtual environment in this folder and runs a job in it. It needs only Python."""

from __future__ import annotations

import argparse
import importlib
import os
import shutil
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
WINDOWS = sys.platform == "win32"
# On Windows, PyPI's torch has no CUDA.
CUDA_TORCH = (
    "torch==2.14.1",
    "torchvision==0.29.1",
    "--index-url",
    "https://download.pytorch.org/whl/cu130",
)
XFORMERS = "xformers==0.0.35"  # it looks for flash-attn when it is imported
COMPILER = "triton==3.6.0"  # of the shipped kernels. It brings the ptxas of CUDA 12.8 and 12.9
OLDEST_TESTS = (
    "routing",
    "backends/test_sdpa.py",
    "guards/test_health.py",
    "system/test_settings.py",
    "system/test_storage.py",
    *("patches/test_sdpa.py", "patches/test_sdpa_as_builtin.py", "patches/test_libraries.py"),
    *("patches/test_torch_compat.py", "test_lifecycle.py"),
)
# Python compiles the few modules that get imported; pip would compile them all.
QUICKLY = ("--quiet", "--disable-pip-version-check", "--no-compile")
SOURCE = ("kernels", "messages", "nodes", "runtime")


def run(*command: object, cwd: Path = ROOT) -> None:
    if status := subprocess.call([str(word) for word in command], cwd=cwd):
        sys.exit(status)


def environment(name: str) -> Path:
    python = ROOT / name / ("Scripts/python.exe" if WINDOWS else "bin/python")
    if not python.exists():
        print(f"Creating {ROOT / name}. Downloading torch takes a few minutes.", flush=True)
        venv.create(ROOT / name, with_pip=True, symlinks=not WINDOWS)
    return python


def install(python: Path, *what: object) -> None:
    """uv unpacks torch several times as fast, but does not read pip's mirrors or certificates."""
    if uv := shutil.which("uv"):
        command = [uv, "pip", "install", "--quiet", "--python", python, *what]
        if subprocess.call([str(word) for word in command], cwd=ROOT) == 0:
            return
        print("uv failed, so pip will try.", flush=True)
    run(python, "-m", "pip", "install", *QUICKLY, *what)


def newest(*what: object) -> Path:
    python = environment(".venv")
    if WINDOWS and shutil.which("nvidia-smi"):
        install(python, *CUDA_TORCH)
    install(python, *what)
    return python


def check(words: list[str]) -> None:
    triton = ["triton-windows>=3.8,<3.9"] if WINDOWS else []
    sage = ["sageattention", *triton] if shutil.which("nvidia-smi") else []
    run(newest("-r", "requirements.txt", CUDA_TORCH[0], "numpy", *sage), ROOT, "check", *words)


def pytest(python: Path, words: list[str]) -> None:
    # Not `python -m pytest`, which would put this folder on sys.path.
    run(python.with_name("pytest.exe" if WINDOWS else "pytest"), "-n", "auto", *words)


def has_comfyui() -> bool:
    """Clones one where there is none."""
    sys.path.insert(0, str(ROOT / "tests"))
    server, hosts = (importlib.import_module(f"support.{name}") for name in ("server", "hosts"))
    try:
        return bool(server.checkouts() or hosts.clone())
    except hosts.CannotClone as refusal:
        print(refusal, flush=True)
        return False


def test(words: list[str]) -> None:
    host = ["-r", "tests/requirements-host.txt"] if has_comfyui() else []
    python = newest("-r", "tests/requirements.txt", *host)
    # Off the path, or ComfyUI would use it in every test.
    install(python, "--no-deps", "--upgrade", "--target", ROOT / ".venv" / "apart", XFORMERS)
    pytest(python, words)


def kernels(words: list[str]) -> None:
    if sys.platform != "linux":
        sys.exit("The kernels are built on Linux (WSL will do), so that all get the same bytes.")
    python, folder = (
        newest("-r", "requirements.txt", CUDA_TORCH[0], "numpy"),
        ROOT / ".venv/compiler",
    )
    install(python, "--no-deps", "--upgrade", "--target", folder, COMPILER)
    os.environ["PYTHONPATH"] = str(folder)
    run(python, ROOT / "scripts" / "build_kernels.py", *words)


def test_oldest(words: list[str]) -> None:
    python = environment(".venv-oldest")
    install(python, "-r", "tests/requirements-oldest.txt")
    pytest(python, [*(f"tests/{name}" for name in OLDEST_TESTS), *words])


def lint(_words: list[str]) -> None:
    python = newest("-r", "tests/requirements.txt")
    run(python, "-m", "ruff", "check", ".")
    run(python, "-m", "ruff", "format", "--check", ".")
    mypy = (
        python,
        "-m",
        "mypy",
        "--config-file",
        ROOT / "pyproject.toml",
        "--cache-dir",
        ROOT / ".mypy_cache",
    )
    with tempfile.TemporaryDirectory() as folder:
        # mypy needs the package under its import name.
        for name in SOURCE:
            shutil.copytree(ROOT / name, Path(folder, "attention_router", name))
        for file in ROOT.glob("*.py"):
            shutil.copy(file, Path(folder, "attention_router"))
        for name in ("scripts", "benchmarks"):
            shutil.copytree(ROOT / name, Path(folder, name))
        run(*mypy, "attention_router", "scripts", "benchmarks", cwd=Path(folder))
    npm = shutil.which("npm") or sys.exit("Linting the JavaScript needs Node.js, and npm on PATH.")
    run(npm, "install", "--silent", "--no-package-lock")
    run(npm, "run", "--silent", "lint")


JOBS = {"check": check, "test": test, "test-oldest": test_oldest, "lint": lint, "kernels": kernels}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("words", nargs=argparse.REMAINDER, help="passed on to the job")
    arguments = parser.parse_args()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each child process compiles torch anew
    JOBS[arguments.job](arguments.words)
