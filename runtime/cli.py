"""The command line. torch is imported only by the commands that compute."""

from __future__ import annotations

import argparse
import contextlib
import io
import json
import logging
import os
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..messages.message import Text, in_words, languages
from .doctor import machine
from .reporting import rendering
from .reporting.rendering import Plain
from .system import paths, process
from .system.findings import brief, progress
from .system.settings import VERSION


class UsageError(Exception):
    """The command cannot run as it was given. It ends with status 2 and this text."""


def _show_wait(text: Text) -> None:
    if text:
        start = "\r" if sys.stderr.isatty() else ""
        print(f"{start}{text!s:48}", file=sys.stderr, flush=True)


@process.reduced_gc()
def _installed_router() -> tuple[Any, Any]:
    """Installs the router, and returns it with the device to compute on."""
    try:
        from . import api
        from .calls.hardware import main_torch_device
    except Exception as error:
        raise UsageError(
            f"This needs a working torch 2.4 or later ({brief(error)}). Run doctor."
        ) from error
    api.install()
    api.current().router.host.show_progress = _show_wait
    return api.current().router, main_torch_device()


@contextlib.contextmanager
def _showing_slow_steps(wanted: bool) -> Iterator[None]:
    handler = logging.StreamHandler(sys.stderr) if wanted else logging.NullHandler()
    progress.addHandler(handler)
    progress.setLevel(logging.DEBUG)
    try:
        yield
    finally:
        progress.setLevel(logging.NOTSET)
        progress.removeHandler(handler)


def _write_script(wanted: Path, triton_only: bool) -> int:
    from .doctor.installer import install_script

    try:
        script = install_script.for_this_machine(triton_only=triton_only)
        path = install_script.save(script, wanted)
    except install_script.NoScript as reason:
        print(f"No script was written, and nothing was changed. {reason}")
        return 1
    except ValueError as error:
        raise UsageError(str(error)) from error
    print(f"The script is in {path}. It looks again and asks first. As things are, it does this:")
    print("\n".join(f"  - {step}" for step in script.steps))
    if sys.platform == "win32":
        print("Close ComfyUI, then double-click the script.")
    else:
        print(f"Close ComfyUI, then run: sh {shlex.quote(str(path))}")
    return 0


def _install_step(arguments: argparse.Namespace) -> int:
    from .doctor.installer import steps

    return steps.run(arguments.step, arguments.triton_only)


def _doctor(arguments: argparse.Namespace) -> int:
    from .doctor.installer import install_script
    from .reporting import report

    if arguments.script and (arguments.json or arguments.full):
        raise UsageError("--script prints no report, so it does not go with --json or --full.")
    if arguments.triton_only and not arguments.script:
        raise UsageError("--triton-only goes with --script FILE.")
    if arguments.bug_report and arguments.json:
        raise UsageError("--bug-report prints Markdown, so it does not go with --json.")
    comfyui = arguments.comfyui and Path(os.path.abspath(paths.unquoted(arguments.comfyui)))
    if comfyui and not paths.is_comfyui(comfyui):
        raise UsageError(f"{comfyui} is not ComfyUI's folder, which holds main.py and comfy.")
    machine.hide_what_comfyui_does_not_see()
    with _showing_slow_steps(sys.stderr.isatty() or not arguments.json):
        if arguments.script:
            return _write_script(arguments.script, arguments.triton_only)
        content = report.from_outside(comfyui)
    if arguments.json:
        print(json.dumps(in_words(content), indent=2))
    elif arguments.bug_report:
        print(rendering.bug_report(content), end="")
    elif arguments.full:
        print(rendering.report(content, Plain()), end="")
    else:
        print(rendering.short_report(content, arguments.language), end="")
    triton_only = arguments.expect_triton is not None
    if (known := arguments.expect_triton if triton_only else arguments.expect_sage) is None:
        return int(content["verdict"]["severity"] == "error")
    if failure := install_script.failure(content, known, triton_only):
        print(f"\n{failure}", file=sys.stderr if arguments.json else sys.stdout)
    return int(failure is not None)


def _check(_arguments: argparse.Namespace) -> int:
    router, device = _installed_router()
    from . import tools

    rows = []
    for case in tools.CASES:
        route, error, fault = tools.run_case(router, case, device)
        rows.append((case.name, f"WRONG: {fault}" if fault else "right", f"{error:.1e}", route))
        _show_progress(len(rows), len(tools.CASES))
    print(Plain().table(("Case", "Result", "Error", "Route"), rows))
    right = sum(row[1] == "right" for row in rows)
    print(f"\n{right} of {len(rows)} cases are right on {device}.")
    return int(right < len(rows))


