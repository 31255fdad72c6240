"""Writes the install script for Linux. It only downloads: `steps` does the rest."""

from __future__ import annotations

import os
from shlex import quote

from ...system.paths import PACK
from ..probes.machine import Machine
from . import words


def render(machine: Machine, triton_only: bool) -> bytes:
    lines = [
        "#!/bin/sh",
        f"# {words.MARK} for {words.subject(triton_only)}",
        f"PYTHON={quote(machine.executable)}",
        f"ROUTER={quote(str(PACK))}",
        f"SITE={quote(machine.site_packages)}",
        f"WORK={words.WORK}",
        "",
        f'give_up() {{ echo "$1 {words.NOT_INSTALLED}"; exit 1; }}',
        f'not_downloaded() {{ rm -rf $WORK; give_up "{words.NOT_DOWNLOADED}"; }}',
        f'[ -x "$PYTHON" ] && [ -d "$ROUTER" ] && cd "$SITE" || give_up "{words.MOVED}"',
        "",
        "# Look at what is installed now, list what is needed, and ask.",
        f'"$PYTHON" "$ROUTER" install-step plan{" --triton-only" * triton_only} || exit 1',
        "",
        "PIP=$PYTHON",
        'if ! "$PYTHON" -I -m pip --version >/dev/null 2>&1; then',
        '  "$PYTHON" -I -m venv $WORK/pip || not_downloaded',
        "  PIP=$WORK/pip/bin/python",
        "fi",
        "# pip refuses a file that lacks the SHA-256 on its line.",
        f"for LIST in $WORK/{words.PACKAGES} $WORK/{words.UNVERIFIED}; do",
        f'  [ ! -e $LIST ] || "$PIP" -I -m pip install {words.PIP_OPTIONS} \\',
        "    --target $WORK/new -r $LIST || not_downloaded",
        "done",
        "",
        "# Move the old folders to a backup and the new ones in. Check, and undo if that fails.",
        'exec "$PYTHON" "$ROUTER" install-step apply',
        "",
    ]
    return os.fsencode("\n".join(lines))
