"""How much longer than stock's the first prompt takes, on a first start and on a later one."""

from __future__ import annotations

import argparse
import os
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from comfyui import in_server, start_server, wan
from common import hardware, table
from installs import INSTALLS

USUAL_INSTALLS = ("as Windows, no Sage", "as Windows, Sage")
# The pack starts switched off, and then starts as it does in ComfyUI, but on that install.
START = """
import os, threading
os.environ["ATTENTION_ROUTER"] = "on"
installs.set_platform("Windows" in {name!r})
if {name!r} in installs.INSTALLS:
    home = installs.api.current().router.home.folder
    runtime = installs.api.start_over(installs.new_router(installs.INSTALLS[{name!r}], home))
    installs.pack.module("runtime.lifecycle").start(runtime.hooks)
    if {idle}:  # the prompt that runs this code is no prompt of the user's
        threading.Timer(1, runtime.router.ledger.begin, [None]).start()
"""


def _prompt_seconds(comfy: Any) -> float:
    comfy.run(wan(2))
    start, end = (comfy.events[f"execution_{at}"]["timestamp"] for at in ("start", "success"))
    return float(end - start) / 1e3


def _one_start(
    checkout: Path, folder: Path, idle: float, names: list[str]
) -> dict[str, tuple[float, float]]:
    """Seconds for each set-up's first prompt, and for its second."""
    with ExitStack() as stack:
        servers = {}
        for number, name in enumerate(names):
            own = folder / str(number)
            env = {"ATTENTION_ROUTER": "off", "TRITON_CACHE_DIR": os.fspath(own / "triton")}
            servers[name] = start_server(checkout, own, env=env)
        for comfy in servers.values():
            stack.enter_context(comfy)
        seen = {}
        for name, comfy in servers.items():
            in_server(comfy, START.format(name=name, idle=idle))
            time.sleep(idle)
            seen[name] = _prompt_seconds(comfy), _prompt_seconds(comfy)
        return seen


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("comfyui", type=Path, help="a ComfyUI checkout, 0.33 or later")
    parser.add_argument("--idle", type=float, default=0, help="seconds before the first prompt")
    parser.add_argument("--installs", nargs="+", choices=INSTALLS, default=USUAL_INSTALLS)
    arguments, rows = parser.parse_args(), []
    names = list(
        dict.fromkeys(x for name in arguments.installs for x in (INSTALLS[name].stock, name))
    )
    with tempfile.TemporaryDirectory() as folder:
        for start in "first", "later":
            seen = _one_start(arguments.comfyui, Path(folder), arguments.idle, names)
            extra = {name: first - second for name, (first, second) in seen.items()}
            for name, times in seen.items():
                added = (
                    f"{extra[name] - extra[INSTALLS[name].stock]:.2f}" if name in INSTALLS else ""
                )
                rows.append((start, name, *(f"{seconds:.2f}" for seconds in times), added))
    print(table(("Start", "Set-up", "First prompt, s", "Second, s", "Added wait, s"), rows))
    print(hardware())


if __name__ == "__main__":
    main()
