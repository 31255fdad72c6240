"""Runs tools and child Pythons so that none can hang, crash or open a dialog over the caller."""

from __future__ import annotations

import contextlib
import faulthandler
import importlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .paths import PACK

JOB_FLAG = "--job"
OUTPUT_BYTES = 16 * 1024
_JOBS = {
    "self-test": "..guards.self_test",
    "backends": "..reporting.backend_survey",
    "torch": "..doctor.torch_facts",
    "import": "..doctor.imports",
    "triton": "..doctor.triton_stages",
}
WINDOWS_STATUS = {
    0xC0000005: "access violation",
    0xC000001D: "the processor lacks an instruction that it uses",
    0xC0000022: "access denied, often by a virus scanner",
    0xC000007B: "it or a DLL is damaged, or built for 32-bit Windows",
    0xC00000FD: "stack overflow",
    0xC0000135: "a DLL that it needs is missing",
    0xC0000139: "a DLL that it needs is the wrong version",
    0xC0000142: "a DLL failed to initialise",
    0xC0000374: "heap corruption",
    0xC0000409: "it aborted",
}
_NO_ERROR_DIALOGS = 0x8003


@dataclass(frozen=True)
class Outcome:
    ok: bool
    ending: str  # completes "the process ..."
    output: str = ""
    answers: list[dict[str, Any]] = field(default_factory=list)


def describe_exit(code: int) -> str:
    status = code & 0xFFFFFFFF
    if -signal.NSIG < code < 0:
        return f"was killed by signal {-code} ({signal.strsignal(-code)})"
    if status >= 0xC0000000:
        meaning = WINDOWS_STATUS.get(status, "a Windows error")
        return f"exited with status {status} (0x{status:08X}: {meaning})"
    return f"exited with status {code}"


@contextlib.contextmanager
def _quiet_start() -> Iterator[dict[str, Any]]:
    """A program with a missing DLL would otherwise wait behind a message box."""
    if sys.platform == "win32":
        import ctypes

        before = ctypes.windll.kernel32.SetErrorMode(_NO_ERROR_DIALOGS)
        try:
            yield {"creationflags": subprocess.CREATE_NO_WINDOW}
        finally:
            ctypes.windll.kernel32.SetErrorMode(before)
    else:
        yield {"start_new_session": True}


def _kill(child: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(OSError):
        if sys.platform == "win32":
            child.kill()
        else:
            os.killpg(child.pid, signal.SIGKILL)
    with contextlib.suppress(subprocess.TimeoutExpired):
        child.wait(5)


def run_tool(
    command: Sequence[str | Path], time_limit: float, extra_env: Mapping[str, str] | None = None
) -> Outcome:
    # A file, not a pipe: a grandchild that keeps a pipe open would outlast the time limit.
    with tempfile.TemporaryFile() as output:
        try:
            with _quiet_start() as options:
                child = subprocess.Popen(
                    command,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=subprocess.STDOUT,
                    env={**os.environ, **(extra_env or {})},
                    **options,
                )
        except (OSError, ValueError) as error:
            return Outcome(False, f"could not be started ({getattr(error, 'strerror', error)})")
        try:
            ending = describe_exit(child.wait(time_limit))
        except subprocess.TimeoutExpired:
            ending = f"did not finish within {time_limit:g} seconds"
        finally:
            if child.poll() is None:
                _kill(child)
        output.seek(max(0, output.seek(0, os.SEEK_END) - OUTPUT_BYTES))
        text = output.read().decode(errors="replace").replace("\r\n", "\n").strip()
    return Outcome(child.returncode == 0, ending, text)


def run_job(
    name: str, job: Mapping[str, Any], time_limit: float, extra_env: Mapping[str, str] | None = None
) -> Outcome:
    """Runs one of the pack's jobs in a Python that imports what this one would."""
    with tempfile.TemporaryDirectory(prefix="ar", ignore_cleanup_errors=True) as folder:
        order = Path(folder, "order.json")
        paths = [os.path.abspath(entry) for entry in sys.path]
        order.write_text(json.dumps({"name": name, "job": job, "path": paths, "limit": time_limit}))
        environment = {"ATTENTION_ROUTER": "off", "PYTHONIOENCODING": "utf-8", **(extra_env or {})}
        outcome = run_tool([sys.executable, PACK, JOB_FLAG, order], time_limit, environment)
        with contextlib.suppress(OSError, ValueError):
            for line in order.with_name("answers").read_text().splitlines():
                outcome.answers.append(json.loads(line))
    return outcome


_answers: Path | None = None


def answer(content: Mapping[str, Any]) -> None:
    """From inside a job. Answers given before a crash still reach the parent."""
    assert _answers is not None, "answer() is for child processes"
    with _answers.open("a") as file:
        file.write(json.dumps(content) + "\n")


def serve_job(order_file: str) -> None:
    global _answers
    order = json.loads(Path(order_file).read_text())
    _answers = Path(order_file).with_name("answers")
    sys.path[:] = order["path"]
    # Should the parent be killed, a hung job must not keep the GPU for ever.
    faulthandler.dump_traceback_later(order["limit"] + 10, exit=True)
    importlib.import_module(_JOBS[order["name"]], __package__).main(order["job"])