def _show_progress(done: int, total: int) -> None:
    if sys.stderr.isatty():
        bar, end = ("=" * (30 * done // total)).ljust(30), "\n" if done == total else ""
        print(f"\r[{bar}] {done}/{total}", end=end, file=sys.stderr, flush=True)
    elif 10 * done // total > 10 * (done - 1) // total:
        print(f"{done} of {total} done", file=sys.stderr, flush=True)


def _bench(arguments: argparse.Namespace) -> int:
    router, device = _installed_router()
    from . import tools

    built_in = {shape.name: shape for shape in tools.built_in(device)}
    if unknown := [name for name in arguments.shapes if name not in built_in]:
        names = ", ".join(built_in)
        raise UsageError(f"{unknown[0]!r} is not a built-in shape. They are: {names}.")
    shapes = [built_in[name] for name in arguments.shapes] or (
        [] if arguments.built_in else router.last_run.shapes()
    )
    router.host.is_own_process = True
    content = tools.benchmark(router, shapes or list(built_in.values()), device, _show_progress)
    if arguments.json:
        print(json.dumps(in_words(content), indent=2))
    else:
        print(rendering.benchmark(content, Plain()))
    return 0


def _wheel(arguments: argparse.Namespace) -> int:
    from .doctor import wheels

    machine.hide_what_comfyui_does_not_see()
    with _showing_slow_steps(sys.stderr.isatty()):
        here = machine.in_full()
    try:
        package, judgements = wheels.judge(here, " ".join(arguments.filename))
    except ValueError as error:
        raise UsageError(str(error)) from error
    fits = wheels.overall(judgements)
    status, verdict = {
        True: (0, "This wheel fits this machine."),
        False: (1, "This wheel does not fit this machine."),
        None: (3, "The doctor cannot tell whether this wheel fits this machine."),
    }[fits]
    answers = {True: "yes", False: "NO", None: "cannot tell"}
    rows = [(j.tag, answers[j.fits], j.reason) for j in judgements]
    print(f"{verdict}\n\n{Plain().table(('Tag', 'Fits', 'Why'), rows)}")
    if not fits and (package, here.windows) in wheels.PUBLISHERS:
        print(f"\n{wheels.what_to_look_for(here, package)}")
    return status


def _replay(arguments: argparse.Namespace) -> int:
    router, device = _installed_router()
    from . import tools
    from .guards import capture

    try:
        call, metadata = capture.load(arguments.file, device)
    except ValueError as error:
        raise UsageError(str(error)) from error
    style = Plain()
    for key in ("call", "backend", "reason", "gpu"):
        print(style.text(f"Captured {key}: {metadata.get(key)}"))
    print(f"\n{style.table(('Backend', 'Error', 'Result'), tools.on_every_backend(router, call))}")
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="attention-router", description="Routes attention to a kernel that is right for it."
    )
    parser.add_argument("--version", action="version", version=VERSION)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: Any, text: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=text, description=text)
        added.set_defaults(run=run)
        return added

    doctor = command("doctor", _doctor, "explain what is wrong with this install, and the fix")
    doctor.add_argument("--json", action="store_true", help="print the whole report as JSON")
    doctor.add_argument("--full", action="store_true", help="print the whole report as text")
    doctor.add_argument("--language", choices=languages(), default="en", help="of the short report")
    doctor.add_argument("--comfyui", metavar="FOLDER", help="where main.py is, if it is not found")
    either = doctor.add_mutually_exclusive_group()
    either.add_argument(
        "--bug-report", action="store_true", help="print the whole report without your user name"
    )
    either.add_argument(
        "--script", type=Path, metavar="FILE", help="write a script that installs SageAttention"
    )
    doctor.add_argument(
        "--triton-only", action="store_true", help="with --script: Triton, without SageAttention"
    )
    for flag, name in (("--expect-sage", "SageAttention"), ("--expect-triton", "Triton")):
        text = f"exit with 0 only if {name} works, and no problem is found but these"
        either.add_argument(flag, nargs="*", metavar="ID", help=text)
    step = command("install-step", _install_step, "what the install script runs; not for typing")
    step.add_argument("step", choices=("plan", "apply"))
    step.add_argument("--triton-only", action="store_true")
    command("check", _check, "run the known crash cases against a reference")
    bench = command("bench", _bench, "time every backend, by default on the last workflow's shapes")
    bench.add_argument(
        "shapes", nargs="*", metavar="SHAPE", help="a built-in shape, such as flux-1024px"
    )
    bench.add_argument("--built-in", action="store_true", help="use all the built-in shapes")
    bench.add_argument("--json", action="store_true", help="print the results as JSON")
    wheel = command("wheel", _wheel, "say whether a wheel fits this machine")
    wheel.add_argument("filename", nargs="+", metavar="FILENAME", help="its name, path or link")
    replay = command("replay", _replay, "run a captured call on every backend")
    replay.add_argument("file", type=Path, metavar="FILE")
    return parser


def main(words: list[str] | None = None) -> int:
    """Runs the command that these words name, and returns its exit status."""
    words = sys.argv[1:] if words is None else words
    if words[:1] == [process.JOB_FLAG]:
        process.serve_job(words[1])
        return 0
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a path may not fit the code page
    arguments = _parser().parse_args(words)
    try:
        return int(arguments.run(arguments))
    except UsageError as error:
        print(error, file=sys.stderr)
        return 2
    except ModuleNotFoundError as error:
        if error.name not in ("filelock", "packaging", "safetensors"):
            raise
        command = machine.at_a_glance().pip("install", error.name)
        print(f"{error.name} is missing: {command}", file=sys.stderr)
        return 2
