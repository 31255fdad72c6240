"""Writes the install script for Linux. It only downloads: `steps` does the rest."""

from __future__ import annotations

import os
from shlex import quote

from ...system.paths import PACK
from ..probes.machine import Machine
from . import words


def render(machine: Machine) -> bytes:
    lines = [
        "#!/bin/sh",
        f"# {words.MARK}",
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
        '"$PYTHON" "$ROUTER" install-step plan || exit 1',
        "",
        "PIP=$PYTHON",
        'if ! "$PYTHON" -I -m pip --version >/dev/null 2>&1; then',
        '  "$PYTHON" -I -m venv $WORK/pip || not_downloaded',
        "  PIP=$WORK/pip/bin/python",
        "fi",
        f'"$PIP" -I -m pip install {words.PIP_OPTIONS} \\',
        f"  --target $WORK/new -r $WORK/{words.PACKAGES} || not_downloaded",
        "",
        "# Move the old folders to a backup and the new ones in. Check, and undo if that fails.",
        'exec "$PYTHON" "$ROUTER" install-step apply',
        "",
    ]
    return os.fsencode("\n".join(lines))
