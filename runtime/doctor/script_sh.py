"""Writes the install script for Linux. It keeps the same work folder as the one for Windows."""

from __future__ import annotations

import os
import shlex
from collections.abc import Sequence
from shlex import quote

from ..system.paths import PACK
from . import script_words as say
from .install_plan import Plan
from .machine import Machine


def _said(text: str) -> str:
    return f'"{text}"'  # these are the pack's own sentences, and some have an apostrophe


def render(machine: Machine, plan: Plan, work: str, check: Sequence[str]) -> bytes:
    wanted = shlex.join(install.requirement for install in plan.installs)
    pip = '"$PYTHON" -I -m pip'
    if not machine.has_pip:
        pip = '"$PYTHON" -I -m venv $WORK/pip && $WORK/pip/bin/python -I -m pip'
    lines = [
        "#!/bin/sh",
        f"# {say.MARK}",
        f"PYTHON={quote(machine.executable)}",
        f"ROUTER={quote(str(PACK))}",
        f"SITE={quote(machine.site_packages)}",
        f"PACKAGES={quote(' '.join(plan.folders))}",
        f"WORK={work}",
        "",
        f'give_up() {{ echo "$@" {_said(say.UNCHANGED)}; exit 1; }}',
        f"stuck() {{ echo {_said(say.STUCK)}; exit 1; }}",
        "move_packages() {",
        '  (cd "$1" && for f in $PACKAGES; do [ ! -e "$f" ] || mv "$f" "$2" || exit; done)',
        "}",
        "undo() {",
        "  trap '' HUP INT TERM",
        "  if [ -d $WORK/old ]; then rm -rf $PACKAGES && mv $WORK/old $WORK/moving || stuck; fi",
        "  if [ -d $WORK/moving ]; then move_packages $WORK/moving ../.. || stuck; fi",
        "  rm -rf $WORK",
        f"  echo {_said(say.PUT_BACK)}",
        "  exit 1",
        "}",
        "",
        f"echo {_said(say.FOR_WHOM)}",
        "printf '  %s\\n' \"$PYTHON\"",
        *(f"echo {_said(f'  - {step}')}" for step in plan.steps),
        *(f"echo {_said(promise)}" for promise in say.PROMISES),
        f"printf {_said(say.QUESTION)}",
        "read -r answer",
        'case "$answer" in [yY]*) ;; *) give_up ;; esac',
        f'[ -x "$PYTHON" ] && [ -d "$ROUTER" ] && cd "$SITE" || give_up {_said(say.MOVED)}',
        "trap undo HUP INT TERM",
        "if [ -d $WORK/old ] || [ -d $WORK/moving ]; then",
        f"  echo {_said(say.INTERRUPTED)}",
        "  undo",
        "fi",
        f"rm -rf $WORK && mkdir $WORK || give_up {_said(say.READ_ONLY)}",
        "",
        f"echo {_said(say.DOWNLOADING)}",
        f"{pip} install {say.PIP_OPTIONS} \\",
        f"  --target $WORK/new {wanted} ||",
        f"  {{ rm -rf $WORK; give_up {_said(say.NOT_DOWNLOADED)}; }}",
        "",
        "# Set the old folders aside, and move the new ones in.",
        "mkdir $WORK/moving && move_packages . $WORK/moving && mv $WORK/moving $WORK/old || undo",
        "move_packages $WORK/new ../.. || undo",
        "",
        f"echo {_said(say.CHECKING)}",
        f'"$PYTHON" "$ROUTER" doctor {shlex.join(check)} || undo',
        "trap '' HUP INT TERM",
        "mv $WORK/old $WORK/replaced && rm -rf $WORK",
        f"echo {_said(say.DONE)}",
        "",
    ]
    return os.fsencode("\n".join(lines))
